"""What every reader gives."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from rltrain.policy.observations import Observations

# How a row stands to the one before it.
FOLLOWS, NEW_EPISODE, AFTER_GAP = 0, 1, 2


class Block(NamedTuple):
    """Rows in the order of time: an observation, the action taken then, and the reward for it."""

    obs: np.ndarray
    action: np.ndarray  # in the environment's units
    reward: np.ndarray
    terminated: np.ndarray
    begins: np.ndarray  # FOLLOWS, NEW_EPISODE or AFTER_GAP
    acted: np.ndarray  # false for a row that lacks a value, or holds only a last observation
    number: np.ndarray  # of the row in its file, for messages

    def take(self, rows: Any) -> "Block":
        return Block(*(column[rows] for column in self))

    def then(self, other: "Block") -> "Block":
        return Block(*map(np.concatenate, zip(self, other, strict=True)))


class Log(Protocol):
    observations: Observations
    action_size: int
    estimated_rows: int  # known at once, for the memory check
    remarks: list[str]  # on how it is read; complete once the blocks have been read

    def most_rows(self) -> int: ...

    def blocks(self) -> Iterator[Block]: ...


def with_last(block: Block, following: np.ndarray, is_last: np.ndarray) -> Block:
    """After each row that the next one does not continue, adds one for where it led."""
    added = np.cumsum(1 + is_last)[is_last] - 1
    block = block.take(np.repeat(np.arange(len(is_last)), 1 + is_last))
    block.obs[added] = following[is_last]
    block.acted[added] = block.terminated[added] = block.begins[added] = 0
    return block


def rows_per_block(width: int) -> int:
    return max(2**17 // width, 256)


def as_float32(values: Any) -> np.ndarray:
    """A number that is too large becomes infinite, which is refused later with its place."""
    with np.errstate(over="ignore"):
        return np.asarray(values, np.float32)

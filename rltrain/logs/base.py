"""The interface of a log's reader, and the blocks of rows that every reader yields."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from rltrain.policy.observations import Observations

# These are the values of `Block.begins`, which relates a row to the row before it.
FOLLOWS = 0  # The row is the next step of the same episode.
NEW_EPISODE = 1
AFTER_GAP = 2  # The episode is the same, but steps are missing before the row.

# A block holds about this many observed numbers, so that reading needs little extra memory.
BLOCK_NUMBERS = 2**17
# A block of wide rows still has this many, so that the work for each block stays a small share.
FEWEST_BLOCK_ROWS = 256


class Block(NamedTuple):
    """Rows in the order of time: an observation, the action taken then, and the reward for it."""

    obs: np.ndarray
    action: np.ndarray  # in the environment's units
    reward: np.ndarray
    terminated: np.ndarray
    begins: np.ndarray  # FOLLOWS, NEW_EPISODE or AFTER_GAP
    acted: np.ndarray  # false for a row that lacks a value, or holds only a last observation
    number: np.ndarray  # the row's number in its file, for messages

    def take(self, rows: Any) -> "Block":
        """Returns the rows that an index, a slice or a mask selects."""
        return Block._make(column[rows] for column in self)

    def then(self, other: "Block") -> "Block":
        """Returns this block's rows, followed by the other block's."""
        return Block._make(np.concatenate(pair) for pair in zip(self, other, strict=True))

    def with_last(self, next_obs: np.ndarray, is_last: np.ndarray) -> "Block":
        """Inserts a row after each row of `is_last`, which holds only the next observation."""
        repeats = 1 + is_last
        inserted = np.cumsum(repeats)[is_last] - 1
        block = self.take(np.repeat(np.arange(len(is_last)), repeats))
        block.obs[inserted] = next_obs[is_last]
        block.acted[inserted] = False
        block.terminated[inserted] = False
        block.begins[inserted] = FOLLOWS
        return block


class LogReader(Protocol):
    """An open log. Its sizes are known at once, and `blocks` reads its rows."""

    observations: Observations
    action_size: int
    estimated_rows: int  # an upper bound on the number of transitions
    remarks: list[str]  # lines that tell the user how the log was read, once `blocks` has ended

    def blocks(self) -> Iterator[Block]: ...


def rows_per_block(obs_size: int) -> int:
    return max(BLOCK_NUMBERS // obs_size, FEWEST_BLOCK_ROWS)


def after(is_set: np.ndarray, first: bool = False) -> np.ndarray:
    """Returns, for each row, whether the row before it is set. The first row gets `first`."""
    return np.append(first, is_set[:-1])


def as_float32(values: Any) -> np.ndarray:
    """Converts without a warning. A number that overflows is refused later, with its place."""
    with np.errstate(over="ignore"):
        return np.asarray(values, np.float32)

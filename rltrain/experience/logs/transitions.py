"""Turns a log's rows into transitions, with the history and the n-step returns of live play."""

from collections.abc import Iterable, Iterator

import numpy as np

from rltrain.envs.history import History
from rltrain.experience.logs.block import AFTER_GAP, FOLLOWS, Block
from rltrain.replay.store import Transition


def transitions(
    blocks: Iterable[Block], history: History, n_step: int, gamma: float
) -> Iterator[tuple[Transition, np.ndarray]]:
    """Transitions with a row in each field, and the `number` of each. Actions must be scaled."""
    # A row needs some rows before and after it, so the end of a block is held for the next one.
    held, done = None, 0
    for block in blocks:
        held = block if held is None else held.then(block)
        ready = max(len(held.obs) - n_step, done)
        yield _of_rows(held, np.arange(done, ready), history, n_step, gamma)
        kept = max(ready - history.length, 0)
        held, done = held.take(slice(kept, None)), ready - kept
    if held is not None:
        yield _of_rows(held, np.arange(done, len(held.obs)), history, n_step, gamma)


def _of_rows(
    block: Block, rows: np.ndarray, history: History, n_step: int, gamma: float
) -> tuple[Transition, np.ndarray]:
    index = np.arange(len(block.obs))
    first = np.maximum.accumulate(np.where(block.begins == FOLLOWS, 0, index))
    has_next = np.append(block.begins[1:] == FOLLOWS, False)
    is_step = block.acted & (block.terminated | has_next)
    lacks_history = (block.begins[first] == AFTER_GAP) & (index - first < history.length)
    rows = rows[(is_step & ~lacks_history)[rows]]

    inputs = history.start(block.obs[np.maximum(index - history.length, first)])
    for back in reversed(range(history.length)):
        at = np.maximum(index - back, first)
        advanced = history.advance(inputs, block.action[at - 1], block.obs[at])
        inputs = np.where((at > first)[:, None], advanced, inputs)

    at, reward, discount = rows, np.zeros(len(rows)), np.ones(len(rows))
    going = np.ones(len(rows), bool)
    for _ in range(n_step):
        going &= is_step[at]
        if not going.any():
            break
        reward += going * discount * block.reward[at]
        terminates = going & block.terminated[at]
        discount *= np.where(going, gamma, 1) * ~terminates
        at = at + (going & has_next[at])
        going &= ~terminates
    successor = inputs[rows + has_next[rows]]
    fields = inputs[rows], block.action[rows], reward, inputs[at], discount, successor
    return Transition(*fields), block.number[rows]  # type: ignore[arg-type]

"""Turns a log's rows into transitions, with the history and the n-step returns of live play."""

from collections.abc import Iterable, Iterator

import numpy as np

from rltrain.controllers.history import History
from rltrain.data.logs.block import AFTER_GAP, FOLLOWS, Block
from rltrain.data.n_step import n_step_return
from rltrain.data.transitions import Transitions


def transitions(
    blocks: Iterable[Block], history: History, n_step: int, gamma: float
) -> Iterator[tuple[Transitions, np.ndarray]]:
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
) -> tuple[Transitions, np.ndarray]:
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

    def later() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        follows = is_step & np.append(False, has_next & is_step & ~block.terminated)[:-1]
        goes_on = np.ones(len(rows), bool)
        for k in range(1, n_step):
            at = np.minimum(rows + k, len(index) - 1)
            goes_on = goes_on & follows[at] & (rows + k == at)
            if not goes_on.any():
                return
            yield block.reward[at], goes_on

    reward, length = n_step_return(block.reward[rows], later(), gamma)
    last = rows + length - 1
    discount = np.where(block.terminated[last], 0.0, gamma**length)
    next_obs, successor = inputs[last + has_next[last]], inputs[rows + has_next[rows]]
    found = Transitions(inputs[rows], block.action[rows], reward, next_obs, discount, successor)
    return found, block.number[rows]

"""Turns a log's rows into transitions, with the history and the n-step returns of live play.

Checks a log's rows as they are read, and counts what the user is told of them.
"""

from collections.abc import Iterable, Iterator
from statistics import fmean

import numpy as np

from rltrain.logs.base import AFTER_GAP, FOLLOWS, NEW_EPISODE, Block
from rltrain.policy.actions import Actions
from rltrain.policy.history import History
from rltrain.replay.n_step import n_step_return
from rltrain.replay.transitions import Transitions
from rltrain.support.errors import BadInput
from rltrain.support.terminal import number

ROUNDING = 1e-3  # of the action range: so far may a logged action lie outside the bounds
NARROW = 0.02  # of the action range: a log that fills less is in other units
FEWEST_ROWS = 100  # from which that can be told
STRETCH = 2_000  # rows; a longer episode is held out in such stretches


class RowChecks:
    def __init__(self, name: str, actions: Actions) -> None:
        self.name, self.actions = name, actions
        self.rows = self.gaps = self.terminations = self.outside = 0
        self.returns: list[float] = []
        self.least, self.most = np.full(actions.size, np.inf), np.full(actions.size, -np.inf)
        self.position = 0  # of the next row in its episode

    def admit(self, block: Block) -> Block:
        """Scales the actions. In place of each row's number it puts whether it may be held out."""
        self._refuse_non_finite(block)
        action, is_new = self._scaled(block), block.begins == NEW_EPISODE
        self.rows += int(block.acted.sum())
        self.gaps += int(((block.begins == AFTER_GAP) & block.acted).sum())
        self.terminations += int(block.terminated.sum())

        index, later = np.arange(len(is_new)), np.cumsum(is_new)
        episode = len(self.returns) - 1 + later
        position = index - np.maximum.accumulate(np.where(is_new, index, -self.position))
        self.position = position[-1] + 1
        carried, *sums = np.bincount(later, block.reward * block.acted).tolist()
        self.returns[-1:] = [total + carried for total in self.returns[-1:]] + sums
        return block._replace(action=action, number=(episode + position // STRETCH) % 10 == 4)

    def _refuse_non_finite(self, block: Block) -> None:
        for what, values in (
            ("observation", block.obs),
            ("action", block.action),
            ("reward", block.reward[:, None]),
        ):
            if not np.isfinite(values).all():
                row, column = np.argwhere(~np.isfinite(values))[0]
                raise BadInput(
                    f"{self.name}, row {block.number[row]}: {what}[{column}] is "
                    f"{values[row, column]}. Make it finite, or remove that episode."
                )

    def _scaled(self, block: Block) -> np.ndarray:
        low, high = self.actions.flat_low, self.actions.flat_high
        excess = np.maximum(np.float32(low) - block.action, block.action - np.float32(high))
        excess[~block.acted] = 0
        if (is_far := excess > ROUNDING * (high - low)).any():
            row, column = np.argwhere(is_far)[0]
            raise BadInput(
                f"{self.name}, row {block.number[row]}: action[{column}] is "
                f"{block.action[row, column]:g}, outside the bounds {low[column]:g} to "
                f"{high[column]:g}. Log the action that the plant got, in its own units, or "
                "correct the bounds: env.action_low and env.action_high. A code for no reading "
                "goes in data.missing."
            )
        self.outside += int((excess > 0).sum())
        acted = block.acted[:, None]
        self.least = np.minimum(self.least, block.action.min(0, where=acted, initial=np.inf))
        self.most = np.maximum(self.most, block.action.max(0, where=acted, initial=-np.inf))
        return self.actions.unscale(block.action).clip(-1, 1)

    def refuse_other_units(self) -> None:
        """Actions in other units pass the bounds if they are smaller, as shares of 100% are."""
        low, high = self.actions.flat_low, self.actions.flat_high
        varies = self.most > self.least
        if self.rows < FEWEST_ROWS or not varies.any():
            return
        size = np.maximum(-self.least, self.most)
        is_wrong = varies & (size > 0.9) & (size <= 1) & (high - low >= 20)
        if (self.most - self.least < NARROW * (high - low))[varies].all():
            is_wrong = varies
        if is_wrong.any():
            i = np.argmax(is_wrong)
            raise BadInput(
                f"{self.name}: action[{i}] runs from {self.least[i]:g} to {self.most[i]:g}, but "
                f"its bounds are {low[i]:g} to {high[i]:g}, so it seems to be in other units. Log "
                "it in the plant's units or, if it is, narrow env.action_low and env.action_high."
            )

    def lines(self, kept: int) -> list[str]:
        returns = [number(x) for x in (fmean(self.returns), min(self.returns), max(self.returns))]
        lines = [
            f"Read {self.name}: {len(self.returns):,} episodes, {self.rows:,} rows, "
            f"{self.terminations:,} terminations, {self.gaps:,} gaps",
            "  returns   {} on average, from {} to {}".format(*returns),
            f"  dropped   {self.rows - kept:,} rows, whose next observation or history is unknown",
        ]
        if self.outside:
            lines.append(f"  limited   {self.outside:,} actions that lay just outside the bounds")
        return lines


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
    valid = block.acted & (block.terminated | has_next)
    lacks_history = (block.begins[first] == AFTER_GAP) & (index - first < history.length)
    rows = rows[(valid & ~lacks_history)[rows]]

    inputs = history.start(block.obs[np.maximum(index - history.length, first)])
    for back in reversed(range(history.length)):
        at = np.maximum(index - back, first)
        advanced = history.advance(inputs, block.action[at - 1], block.obs[at])
        inputs = np.where((at > first)[:, None], advanced, inputs)

    def later() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        follows = valid & np.append(False, has_next & valid & ~block.terminated)[:-1]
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

"""Reads a log into memory, as the transitions that live play would have stored.

`RowChecks` checks each block of rows and scales its actions. `transitions` adds the history and the
n-step returns, and `Logged` keeps the result.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator
from statistics import fmean
from typing import Any

import numpy as np
import torch

from rltrain.config.schema import Settings
from rltrain.logs.base import AFTER_GAP, FOLLOWS, NEW_EPISODE, Block, LogReader
from rltrain.logs.open import reading
from rltrain.policy.actions import Actions
from rltrain.policy.history import History
from rltrain.policy.policy import Spaces
from rltrain.replay.buffer import Store, keeps_successor
from rltrain.replay.n_step import n_step_return
from rltrain.replay.transitions import Transitions
from rltrain.support.errors import BadInput
from rltrain.support.terminal import number

# A checkpoint holds this version. Raise it when some file comes to give other transitions.
READER = 2
# At most this many transitions are held out, since the policy is run on all of them at once.
MOST_HELD_OUT = 10_000
# A longer episode is held out in stretches of this many rows, so that a part of it can be.
STRETCH = 2_000
# A log is refused if a smaller share of its rows can be used, since it was probably misread.
FEWEST_KEPT = 0.1
# An action may lie outside the bounds by this share of their range, as rounding can put it there.
ROUNDING = 1e-3
# Actions that fill less than this share of their range are in other units, such as 0 to 1 for %.
NARROW = 0.02
# A shorter log may fill little of the range by chance, so its units are not checked.
FEWEST_ROWS = 100


class Logged:
    """A log's transitions, and in `lines` a summary of the log for the user."""

    def __init__(
        self,
        log: LogReader,
        name: str,
        spaces: Spaces,
        settings: Settings,
        device: torch.device,
        holds_out: bool,
    ) -> None:
        """With `holds_out`, a tenth of the log is kept from training, to evaluate the policy on.

        That tenth is every tenth episode or, where there are too few episodes, the log's end.
        """
        _refuse_other_sizes(log, name, spaces)
        self.name = name
        self.actions = spaces.actions
        self.checksum = 0
        hparams = settings.hparams
        # A stored checksum covers the successors only if the smoothness penalty reads them.
        columns = 2 * spaces.history.size + spaces.actions.size + 2
        self.checked_columns = slice(None if hparams.smoothness else columns)
        self.checks = RowChecks(name, spaces.actions)

        def new_store(capacity: int, device: torch.device) -> Store:
            successor = keeps_successor(settings)
            return Store(capacity, spaces.history.size, spaces.actions.size, device, successor)

        self.held_out = new_store(MOST_HELD_OUT if holds_out else 0, torch.device("cpu"))
        with reading(name):
            self.store = new_store(log.estimated_rows, device)
            blocks = map(self.checks.admit, log.blocks())
            for found, stretch in transitions(
                blocks, spaces.history, hparams.n_step, hparams.gamma
            ):
                self._keep(found, may_hold=stretch % 10 == 4)
        self.kept = len(self.store) + len(self.held_out)
        self._refuse_few(log, spaces.history.length)
        self.checks.refuse_other_units()
        if holds_out and not len(self.held_out):
            self._hold_out_the_end()
        self.largest_reward = float(self.store.columns().reward.abs().max())
        self.lines = self.checks.lines(self.kept)
        if holds_out:
            self.lines.append(f"  held out  {len(self.held_out):,} rows")
        self.lines += [f"  {remark}" for remark in log.remarks]

    def _refuse_few(self, log: LogReader, history: int) -> None:
        if len(self.store) and self.kept >= FEWEST_KEPT * self.checks.rows:
            return
        before = f", and has the {history} steps before it (env.history)" if history else ""
        message = (
            f"{self.name} has {self.checks.rows:,} rows, of which {self.kept:,} can be used. A row "
            f"can be used if it is followed by the next step of its episode{before}. Give rows in "
            "the order of time, one episode after another, and check data.episode and data.time."
        )
        raise BadInput("\n  ".join([message, *log.remarks]))

    def _hold_out_the_end(self) -> None:
        count = min(len(self.store) // 10, self.held_out.capacity)
        self.store.added -= count
        self.held_out.extend(self.store.rows[len(self.store) :][:count].cpu().numpy())

    def _keep(self, transitions: Transitions, may_hold: np.ndarray) -> None:
        """Holds out the transitions of `may_hold` while there is room, and stores the rest."""
        rows = self.store.as_rows(transitions)
        self.checksum = zlib.crc32(rows[:, self.checked_columns].tobytes(), self.checksum)
        room = self.held_out.capacity - len(self.held_out)
        is_held = may_hold & (np.cumsum(may_hold) <= room)
        if len(self.store) + (~is_held).sum() > self.store.capacity:
            raise ValueError("it has more rows than it says")
        self.held_out.extend(rows[is_held])
        self.store.extend(rows[~is_held])

    def action_gap(self, policy: Callable[[torch.Tensor], torch.Tensor]) -> float:
        """Returns the policy's RMS distance from the held-out actions, in the actions' units."""
        batch = self.held_out.columns()
        gaps = (policy(batch.obs) - batch.action).numpy() * self.actions.radius
        return float(np.sqrt(np.mean(gaps**2)))

    def state_dict(self) -> dict[str, Any]:
        """The rows are read again on resuming, so a checkpoint only has to recognise them."""
        return {"checksum": self.checksum, "rows": self.checks.rows, "reader": READER}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if (state["checksum"], state["rows"]) == (self.checksum, self.checks.rows):
            return
        if state.get("reader") != READER:
            raise BadInput(
                f"{self.name} gives other transitions than when the run began. Either the file has "
                "changed, or this version of rltrain finds gaps, episodes or an order in it that "
                "the run's version missed. Start a new run on the log, with init_from= set to this "
                "run folder."
            )
        raise BadInput(
            f"{self.name} has changed since the run began: it had {state['rows']:,} rows, and now "
            f"has {self.checks.rows:,} that are not the same. Restore the log, or start a new run "
            "on it with init_from= set to this run folder."
        )


class RowChecks:
    """Checks a log's rows as they are read, and counts what the summary reports."""

    def __init__(self, name: str, actions: Actions) -> None:
        self.name = name
        self.actions = actions
        self.rows = 0
        self.gaps = 0
        self.terminations = 0
        self.outside = 0  # the number of actions that lay just outside the bounds
        self.returns: list[float] = []  # of each episode so far
        self.least = np.full(actions.size, np.inf)
        self.most = np.full(actions.size, -np.inf)
        self.position = 0  # of the next row in its episode

    def admit(self, block: Block) -> Block:
        """Returns the block with actions in [-1, 1], and each row's stretch as its `number`.

        The stretch is the episode's number, plus one for each STRETCH rows of the episode so far.
        """
        self._refuse_non_finite(block)
        action = self._scaled(block)
        self.rows += int(block.acted.sum())
        self.gaps += int(((block.begins == AFTER_GAP) & block.acted).sum())
        self.terminations += int(block.terminated.sum())

        is_new = block.begins == NEW_EPISODE
        begun = np.cumsum(is_new)  # This is 0 while the episode of the block before goes on.
        episode = len(self.returns) - 1 + begun
        index = np.arange(len(is_new))
        position = index - np.maximum.accumulate(np.where(is_new, index, -self.position))
        self.position = position[-1] + 1
        carried, *returns = np.bincount(begun, block.reward * block.acted).tolist()
        if self.returns:
            self.returns[-1] += carried
        self.returns += returns
        return block._replace(action=action, number=episode + position // STRETCH)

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
        """Returns the actions in [-1, 1], and refuses those far outside the bounds."""
        low = self.actions.flat_low
        high = self.actions.flat_high
        excess = np.maximum(np.float32(low) - block.action, block.action - np.float32(high))
        excess[~block.acted] = 0
        is_far = excess > ROUNDING * (high - low)
        if is_far.any():
            row, column = np.argwhere(is_far)[0]
            raise BadInput(
                f"{self.name}, row {block.number[row]}: action[{column}] is "
                f"{block.action[row, column]:g}, outside the bounds {low[column]:g} to "
                f"{high[column]:g}. Log the action that the environment received, in its own "
                "units, or correct the bounds: env.action_low and env.action_high. If the value "
                "stands for a missing reading, list it in data.missing."
            )
        self.outside += int((excess > 0).sum())
        acted = block.acted[:, None]
        self.least = np.minimum(self.least, block.action.min(0, where=acted, initial=np.inf))
        self.most = np.maximum(self.most, block.action.max(0, where=acted, initial=-np.inf))
        return self.actions.unscale(block.action).clip(-1, 1)

    def refuse_other_units(self) -> None:
        """Refuses actions that seem to be in other units, which the bounds alone may not catch."""
        low = self.actions.flat_low
        high = self.actions.flat_high
        varies = self.most > self.least
        if self.rows < FEWEST_ROWS or not varies.any():
            return
        # An action that peaks just below 1, within far wider bounds, is probably a share of them.
        size = np.maximum(-self.least, self.most)
        is_wrong = varies & (size > 0.9) & (size <= 1) & (high - low >= 20)
        if (self.most - self.least < NARROW * (high - low))[varies].all():
            is_wrong = varies
        if is_wrong.any():
            i = np.argmax(is_wrong)
            raise BadInput(
                f"{self.name}: action[{i}] runs from {self.least[i]:g} to {self.most[i]:g}, but "
                f"its bounds are {low[i]:g} to {high[i]:g}, so it seems to be in other units. Log "
                "the action in the environment's units. If the units are right, narrow "
                "env.action_low and env.action_high."
            )

    def lines(self, kept: int) -> list[str]:
        """Returns the summary of a log of which `kept` rows became transitions."""
        lines = [
            f"Read {self.name}: {len(self.returns):,} episodes, {self.rows:,} rows, "
            f"{self.terminations:,} terminations, {self.gaps:,} gaps",
            f"  returns   {number(fmean(self.returns))} on average, "
            f"from {number(min(self.returns))} to {number(max(self.returns))}",
            f"  dropped   {self.rows - kept:,} rows, whose next observation or history is unknown",
        ]
        if self.outside:
            lines.append(f"  clipped   {self.outside:,} actions that lay just outside the bounds")
        return lines


def transitions(
    blocks: Iterable[Block], history: History, n_step: int, gamma: float
) -> Iterator[tuple[Transitions, np.ndarray]]:
    """Yields transitions, and the `number` of each one's row. The actions must be scaled."""
    # A transition needs rows before and after its own, so a block's end is held for the next block.
    held = None
    done = 0  # the number of held rows whose transitions have been yielded
    for block in blocks:
        held = block if held is None else held.then(block)
        ready = max(len(held.obs) - n_step, done)
        yield _of_rows(held, np.arange(done, ready), history, n_step, gamma)
        dropped = max(ready - history.length, 0)
        held = held.take(slice(dropped, None))
        done = ready - dropped
    if held is not None:
        yield _of_rows(held, np.arange(done, len(held.obs)), history, n_step, gamma)


def _of_rows(
    block: Block, rows: np.ndarray, history: History, n_step: int, gamma: float
) -> tuple[Transitions, np.ndarray]:
    """Returns the transitions that start at the usable ones of `rows`, and their numbers."""
    index = np.arange(len(block.obs))
    # `first` is the row after the latest reset or gap, and no history reaches back beyond it.
    first = np.maximum.accumulate(np.where(block.begins == FOLLOWS, 0, index))
    has_next = np.append(block.begins[1:] == FOLLOWS, False)
    valid = block.acted & (block.terminated | has_next)
    lacks_history = (block.begins[first] == AFTER_GAP) & (index - first < history.length)
    rows = rows[(valid & ~lacks_history)[rows]]

    # The policy's input at each row is rebuilt by replaying the steps of its history.
    inputs = history.start(block.obs[np.maximum(index - history.length, first)])
    for back in reversed(range(history.length)):
        at = np.maximum(index - back, first)
        advanced = history.advance(inputs, block.action[at - 1], block.obs[at])
        inputs = np.where((at > first)[:, None], advanced, inputs)

    def later() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields each further step's rewards, and whether each transition still goes on."""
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
    found = Transitions(
        obs=inputs[rows],
        action=block.action[rows],
        reward=reward,
        next_obs=inputs[last + has_next[last]],
        discount=np.where(block.terminated[last], 0.0, gamma**length),
        successor=inputs[rows + has_next[rows]],
    )
    return found, block.number[rows]


def _refuse_other_sizes(log: LogReader, name: str, spaces: Spaces) -> None:
    if (log.observations.size, log.action_size) != (spaces.observations.size, spaces.actions.size):
        raise BadInput(
            f"{name} has observations of {log.observations.size} numbers and actions of "
            f"{log.action_size}, but the environment has {spaces.observations.size} and "
            f"{spaces.actions.size}. Check data.observation, data.action and env."
        )

"""A log that has been read into memory."""

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from rltrain.config.schema import Hparams
from rltrain.logs.base import Log
from rltrain.logs.open import reading
from rltrain.logs.transitions import RowChecks, transitions
from rltrain.policy.policy import Spaces
from rltrain.replay.buffer import keeps_successor
from rltrain.replay.store import Store
from rltrain.replay.transitions import Transitions
from rltrain.support.errors import BadInput

MOST_HELD_OUT = 10_000
FEWEST_KEPT = 0.1  # of the rows
READER = 2  # raise it when some file comes to give other transitions than it did


class Logged:
    def __init__(
        self,
        log: Log,
        name: str,
        spaces: Spaces,
        hparams: Hparams,
        device: torch.device,
        holds_out: bool,
    ) -> None:
        """With `holds_out`, a tenth is kept from training, to judge the policy by.

        That is every tenth episode or, where there are too few, the log's end.
        """
        _refuse_other_sizes(log, name, spaces)
        self.name, self.actions, self.checksum = name, spaces.actions, 0
        sizes, successor = (spaces.history.size, spaces.actions.size), keeps_successor(hparams)
        self.held_out = Store(
            MOST_HELD_OUT if holds_out else 0, *sizes, torch.device("cpu"), successor
        )
        self.checks = RowChecks(name, spaces.actions)
        with reading(name):
            self.store = Store(log.most_rows(), *sizes, device, successor)
            blocks = map(self.checks.admit, log.blocks())
            for rows, may_hold in transitions(
                blocks, spaces.history, hparams.n_step, hparams.gamma
            ):
                self._keep(rows, may_hold)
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

    def _refuse_few(self, log: Log, history: int) -> None:
        if len(self.store) and self.kept >= FEWEST_KEPT * self.checks.rows:
            return
        before = f", and has the {history} before it (env.history)" if history else ""
        message = (
            f"{self.name} has {self.checks.rows:,} rows, of which {self.kept:,} can be used. A row "
            f"can if it is followed by the next step of its episode{before}. Give rows in the "
            "order of time, one episode after another, and check data.episode and data.time."
        )
        raise BadInput("\n  ".join([message, *log.remarks]))

    def _hold_out_the_end(self) -> None:
        count = min(len(self.store) // 10, self.held_out.capacity)
        self.store.added -= count
        self.held_out.extend(self.store.rows[len(self.store) :][:count].cpu().numpy())

    def _keep(self, transitions: Transitions, may_hold: np.ndarray) -> None:
        rows = self.store.as_rows(transitions)
        self.checksum = zlib.crc32(rows.tobytes(), self.checksum)
        room = self.held_out.capacity - len(self.held_out)
        is_held = may_hold & (np.cumsum(may_hold) <= room)
        if len(self.store) + (~is_held).sum() > self.store.capacity:
            raise ValueError("it has more rows than it says")
        self.held_out.extend(rows[is_held])
        self.store.extend(rows[~is_held])

    def action_gap(self, policy: Callable[[torch.Tensor], torch.Tensor]) -> float:
        """The root mean square, in the plant's units, on the rows that are held out."""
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
                "the run's version missed. Start a new run on it with init_from= this run's folder."
            )
        raise BadInput(
            f"{self.name} has changed since the run began: it had {state['rows']:,} rows, and "
            f"now has {self.checks.rows:,} that are not the same. Restore it, or start a new "
            "run on it with init_from= this run's folder."
        )


def _refuse_other_sizes(log: Log, name: str, spaces: Spaces) -> None:
    theirs = log.observations.size, log.action_size
    if theirs != (ours := (spaces.observations.size, spaces.actions.size)):
        raise BadInput(
            f"{name} has observations of {theirs[0]} numbers and actions of {theirs[1]}, but the "
            f"environment has {ours[0]} and {ours[1]}. Check data.observation, data.action and env."
        )

"""Averages what the plant reports between log points."""

from typing import Any

import numpy as np

from rltrain.data.transitions import Steps
from rltrain.plants.base import Outcome
from rltrain.spaces.actions import SATURATED
from rltrain.support.arrays import Array, on_host


class Monitor:
    def __init__(self) -> None:
        self.sums: dict[str, list[float]] = {}  # each tag's total and count
        self.actions: list[Array] = []
        self.recent_return: float | None = None

    def observe(self, steps: Steps, outcome: Outcome, noise_free: Array | None) -> None:
        if noise_free is not None:
            self.actions.append(noise_free)
        for tag, total, count in outcome.infos.totals():
            self._add(tag, total, count)
        if len(steps.over) and len(ended := (outcome.terminated | outcome.truncated).nonzero()[0]):
            self._add("train/return", float(steps.total[ended].sum()), len(ended))
            self._add("train/length", float(steps.length[ended].sum()), len(ended))
            if told := [flag for i in ended if (flag := outcome.success[i]) is not None]:
                self._add("train/success_rate", sum(told), len(told))

    def _add(self, tag: str, total: float, count: int) -> None:
        entry = self.sums.setdefault(tag, [0.0, 0])
        entry[0] += total
        entry[1] += count

    def _all_actions(self) -> np.ndarray:
        return np.concatenate([on_host(actions) for actions in self.actions])

    def take_means(self) -> dict[str, float]:
        """Each tag's mean since the last call."""
        means = {tag: total / count for tag, (total, count) in self.sums.items()}
        if self.actions:
            actions = self._all_actions()
            means["actor/saturation"] = float(np.mean(np.abs(actions) > SATURATED))
            means["actor/offset"] = float(np.abs(actions.mean(axis=0)).mean())
        self.sums, self.actions = {}, []
        self.recent_return = means.get("train/return", self.recent_return)
        return means

    def state_dict(self) -> dict[str, Any]:
        actions = [self._all_actions()] if self.actions else []
        return {"sums": self.sums, "actions": actions, "recent_return": self.recent_return}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.sums, self.actions = state["sums"], state["actions"]
        self.recent_return = state["recent_return"]

"""Sums the update's metrics on the device, so that they are read only when they are logged."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from rltrain.agents.base import Metrics


class Meter:
    def __init__(self, names: Iterable[str], device: torch.device) -> None:
        """A user's agent may add further names."""
        self.device = device
        self.sums: dict[str, Tensor] = {}
        self.counts: dict[str, int] = {}
        for name in names:
            self._total(name)

    def _total(self, name: str) -> Tensor:
        if name not in self.sums:
            self.sums[name], self.counts[name] = torch.zeros((), device=self.device), 0
        return self.sums[name]

    def add(self, metrics: Metrics) -> None:
        """This is part of the recorded update, and `count` is not."""
        for name, value in metrics.items():
            self._total(name).add_(value)

    def count(self, names: Iterable[str]) -> None:
        for name in names:
            self.counts[name] += 1

    def forget_uncounted(self) -> None:
        """After an update that was only a trial."""
        for name, count in self.counts.items():
            if not count:
                self.sums[name].zero_()

    def take_means(self) -> dict[str, float]:
        """Each metric's mean since the last call."""
        means = {name: self.sums[name].item() / n for name, n in self.counts.items() if n}
        self.counts = dict.fromkeys(self.counts, 0)
        self.forget_uncounted()
        return means

    def state_dict(self) -> dict[str, Any]:
        return {"sums": self.sums, "counts": self.counts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, total in state["sums"].items():
            self._total(name).copy_(total)
        self.counts |= state["counts"]

"""Observation normalisation. It is part of the policy; the buffer keeps raw observations."""

from collections import OrderedDict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rltrain.support.arrays import Array, beside, limited, on_host

CLIP = 10.0
MIN_STD, IGNORED_STD = 1e-8, 1e30
ROUNDING = 2.5e-7  # of an entry's size: float32 alone can make it vary by so much
FIRST_ROWS = 256  # too few to judge a reading as it comes, so they are judged together


class Normalizer(nn.Module):
    """Standardises its input. It changes only when `RunningMoments` tells it to."""

    mean: Tensor
    std: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("std", torch.ones(size))

    def forward(self, obs: Tensor) -> Tensor:
        return ((obs - self.mean) / self.std).clamp(-CLIP, CLIP)

    def never_varied(self) -> Tensor:
        """For each entry, whether it was constant in all that has been observed."""
        return (self.std <= 1.01 * MIN_STD) | (self.std >= IGNORED_STD / 2)


def normalized(normalizer: nn.Module, actor: nn.Module) -> nn.Module:
    """The network from flat raw observations to actions in [-1, 1]."""
    return nn.Sequential(OrderedDict(normalizer=normalizer, actor=actor))


def tamed(rows: np.ndarray) -> np.ndarray:
    """With each wild reading drawn in. An entry that hardly moves has no bulk to be far from."""
    few = min(5 / len(rows), 0.02)  # so that a long log's rare but real transients stay
    low, high = np.quantile(rows, [few, 1 - few], axis=0)
    margin = np.where(high > low, 3 * (high - low), np.inf)
    return rows.clip(low - margin, high + margin)


class RunningMoments:
    """Keeps a normaliser up to date by Welford's method, in float64 on the host.

    A reading counts as no further out than the network can see, so a wild one does little harm.
    """

    def __init__(self, normalizer: Normalizer, is_frozen: bool = False) -> None:
        self.buffers, size = (normalizer.mean, normalizer.std), len(normalizer.mean)
        self.learn_only(np.full(size, not is_frozen))
        self.count, self.mean, self.squares = 0, np.zeros(size), np.zeros(size)
        self.first_rows: list[np.ndarray] = []
        self.reach = np.full(size, np.inf)  # how far from the mean a reading may count

    def learn_only(self, entries: np.ndarray) -> None:
        """The other entries stay as the normaliser has them now."""
        self.learnt = entries
        # On the CPU these arrays are the buffers' own memory.
        self.published = [buffer.cpu().numpy() for buffer in self.buffers]

    def observe(self, rows: Array) -> None:
        delta, is_first = rows - beside(self.mean, rows), self.count < FIRST_ROWS
        if is_first:
            self.first_rows.append(on_host(rows))
        else:
            reach = beside(self.reach, rows)
            delta = limited(delta, -reach, reach)
        self.count += len(rows)
        step = delta.sum(0) / self.count
        self.mean += on_host(step)
        self.squares += on_host((delta * (delta - step)).sum(0))
        if is_first and self.count >= FIRST_ROWS:
            self._refit()
        self._publish()

    def _refit(self) -> None:
        """Takes the first rows again, with each wild reading drawn in towards the others."""
        rows, self.first_rows = np.concatenate(self.first_rows, dtype=np.float64), []
        tame = tamed(rows)
        was_wild = (tame != rows).any(axis=0)
        self.mean[was_wild] = tame.mean(axis=0)[was_wild]
        self.squares[was_wild] = self.count * tame.var(axis=0)[was_wild]

    def _publish(self) -> None:
        std = np.sqrt(self.squares / self.count)
        # A setpoint that never moved in training may move in service. The weights on it are
        # untrained, so the entry is shrunk to nothing rather than blown up.
        np.putmask(std, std <= MIN_STD + ROUNDING * np.abs(self.mean), IGNORED_STD)
        self.reach = CLIP * std
        np.copyto(self.published[0], self.mean, where=self.learnt)
        np.copyto(self.published[1], std, where=self.learnt)
        for buffer, value in zip(self.buffers, self.published, strict=True):
            if not buffer.is_cpu:
                buffer.copy_(torch.from_numpy(value), non_blocking=buffer.is_cuda)

    def state_dict(self) -> dict[str, Any]:
        return {
            "count": self.count,
            "mean": self.mean,
            "squares": self.squares,
            "learnt": self.learnt,
            "first_rows": self.first_rows,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.count, self.mean, self.squares = state["count"], state["mean"], state["squares"]
        self.first_rows = state["first_rows"]
        self.learn_only(state["learnt"])
        if self.count:
            self._publish()

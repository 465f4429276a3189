"""Standardises observations, so that learning does not depend on their units.

    input = clip((obs - mean) / std, -CLIP, CLIP)

The normaliser is part of the policy, and replay keeps raw observations. The moments follow the
observations by Welford's method (1962), which avoids subtracting large sums. For n new rows x:

    count   += n
    delta    = x - mean
    step     = sum(delta) / count
    mean    += step
    squares += sum(delta (delta - step))
    std      = sqrt(squares / count)

One outlier, such as a sensor's error code, could inflate std for the whole run. So delta is limited
to CLIP std. The first rows have no reliable std yet, and are winsorised together instead.
"""

from collections import OrderedDict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rltrain.support.arrays import Array, beside, limited, on_host
from rltrain.support.state import Stateful

CLIP = 10.0  # The network sees this many standard deviations, which ordinary data stays within.
MIN_STD = 1e-8  # An entry with a smaller standard deviation counts as constant.
IGNORED_STD = 1e30  # A constant entry is divided by this, which hides it from the network.
ROUNDING = 2.5e-7  # float32 alone can make an entry vary by this share of its size.
FIRST_ROWS = 256  # This many rows give quantiles that an outlier can be told from.

# Winsorising finds the bulk of the data by leaving out a few rows at each end. Their number is
# small and fixed, so that a long log's rare but real transients stay.
TAIL_ROWS = 5
LARGEST_TAIL = 0.02  # A short log leaves out at most this share at each end.
OUTLIER_WIDTHS = 3  # A value is an outlier if it lies this many widths of the bulk outside it.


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
        """Returns, for each entry, whether it was constant in all that has been observed."""
        return (self.std <= 1.01 * MIN_STD) | (self.std >= IGNORED_STD / 2)


def normalized(normalizer: nn.Module, actor: nn.Module) -> nn.Module:
    """Returns the network from flat raw observations to actions in [-1, 1]."""
    return nn.Sequential(OrderedDict(normalizer=normalizer, actor=actor))


class RunningMoments(Stateful):
    """Keeps a normaliser up to date with the observations, in float64 on the host."""

    SAVED = ("count", "mean", "squares", "learnt", "first_rows")

    def __init__(self, normalizer: Normalizer, is_frozen: bool = False) -> None:
        size = len(normalizer.mean)
        self.buffers = normalizer.mean, normalizer.std
        self.count = 0
        self.mean = np.zeros(size)
        self.squares = np.zeros(size)
        self.first_rows: list[np.ndarray] = []
        self.reach = np.full(size, np.inf)  # A value counts as at most this far from the mean.
        self.learn_only(np.full(size, not is_frozen))

    def learn_only(self, entries: np.ndarray) -> None:
        """Marks the entries that follow the data. The others keep the normaliser's values."""
        self.learnt = entries
        # On the CPU these arrays are the buffers' own memory.
        self.published = [buffer.cpu().numpy() for buffer in self.buffers]

    def observe(self, rows: Array) -> None:
        delta = rows - beside(self.mean, rows)
        is_first = self.count < FIRST_ROWS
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
        """Takes the moments of the first rows again, for the entries that had outliers."""
        rows = np.concatenate(self.first_rows, dtype=np.float64)
        self.first_rows = []
        clipped = winsorized(rows)
        has_outliers = (clipped != rows).any(axis=0)
        self.mean[has_outliers] = clipped.mean(axis=0)[has_outliers]
        self.squares[has_outliers] = self.count * clipped.var(axis=0)[has_outliers]

    def _publish(self) -> None:
        """Writes the moments into the normaliser."""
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

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.learn_only(self.learnt)
        if self.count:
            self._publish()


def winsorized(rows: np.ndarray) -> np.ndarray:
    """Winsorises each column. A column whose bulk is constant is left as it is."""
    tail = min(TAIL_ROWS / len(rows), LARGEST_TAIL)
    low, high = np.quantile(rows, [tail, 1 - tail], axis=0)
    margin = np.where(high > low, OUTLIER_WIDTHS * (high - low), np.inf)
    return rows.clip(low - margin, high + margin)

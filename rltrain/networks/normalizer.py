"""Observation normalisation. It is part of the policy; the buffer keeps raw observations."""

from collections import OrderedDict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

CLIP = 10.0
MIN_STD, IGNORED_STD = 1e-8, 1e30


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


class RunningMoments:
    """Keeps a normaliser up to date by Welford's method, in float64 on the host."""

    def __init__(self, normalizer: Normalizer, observed: int) -> None:
        """The entries after the first `observed` are the history."""
        self.normalizer, self.observed = normalizer, observed
        buffers = (normalizer.mean, normalizer.std)
        self.host_arrays = [
            buffer.numpy() for buffer in buffers if buffer.is_cpu
        ]  # quicker to write
        self.count = 0
        self.mean = np.zeros(len(normalizer.mean))
        self.squares = np.zeros(len(normalizer.mean))

    def observe(self, obs: np.ndarray) -> None:
        self.count += 1
        delta = obs - self.mean
        self.mean += delta / self.count
        self.squares += delta * (obs - self.mean)
        self._publish()

    def _publish(self) -> None:
        std = np.maximum(np.sqrt(self.squares / self.count), MIN_STD)
        if self.observed < len(std):
            # A setpoint that never moved in training may move in service. The weights on its
            # change are untrained, so that entry is shrunk to nothing rather than blown up.
            np.putmask(std[self.observed :], self.squares[self.observed :] == 0, IGNORED_STD)
        if self.host_arrays:
            self.host_arrays[0][:], self.host_arrays[1][:] = self.mean, std
            return
        for buffer, value in ((self.normalizer.mean, self.mean), (self.normalizer.std, std)):
            buffer.copy_(torch.from_numpy(value.astype(np.float32)), non_blocking=buffer.is_cuda)

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.count, "mean": self.mean, "squares": self.squares}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.count, self.mean, self.squares = state["count"], state["mean"], state["squares"]
        if self.count:
            self._publish()

"""What the loop asks of an agent, and what the TD3 family shares."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rltrain.replay.buffer import Batch
from rltrain.settings import TD3Algo, TD7Algo

Metrics = dict[str, Tensor]
ErrorLoss = Callable[[Tensor], Tensor]  # the loss of each TD error: its square, or LAP's Huber


class Phase(NamedTuple):
    """What an update does besides training the critics. Each phase is one recorded graph."""

    actor: bool
    targets: bool


class Agent(nn.Module, ABC):
    """A module, so that `state_dict()` holds every network, target and optimiser."""

    METRICS: tuple[str, ...] = ("loss/critic", "loss/actor", "q/mean")
    generator: torch.Generator

    @abstractmethod
    def behaviour(self) -> nn.Module:
        """The live network from observations to actions."""

    @abstractmethod
    def value(self, obs: Tensor, action: Tensor) -> Tensor:
        """Q by the first critic."""

    @abstractmethod
    def phase(self, update: int) -> Phase:
        """The phase of the n-th update, counted from 1."""

    @abstractmethod
    def update(self, batch: Batch, phase: Phase) -> tuple[Metrics, Tensor]:
        """Returns the metrics, and the TD errors as [critics, batch]."""


def smooth(action: Tensor, algo: TD3Algo | TD7Algo, generator: torch.Generator) -> Tensor:
    """Target policy smoothing: clipped noise for each row and dimension."""
    if algo.target_noise == 0:
        return action
    noise = torch.empty_like(action).normal_(0, algo.target_noise, generator=generator)
    return (action + noise.clamp(-algo.target_noise_clip, algo.target_noise_clip)).clamp(-1, 1)

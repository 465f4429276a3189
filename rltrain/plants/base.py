"""The one interface to what is controlled. One environment is a batch of one."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from rltrain.plants.failures import Failures
from rltrain.plants.info import Infos
from rltrain.plants.simulator import Simulator
from rltrain.support.arrays import Array


class Outcome(NamedTuple):
    """What a step has led to, with a row for each copy."""

    obs: Array  # flat. Where an episode has ended, its last
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    is_over: np.ndarray  # the episode has ended or was given up, so the copy needs a reset
    is_step: np.ndarray  # false where there is no transition to learn from, as after a failure
    success: Sequence[bool | None]  # of each episode so far, by the rule of env.success
    infos: Infos


class Plant(ABC):
    def __init__(self, simulator: Simulator, size: int, failures: Failures) -> None:
        """`simulator` is an instance in this process, which says what the plant is like."""
        self.simulator, self.size, self.failures = simulator, size, failures
        self.observations, self.actions = simulator.observations, simulator.actions
        self.settings, self.dt = simulator.settings, simulator.dt
        self.time_limit = simulator.time_limit
        self.all_copies = np.arange(size)

    @abstractmethod
    def reset(self, copies: np.ndarray, seeds: Iterable[int]) -> Array:
        """Starts an episode in each of these copies, and returns their flat observations."""

    @abstractmethod
    def step(self, actions: Array) -> Outcome:
        """`actions` has a flat row for each copy, in the plant's units."""

    @abstractmethod
    def raw(self, copy: int) -> Any:
        """Its latest observation, as the user's code gave it."""

    @abstractmethod
    def parts(self) -> Sequence["Plant"]:
        """The smallest groups of copies that can be seeded and stepped alone, all of one size."""

    @abstractmethod
    def wrappers_matter(self) -> bool:
        """Whether `env.wrappers` have changed an observation or an action so far."""

    @abstractmethod
    def close(self) -> None: ...

    def spaces(self) -> list[Any]:
        """The layout of its observations and the bounds of its actions, as plain data."""
        return [self.observations.describe(), self.actions.describe()]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

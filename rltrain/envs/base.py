"""The interface through which training and evaluation step environments.

It always stands for several environments, each with a row in every array, so a single environment
is a set of one. sync.py implements it for separate environments, and vector.py for a vector
environment.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from rltrain.envs.info import Infos
from rltrain.envs.simulator import Simulator
from rltrain.support.arrays import Array
from rltrain.support.errors import RltrainError, is_closed_output
from rltrain.support.signals import is_from_simulator

# This many failed episodes in a row end the run, since the simulator is unlikely to recover.
MOST_IN_A_ROW = 20
# An episode that lasts this many steps shows that the simulator works, even if it then fails.
LONG_EPISODE = 1_000

Warn = Callable[[str], None]


class Outcome(NamedTuple):
    """What one step gave, with a row for each environment."""

    obs: Array  # The rows are flat. An episode that has ended gives its last observation.
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    done: np.ndarray  # The episode has ended or was given up, so the environment needs a reset.
    valid: np.ndarray  # The step is a transition to learn from, which a failed step is not.
    success: Sequence[bool | None]  # Each episode's success so far follows `env.success`.
    infos: Infos


class Environments(ABC):
    """A number of environments that are stepped together, and reset only when asked."""

    def __init__(self, simulator: Simulator, size: int, warn: Warn) -> None:
        """`simulator` is an instance in this process, which describes all the environments."""
        self.simulator = simulator
        self.size = size
        self.all_copies = np.arange(size)
        self.settings = simulator.settings
        self.observations = simulator.observations
        self.actions = simulator.actions
        self.dt = simulator.dt
        self.time_limit = simulator.time_limit
        self.failures = Failures(self.settings.on_error, warn)

    @abstractmethod
    def reset(self, indices: np.ndarray, seeds: Iterable[int]) -> Array:
        """Starts an episode in each of these environments, and returns their flat observations."""

    @abstractmethod
    def step(self, actions: Array) -> Outcome:
        """Steps each environment with its flat row of `actions`, in the environment's units."""

    @abstractmethod
    def raw(self, index: int) -> Any:
        """Returns one environment's latest observation, as the user's code gave it."""

    @abstractmethod
    def parts(self) -> Sequence["Environments"]:
        """Returns the smallest groups that can be seeded and stepped alone, all of one size."""

    @abstractmethod
    def wrappers_matter(self) -> bool:
        """Returns whether `env.wrappers` have changed an observation or an action so far."""

    @abstractmethod
    def close(self) -> None: ...

    @property
    def is_on_gpu(self) -> bool:
        """Whether the observations so far have been tensors on a GPU."""
        return False

    def spaces(self) -> list[Any]:
        """Returns the layout of the observations and the bounds of the actions, as plain data."""
        return [self.observations.describe(), self.actions.describe()]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Failures:
    """Applies `env.on_error` to a simulator's errors, and counts the episodes that are skipped."""

    def __init__(self, on_error: str, warn: Warn) -> None:
        self.skips = on_error == "skip_episode"
        self.warn = warn
        self.count = 0
        self.in_a_row = 0

    def excuse(self, error: Exception, length: int) -> None:
        """Raises the error again, unless the episode that failed at this length may be skipped."""
        if not self.skips or not is_from_simulator(error) or self.in_a_row >= MOST_IN_A_ROW:
            raise error
        if is_closed_output(error):  # The simulator only printed, and later output is discarded.
            return
        self.in_a_row = 1 if length >= LONG_EPISODE else self.in_a_row + 1
        if self.in_a_row >= MOST_IN_A_ROW:
            error.add_note(f"rltrain: {self.in_a_row} episodes in a row failed. Fix the cause.")
            raise error
        self.count += 1
        if self.count == 1:
            cause = str(error) if isinstance(error, RltrainError) else repr(error)
            self.warn(f"An episode failed and is skipped; later failures are only counted: {cause}")

    def episode_ended(self) -> None:
        self.in_a_row = 0

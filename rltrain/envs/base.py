"""The one interface to what is controlled. One environment is a batch of one.

What a simulator's failure does: `env.on_error`.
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

MOST_IN_A_ROW = 20
LONG_EPISODE = 1_000  # steps; so long a stretch shows that the simulator works


class Failures:
    def __init__(self, on_error: str, warn: Callable[[str], None]) -> None:
        self.skips, self.warn = on_error == "skip_episode", warn
        self.count = self.in_a_row = 0

    def excuse(self, error: Exception, length: int) -> None:
        """Raises the error again, unless the episode of that length so far may be skipped."""
        if not self.skips or not is_from_simulator(error) or self.in_a_row >= MOST_IN_A_ROW:
            raise error
        if is_closed_output(error):  # it prints into the void from now on
            return
        self.in_a_row = 1 if length >= LONG_EPISODE else self.in_a_row + 1
        if self.in_a_row >= MOST_IN_A_ROW:
            error.add_note(f"rltrain: {self.in_a_row} episodes in a row failed. Mend the cause.")
            raise error
        self.count += 1
        if self.count == 1:
            cause = str(error) if isinstance(error, RltrainError) else repr(error)
            self.warn(f"An episode failed and is skipped; later ones are only counted: {cause}")

    def episode_ended(self) -> None:
        self.in_a_row = 0


class Outcome(NamedTuple):
    """What a step has led to, with a row for each copy."""

    obs: Array  # flat. Where an episode has ended, its last
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    done: np.ndarray  # the episode has ended or was given up, so the copy needs a reset
    valid: np.ndarray  # false where there is no transition to learn from, as after a failure
    success: Sequence[bool | None]  # of each episode so far, by the rule of env.success
    infos: Infos


class Environments(ABC):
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
    def parts(self) -> Sequence["Environments"]:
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

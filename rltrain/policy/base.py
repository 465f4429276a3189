"""The interface that a trained policy shares with any other controller, and the closed loop."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from rltrain.policy.actions import Actions
from rltrain.policy.observations import Observations


class Readings(NamedTuple):
    """One observation from each of several environments."""

    flat: np.ndarray  # Each environment has a row of float32.
    raw: Callable[[int], Any]  # This gives one observation as its environment returned it.


class Controller(Protocol):
    """Maps observations to actions. Each row is an episode of its own, with its own state."""

    def reset(self) -> None:
        """Forgets the episodes so far."""

    def act(self, readings: Readings, applied: np.ndarray | None = None) -> np.ndarray:
        """Returns a flat action for each row, in the environment's units.

        `applied` is what the environment really got at the step before, if that was something else.
        """


class System(Protocol):
    """What a controller acts on, for one episode in each of its rows."""

    applied: np.ndarray | None  # The last actions were replaced by these, if they were.

    def begin(self) -> Readings:
        """Starts the episodes, and returns the first observations."""

    def step(self, actions: np.ndarray) -> Readings | None:
        """Returns the next observations, or None once every episode is over."""


def close_loop(system: System, controller: Controller) -> None:
    """Plays the controller to the episodes' end. Every closed loop outside training runs here."""
    readings: Readings | None = system.begin()
    controller.reset()
    while readings is not None:
        readings = system.step(controller.act(readings, system.applied))


class Target(Protocol):
    """What a controller must know of an environment or a plant before it can act there."""

    observations: Observations
    actions: Actions
    boundary: Any  # The user's own controller is called through this `Boundary`.

"""The one interface to a trained policy and to the user's own law."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from rltrain.policy.actions import Actions
from rltrain.policy.observations import Observations


class Readings(NamedTuple):
    """An observation from each copy of a plant."""

    flat: np.ndarray  # a float32 row for each
    raw: Callable[[int], Any]  # gives that of one copy, as the plant returned it


class Controller(Protocol):
    """Each row is an episode of its own, of which the controller keeps what it needs."""

    def reset(self) -> None:
        """Forgets the episodes so far."""

    def act(self, readings: Readings, applied: np.ndarray | None = None) -> np.ndarray:
        """A flat action for each row, in the plant's units.

        `applied` is what the plant really got at the step before, if that was something else.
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

"""The one interface to a trained policy and to the user's own law."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np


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

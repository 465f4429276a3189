"""The user's own controller, such as a PID, which a policy is compared with."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from rltrain.controllers.base import Readings
from rltrain.spaces.actions import Actions
from rltrain.support.boundary import Boundary
from rltrain.support.errors import BadInput
from rltrain.support.imports import check_arguments, locate

CONTRACT = (
    "Give a function from observation to action, or a class that takes no arguments and whose "
    "instances are such functions."
)


class Law:
    """The user's function or class, found and checked."""

    def __init__(self, name: str, key: str, kwargs: Mapping[str, Any] | None = None) -> None:
        """`name` is `module:name`, and `key` is the setting that gave it."""
        self.label, self.kwargs = f"{key}={name}", kwargs or {}
        self.found: Any = locate(name, key)
        self.first: Any = self.found
        if inspect.isclass(self.found):
            if kwargs:
                check_arguments(self.found, key, 0, kwargs)
            else:
                self._refuse_unless_takes(self.found, 0)
            self.first = self.another()
        elif kwargs:
            raise BadInput(f"{key}.{min(kwargs)} is an argument for a class, and {name} is none.")
        self._refuse_unless_takes(self.first, 1)

    def _refuse_unless_takes(self, function: Any, count: int) -> None:
        try:
            inspect.signature(function).bind(*[None] * count)
        except ValueError:  # compiled code may have no signature
            pass
        except TypeError as error:
            raise BadInput(f"{self.label} cannot be called: {error}. {CONTRACT}") from None

    def another(self) -> Any:
        """One with a state of its own."""
        if inspect.isclass(self.found):
            return self.found(**copy.deepcopy(self.kwargs))
        if inspect.isroutine(self.found) and hasattr(self.found, "reset"):
            raise BadInput(
                f"{self.label} has one state, and this plant is a batch. Make it a class."
            )
        return copy.deepcopy(self.found)


class OwnController:
    def __init__(self, law: Law, copies: int, actions: Actions, boundary: Boundary) -> None:
        """It runs behind its plant's `boundary`, and so shares that one's modes and seeds."""
        self.label, self.actions, self.boundary = law.label, actions, boundary
        self.functions = [law.first, *(law.another() for _ in range(copies - 1))]

    def reset(self) -> None:
        for function in self.functions:
            if hasattr(function, "reset"):
                self.boundary.call(function.reset)

    def act(self, readings: Readings, applied: np.ndarray | None = None) -> np.ndarray:
        def results() -> list[Any]:
            return [function(readings.raw(i)) for i, function in enumerate(self.functions)]

        return np.array([self._checked(result) for result in self.boundary.call(results)])

    def _checked(self, result: Any) -> np.ndarray:
        like = self.actions.low
        try:
            action = np.array(self.actions.joined(result), np.float64)
        except (LookupError, TypeError, ValueError):
            action = None
        if result is None or action is None or action.squeeze().shape != like.squeeze().shape:
            got = f"shape {action.shape}" if action is not None and action.ndim else repr(result)
            raise BadInput(
                f"{self.label} returned {got}, but an action has shape {like.shape}. Return that."
            )
        if not np.isfinite(action).all():
            raise BadInput(f"{self.label} returned {action}. Make it return finite actions.")
        return action.ravel()

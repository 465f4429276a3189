"""The user's own controller, such as a PID, which a policy is compared with."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from rltrain.envs.environment import Environment
from rltrain.support.errors import BadInput
from rltrain.support.imports import locate

CONTRACT = (
    "Give a function from observation to action, or a class that takes no arguments and whose "
    "instances are such functions."
)


class Controller:
    """It sees the observation as the environment gives it, and acts in the environment's units."""

    def __init__(self, name: str, key: str) -> None:
        """`name` is `module:name`, and `key` is the setting that gave it."""
        self.label = f"{key}={name}"
        found: Any = locate(name, key)
        if inspect.isclass(found):
            self._refuse_unless_takes(found, 0)
            found = found()
        self._refuse_unless_takes(found, 1)
        self.function = found
        self.limited = 0  # of this episode's actions, those that had to be clipped

    def _refuse_unless_takes(self, function: Callable[..., Any], count: int) -> None:
        try:
            inspect.signature(function).bind(*[None] * count)
        except ValueError:  # compiled code may have no signature
            pass
        except TypeError as error:
            raise BadInput(f"{self.label} cannot be called: {error}. {CONTRACT}") from None

    def begin(self, env: Environment) -> None:
        self.limited = 0
        if hasattr(self.function, "reset"):
            env.boundary.call(self.function.reset)

    def choose(self, env: Environment) -> np.ndarray:
        """The action for the environment's present observation, within the bounds."""
        result, like = env.boundary.call(self.function, env.raw), env.actions.low
        try:
            action = np.array(env.actions.joined(result), np.float64)
        except (LookupError, TypeError, ValueError):
            action = None
        if result is None or action is None or action.squeeze().shape != like.squeeze().shape:
            got = f"shape {action.shape}" if action is not None and action.ndim else repr(result)
            raise BadInput(
                f"{self.label} returned {got}, but an action has shape {like.shape}. Return that."
            )
        if not np.isfinite(action).all():
            raise BadInput(f"{self.label} returned {action}. Make it return finite actions.")
        wanted = action.reshape(like.shape)
        allowed = wanted.clip(like, env.actions.high)
        self.limited += not np.allclose(allowed, wanted, rtol=1e-6, atol=0)  # beyond rounding
        return allowed.astype(like.dtype)

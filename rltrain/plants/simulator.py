"""An instance of the user's environment, and what can be known of it without playing."""

import copy
import traceback
from collections.abc import Callable, Iterator
from numbers import Real
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import TimeLimit

from rltrain.config.schema import Env
from rltrain.plants.finding import load
from rltrain.plants.make import make
from rltrain.plants.rendering import allow_rendering_without_a_screen
from rltrain.plants.wrappers import ChangeWatch
from rltrain.spaces.actions import Actions, is_unbounded
from rltrain.spaces.observations import Observations
from rltrain.support import imports, modes
from rltrain.support.boundary import Boundary, Result
from rltrain.support.errors import BadInput
from rltrain.support.unwinding import signals_held

# A module is imported once, but each of its instances expects the modes that importing it set.
_set_by_import: dict[str, modes.Modes] = {}


def import_simulator(name: str) -> ModuleType:
    """Imports a module ahead of its environment, and keeps the modes that it sets for that."""
    boundary = Boundary({})
    before = boundary.outside | boundary.own
    try:
        module = boundary.call(imports.import_module, name, "env")
    finally:
        boundary.release()
    _set_by_import.setdefault(name, modes.changed(before, boundary.own))
    return module


class Simulator:
    def __init__(
        self,
        settings: Env,
        training: bool = False,
        seed: int = 0,
        spec: EnvSpec | None = None,
        **extra_kwargs: Any,
    ) -> None:
        """`seed` is for the global generators while it is built. `spec` saves looking up the id."""
        self.settings, module = settings, settings.id.rpartition(":")[0] or settings.id
        self.is_scored = not (training and settings.train_wrappers)  # or is just like one that is
        if settings.pixels:
            allow_rendering_without_a_screen()
        self.boundary = boundary = Boundary(_set_by_import.get(module, {}))
        try:
            before = boundary.outside | boundary.own
            self.spec = spec or boundary.call(load, settings.id)
            _set_by_import.setdefault(module, modes.changed(before, boundary.own))
            boundary.seed(seed)
            self.env: Any = boundary.call(make, self.spec, settings, training, **extra_kwargs)
        finally:
            boundary.release()
        try:
            self._describe()
        except BadInput as error:
            self.close()
            raise BadInput(f"{settings.id}: {error}") from None

    def _describe(self) -> None:
        settings, inner = self.settings, self.env.unwrapped
        self.observation_space = self.env.observation_space
        self.observations = Observations.of(self.observation_space)
        self.actions = Actions.of(self.env.action_space, settings.action_low, settings.action_high)
        if inner.action_space is self.env.action_space and is_unbounded(inner.action_space):
            # Code that scales by its own range would divide by infinity.
            given = self.actions
            inner.action_space = gym.spaces.Box(given.low, given.high, dtype=given.low.dtype.type)
        self.action_space = copy.deepcopy(self.env.action_space)  # as it was at first
        limits = [w._max_episode_steps for w in self.wrappers() if isinstance(w, TimeLimit)]
        # Both count the policy's steps.
        repeat = settings.action_repeat
        self.time_limit: int | None = -(-min(limits) // repeat) if limits else None
        dt = getattr(inner, "dt", None)  # MuJoCo's name for it, and most plants'
        self.dt = float(dt) * repeat if isinstance(dt, Real) and float(dt) > 0 else None

    def wrappers(self) -> Iterator[gym.Wrapper]:
        env = self.env
        while isinstance(env, gym.Wrapper):
            yield env
            env = env.env

    def wrappers_matter(self) -> bool:
        watches = (wrapper for wrapper in self.wrappers() if isinstance(wrapper, ChangeWatch))
        return any(watch.has_seen_a_change for watch in watches)

    def method(self, name: str) -> Callable[..., Any] | None:
        """Of the environment, or of one of its wrappers."""
        return self.env.get_wrapper_attr(name) if self.env.has_wrapper_attr(name) else None

    def unchanged_by(self, function: Callable[[], Result]) -> Result:
        """Calls a function that uses the environment, and takes back what it did to it."""
        attributes = vars(self.env.unwrapped)
        before = dict(attributes)
        mutable = np.ndarray | np.random.Generator
        attributes |= {k: copy.deepcopy(v) for k, v in before.items() if isinstance(v, mutable)}
        try:
            return self.boundary.aside(function)
        finally:
            attributes.clear()
            attributes |= before

    def close(self) -> None:
        with signals_held():  # this is where a rig turns its heater off
            self.boundary.seed(0)
            try:
                self.boundary.call(self.env.close)
            except Exception:  # it must not hide how the run itself ended
                traceback.print_exc()
            finally:
                self.boundary.release()

"""One instance of the user's environment, and what can be known of it without stepping it."""

import copy
import math
import os
import sys
from collections.abc import Callable, Iterator
from numbers import Integral, Real
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorRewardWrapper, VectorWrapper
from gymnasium.wrappers import TimeLimit, vector

from rltrain.config.schema import Env
from rltrain.envs.isolation import Boundary, Modes, changed
from rltrain.envs.make import attribute, is_batch, source_of
from rltrain.envs.wrappers import ChangeWatch
from rltrain.policy.actions import Actions, is_unbounded
from rltrain.policy.observations import Observations
from rltrain.support import imports
from rltrain.support.errors import BadInput

T = TypeVar("T")
# These wrappers of a vector environment change neither observations nor actions.
HARMLESS_WRAPPERS = (VectorRewardWrapper, gym.RewardWrapper, vector.RecordEpisodeStatistics)

# A module is imported once, but each of its instances expects the modes that importing it set.
# The key is the module, since its name may come to mean another, or else the environment's id.
_set_by_import: dict[ModuleType | str, Modes] = {}


class Simulator:
    """Builds a single or vector environment behind a `Boundary`, and describes its spaces."""

    def __init__(
        self,
        settings: Env,
        training: bool = False,
        seed: int = 0,
        spec: EnvSpec | None = None,
        num_envs: int = 1,
        **extra_kwargs: Any,
    ) -> None:
        """`seed` seeds the global generators for the build, and `spec` saves looking up the id.

        `num_envs` applies only if the id gives a vector environment.
        """
        self.settings = settings
        self.source = source_of(settings)
        # An instance without training's wrappers is scored, or is wrapped like one that is.
        self.is_scored = not (training and settings.train_wrappers)
        if settings.pixels:
            _allow_rendering_without_a_screen()
        module = settings.id.rpartition(":")[0] or settings.id
        self.boundary = Boundary(_set_by_import.get(sys.modules.get(module, module), {}))
        try:
            self.spec = spec or _importing(module, self.boundary, self.source.find)
            self.boundary.seed(seed)
            self.env: Any = self.boundary.call(
                self.source.make, self.spec, training, num_envs, extra_kwargs
            )
        finally:
            self.boundary.release()
        try:
            self.is_batch = is_batch(self.env)
            self._read_spaces()
        except BadInput as error:
            self.close()
            raise BadInput(f"{settings.id}: {error}") from None
        self.time_limit = self._time_limit()
        self.dt = self._dt()

    def _read_spaces(self) -> None:
        self.observation_space = self._space("observation_space")
        self.observations = Observations.of(self.observation_space)
        space = self.present_action_space()
        self.actions = Actions.of(space, self.settings.action_low, self.settings.action_high)
        inner = self.env.unwrapped
        if not self.is_batch and inner.action_space is space and is_unbounded(space):
            # An environment that scales actions by its own range would divide by infinity.
            low = self.actions.low
            inner.action_space = gym.spaces.Box(low, self.actions.high, dtype=low.dtype.type)
        self.action_space = copy.deepcopy(self.present_action_space())

    def _space(self, name: str) -> gym.Space:
        return attribute(self.env, f"single_{name}" if self.is_batch else name)

    def _time_limit(self) -> int | None:
        """Returns the shortest time limit of any layer, in the policy's steps."""
        found: list[Any] = [
            layer._max_episode_steps for layer in self.layers() if isinstance(layer, TimeLimit)
        ]
        if self.is_batch:
            found.append(attribute(self.env, "max_episode_steps"))
            found.append(attribute(self.env, "max_episode_length"))
            found.append(self.settings.max_episode_steps or self.spec.max_episode_steps)
        limits = [int(limit) for limit in found if isinstance(limit, Integral) and int(limit) > 0]
        return math.ceil(min(limits) / self.settings.action_repeat) if limits else None

    def _dt(self) -> float | None:
        """Returns the seconds of one step of the policy, from Isaac Lab's or MuJoCo's attribute."""
        inner = self.env.unwrapped
        dt = getattr(inner, "step_dt", None) or getattr(inner, "dt", None)
        if isinstance(dt, Real) and float(dt) > 0:
            return float(dt) * self.settings.action_repeat
        return None

    def present_action_space(self) -> gym.Space:
        """Returns one environment's action space now. `action_space` is what it was at first."""
        return self._space("action_space")

    def layers(self) -> Iterator[Any]:
        """Yields the wrappers from the outside in, and then the environment.

        A `SyncVectorEnv` is followed by the layers of its first environment.
        """
        env = self.env
        while True:
            yield env
            if isinstance(env, gym.Wrapper | VectorWrapper):
                env = env.env
            elif isinstance(env, gym.vector.SyncVectorEnv):
                env = env.envs[0]
            else:
                return

    def wrappers_matter(self) -> bool:
        """Returns whether `env.wrappers` have changed an observation or an action so far."""
        layers = list(self.layers())
        if not self.is_batch:
            return any(isinstance(w, ChangeWatch) and w.has_seen_a_change for w in layers)
        # Nothing watches a vector environment's wrappers, so only their classes can tell.
        first = 0 if self.is_scored else len(self.settings.train_wrappers)
        wrappers = layers[first : first + len(self.settings.wrappers)]
        return not all(isinstance(wrapper, HARMLESS_WRAPPERS) for wrapper in wrappers)

    def method(self, name: str) -> Callable[..., Any] | None:
        """Returns the method of the outermost layer that has it, or None."""
        return next((getattr(layer, name) for layer in self.layers() if hasattr(layer, name)), None)

    def unchanged_by(self, function: Callable[[], T]) -> T:
        """Calls a function that uses the environment, and then restores the environment's state."""
        innermost = list(self.layers())[-1]
        attributes = vars(innermost.unwrapped)
        before = dict(attributes)
        for name, value in before.items():
            if isinstance(value, np.ndarray | np.random.Generator):  # These change in place.
                attributes[name] = copy.deepcopy(value)
        try:
            return self.boundary.call_without_drawing(function)
        finally:
            attributes.clear()
            attributes.update(before)

    def close(self) -> None:
        # Closing is where real hardware turns its heater off, so no signal may interrupt it.
        self.boundary.close(self.env.close)


def import_simulator(name: str) -> ModuleType:
    """Imports an environment's module early, without letting it set this process's modes."""
    boundary = Boundary({})
    try:
        return _importing(name, boundary, lambda: imports.import_module(name, "env"))
    finally:
        boundary.release()


def _importing(module: str, boundary: Boundary, function: Callable[[], T]) -> T:
    """Calls a function that imports the module, and notes which modes the import has set."""
    before = boundary.outside | boundary.own
    result = boundary.call(function)
    _set_by_import.setdefault(sys.modules.get(module, module), changed(before, boundary.own))
    return result


def _allow_rendering_without_a_screen() -> None:
    """MuJoCo picks its OpenGL library when it is imported, and by default that needs a screen."""
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        has_gpu = Path("/dev/nvidiactl").exists() or Path("/dev/dri").exists()
        os.environ.setdefault("MUJOCO_GL", "egl" if has_gpu else "osmesa")
        os.environ.setdefault("SDL_VIDEODRIVER", "offscreen")
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")

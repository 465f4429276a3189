"""The user's environment as rltrain sees it."""

import copy
import traceback
from collections.abc import Callable, Iterator
from numbers import Real
from types import ModuleType
from typing import Any, NamedTuple, Self

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import TimeLimit

from rltrain.envs.actions import Actions, is_unbounded
from rltrain.envs.boundary import Boundary, Result
from rltrain.envs.history import Frames, History
from rltrain.envs.info import plain, success
from rltrain.envs.make import load, make
from rltrain.envs.observations import Observations
from rltrain.envs.pictures import allow_rendering_without_a_screen
from rltrain.envs.rewards import as_reward
from rltrain.envs.wrappers import ChangeWatch, before_self_reset
from rltrain.settings.schema import Env
from rltrain.support import imports, modes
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


class Outcome(NamedTuple):
    """What an action leads to."""

    obs: np.ndarray
    reward: float
    terminated: bool
    truncated: bool
    info: dict[str, Any]
    success: bool | None  # of the episode so far, by the rule of env.success


class Environment:
    """It takes actions in [-1, 1], and gives the flat observation followed by its history."""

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
            self.env = boundary.call(make, self.spec, settings, training, **extra_kwargs)
        finally:
            boundary.release()
        try:
            low, high = settings.action_low, settings.action_high
            self.actions = Actions.of(self.env.action_space, low, high)
            self.observations = Observations.of(self.env.observation_space)
        except BadInput as error:
            self.close()
            raise BadInput(f"{settings.id}: {error}") from None
        self.history = History(settings.history, self.observations.size, self.actions.size)
        if settings.frames > 1:
            self.history = Frames(settings.frames - 1, self.observations.size, self.actions.size)
        inner = self.env.unwrapped
        if inner.action_space is self.env.action_space and is_unbounded(inner.action_space):
            # Code that scales by its own range would divide by infinity.
            given = self.actions
            inner.action_space = gym.spaces.Box(given.low, given.high, dtype=given.low.dtype.type)
        self.action_space = copy.deepcopy(self.env.action_space)  # as it was at first
        self.watch = next((w for w in self.wrappers() if isinstance(w, ChangeWatch)), None)
        limits = [w._max_episode_steps for w in self.wrappers() if isinstance(w, TimeLimit)]
        # Both count the policy's steps.
        repeat = settings.action_repeat
        self.time_limit: int | None = -(-min(limits) // repeat) if limits else None
        dt = getattr(inner, "dt", None)  # MuJoCo's name for it, and most plants'
        self.step_seconds = float(dt) * repeat if isinstance(dt, Real) and float(dt) > 0 else None

    def wrappers(self) -> Iterator[gym.Wrapper]:
        env = self.env
        while isinstance(env, gym.Wrapper):
            yield env
            env = env.env

    @property
    def wrappers_matter(self) -> bool:
        """Whether `env.wrappers` have changed an observation or an action so far."""
        return self.watch is not None and self.watch.has_seen_a_change

    def reset(self, seed: int) -> np.ndarray:
        self.boundary.seed(seed)
        return self.boundary.call(self._reset, seed)

    def _reset(self, seed: int) -> np.ndarray:
        self.raw = self.env.reset(seed=seed)[0]  # the observation as the environment gave it
        self.input = self.history.start(self.observations.flatten(self.raw))
        self.succeeded: bool | None = None
        return self.input

    def step(self, action: np.ndarray) -> Outcome:
        return self.boundary.call(self._step, action, self.actions.scale(action))

    def step_in_units(self, in_units: np.ndarray) -> Outcome:
        return self.boundary.call(
            self._step, self.actions.unscale(in_units.ravel()), in_units.copy()
        )

    def _step(self, action: np.ndarray, in_units: np.ndarray) -> Outcome:
        self.raw, reward, terminated, truncated, info = self.env.step(self.actions.nested(in_units))
        if info and (terminated or truncated):  # a wrapper may have reset it
            self.raw, info = before_self_reset(self.raw, info)
        self.input = self.history.advance(self.input, action, self.observations.flatten(self.raw))
        if not (self.succeeded and self.settings.success == "any"):
            self.succeeded = success(info) if info else None
        ending, info = (bool(terminated), bool(truncated)), plain(info) if info else {}
        return Outcome(self.input, as_reward(reward), *ending, info, self.succeeded)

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

    def spaces(self) -> list[Any]:
        """The layout of its observations and the bounds of its actions, as plain data."""
        return [self.observations.describe(), self.actions.describe()]

    def close(self) -> None:
        with signals_held():  # this is where a rig turns its heater off
            self.boundary.seed(0)
            try:
                self.boundary.call(self.env.close)
            except Exception:  # it must not hide how the run itself ended
                traceback.print_exc()
            finally:
                self.boundary.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

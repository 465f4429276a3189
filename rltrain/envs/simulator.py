"""An instance of the user's environment, and what can be known of it without playing."""

import copy
import traceback
from collections.abc import Callable, Iterator
from numbers import Integral, Real
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorRewardWrapper, VectorWrapper
from gymnasium.wrappers import TimeLimit, vector

from rltrain.config.schema import Env
from rltrain.envs import isolation, make
from rltrain.envs.isolation import Boundary, Result
from rltrain.envs.make import attribute, is_batch
from rltrain.envs.wrappers import ChangeWatch, allow_rendering_without_a_screen
from rltrain.policy.actions import Actions, is_unbounded
from rltrain.policy.observations import Observations
from rltrain.support import imports
from rltrain.support.errors import BadInput
from rltrain.support.signals import signals_held

# A module is imported once, but each of its instances expects the modes that importing it set.
_set_by_import: dict[str, isolation.Modes] = {}


def import_simulator(name: str) -> ModuleType:
    """Imports a module ahead of its environment, and keeps the modes that it sets for that."""
    boundary = Boundary({})
    before = boundary.outside | boundary.own
    try:
        module = boundary.call(imports.import_module, name, "env")
    finally:
        boundary.release()
    _set_by_import.setdefault(name, isolation.changed(before, boundary.own))
    return module


class Simulator:
    def __init__(
        self,
        settings: Env,
        training: bool = False,
        seed: int = 0,
        spec: EnvSpec | None = None,
        copies: int = 1,
        **extra_kwargs: Any,
    ) -> None:
        """`seed` is for the global generators while it is built. `spec` saves looking up the id.

        `copies` is its size, if it is a batch.
        """
        self.settings, module = settings, settings.id.rpartition(":")[0] or settings.id
        self.source = make.source_of(settings)
        self.is_scored = not (training and settings.train_wrappers)  # or is just like one that is
        if settings.pixels:
            allow_rendering_without_a_screen()
        self.boundary = boundary = Boundary(_set_by_import.get(module, {}))
        try:
            before = boundary.outside | boundary.own
            self.spec = spec or boundary.call(self.source.find)
            _set_by_import.setdefault(module, isolation.changed(before, boundary.own))
            boundary.seed(seed)
            self.env: Any = boundary.call(
                self.source.make, self.spec, training, copies, extra_kwargs
            )
        finally:
            boundary.release()
        try:
            self._describe()
        except BadInput as error:
            self.close()
            raise BadInput(f"{settings.id}: {error}") from None

    def _describe(self) -> None:
        settings, inner, self.is_batch = self.settings, self.env.unwrapped, is_batch(self.env)
        self.observation_space = self._space("observation_space")
        self.observations = Observations.of(self.observation_space)
        space = self.present_action_space()
        self.actions = Actions.of(space, settings.action_low, settings.action_high)
        if not self.is_batch and inner.action_space is space and is_unbounded(space):
            # Code that scales by its own range would divide by infinity.
            given = self.actions
            inner.action_space = gym.spaces.Box(given.low, given.high, dtype=given.low.dtype.type)
        self.action_space = copy.deepcopy(self.present_action_space())
        # Both count the policy's steps.
        repeat, limit = settings.action_repeat, min(self._time_limits(), default=None)
        self.time_limit: int | None = limit and -(-limit // repeat)
        dt = getattr(inner, "step_dt", None) or getattr(inner, "dt", None)  # Isaac Lab's; MuJoCo's
        self.dt = float(dt) * repeat if isinstance(dt, Real) and float(dt) > 0 else None

    def _space(self, name: str) -> gym.Space:
        return attribute(self.env, f"single_{name}" if self.is_batch else name)

    def present_action_space(self) -> gym.Space:
        """Of one copy. `action_space` is what it was at first."""
        return self._space("action_space")

    def _time_limits(self) -> list[int]:
        limits: list[Any] = [
            w._max_episode_steps for w in self.layers() if isinstance(w, TimeLimit)
        ]
        if self.is_batch:
            limits += [
                attribute(self.env, name) for name in ("max_episode_steps", "max_episode_length")
            ]
            limits.append(self.settings.max_episode_steps or self.spec.max_episode_steps)
        return [int(limit) for limit in limits if isinstance(limit, Integral) and int(limit) > 0]

    def layers(self) -> Iterator[Any]:
        """From the outermost wrapper inwards. A batch of environments leads on to its first."""
        env = self.env
        while env is not None:
            yield env
            if isinstance(env, gym.Wrapper | VectorWrapper):
                env = env.env
            else:
                env = env.envs[0] if isinstance(env, gym.vector.SyncVectorEnv) else None

    def wrappers_matter(self) -> bool:
        if self.is_batch:  # nothing watches these, so only their kinds can tell
            skipped = len(self.settings.train_wrappers) if not self.is_scored else 0
            added = list(self.layers())[skipped:][: len(self.settings.wrappers)]
            harmless = VectorRewardWrapper, gym.RewardWrapper, vector.RecordEpisodeStatistics
            return not all(isinstance(wrapper, harmless) for wrapper in added)
        watches = (layer for layer in self.layers() if isinstance(layer, ChangeWatch))
        return any(watch.has_seen_a_change for watch in watches)

    def method(self, name: str) -> Callable[..., Any] | None:
        """Of the environment, or of one of its wrappers."""
        return next((getattr(layer, name) for layer in self.layers() if hasattr(layer, name)), None)

    def unchanged_by(self, function: Callable[[], Result]) -> Result:
        """Calls a function that uses the environment, and takes back what it did to it."""
        *_, innermost = self.layers()
        attributes = vars(innermost.unwrapped)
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

"""Builds the environment that the settings name, with its arguments, time limit and wrappers.

The user's class or function, the *creator*, gives either a single environment or a vector
environment. Often only calling it shows which, so a wrong guess is closed and built again.
"""

import copy
import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import VectorEnv

from rltrain.config.problems import problem_of
from rltrain.config.schema import Env
from rltrain.envs.registry import blaming_input, find_spec, load
from rltrain.envs.wrappers import ActionRepeat, ApiCheck, ChangeWatch, Rendered, Tap
from rltrain.support import imports
from rltrain.support.errors import BadInput


class Source:
    """Finds and builds the environment that the settings name. A problem may subclass it."""

    def __init__(self, settings: Env) -> None:
        self.settings = settings

    def check(self) -> None:
        """Refuses what is wrong with the names and the arguments, without building anything."""
        spec = self.find()
        for training in (False, True):
            builder = _Builder(spec, self.settings, training)
            builder.arguments({"num_envs": 1} if "num_envs" in builder.parameters else {})
        for name in ("wrappers", "train_wrappers"):
            key = f"env.{name}"
            for wrapper in getattr(self.settings, name):
                kwargs = _with_target(wrapper)
                maker = imports.locate(kwargs.pop("_target_"), key)
                imports.check_arguments(maker, key, 1, kwargs)

    def find(self) -> EnvSpec:
        """Imports the environment's module, and returns its spec."""
        return load(self.settings.id)

    def known_spec(self) -> EnvSpec | None:
        """Returns the spec for another process, which may not be able to look it up."""
        return find_spec(self.settings.id)

    def make(self, spec: EnvSpec, training: bool, num_envs: int, extra: dict[str, Any]) -> Any:
        """Returns a single environment, or a vector environment of `num_envs` if the id gives one.

        `extra` has further keyword arguments for the creator.
        """
        settings = self.settings
        builder = _Builder(spec, settings, training)
        may_be_vector = _is_subclass(builder.creator, VectorEnv) or "num_envs" in builder.parameters
        if may_be_vector and "num_envs" not in settings.kwargs:
            with suppress(_IsSingle):
                return builder.vector(num_envs, extra)
        try:
            return builder.single(extra)
        except TypeError as error:  # The creator may pass its keywords to code that needs the size.
            if not (builder.takes_any_keyword and "'num_envs'" in str(error)):
                raise
        except _IsVector:
            if "num_envs" in settings.kwargs:
                raise BadInput(
                    "A vector environment's size is env.num_envs, not env.kwargs.num_envs."
                ) from None
            if not builder.takes_any_keyword:
                raise BadInput(
                    f"{settings.id} makes a vector environment. Give it a parameter num_envs, and "
                    "pass num_envs on to the vector environment."
                ) from None
        return builder.vector(num_envs, extra)

    @property
    def is_harmless_to_build(self) -> bool:
        """A registered suite's simulator moves nothing, but the user's own class might."""
        return ":" not in self.settings.id

    @property
    def most_scored_at_once(self) -> int:
        """Returns the size of the largest vector environment that scoring may build."""
        return self.settings.num_envs

    def signal_names(self) -> list[str] | None:
        """Returns names for the observation's entries and then the action's, if it has any."""
        return None

    def reachable(self, env: Any, actions: np.ndarray) -> np.ndarray:
        """Returns the nearest actions that the actuators of `env` can follow at this step."""
        return actions


def source_of(settings: Env) -> Source:
    return problem_of(settings).part("source")(settings)


def is_batch(env: Any) -> bool:
    """Returns whether this is a vector environment. Isaac Lab's and ManiSkill's are `gym.Env`s."""
    names = ("num_envs", "single_observation_space", "single_action_space")
    return isinstance(env, VectorEnv) or all(attribute(env, name) is not None for name in names)


def attribute(env: Any, name: str) -> Any:
    """Returns an attribute of the outermost wrapper or environment that has it, or None."""
    while not hasattr(env, name) and isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        env = env.env
    return getattr(env, name, None)


class _IsSingle(Exception):
    """A creator that takes `num_envs` has given a single environment."""


class _IsVector(Exception):
    """A creator that was asked for a single environment has given a vector environment."""


class _Builder:
    """Calls an environment's creator with the arguments of the settings, and wraps the result."""

    def __init__(self, spec: EnvSpec, settings: Env, training: bool) -> None:
        self.spec = spec
        self.settings = settings
        self.train_kwargs = settings.train_kwargs if training else {}
        self.train_wrappers = settings.train_wrappers if training else []
        self.kwargs_key = "env.kwargs or env.train_kwargs" if self.train_kwargs else "env.kwargs"
        self.time_limit = settings.max_episode_steps or spec.max_episode_steps
        self.creator = _creator(spec, settings)
        self.parameters: Mapping[str, inspect.Parameter] = {}
        with suppress(ValueError):  # Compiled code may have no signature.
            self.parameters = inspect.signature(self.creator).parameters
        self.takes_any_keyword = any(p.kind == p.VAR_KEYWORD for p in self.parameters.values())

    def arguments(self, extra: dict[str, Any]) -> dict[str, Any]:
        """Returns the creator's keyword arguments, after checking them against its signature."""
        given = _merged(self.settings.kwargs, self.train_kwargs)
        kwargs = self.spec.kwargs | copy.deepcopy(given) | extra
        if self.settings.pixels:
            rendering = kwargs | {"render_mode": "rgb_array"}
            with suppress(BadInput):  # An environment without render_mode may render all the same.
                imports.check_arguments(self.creator, self.kwargs_key, 0, rendering)
                kwargs = rendering
        imports.check_arguments(self.creator, self.kwargs_key, 0, kwargs)
        return kwargs

    def single(self, extra: dict[str, Any]) -> gym.Env:
        """Builds the environment as `gym.make` does, and adds the wrappers of the settings."""
        settings = self.settings
        env = self._as_registered(extra)
        if settings.wrappers:
            tap = Tap(env)
            env = ChangeWatch(_wrapped(tap, settings.wrappers, "env.wrappers"), tap)
        env = _wrapped(env, self.train_wrappers, "env.train_wrappers")
        if settings.action_repeat > 1:
            env = ActionRepeat(env, settings.action_repeat)
        if settings.pixels:
            env = Rendered(env, settings.pixels)
        return env

    def vector(self, num_envs: int, extra: dict[str, Any]) -> Any:
        """Builds a vector environment, and adds the wrappers of the settings."""
        extra = {"num_envs": num_envs} | extra
        if self.time_limit and "max_episode_steps" in self.parameters:
            extra["max_episode_steps"] = self.time_limit
        kwargs = self.arguments(extra)
        with blaming_input(self.settings.id, kwargs, self.kwargs_key):
            env = self._create(kwargs)
        with ExitStack() as on_failure:
            if hasattr(env, "close"):
                on_failure.callback(env.close)
            if not is_batch(env):
                raise _IsSingle
            self._check_vector(env, num_envs)
            if "max_episode_steps" in extra and attribute(env, "max_episode_steps") is None:
                # The attribute tells `VectorEnvs` that the environment keeps this limit itself.
                env.max_episode_steps = self.time_limit
            env = _wrapped(env, self.settings.wrappers, "env.wrappers")
            env = _wrapped(env, self.train_wrappers, "env.train_wrappers")
            on_failure.pop_all()
        return env

    def _as_registered(self, extra: dict[str, Any]) -> gym.Env:
        def create_single(**kwargs: Any) -> gym.Env:
            env = self._create(kwargs)
            if is_batch(env):
                env.close()
                raise _IsVector
            return env

        if hasattr(self.creator, "metadata"):  # gym.make looks there for the render modes.
            vars(create_single)["metadata"] = self.creator.metadata
        # The arguments go in a spec, where their names cannot clash with those of gym.make.
        bare = copy.copy(self.spec)
        bare.entry_point = create_single
        bare.additional_wrappers = ()
        bare.kwargs = self.arguments(extra)
        with blaming_input(self.settings.id, bare.kwargs, self.kwargs_key):
            env: Any = gym.make(bare, max_episode_steps=-1, disable_env_checker=True)
        wrappers = self.spec.additional_wrappers
        if wrappers and env.spec:  # The creator may have applied the first of them itself.
            wrappers = wrappers[len(env.spec.additional_wrappers) :]
        # ApiCheck must see the environment's own results, so the time limit goes outside it.
        env = ApiCheck(env)
        if self.time_limit:
            env = gym.wrappers.TimeLimit(env, self.time_limit)
        for wrapper in wrappers:
            kwargs = copy.deepcopy(wrapper.kwargs or {})
            env = load_env_creator(wrapper.entry_point)(env=env, **kwargs)
        return env

    def _create(self, kwargs: dict[str, Any]) -> Any:
        env = self.creator(**kwargs)
        if hasattr(env, "env_method") and hasattr(env, "step_wait"):
            env.close()
            raise BadInput(
                f"{self.settings.id} is a Stable-Baselines3 VecEnv. Give the environment inside "
                "it, with env.num_envs: env=Pendulum-v1 env.num_envs=8. Or give a Gymnasium "
                "VectorEnv."
            )
        return env

    def _check_vector(self, env: Any, num_envs: int) -> None:
        name = self.settings.id
        needed = _needed_for_vector(self.settings)
        if needed:
            raise BadInput(f"{name} is a vector environment, which needs {needed}.")
        size = attribute(env, "num_envs")
        if size != num_envs:
            raise BadInput(
                f"{name} was asked for num_envs={num_envs} and made {size}. Make it pass num_envs "
                "on to the vector environment, since evaluation and training need different "
                "numbers."
            )


def _creator(spec: EnvSpec, settings: Env) -> Callable[..., Any]:
    """Loads the entry point. Of an id that has both kinds, the settings choose one."""
    has_wrappers = settings.wrappers or settings.train_wrappers or spec.additional_wrappers
    suits_vector = settings.num_envs > 1 and not has_wrappers and not _needed_for_vector(settings)
    entry_point: Any = spec.entry_point
    if spec.vector_entry_point and (suits_vector or not entry_point):
        entry_point = spec.vector_entry_point
    with blaming_input(settings.id):
        return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point


def _needed_for_vector(settings: Env) -> str | None:
    """Returns an override that a vector environment would need, or None if the settings suit it."""
    if settings.subprocess:
        return "env.subprocess=false"
    if settings.pixels:
        return "env.pixels=null"
    if settings.action_repeat > 1:
        return "env.action_repeat=1"
    return None


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Returns `base` with the changes, which also reach into nested dicts."""
    merged = base | changes
    for key, change in changes.items():
        if isinstance(change, dict) and isinstance(base.get(key), dict):
            merged[key] = _merged(base[key], change)
    return merged


def _wrapped(env: Any, wrappers: list[Any], key: str) -> Any:
    for wrapper in map(_with_target, wrappers):
        name = wrapper["_target_"]
        maker = imports.locate(name, key)
        if isinstance(env, VectorEnv) and _is_subclass(maker, gym.Wrapper):
            raise BadInput(
                f"{key}: {name} wraps a single environment, but this is a vector environment. Use "
                "a wrapper from gymnasium.wrappers.vector, or wrap each sub-environment where you "
                "build it."
            )
        env = imports.instantiate(wrapper, key, env, maker=maker)
    return env


def _with_target(wrapper: str | dict[str, Any]) -> dict[str, Any]:
    """Returns a wrapper's settings as a new dict, also where only its name was given."""
    return {"_target_": wrapper} if isinstance(wrapper, str) else dict(wrapper)


def _is_subclass(maker: Any, base: type) -> bool:
    return isinstance(maker, type) and issubclass(maker, base)

"""Builds an environment with its time limit and its wrappers.

Tells a simulator that is a batch from one that is not, and checks what it was built with.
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

SB3 = (
    "is a Stable-Baselines3 VecEnv. Give the environment inside it, with env.num_envs: "
    "env=Pendulum-v1 env.num_envs=8. Or give a Gymnasium VectorEnv."
)


def is_batch(env: Any) -> bool:
    """A VectorEnv, or a gym.Env in the manner of Isaac Lab's and ManiSkill's."""
    names = "num_envs", "single_observation_space", "single_action_space"
    return isinstance(env, VectorEnv) or all(attribute(env, name) is not None for name in names)


def attribute(env: Any, name: str) -> Any:
    """Of the outermost layer that has it, or None."""
    while not hasattr(env, name) and isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        env = env.env
    return getattr(env, name, None)


def refuse_sb3(env: Any, settings: Env) -> None:
    if hasattr(env, "env_method") and hasattr(env, "step_wait"):
        env.close()
        raise BadInput(f"{settings.id} {SB3}")


def uses_vector_entry_point(spec: EnvSpec, settings: Env) -> bool:
    """Where an id has both, settings that are for single environments choose those."""
    if not (spec.vector_entry_point and spec.entry_point):
        return bool(spec.vector_entry_point)
    has_wrappers = settings.wrappers or settings.train_wrappers or spec.additional_wrappers
    return settings.num_envs > 1 and not (has_wrappers or only_for_singles(settings))


def only_for_singles(settings: Env) -> str | None:
    """A setting that a batch cannot have, with the value that it needs."""
    if settings.subprocess:
        return "env.subprocess=false"
    if settings.pixels:
        return "env.pixels=null"
    return "env.action_repeat=1" if settings.action_repeat > 1 else None


def parameters(creator: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    with suppress(ValueError):  # compiled code may have no signature
        return inspect.signature(creator).parameters
    return {}


def takes_any_keyword(creator: Callable[..., Any]) -> bool:
    return any(p.kind == p.VAR_KEYWORD for p in parameters(creator).values())


def check_batch(env: Any, settings: Env, copies: int) -> None:
    if needed := only_for_singles(settings):
        raise BadInput(f"{settings.id} is a batch, which needs {needed}.")
    if (size := attribute(env, "num_envs")) != copies:
        raise BadInput(
            f"{settings.id} was asked for num_envs={copies} and made {size}. Make it pass num_envs "
            "on to the batch, since evaluation needs another number than training."
        )


Creator = Callable[..., Any]


class _IsSingle(Exception):
    """What takes num_envs has turned out to be no batch."""


class _IsBatch(Exception):
    """What was taken for a single environment has turned out to be a batch."""


def check(settings: Env) -> None:
    """Refuses what is wrong with the names and the arguments, without building anything."""
    spec = load(settings.id)
    creator = _creator(spec, settings)
    for training in (False, True):
        extra = {"num_envs": 1} if "num_envs" in parameters(creator) else {}
        _arguments(creator, spec, settings, training, extra)
    for key in ("wrappers", "train_wrappers"):
        for wrapper in map(_as_class, getattr(settings, key)):
            kwargs = {name: value for name, value in wrapper.items() if name != "_target_"}
            maker = imports.locate(wrapper["_target_"], f"env.{key}")
            imports.check_arguments(maker, f"env.{key}", 1, kwargs)


def make(spec: EnvSpec, settings: Env, training: bool, copies: int, **extra: Any) -> Any:
    """A batch of so many `copies` if the environment is one, and otherwise a single one."""
    creator = _creator(spec, settings)
    is_class = isinstance(creator, type) and issubclass(creator, VectorEnv)
    may_be_batch = is_class or "num_envs" in parameters(creator)
    if may_be_batch and "num_envs" not in settings.kwargs:
        with suppress(_IsSingle):
            return _batch(creator, spec, settings, training, {"num_envs": copies, **extra})
    try:
        return _single(creator, spec, settings, training, extra)
    except TypeError as error:  # it may hand its keywords on to something that needs the size
        if not (takes_any_keyword(creator) and "'num_envs'" in str(error)):
            raise
    except _IsBatch:
        if "num_envs" in settings.kwargs:
            raise BadInput("A batch's size is env.num_envs, not env.kwargs.num_envs.") from None
        if not takes_any_keyword(creator):
            raise BadInput(
                f"{settings.id} makes a batch. Give it a parameter num_envs, and pass that on."
            ) from None
    return _batch(creator, spec, settings, training, {"num_envs": copies, **extra})


def _batch(
    creator: Creator, spec: EnvSpec, settings: Env, training: bool, extra: dict[str, Any]
) -> Any:
    limit = settings.max_episode_steps or spec.max_episode_steps
    if limit and "max_episode_steps" in parameters(creator):
        extra = extra | {"max_episode_steps": limit}
    kwargs = _arguments(creator, spec, settings, training, extra)
    with blaming_input(settings.id, kwargs, _kwargs_key(settings, training)):
        env = creator(**kwargs)
    refuse_sb3(env, settings)
    with ExitStack() as unless_sound:
        unless_sound.callback(getattr(env, "close", lambda: None))
        if not is_batch(env):
            raise _IsSingle
        check_batch(env, settings, extra["num_envs"])
        if "max_episode_steps" in extra and attribute(env, "max_episode_steps") is None:
            env.max_episode_steps = limit  # so that the limit is known to be the batch's own
        env = _wrapped(env, settings.wrappers, "env.wrappers")
        env = _wrapped(env, settings.train_wrappers if training else [], "env.train_wrappers")
        unless_sound.pop_all()
    return env


def _single(
    creator: Creator, spec: EnvSpec, settings: Env, training: bool, extra: dict[str, Any]
) -> gym.Env:
    """As `gym.make` builds it, and then with the wrappers of the settings."""

    def single(**kwargs: Any) -> gym.Env:
        refuse_sb3(env := creator(**kwargs), settings)
        if is_batch(env):
            env.close()
            raise _IsBatch
        return env

    if hasattr(creator, "metadata"):  # gym.make looks there for the render modes
        vars(single)["metadata"] = creator.metadata
    # In a spec, the arguments cannot clash with those of gym.make.
    bare = copy.copy(spec)
    bare.entry_point, bare.additional_wrappers = single, ()
    bare.kwargs = _arguments(creator, spec, settings, training, extra)
    with blaming_input(settings.id, bare.kwargs, _kwargs_key(settings, training)):
        # The time limit goes on after ApiCheck, which must see the environment's own results.
        env: Any = gym.make(bare, max_episode_steps=-1, disable_env_checker=True)
    applied = len(env.spec.additional_wrappers) if spec.additional_wrappers and env.spec else 0
    env = ApiCheck(env)
    if limit := settings.max_episode_steps or spec.max_episode_steps:
        env = gym.wrappers.TimeLimit(env, limit)
    for wrapper in spec.additional_wrappers[applied:]:
        env = load_env_creator(wrapper.entry_point)(env=env, **copy.deepcopy(wrapper.kwargs or {}))
    if settings.wrappers:
        tap = Tap(env)
        env = ChangeWatch(_wrapped(tap, settings.wrappers, "env.wrappers"), tap)
    env = _wrapped(env, settings.train_wrappers, "env.train_wrappers") if training else env
    env = ActionRepeat(env, settings.action_repeat) if settings.action_repeat > 1 else env
    return Rendered(env, settings.pixels) if settings.pixels else env


def _arguments(
    creator: Creator, spec: EnvSpec, settings: Env, training: bool, extra: dict[str, Any]
) -> dict[str, Any]:
    given = _merged(settings.kwargs, settings.train_kwargs) if training else settings.kwargs
    kwargs, key = spec.kwargs | copy.deepcopy(given) | extra, _kwargs_key(settings, training)
    if settings.pixels:
        with suppress(BadInput):  # one that takes no render_mode may render all the same
            imports.check_arguments(creator, key, 0, kwargs | {"render_mode": None})
            kwargs["render_mode"] = "rgb_array"
    imports.check_arguments(creator, key, 0, kwargs)
    return kwargs


def _creator(spec: EnvSpec, settings: Env) -> Creator:
    is_vector = uses_vector_entry_point(spec, settings)
    entry_point: Any = spec.vector_entry_point if is_vector else spec.entry_point
    with blaming_input(settings.id):
        return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point


def _kwargs_key(settings: Env, training: bool) -> str:
    return "env.kwargs or env.train_kwargs" if training and settings.train_kwargs else "env.kwargs"


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    both = (
        k
        for k in base.keys() & changes.keys()
        if isinstance(base[k], dict) and isinstance(changes[k], dict)
    )
    return base | changes | {key: _merged(base[key], changes[key]) for key in both}


def _wrapped(env: Any, wrappers: list[Any], key: str) -> Any:
    for wrapper in wrappers:
        maker = imports.locate(name := _as_class(wrapper)["_target_"], key)
        if (
            isinstance(env, VectorEnv)
            and isinstance(maker, type)
            and issubclass(maker, gym.Wrapper)
        ):
            raise BadInput(
                f"{key}: {name} wraps a single environment, and this is a batch. Use one of "
                "gymnasium.wrappers.vector, or wrap each copy where you build the batch."
            )
        env = imports.instantiate(_as_class(wrapper), key, env, maker=maker)
    return env


def _as_class(wrapper: str | dict[str, Any]) -> dict[str, Any]:
    return {"_target_": wrapper} if isinstance(wrapper, str) else wrapper


class Source:
    """Finds and builds the environment that the settings name. A problem may subclass it."""

    def __init__(self, settings: Env) -> None:
        self.settings = settings

    def check(self) -> None:
        """Refuses what is wrong with the names and the arguments, without building anything."""
        check(self.settings)

    def find(self) -> EnvSpec:
        """Imports the environment's module, and returns its spec."""
        return load(self.settings.id)

    def known_spec(self) -> EnvSpec | None:
        """Returns the spec for another process, which may not be able to look it up."""
        return find_spec(self.settings.id)

    def make(self, spec: EnvSpec, training: bool, num_envs: int, extra: dict[str, Any]) -> Any:
        return make(spec, self.settings, training, num_envs, **extra)

    @property
    def is_harmless_to_build(self) -> bool:
        """A registered suite's simulator moves nothing, but the user's own class might."""
        return ":" not in self.settings.id

    @property
    def most_scored_at_once(self) -> int:
        """The largest vector environment that scoring may build."""
        return self.settings.num_envs

    def signal_names(self) -> list[str] | None:
        """Returns names for the observation's entries and then the action's, if it has any."""
        return None

    def reachable(self, env: Any, actions: np.ndarray) -> np.ndarray:
        """Returns the nearest actions that the actuators of `env` can follow at this step."""
        return actions


def source_of(settings: Env) -> Source:
    return problem_of(settings).part("source")(settings)

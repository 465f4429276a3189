"""Builds an environment with its time limit and its wrappers."""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from rltrain.config.schema import Env
from rltrain.plants.finding import blaming_input, load
from rltrain.plants.rendering import Rendered
from rltrain.plants.wrappers import ActionRepeat, ApiCheck, ChangeWatch, Tap
from rltrain.support import imports
from rltrain.support.errors import BadInput


def check(settings: Env) -> None:
    """Refuses what is wrong with the names and the arguments, without building anything."""
    spec = load(settings.id)
    for training in (False, True):
        _prepared(spec, settings, training, {})
    for key in ("wrappers", "train_wrappers"):
        for wrapper in map(_as_class, getattr(settings, key)):
            kwargs = {name: value for name, value in wrapper.items() if name != "_target_"}
            maker = imports.locate(wrapper["_target_"], f"env.{key}")
            imports.check_arguments(maker, f"env.{key}", 1, kwargs)


def make(spec: EnvSpec, settings: Env, training: bool, **extra_kwargs: Any) -> gym.Env:
    """As `gym.make` builds it, and then with the wrappers of the settings."""
    bare = _prepared(spec, settings, training, extra_kwargs)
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


def _prepared(
    spec: EnvSpec, settings: Env, training: bool, extra_kwargs: dict[str, Any]
) -> EnvSpec:
    """With the checked arguments, which in a spec cannot clash with those of `gym.make`."""
    kwargs = _merged(settings.kwargs, settings.train_kwargs) if training else settings.kwargs
    bare, key = copy.copy(spec), _kwargs_key(settings, training)
    # Each instance may edit its copy of them.
    bare.kwargs, bare.additional_wrappers = spec.kwargs | copy.deepcopy(kwargs) | extra_kwargs, ()
    if spec.entry_point is None:
        return bare
    with blaming_input(settings.id):
        creator = _creator(spec.entry_point)
    if settings.pixels:
        with suppress(BadInput):  # one that takes no render_mode may render all the same
            imports.check_arguments(creator, key, 0, bare.kwargs | {"render_mode": None})
            bare.kwargs["render_mode"] = "rgb_array"
    imports.check_arguments(creator, key, 0, bare.kwargs)
    return bare


def _creator(entry_point: Any) -> Callable[..., Any]:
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
        env = imports.instantiate(_as_class(wrapper), key, env)
    return env


def _as_class(wrapper: str | dict[str, Any]) -> dict[str, Any]:
    return {"_target_": wrapper} if isinstance(wrapper, str) else wrapper

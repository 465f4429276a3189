"""Tells a simulator that is a batch from one that is not, and checks what it was built with."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from rltrain.config.schema import Env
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


def check(env: Any, settings: Env, copies: int) -> None:
    if needed := only_for_singles(settings):
        raise BadInput(f"{settings.id} is a batch, which needs {needed}.")
    if (size := attribute(env, "num_envs")) != copies:
        raise BadInput(
            f"{settings.id} was asked for num_envs={copies} and made {size}. Make it pass num_envs "
            "on to the batch, since evaluation needs another number than training."
        )

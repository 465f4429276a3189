"""Builds the agent. `algo._target_` may name the user's subclass, which is checked first."""

import inspect
from collections.abc import Callable
from difflib import get_close_matches
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from rltrain.agents.base import Agent, agent_class
from rltrain.config.algorithms import ALGORITHMS
from rltrain.config.parse import parse_value
from rltrain.config.schema import Algo
from rltrain.replay.transitions import Batch
from rltrain.support.errors import BadInput, suggest
from rltrain.support.imports import locate

LOSSES = ("td_target", "critic_loss", "actor_loss")
HOOKS = (*LOSSES, "build_extras", "update_extras", "q_value")
KEY_TYPES = {"bool": bool, "int": int, "float": float, "str": str}


def users_classes(kind: type) -> list[type]:
    """Returns the class and its bases, apart from rltrain's, torch's and Python's own."""
    known = ("rltrain", "torch", "abc", "builtins", "typing")
    return [base for base in kind.__mro__ if base.__module__.partition(".")[0] not in known]


def make(algo: Algo, *arguments: Any) -> Agent:
    """Builds the algorithm's agent, or the user's variant with the values of its own keys."""
    if not algo._target_:
        return agent_class(algo.name)(*arguments)
    kind = _locate_variant(algo._target_, algo.name)
    with torch.random.fork_rng(devices=[]):  # The variant must get the weights that this one gets.
        taken = {*vars(algo), *dir(_parent(kind)(*arguments))}
    values = _values(kind, _declared_keys(kind, taken, algo._target_), algo)
    methods = {
        name for base in users_classes(kind) for name, v in vars(base).items() if callable(v)
    }
    _refuse_unused(kind, methods, taken, algo._target_)
    checked = {name: _checked(getattr(kind, name)) for name in methods & {*LOSSES}}
    members = {"__module__": kind.__module__, **values, **checked}
    variant: Any = type(kind.__name__, (kind,), members)
    if variant.critic_outputs < 1 or (variant.critic_outputs > 1 and algo.name == "td7"):
        raise BadInput(f"{algo._target_}: critic_outputs must be 1 for TD7, and else 1 or more.")
    return variant(*arguments)


def _locate_variant(target: str, algorithm: str) -> type[Agent]:
    kind = locate(target, "algo._target_")
    if not (isinstance(kind, type) and issubclass(kind, Agent)):
        raise BadInput(
            f"algo._target_: {target} must be a subclass of TD3, TD7 or SAC, which are in "
            "rltrain.agents."
        )
    if _parent(kind) is not agent_class(algorithm):
        name = next((n for n in ALGORITHMS if agent_class(n) is _parent(kind)), "td3")
        raise BadInput(f"{target} is no variant of algo={algorithm}. Use algo={name}.")
    return kind


def _declared_keys(kind: type, taken: set[str], target: str) -> dict[str, Any]:
    """Returns the type of each key, which is an attribute of the class with an annotation."""
    declared: dict[str, Any] = {}
    for base in reversed(users_classes(kind)):
        declared |= inspect.get_annotations(base)
    clashes = declared.keys() & (taken - {"critic_outputs"})
    if clashes:
        raise BadInput(f"{target} has a key {min(clashes)}, which rltrain uses itself. Rename it.")
    return declared


def _refuse_unused(kind: type, methods: set[str], taken: set[str], target: str) -> None:
    """Refuses a variant whose methods would have no effect, such as a misspelt hook."""
    if methods and not methods & taken:
        hint = suggest(min(methods), LOSSES)
        raise BadInput(f"{target} overrides nothing, so it would train unchanged. {hint}")
    for name in _never_called(kind, methods - taken):
        hooks = get_close_matches(name, HOOKS, 1, cutoff=0.85)
        if hooks:
            raise BadInput(f"Nothing calls {target}.{name}. Did you mean {hooks[0]}?")


def _never_called(kind: type, methods: set[str]) -> set[str]:
    members = (member for base in users_classes(kind) for member in vars(base).values())
    return methods.difference(*(f.__code__.co_names for f in members if inspect.isfunction(f)))


def _checked(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wraps a loss, since a result of another shape would be broadcast into nonsense."""

    @wraps(method)
    def call(agent: Agent, batch: Batch, *more: Any) -> Tensor:
        result = method(agent, batch, *more)
        is_target = method.__name__ == "td_target"
        wanted = list(batch.reward.shape) if is_target else []
        if not isinstance(result, Tensor) or list(result.shape) != wanted:
            got = f"shape {list(result.shape)}" if isinstance(result, Tensor) else repr(result)
            remedy = "like batch.reward" if is_target else "one number, as .mean() gives"
            raise BadInput(
                f"{method.__qualname__} returned {got}. Return shape {wanted}: {remedy}."
            )
        if not (is_target or result.requires_grad):
            raise BadInput(f"{method.__qualname__} has no gradient. Remove its detach or no_grad.")
        return result

    return call


def _parent(kind: type) -> type:
    """Returns the built-in agent that the user's class derives from."""
    return next(base for base in kind.__mro__ if base not in users_classes(kind))


def _values(kind: type, declared: dict[str, Any], algo: Algo) -> dict[str, Any]:
    """Returns the checked value of each key that the settings give."""
    unknown = algo.kwargs.keys() - declared.keys()
    if unknown:
        name = min(unknown)
        raise BadInput(
            f"Unknown key algo.{name}. {suggest(name, [*declared, *vars(algo)])} To add it, give "
            f"{algo._target_} a line such as `{name}: float = 1.0`."
        )
    for name, annotation in declared.items():
        if not (name in algo.kwargs or hasattr(kind, name)) and _key_type(annotation) is not Any:
            raise BadInput(f"{algo._target_} has no default for {name}. Set algo.{name}.")
    values = {
        k: parse_value(_key_type(declared[k]), v, f"algo.{k}") for k, v in algo.kwargs.items()
    }
    # As tuples, lists cannot change, so a compiled graph may rely on them.
    return {key: tuple(v) if isinstance(v, list) else v for key, v in values.items()}


def _key_type(annotation: Any) -> Any:
    name = annotation if isinstance(annotation, str) else getattr(annotation, "__name__", "")
    return KEY_TYPES.get(name, Any)

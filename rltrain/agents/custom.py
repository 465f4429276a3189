"""Builds the agent. `algo._target_` may name the user's subclass, which is checked too."""

import inspect
from collections.abc import Callable, Iterator
from difflib import get_close_matches
from functools import cached_property, partial, partialmethod, wraps
from types import CodeType, FunctionType, ModuleType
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
HOOKS = (*LOSSES, "build_extras", "before_update", "update_extras", "q_value")
KEY_TYPES = {"bool": bool, "int": int, "float": float, "str": str}
KNOWN_PACKAGES = ("rltrain", "torch", "abc", "builtins", "typing")


def users_classes(kind: type) -> list[type]:
    """Returns the class and its bases, apart from rltrain's, torch's and Python's own."""
    return [base for base in kind.__mro__ if _is_users(base.__module__)]


def _is_users(module: str | None) -> bool:
    return str(module).partition(".")[0] not in KNOWN_PACKAGES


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
    checked = {name: _checked(getattr(kind, name)) for name in methods & {*LOSSES}}
    members = {"__module__": kind.__module__, **values, **checked}
    variant: Any = type(kind.__name__, (kind,), members)
    if variant.critic_outputs < 1 or (variant.critic_outputs > 1 and variant.HAS_OWN_CRITICS):
        raise BadInput(
            f"{algo._target_}: critic_outputs must be 1 or more for TD3 and SAC, and otherwise 1."
        )
    return variant(*arguments)


def _locate_variant(target: str, algorithm: str) -> type[Agent]:
    kind: Any = locate(target, "algo._target_")
    names = algorithms_of(kind)
    if not names:
        raise BadInput(
            f"algo._target_: {target} must be a subclass of TD3, TD7 or SAC, which are in "
            "rltrain.agents."
        )
    if algorithm not in names:
        raise BadInput(f"{target} is not a variant of algo={algorithm}. Use algo={names[0]}.")
    return kind


def algorithms_of(kind: Any) -> list[str]:
    """Returns the names of the algorithms whose agent is this class, or its built-in base."""
    if not (isinstance(kind, type) and issubclass(kind, Agent)):
        return []
    parent = f"{_parent(kind).__module__}:{_parent(kind).__name__}"
    return [name for name, algorithm in ALGORITHMS.items() if algorithm.agent == parent]


def _declared_keys(kind: type, taken: set[str], target: str) -> dict[str, Any]:
    """Returns the type of each key, which is an attribute of the class with an annotation."""
    declared: dict[str, Any] = {}
    for base in reversed(users_classes(kind)):
        declared |= inspect.get_annotations(base)
    clashes = declared.keys() & (taken - {"critic_outputs"})
    if clashes:
        raise BadInput(f"{target} has a key {min(clashes)}, which rltrain uses itself. Rename it.")
    return declared


def refuse_unused(agent: Agent) -> None:
    """Refuses a variant with a method that nothing calls, or a setting that nothing reads."""
    target = agent.algo._target_
    kind = type(agent).__base__  # This is the user's class, which `make` has subclassed.
    assert kind
    members = [item for base in users_classes(kind) for item in vars(base).items()]
    used = _names_used_by([member for _, member in members])
    hooks = [name for name in HOOKS if name not in agent.UNUSED_HOOKS]
    if agent.critic_outputs == 1 and "make_critics" not in used and "q_value" in hooks:
        hooks.remove("q_value")
    # Every module has `forward`, but rltrain never calls an agent's.
    called = {*dir(_parent(kind))} - {*HOOKS, "forward"} | {*hooks}
    settings = vars(agent.hparams).keys() | vars(agent.algo).keys() - {"name"}
    keys = _declared_keys(kind, set(), target)
    for name, member in members:
        if name in used or name in called or name.startswith("__"):
            continue
        is_method = inspect.isroutine(member)
        if name in settings and not is_method:
            section = "hparams" if name in vars(agent.hparams) else "algo"
            raise BadInput(f"Nothing reads {target}.{name}. Set {section}.{name} in its place.")
        if "getattr" in used and not get_close_matches(name, HOOKS, cutoff=0.8):
            continue  # The code may compute this name, as in f"loss_{self.kind}".
        if name in keys:
            raise BadInput(f"Nothing reads the key {name} of {target}. Use it, or remove it.")
        if is_method:
            raise BadInput(
                f"Nothing calls {target}.{name}, so it would have no effect. Call it from a hook, "
                f"or remove it. {_advice(name, hooks)}"
            )


def _advice(name: str, hooks: list[str]) -> str:
    if name == "q_value":
        return "q_value applies only where critic_outputs is above 1."
    close = get_close_matches(name, hooks, 1, cutoff=0.8)
    return f"Did you mean {close[0]}?" if close else f"The hooks are {', '.join(hooks)}."


def _names_used_by(members: list[Any]) -> set[str]:
    """Returns the names in these members' code, and in the user's other code that it names."""
    used: set[str] = set()
    seen: list[FunctionType] = []
    waiting = [function for member in members for function in _functions_in(member)]
    while waiting:
        function = waiting.pop()
        if function in seen or not _is_users(function.__globals__.get("__name__")):
            continue
        seen.append(function)
        names = set(_names_in(function.__code__))
        used |= names - {function.__name__}  # A call of super() does not make a method used.
        for value in map(function.__globals__.get, names):
            if isinstance(value, ModuleType | type):
                waiting += [f for name in names for f in _functions_in(vars(value).get(name))]
            waiting += _functions_in(value)
    return used


def _functions_in(value: Any) -> Iterator[FunctionType]:
    """Yields the functions behind a method, a property or a decorator."""
    if isinstance(value, property):
        yield from _functions_in(value.fget)
    elif isinstance(value, staticmethod | classmethod):
        yield from _functions_in(value.__func__)
    elif isinstance(value, partial | partialmethod | cached_property):
        yield from _functions_in(value.func)
    elif inspect.isroutine(value):
        yield from _functions_in(getattr(value, "__wrapped__", None))
    if isinstance(value, FunctionType):
        yield value
        for cell in value.__closure__ or ():
            if isinstance(cell.cell_contents, FunctionType):
                yield cell.cell_contents


def _names_in(code: CodeType) -> Iterator[str]:
    """Yields the names of the attributes and globals in the code, and its strings."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str):
            yield constant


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

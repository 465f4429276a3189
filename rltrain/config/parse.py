"""Checks plain values against the dataclasses in schema.py, and builds those.

What a field of the schema says about its key, and ways to walk the schema.

Each field names its resume rule. A key that is added after a release also says what the runs
stored without it did, as in `fixed(earlier=0)`; stored.py fills that in.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import Field, field, fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin

from rltrain.support.errors import BadInput, suggest


class Rule(NamedTuple):
    """A range of values: `text` completes "must be ...", and `holds` tests a value."""

    text: str
    holds: Callable[[Any], bool]


def fixed(**earlier: Any) -> Any:
    """The key cannot change during a run."""
    return _field(fixed, **earlier)


def adjustable(**earlier: Any) -> Any:
    """The key may change on resume. That alters training or scoring, so the summary notes it."""
    return _field(adjustable, **earlier)


def ending(**earlier: Any) -> Any:
    """The key may change on resume, and only moves the end of the run."""
    return _field(ending, **earlier)


def operational(**earlier: Any) -> Any:
    """The key says where or how a run is carried out, not which experiment it is."""
    return _field(operational, **earlier)


def _field(resume: Callable[..., Any], *, earlier: Any = ...) -> Any:
    return field(metadata={"resume": resume} | ({} if earlier is ... else {"earlier": earlier}))


def keys(schema: Any) -> list[tuple[str, Field[Any]]]:
    """Every dotted key, with its field."""
    return _keys(schema, "")


@cache
def _keys(schema: Any, prefix: str) -> list[tuple[str, Field[Any]]]:
    found = []
    for entry in fields(schema):
        if not options(entry.type):
            found.append((prefix + entry.name, entry))
        for option in options(entry.type):
            found += _keys(option, f"{prefix}{entry.name}.")
    return found


def options(kind: Any) -> list[Any]:
    """The dataclasses that a section may be. There are none if `kind` is a plain value's type."""
    return [option for option in get_args(kind) or [kind] if is_dataclass(option)]


@cache
def by_name(kind: Any) -> dict[str, Any]:
    """The dataclass for each `name` that a section may have, such as each noise's."""
    return {
        name: option
        for option in options(kind)
        for entry in fields(option)
        if entry.name == "name"
        for name in get_args(entry.type)
    }


Schema = TypeVar("Schema")
LARGEST = {int: 2**63 - 1, float: 3e38}  # what torch's int64 and float32 hold
WORDS = {int: "a whole number", float: "a finite number", bool: "true or false", str: "text"}
# What Stable-Baselines3, CleanRL and the papers' code call some of the keys.
OTHERS_NAMES = {
    **dict.fromkeys(("lr", "learning_rate"), "hparams.actor_lr and hparams.critic_lr"),
    **dict.fromkeys(("total_timesteps", "timesteps", "max_timesteps", "total_steps"), "steps"),
    **dict.fromkeys(("learning_starts", "start_timesteps"), "hparams.warmup_steps"),
    **dict.fromkeys(("net_arch", "hidden_sizes"), "network.hidden"),
    "policy_lr": "hparams.actor_lr",
    "q_lr": "hparams.critic_lr",
    "discount": "hparams.gamma",
    "train_freq": "hparams.update_every",
    "gradient_steps": "hparams.updates_per_step",
    "n_steps": "hparams.n_step",
    "n_envs": "env.num_envs",
    "n_critics": "algo.critics",
    "target_policy_noise": "algo.target_noise",
    "eval_freq": "eval.every",
    "n_eval_episodes": "eval.episodes",
}


class _Mismatch(Exception):
    pass


def parse(schema: type[Schema], values: dict[str, Any]) -> Schema:
    refuse_unknown_keys(schema, values)
    return parse_value(schema, values, "")


def refuse_unknown_keys(schema: Any, values: dict[str, Any], prefix: str = "") -> None:
    known = dict(keys(schema))
    for name, value in values.items():
        key = f"{prefix}{name}"
        if key in known:
            continue
        if any(other.startswith(f"{key}.") for other in known):
            if isinstance(value, dict):
                refuse_unknown_keys(schema, value, f"{key}.")
            continue
        while isinstance(value, dict) and value:
            name, value = next(iter(value.items()))
            key += f".{name}"
        namesakes = [other for other in known if other.rpartition(".")[2] == name]
        groups = {other.partition(".")[0] for other in known}
        if (ours := OTHERS_NAMES.get(name)) and ours.partition(" ")[0] in known:
            namesakes.append(ours)
        hint = f"Did you mean {namesakes[0]}?" if namesakes else suggest(key, [*known, *groups])
        raise BadInput(f"Unknown key {key}. {hint or 'rltrain --cfg job lists the keys.'}")


def parse_value(kind: Any, value: Any, key: str) -> Any:
    """One key's value or a whole section, as the type `kind`."""
    if options(kind) and not (value is None and NoneType in get_args(kind)):
        return _section(kind, value, key)
    try:
        return _convert(kind, value)
    except _Mismatch:
        hint = suggest(value, get_args(kind)) if _is_choice(kind) and isinstance(value, str) else ""
        hint = hint if hint.startswith("Did") else ""
        shown = json.dumps(value, default=str, ensure_ascii=False)
        raise BadInput(f"{key} is {shown}, but must be {_describe(kind)}. {hint}".strip()) from None


def option_for(kind: Any, values: dict[str, Any], key: str) -> Any:
    """The dataclass that a section's values belong to. Their `name` chooses among several."""
    if not (named := by_name(kind)):
        return kind
    choice: Any = Literal[*named]
    return named[parse_value(choice, values.get("name"), f"{key}.name")]


def _section(kind: Any, values: Any, key: str) -> Any:
    if not isinstance(values, dict):
        remedy = f"set {key}.KEY=VALUE"
        if isinstance(values, str):
            remedy += f", or list `- override {key}: {values}` under defaults"
        raise BadInput(f"{key} is {values!r}, but must be a group: {remedy}.")
    schema, prefix = option_for(kind, values, key), f"{key}." if key else ""
    wanted = {field.name: field.type for field in fields(schema)}
    # An option's file sets to null those of the shared keys that it has no use for.
    for name in [name for name in values if name not in wanted and values[name] is not None]:
        owner = next(n for n, option in by_name(kind).items() if name in dict(keys(option)))
        raise BadInput(f"{prefix}{name} belongs to {key}={owner}. Choose that, or drop it.")
    for name in wanted:
        if name not in values:
            raise BadInput(
                f"{prefix}{name} is missing. Set it, or inherit it: start your main config with "
                "defaults: [train, _self_], or an option's file with the option that it varies."
            )
    return schema(
        **{name: parse_value(kind, values[name], prefix + name) for name, kind in wanted.items()}
    )


def _is_choice(kind: Any) -> bool:
    return get_origin(kind) is Literal


def _convert(kind: Any, value: Any) -> Any:
    origin, args = get_origin(kind), get_args(kind)
    if origin is Annotated:
        if args[1].holds(converted := _convert(args[0], value)):
            return converted
    elif origin in (Union, UnionType):
        for option in args:
            with suppress(_Mismatch):
                return _convert(option, value)
    elif origin is Literal:
        if value in args:
            return value
    elif origin is list:
        if isinstance(value, list):
            return [_convert(args[0], item) for item in value]
    elif origin is dict or kind is Any:
        with suppress(TypeError):
            json.dumps(value)  # it has to be stored
            if kind is Any or (isinstance(value, dict) and all(isinstance(k, str) for k in value)):
                return value
    elif kind in LARGEST:
        return _number(kind, value)
    elif isinstance(value, kind):
        return value
    raise _Mismatch


def _number(kind: type, value: Any) -> int | float:
    with suppress(TypeError, ValueError):
        number = value if isinstance(value, int) else float(value)  # ${oc.env:...} gives text
        fits = abs(number) <= LARGEST[kind] and not isinstance(value, bool)
        if fits and (kind is float or number == int(number)):
            return kind(number)
    raise _Mismatch


def _describe(kind: Any) -> str:
    origin, args = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return f"{_describe(args[0])}, {args[1].text}" if args[0] in LARGEST else args[1].text
    if origin in (Union, UnionType):
        return " or ".join(_describe(option) for option in args)
    if origin is Literal:
        return f"one of {', '.join(args)}"
    if origin is list:
        return "a list" if args[0] is Any else f"a list, each item {_describe(args[0])}"
    if origin is dict:
        return "a mapping of names to plain values"
    return "null" if kind is NoneType else WORDS[kind]

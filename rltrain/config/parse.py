"""The language of the schema: declares its fields, walks them, and checks values against them.

A field's type says which values its key takes, and `fixed`, `adjustable`, `ending` or
`operational` says what a resume may do with it. A key that is added after a release also says what
the runs stored without it did, as in `fixed(earlier=0)`; stored.py fills that in.
"""

import json
import math
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import Field, field, fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin

from rltrain.support.errors import BadInput, suggest

Schema = TypeVar("Schema")
LARGEST = {int: 2**63 - 1, float: 3e38}  # torch's int64 and float32 hold this much.
WORDS = {int: "a whole number", float: "a finite number", bool: "true or false", str: "text"}
# Stable-Baselines3, CleanRL and the papers' code have these names for some of the keys.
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


class Rule(NamedTuple):
    """A range of values: `text` completes "must be ...", and `holds` tests a value."""

    text: str
    holds: Callable[[Any], bool]


class _Mismatch(Exception):
    """A value does not have the type or the range that is wanted."""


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
    if earlier is ...:
        return field(metadata={"resume": resume})
    return field(metadata={"resume": resume, "earlier": earlier})


@cache
def keys(schema: Any, prefix: str = "") -> list[tuple[str, Field[Any]]]:
    """Returns every dotted key, with its field."""
    found = []
    for entry in fields(schema):
        if not options(entry.type):
            found.append((prefix + entry.name, entry))
        for option in options(entry.type):
            found += keys(option, f"{prefix}{entry.name}.")
    return found


def options(kind: Any) -> list[Any]:
    """Returns the dataclasses that a section may be, or none for the type of a plain value."""
    return [option for option in get_args(kind) or [kind] if is_dataclass(option)]


@cache
def by_name(kind: Any) -> dict[str, Any]:
    """Returns the dataclass for each `name` that a section may have, such as each noise's."""
    named: dict[str, Any] = {}
    for option in options(kind):
        for entry in fields(option):
            if entry.name == "name":
                named |= dict.fromkeys(get_args(entry.type), option)
    return named


def parse(schema: type[Schema], values: dict[str, Any]) -> Schema:
    """Builds the dataclass from plain values, and raises `BadInput` for the first wrong one."""
    refuse_unknown_keys(schema, values)
    return parse_value(schema, values, "")


def refuse_unknown_keys(schema: Any, values: dict[str, Any], prefix: str = "") -> None:
    known = dict(keys(schema))
    for name, value in values.items():
        key = f"{prefix}{name}"
        if key in known:
            continue
        if not any(other.startswith(f"{key}.") for other in known):
            while isinstance(value, dict) and value:  # The message names the key as it was typed.
                name, value = next(iter(value.items()))
                key += f".{name}"
            raise BadInput(f"Unknown key {key}. {hint_for_key(key, known)}")
        if isinstance(value, dict):
            refuse_unknown_keys(schema, value, f"{key}.")


def hint_for_key(key: str, known: Collection[str]) -> str:
    last_part = key.rpartition(".")[2]
    for other in known:
        if other.rpartition(".")[2] == last_part:
            return f"Did you mean {other}?"
    ours = OTHERS_NAMES.get(last_part, "")
    if ours.partition(" ")[0] in known:
        return f"Did you mean {ours}?"
    groups = {other.partition(".")[0] for other in known}
    return suggest(key, [*known, *groups]) or "rltrain --cfg job lists the keys."


def parse_value(kind: Any, value: Any, key: str) -> Any:
    """Returns one key's value, or a whole section, as the type `kind`."""
    if options(kind) and not (value is None and NoneType in get_args(kind)):
        return _section(kind, value, key)
    try:
        return _convert(kind, value)
    except _Mismatch:
        shown = json.dumps(value, default=str, ensure_ascii=False)
        message = f"{key} is {shown}, but must be {_describe(kind)}."
        if get_origin(kind) is Literal and isinstance(value, str):
            hint = suggest(value, get_args(kind))
            if hint.startswith("Did you mean"):  # The message lists the choices already.
                message += f" {hint}"
        elif isinstance(value, bool) and "text" in _describe(kind):
            message += (
                " YAML reads on, off, yes and no as true or false, unless they are in quotes."
            )
        elif isinstance(value, float) and LARGEST[float] < abs(value) < math.inf:
            message += f" The largest is {LARGEST[float]:g}."
        raise BadInput(message) from None


def option_for(kind: Any, values: dict[str, Any], key: str) -> Any:
    """Returns the dataclass for a section's values. Their `name` chooses among several."""
    named = by_name(kind)
    if not named:
        return kind
    choice: Any = Literal[*named]
    return named[parse_value(choice, values.get("name"), f"{key}.name")]


def _section(kind: Any, values: Any, key: str) -> Any:
    if not isinstance(values, dict):
        remedy = f"set {key}.KEY=VALUE"
        if isinstance(values, str):
            remedy += f", or list `- override {key}: {values}` under defaults"
        raise BadInput(f"{key} is {values!r}, but must be a group: {remedy}.")
    schema = option_for(kind, values, key)
    prefix = f"{key}." if key else ""
    types = {field.name: field.type for field in fields(schema)}
    for name, value in values.items():
        # An option's file sets the shared keys that it has no use for to null.
        if name not in types and value is not None:
            owner = next(n for n, option in by_name(kind).items() if name in dict(keys(option)))
            raise BadInput(
                f"{prefix}{name} belongs to {key}={owner}. Choose that option, or drop the key."
            )
    for name in types:
        if name not in values:
            raise BadInput(
                f"{prefix}{name} is missing. Set it, or inherit it: start your main config with "
                "defaults: [train, _self_], or an option's file with the option that it varies."
            )
    return schema(**{name: parse_value(types[name], values[name], prefix + name) for name in types})


def _convert(kind: Any, value: Any) -> Any:
    """Returns the value as the type `kind`, or raises `_Mismatch`."""
    origin = get_origin(kind)
    args = get_args(kind)
    if origin is Annotated:
        base, rule = args
        converted = _convert(base, value)
        if rule.holds(converted):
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
            json.dumps(value)  # A checkpoint must be able to store it.
            if kind is Any or (isinstance(value, dict) and all(isinstance(k, str) for k in value)):
                return value
    elif kind in LARGEST:
        return _number(kind, value)
    elif isinstance(value, kind):
        return value
    raise _Mismatch


def _number(kind: type, value: Any) -> int | float:
    with suppress(TypeError, ValueError):
        number = value if isinstance(value, int) else float(value)  # ${oc.env:...} gives text.
        fits = abs(number) <= LARGEST[kind] and not isinstance(value, bool)
        if fits and (kind is float or number == int(number)):
            return kind(number)
    raise _Mismatch


def _describe(kind: Any) -> str:
    """Returns the words that complete "must be ..." for a type."""
    origin = get_origin(kind)
    args = get_args(kind)
    if origin is Annotated:
        base, rule = args
        return f"{_describe(base)}, {rule.text}" if base in LARGEST else rule.text
    if origin in (Union, UnionType):
        return " or ".join(_describe(option) for option in args)
    if origin is Literal:
        return f"one of {', '.join(args)}"
    if origin is list:
        return "a list" if args[0] is Any else f"a list, each item {_describe(args[0])}"
    if origin is dict:
        return "a mapping of names to plain values"
    return "null" if kind is NoneType else WORDS[kind]

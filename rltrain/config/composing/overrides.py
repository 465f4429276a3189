"""key=value arguments, in Hydra's grammar."""

import copy
import math
import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from os import PathLike
from typing import Any, NamedTuple

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from rltrain.config.compare import dotted
from rltrain.config.composing.internals import BasicSweeper
from rltrain.config.composing.sources import read_task
from rltrain.config.config_file import escaped
from rltrain.config.task import KEYS, SECTIONS, is_task_file
from rltrain.config.yaml_checks import DEEPEST
from rltrain.support.errors import BadInput

TYPED_AS_TEXT = ("data.path", "data.reward", "init_from", "log.notes", "baseline", "eval.baseline")


def read(argument: str, loader: ConfigLoader | None = None) -> Override:
    """`loader` lets glob(*) list a group's options."""
    if max(accumulate((c in "[{(") - (c in "]})") for c in argument), default=0) > DEEPEST:
        raise BadInput(f"{argument[:40]}... nests more than {DEEPEST} levels deep. Flatten it.")
    try:
        return OverridesParser.create(loader).parse_overrides([argument])[0]
    except HydraException as error:
        reason = str(error).split("\nSee http")[0].strip()
        raise BadInput(
            f"Cannot read {argument!r}: {reason}\nWrite key=value. Text with unusual characters "
            "needs inner quotes: \"key='a value'\"."
        ) from None


def take_path(arguments: Iterable[str], key: str) -> tuple[str | None, list[str]]:
    """Splits off `key=PATH`. A path is taken as typed: Hydra would read out=007 as a number."""
    path, others = None, []
    for argument in arguments:
        name, equals, value = argument.partition("=")
        if not equals or name.lstrip("+") != key:
            others.append(argument)
        elif not value:
            raise BadInput(f"{key}= is empty. Give a path, or leave it out.")
        elif len(value) > 2 and value[0] == value[-1] and value[0] in "'\"":
            path = value[1:-1]
        else:
            path = None if value == "null" else value
    return path, others


def as_typed(argument: str, in_a_sweep: bool = False) -> str:
    """Quotes a path, a formula or a note, which Hydra would refuse for a ~ or a bracket."""
    key, _, value = argument.partition("=")
    is_prose = key == "log.notes" or (key == "data.reward" and "(" in value)
    is_list = in_a_sweep and "," in value and not is_prose
    is_hydras = value[:1] in "'\"" or value == "null" or is_list
    is_text = key.lstrip("+") in TYPED_AS_TEXT or (key == "env" and is_task_file(value))
    if not is_text or is_hydras:
        return argument
    return f"{key}={QuotedString(value, Quote.single).with_quotes()}"


def apply(config: dict[str, Any], arguments: Iterable[str]) -> dict[str, Any]:
    """A copy of finished settings with values changed. No group can be chosen any more."""
    config = copy.deepcopy(config)
    for argument in map(as_typed, arguments):
        override = read(argument)
        if override.is_sweep_override():
            raise BadInput(f"{argument} gives several values. Give one, or a list in [brackets].")
        key, value = override.key_or_group, override.value()
        if key == "env" and isinstance(value, str):
            key = "env.id"
            config["env"] |= dict.fromkeys(KEYS) | {section: {} for section in SECTIONS}
            config["env"] |= read_task(value) if is_task_file(value) else {}
        *parents, name = key.split(".")
        node = config
        for parent in parents:
            if node.get(parent) is None:
                node[parent] = {}
            if not isinstance(node := node[parent], dict):
                raise BadInput(f"{argument}: {parent} has no parts. Set it as a whole.")
        if override.is_delete():
            node.pop(name, None)
        elif not isinstance(node.get(name), dict):
            node[name] = value
        elif isinstance(value, dict):
            node[name] |= value
        else:
            raise BadInput(f"{argument}: a run's {key} cannot be swapped. Set {key}.KEY=VALUE.")
    return config


class Expansion(NamedTuple):
    jobs: list[list[str]]  # the arguments of each combination
    swept: list[int]  # the places of those that vary


def expand(arguments: Sequence[str], most: int, loader: ConfigLoader | None = None) -> Expansion:
    """Every combination of the listed values, for a sweep or for an evaluation's grid."""
    parsed = [read(argument, loader) for argument in arguments]
    for override in filter(Override.is_interval_sweep, parsed):
        shown = str(override.input_line).lstrip("+")
        raise BadInput(f"{shown} lists no values. Write a,b,c or range(), or tune with tune=td3.")
    if (total := math.prod(map(count_values, parsed))) > most:
        raise BadInput(f"That makes {total:,} settings, and the limit is {most:,}. Split it.")
    if not total:
        raise BadInput("That makes no settings: one of the ranges is empty. Widen it.")
    (jobs,) = BasicSweeper.split_arguments(parsed, None)
    return Expansion(jobs, [i for i, override in enumerate(parsed) if override.is_sweep_override()])


def count_values(override: Override) -> int:
    """Without listing a range, which may be vast."""
    if not override.is_range_sweep():
        return len(list(override.sweep_string_iterator())) if override.is_sweep_override() else 1
    sweep: Any = override.value()
    if not sweep.step or not math.isfinite(sweep.stop - sweep.start):
        raise BadInput(f"{str(override.input_line).lstrip('+')} never ends. Mend the range.")
    return max(math.ceil((sweep.stop - sweep.start) / sweep.step), 0)


def from_python(overrides: Sequence[str] | Mapping[str, Any]) -> list[str]:
    """The command line's arguments, from a list or a string of them or from a dict of values."""
    if isinstance(overrides, Mapping):
        return [f"{key}={_written(value, key)}" for key, value in dotted(overrides).items()]
    if isinstance(overrides, str):
        return shlex.split(overrides)
    arguments: list[Any] = list(overrides) if isinstance(overrides, Iterable) else [overrides]
    if not all(isinstance(argument, str) for argument in arguments):
        raise BadInput(
            f"The overrides are {overrides!r}. Give a list of 'key=value' texts or a dict, and "
            "give your environment's class as the argument env=."
        )
    return arguments


def _written(value: Any, key: str) -> str:
    """In Hydra's grammar, so that text stays text."""
    value = value.tolist() if hasattr(value, "tolist") else value  # NumPy's arrays and numbers
    if isinstance(value, str | PathLike):
        text = os.fspath(value)
        if key in ("out", "to"):  # these are taken as typed
            return f"'{text}'"
        return QuotedString(escaped(text), Quote.single).with_quotes()
    if isinstance(value, Mapping):
        return f"{{{','.join(f'{name}:{_written(item, key)}' for name, item in value.items())}}}"
    if isinstance(value, list | tuple):
        return f"[{','.join(_written(item, key) for item in value)}]"
    if value is None or isinstance(value, int | float):
        return "null" if value is None else repr(value)
    raise BadInput(
        f"{key} is {value!r}, which a run's config.yaml cannot hold. Give numbers, text, lists and "
        "dicts. Name a wrapper or network as 'module.Class', and give the environment's class as "
        "the argument env=."
    )

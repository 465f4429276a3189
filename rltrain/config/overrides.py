"""The settings of the commands that work on a saved run.

Reads the arguments of a training command, apart from the key=value pairs.

key=value arguments, in Hydra's grammar.
"""

import argparse
import copy
import math
import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import accumulate
from os import PathLike
from typing import Any, NamedTuple, NoReturn

import yaml
from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from rltrain.config.checks import validate
from rltrain.config.hydra_internals import BasicSweeper
from rltrain.config.parse import Schema, parse
from rltrain.config.schema import TASK_KEYS, TASK_SECTIONS, Settings, is_task_file
from rltrain.config.sources import CONFIGS, read_task
from rltrain.config.stored import dotted
from rltrain.config.yaml_files import DEEPEST, escaped
from rltrain.support.errors import BadInput
from rltrain.support.files import user_path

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
            config["env"] |= dict.fromkeys(TASK_KEYS) | {section: {} for section in TASK_SECTIONS}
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


@dataclass(frozen=True)
class Request:
    """What `rltrain train` was asked to do."""

    overrides: list[str]
    out: str | None
    config_folders: list[str]
    config_name: str
    multirun: bool
    show: str | None
    package: str | None
    completion: bool

    def config_flags(self) -> list[str]:
        flags = [word for folder in self.config_folders for word in ("--config-dir", folder)]
        return flags + (["--config-name", self.config_name] if self.config_name != "train" else [])


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message}. Settings are written key=value; see rltrain --help.")


def train_request(arguments: Sequence[str]) -> Request:
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-c", "--cfg", choices=["job", "hydra", "all"])
    parser.add_argument("-p", "--package")
    parser.add_argument("--resolve", action="store_true")  # Hydra's flag; --cfg always resolves
    parser.add_argument("-cd", "--config-dir", "-cp", "--config-path", action="append", default=[])
    parser.add_argument("-cn", "--config-name", default="train")
    parser.add_argument("-sc", "--shell-completion", action="store_true")
    flags = parser.parse_intermixed_args(arguments)
    if (flags.package or flags.resolve) and not flags.cfg:
        parser.error("--package and --resolve go with --cfg job")
    folders, name = flags.config_dir, flags.config_name
    if (file := user_path(name)).is_file() and file.suffix in (".yaml", ".yml"):
        folders, name = [str(file.parent), *folders], file.stem
    out, overrides = take_path(flags.overrides, "out")
    folders = [str(user_path(folder)) for folder in folders]
    return Request(
        [as_typed(argument, flags.multirun) for argument in overrides],
        out,
        folders,
        name,
        flags.multirun,
        flags.cfg,
        flags.package,
        flags.shell_completion,
    )


ENV_KEYS = ("env=", "env.", "eval.max_steps=", "network.actor._target_=")
TRAINING_KEYS = (
    "env.subprocess",
    "env.train_",
    "env.history",
    "env.frames",
    "env.critic_only",
    "env.keep_info",
    "env.spread",
)


def command_settings(name: str, schema: type[Schema], arguments: Sequence[str]) -> Schema:
    values: dict[str, Any] = yaml.safe_load((CONFIGS / "commands" / f"{name}.yaml").read_text())
    if "to" in {field.name for field in fields(schema)}:  # type: ignore[arg-type]
        values["to"], arguments = take_path(arguments, "to")
    return parse(schema, apply(values, arguments))


def run_settings(stored: dict[str, Any], arguments: Sequence[str] = ()) -> Settings:
    values = apply(stored, arguments)
    if stored["auto"]:  # A number that the user has replaced is no longer rltrain's choice.
        before = dotted(stored)
        after = dotted(values)
        values["auto"] = [key for key in stored["auto"] if after.get(key) in (before[key], "auto")]
    return validate(values, is_stored=True)


def split_env_keys(pairs: Sequence[str]) -> tuple[list[str], list[str]]:
    """Those that change the environment that a command plays, and the command's own."""
    env_keys = [pair for pair in pairs if pair.lstrip("+~").startswith(ENV_KEYS)]
    for pair in env_keys:
        if pair.lstrip("+").startswith(TRAINING_KEYS):
            raise BadInput(f"{pair} is a setting of training, which has no use here. Drop it.")
    return env_keys, [pair for pair in pairs if pair not in env_keys]

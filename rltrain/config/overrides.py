"""Reads a command's arguments: its flags, and key=value pairs in Hydra's grammar.

`train_request` serves a training command, whose pairs compose.py applies. `command_settings` and
`run_settings` serve the commands that work on a saved run, whose settings are composed already.
"""

import argparse
import copy
import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple, NoReturn

import yaml
from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from rltrain.config.checks import validate
from rltrain.config.hydra_internals import BasicSweeper
from rltrain.config.parse import Schema, keys, parse, parse_value
from rltrain.config.problems import problem_of
from rltrain.config.schema import TASK_KEYS, TASK_SECTIONS, Settings, is_task_file
from rltrain.config.sources import CONFIGS, read_task
from rltrain.config.stored import dotted
from rltrain.config.yaml_files import DEEPEST
from rltrain.support.errors import BadInput, suggest
from rltrain.support.files import user_path

# The values of these keys are paths, formulas or notes, which Hydra's grammar would refuse.
TYPED_AS_TEXT = ("data.path", "data.reward", "init_from", "log.notes", "baseline", "eval.baseline")
# The arguments that start so change the environment that a command plays on.
ENV_KEYS = ("env=", "env.", "eval.max_steps=", "network.actor._target_=")
# These keys of the environment apply only in training.
TRAINING_KEYS = (
    "env.subprocess",
    "env.train_",
    "env.history",
    "env.frames",
    "env.critic_only",
    "env.keep_info",
    "env.spread",
)
HYDRAS_FOLDERS = ("hydra.run.dir=", "hydra.sweep.dir=")
BUILT_INTO_CONTROLLER = re.compile(r"env\.(?:inputs|outputs|disturbances)\..+\.(rate|safe|sensor)")


@dataclass(frozen=True)
class Request:
    """What `rltrain train` was asked to do."""

    overrides: list[str]
    config_folders: list[str]
    config_name: str
    multirun: bool
    show: str | None  # This is the value of --cfg.
    package: str | None
    completion: bool

    def config_flags(self) -> list[str]:
        """Returns the flags that make another command find the same config files."""
        flags = []
        for folder in self.config_folders:
            flags += ["--config-dir", folder]
        if self.config_name != "train":
            flags += ["--config-name", self.config_name]
        return flags


class Expansion(NamedTuple):
    """The combinations that a list of arguments with several values stands for."""

    jobs: list[list[str]]  # Each combination is a list of arguments.
    swept: list[int]  # The arguments at these positions vary.


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message}. Settings are written key=value; see rltrain --help.")


def train_request(arguments: Sequence[str]) -> Request:
    """Reads the arguments of a training command, whose flags are Hydra's."""
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-c", "--cfg", choices=["job", "hydra", "all"])
    parser.add_argument("-p", "--package")
    parser.add_argument("--resolve", action="store_true")  # Hydra has it; --cfg always resolves.
    parser.add_argument("-cd", "--config-dir", "-cp", "--config-path", action="append", default=[])
    parser.add_argument("-cn", "--config-name", default="train")
    parser.add_argument("-sc", "--shell-completion", action="store_true")
    flags = parser.parse_intermixed_args(arguments)
    if (flags.package or flags.resolve) and not flags.cfg:
        parser.error("--package and --resolve go with --cfg job")
    folders = flags.config_dir
    name = flags.config_name
    file = user_path(name)
    if file.is_file() and file.suffix in (".yaml", ".yml"):
        folders = [str(file.parent), *folders]
        name = file.stem
    out, overrides = take_path(flags.overrides, "out")
    overrides = [as_typed(argument, flags.multirun) for argument in overrides]
    if out:
        if any(argument.lstrip("+").startswith(HYDRAS_FOLDERS) for argument in overrides):
            raise BadInput("out= and Hydra's dir= both name the folder. Drop one.")
        overrides.append(f"out={quoted(out)}")
    elif len(overrides) < len(flags.overrides):
        overrides.append("out=null")
    return Request(
        overrides=overrides,
        config_folders=[str(user_path(folder)) for folder in folders],
        config_name=name,
        multirun=flags.multirun,
        show=flags.cfg,
        package=flags.package,
        completion=flags.shell_completion,
    )


def command_settings(name: str, schema: type[Schema], arguments: Sequence[str]) -> Schema:
    """Returns a command's own keys: the defaults in configs/commands/, with the arguments."""
    values: dict[str, Any] = yaml.safe_load((CONFIGS / "commands" / f"{name}.yaml").read_text())
    values["to"], arguments = take_path(arguments, "to")
    return parse(schema, apply(values, arguments))


def run_settings(stored: dict[str, Any], arguments: Sequence[str] = ()) -> Settings:
    """Returns a stored run's settings, with the changes that the arguments make."""
    values = apply(stored, arguments)
    settings = validate(values, is_stored=True)
    before = dotted(stored)
    after = dotted(values)
    if before["env.plant"] and after.get("env.plant"):
        chosen = apply(stored, [pair for pair in arguments if pair.startswith("env=")])
        _refuse_idle_changes(before, dotted(chosen), settings)
    if not settings.auto:
        return settings
    # A number that the user has replaced is no longer rltrain's choice.
    still_auto = [key for key in settings.auto if after.get(key) in (before.get(key), "auto")]
    return replace(settings, auto=still_auto)


def _refuse_idle_changes(trained: dict[str, Any], task: dict[str, Any], settings: Settings) -> None:
    """Refuses the changes to a task that would have no effect on the controller trained for it.

    `trained` holds the run's dotted keys, and `task` the same after any `env=` has been applied.
    """
    wanted = dotted(asdict(settings))
    for key in task | wanted:
        value = wanted.get(key)
        if value == task.get(key) or not key.startswith(("env.", "eval.max_steps")):
            continue
        problem_of(settings.env).refuse_unsuited(settings)
        if key == "env.num_envs":
            raise BadInput(f"{key} cannot change once a task has been trained. Drop it.")
        built_in = BUILT_INTO_CONTROLLER.fullmatch(key)
        if not built_in:
            continue
        own = trained.get(key)
        # A slower actuator does change the loop, whatever limit the controller keeps to.
        is_slower = built_in[1] == "rate" and float(value or math.inf) < float(own or math.inf)
        if value != own and not is_slower:
            raise BadInput(
                f"{key} is built into the controller, which keeps the value that it was trained "
                "with. To change it, train again."
            )


def split_env_keys(pairs: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns the pairs that change the environment to play on, and then the command's own."""
    env_keys = [pair for pair in pairs if pair.lstrip("+~").startswith(ENV_KEYS)]
    for pair in env_keys:
        if pair.lstrip("+").startswith(TRAINING_KEYS):
            raise BadInput(f"{pair} is a training key, which this command does not use. Drop it.")
    return env_keys, [pair for pair in pairs if pair not in env_keys]


def read(argument: str, loader: ConfigLoader | None = None) -> Override:
    """Parses one key=value pair. `loader` lets glob(*) list a group's options."""
    depths = accumulate((letter in "[{(") - (letter in "]})") for letter in argument)
    if max(depths, default=0) > DEEPEST:
        raise BadInput(f"{argument[:40]}... nests more than {DEEPEST} levels deep. Flatten it.")
    if re.fullmatch(r"\+*env\.disturbances=\s*\{\s*\}", argument):
        raise BadInput(
            "env.disturbances={} would leave the plant without values that it reads. To switch a "
            "disturbance off, set it to a number, as in env.disturbances.load=0."
        )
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
    path = None
    others = []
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
    is_for_hydra = value[:1] in "'\"" or value == "null" or is_list
    is_text = key.lstrip("+") in TYPED_AS_TEXT or (key == "env" and is_task_file(value))
    if not is_text or is_for_hydra:
        return argument
    return f"{key}={quoted(value)}"


def quoted(text: str) -> str:
    """Returns the text as one value in Hydra's grammar. Any ${...} in it is still interpolated."""
    return QuotedString(text, Quote.single).with_quotes()


def without_removal(argument: str) -> str:
    """Turns ~KEY into KEY=null, [] or {}, since a run has each of rltrain's keys."""
    key, has_value, _ = argument.removeprefix("~").partition("=")
    kinds = {name: field.type for name, field in keys(Settings)}
    is_section = any(name.startswith(f"{key}.") for name in kinds)
    if not argument.startswith("~") or not (key in kinds or is_section):
        return argument
    if has_value:
        raise BadInput(f"{argument}: write ~{key} without a value.")
    for text in ("null", "[]", "{}"):
        with suppress(BadInput, KeyError):  # A section has no empty value.
            parse_value(kinds[key], yaml.safe_load(text), key)
            return f"{key}={text}"
    raise BadInput(f"{argument}: a run cannot do without {key}. Give it another value instead.")


def apply(config: dict[str, Any], arguments: Iterable[str]) -> dict[str, Any]:
    """Returns a copy of composed settings with values changed. No group can be chosen any more."""
    config = copy.deepcopy(config)
    for argument in arguments:
        override = read(without_removal(as_typed(argument)))
        if override.is_sweep_override():
            raise BadInput(f"{argument} gives several values. Give one, or a list in [brackets].")
        key = override.key_or_group
        value = override.value()
        if key == "env" and isinstance(value, str):
            key = "env.id"
            config["env"] |= _task_keys(value)
        *parents, name = key.split(".")
        node = config
        for parent in parents:
            if node.get(parent) is None:
                node[parent] = {}
            node = node[parent]
            if not isinstance(node, dict):
                raise BadInput(f"{argument}: {parent} has no parts. Set it as a whole.")
        if override.is_delete():
            if name not in node:
                raise BadInput(f"{argument}: there is no {key} to remove. {suggest(name, node)}")
            del node[name]
        elif value == {} or not isinstance(node.get(name), dict):
            node[name] = value
        elif isinstance(value, dict):
            node[name] |= value
        else:
            raise BadInput(f"{argument}: a run's {key} cannot be swapped. Set {key}.KEY=VALUE.")
    return config


def _task_keys(env: str) -> dict[str, Any]:
    """Returns all the keys that a task file may set, as `env=` gives them. Most are empty."""
    values: dict[str, Any] = dict.fromkeys(TASK_KEYS)
    values |= {section: {} for section in TASK_SECTIONS}
    if is_task_file(env):
        values |= read_task(env)
    return values


def expand(arguments: Sequence[str], most: int, loader: ConfigLoader | None = None) -> Expansion:
    """Returns every combination of the listed values, for a sweep or an evaluation's grid."""
    parsed = [read(argument, loader) for argument in arguments]
    for override in parsed:
        if override.is_interval_sweep():
            raise BadInput(
                f"{_shown(override)} lists no values. Write a,b,c or range(), or tune with "
                "tune=td3."
            )
    total = math.prod(map(count_values, parsed))
    if total > most:
        raise BadInput(
            f"These values make {total:,} settings, and the limit is {most:,}. Split them over "
            "several commands."
        )
    if not total:
        raise BadInput("These values make no settings, because a range is empty. Widen the range.")
    (jobs,) = BasicSweeper.split_arguments(parsed, None)
    swept = [i for i, override in enumerate(parsed) if override.is_sweep_override()]
    return Expansion(jobs=jobs, swept=swept)


def count_values(override: Override) -> int:
    """Counts the values of one argument without listing a range, which may be vast."""
    if not override.is_sweep_override():
        return 1
    if not override.is_range_sweep():
        return len(list(override.sweep_string_iterator()))
    sweep: Any = override.value()
    if not sweep.step or not math.isfinite(sweep.stop - sweep.start):
        raise BadInput(f"{_shown(override)} never ends. Fix the range.")
    return max(math.ceil((sweep.stop - sweep.start) / sweep.step), 0)


def _shown(override: Override) -> str:
    return str(override.input_line).lstrip("+")

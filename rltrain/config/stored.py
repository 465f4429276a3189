"""Reads the settings that a run has stored, and compares settings key by key.

A new key needs nothing here: its field in schema.py says what earlier runs did, which is filled in,
and whether it may change on resume.
"""

import copy
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml

from rltrain.config import yaml_files
from rltrain.config.parse import (
    adjustable,
    by_name,
    ending,
    keys,
    operational,
    option_for,
    options,
    refuse_unknown_keys,
)
from rltrain.config.problems import problem_class
from rltrain.config.schema import Settings
from rltrain.support.errors import BadInput

Content = dict[str, Any]
NAME = "config.yaml"
FORMAT = 1
UNSET = "(not set)"


def _keys_with(*rules: Any) -> tuple[str, ...]:
    return tuple(key for key, field in keys(Settings) if field.metadata["resume"] in rules)


OPERATIONAL = _keys_with(operational)
# Changing these leaves each step of training as it would have been, but for rounding.
HARMLESS = _keys_with(operational, ending)
CHANGEABLE = _keys_with(operational, ending, adjustable)
# These decide what a score means. Scores that differ in one of them are never ranked together.
SCORING = (
    *("env.id", "env.kwargs", "env.max_episode_steps", "env.wrappers", "env.success"),
    *("env.plant", "env.output", "env.dt", "env.duration", "env.states", "env.inputs"),
    *("env.outputs", "env.disturbances", "env.parameters"),
    *("eval.episodes", "eval.seed", "eval.max_steps"),
)
# These decide the shapes of a critic's weights, besides the keys that also shape the actor.
CRITIC_LAYOUT = (
    *("network.critic", "network.critic_layer_norm", "env.critic_only"),
    *("algo.atoms", "algo.critic_width", "algo.kwargs.critic_outputs"),
)


def read(file: Path) -> Content:
    """Returns the settings in a run's config.yaml, with every key of today's schema."""
    try:
        text = yaml_files.read(file)
        yaml_files.refuse_traps(text, file)
        config = yaml_files.parse(text)
        if not isinstance(config, dict) or not {"algo", "env", "seed"} <= config.keys():
            raise ValueError("settings are missing")
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise BadInput(f"{file} is damaged ({error}). Restore it from a copy.") from None
    return upgraded(config, yaml_files.version(text) or 1, file)


def upgraded(config: Content, version: int, file: Path) -> Content:
    """Checks that this rltrain can read the settings, and fills in the keys that they lack."""
    refuse_later(version, FORMAT, file)
    refuse_unknown(config, file)
    fill_in(config)
    return config


def refuse_later(version: int, todays: int, file: Path) -> None:
    if version > todays:
        raise BadInput(
            f"{file} has format {version}, newer than the {todays} that this rltrain reads. "
            "Upgrade rltrain."
        )


def fill_in(values: Content, kind: Any = Settings) -> None:
    """Gives each missing key the value that means what rltrain did before it had that key."""
    schema = by_name(kind).get(str(values.get("name")), options(kind)[0])
    for field in fields(schema):
        if "earlier" in field.metadata:
            values.setdefault(field.name, copy.deepcopy(field.metadata["earlier"]))
            continue
        section = values.get(field.name, {})
        if options(field.type) and isinstance(section, dict):
            fill_in(section, field.type)
            if section:
                values[field.name] = section


def refuse_unknown(settings: Content, file: Path) -> None:
    """Refuses keys and options that a later rltrain has added without changing the format."""
    try:
        refuse_unknown_keys(Settings, settings)
        for field in fields(Settings):
            if isinstance(settings.get(field.name), dict):
                option_for(field.type, settings[field.name], field.name)
    except BadInput as error:
        raise BadInput(f"{file}: {error}\nUpgrade rltrain if a later version wrote it.") from None


def is_among(key: str, names: tuple[str, ...]) -> bool:
    """Returns whether the key is one of the names, or lies under one of them."""
    return any(f"{key}.".startswith(f"{name}.") for name in names)


def scoring(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that decide what a run's score means."""
    values = dotted(config)
    env = {key.removeprefix("env."): values[key] for key in values if key.startswith("env.")}
    unused = [f"env.{key}" for key in problem_class(env).UNUSED_KEYS]
    return {key: values[key] for key in values if is_among(key, SCORING) and key not in unused}


def dotted(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flattens nested settings into the dotted keys that the command line uses."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            flat |= dotted(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def experiment(config: Mapping[str, Any]) -> str:
    """Returns the same text for any two configs that differ only in how they are carried out."""
    return repr(sorted(item for item in dotted(config).items() if item[0] not in OPERATIONAL))


def critics_carry_over(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    """Returns whether the old run's critics have the layout that the new run needs."""
    before = dotted(old)
    after = dotted(new)
    layout = [key for key in before | after if is_among(key, CRITIC_LAYOUT)]
    is_same = all(before.get(key) == after.get(key) for key in layout)
    return is_same and before["algo.critics"] >= after["algo.critics"]


def differences(
    old: Mapping[str, Any], new: Mapping[str, Any], apart_from: tuple[str, ...] = ()
) -> list[str]:
    """Returns each key that differs, as "key: old -> new"."""
    before = dotted(old)
    after = dotted(new)
    return [
        f"{key}: {before.get(key, UNSET)} -> {after.get(key, UNSET)}"
        for key in before | after
        if repr(before.get(key, ...)) != repr(after.get(key, ...))  # As text, NaN equals itself.
        and not is_among(key, apart_from)
    ]

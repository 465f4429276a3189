"""The settings of the commands that work on a saved run."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import yaml

from rltrain.config.checks import validate
from rltrain.config.composing import overrides
from rltrain.config.composing.sources import CONFIGS
from rltrain.config.parse import Schema, parse
from rltrain.config.schema import Settings
from rltrain.support.errors import BadInput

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
        values["to"], arguments = overrides.take_path(arguments, "to")
    return parse(schema, overrides.apply(values, arguments))


def run_settings(stored: dict[str, Any], arguments: Sequence[str] = ()) -> Settings:
    return validate(overrides.apply(stored, arguments), is_stored=True)


def split_env_keys(pairs: Sequence[str]) -> tuple[list[str], list[str]]:
    """Those that change the environment that a command plays, and the command's own."""
    env_keys = [pair for pair in pairs if pair.lstrip("+~").startswith(ENV_KEYS)]
    for pair in env_keys:
        if pair.lstrip("+").startswith(TRAINING_KEYS):
            raise BadInput(f"{pair} is a setting of training, which has no use here. Drop it.")
    return env_keys, [pair for pair in pairs if pair not in env_keys]

"""Settings as a run has stored them, brought up to today's schema.

A new key needs nothing here: its field says what earlier runs did, and that is filled in.
"""

import copy
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml

from rltrain.config import config_file, yaml_checks
from rltrain.config.fields import by_name, options
from rltrain.config.parse import option_for, refuse_unknown_keys
from rltrain.config.schema import Settings
from rltrain.support.errors import BadInput

Content = dict[str, Any]
FORMAT, NAME = 1, "config.yaml"


def read(file: Path) -> Content:
    try:
        text = yaml_checks.read(file)
        yaml_checks.refuse_traps(text, file)
        config = config_file.parse(text)
        if not isinstance(config, dict) or not {"algo", "env", "seed"} <= config.keys():
            raise ValueError("settings are missing")
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise BadInput(f"{file} is damaged ({error}). Restore it from a copy.") from None
    return upgraded(config, config_file.version(text) or 1, file)


def upgraded(config: Content, version: int, file: Path) -> Content:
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
        elif options(field.type) and isinstance(section := values.get(field.name, {}), dict):
            fill_in(section, field.type)
            if section:
                values[field.name] = section


def refuse_unknown(settings: Content, file: Path) -> None:
    """A later rltrain may add keys and options without changing the format."""
    try:
        refuse_unknown_keys(Settings, settings)
        for field in fields(Settings):
            if isinstance(section := settings.get(field.name), dict):
                option_for(field.type, section, field.name)
    except BadInput as error:
        raise BadInput(f"{file}: {error}\nUpgrade rltrain if a later version wrote it.") from None

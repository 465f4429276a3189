"""Where Hydra finds configs: folders of YAML files, and a source that has any environment."""

import re
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rltrain.config import stored, yaml_files
from rltrain.config.hydra_internals import FileConfigSource
from rltrain.config.schema import TASK_SECTIONS, is_task_file
from rltrain.support.errors import BadInput
from rltrain.support.files import user_path

_PACKAGE = Path(__file__).resolve().parents[1]
# The shipped configs lie inside the package once it is installed, and beside it in a checkout.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
SHIPPED = "-as-shipped"  # After a name, this asks for rltrain's own file and not the user's.
# A dot in a key below these is part of the key.
VERBATIM = ("kwargs", "train_kwargs", "params", "env_set", "additional_parameters")
NAMES_NEED_VALUES = (
    "but must give each name its value, with no dashes, as in states: {angle: 0, speed: [-1, 1]}."
)


class YamlFolder(FileConfigSource):
    """Hydra's file source, but for files as people save and type them."""

    @staticmethod
    def scheme() -> str:
        return "yaml"

    def _file(self, config_path: str) -> Path:
        name = re.sub(r"\.ya?ml$", "", config_path)
        if self.provider == "rltrain":
            name = name.removesuffix(SHIPPED)
        usual = Path(self.path, f"{name}.yaml")
        other = Path(self.path, f"{name}.yml")
        if usual.is_file() and other.is_file():
            raise BadInput(f"Both {usual} and {other.name} exist. Remove or rename one.")
        return other if other.is_file() else usual

    def is_config(self, config_path: str) -> bool:
        return not _names_task_file(config_path) and self._file(config_path).is_file()

    def load_config(self, config_path: str) -> ConfigResult:
        file = self._file(config_path)
        load = _load_shipped if self.provider == "rltrain" else _load
        values, text = load(file)
        config = OmegaConf.create(values)
        # Hydra would overlook a directive that follows a comment or ---.
        header = self._get_header_dict("\n".join(re.findall(r"(?m)^#\s*@package\b.*", text)))
        return ConfigResult(self.provider, f"{self.scheme()}://{self.path}", config, header)


class AnyEnvironment(ConfigSource):
    """Answers any `env=`: with a task file's keys, or with none for an id that has no file."""

    @staticmethod
    def scheme() -> str:
        return "any-env"

    def load_config(self, config_path: str) -> ConfigResult:
        name = config_path.removeprefix("env/")
        config = OmegaConf.create(read_task(name) if is_task_file(name) else {})
        return ConfigResult(self.provider, self.full_path(), config, {"package": None})

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return False

    def is_config(self, config_path: str) -> bool:
        return config_path.startswith("env/")

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        return []


def read_task(name: str) -> dict[str, Any]:
    """Returns the keys of `env` that a task file sets."""
    if not user_path(name).is_file():
        raise BadInput(f"There is no task file {name}. The path is relative to the current folder.")
    values, _ = _load(user_path(name))
    for section in TASK_SECTIONS:
        signals = values.get(section, {})
        if isinstance(signals, list) and signals:
            raise BadInput(f"{name}: {section} is a list, {NAMES_NEED_VALUES}")
        if section in values and isinstance(signals, dict | list | None):
            # An empty heading is null to YAML, and a name such as 101 is a number.
            values[section] = {str(key): given for key, given in dict(signals or {}).items()}
    return values


def _names_task_file(config_path: str) -> bool:
    group, _, name = config_path.partition("/")
    return group == "env" and is_task_file(name) and user_path(name).is_file()


def _load(file: Path) -> tuple[dict[str, Any], str]:
    """Returns the file's values, and its text."""
    try:
        text = yaml_files.with_sweeps_quoted(yaml_files.read(file))
        yaml_files.refuse_traps(text, file)
        values: Any = _nested(yaml_files.parse_typed(text))
        OmegaConf.create(values)  # This refuses what Hydra cannot hold, such as an unclosed ${.
    except yaml.MarkedYAMLError as error:
        marks = [mark.line + 1 for mark in (error.problem_mark, error.context_mark) if mark]
        context = f" {error.context} from line {marks[-1]}" if error.context else ""
        raise BadInput(f"{file}, line {marks[0]}: {error.problem}{context}. Fix it.") from None
    except (UnicodeError, yaml.reader.ReaderError):
        raise BadInput(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, ValueError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise BadInput(f"{file} cannot be read: {error}") from None
    defaults = values.get("defaults")
    if isinstance(defaults, list):  # A user's file may build on the shipped file of its name.
        values["defaults"] = [
            f"{name}{SHIPPED}" if name == file.stem else name for name in defaults
        ]
    version = yaml_files.version(text)
    if version:  # This is a run's config.yaml, or an edited copy with sections for Hydra too.
        for_hydra = {key: values.pop(key) for key in ("defaults", "hydra") if key in values}
        values = for_hydra | stored.upgraded(values, version, file)
    return values, text


_load_shipped = cache(_load)


def _nested(values: Any) -> Any:
    """Reads `hparams.gamma: 0.5` as the command line does."""
    if not isinstance(values, dict):
        return values
    result: dict[Any, Any] = {}
    for key, value in values.items():
        *parents, name = key.split(".") if isinstance(key, str) else [key]
        # A task's signals may have dots in their names too, as in drive.speed.
        is_verbatim = name in TASK_SECTIONS or any(part in VERBATIM for part in (*parents, name))
        if not is_verbatim:
            value = _nested(value)
        for part in reversed([*parents, name]):
            value = {part: value}
        _join(result, value, key)
    return result


def _join(values: dict[Any, Any], more: dict[Any, Any], key: str) -> None:
    """Merges `more`, which the file wrote as `key`, into `values`."""
    for name, value in more.items():
        if name not in values:
            values[name] = value
        elif isinstance(values[name], dict) and isinstance(value, dict):
            _join(values[name], value, key)
        else:
            raise ValueError(f"it sets {name} twice, once in {key}. Keep one")

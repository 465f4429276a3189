"""Reads the arguments of a training command, apart from the key=value pairs."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

from rltrain.config.composing.overrides import as_typed, take_path
from rltrain.support.errors import BadInput
from rltrain.support.files import user_path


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

"""Tells the folders from the key=value pairs, for the commands that work on saved runs."""

from collections.abc import Sequence
from pathlib import Path

from rltrain.runs.folder import RunFolder
from rltrain.support.errors import BadInput
from rltrain.support.files import user_path


def split_paths(arguments: Sequence[str]) -> tuple[list[Path], list[str]]:
    """The paths and the key=value pairs. A folder's name may hold an equals sign."""
    paths = [a for a in arguments if Path(a).exists() or not ("=" in a or a[:4] == "~env")]
    return [user_path(path) for path in paths], [a for a in arguments if a not in paths]


def split_run(command: str, arguments: Sequence[str]) -> tuple[RunFolder, list[str]]:
    paths, pairs = split_paths(arguments)
    if len(paths) != 1:
        raise BadInput(f"Give one run's folder: rltrain {command} RUN [key=value ...].")
    return RunFolder.existing(paths[0]), pairs

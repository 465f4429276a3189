"""Tells the folders from the key=value pairs, for the commands that work on saved runs."""

from collections.abc import Sequence
from pathlib import Path

from rltrain.config import own_keys
from rltrain.runs.folder import RunFolder
from rltrain.support.errors import BadInput
from rltrain.support.files import user_path


def split_paths(arguments: Sequence[str]) -> tuple[list[Path], list[str]]:
    """Returns the paths and the key=value pairs. A folder's name may hold an equals sign."""
    paths = []
    pairs = []
    for argument in arguments:
        is_removal = argument.startswith("~") and not own_keys.is_own(argument[1:])
        looks_like_pair = "=" in argument or is_removal
        if looks_like_pair and not Path(argument).exists():
            pairs.append(argument)
        else:
            paths.append(user_path(argument))
    return paths, pairs


def split_run(command: str, arguments: Sequence[str]) -> tuple[RunFolder, list[str]]:
    """Returns the one run that the arguments name, and the key=value pairs."""
    paths, pairs = split_paths(arguments)
    if len(paths) != 1:
        raise BadInput(f"Give one run folder: rltrain {command} RUN [key=value ...].")
    return RunFolder.existing(paths[0]), pairs

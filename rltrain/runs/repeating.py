"""What someone must know who has only a run's folder, and wants to repeat or continue it."""

from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from rltrain.config.task import is_task_file
from rltrain.plants.finding import CALLER
from rltrain.runs import provenance, sources
from rltrain.runs.folder import RunFolder
from rltrain.support import imports
from rltrain.support.errors import BadInput
from rltrain.support.files import user_path
from rltrain.support.own_files import own_file
from rltrain.support.terminal import command


def notes(folder: RunFolder, from_the_start: bool) -> Iterator[str]:
    copies = _copies(folder, from_the_start)
    yield from _missing(copies)
    for module, copy in copies.items() if from_the_start else ():
        file = own_file(module)
        if file and file.read_bytes().splitlines() != copy.read_bytes().splitlines():
            yield f"{file} differs from what that run used, which is in {copy}."
    with suppress(BadInput):  # the command itself says that the summary is damaged
        then = folder.read_summary().get("versions") or {}
        now = {name: provenance.version_of(name) for name in then}
        others = [f"{n} {v} then, {now[n] or 'none'} now" for n, v in then.items() if now[n] != v]
        if others:
            yield f"These versions differ, and so may the results: {'; '.join(others)}."


def missing_files(folder: RunFolder) -> Iterator[str]:
    return _missing(_copies(folder, from_the_start=False))


def _missing(copies: dict[str, Path]) -> Iterator[str]:
    """The copies are never run where they lie, since a run's folder may come from anyone."""
    if not (missing := [module for module in copies if not _is_here(module)]):
        return
    yield "The run used files that are not here. It holds copies: read them, and put them in place."
    for module in missing:
        is_package = any(other.startswith(f"{module}.") for other in copies)
        place = Path(*module.split("."), *["__init__"] if is_package else []).with_suffix(".py")
        if is_package:
            yield command("mkdir", "-p", str(place.parent))
        yield command("cp", str(copies[module]), str(place))


def _is_here(module: str) -> bool:
    """Among the user's own files, or installed."""
    return bool(own_file(module) or find_spec(module.partition(".")[0]))


def _copies(folder: RunFolder, from_the_start: bool) -> dict[str, Path]:
    """By the name of the module."""
    task = str(folder.read_config()["env"]["id"])
    home = user_path(task).parent.resolve()
    if is_task_file(task) and not home.is_relative_to(folder.path.resolve()):
        imports.search(home)
    files = sources.files(folder, from_the_start)
    named = (file for file in files if all(map(str.isidentifier, file.stem.split("."))))
    return {file.stem: file for file in sorted(named, key=lambda f: f.stem) if file.stem != CALLER}

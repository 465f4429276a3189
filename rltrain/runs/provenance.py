"""What someone must know who has only a run's folder, and wants to repeat or continue it.

A run's copies of the user's source files: code/STEP/MODULE.py, as used from that step on.

Tells the user's own source files from Python's, rltrain's and those of installed packages.

What a run's summary says of the code that made it.
"""

import ast
import hashlib
import platform
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib import metadata
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any

import rltrain
from rltrain.config.parse import parse_value
from rltrain.config.problems import (
    problem_of,
)
from rltrain.config.schema import Env
from rltrain.envs.registry import CALLER
from rltrain.runs.folder import RunFolder
from rltrain.support import imports
from rltrain.support.errors import BadInput
from rltrain.support.files import replacing, writing
from rltrain.support.imports import search_current_folder
from rltrain.support.terminal import command

# Packages that may not be imported yet, or that go by another name when they are.
ALWAYS = ("torch", "numpy", "gymnasium", "mujoco", "llvmlite", "hydra-core")
OWN = {"rltrain": rltrain.__version__, "python": platform.python_version()}


def versions() -> dict[str, str]:
    """Of every package that has been imported by now, the simulator's included."""
    imported = {name for name in list(sys.modules) if name.isidentifier()} - sys.stdlib_module_names
    every = {package: version_of(package) for package in (*OWN, *ALWAYS, *sorted(imported))}
    return {package: version for package, version in every.items() if version}


@cache
def version_of(package: str) -> str | None:
    if package in OWN:
        return OWN[package]
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


def git(earlier: dict[str, Any] | None) -> dict[str, Any] | None:
    """Of the repository that holds the current folder. `earlier` is what a resumed run had."""
    try:
        commit = _git("rev-parse", "--verify", "HEAD")
        is_dirty = bool(_git("status", "--porcelain", "--untracked-files=no"))
    except (OSError, subprocess.SubprocessError):
        return earlier
    before = [*earlier["earlier_commits"], earlier["commit"]] if earlier else []
    others = [other for other in dict.fromkeys(before) if other != commit]
    return {"commit": commit, "dirty": is_dirty, "earlier_commits": others}


def _git(*arguments: str) -> str:
    command = ["git", "--no-optional-locks", *arguments]
    options: Any = {"stdin": subprocess.DEVNULL, "capture_output": True, "errors": "replace"}
    return subprocess.run(command, check=True, timeout=10, **options).stdout.strip()


LIBRARIES = Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parents[1]


def own_file(module: str) -> Path | None:
    """The module's file, if it is one of the user's. Nothing is imported to find it."""
    search_current_folder()
    top, *rest = module.split(".")
    try:
        spec = find_spec(top) if top.isidentifier() else None
    except ValueError:  # a script, or a module that was made in memory
        return None
    if spec is None:
        return None
    candidates = [] if rest or not spec.has_location else [Path(str(spec.origin))]
    for folder in spec.submodule_search_locations or ():
        candidates += [Path(folder, *rest, "__init__.py"), Path(folder, *rest).with_suffix(".py")]
    file = next((file.resolve() for file in candidates if file.is_file()), None)
    if file is None or {"site-packages", "dist-packages"} & set(file.parts):
        return None
    return None if any(map(file.is_relative_to, LIBRARIES)) else file


def with_imports(modules: Iterable[str]) -> dict[str, Path]:
    """The user's files among these modules, their packages, and all that those import."""
    found: dict[str, Path] = {}
    todo, seen = list(modules), {"", "__main__", *sys.stdlib_module_names}
    while todo:
        if (module := todo.pop()) in seen:
            continue
        seen.add(module)
        todo.append(module.rpartition(".")[0])
        if (file := own_file(module)) and file.suffix == ".py":
            found[module] = file
            todo += _imported_by(module, file)
    return dict(sorted(found.items()))


def _imported_by(module: str, file: Path) -> Iterator[str]:
    package = module if file.name == "__init__.py" else module.rpartition(".")[0]
    with suppress(SyntaxError, ImportError):  # in a file that is only imported on some condition
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{source}.{alias.name}" for alias in node.names)


Sources = Mapping[str, bytes]  # by the module's name


def changed(folder: RunFolder, given: Sources | None = None) -> list[str]:
    """The modules that differ from the run's last copy. `given` are sources that have no file."""
    now = dict(given or {})
    copies = _read(copies_of(folder))
    for module in copies.keys() - now.keys():
        if file := own_file(module):
            now[module] = file.read_bytes()
    # A checkout on another system may have other line ends, and is still the same code.
    return [m for m in copies if m in now and now[m].splitlines() != copies[m].splitlines()]


def keep(folder: RunFolder, sources: Sources, step: int) -> None:
    """Copies them, unless they are those that the run had when it reached this step."""
    with writing(folder.code):
        for version in _versions(folder):
            if _step(version) >= step:  # nothing that it trained is left
                shutil.rmtree(version)
        if not sources or sources == _read(copies_of(folder)):
            return
        folder.code.mkdir(exist_ok=True)
    with replacing(folder.code / str(step)) as partial:
        partial.mkdir()
        for module, source in sources.items():
            (partial / f"{module}.py").write_bytes(source)


def copies_of(folder: RunFolder, first: bool = False) -> list[Path]:
    """The copies that the run began with, or those that it used last."""
    version = (min if first else max)(_versions(folder), key=_step, default=None)
    return sorted(version.glob("*.py")) if version else []


def hashes(folder: RunFolder) -> dict[str, str]:
    """Of the files that the run began with."""
    return {
        module: hashlib.sha256(source.replace(b"\r\n", b"\n")).hexdigest()
        for module, source in _read(sorted(folder.code.glob("0/*.py"))).items()
    }


def _versions(folder: RunFolder) -> list[Path]:
    return [path for path in folder.code.glob("*") if path.name.isdecimal()]


def _step(version: Path) -> int:
    return int(version.name)


def _read(copies: list[Path]) -> dict[str, bytes]:
    return {file.stem: file.read_bytes() for file in copies}


def notes(folder: RunFolder, from_the_start: bool) -> Iterator[str]:
    copies = _copies(folder, from_the_start)
    yield from _missing(copies)
    for module, copy in copies.items() if from_the_start else ():
        file = own_file(module)
        if file and file.read_bytes().splitlines() != copy.read_bytes().splitlines():
            yield f"{file} differs from what that run used, which is in {copy}."
    with suppress(BadInput):  # the command itself says that the summary is damaged
        then = folder.read_summary().get("versions") or {}
        now = {name: version_of(name) for name in then}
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
    for path in problem_of(parse_value(Env, folder.read_config()["env"], "env")).module_folders():
        if not path.resolve().is_relative_to(folder.path.resolve()):
            imports.search(path)
    files = copies_of(folder, from_the_start)
    named = (file for file in files if all(map(str.isidentifier, file.stem.split("."))))
    return {file.stem: file for file in sorted(named, key=lambda f: f.stem) if file.stem != CALLER}

"""Records what made a run, for someone who has only its folder and wants to repeat or continue it.

The summary names the packages' versions and the user's git commit. The folder holds a copy of each
of the user's own source files, as code/STEP/MODULE.py, which the run used from that step on.
"""

import ast
import hashlib
import math
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib import metadata
from importlib.util import resolve_name
from pathlib import Path
from typing import Any, NamedTuple

import rltrain
from rltrain.config.names import ONLOOKERS, module_names
from rltrain.config.problems import problem_of
from rltrain.config.schema import Settings
from rltrain.runs.folder import RunFolder
from rltrain.support import search
from rltrain.support.errors import BadInput
from rltrain.support.files import replacing, writing
from rltrain.support.imports import CALLER
from rltrain.support.terminal import command

Sources = Mapping[str, bytes]  # This maps a module's name to its source.
# These packages may not be imported yet, or go by another name when they are.
ALWAYS = ("torch", "numpy", "gymnasium", "mujoco", "llvmlite", "hydra-core")
OWN = {"rltrain": rltrain.__version__, "python": platform.python_version()}
GIT_SECONDS = 10  # A run does not wait longer for a repository on a slow disk.
PLANT = "the plant"  # The checksum of an FMU or a fitted model is kept as a module of this name.


class Pair(NamedTuple):
    """One of the user's files as it is now, and as the run has kept it."""

    module: str
    file: Path
    source: bytes
    copy: bytes

    @property
    def differs(self) -> bool:
        return _differ(self.source, self.copy)


def versions() -> dict[str, str]:
    """Returns the version of every package imported by now, the simulator's included."""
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
    """Describes the repository of the current folder. `earlier` is what a resumed run had."""
    try:
        commit = _git("rev-parse", "--verify", "HEAD")
        is_dirty = bool(_git("status", "--porcelain", "--untracked-files=no"))
    except (OSError, subprocess.SubprocessError):
        return earlier
    before = [*earlier["earlier_commits"], earlier["commit"]] if earlier else []
    others = [other for other in dict.fromkeys(before) if other != commit]
    return {"commit": commit, "dirty": is_dirty, "earlier_commits": others}


def _git(*arguments: str) -> str:
    return subprocess.check_output(
        ["git", "--no-optional-locks", *arguments],
        stdin=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        errors="replace",
        timeout=GIT_SECONDS,
    ).strip()


def with_imports(modules: Iterable[str], key: str = "env") -> dict[str, Path]:
    """Returns the user's files among these modules, their packages, and all that those import."""
    found: dict[str, Path] = {}
    todo = [(module, search.folders_for(module, key)) for module in modules if module]
    seen = {"", "__main__"}
    while todo:
        module, folders = todo.pop()
        if module in seen:
            continue
        seen.add(module)
        todo.append((module.rpartition(".")[0], folders))
        file = search.file_of(module, folders)
        if file and file.suffix == ".py":
            found[module] = file
            todo += [(name, folders) for name in _imported_by(module, file, file.read_bytes())]
    return dict(sorted(found.items()))


def files_by_key(settings: Settings) -> dict[str, dict[str, Path]]:
    """Returns the user's files that each key of the settings would run, by module."""
    problem_of(settings.env).enter()
    return {key: with_imports(modules, key) for key, modules in module_names(settings).items()}


def sources(settings: Settings, files: Mapping[str, Path]) -> dict[str, bytes]:
    """Returns the source of each of these modules, and the checksum of a plant that has none."""
    found = {module: search.source_of(module, file) for module, file in files.items()}
    plant_file = problem_of(settings.env).plant_file()
    if plant_file:
        with suppress(OSError):  # Opening the plant will say that the file is missing.
            found[PLANT] = f"# {hashlib.sha256(plant_file.read_bytes()).hexdigest()}".encode()
    return found


@cache
def _imported_by(module: str, file: Path, source: bytes) -> list[str]:
    """Returns the names of the modules that this source may import."""
    package = module if file.name == "__init__.py" else module.rpartition(".")[0]
    names = []
    with suppress(SyntaxError, ImportError):  # A file that the run never imports may be broken.
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                parent = resolve_name("." * node.level + (node.module or ""), package)
                names += [parent, *(f"{parent}.{alias.name}" for alias in node.names)]
    return names


def compare(
    folder: RunFolder, settings: Settings, keys: Iterable[str] = (), before: float = math.inf
) -> list[Pair]:
    """Pairs the copies that the run used `before` a step with the files that would be used now.

    With `keys`, only the files that those keys run are paired. A lost file has no pair.
    """
    copies = _read(copies_of(folder, before))
    by_key = {key: files for key, files in files_by_key(settings).items() if key not in ONLOOKERS}
    # An id may be registered far from its class, which only building the environment shows.
    unnamed = copies.keys() - set().union(*by_key.values())
    if settings.env.id == folder.read_config()["env"]["id"]:
        by_key["env"] = with_imports(filter(_is_module, unnamed)) | by_key["env"]
    keys = keys or by_key.keys()
    files = {name: file for key in keys for name, file in by_key[key].items()}
    now = sources(settings, files)
    plant_file = problem_of(settings.env).plant_file()
    if plant_file and "env.plant" in keys:
        files[PLANT] = plant_file
    return [
        Pair(module=name, file=files[name], source=now[name], copy=copies[name])
        for name in copies
        if name in files and name in now
    ]


def changed(folder: RunFolder, settings: Settings, given: Sources | None = None) -> list[str]:
    """Returns the modules that differ from the run's last copy. `given` sources have no file."""
    copies = _read(copies_of(folder))
    modules = [pair.module for pair in compare(folder, settings) if pair.differs]
    for module, source in (given or {}).items():
        if _differ(source, copies.get(module, source)):
            modules.append(module)
    return modules


def _differ(source: bytes, copy: bytes) -> bool:
    # A checkout on another system may have other line ends, and is still the same code.
    return source.splitlines() != copy.splitlines()


def keep(folder: RunFolder, sources: Sources, step: int) -> None:
    """Copies the sources, unless the run had the same ones when it reached this step."""
    with writing(folder.code):
        for version in _versions(folder):
            if _step(version) >= step:  # Nothing that this version trained is left.
                shutil.rmtree(version)
        if not sources or sources == _read(copies_of(folder)):
            return
        folder.code.mkdir(exist_ok=True)
    with replacing(folder.code / str(step)) as partial:
        partial.mkdir()
        for module, source in sources.items():
            (partial / f"{module}.py").write_bytes(source)


def copies_of(folder: RunFolder, before: float = math.inf) -> list[Path]:
    """Returns the copies that the run used last `before` a step, or those that it began with."""
    kept = sorted(_versions(folder), key=_step)
    used = [version for version in kept if _step(version) < before] or kept[:1]
    return sorted(used[-1].glob("*.py")) if used else []


def hashes(folder: RunFolder) -> dict[str, str]:
    """Returns a checksum for each of the files that the run began with."""
    return {
        module: hashlib.sha256(source.replace(b"\r\n", b"\n")).hexdigest()
        for module, source in _read(sorted(folder.code.glob("0/*.py"))).items()
    }


def _versions(folder: RunFolder) -> list[Path]:
    """Returns the folders code/STEP."""
    return [path for path in folder.code.glob("*") if path.name.isdecimal()]


def _step(version: Path) -> int:
    return int(version.name)


def _read(copies: list[Path]) -> dict[str, bytes]:
    return {file.stem: file.read_bytes() for file in copies}


def notes(folder: RunFolder, settings: Settings, from_the_start: bool) -> Iterator[str]:
    """Yields what differs here from when the run was made, for a repeat of it or a resume."""
    before = 0 if from_the_start else math.inf
    yield from missing_files(folder, settings, before)
    if from_the_start:  # A resume reports edited code itself.
        for pair in compare(folder, settings, before=before):
            if pair.differs:
                yield f"{pair.file} differs from what that run used: see {folder.code}."
    try:
        earlier = folder.read_summary().get("versions") or {}
    except BadInput:  # The command itself says that the summary is damaged.
        return
    others = [
        f"{package} {version} then, {version_of(package) or 'none'} now"
        for package, version in earlier.items()
        if version_of(package) != version
    ]
    if others:
        yield f"These versions differ, and so may the results: {'; '.join(others)}."


def missing_files(folder: RunFolder, settings: Settings, before: float = math.inf) -> Iterator[str]:
    """Yields the lines that say how to restore the source files that a run needs and lacks.

    No copy is run where it lies, since the folder may come from anyone.
    """
    copies = {file.stem: file for file in copies_of(folder, before) if _is_module(file.stem)}
    here = set().union(*files_by_key(settings).values())
    missing = [module for module in sorted(copies) if not (module in here or _exists(module))]
    if not missing:
        return
    yield (
        "The run used files that are not here. The run folder holds copies. Read them, and put "
        "them in place:"
    )
    for module in missing:
        is_package = any(other.startswith(f"{module}.") for other in copies)
        place = Path(*module.split("."))
        if is_package:
            yield command("mkdir", "-p", str(place))
            place /= "__init__"
        yield command("cp", str(copies[module]), f"{place}.py")


def _is_module(name: str) -> bool:
    return name != CALLER and all(part.isidentifier() for part in name.split("."))


def _exists(module: str) -> bool:
    """Returns whether the module is among the user's own files, or is installed."""
    return bool(search.files_of(module, search.folders_for(module, "env")))

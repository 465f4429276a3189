"""Records what made a run, for someone who has only its folder and wants to repeat or continue it.

The summary names the packages' versions and the user's git commit. The folder holds a copy of each
of the user's own source files, as code/STEP/MODULE.py, which the run used from that step on.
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
from rltrain.config.problems import problem_of
from rltrain.config.schema import Env
from rltrain.envs.registry import CALLER
from rltrain.runs.folder import RunFolder
from rltrain.support import imports
from rltrain.support.errors import BadInput
from rltrain.support.files import replacing, writing
from rltrain.support.terminal import command

Sources = Mapping[str, bytes]  # This maps a module's name to its source.
# These packages may not be imported yet, or go by another name when they are.
ALWAYS = ("torch", "numpy", "gymnasium", "mujoco", "llvmlite", "hydra-core")
OWN = {"rltrain": rltrain.__version__, "python": platform.python_version()}
# The files of Python and of rltrain are not the user's, wherever they are installed.
LIBRARIES = (Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parents[1])
GIT_SECONDS = 10  # A run does not wait longer for a repository on a slow disk.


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


def own_file(module: str) -> Path | None:
    """Returns the module's file, if it is one of the user's. Nothing is imported to find it."""
    imports.search_current_folder()
    top, *rest = module.split(".")
    try:
        spec = find_spec(top) if top.isidentifier() else None
    except ValueError:  # It is a script, or a module that was made in memory.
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
    """Returns the user's files among these modules, their packages, and all that those import."""
    found: dict[str, Path] = {}
    todo = list(modules)
    seen = {"", "__main__", *sys.stdlib_module_names}
    while todo:
        module = todo.pop()
        if module in seen:
            continue
        seen.add(module)
        todo.append(module.rpartition(".")[0])
        file = own_file(module)
        if file and file.suffix == ".py":
            found[module] = file
            todo += _imported_by(module, file)
    return dict(sorted(found.items()))


def _imported_by(module: str, file: Path) -> Iterator[str]:
    package = module if file.name == "__init__.py" else module.rpartition(".")[0]
    with suppress(SyntaxError, ImportError):  # A file that the run never imports may be broken.
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{source}.{alias.name}" for alias in node.names)


def changed(folder: RunFolder, given: Sources | None = None) -> list[str]:
    """Returns the modules that differ from the run's last copy. `given` sources have no file."""
    given = given or {}
    modules = []
    for module, copy in _read(copies_of(folder)).items():
        if module in given:
            source = given[module]
        else:
            file = own_file(module)
            source = file.read_bytes() if file else copy  # `missing_files` reports a lost one.
        if _differ(source, copy):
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


def copies_of(folder: RunFolder, first: bool = False) -> list[Path]:
    """Returns the copies that the run used last, or those that it began with."""
    kept = sorted(_versions(folder), key=_step)
    if not kept:
        return []
    version = kept[0] if first else kept[-1]
    return sorted(version.glob("*.py"))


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


def notes(folder: RunFolder, from_the_start: bool) -> Iterator[str]:
    """Yields what differs here from when the run was made, for a repeat of it or a resume."""
    copies = _copies(folder, from_the_start)
    yield from _missing(copies)
    if from_the_start:  # A resume reports edited code itself.
        for module, copy in copies.items():
            file = own_file(module)
            if file and _differ(file.read_bytes(), copy.read_bytes()):
                yield f"{file} differs from what that run used, which is in {copy}."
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


def missing_files(folder: RunFolder) -> Iterator[str]:
    """Yields the lines that say how to restore the source files that a run needs and lacks."""
    return _missing(_copies(folder, from_the_start=False))


def _missing(copies: dict[str, Path]) -> Iterator[str]:
    """Yields commands, and runs no copy where it lies, since the folder may come from anyone."""
    missing = [module for module in copies if not _is_here(module)]
    if not missing:
        return
    yield "The run used files that are not here. It holds copies: read them, and put them in place."
    for module in missing:
        is_package = any(other.startswith(f"{module}.") for other in copies)
        place = Path(*module.split("."))
        if is_package:
            yield command("mkdir", "-p", str(place))
            place /= "__init__"
        yield command("cp", str(copies[module]), f"{place}.py")


def _is_here(module: str) -> bool:
    """Returns whether the module is among the user's own files, or is installed."""
    return bool(own_file(module) or find_spec(module.partition(".")[0]))


def _copies(folder: RunFolder, from_the_start: bool) -> dict[str, Path]:
    """Returns the run's copies by module, and makes the problem's own modules importable."""
    env = parse_value(Env, folder.read_config()["env"], "env")
    for path in problem_of(env).module_folders():
        if not path.resolve().is_relative_to(folder.path.resolve()):
            imports.search(path)
    copies = {}
    for file in copies_of(folder, from_the_start):
        is_module = all(part.isidentifier() for part in file.stem.split("."))
        if is_module and file.stem != CALLER:
            copies[file.stem] = file
    return dict(sorted(copies.items()))

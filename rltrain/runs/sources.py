"""A run's copies of the user's source files: code/STEP/MODULE.py, as used from that step on."""

import hashlib
import shutil
from collections.abc import Mapping
from pathlib import Path

from rltrain.runs.folder import RunFolder
from rltrain.support.files import replacing, writing
from rltrain.support.own_files import own_file

Sources = Mapping[str, bytes]  # by the module's name


def changed(folder: RunFolder, given: Sources | None = None) -> list[str]:
    """The modules that differ from the run's last copy. `given` are sources that have no file."""
    now = dict(given or {})
    copies = _read(files(folder))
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
        if not sources or sources == _read(files(folder)):
            return
        folder.code.mkdir(exist_ok=True)
    with replacing(folder.code / str(step)) as partial:
        partial.mkdir()
        for module, source in sources.items():
            (partial / f"{module}.py").write_bytes(source)


def files(folder: RunFolder, first: bool = False) -> list[Path]:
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

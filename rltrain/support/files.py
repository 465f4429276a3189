"""Writes files safely: a crash leaves the previous version whole, and the user's work is kept.

rltrain replaces an output only if it wrote that file and nobody has edited it since. It knows its
files by their checksums. An export travels alone, so it holds its own checksum, called a seal. The
files of a report or an evaluation, some of which have no room for one, have a list beside them.
"""

import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rltrain.support.errors import BadInput, RunFailed

CHECKSUMS = ".rltrain-checksums.json"
BLANK_SEAL = "rltrain-sha256:" + "0" * 64  # `sealed` puts the checksum in place of the zeros.
SEAL = re.compile(rb"rltrain-sha256:[0-9a-f]{64}")
# An earlier version's output, or a copied one, has no checksum. These marks show that it is ours.
MARKS = {
    ".c": rb"\A/\* Written by rltrain export\.",
    ".h": rb"\A/\* Written by rltrain export\.",
    ".onnx": rb'(?s)\x0cobservations\x12.{1,3}\[\{"path": ',
    ".csv": rb"\A(environment,setting,seeds,(left_out|step|seconds),iqm,|controller,.*seed,)",
    ".html": rb"<title>rltrain (report|eval)</title>",
    ".tex": rb"\A% Written by rltrain",
    ".png": rb"Creator\x00Written by rltrain",
    ".pdf": rb"/Creator \(Written by rltrain\)",
    ".svg": rb"<dc:title>Written by rltrain</dc:title>",
    ".mp4": rb"x264 - core",  # A video carries only its encoder's name.
}
PROBE_BYTES = 2**16  # A disk counts as full if it cannot take this much.


def user_path(text: str | os.PathLike[str]) -> Path:
    """Expands the ~ that a shell leaves in out=~/runs. Path's own expansion may raise."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failed write into a message."""
    try:
        yield
    except OSError as error:
        raise RunFailed(
            f"Cannot write {path}: {error.strerror or error}. What was saved before is intact. "
            "Free some space or fix the permissions, then resume or repeat the command."
        ) from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write, which then takes the place of `path` in one step."""
    # The scratch space is a folder, so that the next write clears all that a killed writer left.
    scratch = path.with_name(f".{path.name}.partial")
    partial = scratch / path.name
    try:
        with writing(path):
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir(exist_ok=True)
            yield partial
            _sync(partial)
            partial.replace(path)
            _sync(path.parent)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def check_writable(path: Path, key: str) -> None:
    """Raises if the folder could not be made or written. `key` is the setting that named it."""
    nearest = next(folder for folder in (path, *path.absolute().parents) if os.path.lexists(folder))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        fault = "is read-only" if nearest.is_dir() else "is not a folder"
        raise BadInput(f"Cannot write to {path}: {nearest} {fault}. Choose another {key}=.")


def make_folder(path: Path, key: str) -> None:
    """Makes a writable folder. `key` is the setting that named it."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        if not os.access(path, os.W_OK):
            raise PermissionError(0, "it is read-only")
    except OSError as error:
        raise BadInput(
            f"Cannot write to {path}: {error.strerror}. Choose another {key}=."
        ) from None


def check_room(folder: Path) -> None:
    """Raises if the disk is full, since a process that failed for that reason could not log it."""
    with writing(folder), tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        file.write(bytes(PROBE_BYTES))


def refuse_to_overwrite(files: Iterable[Path]) -> None:
    """Raises if one of these files is the user's, or has been edited."""
    reason = why_kept(files)
    if reason:
        raise BadInput(f"{reason} Nothing was written. Move or delete it, or choose another to=.")


def why_kept(files: Iterable[Path]) -> str | None:
    """Returns a sentence about the first of these files that must not be replaced, or None."""
    for file in filter(os.path.lexists, files):
        try:
            fault = _fault(file)
        except OSError as error:
            fault = f"cannot be read ({error.strerror})"
        if fault:
            return f"{file} {fault}."
    return None


def free_folder(
    wanted: Path,
    files_in: Callable[[Path], Iterable[Path]],
    suits: Callable[[Path], bool] = lambda folder: True,
    stem: Path | None = None,
) -> Path:
    """Returns the first of `wanted`, STEM-2, STEM-3 and so on in which nothing would be lost.

    `files_in` names the files that would be written in a folder, and `suits` may rule out further
    folders. The numbered folders lie beside `wanted`, unless `stem` gives them another place.
    """
    if wanted.name in ("", ".."):  # Such a path has no name to put a number after.
        stem = stem or wanted.resolve()
    folder = wanted
    number = 1
    while folder.is_file() or why_kept(files_in(folder)) or not suits(folder):
        number += 1
        folder = Path(f"{stem or wanted}-{number}")
    return folder


def sealed(content: bytes) -> bytes:
    """Returns the content with its own checksum in its seal. The length stays the same."""
    blank = SEAL.sub(BLANK_SEAL.encode(), content, count=1)
    seal = f"rltrain-sha256:{_checksum(blank)}"
    return SEAL.sub(seal.encode(), blank, count=1)


@contextmanager
def listed(folder: Path, names: Collection[str]) -> Iterator[None]:
    """Lists the checksums of the named files, which the block writes."""
    others = {name: checksum for name, checksum in _checksums(folder).items() if name not in names}
    # The old checksums go first, since after a crash they would make the new files look edited.
    write_text(folder / CHECKSUMS, json.dumps(others, indent=2))
    yield
    written = {name: _checksum((folder / name).read_bytes()) for name in names}
    write_text(folder / CHECKSUMS, json.dumps(others | written, indent=2))


def _fault(file: Path) -> str | None:
    """Returns why the file must be kept, as the end of a sentence, or None."""
    if not file.is_file():
        return "is not a file"
    content = file.read_bytes()
    checksum = _checksums(file.parent).get(file.name)
    if checksum:
        is_intact = checksum == _checksum(content)
    elif SEAL.search(content):
        is_intact = sealed(content) == content
    elif file.suffix in MARKS and re.search(MARKS[file.suffix], content):
        return None
    else:
        return "exists, and rltrain did not write it"
    return None if is_intact else "has been changed since rltrain wrote it"


def _checksum(content: bytes) -> str:
    # Git rewrites the ends of lines on Windows, which is no edit.
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()


def _checksums(folder: Path) -> dict[str, str]:
    try:
        return dict(json.loads((folder / CHECKSUMS).read_bytes()))
    except (OSError, TypeError, ValueError):
        return {}


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

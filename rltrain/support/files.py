"""The rule for every output: rltrain replaces a file only if it wrote it, and nobody has edited it.

It knows its files by their checksums. An export travels alone, so it holds its own. The files of a
report or an evaluation, some of which have no room for one, have theirs in a list beside them.

Writes files so that a crash or a full disk leaves the previous version whole.
"""

import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rltrain.support.errors import BadInput, RunFailed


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
    # A folder, so that what a killed writer's library left behind is cleared by the next write.
    scratch = path.with_name(f".{path.name}.partial")
    try:
        with writing(path):
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir(exist_ok=True)
            yield scratch / path.name
            _sync(scratch / path.name)
            (scratch / path.name).replace(path)
            _sync(path.parent)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def user_path(text: str | os.PathLike[str]) -> Path:
    """A shell leaves the ~ in out=~/runs alone. Unlike Path's, this expansion never raises."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def check_writable(path: Path, key: str) -> None:
    """Raises if that folder could not be made or written, without making it."""
    nearest = next(folder for folder in (path, *path.absolute().parents) if os.path.lexists(folder))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        fault = "is read-only" if nearest.is_dir() else "is not a folder"
        raise BadInput(f"Cannot write to {path}: {nearest} {fault}. Choose another {key}=.")


def make_folder(path: Path, key: str) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
        if not os.access(path, os.W_OK):
            raise PermissionError(0, "it is read-only")
    except OSError as error:
        raise BadInput(
            f"Cannot write to {path}: {error.strerror}. Choose another {key}=."
        ) from None


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def check_room(folder: Path) -> None:
    """Raises if the disk is full, which a process that failed could not write in its log."""
    with writing(folder), tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        file.write(bytes(2**16))


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


CHECKSUMS = ".rltrain-checksums.json"
BLANK_SEAL = "rltrain-sha256:" + "0" * 64  # `sealed` fills it in
SEAL = re.compile(rb"rltrain-sha256:[0-9a-f]{64}")
# What shows that a file without a checksum is rltrain's: an earlier version's, or a copy.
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
    ".mp4": rb"x264 - core",  # the encoder's name is all that a film has
}


def refuse_to_overwrite(files: Iterable[Path], remedy: str = "choose another to=") -> None:
    if reason := why_kept(files):
        raise BadInput(f"{reason} Nothing was written. Move or delete it, or {remedy}.")


def why_kept(files: Iterable[Path]) -> str | None:
    """A sentence about the first of these files that must not be replaced, if there is one."""
    for file in filter(os.path.lexists, files):
        try:
            fault = _fault(file) if file.is_file() else "is not a file"
        except OSError as error:
            fault = f"cannot be read ({error.strerror})"
        if fault:
            return f"{file} {fault}."
    return None


def sealed(content: bytes) -> bytes:
    """With its own checksum in the place of its seal. The length stays the same."""
    blank = SEAL.sub(BLANK_SEAL.encode(), content, count=1)
    seal = f"rltrain-sha256:{_checksum(blank)}"
    return SEAL.sub(seal.encode(), blank, count=1)


@contextmanager
def listed(folder: Path, names: Collection[str]) -> Iterator[None]:
    """Lists the checksums of these files, which the block writes."""
    others = {name: checksum for name, checksum in _checksums(folder).items() if name not in names}
    # After a crash in the block, the old checksums would make the new files look edited.
    write_text(folder / CHECKSUMS, json.dumps(others, indent=2))
    yield
    written = {name: _checksum((folder / name).read_bytes()) for name in names}
    write_text(folder / CHECKSUMS, json.dumps(others | written, indent=2))


def _fault(file: Path) -> str | None:
    content = file.read_bytes()
    if checksum := _checksums(file.parent).get(file.name):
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

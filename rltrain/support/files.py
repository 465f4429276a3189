"""Writes files so that a crash or a full disk leaves the previous version whole."""

import os
import shutil
import tempfile
from collections.abc import Iterator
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

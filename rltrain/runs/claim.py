"""Holds a folder for one process, and follows it if it is moved."""

import os
import platform
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from rltrain.support.errors import BadInput, RunFailed

LOCK, OWNER = ".lock", ".owner"


class Claim:
    """An open file in the folder names the process, and shows where the folder has gone."""

    def __init__(self, path: Path) -> None:
        self.last_seen = path
        self.file = (path / OWNER).open("wb", buffering=0)
        self.file.write(f"process {os.getpid()} on {platform.node()}".encode())

    def path(self) -> Path:
        if not self._is_at(self.last_seen):
            moved = (Path(file.path).parent for file in psutil.Process().open_files())
            found = next(filter(self._is_at, moved), None)
            if found is None:
                raise RunFailed(
                    f"{self.last_seen} has been deleted, or moved to another disk, so the run "
                    "cannot be saved. If there is a copy, resume that."
                )
            self.last_seen = found
        return self.last_seen

    def _is_at(self, path: Path) -> bool:
        try:
            return os.path.samestat((path / OWNER).stat(), os.fstat(self.file.fileno()))
        except OSError:
            return False


@contextmanager
def claiming(path: Path, unless_foreign: bool) -> Iterator[Claim]:
    """Makes the folder, and removes it if it stays unused. A process that dies frees its lock."""
    lock = FileLock(path / LOCK, blocking=False)
    try:
        if unless_foreign and path.is_dir() and (files := _contents(path)):
            raise BadInput(f"{path} is occupied by {files[0].name}. Choose another out=.")
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
        claim = Claim(path)
    except Timeout:
        raise BadInput(
            f"{path} is in use by {_owner(path)}. Wait for it, stop it, or choose another out=."
        ) from None
    except OSError as error:
        raise BadInput(f"Cannot write to {path}: {error.strerror}. Choose another out=.") from None
    try:
        yield claim
    finally:
        with suppress(OSError, RunFailed):
            path = claim.path()
            (path / OWNER).unlink()
            if not path.samefile(".") and all(file.name == LOCK for file in path.iterdir()):
                shutil.rmtree(path)
        claim.file.close()
        lock.release()


def _owner(path: Path) -> str:
    with suppress(OSError):
        return (path / OWNER).read_text(errors="replace") or "another process"
    return "another process"


def _contents(path: Path) -> list[Path]:
    return sorted(f for f in path.iterdir() if f.name != "train.log" and f.name[0] != ".")

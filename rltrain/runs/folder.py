"""A run's folder: the names of its files, its settings and its summary.

Holds a folder for one process, and follows it if it is moved.
"""

import json
import os
import platform
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock, Timeout

from rltrain.config import stored, yaml_files
from rltrain.config.problems import (
    BUILT_IN,
)
from rltrain.runs.migrations import FORMATS, upgrade
from rltrain.support.errors import BadInput, RunFailed
from rltrain.support.files import replacing, write_text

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


POLICY_FILES = {"latest": "policy.safetensors", "best": "best.safetensors"}
KEEP_POLICIES = "A run keeps that of each evaluation if it has checkpoint.keep_policies=true."
Summary = dict[str, Any]


class _File:
    """A file's path, in the folder as it now stands."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, folder: "RunFolder", kind: type) -> Path:
        return folder.path / self.name


class RunFolder:
    config, summary = _File(stored.NAME), _File("summary.json")
    evaluations, log = _File("eval.csv"), _File("train.log")
    checkpoint, code = _File("checkpoint.safetensors"), _File("code")
    scores = _File("scores.json")

    def __init__(self, path: Path) -> None:
        self.given = path
        self.claim: Claim | None = None

    @property
    def path(self) -> Path:
        """A claimed folder is followed if it is moved."""
        return self.claim.path() if self.claim else self.given

    @classmethod
    def existing(cls, path: Path) -> "RunFolder":
        folder = cls(path)
        if not folder.config.is_file():
            inside = sorted(path.glob("*/config.yaml"))
            hint = f", such as {inside[0].parent}" if inside else ""
            raise BadInput(
                f"{path} is not a run: it has no config.yaml. Give a run's folder{hint}."
            )
        return folder

    def policy(self, which: str) -> Path:
        """The file of the "latest", the "best" or another kept policy."""
        return self.path / POLICY_FILES.get(which, f"{which}.safetensors")

    def policy_of_step(self, step: int) -> Path:
        return self.path / "policies" / f"{step}.safetensors"

    def kept_steps(self) -> list[int]:
        names = (file.stem for file in (self.path / "policies").glob("*.safetensors"))
        return sorted(int(name) for name in names if name.isdecimal())

    def saved_policy(self, which: str | int) -> Path:
        """The file that `policy=` names. Raises if there is none."""
        which = "latest" if which in BUILT_IN else which  # the policy file holds those too
        file = self.policy(which) if isinstance(which, str) else self.policy_of_step(which)
        if file.exists():
            return file
        if isinstance(which, str):
            remedy = "Use policy=latest" if which == "best" else "Let it train, or resume it"
            raise BadInput(f"{self.path} has saved no {which} policy yet. {remedy}.")
        nearest = sorted(sorted(self.kept_steps(), key=lambda step: abs(step - which))[:8])
        remedy = f"The nearest steps are {nearest}." if nearest else KEEP_POLICIES
        raise BadInput(f"{self.path} has kept no policy of step {which}. {remedy}")

    def has_policies(self) -> bool:
        return any(self.policy(which).exists() for which in POLICY_FILES) or bool(self.kept_steps())

    def set_policies_aside(self) -> None:
        """For a run that starts again, and may not come by the same policies."""
        for which in POLICY_FILES:
            if self.policy(which).exists():
                self.policy(which).replace(self.policy(f"{which}-before-restart"))

    def holds_run(self) -> bool:
        return self.config.is_file() and (
            self.summary.is_file()
            or self.config.read_bytes().startswith(yaml_files.HEADER.encode())
        )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Makes the folder and keeps other processes out. One left unused is removed."""
        with claiming(self.path, unless_foreign=not self.holds_run()) as self.claim:
            yield
        self.claim = None

    def undoer(self) -> Callable[[], None]:
        """A function that takes the folder back to how it is now, if no checkpoint is written."""
        before, kept = {file.name for file in self.path.iterdir()}, self.kept_steps()
        rewritten = (self.config, self.summary, self.evaluations, *map(self.policy, POLICY_FILES))
        contents = {file.name: file.read_bytes() for file in rewritten if file.exists()}

        def undo() -> None:
            for name, content in contents.items():
                with replacing(self.path / name) as partial:
                    partial.write_bytes(content)
            for file in self.path.iterdir():
                if file.name not in before and file.name.startswith(("events.", "best-")):
                    file.unlink()
            for step in set(self.kept_steps()).difference(kept):
                self.policy_of_step(step).unlink()

        return undo

    def clear(self) -> None:
        """Removes a run that never took a step, so that a corrected command can use the folder."""
        for file in self.path.iterdir():
            if file.is_file() and file != self.log and not file.name.startswith("."):
                file.unlink()
        shutil.rmtree(self.code, ignore_errors=True)

    def read_config(self) -> dict[str, Any]:
        return stored.read(self.config)

    def write_config(self, config: dict[str, Any]) -> None:
        header = f"{yaml_files.HEADER}{stored.FORMAT}\n"
        write_text(self.config, header + yaml_files.render(config))

    def read_summary(self) -> Summary:
        """Empty if the run has not written one yet."""
        try:
            summary = json.loads(self.summary.read_text(encoding="utf-8"))
            return upgrade("summary", summary["format"], summary, self.summary)
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise BadInput(
                f"{self.summary} is damaged ({error}). Delete it; resuming writes a new one."
            ) from None

    def write_summary(self, summary: Summary) -> None:
        versioned = {"format": FORMATS["summary"]} | summary
        write_text(self.summary, json.dumps(versioned, indent=2) + "\n")


def folders_under(tops: Sequence[Path]) -> Iterator[tuple[Path, Path]]:
    """Each folder at any depth, once, after the one of `tops` that holds it."""
    seen = set()
    for top in tops:
        if not top.is_dir():
            raise BadInput(f"{top} is not a folder. Give the folders that hold the runs.")
        for name, inside, _ in os.walk(top, followlinks=True):
            is_new = (path := Path(name)).resolve() not in seen
            seen.add(path.resolve())
            inside[:] = sorted(name for name in inside if is_new and not name.startswith("."))
            if is_new:
                yield top, path


def new_folder(label: str) -> Path:
    """A new, empty folder under outputs/. Making it is what reserves the name."""
    stem = f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{safe_name(label)}"
    for attempt in count(1):
        path = Path("outputs", stem if attempt == 1 else f"{stem}_{attempt}")
        try:
            path.mkdir(parents=True)
            break
        except OSError as error:
            if not path.exists():
                raise BadInput(f"Cannot make {path}: {error.strerror}. Choose an out=.") from None
    return path


def safe_name(text: str, longest: int = 60) -> str:
    """Safe in a path, a shell and Hydra's grammar."""
    return re.sub(r"[^A-Za-z0-9_.+-]+", "-", text)[:longest].strip("-.") or "x"

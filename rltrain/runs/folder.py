"""A run's folder: the names of its files, its settings and its summary.

A process claims the folder while it trains. That keeps other processes out, and lets the run follow
the folder if it is moved.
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
from rltrain.config.problems import BUILT_IN
from rltrain.runs.migrations import FORMATS, upgrade
from rltrain.support.errors import BadInput, RunFailed
from rltrain.support.files import replacing, write_text

Summary = dict[str, Any]
LOCK = ".lock"
OWNER = ".owner"  # This file names the process that has claimed the folder.
POLICY_FILES = {"latest": "policy.safetensors", "best": "best.safetensors"}
KEEP_POLICIES = "A run keeps the policy of each evaluation if it has checkpoint.keep_policies=true."

FOREIGN_MODELS = {
    ".zip": "a zip archive, such as Stable-Baselines3 saves",
    ".onnx": "an ONNX model",
    **dict.fromkeys((".pt", ".pth", ".ckpt", ".pkl"), "a pickle, such as torch.save writes"),
}


class _File:
    """An attribute that gives a file's path, wherever the run's folder now is."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, folder: "RunFolder", kind: type) -> Path:
        return folder.path / self.name


class RunFolder:
    """The files of one run. Making this object touches none of them."""

    config = _File(stored.NAME)
    summary = _File("summary.json")
    evaluations = _File("eval.csv")
    log = _File("train.log")
    checkpoint = _File("checkpoint.safetensors")
    code = _File("code")
    scores = _File("scores.json")

    def __init__(self, path: Path) -> None:
        self.given = path
        self.claim: Claim | None = None

    @property
    def path(self) -> Path:
        """The folder's place. A claimed folder is followed if it is moved."""
        return self.claim.path() if self.claim else self.given

    @classmethod
    def existing(cls, path: Path) -> "RunFolder":
        """Returns the folder, and raises if it is not a run's."""
        folder = cls(path)
        refuse_foreign_model(path)
        if not folder.config.is_file():
            inside = sorted(path.glob("*/config.yaml"))
            hint = f", such as {inside[0].parent}" if inside else ""
            raise BadInput(f"{path} is not a run: it has no config.yaml. Give a run folder{hint}.")
        return folder

    def policy(self, which: str) -> Path:
        """Returns the file of the "latest", the "best" or another kept policy."""
        return self.path / POLICY_FILES.get(which, f"{which}.safetensors")

    def policy_of_step(self, step: int) -> Path:
        return self.path / "policies" / f"{step}.safetensors"

    def kept_steps(self) -> list[int]:
        names = (file.stem for file in (self.path / "policies").glob("*.safetensors"))
        return sorted(int(name) for name in names if name.isdecimal())

    def saved_policy(self, which: str | int) -> Path:
        """Returns the file that `policy=` names, and raises if there is none."""
        if which in BUILT_IN:  # The latest policy's file holds the built-in controllers too.
            which = "latest"
        file = self.policy(which) if isinstance(which, str) else self.policy_of_step(which)
        if file.exists():
            return file
        if isinstance(which, str):
            remedy = "Use policy=latest" if which == "best" else "Let it train, or resume it"
            raise BadInput(f"{self.path} has saved no {which} policy yet. {remedy}.")
        by_distance = sorted(self.kept_steps(), key=lambda step: abs(step - which))
        nearest = sorted(by_distance[:8])
        remedy = f"The nearest steps are {nearest}." if nearest else KEEP_POLICIES
        raise BadInput(f"{self.path} has kept no policy of step {which}. {remedy}")

    def has_policies(self) -> bool:
        return any(self.policy(which).exists() for which in POLICY_FILES) or bool(self.kept_steps())

    def set_policies_aside(self) -> None:
        """Renames the policies of a run that starts again, and may not reach them again."""
        for which in POLICY_FILES:
            if self.policy(which).exists():
                self.policy(which).replace(self.policy(f"{which}-before-restart"))

    def holds_run(self) -> bool:
        """Returns whether the config.yaml here is a run's, and not a file of the user's."""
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
        """Returns a function that restores the folder as it is now, except for the checkpoint."""
        before = {file.name for file in self.path.iterdir()}
        kept = self.kept_steps()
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
        """Returns the summary, which is empty if the run has not written one yet."""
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


class Claim:
    """Keeps a file in the folder open, which names this process and moves with the folder."""

    def __init__(self, path: Path) -> None:
        self.last_seen = path
        self.file = (path / OWNER).open("wb", buffering=0)
        self.file.write(f"process {os.getpid()} on {platform.node()}".encode())

    def path(self) -> Path:
        """Returns where the folder is now."""
        if not self._is_at(self.last_seen):
            moved = (Path(file.path).parent for file in psutil.Process().open_files())
            found = next(filter(self._is_at, moved), None)
            if found is None:
                raise RunFailed(
                    f"{self.last_seen} has been deleted, or moved to another disk, so the run "
                    "cannot be saved. If the folder has a copy, resume the copy."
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
    """Makes and locks the folder, and removes it if it stays unused.

    `unless_foreign` refuses a folder that holds other files. A process that dies frees its lock.
    """
    lock = FileLock(path / LOCK, blocking=False)
    try:
        if unless_foreign and path.is_dir():
            _refuse_occupied(path)
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
        claim = Claim(path)
    except Timeout:
        raise BadInput(
            f"{path} is in use by {_owner(path)}. Wait for that process, stop it, or choose "
            "another out=."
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


def _refuse_occupied(path: Path) -> None:
    for file in sorted(path.iterdir()):
        if file.name != "train.log" and not file.name.startswith("."):
            raise BadInput(f"{path} is occupied by {file.name}. Choose another out=.")


def refuse_foreign_model(path: Path) -> None:
    """Refuses a file in which another library has saved a model."""
    kind = FOREIGN_MODELS.get(path.suffix.lower())
    if kind and path.is_file():
        raise BadInput(
            f"{path} is {kind}, which rltrain does not load. Give a run that rltrain trained. To "
            "evaluate or record another model, call it from a controller of your own, module:name."
        )


def folders_under(tops: Sequence[Path]) -> Iterator[tuple[Path, Path]]:
    """Yields each folder at any depth once, paired with the one of `tops` that holds it."""
    seen = set()
    for top in tops:
        if not top.is_dir():
            raise BadInput(f"{top} is not a folder. Give the folders that hold the runs.")
        for name, inside, _ in os.walk(top, followlinks=True):
            path = Path(name)
            if path.resolve() in seen:
                inside.clear()  # os.walk enters only the folders that stay in this list.
                continue
            seen.add(path.resolve())
            inside[:] = sorted(name for name in inside if not name.startswith("."))
            yield top, path


def new_folder(label: str) -> Path:
    """Returns a new, empty folder under outputs/. Making it is what reserves the name."""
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
    """Returns the text in a form that is safe in a path, a shell and Hydra's grammar."""
    return re.sub(r"[^A-Za-z0-9_.+-]+", "-", text)[:longest].strip("-.") or "x"

"""What a Hydra launcher runs: it starts one run's process, and reports how that ended.

The run has a process of its own, so a crash or a leak in a simulator costs only that run.
"""

import json
import platform
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from rltrain import processes
from rltrain.config.compose import resolve
from rltrain.errors import RltrainError
from rltrain.files import write_text
from rltrain.runs import evaluations
from rltrain.runs.folder import RunFolder
from rltrain.signals import STOPPING

LAST_EVALUATIONS = 3


class Mailbox:
    """The files through which a sweep's processes talk. They may be on several machines."""

    def __init__(self, path: Path) -> None:
        self.path, self.stop = path, path / "stop"

    def post(self, name: str, status: str, error: str = "") -> None:
        write_text(self.path / f"{name}.news", json.dumps([status, error]))

    def read(self, apart_from: set[str]) -> dict[str, list[str]]:
        files = sorted(file for file in self.path.glob("*.news") if file.stem not in apart_from)
        return {file.stem: json.loads(file.read_text()) for file in files}

    @contextmanager
    def slot(self) -> Iterator[int]:
        """The lowest number that no live run on this machine has. It picks the GPU."""
        for number in count():
            lock = FileLock(self.path / f"{platform.node()}-{number}.slot", blocking=False)
            with suppress(Timeout):
                lock.acquire()
                break
        try:
            yield number
        finally:
            lock.release()


@dataclass
class Job:
    out: Path
    mailbox: Mailbox
    cwd: Path
    runs: list[tuple[str, dict[str, Any] | None]]  # by job number: the name, and settings if known

    def __call__(self, config: DictConfig) -> float | None:
        """Returns the objective for a tuner, or None if the run did not finish."""
        name, settings = self.runs[HydraConfig.get().job.num]
        if self.mailbox.stop.exists():
            return None
        folder = RunFolder(self.out / name)
        self.mailbox.post(name, "running")
        try:
            code = self._watch(folder, settings or resolve(config))
            status, error = _outcome(folder, code)
        except (OSError, RltrainError) as fault:
            status, error = "failed", str(fault)
        self.mailbox.post(name, status, error)
        return objective(folder) if status == "finished" else None

    def _watch(self, folder: RunFolder, settings: dict[str, Any]) -> int:
        folder.path.mkdir(exist_ok=True)
        threads = dict.fromkeys(
            ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(settings["threads"])
        )
        with folder.log.open("a") as log, self.mailbox.slot() as slot:
            order = {"settings": settings, "folder": str(folder.path), "slot": slot}
            streams = {"stdout": log, "stderr": log}
            run = processes.start(
                "rltrain.cli.sweep.worker", order, threads, cwd=self.cwd, **streams
            )
            try:
                while not self.mailbox.stop.exists():
                    with suppress(subprocess.TimeoutExpired):
                        return run.wait(0.2)
            finally:  # also when Slurm's warning ends this job for a requeue: the run saves first
                run.terminate()
                run.wait()
            return run.returncode


def _outcome(folder: RunFolder, code: int) -> tuple[str, str]:
    if code == 0:
        return "finished", ""
    if code - 128 in STOPPING or -code in STOPPING:
        return "stopped", ""
    last_line = folder.log.read_text(errors="replace").strip().rpartition("\n")[2]
    summary = folder.read_summary()
    if code < 0:
        last_line = f"The process was killed by signal {-code}: a crash, or too little memory."
        if summary.get("status") == "running":
            folder.write_summary(summary | {"status": "failed", "error": last_line})
    elif code == 1 and summary.get("status") == "failed":
        last_line = summary["error"]
    return "failed", last_line.removeprefix("rltrain: ")


def objective(folder: RunFolder) -> float | None:
    scores = [row.return_mean for row in evaluations.read(folder.evaluations)][-LAST_EVALUATIONS:]
    return sum(scores) / len(scores) if scores else None

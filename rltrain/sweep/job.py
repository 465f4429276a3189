"""What a Hydra launcher runs: it starts one run's process, and reports how that ended.

The run has a process of its own, so a crash or a leak in a simulator costs only that run.

The files through which a sweep's processes talk. They may be on several machines.

The signals by which Slurm ends a job early. The job's run is saved before they take effect.
"""

import json
import os
import platform
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, Self

from filelock import FileLock, Timeout
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from rltrain.runs.folder import RunFolder
from rltrain.support import processes
from rltrain.support.errors import RltrainError
from rltrain.support.files import check_room, write_text
from rltrain.support.signals import STOPPING

SAVING_SHARE = 0.75  # of Slurm's notice. After that, the requeue cannot wait for the run any more


class Eviction:
    """Stands in for submitit's handlers, which requeue at once and ignore SIGTERM.

    A requeue makes Slurm kill the job within 30 seconds, however long its notice was.
    """

    def __init__(self, notice: int | None) -> None:
        """`notice` is the seconds from the warning to the time limit. Only submitit has one."""
        self.notice = notice
        self.is_warned = self.is_terminated = False

    def __call__(self) -> bool:
        return self.is_warned or self.is_terminated

    def __enter__(self) -> Self:
        if self.notice is not None:
            from submitit import JobEnvironment

            self.warning = signal.Signals[f"SIG{JobEnvironment.USR_SIG}"]
            self.previous = {
                signal.SIGALRM: signal.signal(signal.SIGALRM, self._requeue),
                signal.SIGTERM: signal.signal(signal.SIGTERM, self._note),
                self.warning: signal.signal(self.warning, self._note),
            }
        return self

    def __exit__(self, *exception: object) -> None:
        if self.notice is not None:
            signal.alarm(0)
            for number, handler in self.previous.items():
                signal.signal(number, handler)

    def leave_if_due(self) -> None:
        """For a job whose run has been saved, and has more to do."""
        if self.notice is None:
            return
        time.sleep(1)  # the run may have had its signal first
        if self.is_warned:
            self._requeue()
        if self.is_terminated:
            # Slurm cancels and preempts alike. With no result left behind, a requeue just goes on.
            os._exit(128 + signal.SIGTERM)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number != self.warning:
            self.is_terminated = True
        elif not self.is_warned:
            self.is_warned = True
            signal.alarm(max(round(SAVING_SHARE * (self.notice or 0)), 1))

    def _requeue(self, *_: object) -> None:
        """submitit's own handler does it, and raises SystemExit."""
        signal.alarm(0)
        signal.signal(self.warning, self.previous[self.warning])
        signal.raise_signal(self.warning)


class Mailbox:
    """Each job posts its run's status here, and the file `stop` asks them all to save and end."""

    def __init__(self, path: Path) -> None:
        self.path, self.stop = path, path / "stop"

    def news(self, name: str) -> Path:
        """A live job touches it again and again."""
        return self.path / f"{name}.news"

    def prune(self, name: str) -> Path:
        """It asks one job to give its run up."""
        return self.path / f"{name}.prune"

    def post(self, name: str, status: str, error: str = "") -> None:
        write_text(self.news(name), json.dumps([status, error]))

    def read(self, apart_from: set[str]) -> dict[str, list[str]]:
        files = sorted(file for file in self.path.glob("*.news") if file.stem not in apart_from)
        return {file.stem: json.loads(file.read_text()) for file in files}

    def has_live_runs(self) -> bool:
        return any(status == "running" for status, _ in self.read(apart_from=set()).values())

    def post_warnings(self, name: str, messages: list[str]) -> None:
        """All that a run has given so far."""
        write_text(self.path / f"{name}.warnings", json.dumps(messages))

    def warnings(self, name: str) -> list[str]:
        file = self.path / f"{name}.warnings"
        return json.loads(file.read_text()) if file.exists() else []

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


SAVING_SECONDS = 300  # after which a run that was asked to stop is killed
LOCAL_NOTICE = 30  # submitit_local's signal_delay_s, for which Hydra has no key


def launcher_name(config: DictConfig) -> str:
    return config.hydra.launcher._target_.rpartition(".")[2]


def notice_seconds(config: DictConfig) -> int | None:
    """How long before its time limit the launcher warns a job, if it does."""
    if launcher_name(config) in ("SlurmLauncher", "LocalLauncher"):
        return config.hydra.launcher.get("signal_delay_s", LOCAL_NOTICE)
    return None


class Order(NamedTuple):
    name: str
    overrides: list[str]
    settings: dict[str, Any]
    preset: str  # as a run's first lines describe it


@dataclass
class Job:
    out: Path
    mailbox: Mailbox
    cwd: Path
    launcher: str  # its class's name
    notice: int | None
    orders: dict[int, Order] = field(default_factory=dict)  # by job number

    def __call__(self, config: DictConfig) -> None:
        order = self.orders[HydraConfig.get().job.num]
        if self.mailbox.stop.exists():
            return
        with Eviction(self.notice) as eviction:
            self.mailbox.post(order.name, "running")
            status, error = self._train(order, eviction)
            if status == "stopped" and not self.mailbox.stop.exists():
                eviction.leave_if_due()
            self.mailbox.post(order.name, status, error)

    def _train(self, order: Order, eviction: Eviction) -> tuple[str, str]:
        """Returns the run's status and error."""
        folder = RunFolder(self.out / order.name)
        try:
            status, error = _outcome(folder, self._watch(folder, order, eviction))
            if status == "stopped" and self.mailbox.prune(order.name).exists():
                status = "pruned"
                folder.write_summary(folder.read_summary() | {"status": status})
            elif status == "stopped" and not folder.holds_run():
                folder.log.unlink(missing_ok=True)  # a log alone stands for a run that failed
        except (OSError, RltrainError) as fault:
            return "failed", str(fault)
        return status, error

    def _watch(self, folder: RunFolder, order: Order, is_evicted: Eviction) -> int:
        folder.path.mkdir(exist_ok=True)
        mailbox, name, settings = self.mailbox, order.name, order.settings
        threads = dict.fromkeys(
            ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(settings["threads"])
        )
        with folder.log.open("a") as log, mailbox.slot() as slot:
            task = {
                "settings": settings,
                "preset": order.preset,
                "folder": str(folder.path),
                "mailbox": str(mailbox.path),
                "slot": slot,
                "hides_gpus": self._reserved_no_gpu(settings),
            }
            options = {"stdout": log, "stderr": log, "cwd": self.cwd, "process_group": 0}
            run = processes.start("rltrain.sweep.worker", task, threads, **options)
            try:
                while not (mailbox.stop.exists() or mailbox.prune(name).exists() or is_evicted()):
                    mailbox.news(name).touch()
                    with suppress(subprocess.TimeoutExpired):
                        run.wait(0.5)
                        break
            finally:  # also when a requeue ends this job: the run may still save in time
                run.terminate()
                with suppress(subprocess.TimeoutExpired):
                    run.wait(SAVING_SECONDS)
                processes.kill_group(run.pid)
            return run.wait()

    def _reserved_no_gpu(self, settings: dict[str, Any]) -> bool:
        """Ray shows a task all of the node's GPUs, unless it asked for some."""
        if self.launcher != "RayLauncher" or settings["device"] != "auto":
            return False
        import ray

        return not ray.get_gpu_ids()


def _outcome(folder: RunFolder, code: int) -> tuple[str, str]:
    summary = folder.read_summary()
    if summary.get("status") == "finished" and code <= 0:
        return "finished", ""
    if code - 128 in STOPPING or -code in STOPPING:
        return "stopped", ""
    check_room(folder.path)
    cause = last_words(folder.log)
    if code < 0:
        cause = f"The process was killed by signal {-code}: a crash, or too little memory."
    elif code == 0:
        cause = "The process ended before the run did. Look for an exit in the simulator."
    elif summary.get("status") == "failed":
        cause = summary["error"]
    mark_failed(folder, cause)
    return "failed", cause


def last_words(log: Path) -> str:
    """rltrain's last message, or a traceback's last line."""
    lines = log.read_text(errors="replace").strip().splitlines() or [""]
    return lines[-1].removeprefix("rltrain: ")


def mark_failed(folder: RunFolder, cause: str) -> None:
    """For a run that could not say so itself."""
    if (summary := folder.read_summary()).get("status") == "running":
        folder.write_summary(summary | {"status": "failed", "error": cause})
    elif not summary:  # the log is what shows a report that the run was meant to be
        folder.path.mkdir(exist_ok=True)
        with folder.log.open("a") as log:
            print(cause, file=log)

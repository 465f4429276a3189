"""What a Hydra launcher runs: it starts one run's worker, and reports how the run ended.

The worker is a process of its own, so a crash or a leak in a simulator costs only that run.
"""

import os
import signal
import sys
import time
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Self

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from rltrain.runs.folder import RunFolder
from rltrain.support.errors import FailsTask, RltrainError
from rltrain.support.files import check_room
from rltrain.support.processes import Child
from rltrain.support.signals import STOPPING
from rltrain.sweep import worker
from rltrain.sweep.mailbox import Mailbox, News, Order
from rltrain.sweep.template import Fork

# These launchers call one job after another in a process, so its workers can share their imports.
LOCAL_LAUNCHERS = ("BasicLauncher", "JoblibLauncher")
HEARTBEAT_SECONDS = 0.25  # A job shows this often that it lives, and looks for a request to stop.
SAVING_SECONDS = 300  # A run that was asked to stop is killed after this long.
SAVING_SHARE = 0.75  # A run may save for this share of Slurm's notice. The requeue needs the rest.
LOCAL_NOTICE = 30  # This is submitit_local's signal_delay_s, for which Hydra has no key.


@dataclass
class Job:
    """The task function of the launcher, which may pickle it and call it on another machine."""

    out: Path
    mailbox: Mailbox
    cwd: Path
    launcher: str  # the name of its class
    notice: int | None  # see `notice_seconds`
    orders: dict[int, Order] = field(default_factory=dict)  # by Hydra's job number

    def __call__(self, config: DictConfig) -> None:
        order = self.orders[HydraConfig.get().job.num]
        if self.mailbox.stop.exists():
            return
        with Eviction(self.notice) as eviction:
            self.mailbox.post(order.name, "running")
            news = self._train(order, eviction)
            if news.status == "stopped" and not self.mailbox.stop.exists():
                eviction.leave_if_due()
            self.mailbox.post(order.name, news.status, news.error)

    def _train(self, order: Order, eviction: "Eviction") -> News:
        folder = RunFolder(self.out / order.name)
        try:
            news = _outcome(folder, self._run_worker(folder, order, eviction))
            if news.status == "stopped" and self.mailbox.prune(order.name).exists():
                folder.write_summary(folder.read_summary() | {"status": "pruned"})
                return News("pruned")
            if news.status == "stopped" and not folder.holds_run():
                folder.log.unlink(missing_ok=True)  # A log alone stands for a run that failed.
        except (OSError, RltrainError) as fault:
            return News("failed", str(fault))
        return news

    def _run_worker(self, folder: RunFolder, order: Order, eviction: "Eviction") -> int:
        """Returns the worker's exit code, once it has ended or has been stopped."""
        folder.path.mkdir(parents=True, exist_ok=True)
        mailbox = self.mailbox
        threads = str(order.settings["threads"])
        variables = {"OMP_NUM_THREADS": threads, "OPENBLAS_NUM_THREADS": threads}
        with folder.log.open("a") as log, mailbox.slot() as slot:
            arguments = (order, self.out, mailbox, slot, self._reserved_no_gpu(order))
            child: Child | Fork
            # The libraries of macOS do not work in a fork.
            if self.launcher in LOCAL_LAUNCHERS and sys.platform == "linux":
                child = Fork(arguments, variables, folder.log, self.cwd)
            else:
                child = Child(
                    worker.main, *arguments, variables=variables, output=log, cwd=self.cwd
                )
            with closing(child):
                try:
                    while not (self._is_asked_to_stop(order) or eviction.is_due()):
                        mailbox.news(order.name).touch()
                        if child.wait(HEARTBEAT_SECONDS) is not None:
                            break
                finally:  # Also when a requeue ends this job, the run may still save in time.
                    child.terminate(SAVING_SECONDS)
                return child.kill()

    def _is_asked_to_stop(self, order: Order) -> bool:
        return self.mailbox.stop.exists() or self.mailbox.prune(order.name).exists()

    def _reserved_no_gpu(self, order: Order) -> bool:
        """Ray shows a task all of the node's GPUs, unless the task asked for some."""
        if self.launcher != "RayLauncher" or order.settings["device"] != "auto":
            return False
        import ray

        return not ray.get_gpu_ids()


class Eviction:
    """Catches the signals by which Slurm ends a job early, so that the run is saved first.

    submitit's own handlers ignore SIGTERM, and requeue at once when the warning comes. A requeue
    makes Slurm kill the job within 30 seconds, however long its notice was.
    """

    def __init__(self, notice: int | None) -> None:
        """`notice` is the seconds from the warning to the time limit. Only submitit has one."""
        self.notice = notice
        self.is_warned = False
        self.is_terminated = False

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

    def is_due(self) -> bool:
        return self.is_warned or self.is_terminated

    def leave_if_due(self) -> None:
        """Ends the job as Slurm has asked, if it has. The unfinished run has been saved by now."""
        if self.notice is None:
            return
        if not self.is_warned:
            time.sleep(1)  # The run may have had its signal before the job.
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
        """Passes the warning on to submitit's own handler, which requeues and raises SystemExit."""
        signal.alarm(0)
        signal.signal(self.warning, self.previous[self.warning])
        signal.raise_signal(self.warning)


def launcher_name(config: DictConfig) -> str:
    return config.hydra.launcher._target_.rpartition(".")[2]


def notice_seconds(config: DictConfig) -> int | None:
    """Returns how long before its time limit the launcher warns a job, if it does."""
    if launcher_name(config) in ("SlurmLauncher", "LocalLauncher"):
        return config.hydra.launcher.get("signal_delay_s", LOCAL_NOTICE)
    return None


def _outcome(folder: RunFolder, code: int) -> News:
    """Tells from the worker's exit code and the run's summary how the run ended."""
    summary = folder.read_summary()
    if summary.get("status") == "finished" and (code <= 0 or code == FailsTask.exit_code):
        return News("finished")
    if code - 128 in STOPPING or -code in STOPPING:
        return News("stopped")
    check_room(folder.path)
    if code < 0:
        cause = f"The process was killed by signal {-code}: a crash, or too little memory."
    elif code == 0:
        cause = "The process ended before the run did. Look for an exit in the simulator."
    elif summary.get("status") == "failed":
        cause = summary["error"]
    else:
        cause = last_words(folder.log)
    mark_failed(folder, cause)
    return News("failed", cause)


def last_words(log: Path) -> str:
    """Returns rltrain's last message in a log, or the last line of a traceback."""
    lines = log.read_text(errors="replace").strip().splitlines() or [""]
    return lines[-1].removeprefix("rltrain: ")


def mark_failed(folder: RunFolder, cause: str) -> None:
    """Records the failure of a run that could not do so itself."""
    summary = folder.read_summary()
    if summary.get("status") == "running":
        folder.write_summary(summary | {"status": "failed", "error": cause})
    elif not summary:  # The log shows a report that the run was meant to exist.
        folder.path.mkdir(parents=True, exist_ok=True)
        with folder.log.open("a") as log:
            print(cause, file=log)

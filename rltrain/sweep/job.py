"""What a Hydra launcher runs: it starts one run's process, and reports how that ended.

The run has a process of its own, so a crash or a leak in a simulator costs only that run.
"""

import subprocess
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from rltrain.runs.folder import RunFolder
from rltrain.support import processes
from rltrain.support.errors import RltrainError
from rltrain.support.files import check_room
from rltrain.support.signals import STOPPING
from rltrain.sweep.eviction import Eviction
from rltrain.sweep.mailbox import Mailbox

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

"""The process that hands a sweep to Hydra's launcher, directly or through the tuner.

It has a session of its own, so that Ctrl-C reaches the command but not the launcher's workers.

Hands runs to Hydra's launcher, and sees that each one ends with a status.

The launchers give up at the first job that is lost, though the others are still at work.

Follows a launch's jobs in Slurm's queue.

submitit alone would not do. It stops waiting when the first job is cancelled, and on a cluster
without accounting it waits for that job for ever.
"""

import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.plugins import Plugins
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig

from rltrain.config import yaml_files
from rltrain.config.compose import Composer
from rltrain.config.hydra_internals import Callbacks
from rltrain.runs.folder import RunFolder
from rltrain.support import processes
from rltrain.support.errors import reporting_errors
from rltrain.sweep.job import Job, Mailbox, Order, launcher_name, mark_failed, notice_seconds

QUEUE_POLL_SECONDS = 5


def outlast(launch: Callable[[], None], folder: str, mailbox: Mailbox) -> None:
    """Launches, and returns once every job has a result or has left the queue."""
    errors: list[Exception] = []

    def attempt() -> None:
        try:
            launch()
        except Exception as error:
            errors.append(error)

    earlier, absences = _submitted(folder), 0
    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    while absences < 2:  # a job that is requeued may be missed once
        (thread.join if thread.is_alive() else threading.Event().wait)(QUEUE_POLL_SECONDS)
        is_over, jobs = not thread.is_alive(), _submitted(folder) - earlier
        if is_over and not errors:
            return
        if is_over and not jobs:
            raise errors[0]
        if jobs and mailbox.stop.exists():
            _slurm("scancel", "--state=PENDING", *_arrays(jobs))
        absences = absences + 1 if jobs and not _any_queued(jobs, folder) else 0


def _submitted(folder: str) -> set[str]:
    """The ids of the jobs, from the files that submitit keeps for them."""
    root = Path(folder.partition("%")[0])
    return {file.name.removesuffix("_submitted.pkl") for file in root.rglob("*_submitted.pkl")}


def _arrays(jobs: set[str]) -> set[str]:
    return {job.partition("_")[0] for job in jobs}


def _any_queued(jobs: set[str], folder: str) -> bool:
    queued = _slurm("squeue", "--me", "--all", "--noheader", "--format=%F")
    if queued is not None:
        return bool(_arrays(jobs) & {*queued.split()})
    import submitit

    return not all(submitit.SlurmJob(folder, job).done() for job in jobs)


def _slurm(*command: str) -> str | None:
    """Its output, or None if it failed."""
    try:
        return subprocess.check_output(command, text=True, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return None


SILENT_SECONDS = 10  # a job that gives no sign of life for so long is lost
POLL_SECONDS = 0.25
LOST = "Its job was cancelled or lost. Repeat the command to resume it."


class Dispatcher:
    def __init__(self, config: DictConfig, context: HydraContext, job: Job) -> None:
        self.config, self.job, self.mailbox = config, job, job.mailbox
        self.launcher = Plugins.instance().instantiate_launcher(context, job, config)
        self.numbers = count()

    def run(self, orders: Sequence[Order]) -> None:
        size = self.config.hydra.sweeper.get("max_batch_size") or len(orders) or 1
        for first in range(0, len(orders), size):
            batch = orders[first : first + size]
            while batch and not self.mailbox.stop.exists():
                batch = self._try(batch)

    def _try(self, batch: Sequence[Order]) -> list[Order]:
        """Returns the runs that the launcher dropped before they had begun."""
        self.job.orders = {next(self.numbers): order for order in batch}
        dropped = []
        if self.job.launcher == "SlurmLauncher":
            outlast(self._launch, self.config.hydra.launcher.submitit_folder, self.mailbox)
        else:
            try:
                with _cut_short_after_a_stop(self.mailbox):
                    self._launch()
            except Exception:
                if not any(self.mailbox.news(order.name).exists() for order in batch):
                    raise  # it is the launcher itself that fails
                traceback.print_exc()
                self._await_silence()
                dropped = [o for o in batch if not self.mailbox.news(o.name).exists()]
        news = self.mailbox.read(apart_from=set())
        for name in (order.name for order in batch if order not in dropped):
            has_begun = name in news
            if news[name][0] == "running" if has_begun else not self.mailbox.stop.exists():
                mark_failed(RunFolder(self.job.out / name), LOST)
                self.mailbox.post(name, "failed", LOST)
        return dropped

    def _launch(self) -> None:
        overrides = [order.overrides for order in self.job.orders.values()]
        for result in self.launcher.launch(overrides, initial_job_idx=min(self.job.orders)):
            _ = result.return_value  # raises if the job itself failed

    def _await_silence(self) -> None:
        before = None
        while (now := [f.stat().st_mtime_ns for f in self.mailbox.path.glob("*.news")]) != before:
            before = now
            time.sleep(SILENT_SECONDS)


@contextmanager
def _cut_short_after_a_stop(mailbox: Mailbox) -> Iterator[None]:
    """Gives the launcher a Ctrl-C of its own, once the runs that were live have been saved.

    It would otherwise compose and start every job that is left, only for each to return.
    """
    over = threading.Event()

    def watch() -> None:
        quiet_polls = 0
        while quiet_polls < 2:  # a job that has just missed the stop may not have posted yet
            if over.wait(POLL_SECONDS):
                return
            is_quiet = mailbox.stop.exists() and not mailbox.has_live_runs()
            quiet_polls = quiet_polls + 1 if is_quiet else 0
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` has it ignored
    thread = threading.Thread(target=watch, daemon=True)
    with suppress(KeyboardInterrupt):
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join()


def main() -> int:
    order = processes.read_order()
    mailbox = Mailbox(Path(order["mailbox"]))
    composer = Composer(order["config_folders"], order["config_name"])
    # As overrides, because a launcher composes each job anew from those.
    folder = QuotedString(yaml_files.escaped(str(mailbox.path)), Quote.single).with_quotes()
    fixed = [f"hydra.sweep.dir={folder}", "hydra.job.name=rltrain", "hydra.job.chdir=false"]
    fixed += ["hydra/job_logging=none", "hydra.output_subdir=null"]  # a run keeps its own record
    config = composer.compose([*order["overrides"], *fixed], sweep=True)
    config.hydra.mode = RunMode.MULTIRUN
    HydraConfig.instance().set_config(config.copy())
    launcher = launcher_name(config)
    if launcher != "SlurmLauncher":  # a cluster's jobs outlive the command
        processes.when_orphaned(mailbox.stop.touch)
    context = HydraContext(composer.loader, Callbacks(config))
    job = Job(Path(order["out"]), mailbox, Path.cwd(), launcher, notice_seconds(config))
    dispatcher = Dispatcher(config, context, job)
    context.callbacks.on_multirun_start(config=config, config_name=composer.name)
    if "trials" in order:
        from rltrain.sweep.tuner import Tuner

        tuner = Tuner(composer, config, order["arguments"], order["study_name"], dispatcher)
        tuner.run(order["trials"])
    else:
        dispatcher.run([Order(*run) for run in order["runs"]])
    context.callbacks.on_multirun_end(config=config, config_name=composer.name)
    return 0


if __name__ == "__main__":
    sys.exit(reporting_errors(main))

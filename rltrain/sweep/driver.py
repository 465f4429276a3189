"""The process that hands a sweep's runs to Hydra's launcher, and sees that each gets a status.

The launchers give up at the first job that is lost, though the others are still at work. So the
driver follows the jobs itself: by their heartbeats in the mailbox, or in Slurm's queue.
"""

import itertools
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig

from rltrain.config import yaml_files
from rltrain.config.compose import Composer
from rltrain.config.hydra_internals import Callbacks
from rltrain.config.overrides import Request, quoted
from rltrain.runs.folder import RunFolder
from rltrain.support import processes
from rltrain.support.errors import reporting_errors
from rltrain.sweep.job import Job, launcher_name, mark_failed, notice_seconds
from rltrain.sweep.mailbox import Mailbox, Order

POLL_SECONDS = 0.25  # The driver looks into the mailbox this often.
QUEUE_POLL_SECONDS = 5  # Slurm is asked less often, since a whole cluster shares its controller.
SILENT_SECONDS = 10  # A job that gives no sign of life for this long is lost.
LOST = "Its job was cancelled or lost. Repeat the command to resume it."


class Search(NamedTuple):
    """The work of a study, whose runs are not known before Optuna draws them."""

    arguments: list[str]
    study_name: str
    trials: int


def main(request: Request, out: Path, mailbox: Mailbox, work: list[Order] | Search) -> NoReturn:
    sys.exit(reporting_errors(lambda: _drive(request, out, mailbox, work)))


def _drive(request: Request, out: Path, mailbox: Mailbox, work: list[Order] | Search) -> int:
    composer = Composer(request.config_folders, request.config_name)
    config = composer.compose([*request.overrides, *_fixed_overrides(mailbox)], sweep=True)
    config.hydra.mode = RunMode.MULTIRUN
    HydraConfig.instance().set_config(config.copy())
    launcher = launcher_name(config)
    if launcher == "SlurmLauncher":
        processes.when_orphaned(lambda: None)  # A cluster's jobs outlive the command.
    else:
        processes.when_orphaned(mailbox.stop.touch)
    context = HydraContext(composer.loader, Callbacks(config))
    job = Job(out, mailbox, Path.cwd(), launcher, notice_seconds(config))
    dispatcher = Dispatcher(config, context, job)
    context.callbacks.on_multirun_start(config=config, config_name=composer.name)
    if isinstance(work, Search):
        from rltrain.sweep.tuner import Tuner  # Optuna is an extra.

        Tuner(composer, config, work.arguments, work.study_name, dispatcher).run(work.trials)
    else:
        dispatcher.run(work)
    context.callbacks.on_multirun_end(config=config, config_name=composer.name)
    return 0


def _fixed_overrides(mailbox: Mailbox) -> list[str]:
    """Keeps Hydra's files out of the runs' folders. A launcher composes each job from overrides."""
    return [
        f"hydra.sweep.dir={quoted(yaml_files.escaped(str(mailbox.path)))}",
        "hydra.sweep.subdir=${hydra.job.num}",
        "hydra.job.name=rltrain",
        "hydra.job.chdir=false",
        "hydra/job_logging=none",
        "hydra.output_subdir=null",
    ]


class Dispatcher:
    """Launches runs, launches again those that were dropped, and marks lost ones as failed."""

    def __init__(self, config: DictConfig, context: HydraContext, job: Job) -> None:
        self.config = config
        self.job = job
        self.mailbox = job.mailbox
        self.launcher = Plugins.instance().instantiate_launcher(context, job, config)
        self.numbers = itertools.count()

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
                if not any(map(self._has_begun, batch)):
                    raise  # The launcher itself has failed, and not a job.
                traceback.print_exc()
                self._await_silence()
                dropped = [order for order in batch if not self._has_begun(order)]
        self._fail_lost([order.name for order in batch if order not in dropped])
        return dropped

    def _launch(self) -> None:
        overrides = [order.overrides for order in self.job.orders.values()]
        for result in self.launcher.launch(overrides, initial_job_idx=min(self.job.orders)):
            _ = result.return_value  # Reading it raises if the job itself failed.

    def _has_begun(self, order: Order) -> bool:
        return self.mailbox.news(order.name).exists()

    def _await_silence(self) -> None:
        """Returns once no job has given a sign of life for `SILENT_SECONDS`."""
        heartbeats = self.mailbox.heartbeats()
        heard_at = time.monotonic()
        while time.monotonic() - heard_at < SILENT_SECONDS:
            time.sleep(POLL_SECONDS)
            latest = self.mailbox.heartbeats()
            if latest != heartbeats:
                heartbeats = latest
                heard_at = time.monotonic()

    def _fail_lost(self, names: list[str]) -> None:
        """A run is lost if its job is over but it has no result, unless a stop kept it back."""
        news = self.mailbox.read()
        is_stopping = self.mailbox.stop.exists()
        for name in names:
            is_lost = news[name].status == "running" if name in news else not is_stopping
            if is_lost:
                mark_failed(RunFolder(self.job.out / name), LOST)
                self.mailbox.post(name, "failed", LOST)


@contextmanager
def watching(watch: Callable[[], None], over: threading.Event) -> Iterator[None]:
    """Runs `watch` in a thread meanwhile. At the end it sets `over`, and waits for the thread."""
    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


@contextmanager
def _cut_short_after_a_stop(mailbox: Mailbox) -> Iterator[None]:
    """Gives the launcher a Ctrl-C of its own, once the runs that were live have been saved.

    The launcher would otherwise compose and start every job that is left, only for each to return.
    """
    over = threading.Event()

    def watch() -> None:
        quiet_polls = 0
        while quiet_polls < 2:  # A job that has just missed the stop may not have posted yet.
            if over.wait(POLL_SECONDS):
                return
            is_quiet = mailbox.stop.exists() and not mailbox.has_live_runs()
            quiet_polls = quiet_polls + 1 if is_quiet else 0
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's `&` has it ignored.
    with suppress(KeyboardInterrupt), watching(watch, over):
        yield


def outlast(launch: Callable[[], None], folder: str, mailbox: Mailbox) -> None:
    """Launches on Slurm, and returns once every job has a result or has left the queue.

    submitit alone stops waiting when the first job is cancelled, and on a cluster without
    accounting it waits for that job for ever. `folder` is where submitit keeps its files.
    """
    errors: list[Exception] = []

    def attempt() -> None:
        try:
            launch()
        except Exception as error:
            errors.append(error)

    earlier = _submitted(folder)
    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    absences = 0
    while absences < 2:  # A job that is being requeued may be missed once.
        if thread.is_alive():
            thread.join(QUEUE_POLL_SECONDS)
        else:
            time.sleep(QUEUE_POLL_SECONDS)
        is_over = not thread.is_alive()
        jobs = _submitted(folder) - earlier
        if is_over and not errors:
            return
        if is_over and not jobs:
            raise errors[0]
        if jobs and mailbox.stop.exists():
            _slurm("scancel", "--state=PENDING", *_arrays(jobs))
        absences = absences + 1 if jobs and not _any_queued(jobs, folder) else 0


def _submitted(folder: str) -> set[str]:
    """Returns the ids of the jobs, from the files that submitit keeps for them."""
    root = Path(folder.partition("%")[0])
    return {file.name.removesuffix("_submitted.pkl") for file in root.rglob("*_submitted.pkl")}


def _arrays(jobs: set[str]) -> set[str]:
    """Returns the ids of the job arrays to which these jobs belong."""
    return {job.partition("_")[0] for job in jobs}


def _any_queued(jobs: set[str], folder: str) -> bool:
    queued = _slurm("squeue", "--me", "--all", "--noheader", "--format=%F")
    if queued is not None:
        return not _arrays(jobs).isdisjoint(queued.split())
    import submitit

    return not all(submitit.SlurmJob(folder, job).done() for job in jobs)


def _slurm(*command: str) -> str | None:
    """Returns the output of one of Slurm's commands, or None if it failed."""
    try:
        return subprocess.check_output(command, text=True, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return None

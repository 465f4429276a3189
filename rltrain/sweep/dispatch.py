"""Hands runs to Hydra's launcher, and sees that each one ends with a status.

The launchers give up at the first job that is lost, though the others are still at work.
"""

import signal
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count

from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig

from rltrain.runs.folder import RunFolder
from rltrain.sweep import slurm
from rltrain.sweep.job import Job, Order, mark_failed
from rltrain.sweep.mailbox import Mailbox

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
            slurm.outlast(self._launch, self.config.hydra.launcher.submitit_folder, self.mailbox)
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

"""The process that trains one run of a sweep. Its exit code tells its job how the run ended."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from rltrain.config.checks import validate
from rltrain.runs.status import RunTerminal, conclude
from rltrain.support import processes, startup
from rltrain.support.errors import RunFailed, reporting_errors
from rltrain.sweep.mailbox import Mailbox, Order


def main(order: Order, out: Path, mailbox: Mailbox, slot: int, hides_gpus: bool) -> NoReturn:
    if hides_gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    sys.exit(reporting_errors(lambda: _train(order, out, mailbox, slot)))


def _train(order: Order, out: Path, mailbox: Mailbox, slot: int) -> int:
    with startup.importing():  # The job imports this module too, and needs no torch.
        from rltrain.compiler.backends.native import jit
        from rltrain.training.build import Slot
        from rltrain.training.session import train

    processes.when_orphaned(lambda: os.kill(os.getpid(), signal.SIGTERM))
    jit.share_code_in(mailbox.path)
    settings = validate(order.settings)
    terminal = ForwardingTerminal(order, mailbox)
    place = Slot(slot, mailbox.path, sweep=out.name)
    # The plan has checked the folder's settings, and may be extending the run.
    return conclude(train(settings, out / order.name, terminal, resume=True, slot=place))


class ForwardingTerminal(RunTerminal):
    """Writes a run's log, and passes its warnings on to the sweep's terminal."""

    def __init__(self, order: Order, mailbox: Mailbox) -> None:
        super().__init__(order.preset)
        self.name = order.name
        self.mailbox = mailbox
        self.warnings: list[str] = []

    def warn(self, message: str) -> None:
        super().warn(message)
        self.warnings.append(message)
        with suppress(RunFailed):  # The run's own files will report a full disk.
            self.mailbox.post_warnings(self.name, self.warnings)

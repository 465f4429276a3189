"""The process of one run in a sweep."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

from rltrain.config.checks import validate
from rltrain.runs.status import RunTerminal, conclude
from rltrain.support import processes, startup
from rltrain.support.errors import RunFailed, reporting_errors
from rltrain.sweep.job import Mailbox


class ForwardingTerminal(RunTerminal):
    """Writes a run's log, and passes its warnings on to the sweep's terminal."""

    def __init__(self, preset: str, mailbox: Mailbox, name: str) -> None:
        super().__init__(preset)
        self.mailbox, self.name = mailbox, name
        self.warnings: list[str] = []

    def warn(self, message: str) -> None:
        super().warn(message)
        self.warnings.append(message)
        with suppress(RunFailed):  # a full disk is for the run's own files to report
            self.mailbox.post_warnings(self.name, self.warnings)


def main() -> int:
    startup.own_the_process()
    with startup.importing():
        from rltrain.training.build import Slot
        from rltrain.training.session import train

    order = processes.read_order()
    processes.when_orphaned(lambda: os.kill(os.getpid(), signal.SIGTERM))
    settings, folder = validate(order["settings"]), Path(order["folder"])
    if order["hides_gpus"]:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    mailbox = Mailbox(Path(order["mailbox"]))
    slot = Slot(order["slot"], mailbox.path, sweep=folder.parent.name)
    terminal = ForwardingTerminal(order["preset"], mailbox, folder.name)
    # The plan has checked the folder's settings, and may be extending the run.
    return conclude(train(settings, folder, terminal, resume=True, slot=slot))


if __name__ == "__main__":
    sys.exit(reporting_errors(main))

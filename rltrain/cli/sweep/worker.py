"""The process of one run in a sweep."""

import os
import signal
import sys
from pathlib import Path

from rltrain import processes
from rltrain.cli.main import reporting_errors
from rltrain.cli.terminal import conclude
from rltrain.cli.train import run
from rltrain.config.checks import validate


def main() -> int:
    order = processes.read_order()
    processes.when_orphaned(lambda: os.kill(os.getpid(), signal.SIGTERM))
    settings, folder = validate(order["settings"]), Path(order["folder"])
    # The plan has checked the folder's settings, and may be extending the run.
    return conclude(run(settings, folder, resume=True, slot=order["slot"]))


if __name__ == "__main__":
    sys.exit(reporting_errors(main))

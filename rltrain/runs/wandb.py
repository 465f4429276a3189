"""Talks to Weights & Biases, which its own variables configure: WANDB_PROJECT, WANDB_MODE...

The library hands everything to a process of its own, wandb-core. That one cannot be made to ignore
the SIGTERM that a scheduler sends to every process, and drops what it has not yet sent. So the
points are kept here, and if it dies, a new one is given those that W&B lacks.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import wandb

from rltrain.support.processes import is_alive

EXIT_CODES = {"finished": 0, "failed": 1}
KILLED = 255  # The library itself reports this exit code after Ctrl-C.


class Client:
    """Takes a run's messages from the `Courier` of trackers.py, which repeats a failed call."""

    def __init__(self) -> None:
        self.run: Any = None
        self.has_failed = False
        self.points: list[dict[str, float]] = []
        self.earlier_points: int | None = None  # how many W&B had before this process began

    def open(self, start: dict[str, Any]) -> None:
        self.start = start
        with self._connected():
            pass

    def scalars(self, step: int, values: dict[str, float]) -> None:
        point = values | {"step": step}
        with self._connected():
            self.run.log(point)
        self.points.append(point)

    def close(self, summary: dict[str, Any]) -> None:
        with self._connected():
            self.run.summary.update(summary)
            self.run.finish(exit_code=EXIT_CODES.get(summary["status"], KILLED))

    @contextmanager
    def _connected(self) -> Iterator[None]:
        """Connects at the first call, and again if a call has failed because wandb-core died."""
        if self.has_failed and not _core_is_alive():
            self.run = None
            with suppress(Exception, SystemExit):  # This tries to talk to the dead process.
                wandb.teardown()
        self.has_failed = True
        if self.run is None:
            self._connect()
        yield
        self.has_failed = False

    def _connect(self) -> None:
        start = self.start
        self.run = wandb.init(
            id=start["id"],
            resume="allow",
            project=os.environ.get("WANDB_PROJECT", "rltrain"),
            name=Path(start["folder"]).name,
            group=start["sweep"],
            notes=start["notes"] or None,
            dir=os.environ.get("WANDB_DIR", start["folder"]),
            settings=wandb.Settings(console="off"),
        )
        self.run.config.update(start["settings"], allow_val_change=True)
        # W&B's own step cannot go back, as a run that is resumed after a kill does.
        self.run.define_metric("*", step_metric="step")
        # W&B's step counts the points on the server. Offline, a run is never resumed.
        has_count = self.run.resumed and self.run.settings.mode != "shared"
        held = self.run.step if has_count else 0
        if self.earlier_points is None:
            self.earlier_points = held
        for point in self.points[max(held - self.earlier_points, 0) :]:
            self.run.log(point)


def _core_is_alive() -> bool:
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if child.name() == "wandb-core" and is_alive(child):
                return True
    return False

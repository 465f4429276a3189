"""A co-simulation FMU. Its copies run in one other process, since an FMU can crash."""

import signal
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from multiprocessing import Pipe
from typing import Any

import numpy as np

from rltrain.control.models.base import Draws, Model
from rltrain.control.task import Task
from rltrain.support import processes
from rltrain.support.errors import BadInput, RunFailed, missing_extra

LONGEST_WAIT = 600  # seconds, for one step of all copies


class Fmu(Model):
    is_fast = False

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        if not find_spec("fmpy"):
            raise missing_extra("An FMU", "control")
        if not task.path.is_file():
            raise BadInput(f"there is no FMU {task.path}. Its path counts from the task file.")
        self.scratch = tempfile.TemporaryDirectory(prefix="rltrain-fmu-")
        self.pipe, theirs = Pipe()
        order = {
            "pipe": theirs.fileno(),
            "file": str(task.path.resolve()),
            "scratch": self.scratch.name,
            "settings": [*task.states, *task.parameters],
            "drives": [*task.inputs, *task.disturbances],
            "outputs": list(task.outputs),
        }
        with theirs:  # it has a group of its own, so that Ctrl-C reaches only the trainer
            self.process = processes.start(
                "rltrain.control.models.fmu_process",
                order,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        try:
            self._ask("open", doing="as it was opened")
        except BaseException:
            self.close()
            raise

    def begin(self, draws: Draws, drive: np.ndarray) -> np.ndarray:
        self.abandoned = np.zeros(len(drive), bool)
        settings = np.hstack([draws.starts, draws.parameters])
        return self._ask("begin", settings, drive, doing="as it was initialised")

    def step(self, time: float, spans: Sequence[float], drives: np.ndarray) -> np.ndarray:
        return self._ask("step", time, spans, drives, self.abandoned, doing=f"at time {time:g}")

    def abandon(self, copies: np.ndarray) -> None:
        self.abandoned = copies

    def _ask(self, *request: Any, doing: str) -> Any:
        try:
            self.pipe.send(request)
            if not self.pipe.poll(LONGEST_WAIT):
                raise RunFailed(f"the FMU {self.task.plant} hangs {doing}. Try it with FMPy alone.")
            answer, self.fault = self.pipe.recv()
        except (EOFError, OSError):
            code = self.process.wait()
            how = signal.Signals(-code).name if code < 0 else f"exit code {code}"
            raise RunFailed(
                f"the FMU {self.task.plant} has crashed {doing} ({how}). Narrow the inputs to what "
                "it can take, or report that to its maker."
            ) from None
        if isinstance(answer, str):
            raise BadInput(f"the FMU {self.task.plant} {answer}")
        return answer

    def close(self) -> None:
        self.pipe.close()  # on which it frees its copies and ends
        with suppress(Exception):
            self.process.wait(processes.CLOSING_SECONDS)
        processes.kill_group(self.process.pid)
        self.process.communicate()
        self.scratch.cleanup()

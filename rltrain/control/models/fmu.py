"""A plant that is a co-simulation FMU.

An FMU is compiled code that can crash, so its instances run in a child process (fmu_process.py).
"""

import signal
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from rltrain.control.models.base import Draws, Model
from rltrain.control.task import Task
from rltrain.support.errors import BadInput, RunFailed, missing_extra
from rltrain.support.processes import Child, ChildDied, ChildRaised

HANG_SECONDS = 600  # An FMU hangs if one step of all its instances takes longer than this.


class Fmu(Model):
    """Passes each call on to the child, and turns a crash or a hang into a message."""

    is_fast = False

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        if not find_spec("fmpy"):
            raise missing_extra("An FMU", "control")
        if not task.path.is_file():
            raise BadInput(f"there is no FMU {task.path}. Its path counts from the task file.")
        from rltrain.control.models.fmu_process import Instances  # FMPy is an extra.

        self.scratch = tempfile.TemporaryDirectory(prefix="rltrain-fmu-")
        self.child = Child(Instances, str(task.path.resolve()), Path(self.scratch.name))
        settings = [*task.states, *task.parameters]
        drives = [*task.inputs, *task.disturbances]
        try:
            self._ask("open", settings, drives, list(task.outputs), doing="as it was opened")
        except BaseException:
            self.close()
            raise

    def begin(self, draws: Draws, drive: np.ndarray) -> np.ndarray:
        self.abandoned = np.zeros(len(drive), bool)
        settings = np.hstack([draws.starts, draws.parameters])
        return self._ask("begin", settings, drive, doing="as it was initialised")

    def step(self, time: float, spans: Sequence[float], drives: np.ndarray) -> np.ndarray:
        doing = f"at time {time:g}"
        outputs, self.fault = self._ask("step", time, spans, drives, self.abandoned, doing=doing)
        return outputs

    def abandon(self, copies: np.ndarray) -> None:
        self.abandoned = copies

    def close(self) -> None:
        self.child.close()
        self.scratch.cleanup()

    def _ask(self, method: str, *arguments: Any, doing: str) -> Any:
        """Calls a method of the child's `Instances`. `doing` tells a message when that was."""
        name = f"the FMU {self.task.plant}"
        try:
            return self.child.call(method, *arguments, timeout=HANG_SECONDS)
        except BadInput as error:
            raise BadInput(f"{name} {error}") from None
        except TimeoutError:
            raise RunFailed(f"{name} hangs {doing}. Try it with FMPy alone.") from None
        except ChildRaised as error:
            raise RunFailed(f"{name} failed {doing}. Try it with FMPy alone.\n{error}") from None
        except ChildDied as death:
            how = signal.Signals(-death.code).name if death.code < 0 else f"exit code {death.code}"
            raise RunFailed(
                f"{name} has crashed {doing} ({how}). Narrow the inputs to what it can take, or "
                "report that to its maker."
            ) from None

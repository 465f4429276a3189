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

from rltrain.control.models import discrete
from rltrain.control.models.base import Draws, Model
from rltrain.control.task import FEWEST_STEPS, Task, ends
from rltrain.support.errors import BadInput, RunFailed, missing_extra
from rltrain.support.processes import Child, ChildDied, ChildRaised

HANG_SECONDS = 600  # An FMU hangs if one step of all its instances takes longer than this.
REPEAT_TOLERANCE = 1e-4  # An episode repeats if it differs by less than this share of its motion.
# A trial's episodes take these shares of every range. One episode runs alone, and then both before
# and after another, since an instance may disturb either of its neighbours.
ALONE = (0.7,)
TOGETHER = (0.7, 0.3, 0.7)


class Fmu(Model):
    """Passes each call on to the child, and turns a crash or a hang into a message."""

    is_fast = False

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        if not find_spec("fmpy"):
            raise missing_extra("An FMU", "control")
        if not task.path.is_file():
            raise BadInput(f"there is no FMU {task.path}. Paths are relative to the task file.")
        from rltrain.control.models.fmu_description import describe  # FMPy is an extra.

        self.name = f"the FMU {task.plant}"
        try:
            self.description = describe(task)
        except BadInput as error:
            raise BadInput(f"{self.name} {error}") from None
        if self.description.fixed_step:
            discrete.refuse_other_dt(task, self.description.fixed_step)
        if self.description.period:
            self.is_continuous = discrete.has_whole_delays(task, self.description.period)
        # Rounding may take a drive just past a bound, and an FMU may check its bounds.
        self.bounds = np.reshape([[v.low, v.high] for v in self.description.drives], (-1, 2)).T
        self.scratch = tempfile.TemporaryDirectory(prefix="rltrain-fmu-")
        self.child: Child | None = None
        try:
            self._start_independent_instances()
        except BaseException:
            self.close()
            raise

    def begin(self, draws: Draws, drive: np.ndarray) -> np.ndarray:
        self.abandoned = np.zeros(len(drive), bool)
        settings = np.hstack([draws.starts, draws.parameters])
        return self._ask("begin", settings, drive.clip(*self.bounds), doing="as it was initialised")

    def step(self, time: float, spans: Sequence[float], drives: np.ndarray) -> np.ndarray:
        drives = drives.clip(*self.bounds)
        doing = f"at time {time:g}"
        outputs, self.fault = self._ask("step", time, spans, drives, self.abandoned, doing=doing)
        return outputs

    def abandon(self, episodes: np.ndarray) -> None:
        self.abandoned = episodes

    def close(self) -> None:
        if self.child:
            self.child.close()
        self.scratch.cleanup()

    def _start_independent_instances(self) -> None:
        """Lets the instances share a process only if a trial shows that they share no state.

        Many an FMU keeps state in globals without declaring that.
        """
        from rltrain.control.models.fmu_process import Instances, IsolatedInstances

        folder = Path(self.scratch.name)
        if not self.description.is_once_per_process:
            self.child = Child(Instances, self.description, folder / "shared")
            alone = self._trial(ALONE)
            try:
                if _agree(alone, self._trial(TOGETHER)):
                    return
            except (BadInput, RunFailed):  # A second instance is refused, or crashes the first.
                pass
            self.child.close()
        self.child = Child(IsolatedInstances, self.description, folder)
        if not _agree(self._trial(ALONE), self._trial(TOGETHER)):
            raise BadInput(
                f"{self.name} gives other outputs for the same starts and inputs, even in a new "
                "process, so controllers cannot be compared on it. Fix the seed of its random "
                "numbers, and let it read neither the clock nor a file that it writes."
            )

    def _trial(self, shares: Sequence[float]) -> np.ndarray:
        """Returns the outputs of the first and the last of some short episodes."""
        task = self.task

        def within(ranges: Any) -> np.ndarray:
            low, high = np.reshape([ends(given) for given in ranges], (-1, 2)).T
            return low + np.outer(shares, high - low)

        starts = within(state.start for state in task.states.values())
        parameters = within(task.parameters.values())
        inputs = within([given.min, given.max] for given in task.inputs.values())
        drive = np.hstack([inputs, within(task.disturbances.values())])
        outputs = [self.begin(Draws(np.arange(len(shares)), starts, parameters, False), drive)]
        for sample in range(FEWEST_STEPS):
            outputs.append(self.step(sample * task.dt, [task.dt], drive[None]))
        return np.array(outputs)[:, [0, -1]]

    def _ask(self, method: str, *arguments: Any, doing: str) -> Any:
        """Calls a method of the child's `Instances`. `doing` tells a message when that was."""
        assert self.child
        name = self.name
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


def _agree(outputs: np.ndarray, again: np.ndarray) -> bool:
    motion = np.nan_to_num(np.abs(outputs - outputs[0])).max(axis=0)
    return np.allclose(outputs, again, rtol=1e-9, atol=REPEAT_TOLERANCE * motion, equal_nan=True)

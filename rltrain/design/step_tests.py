"""Steps each input in open loop, to see what it moves, which way, and after how long."""

from typing import NamedTuple

import numpy as np

from rltrain.config.task import ONE_UNIT
from rltrain.controllers.base import Readings
from rltrain.design.bench import Bench
from rltrain.plants.tasks import scenarios
from rltrain.support.errors import BadInput

STEP = 0.2  # of an input that is scaled to [-1, 1]


class Held(NamedTuple):
    """A controller that does nothing."""

    actions: np.ndarray

    def reset(self) -> None:
        pass

    def act(self, readings: Readings, applied: np.ndarray | None = None) -> np.ndarray:
        return self.actions[None]


class Responses(NamedTuple):
    curves: np.ndarray  # [sample, output, input]: a share of its width for each unit of the input

    @classmethod
    def of(cls, bench: Bench) -> "Responses":
        """A response is the difference from a run without the step, so no rest is needed."""
        task, played, runs = bench.task, [], []
        scenario, inputs = scenarios.steady(task, 1, task.steps), len(task.inputs)
        for step in (np.zeros(inputs), *np.eye(inputs) * STEP):
            # As a load, the step is neither held back by a rate limit nor seen as a move.
            stepped = scenario._replace(load=scenario.load + step)
            process = bench.run(Held(bench.actions.centre), stepped)
            runs.append(process.outputs[1:, 0] / process.cost.width)
            played.append(int(process.is_played.sum()))
            if played[-1] < 2:
                raise BadInput(
                    f"{task.file}: the plant blows up or ends at once, with each input in the "
                    f"middle of its range. {process.runaway} Check its signs and its states' "
                    f"starts. {ONE_UNIT}"
                )
        return cls(np.stack([run - runs[0] for run in runs[1:]], axis=-1)[: min(played)] / STEP)

    def early(self, steps: int) -> np.ndarray:
        """The first third of an episode, before an unstable plant has gone far."""
        return self.curves[: max(steps // 3, int(self.dead_times(len(self.curves)).max()) + 3)]

    def dead_times(self, within: int) -> np.ndarray:
        """For each output and input, the samples before the response shows."""
        sizes = np.abs(self.curves[:within])
        peaks = sizes.max(axis=0)
        matters = peaks > 0.02 * peaks.max(axis=1, keepdims=True)
        return np.argmax(sizes > 0.002 * peaks, axis=0) * matters

    def refuse_idle(self, bench: Bench) -> None:
        task, peaks = bench.task, np.abs(self.curves).max(axis=0)
        is_whole = len(self.curves) == task.steps
        for j, name in enumerate(task.inputs):
            if is_whole and not peaks[:, j].any():
                raise BadInput(f"{task.file}: {name} moves no output. Check the inputs' order.")
        for i in task.tracked:
            if is_whole and (reach := 2 * peaks[i].sum()) < 0.02:
                raise BadInput(
                    f"{task.file}: in the whole duration, the inputs can move "
                    f"{list(task.outputs)[i]} by only {reach:.2%} of its range. Check their bounds "
                    f"and their order. {ONE_UNIT}"
                )

    def remarks(self, bench: Bench) -> list[str]:
        task, curves = bench.task, self.curves[:, bench.task.tracked]
        on_the_way = (np.abs(curves) > 0) & (
            np.abs(curves - curves[-1]) > 0.01 * np.abs(curves[-1])
        )
        if on_the_way.any():
            return []
        return [f"The plant settles within one sample of dt={task.dt:g}. {ONE_UNIT}"]

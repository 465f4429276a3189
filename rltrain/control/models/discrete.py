"""Fits a plant that moves in steps of its own period to the controller's samples.

A discrete system with feedthrough answers a drive v in the step in which that arrives:

    x[k + 1] = f(x[k], v[k])        y[k] = g(x[k], v[k])

A model must give y[k] at the end of step k - 1. So such a drive reaches the model one period
early, and waits for that period in a further state. The period is taken from an input's dead time.
Without a dead time, y[k] would depend on the command that is computed from y[k], which is an
algebraic loop. A disturbance steps at a random time, so it may simply wait.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from rltrain.control.models.base import Draws, StateModel
from rltrain.control.task import FEWEST_STEPS, ONE_UNIT, Task, ends
from rltrain.support.errors import BadInput

TIME_TOLERANCE = 1e-6  # Two times that differ by a smaller share are the same.
TRIALS = 8  # Feedthrough is looked for at this many random states.
ROUNDING = 1e-6  # A direct effect under this share of the effect through the states is rounding.


def refuse_other_dt(task: Task, period: float) -> None:
    if not _is_multiple(task.dt, period):
        raise BadInput(
            f"{task.plant} moves in steps of {period:g}, so dt must be a multiple of that, and not "
            f"{task.dt:g}. {ONE_UNIT}"
        )


def has_whole_delays(task: Task, period: float) -> bool:
    """Tells whether each input changes between two of the plant's steps, and never within one."""
    return all(_is_multiple(ends(given.delay)[0], period) for given in task.inputs.values())


def sampled(plant: StateModel, period: float) -> StateModel:
    """Returns the discrete plant as a model whose outputs are those of the equations above."""
    is_direct = _feedthrough(plant)
    model = Latched(plant, period, is_direct) if is_direct.any() else plant
    model.is_continuous = has_whole_delays(model.task, period)
    return model


class Latched(StateModel):
    """A discrete plant whose drives with feedthrough wait a period. Its state is (x, v)."""

    def __init__(self, plant: StateModel, period: float, is_direct: np.ndarray) -> None:
        super().__init__(_with_shorter_delays(plant.task, period, is_direct))
        self.plant = plant
        self.period = period
        self.is_direct = is_direct
        self.is_linear = plant.is_linear
        self.is_fast = plant.is_fast
        self.remarks = plant.remarks
        self.objections = plant.objections

    def begin(self, draws: Draws, drive: np.ndarray) -> np.ndarray:
        self.first_drive = drive
        return super().begin(draws, drive)

    def first(self, draws: Draws) -> tuple[np.ndarray, np.ndarray]:
        x, constants = self.plant.first(draws)
        return np.hstack([x, self.first_drive]), constants

    def following(
        self, time: Any, span: float, x: np.ndarray, drive: np.ndarray, constants: np.ndarray
    ) -> np.ndarray:
        x, waiting = np.hsplit(x, [-len(self.is_direct)])
        first_drive = np.where(self.is_direct, waiting, drive)
        x = self.plant.following(time, self.period, x, first_drive, constants)
        if round(span / self.period) > 1:
            x = self.plant.following(time + self.period, span - self.period, x, drive, constants)
        return np.hstack([x, drive])

    def measure(
        self, time: Any, x: np.ndarray, drive: np.ndarray, constants: np.ndarray
    ) -> np.ndarray:
        return self.plant.measure(time, x[:, : -len(self.is_direct)], drive, constants)


def _is_multiple(time: float, period: float) -> bool:
    return math.isclose(round(time / period) * period, time, rel_tol=TIME_TOLERANCE)


def _feedthrough(plant: StateModel) -> np.ndarray:
    """Tells for each drive whether it changes an output while the state stays as it is."""
    task = plant.task
    rng = np.random.default_rng(0)

    def drawn(ranges: Any) -> np.ndarray:
        low, high = np.reshape([ends(given) for given in ranges], (-1, 2)).T
        return rng.uniform(low, high, (TRIALS, len(low)))

    def outputs(x: np.ndarray, drive: np.ndarray) -> np.ndarray:
        return plant.measure(0.0, x, drive, constants)

    def moved(x: np.ndarray, drive: np.ndarray) -> np.ndarray:
        return plant.following(0.0, FEWEST_STEPS * task.dt, x, drive, constants)

    starts = drawn(state.start for state in task.states.values())
    draws = Draws(np.arange(TRIALS), starts, drawn(task.parameters.values()), is_varied=False)
    start, constants = plant.first(draws)
    ranges = [*([i.min, i.max] for i in task.inputs.values()), *task.disturbances.values()]
    drive = drawn(ranges)
    later = moved(start, drive)
    is_direct = np.zeros(len(ranges), bool)
    for place, values in enumerate(drawn(ranges).T):
        other = drive.copy()
        other[:, place] = values
        indirect = np.nan_to_num(outputs(moved(start, other), drive) - outputs(later, drive))
        for x in (start, later):  # A state that starts at 0 hides a term such as x * v.
            direct = outputs(x, other) - outputs(x, drive)
            is_direct[place] |= (np.abs(direct) > ROUNDING * np.abs(indirect)).any()
    return is_direct


def _with_shorter_delays(task: Task, period: float, is_direct: np.ndarray) -> Task:
    inputs = dict(task.inputs)
    for place in np.flatnonzero(is_direct[: len(inputs)]):
        name = list(inputs)[place]
        periods = [round(delay / period, 6) for delay in ends(inputs[name].delay)]
        if periods[0] < 1:
            raise BadInput(
                f"{task.plant} has feedthrough from {name}: an output depends on the command that "
                f"is computed from it, which is an algebraic loop. Set inputs.{name}.delay to "
                f"{period:g} or more, or discretise a plant without feedthrough by zero-order hold."
            )
        inputs[name] = replace(inputs[name], delay=[(count - 1) * period for count in periods])
    return replace(task, inputs=inputs)

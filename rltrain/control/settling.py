"""Holds setpoints at the ends of their ranges, without noise, to see where the loop rests."""

from itertools import product
from typing import Any

import numpy as np

from rltrain.control import scenarios
from rltrain.control.margins import KICK, motion
from rltrain.control.scenarios import Scenario
from rltrain.control.simulation import ClosedLoop, Simulation
from rltrain.control.task import ONE_UNIT, Task
from rltrain.policy.base import Controller
from rltrain.support.errors import BadInput

MOST_CORNERS = 16
CHANGES = ((1, 0), (0.5, 0), (1.6, 0), (1, 1))  # a gain, and further samples of dead time
OFFSET = 0.001  # of a setpoint's range


def corners(task: Task, steps: int, load: float) -> Scenario:
    """A copy for each combination of ends. The disturbances are `load` times as far out."""
    limits = scenarios.ranges(task)
    setpoints, disturbances = limits["setpoints"], limits["disturbances"]
    count = setpoints.shape[1] + disturbances.shape[1] * (load != 0)
    signs = np.random.default_rng(0).choice([-1, 1], (MOST_CORNERS, count))
    if 2**count <= MOST_CORNERS:
        signs = np.array(list(product([-1, 1], repeat=count)))
    scenario = scenarios.steady(task, len(signs), steps)
    scenario.setpoints[:] += signs[:, : setpoints.shape[1]] * np.ptp(setpoints, axis=0) / 2
    if load:
        reach = load * np.ptp(disturbances, axis=0) / 2
        scenario.disturbances[:] += signs[:, setpoints.shape[1] :] * reach
    return scenario


def trials_of_rest(task: Task, load: float) -> Scenario:
    """The corners under that load, and then under the usual one with each change to the loop."""
    steps, count = 3 * task.steps, len(corners(task, 1, 1).draws.seeds)
    scenario = corners(task, steps, 1).take(np.tile(np.arange(count), 1 + len(CHANGES)))
    scenario.disturbances[:, :count] = corners(task, steps, load).disturbances
    for k, (gain, delay) in enumerate(CHANGES, start=1):
        changed = np.s_[task.steps :, k * count : (k + 1) * count]
        scenario.gain[changed] = 1 + (gain - 1) * min(task.spread, 1)
        scenario.delay[changed] = delay * min(task.spread, 1)
    scenario.load[task.steps :, count:] = KICK
    scenario.follow[: task.steps] = 10 / task.steps
    return scenario


def is_at_rest(held: Simulation) -> np.ndarray:
    """For each copy, whether it has stopped moving and has no offset."""
    task, last = held.task, slice(-held.task.steps // 2, None)
    errors = (held.outputs[last][..., task.tracked] - held.setpoints[last]).mean(axis=0)
    has_no_offset = (np.abs(errors) < OFFSET * held.cost.width[task.tracked]).all(axis=1)
    return has_no_offset & (motion(held, last) < KICK / 10) & held.is_played[-1]


def refuse_out_of_reach(held: Simulation) -> None:
    """Raises if an input has long been at its bound, and an error still remains."""
    task, last = held.task, slice(-held.task.steps // 2, None)
    errors = held.outputs[last][..., task.tracked] - held.setpoints[last]
    shares: Any = errors / held.cost.width[task.tracked]
    is_off = (shares > 0.01).all(axis=0) | (shares < -0.01).all(axis=0)
    commands: Any = held.commands[last]
    is_pinned = (commands > 0.999).all(axis=0) | (commands < -0.999).all(axis=0)
    for copy in np.flatnonzero(is_off.any(axis=1) & is_pinned.any(axis=1) & held.is_played[-1]):
        k, j = np.abs(shares[-1, copy]).argmax(), is_pinned[copy].argmax()
        name = list(task.outputs)[task.tracked[k]]
        bound = "max" if commands[-1, copy, j] > 0 else "min"
        raise BadInput(
            f"{task.file}: the inputs cannot hold {name} at its setpoint "
            f"{held.setpoints[-1, copy, k]:g}. With {list(task.inputs)[j]} at its {bound}, it is "
            f"{held.outputs[-1, copy, task.tracked[k]]:.4g} at time {held.t * task.dt:g}. Narrow "
            f"the setpoint, widen the input or lengthen the duration. {ONE_UNIT}"
        )


def settled_trials(closed_loop: ClosedLoop, controller: Controller) -> int:
    """Counts the trials, under heavy loads and changes to the loop, in which the loop settles."""
    task = closed_loop.task
    if not closed_loop.simulation.follows_scenarios:
        return 0
    load = 1 if task.kind == "fmu" else 3  # an FMU may crash beyond what the file allows
    return int(is_at_rest(closed_loop.run(controller, trials_of_rest(task, load))).sum())

"""Tests whether a loop settles at its setpoints, when all else is held still and there is no noise.

The setpoints and disturbances are held at the corners of their ranges, which are the hardest steady
states to reach. Over the last half of a duration, an episode has settled if

    |mean of (output - setpoint)|  <  LARGEST_OFFSET * width       for each output with a setpoint
    motion                         <  SETTLED_MOTION

Its motion is the standard deviation of a scaled command about a straight line, for the input where
that is largest. The line takes out a slow drift, and leaves any oscillation.

A mean cost over noisy episodes hardly shows a small offset or a small limit cycle. So a trained
controller must also pass these trials as often as the PID does.
"""

from itertools import product
from typing import Any

import numpy as np

from rltrain.control import scenarios
from rltrain.control.scenarios import Scenario
from rltrain.control.simulation import ClosedLoop, Simulation
from rltrain.control.task import ONE_UNIT, Task
from rltrain.policy.base import Controller
from rltrain.support.errors import BadInput

MOST_CORNERS = 16  # The corners double with each signal, so beyond four signals they are sampled.
# This step on the scaled inputs stirs a settled loop, and is small enough to leave it near linear.
LOAD_STEP = 0.01
SETTLED_MOTION = LOAD_STEP / 10
LARGEST_OFFSET = 0.001
# Each trial changes the loop by one of these pairs of a gain and added samples of dead time. They
# lie within the domain randomisation, so the PID was tuned to bear them.
CHANGES = ((1, 0), (0.5, 0), (1.6, 0), (1, 1))
# The operating point is found in this many time constants of its filter, before any gain acts.
ADAPTATIONS = 10
# A setpoint is out of reach if its error stays above this share of the width while an input stays
# beyond SATURATED.
UNREACHED = 0.01
SATURATED = 0.999


def settled_trials(closed_loop: ClosedLoop, controller: Controller) -> int:
    """Counts the trials, under heavy loads and changes to the loop, in which the loop settles."""
    if not closed_loop.simulation.follows_scenarios:
        return 0
    simulation = closed_loop.run(controller, _trials(closed_loop.task))
    task = simulation.task
    window, errors = _late_errors(simulation)
    offsets = np.abs(errors.mean(axis=0))
    has_no_offset = (offsets < LARGEST_OFFSET * simulation.cost.width[task.tracked]).all(axis=1)
    is_still = motion(simulation, window) < SETTLED_MOTION
    return int((has_no_offset & is_still & simulation.is_played[-1]).sum())


def corners(task: Task, steps: int, load: float) -> Scenario:
    """Returns a steady episode for each combination of the ranges' ends.

    The disturbances are `load` times as far from their middles as their ends are.
    """
    limits = scenarios.ranges(task)
    setpoints = limits["setpoints"].shape[1]
    signals = setpoints + len(task.disturbances) if load else setpoints
    if 2**signals <= MOST_CORNERS:
        signs = np.array(list(product([-1, 1], repeat=signals)))
    else:
        signs = np.random.default_rng(0).choice([-1, 1], (MOST_CORNERS, signals))
    scenario = scenarios.steady(task, len(signs), steps)
    scenario.setpoints[:] += signs[:, :setpoints] * np.ptp(limits["setpoints"], axis=0) / 2
    if load:
        reach = load * np.ptp(limits["disturbances"], axis=0) / 2
        scenario.disturbances[:] += signs[:, setpoints:] * reach
    return scenario


def motion(simulation: Simulation, window: slice) -> np.ndarray:
    """Returns how far each episode's commands swing about a straight line, in that window."""
    commands = simulation.commands[window]
    times = np.linspace(-1, 1, len(commands))[:, None, None]
    trend = times * (times * commands).sum(axis=0) / (times**2).sum()
    return (commands - trend).std(axis=0).max(axis=1)


def refuse_out_of_reach(simulation: Simulation) -> None:
    """Refuses a task if an input has long been at its bound, and an error still remains."""
    task = simulation.task
    window, errors = _late_errors(simulation)
    shares: Any = errors / simulation.cost.width[task.tracked]
    commands: Any = simulation.commands[window]
    is_off = (shares > UNREACHED).all(axis=0) | (shares < -UNREACHED).all(axis=0)
    is_saturated = (commands > SATURATED).all(axis=0) | (commands < -SATURATED).all(axis=0)
    is_stuck = is_off.any(axis=1) & is_saturated.any(axis=1) & simulation.is_played[-1]
    if not is_stuck.any():
        return
    episode = is_stuck.argmax()
    k = np.abs(shares[-1, episode]).argmax()
    j = is_saturated[episode].argmax()
    name = list(task.outputs)[task.tracked[k]]
    setpoint = simulation.setpoints[-1, episode, k]
    reached = simulation.outputs[-1, episode, task.tracked[k]]
    bound = "max" if commands[-1, episode, j] > 0 else "min"
    raise BadInput(
        f"{task.file}: the inputs cannot hold {name} at its setpoint {setpoint:g}. With "
        f"{list(task.inputs)[j]} at its {bound}, it is {reached:.4g} at time "
        f"{simulation.t * task.dt:g}. Narrow the setpoint, widen the input or lengthen the "
        f"duration. {ONE_UNIT}"
    )


def _trials(task: Task) -> Scenario:
    """Returns the corners under an overload, and then under the usual load with each change.

    A trial lasts three durations. The change and a load step come after the first.
    """
    steps = 3 * task.steps
    usual = corners(task, steps, load=1)
    count = len(usual.draws.seeds)
    scenario = usual.take(np.tile(np.arange(count), 1 + len(CHANGES)))
    scenario.disturbances[:, :count] = corners(task, steps, task.kind.overload).disturbances
    spread = min(task.spread, 1)
    for k, (gain, delay) in enumerate(CHANGES, start=1):
        changed = np.s_[task.steps :, k * count : (k + 1) * count]
        scenario.gain[changed] = 1 + (gain - 1) * spread
        scenario.delay[changed] = delay * spread
    scenario.load[task.steps :, count:] = LOAD_STEP
    scenario.adaptation[: task.steps] = ADAPTATIONS / task.steps
    return scenario


def _late_errors(simulation: Simulation) -> tuple[slice, np.ndarray]:
    """Returns the last half of a duration, and the errors in it as [step, episode, setpoint]."""
    task = simulation.task
    window = slice(-task.steps // 2, None)
    return window, simulation.outputs[window][..., task.tracked] - simulation.setpoints[window]

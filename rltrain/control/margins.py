"""Finds a loop's gain and delay margins by simulation.

The gain margin at an input is the smallest factor, up or down, that makes the loop unstable. The
delay margin is the added dead time that does. Simulation needs no model of the controller, so it
suits a network and the user's own law alike, but it is no proof of stability.

A trial has four windows of time. In the first, the loop settles at an operating point. Then one
input's gain or delay changes, and a small load step stirs the loop. With `early` and `late` as the
motion (see settling.py) in the third and the fourth window, and `nominal` as the late motion of the
same loop without the change, the changed loop is unstable if any of these holds:

    late > DECAY_LIMIT * early  and  late > ABOVE_NOMINAL * nominal + NOISE_FLOOR
    late > LARGE_DECAY * early  and  late > ABOVE_NOMINAL * nominal + LARGE_MOTION
    its episode ends sooner than the nominal one, or its error is LARGE_ERROR greater

The size of a change is a position p from 0 to 1 on a logarithmic scale:

    factor = LARGEST_FACTOR ^ p        delay = d ((1 + longest / d) ^ p - 1),  d = DELAY_RESOLUTION

A coarse grid of positions brackets the first unstable one, and a fine grid narrows that bracket.
All the trials of a grid run at once, so two runs do the work of a bisection.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rltrain.control import scenarios
from rltrain.control.scenarios import Scenario
from rltrain.control.settling import ADAPTATIONS, LOAD_STEP, SETTLED_MOTION, motion
from rltrain.control.simulation import ClosedLoop
from rltrain.control.task import Task
from rltrain.policy.base import Controller

OPERATING_POINTS = np.array([0.1, 0.5, 0.9])  # These are shares of the setpoints' ranges.
CHANGES = range(3)
MORE_GAIN, LESS_GAIN, MORE_DELAY = CHANGES
LARGEST_FACTOR = 30.0  # A loop with more margin than this has plenty, so the search ends here.
DELAY_RESOLUTION = 0.05  # Below this many samples, the scale of delays turns from log to linear.
GRID_INTERVALS = (12, 10)  # Together the two grids find a factor to 30 ^ (1 / 120), which is 3%.
# For each change, motion that keeps this share from one window to the next is not dying out. Less
# gain makes any loop slow, so there the motion must grow.
DECAY_LIMIT = np.array([0.9, 1.05, 0.9])
ABOVE_NOMINAL = 3  # A plant's own noise moves any loop, so motion must stand out from the nominal.
NOISE_FLOOR = 2e-4  # Rounding alone may leave this much motion.
# Motion far larger than the load step that caused it is an oscillation, even if it varies in size.
LARGE_MOTION = 20 * LOAD_STEP
LARGE_DECAY = 0.5
LARGE_ERROR = 0.25  # This catches a loop that has run into an input's bound and lies still there.


class Margins(NamedTuple):
    """Each input's smallest margins over the operating points: 1 and 0 if the loop oscillates."""

    gain: np.ndarray  # This is a factor, up or down.
    delay: np.ndarray  # This is in the plant's unit of time.


def margins(closed_loop: ClosedLoop, controller_for: Callable[[int], Controller]) -> Margins:
    """`controller_for` returns the controller for a number of episodes.

    A margin beyond the end of its scale is given as that end.
    """
    task = closed_loop.task
    shape = (len(OPERATING_POINTS), len(task.inputs), len(CHANGES), 1)
    stable = np.zeros(shape)
    unstable = np.ones(shape)
    for intervals in GRID_INTERVALS:
        grid = stable + (unstable - stable) * np.linspace(0, 1, intervals + 1)
        is_unstable = _is_unstable(closed_loop, controller_for, grid)
        is_unstable[..., -1] = True
        first = is_unstable.argmax(axis=-1, keepdims=True)
        stable = np.take_along_axis(grid, (first - 1).clip(0), -1)
        unstable = np.take_along_axis(grid, first, -1)
    positions = ((stable + unstable) / 2).min(axis=0)[..., 0]
    factors, delays = _factors_and_delays(positions, task)
    return Margins(
        gain=factors[:, [MORE_GAIN, LESS_GAIN]].min(axis=1),
        delay=delays[:, MORE_DELAY] * task.dt,
    )


def _factors_and_delays(positions: np.ndarray, task: Task) -> tuple[np.ndarray, np.ndarray]:
    """Reads positions on both scales. The delays are samples, up to a quarter of an episode."""
    longest = task.steps / 4
    delays = DELAY_RESOLUTION * ((1 + longest / DELAY_RESOLUTION) ** positions - 1)
    return LARGEST_FACTOR**positions, delays


def _is_unstable(
    closed_loop: ClosedLoop, controller_for: Callable[[int], Controller], grid: np.ndarray
) -> np.ndarray:
    """Tries each position. `grid` and the result are [operating point, input, change, position]."""
    task = closed_loop.task
    follows_scenarios = closed_loop.simulation.follows_scenarios
    # A plant that ends its own episodes must fit all four windows into one of them.
    window = task.steps if follows_scenarios else task.steps // 4
    points, _, changes, _ = np.indices(grid.shape).reshape(4, -1)
    scenario = _trials(task, grid, window)
    simulation = closed_loop.run(controller_for(len(scenario.draws.seeds)), scenario)

    early = motion(simulation, slice(2 * window, 3 * window))
    late = motion(simulation, slice(3 * window, 4 * window))
    errors = simulation.cost.errors(simulation.outputs[-window:], simulation.setpoints[-window:])
    error = errors.mean(axis=0)
    length = simulation.is_played.sum(axis=0)
    # These two index each changed loop, and the nominal loop at the same operating point.
    changed = np.arange(grid.size)
    nominal = grid.size + points

    background = ABOVE_NOMINAL * late[nominal]
    is_sustained = late[changed] > DECAY_LIMIT[changes] * early[changed]
    is_half_sustained = late[changed] > LARGE_DECAY * early[changed]
    is_unstable = is_sustained & (late[changed] > background + NOISE_FLOOR)
    is_unstable |= is_half_sustained & (late[changed] > background + LARGE_MOTION)
    is_unstable |= length[changed] < length[nominal]
    is_unstable |= error[changed] > error[nominal] + LARGE_ERROR
    if follows_scenarios:  # There is no noise then, so the nominal loop itself must settle.
        oscillates = (late > DECAY_LIMIT[MORE_GAIN] * early) & (late > SETTLED_MOTION)
        is_unstable |= oscillates[nominal] | (length[nominal] < 4 * window)
    return is_unstable.reshape(grid.shape)


def _trials(task: Task, grid: np.ndarray, window: int) -> Scenario:
    """Returns an episode for each entry of the grid, and a nominal one for each operating point."""
    points, inputs, changes, _ = np.indices(grid.shape).reshape(4, -1)
    points = np.append(points, range(len(OPERATING_POINTS)))
    scenario = scenarios.steady(task, len(points), 4 * window)
    lowest, highest = scenarios.ranges(task)["setpoints"]
    scenario.setpoints[:] = lowest + (highest - lowest) * OPERATING_POINTS[points, None]
    scenario.draws.seeds[:] = points  # A plant that sets its own setpoints draws them from this.
    factors, delays = _factors_and_delays(grid.ravel(), task)
    changed = np.arange(grid.size)
    scenario.gain[window:, changed, inputs] = np.choose(changes, [factors, 1 / factors, 1])
    scenario.delay[window:, changed, inputs] = delays * (changes == MORE_DELAY)
    scenario.load[window:] = LOAD_STEP
    # The operating point is found in the first window, so the gain acts about the settled input.
    scenario.adaptation[:window] = min(ADAPTATIONS / window, 1)
    return scenario

"""Finds a loop's margins by varying it at each input until it no longer comes to rest.

That needs no model of the controller, so it suits a network and the user's own law alike.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rltrain.control import scenarios
from rltrain.control.simulation import ClosedLoop, Simulation
from rltrain.policy.base import Controller

POINTS = np.array([0.1, 0.5, 0.9])  # shares of the setpoints' ranges, at which it operates
MORE_GAIN, LESS_GAIN, MORE_DELAY = range(3)
LARGEST_FACTOR, SHORTEST_DELAY = 30.0, 0.05  # the latter in samples
RUNGS, FINER_RUNGS = 12, 10
KICK, QUIET = 0.01, 2e-4  # a load that stirs the loop, and the motion that rounding leaves
# Motion goes on if it keeps this share from one window to the next. Less gain makes any loop slow.
KEPT = np.array([0.9, 1.05, 0.9])


class Margins(NamedTuple):
    """For each input, the smallest over the operating points. They are 1 and 0 if it hunts."""

    gain: np.ndarray  # a factor, up or down
    delay: np.ndarray  # a time


def margins(bench: ClosedLoop, controller_for: Callable[[int], Controller]) -> Margins:
    """A margin beyond the ladders' ends is given as that end."""
    task = bench.task
    shape = len(POINTS), len(task.inputs), 3, 1
    low, high = np.zeros(shape), np.ones(shape)  # places on the ladder: stable, and perhaps not
    for count in (RUNGS, FINER_RUNGS):
        rungs = low + (high - low) * np.linspace(0, 1, count + 1)
        is_restless = _try(bench, controller_for, rungs)
        is_restless[..., -1] = True
        first = is_restless.argmax(axis=-1)[..., None]
        low, high = (np.take_along_axis(rungs, i, -1) for i in ((first - 1).clip(0), first))
    factors, samples = _amounts(((low + high) / 2).min(axis=0)[..., 0], task.steps)
    return Margins(factors[:, :MORE_DELAY].min(axis=1), samples[:, MORE_DELAY] * task.dt)


def _amounts(rungs: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Places from 0 to 1 as factors of gain, and as delays of up to a quarter of an episode."""
    return LARGEST_FACTOR**rungs, SHORTEST_DELAY * ((1 + steps / 4 / SHORTEST_DELAY) ** rungs - 1)


def _try(
    bench: ClosedLoop, controller_for: Callable[[int], Controller], rungs: np.ndarray
) -> np.ndarray:
    """`rungs` and the result are [point, input, kind of change, rung]."""
    task, is_own = bench.task, bench.simulation.environment is not None
    window = task.steps // 4 if is_own else task.steps  # one to settle, and three to watch
    # After the varied loops comes a plain one for each operating point.
    point, place, kind, _ = np.indices(rungs.shape).reshape(4, -1)
    points, varied = np.append(point, range(len(POINTS))), np.arange(len(point))
    scenario = scenarios.steady(task, len(points), 4 * window)
    lowest, highest = scenarios.ranges(task)["setpoints"]
    scenario.setpoints[:] = lowest + (highest - lowest) * POINTS[points, None]
    scenario.draws.seeds[:] = points
    factors, samples = _amounts(rungs.ravel(), task.steps)
    scenario.gain[window:, varied, place] = np.choose(kind, [factors, 1 / factors, 1])
    scenario.delay[window:, varied, place] = samples * (kind == MORE_DELAY)
    scenario.load[window:] = KICK
    scenario.follow[:window] = 10 / max(window, 10)  # so the gain acts about the input at rest
    process = bench.run(controller_for(len(points)), scenario)

    before, after = (motion(process, slice(k * window, (k + 1) * window)) for k in (2, 3))
    errors = process.cost.errors(process.outputs[-window:], process.setpoints[-window:]).mean(0)
    played, plain = process.is_played.sum(axis=0), len(point) + points
    goes_on = after > np.append(KEPT[kind], KEPT[[MORE_GAIN] * len(POINTS)]) * before
    is_restless = goes_on & (after > 3 * after[plain] + QUIET)
    is_restless |= (after > 0.5 * before) & (after > 3 * after[plain] + 20 * KICK)
    is_restless |= (played < played[plain]) | (errors > errors[plain] + 0.25)
    if not is_own:  # whose own noise keeps any loop moving
        is_restless |= (goes_on & (after > KICK / 10) | (played < 4 * window))[plain]
    return is_restless[varied].reshape(rungs.shape)


def motion(process: Simulation, window: slice) -> np.ndarray:
    """How far each copy's commands swing about a straight line, which a slow drift follows."""
    commands = process.commands[window]
    times = np.linspace(-1, 1, len(commands))[:, None, None]
    trend = times * (times * commands).sum(axis=0) / (times**2).sum()
    return (commands - trend).std(axis=0).max(axis=1)

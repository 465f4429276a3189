"""Identifies linear models of a plant and of a controller that can only be played, such as an FMU.

Each episode is played twice with the same seed, the second time with small random changes to the
loads, the disturbances and the readings. The differences between the two hold neither the operating
point nor the plant's own noise and setpoints. For a result s and its causes v, least squares fits

    s[t] = sum over k of  own[k] s[t - 1 - k] + given[k] v[t - k]              an ARX model

with more and more lags, and the fewest that leave about the least error are kept. The changes come
from outside the loop, so feedback does not bias the fit, and an unstable plant stays under control.
"""

from typing import NamedTuple

import numpy as np

from rltrain.control import scenarios
from rltrain.control.linearisation import Plant, System
from rltrain.control.scenarios import Scenario
from rltrain.control.simulation import ClosedLoop, ControllerFor
from rltrain.policy.base import Controller, Readings

# The changes have these standard deviations, as scaled signals. The readings get less, since a
# controller amplifies their noise.
STIR = 0.01
NOISE = 1e-4
LINEAR_WITHIN = 0.3  # Twins that differ by more have parted ways, and count no further.
LAGS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
MOST_OWN_LAGS = 12  # The longer lags are dead times, which only the causes need.
ROWS_PER_WEIGHT = 2
ABOUT_THE_LEAST = 1.5
EXACT = 1e-6  # An error below this share of the result's changes is rounding.
POOR = 0.2  # A controller whose model leaves a larger error is not linear there.


class Identified(NamedTuple):
    """The models about one operating point. Either is None if nothing could be fitted."""

    plant: Plant | None
    controller: System | None
    is_accurate: bool  # The plant's model leaves little of its motion unexplained.


class _Watched:
    """A controller that keeps what the controller inside it read and answered."""

    def __init__(self, controller: Controller) -> None:
        self.controller = controller

    def reset(self) -> None:
        self.controller.reset()
        self.observations: list[np.ndarray] = []
        self.actions: list[np.ndarray] = []

    def act(self, readings: Readings, applied: np.ndarray | None = None) -> np.ndarray:
        self.observations.append(readings.flat)
        self.actions.append(self.controller.act(readings, applied))
        return self.actions[-1]


def identify(
    loop: ClosedLoop, controller_for: ControllerFor, points: Scenario, start: int
) -> list[Identified]:
    """Returns the models for each episode of `points`, which are stirred from sample `start` on.

    A plant that sets its own setpoints has no operating points, so its episodes share one model.
    """
    task = loop.task
    cost = loop.simulation.cost
    count = len(points.draws.seeds)
    measured = len(task.measured)
    widths = scenarios.disturbance_widths(task)
    sensor_widths = cost.width[task.measured]
    scenario = points.take(np.tile(np.arange(count), 2))
    rng = np.random.default_rng(0)
    for signal, size in (
        (scenario.load, STIR),
        (scenario.disturbances, STIR * widths),
        (scenario.noise[..., :measured], NOISE * sensor_widths),
    ):
        signal[start:, count:] += size * rng.standard_normal(signal[start:, count:].shape)
    scenario.disturbances.clip(*scenarios.ranges(task)["disturbances"], out=scenario.disturbances)
    watched = _Watched(controller_for(2 * count))
    simulation = loop.run(watched, scenario)

    def differences(signals: np.ndarray) -> np.ndarray:
        return signals[start:, count:] - signals[start:, :count]

    sent = simulation.actuators.sent[simulation.actuators.lead :]
    drives = differences(np.concatenate([sent, scenario.disturbances / widths], axis=2))
    outputs = cost.shortest(differences(simulation.outputs[1:])) / cost.width
    seen = differences(np.array(watched.observations, float))
    readings = cost.shortest(seen[..., :measured], task.measured) / sensor_widths
    others = seen[..., measured + len(task.tracked) :] / widths[task.fed_forward]
    causes = np.concatenate([readings, others], axis=2)
    commands = differences(np.array(watched.actions)) / loop.actions.radius
    is_played = simulation.is_played[start:]
    is_near = np.abs(outputs[..., task.tracked]).max(axis=2, initial=0) < LINEAR_WITHIN
    is_valid = np.cumprod(is_played[:, :count] & is_played[:, count:] & is_near, axis=0) > 0

    def identified(episodes: list[int]) -> Identified:
        valid = is_valid[:, episodes]
        system, error = _fitted(outputs[:, episodes], drives[:, episodes], valid)
        plant = None
        if system:
            y0 = simulation.outputs[start + 1 :, episodes][valid].mean(axis=0)
            u0 = sent[start:, episodes][valid].mean(axis=0)
            delays = points.sensor_delay[episodes[0]]
            plant = Plant.of(system, task.measured, delays, (y0 - cost.centre) / cost.width, u0)
        law, law_error = _fitted(commands[:, episodes], causes[:, episodes], valid)
        if not law or law_error > POOR:
            return Identified(plant, None, error < POOR)
        b = law.b[:, :measured]
        return Identified(plant, System(law.a, b, law.c @ law.a, law.c @ b), error < POOR)

    if simulation.follows_scenarios:
        return [identified([episode]) for episode in range(count)]
    return [identified(list(range(count)))] * count


def _fitted(
    results: np.ndarray, causes: np.ndarray, is_valid: np.ndarray
) -> tuple[System | None, float]:
    """Returns the ARX model, and its error as a share of the result's change in a sample."""
    size = results.shape[2]
    changes = np.diff(results, axis=0, prepend=0)[is_valid]
    scales = np.linalg.norm(changes, axis=0) + 1e-12
    fits = []
    for lags in LAGS:
        own = min(lags, MOST_OWN_LAGS)
        columns = [_late(results, k + 1) for k in range(own)]
        columns += [_late(causes, k) for k in range(lags + 1)]
        table = np.concatenate(columns, axis=2)[is_valid]
        if len(table) < ROWS_PER_WEIGHT * table.shape[1]:
            break
        norms = np.linalg.norm(table, axis=0) + 1e-12
        weights = np.linalg.lstsq(table / norms, results[is_valid], rcond=1e-9)[0] / norms[:, None]
        error = (np.linalg.norm(table @ weights - results[is_valid], axis=0) / scales).max()
        of_results, of_causes = np.vsplit(weights, [own * size])
        by_lag = (of_results.reshape(own, size, size), of_causes.reshape(lags + 1, -1, size))
        fits.append((System.of_lags(*(part.mT for part in by_lag)), float(error)))
        if error < EXACT:
            break
    least = min((error for _, error in fits), default=0)
    return next((fit for fit in fits if fit[1] <= ABOUT_THE_LEAST * least), (None, np.inf))


def _late(signals: np.ndarray, samples: int) -> np.ndarray:
    """Delays the differences, which are zero before the stirring starts."""
    return np.pad(signals, ((samples, 0), (0, 0), (0, 0)))[: len(signals)]

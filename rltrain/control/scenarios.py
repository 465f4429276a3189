"""All that happens to a plant in an episode, apart from its controller."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from rltrain.control.models.base import Draws, Model
from rltrain.control.task import Task, ends

# The spread, at env.spread=1: gains within this factor, further dead time of so many samples plus
# a share of the known one, and a load on each input of up to this share of its range.
GAIN, SAMPLES, DELAY_SHARE, LOAD = 2.0, 1.2, 0.2, 0.05
RADII = (0.4, 0.8)  # the share of copies at the disc's centre, and the share inside its rim
EVEN = np.array([0.7548776662466927, 0.5698402909980532])  # Roberts' R2 sequence


class Scenario(NamedTuple):
    """The arrays are [step, copy, signal]. The first two have one more step than the others."""

    draws: Draws
    setpoints: np.ndarray
    noise: np.ndarray
    disturbances: np.ndarray
    load: np.ndarray  # on the inputs, scaled as they are to [-1, 1]
    gain: np.ndarray  # on each input's distance from a pivot
    delay: np.ndarray  # in samples
    follow: np.ndarray  # for each step, the share by which the pivot moves towards the input

    def take(self, copies: np.ndarray) -> "Scenario":
        draws = Draws(*(array[copies] for array in self.draws[:3]), self.draws.is_varied)  # type: ignore[call-arg]
        return Scenario(draws, *(array[:, copies] for array in self[1:-1]), self.follow)  # type: ignore[call-arg]


def ranges(task: Task) -> dict[str, np.ndarray]:
    """The lowest and the highest values, as [2, signals]."""
    outputs = list(task.outputs.values())
    setpoints = (outputs[i].setpoint for i in task.tracked)
    sections: dict[str, Iterable[Any]] = {
        "starts": (state.start for state in task.states.values()),
        "parameters": task.parameters.values(),
        "setpoints": (0.0 if isinstance(given, dict) else given for given in setpoints),
        "disturbances": task.disturbances.values(),
    }
    return {key: np.array([*map(ends, given)]).reshape(-1, 2).T for key, given in sections.items()}


def steady(task: Task, copies: int, steps: int) -> Scenario:
    """Everything stays in the middle of its range, and there is no noise."""
    middle = {key: np.tile(pair.mean(axis=0), (copies, 1)) for key, pair in ranges(task).items()}
    shape = steps, copies, len(task.inputs)
    return Scenario(
        Draws(np.zeros(copies, int), middle["starts"], middle["parameters"], False),
        np.tile(middle["setpoints"], (steps + 1, 1, 1)),
        np.zeros((steps + 1, copies, len(task.measured))),
        np.tile(middle["disturbances"], (steps, 1, 1)),
        *(np.zeros(shape), np.ones(shape), np.zeros(shape), np.zeros(steps)),
    )


def drawn(model: Model, seeds: Iterable[int], spread: float = 0.0) -> Scenario:
    """A copy's scenario follows from its seed alone. A `spread` also varies the loop itself."""
    task, seeds = model.task, np.fromiter(seeds, int)
    steps, limits, inputs = task.steps, ranges(task), list(task.inputs.values())
    generators = [np.random.default_rng(seed) for seed in seeds.tolist()]
    count = 1 + 3 * (sum(pair.shape[1] for pair in limits.values()) + len(inputs))
    shares = iter(np.array([rng.random(count) for rng in generators]).T)

    def uniform(pair: np.ndarray) -> np.ndarray:
        columns = [low + (high - low) * next(shares) for low, high in pair.T]
        return np.reshape(columns, (-1, len(seeds))).T

    def stepping(pair: np.ndarray, length: int, earliest: float, latest: float) -> np.ndarray:
        when = uniform(np.tile([[earliest * steps], [latest * steps]], pair.shape[1]))
        return np.where(np.arange(length)[:, None, None] < when, uniform(pair), uniform(pair))

    draws = Draws(seeds, uniform(limits["starts"]), uniform(limits["parameters"]), spread > 0)
    setpoints = stepping(limits["setpoints"], steps + 1, 0.3, 0.6)
    disturbances = stepping(limits["disturbances"], steps, 0.1, 0.7)
    radius = np.array([i.max - i.min for i in inputs]) / 2  # type: ignore[operator]
    largest = np.maximum(model.loads() / radius, 2 * LOAD * spread)
    load = stepping(np.array([-largest, largest]), steps, 0.1, 0.7)
    outputs = list(task.outputs.values())
    sizes = [outputs[i].noise or 0.0 for i in task.measured]
    noise = np.stack([rng.standard_normal((steps + 1, len(sizes))) for rng in generators], axis=1)
    if spread:  # noise can hide a small limit cycle, so some copies have little of it
        noise *= np.minimum(2 * next(shares), 1)[:, None]
    gain, delay = _varied(task, seeds, spread, model.delays(draws))
    # The pivot follows slowly, so every setpoint stays within reach. Until it has found the
    # operating point, a gain would act as a load, so that comes in gradually.
    share = 1 - np.exp(-10 * np.arange(steps) / steps)[:, None, None]
    loop = 1 + (gain - 1) * share, np.broadcast_to(delay, load.shape), np.full(steps, 5 / steps)
    return Scenario(draws, setpoints, noise * sizes, disturbances, load, *loop)


def _varied(task: Task, seeds: np.ndarray, spread: float, own_delays: Any) -> list[np.ndarray]:
    """Points on half a disc, so that the worst gain and the worst delay do not come together.

    Seeds that follow each other cover it evenly, and so a few are a fair sample.
    """
    places = seeds[:, None] + 17 * np.arange(len(task.inputs))
    area, turn = np.moveaxis(places[..., None] * EVEN % 1, -1, 0)
    radius, angle = spread * np.interp(area, RADII, (0, 1)), np.pi * turn
    known = np.array([i.delay for i in task.inputs.values()]) / task.dt + own_delays
    longest = SAMPLES + DELAY_SHARE * known
    return [GAIN ** (radius * np.cos(angle)), longest * radius * np.sin(angle)]

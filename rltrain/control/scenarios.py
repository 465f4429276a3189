"""All that happens to a plant in an episode, apart from what its controller does.

An episode follows from its seed alone. It draws the states' starts, the parameters and the dead
times from their ranges. Each setpoint, disturbance and load steps once, at a random time, from one
drawn value to another. A setpoint that has a `ramp` takes that way gradually in half of the
episodes. Each reading gets Gaussian noise.

Training and tuning add domain randomisation, so that the controller also suits a real plant that
differs from its model. The task's `spread` scales it. Each input gets a point (r, a) on half a
disc, with r from 0 to `spread` and the angle a from 0 to pi:

    gain        = LARGEST_GAIN ^ (r cos a)
    added delay = (DELAY_SAMPLES + DELAY_SHARE * known delay) r sin a
    |load|     <= LOAD_SHARE * spread * the input's range

On a disc, the worst gain and the worst delay never come together, which would make the controller
more cautious than either needs. An input that requires more margin gets a disc that covers it.
actuators.py applies the three.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from rltrain.control.models.base import Draws, Model
from rltrain.control.task import Task, ends

# These four size the domain randomisation. Larger values buy robustness with a slower response.
LARGEST_GAIN = 2.0  # This is the usual gain margin of 6 dB, up and down.
DELAY_SAMPLES = 1.2  # A real controller is often a sample late, as it needs time to compute.
DELAY_SHARE = 0.2  # A known dead time may be too short by this share.
LOAD_SHARE = 0.05
BEYOND_REQUIRED = 1.25  # A loop is tuned to bear this many times the margin that it must have.
# The first share of the episodes is at the disc's centre, with the gain and delay of the model.
# Those beyond the second share are on its rim, and the rest lie in between.
RADIUS_QUANTILES = (0.4, 0.8)
# Multiples of this pair, modulo 1, cover a square evenly. It is Martin Roberts' R2 sequence.
R2_STEP = np.array([0.7548776662466927, 0.5698402909980532])
INPUT_STRIDE = 17  # Each input reads that sequence this much further on, so that inputs differ.
# A step comes between these shares of the episode, which leaves the loop time to answer it.
SETPOINT_STEP_TIMES = (0.3, 0.6)
LOAD_STEP_TIMES = (0.1, 0.7)
SLOWEST_RAMP = 0.3  # A ramp's rate is drawn from this share of `ramp` upwards.
# An episode lasts this many time constants of the operating point's filter. The filter is slow
# beside the loop, which thus meets the gain, but lets every setpoint stay within reach.
ADAPTATIONS = 5
# The gain fades in with this many time constants to an episode. Until the filter has found the
# operating point, a full gain would act as a large load.
FADES = 10


class Scenario(NamedTuple):
    """The script of some episodes. Its signals are arrays of [step, episode, signal].

    The setpoints and the noise have one more step than the others, for the last observation.
    """

    draws: Draws
    setpoints: np.ndarray
    slopes: np.ndarray  # A setpoint that ramps changes by this much during the step.
    noise: np.ndarray
    sensor_delay: np.ndarray  # Each measured output is this many samples late: [episode, output].
    disturbances: np.ndarray
    load: np.ndarray  # It is added to the inputs, once they are scaled to [-1, 1].
    gain: np.ndarray  # It multiplies each input's distance from its operating point.
    delay: np.ndarray  # These samples are added to each input's dead time.
    adaptation: np.ndarray  # At each step, the operating point moves this share towards the input.

    def take(self, episodes: np.ndarray) -> "Scenario":
        """Returns a scenario of the episodes with these indices, which may repeat."""
        draws = self.draws._replace(
            seeds=self.draws.seeds[episodes],
            starts=self.draws.starts[episodes],
            parameters=self.draws.parameters[episodes],
        )
        return self._replace(
            draws=draws,
            setpoints=self.setpoints[:, episodes],
            slopes=self.slopes[:, episodes],
            noise=self.noise[:, episodes],
            sensor_delay=self.sensor_delay[episodes],
            disturbances=self.disturbances[:, episodes],
            load=self.load[:, episodes],
            gain=self.gain[:, episodes],
            delay=self.delay[:, episodes],
        )


def steady(task: Task, episodes: int, steps: int) -> Scenario:
    """Returns episodes without noise, in which everything stays in the middle of its range."""
    limits = ranges(task) | delay_ranges(task)
    middle = {key: np.tile(pair.mean(axis=0), (episodes, 1)) for key, pair in limits.items()}
    shape = (steps, episodes, len(task.inputs))
    draws = Draws(
        seeds=np.zeros(episodes, int),
        starts=middle["starts"],
        parameters=middle["parameters"],
        is_varied=False,
    )
    return Scenario(
        draws=draws,
        setpoints=np.tile(middle["setpoints"], (steps + 1, 1, 1)),
        slopes=np.zeros((steps, episodes, len(task.tracked))),
        noise=np.zeros((steps + 1, episodes, len(task.sensors))),
        sensor_delay=middle["sensor_delay"],
        disturbances=np.tile(middle["disturbances"], (steps, 1, 1)),
        load=np.zeros(shape),
        gain=np.ones(shape),
        delay=np.tile(middle["delay"], (steps, 1, 1)),
        adaptation=np.zeros(steps),
    )


def drawn(model: Model, seeds: Iterable[int], spread: float = 0.0) -> Scenario:
    """Returns a random episode for each seed. A `spread` above 0 adds domain randomisation."""
    task = model.task
    steps = task.steps
    seeds = np.fromiter(seeds, int)
    limits = ranges(task)
    generators = [np.random.default_rng(seed) for seed in seeds.tolist()]
    # Each episode draws its uniform numbers in one call: at most three for each signal, and one
    # for the size of its noise. The lines below use them up in a fixed order.
    signals = sum(pair.shape[1] for pair in limits.values()) + len(task.inputs)
    shares = iter(np.array([rng.random(3 * signals + 1) for rng in generators]).T)

    def uniform(pair: np.ndarray) -> np.ndarray:
        columns = [low + (high - low) * next(shares) for low, high in pair.T]
        return np.reshape(columns, (-1, len(seeds))).T

    def stepping(pair: np.ndarray, length: int, times: tuple[float, float]) -> np.ndarray:
        when = uniform(np.tile(steps * np.array(times)[:, None], pair.shape[1]))
        before = uniform(pair)
        after = uniform(pair)
        return np.where(np.arange(length)[:, None, None] < when, before, after)

    starts = uniform(limits["starts"])
    parameters = uniform(limits["parameters"])
    setpoints = stepping(limits["setpoints"], steps + 1, SETPOINT_STEP_TIMES)
    disturbances = stepping(limits["disturbances"], steps, LOAD_STEP_TIMES)
    inputs = task.inputs.values()
    radius = np.array([given.max - given.min for given in inputs]) / 2  # type: ignore[operator]
    largest_load = np.maximum(model.loads() / radius, 2 * LOAD_SHARE * spread)
    load = stepping(np.array([-largest_load, largest_load]), steps, LOAD_STEP_TIMES)

    deviations = [sensor.noise or 0.0 for sensor in task.sensors]
    noise_shape = (steps + 1, len(deviations))
    noise = np.stack([rng.standard_normal(noise_shape) for rng in generators], axis=1)
    if spread:  # Noise can hide a small limit cycle, so half of the episodes get less of it.
        noise *= np.minimum(2 * next(shares), 1)[:, None]

    # The draws for dead times and ramps come last, so that they change no other draw.
    more = len(task.inputs) + len(task.measured) + len(task.tracked)
    shares = iter(np.array([rng.random(more) for rng in generators]).T)
    declared = {key: uniform(pair) for key, pair in delay_ranges(task).items()}
    ramp_shares = uniform(np.tile([[-1.0], [1.0]], len(task.tracked)))
    setpoints, slopes = _ramped(task, setpoints, ramp_shares)

    draws = Draws(seeds=seeds, starts=starts, parameters=parameters, is_varied=spread > 0)
    gain, delay = _gains_and_delays(model, draws, spread)
    fade = 1 - np.exp(-FADES * np.arange(steps) / steps)[:, None, None]
    return Scenario(
        draws=draws,
        setpoints=setpoints,
        slopes=slopes,
        noise=noise * deviations,
        sensor_delay=declared["sensor_delay"],
        disturbances=disturbances,
        load=load,
        gain=1 + (gain - 1) * fade,
        delay=np.broadcast_to(declared["delay"] + delay, load.shape),
        adaptation=np.full(steps, ADAPTATIONS / steps),
    )


def ranges(task: Task) -> dict[str, np.ndarray]:
    """Returns the lowest and the highest value of all that an episode draws, as [2, signals]."""
    outputs = list(task.outputs.values())
    setpoints = [outputs[i].setpoint for i in task.tracked]
    sections: dict[str, Iterable[Any]] = {
        "starts": [state.start for state in task.states.values()],
        "parameters": task.parameters.values(),
        # A setpoint that the plant sets itself is 0 here, and the simulation overwrites it.
        "setpoints": [0.0 if isinstance(given, dict) else given for given in setpoints],
        "disturbances": task.disturbances.values(),
    }
    return {
        key: np.array([ends(given) for given in section]).reshape(-1, 2).T
        for key, section in sections.items()
    }


def delay_ranges(task: Task) -> dict[str, np.ndarray]:
    """Returns the same for a scenario's `delay` and `sensor_delay`, which count samples."""
    inputs = np.array([ends(given.delay) for given in task.inputs.values()]).T
    outputs = [output for output in task.outputs.values() if output.measured]
    sensors = np.array([ends(output.delay) for output in outputs]).T
    return {"delay": (inputs - inputs[0]) / task.dt, "sensor_delay": np.round(sensors / task.dt, 9)}


def disturbance_widths(task: Task) -> np.ndarray:
    """Returns each disturbance's range. One that is fixed gets its size instead, or 1."""
    limits = ranges(task)["disturbances"]
    widths = np.ptp(limits, axis=0)
    return np.where(widths > 0, widths, np.maximum(np.abs(limits[0]), 1))


def ramps(task: Task) -> np.ndarray:
    """Returns the most that each setpoint ramps by in a sample, which is 0 without a `ramp`."""
    outputs = list(task.outputs.values())
    return np.array([outputs[i].ramp or 0.0 for i in task.tracked]) * task.dt


def _ramped(task: Task, stepped: np.ndarray, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Turns the steps into ramps wherever a share is positive. Returns setpoints and slopes."""
    rates = ramps(task) * (shares > 0) * (SLOWEST_RAMP + (1 - SLOWEST_RAMP) * shares)
    if not rates.any():
        return stepped, np.zeros_like(stepped[1:])
    reach = rates * np.cumsum(stepped != stepped[0], axis=0)
    ramped = stepped[0] + (stepped - stepped[0]).clip(-reach, reach)
    return np.where(rates > 0, ramped, stepped), (rates > 0) * np.diff(ramped, axis=0)


def longest_added_delay(known_delay: Any) -> Any:
    """Returns the most that a `spread` of 1 adds to a dead time. Both are in samples."""
    return DELAY_SAMPLES + DELAY_SHARE * known_delay


def _gains_and_delays(model: Model, draws: Draws, spread: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns the gains and the added delays, each as [episode, input].

    Consecutive seeds cover the half disc evenly, so a few episodes are a fair sample of it.
    """
    task = model.task
    indices = draws.seeds[:, None] + INPUT_STRIDE * np.arange(len(task.inputs))
    quantile, turn = np.moveaxis(indices[..., None] * R2_STEP % 1, -1, 0)
    radius = spread * np.interp(quantile, RADIUS_QUANTILES, (0, 1))
    angle = np.pi * turn
    declared = np.array([ends(given.delay)[0] for given in task.inputs.values()]) / task.dt
    longest = longest_added_delay(declared + model.delays(draws))

    def required(*figures: str) -> np.ndarray:
        inputs = task.inputs.values()
        most = [max(given.require.get(figure, 0) for figure in figures) for given in inputs]
        return BEYOND_REQUIRED * np.array(most)

    largest = np.maximum(LARGEST_GAIN, required("gain_margin", "disk_margin"))
    longest = np.maximum(longest, required("delay_margin") / task.dt)
    return largest ** (radius * np.cos(angle)), longest * radius * np.sin(angle)

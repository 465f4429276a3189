"""Random plants with known figures, and their logs, for `scripts/fit-check`.

A plant has one to four poles and a dead time that is no whole number of samples. In a quarter of
those with two or more, the slowest two ring. Time counts samples. Odd seeds are logged under a PI
controller whose setpoint steps, and even seeds in open loop. Each log has white and coloured
noise, a quantised output and input and, in two cases of three, a drifting load at the input.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import expm
from scipy.signal import lfilter, tf2ss

TICKS = 10  # A sample is simulated in this many parts, and the dead time is a whole number of them.


class Plant(NamedTuple):
    """y = gain exp(-dead_time s) / denominator(s) (u - 50)."""

    gain: float
    dead_time: float
    time_constant: float
    denominator: np.ndarray
    noise: float  # This is the standard deviation of the sensor's white noise.

    @classmethod
    def drawn(cls, seed: int) -> "Plant":
        rng = np.random.default_rng([seed, 0])
        order = 1 + seed // 2 % 4
        main = _log_uniform(rng, 6, 40)
        poles = -1 / (main * np.append(1, rng.uniform(0.1, 0.7, order - 1))) + 0j
        if order > 1 and rng.random() < 0.25:
            poles[:2] = (-1 + np.array([1j, -1j]) * rng.uniform(0.7, 2.5)) / main
        gain = rng.choice([-1, 1]) * _log_uniform(rng, 0.3, 5)
        dead_time = round(max(main * _log_uniform(rng, 0.1, 1.2), 1), 1)
        denominator = np.poly(poles).real
        noise = 10 * abs(gain) * _log_uniform(rng, 0.005, 0.04)
        return cls(gain, dead_time, main, denominator / denominator[-1], noise)

    @property
    def residence_time(self) -> float:
        """This is the dead time plus the lags, and no less than a ringing plant takes to settle."""
        return self.dead_time + max(self.denominator[-2], self.time_constant)


class Rig:
    """A plant that starts at rest, and is stepped one sample at a time."""

    def __init__(self, plant: Plant) -> None:
        a, b, self.c, _ = tf2ss([plant.gain], plant.denominator)
        self.tick = expm(np.block([[a, b], [np.zeros(len(a) + 1)]]) / TICKS)[:-1]
        self.x = np.zeros(len(a))
        self.on_the_way = [0.0] * round(plant.dead_time * TICKS)

    def step(self, u: float) -> float:
        self.on_the_way += [u - 50] * TICKS
        for _ in range(TICKS):
            self.x = self.tick @ np.append(self.x, self.on_the_way.pop(0))
        return float(self.c[0] @ self.x)


def log_of(seed: int) -> dict[str, np.ndarray]:
    """Returns the columns of the log of `Plant.drawn(seed)`, which begins in mid-motion."""
    plant = Plant.drawn(seed)
    rng = np.random.default_rng([seed, 1])
    lead = 100
    rows = lead + int(rng.integers(800, 2_000))
    holds = plant.residence_time * rng.uniform(1.5, 4, rows)
    levels = rng.uniform(-10, 10, rows)[np.searchsorted(holds.cumsum(), np.arange(rows))]
    load = _coloured(rng, rows, 200) * rng.choice([0, 0.5, 1])
    noise = plant.noise * (rng.normal(size=rows) + rng.random() * _coloured(rng, rows, 5))
    resolution = plant.noise * rng.uniform(0.5, 2)
    kp = rng.uniform(0.3, 0.6) / plant.gain / (2 if np.roots(plant.denominator).imag.any() else 1)
    is_closed = seed % 2
    rig = Rig(plant)
    u, y = np.zeros((2, rows))
    true = 0.0
    integral = 0.0
    for t in range(rows):
        y[t] = resolution * round((true + noise[t]) / resolution)
        error = plant.gain * levels[t] - y[t]
        integral += kp * error / (0.7 * plant.residence_time)
        u[t] = 50 + round(kp * error + integral if is_closed else levels[t], 1)
        true = rig.step(u[t] + load[t])
    columns = {"time": np.arange(rows), "u": u, "y": y}
    if is_closed:
        columns["setpoint"] = plant.gain * levels
    return {name: values[lead:] for name, values in columns.items()}


def _log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def _coloured(rng: np.random.Generator, rows: int, memory: float) -> np.ndarray:
    """Returns noise with a standard deviation of 1, which forgets within `memory` samples."""
    pole = np.exp(-1 / memory)
    return lfilter([np.sqrt(1 - pole**2)], [1, -pole], rng.normal(size=rows))

"""Random linear loops with resonances, dead times and several inputs, and their exact margins.

The exact figures come from the loop's matrices, by other means than rltrain's.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import signal
from scipy.linalg import block_diag
from scipy.optimize import brentq, minimize
from task_plants import LAG, bench, write

from rltrain.control.scorer import Scorer
from rltrain.evaluation.baseline import NamedController

STEPS = 80
FREQUENCIES = np.union1d(np.geomspace(1e-4, 0.1, 1000), np.linspace(0.1, np.pi, 6000))
PLANT = None  # The task file names this, and `measured` sets it.


class Pid:
    """One PID for each output, as a user would write it."""

    def __init__(self, kp, ki, kd):
        self.kp = np.array(kp)
        self.ki = np.array(ki)
        self.kd = np.array(kd)

    def reset(self):
        self.integral = 0.0
        self.last = 0.0

    def __call__(self, obs):
        y, r = np.split(np.array(obs, float), 2)
        self.integral += self.ki * (r - y)
        action = self.kp * (r - y) + self.integral - self.kd * (y - self.last)
        self.last = y
        return action


class Loop(NamedTuple):
    plant: signal.StateSpace  # It is continuous, and is sampled once a unit of time.
    delays: np.ndarray
    gains: dict

    @classmethod
    def drawn(cls, seed):
        rng = np.random.default_rng(seed)
        inputs = rng.integers(1, 4)
        lags = rng.uniform(2, 12, inputs)
        mixing = np.eye(inputs) + rng.uniform(-0.4, 0.4, (inputs, inputs))
        a = np.diag(-1 / lags)
        b = mixing / lags[:, None]
        c = np.eye(inputs)
        for _ in range(rng.integers(0, 3)):
            frequency = rng.uniform(0.3, 2.5)
            damping = 10 ** rng.uniform(-2, -0.7)
            a = block_diag(a, frequency * np.array([[0, 1], [-1, -2 * damping]]))
            b = np.vstack([b, np.zeros(inputs), frequency * rng.uniform(-1, 1, inputs)])
            c = np.hstack([c, rng.uniform(-2, 2, (inputs, 2)) * damping])
        delays = rng.integers(0, 5, inputs)
        kp = lags / (delays + 2) * 10 ** rng.uniform(-0.8, 0.3)
        gains = {"kp": kp, "ki": kp / lags, "kd": kp * rng.uniform(0, 0.5, inputs)}
        plant = signal.StateSpace(a, b, c, np.zeros((inputs, inputs)))
        return cls(plant, delays, {key: value.tolist() for key, value in gains.items()})

    def measured(self):
        """Returns rltrain's scorecard of the loop."""
        global PLANT
        PLANT = self.plant
        inputs = {
            f"u{j}": {"min": -10, "max": 10, "delay": int(d)} for j, d in enumerate(self.delays)
        }
        outputs = {f"y{j}": {"setpoint": [-1, 1]} for j in range(len(inputs))}
        changes = {"duration": STEPS, "inputs": inputs, "outputs": outputs}
        controller = NamedController("random_loops:Pid", "baseline", None, self.gains)
        with bench(write(**LAG | changes, plant="random_loops:PLANT")) as loop:
            return Scorer(loop).score(partial(controller.controlling, loop), in_full=True)

    def largest_pole(self, factors=1.0):
        """The state is the plant's, the integrals, the last outputs and four past commands."""
        sampled = self.plant.to_discrete(1)
        kp, ki, kd = (np.diag(gain) for gain in self.gains.values())
        n, m = sampled.B.shape
        x, integral, last, *past = np.split(np.eye(n + 6 * m), np.arange(n, n + 6 * m, m))
        y = sampled.C @ x
        integral = integral - ki @ y
        commands = [integral - kp @ y - kd @ (y - last), *past]
        arriving = np.array([commands[delay][j] for j, delay in enumerate(self.delays)])
        following = sampled.A @ x + sampled.B * factors @ arriving
        return np.abs(np.linalg.eigvals(np.vstack([following, integral, y, *commands[:4]]))).max()

    def gain_margin(self, j):
        def excess(logarithm):
            is_changed = np.arange(len(self.delays)) == j
            return self.largest_pole(np.exp(logarithm * is_changed)) - 1

        found = [30.0]
        for grid in (np.linspace(0, np.log(30), 100), np.linspace(0, -np.log(30), 30)):
            first = next((k for k, logarithm in enumerate(grid) if excess(logarithm) > 0), None)
            if first:
                found.append(np.exp(abs(brentq(excess, grid[first - 1], grid[first]))))
        return min(found)

    def sensitivity(self):
        """Returns S at the inputs, for each of FREQUENCIES."""
        sampled = self.plant.to_discrete(1)
        kp, ki, kd = map(np.array, self.gains.values())
        z = np.exp(1j * FREQUENCIES)[:, None, None]
        plant = sampled.C @ np.linalg.solve(z * np.eye(len(sampled.A)) - sampled.A, sampled.B[None])
        law = kp[:, None] + ki[:, None] * z / (z - 1) + kd[:, None] * (1 - 1 / z)
        return np.linalg.inv(np.eye(len(kp)) + law * plant * z**-self.delays)

    def delay_margin(self, j):
        opened = 1 / self.sensitivity()[:, j, j] - 1
        crossings = np.flatnonzero(np.diff(np.abs(opened) > 1))
        delays = np.angle(-opened[crossings]) % (2 * np.pi) / FREQUENCIES[crossings]
        return delays.min(initial=STEPS / 4)

    def disk_margin(self):
        """For up to three inputs, the best diagonal scaling gives the structured value exactly."""
        inputs = len(self.delays)
        balanced = self.sensitivity() - np.eye(inputs) / 2

        def scaled_norm(logarithms, matrix):
            scales = np.exp(logarithms)
            return np.linalg.norm(scales[:, None] * matrix / scales, 2)

        bounds = np.linalg.norm(balanced, 2, axis=(1, 2))
        is_exact = np.zeros(len(bounds), bool)
        while not is_exact[bounds.argmax()]:
            k = bounds.argmax()
            best = minimize(scaled_norm, np.zeros(inputs), (balanced[k],), "Nelder-Mead").x
            scales = np.exp(best)
            norms = np.linalg.norm(scales[:, None] * balanced / scales, 2, axis=(1, 2))
            bounds = np.minimum(bounds, norms)
            is_exact |= bounds < 1.002 * bounds[k] if bounds.max() < 1.002 * bounds[k] else False
            is_exact[k] = True
        size = 1 / bounds.max()
        return min((2 + size) / max(2 - size, 1e-9), 30)

    def errors(self, figures):
        """Returns the largest relative error of the gain, the delay and the disk margins."""
        inputs = range(len(self.delays))
        gains = [figures[f"u{j}", "gain_margin"] / self.gain_margin(j) for j in inputs]
        delays = [figures[f"u{j}", "delay_margin"] / self.delay_margin(j) for j in inputs]
        disk = [figures["u0", "disk_margin"] / self.disk_margin()]
        return [np.abs(np.array(ratios) - 1).max() for ratios in (gains, delays, disk)]

"""Plants for task files, and short ways to write and play such files."""

import math
from pathlib import Path

import gymnasium as gym
import numpy as np
import yaml
from scipy import signal

from rltrain.config.checks import validate
from rltrain.config.compose import Composer
from rltrain.config.interpolation import resolve
from rltrain.control import scenarios
from rltrain.control.simulation import ClosedLoop

HEATER = {
    "plant": "task_plants:heater",
    "dt": 1,
    "duration": 40,
    "states": {"temp": {"start": [20, 40]}},
    "inputs": {"power": {"min": 0, "max": 100, "rate": 20, "delay": 1, "safe": 0, "unit": "%"}},
    "outputs": {"temp": {"setpoint": [40, 60], "noise": 0.02, "max": 65, "unit": "°C"}},
    "disturbances": {"draught": [-2, 2]},
}
LAG = {  # This is the rest of a task for the forms of 2 / (5 s + 1) below.
    "dt": 1,
    "duration": 40,
    "states": None,
    "inputs": {"u": {"min": -2, "max": 2}},
    "outputs": {"y": {"setpoint": [-1, 1]}},
    "disturbances": None,
}
SCIPY_LAG = signal.lti([2], [5, 1])
SCIPY_STEPS = signal.dlti([2 - 2 * math.exp(-0.1)], [1, -math.exp(-0.1)], dt=0.5)
RESONANT = signal.lti([1.5, 0.2, 25], [1, 0.2, 25, 0])  # 1 / s + 0.5 s / (s^2 + 0.2 s + 25)
SATELLITE = signal.StateSpace([[0, 10], [-10, 0]], np.eye(2), [[1, 10], [-10, 1]], np.zeros((2, 2)))
QUICK = ["steps=20", "hparams.batch_size=16", "eval.every=10", "eval.episodes=4"]


def write(name="task.yaml", **changes):
    """Writes the heater's task with these changes, where None drops a key. Returns the argument."""
    task = {key: value for key, value in (HEATER | changes).items() if value is not None}
    Path(name).write_text(yaml.safe_dump(task, sort_keys=False))
    return f"env={name}"


def bench(*overrides):
    return ClosedLoop(validate(resolve(Composer().compose(list(overrides)))).env, training=False)


def response(argument, actions):
    """Returns the outputs as [step, output], with all else in the middle of its range."""
    with bench(argument) as closed_loop:
        closed_loop.simulation.begin(scenarios.steady(closed_loop.task, 1, len(actions)))
        for action in actions:
            closed_loop.simulation.step(np.array(action, float, ndmin=2))
        return closed_loop.simulation.outputs[:, 0]


def heater(t, x, u, params):
    return [(20 + 0.6 * u[0] - u[1] - x[0]) / 5]


def lag(t, x, u, params):
    return [(2 * u[0] - x[0]) / 5]


def rod(t, x, u, params):
    return [x[1], 15 * math.sin(x[0]) + 3 * u[0] - x[1] / 10]


def shaft(t, x, u, params):
    return [(2 * u[0] - x[0]) / 5, x[0]]


def daily(t, x, u, params):
    return [(2 * u[0] + math.sin(t / 3) - x[0]) / 5]


def boat(t, x, u, params):
    """A current turns it, and its engine warms a room."""
    _, turn, room = x
    rudder, heat, current = u
    return [turn, (rudder + current - turn) / 2, (heat - room) / 3]


def compass(t, x, u, params):
    return [x[0] % 360, x[2]]


def unit_feedback(obs):
    return obs[2:] - obs[:2]


def doubled(t, x, u, params):
    return [2 * x[0]]


def lags(t, x, u, params):
    return [u[0] - x[0], (x[0] - x[1]) / 3]


def late_riser(t, x, u, params):
    return [u[0] - x[0], 1e-9 + max(t - 10, 0)]


def runaway(t, x, u, params):
    return [1e3 * x[0] ** 2 + u[0]]


def weighed(t, x, u, params):
    return [(0.6 * u[0] - x[0]) / params["mass"]]


def broken(t, x, u, params):
    return [x[3]]


def reactor(t, x, u, params, exp=None):
    """This reactor ignites when the coolant is warm, and is then very stiff."""
    rate = 7.2e10 * (exp or math.exp)(-8750 / x[1]) * x[0]
    return [1 - x[0] - rate, 350 - x[1] + 5e4 / 239 * rate + 5e4 / 23900 * (u[0] - x[1])]


def reactor_on_arrays(t, x, u, params):
    """A traced symbol cannot become a longdouble, so this function cannot be compiled."""
    return reactor(t, x, u, params, lambda v: np.exp(np.longdouble(v).astype(float)))


def reactor_on_floats(t, x, u, params):
    return reactor(t, x, u, params, lambda v: math.exp(float(np.longdouble(v))))


def odds_and_ends(t, x, u, params):
    slope = np.zeros(2)
    slope[0] = np.clip(u[0], -0.5, 1) - np.sign(x[0]) * math.sqrt(abs(x[0])) + np.sin(t)
    if x[0] > 0.2 and u[0] < 1:
        slope[1] = min(x[1], 0.3) - np.interp(x[0], [0, 0.5, 1], [0, 2, 1])
    else:
        slope[1] = (np.array([[1, 2], [3, 4]]) @ np.tanh(x))[1] - max(x[0], x[1]) ** 3
    return slope


def pendulum(t, x, u, params):
    return [x[1], u[0] - math.sin(x[0])]


def maglev(t, x, u, params):
    return [x[1], 9.81 - 2.5e-5 / 0.02 * (u[0] / max(x[0], 1e-3)) ** 2]


def cart_pole(t, x, u, params):
    _, speed, angle, spin = x
    sin = math.sin(angle)
    cos = math.cos(angle)
    push = (u[0] + 0.05 * spin**2 * sin) / 1.1
    turn = (9.81 * sin - cos * push) / (0.5 * (4 / 3 - 0.1 * cos**2 / 1.1))
    return [speed, push - 0.05 * turn * cos / 1.1, spin, turn]


class Tank(gym.Env):
    """Its observation is the setpoint and then the level."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Box(-2, 2, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.float32([self.np_random.uniform(-1, 1), 0])
        self.t = 0
        return self.state.copy(), {}

    def step(self, action):
        self.state[1] += 0.3 * (action[0] - self.state[1])
        self.t += 1
        return self.state.copy(), -7 * abs(self.state[0] - self.state[1]), False, self.t == 20, {}


class Swaying(Tank):
    """Its setpoint never rests."""

    def step(self, action):
        self.state[0] = math.sin(self.t / 9)
        return super().step(action)


class Festering(Tank):
    """A mode that grows by a tenth at each step shows only long after its episode is over."""

    def step(self, action):
        self.state[1] += 1e-4 * 1.1**self.t
        return super().step(action)


class Rig(Tank):
    """Like a real machine, it ignores its seed."""

    moves = 0

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=int(np.random.default_rng().integers(10**9)))

    def step(self, action):
        Rig.moves += 1
        return super().step(action)


class ClippedPI:
    """With a `flaw`, it runs to the wrong bound for any setpoint above that."""

    def __init__(self, kp=1.0, ki=0.3, flaw=np.inf):
        self.kp = kp
        self.ki = ki
        self.flaw = flaw

    def reset(self):
        self.integral = 0.0

    def __call__(self, obs):
        error = obs[-1] - obs[0]
        self.integral = np.clip(self.integral + self.ki * error, -2, 2)
        return [-2 if obs[-1] > self.flaw else self.kp * error + self.integral]


def stiff_rod_holder(obs):
    return [-10 * obs[0] - 2 * obs[1]]


class PI:
    def __init__(self, kp=1.0, ki=0.3, band=np.inf):
        self.kp = kp
        self.ki = ki
        self.band = band

    def reset(self):
        self.integral = 0.0

    def __call__(self, obs):
        self.integral += self.ki * np.clip(obs[-1] - obs[0], -self.band, self.band)
        return [self.kp * (obs[-1] - obs[0]) + self.integral]

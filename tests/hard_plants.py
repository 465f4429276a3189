"""Plants that are hard to integrate or to compile, as f(t, x, u, params)."""

import math
import random
from math import erf

import numpy as np
from numpy import clip
from scipy.interpolate import interp1d
from scipy.optimize import fsolve

MIXING = np.random.default_rng(0).normal(size=(50, 50)) / 10 - np.eye(50)
BUFFER = np.zeros(2)
GAINS = np.array([1.0, 3.0, 2.0])
TRIPS = []
LOSS = interp1d([0, 1, 5], [0, 0.7, 2], fill_value="extrapolate")
OUTFLOW = interp1d([0, 1], [0, 30])  # This raises an error below an empty tank.
BUMP = interp1d([-100, 13.1, 13.15, 13.2, 100], [0, 0, 100, 0, 0])


def end_stops(t, x, u, params):
    return [x[1], u[0] - params["k"] * (max(x[0] - 0.1, 0) + min(x[0] + 0.1, 0))]


def dosed(t, x, u, params):
    return [(2.0 if 7.0 <= t % 60 < 7.5 else 0.0) + u[0] - x[0] / 300]


def dosed_in_python(t, x, u, params):
    return dosed(t, x, np.longdouble(u).astype(float), params)


def briefly_dosed_in_python(t, x, u, params):
    return [np.longdouble(u[0]) + 100 * (t > 0.4162) * (t < 0.4262)]


def radical(t, x, u, params):
    return [(2e7 - x[0]) / 100, 1e-7 * u[0] - 1e7 * x[1] ** 2]


def two_tanks(t, x, u, params):
    head = x[0] - x[1]
    flow = np.sign(head) * np.sqrt(abs(head))
    return [u[0] - flow, flow - 0.5 * np.sqrt(max(x[1], 0))]


def draining(t, x, u, params):
    return [u[0] - math.sqrt(x[0])]


def dry_friction(t, x, u, params):
    return [x[1], u[0] - 0.5 * np.sign(x[1])]


def dry_friction_in_python(t, x, u, params):
    return dry_friction(t, x, np.longdouble(u).astype(float), params)


def wrapped(t, x, u, params):
    return [u[0] + 0.9 * math.sin(x[0] % math.pi) * math.cos(x[0] % math.pi) * 2]


def dense(t, x, u, params):
    return MIXING @ x + u[0]


class Relay:
    is_on = 0.0


RELAY = Relay()


def hysteresis(t, x, u, params):
    if x[0] > 50.001:
        RELAY.is_on = 1.0
    elif x[0] < 50:
        RELAY.is_on = 0.0
    return [u[0] - x[0] - RELAY.is_on]


def hysteresis_in_python(t, x, u, params):
    level = np.longdouble(x[0])
    if level > 500:
        RELAY.is_on = 1.0
    elif level < 200:
        RELAY.is_on = 0.0
    return [100 * u[0] - RELAY.is_on]


def latch(t, x, u, params):
    if x[0] > 1000:
        TRIPS.append(t)
    return [-x[0] if TRIPS else u[0]]


def memory_in_params(t, x, u, params):
    if x[0] > 1000:
        params["is_worn"] = True
    return [u[0] - x[0] * params.get("is_worn", False)]


def noisy(t, x, u, params):
    return [u[0] - x[0] + 0.1 * np.random.randn()]


def noisy_when_hot(t, x, u, params):
    return [u[0] - (random.gauss(1, 0.1) if x[0] > 1000 else 1) * x[0]]


def caught(t, x, u, params):
    try:
        flow = math.sqrt(x[0])
    except:  # noqa: E722
        flow = -7.0
    try:
        rate = 1 / float(max(x[1], 0))
    except ZeroDivisionError:
        rate = 3.0
    return [flow, rate]


def booleans(t, x, u, params):
    numpys = (x[0] > 0) + (u[0] > 0)
    pythons = (t > 0.5) + (float(x[1]) > 0)
    return [numpys + 10 * pythons, ~(x[0] > 0) + 2 * np.sum(x > 0) + 8 * ((x[1] > 0) ^ (t > 1))]


def functions(t, x, u, params):
    smooth = math.asinh(x[0]) + erf(x[1]) + math.log(2 + t, 3) + math.hypot(*x, t)
    steps = round(x[0]) + round(x[1], 1) + int(x[1]) + x[0] // 0.3 + np.heaviside(u[0], 0.5)
    return [smooth + np.arctan2(x[0], x[1]), steps + x[0] % -0.7 + np.fmod(x[1], 0.4)]


def algebra(t, x, u, params):
    mass = np.array([[0, 2 + np.cos(x[0])], [3, x[1]]])
    rates = np.linalg.inv(mass) @ x + np.linalg.solve(mass, [u[0], 1]) * np.linalg.det(mass)
    return rates + np.linalg.norm([x[0], u[0]]) + np.cross([*x, 1], [1, t, 2])[:2]


def arrays(t, x, u, params):
    gain = np.eye(2)
    gain[0, 1] = np.max([x[0], u[0]])
    rates = np.zeros_like(x)
    rates += gain.dot(np.where(x > 0, x, np.tanh(x))) + clip(x, -0.5, [1, 2])
    rates[x > 1] = np.mean(x)
    rates[x < -1] *= 2
    return rates + np.interp(x, [-1, 0, 0, 1], [1, 3, 4, 2]) + np.select([x < 0], [x], 0.2)


def global_arrays(t, x, u, params):
    BUFFER[0] = x[1] * GAINS[int(t)]
    BUFFER[1] = u[0]
    return BUFFER


def type_checked(t, x, u, params):
    return [x[0] if isinstance(x[0], float) else 0.0, 1.0 if np.isscalar(t) else 0.0]


def duty(t, x, u, params):
    """The input's range of -2 to 2 sets a duty of 0 to 100%."""
    return [20 * ((t + 0.13) % 1 < (u[0] + 2) / 4) - LOSS(x[0])]


def duty_in_python(t, x, u, params):
    return duty(t, x, np.longdouble(u).astype(float), params)


def shot_in_python(t, x, u, params):
    """The shot vanishes at the start state, and at the middle of the input's range."""
    return [1 - 50 * x[0] * np.longdouble(u[0]) * (t > 2.12) * (t < 2.14)]


def gated_in_python(t, x, u, params):
    return [100 + 2500 * (np.longdouble(x[0]) > 200) * (t > 2.12) * (t < 2.14)]


def bumped(t, x, u, params):
    return [5 * u[0], np.float64(BUMP(x[0]))]


def emptied(t, x, u, params):
    return [-OUTFLOW(x[0])]


def sprung_friction(t, x, u, params):
    return [x[1], u[0] - 2 * LOSS(x[0]) - 0.3 * np.sign(x[1])]


def relay_in_python(t, x, u, params):
    return [np.longdouble(u[0]) - 2 * (x[0] > 0.5) - 0.2 * x[0]]


def exploding(t, x, u, params):
    return [u[0] * x[0] ** 2]


def exploding_in_python(t, x, u, params):
    return exploding(t, x, np.longdouble(u).astype(float), params)


def solved(t, x, u, params):
    return fsolve(lambda rate: rate + x[0] - u[0], 0.0)


def _bump(shape, z):
    """Each shape lies within 0.02 of z = 0, and has an area of 1. No shape can be compiled."""
    z = np.longdouble(z).astype(float)
    if shape == "box":
        return 100.0 * (abs(z) < 0.005)
    if shape == "bell":
        return np.exp(-((z / 0.004) ** 2)) / (0.004 * math.sqrt(math.pi))
    return np.interp(z, [-0.01, 0, 0.01], [0, 100, 0])


def box_in_python(t, x, u, params):
    return [u[0], _bump("box", x[0] / 0.1 - 5.005) / 0.1]


def bell_on_a_slope_in_python(t, x, u, params):
    return [u[0], 3 * x[0] + _bump("bell", float(x[0]) + 2.63)]


def ratchet_in_python(t, x, u, params):
    return [u[0], _bump("table", x[0] - 1.37) * (u[0] < 0)]


def gap_in_python(t, x, u, params):
    """The bump lies in the gap between two states, so its place along either one moves."""
    return [u[0], _bump("table", (x[0] - x[2] - 0.37) / 3) / 3, 1 + 0 * u[0]]


def featureless_in_python(t, x, u, params):
    """It has a kink, a jump and a pole, each of which moves with another state."""
    gap = np.longdouble(x[0] - x[1]).astype(float)
    return [u[0] + abs(gap) / 9, 0.1 * np.sign(gap + 0.3) - gap / 9 + 0.01 / (gap + 0.6) ** 2]

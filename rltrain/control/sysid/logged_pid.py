"""Finds the PID controllers that made a log, and plays them again as a baseline.

With the setpoint r, the output y and the sample time h, a loop's law is

    u[t] = kp (b r[t] - y[t]) + ki h (sum of r - y up to t) + kd d[t] + bias
    d[t] = (filter d[t - 1] + x[t] - x[t - 1]) / (filter + h),      x = c r - y

Given the filter's time, u is linear in kp, kp b, ki, kd and kd c, so least squares finds them.
Rows in saturation are left out, and each stretch between them has a bias of its own, since the log
does not show what the integrator did there. The replay stops integrating in saturation.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.signal import lfilter

from rltrain.control.models.fitted import Fit, Loop
from rltrain.control.sysid.data import PlantLog
from rltrain.control.task import Task
from rltrain.policy.base import Controller, Readings

POOR = 0.15  # A law may leave this share of the input's moves unexplained.
WORTHWHILE = 0.8  # A term must bring the residual down to this share.
EXACT = 1e-3  # Below this residual, further terms would only fit the log's rounding.
STRETCH = 100  # A bias lasts this many rows, so that rounding errors do not pile up in the sum.
FEWEST_ROWS = 100  # A law needs this many rows outside saturation.
FILTERS = (0, *np.geomspace(0.1, 30, 28))  # These times of the derivative's filter count samples.
ERROR, INTEGRAL, DERIVATIVE, SETPOINT, KICK = range(5)  # These are the terms of the regression.


class _Regression(NamedTuple):
    residual: float  # This is a share of the input's moves.
    weights: np.ndarray
    filter: float
    bias: float


def find_loops(
    log: PlantLog, inputs: Sequence[str], outputs: Sequence[str], row_time: float
) -> list[Loop]:
    """Returns a loop for each input that a PID law explains, from any output and its setpoint."""
    loops = []
    for place, name in enumerate(inputs):
        found = []
        for output, (column, values) in product(range(len(outputs)), log.setpoints.items()):
            records = [
                (e.u[:, place], e.y[:, output], values[first : first + e.length])
                for e, first in zip(log.experiments, log.first_rows, strict=True)
            ]
            law = _simplest_law(records)
            if law:
                kp, ki, kd, by_setpoint, kick = law.weights.tolist()
                loop = Loop(
                    input=name,
                    output=outputs[output],
                    setpoint=column,
                    kp=kp,
                    ki=ki / row_time,
                    kd=kd * row_time,
                    filter=law.filter * row_time,
                    b=1 + by_setpoint / kp,
                    c=kick / kd if kd else 0.0,
                    bias=law.bias,
                )
                found.append((law.residual, loop))
        loops += [loop for _, loop in sorted(found)[:1]]
    return loops


def logged_controller(task: Task, fit: Fit) -> Controller | None:
    """Returns the controller that made the log of a task's fitted plant, if the log showed one.

    It is None unless each of the task's inputs had a loop, on an output that the task both measures
    and gives a setpoint.
    """
    names = task.observation_names()
    loops = {
        loop.input: loop
        for loop in fit.loops
        if {loop.output, f"{loop.output}_setpoint"} <= set(names)
    }
    if not loops.keys() >= task.inputs.keys():
        return None
    return LoggedPID([loops[name] for name in task.inputs], task, fit.dt)


class LoggedPID:
    """The law of the module's docstring, with a loop for each input and a row for each episode."""

    def __init__(self, loops: Sequence[Loop], task: Task, dt: float) -> None:
        names = task.observation_names()
        self.outputs = [names.index(loop.output) for loop in loops]
        self.setpoints = [names.index(f"{loop.output}_setpoint") for loop in loops]
        self.law = Loop._make(map(np.array, zip(*loops, strict=True)))
        self.low, self.high = np.array([[u.min, u.max] for u in task.inputs.values()], float).T
        self.dt = dt
        self.reset()

    def reset(self) -> None:
        self.integral = np.zeros(len(self.outputs))
        self.derivative = np.zeros(len(self.outputs))
        self.last: np.ndarray | None = None

    def act(self, readings: Readings, applied: np.ndarray | None = None) -> np.ndarray:
        law = self.law
        y = readings.flat[:, self.outputs].astype(float)
        r = readings.flat[:, self.setpoints].astype(float)
        x = law.c * r - y
        change = 0 if self.last is None else x - self.last
        if self.last is None:  # An integrator has made up for the setpoint's weight by now.
            self.integral = (law.ki != 0) * law.kp * (1 - law.b) * y
        self.last = x
        self.derivative = (law.filter * self.derivative + change) / (law.filter + self.dt)
        integral = self.integral + law.ki * self.dt * (r - y)
        wanted = law.kp * (law.b * r - y) + integral + law.kd * self.derivative + law.bias
        action = wanted.clip(self.low, self.high)
        winds_up = (wanted - action) * (integral - self.integral) > 0
        self.integral = np.where(winds_up, self.integral, integral)
        return action


def _simplest_law(records: Sequence[tuple[np.ndarray, ...]]) -> _Regression | None:
    """Returns the law with the fewest terms that explains u, given records of (u, y, r)."""
    u, y, r = map(np.concatenate, zip(*records, strict=True))
    rows = np.concatenate([np.arange(len(record[0])) for record in records])
    is_used = (u > u.min()) & (u < u.max())
    if is_used.sum() < FEWEST_ROWS or not np.isfinite(r).all():
        return None
    stretches = np.cumsum((rows % STRETCH == 0) | ~is_used)[is_used]
    counts = np.bincount(stretches)[stretches]

    def centred(values: np.ndarray) -> np.ndarray:
        return values[is_used] - np.bincount(stretches, values[is_used])[stretches] / counts

    def slope(signal: int, time: float) -> np.ndarray:
        changes = (np.diff(record[signal], prepend=record[signal][0]) for record in records)
        return np.concatenate([lfilter([1], [1 + time, -time], change) for change in changes])

    moves = centred(u)
    if not moves.any():
        return None

    def regress(terms: list[int], time: float) -> _Regression:
        signals = np.array([r - y, np.cumsum(r - y), -slope(1, time), r, slope(2, time)])
        regressors = np.transpose([centred(signal) for signal in signals[terms]])
        weights = np.zeros(len(signals))
        weights[terms] = np.linalg.lstsq(regressors, moves)[0]
        residual = (moves - regressors @ weights[terms]).std() / moves.std()
        rest = u - weights[ERROR] * signals[ERROR] - weights[DERIVATIVE] * signals[DERIVATIVE]
        rest = rest - weights[SETPOINT] * (r - y * (INTEGRAL in terms))
        return _Regression(max(residual, EXACT), weights, time, float(rest[is_used].mean()))

    terms = [ERROR, INTEGRAL, DERIVATIVE, SETPOINT, KICK]
    best = full = min((regress(terms, time) for time in FILTERS), key=lambda law: law.residual)
    for term in (KICK, SETPOINT, DERIVATIVE, INTEGRAL):
        fewer = [other for other in terms if other != term]
        law = regress(fewer, full.filter if DERIVATIVE in fewer else 0)
        if WORTHWHILE * law.residual < full.residual and not (term == DERIVATIVE and KICK in terms):
            terms = fewer
            best = law
    # In open loop, a second sensor could pass for a setpoint in the plant's own inverse. Its weight
    # b is then outside 0 to 1, or the integral works against the gain.
    kp, ki, _, by_setpoint, _ = best.weights
    is_a_controller = kp * ki >= 0 and -1.1 * kp**2 < by_setpoint * kp < 0.1 * kp**2
    return best if best.residual < POOR and is_a_controller else None

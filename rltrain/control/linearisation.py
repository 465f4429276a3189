"""Linear models of a plant and of a controller, about the point at which their loop has ended.

Signals are scaled as in base.py, a disturbance by its range too, and vectors are columns. With v
for the inputs and then the disturbances, all as distances from that point:

    x[t + 1] = a x[t] + b v[t]        outputs = y0 + outputs x[t]        readings = sensed x[t]

x also holds the commands and the readings that are still in their dead times. A plant's equations
and rltrain's own controller give their matrices by central differences. identification.py finds
those of a plant or a controller that can only be played.

A steady state solves x = F(x, u) with each output at its setpoint and within its limits. It is
found by least squares over x and the bounded u, so a residual means that there is none nearby.
"""

import copy
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import least_squares

from rltrain.control import scenarios
from rltrain.control.cost import CLEARANCE, NO_LIMIT, Cost
from rltrain.control.models.base import StateModel
from rltrain.control.service import ACTION, TaskPolicy
from rltrain.control.simulation import Simulation
from rltrain.support.arrays import converted
from rltrain.support.errors import BadInput

# A plant's signals are moved by this share of their ranges, which is far above the integrator's
# tolerance. A controller is exact, so it gets a smaller nudge.
PLANT_NUDGE = 3e-4
CONTROLLER_NUDGE = 1e-6
LEAST_SIZE = 1e-4  # A state's size is at least this share of its value.
STEADY = 1e-3  # A steady state's errors, and its drift in a duration, stay below this share.
UNLINKED = 1e-8  # A slope below this is rounding.
MOST_SOLVER_STEPS = 60

Function = Callable[[np.ndarray], np.ndarray]  # It maps each row to a row.


class System(NamedTuple):
    """x[t + 1] = a x[t] + b v[t], with the result c x[t] + d v[t]."""

    a: np.ndarray
    b: np.ndarray
    c: np.ndarray
    d: np.ndarray

    @classmethod
    def of_lags(cls, own: np.ndarray, given: np.ndarray) -> "System":
        """Realises s[t + 1] = sum over k of own[k] s[t - k] + given[k] v[t - k], with result s."""
        size, drives = given.shape[1:]
        past = size * len(own)
        states = past + drives * (len(given) - 1)
        a = np.zeros((states, states))
        a[:size] = np.hstack([*own, *given[1:]])
        a[size:past, : past - size] = np.eye(past - size)
        a[past:, past:] = np.eye(states - past, k=-drives)
        b = np.vstack([given[0], np.zeros((past - size, drives)), np.eye(states - past, drives)])
        return cls(a, b, np.eye(size, states), np.zeros((size, drives)))

    def pruned(self) -> "System":
        """Leaves out the states from which no chain of entries leads to the result."""
        matters = _leading_to(self.c, self.a)
        return System(self.a[matters][:, matters], self.b[matters], self.c[:, matters], self.d)


class Plant(NamedTuple):
    a: np.ndarray
    b: np.ndarray
    outputs: np.ndarray
    sensed: np.ndarray
    y0: np.ndarray
    u0: np.ndarray

    @classmethod
    def of(
        cls, system: System, measured: list[int], delays: np.ndarray, y0: np.ndarray, u0: np.ndarray
    ) -> "Plant":
        """Adds the sensors' dead times to a system whose result is the outputs."""
        states = len(system.a)
        count = len(measured)
        taps = _taps(delays[None], np.eye(count)[None])
        held = count * (len(taps) - 1)
        a = np.zeros((states + held, states + held))
        a[:states, :states] = system.a
        a[states:, :states] = np.eye(held, count) @ system.c[measured]
        a[states:, states:] = np.eye(held, k=-count)
        b = np.pad(system.b, ((0, held), (0, 0)))
        sensed = np.hstack([taps[0] @ system.c[measured], *taps[1:]])
        c = np.vstack([np.pad(system.c, ((0, 0), (0, held))), sensed])
        a, b, c, _ = System(a, b, c, system.d).pruned()
        return cls(a, b, outputs=c[:-count], sensed=c[-count:], y0=y0, u0=u0)

    def can_hold(self, cost: Cost, setpoints: np.ndarray, steps: int) -> bool:
        """Tells whether this model has a steady state at the setpoints, which are in units."""
        states = len(self.a)

        def step(rows: np.ndarray) -> np.ndarray:
            inputs = rows[:, states:] - self.u0
            x = rows[:, :states] @ self.a.T + inputs @ self.b[:, : len(self.u0)].T
            return np.hstack([x, self.y0 + x @ self.outputs.T])

        return _steady_state(step, np.zeros(states), self.u0, cost, setpoints, steps) is not None


class Dynamics:
    """A plant's equations in scaled signals, with the constants and the end of one episode."""

    def __init__(self, simulation: Simulation, episode: int, sizes: np.ndarray) -> None:
        """`sizes` are those of the states, from `state_sizes`."""
        model = simulation.model
        assert isinstance(model, StateModel)
        scenario = simulation.scenario
        self.model = model
        self.task = simulation.task
        self.cost = simulation.cost
        self.spans = simulation.actuators.spans
        self.time = simulation.t * self.task.dt
        self.constants = model.constants[episode].copy()
        self.sizes = sizes
        self.start = model.start[episode] / sizes
        self.x = model.x[episode] / sizes
        self.u = simulation.actuators.sent[-1, episode]
        self.setpoints = simulation.setpoints[-1, episode]
        self.delays = simulation.actuators.last_delays[:, episode]
        self.sensor_delays = scenario.sensor_delay[episode]
        self.centre = np.append(simulation.actions.centre, scenario.disturbances[-1, episode])
        self.scale = np.append(simulation.actions.radius, scenarios.disturbance_widths(self.task))

    def steady_state(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Returns x and u at the setpoints, sought from the episode's end and from its start."""
        states = len(self.x)

        def step(rows: np.ndarray) -> np.ndarray:
            drive = np.pad(rows[:, states:], ((0, 0), (0, len(self.task.disturbances))))
            return self._step(np.hstack([rows[:, :states], *[drive] * len(self.spans)]))

        for x, u in ((self.x, self.u), (self.start, 0 * self.u)):
            found = _steady_state(step, x, u, self.cost, self.setpoints, self.task.steps)
            if found:
                return found
        return None

    def linearised(self, x: np.ndarray, u: np.ndarray) -> Plant:
        states = len(x)
        others = len(self.task.disturbances)
        point = np.concatenate([x, *[np.pad(u, (0, others))] * len(self.spans)])
        y0 = self._step(point[None])[0, states:]

        def step(rows: np.ndarray) -> np.ndarray:
            results = self._step(rows)
            width = self.cost.width
            results[:, states:] = self.cost.shortest((results[:, states:] - y0) * width) / width
            return results

        slopes = jacobian(step, point, PLANT_NUDGE)
        # The outputs count as further states, since they may depend on the last drive.
        own = np.pad(slopes[:, :states], ((0, 0), (0, len(y0))))
        by_span = np.array(np.hsplit(slopes[:, states:], len(self.spans)))
        taps = _taps(np.pad(self.delays, ((0, 0), (0, others))), by_span)
        system = System.of_lags(own[None], taps)
        system = system._replace(c=system.c[states:])
        return Plant.of(system, self.task.measured, self.sensor_delays, y0, u)

    def _step(self, rows: np.ndarray) -> np.ndarray:
        """Maps rows of x and each span's drive to rows of the next x and the outputs."""
        states = len(self.sizes)
        drives = self.centre + self.scale * np.array(np.hsplit(rows[:, states:], len(self.spans)))
        constants = np.tile(self.constants, (len(rows), 1))
        with np.errstate(all="ignore"):
            x = rows[:, :states] * self.sizes
            x, outputs = self.model.sample(self.time, self.spans, x, drives, constants)
        return np.hstack([x / self.sizes, (outputs - self.cost.centre) / self.cost.width])


def state_sizes(simulation: Simulation) -> np.ndarray:
    """Returns how far each state has moved in the first duration of the episodes just played."""
    assert isinstance(simulation.model, StateModel)
    x = np.array([x for _, x, _ in simulation.model.past[: simulation.task.steps]])
    x = np.nan_to_num(x, posinf=0, neginf=0)
    sizes = np.median(np.ptp(x, axis=0), axis=0) + LEAST_SIZE * np.median(np.abs(x), axis=(0, 1))
    return np.where(sizes > 0, sizes, 1.0)


def linearised_policy(policy: TaskPolicy, obs: np.ndarray, measured: int) -> list[System]:
    """Returns the policy from the measured outputs to the commands, where each episode has ended.

    `obs` holds the last observations of the first few of the episodes that it has played.
    """
    assert policy.state is not None
    service = converted(policy.service, np.float64)
    network = copy.deepcopy(policy.network).double()
    inputs = policy.actions.size
    size = service.size - ACTION
    scale = np.concatenate([service.radius, np.ones(size - inputs), service.law.width[:measured]])

    def correction(memory: np.ndarray) -> np.ndarray:
        if policy.is_base:
            return service.law.authority
        return network(torch.from_numpy(memory)).numpy()

    def about(state: np.ndarray, observation: np.ndarray) -> System:
        def step(changes: np.ndarray) -> np.ndarray:
            changes = changes * scale
            states = state + np.pad(changes[:, :size], ((0, 0), (ACTION, 0)))
            moved = observation + np.pad(changes[:, size:], ((0, 0), (0, obs.shape[1] - measured)))
            return service.step(states, moved, correction)[:, ACTION:] / scale[:size]

        a, b = np.hsplit(jacobian(step, np.zeros(len(scale)), CONTROLLER_NUDGE), [size])
        return System(a, b, a[:inputs], b[:inputs]).pruned()

    return [
        about(state, observation) for state, observation in zip(policy.state, obs, strict=False)
    ]


def jacobian(function: Function, point: np.ndarray, nudge: float) -> np.ndarray:
    """Returns [result, argument] by central differences, from a single call of the function."""
    nudges = nudge * np.eye(len(point))
    ahead, behind = np.split(function(point + np.vstack([nudges, -nudges])), 2)
    return np.nan_to_num((ahead - behind).T / (2 * nudge), posinf=0, neginf=0)


def _leading_to(c: np.ndarray, a: np.ndarray) -> np.ndarray:
    """Marks the states from which a chain of entries of `a` leads to one of `c`."""
    matters = np.count_nonzero(c, axis=0) > 0
    while (a[matters].any(axis=0) & ~matters).any():
        matters = matters | a[matters].any(axis=0)
    return matters


def _taps(delays: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """Returns [lag, row, column] for gains whose columns are late by `delays`, as [term, column].

    A fraction of a sample mixes two neighbouring samples, as it does in the simulation.
    """
    lags = np.arange(np.ceil(delays.max()) + 1)
    shares = (1 - np.abs(lags[:, None, None] - delays)).clip(0)
    return np.einsum("ltc,trc->lrc", shares, gains)


def _steady_state(
    step: Function, x: np.ndarray, u: np.ndarray, cost: Cost, setpoints: np.ndarray, steps: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """`step` maps rows of x and u to rows of the next x and the scaled outputs."""
    states = len(x)
    # A state that reaches no setpoint and no limit, such as a shaft's angle, may go on moving.
    slopes = jacobian(step, np.append(x, u), PLANT_NUDGE)[:, :states]
    links = np.abs(slopes) > UNLINKED
    is_judged = (cost.low > -NO_LIMIT) | (cost.high < NO_LIMIT)
    is_judged[cost.tracked] = True
    must_rest = _leading_to(links[states:][is_judged], links[:states])

    def residuals(rows: np.ndarray) -> np.ndarray:
        following, y = np.hsplit(step(rows), [states])
        errors = cost.deviations(cost.centre + cost.width * y, setpoints) / cost.width[cost.tracked]
        excess = y - y.clip(cost.low - CLEARANCE, cost.high + CLEARANCE)
        found = np.hstack([(following - rows[:, :states]) * must_rest, errors, excess])
        return np.nan_to_num(found, nan=1e6, posinf=1e6, neginf=-1e6)

    bounds = np.append(np.full(states, np.inf), np.ones(len(u)))
    try:
        solution = least_squares(
            lambda point: residuals(point[None])[0],
            np.append(x, u.clip(-0.999, 0.999)),
            lambda point: jacobian(residuals, point, PLANT_NUDGE),
            bounds=(-bounds, bounds),
            gtol=1e-14,
            max_nfev=MOST_SOLVER_STEPS,
        )
    except (BadInput, ArithmeticError, ValueError):  # The search has left the equations' domain.
        return None
    drift, others = np.split(np.abs(solution.fun), [states])
    if (steps * drift > STEADY).any() or (others > STEADY).any():
        return None
    return solution.x[:states], solution.x[states:]

"""Levenberg and Marquardt's method, on the error of a free-running simulation.

Lets a model run free over windows of a log, and gives the derivatives of that run.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg.lapack import dtbtrs

from rltrain.compiler.scalar.kernel import Kernel
from rltrain.compiler.scalar.symbols import apply, maximum, minimum, where
from rltrain.control.models.fitted import LARGEST_STATE, StateSpace
from rltrain.control.sysid.data import Record

LONGEST_DELAY = 200  # samples


class Windows(NamedTuple):
    """Stretches of a log as [window, row, signal], filled up to one length."""

    u: np.ndarray  # it begins LONGEST_DELAY + 1 rows earlier
    y: np.ndarray
    weights: np.ndarray  # [window, row], and 0 in the filling

    @classmethod
    def of(cls, records: Sequence[Record], longest: int) -> "Windows":
        """Each record is cut into equal parts. Before its first row, the inputs were as in that."""
        parts: list[Record] = []
        for record in records:
            edges = np.linspace(0, record.length, -(-record.length // longest) + 1).astype(int)
            parts += map(record.between, edges[:-1], edges[1:])
        rows = np.arange(-LONGEST_DELAY - 1, max(part.length for part in parts))
        now = rows[LONGEST_DELAY + 1 :]
        return cls(
            np.array([part.u.take(part.first + rows, axis=0, mode="clip") for part in parts]),
            np.array([part.y.take(part.first + now, axis=0, mode="clip") for part in parts]),
            np.array([now < part.length for part in parts], float),
        )

    def start(self, rows: int) -> "Windows":
        u, y, weights = self
        return Windows(u[:, : LONGEST_DELAY + 1 + rows], y[:, :rows], weights[:, :rows])

    def delayed(self, delays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The inputs as the plant gets them, and their derivatives by the delays."""
        whole, part = np.divmod(delays, 1)
        rows = LONGEST_DELAY + 1 + np.arange(self.y.shape[1])[:, None] - whole.astype(int)
        newer, older = (self.u[:, rows - back, np.arange(len(delays))] for back in (0, 1))
        return newer + part * (older - newer), older - newer


class Simulation:
    """`own` has a row for each window: its first state, and then perhaps a load on each input."""

    def __init__(self, model: StateSpace, own: np.ndarray, windows: Windows) -> None:
        self.model, self.own, self.windows, n = model, own, windows, model.order
        u, self.by_delays = windows.delayed(model.delays)
        self.shape, inputs = u.shape[:2], u.shape[2]
        # A row has the state, the inputs, 1, whether it is its window's last, and the next start.
        rows = np.zeros((*self.shape, 2 * n + inputs + 2))
        rows[..., n : n + inputs] = u + own[:, None, n:] if own.shape[1] > n else u
        rows[..., n + inputs], rows[:, -1, -n - 1] = 1, 1
        rows[0, 0, :n], rows[:-1, -1, -n:] = own[0, :n], own[1:, :n]
        rows = rows.reshape(-1, rows.shape[2])
        _recurrence(n, inputs, len(model.hidden))(rows, model.flat())
        self.z = rows[:, : n + inputs + 1]
        self.states = self.z[:, :n].reshape(*self.shape, n)
        self.outputs = self.states[..., : windows.y.shape[2]]
        self.errors = self.outputs - windows.y

    def derivatives(self, by_model: bool = True) -> np.ndarray:
        """Of the outputs, as [window, row, output, number]: by the model's numbers, then by own.

        They obey s[t + 1] = A[t] s[t] + g[t], which is one banded triangular system.
        """
        (linear, hidden, mixing, _), z, n = self.model, self.z, self.model.order
        active = np.tanh(z @ hidden.T)
        slopes = mixing * (1 - active**2)[:, None]  # [row, state, unit]
        by_z = linear + slopes @ hidden
        by_u, each = by_z[:, :, n:-1], np.eye(n)[None, :, :, None]
        parts = [np.zeros((len(z), n, n)), by_u[..., : self.own.shape[1] - n]]
        if by_model:
            outer = each * z[:, None, None], slopes[..., None] * z[:, None, None]
            weights = [x.reshape(len(z), n, -1) for x in (*outer, each * active[:, None, None])]
            parts = [*weights, by_u * self.by_delays.reshape(len(z), 1, -1), *parts]
        pushes = np.roll(np.concatenate(parts, axis=2), 1, axis=0).reshape(*self.shape, n, -1)
        first = pushes.shape[3] - self.own.shape[1]
        pushes[:, 0] = np.eye(n, pushes.shape[3], first)
        a = (np.eye(n) + by_z[:, :, :n]).reshape(*self.shape, n, n)
        a[:, -1] = 0  # nothing carries over to the next window
        bands = np.zeros((len(z), n, 2 * n))
        for i, j in np.ndindex(n, n):
            bands[:, j, n + i - j] = -a[..., i, j].ravel()
        solved, _ = dtbtrs(
            bands.reshape(-1, 2 * n).T, pushes.reshape(len(z) * n, -1), "L", diag="U"
        )
        return solved.reshape(pushes.shape)[:, :, : self.outputs.shape[2]]


@cache
def _recurrence(order: int, inputs: int, units: int) -> Kernel:
    size = order + inputs + 1
    shapes = (order, size), (units, size), (order, units), (inputs,)
    layout, width = StateSpace(*map(np.zeros, shapes)), size + 1 + order

    def following(row: list[Any]) -> list[Any]:
        z, is_last, restart = np.array(row[:size]), row[size], row[size + 1 : width]
        linear, hidden, mixing, _ = layout.like(np.array(row[width:]))
        x = (
            z[:order]
            + linear @ z
            + mixing @ np.array([apply("tanh", v) for v in hidden @ z], object)
        )
        kept = (minimum(maximum(value, -LARGEST_STATE), LARGEST_STATE) for value in x)
        return [where(is_last, *pair) for pair in zip(restart, kept, strict=True)]

    return Kernel(following, width, "scan", len(layout.flat()))


FLOOR = 1e-4  # an error below this share of an output's spread counts as none
DECAY = 1e-2  # on the squares of the network's weights
FORBIDDEN = 1e9  # the decay of a weight that starts at zero
LOAD_DECAY = 0.05  # which keeps the windows' loads centred
ALIKE = 10  # so many neighbouring errors say about as much as an independent one


class Fitted(NamedTuple):
    model: StateSpace
    own: np.ndarray  # as in a Simulation
    states: np.ndarray  # [row, state], of all windows
    errors: np.ndarray  # each output's root mean square
    objective: float

    @property
    def has_loads(self) -> bool:
        return self.own.shape[1] > self.model.order


def descend(model: StateSpace, own: np.ndarray, windows: Windows, iterations: int) -> Fitted:
    """It lowers the logarithm of each output's error, so that their noises need no weights."""
    weights, n = windows.weights / windows.weights.sum(), model.order
    run = Simulation(model, own, windows)
    rates = np.diff(run.states, axis=1).std(axis=(0, 1))[:, None] + 1e-6
    decay = model.like(np.zeros_like(model.flat()))
    decay.hidden[:], decay.mixing[:] = DECAY, DECAY / rates**2
    decay.hidden[model.hidden == 0] = FORBIDDEN
    decays = decay.flat(), (np.arange(own.shape[1]) >= n) * LOAD_DECAY / len(own)

    def squares(run: Simulation) -> np.ndarray:
        return np.einsum("wr,wro->o", weights, run.errors**2) + FLOOR**2

    def objective(run: Simulation) -> float:
        penalty = decays[0] @ run.model.flat() ** 2 + (decays[1] * run.own**2).sum()
        return float(np.log(squares(run)).mean() + penalty)

    damping, history = 1e-2, [objective(run)]
    for _ in range(iterations):
        scale = np.sqrt(weights[..., None] / squares(run) / len(squares(run)))
        equations = _Equations(run, scale, decays)
        while damping < 1e6:
            trial = equations.step(damping)
            if trial and objective(trial) < history[-1] and _growth(trial) <= max(_growth(run), 1):
                break
            damping *= 5
        if not trial or damping >= 1e6:
            break
        run, damping = trial, max(damping / 4, 1e-10)
        history.append(objective(run))
        if len(history) > 5 and history[-6] - history[-1] < 3e-3:
            break
    model = run.model._replace(hidden=run.model.hidden * (model.hidden != 0))
    states = run.states[windows.weights > 0]
    return Fitted(model, run.own, states, np.sqrt(squares(run)), history[-1])


def _growth(run: Simulation) -> float:
    """The logarithm of a linear model's growth over a window, which a free start could hide."""
    linear, hidden, _, _ = run.model
    poles = 1 + np.linalg.eigvals(linear[:, : len(linear)])
    return 0.0 if len(hidden) else run.shape[1] * float(np.log(np.abs(poles).max() + 1e-9))


class _Equations:
    """Gauss and Newton's, in which each window's own numbers are eliminated first."""

    def __init__(self, run: Simulation, scale: np.ndarray, decays: tuple[np.ndarray, ...]) -> None:
        self.run, self.flat = run, run.model.flat()
        size, count = len(self.flat), len(run.own)
        jacobian = (run.derivatives() * scale[..., None]).reshape(
            count, -1, size + run.own.shape[1]
        )
        products = jacobian.mT @ jacobian
        slopes = jacobian.mT @ (run.errors * scale).reshape(count, -1, 1)
        self.shared = products[:, :size, :size].sum(axis=0) + np.diag(decays[0])
        self.slope = slopes[:, :size, 0].sum(axis=0) + decays[0] * self.flat
        self.own = products[:, size:, size:] + np.diag(decays[1])
        own_slopes = slopes[:, size:] + (decays[1] * run.own)[..., None]
        self.across = np.concatenate([products[:, size:, :size], own_slopes], axis=2)
        # A delay that is zero and wants to fall stays where it is.
        is_delay = np.arange(size) >= size - len(run.model.delays)
        self.free = np.flatnonzero(~(is_delay & (self.flat <= 0) & (self.slope > 0)))

    def step(self, damping: float) -> Simulation | None:
        if not (np.isfinite(self.shared).all() and np.isfinite(self.own).all()):
            return None
        solved = np.linalg.solve(_damped(self.own, damping), self.across)
        taken = np.einsum("woa,wob->ab", self.across[..., :-1], solved)
        matrix, change = _damped(self.shared, damping) - taken[:, :-1], np.zeros_like(self.flat)
        free = self.free
        change[free] = np.linalg.solve(
            matrix[np.ix_(free, free)], (taken[:, -1] - self.slope)[free]
        )
        own = self.run.own - solved[..., -1] - solved[..., :-1] @ change
        if not (np.isfinite(change).all() and np.isfinite(own).all()):
            return None
        model = self.run.model.like(self.flat + change)
        model = model._replace(delays=model.delays.clip(0, LONGEST_DELAY))
        return Simulation(model, own, self.run.windows)


def _damped(matrix: np.ndarray, damping: float) -> np.ndarray:
    """Each number is damped by its own curvature, but one that has no effect yet is held too."""
    diagonal = np.diagonal(matrix, axis1=-2, axis2=-1)
    return matrix + np.eye(matrix.shape[-1]) * (damping * (diagonal + 1e-2) + 1e-12)[..., None]


def first_numbers(fitted: Fitted, windows: Windows, seen: int) -> np.ndarray:
    """Each window's own numbers, from its first `seen` rows and from what is usual."""
    model, start, n = fitted.model, windows.start(seen), fitted.model.order
    usual = np.append(fitted.states.mean(axis=0), 0 * fitted.own[0, n:])
    spread = np.append(3 * fitted.states.std(axis=0), fitted.own[:, n:].std(axis=0)) + 1e-6
    own = np.tile(usual, (len(start.y), 1))
    own[:, : start.y.shape[2]] = start.y[:, 0]
    scale = np.sqrt(start.weights / ALIKE)[..., None] / fitted.errors

    def misfit(run: Simulation) -> np.ndarray:
        prior = ((run.own - usual) / spread) ** 2
        return ((run.errors * scale) ** 2).sum(axis=(1, 2)) + prior.sum(axis=1)

    stride = np.ones((len(own), 1))
    for _ in range(20):
        run = Simulation(model, own, start)
        jacobian = (run.derivatives(False) * scale[..., None]).reshape(len(own), -1, len(usual))
        slope = jacobian.mT @ (run.errors * scale).reshape(len(own), -1, 1)
        slope += ((own - usual) / spread**2)[..., None]
        change = np.linalg.solve(jacobian.mT @ jacobian + np.diag(spread**-2), slope)[..., 0]
        trial = own - stride * np.nan_to_num(change)
        is_better = (misfit(Simulation(model, trial, start)) <= misfit(run))[:, None]
        own, stride = np.where(is_better, trial, own), np.where(is_better, 1.0, stride / 3)
    return own

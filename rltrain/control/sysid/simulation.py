"""Runs a model free over windows of a log, and gives the simulation error and its gradient.

A free run feeds the model its own state and never the measured outputs. Its error

    e[t] = y[t] - measured[t]

therefore shows how the model will behave as a plant, and the sensors' noise does not bias it as it
would a one-step prediction. The model and z = (x, u, 1) are defined in models/fitted.py.

A log is cut into windows, since the error of one long run has many local minima. Each window has
*local parameters*: its initial state and, in some fits, a constant load on each input. A delay of
k + f samples, with 0 <= f < 1, interpolates: u[t - delay] = (1 - f) u[t - k] + f u[t - k - 1].

The sensitivity s[t] = dx[t]/dp to a parameter p follows from the model by the chain rule:

    s[t + 1] = A[t] s[t] + g[t],        A[t] = I + the columns of D[t] that belong to x
    D[t] = L + V diag(1 - tanh(W z[t])^2) W

g[t] is the derivative of the step by p with x[t] held, and s[0] is 0 unless p is an initial state.
These equations, for all rows together, are one banded triangular system.
"""

import math
from collections.abc import Sequence
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg.lapack import dtbtrs

from rltrain.compiler.scalar.kernel import Kernel
from rltrain.compiler.scalar.symbols import apply, maximum, minimum, where
from rltrain.control.models.fitted import LARGEST_STATE, StateSpace
from rltrain.control.sysid.data import Experiment

LONGEST_DELAY = 200  # Each window carries this many samples of past inputs, which cost memory.
PAST = LONGEST_DELAY + 1  # Interpolation reads one row further back.
WIDE = 100  # With this many sensitivities in a row, a loop over the rows is quicker than LAPACK.


class Windows(NamedTuple):
    """Parts of experiments as [window, row, signal], padded to one length."""

    u: np.ndarray  # The inputs begin PAST rows before the outputs.
    y: np.ndarray
    weights: np.ndarray  # Each [window, row] has a weight in the error, which is 0 in the padding.

    @classmethod
    def of(cls, experiments: Sequence[Experiment], longest: int) -> "Windows":
        """Cuts each experiment into equal parts. Its first inputs stand in for its unknown past."""
        parts: list[Experiment] = []
        for experiment in experiments:
            count = math.ceil(experiment.length / longest)
            edges = np.linspace(0, experiment.length, count + 1).astype(int)
            parts += map(experiment.between, edges[:-1], edges[1:])
        with_past = np.arange(-PAST, max(part.length for part in parts))
        rows = with_past[PAST:]
        return cls(
            u=np.array([p.u.take(p.first + with_past, axis=0, mode="clip") for p in parts]),
            y=np.array([p.y.take(p.first + rows, axis=0, mode="clip") for p in parts]),
            weights=np.array([rows < p.length for p in parts], float),
        )

    @property
    def length(self) -> int:
        return self.y.shape[1]

    def head(self, rows: int) -> "Windows":
        """Returns the first rows of each window."""
        return Windows(self.u[:, : PAST + rows], self.y[:, :rows], self.weights[:, :rows])

    def delayed(self, delays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the inputs as they reach the plant, and their derivatives by the delays."""
        whole, fraction = np.divmod(delays, 1)
        rows = PAST + np.arange(self.length)[:, None] - whole.astype(int)
        inputs = np.arange(len(delays))
        newer = self.u[:, rows, inputs]
        older = self.u[:, rows - 1, inputs]
        return newer + fraction * (older - newer), older - newer


class Simulation:
    """One free run. Its states, outputs and errors are [window, row, signal]."""

    def __init__(self, model: StateSpace, local: np.ndarray, windows: Windows) -> None:
        """`local` has a row for each window: the initial state, and then the loads if any."""
        self.model = model
        self.local = local
        self.windows = windows
        n = model.order
        u, self.by_delays = windows.delayed(model.delays)
        if local.shape[1] > n:
            u = u + local[:, None, n:]
        count, length, inputs = u.shape
        # A row holds z, whether the row ends its window, and the next window's initial state.
        size = n + inputs + 1
        rows = np.zeros((count, length, size + 1 + n))
        rows[0, 0, :n] = local[0, :n]
        rows[..., n : size - 1] = u
        rows[..., size - 1] = 1
        rows[:, -1, size] = 1
        rows[:-1, -1, size + 1 :] = local[1:, :n]
        rows = rows.reshape(count * length, -1)
        _recurrence(n, inputs, len(model.hidden))(rows, model.flat())
        self.z = rows[:, :size]
        self.states = self.z[:, :n].reshape(count, length, n)
        self.outputs = self.states[..., : windows.y.shape[2]]
        self.errors = self.outputs - windows.y

    def sensitivities(self, by_model: bool = True) -> np.ndarray:
        """Returns the outputs' derivatives as [window, row, output, parameter].

        The parameters are those of `model.flat()`, if `by_model`, and then the window's local ones.
        """
        linear, hidden, mixing, _ = self.model
        z = self.z
        count, length, n = self.states.shape
        activations = np.tanh(z @ hidden.T)
        slopes = mixing * (1 - activations**2)[:, None]  # [row, state, unit]
        by_z = linear + slopes @ hidden  # D
        by_u = by_z[:, :, n:-1]
        local = self.local.shape[1]
        parameters = by_model * len(self.model.flat()) + local
        # g[t] drives row t + 1, which frees each window's first row for s[0].
        g = np.zeros((len(z) + 1, n, parameters))
        drive = g[1:]
        drive[..., parameters - local + n :] = by_u[..., : local - n]
        if by_model:
            sizes = np.cumsum([array.size for array in self.model])
            by_linear, by_hidden, by_mixing, by_delays, _ = np.split(drive, sizes, axis=2)
            for state in range(n):
                np.split(by_linear[:, state], n, axis=1)[state][:] = z
                np.split(by_mixing[:, state], n, axis=1)[state][:] = activations
            by_hidden[:] = np.einsum("rsu,rz->rsuz", slopes, z).reshape(len(z), n, -1)
            by_delays[:] = by_u * self.by_delays.reshape(len(z), 1, -1)
        g = g[:-1].reshape(count, length, n, parameters)
        g[:, 0] = np.eye(n, parameters, parameters - local)
        a = (np.eye(n) + by_z[:, :, :n]).reshape(count, length, n, n)
        a[:, -1] = 0  # Nothing carries over to the next window.
        return _solve_recurrence(a, g)[:, :, : self.outputs.shape[2]]


def _solve_recurrence(a: np.ndarray, g: np.ndarray) -> np.ndarray:
    """Returns s, with s[t] - a[t - 1] s[t - 1] = g[t] along all windows' rows."""
    count, length, n, parameters = g.shape
    if n * parameters >= WIDE:
        for t in range(1, length):
            g[:, t] += a[:, t - 1] @ g[:, t - 1]
        return g
    bands = np.zeros((count * length, n, 2 * n))  # LAPACK stores a column from the diagonal down.
    for i, j in np.ndindex(n, n):
        bands[:, j, n + i - j] = -a[..., i, j].ravel()
    s, _ = dtbtrs(bands.reshape(-1, 2 * n).T, g.reshape(-1, parameters), "L", diag="U")
    return s.reshape(g.shape)


@cache
def _recurrence(order: int, inputs: int, units: int) -> Kernel:
    """Returns machine code that fills in each row's state, for any model of this shape."""
    size = order + inputs + 1
    width = size + 1 + order
    layout = StateSpace(
        linear=np.zeros((order, size)),
        hidden=np.zeros((units, size)),
        mixing=np.zeros((order, units)),
        delays=np.zeros(inputs),
    )

    def tanh(sums: np.ndarray) -> np.ndarray:
        return np.array([apply("tanh", value) for value in sums])

    def next_state(row: list[Any]) -> list[Any]:
        z = np.array(row[:size])
        is_last = row[size]
        next_start = row[size + 1 : width]
        model = layout.like(np.array(row[width:]))
        x = reduce(np.add, model.changes(z, tanh), z[:order])
        clipped = [minimum(maximum(value, -LARGEST_STATE), LARGEST_STATE) for value in x]
        return [where(is_last, new, old) for new, old in zip(next_start, clipped, strict=True)]

    return Kernel(next_state, width, "scan", len(layout.flat()))

"""Lets a model run free over windows of a log, and gives the derivatives of that run."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg.lapack import dtbtrs

from rltrain.compiler.scalar.kernel import Kernel
from rltrain.compiler.scalar.symbols import apply, maximum, minimum, where
from rltrain.fitting.records import Record
from rltrain.plants.models.state_space import LARGEST, StateSpace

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
        kept = (minimum(maximum(value, -LARGEST), LARGEST) for value in x)
        return [where(is_last, *pair) for pair in zip(restart, kept, strict=True)]

    return Kernel(following, width, "scan", len(layout.flat()))

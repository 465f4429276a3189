"""Fits one output's transfer functions by the prediction error method (Ljung, 1999).

A drifting load makes the error v of a free run smooth, and in a closed loop the input answers it.
Least squares on v is then biased, and far too sure. So v is predicted from its own past, and only
the *innovation* e, which no controller can have answered yet, is minimised:

    v[t] = y[t] - sum of G u[t] - the response to the window's initial state and load
    e    = (1 - noise[0] M_0) (1 - noise[1] M_1) ... v,      M_k = 2^-k / (z - 1 + 2^-k)

M_k is a mean of the past that remembers 2^k samples, so a few weights from 0 to 1 cover everything
from a sensor's filter to a drift. They cannot claim that slow noise is smaller than fast noise,
which is a claim that a short log would often seem to support.

e is linear in the initial states and the loads, which are projected out (Kaufman's
variable projection). An unstable pole p = exp(-a) would let v grow without bound. v then passes the
all-pass filter (1 - p/z) / (1 - 1/(p z)), which replaces that pole by the stable 1/p.
"""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from scipy.fft import irfft, next_fast_len, rfft
from scipy.linalg import expm
from scipy.optimize import least_squares

from rltrain.compiler.scalar.kernel import Kernel
from rltrain.control.sysid.simulation import LONGEST_DELAY, PAST, Windows
from rltrain.control.sysid.transfer import Channel, Transfer

SHORTEST_LAG = 0.05  # A lag of this many samples is as good as none.
FASTEST_GROWTH = 0.5  # No loop could hold a plant whose pole a is below minus this.
SETTLES = 8  # A window shows all of a lag, or of a mean, if it is this many times as long.
FIRST_NOISE = 0.1  # Each weight of the noise starts here, inside its bounds.
TOLERANCE = 0.1  # A fit stops once a step lowers its deviance by less than this.
ROUNDING = 1e-6  # A log is read in single precision, so smaller innovations gain nothing.
RIDGE = 1e-10  # This keeps the projection defined if two states respond alike.
TINY = 1e-100  # States decay to this and not to subnormal numbers, which are slow.


class Estimate(NamedTuple):
    """A fitted model. The deviance is -2 log(likelihood), less a constant."""

    transfer: Transfer
    deviance: float


class Errors(NamedTuple):
    """The errors of one model, as [window, row]."""

    free: np.ndarray  # v
    innovations: np.ndarray  # e
    local: np.ndarray  # Each window has a row: its initial states, and then its load.
    basis: np.ndarray  # e falls by these for each unit of `local`, as [entry, row].


class Predictor:
    """The prediction errors of one output over some windows."""

    def __init__(self, windows: Windows, output: int, starts_at_rest: bool = False) -> None:
        """A plant that starts at rest has settled at its first inputs, so its state is known."""
        self.windows = windows
        self.starts_at_rest = starts_at_rest
        self.u = windows.u - windows.u[:, :1] * starts_at_rest
        self.y = windows.y[..., output]
        self.is_row = windows.weights > 0
        self.rows = int(self.is_row.sum())
        self.size = next_fast_len(2 * windows.length, real=True)
        shares = 0.5 ** np.arange(int(np.log2(max(windows.length / SETTLES, 1))) + 1)[:, None]
        responses = shares * (1 - shares) ** np.arange(windows.length - 1)
        self.means = rfft(np.pad(responses + TINY, ((0, 0), (1, 0))), self.size)
        # A finite difference changes one channel, so the others' responses are remembered.
        self.response = lru_cache(maxsize=4 * self.u.shape[2])(self._response)

    def fit(self, guess: Transfer, iterations: int, shift: Any = 0.0, held: Any = ()) -> Estimate:
        """Minimises the sum of (e + shift)^2. `held` lists entries of `flat` that do not change."""
        count = len(self.means)
        guess = guess._replace(noise=(guess.noise + (FIRST_NOISE,) * count)[:count])
        low, high = self._bounds(guess)
        start = guess.flat().clip(low, high)
        is_free = ~np.isin(np.arange(len(start)), held)

        @lru_cache(maxsize=1)
        def evaluate(*values: float) -> tuple[Transfer, Errors]:
            flat = start.copy()
            flat[is_free] = values
            transfer = guess.like(flat)
            return transfer, self.errors(transfer)

        found = least_squares(
            lambda values: evaluate(*values)[1].innovations[self.is_row] + shift,
            start[is_free],
            lambda values: self.jacobian(*evaluate(*values), is_free),
            bounds=(low[is_free], high[is_free]),
            x_scale="jac",
            ftol=TOLERANCE / self.rows,
            max_nfev=iterations,
        )
        return Estimate(evaluate(*found.x)[0], self.deviance(found.fun))

    def deviance(self, innovations: np.ndarray) -> float:
        return self.rows * float(np.log(np.mean(innovations**2) + ROUNDING**2))

    def errors(self, transfer: Transfer) -> Errors:
        remainder, modes = self._remainder(transfer)
        whitened = self.whiten(transfer, remainder)
        basis = self.whiten(transfer, modes)
        local = self._regress(whitened[None], basis)[0]
        return Errors(remainder - local @ modes, whitened - local @ basis, local, basis)

    def jacobian(self, transfer: Transfer, errors: Errors, is_free: np.ndarray) -> np.ndarray:
        """Returns the derivatives of e by the free entries of `flat`, as [row, entry]."""
        flat = transfer.flat()
        columns = []
        for k in np.flatnonzero(is_free[: -len(transfer.noise)]):
            nudged = flat.copy()
            nudge = 1e-6 * (abs(flat[k]) + 1e-2)
            nudged[k] += nudge
            remainder, modes = self._remainder(transfer.like(nudged))
            columns.append((remainder - errors.local @ modes - errors.free) / nudge)
        by_plant = self.whiten(transfer, np.reshape(columns, (-1, *self.y.shape)))
        noise = np.array(transfer.noise)
        changes = self._whitening(noise) * self.means / (noise[:, None] * self.means - 1)
        by_noise = self._filter(changes[:, None], errors.free)
        return self.projected(np.concatenate([by_plant, by_noise]), errors)

    def projected(self, signals: np.ndarray, errors: Errors) -> np.ndarray:
        """Takes [signal, window, row] to [row, signal], less what `local` could explain."""
        return (signals - self._regress(signals, errors.basis) @ errors.basis)[:, self.is_row].T

    def whiten(self, transfer: Transfer, signals: np.ndarray) -> np.ndarray:
        return self._filter(self._whitening(np.array(transfer.noise)), signals)

    def past_means(self, signal: np.ndarray) -> np.ndarray:
        """Returns each M_k of a signal, as [k, window, row]."""
        return self._filter(self.means[:, None], signal)

    def forced(self, channel: Channel, pole: tuple[float, ...], u: np.ndarray) -> np.ndarray:
        """Returns a channel's response to an input as [window, row], which begins PAST earlier."""
        return self._run(channel, pole, u)[0]

    def _whitening(self, noise: np.ndarray) -> np.ndarray:
        return np.prod(1 - noise[:, None] * self.means[: len(noise)], axis=0)

    def _filter(self, spectrum: np.ndarray, signals: np.ndarray) -> np.ndarray:
        return irfft(spectrum * rfft(signals, self.size), self.size)[..., : self.windows.length]

    def _regress(self, signals: np.ndarray, basis: np.ndarray) -> np.ndarray:
        """Returns the least-squares weights of the basis, as [signal, window, entry]."""
        norms = np.linalg.norm(basis, axis=1)[:, None] + TINY
        masked = basis / norms * self.is_row[:, None]
        gram = masked @ masked.mT + RIDGE * np.eye(len(basis))
        weights = np.linalg.solve(gram, masked @ signals.transpose(1, 2, 0)) / norms
        return weights.transpose(2, 0, 1)

    def _remainder(self, transfer: Transfer) -> tuple[np.ndarray, np.ndarray]:
        """Returns y - sum of G u, and the responses to each local parameter."""
        remainder = _all_pass(self.y, transfer.pole)
        modes = []
        for place, channel in transfer.channels.items():
            forced, free = self.response(place, channel, transfer.pole)
            remainder = remainder - forced
            modes.append(free)
        ones = np.ones((1, self.windows.length))
        if self.starts_at_rest or not modes:
            return remainder, _all_pass(ones, transfer.pole)
        # A load adds a constant to the change of the output, which is a chain's last state.
        impulse = modes[0][-1:]
        return remainder, np.vstack([*modes, impulse.cumsum(axis=1) - impulse])

    def _response(
        self, place: int, channel: Channel, pole: tuple[float, ...]
    ) -> tuple[np.ndarray, np.ndarray]:
        return self._run(channel, pole, self.u[..., place])

    def _run(
        self, channel: Channel, pole: tuple[float, ...], u: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the output's response to the input, and to each initial state as [state, row]."""
        whole, fraction = divmod(channel.delay, 1)
        chain = channel.matrices(pole)
        full, part = expm(np.array([chain, (1 - fraction) * chain]))
        a = full[1:, 1:]
        if pole and pole[0] < 0:
            a[-1, -1] = 1 / a[-1, -1]
        rows = slice(PAST - int(whole) - 1, PAST - int(whole) + self.windows.length)
        newer = part[1:, 0]
        forced = _states(a, newer, full[1:, 0] - newer, u[:, rows], start=0.0)[..., -1]
        # The transposed recurrence gives the last row of each power of A in one run.
        none = np.zeros(len(a))
        free = _states(a.T, none, none, u[:1, rows], start=np.eye(len(a))[-1])
        return forced, free[0].T

    def _bounds(self, transfer: Transfer) -> np.ndarray:
        """Returns the lowest and the highest `flat`.

        No lag is longer than a window. Beside a zero it must settle within one, since a slower lag
        that the zero nearly cancels could follow a drift, and turn the gain's sign.
        """
        anything = (-np.inf, np.inf)
        bounds: list[Sequence[float]] = []
        for channel in transfer.channels.values():
            longest = self.windows.length / (SETTLES if channel.lead else 1)
            bounds += [anything, (0, LONGEST_DELAY - 1)]
            bounds += [(SHORTEST_LAG, longest)] * len(channel.lags)
            bounds += [(1 / np.pi, longest), (0, 2)][: len(channel.pair)]
            bounds += [anything] * len(channel.lead)
        bounds += [(-FASTEST_GROWTH, 1 / SHORTEST_LAG)] * len(transfer.pole)
        return np.transpose([*bounds, (-0.999, 0.999)] + [(0, 0.999)] * (len(transfer.noise) - 1))


def _all_pass(signals: np.ndarray, pole: tuple[float, ...]) -> np.ndarray:
    if not pole or pole[0] >= 0:
        return signals
    p = np.exp(-np.array(pole))
    padded = np.pad(signals, ((0, 0), (1, 0)))
    return signals + _states(1 / p[None], 1 / p - p, 0 * p, padded, start=0.0)[..., 0]


def _states(
    a: np.ndarray, newer: np.ndarray, older: np.ndarray, u: np.ndarray, start: Any
) -> np.ndarray:
    """Runs x[t + 1] = a x[t] + newer u[t + 1] + older u[t], and returns [window, row, state]."""
    n = len(a)
    rows = np.empty((len(u), u.shape[1] - 1, n + 3))
    rows[0, 0, :n] = start
    rows[..., n] = u[:, 1:]
    rows[..., n + 1] = u[:, :-1]
    rows[..., n + 2] = 1
    rows[:, -1, n + 2] = 0  # Nothing carries over to the next window.
    _recurrence(n)(rows.reshape(-1, n + 3), np.column_stack([a, newer, older]).ravel())
    return rows[..., :n]


@cache
def _recurrence(order: int) -> Kernel:
    width = order + 3

    def next_state(row: list[Any]) -> list[Any]:
        matrix = np.reshape(row[width:], (order, -1))
        return [row[width - 1] * value + TINY for value in matrix @ np.array(row[: width - 1])]

    return Kernel(next_state, width, "scan", order * (order + 2))

"""Levenberg and Marquardt's method, on the error of a free-running simulation."""

from typing import NamedTuple

import numpy as np

from rltrain.fitting.simulation import LONGEST_DELAY, Simulation, Windows
from rltrain.plants.models.state_space import StateSpace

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

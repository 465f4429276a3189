"""Fits a model's parameters to the error of a free run, by Levenberg and Marquardt's method.

With the model's parameters p, each window's local parameters q (see simulation.py), and the mean
squared error m[o] of each output, the objective is

    mean over o of log m[o]  +  sum of decay p^2  +  sum of decay q^2

The logarithm gives the maximum-likelihood fit for sensors whose noise levels are unknown, so the
outputs need no weights. An iteration scales each output's errors e and sensitivities J by
1 / sqrt(m[o]), and solves the damped Gauss-Newton equations

    (H + damping diag(H)) step = -gradient,    H = J'J + decay,    gradient = J'e + decay (p, q)

A window's q acts on that window alone, so H has blocks [[P, C'], [C, Q]] with Q block-diagonal.
Eliminating q leaves a system of p's size (the Schur complement), however many windows there are:

    (P - C' Q^-1 C) step_p = C' Q^-1 gradient_q - gradient_p
    step_q = -Q^-1 (gradient_q + C step_p)
"""

from typing import NamedTuple

import numpy as np

from rltrain.control.models.fitted import StateSpace
from rltrain.control.sysid.simulation import LONGEST_DELAY, Simulation, Windows

ERROR_FLOOR = (
    1e-4  # Errors below this share of an output's spread gain nothing, so log m is finite.
)
WEIGHT_DECAY = 1e-2  # More decay makes the network smoother, and less able to bend.
ABSENT_DECAY = 1e9  # This decay holds a weight of W that starts at zero, as it is no connection.
LOAD_DECAY = 0.05  # This decay centres the loads, which could otherwise trade with L's constant.
FIRST_DAMPING = 1e-2
LEAST_DAMPING = 1e-10  # Some damping always remains, since states can be rescaled without effect.
MOST_DAMPING = 1e6  # If a step this short does not help, the fit is at a minimum.
PATIENCE = 5  # The fit stops once this many iterations together gain less than LEAST_GAIN.
LEAST_GAIN = 3e-3  # This is 0.3% of the mean squared error.
CORRELATED_ROWS = 10  # This many neighbouring errors count as one independent error.
LOCAL_ITERATIONS = 20  # A linear model needs one, but a network may need shortened steps.


class Candidate(NamedTuple):
    """A model that has been fitted to some windows."""

    model: StateSpace
    local: np.ndarray  # Each window has a row: its initial state, and then its loads if any.
    states: np.ndarray  # The run went through these, as [row, state] over all windows.
    errors: np.ndarray  # Each output has this root mean square error.
    objective: float

    @property
    def has_loads(self) -> bool:
        return self.local.shape[1] > self.model.order


def optimise(model: StateSpace, local: np.ndarray, windows: Windows, iterations: int) -> Candidate:
    """Lowers the objective from this first guess, for at most so many iterations."""
    run = Simulation(model, local, windows)
    objective = _Objective(run)
    damping = FIRST_DAMPING
    history = [objective(run)]
    for _ in range(iterations):
        equations = _NormalEquations(run, objective)
        while damping < MOST_DAMPING:
            trial = equations.step(damping)
            if trial and objective(trial) < history[-1] and _growth(trial) <= max(_growth(run), 1):
                break
            damping *= 5
        if not trial or damping >= MOST_DAMPING:
            break
        run = trial
        damping = max(damping / 4, LEAST_DAMPING)
        history.append(objective(run))
        if len(history) > PATIENCE and history[-1 - PATIENCE] - history[-1] < LEAST_GAIN:
            break
    return Candidate(
        model=run.model._replace(hidden=run.model.hidden * (model.hidden != 0)),
        local=run.local,
        states=run.states[windows.weights > 0],
        errors=np.sqrt(objective.mean_squares(run)),
        objective=history[-1],
    )


def estimate_local(candidate: Candidate, windows: Windows, seen: int) -> np.ndarray:
    """Returns the local parameters of new windows, estimated from their first `seen` rows.

    Gauss-Newton steps find the most probable values, under a Gaussian prior that is centred on the
    states which the candidate has gone through and on no load.
    """
    model = candidate.model
    head = windows.head(seen)
    loads = candidate.local[:, model.order :]
    mean = np.append(candidate.states.mean(axis=0), 0 * loads[0])
    spread = np.append(3 * candidate.states.std(axis=0), loads.std(axis=0)) + 1e-6
    count, _, outputs = head.y.shape
    local = np.tile(mean, (count, 1))
    local[:, :outputs] = head.y[:, 0]
    scale = np.sqrt(head.weights / CORRELATED_ROWS)[..., None] / candidate.errors

    def cost(run: Simulation) -> np.ndarray:
        prior = ((run.local - mean) / spread) ** 2
        return ((run.errors * scale) ** 2).sum(axis=(1, 2)) + prior.sum(axis=1)

    step_size = np.ones((count, 1))
    for _ in range(LOCAL_ITERATIONS if len(model.hidden) else 1):
        run = Simulation(model, local, head)
        jacobian = run.sensitivities(by_model=False) * scale[..., None]
        jacobian = jacobian.reshape(count, -1, len(mean))
        gradient = jacobian.mT @ (run.errors * scale).reshape(count, -1, 1)
        gradient += ((local - mean) / spread**2)[..., None]
        step = np.linalg.solve(jacobian.mT @ jacobian + np.diag(spread**-2), gradient)[..., 0]
        trial = local - step_size * np.nan_to_num(step)
        is_better = (cost(Simulation(model, trial, head)) <= cost(run))[:, None]
        local = np.where(is_better, trial, local)
        step_size = np.where(is_better, 1.0, step_size / 3)
    return local


class _Objective:
    """The objective of the module's docstring, with decays that suit the first guess's run."""

    def __init__(self, run: Simulation) -> None:
        model = run.model
        self.weights = run.windows.weights / run.windows.weights.sum()
        # V adds to a state's change, so its decay is relative to how fast that state moves.
        rates = np.diff(run.states, axis=1).std(axis=(0, 1))[:, None] + 1e-6
        self.model_decay = StateSpace(
            linear=np.zeros_like(model.linear),
            hidden=np.where(model.hidden == 0, ABSENT_DECAY, WEIGHT_DECAY),
            mixing=np.broadcast_to(WEIGHT_DECAY / rates**2, model.mixing.shape),
            delays=np.zeros_like(model.delays),
        ).flat()
        is_load = np.arange(run.local.shape[1]) >= model.order
        self.local_decay = is_load * LOAD_DECAY / len(run.local)

    def mean_squares(self, run: Simulation) -> np.ndarray:
        return np.einsum("wr,wro->o", self.weights, run.errors**2) + ERROR_FLOOR**2

    def __call__(self, run: Simulation) -> float:
        penalty = self.model_decay @ run.model.flat() ** 2 + (self.local_decay * run.local**2).sum()
        return float(np.log(self.mean_squares(run)).mean() + penalty)


class _NormalEquations:
    """The Gauss-Newton equations at one run, which can be solved for any damping."""

    def __init__(self, run: Simulation, objective: _Objective) -> None:
        self.run = run
        self.flat = run.model.flat()
        size = len(self.flat)
        count, local_size = run.local.shape
        squares = objective.mean_squares(run)
        scale = np.sqrt(objective.weights[..., None] / squares / len(squares))
        jacobian = (run.sensitivities() * scale[..., None]).reshape(count, -1, size + local_size)
        hessians = jacobian.mT @ jacobian
        gradients = jacobian.mT @ (run.errors * scale).reshape(count, -1, 1)
        self.p = hessians[:, :size, :size].sum(axis=0) + np.diag(objective.model_decay)
        self.q = hessians[:, size:, size:] + np.diag(objective.local_decay)
        self.gradient_p = gradients[:, :size, 0].sum(axis=0) + objective.model_decay * self.flat
        gradient_q = gradients[:, size:] + (objective.local_decay * run.local)[..., None]
        # gradient_q is a last column beside C, so that one solve with Q serves both.
        self.c = np.concatenate([hessians[:, size:, :size], gradient_q], axis=2)
        # A delay that is zero and wants to fall stays where it is.
        is_delay = np.arange(size) >= size - len(run.model.delays)
        self.free = np.flatnonzero(~(is_delay & (self.flat <= 0) & (self.gradient_p > 0)))

    def step(self, damping: float) -> Simulation | None:
        """Returns the run after one step, or None if the step is not finite."""
        if not (np.isfinite(self.p).all() and np.isfinite(self.q).all()):
            return None
        solved = np.linalg.solve(_damped(self.q, damping), self.c)
        eliminated = np.einsum("woa,wob->ab", self.c[..., :-1], solved)
        matrix = _damped(self.p, damping) - eliminated[:, :-1]
        right_side = eliminated[:, -1] - self.gradient_p
        free = self.free
        step = np.zeros_like(self.flat)
        step[free] = np.linalg.solve(matrix[np.ix_(free, free)], right_side[free])
        local = self.run.local - solved[..., -1] - solved[..., :-1] @ step
        if not (np.isfinite(step).all() and np.isfinite(local).all()):
            return None
        model = self.run.model.like(self.flat + step)
        model = model._replace(delays=model.delays.clip(0, LONGEST_DELAY))
        return Simulation(model, local, self.run.windows)


def _damped(matrix: np.ndarray, damping: float) -> np.ndarray:
    """Damps each parameter by its own curvature, plus a floor for one that has no effect yet."""
    diagonal = np.diagonal(matrix, axis1=-2, axis2=-1)
    return matrix + np.eye(matrix.shape[-1]) * (damping * (diagonal + 1e-2) + 1e-12)[..., None]


def _growth(run: Simulation) -> float:
    """Returns the logarithm of a linear model's growth over a window, and 0 for any other model.

    A step must not raise it above 1, since well-chosen initial states could hide an unstable pole.
    """
    model = run.model
    if len(model.hidden):
        return 0.0
    poles = 1 + np.linalg.eigvals(model.linear[:, : model.order])
    return run.windows.length * float(np.log(np.abs(poles).max() + 1e-9))

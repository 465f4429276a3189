"""First guesses: the simplest model, one with more states, and one with a nonlinear part."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from rltrain.control.models.fitted import StateSpace
from rltrain.control.sysid.simulation import LONGEST_DELAY, Fitted, Simulation, Windows

Guess = tuple[StateSpace, np.ndarray]  # and each window's own numbers
MOST_UNITS = 8


def _linear(matrix: np.ndarray, delays: np.ndarray) -> StateSpace:
    return StateSpace(matrix, np.zeros((0, matrix.shape[1])), np.zeros((len(matrix), 0)), delays)


def simplest(windows: Windows) -> Iterator[Guess]:
    """A lag for each output, behind dead times that double. Each window has a load."""
    (count, rows, outputs), inputs = windows.y.shape, windows.u.shape[2]
    own = np.hstack([windows.y[:, 0], np.zeros((count, inputs))])
    is_known = windows.weights[:, 1:] > 0
    for delay in (0, *2 ** np.arange(int(np.log2(min(rows / 3, LONGEST_DELAY))) + 1)):
        delays = np.full(inputs, delay + 0.25)
        u = windows.delayed(delays)[0][:, :-1][is_known]
        pushes = np.linalg.lstsq(u, np.diff(windows.y, axis=1)[is_known])[0].T
        lags = -8 / rows * np.eye(outputs)
        yield _linear(np.hstack([lags, pushes, np.zeros((outputs, 1))]), delays), own


def in_series(windows: Windows) -> Iterator[Guess]:
    """A lag before each output's own. A fit without it may be too poor to build on."""
    rows = windows.y.shape[1]
    for (model, own), lag in product(list(simplest(windows))[:4], (rows / 30, rows / 8)):
        yield _lagged(model, own, windows, max(lag, 1.5), model.delays)


def with_other_delays(fitted: Fitted) -> Iterator[Guess]:
    """The error has a dip at each whole sample, in which a descent may stick."""
    delays = fitted.model.delays
    for j, delay in enumerate(delays):
        for other in (delay / 2, delay + 1.5, 2 * delay + 4):
            changed = np.where(np.arange(len(delays)) == j, min(other, LONGEST_DELAY), delays)
            yield fitted.model._replace(delays=changed), fitted.own


def _grown(model: StateSpace, own: np.ndarray, more: int) -> tuple[np.ndarray, np.ndarray]:
    """The matrix and the windows' own numbers, with further states that do nothing yet."""
    places = [model.order] * more
    matrix = np.insert(model.linear, places, 0, axis=1)
    return np.pad(matrix, ((0, more), (0, 0))), np.insert(own, places, 0, axis=1)


def _lagged(
    model: StateSpace, own: np.ndarray, windows: Windows, lag: float, delays: np.ndarray
) -> Guess:
    """With a lag between the inputs' strongest combination and the rest."""
    (matrix, own), n = _grown(model, own, 1), model.order
    direction = np.linalg.svd(matrix[:, n + 1 : -1])[2][0]
    matrix[:, n] = matrix[:, n + 1 : -1] @ direction
    matrix[:, n + 1 : -1] -= np.outer(matrix[:, n], direction)
    matrix[n, n:-1] = np.append(-1, direction) / lag
    own[:, n] = windows.delayed(delays)[0][:, 0] @ direction
    return _linear(matrix, delays), own


def with_a_state(fitted: Fitted, windows: Windows, rng: np.random.Generator) -> Iterator[Guess]:
    n, delays, rows = fitted.model.order, fitted.model.delays, windows.y.shape[1]
    for lag in (max(0.6 * delays.max(), 1.5), max(rows / 30, 1.5)):  # it may have passed for delay
        yield _lagged(*fitted[:2], windows, lag, (delays - lag).clip(0.25))
    for lag in (max(rows / 30, 1.5), rows / 4):
        matrix, own = _grown(*fitted[:2], 1)
        matrix[n] = rng.normal(0, 0.5 / lag, matrix.shape[1])
        matrix[n, n] = -1 / lag
        yield _linear(matrix, delays), own


def with_a_resonance(fitted: Fitted, windows: Windows) -> Guess:
    """Two states that ring where the error does."""
    errors = Simulation(fitted.model, fitted.own, windows).errors * windows.weights[..., None]
    power = (np.abs(np.fft.rfft(errors, axis=1)) ** 2).sum(axis=(0, 2))
    cycles = max(int(np.argmax(power * np.sqrt(np.arange(len(power))))), 1)
    turn = 2 * np.pi * cycles / errors.shape[1]
    pole = np.exp(turn * (-0.1 + 1j)) - 1
    (matrix, own), n = _grown(*fitted[:2], 2), fitted.model.order
    matrix[n:, n : n + 2] = [[pole.real, pole.imag], [-pole.imag, pole.real]]
    matrix[n + 1, n + 2 : -1] = turn
    return _linear(matrix, fitted.model.delays), own


def standardised(fitted: Fitted, outputs: int) -> Fitted:
    """The same linear model, whose hidden states have no mean and a spread of 1.

    Where they can be, the first of them are the outputs' speeds.
    """
    n, matrix = fitted.model.order, fitted.model.linear
    turn = np.eye(n)
    if n >= 2 * outputs and np.linalg.cond(matrix[:outputs, outputs : 2 * outputs]) < 1e3:
        turn[outputs : 2 * outputs] = matrix[:outputs, :n]
    turn[outputs:] /= (fitted.states @ turn.T).std(axis=0)[outputs:, None] + 1e-12
    mean = turn @ fitted.states.mean(axis=0) * (np.arange(n) >= outputs)
    by_state = matrix[:, :n] @ np.linalg.pinv(turn)
    matrix = turn @ np.column_stack([by_state, matrix[:, n:-1], matrix[:, -1] + by_state @ mean])
    own = np.hstack([fitted.own[:, :n] @ turn.T - mean, fitted.own[:, n:]])
    model = fitted.model._replace(linear=matrix)
    return fitted._replace(model=model, own=own, states=fitted.states @ turn.T - mean)


def sights(model: StateSpace, outputs: int) -> list[range]:
    """What a network may read, from the least on: the hidden states, all states, and the inputs.

    A log in closed loop ties these together, so one that is not needed would stand in for another.
    """
    n = model.order
    return [seen for seen in (range(outputs, n), range(n), range(n + len(model.delays))) if seen]


def with_a_network(fitted: Fitted, outputs: int, seen: range, rng: np.random.Generator) -> Guess:
    """It starts without effect, and its units bend where plants often do."""
    linear, _, _, delays = fitted.model
    hidden = np.zeros((min(4 * len(seen), MOST_UNITS + 2 * (outputs - 1)), linear.shape[1]))
    hidden[:, seen] = rng.normal(0, 0.2, (len(hidden), len(seen)))
    for k, row in enumerate(hidden):  # at some level of one signal, as a saturation does
        row[seen[k % len(seen)]] = steepness = rng.uniform(0.7, 2.5)
        row[-1] = steepness * rng.uniform(-1.5, 1.5)
    if len(linear) >= 2 * outputs:  # and where an output turns round, as dry friction does
        for i in range(outputs):
            hidden[-1 - i, [outputs + i, -1]] = 6, 6 * linear[i, -1] / linear[i, outputs + i]
    mixing = np.zeros((len(linear), len(hidden)))
    return StateSpace(linear, np.nan_to_num(hidden).clip(-10, 10), mixing, delays), fitted.own

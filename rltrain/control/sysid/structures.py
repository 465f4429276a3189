"""First guesses for each model structure: the simplest model, more states, and a network.

The optimiser only finds a nearby minimum, so each larger structure starts from a smaller fit. The
matrix L of models/fitted.py has columns for the states, then the inputs, then the constant 1. In
its terms, with time constants T in samples, the building blocks are

    a lag:          x[t + 1] - x[t] = (v[t] - x[t]) / T,  where v combines the inputs
    a resonance:    two states with the poles exp(w (-DAMPING_RATIO +- i)),  w in radians a sample
    a network:      V = 0, so that the linear fit is unchanged at first, and a random W
"""

from collections.abc import Iterator
from itertools import islice, product
from typing import NamedTuple

import numpy as np

from rltrain.control.models.fitted import StateSpace
from rltrain.control.sysid.optimiser import Candidate
from rltrain.control.sysid.simulation import LONGEST_DELAY, Simulation, Windows

SHORTEST_LAG = 1.5  # A faster lag, in samples, could not be told from a dead time.
DELAY_OFFSET = 0.25  # Guesses avoid whole samples, where the error has a kink.
DAMPING_RATIO = 0.1  # A new resonance is lightly damped, so that it shows in the outputs.
MOST_UNITS = 8  # More units fit more bends, and more noise. Each further output adds two.
FRICTION_STEEPNESS = 6  # A unit this steep switches within a third of a speed's spread.


class Guess(NamedTuple):
    """A model and the windows' local parameters, from which the optimiser starts."""

    model: StateSpace
    local: np.ndarray


def simplest(windows: Windows) -> Iterator[Guess]:
    """Yields one lag for each output, behind dead times that double. Each window has a load."""
    count, rows, outputs = windows.y.shape
    inputs = windows.u.shape[2]
    local = np.hstack([windows.y[:, 0], np.zeros((count, inputs))])
    is_known = windows.weights[:, 1:] > 0
    changes = np.diff(windows.y, axis=1)[is_known]
    lags = -8 / rows * np.eye(outputs)  # The time constant is an eighth of a window.
    doublings = int(np.log2(min(rows / 3, LONGEST_DELAY)))
    for delay in (0, *2 ** np.arange(doublings + 1)):
        delays = np.full(inputs, delay + DELAY_OFFSET)
        u, _ = windows.delayed(delays)
        gains = np.linalg.lstsq(u[:, :-1][is_known], changes)[0].T
        yield Guess(
            StateSpace.of_linear(np.hstack([lags, gains, np.zeros((outputs, 1))]), delays), local
        )


def two_lags(windows: Windows) -> Iterator[Guess]:
    """Yields two lags in series, for plants on which the fit of one is too poor to build on."""
    lags = (windows.length / 30, windows.length / 8)
    for (model, local), lag in product(islice(simplest(windows), 4), lags):
        yield _with_a_lag(model, local, windows, max(lag, SHORTEST_LAG), model.delays)


def with_other_delays(candidate: Candidate) -> Iterator[Guess]:
    """Yields jumps of each delay, since the error has a local minimum at each whole sample."""
    model = candidate.model
    for place, delay in enumerate(model.delays):
        for other in (delay / 2, delay + 1.5, 2 * delay + 4):
            delays = model.delays.copy()
            delays[place] = min(other, LONGEST_DELAY)
            yield Guess(model._replace(delays=delays), candidate.local)


def with_a_state(
    candidate: Candidate, windows: Windows, rng: np.random.Generator
) -> Iterator[Guess]:
    """Yields models with one more state: a lag after the inputs, or a randomly driven one."""
    model = candidate.model
    n = model.order
    fast = max(windows.length / 30, SHORTEST_LAG)
    # The smaller model may have taken a lag for dead time, so the new lag shortens the delays.
    for lag in (max(0.6 * model.delays.max(), SHORTEST_LAG), fast):
        delays = (model.delays - lag).clip(DELAY_OFFSET)
        yield _with_a_lag(model, candidate.local, windows, lag, delays)
    for lag in (fast, windows.length / 4):
        matrix, local = _grown(model, candidate.local, 1)
        matrix[n] = rng.normal(0, 0.5 / lag, matrix.shape[1])
        matrix[n, n] = -1 / lag
        yield Guess(StateSpace.of_linear(matrix, model.delays), local)


def with_a_resonance(candidate: Candidate, windows: Windows) -> Guess:
    """Returns a model with two more states, which ring at the peak of the error's spectrum."""
    model = candidate.model
    n = model.order
    errors = Simulation(model, candidate.local, windows).errors * windows.weights[..., None]
    power = (np.abs(np.fft.rfft(errors, axis=1)) ** 2).sum(axis=(0, 2))
    # The square root favours a true peak over slow drift.
    cycles = max(int(np.argmax(power * np.sqrt(np.arange(len(power))))), 1)
    frequency = 2 * np.pi * cycles / windows.length
    pole = np.exp(frequency * (-DAMPING_RATIO + 1j)) - 1
    matrix, local = _grown(model, candidate.local, 2)
    matrix[n:, n : n + 2] = [[pole.real, pole.imag], [-pole.imag, pole.real]]
    matrix[n + 1, n + 2 : -1] = frequency
    return Guess(StateSpace.of_linear(matrix, model.delays), local)


def standardised(candidate: Candidate, outputs: int) -> Candidate:
    """Returns the same linear model in the states T x - mean, which suit a network.

    The hidden states get a mean of 0 and a spread of 1. Where the model allows it, the first of
    them become the outputs' speeds.
    """
    n = candidate.model.order
    matrix = candidate.model.linear
    speeds = slice(outputs, 2 * outputs)
    transform = np.eye(n)
    if n >= 2 * outputs and np.linalg.cond(matrix[:outputs, speeds]) < 1e3:
        transform[speeds] = matrix[:outputs, :n]
    transform[outputs:] /= (candidate.states @ transform.T).std(axis=0)[outputs:, None] + 1e-12
    mean = transform @ candidate.states.mean(axis=0) * (np.arange(n) >= outputs)
    by_state = matrix[:, :n] @ np.linalg.pinv(transform)
    constant = matrix[:, -1] + by_state @ mean
    matrix = transform @ np.column_stack([by_state, matrix[:, n:-1], constant])
    return candidate._replace(
        model=candidate.model._replace(linear=matrix),
        local=np.hstack([candidate.local[:, :n] @ transform.T - mean, candidate.local[:, n:]]),
        states=candidate.states @ transform.T - mean,
    )


def padded(candidate: Candidate, order: int) -> Candidate:
    """Returns the same linear model with further states, which stay at zero."""
    n = candidate.model.order
    matrix, local = _grown(candidate.model, candidate.local, order - n)
    matrix[n:, n:order] = -np.eye(order - n)
    return candidate._replace(
        model=StateSpace.of_linear(matrix, candidate.model.delays),
        local=local,
        states=np.pad(candidate.states, ((0, 0), (0, order - n))),
    )


def network_inputs(model: StateSpace, outputs: int) -> list[range]:
    """Returns the parts of z that a network may read: hidden states, all states, or inputs too.

    The smallest comes first. A closed loop ties these signals together, so a network could let one
    that it does not need stand in for another.
    """
    n = model.order
    choices = (range(outputs, n), range(n), range(n + len(model.delays)))
    return [columns for columns in choices if columns]


def with_a_network(
    candidate: Candidate, outputs: int, columns: range, rng: np.random.Generator
) -> Guess:
    """Adds a network that reads these columns of z, and whose units bend where plants often do."""
    linear, _, _, delays = candidate.model
    units = min(4 * len(columns), MOST_UNITS + 2 * (outputs - 1))
    hidden = np.zeros((units, linear.shape[1]))
    hidden[:, columns] = rng.normal(0, 0.2, (units, len(columns)))
    # Each unit bends at some level of one signal, as a saturation does.
    for unit, row in enumerate(hidden):
        steepness = rng.uniform(0.7, 2.5)
        row[columns[unit % len(columns)]] = steepness
        row[-1] = steepness * rng.uniform(-1.5, 1.5)
    # The last units switch where an output's speed changes sign, as dry friction does.
    if len(linear) >= 2 * outputs:
        for output in range(outputs):
            speed = outputs + output
            row = hidden[-1 - output]
            row[speed] = FRICTION_STEEPNESS
            row[-1] = FRICTION_STEEPNESS * linear[output, -1] / linear[output, speed]
    hidden = np.nan_to_num(hidden).clip(-10, 10)
    mixing = np.zeros((len(linear), units))
    return Guess(StateSpace(linear, hidden, mixing, delays), candidate.local)


def _grown(model: StateSpace, local: np.ndarray, more: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns L and the local parameters with `more` states, which do nothing yet."""
    places = [model.order] * more
    matrix = np.insert(model.linear, places, 0, axis=1)
    return np.pad(matrix, ((0, more), (0, 0))), np.insert(local, places, 0, axis=1)


def _with_a_lag(
    model: StateSpace, local: np.ndarray, windows: Windows, lag: float, delays: np.ndarray
) -> Guess:
    """Puts a lag between the inputs' strongest combination and the rest of the model."""
    n = model.order
    matrix, local = _grown(model, local, 1)
    inputs = slice(n + 1, -1)
    direction = np.linalg.svd(matrix[:, inputs]).Vh[0]
    matrix[:, n] = matrix[:, inputs] @ direction
    matrix[:, inputs] -= np.outer(matrix[:, n], direction)
    matrix[n, n:-1] = np.append(-1, direction) / lag
    u, _ = windows.delayed(delays)
    local[:, n] = u[:, 0] @ direction
    return Guess(StateSpace.of_linear(matrix, delays), local)

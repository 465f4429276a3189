"""A loop's gain, delay and disk margins, at the worst of its operating points.

T(w) is the linearised loop of settling.py, from a load on the inputs to minus the commands. If one
input is multiplied by k while the other loops stay closed, a pole reaches the unit circle where

    k = 1 - 1 / T[j, j](w)

    gain margin    the smallest of k and 1 / k, over the frequencies at which k is real and positive
    delay margin   the smallest (-angle(k) mod 2 pi) / w, over the frequencies at which |k| = 1
    disk margin    (2 + a) / (2 - a),   a = 1 / max over w of  |D (I / 2 - T) D^-1|

The disk margin is the factor by which the gains of all inputs may change at once, each up or down
(Seiler, Packard and Gahinet, 2020). |.| is the largest singular value, and the diagonal D balances
the matrix by Osborne's iteration. Any D gives a bound on the safe side.

Simulation then confirms each gain and delay margin at its worst point, since a bound, a rate limit
or friction can bring instability on sooner. The loop settles, the input changes, and a small load
step stirs it. A grid of changes up to nearly the margin brackets the first one that is unstable,
and a finer grid narrows that bracket. A loop without a linear model has only this search.

The size of a change is a position p from 0 to 1 on a logarithmic scale:

    factor = LARGEST_FACTOR ^ p        delay = d ((1 + longest / d) ^ p - 1),  d = DELAY_RESOLUTION
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import matrix_balance, schur

from rltrain.control import settling
from rltrain.control.linearisation import System
from rltrain.control.settling import ADAPTATIONS, LOAD_STEP, Rest, motion
from rltrain.control.simulation import ClosedLoop, ControllerFor

CHANGES = range(3)
MORE_GAIN, LESS_GAIN, MORE_DELAY = CHANGES
LARGEST_FACTOR = 30.0  # A loop with more margin than this has plenty, so the scale ends here.
DELAY_RESOLUTION = 0.05  # Below this many samples, the scale of delays turns from log to linear.
# These frequencies are in radians a sample. Each lightly damped pole adds some around its own.
FREQUENCIES = np.union1d(np.geomspace(1e-6, np.pi, 700), np.linspace(1e-3, np.pi, 700))
AROUND_A_POLE = np.sinh(np.linspace(-4, 4, 49))
LIGHTLY_DAMPED = 0.95
BALANCING_ROUNDS = 20
OPEN = 1e-3  # A loop whose T stays below this is open, as it is while friction holds the plant.

GRID_INTERVALS = (12, 10)  # Together the two grids find a factor to 30 ^ (1 / 120), which is 3%.
NEARLY = 0.9  # The grid ends at this share of a linear margin's position.
# A change is unstable if the motion keeps this share from one window to the next. Less gain makes
# any loop slow, so there the motion must grow. Only clear growth overrules a linear model.
KEPT_MOTION = np.array([0.9, 1.05, 0.9])
OVERRULING = 2.0
ABOVE_NOMINAL = 3  # A plant's own noise moves any loop, so motion must stand out from the nominal.
NOISE_FLOOR = 2e-4  # Rounding alone may leave this much motion.
# Motion far larger than the load step that caused it is an oscillation, even if it does not grow.
LARGE_MOTION = 20 * LOAD_STEP
LARGE_ERROR = 0.25  # This catches a loop that has run into an input's bound and lies still there.


class Margins(NamedTuple):
    """Each is NaN for a loop that is unstable, and for an input that is always at a bound."""

    gain: np.ndarray  # Each input has a factor, up or down.
    delay: np.ndarray  # Each input has a time, in the plant's unit.
    disk: float  # This is NaN too without a linear model.
    # These are the frequencies, and at each the largest gain of I - T at any operating point.
    sensitivity: tuple[np.ndarray, np.ndarray] | None


def margins(loop: ClosedLoop, rest: Rest, controller_for: ControllerFor | None) -> Margins:
    """Without a controller, they are the linear model's alone. Each is at most its scale's end."""
    task = loop.task
    longest = task.steps / 4
    is_free = ~rest.is_pinned & ~rest.is_out_of_reach[:, None]
    if any(rest.instabilities) or rest.is_stuck.any() or not is_free.any():
        nothing = np.full(len(task.inputs), np.nan)
        return Margins(nothing, nothing, np.nan, None)

    positions = np.ones((*is_free.shape, len(CHANGES)))  # [point, input, change]
    is_linear = np.zeros(len(is_free), bool)
    disks = []
    sensitivities = []
    for point in np.flatnonzero(is_free.any(axis=1)):
        system = rest.loops[point]
        if not system:
            continue
        frequencies, t = frequency_response(system)
        if np.abs(t).max() < OPEN:
            continue
        is_linear[point] = True
        for j in range(len(task.inputs)):
            positions[point, j] = _positions(*single_margins(frequencies, t[:, j, j]), longest)
        disks.append(disk_margin(t))
        peaks = np.linalg.norm(np.eye(t.shape[1]) - t, 2, axis=(1, 2))
        sensitivities.append(np.interp(FREQUENCIES, frequencies, peaks))

    # A point with a linear model is tried only where it is the worst, and any other always.
    positions[~is_free] = np.inf
    points = np.arange(len(positions))[:, None, None]
    is_tried = ((points == positions.argmin(axis=0)) | ~is_linear[points]) & is_free[..., None]
    trials = np.argwhere(is_tried)
    has_model = is_linear[trials[:, 0]]
    if controller_for:
        linear = positions[is_tried]
        positions[is_tried] = _confirmed(loop, controller_for, trials, linear, has_model)
    worst = np.where(is_free.any(axis=0)[:, None], positions.min(axis=0), np.nan)
    factors, delays = _factors_and_delays(worst, longest)
    gain = factors[:, [MORE_GAIN, LESS_GAIN]].min(axis=1)
    return Margins(
        gain=gain,
        delay=delays[:, MORE_DELAY] * task.dt,
        disk=min(*disks, np.nanmin(gain)) if disks else np.nan,
        sensitivity=(FREQUENCIES / task.dt, np.max(sensitivities, axis=0)) if disks else None,
    )


def frequency_response(system: System) -> tuple[np.ndarray, np.ndarray]:
    """Returns frequencies that resolve each resonance, and the response at each of them."""
    with np.errstate(invalid="ignore"):  # SciPy casts the scales to integers, which it then drops.
        balanced, (scale, _) = matrix_balance(system.a, permute=False, separate=True)
    triangle, basis = schur(balanced, output="complex")
    poles = np.diag(triangle)
    poles = poles[(np.abs(poles) > LIGHTLY_DAMPED) & (poles.imag > 0), None]
    around = np.angle(poles) + (1 - np.abs(poles)) * AROUND_A_POLE
    frequencies = np.union1d(FREQUENCIES, around.clip(FREQUENCIES[0], np.pi))
    z = np.exp(1j * frequencies)[:, None]
    # Back substitution solves (z I - a) x = b for all frequencies at once.
    b = basis.conj().T @ (system.b / scale[:, None])
    x = np.zeros((len(b), len(z), b.shape[1]), complex)
    for i in reversed(range(len(b))):
        known = np.tensordot(triangle[i, i + 1 :], x[i + 1 :], 1)
        x[i] = (b[i] + known) / (z - triangle[i, i])
    return frequencies, np.tensordot(system.c * scale @ basis, x, 1).swapaxes(0, 1)


def single_margins(frequencies: np.ndarray, t: np.ndarray) -> tuple[float, float, float]:
    """Returns the factors up and down, and the delay in samples, for one input's T."""

    def where_zero(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        i = np.flatnonzero(values[:-1] * values[1:] < 0)
        share = values[i] / (values[i] - values[i + 1])
        crossings = frequencies[i] + share * np.diff(frequencies)[i]
        return crossings, t[i] + share * np.diff(t)[i]

    with np.errstate(all="ignore"):
        # T is real at both ends of the frequencies too.
        factors = 1 - 1 / np.append(where_zero(t.imag)[1], t[[0, -1]]).real
        crossovers, at_crossovers = where_zero(t.real - 0.5)
        delays = -np.angle(1 - 1 / at_crossovers) % (2 * np.pi) / crossovers
        up = factors[factors > 1].min(initial=np.inf)
        down = 1 / factors[factors < 1].max(initial=0)
    return up, down, delays.min(initial=np.inf)


def disk_margin(t: np.ndarray) -> float:
    """Takes T as [frequency, input, input]."""
    inputs = t.shape[1]
    m = np.eye(inputs) / 2 - t
    for j in list(range(inputs)) * BALANCING_ROUNDS * (inputs > 1):
        others = np.arange(inputs) != j
        row = np.linalg.norm(m[:, j, others], axis=1) + 1e-12
        column = np.linalg.norm(m[:, others, j], axis=1) + 1e-12
        factor = np.sqrt(column / row)[:, None]
        m[:, j] *= factor
        m[:, :, j] /= factor
    size = 1 / np.linalg.norm(m, 2, axis=(1, 2)).max()
    return min((2 + size) / max(2 - size, 1e-9), LARGEST_FACTOR)


def _positions(up: float, down: float, delay: float, longest: float) -> np.ndarray:
    of_delay = np.log1p(delay / DELAY_RESOLUTION) / np.log1p(longest / DELAY_RESOLUTION)
    return np.append(np.log([up, down]) / np.log(LARGEST_FACTOR), of_delay).clip(max=1)


def _factors_and_delays(positions: np.ndarray, longest: float) -> tuple[np.ndarray, np.ndarray]:
    """Reads positions on both scales. The delays are samples."""
    delays = DELAY_RESOLUTION * ((1 + longest / DELAY_RESOLUTION) ** positions - 1)
    return LARGEST_FACTOR**positions, delays


def _confirmed(
    loop: ClosedLoop,
    controller_for: ControllerFor,
    trials: np.ndarray,
    positions: np.ndarray,
    has_model: np.ndarray,
) -> np.ndarray:
    """Lowers each position to where simulation finds the loop unstable, if that comes sooner.

    Each row of `trials` is a point, an input and a change.
    """
    found = positions.copy()
    stable = np.zeros(len(trials))
    unstable = np.where(has_model, NEARLY, 1) * positions
    rows = np.arange(len(trials))
    for intervals in GRID_INTERVALS:
        grid = np.linspace(stable, unstable, intervals + 1).T
        is_unstable = _is_unstable(loop, controller_for, trials[rows], grid, has_model[rows])
        fails = is_unstable.any(axis=1)
        if not fails.any():
            break
        first = is_unstable.argmax(axis=1)[fails]
        stable = grid[fails, first - 1]
        unstable = grid[fails, first]
        rows = rows[fails]
        found[rows] = (stable + unstable) / 2
    return found


def _is_unstable(
    loop: ClosedLoop,
    controller_for: ControllerFor,
    trials: np.ndarray,
    grid: np.ndarray,
    has_model: np.ndarray,
) -> np.ndarray:
    """Tries each position of the grid. Its first column is the loop that the others must match."""
    task = loop.task
    # A plant that ends its own episodes must fit all five windows into one of them.
    window = task.steps if loop.simulation.follows_scenarios else task.steps // 5 + 1
    points, inputs, changes = trials.repeat(grid.shape[1], axis=0).T
    scenario = settling.operating_points(loop, 5 * window).take(points)
    positions = np.hstack([0 * grid[:, :1], grid[:, 1:]])
    factors, delays = _factors_and_delays(positions.ravel(), task.steps / 4)
    changed = (slice(2 * window, None), np.arange(grid.size), inputs)
    scenario.gain[changed] = np.choose(changes, [factors, 1 / factors, 1])
    scenario.delay[changed] += delays * (changes == MORE_DELAY)
    scenario.load[2 * window :] = LOAD_STEP
    # The operating point is found first, so that the gain acts about the settled input.
    scenario.adaptation[: 2 * window] = min(ADAPTATIONS / window, 1)
    simulation = loop.run(controller_for(grid.size), scenario)

    windows = np.split(simulation.commands[-3 * window :], 3)
    first, early, late = (motion(part).max(axis=1).reshape(grid.shape) for part in windows)
    errors = simulation.cost.errors(simulation.outputs[-window:], simulation.setpoints[-window:])
    error = errors.mean(axis=0).reshape(grid.shape)
    length = simulation.is_played.sum(axis=0).reshape(grid.shape)
    kept = KEPT_MOTION[trials[:, 2:]]
    has_model = has_model[:, None]
    background = ABOVE_NOMINAL * late[:, :1]
    grows = late > np.where(has_model, OVERRULING * np.maximum(first, early), kept * early)
    lasts = late > np.where(has_model, kept, kept / 2) * early
    is_unstable = grows & (late > background + NOISE_FLOOR)
    is_unstable |= lasts & (late > background + LARGE_MOTION)
    is_unstable |= ~has_model & (error > error[:, :1] + LARGE_ERROR)
    return is_unstable | (length < length[:, :1])

"""Puts a matrix of transfer functions into state space, with every coefficient kept.

Each entry gets its own states, in the controllable canonical form:

    G = (b1 s^(n-1) + ... + bn) / (s^n + a1 s^(n-1) + ... + an) + d

    A = [[-a1, ..., -an], [I, 0]]        B = [1, 0, ..., 0]'        C = [b1, ..., bn]        D = d

SciPy's `tf2ss` drops leading coefficients under 1e-14, which a slow plant in seconds has, and
python-control needs slycot for more than one input or output.

Entries that share an unstable pole would each have a copy of it. Feedback can hold only one
combination of the copies, and the others would grow until rounding spoils the outputs. So the
growing modes are reduced to a minimal form, by Kalman's decomposition.
"""

import math

import numpy as np
from numpy.linalg import norm
from scipy.linalg import block_diag, matrix_balance, schur, solve_sylvester

from rltrain.control.task import Task
from rltrain.support.errors import BadInput

Matrices = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]  # A, B, C and D
Entry = tuple[np.ndarray, np.ndarray]  # a numerator and a denominator, highest power first
Part = tuple[np.ndarray, np.ndarray, np.ndarray]  # A, B and C
Place = tuple[int, int]  # an output and an input

GROWTH = 10.0  # A mode that grows less than this in an episode cannot make rounding visible.
RANK_TOLERANCE = 1e-9  # A direction that is reached with a smaller share is due to rounding.


def realise(entries: list[list[Entry]], task: Task, period: float | None) -> Matrices:
    """Returns a state-space form of the entries, which are given as [output][input]."""
    direct = np.zeros((len(entries), len(entries[0])))
    growing: dict[Place, Part] = {}
    others: dict[Place, Part] = {}
    for i, j in np.ndindex(direct.shape):
        part, direct[i, j] = _canonical(*entries[i][j], task.plant)
        growing[i, j], others[i, j] = _split(part, period, task.duration)
    a, b, c = _joined(others, direct.shape)
    growing_a, growing_b, growing_c = _minimal(growing, direct.shape, period)
    return block_diag(growing_a, a), np.vstack([growing_b, b]), np.hstack([growing_c, c]), direct


def _canonical(numerator: np.ndarray, denominator: np.ndarray, name: str) -> tuple[Part, float]:
    numerator = np.trim_zeros(np.atleast_1d(numerator), "f")
    denominator = np.trim_zeros(np.atleast_1d(denominator), "f")
    if len(numerator) > len(denominator):
        raise BadInput(
            f"{name} has more zeros than poles, so it cannot be simulated. Give it more poles."
        )
    order = len(denominator) - 1
    numerator = np.pad(numerator, (order + 1 - len(numerator), 0)) / denominator[0]
    denominator = denominator / denominator[0]
    a = np.eye(order, k=-1)
    a[:1] = -denominator[1:]
    # The states are rescaled to like sizes, since the coefficients may span many decades.
    with np.errstate(invalid="ignore"):  # SciPy also casts the scales to integers, and drops those.
        a, (scales, _) = matrix_balance(a, permute=False, separate=True)
    b = np.eye(order, 1) / scales[:, None]
    c = (numerator[None, 1:] - numerator[0] * denominator[1:]) * scales
    share = math.sqrt(norm(c) / norm(b)) if c.any() else 1.0  # B and C each take half the gain.
    return (a, b * share, c / share), numerator[0]


def _split(part: Part, period: float | None, duration: float) -> tuple[Part, Part]:
    """Returns an entry as the sum of its growing modes and its other modes."""
    a, b, c = part
    rate = math.log(GROWTH) / duration

    def grows(real: float, imaginary: float) -> bool:
        if period is None:
            return real > rate
        return math.hypot(real, imaginary) > math.exp(rate * period)

    if not any(grows(pole.real, pole.imag) for pole in np.linalg.eigvals(a)):
        return (a[:0, :0], b[:0], c[:, :0]), part
    # The Schur form has the k growing modes first, and Sylvester's equation uncouples the rest.
    t, z, k = schur(a, sort=grows)
    coupling = solve_sylvester(t[:k, :k], -t[k:, k:], -t[:k, k:])
    b = z.T @ b
    c = c @ z
    growing = (t[:k, :k], b[:k] - coupling @ b[k:], c[:, :k])
    return growing, (t[k:, k:], b[k:], c[:, k:] + c[:, :k] @ coupling)


def _joined(parts: dict[Place, Part], shape: tuple[int, ...]) -> Part:
    """Returns one system, in which each entry has its own states."""
    outputs, inputs = map(np.eye, shape)
    return (
        block_diag(*(a for a, _, _ in parts.values())),
        np.vstack([b * inputs[j] for (_, j), (_, b, _) in parts.items()]),
        np.hstack([outputs[:, [i]] * c for (i, _), (_, _, c) in parts.items()]),
    )


def _minimal(parts: dict[Place, Part], shape: tuple[int, ...], period: float | None) -> Part:
    """Returns one system, without the modes that no input reaches or no output shows."""
    gains = np.reshape([norm(b) * norm(c) for _, b, c in parts.values()], shape)
    # Ranks are judged in units in which each output's and each input's largest gain is 1.
    output_units = _largest(gains, axis=1)
    input_units = _largest(gains / output_units[:, None], axis=0)
    scaled = {}
    for (i, j), (a, b, c) in parts.items():
        scaled[i, j] = (a, b / norm(b), c * norm(b) / (output_units[i] * input_units[j]))
    a, b, c = _joined(scaled, shape)
    # A discrete system's poles crowd around 1, and their distances from 1 tell them apart.
    shifted = a if period is None else a - np.eye(len(a))
    kept = _reachable(shifted, b)
    kept = kept @ _reachable(kept.T @ shifted.T @ kept, (c @ kept).T)
    return kept.T @ a @ kept, kept.T @ b * input_units, output_units[:, None] * c @ kept


def _reachable(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Returns an orthonormal basis of the span of B, A B, A A B and so on."""
    a = a / (norm(a) or 1.0)
    basis = _span(b)
    for _ in range(len(a)):
        basis = _span(np.hstack([basis, a @ basis]))
    return basis


def _span(columns: np.ndarray) -> np.ndarray:
    directions, sizes, _ = np.linalg.svd(columns, full_matrices=False)
    return directions[:, sizes > RANK_TOLERANCE]


def _largest(gains: np.ndarray, axis: int) -> np.ndarray:
    return np.where(gains.any(axis=axis), gains.max(axis=axis), 1.0)

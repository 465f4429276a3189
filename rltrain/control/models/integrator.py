"""Solves dx/dt = f(t, x), stiff or not, with a step size that follows the error.

The method is the linearly implicit Euler step with extrapolation (Hairer and Wanner, Solving
Ordinary Differential Equations II, section IV.9). With J = df/dx at its start, a step of size H is
taken in k = 1, ..., ORDER substeps of size h = H / k:

    (I - h J) (x[i + 1] - x[i]) = h f(t + i h, x[i]),     T[k, 1] = x[k] - x[0]

Aitken and Neville's table extrapolates these changes to h = 0, and each column gains one order:

    T[k, j + 1] = T[k, j] + (T[k, j] - T[k - 1, j]) (k - j) / j

The last two entries estimate the error, which decides whether the step is accepted (error <= 1)
and how long the next one is:

    error = max over the states of |T[ORDER, ORDER] - T[ORDER, ORDER - 1]| / (TOLERANCE |x|)
    next H = SAFETY H error^(-1 / ORDER)

The method needs no Newton iteration, so an attempt is a fixed sequence of arithmetic. That lets the
same code run on arrays with an entry for each simulation, and on the compiler's symbols. For this
reason a state is a list of numbers, and `where` stands in for `if`.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

from rltrain.compiler.scalar.symbols import maximum, minimum, solver, where

ORDER = 6  # A higher order takes longer steps, but a step calls f about ORDER^2 / 2 times.
TOLERANCE = 1e-7  # A step's relative error is about that of the float32 which a policy reads.
ERROR_FLOOR = 1e-12  # A state near zero may err by this share of the largest state.
SAFETY = 0.9  # The next step is a little shorter than the estimate allows, so that it passes.
MOST_GROWTH = 4.0  # A step grows by at most this factor, since the error estimate is local.
LEAST_GROWTH = 0.2  # A step shrinks by at most this factor, for the same reason.
SHORTEST_STEP = 1e-14  # A step below this share of the span is lost in the time's rounding.
MOST_ATTEMPTS = 50_000  # A span that needs more attempts counts as unsolvable.
# Dry friction makes a derivative flip back and forth, however short the step. After this many
# rejections in one span, equations that may jump go on in fixed steps.
MOST_REJECTIONS = 60
FORCED_STEP = 0.01  # A fixed step is this share of the span.

Numbers = Sequence[Any]
Derivative = Callable[[Any, Numbers], Numbers]


class Progress(NamedTuple):
    """How far the integration of one span has come."""

    time_left: Any
    step_size: Any
    attempts: Any
    rejections: Any


def attempt(
    f: Derivative, progress: Progress, x: Numbers, end: Any, span: Any, may_jump: bool
) -> tuple[Progress, list[Any]]:
    """Tries one step towards the time `end`, and returns the progress and the state after it.

    If the equations cannot be solved, the state becomes NaN and no time is left.
    """
    time_left, size, attempts, rejections = progress
    is_forced = where(rejections >= MOST_REJECTIONS, 1.0, 0.0) if may_jump else 0.0
    size = minimum(where(is_forced, FORCED_STEP * span, size), time_left)
    largest = reduce(maximum, map(abs, x))
    change, rougher = _extrapolate(f, end - time_left, x, size, largest)
    error = _error(x, change, rougher, largest)
    is_accepted = maximum(where(error <= 1, 1.0, 0.0), is_forced)
    growth = minimum(SAFETY * (error + 1e-9) ** (-1 / ORDER), MOST_GROWTH)
    growth = where(growth > LEAST_GROWTH, growth, LEAST_GROWTH)  # A NaN shrinks the step too.
    is_too_short = size < SHORTEST_STEP * minimum(span, time_left)
    has_failed = where(is_too_short, 1.0, attempts >= MOST_ATTEMPTS)
    progress = Progress(
        time_left=where(has_failed, 0.0, time_left - is_accepted * size),
        step_size=size * growth,
        attempts=attempts + 1,
        rejections=rejections + 1 - is_accepted,
    )
    x = [where(is_accepted, old + step, old) for old, step in zip(x, change, strict=True)]
    return progress, [where(has_failed, float("nan"), value) for value in x]


def _extrapolate(
    f: Derivative, time: Any, x: Numbers, size: Any, largest: Any
) -> tuple[Numbers, Numbers]:
    """Returns the state's change over the step, to the full order and to one order less."""
    slope = f(time, x)
    jacobian = _jacobian(f, time, x, slope, largest)
    previous: list[Numbers] = []  # This is T[k - 1], and `row` is T[k].
    for k in range(1, ORDER + 1):
        h = size / k
        matrix = [[(i == j) - h * d for j, d in enumerate(row)] for i, row in enumerate(jacobian)]
        solve = solver(matrix)
        change = solve([h * value for value in slope])
        for i in range(1, k):
            rate = f(time + i * h, _add(x, change))
            change = _add(change, solve([h * value for value in rate]))
        row: list[Numbers] = [change]
        for j, above in enumerate(previous, start=1):
            weight = (k - j) / j
            row.append([a + (a - b) * weight for a, b in zip(row[-1], above, strict=True)])
        previous = row
    return previous[-1], previous[-2]


def _error(x: Numbers, change: Numbers, rougher: Numbers, largest: Any) -> Any:
    """Returns the largest estimated error of a state, as a multiple of the error allowed."""
    errors = []
    for old, fine, rough in zip(x, change, rougher, strict=True):
        allowed = TOLERANCE * maximum(abs(old), abs(old + fine)) + ERROR_FLOOR * largest + 1e-30
        errors.append(abs(fine - rough) / allowed)
    return reduce(maximum, errors)


def _jacobian(f: Derivative, time: Any, x: Numbers, slope: Numbers, largest: Any) -> list[Numbers]:
    """Returns J by forward differences. J only keeps the steps stable, so it may be inexact."""
    columns = []
    for j, value in enumerate(x):
        nudge = 1e-7 * abs(value) + 1e-10 * largest + 1e-12
        moved = f(time, [*x[:j], value + nudge, *x[j + 1 :]])
        columns.append([(a - b) / nudge for a, b in zip(moved, slope, strict=True)])
    return list(zip(*columns, strict=True))


def _add(a: Numbers, b: Numbers) -> list[Any]:
    return [p + q for p, q in zip(a, b, strict=True)]

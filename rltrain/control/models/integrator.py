"""Solves differential equations, stiff or not, with a step size that follows the error.

The method is the linearly implicit Euler step, extrapolated (Hairer and Wanner, Solving Ordinary
Differential Equations II, section IV.9). It is written on lists of numbers, which may be arrays
with an entry for each copy, or the compiler's symbols.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from rltrain.compiler.scalar.symbols import maximum, minimum, solver, where

Numbers = Sequence[Any]
Derivative = Callable[[Any, Numbers], Numbers]
ORDER, TOLERANCE = 6, 1e-7
MOST_ATTEMPTS = 50_000  # in one span
# Dry friction makes a derivative flip back and forth, however short the step. After so many
# rejections in a span, equations that may jump go on in steps of this share of it.
MOST_REJECTED, SHORTEST = 60, 0.01
BOOKKEEPING = 4  # the numbers that come before the state in `attempt`'s results


def attempt(
    f: Derivative, books: Numbers, x: Numbers, end: Any, span: Any, may_jump: bool
) -> list[Any]:
    """Tries one step towards the time `end`, and returns the books and the state after it.

    The books are the time left, the next step's size, and the attempts and rejections so far.
    If the equations cannot be solved, the state becomes NaN and no time is left.
    """
    left, size, attempts, rejected = books
    is_forced = where(rejected >= MOST_REJECTED, 1.0, 0.0) if may_jump else 0.0
    size = minimum(where(is_forced, SHORTEST * span, size), left)
    largest = reduce(maximum, map(abs, x))
    change, rougher = _extrapolated(f, end - left, x, size, largest)
    errors = (
        abs(a - b) / (TOLERANCE * maximum(abs(old), abs(old + a)) + 1e-12 * largest + 1e-30)
        for old, a, b in zip(x, change, rougher, strict=True)
    )
    error = reduce(maximum, errors)
    is_good = maximum(where(error <= 1, 1.0, 0.0), is_forced)
    growth = minimum(0.9 * (error + 1e-9) ** (-1 / ORDER), 4.0)
    is_hopeless = where(size < 1e-14 * minimum(span, left), 1.0, attempts >= MOST_ATTEMPTS)
    return [
        where(is_hopeless, 0.0, left - is_good * size),
        size * where(growth > 0.2, growth, 0.2),  # also if the error is NaN
        attempts + 1,
        rejected + 1 - is_good,
        *(
            where(is_hopeless, float("nan"), where(is_good, old + a, old))
            for old, a in zip(x, change, strict=True)
        ),
    ]


def _extrapolated(
    f: Derivative, time: Any, x: Numbers, size: Any, largest: Any
) -> tuple[Numbers, Numbers]:
    """The state's change over the step, to the full order and to one order less."""
    slope = f(time, x)
    jacobian = _jacobian(f, time, x, slope, largest)
    above: list[Numbers] = []  # the row before, in Aitken and Neville's table
    for parts in range(1, ORDER + 1):
        h = size / parts
        rows = [[(i == j) - h * d for j, d in enumerate(row)] for i, row in enumerate(jacobian)]
        solve = solver(rows)
        change = solve([h * v for v in slope])
        for part in range(1, parts):
            rate = f(time + part * h, _added(x, change))
            change = _added(change, solve([h * v for v in rate]))
        row: list[Numbers] = [change]
        for back, earlier in enumerate(above, start=1):
            weight = (parts - back) / back
            row.append([a + (a - b) * weight for a, b in zip(row[-1], earlier, strict=True)])
        above = row
    return above[-1], above[-2]


def _jacobian(f: Derivative, time: Any, x: Numbers, slope: Numbers, largest: Any) -> list[Numbers]:
    """By differences. It only keeps the steps stable, so it need not be exact."""
    columns = []
    for j, value in enumerate(x):
        nudge = 1e-7 * abs(value) + 1e-10 * largest + 1e-12
        moved = f(time, [*x[:j], value + nudge, *x[j + 1 :]])
        columns.append([(a - b) / nudge for a, b in zip(moved, slope, strict=True)])
    return list(zip(*columns, strict=True))


def _added(a: Numbers, b: Numbers) -> list[Any]:
    return [p + q for p, q in zip(a, b, strict=True)]

"""Lets SciPy's interpolators take traced numbers.

Each of them is a polynomial in every cell of a grid, including the cells beyond the grid's ends.
So its own values at k + 1 nodes z[j] of a cell, with k its degree, give that polynomial exactly:

    p(x) = c[0] + (x - z[0]) (c[1] + (x - z[1]) (c[2] + ...))

This is Newton's form, whose c are the divided differences. With several axes, each c is in turn
a polynomial in the next axis. Sampling covers every kind of fill value and extrapolation alike.
"""

import copy
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, partialmethod
from typing import Any

import numpy as np

from rltrain.compiler.scalar.library import constant, is_traced, segment
from rltrain.compiler.scalar.symbols import Table
from rltrain.compiler.scalar.values import compute, raise_if, traced

MARGIN = 1e-6  # A step's error may take a state this share of a table's range past its valid end.
MOST_ENTRIES = 500_000  # A larger table would take minutes to compile.
GRID_DEGREES = {"nearest": 0, "linear": 1, "slinear": 1, "cubic": 3, "quintic": 5}


@contextmanager
def interpolating() -> Iterator[None]:
    """Replaces the interpolators' `__call__` meanwhile, which reaches them wherever they are."""
    module = sys.modules.get("scipy.interpolate")
    calls = {getattr(module, name): call for name, call in CALLS.items()} if module else {}
    originals = {kind: kind.__call__ for kind in calls}
    for kind, call in calls.items():
        kind.__call__ = partialmethod(_call, call, originals[kind])
    try:
        yield
    finally:
        for kind, original in originals.items():
            kind.__call__ = original


def _call(table: Any, call: Any, original: Any, *arguments: Any, **options: Any) -> Any:
    if not is_traced(arguments):
        return original(table, *map(constant, arguments), **options)
    is_bounded = getattr(table, "bounds_error", False)
    if is_bounded:
        table = copy.copy(table)
        table.bounds_error = False
        table.fill_value = math.nan
    try:
        result = call(table, partial(original, table), *arguments, **options)
    except ValueError as error:  # The trace would take this for a place without a value.
        raise TypeError(f"this {type(table).__name__} does not compile") from error
    if is_bounded:
        raise_if(lambda: np.isnan(traced(result.ravel())).any(), ValueError)
    return traced(result) if result.ndim else result[()]


class Axis:
    """The cells along one argument. The first lies below the knots, and the last above them."""

    def __init__(self, knots: Any, degree: int) -> None:
        knots = np.unique(np.asarray(knots, float))
        self.range = knots[-1] - knots[0]
        # The last knot belongs to the table. A staircase may give any knot to either side.
        if degree:
            self.edges = np.append(knots[:-1], np.nextafter(knots[-1], math.inf))
        else:
            self.edges = np.union1d(knots, np.nextafter(knots, math.inf))
        outer = self.range / len(knots)
        bounds = np.hstack([knots[0] - outer, self.edges, knots[-1] + outer])
        self.nodes = np.linspace(bounds[:-1], bounds[1:], degree + 1, endpoint=False).T

    def differences(self, values: np.ndarray) -> np.ndarray:
        """Turns values as [..., cell, node] into divided differences."""
        values = values.copy()
        for j in range(1, self.nodes.shape[1]):
            values[..., j:] = np.diff(values[..., j - 1 :]) / (
                self.nodes[:, j:] - self.nodes[:, :-j]
            )
        self.edges[0] -= MARGIN * self.range * np.isnan(values[..., 0, :]).all()
        self.edges[-1] += MARGIN * self.range * np.isnan(values[..., -1, :]).all()
        return values


def _polynomial(axes: Sequence[Axis], coefficients: np.ndarray, point: Any, place: Any = 0) -> Any:
    """Returns the value at a point. The coefficients are [node, node, ..., cell, cell, ...]."""
    if not axes:
        return compute(Table(coefficients.flat), place)
    axis = axes[0]
    cell = segment(point[0], axis.edges)
    place = place * len(axis.nodes) + cell
    value = 0.0
    for nodes, inner in zip(axis.nodes.T[::-1], coefficients[::-1], strict=True):
        distance = point[0] - compute(Table(nodes), cell)
        value = value * distance + _polynomial(axes[1:], inner, point[1:], place)
    return value


def _looked_up(function: Callable[..., Any], axes: Sequence[Axis], arguments: Any) -> np.ndarray:
    """Returns the function, whose results are [point, ...], of arguments that broadcast."""
    if math.prod(axis.nodes.size for axis in axes) > MOST_ENTRIES:
        raise TypeError("this table is too large")
    mesh = np.meshgrid(*(axis.nodes for axis in axes), indexing="ij")
    values = np.asarray(function(*map(np.ravel, mesh)), float)
    shape = values.shape[1:]
    values = values.reshape(*(size for axis in axes for size in axis.nodes.shape), -1)
    for axis in axes:
        values = axis.differences(np.moveaxis(values, (0, 1), (-2, -1)))
    values = values.transpose(0, *range(2, values.ndim, 2), *range(1, values.ndim, 2))
    points = np.broadcast(*(np.asarray(argument, object) for argument in arguments))
    points_first = zip(*points.iters, strict=True)
    results = [[_polynomial(axes, one, point) for one in values] for point in points_first]
    return np.array(results, object).reshape(points.shape + shape)


def _curve(table: Any, function: Any, x: Any, knots: Any, degree: int) -> np.ndarray:
    """Returns a function of one argument, whose results have the points along `table.axis`."""
    along = getattr(table, "axis", 0)
    if getattr(table, "extrapolate", None) == "periodic":
        x = knots[0] + (traced(np.asarray(x, object)) - knots[0]) % (knots[-1] - knots[0])
    result = _looked_up(lambda z: np.moveaxis(function(z), along, 0), [Axis(knots, degree)], [x])
    return np.moveaxis(result, range(np.ndim(x)), range(along, along + np.ndim(x)))


def _interp1d(table: Any, function: Any, x: Any) -> np.ndarray:
    if table._kind == "spline":
        return _curve(table, function, x, table._spline.t, table._spline.k)
    if table._kind == "linear":
        return _curve(table, function, x, table.x, 1)
    return _curve(table, function, x, _with_middles(table.x), 0)


def _spline(
    pieces: Callable[[Any], Any], table: Any, function: Any, x: Any, *rest: Any, **options: Any
) -> np.ndarray:
    """`pieces` gives the knots and the degree. The further arguments may ask for a derivative."""
    if len(rest) > 1 or "extrapolate" in options:
        raise ValueError("a periodic extrapolation is known only from the spline itself")
    return _curve(table, lambda z: function(z, *rest, **options), x, *pieces(table))


def _grid(table: Any, function: Any, xi: Any, method: str | None = None) -> np.ndarray:
    degree = GRID_DEGREES.get(method or table.method)
    if degree is None:
        raise ValueError("the interpolation method is not polynomial")
    axes = [Axis(knots if degree else _with_middles(knots), degree) for knots in table.grid]
    if not isinstance(xi, tuple) or len(xi) == 1:
        points = np.asarray(xi, object)
        xi = np.moveaxis(points.reshape(-1, len(axes)) if points.ndim < 2 else points, -1, 0)
    return _looked_up(lambda *z: function(np.column_stack(z), method), axes, xi)


def _surface(
    table: Any, function: Any, x: Any, y: Any, dx: int = 0, dy: int = 0, grid: bool = True
) -> np.ndarray:
    axes = list(map(Axis, table.get_knots(), table.degrees))
    if grid:
        x = np.asarray(x, object).reshape(-1, 1)
    return _looked_up(partial(function, dx=dx, dy=dy, grid=False), axes, [x, y])


def _with_middles(knots: np.ndarray) -> np.ndarray:
    return np.union1d(knots, knots[:-1] / 2 + knots[1:] / 2)


# These take the place of a call on traced numbers, for each class and those that derive from it.
CALLS: dict[str, Callable[..., np.ndarray]] = {
    "interp1d": _interp1d,
    "PPoly": partial(_spline, lambda s: (s.x, len(s.c) - 1)),
    "BPoly": partial(_spline, lambda s: (s.x, len(s.c) - 1)),
    "BSpline": partial(_spline, lambda s: (s.t[s.k : len(s.t) - s.k], s.k)),
    "UnivariateSpline": partial(_spline, lambda s: (s.get_knots(), s._eval_args[2])),
    "RegularGridInterpolator": _grid,
    "BivariateSpline": _surface,
}

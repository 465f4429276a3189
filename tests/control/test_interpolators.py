"""A compiled interpolator gives what SciPy gives: at its knots, between them and beyond them."""

import numpy as np
import pytest
from scipy import interpolate as si

from rltrain.compiler.scalar.tracing import trace

X = np.array([0, 0.25, 0.5, 1, 2, 5])
Y = np.array([0, 0.1, 0.6, 0.7, -1.5, 0])
Z = np.outer(Y, X) + np.sin(np.add.outer(X, 2 * X))
POINTS = np.hstack([X, X[1:] / 2 + X[:-1] / 2, np.random.default_rng(0).uniform(-3, 8, 30)])
KINDS = ("linear", "nearest", "nearest-up", "previous", "next", "zero", "quadratic", "cubic")
CURVES = [
    *(si.interp1d(X, Y, kind, fill_value="extrapolate") for kind in KINDS),
    *(si.interp1d(X, Y, kind, fill_value=(3, 4), bounds_error=False) for kind in KINDS),
    si.interp1d(X, Z),
    si.CubicSpline(X, Z, axis=1),
    si.CubicSpline(X, Y, bc_type="periodic"),
    si.PchipInterpolator(X, Y, extrapolate=False),
    si.Akima1DInterpolator(X, Y),
    si.BPoly.from_derivatives(X, Z[:, :2]),
    si.make_interp_spline(X, Y, 5),
    si.make_interp_spline(X, Y, bc_type="periodic"),
    si.UnivariateSpline(X, Y, s=0.1, ext="const"),
]
SLOPE = si.CubicSpline(X, Y)
LINEAR = si.RegularGridInterpolator((X, X), Z, bounds_error=False, fill_value=None)
BOUNDED = si.RegularGridInterpolator((X[::-1], X), Z)
CUBIC = si.RegularGridInterpolator((X, X), Z, "cubic")
SURFACE = si.RectBivariateSpline(X, X, Z, kx=1)


def caught(a, b):
    try:
        return BOUNDED([a, b])
    except ValueError:
        return 7


@pytest.mark.parametrize(
    "function",
    [
        *(lambda a, b, curve=curve: curve(a) for curve in CURVES),
        lambda a, b: SLOPE([a, b], 1),
        lambda a, b: si.interp1d(X, Y)(a),
        lambda a, b: LINEAR((a, b)),
        lambda a, b: LINEAR([[a, b], [1, a]]),
        lambda a, b: LINEAR([a, b], method="nearest"),
        lambda a, b: CUBIC([a, b])[0],
        lambda a, b: SURFACE(a, b)[0, 0] + SURFACE.ev(b, a),
        caught,
    ],
)
def test_a_compiled_interpolator_gives_what_scipy_gives(function):
    graph = trace(lambda v: np.ravel(np.array(function(*v), object)), 2, [])
    for point in zip(POINTS, np.roll(POINTS, 3), strict=True):
        try:
            expected = np.ravel(function(*point))
        except ValueError:
            expected = np.full(len(graph.results), np.nan)
        assert np.hstack(graph(point)) == pytest.approx(expected, rel=1e-9, abs=1e-11, nan_ok=True)

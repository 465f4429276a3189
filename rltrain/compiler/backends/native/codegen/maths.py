"""Functions of floats from plain arithmetic, so that they work on whole vectors.

Each is within a few units in the last place, erf within 3e-7, and each passes a NaN on.
"""

import math
from collections.abc import Sequence
from typing import Any

from rltrain.compiler.backends.native.codegen.ir import BOOL, FLOAT, INT32, REALS, Value, where

LN2_HIGH = 0.693359375  # so few bits that its product with a whole number is exact
LN2_LOW = math.log(2) - LN2_HIGH
ROUNDER = 1.5 * 2**23  # adding this to a float leaves no bits for a fraction


def is_nan(x: Value) -> Value:
    return x.compare("une", "ne", x)


def maximum(a: Value, b: Any) -> Value:
    """NaN if either is, as in torch."""
    return where(a < b if _is_number(b) else (a < b) | _is_nan_of(a, b), b, a)


def minimum(a: Value, b: Any) -> Value:
    return where(a > b if _is_number(b) else (a > b) | _is_nan_of(a, b), b, a)


def _is_number(x: Any) -> bool:
    return not isinstance(x, Value) and not math.isnan(x)


def _is_nan_of(a: Value, b: Any) -> Value:
    return is_nan(a.function.alike(a, b)[1])


def absolute(x: Value) -> Value:
    return x.intrinsic("fabs") if x.kind in REALS else maximum(x, -x)


def sqrt(x: Value) -> Value:
    return x.intrinsic("sqrt")


def _polynomial(x: Value, coefficients: Sequence[float]) -> Any:
    """The coefficients start with the constant term."""
    result: Any = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def _split_exp(x: Value) -> tuple[Value, Value]:
    """A whole n and a small r such that exp(x) = 2^n (1 + r)."""
    shifted = x * math.log2(math.e) + ROUNDER
    n = shifted - ROUNDER
    rest = x - n * LN2_HIGH - n * LN2_LOW
    taylor = _polynomial(rest, [1 / math.factorial(k) for k in range(2, 8)])
    return shifted.cast("bitcast", INT32) - 0x4B400000, rest + rest * rest * taylor


def _power_of_two(n: Value) -> Value:
    return (n + 127).binary("", "shl", 23).cast("bitcast", FLOAT)


def exp(x: Value) -> Value:
    n, r = _split_exp(minimum(maximum(x.to(FLOAT), -110.0), 90.0))
    half = n.binary("", "ashr", 1)  # in two factors, so that it overflows only where it should
    return (r + 1) * _power_of_two(half) * _power_of_two(n - half)


def expm1_up_to_88(x: Value) -> Value:
    """exp(x) - 1, precise near 0. A larger x is taken for 88."""
    n, r = _split_exp(minimum(maximum(x.to(FLOAT), -80.0), 88.0))
    scale = _power_of_two(n)
    return scale * r + (scale - 1)


def tanh(x: Value) -> Value:
    grown = expm1_up_to_88(x * 2.0)
    return grown / (grown + 2)


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def log(x: Value) -> Value:
    """x = 2^n m with m near 1, and log m = 2 atanh((m - 1) / (m + 1))."""
    x = x.to(FLOAT)
    is_tiny = x < 2.0**-126
    bits = where(is_tiny, x * 2.0**24, x).cast("bitcast", INT32)
    n = (bits - 0x3F3504F3).binary("", "ashr", 23)  # those are the bits of the root of a half
    m = (bits - n.binary("", "shl", 23)).cast("bitcast", FLOAT)
    z = (m - 1) / (m + 1)
    series = z * _polynomial(z * z, [2 / k for k in (1, 3, 5, 7, 9)])
    result = (n.to(FLOAT) - where(is_tiny, 24.0, 0.0)) * math.log(2) + series
    special = where(x < 0, math.nan, where(x.to(BOOL), x, -math.inf))
    return where((x > 0) & (x < math.inf), result, special)


def erf(x: Value) -> Value:
    """Formula 7.1.26 in Abramowitz and Stegun's handbook."""
    t = 1 / (1 + 0.3275911 * absolute(x))
    series = _polynomial(t, [0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429])
    size = 1 - t * series * exp(-(x * x))
    return where(x < 0, -size, size)

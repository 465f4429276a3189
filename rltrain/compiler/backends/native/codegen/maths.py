"""Functions of floats from plain arithmetic, so that they work on whole vectors.

The C library's functions take one number at a time. Those here reduce the argument to a small
range, in which a short polynomial is as precise as float32 (whose spacing at 1 is 1.2e-7).

exp: with n = round(x / ln 2) and r = x - n ln 2, so that |r| <= 0.35,

    exp(x) = 2^n (1 + r + r^2/2! + ... + r^7/7!)        the next term is under 6e-9

log: with x = 2^n m, where sqrt(1/2) <= m < sqrt(2), and z = (m - 1) / (m + 1), so |z| <= 0.172,

    log(x) = n ln 2 + 2 (z + z^3/3 + ... + z^9/9)       the next term is under 7e-10

erf: formula 7.1.26 of Abramowitz and Stegun's Handbook of Mathematical Functions, for x >= 0,

    erf(x) = 1 - (a1 t + ... + a5 t^5) exp(-x^2)        where t = 1 / (1 + p x)

Each function is within a few units in the last place, erf within 3e-7, and each passes a NaN on.
"""

import math
from collections.abc import Sequence
from typing import Any

from rltrain.compiler.backends.native.codegen.ir import BOOL, FLOAT, INT32, REALS, Value, where

# A float32 holds a sign, then 8 bits of exponent, then 23 bits of fraction.
FRACTION_BITS = 23
EXPONENT_BIAS = 127
SMALLEST_NORMAL = 2.0**-126  # smaller floats are denormal, and their exponent bits are all zero
# ln 2 comes in two parts, so that x - n ln 2 loses no digits (Cody and Waite's reduction).
LN2_HIGH = 0.693359375  # this has so few bits that its product with any n is exact
LN2_LOW = math.log(2) - LN2_HIGH
# Adding this leaves no bits for a fraction, so the sum is rounded and its low bits hold n.
ROUNDER = 1.5 * 2**FRACTION_BITS
ROUNDER_BITS = 0x4B400000
SQRT_HALF_BITS = 0x3F3504F3
ERF_P = 0.3275911
ERF_A = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


def is_nan(x: Value) -> Value:
    return x.compare("une", "ne", x)


def maximum(a: Value, b: Any) -> Value:
    """Returns the larger value, or NaN if either is NaN, as torch does."""
    return _b_if(a < b, a, b)


def minimum(a: Value, b: Any) -> Value:
    """Returns the smaller value, or NaN if either is NaN, as torch does."""
    return _b_if(a > b, a, b)


def _b_if(condition: Value, a: Value, b: Any) -> Value:
    """Returns b where the condition holds or b is NaN. A NaN in `a` fails any comparison."""
    if isinstance(b, Value) or math.isnan(b):
        _, b_like_a = a.function.alike(a, b)
        condition = condition | is_nan(b_like_a)
    return where(condition, b, a)


def absolute(x: Value) -> Value:
    return x.intrinsic("fabs") if x.kind in REALS else maximum(x, -x)


def sqrt(x: Value) -> Value:
    return x.intrinsic("sqrt")


def _polynomial(x: Value, coefficients: Sequence[float]) -> Any:
    """Evaluates by Horner's rule. The coefficients start with the constant term."""
    result: Any = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def _split_exp(x: Value) -> tuple[Value, Value]:
    """Returns a whole n and a small e such that exp(x) = 2^n (1 + e)."""
    shifted = x * math.log2(math.e) + ROUNDER
    n = shifted - ROUNDER
    r = x - n * LN2_HIGH - n * LN2_LOW
    taylor = _polynomial(r, [1 / math.factorial(k) for k in range(2, 8)])
    return shifted.cast("bitcast", INT32) - ROUNDER_BITS, r + r * r * taylor


def _power_of_two(n: Value) -> Value:
    """Returns 2^n for n from -126 to 127, by writing n into a float's exponent."""
    return (n + EXPONENT_BIAS).integer("shl", FRACTION_BITS).cast("bitcast", FLOAT)


def exp(x: Value) -> Value:
    # Beyond these bounds, the result is 0 or infinite in float32 anyway.
    n, e = _split_exp(minimum(maximum(x.to(FLOAT), -110.0), 90.0))
    half = n.integer("ashr", 1)  # 2^n comes in two factors, since n may not fit one exponent
    return (e + 1) * _power_of_two(half) * _power_of_two(n - half)


def expm1_up_to_88(x: Value) -> Value:
    """Returns exp(x) - 1, which stays precise near 0. A larger x than 88 is taken for 88."""
    n, e = _split_exp(minimum(maximum(x.to(FLOAT), -80.0), 88.0))  # so that 2^n is a normal float
    scale = _power_of_two(n)
    return scale * e + (scale - 1)


def tanh(x: Value) -> Value:
    """tanh(x) = (exp(2x) - 1) / (exp(2x) + 1)."""
    grown = expm1_up_to_88(x * 2.0)
    return grown / (grown + 2)


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def log(x: Value) -> Value:
    x = x.to(FLOAT)
    is_denormal = x < SMALLEST_NORMAL  # such an x is scaled by 2^24, and n is corrected below
    bits = where(is_denormal, x * 2.0**24, x).cast("bitcast", INT32)
    n = (bits - SQRT_HALF_BITS).integer("ashr", FRACTION_BITS)
    m = (bits - n.integer("shl", FRACTION_BITS)).cast("bitcast", FLOAT)
    z = (m - 1) / (m + 1)
    series = z * _polynomial(z * z, [2 / k for k in (1, 3, 5, 7, 9)])
    result = (n.to(FLOAT) - where(is_denormal, 24.0, 0.0)) * math.log(2) + series
    # A negative x gives NaN, 0 gives minus infinity, and infinity and NaN give themselves.
    special = where(x < 0, math.nan, where(x.to(BOOL), x, -math.inf))
    return where((x > 0) & (x < math.inf), result, special)


def erf(x: Value) -> Value:
    t = 1 / (1 + ERF_P * absolute(x))
    series = _polynomial(t, ERF_A)
    size = 1 - t * series * exp(-(x * x))
    return where(x < 0, -size, size)

"""What each of torch's element-wise operators computes, on values in registers.

A formula has the operator's name and arguments. One that raises TypeError for the arguments it is
given leaves the operator to torch.
"""

import math
from collections.abc import Callable
from typing import Any

from rltrain.compiler.backends.native.codegen import maths
from rltrain.compiler.backends.native.codegen.ir import BOOL, FLOAT, INT, Value, where
from rltrain.compiler.backends.native.codegen.maths import exp, maximum, minimum, sigmoid, sqrt

LARGEST = 3.4028234663852886e38  # the largest finite float32


def same(x: Any) -> Any:
    return x


def _scaled(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


def _clamp(x: Value, low: Any = None, high: Any = None) -> Value:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def _lerp(start: Value, end: Value, weight: float) -> Value:
    """Interpolates from the nearer end, so that a weight of 1 copies exactly."""
    if weight < 0.5:
        return start + (end - start) * weight
    return end - (end - start) * (1 - weight)


def _pow(x: Value, power: float) -> Value:
    """Multiplies for a small whole power, and otherwise uses x^p = exp(p log x)."""
    if isinstance(power, Value) or not math.isfinite(power):
        raise TypeError
    if power in (1, 2, 3):
        return math.prod([x] * (int(power) - 1), start=x)
    if power == int(power):
        raise TypeError  # the logarithm would lose a negative number's sign
    return sqrt(x) if power == 0.5 else exp(maths.log(x) * power)


def _divmod(a: Value, b: Any) -> tuple[Value, Value]:
    """Divides whole numbers, rounding down as Python does. The CPU rounds towards zero."""
    is_safe = isinstance(b, int) and b > 0
    a, b = a.function.alike(a, b)
    if a.kind != INT:
        raise TypeError
    if not is_safe:  # the CPU traps on a divisor of 0, and on -2^63 / -1
        is_nonzero = b.to(BOOL)
        fits = (a > -(2**63)) | (b + 1).to(BOOL)
        b = a.function.checked(b, is_nonzero & fits, harmless=1)
    quotient = a.integer("sdiv", b)
    rest = a - quotient * b
    rounded_up = rest.to(BOOL) & (rest.integer("xor", b) < 0)  # the signs of `rest` and b differ
    return quotient - rounded_up, where(rounded_up, rest + b, rest)


def _nan_to_num(x: Value, nan: float | None = None) -> Value:
    return where(maths.is_nan(x), nan or 0.0, _clamp(x, -LARGEST, LARGEST))


def _elu(x: Value, alpha: float = 1) -> Value:
    return where(x > 0, x, _scaled(maths.expm1_up_to_88(x), alpha))


def _elu_backward(
    grad: Value, alpha: float, scale: float, input_scale: float, is_result: bool, x: Value
) -> Value:
    """Where x <= 0 the slope is alpha exp(x), which equals ELU's result plus alpha."""
    if (scale, input_scale) != (1, 1):
        raise TypeError
    return where(x <= 0, grad * (x + alpha if is_result else exp(x) * alpha), grad)


def _silu_backward(grad: Value, x: Value) -> Value:
    """The slope of x s, where s = sigmoid(x), is s (1 + x (1 - s))."""
    gate = sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


def _normal_cdf(x: Value) -> Value:
    return 0.5 + 0.5 * maths.erf(x * math.sqrt(0.5))


def _gelu_backward(grad: Value, x: Value) -> Value:
    """The slope of x cdf(x) is cdf(x) + x pdf(x), for the standard normal distribution."""
    return grad * (_normal_cdf(x) + x * exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi)))


def _round(x: Value) -> Value:
    """From 2^23 on a float32 has no fraction, so adding that rounds to the nearest even number."""
    if x.kind != FLOAT:
        raise TypeError
    size = maths.absolute(x)
    rounded = size + 2.0**23 - 2.0**23
    return where(size < 2.0**23, where(x < 0, -rounded, rounded), x)


def _sign(x: Value) -> Value:
    return (x > 0) - (x < 0)


FORMULAS: dict[str, Callable[..., Any]] = {
    # Copies and constants. The result's type and layout are in its view already.
    "clone": lambda x, **layout: x,
    "_to_copy": lambda x, **layout: x,
    "copy": lambda _, source, non_blocking=False: source,
    "fill": lambda _, value: value,
    "zero": lambda _: 0,
    "zeros": lambda shape, **layout: 0,
    "zeros_like": lambda _, **layout: 0,
    "ones_like": lambda _, **layout: 1,
    "scalar_tensor": lambda value, **layout: value,
    # Arithmetic.
    "add": lambda a, b, alpha=1: a + _scaled(b, alpha),
    "sub": lambda a, b, alpha=1: a - _scaled(b, alpha),
    "rsub": lambda a, b, alpha=1: b - _scaled(a, alpha),
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "neg": lambda x: -x,
    "reciprocal": lambda x: 1 / x,
    "floor_divide": lambda a, b: _divmod(a, b)[0] if isinstance(a, Value) else a // b,
    "remainder": lambda a, b: _divmod(a, b)[1] if isinstance(a, Value) else a % b,
    "lerp": _lerp,
    "pow": _pow,
    "sqrt": sqrt,
    "rsqrt": lambda x: 1 / sqrt(x),
    "exp": exp,
    "log": maths.log,
    "abs": maths.absolute,
    "round": _round,
    "sgn": _sign,
    "sign": _sign,
    # Choices.
    "lt": lambda a, b: a < b,
    "le": lambda a, b: a <= b,
    "gt": lambda a, b: a > b,
    "ge": lambda a, b: a >= b,
    "eq": lambda a, b: a.compare("oeq", "eq", b),
    "ne": lambda a, b: a.compare("une", "ne", b),
    "logical_and": lambda a, b: a.to(BOOL) & b.to(BOOL),
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, x.function.alike(value)[0].to(x.kind), x),
    "maximum": maximum,
    "minimum": minimum,
    "clamp": _clamp,
    "nan_to_num": lambda x, nan=None: _nan_to_num(x, nan) if x.kind == FLOAT else x,
    # Activations and their derivatives.
    "relu": lambda x: maximum(x, 0),
    "threshold_backward": lambda grad, x, threshold: where(x <= threshold, 0, grad),
    "leaky_relu": lambda x, slope=0.01: where(x > 0, x, x * slope),
    "leaky_relu_backward": lambda grad, x, slope, is_result: where(x > 0, grad, grad * slope),
    "tanh": maths.tanh,
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "sigmoid": sigmoid,
    "sigmoid_backward": lambda grad, y: grad * y * (1 - y),
    "elu": _elu,
    "elu_backward": _elu_backward,
    "silu": lambda x: x * sigmoid(x),
    "silu_backward": _silu_backward,
    "gelu": lambda x: x * _normal_cdf(x),
    "gelu_backward": _gelu_backward,
}

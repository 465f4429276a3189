"""Traced numbers and arrays. They record a graph, and otherwise behave as the real ones do.

Python's numbers and NumPy's differ in ways that change a result. True + True is 2 in Python and
True in NumPy, and 1 / 0 raises an error only in Python. So a traced number knows whose it is.
"""

import dis
import inspect
import math
from collections.abc import Callable
from functools import cache, partial
from numbers import Real
from types import CodeType
from typing import Any, ClassVar

import numpy as np

from rltrain.compiler.scalar.symbols import MATH_FUNCTIONS, Symbol, Table, apply


class Undecided(BaseException):
    """The traced code has branched on a symbol, which is this exception's argument.

    It is a BaseException so that an `except Exception` in the traced code does not catch it.
    """


def _method(name: str, is_reversed: bool = False) -> Callable[..., Any]:
    """Returns the method for the operator that NumPy has under this name."""

    def method(*operands: Any) -> Any:
        if is_reversed:
            operands = operands[::-1]
        if all(isinstance(operand, Number | Real | np.bool_) for operand in operands):
            return UFUNCS[name](*operands)
        return getattr(np, name)(*operands)

    return method


def _on_entries(_: Any, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    """Applies one of NumPy's element-wise functions to traced numbers or arrays."""
    (out,) = options.pop("out", [None])
    options.pop("dtype", None)
    arrays = [np.asarray(given, object) for given in inputs]
    if ufunc is np.matmul:
        result = np.matmul(*arrays)
    elif ufunc.__name__ not in UFUNCS:
        raise TypeError(f"{ufunc.__name__} is not among the functions that compile")
    else:
        if ufunc is np.add and method != "__call__":  # A sum counts booleans.
            arrays = [array * 1.0 for array in arrays]
        function = UFUNCS[ufunc.__name__]
        each = np.frompyfunc(lambda *a: function(*map(as_numpy, a)), ufunc.nin, 1, identity=None)
        result = getattr(each, method)(*arrays, **options)
    if out is None:
        return traced(result)
    out[...] = result
    return out


class Number:
    """A float or a boolean whose value is a symbol."""

    # While a function is traced, this holds the side to take at each branch, by its condition's id.
    decisions: ClassVar[dict[int, bool]] = {}
    # This keeps what has interrupted the function, since a bare `except` in it could swallow that.
    interruptions: ClassVar[list[BaseException]] = []
    shape = ()
    ndim = 0
    size = 1

    def __init__(self, symbol: Symbol, is_numpy: bool, is_boolean: bool = False) -> None:
        self.symbol = symbol
        self.is_numpy = is_numpy
        self.is_boolean = is_boolean

    __array_ufunc__ = _on_entries
    __add__ = _method("add")
    __radd__ = _method("add", is_reversed=True)
    __sub__ = _method("subtract")
    __rsub__ = _method("subtract", is_reversed=True)
    __mul__ = _method("multiply")
    __rmul__ = _method("multiply", is_reversed=True)
    __truediv__ = _method("divide")
    __rtruediv__ = _method("divide", is_reversed=True)
    __floordiv__ = _method("floor_divide")
    __rfloordiv__ = _method("floor_divide", is_reversed=True)
    __mod__ = _method("remainder")
    __rmod__ = _method("remainder", is_reversed=True)
    __pow__ = _method("power")
    __rpow__ = _method("power", is_reversed=True)
    __and__ = _method("bitwise_and")
    __rand__ = _method("bitwise_and")
    __or__ = _method("bitwise_or")
    __ror__ = _method("bitwise_or")
    __xor__ = _method("bitwise_xor")
    __rxor__ = _method("bitwise_xor")
    __lt__ = _method("less")
    __le__ = _method("less_equal")
    __gt__ = _method("greater")
    __ge__ = _method("greater_equal")
    __eq__ = _method("equal")
    __ne__ = _method("not_equal")
    __neg__ = _method("negative")
    __pos__ = _method("positive")
    __abs__ = _method("absolute")
    __invert__ = _method("invert")

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __round__(self, digits: int | None = None) -> Any:
        if digits is None:
            return as_python(_rint(self))
        return _rint(self * 10.0**digits) / 10.0**digits

    def __bool__(self) -> bool:
        condition = plain(truth(self))
        if id(condition) not in self.decisions:
            self.interruptions.append(Undecided(condition))
            raise self.interruptions[-1]
        return self.decisions[id(condition)]

    def __float__(self) -> float:
        self.interruptions.append(TypeError("this needs a plain number"))
        raise self.interruptions[-1]

    def __index__(self) -> int:
        raise TypeError("this needs a plain whole number")

    def __getattr__(self, name: str) -> Any:
        """NumPy computes np.sin of an array of objects by calling each entry's `sin`."""
        if name not in UFUNCS:
            raise AttributeError(f"{name} is not among the methods that compile")
        return partial(UFUNCS[name], as_numpy(self))

    def item(self) -> Any:
        return Number(self.symbol, False, self.is_boolean)

    def astype(self, kind: Any) -> Any:
        return as_numpy(converter(kind)(self))


class Array(np.ndarray):
    """An array of traced numbers and floats, whose comparisons do not branch."""

    __array_ufunc__ = _on_entries

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, Number):
            return compute(Table(self), where(index < 0, index + len(self), index))
        found = super().__getitem__(_decided(index))
        return found if isinstance(found, np.ndarray) else as_numpy(found)

    def __setitem__(self, index: Any, value: Any) -> None:
        if _is_mask(index) and np.ndim(value) == 0:
            super().__setitem__(..., each(where, index, value, self))
        else:
            super().__setitem__(_decided(index), value)

    def astype(self, dtype: Any, *_: Any, **__: Any) -> Any:
        return each(converter(dtype), self)


def plain(value: Any) -> Any:
    """Returns the symbol of a traced number, and any other number as a float."""
    return value.symbol if isinstance(value, Number) else float(value)


def compute(operation: str | Table, *operands: Any, is_boolean: bool = False) -> Any:
    """Returns the operation's result, which is NumPy's if an operand is."""
    result = apply(operation, *map(plain, operands))
    is_numpy = any(map(_is_numpy, operands))
    if isinstance(result, Symbol):
        return Number(result, is_numpy, is_boolean)
    constant = bool(result) if is_boolean else float(result)
    return as_numpy(constant) if is_numpy else constant


def as_numpy(value: Any) -> Any:
    if isinstance(value, Number):
        return Number(value.symbol, True, value.is_boolean)
    return np.asarray(value)[()]


def as_python(value: Any) -> Any:
    """Returns what `float` would."""
    if isinstance(value, np.ndarray):
        value = value.item()
    return Number(value.symbol, False) if isinstance(value, Number) else float(value)


def traced(value: Any) -> Any:
    """Turns an array of floats or objects into one that can hold traced numbers."""
    if isinstance(value, np.ndarray) and value.dtype in (float, object):
        return np.asarray(value, object).view(Array)
    return value


def each(function: Callable[..., Any], *arguments: Any) -> Any:
    """Applies the function entry by entry, as NumPy would."""
    ufunc = np.frompyfunc(lambda *a: as_numpy(function(*a)), len(arguments), 1)
    return traced(ufunc(*(np.asarray(argument, object) for argument in arguments)))


def converter(kind: Any) -> Callable[[Any], Any]:
    """Returns the function that converts a number to this dtype."""
    dtype = np.dtype(getattr(kind, "__wrapped__", kind))
    if dtype == np.float32:
        raise TypeError("only float64 compiles")
    return {"b": truth, "i": UFUNCS["trunc"]}.get(dtype.kind, as_python)


def truth(value: Any) -> Any:
    return value if _is_boolean(value) else _not(compute("eq", value, 0, is_boolean=True))


def where(condition: Any, if_true: Any, if_false: Any) -> Any:
    is_boolean = _is_boolean(if_true) and _is_boolean(if_false)
    return compute("where", truth(condition), if_true, if_false, is_boolean=is_boolean)


def raise_if(condition: Callable[[], Any], error: type[Exception]) -> None:
    """Branches to the error that Python would raise, if the traced code could catch it.

    Elsewhere the graph gives NaN or infinity, which needs no branch.
    """
    frame = inspect.currentframe()
    is_caught = False
    while frame and not frame.f_globals.get("__name__", "").endswith(".scalar.tracing"):
        is_caught |= any(frame.f_lasti in span for span in _try_blocks(frame.f_code))
        frame = frame.f_back
    if is_caught and condition():
        raise error("the argument is outside the function's domain")


@cache
def _try_blocks(code: CodeType) -> list[range]:
    """Returns the instructions that a `try` or a `with` covers."""
    bytecode: Any = dis.Bytecode(code)
    # Generators and comprehensions have handlers too, which only tidy up.
    handlers = {i.offset for i in bytecode if i.opname == "PUSH_EXC_INFO"}
    return [range(e.start, e.end) for e in bytecode.exception_entries if e.target in handlers]


def _is_numpy(value: Any) -> bool:
    return value.is_numpy if isinstance(value, Number) else isinstance(value, np.generic)


def _is_boolean(value: Any) -> bool:
    return value.is_boolean if isinstance(value, Number) else isinstance(value, bool | np.bool_)


def _is_mask(index: Any) -> bool:
    return isinstance(index, Array) and all(map(_is_boolean, index.flat))


def _decided(index: Any) -> Any:
    """Returns an index that NumPy can use. A mask takes a branch for each of its entries."""
    return np.reshape([*map(bool, index.flat)], index.shape) if _is_mask(index) else index


def _not(a: Any) -> Any:
    return compute("sub", 1, truth(a), is_boolean=True)


def _and(a: Any, b: Any) -> Any:
    return compute("mul", truth(a), truth(b), is_boolean=True)


def _or(a: Any, b: Any) -> Any:
    return _not(_and(_not(a), _not(b)))


def _xor(a: Any, b: Any) -> Any:
    return _or(_and(a, _not(b)), _and(_not(a), b))


def _bitwise(logical: Callable[..., Any]) -> Callable[..., Any]:
    def function(a: Any, b: Any) -> Any:
        if not (_is_boolean(a) and _is_boolean(b)):
            raise TypeError("&, | and ^ compile only for booleans")
        return logical(a, b)

    return function


def _or_logical(operation: str, logical: Callable[..., Any]) -> Callable[..., Any]:
    """Returns an operation that NumPy takes for a logical one if both operands are booleans."""

    def function(a: Any, b: Any) -> Any:
        if _is_boolean(a) and _is_boolean(b) and (_is_numpy(a) or _is_numpy(b)):
            return logical(a, b)
        return compute(operation, a, b)

    return function


def _dividing(operation: str) -> Callable[..., Any]:
    def function(a: Any, b: Any) -> Any:
        if not (_is_numpy(a) or _is_numpy(b)):
            raise_if(lambda: b == 0, ZeroDivisionError)
        return compute(operation, a, b)

    return function


def _equal(a: Any, b: Any) -> Any:
    if plain(a) is plain(b):  # This ends a loop that waits for its signals to stop changing.
        return np.True_ if _is_numpy(a) or _is_numpy(b) else True
    return compute("eq", a, b, is_boolean=True)


def _rint(x: Any) -> Any:
    """Rounds to the nearest whole number, and a tie to the even one."""
    up = compute("floor", x + 0.5)
    return up - where(up == x + 0.5, up % 2, 0)


def _comparison(operation: str, is_reversed: bool = False) -> Callable[..., Any]:
    if is_reversed:
        return lambda a, b: compute(operation, b, a, is_boolean=True)
    return partial(compute, operation, is_boolean=True)


# NumPy's and SciPy's element-wise functions by their names, for single numbers.
UFUNCS: dict[str, Callable[..., Any]] = {
    **{getattr(np, name).__name__: partial(compute, name) for name in MATH_FUNCTIONS},
    "add": _or_logical("add", _or),
    "multiply": _or_logical("mul", _and),
    "subtract": partial(compute, "sub"),
    "divide": _dividing("div"),
    "remainder": _dividing("mod"),
    "floor_divide": lambda a, b: compute("floor", (a - a % b) / b + 0.5),
    "fmod": lambda a, b: where(a < 0, -(-a % abs(b)), a % abs(b)),
    "float_power": partial(compute, "pow"),
    "negative": lambda x: compute("mul", x, -1),
    "positive": lambda x: compute("mul", x, 1),
    "conjugate": lambda x: x,
    "absolute": partial(compute, "fabs"),
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "hypot": lambda a, b: compute("sqrt", a * a + b * b),
    "logaddexp": lambda a, b: compute("maximum", a, b) + np.log1p(np.exp(-abs(a - b))),
    "erf": partial(compute, "erf"),
    "expit": lambda x: 0.5 + 0.5 * compute("tanh", x / 2),
    "degrees": lambda x: x * (180 / math.pi),
    "rad2deg": lambda x: x * (180 / math.pi),
    "radians": lambda x: x * (math.pi / 180),
    "deg2rad": lambda x: x * (math.pi / 180),
    "minimum": _or_logical("minimum", _and),
    "maximum": _or_logical("maximum", _or),
    "fmin": lambda a, b: where(np.isnan(a), b, where(np.isnan(b), a, np.minimum(a, b))),
    "fmax": lambda a, b: where(np.isnan(a), b, where(np.isnan(b), a, np.maximum(a, b))),
    "clip": lambda x, low, high: compute("minimum", compute("maximum", x, low), high),
    "sign": lambda x: compute("sub", x > 0, x < 0),
    "heaviside": lambda x, at_zero: (x > 0) * (1.0 - at_zero) + (x >= 0) * (1.0 * at_zero),
    "rint": _rint,
    "trunc": lambda x: where(x < 0, compute("ceil", x), compute("floor", x)),
    "less": _comparison("lt"),
    "less_equal": _comparison("le"),
    "greater": _comparison("lt", is_reversed=True),
    "greater_equal": _comparison("le", is_reversed=True),
    "equal": _equal,
    "not_equal": lambda a, b: _not(_equal(a, b)),
    "isnan": lambda x: _not(compute("eq", x, x, is_boolean=True)),
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: compute("pivot", abs(x), math.inf, is_boolean=True),
    "logical_not": _not,
    "logical_and": _and,
    "logical_or": _or,
    "logical_xor": _xor,
    "bitwise_and": _bitwise(_and),
    "bitwise_or": _bitwise(_or),
    "bitwise_xor": _bitwise(_xor),
    "invert": lambda x: _not(x) if _is_boolean(x) and _is_numpy(x) else -1 - x,
}

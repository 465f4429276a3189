"""Stand-ins for `math`, NumPy and the built-in functions, which take traced numbers.

`math.exp` takes only a float, and `np.zeros` gives an array that holds only floats. So while a
function is traced, the modules whose code it runs see these stand-ins under the usual names.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce, update_wrapper
from types import ModuleType
from typing import Any

import numpy as np

from rltrain.compiler.scalar.symbols import MATH_FUNCTIONS, Table
from rltrain.compiler.scalar.values import (
    UFUNCS,
    Array,
    Number,
    as_numpy,
    as_python,
    compute,
    converter,
    each,
    raise_if,
    traced,
    where,
)

LARGEST_EXPONENT = math.log(np.finfo(float).max)
# For each of these functions, `math` raises a ValueError where the condition holds.
OUTSIDE_DOMAIN: dict[str, Callable[..., Any]] = {
    "sqrt": lambda x: x < 0,
    "log": lambda x: x <= 0,
    "log2": lambda x: x <= 0,
    "log10": lambda x: x <= 0,
    "log1p": lambda x: x <= -1,
    "asin": lambda x: abs(x) > 1,
    "acos": lambda x: abs(x) > 1,
    "acosh": lambda x: x < 1,
    "atanh": lambda x: abs(x) >= 1,
    "pow": lambda x, y: ((x < 0) & (y % 1 != 0)) | ((x == 0) & (y < 0)),
}
# For each of these, it raises an OverflowError.
OVERFLOWS: dict[str, Callable[..., Any]] = {
    "exp": lambda x: x > LARGEST_EXPONENT,
    "expm1": lambda x: x > LARGEST_EXPONENT,
    "sinh": lambda x: abs(x) > LARGEST_EXPONENT + math.log(2),
    "cosh": lambda x: abs(x) > LARGEST_EXPONENT + math.log(2),
}


@contextmanager
def standing_in(namespaces: Sequence[dict[str, Any]], with_arrays: bool) -> Iterator[None]:
    """Puts the stand-ins into the namespaces, and afterwards takes them out again.

    `with_arrays` also replaces global arrays, for code that writes to them or looks up in them.
    """
    replaced = []
    for namespace in namespaces:
        for name, value in (BUILTINS | namespace).items():
            is_array = with_arrays and type(value) is np.ndarray
            stand_in = traced(value) if is_array else _stand_in(value)
            if stand_in is not value:
                replaced.append((namespace, name, value, name in namespace))
                namespace[name] = stand_in
    try:
        yield
    finally:
        for namespace, name, value, was_there in replaced:
            if was_there:
                namespace[name] = value
            else:
                del namespace[name]


class Library:
    """A module whose functions are stand-ins."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return _stand_in(getattr(self._module, name))


def _stand_in(value: Any) -> Any:
    """Returns what replaces a library or one of its functions. Anything else is returned as is."""
    if value is math or value is np or value is np.linalg:
        return Library(value)
    is_function = type(value) in (type(np.zeros), type(np.ones), type(np.sum))
    is_numpys = is_function and (value.__module__ or "").startswith("numpy")
    if id(value) not in REPLACEMENTS and not is_numpys:
        return value

    def function(*arguments: Any, **options: Any) -> Any:
        if not is_traced([*arguments, *options.values()]):
            constants = {name: constant(option) for name, option in options.items()}
            return traced(value(*map(constant, arguments), **constants))
        if id(value) in REPLACEMENTS:
            return REPLACEMENTS[id(value)](*arguments, **options)
        return traced(value(*arguments, **options))

    if value is np.float64:
        vars(function)["dtype"] = np.dtype(value)  # NumPy then still takes it for a dtype.
    return update_wrapper(function, value, updated=())


def is_traced(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype == object and any(map(is_traced, value.flat))
    if isinstance(value, list | tuple):
        return any(map(is_traced, value))
    return isinstance(value, Number | Iterator)


def constant(value: Any) -> Any:
    """Undoes the stand-ins in an argument that holds no traced number."""
    if type(value) in (list, tuple):
        return type(value)(map(constant, value))
    if isinstance(value, Array):
        return np.array(value.tolist())
    return getattr(value, "__wrapped__", value)


def _math(name: str, *arguments: Any) -> Any:
    arguments = tuple(map(as_python, arguments))
    if name == "log" and len(arguments) == 2:
        return _math(name, arguments[0]) / _math(name, arguments[1])
    for conditions, error in ((OUTSIDE_DOMAIN, ValueError), (OVERFLOWS, OverflowError)):
        if name in conditions:
            raise_if(partial(conditions[name], *arguments), error)
    return compute(name, *arguments)


def _extreme(name: str, builtin: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Returns a `min` or a `max` without a branch."""
    values = arguments if len(arguments) > 1 else list(arguments[0])
    if options or not any(isinstance(value, Number) for value in values):
        return builtin(values, **options)
    return reduce(UFUNCS[name], values)


def _isinstance(value: Any, kinds: Any) -> bool:
    if isinstance(value, Number):
        example = True if value.is_boolean else 1.0
        value = as_numpy(example) if value.is_numpy else example
    return isinstance(value, constant(kinds))


def _array(values: Any, dtype: Any = None, **options: Any) -> Any:
    array = np.array(values, object, **options)
    return traced(array if dtype is None else np.asarray(each(converter(dtype), array), object))


def _clip(x: Any, a_min: Any = None, a_max: Any = None) -> Any:
    x = x if a_min is None else np.maximum(_array(x), a_min)
    return x if a_max is None else np.minimum(_array(x), a_max)


def _select(conditions: Sequence[Any], choices: Sequence[Any], default: Any = 0) -> Any:
    for condition, choice in reversed(list(zip(conditions, choices, strict=True))):
        default = each(where, condition, choice, default)
    return default


def segment(x: Any, knots: Any) -> Any:
    """Returns how many knots are at most x. Bisection lets a long table add few operations."""
    table = [-math.inf, *knots, math.inf]
    index: Any = 0
    for power in reversed(range(len(knots).bit_length())):
        index = index + 2**power * (1 - compute("knot", x, _entry(table, index + 2**power)))
    return index


def _entry(table: Any, index: Any) -> Any:
    """Returns table[index], or the last entry for an index beyond it."""
    if not is_traced(table):
        return compute(Table(table), index)
    index = compute("minimum", index, len(table) - 1)
    return sum(where(index == place, value, 0) for place, value in enumerate(table))


def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    def interpolated(x: Any) -> Any:
        index = segment(x, xp)
        start = _entry(xs, index)
        run = _entry(xs, index + 1) - start
        level = _entry(ys, index)
        slope = (_entry(ys, index + 1) - level) / run
        y = where(compute("pivot", run, math.inf), level + (x - start) * slope, level)
        y = y if left is None else where(x < xp[0], left, y)
        return y if right is None else where(x > xp[-1], right, y)

    # The tables are padded with level segments that reach to infinity.
    xs = [-math.inf, *xp, math.inf]
    ys = [fp[0], *fp, fp[-1]]
    return each(interpolated, x)


def _eliminated(matrix: Any, sides: Any) -> tuple[Any, Any]:
    """Returns x with matrix x = sides, and the determinant, by Gauss-Jordan elimination."""
    size = len(matrix)
    rows = list(_array(np.column_stack([_array(matrix), _array(sides)])))
    determinant: Any = 1.0
    for k in range(size):
        for i in range(k + 1, size):
            is_swapped = compute("pivot", abs(rows[k][k]), abs(rows[i][k]), is_boolean=True)
            upper = each(where, is_swapped, rows[i], rows[k])
            rows[i] = each(where, is_swapped, rows[k], rows[i])
            rows[k] = upper
            determinant = where(is_swapped, -determinant, determinant)
        determinant = determinant * rows[k][k]
        rows[k] = rows[k] / rows[k][k]
        rows = [row if i == k else row - row[k] * rows[k] for i, row in enumerate(rows)]
    return _array(rows)[:, size:].reshape(np.shape(sides)), determinant


def _norm(x: Any, ord: Any = None, axis: Any = None) -> Any:
    x = _array(x)
    if ord is None or (ord == 2 and x.ndim == 1):
        return np.sqrt((x * x).sum(axis))
    if x.ndim > 1:
        raise TypeError("this norm of a matrix does not compile")
    return abs(x).max() if ord == math.inf else (abs(x) ** ord).sum() ** (1 / ord)


def _on_array(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns NumPy's function with its first argument as a traced array, and not as a list."""
    return lambda values, *rest, **options: traced(function(_array(values), *rest, **options))


BUILTINS = {f.__name__: f for f in (min, max, float, int, isinstance)}
# These take the place of a function where an argument is traced. The key is the function's id.
REPLACEMENTS: dict[int, Callable[..., Any]] = {
    id(min): partial(_extreme, "minimum", min),
    id(max): partial(_extreme, "maximum", max),
    id(float): as_python,
    id(int): lambda x: UFUNCS["trunc"](as_python(x)),
    id(isinstance): _isinstance,
    **{id(getattr(math, n)): partial(_math, n) for n in (*MATH_FUNCTIONS, "erf", "erfc")},
    **{
        id(getattr(math, name)): lambda *a, name=name: UFUNCS[name](*map(as_python, a))
        for name in ("degrees", "radians", "trunc", "fmod", "isnan", "isinf", "isfinite")
    },
    id(math.hypot): lambda *sides: _math("sqrt", sum(side * side for side in sides)),
    id(math.fsum): lambda terms: as_python(sum(terms)),
    **{id(f): _on_array(f) for f in (np.sum, np.max, np.min, np.amax, np.amin, np.any, np.all)},
    id(np.float64): lambda x: each(as_python, x),
    id(np.array): _array,
    id(np.asarray): _array,
    id(np.isscalar): lambda x: isinstance(x, Number),
    id(np.where): partial(each, where),
    id(np.isclose): lambda a, b, rtol=1e-5, atol=1e-8: abs(a - b) <= atol + rtol * abs(b),
    id(np.clip): _clip,
    id(np.select): _select,
    id(np.interp): _interp,
    id(np.round): lambda x, decimals=0: each(round, x, decimals),
    id(np.around): lambda x, decimals=0: each(round, x, decimals),
    id(np.linalg.solve): lambda a, b: _eliminated(a, b)[0],
    id(np.linalg.inv): lambda a: _eliminated(a, np.eye(len(a)))[0],
    id(np.linalg.det): lambda a: _eliminated(a, np.zeros(len(a)))[1],
    id(np.linalg.norm): _norm,
}

"""Turns a Python function that uses `math`, NumPy and `if` into a graph, by running it on symbols.

`math.exp` and its like take no symbol, so while the function runs, its module sees stand-ins for
those libraries. Where the function branches on a symbol c, it is run again for each side, and the
two results are joined as where(c, result if true, result if false).
"""

import builtins
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from itertools import count, pairwise
from types import SimpleNamespace
from typing import Any

import numpy as np

from rltrain.compiler.scalar.symbols import (
    MATH_FUNCTIONS,
    Graph,
    Symbol,
    Undecided,
    apply,
    maximum,
    minimum,
    solver,
    where,
)

# Each independent `if` doubles the runs, so this allows 7 in a row. It also ends a `while` loop
# on a symbol, which would branch for ever.
MOST_RUNS = 500


def trace(
    function: Callable[[list[Symbol]], Sequence[Any]],
    size: int,
    namespaces: Iterable[dict[str, Any]],
) -> Graph:
    """Returns the graph of a function of `size` numbers. The function's own errors pass through.

    `namespaces` are the globals of the modules whose code the function runs.
    """
    inputs = [Symbol() for _ in range(size)]
    runs = count()

    def results(decisions: dict[int, bool]) -> list[Any]:
        """Runs the function with these branches decided, and explores any further branch."""
        if next(runs) == MOST_RUNS:
            raise ValueError("it branches too often")
        Symbol.decisions = decisions
        try:
            return list(function(inputs))
        except Undecided as branch:
            (condition,) = branch.args
        finally:
            Symbol.decisions = {}
        if_true = results(decisions | {id(condition): True})
        if_false = results(decisions | {id(condition): False})
        return [where(condition, a, b) for a, b in zip(if_true, if_false, strict=True)]

    with _standing_in(list(namespaces)):
        return Graph(inputs, [_float(result) for result in results({})])


@contextmanager
def _standing_in(namespaces: list[dict[str, Any]]) -> Iterator[None]:
    """Puts the stand-ins into the namespaces, and afterwards restores what was there."""
    stand_ins = _stand_ins()
    originals = [dict(namespace) for namespace in namespaces]
    for namespace, original in zip(namespaces, originals, strict=True):
        for name, stand_in in _builtin_stand_ins().items():
            namespace.setdefault(name, stand_in)
        for name, value in original.items():
            if id(value) in stand_ins:
                namespace[name] = stand_ins[id(value)]
    try:
        yield
    finally:
        for namespace, original in zip(namespaces, originals, strict=True):
            for name in namespace.keys() - original.keys():
                del namespace[name]
            namespace |= original


def _stand_ins() -> dict[int, Any]:
    """Returns each stand-in by the id of what it replaces: a library, or one of its functions."""
    libraries = {math: _math_stand_ins(), np: _numpy_stand_ins(), builtins: _builtin_stand_ins()}
    found: dict[int, Any] = {}
    for library, functions in libraries.items():
        found[id(library)] = SimpleNamespace(**(vars(library) | functions))
        for name, function in functions.items():
            found[id(getattr(library, name))] = function
    return found


def _builtin_stand_ins() -> dict[str, Any]:
    return {"min": _extreme(minimum, min), "max": _extreme(maximum, max), "float": _float}


def _math_stand_ins() -> dict[str, Any]:
    return {name: partial(apply, name) for name in MATH_FUNCTIONS} | {
        "hypot": lambda a, b: apply("sqrt", a * a + b * b),
        "degrees": lambda x: x * (180 / math.pi),
        "radians": lambda x: x * (math.pi / 180),
    }


def _numpy_stand_ins() -> dict[str, Any]:
    """Arrays get the dtype `object`, so that they can hold symbols."""
    shared = _math_stand_ins()
    of_numbers = shared | {
        "arcsin": shared["asin"],
        "arccos": shared["acos"],
        "arctan": shared["atan"],
        "arctan2": shared["atan2"],
        "power": shared["pow"],
        "rad2deg": shared["degrees"],
        "deg2rad": shared["radians"],
        "sign": lambda x: apply("lt", 0, x) - apply("lt", x, 0),
        "minimum": minimum,
        "maximum": maximum,
        "where": where,
        "clip": _clip,
    }
    return {name: _element_wise(function) for name, function in of_numbers.items()} | {
        "array": lambda values, dtype=None: np.array(values, object),
        "asarray": lambda values, dtype=None: np.asarray(values, object),
        "zeros": _filled(0.0),
        "empty": _filled(0.0),
        "ones": _filled(1.0),
        "interp": _interp,
        "linalg": SimpleNamespace(solve=lambda a, b: np.array(solver(a)(b), object)),
    }


def _float(x: Any) -> Any:
    return x if isinstance(x, Symbol) else float(x)


def _extreme(pick: Callable[[Any, Any], Any], builtin: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a `min` or `max` that compares symbols with `pick`, and so does not branch."""

    def extreme(*arguments: Any) -> Any:
        values = arguments if len(arguments) > 1 else list(arguments[0])
        if any(isinstance(value, Symbol) for value in values):
            return reduce(pick, values)
        return builtin(values)

    return extreme


def _element_wise(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments: np.frompyfunc(function, len(arguments), 1)(*arguments)


def _filled(value: float) -> Callable[..., np.ndarray]:
    return lambda shape, dtype=None: np.full(shape, value, object)


def _clip(x: Any, low: Any, high: Any) -> Any:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def _interp(x: Any, xs: Sequence[float], ys: Sequence[float]) -> Any:
    """Interpolates without a search, by adding up each segment's rise to the left of x."""
    segments = zip(pairwise(xs), pairwise(ys), strict=True)
    rises = [(_clip(x, x0, x1) - x0) * ((y1 - y0) / (x1 - x0)) for (x0, x1), (y0, y1) in segments]
    return ys[0] + sum(rises)

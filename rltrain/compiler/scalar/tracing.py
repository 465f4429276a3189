"""Turns a Python function that uses `math`, NumPy and `if` into a graph.

`math.exp` takes no symbol, so while the function runs, its module sees stand-ins for those
libraries. Where it branches on a symbol, it is run once for each way, and the results are joined.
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
    OF_ONE,
    Graph,
    Symbol,
    Undecided,
    apply,
    maximum,
    minimum,
    solver,
    where,
)

MOST_RUNS = 500


def trace(
    function: Callable[[list[Symbol]], Sequence[Any]],
    size: int,
    namespaces: Iterable[dict[str, Any]],
) -> Graph:
    """`namespaces` are the globals of the code that it runs. Whatever it raises passes."""
    inputs, runs = [Symbol() for _ in range(size)], count()

    def results(decisions: dict[int, bool]) -> list[Any]:
        if next(runs) == MOST_RUNS:
            raise ValueError("it branches too often")
        Symbol.decisions = decisions
        try:
            return list(function(inputs))
        except Undecided as branch:
            (condition,) = branch.args
        finally:
            Symbol.decisions = {}
        both = (results(decisions | {id(condition): way}) for way in (True, False))
        return [where(condition, a, b) for a, b in zip(*both, strict=True)]

    with _standing_in(list(namespaces)):
        return Graph(inputs, [r if isinstance(r, Symbol) else float(r) for r in results({})])


def _entrywise(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments: np.frompyfunc(function, len(arguments), 1)(*arguments)


def _clip(x: Any, low: Any, high: Any) -> Any:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def _interp(x: Any, xs: Sequence[float], ys: Sequence[float]) -> Any:
    pieces = zip(pairwise(xs), pairwise(ys), strict=True)
    return ys[0] + sum((_clip(x, a, b) - a) * ((d - c) / (b - a)) for (a, b), (c, d) in pieces)


def _filled(value: float) -> Callable[..., np.ndarray]:
    return lambda shape, dtype=None: np.full(shape, value, object)


def _extreme(pick: Callable[[Any, Any], Any], plain: Callable[..., Any]) -> Callable[..., Any]:
    def extreme(*arguments: Any) -> Any:
        values = arguments if len(arguments) > 1 else list(arguments[0])
        return reduce(pick, values) if any(isinstance(v, Symbol) for v in values) else plain(values)

    return extreme


_SHARED = {name: partial(apply, name) for name in [*OF_ONE.split(), "pow", "atan2", "copysign"]} | {
    "hypot": lambda a, b: apply("sqrt", a * a + b * b),
    "degrees": lambda x: x * (180 / math.pi),
    "radians": lambda x: x * (math.pi / 180),
}
_NUMPYS: dict[str, Any] = _SHARED | {
    **{f"arc{name}": _SHARED[f"a{name}"] for name in ("sin", "cos", "tan", "tan2")},
    "power": _SHARED["pow"],
    "rad2deg": _SHARED["degrees"],
    "deg2rad": _SHARED["radians"],
    "sign": lambda x: apply("lt", 0, x) - apply("lt", x, 0),
    "minimum": minimum,
    "maximum": maximum,
    "where": where,
    "clip": _clip,
}
_ARRAYS: dict[str, Any] = {
    "array": lambda values, dtype=None: np.array(values, object),
    "asarray": lambda values, dtype=None: np.asarray(values, object),
    "zeros": _filled(0.0),
    "empty": _filled(0.0),
    "ones": _filled(1.0),
    "interp": _interp,
    "linalg": SimpleNamespace(solve=lambda a, b: np.array(solver(a)(b), object)),
}
_BUILT_IN = {
    "min": _extreme(minimum, min),
    "max": _extreme(maximum, max),
    "float": lambda x: x if isinstance(x, Symbol) else float(x),
}


def _stand_ins() -> dict[int, Any]:
    """By the id of the library, or of a function that may be imported from it."""
    found: dict[int, Any] = {}
    numpys = {name: _entrywise(function) for name, function in _NUMPYS.items()} | _ARRAYS
    for library, functions in ((math, _SHARED), (np, numpys), (builtins, _BUILT_IN)):
        found[id(library)] = SimpleNamespace(**(vars(library) | functions))
        found |= {id(getattr(library, name)): function for name, function in functions.items()}
    return found


@contextmanager
def _standing_in(namespaces: list[dict[str, Any]]) -> Iterator[None]:
    stand_ins, originals = _stand_ins(), [dict(namespace) for namespace in namespaces]
    for namespace, original in zip(namespaces, originals, strict=True):
        replaced = {name: stand_ins[id(v)] for name, v in original.items() if id(v) in stand_ins}
        namespace |= {name: f for name, f in _BUILT_IN.items() if name not in original} | replaced
    try:
        yield
    finally:
        for namespace, original in zip(namespaces, originals, strict=True):
            for name in namespace.keys() - original.keys():
                del namespace[name]
            namespace |= original

"""Numbers that are not known yet. Arithmetic on them builds a graph, in which equal parts are one.

The functions here also take floats and NumPy's arrays, and then compute at once. A comparison
gives 0.0 or 1.0.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from numbers import Real
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import numpy as np

OF_ONE = "fabs floor ceil sqrt exp expm1 log log1p log10 sin cos tan asin acos atan sinh cosh tanh"
OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in [*OF_ONE.split(), "pow", "atan2", "copysign"]},
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "lt": lambda a, b: np.less(a, b) * 1.0,
    "le": lambda a, b: np.less_equal(a, b) * 1.0,
    "eq": lambda a, b: np.equal(a, b) * 1.0,
    "where": np.where,
}


class Undecided(BaseException):
    """Python has branched on a symbol. It passes the traced code's `except Exception`."""


def _operator(name: str, is_reversed: bool = False) -> Callable[..., Any]:
    def method(self: "Symbol", other: Any) -> Any:
        if not isinstance(other, Symbol | Real):
            return NotImplemented  # an array applies it to each of its entries
        return apply(name, other, self) if is_reversed else apply(name, self, other)

    return method


class Symbol:
    decisions: ClassVar[dict[int, bool]] = {}  # the branch to take, by a condition's id

    def __init__(self, operation: str = "input", arguments: Sequence[Any] = ()) -> None:
        self.operation, self.arguments = operation, arguments

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)
    __and__, __or__, __eq__ = _operator("minimum"), _operator("maximum"), _operator("eq")

    def __ne__(self, other: Any) -> Any:
        return 1 - (self == other)

    def __mod__(self, other: Any) -> Any:
        return self - other * apply("floor", self / other)

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return apply("fabs", self)

    def __bool__(self) -> bool:
        if id(self) not in self.decisions:
            raise Undecided(self)
        return self.decisions[id(self)]


_made: WeakValueDictionary[tuple[Any, ...], Symbol] = WeakValueDictionary()


def apply(operation: str, *arguments: Any) -> Any:
    if not any(isinstance(argument, Symbol) for argument in arguments):
        return OPERATIONS[operation](*arguments)
    arguments = tuple(a if isinstance(a, Symbol) else float(a) for a in arguments)
    if (simpler := _simplified(operation, arguments)) is not None:
        return simpler
    key = operation, *(id(a) if isinstance(a, Symbol) else a.hex() for a in arguments)
    return _made.setdefault(key, Symbol(operation, arguments))


def _simplified(operation: str, arguments: Sequence[Any]) -> Any:
    """Zeros vanish, so that a sparse Jacobian costs only what it holds."""
    match operation, *arguments:
        case ("add", float(0), x) | ("add" | "sub", x, float(0)):
            return x
        case ("mul", float(1), x) | ("mul" | "div" | "pow", x, float(1)):
            return x
        case ("mul" | "div", float(0), _) | ("mul", _, float(0)):
            return 0.0
        case "sub", a, b if a is b:
            return 0.0
        case "pow", x, float(2):
            return apply("mul", x, x)
        case "where", float(condition), a, b:
            return a if condition else b
        case "where", _, a, b if a is b:
            return a
    return None


minimum, maximum, where = (partial(apply, name) for name in ("minimum", "maximum", "where"))


def in_order(results: Iterable[Any]) -> list[Symbol]:
    """Every symbol that the results rest on, each after its arguments."""
    done: dict[int, Symbol] = {}
    todo = [result for result in results if isinstance(result, Symbol)]
    while todo:
        waiting = [a for a in todo[-1].arguments if isinstance(a, Symbol) and id(a) not in done]
        if waiting:
            todo += waiting
        else:
            symbol = todo.pop()
            done.setdefault(id(symbol), symbol)
    return list(done.values())


class Graph:
    """A traced function, which can be called on other symbols, on floats or on arrays."""

    def __init__(self, inputs: Sequence[Symbol], results: Sequence[Any]) -> None:
        self.inputs, self.results = inputs, results
        self.steps = [symbol for symbol in in_order(results) if symbol.arguments]

    @property
    def may_jump(self) -> bool:
        jumps = "lt", "le", "eq", "floor", "ceil", "copysign"
        return any(step.operation in jumps for step in self.steps)

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        known = dict(zip(map(id, self.inputs), values, strict=True))
        for step in self.steps:
            known[id(step)] = apply(step.operation, *(known.get(id(a), a) for a in step.arguments))
        return [known.get(id(result), result) for result in self.results]


def solver(matrix: Sequence[Sequence[Any]]) -> Callable[[Sequence[Any]], list[Any]]:
    """Solves `matrix` x = b by Gaussian elimination. A graph has no branches, and no pivots."""
    rows, size = [list(row) for row in matrix], len(matrix)
    for k in range(size):
        rows[k][k] = np.float64(1) / rows[k][k]
        for row in rows[k + 1 :]:
            row[k] = row[k] * rows[k][k]
            for j in range(k + 1, size):
                row[j] = row[j] - row[k] * rows[k][j]

    def solve(b: Sequence[Any]) -> list[Any]:
        x = list(b)
        for i in range(size):
            x[i] = x[i] - sum(rows[i][j] * x[j] for j in range(i))
        for i in reversed(range(size)):
            x[i] = (x[i] - sum(rows[i][j] * x[j] for j in range(i + 1, size))) * rows[i][i]
        return x

    return solve

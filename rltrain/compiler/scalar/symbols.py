"""Symbols stand for numbers that are not known yet. Arithmetic on them builds a graph.

The same operation on the same arguments always gives the same symbol, so a common subexpression
is computed once. A comparison gives 0.0 or 1.0, and `where` takes the place of a branch.

The functions here also take floats and NumPy arrays, and then compute their result at once. One
piece of code can therefore be either compiled or run directly.
"""

from collections.abc import Callable, Iterable, Sequence
from numbers import Real
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import numpy as np

# These functions have the same name in `math`, in NumPy and in the C maths library.
MATH_FUNCTIONS = [
    *("fabs", "floor", "ceil", "copysign"),
    *("sqrt", "pow", "exp", "expm1", "log", "log1p", "log10"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh"),
]
# Every operation that a graph can hold, with the function that computes it on numbers.
OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in MATH_FUNCTIONS},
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
DISCONTINUOUS = ("lt", "le", "eq", "floor", "ceil", "copysign")

# The symbols that are in use, by their operation and arguments.
_symbols: WeakValueDictionary[tuple[Any, ...], "Symbol"] = WeakValueDictionary()


class Undecided(BaseException):
    """The traced code has branched on a symbol, which is this exception's argument.

    It is a BaseException so that an `except Exception` in the traced code does not catch it.
    """


def _operator(name: str, is_reversed: bool = False) -> Callable[..., Any]:
    """Returns the method for a binary operator. A reversed one swaps its operands."""

    def method(self: "Symbol", other: Any) -> Any:
        if not isinstance(other, Symbol | Real):
            return NotImplemented  # an array then applies the operator to each of its entries
        return apply(name, other, self) if is_reversed else apply(name, self, other)

    return method


class Symbol:
    """An input of a graph, or the result of an operation on other symbols and floats."""

    # While a function is traced, this holds the side to take at each branch, by its condition's id.
    decisions: ClassVar[dict[int, bool]] = {}

    def __init__(self, operation: str = "input", arguments: Sequence[Any] = ()) -> None:
        self.operation = operation
        self.arguments = arguments

    __add__ = _operator("add")
    __radd__ = _operator("add", is_reversed=True)
    __sub__ = _operator("sub")
    __rsub__ = _operator("sub", is_reversed=True)
    __mul__ = _operator("mul")
    __rmul__ = _operator("mul", is_reversed=True)
    __truediv__ = _operator("div")
    __rtruediv__ = _operator("div", is_reversed=True)
    __pow__ = _operator("pow")
    __rpow__ = _operator("pow", is_reversed=True)
    __lt__ = _operator("lt")
    __gt__ = _operator("lt", is_reversed=True)
    __le__ = _operator("le")
    __ge__ = _operator("le", is_reversed=True)
    __eq__ = _operator("eq")
    __and__ = _operator("minimum")  # of two conditions, each 0.0 or 1.0
    __or__ = _operator("maximum")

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


def apply(operation: str, *arguments: Any) -> Any:
    """Returns the operation's result: a symbol if it depends on one, and otherwise a number."""
    if not any(isinstance(argument, Symbol) for argument in arguments):
        return OPERATIONS[operation](*arguments)
    arguments = tuple(a if isinstance(a, Symbol) else float(a) for a in arguments)
    simpler = _simplified(operation, arguments)
    if simpler is not None:
        return simpler
    # A float is known by its bits, which tell 0.0 from -0.0 and let a NaN equal itself.
    identities = [id(a) if isinstance(a, Symbol) else a.hex() for a in arguments]
    return _symbols.setdefault((operation, *identities), Symbol(operation, arguments))


def minimum(a: Any, b: Any) -> Any:
    return apply("minimum", a, b)


def maximum(a: Any, b: Any) -> Any:
    return apply("maximum", a, b)


def where(condition: Any, if_true: Any, if_false: Any) -> Any:
    return apply("where", condition, if_true, if_false)


def _simplified(operation: str, arguments: Sequence[Any]) -> Any:
    """Returns the result if an identity such as x + 0 = x gives it, and otherwise None.

    Terms that are zero vanish here, so a sparse Jacobian costs only its other entries.
    """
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


def in_order(results: Iterable[Any]) -> list[Symbol]:
    """Returns every symbol that the results depend on, each after its arguments.

    The search keeps its own stack, since a graph can be deeper than Python's recursion limit.
    """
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
        self.inputs = inputs
        self.results = results
        self.steps = [symbol for symbol in in_order(results) if symbol.arguments]

    @property
    def may_jump(self) -> bool:
        """Whether the function has an operation that can make it discontinuous."""
        return any(step.operation in DISCONTINUOUS for step in self.steps)

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        known = dict(zip(map(id, self.inputs), values, strict=True))
        for step in self.steps:
            arguments = [known.get(id(a), a) for a in step.arguments]  # a float stands for itself
            known[id(step)] = apply(step.operation, *arguments)
        return [known.get(id(result), result) for result in self.results]


def solver(matrix: Sequence[Sequence[Any]]) -> Callable[[Sequence[Any]], list[Any]]:
    """Returns a function that solves `matrix` x = b for x.

    Gaussian elimination factors the matrix once as L U, where L has ones on its diagonal. Each
    call then solves L y = b forwards and U x = y backwards. A graph has no branches, so rows are
    never swapped, and a pivot of zero gives infinity or NaN.
    """
    size = len(matrix)
    # `rows` ends with L below the diagonal, U above it, and 1 / U[k][k] on it.
    rows = [list(row) for row in matrix]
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

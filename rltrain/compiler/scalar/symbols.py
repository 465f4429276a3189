"""Symbols stand for numbers that are not known yet. Arithmetic on them builds a graph.

The same operation on the same arguments always gives the same symbol, so a common subexpression
is computed once. A comparison gives 0.0 or 1.0, and `where` takes the place of a branch. A symbol
may be a vector, on which each operation works entry by entry.

The functions here also take floats and NumPy arrays, and then compute their result at once. One
piece of code can therefore be either compiled or run directly. A number is then an array as [row],
and a vector is one as [entry, row].
"""

import math
from collections.abc import Callable, Container, Iterable, Sequence
from numbers import Real
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

# These functions have the same name in `math`, in NumPy and in the C maths library.
MATH_FUNCTIONS = [
    *("fabs", "floor", "ceil", "copysign"),
    *("sqrt", "cbrt", "pow", "exp", "exp2", "expm1", "log", "log1p", "log2", "log10"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
]
# Every operation that a graph can hold, with the function that computes it on numbers.
OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in MATH_FUNCTIONS},
    "erf": np.vectorize(math.erf, [float]),
    "erfc": np.vectorize(math.erfc, [float]),
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "mod": np.mod,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "lt": lambda a, b: np.less(a, b) * 1.0,
    "le": lambda a, b: np.less_equal(a, b) * 1.0,
    "eq": lambda a, b: np.equal(a, b) * 1.0,
    # These two are `lt` with a promise about the result of the whole function: it only bends where
    # a `knot` changes, and it stays the same where a `pivot` does.
    "knot": lambda a, b: np.less(a, b) * 1.0,
    "pivot": lambda a, b: np.less(a, b) * 1.0,
    "where": np.where,
    "copy": lambda a: a,
}

# The symbols that are in use, by their operation and arguments.
_symbols: WeakValueDictionary[tuple[Any, ...], "Symbol"] = WeakValueDictionary()


def _operator(name: str, is_reversed: bool = False) -> Callable[..., Any]:
    """Returns the method for a binary operator. A reversed one swaps its operands."""

    def method(self: "Symbol", other: Any) -> Any:
        if not isinstance(other, Symbol | Real):
            return NotImplemented  # an array then applies the operator to each of its entries
        return apply(name, other, self) if is_reversed else apply(name, self, other)

    return method


class Symbol:
    """An input of a graph, or the result of an operation on other symbols and floats."""

    def __init__(
        self, operation: Any = "input", arguments: Sequence[Any] = (), size: int = 0
    ) -> None:
        """`size` is the length of a vector, and 0 for a number."""
        self.operation = operation
        self.arguments = arguments
        self.size = size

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

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return apply("fabs", self)

    def __bool__(self) -> bool:
        raise TypeError("a symbol has no value yet, so it needs `where` in place of a branch")


class Table(tuple[float, ...]):
    """The operation that looks up a constant. An index beyond an end gives that end's entry."""

    def __new__(cls, entries: Iterable[Any]) -> "Table":
        """Equal tables must compare equal, and a NaN does so only with the very same object."""
        return super().__new__(cls, [math.nan if x != x else float(x) for x in entries])

    def __call__(self, index: Any) -> Any:
        return np.take(self, np.nan_to_num(index).astype(int), mode="clip")


def apply(operation: str | Table, *arguments: Any) -> Any:
    """Returns the operation's result: a symbol if it depends on one, and otherwise a number."""
    sizes = [argument.size for argument in arguments if isinstance(argument, Symbol)]
    if not sizes:
        return (OPERATIONS[operation] if isinstance(operation, str) else operation)(*arguments)
    arguments = tuple(a if isinstance(a, Symbol) else float(a) for a in arguments)
    simpler = _simplified(operation, arguments)
    if simpler is not None:
        return simpler
    # A float is known by its bits, which tell 0.0 from -0.0 and let a NaN equal itself.
    identities = [id(a) if isinstance(a, Symbol) else a.hex() for a in arguments]
    return _symbols.setdefault((operation, *identities), Symbol(operation, arguments, max(sizes)))


def minimum(a: Any, b: Any) -> Any:
    return apply("minimum", a, b)


def maximum(a: Any, b: Any) -> Any:
    return apply("maximum", a, b)


def where(condition: Any, if_true: Any, if_false: Any) -> Any:
    return apply("where", condition, if_true, if_false)


def is_number(value: Any) -> Any:
    """Returns 0.0 for NaN, and 1.0 for anything else."""
    return apply("eq", value, value)


def pack(numbers: Sequence[Any]) -> Any:
    """Returns the vector of these numbers."""
    if any(isinstance(number, Symbol) for number in numbers):
        return Symbol("pack", numbers, len(numbers))
    return np.array(np.broadcast_arrays(*numbers), float).reshape(len(numbers), -1)


def unpack(vector: Any) -> list[Any]:
    if isinstance(vector, Symbol):
        return [Symbol("entry", (vector, index)) for index in range(vector.size)]
    return list(vector)


def largest(vector: Any) -> Any:
    """Returns the largest entry, or NaN if any entry is NaN."""
    return Symbol("largest", (vector,)) if isinstance(vector, Symbol) else vector.max(axis=0)


def _simplified(operation: str | Table, arguments: Sequence[Any]) -> Any:
    """Returns the result if an identity such as x + 0 = x gives it, and otherwise None.

    Terms that are zero vanish here, so a sparse matrix costs only its other entries.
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


def in_order(results: Iterable[Any], known: Container[int] = ()) -> list[Symbol]:
    """Returns every symbol that the results depend on, each after its arguments.

    The search stops at the symbols whose ids are `known`, and leaves them out. It keeps its own
    stack, since a graph can be deeper than Python's recursion limit.
    """
    done: set[int] = set()
    found = []

    def is_new(value: Any) -> bool:
        return isinstance(value, Symbol) and id(value) not in done and id(value) not in known

    todo = list(results)
    while todo:
        symbol = todo.pop()
        if not is_new(symbol):
            continue
        waiting = list(filter(is_new, symbol.arguments))
        if waiting:
            todo += [symbol, *waiting]
        else:
            done.add(id(symbol))
            found.append(symbol)
    return found


class Graph:
    """A traced function, which can be called on other symbols, on floats or on arrays."""

    def __init__(self, inputs: Sequence[Symbol], results: Sequence[Any]) -> None:
        """An input may be an operation's result, whose arguments are then left out."""
        self.inputs = inputs
        self.results = results
        self.steps = in_order(results, set(map(id, inputs)))

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        known = dict(zip(map(id, self.inputs), values, strict=True))
        for step in self.steps:
            arguments = [known.get(id(a), a) for a in step.arguments]  # a float stands for itself
            known[id(step)] = apply(step.operation, *arguments)
        return [known.get(id(result), result) for result in self.results]

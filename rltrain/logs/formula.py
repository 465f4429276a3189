"""A reward that is a formula over a table's columns. simpleeval evaluates it, so no code runs."""

import ast
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from simpleeval import SimpleEval

from rltrain.support.errors import BadInput

COMPARISONS = {
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
}
OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
    # As numbers, since NumPy neither negates nor subtracts booleans.
    **{
        kind: lambda a, b, test=test: test(a, b).astype(float) for kind, test in COMPARISONS.items()
    },
}
FUNCTIONS: dict[str, np.ufunc] = {
    "abs": np.abs,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "min": np.minimum,
    "max": np.maximum,
}
NEXT = "next"  # next(y) is y in the row that follows
ARGUMENTS = {name: function.nin for name, function in FUNCTIONS.items()} | {NEXT: 1}
RULES = (
    f"A formula may have columns, numbers, + - * / **, comparisons and {', '.join(ARGUMENTS)}. "
    "Put a name with spaces or signs between backticks: -abs(`Set point` - `Temp °C`)."
)


class Formula:
    def __init__(self, text: str) -> None:
        self.text = text
        self.columns: dict[str, str] = {}  # for each of its variables
        self.looks_ahead = False
        quoted = {f"_quoted_{i}": name for i, name in enumerate(re.findall("`(.*?)`", text))}
        variables = iter(quoted)
        self.source = re.sub("`.*?`", lambda _: f" {next(variables)} ", text).strip()
        try:
            self.tree = ast.parse(self.source, mode="eval").body
            self._check(self.tree, quoted)
        except (SyntaxError, ValueError, OverflowError, RecursionError):
            raise BadInput(f"data.reward={text} is no column and no formula. {RULES}") from None

    def _check(self, node: ast.expr, quoted: dict[str, str]) -> None:
        """Notes the columns, and refuses all that is not arithmetic."""
        parts: list[ast.expr] = []
        match node:
            case ast.Name(name):
                self.columns[name] = quoted.get(name, name)
            case ast.Constant(int() | float() as value):
                node.value = float(value)  # a whole number's powers could overflow unnoticed
            case ast.UnaryOp(operator, operand) if type(operator) in OPERATORS:
                parts = [operand]
            case ast.BinOp(a, operator, b) | ast.Compare(a, [operator], [b]) if (
                type(operator) in OPERATORS
            ):
                parts = [a, b]
            case ast.Call(ast.Name(name), parts, []) if ARGUMENTS.get(name) == len(parts):
                self.looks_ahead |= name == NEXT
            case _:
                raise ValueError
        for part in parts:
            self._check(part, quoted)

    def evaluate(self, values: dict[str, np.ndarray], has_next: np.ndarray) -> np.ndarray:
        """From the values of its variables. A row that nothing follows is its own next."""
        following = np.arange(len(has_next)) + has_next
        functions = FUNCTIONS | {NEXT: lambda x: np.broadcast_to(x, following.shape)[following]}
        with np.errstate(all="ignore"):
            result = SimpleEval(OPERATORS, functions, values).eval(self.source, self.tree)
        return np.broadcast_to(result, following.shape)

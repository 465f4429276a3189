"""Turns a Python function that uses `math`, NumPy and `if` into a graph, by running it on symbols.

Where the function branches on a symbol c, it is run again for each side, and the two results are
joined as where(c, result if true, result if false). A side that raises an error gives NaN.

A graph has no memory. So each path through the function is then run again after other paths, and
must give the same symbols as before.
"""

import math
from collections.abc import Callable, Container, Iterable, Sequence
from itertools import count, product
from random import Random
from typing import Any

import numpy as np

from rltrain.compiler.scalar.interpolators import interpolating
from rltrain.compiler.scalar.library import standing_in
from rltrain.compiler.scalar.symbols import Graph, Symbol, where
from rltrain.compiler.scalar.values import Number, Undecided, plain

MOST_PATHS = 1024  # Each independent `if` doubles the paths, so this allows 10 in a row.
MOST_BRANCHES = 100  # This ends a `while` loop on a symbol, which would branch for ever.
MOST_PAIRS = 150  # So many paths are run again after another. That is every pair of 12 paths.
# These errors say that the function has no value there. Any other says that it cannot be traced.
NO_VALUE = (ArithmeticError, ValueError, AssertionError, RuntimeError)

Decisions = dict[int, bool]


class Impure(Exception):
    """The function has given two different results for the same arguments."""


def trace(
    function: Callable[[list[Any]], Sequence[Any]],
    size: int,
    namespaces: Iterable[dict[str, Any]],
    floats: Container[int] = (),
) -> Graph:
    """Returns the graph of a function of `size` numbers. The function's own errors pass through.

    `namespaces` are the globals of the modules whose code the function runs. The arguments whose
    places are in `floats` are Python's floats, and the others are NumPy's.
    """
    inputs = [Number(Symbol(), is_numpy=place not in floats) for place in range(size)]
    namespaces = list(namespaces)
    with np.errstate(all="ignore"), interpolating():
        try:
            with standing_in(namespaces, with_arrays=False):
                return Paths(function, inputs).graph()
        except (TypeError, ValueError, IndexError):
            with standing_in(namespaces, with_arrays=True):
                return Paths(function, inputs).graph()


class Paths:
    """The ways through a function's branches."""

    def __init__(self, function: Callable[[list[Any]], Sequence[Any]], inputs: list[Any]) -> None:
        self.function = function
        self.inputs = inputs
        self.runs = count()
        self.conditions: list[Symbol] = []  # Decisions go by id, so the conditions must stay alive.
        self.found: list[tuple[Decisions, list[Any]]] = []
        self.errors: list[Exception] = []

    def graph(self) -> Graph:
        results = self._explore({})
        if results is None:
            raise self.errors[0]
        self._refuse_memory()
        return Graph([number.symbol for number in self.inputs], results)

    def _run(self, decisions: Decisions) -> list[Any]:
        Number.decisions = decisions
        try:
            return [plain(result) for result in self.function(self.inputs)]
        finally:
            Number.decisions = {}
            if Number.interruptions:
                first = Number.interruptions[0]
                Number.interruptions.clear()
                raise first

    def _explore(self, decisions: Decisions) -> list[Any] | None:
        """Returns the results with these branches decided, or None if every path raises."""
        try:
            results = self._run(decisions)
        except NO_VALUE as error:
            self.errors.append(error)
            return None
        except Undecided as branch:
            if next(self.runs) > MOST_PATHS or len(decisions) > MOST_BRANCHES:
                refusal = OverflowError("it branches too often")
                raise refusal.with_traceback(branch.__traceback__) from None
            (condition,) = branch.args
        else:
            self.found.append((decisions, results))
            return results
        self.conditions.append(condition)
        if_false = self._explore(decisions | {id(condition): False})
        if_true = self._explore(decisions | {id(condition): True})
        either = if_true or if_false
        if either is None:
            return None
        missing = [math.nan] * len(either)
        sides = zip(if_true or missing, if_false or missing, strict=True)
        return [where(condition, a, b) for a, b in sides]

    def _refuse_memory(self) -> None:
        pairs = list(product(self.found, repeat=2))
        for pair in Random(0).sample(pairs, min(len(pairs), MOST_PAIRS)):
            for decisions, results in pair:
                try:
                    again = self._run(decisions)
                except (Undecided, *NO_VALUE):
                    raise Impure from None
                if list(map(_identity, again)) != list(map(_identity, results)):
                    raise Impure


def _identity(result: Any) -> int | str:
    return id(result) if isinstance(result, Symbol) else float(result).hex()

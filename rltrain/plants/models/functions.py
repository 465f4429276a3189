"""The user's f(t, x, u, params), made to work on many states at once.

It is compiled where it can be traced. Otherwise it gets whole arrays if it gives the same results
for those, and one state at a time if not.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from rltrain.compiler.scalar.kernel import Kernel, Mode
from rltrain.compiler.scalar.symbols import Graph
from rltrain.compiler.scalar.tracing import trace
from rltrain.config.task import Task
from rltrain.support import imports, own_files
from rltrain.support.errors import BadInput, placed, suggest

Numbers = Sequence[Any]


class Parameters(dict):
    """Notes which are read, since one that never is must be misspelt."""

    def __init__(self, values: dict[str, Any], read: set[str]) -> None:
        super().__init__(values)
        self.read = read

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            hint = suggest(str(name), list(self.keys()))
            raise BadInput(f"the plant reads params[{name!r}]. Add it under parameters. {hint}")
        self.read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.read.add(name)
        return super().get(name, default)

    def __iter__(self) -> Iterator[str]:
        self.read |= self.keys()
        return super().__iter__()

    def values(self) -> Any:
        return [self[name] for name in self]

    def items(self) -> Any:
        return [(name, self[name]) for name in self]


class BatchFunction:
    """It takes one list: the time, the state, the inputs and disturbances, and the parameters."""

    def __init__(
        self, function: Callable[..., Any], name: str, task: Task, samples: np.ndarray
    ) -> None:
        """`samples` has such a list in each row. The first lies where the function must work."""
        self.function, self.name, self.task = function, name, task
        self.read: set[str] = set()
        self.size = len(self._first_call(samples[0]))
        self.graph: Graph | None = None
        self.why_slow = ""
        expected = np.array(self._one_by_one(list(samples.T)))
        try:
            graph = trace(lambda values: self._call(values, object), len(samples[0]), self._homes())
            if not _agree(graph(list(samples.T)), expected):
                raise ValueError("its results depend on more than its arguments")
            self.graph = graph
        except Exception as error:
            self.why_slow = f"{name} cannot be compiled ({error})"
        self.takes_arrays = False
        with suppress(Exception):
            self.takes_arrays = not self.graph and _agree(self._whole(list(samples.T)), expected)

    def _homes(self) -> list[dict[str, Any]]:
        modules = own_files.with_imports([imports.split(self.name)[0]])
        return [vars(sys.modules[module]) for module in modules if module in sys.modules]

    def _arguments(self, values: Numbers, kind: type) -> tuple[Any, ...]:
        task = self.task
        u = 1 + len(task.states)
        p = u + len(task.inputs) + len(task.disturbances)
        parameters = Parameters(dict(zip(task.parameters, values[p:], strict=True)), self.read)
        return values[0], np.array(values[1:u], kind), np.array(values[u:p], kind), parameters

    def _call(self, values: Numbers, kind: type = float) -> Any:
        result = self.function(*self._arguments(values, kind))
        if isinstance(result, list | tuple):  # an entry may be an array of one number
            return np.hstack([np.ravel(np.array(part, kind)) for part in result])
        return np.ravel(np.array(result, kind))

    def _first_call(self, values: np.ndarray) -> np.ndarray:
        imports.check_arguments(self.function, f"{self.name} must take (t, x, u, params)", 4, {})
        try:
            result = self._call(values.tolist())
        except Exception as error:
            x, u = ", ".join(self.task.states), [*self.task.inputs, *self.task.disturbances]
            placed(error, f"in {self.name}, with x = [{x}] and u = [{', '.join(u)}]:")
            raise
        if not np.isfinite(result).all():
            raise BadInput(
                f"{self.name} returns {result} at the start, where x and u are "
                f"{values[1 : len(values) - len(self.task.parameters)]}. Make it return finite "
                "numbers, or correct the states' start."
            )
        return result

    def _whole(self, columns: Numbers) -> list[Any]:
        return list(self.function(*self._arguments(np.broadcast_arrays(*columns), float)))

    def _one_by_one(self, columns: Numbers) -> list[np.ndarray]:
        rows = np.transpose(np.broadcast_arrays(*columns)).tolist()
        results = np.full((len(rows), self.size), np.nan)
        for result, row in zip(results, rows, strict=True):
            with suppress(ArithmeticError, ValueError):  # as `math` raises where NumPy gives NaN
                result[:] = self._call(row)
        return list(results.T)

    def __call__(self, values: Numbers) -> list[Any]:
        if self.graph:
            return self.graph(values)
        return self._whole(values) if self.takes_arrays else self._one_by_one(values)

    def on_rows(
        self, function: Callable[[list[Any]], Numbers], width: int, mode: Mode
    ) -> Callable[[np.ndarray], None]:
        """A `Kernel` of a function that calls this one, or the same done by NumPy."""
        if self.graph:
            with suppress(OSError):  # the system refuses executable memory
                return Kernel(function, width, mode)

        def run(rows: np.ndarray) -> None:
            due = np.arange(len(rows))
            while len(due):
                for place, column in enumerate(function(list(rows[due].T))):
                    rows[due, place] = column
                due = due[rows[due, 0] > 0] if mode == "repeat" else due[:0]

        return run


def _agree(columns: Numbers, expected: np.ndarray) -> bool:
    found = np.array([np.broadcast_to(column, expected.shape[1]) for column in columns], float)
    if found.shape != expected.shape:
        return False
    sizes = np.nan_to_num(np.abs(expected), posinf=0).max(axis=1, keepdims=True)
    return bool(((np.abs(found - expected) <= 1e-9 * sizes) | ~np.isfinite(expected)).all())

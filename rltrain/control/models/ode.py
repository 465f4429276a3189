"""A plant that is a function of its state, as python-control writes it.

The user's f(t, x, u, params), made to work on many states at once.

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
from rltrain.control.models import integrator
from rltrain.control.models.base import Draws, StateModel
from rltrain.control.models.integrator import BOOKKEEPING
from rltrain.control.task import Task, ends
from rltrain.runs import provenance
from rltrain.support import imports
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
        modules = provenance.with_imports([imports.split(self.name)[0]])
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


SAMPLES = 16  # at which a compiled function is compared with the user's


class Equations(StateModel):
    """dx/dt = f(t, x, u, params), and the outputs are g(t, x, u, params) or some of the states."""

    def __init__(
        self,
        task: Task,
        f: Callable[..., Any],
        g: Callable[..., Any] | None,
        places: list[int] | None = None,
    ) -> None:
        """`places` are those of the task's outputs among g's results, if not simply in order."""
        super().__init__(task)
        if not task.states:
            raise BadInput(f"{task.plant} needs states, in the order of x, each with its start.")
        samples, self.size = _samples(task), len(task.states)
        self.f = BatchFunction(f, task.plant, task, samples)
        _refuse_other_size(self.f, "states", list(task.states))
        self.g = BatchFunction(g, task.output or task.plant, task, samples) if g else None
        if self.g:
            if places is None:
                _refuse_other_size(self.g, "outputs", list(task.outputs))
            self.places = places or list(range(self.g.size))
            self.observe = self.g.on_rows(self._observed, self.g.size + len(samples[0]), "once")
        else:
            self.places = [_state_named(name, task) for name in task.outputs]
        functions = [function for function in (self.f, self.g) if function]
        _refuse_unread(task, functions)
        self.is_fast = all(function.graph or function.takes_arrays for function in functions)
        self.remarks = [f"{f.why_slow}, so it runs far slower." for f in functions if f.why_slow]
        self.width = BOOKKEEPING + 1 + len(samples[0])
        self.solve = self.f.on_rows(self._attempt, self.width, "repeat")

    def _attempt(self, row: list[Any]) -> list[Any]:
        books, x = row[:BOOKKEEPING], row[BOOKKEEPING : BOOKKEEPING + self.size]
        end, span, *others = row[BOOKKEEPING + self.size :]
        may_jump = not self.f.graph or self.f.graph.may_jump
        return integrator.attempt(
            lambda time, state: self.f([time, *state, *others]), books, x, end, span, may_jump
        )

    def _observed(self, row: list[Any]) -> list[Any]:
        assert self.g
        return self.g(row[self.g.size :])

    def first(self, draws: Draws) -> tuple[np.ndarray, np.ndarray]:
        return draws.starts, draws.parameters

    def following(
        self, time: Any, span: float, x: np.ndarray, drive: np.ndarray, constants: np.ndarray
    ) -> np.ndarray:
        rows, end = np.empty((len(x), self.width)), BOOKKEEPING + self.size
        rows[:, :BOOKKEEPING], rows[:, BOOKKEEPING:end] = (span, span, 0, 0), x
        rows[:, end], rows[:, end + 1] = time + span, span
        rows[:, end + 2 :] = np.concatenate([drive, constants], axis=1)
        self.solve(rows)
        return rows[:, BOOKKEEPING:end]

    def measure(
        self, time: Any, x: np.ndarray, drive: np.ndarray, constants: np.ndarray
    ) -> np.ndarray:
        if not self.g:
            return x[:, self.places]
        rows = np.concatenate([np.empty((len(x), self.g.size + 1)), x, drive, constants], axis=1)
        rows[:, self.g.size] = time
        self.observe(rows)
        return rows[:, self.places]


class Recurrence(Equations):
    """f gives the next state, a `period` later."""

    is_continuous = False

    def __init__(self, task: Task, f: Any, g: Any, places: list[int], period: float) -> None:
        self.period = period
        super().__init__(task, f, g, places)

    def _attempt(self, row: list[Any]) -> list[Any]:
        (left, *books), x = row[:BOOKKEEPING], row[BOOKKEEPING : BOOKKEEPING + self.size]
        end, _, *others = row[BOOKKEEPING + self.size :]
        rest = (left - self.period) * (left > 1.5 * self.period)
        return [rest, *books, *self.f([end - left, *x, *others])]


def _samples(task: Task) -> np.ndarray:
    """The middle of every range, and then random points in and around them."""
    ranges = [
        [0.0, 0.0],
        *(state.start for state in task.states.values()),
        *([i.min, i.max] for i in task.inputs.values()),
        *task.disturbances.values(),
        *task.parameters.values(),
    ]
    low, high = np.array([ends(given) for given in ranges]).T
    rng, states = np.random.default_rng(0), slice(1, 1 + len(task.states))
    samples = rng.uniform(low, high, (SAMPLES, len(low)))
    samples[:, 0] = rng.uniform(0, task.duration, SAMPLES)
    reach = np.where(samples[:, states] == 0, 1, np.abs(samples[:, states]))
    samples[:, states] += 0.1 * reach * rng.standard_normal(reach.shape)
    samples[0] = (low + high) / 2
    return samples


def _refuse_other_size(function: BatchFunction, key: str, names: list[str]) -> None:
    if function.size != len(names):
        raise BadInput(
            f"{function.name} returns {function.size} numbers, but {key} has {len(names)}: "
            f"{', '.join(names)}. List one for each, in the same order."
        )


def _refuse_unread(task: Task, functions: list[BatchFunction]) -> None:
    read = set().union(*(function.read for function in functions))
    for name in (name for name in task.parameters if name not in read):
        hint = suggest(name, map(str, read)) or "Remove it."
        raise BadInput(f"parameters.{name} is never read by {task.plant}. {hint}")


def _state_named(name: str, task: Task) -> int:
    if name not in task.states:
        raise BadInput(
            f"outputs.{name} is no state. {suggest(name, task.states)} For an output that is "
            "computed, name a function with `output: module:g`."
        )
    return list(task.states).index(name)

"""A plant that the user writes as Python functions, in python-control's convention.

    dx/dt = f(t, x, u, params)    or, in discrete time,    x(t + period) = f(t, x, u, params)
    y = g(t, x, u, params)        or, without a g,         y = some of the states

u holds the inputs and then the disturbances.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from rltrain.compiler.scalar.kernel import Kernel, Mode
from rltrain.compiler.scalar.symbols import Graph
from rltrain.compiler.scalar.tracing import trace
from rltrain.control.models import integrator
from rltrain.control.models.base import Draws, StateModel
from rltrain.control.models.integrator import Numbers, Progress
from rltrain.control.task import Task, ends
from rltrain.runs import provenance
from rltrain.support import imports
from rltrain.support.errors import BadInput, placed, suggest

SAMPLES = 16  # A fast form of the user's function must agree with it at this many points.
AGREEMENT = 1e-9  # The two may differ by this share, which leaves room for rounding alone.
PROGRESS = len(Progress._fields)  # The integrator's progress takes this many columns of a row.


class Equations(StateModel):
    """A continuous plant, which the integrator steps in a table with a row for each simulation.

    A row holds the progress, x, the time at which the span ends, the span, u and the parameters.
    """

    def __init__(
        self,
        task: Task,
        f: Callable[..., Any],
        g: Callable[..., Any] | None,
        places: list[int] | None = None,
    ) -> None:
        """`places` says which of g's results the task's outputs are, unless they are in order."""
        super().__init__(task)
        if not task.states:
            raise BadInput(f"{task.plant} needs states, in the order of x, each with its start.")
        samples = _samples(task)
        self.size = len(task.states)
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
        self.width = PROGRESS + 1 + len(samples[0])
        self.solve = self.f.on_rows(self._on_row, self.width, "repeat")

    def _on_row(self, row: list[Any]) -> list[Any]:
        progress = Progress._make(row[:PROGRESS])
        x = row[PROGRESS : PROGRESS + self.size]
        end, span, *held = row[PROGRESS + self.size :]
        progress, x = self._attempt(progress, x, end, span, held)
        return [*progress, *x]

    def _attempt(
        self, progress: Progress, x: Numbers, end: Any, span: Any, held: Numbers
    ) -> tuple[Progress, list[Any]]:
        """Tries one step. `held` is u and the parameters, which are constant over the span."""

        def derivative(time: Any, state: Numbers) -> Numbers:
            return self.f([time, *state, *held])

        may_jump = not self.f.graph or self.f.graph.may_jump
        return integrator.attempt(derivative, progress, x, end, span, may_jump)

    def _observed(self, row: list[Any]) -> list[Any]:
        """Returns g of a row that has room for g's results before g's arguments."""
        assert self.g
        return self.g(row[self.g.size :])

    def first(self, draws: Draws) -> tuple[np.ndarray, np.ndarray]:
        return draws.starts, draws.parameters

    def following(
        self, time: Any, span: float, x: np.ndarray, drive: np.ndarray, constants: np.ndarray
    ) -> np.ndarray:
        rows = np.empty((len(x), self.width))
        after_x = PROGRESS + self.size
        rows[:, :PROGRESS] = Progress(time_left=span, step_size=span, attempts=0, rejections=0)
        rows[:, PROGRESS:after_x] = x
        rows[:, after_x] = time + span
        rows[:, after_x + 1] = span
        rows[:, after_x + 2 :] = np.concatenate([drive, constants], axis=1)
        self.solve(rows)
        return rows[:, PROGRESS:after_x]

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
    """A discrete plant, whose f gives the state one `period` later."""

    is_continuous = False

    def __init__(self, task: Task, f: Any, g: Any, places: list[int], period: float) -> None:
        self.period = period
        super().__init__(task, f, g, places)

    def _attempt(
        self, progress: Progress, x: Numbers, end: Any, span: Any, held: Numbers
    ) -> tuple[Progress, list[Any]]:
        left = progress.time_left
        goes_on = left > 1.5 * self.period  # The half period allows for rounding.
        progress = progress._replace(time_left=(left - self.period) * goes_on)
        return progress, self.f([end - left, *x, *held])


class BatchFunction:
    """The user's f or g, made to work on many simulations at once.

    It is called with one flat list: t, x, u and the parameters' values. The function is compiled if
    it can be traced. Otherwise it gets whole arrays if it gives the same results for them, and one
    simulation at a time if it does not.
    """

    def __init__(
        self, function: Callable[..., Any], name: str, task: Task, samples: np.ndarray
    ) -> None:
        """Each row of `samples` is a flat list of arguments. The first row must work."""
        self.function = function
        self.name = name
        self.task = task
        self.read: set[str] = set()
        self.size = len(self._first_call(samples[0]))
        self.graph: Graph | None = None
        self.why_slow = ""
        columns = list(samples.T)
        expected = np.array(self._one_by_one(columns))
        try:
            graph = trace(lambda values: self._call(values, object), len(columns), self._globals())
            if not _agree(graph(columns), expected):
                raise ValueError("its results depend on more than its arguments")
            self.graph = graph
        except Exception as error:
            self.why_slow = f"{name} cannot be compiled ({error})"
        self.takes_arrays = False
        if not self.graph:
            with suppress(Exception):
                self.takes_arrays = _agree(self._on_arrays(columns), expected)

    def _globals(self) -> list[dict[str, Any]]:
        """Returns the namespaces of the user's modules, where tracing replaces `math` and NumPy."""
        modules = provenance.with_imports([imports.split(self.name)[0]])
        return [vars(sys.modules[module]) for module in modules if module in sys.modules]

    def _arguments(self, values: Numbers, kind: type) -> tuple[Any, ...]:
        """Splits a flat list into (t, x, u, params)."""
        task = self.task
        u = 1 + len(task.states)
        p = u + len(task.inputs) + len(task.disturbances)
        parameters = Parameters(dict(zip(task.parameters, values[p:], strict=True)), self.read)
        return values[0], np.array(values[1:u], kind), np.array(values[u:p], kind), parameters

    def _call(self, values: Numbers, kind: type = float) -> Any:
        result = self.function(*self._arguments(values, kind))
        if isinstance(result, list | tuple):  # An entry may be an array of one number.
            return np.hstack([np.ravel(np.array(part, kind)) for part in result])
        return np.ravel(np.array(result, kind))

    def _first_call(self, values: np.ndarray) -> np.ndarray:
        imports.check_arguments(self.function, f"{self.name} must take (t, x, u, params)", 4, {})
        try:
            result = self._call(values.tolist())
        except Exception as error:
            x = ", ".join(self.task.states)
            u = ", ".join([*self.task.inputs, *self.task.disturbances])
            placed(error, f"in {self.name}, with x = [{x}] and u = [{u}]:")
            raise
        if not np.isfinite(result).all():
            raise BadInput(
                f"{self.name} returns {result} at the start, where x and u are "
                f"{values[1 : len(values) - len(self.task.parameters)]}. Make it return finite "
                "numbers, or correct the states' start."
            )
        return result

    def _on_arrays(self, columns: Numbers) -> list[Any]:
        return list(self.function(*self._arguments(np.broadcast_arrays(*columns), float)))

    def _one_by_one(self, columns: Numbers) -> list[np.ndarray]:
        rows = np.transpose(np.broadcast_arrays(*columns)).tolist()
        results = np.full((len(rows), self.size), np.nan)
        for result, row in zip(results, rows, strict=True):
            with suppress(ArithmeticError, ValueError):  # `math` raises where NumPy gives NaN.
                result[:] = self._call(row)
        return list(results.T)

    def __call__(self, values: Numbers) -> list[Any]:
        if self.graph:
            return self.graph(values)
        return self._on_arrays(values) if self.takes_arrays else self._one_by_one(values)

    def on_rows(
        self, function: Callable[[list[Any]], Numbers], width: int, mode: Mode
    ) -> Callable[[np.ndarray], None]:
        """Returns a `Kernel` of a `function` that calls this one, or its equivalent in NumPy."""
        if self.graph:
            with suppress(OSError):  # The system may refuse executable memory.
                return Kernel(function, width, mode)

        def run(rows: np.ndarray) -> None:
            due = np.arange(len(rows))
            while len(due):
                for place, column in enumerate(function(list(rows[due].T))):
                    rows[due, place] = column
                if mode != "repeat":
                    break
                due = due[rows[due, 0] > 0]

        return run


def _agree(columns: Numbers, expected: np.ndarray) -> bool:
    """Tells whether the results match wherever the expected ones are finite."""
    found = np.array([np.broadcast_to(column, expected.shape[1]) for column in columns], float)
    if found.shape != expected.shape:
        return False
    sizes = np.nan_to_num(np.abs(expected), posinf=0).max(axis=1, keepdims=True)
    is_close = np.abs(found - expected) <= AGREEMENT * sizes
    return bool(is_close[np.isfinite(expected)].all())


class Parameters(dict):
    """The user's `params`. It notes which keys are read, since an unread key is misspelt."""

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


def _samples(task: Task) -> np.ndarray:
    """Returns arguments for f: the middle of every range, then random points in and around them."""
    ranges = [
        [0.0, 0.0],  # the time
        *(state.start for state in task.states.values()),
        *([signal.min, signal.max] for signal in task.inputs.values()),
        *task.disturbances.values(),
        *task.parameters.values(),
    ]
    low, high = np.array([ends(given) for given in ranges]).T
    rng = np.random.default_rng(0)
    samples = rng.uniform(low, high, (SAMPLES, len(low)))
    samples[:, 0] = rng.uniform(0, task.duration, SAMPLES)
    states = samples[:, 1 : 1 + len(task.states)]
    reach = np.where(states == 0, 1, np.abs(states))
    states += 0.1 * reach * rng.standard_normal(reach.shape)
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
    for name in task.parameters:
        if name not in read:
            hint = suggest(name, map(str, read)) or "Remove it."
            raise BadInput(f"parameters.{name} is never read by {task.plant}. {hint}")


def _state_named(name: str, task: Task) -> int:
    if name not in task.states:
        raise BadInput(
            f"outputs.{name} is no state. {suggest(name, task.states)} For an output that is "
            "computed, name a function with `output: module:g`."
        )
    return list(task.states).index(name)

"""Makes the user's f(t, x, u, params) work on many simulations at once, with the same results.

The function is compiled if it can be traced. Otherwise it gets whole arrays if it gives the same
results for them, and one simulation at a time if it does not. An integrator calls it at times that
it later discards, and for many simulations in turn, so a function with a memory is refused.
"""

import dis
import gc
import io
import linecache
import math
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, suppress
from cProfile import Profile
from types import CodeType, FrameType
from typing import Any

import numpy as np

from rltrain.compiler.scalar.symbols import Graph
from rltrain.compiler.scalar.tracing import Impure, trace
from rltrain.compiler.scalar.values import traced
from rltrain.control.task import Task, ends
from rltrain.support import imports
from rltrain.support.errors import BadInput, placed, suggest

SAMPLES = 48  # A fast form of the user's function must agree with it at this many points,
REACHES = (0.1, 1.0, 10.0)  # whose states lie about so many times their own size from the start.
AGREEMENT = 1e-8  # The two may differ by this share, which leaves room for rounding alone.
JITTER = 1e-6  # A point that a simulation has met is checked about this share away.
TIMES = 20_000  # A function that is not compiled is searched for pulses at this many times.
# It is searched at these shares of the inputs' ranges, since a duty cycle is briefest near an end.
INPUT_SHARES = (0.0, 0.01, 0.55, 0.99, 1.0)
NOTABLE = 1e-3  # A pulse must be this share as steep as the steepest change over time.
# These packages take traced numbers as they are, or not at all, so they get no stand-ins.
LEFT_ALONE = {"rltrain", "numpy", "scipy", *sys.stdlib_module_names}
# Once a function has proved impure, these patterns find the line to blame.
RANDOM = re.compile(r"rand|rng|\.(normal|uniform|gauss|choice|rvs|standard_normal)\(")
STORES = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")
CHANGES = re.compile(r"\]\s*[-+*/]?=[^=]|\.(append|pop|update|setdefault)\(|next\(|time\(")

Numbers = Sequence[Any]


class BatchFunction:
    """The user's f or g. It is called with one flat list: t, x, u and the parameters' values."""

    def __init__(self, function: Callable[..., Any], name: str, task: Task) -> None:
        self.function = function
        self.name = name
        self.task = task
        self.read: set[str] = set()
        self.written: dict[str, Any] = {}
        self.code: dict[CodeType, dict[str, Any]] = {}  # what it has run, with the code's globals
        self.samples = _samples(task)
        self.arity = self.samples.shape[1]
        columns = list(self.samples.T)
        with self._watched():
            self.size = len(self._first_call(self.samples[0]))
            self.expected = self.probed(self.samples)
        self._refuse_memory(self.samples, self.expected)

        self.graph: Graph | None = None
        self.why_slow = ""
        try:
            self.graph = self._traced(columns)
        except Impure:
            raise self._impure() from None
        except Exception as error:
            self.why_slow = f"{name} cannot be compiled{self._place_of(error)} ({error})"
        self._refuse_memory(self.samples, self.expected)
        self.takes_arrays = False
        if not self.graph:
            with suppress(Exception), _quiet():
                self.takes_arrays = _agree(self._on_arrays(columns), self.expected)

    def __call__(self, values: Numbers) -> list[Any]:
        if self.graph:
            return self.graph(values)
        return self._on_arrays(values) if self.takes_arrays else self._one_by_one(values)

    def check(self, visited: np.ndarray) -> None:
        """Repeats the checks with these further rows of arguments, which a simulation has met."""
        # A state may rest right on a switch, where rounding alone would decide the result.
        jitter = JITTER * np.random.default_rng(0).standard_normal(visited.shape)
        samples = np.vstack([self.samples, visited * (1 + jitter)])
        expected = np.hstack([self.expected, self.probed(samples[SAMPLES:])])
        self._refuse_memory(samples, expected)
        with _quiet():
            if (self.graph or self.takes_arrays) and not _agree(self(list(samples.T)), expected):
                raise BadInput(
                    f"{self.name} gives other results for many simulations at once than for one. "
                    "Make it depend only on the values of t, x, u and params."
                )

    def ignores(self, parameter: str) -> bool:
        """Tells whether the results stay the same when the parameter has no value."""
        samples = self.samples.astype(object)
        names = list(self.task.parameters)
        samples[:, names.index(parameter) - len(names)] = None
        return np.array_equal(self.probed(samples), self.expected, equal_nan=True)

    def _refuse_memory(self, samples: np.ndarray, expected: np.ndarray) -> None:
        """Refuses the function if its results change when the samples come in the other order."""
        if not _agree(list(self.probed(samples[::-1])[:, ::-1]), expected):
            raise self._impure()

    def shortest_event(self, visited: np.ndarray | None = None) -> float:
        """Returns the shortest time from a rise to a fall of a result, or back, with x and u held.

        An event may vanish at one x or u, so several are tried: some of the rows that a simulation
        has `visited`, or else the start, and other states with each of the INPUT_SHARES.
        """
        points = visited
        if points is None:
            points = self.samples[: 1 + len(INPUT_SHARES)].copy()
            drive = [[signal.min, signal.max] for signal in self.task.inputs.values()]
            first = 1 + len(self.task.states)
            points[1:, first : first + len(drive)] = np.quantile(
                np.array(drive), INPUT_SHARES, axis=1
            )
        # A call that works without a time does not read it, and so needs no search.
        timeless = points.astype(object)
        timeless[:, 0] = None
        points = points[np.isnan(self.probed(timeless)).any(axis=0)]
        if visited is not None:
            points = points[len(points) // 2 :][:1]  # One is enough, since the checks recur.
        times = np.linspace(0, self.task.duration, TIMES)
        shortest = math.inf
        results = [result for point in points for result in self.along(point, 0, times)]
        for result in results:
            changes = np.nan_to_num(np.diff(result))
            sizes = np.abs(changes)
            moves = np.flatnonzero(sizes > NOTABLE * sizes.max())
            turns = moves[np.diff(np.sign(changes[moves]), prepend=0) != 0]
            shortest = np.diff(times[turns]).min(initial=shortest)
        return float(shortest)

    def along(self, point: np.ndarray, argument: int, values: np.ndarray) -> np.ndarray:
        """Returns [result, value] for these values of one argument, with the point's others."""
        rows = np.tile(point, (len(values), 1))
        rows[:, argument] = values
        with suppress(Exception), _quiet():
            if self.takes_arrays:
                return np.array(self._on_arrays(list(rows.T)))
        # Far from any simulation a solver may fail, and its stray results would pass for bumps.
        return self.probed(rows, heeds_warnings=argument > 0)

    def _traced(self, columns: Numbers) -> Graph:
        namespaces = {id(namespace): namespace for namespace in self.code.values()}
        floats = [0, *range(self.arity - len(self.task.parameters), self.arity)]
        # SciPy's solvers print the error that a traced number causes, besides raising one.
        with _quiet(), redirect_stderr(io.StringIO()):
            graph = trace(lambda v: self._call(v, object), self.arity, namespaces.values(), floats)
            if not _agree(graph(columns), self.expected):
                raise ValueError("the compiled form gives other results")
        return graph

    @contextmanager
    def _watched(self) -> Iterator[None]:
        """Notes the code that runs meanwhile."""

        def note(frame: FrameType, event: str, _: Any) -> None:
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            if event == "call" and package not in LEFT_ALONE:
                self.code[frame.f_code] = frame.f_globals

        profiler = sys.getprofile()
        was_collecting = gc.isenabled()
        gc.disable()  # The collector's callbacks would pass for the plant's code.
        sys.setprofile(note)
        try:
            yield
        finally:
            sys.setprofile(profiler if callable(profiler) else None)
            if isinstance(profiler, Profile):  # cProfile can only be put back by its own method.
                profiler.enable()
            if was_collecting:
                gc.enable()

    def _place_of(self, error: Exception) -> str:
        """Returns where in the user's code the error arose, as the words " at FILE, line N"."""
        files = {code.co_filename for code in self.code}
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename in files]
        if not frames:
            return ""
        frame = max(reversed(frames), key=lambda f: "site-packages" not in f.filename)
        return f" at {_line(frame.filename, frame.lineno or 0)}"

    def _impure(self) -> BadInput:
        draws = []
        stores = []
        changes = []
        for code in sorted(self.code, key=lambda code: "site-packages" in code.co_filename):
            for instruction in dis.get_instructions(code):
                number = instruction.positions.lineno if instruction.positions else None
                line = _line(code.co_filename, number or code.co_firstlineno)
                text = linecache.getline(code.co_filename, number or 0).partition("#")[0]
                if RANDOM.search(text) and not text.lstrip().startswith("def "):
                    draws.append(line)
                elif instruction.opname in STORES and instruction.argval not in code.co_cellvars:
                    stores.append(line)
                elif CHANGES.search(text):
                    changes.append(line)
        if draws:
            return BadInput(
                f"{self.name} draws random numbers at {draws[0]}, so its solution is not unique. "
                "List the random signal under disturbances, or give an output `noise`."
            )
        place = f" at {[*stores, *changes][0]}" if stores or changes else ""
        return BadInput(
            f"{self.name} keeps a hidden state{place}: it gives different results for the same "
            "arguments. Make that memory one of the states, with an equation of its own."
        )

    def _arguments(self, values: Numbers, kind: type) -> tuple[Any, ...]:
        """Splits a flat list into (t, x, u, params)."""
        task = self.task
        u = 1 + len(task.states)
        p = u + len(task.inputs) + len(task.disturbances)
        given = dict(zip(task.parameters, values[p:], strict=True))
        vector: np.ndarray = np.array(values[1:p], kind)
        if kind is object:
            vector = traced(vector)
        parameters = Parameters(given, self.read, self.written)
        return values[0], vector[: u - 1], vector[u - 1 :], parameters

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
        columns = np.broadcast_arrays(*columns)
        results = self.function(*self._arguments(columns, float))
        return [np.broadcast_to(result, columns[0].shape).astype(float) for result in results]

    def _one_by_one(self, columns: Numbers) -> list[np.ndarray]:
        rows = np.transpose(np.broadcast_arrays(*columns)).tolist()
        results = np.full((len(rows), self.size), np.nan)
        for result, row in zip(results, rows, strict=True):
            with suppress(ArithmeticError, ValueError):  # `math` raises where NumPy gives NaN.
                result[:] = self._call(row)
        return list(results.T)

    def probed(self, samples: np.ndarray, heeds_warnings: bool = False) -> np.ndarray:
        """Returns the results as [result, sample]. The plant need not be valid at every sample."""
        results = np.full((len(samples), self.size), np.nan)
        with _quiet():
            if heeds_warnings:
                warnings.simplefilter("error", RuntimeWarning)
            for result, sample in zip(results, samples.tolist(), strict=True):
                with suppress(Exception):
                    result[:] = self._call(sample)
        return results.T


class Parameters(dict):
    """The user's `params`. It notes which keys are read, since an unread key is misspelt."""

    def __init__(self, values: dict[str, Any], read: set[str], written: dict[str, Any]) -> None:
        """`written` outlasts the call, so that a memory in `params` shows as any other does."""
        super().__init__(written | values)
        self.read = read
        self.written = written

    def __setitem__(self, name: str, value: Any) -> None:
        self.written[name] = value
        super().__setitem__(name, value)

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
    states += np.resize(REACHES, (SAMPLES, 1)) * reach * rng.standard_normal(reach.shape)
    samples[0] = (low + high) / 2
    return samples


def _agree(columns: Numbers, expected: np.ndarray) -> bool:
    """Tells whether the results match wherever the expected ones are finite."""
    found = np.array([np.broadcast_to(column, expected.shape[1]) for column in columns], float)
    if found.shape != expected.shape:
        return False
    is_finite = np.isfinite(expected)
    sizes = np.where(is_finite, np.abs(expected), 0)
    allowed = AGREEMENT * (sizes + np.median(sizes[:, :SAMPLES], axis=1, keepdims=True))
    return bool((np.abs(found[is_finite] - expected[is_finite]) <= allowed[is_finite]).all())


@contextmanager
def _quiet() -> Iterator[None]:
    """Hides the warnings of calls that no simulation has asked for."""
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        yield


def _line(file: str, number: int) -> str:
    return f"{file}, line {number}, `{linecache.getline(file, number).strip()}`"

"""A plant that the user writes as Python functions, in python-control's convention.

    dx/dt = f(t, x, u, params)    or, in discrete time,    x(t + period) = f(t, x, u, params)
    y = g(t, x, u, params)        or, without a g,         y = some of the states

u holds the inputs and then the disturbances.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import count
from typing import Any

import numpy as np

from rltrain.compiler.scalar.kernel import Kernel, Mode
from rltrain.compiler.scalar.symbols import pack, unpack
from rltrain.control.models import integrator
from rltrain.control.models.base import Draws, StateModel
from rltrain.control.models.bumps import Bumps
from rltrain.control.models.function import BatchFunction
from rltrain.control.models.integrator import Method, Problem, Progress, Span
from rltrain.control.models.switching import LAYER, Pieces
from rltrain.control.task import Task
from rltrain.support.errors import BadInput, suggest

PROGRESS = len(Progress._fields)  # The integrator's progress takes this many columns of a row.
# A span that needs more attempts than these is refused. A plant in Python gets fewer, since
# each takes a thousand times as long.
MOST_COMPILED_ATTEMPTS = 200_000
MOST_PYTHON_ATTEMPTS = 3_000
CRAWL_ATTEMPTS = 500  # A plant in Python is refused sooner if so many attempts in a row
CRAWL_SHARE = 1e-3  # cross less than this share of the span, as they do along a jump.
MOST_CHECKED = 200  # The user's functions are checked again at so many samples of an episode.
AT_ZERO = 2 * LAYER  # A state within this share of its size lies in a boundary layer at zero.

Solver = Callable[[np.ndarray], None]


class Equations(StateModel):
    """A continuous plant, which the integrator steps in a table with a row for each simulation.

    A simulation's constants are its states' sizes, their starts and the parameters. The integrator
    raises the sizes in place as it learns them. A row holds the progress, x, those constants, u,
    the time at which the span ends, and the span.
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
        self.size = len(task.states)
        self.f = BatchFunction(f, task.plant, task)
        _refuse_other_size(self.f, "states", list(task.states))
        self.g = BatchFunction(g, task.output or task.plant, task) if g else None
        if self.g:
            if places is None:
                _refuse_other_size(self.g, "outputs", list(task.outputs))
            self.places = places or list(range(self.g.size))
            self.observe = _on_rows(self.g, self._observed, self.g.size + self.g.arity, "once")
        else:
            self.places = [_state_named(name, task) for name in task.outputs]
        self.functions = [function for function in (self.f, self.g) if function]
        _refuse_unread(task, self.functions)
        self.remarks = [
            f"{f.why_slow}, so it runs far slower." for f in self.functions if f.why_slow
        ]
        self.bumps = Bumps(self.f) if self.is_continuous and not self.f.graph else None
        self.past = []
        self.batches = 0  # This counts the batches of episodes that have been played.
        self.width = PROGRESS + 2 * self.size + self.f.arity + 1

    @cached_property
    def problem(self) -> Problem:
        longest = self.task.max_step or math.inf
        if self.f.graph:
            pieces = Pieces(self.f.graph, self.size)
            most = MOST_COMPILED_ATTEMPTS + 2 * self.task.dt / longest
            return Problem(pieces.rates, pieces.modes, pieces.guards, longest, most)

        def rates(time: Any, x: np.ndarray, held: np.ndarray) -> np.ndarray:
            return pack(self.f([time, *x, *held]))

        strides = self.bumps.strides if self.bumps else None
        problem = Problem(rates, None, None, longest, 0, strides)
        return self._limited(problem, self.f.shortest_event())

    def _limited(self, problem: Problem, event: float) -> Problem:
        """Returns a problem in Python whose steps are too short to skip an event of this length."""
        longest = min(problem.longest_step, event / 2)
        most = MOST_PYTHON_ATTEMPTS + 2 * self.task.dt / longest
        return problem._replace(longest_step=longest, most_attempts=most)

    @cached_property
    def solve(self) -> Solver:
        return _on_rows(self.f, partial(self._attempt, integrator.explicit), self.width, "repeat")

    @cached_property
    def solve_stiff(self) -> Solver:
        """This is compiled only for a plant that needs it."""
        return _on_rows(self.f, partial(self._attempt, integrator.implicit), self.width, "repeat")

    def _attempt(self, method: Method, row: list[Any]) -> list[Any]:
        x, size, origin, held = self._parts(row)
        span = Span(end=row[-2], length=row[-1], origin=pack(origin), constants=pack(held))
        before = Progress._make(row[:PROGRESS])
        after, x, size = integrator.attempt(method, self.problem, span, before, pack(x), pack(size))
        return [*after, *unpack(x), *unpack(size)]

    def _parts(self, row: list[Any]) -> tuple[Any, Any, Any, list[Any]]:
        """Returns a row's x, sizes and starts, and then u and the parameters in one list."""
        n = self.size
        rest = row[PROGRESS:-2]
        drive = 3 * n + len(self.task.parameters)
        return rest[:n], rest[n : 2 * n], rest[2 * n : 3 * n], rest[drive:] + rest[3 * n : drive]

    def _observed(self, row: list[Any]) -> list[Any]:
        """Returns g of a row that has room for g's results before g's arguments."""
        assert self.g
        return self.g(row[self.g.size :])

    def first(self, draws: Draws) -> tuple[np.ndarray, np.ndarray]:
        if self.past:
            self.batches += 1
            if self.batches.bit_count() == 1:  # Ever rarer checks cost next to no time.
                self._check_visited()
        return draws.starts, np.hstack(
            [np.zeros_like(draws.starts), draws.starts, draws.parameters]
        )

    def _check_visited(self) -> None:
        """Checks the user's functions along one of the episodes that have just been played."""
        parameters = self.constants[0, 2 * self.size :]
        samples = self.past[:: math.ceil(len(self.past) / MOST_CHECKED)]
        visited = np.array([[time, *x[0], *v[0, 0], *parameters] for time, x, v in samples])
        for function in self.functions:
            function.check(visited)
        if self.bumps:
            self.bumps.search_episode(visited)
            self.problem = self._limited(self.problem, self.f.shortest_event(visited))

    def abandon(self, episodes: np.ndarray) -> None:
        super().abandon(episodes)
        self.constants[episodes, : self.size] = 0  # A runaway's sizes would loosen the tolerances.

    def following(
        self, time: Any, span: float, x: np.ndarray, drive: np.ndarray, constants: np.ndarray
    ) -> np.ndarray:
        rows = np.empty((len(x), self.width))
        rows[:, :PROGRESS] = Progress(
            goes_on=1, time_left=span, step=span, step_after_event=0, attempts=0
        )
        np.concatenate([x, constants, drive], axis=1, out=rows[:, PROGRESS:-2])
        rows[:, -2] = time + span
        rows[:, -1] = span
        self.solve(rows)
        time_left = Progress._make(rows.T[:PROGRESS]).time_left
        if time_left.any():
            is_stiff = time_left > 0
            rest = rows[is_stiff]
            self.solve_stiff(rest)
            rows[is_stiff] = rest
            if time_left.any():
                raise self._unsolved(rows[time_left.argmax()].tolist())
        after_x = PROGRESS + self.size
        if self.bumps:
            held = np.hstack([drive, constants[:, 2 * self.size :]])
            before = np.column_stack([rows[:, -2] - span, x, held])
            after = np.column_stack([rows[:, -2], rows[:, PROGRESS:after_x], held])
            if self.bumps.search_spans(before, after):  # This span may have skipped the new bump.
                return self.following(time, span, x, drive, constants)
        constants[:, : self.size] = rows[:, after_x : after_x + self.size]
        return rows[:, PROGRESS:after_x]

    def _unsolved(self, row: list[float]) -> BadInput:
        progress = Progress._make(row[:PROGRESS])
        states = zip(self.task.states, row[PROGRESS:], strict=False)
        remedy = "Smooth what switches or rings that fast, or lower dt."
        if self.f.why_slow:
            remedy = (
                f"{self.f.why_slow}, so its jumps and narrow peaks take many steps. Write that "
                "line with math, NumPy or scipy.interpolate's classes, or widen each peak and "
                "smooth each jump, such as sign(v) to tanh(100 v)."
            )
        return BadInput(
            f"{self.f.name} cannot be integrated accurately: {progress.attempts:,.0f} steps did "
            f"not cross one sample, and ended at time {row[-2] - progress.time_left:g} with "
            f"{', '.join(f'{name} = {value:g}' for name, value in states)}. {remedy}"
        )

    def measure(
        self, time: Any, x: np.ndarray, drive: np.ndarray, constants: np.ndarray
    ) -> np.ndarray:
        if not self.g:
            if self.problem.guards:  # A mass that friction holds has no speed, not a tiny one.
                x = np.where(np.abs(x) < AT_ZERO * constants[:, : self.size], 0.0, x)
            return x[:, self.places]
        parameters = constants[:, 2 * self.size :]
        rows = np.concatenate([np.empty((len(x), self.g.size + 1)), x, drive, parameters], axis=1)
        rows[:, self.g.size] = time
        self.observe(rows)
        return rows[:, self.places]


class Recurrence(Equations):
    """A discrete plant, whose f gives the state one `period` later."""

    is_continuous = False

    def __init__(self, task: Task, f: Any, g: Any, places: list[int], period: float) -> None:
        self.period = period
        super().__init__(task, f, g, places)

    def _attempt(self, method: Method, row: list[Any]) -> list[Any]:
        x, _, _, held = self._parts(row)
        progress = Progress._make(row[:PROGRESS])
        left = progress.time_left
        rest = (left - self.period) * (left > 1.5 * self.period)  # The half allows for rounding.
        after = progress._replace(goes_on=rest, time_left=rest)
        return [*after, *self.f([row[-2] - left, *x, *held])]


def _on_rows(
    user: BatchFunction, function: Callable[[list[Any]], Sequence[Any]], width: int, mode: Mode
) -> Solver:
    """Returns a `Kernel` of a `function` that calls the `user`'s, or its equivalent in NumPy."""
    if user.graph:
        with suppress(OSError):  # The system may refuse executable memory.
            return Kernel(function, width, mode)

    def run(rows: np.ndarray) -> None:
        due = np.arange(len(rows))
        progress = Progress._make(rows.T[:PROGRESS]) if mode == "repeat" else None
        left_before = np.inf
        for attempts in count():
            for place, column in enumerate(function(list(rows[due].T))):
                rows[due, place] = column
            if progress is None:
                break
            if attempts % CRAWL_ATTEMPTS == 0:
                progress.goes_on[left_before - progress.time_left < CRAWL_SHARE * rows[:, -1]] = 0
                left_before = progress.time_left.copy()
            due = due[progress.goes_on[due] > 0]
            if not len(due):
                break

    return run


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
            f"outputs.{name} is not a state. {suggest(name, task.states)} For an output that is "
            "computed, name a function with `output: module:g`."
        )
    return list(task.states).index(name)

"""A plant that is a function of its state, as python-control writes it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rltrain.config.task import Task, ends
from rltrain.plants.models import integrator
from rltrain.plants.models.base import Draws, StateModel
from rltrain.plants.models.functions import BatchFunction
from rltrain.plants.models.integrator import BOOKKEEPING
from rltrain.support.errors import BadInput, suggest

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

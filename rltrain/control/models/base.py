"""What a task asks of its plant. Every array has a row for each copy, in the plant's units."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rltrain.control.task import Task


class Draws(NamedTuple):
    """What differs between the copies."""

    seeds: np.ndarray
    starts: np.ndarray
    parameters: np.ndarray
    is_varied: bool  # true in training, where a fitted model draws from its uncertainty


class Model(ABC):
    is_fast = True  # whether hundreds of copies take little longer than one
    is_continuous = True  # whether it can be stepped by a part of a sample
    fault = ""  # why it last gave NaN, if it knows

    def __init__(self, task: Task) -> None:
        self.task = task
        self.remarks: list[str] = []

    @abstractmethod
    def begin(self, draws: Draws, drive: np.ndarray) -> np.ndarray:
        """Returns the outputs. `drive` holds the inputs and then the disturbances."""

    @abstractmethod
    def step(self, time: float, spans: Sequence[float], drives: np.ndarray) -> np.ndarray:
        """Holds each drive for its span of time. The outputs of a copy that fails are NaN."""

    @abstractmethod
    def abandon(self, copies: np.ndarray) -> None:
        """No more work is spent on those that this mask marks."""

    def delays(self, draws: Draws) -> Any:
        """Dead times in samples, which it leaves to the actuators."""
        return 0.0

    def loads(self) -> Any:
        """How large an unmeasured load on each input is, by what it knows."""
        return 0.0

    def close(self) -> None:  # noqa: B027
        """Most have nothing to close."""


class StateModel(Model):
    """One whose step is a function of its state, and so has derivatives."""

    is_linear = False

    @abstractmethod
    def first(self, draws: Draws) -> tuple[np.ndarray, np.ndarray]:
        """The states at the start, and each copy's constants."""

    @abstractmethod
    def following(
        self, time: Any, span: float, x: np.ndarray, drive: np.ndarray, constants: np.ndarray
    ) -> np.ndarray: ...

    @abstractmethod
    def measure(
        self, time: Any, x: np.ndarray, drive: np.ndarray, constants: np.ndarray
    ) -> np.ndarray: ...

    def begin(self, draws: Draws, drive: np.ndarray) -> np.ndarray:
        self.x, self.constants = self.first(draws)
        self.start = self.x
        self.past: list[tuple[float, np.ndarray, np.ndarray]] = []
        return self.measure(0.0, self.x, drive, self.constants)

    def step(self, time: float, spans: Sequence[float], drives: np.ndarray) -> np.ndarray:
        self.past.append((time, self.x, drives))
        self.x, outputs = self._sample(time, spans, self.x, drives, self.constants)
        return outputs

    def abandon(self, copies: np.ndarray) -> None:
        self.x = np.where(copies[:, None], self.start, self.x)

    def _sample(
        self, time: Any, spans: Sequence[float], x: np.ndarray, drives: Any, constants: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        for span, drive in zip(spans, drives, strict=True):
            x, time = self.following(time, span, x, drive, constants), time + span
        return x, self.measure(time, x, drives[-1], constants)

    def jacobians(self, spans: Sequence[float], nudges: np.ndarray) -> np.ndarray:
        """Of every step since `begin`, by differences over one batch, as [step, copy, by, of].

        They are those of the next state and the outputs, by the state and each span's inputs.
        `nudges` has a small change for each input.
        """
        past = self.past[:1] if self.is_linear else self.past
        times, states, held = zip(*past, strict=True)
        time, x = np.repeat(times, len(self.x)), np.concatenate(states)
        drives, constants = np.concatenate(held, axis=1), np.tile(self.constants, (len(past), 1))
        base, columns = np.hstack(self._sample(time, spans, x, drives, constants)), []

        def difference(array: np.ndarray, column: int, nudge: float) -> np.ndarray:
            before = array[:, column].copy()
            array[:, column] += nudge
            moved = np.hstack(self._sample(time, spans, x, drives, constants))
            array[:, column] = before
            return (moved - base) / nudge

        # The median, since a few copies may have run away.
        sizes = np.median(np.abs(x), axis=0) + np.median(np.abs(base[:, : x.shape[1]] - x), axis=0)
        for i, size in enumerate(sizes):
            columns.append(difference(x, i, 1.0 if self.is_linear else 1e-6 * size + 1e-10))
        for drive in drives:
            columns += [difference(drive, j, nudge) for j, nudge in enumerate(nudges)]
        found = np.nan_to_num(np.stack(columns, axis=1), posinf=0, neginf=0)
        found = found.reshape(len(past), len(self.x), *found.shape[1:])
        return np.broadcast_to(found, (len(self.past), *found.shape[1:]))

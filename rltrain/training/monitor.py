"""Averages what the environments report between log points, and times the run."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from rltrain.envs.episodes import Step, success

SATURATED = 0.99


class Monitor:
    def __init__(self) -> None:
        self.sums: dict[str, list[float]] = {}  # each tag's total and count
        self.actions: list[np.ndarray] = []
        self.recent_return: float | None = None

    def observe(self, steps: list[Step], intended: np.ndarray | None) -> None:
        if intended is not None:
            self.actions.append(intended)
        for step in steps:
            self._add_numbers("info", step.info)
            if step.done:
                self._add("train/return", step.episode_return)
                self._add("train/length", step.episode_length)
                if (succeeded := success(step.info)) is not None:
                    self._add("train/success_rate", succeeded)

    def _add_numbers(self, prefix: str, info: Mapping[str, Any]) -> None:
        for key, value in info.items():
            if isinstance(value, np.ndarray) and value.size == 1:
                value = value.item()
            if isinstance(value, float | int) and math.isfinite(value):
                self._add(f"{prefix}/{key}", value)
            elif isinstance(value, dict):
                self._add_numbers(f"{prefix}/{key}", value)

    def _add(self, tag: str, value: float) -> None:
        entry = self.sums.setdefault(tag, [0.0, 0])
        entry[0] += value
        entry[1] += 1

    def take_means(self) -> dict[str, float]:
        """Each tag's mean since the last call."""
        means = {tag: total / count for tag, (total, count) in self.sums.items()}
        if self.actions:
            actions = np.concatenate(self.actions)
            means["actor/saturation"] = float(np.mean(np.abs(actions) > SATURATED))
            means["actor/offset"] = float(np.abs(actions.mean(axis=0)).mean())
        self.sums, self.actions = {}, []
        self.recent_return = means.get("train/return", self.recent_return)
        return means

    def state_dict(self) -> dict[str, Any]:
        actions = [np.concatenate(self.actions)] if self.actions else []
        return vars(self) | {"actions": actions}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class Clock:
    """Wall time in all, and the steps and time after warm-up with evaluation left out."""

    def __init__(self) -> None:
        self.seconds = self.timed_seconds = 0.0
        self.timed_steps = 0
        self.lap_start = [0, 0.0]
        self.restart()

    def restart(self) -> None:
        self.last = time.perf_counter()

    def tick(self, steps: int, timed: bool) -> None:
        before, self.last = self.last, time.perf_counter()
        self.seconds += self.last - before
        if timed:
            self.timed_seconds += self.last - before
            self.timed_steps += steps

    @contextmanager
    def left_out(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        pause = time.perf_counter() - start
        self.seconds += pause
        self.last += pause

    def speed(self) -> float | None:
        return self.timed_steps / self.timed_seconds if self.timed_steps else None

    def take_means(self) -> dict[str, float]:
        """The speed since the last call."""
        steps, seconds = (
            self.timed_steps - self.lap_start[0],
            self.timed_seconds - self.lap_start[1],
        )
        self.lap_start = [self.timed_steps, self.timed_seconds]
        return {"time/steps_per_second": steps / seconds} if steps and seconds else {}

    def state_dict(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "last"}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

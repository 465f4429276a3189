"""Times a run, across resumes.

Averages what the plant reports between log points.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from rltrain.envs.base import Outcome
from rltrain.policy.actions import SATURATED
from rltrain.replay.transitions import Steps
from rltrain.support.arrays import Array, on_host


class Monitor:
    def __init__(self) -> None:
        self.sums: dict[str, list[float]] = {}  # each tag's total and count
        self.actions: list[Array] = []
        self.recent_return: float | None = None

    def observe(self, steps: Steps, outcome: Outcome, noise_free: Array | None) -> None:
        if noise_free is not None:
            self.actions.append(noise_free)
        for tag, total, count in outcome.infos.totals():
            self._add(tag, total, count)
        if len(steps.ended) and len(ended := (outcome.terminated | outcome.truncated).nonzero()[0]):
            self._add("train/return", float(steps.total[ended].sum()), len(ended))
            self._add("train/length", float(steps.length[ended].sum()), len(ended))
            if told := [flag for i in ended if (flag := outcome.success[i]) is not None]:
                self._add("train/success_rate", sum(told), len(told))

    def _add(self, tag: str, total: float, count: int) -> None:
        entry = self.sums.setdefault(tag, [0.0, 0])
        entry[0] += total
        entry[1] += count

    def _all_actions(self) -> np.ndarray:
        return np.concatenate([on_host(actions) for actions in self.actions])

    def take_means(self) -> dict[str, float]:
        """Each tag's mean since the last call."""
        means = {tag: total / count for tag, (total, count) in self.sums.items()}
        if self.actions:
            actions = self._all_actions()
            means["actor/saturation"] = float(np.mean(np.abs(actions) > SATURATED))
            means["actor/offset"] = float(np.abs(actions.mean(axis=0)).mean())
        self.sums, self.actions = {}, []
        self.recent_return = means.get("train/return", self.recent_return)
        return means

    def state_dict(self) -> dict[str, Any]:
        actions = [self._all_actions()] if self.actions else []
        return {"sums": self.sums, "actions": actions, "recent_return": self.recent_return}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.sums, self.actions = state["sums"], state["actions"]
        self.recent_return = state["recent_return"]


class Clock:
    """Wall time in all, and the steps and time after warm-up with evaluation left out."""

    def __init__(self) -> None:
        self.seconds = self.timed_seconds = 0.0
        self.timed_steps = 0
        self.warmup_steps, self.warmup_seconds = 0, 0.0  # of this process alone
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
        else:
            self.warmup_seconds += self.last - before
            self.warmup_steps += steps

    @contextmanager
    def left_out(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        pause = time.perf_counter() - start
        self.seconds += pause
        self.last += pause

    def speed(self) -> float | None:
        return self.timed_steps / self.timed_seconds if self.timed_steps else None

    def warmup_speed(self) -> float | None:
        return self.warmup_steps / self.warmup_seconds if self.warmup_steps else None

    def take_means(self) -> dict[str, float]:
        """The speed since the last call."""
        steps, seconds = (
            self.timed_steps - self.lap_start[0],
            self.timed_seconds - self.lap_start[1],
        )
        self.lap_start = [self.timed_steps, self.timed_seconds]
        return {"time/steps_per_second": steps / seconds} if steps and seconds else {}

    def state_dict(self) -> dict[str, Any]:
        return {
            "seconds": self.seconds,
            "timed_seconds": self.timed_seconds,
            "timed_steps": self.timed_steps,
            "lap_start": self.lap_start,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seconds, self.timed_seconds = state["seconds"], state["timed_seconds"]
        self.timed_steps, self.lap_start = state["timed_steps"], state["lap_start"]

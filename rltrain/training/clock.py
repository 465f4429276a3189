"""Times a run, across resumes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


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

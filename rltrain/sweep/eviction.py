"""The signals by which Slurm ends a job early. The job's run is saved before they take effect."""

import os
import signal
import time
from types import FrameType
from typing import Self

SAVING_SHARE = 0.75  # of Slurm's notice. After that, the requeue cannot wait for the run any more


class Eviction:
    """Stands in for submitit's handlers, which requeue at once and ignore SIGTERM.

    A requeue makes Slurm kill the job within 30 seconds, however long its notice was.
    """

    def __init__(self, notice: int | None) -> None:
        """`notice` is the seconds from the warning to the time limit. Only submitit has one."""
        self.notice = notice
        self.is_warned = self.is_terminated = False

    def __call__(self) -> bool:
        return self.is_warned or self.is_terminated

    def __enter__(self) -> Self:
        if self.notice is not None:
            from submitit import JobEnvironment

            self.warning = signal.Signals[f"SIG{JobEnvironment.USR_SIG}"]
            self.previous = {
                signal.SIGALRM: signal.signal(signal.SIGALRM, self._requeue),
                signal.SIGTERM: signal.signal(signal.SIGTERM, self._note),
                self.warning: signal.signal(self.warning, self._note),
            }
        return self

    def __exit__(self, *exception: object) -> None:
        if self.notice is not None:
            signal.alarm(0)
            for number, handler in self.previous.items():
                signal.signal(number, handler)

    def leave_if_due(self) -> None:
        """For a job whose run has been saved, and has more to do."""
        if self.notice is None:
            return
        time.sleep(1)  # the run may have had its signal first
        if self.is_warned:
            self._requeue()
        if self.is_terminated:
            # Slurm cancels and preempts alike. With no result left behind, a requeue just goes on.
            os._exit(128 + signal.SIGTERM)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number != self.warning:
            self.is_terminated = True
        elif not self.is_warned:
            self.is_warned = True
            signal.alarm(max(round(SAVING_SHARE * (self.notice or 0)), 1))

    def _requeue(self, *_: object) -> None:
        """submitit's own handler does it, and raises SystemExit."""
        signal.alarm(0)
        signal.signal(self.warning, self.previous[self.warning])
        signal.raise_signal(self.warning)

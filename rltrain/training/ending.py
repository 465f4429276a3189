"""What is saved and said when a run's turn ends early."""

import signal
from collections.abc import Callable
from contextlib import suppress

from psutil import Process

from rltrain.runs.display import conclude
from rltrain.runs.folder import Summary
from rltrain.support import processes
from rltrain.support.errors import BadInput, RltrainError, RunFailed, is_closed_output
from rltrain.support.signals import GaveUp, StopRequest, is_from_simulator
from rltrain.training import checkpoint
from rltrain.training.run import Run

NO_ANSWER = "The simulator does not answer, so the run is saved as of its last good step."


class Ending:
    def __init__(
        self, run: Run, stop: StopRequest, spared: set[Process], undo: Callable[[], None] | None
    ) -> None:
        """`undo` takes the folder back to how it was before this turn."""
        self.run, self.stop, self.spared, self.undo = run, stop, spared, undo
        self.started_at = dict(run.done_at), run.steps
        self.summary: Summary | None = None

    def record(self, status: str, error: str | None = None) -> Summary:
        self.summary = self.run.write_summary(status, error)
        if status == "stopped":
            self.summary["signal"] = self.stop.signal
        return self.summary

    def after(self, error: BaseException) -> Summary:
        """Returns if the error comes of a request to stop. Otherwise it is raised again."""
        run = self.run
        if isinstance(error, GaveUp):
            run.status.display.warn(NO_ANSWER)
        elif is_from_simulator(error) and is_closed_output(error):
            self.stop.signal = self.stop.signal or signal.SIGPIPE
        else:
            self._fail(error)
            raise error
        checkpoint.save(run)
        return self.record("stopped")

    def _fail(self, error: BaseException) -> None:
        run = self.run
        if isinstance(error, RltrainError):
            error.args = (f"Step {self._step_of(error):,}: {error}",)
        with suppress(RunFailed):  # the disk may be full, or the folder gone
            if self.undo and self.started_at == (run.done_at, run.steps):
                return self.undo()
            if is_from_simulator(error):
                self._save_despite(error)
            text = str(error) if isinstance(error, RltrainError) else repr(error)
            self.record("stopped" if isinstance(error, KeyboardInterrupt) else "failed", text)

    def _step_of(self, error: BaseException) -> int:
        """A step that fails is not counted, but it is the one to name."""
        if is_from_simulator(error) and self.run.collector.chosen:
            return self.run.steps + self.run.settings.env.num_envs
        return self.run.steps

    def _save_despite(self, error: BaseException) -> None:
        try:
            checkpoint.save(self.run)
        except RunFailed as other:
            return error.add_note(f"rltrain: the run could not be saved: {other}")
        note = f"rltrain: the run is saved as of step {self.run.steps:,}, and can be resumed."
        if self.run.settings.env.on_error == "stop" and not isinstance(error, BadInput):
            note += " If the simulator fails only now and then, add env.on_error=skip_episode."
        error.add_note(note)

    def rescue(self) -> None:
        """For the watchdog's thread, while the main one is stuck in the simulator for good."""
        try:
            summary = self.summary or self.after(GaveUp())
            if summary["status"] == "stopped":
                conclude(
                    summary | {"folder": str(self.run.folder.path), "signal": self.stop.signal}
                )
        finally:
            processes.kill(processes.started_since(self.spared))

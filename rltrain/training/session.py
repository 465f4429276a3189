"""One process's turn at a run: claim its folder, start or resume it, and record how it ended.

What is saved and said when a run's turn ends early.
"""

import signal
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path

from psutil import Process

from rltrain.config.checks import continuation
from rltrain.config.schema import Settings
from rltrain.config.stored import OPERATIONAL, differences
from rltrain.runs import tensor_file
from rltrain.runs.folder import RunFolder, Summary
from rltrain.runs.status import Display, conclude
from rltrain.runs.tensor_file import State
from rltrain.support import processes
from rltrain.support.errors import BadInput, RltrainError, RunFailed, is_closed_output
from rltrain.support.signals import (
    GaveUp,
    StopRequest,
    Watchdog,
    is_from_simulator,
    passing_signals_on,
)
from rltrain.training import build, resume, warm_start
from rltrain.training import resume as changes
from rltrain.training import resume as checkpoint
from rltrain.training import resume as code
from rltrain.training.build import Slot
from rltrain.training.loop import interact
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
        resume.save(run)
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
        if is_from_simulator(error) and self.run.collector and self.run.collector.chosen:
            return self.run.steps + self.run.settings.env.num_envs
        return self.run.steps

    def _save_despite(self, error: BaseException) -> None:
        try:
            resume.save(self.run)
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


ALONE = Slot()


def train(
    settings: Settings, path: Path, display: Display, resume: bool = False, slot: Slot = ALONE
) -> Summary:
    """Returns the summary, with the `folder`, and the `signal` if one stopped the run.

    A folder that holds this run already is continued. Only `resume` may change its settings.
    """
    folder = RunFolder(path.absolute())
    with passing_signals_on(), ExitStack() as stack:
        stack.callback(display.close)
        stack.enter_context(folder.claimed())
        stored = folder.read_config() if folder.holds_run() else None
        if stored and not resume:
            settings = _continuing(stored, settings, folder)
        state = stored and _checkpoint(stored, settings, folder)
        # config.yaml may have been edited, but the checkpoint knows what the run has done.
        saved = state["settings"] if state else stored
        is_finished = folder.read_summary().get("status") == "finished"
        if not resume and (state or is_finished):
            code.refuse_changed(folder, settings)
        if saved and _is_finished(saved, settings, folder):
            display.say("This run has finished already. To extend it, resume it with more steps=.")
            return folder.read_summary() | {"folder": str(path)}

        parts = stack.enter_context(ExitStack())
        earlier = processes.descendants()
        try:
            run = build.make_run(settings, folder, display, parts, slot)
            if state:
                _load(state, run, display)
            elif saved:
                display.warn(
                    "This run ended before its first checkpoint, so it starts again from step 0."
                )
                folder.set_policies_aside()
            if settings.init_from and not state:
                display.say(warm_start.start(run))
                run.done_at["evaluation"] = -1  # so that the policy is scored as it came
            if saved:
                changes.record(saved, run, display)
            del state  # it maps the old checkpoint, whose room on the disk is needed
            summary = _take_turn(run, parts, path, not saved, earlier)
        except BaseException:
            parts.close()
            processes.kill(processes.started_since(earlier))  # a failed simulator's helpers
            raise
        if summary["status"] == "stopped":
            processes.kill(processes.started_since(earlier))
        if folder.path != path.absolute():
            display.say(f"The run's folder has been moved to {folder.path}.")
            path = folder.path
        return summary | {"folder": str(path)}


def _take_turn(
    run: Run, parts: ExitStack, path: Path, is_new: bool, earlier: set[Process]
) -> Summary:
    """`earlier` are the calling program's own processes."""
    display, stop = run.status.display, StopRequest()
    # Without a step made nothing is lost, and a corrected command can use the folder.
    ending = Ending(run, stop, earlier, undo=run.folder.clear if is_new else run.folder.undoer())
    # This comes after building the simulator, which may install handlers of its own.
    with stop, Watchdog(stop, display.say, ending.rescue):
        try:
            if run.folder.read_summary().get("status") == "finished" and not run.is_over():
                run.results.keep_by_step()
                display.say(f"Its final policy so far is kept: use it with policy={run.steps}.")
            run.status.keep_code(code.of(run), run.steps)
            run.open()
            shown = run.status.summary("running", run.figures()) | {"folder": str(path)}
            display.start(run.settings, shown)
            run.prepare()
            return ending.record("finished" if interact(run, stop) else "stopped")
        except BaseException as error:
            return ending.after(error)
        finally:
            with suppress(GaveUp):  # closing can hang too
                parts.close()
            run.sinks.close(ending.summary)


def _continuing(stored: State, settings: Settings, folder: RunFolder) -> Settings:
    """Returns the settings with which a repeated command goes on with the folder's run."""
    settings, conflicts = continuation(stored, settings)
    if conflicts:
        raise BadInput(
            f"{folder.path} holds a run with other settings ({'; '.join(conflicts)}). "
            "Choose another out=, or change that run with rltrain resume."
        )
    return settings


def _checkpoint(stored: State, settings: Settings, folder: RunFolder) -> State | None:
    """Returns None for a run that has none yet, and raises if the run has lost it."""
    if folder.checkpoint.exists():
        return tensor_file.load(folder.checkpoint, "checkpoint")
    if summary := folder.read_summary():
        was_saved = summary.get("checkpoint_step") is not None
    else:
        was_saved = folder.has_policies()
    if was_saved and not _is_finished(stored, settings, folder):
        raise BadInput(f"{folder.checkpoint} is missing. Restore it, or start a new run.")
    return None


def _is_finished(saved: State, settings: Settings, folder: RunFolder) -> bool:
    """With these very settings."""
    changes.refuse_fixed(saved, settings)
    changed = differences(saved, asdict(settings), apart_from=OPERATIONAL)
    has_new_baseline = saved["eval"]["baseline"] != settings.eval.baseline  # it is still to score
    return folder.read_summary().get("status") == "finished" and not (changed or has_new_baseline)


def _load(state: State, run: Run, display: Display) -> None:
    checkpoint.restore(run, state)
    changes.refuse_idle(state["settings"], run)
    display.say(f"Resuming at step {run.steps:,}.")
    for warning in checkpoint.inexactness(run, state):
        display.warn(warning)

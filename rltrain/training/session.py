"""One process's session with a run: it claims the folder, starts or resumes, and records the end.

A session may end by a signal, by an error, or with a simulator that hangs. In each case it saves
what can be saved, and leaves none of the simulator's processes behind.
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
from rltrain.support import processes, search
from rltrain.support.errors import BadInput, RltrainError, RunFailed, is_closed_output
from rltrain.support.signals import (
    GaveUp,
    StopRequest,
    Watchdog,
    is_from_simulator,
    passing_signals_on,
)
from rltrain.training import build, warm_start
from rltrain.training.build import Slot
from rltrain.training.loop import interact
from rltrain.training.resume import (
    edited_modules,
    keep_code,
    load,
    record_changes,
    refuse_edited_code,
    refuse_fixed_changes,
    save,
)
from rltrain.training.run import Run

ALONE = Slot()  # This is the slot of a run that belongs to no sweep.
NO_ANSWER = "The simulator does not answer, so the run is saved as of its last good step."
RESTARTS = "This run ended before its first checkpoint, so it starts again from step 0."


def train(
    settings: Settings, path: Path, display: Display, resume: bool = False, slot: Slot = ALONE
) -> Summary:
    """Returns the summary, with the `folder`, and the `signal` if one stopped the run.

    A folder that holds this run already is continued. Only `resume` may change its settings.
    """
    folder = RunFolder(path.absolute())
    with search.command(inherit=True), passing_signals_on(), ExitStack() as stack:
        stack.callback(display.close)
        stack.enter_context(folder.claimed())
        stored = folder.read_config() if folder.holds_run() else None
        if stored and not resume:
            settings = _continuing(stored, settings, folder)
        state = _read_checkpoint(stored, settings, folder) if stored else None
        # config.yaml may have been edited, but the checkpoint knows what the run has done.
        saved = state["settings"] if state else stored
        if not resume and (state or _says_finished(folder)):
            refuse_edited_code(folder, settings)
        if saved and _is_finished(saved, settings, folder):
            for module in edited_modules(folder, settings):
                display.say(f"The code of {module} has changed since training.")
            display.say("This run has finished already. To extend it, resume it with more steps=.")
            return folder.read_summary() | {"folder": str(path)}

        parts = stack.enter_context(ExitStack())
        spared = processes.descendants()  # These processes belong to the calling program.
        try:
            run = build.make_run(settings, folder, display, parts, slot)
            _set_start(run, state, saved, display)
            del state  # It maps the old checkpoint, whose room on the disk is needed.
            summary = _run_to_end(run, parts, path, spared, is_new=not saved)
        except BaseException:
            parts.close()
            processes.kill(processes.started_since(spared))
            raise
        if summary["status"] == "stopped":
            processes.kill(processes.started_since(spared))
        if folder.path != path.absolute():
            display.say(f"The run folder has been moved to {folder.path}.")
            path = folder.path
        return summary | {"folder": str(path)}


def _set_start(run: Run, state: State | None, saved: State | None, display: Display) -> None:
    """Starts the run from its checkpoint, or from `init_from`. `saved` are its earlier settings."""
    if state:
        load(run, state, display)
    else:
        if saved:
            display.warn(RESTARTS)
            run.folder.set_policies_aside()
        if run.settings.init_from:
            display.say(warm_start.start(run))
            run.timetable.done_at["evaluation"] = -1  # The policy is then scored as it came.
    if saved:
        record_changes(saved, run, display)


def _run_to_end(
    run: Run, parts: ExitStack, path: Path, spared: set[Process], is_new: bool
) -> Summary:
    display = run.status.display
    stop = StopRequest()
    ending = Ending(run, stop, spared, undo=run.folder.clear if is_new else run.folder.undoer())
    # Signals are caught only now, since a simulator may install handlers while it is built.
    with stop, Watchdog(stop, display.say, ending.rescue):
        try:
            if _says_finished(run.folder) and not run.is_over():
                run.results.keep_by_step()
                display.say(
                    f"The run's previous final policy is kept: use it with policy={run.steps}."
                )
            keep_code(run, is_new)
            run.open()
            summary = run.status.summary("running", run.figures())
            display.start(run.settings, summary | {"folder": str(path)})
            run.prepare()
            is_done = interact(run, stop)
            return ending.record("finished" if is_done else "stopped")
        except BaseException as error:
            return ending.after(error)
        finally:
            with suppress(GaveUp):  # Closing a simulator can hang too.
                parts.close()
            run.sinks.close(ending.summary)


class Ending:
    """Records how a session ends, and saves the run if it ends early."""

    def __init__(
        self, run: Run, stop: StopRequest, spared: set[Process], undo: Callable[[], None] | None
    ) -> None:
        """`undo` takes the folder back to how it was before this session."""
        self.run = run
        self.stop = stop
        self.spared = spared
        self.undo = undo
        self.started_at = self._position()
        self.summary: Summary | None = None

    def _position(self) -> tuple[int, dict[str, int]]:
        return self.run.steps, dict(self.run.timetable.done_at)

    def record(self, status: str, error: str | None = None) -> Summary:
        self.summary = self.run.write_summary(status, error)
        if status == "stopped":
            self.summary["signal"] = self.stop.signal
        return self.summary

    def after(self, error: BaseException) -> Summary:
        """Saves the run if the error comes of a request to stop, and otherwise raises it again."""
        if isinstance(error, GaveUp):
            self.run.status.display.warn(NO_ANSWER)
        elif is_from_simulator(error) and is_closed_output(error):
            self.stop.signal = self.stop.signal or signal.SIGPIPE
        else:
            self._record_failure(error)
            raise error
        save(self.run)
        return self.record("stopped")

    def _record_failure(self, error: BaseException) -> None:
        if isinstance(error, RltrainError):
            error.args = (f"Step {self._step_of(error):,}: {error}",)
        with suppress(RunFailed):  # The disk may be full, or the folder gone.
            if self.undo and self._position() == self.started_at:
                self.undo()  # No work is lost, and a corrected command can then use the folder.
                return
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
            save(self.run)
        except RunFailed as other:
            error.add_note(f"rltrain: the run could not be saved: {other}")
            return
        note = f"rltrain: the run is saved as of step {self.run.steps:,}, and can be resumed."
        if self.run.callbacks and self.run.callbacks.waiting:
            note += " The callback that failed is then called again."
        elif self.run.settings.env.on_error == "stop" and not isinstance(error, BadInput):
            note += " If the simulator fails only now and then, add env.on_error=skip_episode."
        error.add_note(note)

    def rescue(self) -> None:
        """Saves the run from the watchdog's thread, while the main one hangs in the simulator."""
        try:
            summary = self.summary or self.after(GaveUp())
            if summary["status"] == "stopped":
                folder = str(self.run.folder.path)
                conclude(summary | {"folder": folder, "signal": self.stop.signal})
        finally:
            processes.kill(processes.started_since(self.spared))


def _continuing(stored: State, settings: Settings, folder: RunFolder) -> Settings:
    """Returns the settings with which a repeated command goes on with the folder's run."""
    settings, conflicts = continuation(stored, settings)
    if conflicts:
        raise BadInput(
            f"{folder.path} holds a run with other settings ({'; '.join(conflicts)}). "
            "Choose another out=, or change that run with rltrain resume."
        )
    return settings


def _read_checkpoint(stored: State, settings: Settings, folder: RunFolder) -> State | None:
    """Returns None for a run that has no checkpoint yet, and raises if the run has lost one."""
    if folder.checkpoint.exists():
        return tensor_file.load(folder.checkpoint, "checkpoint")
    summary = folder.read_summary()
    was_saved = summary.get("checkpoint_step") is not None if summary else folder.has_policies()
    if was_saved and not _is_finished(stored, settings, folder):
        raise BadInput(f"{folder.checkpoint} is missing. Restore it, or start a new run.")
    return None


def _is_finished(saved: State, settings: Settings, folder: RunFolder) -> bool:
    """Returns whether the run has finished, and these settings ask for nothing more."""
    refuse_fixed_changes(saved, settings)
    changes = differences(saved, asdict(settings), apart_from=OPERATIONAL)
    has_baseline_to_score = saved["eval"]["baseline"] != settings.eval.baseline
    return _says_finished(folder) and not (changes or has_baseline_to_score)


def _says_finished(folder: RunFolder) -> bool:
    return folder.read_summary().get("status") == "finished"

"""One process's turn at a run: claim its folder, start or resume it, and record how it ended."""

from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path

from psutil import Process

from rltrain.config import gamma
from rltrain.config.compare import OPERATIONAL, differences
from rltrain.config.schema import Settings
from rltrain.runs import tensor_file
from rltrain.runs.folder import RunFolder, Summary
from rltrain.runs.status import Display
from rltrain.runs.tensor_file import State
from rltrain.support import processes
from rltrain.support.errors import BadInput
from rltrain.support.signals import GaveUp, StopRequest, Watchdog
from rltrain.support.unwinding import passing_signals_on
from rltrain.training import build, changes, checkpoint, code, warm_start
from rltrain.training.build import Slot
from rltrain.training.ending import Ending
from rltrain.training.loop import interact
from rltrain.training.run import Run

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
        settings = gamma.as_in(stored, settings) if stored else settings
        state = stored and _checkpoint(stored, settings, folder, resume)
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


def _checkpoint(stored: State, settings: Settings, folder: RunFolder, resume: bool) -> State | None:
    """Raises if the folder's run cannot go on with these settings."""
    if not resume and (changed := differences(stored, asdict(settings), apart_from=OPERATIONAL)):
        raise BadInput(
            f"{folder.path} holds a run with other settings ({'; '.join(changed)}). "
            "Choose another out=, or change that run with rltrain resume."
        )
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

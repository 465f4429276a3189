"""One process's turn at a run: claim its folder, start or resume it, and record how it ended."""

from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path

from rltrain import storage
from rltrain.errors import BadInput, RltrainError, RunFailed
from rltrain.runs.folder import RunFolder, Summary
from rltrain.settings import OPERATIONAL, Settings, differences
from rltrain.signals import StopRequest
from rltrain.training import changes
from rltrain.training.loop import interact
from rltrain.training.run import Run
from rltrain.training.status import Display


def train(
    settings: Settings, path: Path, display: Display, resume: bool = False, slot: int = 0
) -> Summary:
    """Returns the summary, with the `folder`, and the `signal` if one stopped the run.

    A folder that holds this run already is continued. Only `resume` may change its settings.
    """
    folder = RunFolder(path.absolute())  # the user's simulator may change directory
    with ExitStack() as stack:
        stack.enter_context(folder.claimed())
        saved = folder.read_config() if folder.holds_run() else None
        if saved and _is_finished(saved, settings, folder, resume):
            display.say("This run has finished already. To extend it, resume it with more steps=.")
            return folder.read_summary() | {"folder": str(path)}

        run = Run(settings, folder, display, stack, slot)
        if saved and folder.checkpoint.exists():
            _load(saved, run, display)
        else:
            _start(run, display)
        if saved:
            changes.record(saved, run, display)
        # Set up after the simulator, which may install handlers of its own.
        stop = stack.enter_context(StopRequest())
        try:
            run.open()
            display.start(settings, run.status.summary("running") | {"folder": str(path)})
            finished = interact(run, stop)
        except BaseException as error:
            if isinstance(error, RltrainError) and run.steps:
                error.args = (f"Step {run.steps:,}: {error}",)
            if not saved and run.steps <= settings.env.num_envs:
                folder.clear()  # nothing is lost, and a corrected command can use the folder
                raise
            status = "stopped" if isinstance(error, KeyboardInterrupt) else "failed"
            text = str(error) if isinstance(error, RltrainError) else repr(error)
            with suppress(RunFailed):  # the disk may be full
                run.status.write(status, text)
            raise
        summary = run.status.write("finished" if finished else "stopped") | {"folder": str(path)}
        return summary if finished else summary | {"signal": stop.signal}


def _is_finished(saved: storage.State, settings: Settings, folder: RunFolder, resume: bool) -> bool:
    """With these very settings. Raises if the folder's run cannot go on with them."""
    summary = folder.read_summary()
    changed = differences(saved, asdict(settings), apart_from=OPERATIONAL)
    if changed and not resume:
        raise BadInput(
            f"{folder.path} holds a run with other settings ({'; '.join(changed)}). "
            "Choose another out=, or change that run with rltrain resume."
        )
    changes.refuse_fixed(saved, settings)
    if summary.get("status") == "finished" and not changed:
        return True
    if summary.get("checkpoint_step") is not None and not folder.checkpoint.exists():
        raise BadInput(f"{folder.checkpoint} is missing. Restore it, or start a new run.")
    return False


def _start(run: Run, display: Display) -> None:
    if run.folder.holds_run():
        display.warn("This run ended before its first checkpoint, so it starts again from step 0.")
    try:
        run.collector.fleet.start()
    except RunFailed as error:
        raise RunFailed(f"Step 0: {error}") from None


def _load(saved: storage.State, run: Run, display: Display) -> None:
    state = storage.load(run.folder.checkpoint, "checkpoint")
    changes.refuse_fixed(state["settings"], run.settings)  # config.yaml may have been edited
    done = state["collector"]["steps"]
    # Several environments can overshoot `steps`, so the old value is always allowed.
    if run.settings.steps < min(done, state["settings"]["steps"]):
        raise BadInput(f"steps={run.settings.steps}, but the run has made {done:,}. Give more.")
    run.load_state_dict(state)
    changes.refuse_idle(saved, run)
    display.say(f"Resuming at step {done:,}.")
    for reason in sorted(run.collector.new_episodes):
        display.warn(f"The resume is not exact: {reason}. A new episode starts; all else is kept.")
    then = (state["learner"]["device"], state["precision"])
    if then != (run.hardware.device.type, run.hardware.precision):
        display.warn(f"The resume is not exact: the run was saved on {then[0]} in {then[1]}.")
    elif (threads := state["settings"]["threads"]) != run.settings.threads:
        # Threads split a sum between them, which changes its rounding.
        display.warn(f"The resume may not be exact: the run was saved with threads={threads}.")

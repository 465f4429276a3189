"""One process's turn at a run: claim its folder, start or resume it, and record how it ended."""

from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path

from rltrain import storage
from rltrain.errors import BadInput, RltrainError, RunFailed
from rltrain.runs.folder import RunFolder, Summary
from rltrain.settings import ADJUSTABLE, OPERATIONAL, Settings, differences
from rltrain.signals import StopRequest
from rltrain.training.loop import interact
from rltrain.training.run import Run
from rltrain.training.status import Display

GOALS = ("steps", "stop_at_return")  # they say when a run ends, not how it trains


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
        if saved and (summary := _already_finished(saved, settings, folder, resume)):
            display.say("This run has finished already. To extend it, resume it with more steps=.")
            return summary | {"folder": str(path)}

        run = Run(settings, folder, display, stack, slot)
        _start_or_load(run, display)
        if saved:
            _refuse_idle_changes(saved, run)
            _record_changes(saved, run, display)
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
                folder.clear()
                raise
            status = "stopped" if isinstance(error, KeyboardInterrupt) else "failed"
            text = str(error) if isinstance(error, RltrainError) else repr(error)
            with suppress(RunFailed):  # the disk may be full
                run.status.write(status, text)
            raise
        summary = run.status.write("finished" if finished else "stopped") | {"folder": str(path)}
        return summary if finished else summary | {"signal": stop.signal}


def _already_finished(
    saved: storage.State, settings: Settings, folder: RunFolder, resume: bool
) -> Summary | None:
    """Also refuses settings that the folder's run cannot go on with."""
    summary, changes = folder.read_summary(), differences(saved, asdict(settings), OPERATIONAL)
    if changes and not resume:
        raise BadInput(
            f"{folder.path} holds a run with other settings ({'; '.join(changes)}). "
            "Choose another out=, or change that run with rltrain resume."
        )
    _refuse_fixed(saved, settings)
    if summary.get("status") == "finished" and not changes:
        return summary
    if summary.get("checkpoint_step") is not None and not folder.checkpoint.exists():
        raise BadInput(f"{folder.checkpoint} is missing. Restore it, or start a new run.")
    return None


def _refuse_idle_changes(saved: storage.State, run: Run) -> None:
    in_use: tuple[str, ...] = (*OPERATIONAL, *GOALS)
    if saved["eval"]["episodes"] and run.done_at["evaluation"] < run.steps:
        in_use += ("env.", "eval.")  # they may be why the last evaluation failed
    idle = run.is_over() and differences(saved, asdict(run.settings), in_use)
    at_goal = run.is_over() and run.steps < run.settings.steps
    if idle or (at_goal and run.settings.steps > saved["steps"]):
        remedy = "stop_at_return=null" if at_goal else "more steps="
        raise BadInput(f"The run is over, so these settings would train nothing. Add {remedy}.")


def _record_changes(saved: storage.State, run: Run, display: Display) -> None:
    wanted = asdict(run.settings)
    for change in differences(saved, wanted, ("out", "jobs")):
        display.say(f"Changed {change}")
    if run.steps:
        changes = differences(saved, wanted, (*OPERATIONAL, *GOALS))
        run.status.changes += [f"{change} at step {run.steps}" for change in changes]


def _refuse_fixed(saved: storage.State, settings: Settings) -> None:
    if fixed := differences(saved, asdict(settings), ADJUSTABLE):
        raise BadInput(
            f"These settings cannot change during a run: {'; '.join(fixed)}. "
            "Leave them as they were, or start a new run."
        )


def _start_or_load(run: Run, display: Display) -> None:
    if not run.folder.checkpoint.exists():
        if run.folder.holds_run():
            display.warn(
                "This run ended before its first checkpoint, so it starts again from step 0."
            )
        try:
            return run.collector.fleet.start()
        except RunFailed as error:
            raise RunFailed(f"Step 0: {error}") from None
    state = storage.load(run.folder.checkpoint, "checkpoint")
    _refuse_fixed(state["settings"], run.settings)
    done, before = state["collector"]["steps"], state["settings"]["steps"]
    if run.settings.steps < min(done, before):
        raise BadInput(f"steps={run.settings.steps}, but the run has made {done:,}. Give more.")
    run.load_state_dict(state)
    display.say(f"Resuming at step {done:,}.")
    for reason in sorted(run.collector.new_episodes):
        display.warn(f"The resume is not exact: {reason}. A new episode starts; all else is kept.")
    then = (state["learner"]["device"], state["precision"])
    if then != (run.hardware.device.type, run.hardware.precision):
        display.warn(f"The resume is not exact: the run was saved on {then[0]} in {then[1]}.")

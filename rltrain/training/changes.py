"""Which settings a run that exists already can go on with, and the record of those changed."""

from dataclasses import asdict

from rltrain.config.compare import CHANGEABLE, HARMLESS, differences, scoring
from rltrain.config.schema import Settings
from rltrain.runs.status import Display
from rltrain.runs.tensor_file import State
from rltrain.support.errors import BadInput
from rltrain.training import code
from rltrain.training.run import Run


def refuse_fixed(saved: State, settings: Settings) -> None:
    if bool(saved["data"]["path"]) != bool(settings.data.path):
        raise BadInput("A run cannot gain or lose its data.path. Start a new one with init_from=.")
    if fixed := differences(saved, asdict(settings), apart_from=CHANGEABLE):
        raise BadInput(
            f"These settings cannot change during a run: {'; '.join(fixed)}. "
            "Leave them as they were, or start a new run."
        )


def refuse_idle(saved: State, run: Run) -> None:
    """A run that is over would accept new settings and then not use them."""
    if not run.is_over():
        return
    allowed: tuple[str, ...] = HARMLESS
    if saved["eval"]["episodes"] and run.done_at["evaluation"] < run.steps:
        allowed += ("env", "eval")  # they may be why the last evaluation failed
    ended_early = run.steps < run.settings.steps
    extended_in_vain = ended_early and run.settings.steps > saved["steps"]
    if extended_in_vain or differences(saved, asdict(run.settings), apart_from=allowed):
        remedy = "stop_at_return=null" if ended_early else "more steps="
        raise BadInput(f"The run is over, so these settings would train nothing. Add {remedy}.")


def record(saved: State, run: Run, display: Display) -> None:
    wanted = asdict(run.settings)
    edited = [f"the code of {module}" for module in code.changed(run.folder, run.settings)]
    for change in differences(saved, wanted, apart_from=("out", "jobs")) + edited:
        display.say(f"Changed {change}")
    if run.steps:
        harmless = HARMLESS
        if run.settings.hparams.lr_schedule != "constant":  # the rates depend on `steps`
            harmless = tuple(key for key in HARMLESS if key != "steps")
        changes = differences(saved, wanted, apart_from=harmless) + edited
        noted = [f"{change} at step {run.steps}" for change in changes]
        run.status.changes = list(dict.fromkeys([*run.status.changes, *noted]))
    if (edited or differences(scoring(saved), scoring(wanted))) and (
        kept := run.results.start_afresh(run.steps)
    ):
        display.say(f"Scores mean something else now, so the best so far is kept as {kept.name}.")

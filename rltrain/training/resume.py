"""Saves a run's whole state in a checkpoint, and brings a run back to that state.

A resumed run equals an unbroken one to the bit, or says why it may not. Its settings or the user's
code may have changed meanwhile, and each such change is either refused or recorded.
"""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from rltrain.config.names import ONLOOKERS
from rltrain.config.schema import Settings
from rltrain.config.stored import CHANGEABLE, HARMLESS, differences, scoring
from rltrain.envs.registry import find_spec
from rltrain.runs import origin, provenance, tensor_file
from rltrain.runs.folder import RunFolder
from rltrain.runs.status import Display
from rltrain.runs.tensor_file import State
from rltrain.support.arrays import derive
from rltrain.support.errors import BadInput
from rltrain.support.imports import CALLER, locate
from rltrain.training.learner import Learner
from rltrain.training.run import Run


def save(run: Run) -> None:
    """Writes the checkpoint and the latest policy."""
    run.clock.tick(0, timed=run.clock.timed_steps > 0)
    run.refresh_policy()
    run.results.keep("latest", run.policy)
    run.timetable.done_at["checkpoint"] = run.steps
    state = {key: None if part is None else part.state_dict() for key, part in _parts(run).items()}
    if run.callbacks:
        state["callbacks"] = run.callbacks.state_dict()
    state["collector"] = state["collector"] or {"steps": run.steps}
    tensor_file.save(run.folder.checkpoint, "checkpoint", state | _facts(run))
    run.checkpoint_step = run.steps
    run.timetable.note_saved(run.clock.seconds)


def load(run: Run, state: State, display: Display) -> None:
    """Brings a newly built run to the state of a checkpoint."""
    _refuse_misfit(run, state)
    if state["device"] != run.hardware.device.type:
        _reseed_generators(run, state)
    run.steps = state["collector"]["steps"]
    run.timetable.done_at = state["done_at"]
    run.checkpoint_step = state["done_at"]["checkpoint"]
    run.skipped_evaluations = state["skipped_evaluations"]
    run.status.changes = state["changes"]
    for key, part in _parts(run).items():
        if part is not None and state[key] is not None:
            part.load_state_dict(state[key])
    if run.callbacks and "callbacks" in state:
        run.callbacks.load_state_dict(state["callbacks"])
    _refuse_idle_changes(state["settings"], run)
    display.say(f"Resuming at step {run.steps:,}.")
    for warning in _inexactness(run, state):
        display.warn(warning)


def _parts(run: Run) -> dict[str, Any]:
    """Returns the parts that have a state to save, in the order in which they are loaded.

    These keys and those of `_facts` are a stored format: see runs/migrations.py.
    """
    return {
        "logged": run.logged,  # The log comes first, since it refuses a file that has changed.
        "learner": run.updater,
        "replay": run.replay,
        "collector": run.collector,  # Loading the collector may add transitions to replay.
        "schedule": run.schedule,
        "monitor": run.monitor,
        "clock": run.clock,
        "diagnostics": run.diagnostics,
        "results": run.results,
        "baseline": run.baseline,
        "sinks": run.sinks,
    }


def _facts(run: Run) -> State:
    """Returns what a checkpoint holds besides the parts' states."""
    return {
        "settings": asdict(run.settings),
        "spaces": run.policy.spaces(),
        "device": run.hardware.device.type,
        "precision": run.hardware.precision,
        "backend": run.updater.backend,
        "done_at": run.timetable.done_at,
        "changes": run.status.changes,
        "skipped_evaluations": run.skipped_evaluations,
    }


def _refuse_misfit(run: Run, state: State) -> None:
    done = state["collector"]["steps"]
    # Several environments can overshoot `steps`, so the old value is always allowed.
    if run.settings.steps < min(done, state["settings"]["steps"]):
        raise BadInput(
            f"steps={run.settings.steps}, but the run has made {done:,} steps already. Give a "
            "larger steps=."
        )
    if state["spaces"] != run.policy.spaces():
        raise BadInput(
            f"The environment's spaces have changed since {run.folder.checkpoint} was saved. "
            "Restore the environment, or start a new run."
        )


def _reseed_generators(run: Run, state: State) -> None:
    """Replaces the saved generators, since each kind of device has its own kind of generator."""
    for i, key in enumerate(("replay", "learner")):
        seed = derive(run.settings.seed, "moved", i, state["learner"]["updates"])
        generator = torch.Generator(run.hardware.device).manual_seed(seed)
        state[key]["generator"] = generator.get_state()


def _inexactness(run: Run, state: State) -> Iterator[str]:
    """Yields a warning for each way in which the loaded run may differ from an unbroken one."""
    why_restarted = run.collector.why_restarted if run.collector else []
    for reason in sorted(why_restarted):
        yield f"The resume is not exact: {reason}. A new episode starts; all else is kept."
    if run.envs and not run.envs.is_repeatable and not why_restarted:
        yield (
            "The resume is not exact: the environment is not reproducible from its seed. All else "
            "is kept."
        )
    users_code = run.updater.users_code if isinstance(run.updater, Learner) else None
    if users_code and users_code.fault:
        yield (
            "The resume may not be exact: the checkpoint holds only the numbers, tensors and "
            "optimisers that your agent keeps on self, and no other state of your code."
        )
    device = state["device"]
    precision = state["precision"]
    backend = state["backend"]
    threads = state["settings"]["threads"]
    if device != run.hardware.device.type or precision != run.hardware.precision:
        yield f"The resume is not exact: the run was saved on {device} in {precision}."
    elif backend != run.updater.backend:
        yield f"The resume may not be exact: the run was saved with backend={backend}."
    elif backend == "torch" and threads != run.settings.threads:
        # torch's threads split a sum between them, which changes its rounding.
        yield f"The resume may not be exact: the run was saved with threads={threads}."


def refuse_fixed_changes(saved: State, settings: Settings) -> None:
    """Refuses changes to the settings that a run keeps for life, such as its networks' sizes."""
    if bool(saved["data"]["path"]) != bool(settings.data.path):
        raise BadInput("A run cannot gain or lose its data.path. Start a new one with init_from=.")
    changes = differences(saved, asdict(settings), apart_from=CHANGEABLE)
    if changes:
        raise BadInput(
            f"These settings cannot change during a run: {'; '.join(changes)}. "
            "Leave them as they were, or start a new run."
        )


def _refuse_idle_changes(saved: State, run: Run) -> None:
    """Refuses new settings for a run that is over, which would accept them and not use them."""
    if not run.is_over():
        return
    allowed: tuple[str, ...] = HARMLESS
    if saved["eval"]["episodes"] and run.timetable.done_at["evaluation"] < run.steps:
        allowed += ("env", "eval")  # These may be why the last evaluation failed.
    ended_early = run.steps < run.settings.steps
    extended_in_vain = ended_early and run.settings.steps > saved["steps"]
    if extended_in_vain or differences(saved, asdict(run.settings), apart_from=allowed):
        remedy = "stop_at_return=null" if ended_early else "more steps="
        if run.stopped_by:
            remedy = f"callbacks= without {run.stopped_by}, which has stopped it"
        raise BadInput(f"The run is over, so these settings would train nothing. Add {remedy}.")


def record_changes(saved: State, run: Run, display: Display) -> None:
    """Tells the user what has changed, and notes in the summary what affects the results."""
    wanted = asdict(run.settings)
    edits = [f"the code of {module}" for module in edited_modules(run.folder, run.settings)]
    unspoken = ("out", "jobs", "auto", "log.preset")
    for change in differences(saved, wanted, apart_from=unspoken) + edits:
        display.say(f"Changed {change}")
    if run.steps:
        harmless = HARMLESS
        if run.settings.hparams.lr_schedule != "constant":  # The rates then depend on `steps`.
            harmless = tuple(key for key in HARMLESS if key != "steps")
        changes = differences(saved, wanted, apart_from=harmless) + edits
        notes = [f"{change} at step {run.steps}" for change in changes]
        run.status.changes = list(dict.fromkeys([*run.status.changes, *notes]))
    if edits or differences(scoring(saved), scoring(wanted)):
        kept = run.results.start_afresh(run.steps)
        if kept:
            display.say(
                "New evaluations are not comparable with the earlier ones, so the best policy so "
                f"far is kept as {kept.name}."
            )


def keep_code(run: Run, is_new: bool) -> None:
    """Keeps a copy of the user's code that shapes training or its scores, and where it lies."""
    files = _users_files(run)
    sources = provenance.sources(run.settings, files)
    for module, file in files.items():
        if sources[module] != file.read_bytes():
            run.status.display.warn(
                f"{file} was edited after it was imported, and the run uses it as it was. For the "
                f"new version, call importlib.reload({module}) first."
            )
    run.status.keep_code(sources | _callers_source(run.settings), run.steps)
    origin.keep(run.folder, run.settings, files, is_new)


def _users_files(run: Run) -> dict[str, Path]:
    by_key = provenance.files_by_key(run.settings)
    by_key = {key: files for key, files in by_key.items() if key not in ONLOOKERS}
    if run.envs:  # An id may be registered far from its class.
        env_class = type(run.envs.training.simulator.env.unwrapped)
        bases = provenance.with_imports(base.__module__ for base in env_class.__mro__)
        by_key["env"] = bases | by_key["env"]
    files: dict[str, Path] = {}
    for found in by_key.values():
        for module, file in found.items():
            if files.setdefault(module, file) != file:
                raise BadInput(
                    f"The run would use both {files[module]} and {file} as the module {module}. "
                    "Rename one."
                )
    return files


def refuse_edited_code(folder: RunFolder, settings: Settings) -> None:
    """Keeps a repeated command from mixing two versions of the user's code in one run."""
    modules = edited_modules(folder, settings)
    if not modules:
        return
    remedy = "give it more steps" if _callers_source(settings) else "use rltrain resume"
    raise BadInput(
        f"{folder.path} holds a run made with another version of {', '.join(modules)}. "
        f"{folder.code} has its source. Choose another out=. To continue with the new code, "
        f"{remedy}."
    )


def edited_modules(folder: RunFolder, settings: Settings) -> list[str]:
    modules = provenance.changed(folder, settings, _callers_source(settings))
    return modules + [file.name for file in origin.edited_data(folder)]


def _callers_source(settings: Settings) -> dict[str, bytes]:
    """Returns the source of the environment and the agent, if the calling script defines them."""
    defined: list[Any] = []
    if settings.env.id.startswith(f"{CALLER}:"):
        defined.append(find_spec(settings.env.id).entry_point)
    if str(settings.algo._target_).startswith(f"{CALLER}."):
        defined.append(locate(str(settings.algo._target_), "algo._target_"))
    source = ""
    for item in defined:
        with suppress(OSError, TypeError):  # A notebook's classes have no source.
            source += inspect.getsource(item)
    return {CALLER: source.encode()} if source else {}

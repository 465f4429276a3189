"""Which settings a run that exists already can go on with, and the record of those changed.

Which of the user's code a run rests on, and whether that has changed under it.

Saves a run's whole state, and brings a run back to it.
"""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from typing import Any, Protocol

import torch

from rltrain.config.names import code_names
from rltrain.config.problems import problem_of
from rltrain.config.schema import Settings
from rltrain.config.stored import CHANGEABLE, HARMLESS, differences, scoring
from rltrain.envs.registry import CALLER, find_spec
from rltrain.runs import provenance, tensor_file
from rltrain.runs.folder import RunFolder
from rltrain.runs.status import Display
from rltrain.runs.tensor_file import State
from rltrain.support import imports
from rltrain.support.arrays import derive
from rltrain.support.errors import BadInput
from rltrain.training.learner import Learner
from rltrain.training.run import Run


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def save(run: Run) -> None:
    run.clock.tick(0, timed=run.clock.timed_steps > 0)
    run.refresh_policy()
    run.results.keep("latest", run.policy)
    run.done_at["checkpoint"] = run.steps
    state = {
        key: part.state_dict() if part is not None else None for key, part in _parts(run).items()
    }
    state["collector"] = state["collector"] or {"steps": run.steps}
    tensor_file.save(run.folder.checkpoint, "checkpoint", state | _facts(run))
    run.checkpoint_step, run.saved_seconds = run.steps, run.clock.seconds


def _parts(run: Run) -> dict[str, Stateful | None]:
    """What a checkpoint holds, with `_facts`. The keys are a stored format: see runs/upgrade.py."""
    return {
        "logged": run.logged,  # first, since it refuses a file that has changed
        "learner": run.learner,
        "replay": run.replay,
        "collector": run.collector,  # after replay, since loading it may add rows there
        "schedule": run.schedule,
        "monitor": run.monitor,
        "clock": run.clock,
        "diagnostics": run.diagnostics,
        "results": run.results,
        "baseline": run.baseline,
        "sinks": run.sinks,
    }


def _facts(run: Run) -> State:
    return {
        "settings": asdict(run.settings),
        "spaces": run.policy.spaces(),
        "device": run.hardware.device.type,
        "precision": run.hardware.precision,
        "backend": run.learner.backend,
        "done_at": run.done_at,
        "changes": run.status.changes,
        "skipped_evaluations": run.skipped_evaluations,
    }


def restore(run: Run, state: State) -> None:
    facts, done = _facts(run), state["collector"]["steps"]
    # Several environments can overshoot `steps`, so the old value is always allowed.
    if run.settings.steps < min(done, state["settings"]["steps"]):
        raise BadInput(f"steps={run.settings.steps}, but the run has made {done:,}. Give more.")
    if state["spaces"] != facts["spaces"]:
        raise BadInput(
            f"The environment's spaces have changed since {run.folder.checkpoint} was saved. "
            "Restore the environment, or start a new run."
        )
    if state["device"] != facts["device"]:  # each kind of device has its own kind of generator
        for i, key in enumerate(("replay", "learner")):
            seed = derive(run.settings.seed, "moved", i, state["learner"]["updates"])
            state[key]["generator"] = (
                torch.Generator(run.hardware.device).manual_seed(seed).get_state()
            )
    run.done_at, run.skipped_evaluations = state["done_at"], state["skipped_evaluations"]
    run.steps = done
    run.status.changes = state["changes"]
    run.checkpoint_step = run.done_at["checkpoint"]
    for key, part in _parts(run).items():
        if part is not None and state[key] is not None:
            part.load_state_dict(state[key])


def inexactness(run: Run, state: State) -> Iterator[str]:
    """A warning for each way in which the restored run may differ from an unbroken one."""
    new_episodes = run.collector.new_episodes if run.collector else []
    for reason in sorted(new_episodes):
        yield f"The resume is not exact: {reason}. A new episode starts; all else is kept."
    if run.plants and not run.plants.repeats and not new_episodes:
        yield "The resume is not exact: the plant does not repeat itself. All else is kept."
    users_code = run.learner.users_code if isinstance(run.learner, Learner) else None
    if users_code and users_code.fault:
        yield (
            "The resume may not be exact: of your code's state, only the numbers, tensors and "
            "optimisers that an agent keeps on self are saved."
        )
    facts, device, precision = _facts(run), state["device"], state["precision"]
    if (device, precision) != (facts["device"], facts["precision"]):
        yield f"The resume is not exact: the run was saved on {device} in {precision}."
    elif (backend := state["backend"]) != facts["backend"]:
        yield f"The resume may not be exact: the run was saved with backend={backend}."
    elif backend == "torch" and (threads := state["settings"]["threads"]) != run.settings.threads:
        # torch's threads split a sum between them, which changes its rounding.
        yield f"The resume may not be exact: the run was saved with threads={threads}."


def of(run: Run) -> dict[str, bytes]:
    """The source of each of the user's modules that shapes training or its scores."""
    names = code_names(run.settings)
    del names["eval.baseline"]  # it only stands beside the run
    modules = [name.rpartition(":")[0] for name in names.pop("env") + names.pop("env.plant")]
    modules += [imports.split(name)[0] for named in names.values() for name in named]
    if run.plants:  # an id may be registered far from its class
        modules += [
            kind.__module__ for kind in type(run.plants.training.simulator.env.unwrapped).__mro__
        ]
    files = provenance.with_imports(modules)
    return {module: file.read_bytes() for module, file in files.items()} | _given(run.settings)


def changed(folder: RunFolder, settings: Settings) -> list[str]:
    for path in problem_of(settings.env).module_folders():
        imports.search(path)
    return provenance.changed(folder, _given(settings))


def refuse_changed(folder: RunFolder, settings: Settings) -> None:
    if not (modules := changed(folder, settings)):
        return
    remedy = "give it more steps" if CALLER in _given(settings) else "use rltrain resume"
    raise BadInput(
        f"{folder.path} holds a run made with another version of {', '.join(modules)}, of which "
        f"{folder.code} has a copy. Choose another out=. To go on with the new code, {remedy}."
    )


def _given(settings: Settings) -> dict[str, bytes]:
    """What is no module: a model's checksum, or a class from a script that is edited freely."""
    if settings.env.id.startswith(f"{CALLER}:"):
        with suppress(OSError, TypeError):  # as in a notebook, whose classes have no source
            creator = find_spec(settings.env.id).entry_point
            return {CALLER: inspect.getsource(creator).encode()} if callable(creator) else {}
    return problem_of(settings.env).checksums()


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
    edited = [f"the code of {module}" for module in changed(run.folder, run.settings)]
    for change in differences(saved, wanted, apart_from=("out", "jobs", "auto")) + edited:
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

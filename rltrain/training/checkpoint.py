"""Saves a run's whole state, and brings a run back to it."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any, Protocol

import torch

from rltrain.runs import tensor_file
from rltrain.runs.tensor_file import State
from rltrain.support.errors import BadInput
from rltrain.support.seeding import derive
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
    run.status.changes = state["changes"]
    run.checkpoint_step = run.done_at["checkpoint"]
    for key, part in _parts(run).items():
        if part is not None and state[key] is not None:
            part.load_state_dict(state[key])


def inexactness(run: Run, state: State) -> Iterator[str]:
    """A warning for each way in which the restored run may differ from an unbroken one."""
    for reason in sorted(run.collector.new_episodes):
        yield f"The resume is not exact: {reason}. A new episode starts; all else is kept."
    if run.plants and not run.plants.repeats and not run.collector.new_episodes:
        yield "The resume is not exact: the plant does not repeat itself. All else is kept."
    if run.learner.users_code and run.learner.users_code.fault:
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

"""Brings a run back to the state of its checkpoint."""

from collections.abc import Iterator

import torch

from rltrain.runs.tensor_file import State
from rltrain.support.errors import BadInput
from rltrain.support.seeding import derive
from rltrain.training.run import Run


def restore(run: Run, state: State) -> None:
    facts, done = run.facts(), state["collector"]["steps"]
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
    for key, part in run.parts().items():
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
    facts, device, precision = run.facts(), state["device"], state["precision"]
    if (device, precision) != (facts["device"], facts["precision"]):
        yield f"The resume is not exact: the run was saved on {device} in {precision}."
    elif (backend := state["backend"]) != facts["backend"]:
        yield f"The resume may not be exact: the run was saved with backend={backend}."
    elif backend == "torch" and (threads := state["settings"]["threads"]) != run.settings.threads:
        # torch's threads split a sum between them, which changes its rounding.
        yield f"The resume may not be exact: the run was saved with threads={threads}."

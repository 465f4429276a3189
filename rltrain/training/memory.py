"""Refuses a run that will not fit in memory, before anything is allocated."""

from pathlib import Path

import torch

from rltrain.agents.base import NetworkSpec, agent_class
from rltrain.config.schema import Settings
from rltrain.replay.buffer import keeps_successor
from rltrain.replay.frames import slot_bytes
from rltrain.replay.store import column_widths
from rltrain.support.errors import BadInput
from rltrain.support.memory import free_memory


def check_memory(
    spec: NetworkSpec,
    rows: int,
    logged_rows: int,
    settings: Settings,
    device: torch.device,
    claims: Path | None,
    hint: str,
) -> None:
    """`claims` is a folder in which the runs of a sweep say what they are going to use."""
    hparams, sizes = settings.hparams, (spec.obs_size, spec.action_size)
    row = sum(column_widths(*sizes, keeps_successor(hparams), settings.env.keep_info))
    stored = slot_bytes(spec.picture, spec.action_size) // 4 if spec.picture else row
    weights, activations = agent_class(spec.algo.name).footprint(spec)
    needs = {
        f"the replay buffer ({rows:,} transitions of {spec.obs_size:,} observed numbers). "
        "Lower hparams.buffer_size, or shrink the observation": rows * stored,
        f"the log ({logged_rows:,} rows of {spec.obs_size:,} observed numbers). Use a part "
        "of it, or a shorter env.history": logged_rows * row,
        # Each weight has a gradient, two moments, a target and a saved copy.
        "the networks. Lower network.hidden, or shrink the observation": 6 * weights,
        # Each activation has a gradient.
        "a batch. Lower hparams.batch_size": hparams.batch_size * (row + 2 * activations),
    }
    needed = 4 * sum(needs.values())
    largest = f"{max(needs, key=needs.__getitem__)}. {hint}"
    if device.type == "cuda":
        _refuse_above(torch.cuda.mem_get_info(device)[0], needed, str(device), largest)
        # Saving copies the buffer to the host.
        needed, largest = 4 * rows * stored, f"{next(iter(needs))}."
    _refuse_above(free_memory(needed, claims), needed, "this machine", largest)


def _refuse_above(free: int, needed: int, where: str, largest: str) -> None:
    if needed > free:
        raise BadInput(
            f"This run needs {needed / 2**30:,.1f} GiB of memory, and {where} has "
            f"{max(free, 0) / 2**30:,.1f} GiB free for it. Most is for {largest.strip()}"
        )

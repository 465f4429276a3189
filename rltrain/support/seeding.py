"""Independent random streams from the one seed. None is shared with the user's code."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import torch


def derive(seed: int, purpose: str, *counters: int) -> int:
    """A 31-bit seed, which any simulator accepts."""
    sequence = np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), *counters))
    return int(sequence.generate_state(1)[0] >> 1)


def global_generator(device: "torch.device | None") -> "torch.Generator":
    """The one that `nn` modules draw from."""
    import torch

    if device is not None and device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    if device is not None and device.type == "mps":
        return torch.mps._get_default_mps_generator()  # torch has no public name for it
    return torch.default_generator


@contextmanager
def borrowed_torch_generator(seed: int, device: "torch.device | None" = None) -> Iterator[None]:
    """Seeds torch's global generator, then puts it back."""
    generator = global_generator(device)
    state = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(state)

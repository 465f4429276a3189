"""torch's global generators, which layers draw from when they are made or drop out."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


def global_generator(device: torch.device | None) -> torch.Generator:
    """The one that `nn` modules draw from."""
    if device is not None and device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    if device is not None and device.type == "mps":
        return torch.mps._get_default_mps_generator()  # torch has no public name for it
    return torch.default_generator


@contextmanager
def borrowed_torch_generator(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seeds torch's global generator, then puts it back."""
    generator = global_generator(device)
    state = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(state)

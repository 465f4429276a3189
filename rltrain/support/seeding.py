"""Independent random streams from the one seed. None is shared with the user's code."""

import zlib

import numpy as np


def derive(seed: int, purpose: str, *counters: int) -> int:
    """A 31-bit seed, which any simulator accepts."""
    sequence = np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), *counters))
    return int(sequence.generate_state(1)[0] >> 1)

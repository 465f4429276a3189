"""Independent random streams from the one seed. None is shared with the user's code.

Lets one piece of code work on NumPy's arrays and on the tensors of a simulator on a GPU.
"""

import sys
import zlib
from typing import Any

import numpy as np

Array = Any  # either


def library_of(x: Array) -> Any:
    """NumPy or torch, which agree on the names that rltrain uses."""
    return np if isinstance(x, np.ndarray) else sys.modules["torch"]


def on_host(x: Any) -> np.ndarray:
    return x.detach().cpu().numpy() if hasattr(x, "detach") else np.asarray(x)


def beside(x: Array, other: Array) -> Array:
    """`x`, where `other` is."""
    if isinstance(other, np.ndarray):
        return x
    return sys.modules["torch"].as_tensor(x, device=other.device)


def copied(x: Array) -> Array:
    return x.copy() if isinstance(x, np.ndarray) else x.clone()


def with_rows(x: Array, rows: np.ndarray, values: Array) -> Array:
    """A copy in which these rows have other values."""
    changed = copied(x)
    changed[rows] = values
    return changed


def limited(x: Array, low: Array, high: Array) -> Array:
    """NumPy's own clip takes several times as long."""
    library = library_of(x)
    return library.minimum(library.maximum(x, low), high)


def converted(record: Any, convert: Any) -> Any:
    """A NamedTuple with each of its arrays converted, also in the NamedTuples that it holds."""
    if hasattr(record, "_fields"):
        return type(record)(*(converted(value, convert) for value in record))
    return convert(record) if isinstance(record, np.ndarray) else record


def derive(seed: int, purpose: str, *counters: int) -> int:
    """A 31-bit seed, which any simulator accepts."""
    sequence = np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), *counters))
    return int(sequence.generate_state(1)[0] >> 1)

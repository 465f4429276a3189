"""Lets one piece of code work on NumPy's arrays and on the tensors of a simulator on a GPU.

`derive` gives each purpose a random stream of its own, none of which the user's code shares.
"""

import sys
import zlib
from typing import Any

import numpy as np

Array = Any  # This is a NumPy array or a torch tensor.


def library_of(x: Array) -> Any:
    """Returns NumPy or torch, which agree on the names that rltrain uses."""
    return np if isinstance(x, np.ndarray) else sys.modules["torch"]


def on_host(x: Any) -> np.ndarray:
    """Returns `x` as a NumPy array, from whichever device it is on."""
    return x.detach().cpu().numpy() if hasattr(x, "detach") else np.asarray(x)


def beside(x: Array, other: Array) -> Array:
    """Returns `x` in the library and on the device of `other`."""
    if isinstance(other, np.ndarray):
        return x
    return sys.modules["torch"].as_tensor(x, device=other.device)


def copied(x: Array) -> Array:
    return x.copy() if isinstance(x, np.ndarray) else x.clone()


def with_rows(x: Array, rows: np.ndarray, values: Array) -> Array:
    """Returns a copy in which these rows have other values."""
    changed = copied(x)
    changed[rows] = values
    return changed


def limited(x: Array, low: Array, high: Array) -> Array:
    """Clips `x` to its bounds. NumPy's own clip takes several times as long."""
    library = library_of(x)
    return library.minimum(library.maximum(x, low), high)


def wrapped(x: Array, period: Array) -> Array:
    """Adds the whole periods that bring `x` within half a period of zero."""
    return x - period * library_of(x).round(x / period)


def converted(record: Any, convert: Any) -> Any:
    """Returns a NamedTuple with each array converted, also in the NamedTuples that it holds."""
    if hasattr(record, "_fields"):
        return type(record)(*(converted(value, convert) for value in record))
    return convert(record) if isinstance(record, np.ndarray) else record


def derive(seed: int, purpose: str, *counters: int) -> int:
    """Returns the seed of an independent stream. It has 31 bits, which any simulator accepts."""
    sequence = np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), *counters))
    return int(sequence.generate_state(1)[0] >> 1)

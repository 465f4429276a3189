"""Reads a column of measurements, and tells a missing one from one that would mislead."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rltrain.data.logs.block import as_float32
from rltrain.data.logs.cells import Column, DecimalMarks, floats, matches

# What instruments and historians write for no reading, with either sign.
NINES = (999, 999.25, 999.9, 999.99, 9999, 9999.9, 9999.99, 99999, 99999.9, 999999)
CODES = as_float32([*NINES, 2**15 - 1, 2**15, 2**16 - 1, 2**31, 2**32])
OVERRANGE = 1e30
# A code is refused from so many times the size of the other values on, and any value from WILD.
FAR, WILD = 3, 1_000
FEWEST_ROWS = 50  # among which a value can be called wild
MISWRITTEN = r"^[(<>$€£+-]* ?[.,]?\d[^#]*$"  # 1,234.5 or (7) or 12 V, but not Bad or 1.#QNAN


def readings(
    column: Column, missing: list[float | str], marks: DecimalMarks, may_be_wild: bool
) -> np.ndarray:
    """With NaN where one is missing. `may_be_wild` is for a reward, which may hold a large fine."""
    values = floats(column)
    is_declared = np.isinf(values)
    if words := [word for word in missing if isinstance(word, str)]:
        is_declared |= pc.is_in(column.texts(), pa.array(words)).to_numpy()
    if codes := [code for code in missing if not isinstance(code, str)]:
        is_declared |= np.isin(as_float32(values), as_float32(codes))
    if column.is_text:
        _refuse_miswritten(column, np.isnan(values) & ~is_declared)
    if is_declared.any():
        values = np.where(is_declared, np.nan, values)
    marks.note(column, values)
    if (index := _code(values, may_be_wild)) is not None:
        raise column.fault(
            index,
            "far beyond the column's other values. If it stands for no reading, set "
            f"'data.missing=[{values[index]:.10g}]', which makes it a gap. Otherwise correct it.",
        )
    return values


def _refuse_miswritten(column: Column, is_unread: np.ndarray) -> None:
    """As gaps, numbers in another notation would drop all the large or the negative ones."""
    if not len(unread := np.flatnonzero(is_unread)):
        return
    is_odd = matches(column.take(unread).texts(), MISWRITTEN)
    if is_odd.sum() <= 2:  # perhaps a unit such as 1/s, and a footer
        read = np.flatnonzero(~is_unread)
        is_odd &= (unread > read.min(initial=len(is_unread))) & (unread < read.max(initial=0))
    if is_odd.any():
        raise column.fault(
            int(unread[np.argmax(is_odd)]),
            "but must be a plain number, with no unit, brackets or thousands separators. "
            "Correct it, or if it stands for no reading, list it in data.missing.",
        )


def _code(values: np.ndarray, may_be_wild: bool) -> int | None:
    """The place of a value that is far beyond the others."""
    sizes = np.fmax(np.abs(as_float32(values)), 0)
    index = int(np.argmax(sizes))
    if (largest := float(sizes[index])) >= OVERRANGE:
        return index
    if may_be_wild or len(values) < FEWEST_ROWS:
        return None
    is_code = sizes[index] in CODES
    is_other = ~np.isin(sizes, CODES) if is_code else sizes < largest
    others = float(sizes.max(where=is_other, initial=0))  # 0 for a signal that is on or off
    return index if others and largest >= (FAR if is_code else WILD) * others else None

"""Reads a column of measurements, and tells a missing one from one that would mislead.

Reads a column's cells as numbers, flags or labels. A cell that holds none becomes NaN.
"""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rltrain.logs.base import as_float32
from rltrain.support.errors import BadInput

NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
LIKE_THOUSANDS, HUNDREDS = r"^[+-]?[1-9]\d{0,2}[,.]\d{3}$", r"^[+-]?[1-9]\d\d$"
FLAGS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}


class Column(NamedTuple):
    path: Path
    name: str
    rows: np.ndarray  # their numbers
    cells: pa.ChunkedArray

    @property
    def is_text(self) -> bool:
        return not (pa.types.is_primitive(self.cells.type) or pa.types.is_decimal(self.cells.type))

    @property
    def is_plain(self) -> bool:
        """Whether it holds numbers or text, and not pictures or records."""
        return not self.is_text or self.cells.type in (pa.string(), pa.large_string())

    def texts(self) -> pa.ChunkedArray:
        """Without padding, and with plain digits and signs in place of typographic ones."""
        texts = self.cells.cast(pa.string()).fill_null("")
        texts = pc.ascii_trim(texts, " \t\n\"'")
        if pc.all(pc.string_is_ascii(texts)).as_py():
            return texts
        texts = pc.utf8_trim_whitespace(pc.utf8_normalize(texts, "NFKC"))
        return pc.replace_substring(texts, "\N{MINUS SIGN}", "-")

    def take(self, indices: np.ndarray) -> "Column":
        return self._replace(rows=self.rows[indices], cells=self.cells.take(indices))

    def place(self, index: int) -> str:
        return f"row {self.rows[index]}, column {self.name!r}"

    def shown(self, index: int) -> str:
        text = self._replace(cells=self.cells[index : index + 1]).texts()[0].as_py()
        return repr(text[:40]) if text else "empty"

    def fault(self, index: int, problem: str) -> BadInput:
        return BadInput(
            f"{self.path}, {self.place(index)}: the cell is {self.shown(index)}, {problem}"
        )


def matches(texts: pa.ChunkedArray, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(texts, pattern).to_numpy()


def floats(column: Column) -> np.ndarray:
    """With either decimal mark."""
    if not column.is_text:
        return column.cells.cast(pa.float64(), safe=False).to_numpy()
    with suppress(pa.ArrowInvalid):
        return _cast(column.cells)
    # Chunk by chunk, so that one odd cell does not slow the whole column.
    chunks = [pa.chunked_array([chunk]) for chunk in column.cells.chunks]
    return np.concatenate([np.zeros(0), *(_parsed(column._replace(cells=c)) for c in chunks)])


def _parsed(column: Column) -> np.ndarray:
    with suppress(pa.ArrowInvalid):
        return _cast(column.cells)
    texts = pc.replace_substring(column.texts(), ",", ".")
    with suppress(pa.ArrowInvalid):
        return _cast(texts)
    return _cast(pc.if_else(matches(texts, NUMBER), texts, None))


def _cast(texts: pa.ChunkedArray) -> np.ndarray:
    texts[:8].cast(pa.float64())  # a cast that fails is slow, so it had better fail on a few
    return texts.cast(pa.float64()).to_numpy()


def flags(column: Column) -> np.ndarray:
    """0, 1 or NaN, and any other number as it is."""
    values = floats(column).copy()
    unread = np.flatnonzero(np.isnan(values))
    words = pc.utf8_lower(column.take(unread).texts()).to_numpy()
    for word, value in FLAGS.items():
        values[unread[words == word]] = value
    if not (values == 0).any():  # only the rows that are set have been filled in
        values[unread[words == ""]] = 0
    return values


def labels(column: Column) -> np.ndarray:
    """A number for each distinct cell, in the order in which they first occur."""
    texts = column.texts()
    named = pc.unique(texts.filter(~matches(texts, "^(nan|NaN)?$")))
    return pc.index_in(texts, named).cast(pa.float64()).to_numpy()


class DecimalMarks:
    """A file has one decimal mark. With both, one of them might separate thousands."""

    def __init__(self, path: Path, separator: str) -> None:
        self.path, self.separator = path, separator
        self.met: dict[str, str] = {}  # where each mark was first met
        self.proven: set[str] = set()  # marks in a cell such as 0,5, which cannot be thousands
        self.suspect: set[str] = set()  # unusual for the separator, or beside 980 in one column

    def note(self, column: Column, values: np.ndarray) -> None:
        for mark in sorted({",", "."} - self.proven) if column.is_text else ():
            if not _occurs(mark, column.cells):
                continue
            texts = column.texts()
            is_marked = pc.match_substring(texts, mark).to_numpy() & ~np.isnan(values)
            if not is_marked.any():
                continue
            first = int(np.argmax(is_marked))
            self.met.setdefault(mark, f"{column.place(first)} has {texts[first]}")
            if not matches(texts.filter(is_marked), LIKE_THOUSANDS).all():
                self.proven.add(mark)
            elif (mark == ",") != (self.separator == ";") or matches(texts, HUNDREDS).any():
                self.suspect.add(mark)

    def refuse_doubt(self) -> None:
        if len(self.met) == 2 or self.suspect - self.proven:
            raise BadInput(
                f"{self.path}: {', and '.join(self.met.values())}, so it is unclear what the "
                "decimal mark is. Save it with one mark and no thousands separators."
            )


def _occurs(mark: str, cells: pa.ChunkedArray) -> bool:
    """Looks through the characters of all cells at once, which is many times quicker."""
    buffers = (chunk.buffers()[2] for chunk in cells.cast(pa.string()).chunks)
    return any(buffer and mark.encode() in buffer.to_pybytes() for buffer in buffers)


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

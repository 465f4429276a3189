"""Reads a column's cells as numbers, flags or labels.

A cell that holds no value becomes NaN, and later a gap in the log. A cell that would mislead is
refused: a number in another notation, an unclear decimal mark, or a code such as -9999.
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
LIKE_THOUSANDS = r"^[+-]?[1-9]\d{0,2}[,.]\d{3}$"  # 1,010 may be 1.01 or 1010.
HUNDREDS = r"^[+-]?[1-9]\d\d$"
MISWRITTEN = r"^[(<>$€£+-]* ?[.,]?\d[^#]*$"  # This matches 1,234.5, (7) and 12 V, but not 1.#QNAN.
FLAGS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}

# Instruments and historians write these codes, with either sign, where they have no reading.
NINES = (999, 999.25, 999.9, 999.99, 9999, 9999.9, 9999.99, 99999, 99999.9, 999999)
CODES = as_float32([*NINES, 2**15 - 1, 2**15, 2**16 - 1, 2**31, 2**32])
# A value of this size is always refused. Instruments write 9.9e37 for a reading out of range.
OVERRANGE = 1e30
# A code is refused if it is this many times the size of all other values. A nearer one may be real.
CODE_RATIO = 3
# Any other value is refused only at this far larger ratio, since real signals have peaks.
OUTLIER_RATIO = 1_000
# A shorter column shows too little of its signal's range to call any value an outlier.
FEWEST_ROWS = 50
# A cast that fails is slow on a whole column, so it is first tried on this many cells.
TRIAL_CELLS = 8


class Column(NamedTuple):
    """The cells of one column, with what a message needs to point at one of them."""

    path: Path
    name: str
    rows: np.ndarray  # each cell's row number in the file
    cells: pa.ChunkedArray

    @property
    def is_text(self) -> bool:
        return not (pa.types.is_primitive(self.cells.type) or pa.types.is_decimal(self.cells.type))

    @property
    def is_plain(self) -> bool:
        """A plain column holds numbers or text, and not pictures or nested records."""
        return not self.is_text or self.cells.type in (pa.string(), pa.large_string())

    def texts(self) -> pa.ChunkedArray:
        """Returns the cells as text without padding, and with ASCII digits and minus signs."""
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

    def fault(self, index: int, problem: str) -> BadInput:
        """Returns an error that shows a cell and its place, and goes on with `problem`."""
        text = self._replace(cells=self.cells[index : index + 1]).texts()[0].as_py()
        shown = repr(text[:40]) if text else "empty"
        return BadInput(f"{self.path}, {self.place(index)}: the cell is {shown}, {problem}")


class DecimalMarks:
    """Gathers the evidence on whether a file's commas and points are decimal marks.

    A file has one decimal mark. If it has both signs, one of them may separate thousands.
    """

    def __init__(self, path: Path, separator: str) -> None:
        self.path = path
        self.separator = separator
        self.met: dict[str, str] = {}  # the place where each mark was first met
        self.proven: set[str] = set()  # marks in a cell such as 0,5, which cannot be thousands
        self.suspect: set[str] = set()  # marks that are unusual for the separator, or beside 980

    def note(self, column: Column, values: np.ndarray) -> None:
        """Notes the marks in those cells of a column that were read as numbers."""
        if not column.is_text:
            return
        usual_mark = "," if self.separator == ";" else "."
        for mark in sorted({",", "."} - self.proven):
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
            elif mark != usual_mark or matches(texts, HUNDREDS).any():
                self.suspect.add(mark)

    def refuse_doubt(self) -> None:
        if len(self.met) == 2 or self.suspect - self.proven:
            raise BadInput(
                f"{self.path}: {', and '.join(self.met.values())}, so it is unclear what the "
                "decimal mark is. Save it with one mark and no thousands separators."
            )


def readings(
    column: Column, missing: list[float | str], marks: DecimalMarks, allows_outliers: bool
) -> np.ndarray:
    """Returns a column of measurements, with NaN where one is missing.

    `missing` lists the user's words and codes for no reading. `allows_outliers` is for a reward,
    which may hold a large penalty.
    """
    values = floats(column)
    words = [word for word in missing if isinstance(word, str)]
    codes = [code for code in missing if not isinstance(code, str)]
    is_declared = np.isinf(values)
    if words:
        is_declared |= pc.is_in(column.texts(), pa.array(words)).to_numpy()
    if codes:
        is_declared |= np.isin(as_float32(values), as_float32(codes))
    if column.is_text:
        _refuse_miswritten(column, np.isnan(values) & ~is_declared)
    if is_declared.any():
        values = np.where(is_declared, np.nan, values)
    marks.note(column, values)
    index = _find_code(values, allows_outliers)
    if index is not None:
        raise column.fault(
            index,
            "far beyond the column's other values. If it stands for a missing reading, set "
            f"'data.missing=[{values[index]:.10g}]', which makes it a gap. Otherwise correct it.",
        )
    return values


def floats(column: Column) -> np.ndarray:
    """Returns the cells as numbers, with either decimal mark. Any other cell becomes NaN."""
    if not column.is_text:
        return column.cells.cast(pa.float64(), safe=False).to_numpy()
    with suppress(pa.ArrowInvalid):
        return _cast(column.cells)
    # Each chunk is parsed alone, so that one odd cell does not slow the whole column.
    chunks = [column._replace(cells=pa.chunked_array([chunk])) for chunk in column.cells.chunks]
    return np.concatenate([np.zeros(0), *map(_parsed, chunks)])


def flags(column: Column) -> np.ndarray:
    """Returns 1 or 0 for a word such as true or no, a number as it is, and otherwise NaN."""
    values = floats(column).copy()
    unread = np.flatnonzero(np.isnan(values))
    words = pc.utf8_lower(column.take(unread).texts()).to_numpy()
    for word, value in FLAGS.items():
        values[unread[words == word]] = value
    if not (values == 0).any():  # The user has filled in only the rows that are set.
        values[unread[words == ""]] = 0
    return values


def labels(column: Column) -> np.ndarray:
    """Numbers the distinct cells in the order in which they first occur. An empty cell is NaN."""
    texts = column.texts()
    named = pc.unique(texts.filter(~matches(texts, "^(nan|NaN)?$")))
    return pc.index_in(texts, named).cast(pa.float64()).to_numpy()


def matches(texts: pa.ChunkedArray, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(texts, pattern).to_numpy()


def _parsed(column: Column) -> np.ndarray:
    """Does what `floats` does for text, by the fastest of three ways that works."""
    with suppress(pa.ArrowInvalid):
        return _cast(column.cells)
    texts = pc.replace_substring(column.texts(), ",", ".")
    with suppress(pa.ArrowInvalid):
        return _cast(texts)
    return _cast(pc.if_else(matches(texts, NUMBER), texts, None))


def _cast(texts: pa.ChunkedArray) -> np.ndarray:
    texts[:TRIAL_CELLS].cast(pa.float64())
    return texts.cast(pa.float64()).to_numpy()


def _occurs(mark: str, cells: pa.ChunkedArray) -> bool:
    """Searches the bytes of all cells at once, which is far faster than cell by cell."""
    buffers = (chunk.buffers()[2] for chunk in cells.cast(pa.string()).chunks)
    return any(buffer and mark.encode() in buffer.to_pybytes() for buffer in buffers)


def _refuse_miswritten(column: Column, is_unread: np.ndarray) -> None:
    """Refuses numbers in another notation. As gaps, all large or negative ones would be lost."""
    unread = np.flatnonzero(is_unread)
    if not len(unread):
        return
    is_odd = matches(column.take(unread).texts(), MISWRITTEN)
    if is_odd.sum() <= 2:  # These may be a unit such as 1/s above the numbers, and a footer.
        read = np.flatnonzero(~is_unread)
        is_odd &= (unread > read.min(initial=len(is_unread))) & (unread < read.max(initial=0))
    if is_odd.any():
        raise column.fault(
            int(unread[np.argmax(is_odd)]),
            "but must be a plain number, with no unit, brackets or thousands separators. Correct "
            "it, or if it stands for a missing reading, list it in data.missing.",
        )


def _find_code(values: np.ndarray, allows_outliers: bool) -> int | None:
    """Returns the index of a value so far beyond the others that it may stand for no reading."""
    sizes = np.fmax(np.abs(as_float32(values)), 0)
    index = int(np.argmax(sizes))
    largest = float(sizes[index])
    if largest >= OVERRANGE:
        return index
    if allows_outliers or len(values) < FEWEST_ROWS:
        return None
    is_code = sizes[index] in CODES
    is_other = ~np.isin(sizes, CODES) if is_code else sizes < largest
    others = float(sizes.max(where=is_other, initial=0))
    if others == 0:  # The signal is only ever on or off.
        return None
    ratio = CODE_RATIO if is_code else OUTLIER_RATIO
    return index if largest >= ratio * others else None

"""Gives the cells of a Parquet file or a workbook as named columns, as text.py does for text."""

import csv
import io
from datetime import timedelta
from pathlib import Path
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet
from python_calamine import CalamineError, CalamineWorkbook

from rltrain.logs.text import HEAD_LINES, TextFile, find_header
from rltrain.support.errors import BadInput

# The width of a column of lists is taken from this many rows, as the first may be empty.
LIST_SAMPLE = 100


class TableFile(Protocol):
    """A file of named columns. A column's place is its index in `names`."""

    path: Path
    names: list[str]
    separator: str  # between the cells of a text file
    most_rows: int  # an upper bound on the number of rows

    def row_numbers(self) -> np.ndarray:
        """Returns the rows' numbers as a spreadsheet would show them, for messages."""

    def column(self, place: int) -> pa.ChunkedArray: ...

    def head(self, place: int) -> pa.ChunkedArray:
        """Returns the first cells of a column, which may be too large to read whole."""

    def close(self) -> None:
        """Frees the cells."""


class ParquetFile:
    """A Parquet file. A column `q` of lists becomes the columns `q[0]`, `q[1]` and so on."""

    separator = ""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.file = parquet.ParquetFile(path)
        self.most_rows = self.file.metadata.num_rows
        self.names: list[str] = []
        self.sources: list[tuple[str, int | None]] = []  # the file's column, and the list's entry
        self.lists: dict[str, pa.ChunkedArray] = {}
        for field in self.file.schema_arrow:
            width = self._list_width(field)
            if width:
                self.names += [f"{field.name}[{entry}]" for entry in range(width)]
                self.sources += [(field.name, entry) for entry in range(width)]
            else:
                self.names.append(field.name)
                self.sources.append((field.name, None))

    def _list_width(self, field: pa.Field) -> int:
        """Returns the length of a column's lists, or 0 if the column holds no lists."""
        if not isinstance(field.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
            return 0
        first = next(self.file.iter_batches(LIST_SAMPLE, columns=[field.name]), None)
        if first is None:
            return 0
        return pc.max(pc.list_value_length(first[0])).as_py() or 0

    def row_numbers(self) -> np.ndarray:
        return 1 + np.arange(self.most_rows)

    def column(self, place: int) -> pa.ChunkedArray:
        name, entry = self.sources[place]
        if entry is None:
            return self._read(name)
        if name not in self.lists:
            self.lists[name] = self._read(name)
            lengths = pc.list_value_length(self.lists[name]).drop_null().unique()
            if len(lengths) > 1:
                raise BadInput(
                    f"{self.path}: the column {name!r} has lists of {lengths[0]} and of "
                    f"{lengths[1]} numbers. Give every row the same number."
                )
        return pc.list_element(self.lists[name], entry)

    def head(self, place: int) -> pa.ChunkedArray:
        name, entry = self.sources[place]
        if entry is not None:
            # An entry of a list is never the clock, and reading the list for each would be slow.
            return pa.chunked_array([], pa.float64())
        first = next(self.file.iter_batches(HEAD_LINES, columns=[name]))
        return pa.chunked_array([first[0]])

    def _read(self, name: str) -> pa.ChunkedArray:
        return self.file.read([name], use_threads=False)[0]

    def close(self) -> None:
        self.lists.clear()


def open_workbook(path: Path, wanted: str) -> TextFile:
    """Opens the sheet whose header has the most names that match the pattern `wanted`."""
    try:
        with CalamineWorkbook.from_path(path) as book:
            texts = {name: _as_text(book, name) for name in book.sheet_names}
    except CalamineError as error:
        raise ValueError(error) from None
    headers = {name: find_header(text, wanted) for name, text in texts.items()}
    matches = {name: header.matches if header else -1 for name, header in headers.items()}
    best = [name for name in matches if matches[name] == max(matches.values())]
    if len(best) > 1 and matches[best[0]] > 0:
        raise BadInput(
            f"{path}: the sheets {best[0]!r} and {best[1]!r} both look like the log. Save the one "
            "that you mean, or all their rows together, as CSV."
        )
    return TextFile(path, texts[best[0]], wanted)


def _as_text(book: CalamineWorkbook, sheet: str) -> bytes:
    """A sheet has titles, units and footers just as a CSV file does, so it is read as one."""
    text = io.StringIO()
    rows = book.get_sheet_by_name(sheet).to_python(skip_empty_area=False)
    writer = csv.writer(text, delimiter="\t", lineterminator="\n")
    for row in rows:
        # A duration's own text changes its form after a day.
        writer.writerow(c.total_seconds() if isinstance(c, timedelta) else c for c in row)
    return text.getvalue().encode()

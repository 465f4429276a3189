"""Gives the cells of a text file as named columns.

pyarrow's CSV reader splits the rows. This module finds the header and the separator for it, and
mends the rows that programs write with too few or too many cells.
"""

import csv
import io
import re
from collections import Counter
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import charset_normalizer
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from rltrain.support.errors import BadInput
from rltrain.support.memory import free_memory

# These encodings are read without `data.encoding`.
ENCODINGS = ["utf_8", "utf_16", "cp1252"]
# The header is looked for in this many lines, which leaves room for an instrument's preamble.
HEAD_LINES = 200
# Numbers should begin within this many lines below the header, after any units and empty lines.
LINES_TO_NUMBERS = 10
# The csv module takes no longer cell, so lines are cut to this length for it.
LONGEST_LINE = 2**17 - 1
# pyarrow parses this many bytes at a time, and a row must fit in them.
BLOCK_BYTES = 2**19
# Reading takes up to this many times a text's size: its bytes, its decoding and its cells.
COPIES_OF_TEXT = 5
# A tie goes to the earlier separator, since a comma or a space may also be part of a name.
SEPARATORS = "\t;|, "
NUMBER = re.compile(r"[+-]?[\d.,]*\d[.,]?([eE][+-]?\d+)?")


class Header(NamedTuple):
    """The line of a text that names its columns."""

    line: int  # counted from 0
    separator: str
    names: list[str]
    matches: int  # the number of names that are wanted


class Cells(NamedTuple):
    """The cells below the header, as text."""

    table: pa.Table
    numbers: np.ndarray  # each row's number in the file
    order: np.ndarray | None  # each row's index in `table`, or None if `table` has just these rows


class TextFile:
    """A table in UTF-8 text. The header is read at once, and the cells when they are first used."""

    def __init__(self, path: Path, text: bytes, wanted: str) -> None:
        """`wanted` is a pattern for the plain names that the header may hold."""
        header = find_header(text, wanted)
        if not header:
            raise BadInput(
                f"{path} has no header. Put a line of column names above the numbers, with "
                "commas, semicolons or tabs between them."
            )
        self.path = path
        self.names = header.names
        self.separator = header.separator
        self.text = _single_spaced(text) if self.separator == " " else text
        self.skipped = header.line + 1  # the number of lines above the rows
        self.most_rows = text.count(b"\n") + 1

    def row_numbers(self) -> np.ndarray:
        return self._cells.numbers

    def column(self, place: int) -> pa.ChunkedArray:
        table, _, order = self._cells
        return table[place] if order is None else table[place].take(order)

    def head(self, place: int) -> pa.ChunkedArray:
        return self._cells.table[place][:HEAD_LINES]

    def close(self) -> None:
        del self._cells, self.text
        pa.default_memory_pool().release_unused()

    @cached_property
    def _cells(self) -> Cells:
        start = sum(map(len, islice(io.BytesIO(self.text), self.skipped)))
        has_quotes = self.text.find(b'"', start) >= 0
        if has_quotes:
            self._refuse_lone_quotes()
        table, uneven = self._parse(start, has_quotes)
        numbers = self.skipped + 1 + np.arange(len(table) + len(uneven))
        numbers = numbers[~np.isin(numbers, list(uneven))]
        table = self._as_wide_as_the_header(table, numbers)
        if uneven:
            rows = [self._evened(number, line) for number, line in uneven.items()]
            columns = [list(column) for column in zip(*rows, strict=True)]
            table = pa.concat_tables([table, pa.table(columns, schema=table.schema)])
            numbers = np.append(numbers, list(uneven))
        is_blank = _is_blank(table)
        if not uneven and not is_blank.any():
            return Cells(table=table, numbers=numbers, order=None)
        order = np.argsort(numbers, kind="stable")
        order = order[~is_blank[order]]
        return Cells(table=table, numbers=numbers[order], order=order)

    def _parse(self, start: int, has_quotes: bool) -> tuple[pa.Table, dict[int, str]]:
        """Returns the rows with the usual number of cells, and each other row by its number."""
        uneven: dict[int, str] = {}

        def set_aside(row: Any) -> str:
            uneven[self.skipped + row.number] = row.text
            return "skip"

        head = list(islice(io.BytesIO(self.text), self.skipped, self.skipped + HEAD_LINES))
        widths = Counter(len(_split(line.decode()[:LONGEST_LINE], self.separator)) for line in head)
        width = max([n for n in widths if n > 1], key=widths.__getitem__, default=len(self.names))
        if self.separator == " " and width != len(self.names):
            raise BadInput(
                f"{self.path}: its rows have {width} cells between spaces, and the header "
                f"{len(self.names)}. Separate the columns with commas or tabs."
            )
        schema = pa.schema((str(place), pa.string()) for place in range(width))
        if not head:
            return schema.empty_table(), uneven
        table = pyarrow.csv.read_csv(
            pa.BufferReader(pa.py_buffer(self.text)[start:]),
            # pyarrow reports a row's number only if it runs in a single thread.
            pyarrow.csv.ReadOptions(
                column_names=schema.names, use_threads=False, block_size=BLOCK_BYTES
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.separator,
                newlines_in_values=has_quotes,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            pyarrow.csv.ConvertOptions(column_types=schema, check_utf8=False),
        )
        return table, uneven

    def _as_wide_as_the_header(self, table: pa.Table, numbers: np.ndarray) -> pa.Table:
        """Some programs leave out empty cells at a row's end, and others add them."""
        width = len(self.names)
        for place in range(table.num_columns, width):
            table = table.append_column(str(place), pa.repeat("", len(table)))
        is_fine = _is_blank(table.select(range(width, table.num_columns)))
        if not is_fine.all():
            raise self._too_many_cells(numbers[np.argmin(is_fine)], table.num_columns)
        return table.select(range(width))

    def _evened(self, number: int, line: str) -> list[str]:
        """Returns the cells of an uneven row, padded or trimmed to the header's width."""
        cells = _split(line, self.separator)
        width = len(self.names)
        if self.separator == " " and cells:  # Spaces do not show which cell is missing.
            return ["?"] * width
        if "".join(cells[width:]).strip():
            raise self._too_many_cells(number, len(cells))
        return (cells + [""] * width)[:width]

    def _too_many_cells(self, number: int, count: int) -> BadInput:
        return BadInput(
            f"{self.path}, row {number}: it has {count} cells, and the header {len(self.names)}. "
            "Name every column. If the numbers have decimal commas, separate the columns with "
            "semicolons."
        )

    def _refuse_lone_quotes(self) -> None:
        """A quote that is never closed would turn the rows below it into one cell."""
        if not any(line.count(b'"') % 2 for line in io.BytesIO(self.text)):
            return
        lines = map(bytes.decode, islice(io.BytesIO(self.text), self.skipped, None))
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True)
        done = 0  # the number of lines in the rows that are sound
        try:
            for cells in reader:
                if reader.line_num > done + 1 and any(map(self._holds_a_row, cells)):
                    break
                done = reader.line_num
            else:
                return
        except csv.Error:  # The open cell has grown too long for the csv module.
            pass
        raise BadInput(
            f'{self.path}, line {self.skipped + done + 1}: a cell begins with " and is not closed '
            "on that line. Close the quote, or remove it."
        )

    def _holds_a_row(self, cell: str) -> bool:
        return "\n" in cell and cell.count(self.separator) >= len(self.names) - 1


def read_text(path: Path, encoding: str | None) -> bytes:
    """Returns a file's text in UTF-8 with Unix line ends. pyarrow unpacks a compressed file."""
    most = free_memory() // COPIES_OF_TEXT
    data = bytearray()
    with pa.input_stream(path) as stream:
        while block := stream.read(BLOCK_BYTES):
            data += block
            if len(data) > most:
                raise BadInput(
                    f"{path} holds over {most / 2**30:,.1f} GiB of text, which is all that can be "
                    "read in the free memory. Use a part of it, or save it as Parquet."
                )
    text = _decode(path, data, encoding)
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n").encode()


def _decode(path: Path, data: bytearray, encoding: str | None) -> str:
    if encoding:
        try:
            return data.decode(encoding)
        except (LookupError, UnicodeError) as error:
            raise BadInput(
                f"data.encoding={encoding} does not read {path} ({error}). Name the file's "
                "encoding as Python does, such as shift_jis or cp1251."
            ) from None
    # A table is all digits and punctuation, which the library's usual threshold takes for noise.
    best = charset_normalizer.from_bytes(data, threshold=np.inf, cp_isolation=ENCODINGS).best()
    if best is None or "\0" in str(best)[:100]:
        raise BadInput(
            f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Name its encoding, as in "
            "data.encoding=shift_jis or data.encoding=utf-16-le, or save it as CSV."
        )
    return str(best)


def find_header(text: bytes, wanted: str) -> Header | None:
    """Returns the line and the separator that look most like a header.

    The best line stands above numbers. Among those lines, it has the most names that match the
    pattern `wanted`, then a separator other than a space, and then the most names.
    """
    lines = [line.decode()[:LONGEST_LINE] for line in islice(io.BytesIO(text), HEAD_LINES)]
    ranked = []
    for separator in SEPARATORS:
        rows = [_header_cells(line, separator) for line in lines]
        has_numbers = [len(row) > 1 and any(map(NUMBER.fullmatch, row)) for row in rows]
        for line, cells in enumerate(rows):
            names = [plain_name(cell) for cell in cells if _is_name(cell)]
            matches = sum(bool(re.fullmatch(wanted, name)) for name in names)
            is_mostly_names = 2 * len(names) > sum(map(bool, cells))
            if len(cells) > 1 and (matches or is_mostly_names):
                is_above_numbers = any(has_numbers[line + 1 : line + 1 + LINES_TO_NUMBERS])
                rank = (is_above_numbers, matches, separator != " ", len(names))
                header = Header(line=line, separator=separator, names=cells, matches=matches)
                ranked.append((rank, header))
    return max(ranked, key=lambda pair: pair[0])[1] if ranked else None


def plain_name(name: str) -> str:
    """Returns a name without letter case, spaces and punctuation, which tell no columns apart."""
    return re.sub(r"[\W_]", "", name).casefold()


def _split(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _header_cells(line: str, separator: str) -> list[str]:
    """Splits a line that may be the header, and drops padding, quotes and empty last cells."""
    line = re.sub(r"^[#%] +", "", line.rstrip("\n"))  # NumPy and MATLAB mark a header so.
    if separator == " ":
        line = line.replace("\t", " ").strip()
    cells = [cell.strip("\"' \t") for cell in _split(line, separator)]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _is_name(cell: str) -> bool:
    has_letter = bool(re.search(r"[^\W\d_]", cell))
    return has_letter and not NUMBER.fullmatch(cell)


def _single_spaced(text: bytes) -> bytes:
    """Leaves one space between cells, where the columns were aligned with spaces and tabs."""
    text = text.replace(b"\t", b" ")
    while b"  " in text:
        text = text.replace(b"  ", b" ")
    return text.replace(b"\n ", b"\n").replace(b" \n", b"\n").strip(b" ")


def _is_blank(table: pa.Table) -> np.ndarray:
    """Returns whether each row holds nothing but white space."""
    is_blank = np.ones(len(table), bool)
    for column in table.columns:
        if is_blank.any():
            cells = pc.utf8_trim_whitespace(column.filter(is_blank))
            is_blank[is_blank] = pc.equal(cells, "").to_numpy()
    return is_blank

"""The named columns of a text file, as pyarrow's CSV reader splits them.

Finds the line of a text that names its columns, and the separator between them.
"""

import codecs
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

HEAD_LINES, LONGEST_LINE = 200, 2**17 - 1  # the second is the most that the csv module takes
SEPARATORS = "\t;|, "  # the later ones may also be part of a name
NUMBER = re.compile(r"[+-]?[\d.,]*\d[.,]?([eE][+-]?\d+)?")


class Header(NamedTuple):
    line: int  # counted from 0
    separator: str
    names: list[str]
    matches: int  # how many of the names are wanted


def plain_name(name: str) -> str:
    """Letter case, spaces and punctuation do not tell columns apart."""
    return re.sub(r"[\W_]", "", name).casefold()


def split(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def find_header(text: bytes, wanted: str) -> Header | None:
    """The line above numbers with most names that match `wanted`, or else with most names."""
    lines = [line.decode()[:LONGEST_LINE] for line in islice(io.BytesIO(text), HEAD_LINES)]
    ranked = []
    for separator in SEPARATORS:
        rows = [_cells(line, separator) for line in lines]
        has_numbers = [len(row) > 1 and any(map(NUMBER.fullmatch, row)) for row in rows]
        for line, cells in enumerate(rows):
            names = [plain_name(cell) for cell in cells if _is_name(cell)]
            matches = sum(bool(re.fullmatch(wanted, name)) for name in names)
            if len(cells) > 1 and (matches or 2 * len(names) > sum(map(bool, cells))):
                is_above_numbers = any(has_numbers[line + 1 : line + 11])
                rank = is_above_numbers, matches, separator != " ", len(names)
                ranked.append((rank, Header(line, separator, cells, matches)))
    return max(ranked, key=lambda pair: pair[0])[1] if ranked else None


def _cells(line: str, separator: str) -> list[str]:
    line = re.sub(r"^[#%] +", "", line.rstrip("\n"))  # as NumPy and MATLAB mark a header
    if separator == " ":
        line = line.replace("\t", " ").strip()
    cells = [cell.strip("\"' \t") for cell in split(line, separator)]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _is_name(cell: str) -> bool:
    return bool(re.search(r"[^\W\d_]", cell)) and not NUMBER.fullmatch(cell)


ENCODINGS = ["utf_8", "utf_16", "cp1252"]
BLOCK = 2**19  # bytes that are parsed at once; a row must fit


def read_text(path: Path, encoding: str | None) -> bytes:
    """In UTF-8, with one kind of line end. A compressed file is unpacked."""
    text = _as_utf8(path, encoding).removeprefix(codecs.BOM_UTF8)
    if b"\r" in text:
        text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return text


def _as_utf8(path: Path, encoding: str | None) -> bytes:
    with pa.input_stream(path) as stream:
        data = stream.read()
    if encoding:
        try:
            return data.decode(encoding).encode()
        except (LookupError, UnicodeError) as error:
            raise BadInput(
                f"data.encoding={encoding} does not read {path} ({error}). Name the file's "
                "encoding as Python does, such as shift_jis or cp1251."
            ) from None
    # A table is all digits and punctuation, which the library's usual threshold takes for a mess.
    best = charset_normalizer.from_bytes(data, threshold=np.inf, cp_isolation=ENCODINGS).best()
    if best is None or "\0" in str(best)[:100]:
        raise BadInput(
            f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Name its encoding, as in "
            "data.encoding=shift_jis or data.encoding=utf-16-le, or save it as CSV."
        )
    return data if best.encoding == "utf_8" else str(best).encode()  # a copy takes time


class TextFile:
    def __init__(self, path: Path, text: bytes, wanted: str) -> None:
        """`wanted` is a pattern for the plain names that the header may hold."""
        if not (header := find_header(text, wanted)):
            raise BadInput(
                f"{path} has no header. Put a line of column names above the numbers, with "
                "commas, semicolons or tabs between them."
            )
        self.path, self.names, self.separator = path, header.names, header.separator
        self.text = _single_spaced(text) if self.separator == " " else text
        self.skipped = header.line + 1  # lines, down to the header
        self.most_rows = text.count(b"\n") + 1

    def row_numbers(self) -> np.ndarray:
        return self._cells[1]

    def column(self, place: int) -> pa.ChunkedArray:
        table, _, order = self._cells
        return table[place] if order is None else table[place].take(order)

    def head(self, place: int) -> pa.ChunkedArray:
        return self._cells[0][place][:HEAD_LINES]

    def close(self) -> None:
        del self._cells, self.text
        pa.default_memory_pool().release_unused()

    @cached_property
    def _cells(self) -> tuple[pa.Table, np.ndarray, np.ndarray | None]:
        """The cells as text, the rows' numbers, and where the rows lie unless that is in order."""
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
            more = pa.table(list(map(list, zip(*rows, strict=True))), schema=table.schema)
            table, numbers = pa.concat_tables([table, more]), np.append(numbers, list(uneven))
        is_blank = _is_blank(table)
        if not uneven and not is_blank.any():
            return table, numbers, None
        order = np.argsort(numbers, kind="stable")
        order = order[~is_blank[order]]
        return table, numbers[order], order

    def _parse(self, start: int, has_quotes: bool) -> tuple[pa.Table, dict[int, str]]:
        """The rows with the usual number of cells, and the others by their numbers."""
        uneven: dict[int, str] = {}

        def set_aside(row: Any) -> str:
            uneven[self.skipped + row.number] = row.text
            return "skip"

        head = list(islice(io.BytesIO(self.text), self.skipped, self.skipped + HEAD_LINES))
        widths = Counter(len(split(line.decode()[:LONGEST_LINE], self.separator)) for line in head)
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
            # Only a single thread knows a row's number.
            pyarrow.csv.ReadOptions(column_names=schema.names, use_threads=False, block_size=BLOCK),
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
        if not (is_fine := _is_blank(table.select(range(width, table.num_columns)))).all():
            raise self._too_many_cells(numbers[np.argmin(is_fine)], table.num_columns)
        return table.select(range(width))

    def _evened(self, number: int, line: str) -> list[str]:
        cells, width = split(line, self.separator), len(self.names)
        if self.separator == " " and cells:  # it is unknown which cell is missing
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
        done = 0  # lines
        try:
            for cells in reader:
                if reader.line_num > done + 1 and any(map(self._holds_a_row, cells)):
                    break
                done = reader.line_num
            else:
                return
        except csv.Error:  # the cell has grown too long
            pass
        raise BadInput(
            f'{self.path}, line {self.skipped + done + 1}: a cell begins with " and is not closed '
            "on that line. Close the quote, or remove it."
        )

    def _holds_a_row(self, cell: str) -> bool:
        return "\n" in cell and cell.count(self.separator) >= len(self.names) - 1


def _single_spaced(text: bytes) -> bytes:
    text = text.replace(b"\t", b" ")
    while b"  " in text:
        text = text.replace(b"  ", b" ")
    return text.replace(b"\n ", b"\n").replace(b" \n", b"\n").strip(b" ")


def _is_blank(table: pa.Table) -> np.ndarray:
    is_blank = np.ones(len(table), bool)
    for column in table.columns:
        if is_blank.any():
            cells = pc.utf8_trim_whitespace(column.filter(is_blank))
            is_blank[is_blank] = pc.equal(cells, "").to_numpy()
    return is_blank

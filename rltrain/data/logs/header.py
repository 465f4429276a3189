"""Finds the line of a text that names its columns, and the separator between them."""

import csv
import io
import re
from itertools import islice
from typing import NamedTuple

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

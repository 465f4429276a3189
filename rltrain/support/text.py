"""Numbers and the user's text, as they go into messages, CSV files and LaTeX."""

import csv
import math
import re
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rltrain.support.files import replacing

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "-": "{-}",  # two in a row would join into a dash
    # After a row's end, these three would be read as its options.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
} | {c: f"\\{c}" for c in "#$%&_{}"}


def number(value: float) -> str:
    return f"{value:,.1f}" if abs(value) >= 100 else f"{value:.3g}"


def wrapped(text: str, width: int, indent: str = "") -> list[str]:
    """Lines that break at spaces only, so that a name or a path can be copied."""
    options: Any = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.wrap(text, width, initial_indent=indent, subsequent_indent=indent, **options)


def write_csv(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    with (
        replacing(path) as partial,
        partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        csv.writer(file, lineterminator="\n").writerows(map(_inert, row) for row in rows)


def _inert(cell: Any) -> Any:
    """A spreadsheet runs text that starts like a formula."""
    if isinstance(cell, str):
        return f"'{cell}" if re.match(r"\s*[=+@-]|[\t\r]", cell) else cell
    return "" if isinstance(cell, float) and math.isnan(cell) else cell


def latex(text: str) -> str:
    """pdfLaTeX knows only Latin letters, so others are written as their code points."""
    return "".join(
        _LATEX.get(c, c) if c.isascii() or re.match("[À-ÏÑ-Ýß-ïñ-ýÿ°±µ]", c) else f"U+{ord(c):04X}"
        for c in re.sub(r"[\s\x00-\x1f\x7f]+", " ", text)
    )

"""Text for people: messages, progress and tables, and numbers and names in CSV or LaTeX."""

import csv
import math
import re
import shlex
import sys
import textwrap
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from shutil import get_terminal_size
from typing import Any

from rltrain.support.errors import drop_closed_output
from rltrain.support.files import replacing

LINE_SECONDS = 10  # A log gets a line of progress this often.
SLOW_SECONDS = 2  # Work that is usually over at once shows its progress after this long.
REDRAW_SECONDS = 0.25
BAR_WIDTH = 16

_LATEX_LETTERS = re.compile("[À-ÏÑ-Ýß-ïñ-ýÿ°±µ]")  # pdfLaTeX knows these, besides ASCII.
_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "-": "{-}",  # Two in a row would join into a dash.
    # After a row's end, these three would be read as its options.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
} | {c: f"\\{c}" for c in "#$%&_{}"}


class Terminal:
    """Shows progress as a bar, as a line that a notebook redraws, or as plain lines in a log."""

    def __init__(self) -> None:
        self.is_mid_line = False
        self.bar: Any = None
        self.next_line = time.monotonic() + LINE_SECONDS
        self.next_draw = time.monotonic() + SLOW_SECONDS

    @cached_property
    def console(self) -> Any:
        return _console(soft_wrap=True)

    def close(self) -> None:
        self._end_line()
        if self.bar:
            with _despite_closed_output():
                self.bar.stop()

    def _end_line(self) -> None:
        if self.is_mid_line:
            self.is_mid_line = False
            say("")

    def say(self, message: str) -> None:
        self._end_line()
        say(message)

    def warn(self, message: str) -> None:
        self._end_line()
        warn(message)

    def show_if_slow(self, done: int, total: int, what: str) -> None:
        """Shows the progress of work that is usually over at once."""
        if time.monotonic() >= self.next_draw:
            self.next_draw = time.monotonic() + REDRAW_SECONDS
            self.show(done, total, f"{what}: {done:,} of {total:,}")

    def show(self, done: float, total: float, line: str, is_news: bool = False) -> None:
        """A log gets the `line` only now and then, unless it `is_news`."""
        if "IPython" in sys.modules and self.console.is_jupyter:
            filled = round(BAR_WIDTH * min(done / total, 1))
            bar = "█" * filled + "░" * (BAR_WIDTH - filled)
            self.is_mid_line = True
            print(f"\r{bar} {line:72}", end="", flush=True)  # A notebook redraws after a return.
        elif _is_terminal() and self.console.is_interactive:
            with _despite_closed_output():
                self._draw_bar(done, total, line)
        elif is_news or time.monotonic() >= self.next_line:
            self.next_line = time.monotonic() + LINE_SECONDS
            say(line)

    def _draw_bar(self, done: float, total: float, line: str) -> None:
        if self.bar is None:
            from rich.progress import BarColumn, Progress, TextColumn

            columns = (BarColumn(BAR_WIDTH), TextColumn("{task.description}", markup=False))
            self.bar = Progress(*columns, console=self.console, auto_refresh=False)
            self.task = self.bar.add_task("")
            self.bar.start()
        self.bar.update(self.task, completed=done, total=total, description=line, refresh=True)


def _console(**options: Any) -> Any:
    from rich.console import Console  # Output to a log never needs it.

    return Console(markup=False, highlight=False, emoji=False, **options)


def _is_terminal() -> bool:
    return sys.stdout is not None and sys.stdout.isatty()


@contextmanager
def _despite_closed_output() -> Iterator[None]:
    """A closed pipe or terminal, or a log on a full disk, must not end the run."""
    try:
        yield
    except OSError:
        drop_closed_output()


def say(message: str, stream: Any = None) -> None:
    with _despite_closed_output():
        print(message, file=stream or sys.stdout, flush=True)


def warn(message: str) -> None:
    say(f"Warning: {message}", sys.stderr)


def say_wrapped(text: str) -> None:
    """Wraps the text on a terminal. A log or a pipe gets one line, which is easier to search."""
    if _is_terminal():
        text = "\n".join(wrapped(text, get_terminal_size().columns))
    say(text)


def show_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Prints a table and never cuts a cell: where the terminal is narrow, cells are wrapped."""
    from rich import box
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, header_style="none")
    for place, heading in enumerate(headings):
        table.add_column(heading, justify="right" if place else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    width = get_terminal_size(fallback=(10_000, 0)).columns  # A log has no edge.
    console = _console(width=width)
    with console.capture() as drawn:
        console.print(table)
    say(drawn.get().rstrip())


def command(*words: Any) -> str:
    """Returns an indented line that can be pasted into a shell."""
    return "  " + shlex.join(str(word) for word in words)


def number(value: float) -> str:
    return f"{value:,.1f}" if abs(value) >= 100 else f"{value:.3g}"


def wrapped(text: str, width: int, indent: str = "") -> list[str]:
    """Returns lines that break at spaces only, so that a name or a path can be copied."""
    return textwrap.wrap(
        text,
        width,
        initial_indent=indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def write_csv(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    with (
        replacing(path) as partial,
        partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        csv.writer(file, lineterminator="\n").writerows(map(_inert, row) for row in rows)


def _inert(cell: Any) -> Any:
    """Quotes text that a spreadsheet would run as a formula, and leaves a NaN's cell empty."""
    if isinstance(cell, str):
        return f"'{cell}" if re.match(r"\s*[=+@-]|[\t\r]", cell) else cell
    return "" if isinstance(cell, float) and math.isnan(cell) else cell


def latex(text: str) -> str:
    """Escapes text for LaTeX. A letter that pdfLaTeX lacks is written as its code point."""
    one_line = re.sub(r"[\s\x00-\x1f\x7f]+", " ", text)
    return "".join(map(_latex_character, one_line))


def _latex_character(character: str) -> str:
    if character.isascii() or _LATEX_LETTERS.match(character):
        return _LATEX.get(character, character)
    return f"U+{ord(character):04X}"

"""Shows a run on the terminal: a progress bar, a line that a notebook redraws, or plain lines."""

import shlex
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from datetime import timedelta
from shutil import get_terminal_size
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from rltrain.settings.schema import Settings
from rltrain.storage.folder import Summary
from rltrain.support.errors import drop_closed_output
from rltrain.support.text import number, wrapped

LINE_SECONDS = 10


class Terminal:
    def __init__(self, preset: str = "") -> None:
        """`preset` describes where a run's settings come from."""
        self.preset, self.is_mid_line = preset, False
        self.console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self.bar: Progress | None = None
        self.next_line = time.monotonic() + LINE_SECONDS
        self.next_draw = time.monotonic() + 2
        self.shown_evaluations = 0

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

    def start(self, settings: Settings, summary: Summary) -> None:
        self.shown_evaluations = len(summary["eval_seconds"])
        say(
            f"Training {settings.algo.name} on {settings.env.id} for {settings.steps:,} steps: "
            f"seed {settings.seed}, device {summary['device']}, precision {summary['precision']}, "
            f"backend {summary['backend']}"
        )
        if self.preset:
            say(f"  preset  {self.preset}")
        for group in ("algo", "env", "network", "hparams", "noise", "replay", "eval"):
            if (section := getattr(settings, group)) is None:
                continue
            values = asdict(section)
            if values.get("actor") and values.get("critic"):  # the built-in networks are not used
                values |= dict.fromkeys(("hidden", "activation", "layer_norm", "critic_layer_norm"))
            shown = (f"{k}={v}" for k, v in values.items() if v not in (None, [], {}))
            say(f"  {group:8}" + " ".join(shown))
        say(f"  folder  {summary['folder']}")

    def progress(self, summary: Summary) -> None:
        evaluations = len(summary["eval_seconds"])
        is_news, self.shown_evaluations = evaluations > self.shown_evaluations, evaluations
        self.show(summary["steps"], summary["target_steps"], progress_line(summary), is_news)

    def show_if_slow(self, done: int, total: int, what: str) -> None:
        """For work that is usually over at once."""
        if time.monotonic() >= self.next_draw:
            self.next_draw = time.monotonic() + 0.25
            self.show(done, total, f"{what}: {done:,} of {total:,}")

    def show(self, done: float, total: float, line: str, is_news: bool = False) -> None:
        if self.console.is_jupyter:  # a notebook redraws a line after a carriage return
            filled, self.is_mid_line = round(16 * min(done / total, 1)), True
            print(f"\r{'█' * filled}{'░' * (16 - filled)} {line:72}", end="", flush=True)
            return
        if not (sys.stdout and sys.stdout.isatty() and self.console.is_interactive):
            if is_news or time.monotonic() >= self.next_line:
                self.next_line = time.monotonic() + LINE_SECONDS
                say(line)
            return
        with _despite_closed_output():
            self._draw_bar(done, total, line)

    def _draw_bar(self, done: float, total: float, line: str) -> None:
        if self.bar is None:
            columns = (BarColumn(16), TextColumn("{task.description}", markup=False))
            self.bar = Progress(*columns, console=self.console, auto_refresh=False)
            self.task = self.bar.add_task("")
            self.bar.start()
        self.bar.update(self.task, completed=done, total=total, description=line, refresh=True)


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
    """On a terminal. A log or a pipe gets one line, which is easier to search."""
    is_terminal = sys.stdout and sys.stdout.isatty()
    say("\n".join(wrapped(text, get_terminal_size().columns)) if is_terminal else text)


def show_table(
    headings: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int = 1
) -> None:
    """Never cuts a cell. If the table is too wide, each row's name gets a line of its own."""
    table, columns = [headings, *rows], get_terminal_size().columns
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    if is_stacked := 2 + sum(widths) + 3 * (len(widths) - 1) > columns:
        widths[0] = 0
    table.insert(1, ["-" * width for width in widths])
    for place, row in enumerate(table):
        if is_stacked and place != 1:
            say("\n".join(wrapped(row[0], columns, "  ")))
        row = ["", *row[1:]] if is_stacked else row
        pads = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = [c + pads[i] if i < text_columns else pads[i] + c for i, c in enumerate(row)]
        say(("  " + "   ".join(cells)).rstrip())


def progress_line(summary: Summary) -> str:
    steps, target, speed = summary["steps"], summary["target_steps"], summary["steps_per_second"]
    parts = [f"{steps:,}/{target:,}", f"{speed:,.0f} steps/s" if speed else "warm-up"]
    if summary["eval_return"] is not None:
        parts.append(f"eval return {number(summary['eval_return'])}")
    elif summary["train_return"] is not None:
        parts.append(f"train return {number(summary['train_return'])}")
    if speed:
        parts.append(f"{timedelta(seconds=round(max(target - steps, 0) / speed))} left")
    return "  ".join(parts)


def command(*words: Any) -> str:
    """An indented line that can be pasted into a shell."""
    return "  " + shlex.join(str(word) for word in words)


def conclude(summary: Summary, needs_python: bool = False) -> int:
    """Prints the score and what to run next, and returns the exit code.

    A run `needs_python` if its environment was an object that the commands cannot import.
    """
    folder = summary["folder"]
    if summary["status"] == "stopped":
        say(f"Stopped and saved at step {summary['steps']:,}. To go on:")
        in_python = f"  repeat the call, with the same env= and the override {'out=' + folder!r}"
        say(in_python if needs_python else command("rltrain", "resume", folder))
        return 128 + summary["signal"]
    line = f"Finished at step {summary['steps']:,}"
    if summary["steps"] < summary["target_steps"]:
        line += ", having reached stop_at_return"
    if summary["eval_return"] is not None:
        latest, best = number(summary["eval_return"]), number(summary["best_eval_return"])
        line += f": evaluation return {latest} (best {best})"
    if summary.get("action_gap") is not None:
        line += f": no score, and a gap of {number(summary['action_gap'])} to the logged actions"
    if summary["steps_per_second"]:
        line += f", {summary['steps_per_second']:,.0f} steps/s"
    if skipped := summary.get("skipped_episodes", 0) + summary.get(
        "skipped_evaluation_episodes", 0
    ):
        line += f", with {skipped:,} failed episodes skipped"
    baseline = summary.get("baseline")
    say(f"{line}.\n{baseline['verdict']}\nNext:" if baseline else f"{line}. Next:")
    against = [f"baseline={baseline['name']}", "trace=true"] if baseline else []
    against += ["env=module:Class"] * (summary.get("action_gap") is not None)  # it had none
    say(command("tensorboard", "--logdir", folder))
    say(
        f"  rltrain.evaluate({folder!r}, env=...)"
        if needs_python
        else command("rltrain", "eval", folder, *against)
    )
    say(command("rltrain", "export", folder))
    return 0

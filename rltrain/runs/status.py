"""Tells the outside how a run stands: through summary.json, and on a display."""

import time
from collections.abc import Callable
from typing import Protocol

from rltrain.config.schema import Settings
from rltrain.runs import sources
from rltrain.runs.folder import RunFolder, Summary
from rltrain.runs.provenance import git, versions

SHOW_SECONDS, WRITE_SECONDS, REPORT_SECONDS = 0.25, 3.0, 10.0


class Display(Protocol):
    def start(self, settings: Settings, summary: Summary) -> None: ...
    def progress(self, summary: Summary) -> None: ...
    def say(self, message: str) -> None: ...
    def warn(self, message: str) -> None: ...
    def close(self) -> None: ...


class Status:
    """Its methods take the run's figures, such as its steps and its last return."""

    def __init__(self, folder: RunFolder, display: Display, hardware: dict[str, str]) -> None:
        self.folder, self.display = folder, display
        earlier = folder.read_summary()
        self.changes: list[str] = earlier.get("changes", [])  # made on resuming
        self.facts: Summary = hardware | {"versions": versions(), "git": git(earlier.get("git"))}
        self.next_show = self.next_write = self.next_report = 0.0

    def keep_code(self, code: sources.Sources, step: int) -> None:
        sources.keep(self.folder, code, step)
        self.facts["code"] = sources.hashes(self.folder)

    def summary(self, status: str, figures: Summary, error: str | None = None) -> Summary:
        return {"status": status} | figures | {"changes": self.changes, "error": error} | self.facts

    def write(self, status: str, figures: Summary, error: str | None = None) -> Summary:
        self.next_write = time.monotonic() + WRITE_SECONDS
        summary = self.summary(status, figures, error)
        self.folder.write_summary(summary)
        return summary

    def show_evaluation(self, done: int, total: int) -> None:
        if done == 1:
            self.next_report = time.monotonic() + REPORT_SECONDS
        if time.monotonic() >= self.next_report:
            self.next_report += REPORT_SECONDS
            self.display.say(f"Evaluating: {done:,} of {total:,} episodes")

    def show_if_due(self, figures: Callable[[], Summary]) -> None:
        """Cheap enough to call at every step."""
        if (now := time.monotonic()) >= self.next_show:
            self.next_show = now + SHOW_SECONDS
            self.display.progress(self.summary("running", figures()))
            if now >= self.next_write:
                self.write("running", figures())

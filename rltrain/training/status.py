"""Tells the outside how a run stands: through summary.json, and on a display."""

import platform
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from typing import Any, Protocol

import rltrain
from rltrain.runs.folder import RunFolder, Summary
from rltrain.settings import Settings
from rltrain.training.hardware import Hardware

SHOW_SECONDS, WRITE_SECONDS = 0.25, 3.0


class Display(Protocol):
    def start(self, settings: Settings, summary: Summary) -> None: ...
    def progress(self, summary: Summary) -> None: ...
    def say(self, message: str) -> None: ...
    def warn(self, message: str) -> None: ...


class Status:
    def __init__(
        self,
        folder: RunFolder,
        display: Display,
        hardware: Hardware,
        figures: Callable[[], dict[str, Any]],
    ) -> None:
        self.folder, self.display, self.figures = folder, display, figures
        self.checkpoint_step: int | None = None
        self.changes: list[str] = folder.read_summary().get("changes", [])  # made on resuming
        self.facts = {
            "device": str(hardware.device),
            "precision": hardware.precision,
            "versions": _versions(),
        }
        self.next_show = self.next_write = 0.0

    def summary(self, status: str, error: str | None = None) -> Summary:
        own = {"checkpoint_step": self.checkpoint_step, "changes": self.changes, "error": error}
        return {"status": status} | self.figures() | own | self.facts

    def write(self, status: str, error: str | None = None) -> Summary:
        self.next_write = time.monotonic() + WRITE_SECONDS
        summary = self.summary(status, error)
        self.folder.write_summary(summary)
        return summary

    def beat(self) -> None:
        """Cheap enough to call at every step."""
        if (now := time.monotonic()) >= self.next_show:
            self.next_show = now + SHOW_SECONDS
            self.display.progress(self.summary("running"))
            if now >= self.next_write:
                self.write("running")


def _versions() -> dict[str, str]:
    versions = {"rltrain": rltrain.__version__, "python": platform.python_version()}
    for package in ("torch", "numpy", "gymnasium", "mujoco"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions

"""Shows a run on the terminal: its settings, its progress, and how it ended.

Tells the outside how a run stands: through summary.json, and on a display.
"""

import time
from collections.abc import Callable
from dataclasses import asdict
from datetime import timedelta
from typing import Protocol

from rltrain.config.algorithms import ALGORITHMS, UNUSED_BY_APG
from rltrain.config.names import method_name
from rltrain.config.schema import TASK_SECTIONS, Settings
from rltrain.runs import provenance
from rltrain.runs.folder import RunFolder, Summary
from rltrain.runs.provenance import git, versions
from rltrain.support.terminal import Terminal, command, number, say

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

    def keep_code(self, code: provenance.Sources, step: int) -> None:
        provenance.keep(self.folder, code, step)
        self.facts["code"] = provenance.hashes(self.folder)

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


class RunTerminal(Terminal):
    def __init__(self, preset: str = "") -> None:
        """`preset` describes where the run's settings come from."""
        super().__init__()
        self.preset, self.shown_evaluations = preset, 0

    def start(self, settings: Settings, summary: Summary) -> None:
        self.shown_evaluations = len(summary["eval_seconds"])
        self.next_line = time.monotonic() + 1
        name = method_name(asdict(settings))
        say(
            f"Training {name} on {settings.env.id} for {settings.steps:,} steps: "
            f"seed {settings.seed}, device {summary['device']}, precision {summary['precision']}, "
            f"backend {summary['backend']}"
        )
        if self.preset:
            say(f"  preset  {self.preset}")
        for group in ("algo", "env", "network", "hparams", "noise", "replay", "eval"):
            if (section := getattr(settings, group)) is None:
                continue
            values = asdict(section)
            if ALGORITHMS[settings.algo.name].unrolls:  # it has no replay and no critic
                values = {k: v for k, v in values.items() if f"{group}.{k}" not in UNUSED_BY_APG}
            if values.get("actor") and values.get("critic"):  # the built-in networks are not used
                values |= dict.fromkeys(("hidden", "activation", "layer_norm", "critic_layer_norm"))
            values |= {key: ",".join(values[key]) or None for key in TASK_SECTIONS if key in values}
            if shown := [f"{k}={v}" for k, v in values.items() if v not in (None, [], {})]:
                say(f"  {group:8}" + " ".join(shown))
        say(f"  folder  {summary['folder']}")

    def progress(self, summary: Summary) -> None:
        evaluations = len(summary["eval_seconds"])
        is_news, self.shown_evaluations = evaluations > self.shown_evaluations, evaluations
        self.show(summary["steps"], summary["target_steps"], progress_line(summary), is_news)


def progress_line(summary: Summary) -> str:
    steps, target, speed = summary["steps"], summary["target_steps"], summary["steps_per_second"]
    rate = f"{speed or summary.get('warmup_steps_per_second') or 0:,.0f} steps/s"
    parts = [f"{steps:,}/{target:,}", rate if speed else f"warm-up at {rate}"]
    if summary["eval_return"] is not None:
        parts.append(f"eval return {number(summary['eval_return'])}")
    elif summary["train_return"] is not None:
        parts.append(f"train return {number(summary['train_return'])}")
    if (left := summary.get("seconds_left")) is not None:
        parts.append(f"{timedelta(seconds=round(left))} left")
    return "  ".join(parts)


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
    if summary.get("action_gap") is not None:  # it had no environment
        against.append("env=module:Class")
    say(command("tensorboard", "--logdir", folder))
    say(
        f"  rltrain.evaluate({folder!r}, env=...)"
        if needs_python
        else command("rltrain", "eval", folder, *against)
    )
    say(command("rltrain", "export", folder))
    return 0

"""Tells how a run stands: in summary.json, and on a display such as the terminal."""

import math
import time
from datetime import timedelta
from typing import Protocol

from rltrain.config.algorithms import FOR_MUJOCO, PAPERS_STEPS
from rltrain.config.problems import BUILT_IN
from rltrain.config.schema import Settings
from rltrain.runs import header, provenance
from rltrain.runs.folder import RunFolder, Summary
from rltrain.runs.provenance import git, versions
from rltrain.support.errors import FailsTask
from rltrain.support.terminal import Terminal, command, number, say

SHOW_SECONDS = 0.25  # The display is refreshed this often, which looks live and costs little.
WRITE_SECONDS = 3.0  # summary.json is rewritten less often, since each write waits for the disk.
REPORT_SECONDS = 10.0  # A long evaluation reports this often, so that it does not seem to hang.
FAILS_TASK = "fails its task"  # A sweep shows this in place of "finished".
FORECAST_STEP = 1_000  # This many steps of warm-up show how fast the simulator is.
FORECAST = (
    "These {steps:,} steps will take about {minutes:,} minutes here. preset=auto is quicker: it "
    "makes 100,000\nsteps with smaller networks, and learns sooner."
)


class Display(Protocol):
    """Where a run's progress and messages go."""

    def start(self, settings: Settings, summary: Summary) -> None: ...
    def progress(self, summary: Summary) -> None: ...
    def say(self, message: str) -> None: ...
    def warn(self, message: str) -> None: ...
    def close(self) -> None: ...


class Status:
    """Makes the summary from the run's figures, such as its steps and its last return."""

    def __init__(self, folder: RunFolder, display: Display, hardware: dict[str, str]) -> None:
        self.folder = folder
        self.display = display
        earlier = folder.read_summary()
        self.changes: list[str] = earlier.get("changes", [])  # These were made on resuming.
        self.facts: Summary = hardware | {"versions": versions(), "git": git(earlier.get("git"))}
        # These are times of `time.monotonic`.
        self.next_show = 0.0
        self.next_write = 0.0
        self.next_report = 0.0

    def keep_code(self, code: provenance.Sources, step: int) -> None:
        """Copies the user's code into the folder, and notes its hashes."""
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

    def show(self, figures: Summary) -> None:
        """Shows the progress. The run calls this when `next_show` has come."""
        now = time.monotonic()
        self.next_show = now + SHOW_SECONDS
        self.display.progress(self.summary("running", figures))
        if now >= self.next_write:
            self.write("running", figures)


class RunTerminal(Terminal):
    """The `Display` of a run that has the terminal to itself."""

    def __init__(self, preset: str = "") -> None:
        """`preset` describes where the run's settings come from."""
        super().__init__()
        self.preset = preset
        self.shown_evaluations = 0
        self.owes_forecast = False

    def start(self, settings: Settings, summary: Summary) -> None:
        self.shown_evaluations = len(summary["eval_seconds"])
        self.next_line = math.inf
        self.owes_forecast = self.preset == FOR_MUJOCO and settings.steps >= PAPERS_STEPS
        for line in header.lines(settings, summary, self.preset):
            say(line)

    def progress(self, summary: Summary) -> None:
        if self.next_line == math.inf:  # The first step alone would give a wild estimate.
            self.next_line = time.monotonic() + 1
        if self.owes_forecast and summary["steps"] >= FORECAST_STEP and summary["seconds_left"]:
            self.owes_forecast = False
            minutes = math.ceil(summary["seconds_left"] / 60)
            self.say(FORECAST.format(steps=summary["target_steps"], minutes=minutes))
        evaluations = len(summary["eval_seconds"])
        is_news = evaluations > self.shown_evaluations
        self.shown_evaluations = evaluations
        self.show(summary["steps"], summary["target_steps"], progress_line(summary), is_news)


class QuietTerminal(Terminal):
    """A `Display` that shows nothing but warnings."""

    def start(self, settings: Settings, summary: Summary) -> None:
        """The header is left out."""

    def progress(self, summary: Summary) -> None:
        """Progress is left out."""

    def say(self, message: str) -> None:
        """Messages are left out."""


def progress_line(summary: Summary) -> str:
    parts = [f"{summary['steps']:,}/{summary['target_steps']:,}"]
    if summary["steps_per_second"]:
        parts.append(f"{summary['steps_per_second']:,.0f} steps/s")
    else:
        parts.append(f"warm-up at {summary.get('warmup_steps_per_second') or 0:,.0f} steps/s")
    if summary["eval_return"] is not None:
        parts.append(f"eval return {number(summary['eval_return'])}")
    elif summary["train_return"] is not None:
        parts.append(f"train return {number(summary['train_return'])}")
    if summary.get("seconds_left") is not None:
        parts.append(f"{timedelta(seconds=round(summary['seconds_left']))} left")
    return "  ".join(parts)


def conclude(summary: Summary, needs_python: bool = False) -> int:
    """Prints the score and what to run next, and returns the exit code.

    A run `needs_python` if its environment was an object that the commands cannot import.
    """
    folder = summary["folder"]
    if summary["status"] == "stopped":
        say(f"Stopped and saved at step {summary['steps']:,}. To resume:")
        if needs_python:
            say(f"  repeat the call, with the same arguments and the override {'out=' + folder!r}")
        else:
            say(command("rltrain", "resume", folder))
        return 128 + summary["signal"]
    baseline = summary.get("baseline")
    verdict = summary.get("verdict")
    findings = [verdict["text"]] if verdict else []
    # A task's verdict has weighed its built-in controllers already, and on more episodes.
    if baseline and not (verdict and baseline["name"] in BUILT_IN):
        findings.append(baseline["verdict"])
    say(("\n" if findings else " ").join([f"{_final_line(summary)}.", *findings, "Next:"]))
    eval_options = [f"baseline={baseline['name']}", "trace=true"] if baseline else []
    if summary.get("action_gap") is not None:  # The run had no environment.
        eval_options.append("env=module:Class")
    say(command("tensorboard", "--logdir", folder))
    if needs_python:
        say(f"  rltrain.evaluate({folder!r}, env=...)")
    else:
        say(command("rltrain", "eval", folder, *eval_options))
    if fails_task(summary):
        return FailsTask.exit_code
    export_options = []
    if verdict:  # A task's controller is bound for a board, and may be one of the built-in ones.
        export_options = [f"to={folder}/controller.c"]
        export_options += [f"policy={name}" for name in BUILT_IN if name == verdict.get("use")]
    say(command("rltrain", "export", folder, *export_options))
    return 0


def fails_task(summary: Summary) -> bool:
    """Tells whether the run has finished with a controller that does not pass its task."""
    verdict = summary.get("verdict")
    return summary.get("status") == "finished" and bool(verdict and not verdict["passes"])


def _final_line(summary: Summary) -> str:
    line = f"Finished at step {summary['steps']:,}"
    if summary.get("stopped_by"):
        line += f", where {summary['stopped_by']} stopped it"
    elif summary["steps"] < summary["target_steps"]:
        line += ", having reached stop_at_return"
    if summary["eval_return"] is not None:
        latest = number(summary["eval_return"])
        best = number(summary["best_eval_return"])
        line += f": evaluation return {latest} (best {best})"
    if summary.get("action_gap") is not None:
        line += (
            f": no evaluation, and a gap of {number(summary['action_gap'])} to the logged actions"
        )
    if summary["steps_per_second"]:
        line += f", {summary['steps_per_second']:,.0f} steps/s"
    skipped = summary.get("skipped_episodes", 0) + summary.get("skipped_evaluation_episodes", 0)
    if skipped:
        line += f", with {skipped:,} failed episodes skipped"
    return line

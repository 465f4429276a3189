"""Follows a sweep on the terminal, and passes on a request to stop."""

import re
import subprocess
from contextlib import closing, suppress
from pathlib import Path

from rltrain.runs.folder import RunFolder
from rltrain.support.signals import StopRequest
from rltrain.support.terminal import Terminal, say, show_table
from rltrain.support.text import number
from rltrain.sweep.mailbox import Mailbox

Outcomes = dict[str, list[str]]  # each run's status and error


def watch(
    driver: subprocess.Popen[str], mailbox: Mailbox, out: Path, total: int, stop: StopRequest
) -> Outcomes:
    ended: Outcomes = {}
    warned: set[str] = set()
    told = False
    with closing(Terminal()) as terminal:
        while True:
            with suppress(subprocess.TimeoutExpired):
                driver.wait(0.25)
            is_over = driver.returncode is not None
            if stop() and not told:
                told = True
                mailbox.stop.touch()
                say("Stopping: the live runs are being saved, and no more will start.")
            news = mailbox.read(apart_from=set(ended))
            for name, (status, error) in news.items():
                for message in mailbox.warnings(name):
                    if (kind := _kind(message, out.absolute() / name)) not in warned:
                        warned.add(kind)
                        terminal.warn(f"{name}: {message}")
                if status != "running":
                    ended[name] = [status, error]
                    say(f"[{len(ended)}/{total}] {_ending(RunFolder(out / name), status, error)}")
            live = {name: _share(RunFolder(out / name)) for name in news if name not in ended}
            if is_over:
                return ended | {name: ["unknown", ""] for name in live}  # the driver has died
            shown = [f"{name} {share:.0%}" for name, share in list(live.items())[:3]]
            line = f"{len(ended)}/{total} done, {len(live)} running  {'  '.join(shown)}"
            terminal.show(len(ended) + sum(live.values()), total, line)


def _kind(warning: str, folder: Path) -> str:
    """The same for runs whose warnings differ only in their folders and figures."""
    return re.sub(r"(?<![\w\[])-?\d[\d,.]*(e[-+]?\d+)?", "", warning.replace(str(folder), ""))


def _share(folder: RunFolder) -> float:
    summary = folder.read_summary()
    return min(summary.get("steps", 0) / summary.get("target_steps", 1), 1)


def _ending(folder: RunFolder, status: str, error: str) -> str:
    if status == "failed":
        return f"{folder.path.name} failed: {error}\n  Its log is {folder.log}"
    score = folder.read_summary().get("eval_return")
    return f"{folder.path.name} {status}" + ("" if score is None else f", return {number(score)}")


def show_statuses(out: Path, statuses: dict[str, str]) -> None:
    rows = []
    for name, status in statuses.items():
        summary = RunFolder(out / name).read_summary()
        score = summary.get("eval_return")
        steps = f"{summary.get('steps', 0):,}"
        rows.append([name, status, steps, "" if score is None else number(score)])
    show_table(["Run", "Status", "Steps", "Return"], rows)

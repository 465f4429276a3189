"""A study's trials as they lie in its folder: a run for each seed."""

import re
from collections import defaultdict
from pathlib import Path
from statistics import mean

from rltrain.runs import evaluations
from rltrain.runs.folder import RunFolder

LAST_EVALUATIONS = 3
Trial = list[RunFolder]


def run_name(trial: int, seed: int | None) -> str:
    """The seed is named only where a trial has several."""
    return f"trial-{trial:03d}" + ("" if seed is None else f"_seed-{seed}")


def trials(out: Path) -> dict[int, Trial]:
    found = defaultdict(list)
    for path in sorted(out.glob("trial-*")):
        if match := re.fullmatch(r"trial-(\d+)(_seed-\d+)?", path.name):
            found[int(match[1])].append(RunFolder(path))
    return dict(sorted(found.items()))


def status(run: RunFolder) -> str:
    return run.read_summary().get("status", "failed" if run.log.exists() else "not started")


def outcome(trial: Trial, seeds: int) -> str | None:
    """ "finished", "failed" or "pruned"; None while there is more to run."""
    statuses = [status(run) for run in trial]
    if statuses.count("finished") == seeds:
        return "finished"
    return next((ending for ending in ("pruned", "failed") if ending in statuses), None)


def curve(trial: Trial) -> dict[int, float]:
    """The mean return at each step at which all of its runs have been evaluated."""
    runs = [dict(row[:2] for row in evaluations.read(run.evaluations)) for run in trial]
    return {s: mean(run[s] for run in runs) for s in runs[0] if all(s in run for run in runs)}


def objective(trial: Trial) -> float:
    tails = (evaluations.read(run.evaluations)[-LAST_EVALUATIONS:] for run in trial)
    return mean(mean(row.return_mean for row in tail) for tail in tails)

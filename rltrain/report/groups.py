"""Finds runs, and groups them by environment and by everything but the seed, code included.

Tells apart runs that were made with different versions of the user's source files.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit

from rltrain.config.names import method_name
from rltrain.config.parse import parse
from rltrain.config.schema import Settings
from rltrain.config.stored import OPERATIONAL, dotted, experiment, scoring
from rltrain.report import names
from rltrain.runs import evaluations, tensorboard
from rltrain.runs import scores as fresh_scores
from rltrain.runs.evaluations import Evaluation
from rltrain.runs.folder import RunFolder, Summary, folders_under
from rltrain.support.errors import BadInput

Code = dict[str, str] | None  # the sha256 of each module's file; None if the run has not noted it


def edited_modules(codes: Iterable[Code]) -> set[str]:
    """Those of which these runs have used more than one version."""
    versions = defaultdict(set)
    for code in codes:
        for module, checksum in (code or {}).items():
            versions[module].add(checksum)
    return {module for module, checksums in versions.items() if len(checksums) > 1}


def version(code: Code, namesakes: Iterable[Code], edited: set[str]) -> str:
    """Such as motor@1a2b3c4d, or nothing if the run uses none of the `edited` modules.

    `namesakes` are the runs with the same settings, which show what an unknown run has used.
    """
    if code is None:
        return "unknown" if any(edited.intersection(other or {}) for other in namesakes) else ""
    return ",".join(f"{module}@{code[module][:8]}" for module in sorted(edited.intersection(code)))


Config = dict[str, Any]
RETURN = "eval/return"


class Curve(NamedTuple):
    seed: int
    steps: np.ndarray
    time: np.ndarray  # in seconds
    values: np.ndarray  # of the metric
    fresh: float | None = None  # the final policy's score on episodes of its own
    shared_error: float = 0.0  # half the 95% interval of a score on episodes that all seeds share


class LeftOut(NamedTuple):
    path: Path
    status: str
    reason: str


class Run(NamedTuple):
    folder: RunFolder
    config: Config  # without the seed
    seed: int
    summary: Summary
    code: Code


@dataclass
class Group:
    config: Config  # dotted, without the seed
    curves: list[Curve] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)
    method: str = ""
    label: str = ""
    at: int | None = None  # the step that is scored, if not the last
    is_fresh: bool = False  # whether the scores are those of `rltrain eval SWEEP`
    with_skips: int = 0  # runs whose evaluations skipped episodes that failed
    codes: list[Code] = field(default_factory=list)  # of the runs that have a curve
    baselines: dict[str, float] = field(default_factory=dict)

    @property
    def scores(self) -> np.ndarray:
        return np.array([self.score(curve) for curve in self.curves])

    def score(self, curve: Curve) -> float:
        if self.is_fresh and curve.fresh is not None:
            return curve.fresh
        return float(np.interp(self.at or np.inf, curve.steps, curve.values))

    @property
    def shared_error(self) -> float:
        return 0.0 if self.is_fresh else float(np.mean([c.shared_error for c in self.curves]))


def collect(
    folders: Sequence[Path], metric: str = RETURN, at: int | None = None
) -> tuple[dict[str, list[Group]], list[LeftOut]]:
    """The groups of each environment, and every run that counts in none."""
    groups: dict[str, Group] = {}
    runs: list[Run] = []
    unreadable: list[LeftOut] = []
    for folder in (RunFolder(path) for _, path in folders_under(folders)):
        if folder.holds_run() or folder.log.exists():
            with _noting_faults(folder, unreadable):
                runs.append(_read(folder))
    tags: set[str] = set()  # those that the runs have logged, if the metric is not the return
    for run, config in zip(runs, _with_versions(runs), strict=True):
        with _noting_faults(run.folder, unreadable):
            kept = {k: v for k, v in dotted(config).items() if k not in OPERATIONAL}
            group = groups.get(experiment(config)) or Group(kept, method=method_name(config), at=at)
            _add(group, run, metric, tags)
            groups[experiment(config)] = group
    if tags and metric not in tags:
        listed = ", ".join(sorted(tags))
        raise BadInput(f"No run has logged {metric}. Set metric= to one of: {listed}.")
    by_task: dict[str, list[Group]] = defaultdict(list)
    for group in groups.values():
        by_task[experiment(scoring(group.config))].append(group)
    tasks = [scoring(members[0].config) for members in by_task.values()]
    environments: dict[str, list[Group]] = {}
    for task, members in zip(tasks, by_task.values(), strict=True):
        namesakes = [other for other in tasks if other["env.id"] == task["env.id"]]
        name = f"{task['env.id']} {names.label(task, names.varying(namesakes))}".strip()
        environments[names.unused(name, environments)] = members
        labels = names.names([g.config for g in members], [g.method for g in members])
        # Scores of the two kinds are never ranked together.
        scores = [curve.fresh for group in members for curve in group.curves]
        is_fresh = bool(scores) and None not in scores and not at
        for group, label in zip(members, labels, strict=True):
            group.label, group.is_fresh = label, is_fresh
    left_out = [run for group in groups.values() for run in group.left_out]
    return dict(sorted(environments.items())), left_out + unreadable


@contextmanager
def _noting_faults(folder: RunFolder, unreadable: list[LeftOut]) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        unreadable.append(LeftOut(folder.path, "unreadable", str(error)))
    except (KeyError, TypeError):
        unreadable.append(LeftOut(folder.path, "unreadable", "Its summary.json lacks entries."))


def _read(folder: RunFolder) -> Run:
    if not folder.config.exists():
        raise BadInput(f"It never started; see {folder.log.name}.")
    config, summary = folder.read_config(), folder.read_summary()
    seed = parse(Settings, config).seed
    del config["seed"]
    if changes := summary.get("changes"):
        config["changed"] = "; ".join(changes)  # it is not a run of its last settings
    noted = summary.get("code")
    code = {module: str(noted[module]) for module in noted} if isinstance(noted, dict) else None
    return Run(folder, config, seed, summary, code)


def _with_versions(runs: Sequence[Run]) -> Iterator[Config]:
    """Each run's config, with `code` added if its environment's runs differ in a module it uses."""
    by_task, by_settings = defaultdict(list), defaultdict(list)
    for run in runs:
        by_task[experiment(scoring(run.config))].append(run.code)
        by_settings[experiment(run.config)].append(run.code)
    edited = {task: edited_modules(codes) for task, codes in by_task.items()}
    for run in runs:
        namesakes = by_settings[experiment(run.config)]
        name = version(run.code, namesakes, edited[experiment(scoring(run.config))])
        yield run.config | {"code": name} if name else run.config


def _add(group: Group, run: Run, metric: str, tags: set[str]) -> None:
    folder, _, seed, summary, code = run
    rows = evaluations.read(folder.evaluations)
    points = [(row.step, row.return_mean) for row in rows]
    if metric != RETURN:
        logged = tensorboard.read(folder)
        tags.update(logged)
        points = logged.get(metric, [])
    if summary.get("status") == "failed":
        fault = ("failed", summary["error"])
    elif summary.get("status") == "pruned":
        fault = ("pruned", f"Its study gave it up at step {summary['steps']:,}.")
    elif summary.get("status") != "finished":
        fault = ("unfinished", f"It is at step {summary.get('steps', 0):,}.")
    elif not points and metric == RETURN:
        fault = ("unscored", "It was never evaluated. metric= compares runs by another curve.")
    elif not points:
        fault = ("unscored", f"It has not logged {metric}.")
    elif group.at and not points[0][0] <= group.at <= points[-1][0]:
        fault = ("unscored", f"Its curve runs from step {points[0][0]:,} to {points[-1][0]:,}.")
    elif any(curve.seed == seed for curve in group.curves):
        fault = ("duplicate", f"Another run has the same settings and seed {seed}.")
    elif len(rows) != len(summary["eval_seconds"]):
        fault = ("unreadable", "Its eval.csv and summary.json disagree.")
    else:
        group.with_skips += bool(summary.get("skipped_evaluation_episodes"))
        if metric == RETURN and (baseline := summary.get("baseline")):
            group.baselines[baseline["name"]] = baseline["return"]
        group.codes.append(code)
        steps, values = np.array(points).T
        curve = Curve(seed, steps, _time_at(steps, rows, summary), values)
        if metric == RETURN:
            returns = fresh_scores.read(folder)
            error = _shared_error(rows, group.at, run.config["eval"]["episodes"])
            curve = curve._replace(fresh=fmean(returns) if returns else None, shared_error=error)
        return group.curves.append(curve)
    group.left_out.append(LeftOut(folder.path, *fault))


def _shared_error(rows: list[Evaluation], at: int | None, episodes: int) -> float:
    """Every seed is evaluated from the same few starts, so more seeds do not average this out."""
    if episodes < 2:
        return 0.0
    spread = np.interp(at or np.inf, [row.step for row in rows], [row.return_std for row in rows])
    return float(stdtrit(episodes - 1, 0.975) * spread / np.sqrt(episodes - 1))


def _time_at(steps: np.ndarray, rows: list[Evaluation], summary: Summary) -> np.ndarray:
    """The run's clock, which stands still between resumes, is noted at each evaluation."""
    known = {0: 0.0, summary["steps"]: summary.get("seconds", 0.0)}
    known |= zip((row.step for row in rows), summary["eval_seconds"], strict=True)
    return np.interp(steps, sorted(known), [known[step] for step in sorted(known)])

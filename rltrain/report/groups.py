"""Finds runs, and groups those that differ only in their seeds.

Runs that used different versions of the user's source files fall into different groups. Every run
either counts in a group, or is listed as left out with the reason.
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

from rltrain.config.parse import parse, parse_value
from rltrain.config.schema import Eval, Settings
from rltrain.config.stored import OPERATIONAL, dotted, experiment, scoring
from rltrain.report import names
from rltrain.report.statistics import Estimate, iqm, widened
from rltrain.runs import evaluations, tensorboard
from rltrain.runs import scores as fresh_scores
from rltrain.runs.evaluations import Evaluation
from rltrain.runs.folder import RunFolder, Summary, folders_under
from rltrain.runs.status import fails_task
from rltrain.support.errors import BadInput

RETURN = "eval/return"

Config = dict[str, Any]
Code = dict[str, str] | None  # It has the sha256 of each of the user's modules, if a run noted it.


class Curve(NamedTuple):
    """The metric over one run."""

    seed: int
    steps: np.ndarray
    time: np.ndarray  # The wall time is in seconds.
    values: np.ndarray
    fresh: float | None = None  # This is the final policy's score on episodes of its own.
    # The episodes that all seeds share add this half of a 95% interval to each value.
    shared_errors: np.ndarray | None = None

    @property
    def errors(self) -> np.ndarray:
        return np.zeros(len(self.values)) if self.shared_errors is None else self.shared_errors


class LeftOut(NamedTuple):
    """A run that counts in no score."""

    path: Path
    status: str
    reason: str


class Run(NamedTuple):
    """What a run's folder says about how the run was made."""

    folder: RunFolder
    config: Config  # It lacks the seed.
    seed: int
    summary: Summary
    code: Code


@dataclass
class Group:
    """The runs of one setting, which differ only in their seeds."""

    config: Config  # The keys are dotted. It is empty for runs of Stable-Baselines3.
    curves: list[Curve] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)
    method: str = ""
    label: str = ""
    at: int | None = None  # This step is scored, and None stands for the last.
    is_fresh: bool = False  # The scores are those of `rltrain eval SWEEP`.
    with_skips: int = 0  # This many runs skipped evaluation episodes that failed.
    failing: int = 0  # This many runs have a controller that fails its task.
    extended: int = 0  # This many runs were given more steps after their rates had begun to fall.
    codes: list[Code] = field(default_factory=list)  # Each run with a curve has an entry.
    baselines: dict[str, float] = field(default_factory=dict)

    @property
    def scores(self) -> np.ndarray:
        return np.array([self.score(curve) for curve in self.curves])

    def score(self, curve: Curve) -> float:
        if self.is_fresh and curve.fresh is not None:
            return curve.fresh
        return float(np.interp(self.at or np.inf, curve.steps, curve.values))

    @property
    def estimate(self) -> Estimate:
        """The score that tables give, with its interval."""
        return widened(iqm(self.scores), self.shared_error)

    @property
    def shared_error(self) -> float:
        if self.is_fresh:
            return 0.0
        return fmean(
            np.interp(self.at or np.inf, curve.steps, curve.errors) for curve in self.curves
        )


def collect(
    folders: Sequence[Path], metric: str = RETURN, at: int | None = None
) -> tuple[dict[str, list[Group]], list[LeftOut]]:
    """Returns the groups of each environment, and every run that counts in none."""
    groups: dict[str, Group] = {}
    runs: list[Run] = []
    unreadable: list[LeftOut] = []
    for folder in (RunFolder(path) for _, path in folders_under(folders)):
        if folder.holds_run() or folder.log.exists():
            with _noting_faults(folder, unreadable):
                runs.append(_read(folder))
    _drop_names_of_single_runs(runs)
    _count_early_ends_as_extended(runs)
    tags: set[str] = set()  # The runs have logged these. The return needs no such check.
    for run, config in zip(runs, _with_versions(runs), strict=True):
        with _noting_faults(run.folder, unreadable):
            kept = {k: v for k, v in dotted(config).items() if k not in OPERATIONAL}
            group = groups.get(experiment(config)) or Group(
                kept, method=names.method(config), at=at
            )
            _add(group, run, metric, tags)
            groups[experiment(config)] = group
    if tags and metric not in tags:
        listed = ", ".join(sorted(tags))
        raise BadInput(f"No run has logged {metric}. Set metric= to one of: {listed}.")
    left_out = [run for group in groups.values() for run in group.left_out]
    return _by_environment(groups.values()), left_out + unreadable


def _by_environment(groups: Iterable[Group]) -> dict[str, list[Group]]:
    """Puts together the groups that were scored in the same way, and labels them."""
    by_scoring: dict[str, list[Group]] = defaultdict(list)
    for group in groups:
        by_scoring[experiment(scoring(group.config))].append(group)
    scorings = [scoring(rivals[0].config) for rivals in by_scoring.values()]
    environments: dict[str, list[Group]] = {}
    for keys, rivals in zip(scorings, by_scoring.values(), strict=True):
        namesakes = [other for other in scorings if other["env.id"] == keys["env.id"]]
        name = f"{keys['env.id']} {names.label(keys, names.varying(namesakes))}".strip()
        environments[names.unused(name, environments)] = rivals
        labels = names.names([g.config for g in rivals], [g.method for g in rivals])
        # Fresh scores are never ranked against those of training, so every run must have one.
        fresh = [curve.fresh for group in rivals for curve in group.curves]
        for group, label in zip(rivals, labels, strict=True):
            group.label = label
            group.is_fresh = bool(fresh) and None not in fresh and not group.at
    return dict(sorted(environments.items()))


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
    config = folder.read_config()
    summary = folder.read_summary()
    seed = parse(Settings, config).seed
    del config["seed"]
    # A run that changed on resuming is no run of its last settings, unless it only went on longer.
    changes = [change for change in summary.get("changes", ()) if not _is_extension(change)]
    if changes:
        config["changed"] = "; ".join(changes)
    noted = summary.get("code")
    code = {module: str(noted[module]) for module in noted} if isinstance(noted, dict) else None
    return Run(folder, config, seed, summary, code)


def _is_extension(change: str) -> bool:
    return change.startswith("steps: ")


def _drop_names_of_single_runs(runs: Sequence[Run]) -> None:
    """Drops each of the user's own keys that no two seeds share, such as name=${algo}_${seed}."""
    by_settings = defaultdict(list)
    for run in runs:
        run.config["own"] = dotted(run.config["own"])
        by_settings[experiment(run.config | {"own": None})].append(run)
    for alike in by_settings.values():
        if len({run.seed for run in alike}) == 1:
            continue
        for key in set.intersection(*(set(run.config["own"]) for run in alike)):
            pairs = {(repr(run.config["own"][key]), run.seed) for run in alike}
            if len(dict(pairs)) == len(pairs):
                for run in alike:
                    del run.config["own"][key]


def _count_early_ends_as_extended(runs: Sequence[Run]) -> None:
    """Gives a run that reached stop_at_return the `steps` to which its other seeds were raised."""
    by_settings = defaultdict(list)
    for run in runs:
        by_settings[experiment(run.config | {"steps": None})].append(run)
    for alike in by_settings.values():
        longest = max(run.config["steps"] for run in alike)
        seeds = {run.seed for run in alike if run.config["steps"] == longest}
        for run in alike:
            has_goal = run.config["stop_at_return"] is not None or run.config["callbacks"]
            ended_early = run.summary.get("steps", np.inf) < run.config["steps"]
            if has_goal and ended_early and run.seed not in seeds:
                run.config["steps"] = longest


def _with_versions(runs: Sequence[Run]) -> Iterator[Config]:
    """Yields each run's config, with a `code` key if the run uses a module that was edited."""
    by_scoring = defaultdict(list)
    by_settings = defaultdict(list)
    for run in runs:
        by_scoring[experiment(scoring(run.config))].append(run.code)
        by_settings[experiment(run.config)].append(run.code)
    edited = {key: _edited_modules(codes) for key, codes in by_scoring.items()}
    for run in runs:
        same_settings = by_settings[experiment(run.config)]
        version = _version(run.code, same_settings, edited[experiment(scoring(run.config))])
        yield (run.config | {"code": version}) if version else run.config


def _edited_modules(codes: Iterable[Code]) -> set[str]:
    """Returns the modules of which these runs have used more than one version."""
    versions = defaultdict(set)
    for code in codes:
        for module, checksum in (code or {}).items():
            versions[module].add(checksum)
    return {module for module, checksums in versions.items() if len(checksums) > 1}


def _version(code: Code, same_settings: Iterable[Code], edited: set[str]) -> str:
    """Returns text such as motor@1a2b3c4d, or "" if the run uses none of the `edited` modules.

    A run that has not noted its code is taken to use the modules of runs with the same settings.
    """
    if code is None:
        return "unknown" if any(edited.intersection(other or {}) for other in same_settings) else ""
    return ",".join(f"{module}@{code[module][:8]}" for module in sorted(edited.intersection(code)))


def _add(group: Group, run: Run, metric: str, tags: set[str]) -> None:
    """Adds a run to its group's curves, or to the runs that the group leaves out."""
    rows = evaluations.read(run.folder.evaluations)
    points = [(row.step, row.return_mean) for row in rows]
    if metric != RETURN:
        logged = tensorboard.read(run.folder)
        tags.update(logged)
        points = logged.get(metric, [])
    fault = _fault(group, run, metric, [step for step, _ in points], len(rows))
    if fault:
        status, reason = fault
        group.left_out.append(LeftOut(run.folder.path, status, reason))
        return
    group.with_skips += bool(run.summary.get("skipped_evaluation_episodes"))
    group.failing += fails_task(run.summary)
    group.extended += any(map(_is_extension, run.summary.get("changes", ())))
    group.codes.append(run.code)
    steps, values = np.array(points).T
    curve = Curve(run.seed, steps, _time_at(steps, rows, run.summary), values)
    if metric == RETURN:
        baseline = run.summary.get("baseline")
        if baseline:
            group.baselines[baseline["name"]] = baseline["return"]
        returns = fresh_scores.read(run.folder)
        errors = _shared_errors(rows, parse_value(Eval, run.config["eval"], "eval"))
        curve = curve._replace(fresh=fmean(returns) if returns else None, shared_errors=errors)
    group.curves.append(curve)


def _fault(
    group: Group, run: Run, metric: str, steps: list[int], evaluation_count: int
) -> tuple[str, str] | None:
    """Returns a status and a reason if the run cannot count. `steps` are those of its curve."""
    summary = run.summary
    if summary.get("status") == "failed":
        return "failed", summary["error"]
    if summary.get("status") == "pruned":
        return "pruned", f"Its study pruned it at step {summary['steps']:,}."
    if summary.get("status") != "finished":
        return "unfinished", f"It is at step {summary.get('steps', 0):,}."
    if not steps and metric == RETURN:
        return "unscored", "It was never evaluated. metric= compares runs by another curve."
    if not steps:
        return "unscored", f"It has not logged {metric}."
    if group.at and not steps[0] <= group.at <= steps[-1]:
        return "unscored", f"Its curve runs from step {steps[0]:,} to {steps[-1]:,}."
    if any(curve.seed == run.seed for curve in group.curves):
        return "duplicate", f"Another run has the same settings and seed {run.seed}."
    if evaluation_count != len(summary["eval_seconds"]):
        return "unreadable", "Its eval.csv and summary.json disagree."
    return None


def _shared_errors(rows: list[Evaluation], settings: Eval) -> np.ndarray | None:
    """Returns half of Student's 95% interval for the mean return of each evaluation.

    Every seed is evaluated from the same few starts, so more seeds do not average this error out.
    """
    if settings.episodes < 2:
        return None
    interim = [settings.interim_episodes(row.length_mean) for row in rows[:-1]]
    episodes = np.array([*interim, settings.episodes])
    deviations = np.array([row.return_std for row in rows])
    return stdtrit(episodes - 1, 0.975) * deviations / np.sqrt(episodes - 1)


def _time_at(steps: np.ndarray, rows: list[Evaluation], summary: Summary) -> np.ndarray:
    """Interpolates the run's clock, which is noted at each evaluation and pauses with the run."""
    known = {0: 0.0, summary["steps"]: summary.get("seconds", 0.0)}
    known |= zip((row.step for row in rows), summary["eval_seconds"], strict=True)
    return np.interp(steps, sorted(known), [known[step] for step in sorted(known)])

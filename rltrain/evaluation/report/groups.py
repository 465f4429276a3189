"""Finds runs, and groups them by environment and by everything but the seed, code included."""

import os
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rltrain.config.compare import OPERATIONAL, dotted, experiment, scoring
from rltrain.config.parse import parse
from rltrain.config.schema import Settings
from rltrain.evaluation.report.versions import Code, edited_modules, version
from rltrain.runs import evaluations
from rltrain.runs.evaluations import Evaluation
from rltrain.runs.folder import RunFolder, Summary
from rltrain.runs.sinks import board
from rltrain.support.errors import BadInput

Config = dict[str, Any]
RETURN = "eval/return"
FOLLOW_INIT_FROM = (  # if they are "auto"
    *("hparams.actor_lr", "hparams.critic_lr", "hparams.critic_warmup", "hparams.cloning"),
    *("noise.sigma", "network.normalize_obs"),
)


class Curve(NamedTuple):
    seed: int
    steps: np.ndarray
    time: np.ndarray  # in seconds
    values: np.ndarray  # of the metric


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
    label: str = ""
    with_skips: int = 0  # runs whose evaluations skipped episodes that failed
    codes: list[Code] = field(default_factory=list)  # of the runs that have a curve
    baselines: dict[str, float] = field(default_factory=dict)

    @property
    def scores(self) -> np.ndarray:
        return np.array([curve.values[-1] for curve in self.curves])


def collect(
    folders: Sequence[Path], metric: str = RETURN
) -> tuple[dict[str, list[Group]], list[LeftOut]]:
    """The groups of each environment, and every run that counts in none."""
    groups: dict[str, Group] = {}
    runs: list[Run] = []
    unreadable: list[LeftOut] = []
    for folder in _find(folders):
        with _noting_faults(folder, unreadable):
            runs.append(_read(folder))
    tags: set[str] = set()  # those that the runs have logged, if the metric is not the return
    for run, config in zip(runs, _with_versions(runs), strict=True):
        with _noting_faults(run.folder, unreadable):
            kept = {k: v for k, v in dotted(config).items() if k not in OPERATIONAL}
            group = groups.get(experiment(config)) or Group(kept)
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
        name = f"{task['env.id']} {_label(task, varying(namesakes))}".strip()
        environments[_unused(name, environments)] = members
        keys = _telling([group.config for group in members])
        for group in members:
            label = _label(group.config, keys) or group.config["algo.name"]
            group.label = _unused(label, [other.label for other in members])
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


def _unused(label: str, taken: Container[str]) -> str:
    """Different values can read alike, as 1 and "1" do."""
    labels = (label if n == 1 else f"{label} ({n})" for n in count(1))
    return next(label for label in labels if label not in taken)


def _find(folders: Sequence[Path]) -> Iterator[RunFolder]:
    seen = set()
    for top in folders:
        if not top.is_dir():
            raise BadInput(f"{top} is not a folder. Give the folders that hold the runs.")
        for path, inside, _ in os.walk(top, followlinks=True):
            folder = RunFolder(Path(path))
            is_new = folder.path.resolve() not in seen
            seen.add(folder.path.resolve())
            inside[:] = sorted(name for name in inside if is_new and not name.startswith("."))
            if is_new and (folder.holds_run() or folder.log.exists()):
                yield folder


def _add(group: Group, run: Run, metric: str, tags: set[str]) -> None:
    folder, _, seed, summary, code = run
    rows = evaluations.read(folder.evaluations)
    points = [(row.step, row.return_mean) for row in rows]
    if metric != RETURN:
        logged = board.read(folder)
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
        return group.curves.append(Curve(seed, steps, _time_at(steps, rows, summary), values))
    group.left_out.append(LeftOut(folder.path, *fault))


def _time_at(steps: np.ndarray, rows: list[Evaluation], summary: Summary) -> np.ndarray:
    """The run's clock, which stands still between resumes, is noted at each evaluation."""
    known = {0: 0.0, summary["steps"]: summary.get("seconds", 0.0)}
    known |= zip((row.step for row in rows), summary["eval_seconds"], strict=True)
    return np.interp(steps, sorted(known), [known[step] for step in sorted(known)])


def varying(configs: Sequence[Config]) -> list[str]:
    keys = dict.fromkeys(key for config in configs for key in config)
    return [key for key in keys if len({repr(config.get(key, ...)) for config in configs}) > 1]


def _telling(configs: Sequence[Config]) -> list[str]:
    """The keys that vary, less those that follow from a name: noise=ou implies its sigma."""
    keys = varying(configs)

    def follows(key: str) -> bool:
        name = f"{key.partition('.')[0]}.name"
        if key in FOLLOW_INIT_FROM and "init_from" in keys:
            name = "init_from"
        pairs = {(config.get(name), repr(config.get(key, ...))) for config in configs}
        return key != name and name in keys and len(pairs) == len(dict(pairs))

    return sorted((key for key in keys if not follows(key)), key=lambda k: not k.endswith(".name"))


def _label(config: Config, keys: Sequence[str]) -> str:
    def short(key: str) -> str:
        if key == "algo._target_":
            return "agent"
        if key.count(".") == 1 and key.endswith(".name"):
            return key.removesuffix(".name")
        return key.removeprefix("hparams.").removeprefix("env.kwargs.").removeprefix("algo.kwargs.")

    shown = [key for key in keys if key in config and (config[key] or key != "algo._target_")]
    return " ".join(f"{short(key)}={config[key]}" for key in shown)

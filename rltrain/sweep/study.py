"""The command's side of a study: checks the search before it starts, and names the winner.

A study's trials as they lie in its folder: a run for each seed.

The values that a search may draw for each key.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from hydra.core.override_parser.types import Transformer
from omegaconf import DictConfig

from rltrain.config import overrides
from rltrain.config.checks import continuation, validate
from rltrain.config.compose import Composer
from rltrain.config.interpolation import resolve
from rltrain.config.parse import parse_value
from rltrain.config.schema import Count
from rltrain.config.stored import differences, dotted, scoring
from rltrain.runs import evaluations
from rltrain.runs.folder import RunFolder
from rltrain.support.errors import BadInput, missing_extra
from rltrain.support.terminal import command, number, say, warn
from rltrain.sweep.plan import MOST_RUNS, TUNE, check_sources, preset_of


class Dimension(NamedTuple):
    key: str  # as an override starts
    values: list[Any]  # all the choices, or the lowest and the highest number
    is_choice: bool = False
    step: float | None = None
    log: bool = False

    def override(self, value: Any) -> str:
        return f"{self.key}={value}"

    def distribution(self, is_whole: bool) -> Any:
        from optuna import distributions

        if self.is_choice:
            return distributions.CategoricalDistribution(self.values)
        low, high = self.values
        if is_whole:
            return distributions.IntDistribution(int(low), int(high), self.log, int(self.step or 1))
        return distributions.FloatDistribution(low, high, self.log, self.step)


def dimension(argument: str) -> Dimension:
    override = overrides.read(argument)
    sweep: Any = override.value()
    key, shown = override.get_key_element(), argument.lstrip("+")
    if override.is_interval_sweep():
        log = "log" in sweep.tags
        if sweep.start > sweep.end or (log and sweep.start <= 0):
            raise BadInput(f"{shown} must run from low to high, and above 0 with tag(log).")
        return Dimension(key, [sweep.start, sweep.end], log=log)
    if not (size := overrides.count_values(override)):
        raise BadInput(f"{shown} is empty. Widen it.")
    if override.is_range_sweep() and not (sweep.shuffle and size <= MOST_RUNS):
        ends = sweep.start, sweep.start + (size - 1) * sweep.step  # a range leaves out its stop
        return Dimension(key, sorted(round(end, 12) for end in ends), step=abs(sweep.step))
    return Dimension(key, list(override.sweep_iterator(Transformer.encode)), is_choice=True)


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


def trial_status(run: RunFolder) -> str:
    return run.read_summary().get("status", "failed" if run.log.exists() else "not started")


def outcome(trial: Trial, seeds: int) -> str | None:
    """ "finished", "failed" or "pruned"; None while there is more to run."""
    statuses = [trial_status(run) for run in trial]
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


FRESH_SEEDS, OLDEST_OPTUNA = 5, 4
KINDS: dict[str, Any] = {"n_trials": Count, "seeds": Count, "prune": bool}


class Study:
    def __init__(self, composer: Composer, config: DictConfig, arguments: Sequence[str]) -> None:
        sweeper = config.hydra.sweeper
        _check(sweeper)
        self.composer, self.seeds = composer, sweeper.seeds
        self.arguments = list(arguments)
        searched = [a for a in self.arguments if overrides.read(a).is_sweep_override()]
        self.fixed = [a for a in self.arguments if a not in searched]
        if not searched:
            raise BadInput(f"There is nothing to tune. Add {TUNE}, or a 'key=interval(low,high)'.")
        self.space = [dimension(argument) for argument in searched]
        self.keys = tuple(overrides.read(argument).key_or_group for argument in searched)
        # Every choice and both ends of every range are checked.
        configs = [
            self.compose([d.override(d.values[min(i, len(d.values) - 1)]) for d in self.space])
            for i in range(max(len(d.values) for d in self.space))
        ]
        self.presets = [preset_of(composer, composed) for composed in configs]
        tried = [resolve(composed) for composed in configs]
        self.settings, *others = map(validate, tried)
        tasks = [scoring(asdict(settings)) for settings in (self.settings, *others)]
        self.unlike = [change for task in tasks for change in differences(tasks[0], task)]
        if not self.settings.eval.episodes:
            raise BadInput("Tuning needs evaluation. Set eval.episodes above 0.")
        check_sources([self.settings, *others])

    def compose(self, drawn: Sequence[str]) -> DictConfig:
        return self.composer.compose([*self.fixed, *drawn])

    def count_done(self, out: Path) -> int:
        """Also refuses to go on with a study of something else."""
        held = [run for trial in trials(out).values() for run in trial if run.holds_run()]
        if self.unlike and not held:
            raise BadInput(
                f"The trials would be scored differently ({self.unlike[0]}), so they cannot be "
                "ranked. Fix that key, or search env.train_kwargs, which leaves the score alone."
            )
        sizes = {
            len(trial) for trial in trials(out).values() if outcome(trial, len(trial)) == "finished"
        }
        if held and (
            max(sizes, default=0) > self.seeds
            or ("_seed-" in held[0].path.name) != (self.seeds > 1)
        ):
            raise BadInput(
                f"{out} holds a study with other hydra.sweeper.seeds. Choose another out=."
            )
        changes: list[str] = []
        if held:
            _, changes = continuation(held[0].read_config(), self.settings, free=self.keys)
        if changes:
            raise BadInput(
                f"{out} holds a study with other settings ({'; '.join(changes)}). "
                "Choose another out=."
            )
        return sum(outcome(trial, self.seeds) is not None for trial in trials(out).values())

    def conclude(self, out: Path) -> bool:
        done = {n: t for n, t in trials(out).items() if outcome(t, self.seeds) == "finished"}
        if not done:
            say("No trial has finished.")
            return False
        if self.unlike:
            warn(f"The trials were scored differently ({self.unlike[0]}), so none is named best.")
            return True
        best = max(done.values(), key=objective)
        config, name = best[0].read_config(), best[0].path.name.partition("_")[0]
        seeds = f" and {self.seeds} seeds" if self.seeds > 1 else ""
        say(
            f"\nBest of {len(done)}: {name}, "
            f"{number(objective(best))} over its last {LAST_EVALUATIONS} evaluations{seeds}"
        )
        for key, value in dotted(config).items():
            if key in self.keys or key.partition(".")[0] in self.keys:
                say(f"  {key}={value}")
        first = max(run.read_config()["seed"] for trial in done.values() for run in trial) + 1
        fresh, jobs = f"seed=range({first},{first + FRESH_SEEDS})", f"jobs={self.settings.jobs}"
        say("The best of many is partly luck. To measure it on fresh seeds:")
        say(command("rltrain", "-m", "--config-name", best[0].config, fresh, jobs))
        return True


def _check(sweeper: DictConfig) -> None:
    try:
        major = int(metadata.version("optuna").partition(".")[0])
    except metadata.PackageNotFoundError:
        major = 0
    if major < OLDEST_OPTUNA:
        raise missing_extra("Tuning", "tune")
    for key, kind in KINDS.items():
        sweeper[key] = parse_value(kind, sweeper[key], f"hydra.sweeper.{key}")
    if sweeper.n_trials * sweeper.seeds > MOST_RUNS:
        raise BadInput(f"A study may have {MOST_RUNS:,} runs. Lower hydra.sweeper.n_trials.")

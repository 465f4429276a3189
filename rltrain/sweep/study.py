"""The command's side of an Optuna study: checks the search, reads its trials, and names the winner.

A trial lies in the study's folder as one run for each seed. tuner.py draws the trials.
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
from rltrain.runs.status import fails_task
from rltrain.support.errors import BadInput, FailsTask, missing_extra
from rltrain.support.terminal import command, number, say, warn
from rltrain.sweep.plan import MOST_RUNS, TUNE, check_sources, preset_of

Trial = list[RunFolder]
LAST_EVALUATIONS = 3  # A trial's score is the mean of this many, since a single one is noisy.
# A trial loses this for each run that fails its task. That is more than returns differ by, and it
# keeps the failing trials in order, which guides a search that has not found a passing one yet.
FAILING_PENALTY = 1e9
FRESH_SEEDS = 5  # The suggested command measures the winner on this many new seeds.
OLDEST_OPTUNA = 4  # This is the oldest major version that the `tune` extra allows.
SWEEPER_KEYS: dict[str, Any] = {"n_trials": Count, "seeds": Count, "prune": bool}


class Dimension(NamedTuple):
    """The values that a search may draw for one key."""

    key: str  # This is the key as an override writes it, with any leading +.
    values: list[Any]  # These are all the choices, or the lowest and the highest number.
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


class Study:
    """A checked search: the arguments that stay `fixed`, and the `space` of those that vary."""

    def __init__(self, composer: Composer, config: DictConfig, arguments: Sequence[str]) -> None:
        _check(config.hydra.sweeper)
        self.composer = composer
        self.seeds = config.hydra.sweeper.seeds
        self.arguments = list(arguments)
        searched = [item for item in arguments if overrides.read(item).is_sweep_override()]
        self.fixed = [item for item in arguments if item not in searched]
        if not searched:
            raise BadInput(f"There is nothing to tune. Add {TUNE}, or a 'key=interval(low,high)'.")
        self.space = [dimension(argument) for argument in searched]
        self.keys = tuple(overrides.read(argument).key_or_group for argument in searched)
        configs = [self.compose(drawn) for drawn in _probes(self.space)]
        self.presets = [preset_of(composer, composed) for composed in configs]
        probed = [validate(resolve(composed)) for composed in configs]
        self.settings = probed[0]
        # A searched key of the user's own changes the keys that refer to it.
        values = [dotted(asdict(settings)) for settings in probed]
        following = {key for other in values for key in other if other[key] != values[0].get(key)}
        self.free = (*self.keys, *following)
        scorings = [scoring(asdict(settings)) for settings in probed]
        # Trials that differ in one of these ways cannot be ranked.
        self.unlike = [change for other in scorings for change in differences(scorings[0], other)]
        if not self.settings.eval.episodes:
            raise BadInput("Tuning needs evaluation. Set eval.episodes above 0.")
        check_sources(probed)

    def compose(self, drawn: Sequence[str]) -> DictConfig:
        return self.composer.compose([*self.fixed, *drawn])

    def count_done(self, out: Path) -> int:
        """Counts the trials that have ended, and refuses to go on with another study's folder."""
        found = list(trials(out).values())
        held = [run for trial in found for run in trial if run.holds_run()]
        if held:
            self._check_same_study(out, found, held[0])
        elif self.unlike:
            raise BadInput(
                f"The trials would be scored differently ({self.unlike[0]}), so they cannot be "
                "ranked. Fix that key, or search env.train_kwargs, which leaves the score alone."
            )
        return sum(outcome(trial, self.seeds) is not None for trial in found)

    def _check_same_study(self, out: Path, found: list[Trial], first_run: RunFolder) -> None:
        finished = [trial for trial in found if outcome(trial, len(trial)) == "finished"]
        had_more_seeds = any(len(trial) > self.seeds for trial in finished)
        had_several_seeds = "_seed-" in first_run.path.name
        if had_more_seeds or had_several_seeds != (self.seeds > 1):
            raise BadInput(
                f"{out} holds a study with other hydra.sweeper.seeds. Choose another out=."
            )
        _, conflicts = continuation(first_run.read_config(), self.settings, free=self.free)
        if conflicts:
            raise BadInput(
                f"{out} holds a study with other settings ({'; '.join(conflicts)}). "
                "Choose another out=."
            )

    def conclude(self, out: Path) -> int:
        """Names the best trial, and returns the exit code."""
        done = [trial for trial in trials(out).values() if outcome(trial, self.seeds) == "finished"]
        if not done:
            say("No trial has finished.")
            return 1
        if self.unlike:
            warn(f"The trials were scored differently ({self.unlike[0]}), so none is named best.")
            return 0
        passing = [trial for trial in done if not _count_failing(trial)]
        if len(passing) < len(done):
            failing = f"{len(done) - len(passing)} of {len(done)} trials fail their task"
            say(f"\n{failing}, so they cannot be named best. rltrain eval RUN says why.")
        if not passing:
            return FailsTask.exit_code
        best = max(passing, key=objective)
        name = best[0].path.name.partition("_")[0]
        seeds = f" and {self.seeds} seeds" if self.seeds > 1 else ""
        say(
            f"\nBest of {len(passing)}: {name}, "
            f"{number(objective(best))} over its last {LAST_EVALUATIONS} evaluations{seeds}"
        )
        for key, value in dotted(best[0].read_config()).items():
            key = key.removeprefix("own.")
            if key in self.keys or key.partition(".")[0] in self.keys:
                say(f"  {key}={value}")
        first = max(run.read_config()["seed"] for trial in done for run in trial) + 1
        fresh = f"seed=range({first},{first + FRESH_SEEDS})"
        jobs = f"jobs={self.settings.jobs}"
        say("The best of many is partly luck. To measure it on fresh seeds:")
        say(command("rltrain", "-m", "--config-name", best[0].config, fresh, jobs))
        return 0


def run_name(trial: int, seed: int | None) -> str:
    """Names a run's folder. The seed is given only where a trial has several."""
    return f"trial-{trial:03d}" + ("" if seed is None else f"_seed-{seed}")


def trials(out: Path) -> dict[int, Trial]:
    """Returns the trials in a study's folder, by their numbers."""
    found = defaultdict(list)
    for path in sorted(out.glob("trial-*")):
        match = re.fullmatch(r"trial-(\d+)(_seed-\d+)?", path.name)
        if match:
            found[int(match[1])].append(RunFolder(path))
    return dict(sorted(found.items()))


def trial_status(run: RunFolder) -> str:
    """Returns a run's status. A run that left a log but no summary has failed."""
    return run.read_summary().get("status", "failed" if run.log.exists() else "not started")


def outcome(trial: Trial, seeds: int) -> str | None:
    """Returns "finished", "pruned" or "failed", or None while there is more to run."""
    statuses = [trial_status(run) for run in trial]
    if statuses.count("finished") == seeds:
        return "finished"
    if "pruned" in statuses:
        return "pruned"
    return "failed" if "failed" in statuses else None


def curve(trial: Trial) -> dict[int, float]:
    """Returns the mean return at each step at which all the trial's runs have been evaluated."""
    runs = [
        {row.step: row.return_mean for row in evaluations.read(run.evaluations)} for run in trial
    ]
    steps = [step for step in runs[0] if all(step in returns for returns in runs)]
    return {step: mean(returns[step] for returns in runs) for step in steps}


def objective(trial: Trial) -> float:
    """Returns the score that the study maximises."""
    tails = (evaluations.read(run.evaluations)[-LAST_EVALUATIONS:] for run in trial)
    score = mean(mean(row.return_mean for row in tail) for tail in tails)
    return score - FAILING_PENALTY * _count_failing(trial)


def _count_failing(trial: Trial) -> int:
    return sum(fails_task(run.read_summary()) for run in trial)


def dimension(argument: str) -> Dimension:
    """Reads an argument that gives an interval, a range or choices."""
    override = overrides.read(argument)
    sweep: Any = override.value()
    key = override.get_key_element()
    shown = argument.lstrip("+")
    if override.is_interval_sweep():
        log = "log" in sweep.tags
        if sweep.start > sweep.end or (log and sweep.start <= 0):
            raise BadInput(f"{shown} must run from low to high, and above 0 with tag(log).")
        return Dimension(key, [sweep.start, sweep.end], log=log)
    size = overrides.count_values(override)
    if not size:
        raise BadInput(f"{shown} is empty. Widen it.")
    if override.is_range_sweep() and not (sweep.shuffle and size <= MOST_RUNS):
        last = sweep.start + (size - 1) * sweep.step  # A range leaves out its stop.
        ends = sorted([round(sweep.start, 12), round(last, 12)])
        return Dimension(key, ends, step=abs(sweep.step))
    return Dimension(key, list(override.sweep_iterator(Transformer.encode)), is_choice=True)


def _probes(space: list[Dimension]) -> list[list[str]]:
    """Returns a few sets of arguments that have every choice and both ends of every range."""
    probes = []
    for index in range(max(len(axis.values) for axis in space)):
        drawn = []
        for axis in space:
            last = len(axis.values) - 1
            drawn.append(axis.override(axis.values[min(index, last)]))
        probes.append(drawn)
    return probes


def _check(sweeper: DictConfig) -> None:
    """Checks that Optuna is installed, and the keys of `hydra.sweeper`."""
    try:
        major = int(metadata.version("optuna").partition(".")[0])
    except metadata.PackageNotFoundError:
        major = 0
    if major < OLDEST_OPTUNA:
        raise missing_extra("Tuning", "tune")
    for key, kind in SWEEPER_KEYS.items():
        sweeper[key] = parse_value(kind, sweeper[key], f"hydra.sweeper.{key}")
    if sweeper.n_trials * sweeper.seeds > MOST_RUNS:
        raise BadInput(f"A study may have {MOST_RUNS:,} runs. Lower hydra.sweeper.n_trials.")

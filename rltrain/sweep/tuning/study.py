"""The command's side of a study: checks the search before it starts, and names the winner."""

from collections.abc import Sequence
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from rltrain.config.checks import validate
from rltrain.config.compare import OPERATIONAL, differences, dotted, scoring
from rltrain.config.composing import overrides
from rltrain.config.composing.composer import Composer
from rltrain.config.composing.interpolation import resolve
from rltrain.config.derive import automatic_keys
from rltrain.config.parse import parse_value
from rltrain.config.schema import Count
from rltrain.support.errors import BadInput, missing_extra
from rltrain.support.terminal import command, say, warn
from rltrain.support.text import number
from rltrain.sweep.plan import MOST_RUNS, TUNE, check_sources
from rltrain.sweep.presets import preset_of
from rltrain.sweep.tuning.space import dimension
from rltrain.sweep.tuning.trials import LAST_EVALUATIONS, objective, outcome, trials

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
        self.automatic = tuple(f"{section}.{key}" for section, key in automatic_keys(tried[0]))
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
        free = (*OPERATIONAL, *self.keys, *self.automatic)
        changes = differences(held[0].read_config(), asdict(self.settings), free) if held else []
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

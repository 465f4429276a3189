"""The driver's side of a study: asks Optuna for trials, runs them, and tells it the results."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

import optuna
from omegaconf import DictConfig
from optuna.distributions import check_distribution_compatibility
from optuna.trial import TrialState

from rltrain.config.checks import validate
from rltrain.config.compose import Composer
from rltrain.config.interpolation import resolve
from rltrain.config.stored import dotted
from rltrain.runs.folder import RunFolder
from rltrain.support.errors import BadInput
from rltrain.sweep.driver import Dispatcher, watching
from rltrain.sweep.job import mark_failed
from rltrain.sweep.mailbox import Order
from rltrain.sweep.store import open_storage
from rltrain.sweep.study import Study, curve, objective, outcome, run_name, trial_status, trials

STATES = {"failed": TrialState.FAIL, "pruned": TrialState.PRUNED}
# A trial is hopeless if its best return so far is in the lowest quarter of the finished trials'
# returns at that step. Early returns say little, so the first third of a run is spared.
HOPELESS_PERCENTILE = 75.0
SPARED_SHARE = 1 / 3
TRIALS_BEFORE_PRUNING = 4  # Fewer finished trials have no lowest quarter.
PRUNING_SECONDS = 0.5  # The live trials' evaluations are read this often.
# Optuna refuses another kind of distribution under a name that it knows, so the name gets this.
RENAMED = " (changed)"


class Tuner:
    """Runs a study's trials, as many at a time as `jobs` says."""

    def __init__(
        self,
        composer: Composer,
        config: DictConfig,
        arguments: list[str],
        name: str,
        dispatcher: Dispatcher,
    ) -> None:
        self.sweeper = config.hydra.sweeper
        self.dispatcher = dispatcher
        self.search = Study(composer, config, arguments)
        self.out = dispatcher.job.out
        self.mailbox = dispatcher.mailbox
        pruner = optuna.pruners.PercentilePruner(
            HOPELESS_PERCENTILE,
            n_startup_trials=TRIALS_BEFORE_PRUNING,
            n_warmup_steps=int(SPARED_SHARE * self.search.settings.steps),
        )
        self.study = optuna.create_study(
            storage=open_storage(self.sweeper.storage, self.out),
            study_name=name,
            direction="maximize",
            pruner=pruner,
            load_if_exists=True,
        )
        self.distributions = self._distributions()
        # With its first seed, a study that goes on would draw its first trials again.
        seed = self.search.settings.seed + len(self.study.trials)
        self.study.sampler = optuna.samplers.TPESampler(seed=seed % 2**32)

    def _distributions(self) -> dict[str, Any]:
        """Returns what Optuna draws from, by the names that it stores."""
        checked = dotted(asdict(self.search.settings) | self.search.settings.own)
        named = {}
        known = {n: d for trial in self.study.trials for n, d in trial.distributions.items()}
        for key, dimension in zip(self.search.keys, self.search.space, strict=True):
            name = dimension.key
            wanted = dimension.distribution(type(checked.get(key)) is int)
            while name in known and not _is_compatible(known[name], wanted):
                name += RENAMED
            named[name] = wanted
        return named

    def run(self, count: int) -> None:
        """Runs `count` trials. Those that were interrupted come first."""
        running = {trial.number for trial in self.study.get_trials(states=[TrialState.RUNNING])}
        held = trials(self.out)
        waiting = []
        for number in sorted(running & held.keys()):
            if outcome(held[number], self.search.seeds):  # It ended, but Optuna was never told.
                self._tell(number)
            else:
                waiting.append(number)
        while count > 0 and not self.mailbox.stop.exists():
            size = min(count, self.search.settings.jobs)
            resumed = waiting[:size]
            del waiting[:size]
            asked = [self.study.ask(self.distributions) for _ in range(size - len(resumed))]
            numbers = resumed + [trial.number for trial in asked]
            with self._pruning(asked if self.sweeper.prune else []):
                self.dispatcher.run([order for n in numbers for order in self._orders(n)])
            for number in numbers:
                self._tell(number)
            count -= size

    def _orders(self, number: int) -> Iterator[Order]:
        """Yields a trial's unfinished runs, one for each seed."""
        params = self.study.trials[number].params
        seeds = self.search.seeds
        drawn = [f"{name.partition(RENAMED)[0]}={value}" for name, value in params.items()]
        drawn = self.search.composer.prepare(drawn)
        try:
            config = self.search.compose(drawn)
            settings = validate(resolve(config))
        except BadInput as error:  # Values that are right one by one may clash.
            name = run_name(number, None if seeds == 1 else self.search.settings.seed)
            mark_failed(RunFolder(self.out / name), str(error))
            self.mailbox.post(name, "failed", str(error))
            return
        preset = self.search.composer.describe_preset(config)
        for seed in range(settings.seed, settings.seed + seeds):
            folder = RunFolder(self.out / run_name(number, None if seeds == 1 else seed))
            folder.path.mkdir(exist_ok=True)
            if trial_status(folder) != "finished":
                yield Order(
                    name=folder.path.name,
                    overrides=[*self.search.fixed, *drawn],
                    settings=asdict(replace(settings, seed=seed)),
                    preset=preset,
                )

    def _tell(self, number: int) -> None:
        """Gives Optuna a trial's result, if the trial has ended."""
        runs = trials(self.out).get(number, [])
        ending = outcome(runs, self.search.seeds)
        if ending == "finished":
            self.study.tell(number, objective(runs))
        elif ending:
            self.study.tell(number, state=STATES[ending])

    @contextmanager
    def _pruning(self, asked: Sequence[optuna.Trial]) -> Iterator[None]:
        """Reports the trials' evaluations to Optuna meanwhile, and stops the hopeless trials."""
        over = threading.Event()
        last_reported = dict.fromkeys(asked, 0)

        def report() -> None:
            for trial in asked:
                runs = trials(self.out).get(trial.number)
                if not runs:
                    continue
                scores = curve(runs)
                new_steps = [step for step in scores if step > last_reported[trial]]
                for step in new_steps:
                    trial.report(scores[step], step)
                    last_reported[trial] = step
                if new_steps and not over.is_set() and trial.should_prune():
                    for run in runs:
                        self.mailbox.prune(run.path.name).touch()

        def watch() -> None:
            while not over.wait(PRUNING_SECONDS):
                report()

        with watching(watch, over):
            yield
        report()  # Later trials are measured against the whole curves.


def _is_compatible(old: Any, new: Any) -> bool:
    try:
        check_distribution_compatibility(old, new)
    except ValueError:
        return False
    return True

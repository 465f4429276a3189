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
from rltrain.sweep.driver import Dispatcher
from rltrain.sweep.job import Order, mark_failed
from rltrain.sweep.store import open_storage
from rltrain.sweep.study import Study, curve, objective, outcome, run_name, trial_status, trials

STATES = {"failed": TrialState.FAIL, "pruned": TrialState.PRUNED}
# A trial is hopeless if its best return so far is in the lowest quarter of the finished trials'
# returns at that step. Early returns say little, so the first third of a run is spared.
HOPELESS_PERCENTILE, TRIALS_BEFORE_PRUNING, SPARED_SHARE = 75.0, 4, 1 / 3
RENAMED = " (changed)"  # Optuna refuses another kind of distribution under a name that it knows


class Tuner:
    def __init__(
        self,
        composer: Composer,
        config: DictConfig,
        arguments: list[str],
        name: str,
        dispatcher: Dispatcher,
    ) -> None:
        self.sweeper, self.dispatcher = config.hydra.sweeper, dispatcher
        self.search = Study(composer, config, arguments)
        self.out, self.mailbox = dispatcher.job.out, dispatcher.mailbox
        spared = int(SPARED_SHARE * self.search.settings.steps)
        self.study = optuna.create_study(
            storage=open_storage(self.sweeper.storage, self.out),
            study_name=name,
            direction="maximize",
            pruner=optuna.pruners.PercentilePruner(
                HOPELESS_PERCENTILE, TRIALS_BEFORE_PRUNING, spared
            ),
            load_if_exists=True,
        )
        self.distributions = self._distributions()
        seed = self.search.settings.seed + len(self.study.trials)  # or it would repeat the trials
        self.study.sampler = optuna.samplers.TPESampler(seed=seed % 2**32)

    def _distributions(self) -> dict[str, Any]:
        checked, named = dotted(asdict(self.search.settings)), {}
        known = {n: d for trial in self.study.trials for n, d in trial.distributions.items()}
        for key, dimension in zip(self.search.keys, self.search.space, strict=True):
            name, wanted = dimension.key, dimension.distribution(type(checked.get(key)) is int)
            while name in known and not _is_compatible(known[name], wanted):
                name += RENAMED
            named[name] = wanted
        return named

    def run(self, count: int) -> None:
        """Trials that were interrupted come first."""
        running = {trial.number for trial in self.study.get_trials(states=[TrialState.RUNNING])}
        waiting = sorted(running & trials(self.out).keys())
        for number in [n for n in waiting if outcome(trials(self.out)[n], self.search.seeds)]:
            self._tell(number)
            waiting.remove(number)
        while count > 0 and not self.mailbox.stop.exists():
            size = min(count, self.search.settings.jobs)
            resumed, waiting = waiting[:size], waiting[size:]
            asked = [self.study.ask(self.distributions) for _ in range(size - len(resumed))]
            numbers = resumed + [trial.number for trial in asked]
            with self._pruning(asked if self.sweeper.prune else []):
                self.dispatcher.run([order for n in numbers for order in self._orders(n)])
            for number in numbers:
                self._tell(number)
            count -= size

    def _orders(self, number: int) -> Iterator[Order]:
        params, seeds = self.study.trials[number].params, self.search.seeds
        drawn = [f"{name.partition(RENAMED)[0]}={value}" for name, value in params.items()]
        drawn = self.search.composer.prepare(drawn)
        try:
            config = self.search.compose(drawn)
            settings = validate(resolve(config))
        except BadInput as error:  # values that are right one by one may clash
            name = run_name(number, None if seeds == 1 else self.search.settings.seed)
            mark_failed(RunFolder(self.out / name), str(error))
            return self.mailbox.post(name, "failed", str(error))
        preset = self.search.composer.describe_preset(config)
        for seed in range(settings.seed, settings.seed + seeds):
            folder = RunFolder(self.out / run_name(number, None if seeds == 1 else seed))
            folder.path.mkdir(exist_ok=True)
            if trial_status(folder) != "finished":
                overrides = [*self.search.fixed, *drawn]
                values = asdict(replace(settings, seed=seed))
                yield Order(folder.path.name, overrides, values, preset)

    def _tell(self, number: int) -> None:
        runs = trials(self.out).get(number, [])
        ending = outcome(runs, self.search.seeds)
        if ending == "finished":
            self.study.tell(number, objective(runs))
        elif ending:
            self.study.tell(number, state=STATES[ending])

    @contextmanager
    def _pruning(self, asked: Sequence[optuna.Trial]) -> Iterator[None]:
        over, reported = threading.Event(), dict.fromkeys(asked, 0)

        def judge() -> None:
            for trial in asked:
                runs = trials(self.out).get(trial.number)
                news = [p for p in curve(runs).items() if p[0] > reported[trial]] if runs else []
                for reported[trial], score in news:
                    trial.report(score, reported[trial])
                if news and not over.is_set() and trial.should_prune():
                    for run in runs or ():
                        self.mailbox.prune(run.path.name).touch()

        def watch() -> None:
            while not over.wait(0.5):
                judge()

        thread = threading.Thread(target=watch, daemon=True)
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join()
        judge()  # later trials are measured against the whole curves


def _is_compatible(old: Any, new: Any) -> bool:
    try:
        check_distribution_compatibility(old, new)
    except ValueError:
        return False
    return True

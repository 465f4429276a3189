"""Plays the episodes of `rltrain eval`, in this process or spread over several."""

import os
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

from gymnasium.envs.registration import EnvSpec

from rltrain.config.commands import EvalCommand
from rltrain.config.schema import Settings
from rltrain.envs import checks, isolation
from rltrain.envs.base import Environments
from rltrain.envs.make import source_of
from rltrain.envs.open import in_window, open_for_scoring
from rltrain.evaluation.baseline import NamedController, for_a_baseline
from rltrain.evaluation.rollout import Columns, Limit, Score, columns, figures, rollout
from rltrain.policy.base import Controller
from rltrain.policy.policy import Policy
from rltrain.runs.policies import load_for_run
from rltrain.support import processes
from rltrain.support.errors import placed
from rltrain.support.signals import passing_signals_on, signals_held

SHARES_PER_JOB = 4  # so that progress shows, and no process is left with the last long stretch


class Point(NamedTuple):
    """One setting of the grid. Without a grid there is one, and it has no values."""

    values: dict[str, Any]
    settings: Settings

    @property
    def label(self) -> str:
        return " ".join(f"{key.rpartition('.')[2]}={value}" for key, value in self.values.items())


class Played(NamedTuple):
    controller: str  # "policy" or "baseline"
    point: int
    episode: Score
    figures: dict[str, float]
    trace: Columns | None


@dataclass(frozen=True)
class Grid:
    """All that a process needs in order to play."""

    policy_file: Path
    options: EvalCommand
    points: list[Point]
    baseline_kwargs: dict[str, Any]

    def policy(self, settings: Settings) -> Policy:
        return load_for_run(self.policy_file, settings, self.options.policy)

    def rival(self, policy: Policy) -> NamedController:
        return NamedController(str(self.options.baseline), "baseline", policy, self.baseline_kwargs)

    def check(self, policy: Policy) -> None:
        """Meets the faults that can be met before a plant is opened."""
        if self.options.baseline:
            self.rival(policy)
        for point in self.points:
            with _at(point):
                source_of(point.settings.env).check()

    def play(
        self, warn: Callable[[str], None], progress: Callable[[int, int], None]
    ) -> list[Played]:
        """In the order of the points, and then of the seeds. `progress` counts episodes."""
        total, played = len(self.points) * self.options.episodes, []
        rounds = self._in_processes(warn) if self.options.jobs > 1 else self._here(warn)
        with closing(rounds):  # and with it the plant, also if showing progress is interrupted
            for done, one_seed in enumerate(rounds, start=1):
                played += one_seed
                progress(done, total)
        return sorted(played, key=lambda p: (p.point, p.controller != "policy", p.episode.seed))

    def _here(self, warn: Callable[[str], None]) -> Generator[list[Played], None, None]:
        for index in range(len(self.points)):
            yield from self._share(index, 0, 1, warn)

    def _in_processes(self, warn: Callable[[str], None]) -> Generator[list[Played], None, None]:
        # Unlike the standard library's, this pool can send a class that a notebook defines.
        from joblib.externals.loky import ProcessPoolExecutor, as_completed

        jobs, points = self.options.jobs, self.points
        shares = min(-(-SHARES_PER_JOB * jobs // len(points)), self.options.episodes)
        specs = [source_of(p.settings.env).known_spec() for p in points]
        workers = min(jobs, shares * len(points))
        earlier = processes.descendants()
        pool = ProcessPoolExecutor(
            workers, initializer=processes.leave_with, initargs=(os.getpid(),)
        )
        try:
            tasks = [
                pool.submit(self._whole_share, index, share, shares, spec)
                for index, spec in enumerate(specs)
                for share in range(shares)
            ]
            for task in as_completed(tasks):
                rounds, warnings = task.result()
                for message in warnings:
                    warn(message)
                yield from rounds
        except BaseException:
            with signals_held():
                processes.end(processes.started_since(earlier))
            raise
        finally:
            pool.shutdown(kill_workers=True)

    def _whole_share(self, index: int, share: int, shares: int, spec: EnvSpec | None) -> Any:
        warnings: list[str] = []
        with passing_signals_on():
            return list(self._share(index, share, shares, warnings.append, spec)), warnings

    def _share(
        self,
        index: int,
        share: int,
        shares: int,
        warn: Callable[[str], None],
        spec: EnvSpec | None = None,
    ) -> Iterator[list[Played]]:
        """Plays one in every `shares` seeds of a point. An item holds the episodes of one seed."""
        options, settings = self.options, self.points[index].settings
        with ExitStack() as stack:
            stack.enter_context(_at(self.points[index]))
            env = settings.env
            plant = (
                in_window(env, warn)
                if options.render
                else open_for_scoring(env, warn, spec, options.episodes)
            )
            stack.enter_context(plant)
            policy = self.policy(settings)
            policy.refuse_other_spaces(plant.observations, plant.actions)
            if fault := checks.wrapper_fault(plant.simulator):  # an earlier version let it train
                warn(fault)
            if shares > 1 and not checks.resets_repeat(plant):
                # It ignores its seeds, so each instance may play the very same episodes.
                if share:
                    return
                shares = 1
            stack.enter_context(
                isolation.standard(threads=1)
            )  # more would only wait for each other

            def played(
                name: str, controller: Controller, on: Environments
            ) -> Iterator[Played | None]:
                seeds = count(options.seed + share * on.size, shares * on.size)
                repeats = env.action_repeat // on.settings.action_repeat
                limit = Limit(on, settings.eval.max_steps, repeats)
                for episode in rollout(on, controller, seeds, limit):
                    if episode is None:
                        yield None
                        continue
                    trace = columns(episode, on) if options.trace else None
                    yield Played(name, index, Score.of(episode), figures(episode, on), trace)

            players = [played("policy", policy, plant)]
            if options.baseline:  # it goes first, so that one of the wrong shape costs no episode
                rival = self.rival(policy)
                own = stack.enter_context(for_a_baseline(rival, plant, shares=not options.render))
                baseline = rival.controlling(own.simulator, own.size)
                players.insert(0, played("baseline", baseline, own))
            # An episode that fails for one of them is dropped for both.
            rounds: Any = filter(all, map(list, zip(*players, strict=True)))
            mine = sum(i // plant.size % shares == share for i in range(options.episodes))
            yield from islice(rounds, mine)


@contextmanager
def _at(point: Point) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if point.values:
            placed(error, f"with {point.label}:")
        raise

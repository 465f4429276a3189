"""Plays the episodes, in this process or spread over several."""

import os
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

from gymnasium.envs.registration import EnvSpec

from rltrain.envs import probes
from rltrain.envs.environment import Environment
from rltrain.envs.make import find_spec
from rltrain.envs.window import in_window
from rltrain.policy.controller import Controller
from rltrain.policy.evaluation import Episode, Evaluator, for_a_baseline, refuse_other_spaces
from rltrain.policy.load import load_for_run
from rltrain.policy.policy import Policy
from rltrain.policy.trace import Columns, Trace
from rltrain.settings.commands import EvalCommand
from rltrain.settings.schema import Settings
from rltrain.support import modes, processes
from rltrain.support.errors import RltrainError, placed
from rltrain.support.unwinding import passing_signals_on, signals_held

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
    episode: Episode
    figures: dict[str, float]
    trace: Columns | None


@dataclass(frozen=True)
class Match:
    """All that a process needs in order to play."""

    policy_file: Path
    options: EvalCommand
    points: list[Point]

    def check(self, policy: Policy, warn: Callable[[str], None]) -> None:
        """Meets every fault that can be met before an episode is played."""
        if self.options.baseline:
            Controller(self.options.baseline, "baseline")
        for point in self.points:
            with _at(point), Environment(point.settings.env) as env:
                refuse_other_spaces(env, policy)
                if fault := probes.wrapper_fault(env):  # an earlier version let such runs train
                    warn(fault)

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
        specs = [find_spec(point.settings.env.id) for point in points]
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

    def _whole_share(self, index: int, share: int, shares: int, spec: EnvSpec) -> Any:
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
            opened = (
                in_window(settings.env) if options.render else Environment(settings.env, spec=spec)
            )
            env = stack.enter_context(opened)
            # The baseline goes first, so that one of the wrong shape costs no episode.
            players: dict[str, tuple[Policy | Controller, Environment]] = {}
            if options.baseline:
                own = stack.enter_context(for_a_baseline(env, shares=not options.render))
                players["baseline"] = Controller(options.baseline, "baseline"), own
            players["policy"] = load_for_run(self.policy_file, settings), env
            stack.enter_context(modes.standard(threads=1))  # more would only wait for each other

            evaluators = {
                name: Evaluator(
                    world,
                    settings.eval.max_steps,
                    warn,
                    repeats=settings.env.action_repeat // world.settings.action_repeat,
                )
                for name, (_, world) in players.items()
            }

            def play(name: str, seed: int) -> Played:
                player, world = players[name]
                episode = evaluators[name].episode(player, seed, trace=(trace := Trace(world)))
                columns = trace.columns() if options.trace else None
                return Played(name, index, episode, trace.figures(), columns)

            rounds = evaluators["policy"].each(
                lambda seed: [play(name, seed) for name in players],
                count(options.seed + share, shares),
            )
            yield from islice(rounds, len(range(share, options.episodes, shares)))


@contextmanager
def _at(point: Point) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if point.values:
            placed(error, f"with {point.label}" + ":" * isinstance(error, RltrainError))
        raise

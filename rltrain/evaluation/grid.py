"""Plays the episodes of `rltrain eval` at each setting of a grid, in one process or in several."""

import math
import os
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium.envs.registration import EnvSpec

from rltrain.config.commands import EvalCommand
from rltrain.config.schema import Settings
from rltrain.envs import checks, isolation
from rltrain.envs.base import Environments
from rltrain.envs.info import numbers
from rltrain.envs.make import source_of
from rltrain.envs.open import in_window, open_for_scoring
from rltrain.evaluation.baseline import NamedController
from rltrain.evaluation.rollout import Episode, Limit, Player, Score, scored_episodes
from rltrain.policy.actions import SATURATED, Actions
from rltrain.policy.policy import Policy
from rltrain.runs.policies import load_for_run
from rltrain.support import processes
from rltrain.support.errors import placed
from rltrain.support.signals import passing_signals_on, signals_held

# Each process gets several shares of the seeds, so that progress shows and no process is left with
# a long last stretch. Each share costs the opening of an environment.
SHARES_PER_JOB = 4

Columns = dict[str, np.ndarray]
Warn = Callable[[str], None]


class Point(NamedTuple):
    """One setting of the grid. A plain evaluation has one point, without values."""

    values: dict[str, Any]
    settings: Settings

    @property
    def label(self) -> str:
        return " ".join(f"{key.rpartition('.')[2]}={value}" for key, value in self.values.items())


class Played(NamedTuple):
    """What is kept of one controller's episode."""

    controller: str  # This is "policy" or "baseline".
    point: int
    episode: Score
    figures: dict[str, float]
    trace: Columns | None


@dataclass(frozen=True)
class Grid:
    """A request for an evaluation. It holds all that another process needs to play a part of it."""

    policy_file: Path
    options: EvalCommand
    points: list[Point]
    baseline_kwargs: dict[str, Any]
    changes: tuple[str, ...] = ()  # These sentences say what has changed since training.

    def policy(self, settings: Settings) -> Policy:
        return load_for_run(self.policy_file, settings, self.options.policy)

    def baseline(self, policy: Policy) -> NamedController:
        return NamedController(str(self.options.baseline), "baseline", policy, self.baseline_kwargs)

    def check(self, policy: Policy) -> None:
        """Raises for the faults that show before an environment is opened."""
        if self.options.baseline:
            self.baseline(policy)
        for point in self.points:
            with _naming_in_errors(point):
                source_of(point.settings.env).check()

    def play(self, warn: Warn, progress: Callable[[int, int], None]) -> list[Played]:
        """Returns the episodes by point, controller and seed. `progress` counts the seeds."""
        total = len(self.points) * self.options.episodes
        played = []
        by_seed = self._play_in_processes(warn) if self.options.jobs > 1 else self._play_here(warn)
        with closing(by_seed):  # This closes the environment even if `progress` is interrupted.
            for done, episodes in enumerate(by_seed, start=1):
                played += episodes
                progress(done, total)
        return sorted(played, key=lambda p: (p.point, p.controller != "policy", p.episode.seed))

    def _play_here(self, warn: Warn) -> Generator[list[Played], None, None]:
        for index in range(len(self.points)):
            yield from self._play_share(index, share=0, shares=1, warn=warn)

    def _play_in_processes(self, warn: Warn) -> Generator[list[Played], None, None]:
        # Unlike the standard library's, this pool can send a class that a notebook defines.
        from joblib.externals.loky import ProcessPoolExecutor, as_completed

        jobs = self.options.jobs
        shares = min(math.ceil(SHARES_PER_JOB * jobs / len(self.points)), self.options.episodes)
        specs = [source_of(point.settings.env).known_spec() for point in self.points]
        workers = min(jobs, shares * len(self.points))
        earlier = processes.descendants()
        pool = ProcessPoolExecutor(
            workers, initializer=processes.leave_with, initargs=(os.getpid(),)
        )
        try:
            futures = [
                pool.submit(self._play_in_worker, index, share, shares, spec)
                for index, spec in enumerate(specs)
                for share in range(shares)
            ]
            for future in as_completed(futures):
                by_seed, warnings = future.result()
                for message in warnings:
                    warn(message)
                yield from by_seed
        except BaseException:
            with signals_held():
                processes.end(processes.started_since(earlier))
            raise
        finally:
            pool.shutdown(kill_workers=True)

    def _play_in_worker(
        self, index: int, share: int, shares: int, spec: EnvSpec | None
    ) -> tuple[list[list[Played]], list[str]]:
        warnings: list[str] = []
        with passing_signals_on():
            by_seed = list(self._play_share(index, share, shares, warnings.append, spec))
        return by_seed, warnings

    def _play_share(
        self, index: int, share: int, shares: int, warn: Warn, spec: EnvSpec | None = None
    ) -> Iterator[list[Played]]:
        """Plays one share of a point's seeds, and yields the episodes of one seed at a time."""
        options = self.options
        settings = self.points[index].settings
        max_steps = settings.eval.max_steps
        with ExitStack() as stack:
            stack.enter_context(_naming_in_errors(self.points[index]))
            if options.render:
                envs = in_window(settings.env, warn)
            else:
                envs = open_for_scoring(settings.env, warn, spec, options.episodes)
            stack.enter_context(envs)
            policy = self.policy(settings)
            policy.refuse_other_spaces(envs.observations, envs.actions)
            fault = checks.wrapper_fault(envs.simulator)
            if fault:  # This is no error, since a stored run may have trained with the fault.
                warn(fault)
            if shares > 1 and not checks.resets_repeat(envs):
                # The environment ignores its seeds, so the shares might all play the same episodes.
                if share > 0:
                    return
                shares = 1
            # More threads would only wait for each other.
            stack.enter_context(isolation.standard(threads=1))

            players = {}
            if options.baseline:  # It plays first, so that a faulty baseline wastes no episode.
                player = self.baseline(policy).player(envs, max_steps, may_share=not options.render)
                players["baseline"] = stack.enter_context(player)
            players["policy"] = Player(envs, policy, Limit(envs, max_steps))
            for episodes in scored_episodes(
                list(players.values()), options.seed, options.episodes, share, shares
            ):
                yield [
                    self._kept(name, index, episode, players[name].envs)
                    for name, episode in zip(players, episodes, strict=True)
                ]

    def _kept(self, controller: str, point: int, episode: Episode, envs: Environments) -> Played:
        return Played(
            controller=controller,
            point=point,
            episode=Score.of(episode),
            figures=_action_figures(episode, envs.actions) | _info_figures(episode),
            trace=_trace(episode, envs) if self.options.trace else None,
        )


@contextmanager
def _naming_in_errors(point: Point) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if point.values:
            placed(error, f"with {point.label}:")
        raise


def _action_figures(episode: Episode, bounds: Actions) -> dict[str, float]:
    actions = episode.actions.astype(np.float64)
    can_move = bounds.radius > 0
    reach = np.abs(actions - bounds.centre)[:, can_move] / bounds.radius[can_move]
    changes = np.abs(np.diff(actions, axis=0))
    return {
        "action_effort": float(np.sqrt(np.mean(actions**2))),
        "action_change": float(changes.mean()) if changes.size else 0.0,
        "share_at_bound": float((reach > SATURATED).any(axis=1).mean()),
    }


def _info_figures(episode: Episode) -> dict[str, float]:
    """Returns the mean and the last value of each number in the episode's infos."""
    given = {name: values[~np.isnan(values)] for name, values in _info_columns(episode).items()}
    means = {name: float(values.mean()) for name, values in given.items()}
    return means | {f"last_{name}": float(values[-1]) for name, values in given.items()}


def _info_columns(episode: Episode) -> Columns:
    """Returns a column for each number in the infos, with NaN at the steps that lack it."""
    columns: Columns = {}
    for step, info in enumerate(episode.infos):
        for name, value in numbers(info):
            if name not in columns:
                columns[name] = np.full(len(episode.infos), np.nan)
            columns[name][step] = value
    return columns


def _trace(episode: Episode, envs: Environments) -> Columns:
    """Returns a row for each step: the observation, the action, and then the reward and info."""
    steps = np.arange(len(episode.rewards))
    columns: Columns = {"step": steps}
    if envs.dt:
        columns["time"] = (steps * envs.dt).round(12)
    for index in envs.observations.plain_entries():
        columns[envs.observations.name(index)] = episode.observations[:-1, index].copy()
    for index, column in enumerate(episode.actions.T):
        columns[f"action[{index}]"] = column
    signals = envs.simulator.source.signal_names() or []
    names = ["step", "time", *signals]
    headings = [*names, "reward", "controller", "seed"]
    if signals and len(set(headings)) == len(headings):  # Columns with one name would merge.
        columns = dict(zip(names, columns.values(), strict=True))
    return columns | {"reward": episode.rewards} | _info_columns(episode)

"""A run's parts, its step, and the figures that it reports."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from rltrain.agents.base import Selection
from rltrain.config.schema import Hparams, Settings
from rltrain.config.stored import OPERATIONAL, dotted
from rltrain.evaluation.baseline import Baseline
from rltrain.logs.logged import Logged
from rltrain.policy.policy import Policy, Usage
from rltrain.replay.buffer import Replay
from rltrain.replay.transitions import Steps
from rltrain.runs.folder import RunFolder, Summary
from rltrain.runs.sinks import Sink
from rltrain.runs.status import Status
from rltrain.training.collector import Collector
from rltrain.training.device import Hardware
from rltrain.training.diagnostics import Diagnostics
from rltrain.training.environments import Plants
from rltrain.training.evaluation import Evaluator, Results
from rltrain.training.learner import Updater
from rltrain.training.metrics import Clock, Monitor


class Schedule:
    """Counts the updates that are due: after warm-up, a round every `update_every` steps."""

    def __init__(self, hparams: Hparams, selection: Selection) -> None:
        self.hparams = hparams
        self.selection = selection
        self.owed = 0  # These updates are due and have not been made.

    def observe(self, steps: Steps | None, before: int, total: int) -> None:
        """Sees the run go from step `before` to `total`."""
        earned = self._earned(total) - self._earned(before)
        self.owed += self.selection.observe(steps, before, total, earned)

    def _earned(self, total: int) -> int:
        h = self.hparams
        return max(total - h.warmup_steps, 0) // h.update_every * h.updates_per_step

    def progress(self, step: int, last_step: int) -> float:
        """Returns the share of the steps after warm-up that came before this one."""
        warmup = self.hparams.warmup_steps
        return max(min(step, last_step) - 1 - warmup, 0) / max(last_step - warmup, 1)

    def state_dict(self) -> dict[str, Any]:
        return {"owed": self.owed} | self.selection.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.owed = state["owed"]
        self.selection.load_state_dict(state)


@dataclass
class Run:
    settings: Settings
    folder: RunFolder
    hardware: Hardware
    # The parts that train.
    replay: Replay | None
    learner: Updater
    collector: (
        Collector | None
    )  # None where no environment is played, so a step only earns an update
    logged: Logged | None
    schedule: Schedule
    # The parts that judge and keep the policy.
    policy: Policy
    plants: Plants | None
    evaluator: Evaluator | None
    baseline: Baseline | None
    film: Callable[[], bytes] | None
    results: Results
    # The parts that watch and report.
    monitor: Monitor
    clock: Clock
    sinks: Sink
    status: Status
    diagnostics: Diagnostics
    # The step at which each periodic task was last done.
    done_at: dict[str, int] = field(
        default_factory=lambda: {"log": 0, "evaluation": 0, "checkpoint": 0}
    )
    checkpoint_step: int | None = None
    saved_seconds: float = 0.0
    next_task: int = 0  # no task falls due before this step
    skipped_evaluations: int = 0  # episodes that failed, and gave way to those of later seeds
    steps: int = 0

    @property
    def skipped_episodes(self) -> int:
        return self.collector.skipped if self.collector else 0

    @property
    def largest_reward(self) -> float:
        if self.collector:
            return self.collector.largest_reward
        return self.logged.largest_reward if self.logged else 0.0

    def open(self) -> None:
        """Brings the folder's files in line with the state, be it new or loaded."""
        config = asdict(self.settings) | {"out": None, "jobs": 1}
        if self.folder.summary.exists():  # it must not say "finished" beside new settings
            self.write_summary("running")
        self.folder.write_config(config)
        self.write_summary("running")
        self.results.rewrite(self.steps)
        self.sinks.open(
            self.steps, {k: v for k, v in dotted(config).items() if k not in OPERATIONAL}
        )
        self.diagnostics.check_setup()
        self.clock.restart()
        self.saved_seconds = self.clock.seconds

    def prepare(self) -> None:
        """Compiles before the plant moves, and outside the time that the speed is taken from."""
        hparams, obs = self.settings.hparams, None
        steps_left = self.settings.steps - max(self.steps, hparams.warmup_steps)
        if self.collector:
            shape = self.settings.env.num_envs, self.collector.memory.size
            obs = np.random.default_rng(0).random(shape, np.float32)
        with self.clock.left_out():
            if not self.is_over():
                self.learner.prepare(steps_left * hparams.updates_per_step, obs)

    def can_update(self) -> bool:
        """n-step returns hold the first rows back."""
        return self.replay is None or len(self.replay) > 0

    def is_over(self) -> bool:
        goal, score = self.settings.stop_at_return, self.results.last_return
        reached = goal is not None and score is not None and score >= goal
        return reached or self.steps >= self.settings.steps

    def collector_to_interrupt(self) -> Collector | None:
        """If evaluation may leave the plant elsewhere, training's episode cannot go on after it."""
        if self.plants and self.plants.may_be_one_machine:
            return self.collector
        return None

    def step(self) -> None:
        before = self.steps
        if self.collector:
            steps, outcome = self.collector.collect()
            self.steps = self.collector.steps
            self.schedule.observe(steps, before, self.steps)
            self.diagnostics.observe(steps, outcome)
        else:
            self.steps += 1
            self.schedule.observe(None, before, self.steps)
        self.clock.tick(self.steps - before, timed=before >= self.settings.hparams.warmup_steps)
        self.status.show_if_due(self.figures)

    def write_metrics(self) -> None:
        means = self.learner.take_means() | self.monitor.take_means() | self.clock.take_means()
        if self.skipped_episodes:
            means["train/skipped_episodes"] = self.skipped_episodes
        if (gap := self._action_gap()) is not None:
            means["data/action_gap"] = self.results.action_gap = gap
        self.sinks.scalars(self.steps, means)
        self.diagnostics.check(self.steps, means, self.monitor.recent_return, self.largest_reward)
        if self.monitor.recent_return is None and self.collector:
            self.diagnostics.no_episode_has_ended(
                self.steps // self.settings.env.num_envs, self.is_over()
            )
        self.done_at["log"] = self.steps

    def _action_gap(self) -> float | None:
        if not self.logged or not len(self.logged.held_out):
            return None
        self.refresh_policy()
        return self.logged.action_gap(self.policy.network)

    def refresh_policy(self) -> None:
        self.learner.check_finite()  # a diverged run must not replace a good file
        weights = dict(self.schedule.selection.weights())
        for name in weights.keys() & {"normalizer.mean", "normalizer.std"}:
            weights[name] = weights[name][: self.policy.memory.size]  # the rest is the critics'
        self.policy.load_state_dict({"step": self.steps, "weights": weights})
        self.policy.usage = self._usage()

    def _usage(self) -> Usage:
        if not self.plants:
            return Usage.of(self.settings.env, dt=None, wrappers_matter=False)
        before = self.results.policies.get("latest", {}).get("usage")  # perhaps before a resume
        matter = self.plants.wrappers_matter() or bool(before and before["wrappers"])
        return Usage.of(self.settings.env, self.plants.training.dt, matter)

    def write_summary(self, status: str, error: str | None = None) -> Summary:
        return self.status.write(status, self.figures(), error)

    def _seconds_left(self) -> float | None:
        """In warm-up, it follows from the steps so far and from a trial of the update."""
        h, left = self.settings.hparams, max(self.settings.steps - self.steps, 0)
        if speed := self.clock.speed():
            return round(left / speed, 1)
        if not (speed := self.clock.warmup_speed()):
            return None
        updates = (self.settings.steps - h.warmup_steps) // h.update_every * h.updates_per_step
        return round(left / speed + updates * self.learner.seconds_per_update, 1)

    def figures(self) -> Summary:
        return {
            "steps": self.steps,
            "target_steps": self.settings.steps,
            "updates": self.learner.updates,
            "skipped_episodes": self.skipped_episodes,
            "skipped_evaluation_episodes": self.skipped_evaluations,
            "eval_return": self.results.last_return,
            "best_eval_return": self.results.best_return,
            "baseline": self.baseline and self.baseline.beside(self.results.last_returns),
            "action_gap": self.results.action_gap,
            "train_return": self.monitor.recent_return,
            "steps_per_second": self.clock.speed(),
            "warmup_steps_per_second": self.clock.warmup_speed(),
            "seconds_left": self._seconds_left(),
            "seconds": round(self.clock.seconds, 3),
            "eval_seconds": self.results.seconds,
            "backend": self.learner.backend,
            "graphs": bool(self.learner.backends),
            "checkpoint_step": self.checkpoint_step,
        }

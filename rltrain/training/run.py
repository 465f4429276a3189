"""A run: its parts, one step, one update, and the figures that it reports.

build.py makes the parts, and loop.py decides what the run does next.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from rltrain.agents.base import Selection, share_of_rate
from rltrain.config.schema import Hparams, Settings
from rltrain.config.stored import OPERATIONAL, dotted
from rltrain.config.unused import applicable
from rltrain.evaluation.baseline import Baseline
from rltrain.logs.logged import Logged
from rltrain.policy.policy import Policy, Usage
from rltrain.replay.buffer import Replay
from rltrain.replay.transitions import Steps
from rltrain.runs.folder import RunFolder, Summary
from rltrain.runs.sinks import Sink
from rltrain.runs.status import Status
from rltrain.support.state import Stateful
from rltrain.training.callbacks import Callbacks
from rltrain.training.collector import Collector, Monitor
from rltrain.training.device import Hardware
from rltrain.training.diagnostics import Diagnostics
from rltrain.training.environments import RunEnvironments
from rltrain.training.evaluation import Evaluator, Results
from rltrain.training.learner import Updater
from rltrain.training.timetable import Timetable


@dataclass
class Run:
    """Holds all the parts of one run, and counts its steps."""

    settings: Settings
    folder: RunFolder
    hardware: Hardware
    timetable: Timetable
    # These parts train.
    envs: RunEnvironments | None  # A run on a log alone has none.
    collector: Collector | None  # Without one, a step does nothing but earn an update.
    replay: Replay | None
    logged: Logged | None  # These transitions come from `data.path`.
    updater: Updater
    schedule: "Schedule"
    # These parts evaluate and keep the policy.
    policy: Policy  # This is a snapshot on the CPU, which `refresh_policy` brings up to date.
    evaluator: Evaluator | None
    baseline: Baseline | None
    make_video: Callable[[], bytes] | None
    results: Results
    # These parts watch and report.
    monitor: Monitor
    clock: "Clock"
    sinks: Sink
    status: Status
    diagnostics: Diagnostics
    callbacks: Callbacks | None

    steps: int = 0
    checkpoint_step: int | None = None
    skipped_evaluations: int = 0  # These episodes failed, and were replaced by later seeds.

    def step(self) -> None:
        """Steps every environment once, and counts the updates that this earns."""
        before = self.steps
        if self.collector:
            steps, outcome = self.collector.collect()
            self.steps = self.collector.steps
            self.schedule.observe(steps, before, self.steps)
            ends_or_begins_episode = len(steps.ended) or steps.length[0] == 1
            if ends_or_begins_episode or self.diagnostics.needs_every_step:
                self.diagnostics.observe(steps, outcome)
            if self.callbacks and len(steps.ended):
                self.callbacks.note_episodes(steps, outcome)
        else:
            self.steps += 1
            self.schedule.observe(None, before, self.steps)
        self.clock.tick(self.steps - before, timed=before >= self.settings.hparams.warmup_steps)
        if time.monotonic() >= self.status.next_show:
            self.status.show(self.figures())

    def update(self) -> None:
        """Makes one of the updates that are owed."""
        progress = self.schedule.progress(self.steps, self.settings.steps)
        sigma = self.collector.sigma if self.collector else 0.0
        self.updater.update(progress, sigma)
        self.schedule.owed -= 1

    def can_update(self) -> bool:
        """Replay can be empty after a step, since n-step returns hold transitions back."""
        return self.replay is None or len(self.replay) > 0

    def is_over(self) -> bool:
        """Returns whether the run has made all its steps, or has reason to end before that."""
        goal = self.settings.stop_at_return
        score = self.results.last_return
        has_reached_goal = goal is not None and score is not None and score >= goal
        return has_reached_goal or bool(self.stopped_by) or self.steps >= self.settings.steps

    @property
    def stopped_by(self) -> str | None:
        """The name of the callback that has stopped the run, if one has."""
        return self.callbacks.stopped_by if self.callbacks else None

    def call_back(self) -> None:
        """Makes the calls that the user's callbacks are owed."""
        assert self.callbacks
        with self.clock.paused():
            self.callbacks.call(self.steps, self.folder, self.sinks)
        if self.stopped_by:
            self.timetable.next_due = self.steps

    def open(self) -> None:
        """Brings the folder's files in line with the run's state, be it new or loaded."""
        config = asdict(self.settings) | {"out": None, "jobs": 1}
        if self.folder.summary.exists():  # It must never say "finished" beside new settings.
            self.write_summary("running")
        self.folder.write_config(config)
        self.write_summary("running")
        self.results.rewrite(self.steps)
        shown = dotted(applicable(config))
        self.sinks.open(self.steps, {key: shown[key] for key in shown if key not in OPERATIONAL})
        self.diagnostics.check_setup()
        self.clock.restart()
        self.timetable.note_saved(self.clock.seconds)

    def prepare(self) -> None:
        """Compiles before the first step, so that real hardware never waits in mid-episode."""
        if self.is_over():
            return
        hparams = self.settings.hparams
        steps_left = self.settings.steps - max(self.steps, hparams.warmup_steps)
        example = None
        if self.collector:
            shape = self.settings.env.num_envs, self.collector.memory.size
            example = np.random.default_rng(0).random(shape, np.float32)
        with self.clock.paused():
            self.updater.prepare(steps_left * hparams.updates_per_step, example)

    def make_way_for_evaluation(self) -> None:
        """Ends training's episodes, if evaluation may move the environment under them."""
        if self.collector and self.envs and self.envs.may_be_shared:
            self.collector.end_episodes(self.collector.envs.all_copies)

    def steps_at_stake(self) -> int:
        """Returns the age, in the run's steps, of the oldest episode that evaluation would end."""
        if self.collector and self.envs and self.envs.may_be_shared:
            return int(self.collector.episodes.lengths.max()) * self.collector.envs.size
        return 0

    def refresh_policy(self) -> None:
        """Copies the selected weights into `policy`."""
        self.updater.check_finite()  # A diverged run must not replace a good file.
        weights = dict(self.schedule.selection.weights())
        for name in weights.keys() & {"normalizer.mean", "normalizer.std"}:
            # The further entries belong to observations that only the critics see.
            weights[name] = weights[name][: self.policy.memory.size]
        self.policy.load_state_dict({"step": self.steps, "weights": weights})
        self.policy.usage = self._usage()
        self.schedule.selection.complete(self.policy)

    def _usage(self) -> Usage:
        if not self.envs:
            return Usage.of(self.settings.env, dt=None, wrappers_matter=False)
        # The wrappers may have shown their effect only before a resume.
        earlier = self.results.policies.get("latest", {}).get("usage")
        wrappers_matter = self.envs.wrappers_matter() or bool(earlier and earlier["wrappers"])
        return Usage.of(self.settings.env, self.envs.training.dt, wrappers_matter)

    def write_metrics(self) -> None:
        """Logs each metric's mean since the last call, and checks the means for known faults."""
        means = self._scheduled_values() | self.updater.take_means()
        means |= self.monitor.take_means() | self.clock.take_means()
        if self.skipped_episodes:
            means["train/skipped_episodes"] = self.skipped_episodes
        if self.logged and len(self.logged.held_out):
            self.refresh_policy()
            self.results.action_gap = self.logged.action_gap(self.policy.network)
            means["data/action_gap"] = self.results.action_gap
        self.sinks.scalars(self.steps, means)
        self.diagnostics.check(self.steps, means, self.monitor.recent_return, self.largest_reward)
        if self.collector and self.monitor.recent_return is None:
            length = self.steps // self.settings.env.num_envs
            self.diagnostics.check_first_episode(length, self.is_over())
        self.timetable.done_at["log"] = self.steps

    def _scheduled_values(self) -> dict[str, float]:
        """Returns the rates and the noise at this step, where they change during the run."""
        hparams = self.settings.hparams
        values = {}
        if hparams.lr_schedule != "constant":
            share = share_of_rate(hparams, self.schedule.progress(self.steps, self.settings.steps))
            values["hparams/actor_lr"] = share * hparams.actor_lr
            if self.replay is not None:  # Only an algorithm with replay has critics.
                values["hparams/critic_lr"] = share * hparams.critic_lr
        if self.collector and self.settings.noise and self.settings.noise.decay_steps:
            values["noise/sigma"] = self.collector.sigma
        return values

    @property
    def skipped_episodes(self) -> int:
        return self.collector.envs.failures.count if self.collector else 0

    @property
    def largest_reward(self) -> float:
        if self.collector:
            return self.collector.largest_reward
        return self.logged.largest_reward if self.logged else 0.0

    def write_summary(self, status: str, error: str | None = None) -> Summary:
        return self.status.write(status, self.figures(), error)

    def figures(self) -> Summary:
        """Returns the part of summary.json that changes as the run goes on."""
        return {
            "steps": self.steps,
            "target_steps": self.settings.steps,
            "stopped_by": self.stopped_by,
            "updates": self.updater.updates,
            "skipped_episodes": self.skipped_episodes,
            "skipped_evaluation_episodes": self.skipped_evaluations,
            "eval_return": self.results.last_return,
            "best_eval_return": self.results.best_return,
            "baseline": self.baseline.beside(self.results.last_returns) if self.baseline else None,
            "verdict": self.policy.verdict,
            "action_gap": self.results.action_gap,
            "train_return": self.monitor.recent_return,
            "steps_per_second": self.clock.speed(),
            "warmup_steps_per_second": self.clock.warmup_speed(),
            "seconds_left": self._seconds_left(),
            "seconds": round(self.clock.seconds, 3),
            "eval_seconds": self.results.seconds,
            "backend": self.updater.backend,
            "graphs": bool(self.updater.backends),
            "checkpoint_step": self.checkpoint_step,
        }

    def _seconds_left(self) -> float | None:
        steps_left = max(self.settings.steps - self.steps, 0)
        speed = self.clock.speed()
        if speed:
            return round(steps_left / speed + self._evaluation_seconds_left(), 1)
        # In warm-up no update has been made, so the updates' time comes from a trial.
        warmup_speed = self.clock.warmup_speed()
        if not warmup_speed:
            return None
        updating = self.schedule.earned_by(self.settings.steps) * self.updater.seconds_per_update
        return round(steps_left / warmup_speed + updating + self._evaluation_seconds_left(), 1)

    def _evaluation_seconds_left(self) -> float:
        """Until an evaluation has been timed, training's episodes and warm-up stand in for it."""
        last = max(self.timetable.done_at["evaluation"], 0)
        if not self.evaluator or (self.is_over() and last == self.steps):
            return 0.0
        length = self.evaluator.envs.time_limit or 0.0
        if self.results.rows:
            length = self.results.rows[-1].length_mean
        elif self.collector and self.collector.episodes.numbers.any():
            length = self.steps / int(self.collector.episodes.numbers.sum())
        every = self.settings.eval.every
        interim = max((self.settings.steps - 1) // every - last // every, 0)
        episodes = interim * self.settings.eval.interim_episodes(length)
        episodes += self.settings.eval.episodes
        speed = self.evaluator.speed or self.clock.warmup_speed() or math.inf
        return episodes * length / speed


class Schedule:
    """Counts the updates that are owed: after warm-up, a round every `update_every` steps."""

    def __init__(self, hparams: Hparams, selection: Selection) -> None:
        self.hparams = hparams
        self.selection = selection
        self.owed = 0

    def observe(self, steps: Steps | None, before: int, total: int) -> None:
        """Sees the run go from step `before` to `total`. The selection may hold updates back."""
        earned = self.earned_by(total) - self.earned_by(before)
        self.owed += self.selection.observe(steps, before, total, earned)

    def earned_by(self, step: int) -> int:
        """Returns the number of updates that all the steps up to this one earn."""
        rounds = max(step - self.hparams.warmup_steps, 0) // self.hparams.update_every
        return rounds * self.hparams.updates_per_step

    def progress(self, step: int, last_step: int) -> float:
        """Returns the share of the steps after warm-up that came before this one."""
        warmup = self.hparams.warmup_steps
        return max(min(step, last_step) - 1 - warmup, 0) / max(last_step - warmup, 1)

    def state_dict(self) -> dict[str, Any]:
        return {"owed": self.owed} | self.selection.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.owed = state["owed"]
        self.selection.load_state_dict(state)


class Clock(Stateful):
    """Times a run, across resumes. Its speed leaves out warm-up, compiling and evaluation."""

    SAVED = ("seconds", "timed_seconds", "timed_steps", "lap_start")

    def __init__(self) -> None:
        self.seconds = 0.0  # This is the whole wall time.
        self.timed_seconds = 0.0
        self.timed_steps = 0
        self.lap_start = [0, 0.0]  # These were the timed steps and seconds at the last log.
        self.warmup_seconds = 0.0
        self.warmup_steps = 0
        self.restart()

    def restart(self) -> None:
        """Leaves the time since the last tick uncounted."""
        self.last_tick = time.perf_counter()

    def tick(self, steps: int, timed: bool) -> None:
        """Counts the time since the last tick, in which `steps` were made."""
        now = time.perf_counter()
        elapsed = now - self.last_tick
        self.last_tick = now
        self.seconds += elapsed
        if timed:
            self.timed_seconds += elapsed
            self.timed_steps += steps
        else:
            self.warmup_seconds += elapsed
            self.warmup_steps += steps

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Counts the block as wall time, but not towards the speed."""
        start = time.perf_counter()
        yield
        pause = time.perf_counter() - start
        self.seconds += pause
        self.last_tick += pause

    def speed(self) -> float | None:
        return self.timed_steps / self.timed_seconds if self.timed_steps else None

    def warmup_speed(self) -> float | None:
        return self.warmup_steps / self.warmup_seconds if self.warmup_steps else None

    def take_means(self) -> dict[str, float]:
        """Returns the speed since the last call."""
        steps = self.timed_steps - self.lap_start[0]
        seconds = self.timed_seconds - self.lap_start[1]
        self.lap_start = [self.timed_steps, self.timed_seconds]
        return {"time/steps_per_second": steps / seconds} if steps and seconds else {}

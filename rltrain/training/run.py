"""A run's parts, and what the loop does with them now and then: log, evaluate and save."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from rltrain.agents.learning.hardware import Hardware
from rltrain.agents.learning.learner import Learner
from rltrain.agents.schedule import Schedule
from rltrain.config.compare import OPERATIONAL, dotted
from rltrain.config.schema import Settings
from rltrain.controllers.policy import Policy, Usage
from rltrain.data.logs.logged import Logged
from rltrain.data.replay.replay import Replay
from rltrain.evaluation.baseline import Baseline
from rltrain.evaluation.scores import Score, notices, summarize
from rltrain.runs import tensor_file
from rltrain.runs.folder import RunFolder, Summary
from rltrain.runs.sinks.base import Sink
from rltrain.runs.status import Status
from rltrain.runs.tensor_file import State
from rltrain.support.errors import BadInput, RunFailed
from rltrain.training.clock import Clock
from rltrain.training.collector import Collector
from rltrain.training.diagnostics import Diagnostics
from rltrain.training.evaluator import Evaluator
from rltrain.training.monitor import Monitor
from rltrain.training.offline import Offline
from rltrain.training.plants import Plants
from rltrain.training.results import Results

if TYPE_CHECKING:
    from rltrain.agents.learning.unroller import Unroller

LONGEST_UNSAVED = 600  # seconds; a slow simulator may take hours for checkpoint.every steps


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


@dataclass
class Run:
    settings: Settings
    folder: RunFolder
    hardware: Hardware
    # The parts that train.
    replay: Replay | None
    learner: "Learner | Unroller"
    collector: Collector | Offline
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

    @property
    def steps(self) -> int:
        return self.collector.steps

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
        if isinstance(self.collector, Collector):
            shape = self.settings.env.num_envs, self.collector.history.size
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

    def is_due(self, task: str, every: int) -> bool:
        """Every so many steps (never, for 0), and once more at the end."""
        last, steps = self.done_at[task], self.collector.steps
        return steps > last and (self.is_over() or (every > 0 and steps // every > last // every))

    def note_next_task(self) -> None:
        """Call it when none is due. It only saves asking each of them again at every step."""
        s = self.settings
        every = {"log": s.log.every, "checkpoint": s.checkpoint.every}
        if self.evaluator:
            every["evaluation"] = s.eval.every
        due = ((self.done_at[task] // n + 1) * n for task, n in every.items() if n)
        self.next_task = min(s.steps, *due)

    def is_quiet(self) -> bool:
        return self.collector.steps < self.next_task and not self._is_long_unsaved()

    def _is_long_unsaved(self) -> bool:
        return self.clock.seconds > self.saved_seconds + LONGEST_UNSAVED

    def needs_evaluating(self) -> bool:
        if not (self.evaluator and self.is_due("evaluation", self.settings.eval.every)):
            return False
        if not (collector := self._collector_to_interrupt()) or self.is_over():
            return True
        # An episode that spans a whole interval is waited for, or none would ever be played out.
        longest = int(collector.episodes.lengths.max()) * collector.plant.size
        return not longest or longest < self.steps - max(self.done_at["evaluation"], 0)

    def _collector_to_interrupt(self) -> Collector | None:
        """If evaluation may leave the plant elsewhere, training's episode cannot go on after it."""
        if self.plants and self.plants.may_be_one_machine and isinstance(self.collector, Collector):
            return self.collector
        return None

    def _make_way_for_evaluation(self) -> None:
        if collector := self._collector_to_interrupt():
            collector.give_up(collector.plant.all_copies)

    def needs_saving(self) -> bool:
        every = self.settings.checkpoint.every
        is_slow = every > 0 and self._is_long_unsaved()
        return self.is_due("checkpoint", 1 if is_slow else every)

    def step(self) -> None:
        before, steps = self.steps, None
        if played := self.collector.collect():
            steps, outcome = played
        self.schedule.observe(steps, before, total=self.steps)
        if steps:
            self.diagnostics.observe(steps, outcome)
        self.clock.tick(self.steps - before, timed=before >= self.settings.hparams.warmup_steps)
        self.status.show_if_due(self.figures)

    def write_metrics(self) -> None:
        means = self.learner.take_means() | self.monitor.take_means() | self.clock.take_means()
        if self.collector.skipped:
            means["train/skipped_episodes"] = self.collector.skipped
        if (gap := self._action_gap()) is not None:
            means["data/action_gap"] = self.results.action_gap = gap
        self.sinks.scalars(self.steps, means)
        self.diagnostics.check(
            self.steps, means, self.monitor.recent_return, self.collector.largest_reward
        )
        if self.monitor.recent_return is None and isinstance(self.collector, Collector):
            self.diagnostics.no_episode_has_ended(
                self.steps // self.settings.env.num_envs, self.is_over()
            )
        self.done_at["log"] = self.steps

    def _action_gap(self) -> float | None:
        if not self.logged or not len(self.logged.held_out):
            return None
        self._refresh_policy()
        return self.logged.action_gap(self.policy.network)

    def score_baseline(self, interrupted: Callable[[], bool]) -> None:
        assert self.baseline
        self._make_way_for_evaluation()
        with self.clock.left_out():
            self.baseline.score(interrupted)
        if self.baseline.returns:
            self.sinks.scalars(self.steps, {"eval/baseline": self.baseline.mean})

    def evaluate(self, interrupted: Callable[[], bool]) -> None:
        assert self.evaluator
        seed, count = self.settings.eval.seed, self.settings.eval.episodes
        self._make_way_for_evaluation()
        with self.clock.left_out():
            self._refresh_policy()
            scores, biases = [], []
            for episode in self.evaluator.episodes(self.policy):
                if interrupted():
                    return  # still due when the run is resumed
                scores.append(Score.of(episode))
                if self.evaluator.value:
                    biases.append(self.evaluator.bias(self.policy, episode))
                self.status.show_evaluation(len(scores), count)
            self.skipped_evaluations += scores[-1].seed + 1 - seed - count
            row = summarize(self.steps, scores)
            returns = {score.seed: score.total for score in scores}
            self.results.add(row, returns, self.policy, self.clock.seconds)
            scalars = {
                "eval/return": row.return_mean,
                "eval/baseline": self.baseline.mean if self.baseline else None,
                "eval/length": row.length_mean,
                "eval/success_rate": row.success_rate,
                "q/bias": sum(biases) / count if biases else None,
            }
            self.sinks.scalars(self.steps, {k: v for k, v in scalars.items() if v is not None})
            self.done_at["evaluation"] = self.steps
            for kind, notice in notices(scores, self.settings.env.wanted_length):
                self.diagnostics.once(kind, notice)
            self._film()

    def _film(self) -> None:
        try:
            if self.film:
                self.sinks.gif(self.steps, "eval/video", self.film())
        except BadInput as error:
            self.diagnostics.once("video", f"Training goes on without videos. {error}")

    def _refresh_policy(self) -> None:
        self.learner.check_finite()  # a diverged run must not replace a good file
        weights = dict(self.schedule.weights())
        for name in weights.keys() & {"normalizer.mean", "normalizer.std"}:
            weights[name] = weights[name][: self.policy.history.size]  # the rest is the critics'
        self.policy.load_state_dict({"step": self.steps, "weights": weights})
        self.policy.usage = self._usage()

    def _usage(self) -> Usage:
        if not self.plants:
            return Usage.of(self.settings.env, dt=None, wrappers_matter=False)
        before = self.results.policies.get("latest", {}).get("usage")  # perhaps before a resume
        matter = self.plants.wrappers_matter() or bool(before and before["wrappers"])
        return Usage.of(self.settings.env, self.plants.training.dt, matter)

    def save(self) -> None:
        self.clock.tick(0, timed=self.clock.timed_steps > 0)
        self._refresh_policy()
        self.results.keep("latest", self.policy)
        self.done_at["checkpoint"] = self.steps
        state = {
            key: part.state_dict() if part is not None else None
            for key, part in self.parts().items()
        }
        tensor_file.save(self.folder.checkpoint, "checkpoint", state | self.facts())
        self.checkpoint_step, self.saved_seconds = self.steps, self.clock.seconds

    def parts(self) -> dict[str, Stateful | None]:
        """What a checkpoint holds, with `facts`. The keys are a stored format: see upgrade.py."""
        return {
            "logged": self.logged,  # first, since it refuses a file that has changed
            "learner": self.learner,
            "replay": self.replay,
            "collector": self.collector,  # after replay, since loading it may add rows there
            "schedule": self.schedule,
            "monitor": self.monitor,
            "clock": self.clock,
            "diagnostics": self.diagnostics,
            "results": self.results,
            "baseline": self.baseline,
            "sinks": self.sinks,
        }

    def facts(self) -> State:
        return {
            "settings": asdict(self.settings),
            "spaces": self.policy.spaces(),
            "device": self.hardware.device.type,
            "precision": self.hardware.precision,
            "backend": self.learner.backend,
            "done_at": self.done_at,
            "changes": self.status.changes,
            "skipped_evaluations": self.skipped_evaluations,
        }

    def finish(self) -> None:
        self.save()
        if not self.learner.updates and self.steps >= self.settings.steps:
            raise RunFailed(
                "the run has made no updates, so its policy is untrained. Resume it with steps= "
                f"above {self.schedule.first_update()}."
            )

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
            "skipped_episodes": self.collector.skipped,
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

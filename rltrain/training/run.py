"""A run's parts, and what the loop does with them now and then: log, evaluate and save."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from itertools import takewhile
from typing import Any

import numpy as np

from rltrain import storage
from rltrain.envs.episodes import Step
from rltrain.errors import BadInput
from rltrain.runs.board import Board
from rltrain.runs.folder import RunFolder
from rltrain.settings import OPERATIONAL, Settings, dotted
from rltrain.training import build, video
from rltrain.training.diagnostics import Diagnostics
from rltrain.training.evaluation import Evaluator, cap_notice, summarize
from rltrain.training.hardware import check_memory, choose
from rltrain.training.monitor import Clock, Monitor
from rltrain.training.results import Results
from rltrain.training.status import Display, Status

# In the order of loading: the collector may store steps, which the learner's sampler must see.
PARTS = ("learner", "collector", "schedule", "monitor", "clock", "diagnostics", "results", "board")
LONGEST_UNSAVED = 600  # seconds; a slow simulator may take hours for checkpoint.every steps


class Run:
    def __init__(
        self, settings: Settings, folder: RunFolder, display: Display, stack: ExitStack, slot: int
    ) -> None:
        self.settings, self.folder = settings, folder
        # Environments come first: a process that has started CUDA cannot safely fork.
        env, fleet, eval_env = build.environments(settings, stack)
        sizes = (env.observations.size, env.actions.size)
        self.hardware = choose(settings, slot)
        stack.enter_context(self.hardware.in_use())
        check_memory(settings, *sizes, self.hardware.device)

        self.learner = build.learner(settings, *sizes, self.hardware, display.warn)
        self.collector = build.collector(settings, env, fleet, self.learner, display.warn)
        self.schedule = build.schedule(settings, self.learner)
        self.policy = build.policy(settings, env)
        self.evaluator = eval_env and Evaluator(
            eval_env, settings.eval.max_steps, self.learner.value, settings.hparams.gamma
        )
        self.monitor, self.clock = Monitor(), Clock()
        self.diagnostics = Diagnostics(settings, env, self.collector, display.warn)
        self.results, self.board = Results(folder), Board(folder.path)
        self.status = Status(folder, display, self.hardware, self.figures)
        self.spaces = [env.observations.describe(), env.actions.describe()]
        self.done_at = {"log": 0, "evaluation": 0, "checkpoint": 0}

    @property
    def steps(self) -> int:
        return self.collector.steps

    def open(self) -> None:
        """Brings the folder's files in line with the state, be it new or loaded."""
        config = asdict(self.settings) | {"out": None, "jobs": 1}
        if self.folder.summary.exists():  # it must not say "finished" beside new settings
            self.status.write("running")
        self.folder.write_config(config)
        self.status.write("running")
        self.results.rewrite()
        self.board.open(
            self.steps, {k: v for k, v in dotted(config).items() if k not in OPERATIONAL}
        )
        self.diagnostics.check_setup()
        self.clock.restart()
        self.saved_seconds = self.clock.seconds

    def is_over(self) -> bool:
        goal, score = self.settings.stop_at_return, self.results.last_return
        reached = goal is not None and score is not None and score >= goal
        return reached or self.steps >= self.settings.steps

    def is_due(self, task: str, every: int) -> bool:
        """Every so many steps (never, for 0), and once more at the end."""
        last, steps = self.done_at[task], self.collector.steps
        return steps > last and (self.is_over() or (every > 0 and steps // every > last // every))

    def needs_saving(self) -> bool:
        every = self.settings.checkpoint.every
        is_slow = every > 0 and self.clock.seconds > self.saved_seconds + LONGEST_UNSAVED
        return self.is_due("checkpoint", 1 if is_slow else every)

    def observe(self, steps: list[Step], intended: np.ndarray | None) -> None:
        self.monitor.observe(steps, intended)
        self.clock.tick(len(steps), timed=intended is not None)
        self.status.beat()

    def log(self) -> None:
        means = self.learner.take_means() | self.monitor.take_means() | self.clock.take_means()
        self.board.scalars(self.steps, means)
        self.diagnostics.check(means, self.monitor.recent_return)
        self.done_at["log"] = self.steps

    def evaluate(self, interrupted: Callable[[], bool]) -> None:
        assert self.evaluator
        seed, count = self.settings.eval.seed, self.settings.eval.episodes
        with self.clock.left_out():
            self._refresh_policy()
            played = self.evaluator.episodes(self.policy, seed, count)
            episodes = list(takewhile(lambda _: not interrupted(), played))
            if len(episodes) < count:
                return  # still due when the run is resumed
            row = summarize(self.steps, episodes)
            self.results.add(row, self.policy, self.clock.seconds)
            scalars = {
                "eval/return": row.return_mean,
                "eval/length": row.length_mean,
                "eval/success_rate": row.success_rate,
                "q/bias": sum(episode.bias or 0.0 for episode in episodes) / count,
            }
            self.board.scalars(self.steps, {k: v for k, v in scalars.items() if v is not None})
            self.diagnostics.once("cap", cap_notice(episodes))
            if self.settings.eval.video:
                self._film()
        self.done_at["evaluation"] = self.steps

    def _film(self) -> None:
        try:
            self.board.gif(self.steps, "eval/video", video.gif(self.settings, self.folder))
        except BadInput as error:
            self.diagnostics.once("video", f"Training goes on without videos. {error}")

    def _refresh_policy(self) -> None:
        self.learner.check_finite()  # a diverged run must not replace a good file
        self.policy.load_state_dict({"step": self.steps, "weights": self.schedule.weights()})

    def save(self) -> None:
        self.clock.tick(0, timed=self.clock.timed_steps > 0)
        self._refresh_policy()
        self.results.keep("latest", self.policy)
        self.done_at["checkpoint"] = self.steps
        storage.save(self.folder.checkpoint, "checkpoint", self.state_dict())
        self.status.checkpoint_step, self.saved_seconds = self.steps, self.clock.seconds

    def finish(self) -> None:
        self.save()
        self.diagnostics.check_end()

    def figures(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "target_steps": self.settings.steps,
            "updates": self.learner.updates,
            "eval_return": self.results.last_return,
            "best_eval_return": self.results.best_return,
            "train_return": self.monitor.recent_return,
            "steps_per_second": self.clock.speed(),
            "seconds": round(self.clock.seconds, 3),
            "eval_seconds": self.results.seconds,
            "graphs": self.learner.use_graphs,
        }

    def state_dict(self) -> storage.State:
        parts = {name: getattr(self, name).state_dict() for name in PARTS}
        own = {"settings": asdict(self.settings), "spaces": self.spaces, "done_at": self.done_at}
        return parts | own | {"precision": self.hardware.precision}

    def load_state_dict(self, state: storage.State) -> None:
        if state["spaces"] != self.spaces:
            raise BadInput(
                f"The environment's spaces have changed since {self.folder.checkpoint} was saved. "
                "Restore the environment, or start a new run."
            )
        self.done_at = state["done_at"]
        self.status.checkpoint_step = self.done_at["checkpoint"]
        for name in PARTS:
            getattr(self, name).load_state_dict(state[name])

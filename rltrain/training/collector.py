"""Explores the plant and hands what happens to replay."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rltrain.controllers.history import History
from rltrain.controllers.noise import Exploration
from rltrain.controllers.normalizer import RunningMoments
from rltrain.data.replay.replay import Replay
from rltrain.data.transitions import Steps, Transitions
from rltrain.plants.base import Outcome, Plant
from rltrain.support.arrays import Array, beside, with_rows
from rltrain.training.episodes import Episodes
from rltrain.training.monitor import Monitor
from rltrain.training.writers import Writer


@dataclass
class Collector:
    plant: Plant
    episodes: Episodes
    history: History
    act: Callable[[Array], Array]  # from the policy's inputs to the actor's outputs
    noise: Exploration
    writer: Writer
    replay: Replay
    moments: RunningMoments | None
    observe_rewards: Callable[[Transitions], None] | None
    monitor: Monitor
    warmup_steps: int
    starts_trained: bool  # if so, the policy plays the warm-up too
    no_rerun: str | None  # why loading may not restore an episode by repeating its actions
    steps: int = 0
    largest_reward: float = 0.0
    inputs: Array = None  # the policy's, for the next step
    # The next actions, with and without noise. They are kept until the step has been made, so that
    # a run which is saved after a simulator's failure tries the very same step again.
    chosen: tuple[Array, Array | None] | None = None
    new_episodes: list[str] = field(default_factory=list)  # why loading could not restore them

    def collect(self) -> tuple[Steps, Outcome]:
        """A step of every copy."""
        # First comes all that runs the user's code. If that fails, nothing is half done.
        if len(self.episodes.due):
            self._begin_episodes()
        self.chosen = actions, noise_free = self.chosen or self._choose()
        in_units = self.plant.actions.scale(self.history.command(self.inputs, actions))
        outcome = self.plant.step(in_units)
        next_inputs = self.history.advance(self.inputs, actions, outcome.obs)
        over, *_ = after = self.episodes.after(outcome)
        results = outcome.reward, next_inputs, outcome.terminated, outcome.is_step
        names = self.plant.settings.keep_info
        info = outcome.infos.kept(names, outcome.is_step) if names else None
        steps = Steps(self.inputs, actions, *results, *after, info)
        transitions = self.writer.write(steps, outcome)

        self.episodes.advance(in_units, outcome.obs, after)
        self.inputs, self.chosen = next_inputs, None
        self.steps += self.plant.size
        if len(over):
            self.steps -= int(np.count_nonzero(~(outcome.is_step | outcome.truncated)))
            self.noise.new_episodes(over)
        self._store(transitions)
        self.monitor.observe(steps, outcome, noise_free)
        return steps, outcome

    def _begin_episodes(self) -> None:
        due = self.episodes.due
        first = self.history.start(self.episodes.begin())
        self.inputs = first if len(due) == self.plant.size else with_rows(self.inputs, due, first)

    def _choose(self) -> tuple[Array, Array | None]:
        """Random actions have no noise-free ones."""
        if self.steps < self.warmup_steps and not self.starts_trained:
            return beside(self.noise.random(), self.inputs), None
        outputs, after_warmup = self.act(self.inputs), max(self.steps - self.warmup_steps, 0)
        return self.noise.perturb(outputs, after_warmup), self.noise.noise_free(outputs)

    def _store(self, batches: list[Transitions]) -> None:
        for rows in batches:
            if not len(rows.reward):
                continue
            self.replay.add(rows)
            self.largest_reward = max(self.largest_reward, *map(abs, rows.reward.tolist()))
            if self.moments:
                self.moments.observe(rows.obs)
            if self.observe_rewards:
                self.observe_rewards(rows)

    @property
    def sigma(self) -> float:
        return self.noise.sigma(max(self.steps - self.warmup_steps, 0))

    @property
    def skipped(self) -> int:
        return self.plant.failures.count

    def give_up(self, copies: np.ndarray) -> None:
        """Their episodes end here, as if their time had run out."""
        self._store(self.writer.cut(copies))
        self.episodes.end(copies)
        self.noise.new_episodes(copies)
        self.chosen = None

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "largest_reward": self.largest_reward,
            "inputs": self.inputs,
            "chosen": self.chosen,
            "skipped": self.skipped,
            "moments": self.moments and self.moments.state_dict(),
            "episodes": self.episodes.state_dict(),
            "noise": self.noise.state_dict(),
            "writer": self.writer.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps, self.largest_reward = state["steps"], state["largest_reward"]
        self.inputs, self.chosen = state["inputs"], state["chosen"]
        self.plant.failures.count = state["skipped"]
        if self.moments and state["moments"]:
            self.moments.load_state_dict(state["moments"])
        self.noise.load_state_dict(state["noise"])
        self.writer.load_state_dict(state["writer"])
        for reason, copies in self.episodes.restore(state["episodes"], self.no_rerun).items():
            self.new_episodes.append(reason)
            self.give_up(copies)

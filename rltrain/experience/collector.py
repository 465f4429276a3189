"""Explores the environments and hands what happens to replay."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rltrain.envs.episodes import Step
from rltrain.envs.group import EnvGroup
from rltrain.experience.noise import Exploration
from rltrain.experience.writers import Writer
from rltrain.networks.normalizer import RunningMoments
from rltrain.replay.replay import Replay
from rltrain.replay.store import Transition


@dataclass
class Collector:
    envs: EnvGroup
    act: Callable[[np.ndarray], np.ndarray]  # from observations to the actor's outputs
    noises: Sequence[Exploration]  # one for each environment
    writers: Sequence[Writer]  # likewise
    replay: Replay
    moments: RunningMoments | None
    observe_reward: Callable[[Transition], None] | None
    warmup_steps: int
    replay_episode: bool  # whether loading may restore an episode by repeating its actions
    starts_trained: bool  # if so, the policy plays the warm-up too
    steps: int = 0
    largest_reward: float = 0.0
    # The next actions, with and without noise. They are kept until the step has been made, so that
    # a run which is saved after a simulator's failure tries the very same step again.
    chosen: tuple[list[np.ndarray], np.ndarray | None] | None = None
    new_episodes: set[str] = field(default_factory=set)  # why loading could not restore them

    def collect(self) -> tuple[list[Step], np.ndarray | None]:
        """A step in each environment, less those that failed, and the noise-free actions."""
        # First comes all that runs the user's code. If that fails, nothing is half done.
        self.chosen = actions, noise_free = self.chosen or self._choose(self.envs.observe())
        steps = self.envs.step(actions)
        for step, writer in zip(steps, self.writers, strict=True):
            writer.prepare(step)

        self.envs.record(steps)
        self.steps, self.chosen = self.steps + len(steps), None
        for step, noise, writer in zip(steps, self.noises, self.writers, strict=True):
            self._store(writer.write(step) if step else writer.flush())
            if step is None or step.done:
                noise.new_episode()
        return [step for step in steps if step], noise_free

    def _choose(self, obs: np.ndarray) -> tuple[list[np.ndarray], np.ndarray | None]:
        """Random actions have no noise-free ones."""
        after_warmup = max(self.steps - self.warmup_steps, 0)
        if self.steps < self.warmup_steps and not self.starts_trained:
            return [noise.uniform() for noise in self.noises], None
        outputs = self.act(obs)
        pairs = zip(self.noises, outputs, strict=True)
        actions = [noise.perturb(output, after_warmup) for noise, output in pairs]
        return actions, self.noises[0].noise_free(outputs)

    def _store(self, transitions: Iterable[Transition]) -> None:
        for transition in transitions:
            self.replay.add(transition)
            self.largest_reward = max(self.largest_reward, abs(transition.reward))
            if self.moments:
                self.moments.observe(transition.obs)
            if self.observe_reward:
                self.observe_reward(transition)

    @property
    def sigma(self) -> float:
        return self.noises[0].sigma(max(self.steps - self.warmup_steps, 0))

    @property
    def skipped(self) -> int:
        return self.envs.failures.count

    @property
    def episode_length(self) -> int:
        """Of the longest episode that is in progress."""
        return max(record.length for record in self.envs.records)

    def start_new_episodes(self) -> None:
        """Those in progress end here, as if their time had run out."""
        for i, record in enumerate(self.envs.records):
            if record.obs is not None:
                record.go_to(record.episode + 1)
                self._abandon(i)

    def _abandon(self, i: int) -> None:
        self.chosen = None
        self.writers[i].prepare(None)
        self._store(self.writers[i].flush())
        self.noises[i].new_episode()

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "largest_reward": self.largest_reward,
            "chosen": self.chosen,
            "skipped": self.skipped,
            "moments": self.moments and self.moments.state_dict(),
            "episodes": self.envs.states(),
            "noises": [noise.state_dict() for noise in self.noises],
            "writers": [writer.state_dict() for writer in self.writers],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps, self.largest_reward = state["steps"], state["largest_reward"]
        self.chosen, self.envs.failures.count = state["chosen"], state["skipped"]
        if self.moments and state["moments"]:
            self.moments.load_state_dict(state["moments"])
        reasons = self.envs.restore(state["episodes"], self.replay_episode)
        for i, (noise, writer) in enumerate(zip(self.noises, self.writers, strict=True)):
            noise.load_state_dict(state["noises"][i])
            writer.load_state_dict(state["writers"][i])
            if reason := reasons[i]:
                self.new_episodes.add(reason)
                self._abandon(i)

"""Explores the environments and stores what happens."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from rltrain.envs.actions import refuse_nan
from rltrain.envs.episodes import Step
from rltrain.envs.fleet import Single, Vector
from rltrain.errors import RunFailed
from rltrain.networks.normalizer import RunningMoments
from rltrain.noise import Exploration
from rltrain.replay.buffer import Transition
from rltrain.replay.writers import Hindsight, NStep
from rltrain.settings import Settings
from rltrain.training.learner import Learner


class Collector:
    def __init__(
        self,
        fleet: Single | Vector,
        noises: Sequence[Exploration],
        writers: Sequence[NStep | Hindsight],
        moments: RunningMoments | None,
        learner: Learner,
        settings: Settings,
    ) -> None:
        self.fleet, self.noises, self.writers, self.moments = fleet, noises, writers, moments
        self.learner, self.buffer, self.settings = learner, learner.buffer, settings
        self.steps = 0
        self.largest_reward = 0.0
        self.new_episodes: set[str] = set()  # why, if loading could not restore the saved ones

    def collect(self) -> tuple[list[Step], np.ndarray | None]:
        """A step in each environment, and the actor's noise-free actions once warm-up is over."""
        after_warmup = self.steps - self.settings.hparams.warmup_steps
        self.steps += len(self.noises)
        if after_warmup < 0:
            intended, actions = None, [noise.uniform() for noise in self.noises]
        else:
            intended = self.learner.act(self.fleet.obs)
            try:
                refuse_nan(intended)
            except RunFailed:
                self.learner.check_finite()  # divergence is the likelier cause
                raise
            actions = [
                n.perturb(a, after_warmup) for n, a in zip(self.noises, intended, strict=True)
            ]

        steps = self.fleet.step(actions)
        for step, noise, writer in zip(steps, self.noises, self.writers, strict=True):
            self._store(writer.write(step))
            if step.done:
                noise.new_episode()
        return steps, intended

    def _store(self, transitions: Iterable[Transition]) -> None:
        for transition in transitions:
            index = self.buffer.add(transition)
            self.learner.sampler.added(index, len(self.buffer))
            self.largest_reward = max(self.largest_reward, abs(transition.reward))
            if self.moments:
                self.moments.observe(transition.obs)

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "largest_reward": self.largest_reward,
            "buffer": self.buffer.state_dict(),
            "moments": self.moments and self.moments.state_dict(),
            "episodes": self.fleet.states(),
            "noises": [noise.state_dict() for noise in self.noises],
            "writers": [writer.state_dict() for writer in self.writers],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps, self.largest_reward = state["steps"], state["largest_reward"]
        self.buffer.load_state_dict(state["buffer"])
        if self.moments:
            self.moments.load_state_dict(state["moments"])
        reasons = self.fleet.restore(state["episodes"], self.settings.checkpoint.replay_episode)
        for i, (noise, writer) in enumerate(zip(self.noises, self.writers, strict=True)):
            noise.load_state_dict(state["noises"][i])
            writer.load_state_dict(state["writers"][i])
            if reason := reasons[i]:
                self.new_episodes.add(reason)
                self._store(writer.flush())
                noise.new_episode()

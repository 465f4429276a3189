"""When the agent learns, and which of its policies is evaluated and saved."""

import copy
import math
from typing import Any

from torch import Tensor, nn

from rltrain.envs.episodes import Step
from rltrain.settings import Hparams, TD7Algo


class Schedule:
    """After warm-up, `updates_per_step` updates every `update_every` steps."""

    def __init__(self, hparams: Hparams, controller: nn.Module) -> None:
        self.hparams, self.controller = hparams, controller
        self.owed = 0

    def observe(self, steps: list[Step], total: int) -> None:
        """`total` counts the run's steps, these included."""
        self.owed += self._earned(total) - self._earned(total - len(steps))

    def _earned(self, total: int) -> int:
        h = self.hparams
        return max(total - h.warmup_steps, 0) // h.update_every * h.updates_per_step

    def weights(self) -> dict[str, Tensor]:
        return self.controller.state_dict()

    def state_dict(self) -> dict[str, Any]:
        return {"owed": self.owed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class PolicyCheckpoints(Schedule):
    """TD7's schedule: hold the policy still, judge it by its worst episode, then catch up."""

    LONGEST = 10_000  # an endless episode is judged in stretches of this many steps

    def __init__(self, hparams: Hparams, controller: nn.Module, algo: TD7Algo) -> None:
        super().__init__(hparams, controller)
        self.algo = algo
        self.held_back = self.released = 0  # updates
        self.episodes, self.episodes_needed = 0, 1
        self.worst, self.best = math.inf, -math.inf
        self.stretch_start = 0.0
        self.champion: dict[str, Tensor] | None = None

    def observe(self, steps: list[Step], total: int) -> None:
        (step,) = steps
        self.held_back += self._earned(total) - self._earned(total - 1)
        if not step.done and step.episode_length % self.LONGEST:
            return
        score = step.episode_return - self.stretch_start
        self.stretch_start = 0.0 if step.done else step.episode_return
        # An episode begun in warm-up says little about the policy, so it trains but is not judged.
        if total - min(step.episode_length, self.LONGEST) < self.hparams.warmup_steps:
            return self._release()
        self.episodes, self.worst = self.episodes + 1, min(self.worst, score)
        if self.worst < self.best:
            self._release()
        elif self.episodes >= self.episodes_needed:
            self.best = self.worst
            self.champion = {k: v.cpu().clone() for k, v in self.controller.state_dict().items()}
            self._release()

    def _release(self) -> None:
        if self.released <= self.algo.checkpoint_after < self.released + self.held_back:
            self.episodes_needed = self.algo.checkpoint_episodes
            # The paper multiplies, which would raise the bar for a negative score.
            reset = self.algo.checkpoint_reset
            self.best *= reset if self.best > 0 else 2 - reset
        self.owed += self.held_back
        self.released += self.held_back
        self.held_back, self.episodes, self.worst = 0, 0, math.inf

    def weights(self) -> dict[str, Tensor]:
        return self.champion or super().weights()

    def state_dict(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("hparams", "controller", "algo")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(copy.deepcopy(state))

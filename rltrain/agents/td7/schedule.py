"""TD7's policy checkpoints."""

import copy
import math
from typing import Any

from torch import Tensor, nn

from rltrain.agents.schedule import Schedule
from rltrain.config.schema import Hparams, TD7Algo
from rltrain.data.transitions import Steps


class PolicyCheckpoints(Schedule):
    """Holds the policy still, judges it by its worst episode, then makes the updates held back."""

    LONGEST = 10_000  # an endless episode is judged in stretches of this many steps

    def __init__(self, hparams: Hparams, policy: nn.Module, algo: TD7Algo) -> None:
        super().__init__(hparams, policy)
        self.algo = algo
        self.held_back = self.released = 0  # updates
        self.episodes, self.episodes_needed = 0, 1
        self.worst, self.best = math.inf, -math.inf
        self.stretch_start = 0.0
        self.champion: dict[str, Tensor] | None = None  # the weights that were judged best

    def observe(self, steps: Steps | None, before: int, total: int) -> None:
        self.held_back += self._earned(total) - self._earned(before)
        if not (steps and steps.is_step[0]):  # the episode is skipped
            self.stretch_start = 0.0
            return
        has_ended, length, so_far = len(steps.over), int(steps.length[0]), float(steps.total[0])
        if not has_ended and length % self.LONGEST:
            return
        score = so_far - self.stretch_start
        self.stretch_start = 0.0 if has_ended else so_far
        # An episode begun in warm-up says little about the policy, so it trains but is not judged.
        if total - min(length, self.LONGEST) < self.hparams.warmup_steps:
            return self._release()
        self.episodes, self.worst = self.episodes + 1, min(self.worst, score)
        if self.worst < self.best:
            self._release()
        elif self.episodes >= self.episodes_needed:
            self.best = self.worst
            self.champion = {k: v.cpu().clone() for k, v in self.policy.state_dict().items()}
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

    def first_update(self) -> str:
        return f"{super().first_update()} plus a whole episode"

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "held_back": self.held_back,
            "released": self.released,
            "episodes": self.episodes,
            "episodes_needed": self.episodes_needed,
            "worst": self.worst,
            "best": self.best,
            "stretch_start": self.stretch_start,
            "champion": self.champion,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.held_back, self.released = state["held_back"], state["released"]
        self.episodes, self.episodes_needed = state["episodes"], state["episodes_needed"]
        self.worst, self.best = state["worst"], state["best"]
        self.stretch_start, self.champion = state["stretch_start"], copy.deepcopy(state["champion"])

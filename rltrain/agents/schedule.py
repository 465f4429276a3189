"""When the agent learns, and which of its policies is evaluated and saved."""

from typing import Any

from torch import Tensor, nn

from rltrain.config.schema import Hparams
from rltrain.data.transitions import Steps


class Schedule:
    """After warm-up, `updates_per_step` updates every `update_every` steps."""

    def __init__(self, hparams: Hparams, policy: nn.Module) -> None:
        self.hparams, self.policy = hparams, policy
        self.owed = 0  # updates that are due and have not been made

    def observe(self, steps: Steps | None, before: int, total: int) -> None:
        """The run's steps have gone from `before` to `total`. From a log, none is played."""
        self.owed += self._earned(total) - self._earned(before)

    def _earned(self, total: int) -> int:
        h = self.hparams
        return max(total - h.warmup_steps, 0) // h.update_every * h.updates_per_step

    def progress(self, step: int, last_step: int) -> float:
        """The share of the steps after warm-up that came before this one."""
        warmup = self.hparams.warmup_steps
        return max(min(step, last_step) - 1 - warmup, 0) / max(last_step - warmup, 1)

    def weights(self) -> dict[str, Tensor]:
        """Those to evaluate and save."""
        return self.policy.state_dict()

    def first_update(self) -> str:
        """When the first update comes, in the user's terms."""
        return "hparams.warmup_steps plus hparams.update_every"

    def state_dict(self) -> dict[str, Any]:
        return {"owed": self.owed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.owed = state["owed"]

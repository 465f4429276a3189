"""The reward scale for critics whose values have a limit, as those on fixed atoms do."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rltrain.agents.base import Metrics
from rltrain.agents.learning.reward_scale import MOST_ROWS, AutoRewardScale
from rltrain.data.replay.replay import Replay
from rltrain.data.replay.store import Batch
from rltrain.data.transitions import Transitions


class BoundedRewardScale(AutoRewardScale):
    """It shrinks the usual scaled rewards so that no discounted sum so far passes the limit."""

    def __init__(
        self, discount: float, limit: float, device: torch.device, say: Callable[[str], None]
    ) -> None:
        super().__init__(discount, device, say)
        self.discount, self.limit, self.shrink = discount, limit, torch.ones_like(self.factor)
        self.sums = np.zeros(0)  # of the rewards' sizes, for each place in a step's rows
        self.reach = 0.0  # the largest of them so far, in the task's units

    def scaled(self, batch: Batch) -> Batch:
        return replace(batch, reward=super().scaled(batch).reward * self.shrink)

    def value(self, q: Tensor) -> Tensor:
        return super().value(q / self.shrink)

    def metrics(self, metrics: Metrics, actor_loss_is_minus_q: bool) -> Metrics:
        cross_entropy = {"loss/critic": metrics["loss/critic"]}  # which has no unit
        return super().metrics(metrics, actor_loss_is_minus_q) | cross_entropy

    def overall_factor(self) -> float:
        return (self.factor * self.shrink).item()

    def observe(self, rows: Transitions) -> None:
        super().observe(rows)
        if not self.fitted_rows:
            return
        sizes = self._sizes(rows.reward, rows.discount)
        sums = np.append(self.sums, np.zeros(max(len(sizes) - len(self.sums), 0)))
        sums[: len(sizes)] = self.discount * sums[: len(sizes)] + sizes
        self.sums = sums
        if sums.max() > 1.01 * self.reach:
            self.reach, self.has_news = float(sums.max()), True

    def _sizes(self, rewards: np.ndarray, discounts: np.ndarray) -> np.ndarray:
        lowest = np.where(discounts == 0, self.floors[1], self.floors[0]) * self._unit()
        return np.abs(np.maximum(rewards - (1 - discounts) * self.level, lowest))

    def _fit(self, replay: Replay) -> None:
        super()._fit(replay)
        self._set_floors()
        rewards, discounts = (x.cpu().double().numpy() for x in replay.newest_rewards(MOST_ROWS))
        total, self.reach = 0.0, self.typical  # so that mere rounding is not blown up
        for size in self._sizes(rewards, discounts).tolist():
            total = self.discount * total + size
            self.reach = max(self.reach, total)

    def _publish(self) -> None:
        super()._publish()
        self.shrink.fill_(self.limit * self._unit() / self.reach if self.reach else 1.0)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"sums": self.sums, "reach": self.reach, "by": self.shrink}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.sums, self.reach = np.array(state["sums"]), state["reach"]
        self.shrink.copy_(state["by"])

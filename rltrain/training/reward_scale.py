"""The reward scale for critics whose values have a limit, as those on fixed atoms do.

Brings rewards of any size to one that networks learn well from, inside the learner only.

The critics learn (Q - offset) * factor. Subtracting (1 - discount) * offset from a reward takes
exactly the offset off every Q, with terminations and n-step returns too. So neither number
changes which policy is best.

A fine that dwarfs all other rewards would set the scale and bury them. So it is left out of the
scale, and cut down to a size at which none of them outweighs it.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rltrain.agents.base import Metrics
from rltrain.replay.buffer import Replay
from rltrain.replay.store import Batch
from rltrain.replay.transitions import Transitions

TYPICAL = 3.0  # the mean size of a scaled reward
LARGEST = 30.0  # and the most that one may be
ENOUGH_ROWS, MOST_ROWS = 1_000, 100_000
BEST_SHARE = 0.05  # of the rewards, which lie above the one that the offset is made from
OFF_THE_SCALE = 1_000.0  # a scaled value far beyond what ordinary rewards add up to
FINE_GAP = 10.0  # a loss is a fine if it is so many times as large as every ordinary reward
ORDINARY_SHARE = 0.1  # of the rewards at least, for the others to count as fines
FINE = 10.0  # the scaled size of a fine, and then of any loss at most. At 30 they buried the rest
FINAL_FINE = 2.0  # one that ends the episode, as a multiple of what typical rewards add up to


class RewardScale:
    """A factor that the user has chosen."""

    def __init__(self, factor: float, device: torch.device) -> None:
        self.factor = torch.tensor(factor, dtype=torch.float32, device=device)
        self.offset = torch.zeros_like(self.factor)

    def scaled(self, batch: Batch) -> Batch:
        return replace(batch, reward=self._shifted(batch) * self.factor)

    def _shifted(self, batch: Batch) -> Tensor:
        return batch.reward - (1 - batch.discount) * self.offset

    def value(self, q: Tensor) -> Tensor:
        """In the task's units."""
        return q / self.factor + self.offset

    def metrics(self, metrics: Metrics, actor_loss_is_minus_q: bool) -> Metrics:
        """In the task's units."""
        restored = dict(metrics)
        restored["q/mean"] = self.value(metrics["q/mean"])
        restored["loss/critic"] = metrics["loss/critic"] / self.factor / self.factor
        if "loss/actor" in metrics and actor_loss_is_minus_q:
            restored["loss/actor"] = -self.value(-metrics["loss/actor"])
        return restored

    def observe(self, rows: Transitions) -> None:
        """A chosen factor does not depend on the data."""

    def prepare(self, replay: Replay) -> None:
        """It is called before each update, and a chosen factor needs nothing then."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A chosen factor is in the settings."""


class AutoRewardScale(RewardScale):
    """Fitted to the rows of replay at the first update, which are those of warm-up.

    It is fitted again while they are few, or while their rewards are all alike. After that it
    changes only to shrink a reward that is far larger than any before.
    """

    def __init__(self, discount: float, device: torch.device, say: Callable[[str], None]) -> None:
        """`discount` is that of an ordinary row of replay."""
        super().__init__(1.0, device)
        self.say, self.horizon = say, 1 / max(1 - discount, 1e-6)
        self.has_fines = False
        # The lowest scaled reward of a row that goes on, and of one that ends its episode.
        self.floor = torch.full_like(self.factor, -OFF_THE_SCALE)
        self.final_floor = self.floor.clone()
        self.level = 0.0  # the offset, on the host
        self.typical = self.largest = 0.0  # sizes of rewards, less the offset's share
        self.fitted_rows, self.is_settled = 0, False
        self.has_news = False  # whether `largest` has grown since the factor was set

    def _shifted(self, batch: Batch) -> Tensor:
        floor = torch.where(batch.discount == 0, self.final_floor, self.floor)
        return super()._shifted(batch).clamp(floor / self.factor, OFF_THE_SCALE / self.factor)

    def observe(self, rows: Transitions) -> None:
        # A first termination after warm-up forfeits the whole of a large offset. It is cut down
        # to a loss that still outweighs all else, so that it does not shrink the other rewards.
        shifted = rows.reward - (1 - rows.discount) * self.level
        if abs(self.level) * TYPICAL > OFF_THE_SCALE * self.typical:
            shifted = np.where(rows.discount == 0, 0.0, shifted)
        loss, gain = -float(shifted.min()), float(shifted.max())
        if self.is_settled and not self.has_fines and loss > FINE_GAP * self.largest:
            self.has_fines = self.has_news = True
            self._tell_of_fines()
        if (size := gain if self.has_fines else max(gain, loss)) > 1.01 * self.largest:
            self.largest, self.has_news = size, True

    def prepare(self, replay: Replay) -> None:
        if not self.is_settled and (self.has_news or len(replay) >= 2 * self.fitted_rows):
            self._fit(replay)
            self._publish()
            if self.is_settled:
                self.say(
                    f"Inside the learner, rewards are multiplied by {self.overall_factor():.3g} "
                    f"and values are counted from {self.level:.4g}. The logs keep the task's units."
                )
            if self.is_settled and self.has_fines:
                self._tell_of_fines()
        elif self.has_news:
            self._publish()

    def overall_factor(self) -> float:
        return self.factor.item()

    def _tell_of_fines(self) -> None:
        self.say(
            f"Some losses are over {FINE_GAP:g} times as large as any other reward. The learner "
            "takes them for fines, and cuts them to a size that deters without burying the rest."
        )

    def _fit(self, replay: Replay) -> None:
        rewards, discounts = (x.cpu().double().numpy() for x in replay.newest_rewards(MOST_ROWS))
        self.level = _offset(rewards, discounts)
        shifted = rewards - (1 - discounts) * self.level
        is_fine = _fines(shifted, rounding=1e-5 * np.abs(rewards))
        sizes, self.has_fines = np.abs(shifted[~is_fine]), bool(is_fine.any())
        overall = float(np.abs(rewards[~is_fine]).mean())
        varies = float(sizes.max()) > 1e-5 * overall  # by more than float32's rounding
        self.typical = float(sizes.mean()) if varies else overall
        self.largest = max(float(sizes.max()), 1e-5 * overall)
        self.fitted_rows = len(replay)
        self.is_settled = varies and len(replay) >= min(ENOUGH_ROWS, replay.capacity)

    def _unit(self) -> float:
        unit = max(self.typical / TYPICAL, self.largest / LARGEST)
        return unit if unit > 1e-30 else 1.0

    def _publish(self) -> None:
        self.factor.fill_(1 / self._unit())
        self.offset.fill_(self.level)
        self.has_news = False
        self._set_floors()

    def _set_floors(self) -> None:
        # Ending the episode must cost more than going on badly, or the policy would seek it.
        final = min(max(FINAL_FINE * TYPICAL * self.horizon, FINE), OFF_THE_SCALE)
        self.floors = (-FINE, -final) if self.has_fines else (-OFF_THE_SCALE, -OFF_THE_SCALE)
        self.floor.fill_(self.floors[0])
        self.final_floor.fill_(self.floors[1])

    def state_dict(self) -> dict[str, Any]:
        return {
            "level": self.level,
            "typical": self.typical,
            "largest": self.largest,
            "fitted_rows": self.fitted_rows,
            "is_settled": self.is_settled,
            "has_news": self.has_news,
            "has_fines": self.has_fines,
            "in_force": [self.factor, self.offset],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.level, self.typical, self.largest = state["level"], state["typical"], state["largest"]
        self.fitted_rows, self.is_settled = state["fitted_rows"], state["is_settled"]
        self.has_news, self.has_fines = state["has_news"], state["has_fines"]
        self._set_floors()
        for mine, saved in zip((self.factor, self.offset), state["in_force"], strict=True):
            mine.copy_(saved)


def _fines(shifted: np.ndarray, rounding: np.ndarray) -> np.ndarray:
    """Marks the losses that lie beyond a wide gap in the rewards' sizes.

    The gap may hold a few stragglers: up to a tenth of the rewards on either side of it.
    """
    order = np.argsort(np.abs(shifted))
    sizes, count = np.abs(shifted)[order], len(shifted)
    near = np.arange(int(ORDINARY_SHARE * count), count - 1)
    far = near + 1 + np.minimum(near, count - 2 - near) // 10
    # Where the other rewards are all alike, the losses are the task itself.
    others_vary = sizes[near] - sizes[0] > rounding[order][near]
    is_gap = others_vary & (sizes[near] >= shifted.max()) & (sizes[far] > FINE_GAP * sizes[near])
    if not is_gap.any():
        return np.zeros(count, bool)
    near, far = near[is_gap], far[is_gap]
    return np.abs(shifted) > sizes[near[np.argmax(sizes[far] / sizes[near])]]


def _offset(rewards: np.ndarray, discounts: np.ndarray) -> float:
    """The value of earning a good reward for ever, which removes any constant part of the rewards.

    Where episodes terminate, an offset is part of the task: it is the pay for staying alive.
    """
    if ((discounts == 0) | (discounts == 1)).any():
        return 0.0
    return float(np.quantile(rewards / (1 - discounts), 1 - BEST_SHARE))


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

"""Brings rewards of any size to a size that networks learn well from, inside the learner only.

    scaled reward = factor (reward - (1 - discount) offset)
    scaled Q      = factor (Q - offset)

The second line follows from the first, with terminations (discount 0) and n-step returns too: it is
shaping with a constant potential (Ng, Harada and Russell, 1999). So neither number changes which
policy is best. With `hparams.reward_scale=auto`, both are fitted to the rewards of warm-up:

    offset = the value of earning a good reward for ever, or 0 if episodes terminate
    factor = min(TYPICAL / mean size, LARGEST / largest size) of the shifted rewards

Penalties that dwarf all other rewards would set the factor, and bury the rest. So they are left out
of the fit, and clipped. The policy still avoids them, but treats them as equally bad.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from rltrain.agents.base import Metrics
from rltrain.replay.buffer import Replay
from rltrain.replay.transitions import Batch, Transitions
from rltrain.support.state import Stateful

TYPICAL = 3.0  # A scaled reward has this mean size, near those that the usual settings suit.
LARGEST = 30.0  # The factor shrinks to keep a rare large reward at this scaled size.
OFF_THE_SCALE = 1_000.0  # This scaled size is far beyond what ordinary rewards add up to.
ENOUGH_TO_FIT = 1_000  # The fit is final once it has seen this many transitions.
MOST_TO_FIT = 100_000  # A fit reads at most this many transitions, which bounds its time.
GOOD_SHARE = 0.05  # This share of the rewards lies above the good one that gives the offset.
ROUNDING = 1e-5  # Rewards that differ by less than this share may differ by float32 alone.
GROWTH = 1.01  # A size must grow by this factor to count, so that rounding changes nothing.

PENALTY_GAP = 10.0  # A penalty is clipped if it is this many times as large as any other reward.
ORDINARY_SHARE = 0.1  # At least this share of the rewards must lie below that gap.
CLIPPED_PENALTY = 10.0  # Penalties are clipped to this scaled size. At 30 they buried the rest.
FINAL_PENALTY = 2.0  # A terminating one is clipped to this multiple of a typical return.


class RewardScale(Stateful):
    """A factor that the user has chosen. It is in the settings, so nothing is saved."""

    def __init__(self, factor: float, device: torch.device) -> None:
        # These are tensors, so that a compiled update sees them change.
        self.factor = torch.tensor(factor, dtype=torch.float32, device=device)
        self.offset = torch.zeros_like(self.factor)

    def scaled(self, batch: Batch) -> Batch:
        return replace(batch, reward=self._shifted(batch) * self.factor)

    def _shifted(self, batch: Batch) -> Tensor:
        return batch.reward - (1 - batch.discount) * self.offset

    def value(self, q: Tensor) -> Tensor:
        """Converts a scaled Q to the units of the environment's rewards."""
        return q / self.factor + self.offset

    def metrics(self, metrics: Metrics, actor_loss_is_minus_q: bool) -> Metrics:
        """Converts an update's metrics to the units of the environment's rewards."""
        converted = dict(metrics)
        converted["q/mean"] = self.value(metrics["q/mean"])
        converted["loss/critic"] = metrics["loss/critic"] / self.factor / self.factor
        if "loss/actor" in metrics and actor_loss_is_minus_q:
            converted["loss/actor"] = -self.value(-metrics["loss/actor"])
        return converted

    def observe(self, transitions: Transitions) -> None:
        """Sees each transition that is stored. A chosen factor does not depend on them."""

    def prepare(self, replay: Replay) -> None:
        """Brings the scale up to date before an update. A chosen factor needs nothing."""


class AutoRewardScale(RewardScale):
    """A scale that is fitted to replay at the first update.

    It is fitted again while replay is small, or while all rewards are alike. Once it has settled,
    it changes only to shrink a reward that is far larger than any before.
    """

    SAVED: ClassVar[tuple[str, ...]] = (
        "level",
        "typical",
        "largest",
        "fitted_rows",
        "is_settled",
        "has_news",
        "has_fines",
    )

    def __init__(self, discount: float, device: torch.device, say: Callable[[str], None]) -> None:
        """`discount` is that of a transition that does not terminate."""
        super().__init__(1.0, device)
        self.say = say
        self.horizon = 1 / max(1 - discount, 1e-6)
        self.floor = torch.full_like(self.factor, -OFF_THE_SCALE)  # No scaled reward is lower.
        self.final_floor = self.floor.clone()  # A transition that terminates has this floor.
        self.level = 0.0  # This is the offset, on the host.
        self.typical = 0.0  # The shifted rewards have this mean size.
        self.largest = 0.0
        self.fitted_rows = 0  # Replay held this many transitions at the last fit.
        self.is_settled = False
        self.has_news = False  # The tensors are out of date, as when `largest` has grown.
        self.has_fines = False  # Some penalties are large enough to be clipped.

    def _shifted(self, batch: Batch) -> Tensor:
        floor = torch.where(batch.discount == 0, self.final_floor, self.floor)
        return super()._shifted(batch).clamp(floor / self.factor, OFF_THE_SCALE / self.factor)

    def observe(self, transitions: Transitions) -> None:
        shifted = transitions.reward - (1 - transitions.discount) * self.level
        # A first termination after warm-up forfeits the whole of a large offset. That loss is
        # left to the floor, so that it does not shrink the other rewards.
        if abs(self.level) * TYPICAL > OFF_THE_SCALE * self.typical:
            shifted = np.where(transitions.discount == 0, 0.0, shifted)
        loss = -float(shifted.min())
        gain = float(shifted.max())
        if self.is_settled and not self.has_fines and loss > PENALTY_GAP * self.largest:
            self.has_fines = True
            self.has_news = True
            self._tell_of_clipping()
        size = gain if self.has_fines else max(gain, loss)
        if size > GROWTH * self.largest:
            self.largest = size
            self.has_news = True

    def prepare(self, replay: Replay) -> None:
        if not self.is_settled and (self.has_news or self._has_outgrown_fit(replay)):
            self._fit(replay)
            self._publish()
            if self.is_settled:
                self._tell_of_scale()
        elif self.has_news:
            self._publish()

    def _has_outgrown_fit(self, replay: Replay) -> bool:
        """Returns whether replay has doubled since the last fit, or has filled up before that."""
        if self.fitted_rows < ENOUGH_TO_FIT and replay.is_overwriting:
            return len(replay) != self.fitted_rows
        return len(replay) >= 2 * self.fitted_rows

    def _fit(self, replay: Replay) -> None:
        rewards, discounts = _newest_rewards(replay)
        self.level = _offset(rewards, discounts)
        shifted = rewards - (1 - discounts) * self.level
        is_clipped = _large_penalties(shifted, rounding=ROUNDING * np.abs(rewards))
        self.has_fines = bool(is_clipped.any())
        sizes = np.abs(shifted[~is_clipped])
        unshifted_size = float(np.abs(rewards[~is_clipped]).mean())
        varies = float(sizes.max()) > ROUNDING * unshifted_size
        self.typical = float(sizes.mean()) if varies else unshifted_size
        self.largest = max(float(sizes.max()), ROUNDING * unshifted_size)
        self.fitted_rows = len(replay)
        has_enough = len(replay) >= min(ENOUGH_TO_FIT, replay.capacity) or replay.is_overwriting
        self.is_settled = varies and has_enough

    def _unit(self) -> float:
        """Returns the size of reward that is scaled to 1. Rewards that are all 0 get no scale."""
        unit = max(self.typical / TYPICAL, self.largest / LARGEST)
        return unit if unit > 1e-30 else 1.0

    def _floors(self) -> tuple[float, float]:
        """Returns the lowest scaled reward of an ordinary transition, and of a terminating one."""
        if not self.has_fines:
            return -OFF_THE_SCALE, -OFF_THE_SCALE
        # Ending the episode must cost more than going on badly, or the policy would seek it.
        final = max(FINAL_PENALTY * TYPICAL * self.horizon, CLIPPED_PENALTY)
        return -CLIPPED_PENALTY, -min(final, OFF_THE_SCALE)

    def _set_floors(self) -> None:
        self.floors = self._floors()
        self.floor.fill_(self.floors[0])
        self.final_floor.fill_(self.floors[1])

    def _publish(self) -> None:
        """Writes the scale into the tensors that the update reads."""
        self.factor.fill_(1 / self._unit())
        self.offset.fill_(self.level)
        self._set_floors()
        self.has_news = False

    def overall_factor(self) -> float:
        return self.factor.item()

    def _tell_of_scale(self) -> None:
        shift = f", after Q is shifted by {-self.level:.4g}" if self.level else ""
        self.say(
            f"Inside the learner, rewards are scaled by {self.overall_factor():.3g}{shift}. "
            "Logged values are not."
        )
        if self.has_fines:
            self._tell_of_clipping()

    def _tell_of_clipping(self) -> None:
        self.say(
            f"Some penalties are over {PENALTY_GAP:g} times the size of any other reward, so the "
            "learner clips them. The policy still avoids them, but treats them as equally bad."
        )

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"in_force": [self.factor, self.offset]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        factor, offset = state["in_force"]
        self.factor.copy_(factor)
        self.offset.copy_(offset)
        self._set_floors()


class BoundedRewardScale(AutoRewardScale):
    """The scale for critics whose values have a limit, as distributions on fixed atoms do.

    It shrinks the scaled rewards further, so that no discounted sum so far passes the limit.
    """

    SAVED = (*AutoRewardScale.SAVED, "sums", "reach")

    def __init__(
        self, discount: float, limit: float, device: torch.device, say: Callable[[str], None]
    ) -> None:
        super().__init__(discount, device, say)
        self.discount = discount
        self.limit = limit
        self.shrink = torch.ones_like(self.factor)
        self.sums = np.zeros(0)  # Each environment has a discounted sum of its rewards' sizes.
        self.reach = 0.0  # This is the largest such sum so far, before scaling.

    def scaled(self, batch: Batch) -> Batch:
        return replace(batch, reward=super().scaled(batch).reward * self.shrink)

    def value(self, q: Tensor) -> Tensor:
        return super().value(q / self.shrink)

    def metrics(self, metrics: Metrics, actor_loss_is_minus_q: bool) -> Metrics:
        """The critics' loss is a cross-entropy, which has no unit."""
        converted = super().metrics(metrics, actor_loss_is_minus_q)
        return converted | {"loss/critic": metrics["loss/critic"]}

    def overall_factor(self) -> float:
        return (self.factor * self.shrink).item()

    def observe(self, transitions: Transitions) -> None:
        super().observe(transitions)
        if not self.fitted_rows:
            return
        sizes = self._sizes(transitions.reward, transitions.discount)
        count = len(sizes)
        self.sums = np.append(self.sums, np.zeros(max(count - len(self.sums), 0)))
        self.sums[:count] = self.discount * self.sums[:count] + sizes
        if self.sums.max() > GROWTH * self.reach:
            self.reach = float(self.sums.max())
            self.has_news = True

    def _sizes(self, rewards: np.ndarray, discounts: np.ndarray) -> np.ndarray:
        """Returns the sizes of the rewards once they are shifted and clipped."""
        floor, final_floor = self.floors
        lowest = np.where(discounts == 0, final_floor, floor) * self._unit()
        return np.abs(np.maximum(rewards - (1 - discounts) * self.level, lowest))

    def _fit(self, replay: Replay) -> None:
        super()._fit(replay)
        self._set_floors()
        rewards, discounts = _newest_rewards(replay)
        total = 0.0
        self.reach = self.typical  # Starting here keeps mere rounding from being blown up.
        for size in self._sizes(rewards, discounts).tolist():
            total = self.discount * total + size
            self.reach = max(self.reach, total)

    def _publish(self) -> None:
        super()._publish()
        self.shrink.fill_(self.limit * self._unit() / self.reach if self.reach else 1.0)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"by": self.shrink}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.shrink.copy_(state["by"])


def _newest_rewards(replay: Replay) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rewards to fit to, and their discounts."""
    rewards, discounts = replay.newest_rewards(MOST_TO_FIT)
    return rewards.cpu().double().numpy(), discounts.cpu().double().numpy()


def _offset(rewards: np.ndarray, discounts: np.ndarray) -> float:
    """Returns the value of earning a good reward for ever, which removes any constant reward.

    Where episodes terminate, a constant reward is the pay for staying alive, so it stays.
    """
    if ((discounts == 0) | (discounts == 1)).any():
        return 0.0
    return float(np.quantile(rewards / (1 - discounts), 1 - GOOD_SHARE))


def _large_penalties(shifted: np.ndarray, rounding: np.ndarray) -> np.ndarray:
    """Marks the penalties that lie beyond a wide gap in the rewards' sizes.

    The gap may hold a few stragglers: up to a tenth as many rewards as lie on its emptier side.
    """
    count = len(shifted)
    order = np.argsort(np.abs(shifted))
    sizes = np.abs(shifted)[order]
    # Each pair of `below` and `above` is a place in `sizes` where the gap could be.
    below = np.arange(int(ORDINARY_SHARE * count), count - 1)
    above = below + 1 + np.minimum(below, count - 2 - below) // 10
    is_wide = sizes[above] > PENALTY_GAP * sizes[below]
    is_beyond_every_gain = sizes[below] >= shifted.max()
    # Where the other rewards are all alike, the penalties are the whole objective.
    others_vary = sizes[below] - sizes[0] > rounding[order][below]
    is_gap = is_wide & is_beyond_every_gain & others_vary
    if not is_gap.any():
        return np.zeros(count, bool)
    lower_edges = sizes[below[is_gap]]
    upper_edges = sizes[above[is_gap]]
    return np.abs(shifted) > lower_edges[np.argmax(upper_edges / lower_edges)]

"""Compares a policy with a baseline that has played the same episodes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rltrain.config.schema import Env
from rltrain.control.task import PID, Task
from rltrain.support.terminal import number

WORTHWHILE = 0.03  # the share of the PID's cost that a network must save


def reservation(env: Env) -> str:
    """What a verdict must add."""
    if env.plant and Task.of(env).kind == "fitted":
        return " This was reached on a model that is fitted to a log, not on the plant itself."
    return ""


class Mean(NamedTuple):
    """With its 95% t interval, which a single episode does not have."""

    value: float
    low: float | None
    high: float | None

    @classmethod
    def of(cls, values: Sequence[float] | np.ndarray) -> "Mean":
        from scipy.special import stdtrit  # late, since training seldom needs SciPy

        mean, count = float(np.mean(values)), len(values)
        if count < 2:
            return cls(mean, None, None)
        margin = float(stdtrit(count - 1, 0.975) * np.std(values, ddof=1) / math.sqrt(count))
        return cls(mean, mean - margin, mean + margin)

    def interval(self) -> str:
        if self.low is None or self.high is None:
            return ""
        return f"{number(self.low)} to {number(self.high)}"


class Paired(NamedTuple):
    policy: float
    baseline: float
    difference: Mean
    wins: int
    episodes: int

    @classmethod
    def of(cls, policy: Sequence[float], baseline: Sequence[float]) -> "Paired":
        """From the returns, in the same order of seeds."""
        gains = np.subtract(policy, baseline)
        means = float(np.mean(policy)), float(np.mean(baseline))
        return cls(*means, Mean.of(gains), int((gains > 0).sum()), len(gains))

    @property
    def outcome(self) -> str:
        """ "better" or "worse" only where the interval leaves out zero."""
        _, low, high = self.difference
        if low is None or high is None or low <= 0 <= high:
            return "unclear"
        return "better" if low > 0 else "worse"

    def sentence(self, name: str) -> str:
        if name != PID:
            return self._comparison(name)
        gain = self.difference.value / (abs(self.baseline) or 1)
        advice = f"Its cost is {gain:.0%} lower."
        if self.outcome != "better" or gain < WORTHWHILE:
            advice = "Use the PID, which is as good and simpler: export it with policy=pid."
        return f"{self._comparison('the tuned PID')} {advice}"

    def _comparison(self, name: str) -> str:
        verdict = {
            "better": f"The policy beats {name}",
            "worse": f"The policy is worse than {name}",
            "unclear": f"These episodes cannot tell the policy from {name}",
        }[self.outcome]
        interval = self.difference.interval()
        return (
            f"{verdict}: its return is {number(self.policy)} against {number(self.baseline)}, a "
            f"difference of {number(self.difference.value)}"
            + (f" (95% interval {interval})" if interval else "")
            + f". It wins {self.wins:,} of {self.episodes:,} episodes "
            f"({self.wins / self.episodes:.0%})."
        )

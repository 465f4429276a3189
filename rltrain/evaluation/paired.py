"""Compares a policy with a baseline that has played the same episodes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rltrain.config.problems import problem_of
from rltrain.config.schema import Env
from rltrain.support.terminal import number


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


class Verdict:
    """Puts a comparison into words. A problem may subclass it."""

    def __init__(self, env: Env) -> None:
        self.env = env

    def against(self, paired: Paired, baseline: str) -> str:
        return paired.sentence(baseline)

    def reservation(self) -> str:
        """Returns what every verdict on this problem must add."""
        return ""


def verdict_for(env: Env) -> Verdict:
    return problem_of(env).part("verdict")(env)

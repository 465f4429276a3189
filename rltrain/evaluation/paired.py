"""Compares a policy with a baseline that has played the same episodes.

The mean of n values with the sample standard deviation s has Student's 95% interval

    mean +- t(0.975, n - 1) s / sqrt(n).

The comparison takes this interval for the differences of the returns, seed by seed, as a paired
t test does. The luck of an episode, which both controllers share, then cancels.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from rltrain.config.problems import problem_of
from rltrain.config.schema import Env
from rltrain.support.terminal import number


class Mean(NamedTuple):
    """A mean and its 95% t interval. A single value has no interval."""

    value: float
    low: float | None
    high: float | None

    @classmethod
    def of(cls, values: Sequence[float] | np.ndarray) -> "Mean":
        from scipy.special import stdtrit  # The import is late, since training seldom needs SciPy.

        mean = float(np.mean(values))
        count = len(values)
        if count < 2:
            return cls(mean, low=None, high=None)
        margin = float(stdtrit(count - 1, 0.975) * np.std(values, ddof=1) / math.sqrt(count))
        return cls(mean, low=mean - margin, high=mean + margin)

    def interval(self) -> str:
        if self.low is None or self.high is None:
            return ""
        return f"{number(self.low)} to {number(self.high)}"

    def __str__(self) -> str:
        interval = self.interval()
        return f"{number(self.value)} [{interval}]" if interval else number(self.value)


class Paired(NamedTuple):
    """The mean returns of a policy and a baseline on the same seeds, and their difference."""

    policy: float
    baseline: float
    difference: Mean
    wins: int  # The policy has the higher return in so many episodes.
    episodes: int

    @classmethod
    def of(cls, policy: Sequence[float], baseline: Sequence[float]) -> "Paired":
        """Takes the returns of both, in the same order of seeds."""
        gains = np.subtract(policy, baseline)
        return cls(
            policy=float(np.mean(policy)),
            baseline=float(np.mean(baseline)),
            difference=Mean.of(gains),
            wins=int((gains > 0).sum()),
            episodes=len(gains),
        )

    @property
    def outcome(self) -> Literal["better", "worse", "unclear"]:
        """The policy counts as better or worse only if the interval leaves out zero."""
        _, low, high = self.difference
        if low is None or high is None or low <= 0 <= high:
            return "unclear"
        return "better" if low > 0 else "worse"

    def sentence(self, name: str) -> str:
        verdicts = {
            "better": f"The policy beats {name}",
            "worse": f"The policy is worse than {name}",
            "unclear": f"These episodes cannot tell the policy from {name}",
        }
        return f"{verdicts[self.outcome]}: {self.figures()}"

    def figures(self) -> str:
        difference = number(self.difference.value)
        if self.difference.interval():
            difference += f" (95% interval {self.difference.interval()})"
        return (
            f"its return is {number(self.policy)} against "
            f"{number(self.baseline)}, a difference of {difference}. It wins {self.wins:,} of "
            f"{self.episodes:,} episodes ({self.wins / self.episodes:.0%})."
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

"""Statistics that are robust with a handful of seeds.

They are those of Agarwal et al. (2021), Deep Reinforcement Learning at the Edge of the Statistical
Precipice. For scores x[1..n] and y[1..m], with one score for each seed:

    interquartile mean (IQM) = the mean of x without its lowest and its highest floor(n / 4)
    P(x > y)                 = sum over i, j of ([x[i] > y[j]] + [x[i] = y[j]] / 2) / (n m)
    optimality gap           = 1 - mean of min(x, 1),    for normalised scores

The IQM ignores a lucky or failed seed, as a median does, but varies less. A 95% interval is the
percentile bootstrap's: each environment's seeds are resampled apart, with replacement. With few
seeds such an interval is too narrow to decide on, so a verdict rests on the Mann-Whitney test.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

RESAMPLES = 2000  # Each 2.5% tail of an interval then rests on 50 resamples.
MOST_FOR_EXACT_TEST = 20  # With more seeds, the test's normal approximation is good enough.


class Estimate(NamedTuple):
    """A value with its 95% interval, which is NaN for one seed. Along a curve they are arrays."""

    value: Any
    low: Any
    high: Any


def iqm(scores: np.ndarray) -> Estimate:
    """Returns the interquartile mean over the last axis, which holds the seeds."""
    return _bootstrap([scores], lambda x, axis: stats.trim_mean(x, 0.25, axis=axis))


def widened(estimate: Estimate, error: Any) -> Estimate:
    """Widens an interval by an independent error, given as half of its own 95% interval."""
    value, low, high = estimate
    return Estimate(
        value, value - np.hypot(value - low, error), value + np.hypot(high - value, error)
    )


def aggregates(scores: Sequence[np.ndarray]) -> dict[str, Estimate]:
    """Returns figures over all environments, from each environment's normalised scores."""

    def pooled(samples: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate(samples, axis=-1)

    def means(samples: Sequence[np.ndarray]) -> np.ndarray:
        return np.array([sample.mean(axis=-1) for sample in samples])

    statistics: dict[str, Callable[..., np.ndarray]] = {
        "IQM": lambda *samples, axis: stats.trim_mean(pooled(samples), 0.25, axis=-1),
        "Mean": lambda *samples, axis: means(samples).mean(axis=0),
        "Median": lambda *samples, axis: np.median(means(samples), axis=0),
        "Optimality gap": lambda *samples, axis: 1 - pooled(samples).clip(max=1).mean(axis=-1),
    }
    return {name: _bootstrap(scores, statistic) for name, statistic in statistics.items()}


def chance_of_beating(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> Estimate:
    """Returns P(ours > theirs), averaged over environments, each of which has an array in both."""

    def chance(*samples: np.ndarray, axis: int) -> np.ndarray:
        pairs = zip(samples[: len(ours)], samples[len(ours) :], strict=True)
        return np.mean([_share_of_wins(a, b) for a, b in pairs], axis=0)

    return _bootstrap([*ours, *theirs], chance)


def _share_of_wins(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Counts the wins over all pairs from the sum of ranks, as Mann and Whitney's U does."""
    n = a.shape[-1]
    m = b.shape[-1]
    ranks = stats.rankdata(np.concatenate([a, b], axis=-1), axis=-1)[..., :n]
    return (ranks.sum(axis=-1) - n * (n + 1) / 2) / (n * m)


def p_value(a: np.ndarray, b: np.ndarray) -> float:
    """Returns the p-value of a two-sided Mann-Whitney test."""
    has_ties = bool({*a} & {*b})
    method = "auto" if has_ties or max(len(a), len(b)) > MOST_FOR_EXACT_TEST else "exact"
    return float(stats.mannwhitneyu(a, b, method=method).pvalue)


def _bootstrap(samples: Sequence[np.ndarray], statistic: Callable[..., np.ndarray]) -> Estimate:
    value = statistic(*samples, axis=-1)
    if min(sample.shape[-1] for sample in samples) < 2:
        return Estimate(value, value * np.nan, value * np.nan)
    with warnings.catch_warnings(action="ignore"):  # SciPy warns if all seeds score the same.
        result = stats.bootstrap(
            samples,
            statistic,
            n_resamples=RESAMPLES,
            batch=500,
            axis=-1,
            method="percentile",
            rng=0,
        )
    low, high = result.confidence_interval
    return Estimate(value, low, high)

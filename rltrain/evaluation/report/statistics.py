"""The statistics of Agarwal et al. (2021) for a handful of seeds."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

RESAMPLES = 2000


class Estimate(NamedTuple):
    """With its 95% interval, which is NaN for a single seed. Arrays along a curve."""

    value: Any
    low: Any
    high: Any


def iqm(scores: np.ndarray) -> Estimate:
    """The interquartile mean over the last axis, which holds the seeds."""
    return _bootstrap([scores], lambda x, axis: stats.trim_mean(x, 0.25, axis=axis))


def widened(estimate: Estimate, error: float) -> Estimate:
    """By an independent error, of which this is half the interval."""
    value, low, high = estimate
    return Estimate(
        value, value - np.hypot(value - low, error), value + np.hypot(high - value, error)
    )


def aggregates(scores: Sequence[np.ndarray]) -> dict[str, Estimate]:
    """Over environments, each with its seeds' normalised scores, which are resampled apart."""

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
    """That a run of ours beats one of theirs, a tie counting half; averaged over environments."""

    def chance(*samples: np.ndarray, axis: int) -> np.ndarray:
        pairs = zip(samples[: len(ours)], samples[len(ours) :], strict=True)
        return np.mean([_share_of_wins(a, b) for a, b in pairs], axis=0)

    return _bootstrap([*ours, *theirs], chance)


def _share_of_wins(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    n, m = a.shape[-1], b.shape[-1]
    ranks = stats.rankdata(np.concatenate([a, b], axis=-1), axis=-1)[..., :n]
    return (ranks.sum(axis=-1) - n * (n + 1) / 2) / (n * m)


def p_value(a: np.ndarray, b: np.ndarray) -> float:
    """Two-sided Mann-Whitney. With few seeds a bootstrap interval is too narrow to decide on."""
    method = "exact" if max(len(a), len(b)) <= 20 and len({*a} & {*b}) == 0 else "auto"
    return float(stats.mannwhitneyu(a, b, method=method).pvalue)


def _bootstrap(samples: Sequence[np.ndarray], statistic: Callable[..., np.ndarray]) -> Estimate:
    value = statistic(*samples, axis=-1)
    if min(sample.shape[-1] for sample in samples) < 2:
        return Estimate(value, value * np.nan, value * np.nan)
    with warnings.catch_warnings(action="ignore"):  # about seeds that all score the same
        result = stats.bootstrap(
            samples,
            statistic,
            n_resamples=RESAMPLES,
            batch=500,
            axis=-1,
            method="percentile",
            rng=0,
        )
    return Estimate(value, *result.confidence_interval)

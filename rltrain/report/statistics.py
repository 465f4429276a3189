"""One figure for each setting over all environments, from scores that references normalise.

Ranks the groups of one environment, and says in words what the seeds can support.

The statistics of Agarwal et al. (2021) for a handful of seeds.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations, count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml
from scipy import stats

from rltrain.config import yaml_files
from rltrain.report.groups import Group
from rltrain.support.errors import BadInput
from rltrain.support.terminal import number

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


FEWEST_SEEDS = 5
MOST_ACROSS = 6  # groups, in the pairwise comparison across environments


class Standing(NamedTuple):
    group: Group
    score: Estimate | None  # None if no run finished
    leader_wins: Estimate | None
    sign: int  # 1 if higher is better, -1 if lower is, and 0 if it is not ranked


class Comparison(NamedTuple):
    environment: str
    standings: list[Standing]
    verdict: str
    baselines: dict[str, float]  # the return of each controller that a run named in eval.baseline


def compare(environment: str, groups: Sequence[Group], better: str | None = "higher") -> Comparison:
    """Nothing is ranked unless it is known whether "higher" or "lower" is `better`."""
    sign = -1 if better == "lower" else 1
    scored = [(g, widened(iqm(g.scores), g.shared_error)) for g in groups if g.curves]
    if better:
        scored.sort(key=lambda pair: -sign * pair[1].value)
    ranked = [group for group, _ in scored]
    standings = [
        Standing(
            group,
            score,
            chance_of_beating([sign * ranked[0].scores], [sign * group.scores])
            if i and better
            else None,
            sign if better else 0,
        )
        for i, (group, score) in enumerate(scored)
    ]
    standings += [Standing(group, None, None, 0) for group in groups if not group.curves]
    verdict = (
        _verdict(ranked, sign) if better else "To rank these, add better=higher or better=lower."
    )
    # A baseline has played training's few episodes, so it cannot stand beside fresh scores.
    # Where a name has several scores, as a task's PID may, the leader's counts.
    baselines = {
        n: score for g in ranked[::-1] if not g.is_fresh for n, score in g.baselines.items()
    }
    for name, score in baselines.items() if ranked else ():
        wins = int((ranked[0].scores > score).sum())
        verdict += (
            f" The baseline {name} scores {number(score)}, which {ranked[0].label} beats on {wins} "
            f"of {len(ranked[0].curves)} seeds."
        )
    if any(group.is_fresh and not group.config for group in groups):
        verdict += " Stable-Baselines3's scores are those of its own last evaluations."
    if missing := sum(len(group.left_out) for group in groups):
        verdict += f" This leaves out {missing} of the runs, which may bias it."
    if skipping := sum(group.with_skips for group in groups):
        verdict += f" Episodes that failed are not in the scores of {skipping} of the runs."
    if unknown := sum(group.codes.count(None) for group in groups if any(group.codes)):
        verdict += (
            f" {unknown} of the runs did not note the version of your source files, and count "
            "with those that did."
        )
    return Comparison(environment, standings, verdict, baselines)


def _verdict(ranked: Sequence[Group], sign: int) -> str:
    if len(ranked) < 2:
        return "There is one setting, so nothing to compare." if ranked else "No run has a score."
    leader, *others = ranked
    best = "highest" if sign > 0 else "lowest"
    level = 0.05 / len(others)  # the more rivals, the likelier a fluke
    # With fewer, even a clean sweep could not pass the test.
    needed = next(n for n in count(FEWEST_SEEDS) if 2 / math.comb(2 * n, n) < level)
    if (fewest := min(len(group.curves) for group in ranked)) < needed:
        return (
            f"Too few seeds to tell: {leader.label} scores {best}, but a setting has only "
            f"{fewest}. Run at least {needed} of each."
        )
    close = [
        group.label
        for group in others
        if not p_value(leader.scores, group.scores) < level
        or chance_of_beating([sign * leader.scores], [sign * group.scores]).value <= 0.5
    ]
    if not close:
        rivals = others[0].label if len(others) == 1 else "every other setting"
        return f"{leader.label} wins: it beats {rivals} by more than noise."
    named = ", ".join(close[:3]) + (f" and {len(close) - 3} more" if len(close) > 3 else "")
    return (
        f"No clear winner: {leader.label} scores {best}, but its lead over {named} is within noise."
    )


def across(comparisons: Sequence[Comparison]) -> Iterator[tuple[str, str, Estimate]]:
    """For settings run in every environment. Chances are averaged; returns are never pooled."""
    tables = [
        {s.group.label: s.sign * s.group.scores for s in c.standings if s.sign} for c in comparisons
    ]
    if len(tables) > 1:
        shared = [label for label in tables[0] if all(label in table for table in tables)]
        for a, b in combinations(shared[:MOST_ACROSS], 2):
            yield a, b, chance_of_beating([t[a] for t in tables], [t[b] for t in tables])


FORM = "a line such as `Pendulum-v1: [-1200, -150]`, with the scores that count as 0 and as 1"
Aggregates = dict[str, dict[str, Estimate]]  # by the setting, and then by the statistic


def normalised(comparisons: Sequence[Comparison], file: Path) -> Aggregates:
    """Of the settings that have a score in every environment."""
    references, tables = _read(file), []
    for comparison in comparisons:
        try:
            zero, one = np.array(references[comparison.environment], float)
        except (LookupError, TypeError, ValueError):
            zero = one = np.nan
        if not 0 < abs(one - zero) < np.inf:
            raise BadInput(f"For {comparison.environment}, {file} needs {FORM}.")
        groups = (standing.group for standing in comparison.standings if standing.score)
        tables.append({group.label: (group.scores - zero) / (one - zero) for group in groups})
    shared = [label for label in tables[0] if all(label in table for table in tables)]
    return {label: aggregates([table[label] for table in tables]) for label in shared}


def _read(file: Path) -> dict[str, list[float]]:
    try:
        text = yaml_files.read(file)
        yaml_files.refuse_traps(text, file)
        return yaml_files.parse(text)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise BadInput(f"{file} cannot be read ({error}). Each environment needs {FORM}.") from None

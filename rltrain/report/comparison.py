"""Ranks the settings of each environment, and says in words what their seeds can support.

The leader wins only if it beats each of its k rivals in a two-sided Mann-Whitney test at the level
SIGNIFICANCE / k (Bonferroni's correction). Returns of different environments are never pooled. They
are compared by chances of winning, or after the user's reference scores have normalised them:

    normalised score = (score - zero) / (one - zero)
"""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations, count
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml

from rltrain.config import yaml_files
from rltrain.report.groups import Group
from rltrain.report.statistics import Estimate, aggregates, chance_of_beating, p_value
from rltrain.support.errors import BadInput
from rltrain.support.terminal import number

SIGNIFICANCE = 0.05
FEWEST_SEEDS = 5  # With fewer seeds, a single upset already fails the test.
MOST_ACROSS = 6  # This many settings are compared across environments, which makes 15 pairs.
REFERENCE_LINE = (
    "a line such as `Pendulum-v1: [-1200, -150]`, with the scores that count as 0 and as 1"
)

Aggregates = dict[str, dict[str, Estimate]]  # The keys are the setting, and then the statistic.


class Standing(NamedTuple):
    """One setting's row in the table of an environment."""

    group: Group
    score: Estimate | None  # It is None if no run has finished.
    leader_wins: Estimate | None  # This is the chance that the leader beats this setting.
    sign: int  # It is 1 if higher is better, -1 if lower is, and 0 if the setting is not ranked.


class Comparison(NamedTuple):
    """The settings of one environment, with the best first."""

    environment: str
    standings: list[Standing]
    verdict: str
    baselines: dict[str, float]  # These are the returns of the controllers in eval.baseline.

    @property
    def scored(self) -> list[Group]:
        return [standing.group for standing in self.standings if standing.score]


def compare(environment: str, groups: Sequence[Group], better: str | None) -> Comparison:
    """Scores the groups, and ranks them if it is known whether "higher" or "lower" is `better`."""
    sign = {"higher": 1, "lower": -1, None: 0}[better]
    scored = [(group, group.estimate) for group in groups if group.curves]
    if sign:
        scored.sort(key=lambda pair: -sign * pair[1].value)
    ranked = [group for group, _ in scored]
    standings = []
    for group, score in scored:
        leader_wins = None
        if sign and group is not ranked[0]:
            leader_wins = _chance(ranked[0], group, sign)
        standings.append(Standing(group, score, leader_wins, sign))
    for group in groups:
        if not group.curves:
            standings.append(Standing(group, score=None, leader_wins=None, sign=0))
    # A baseline has played training's few episodes, so it cannot stand beside fresh scores.
    # Where one name has several scores, as a task's PID may, the leader's counts.
    baselines: dict[str, float] = {}
    for group in reversed(ranked):
        if not group.is_fresh:
            baselines |= group.baselines
    sentences = [_verdict(ranked, sign)]
    for name, baseline in baselines.items():
        leader = ranked[0]
        sentences.append(
            f"The baseline {name} scores {number(baseline)}, which {leader.label} beats on "
            f"{(leader.scores > baseline).sum()} of {len(leader.curves)} seeds."
        )
    sentences += _caveats(groups)
    return Comparison(environment, standings, " ".join(sentences), baselines)


def across(comparisons: Sequence[Comparison]) -> Iterator[tuple[str, str, Estimate]]:
    """Yields pairs of settings that ran everywhere, with the chance that the first one wins."""
    if len(comparisons) < 2:
        return
    tables = [
        {s.group.label: s.sign * s.group.scores for s in comparison.standings if s.sign}
        for comparison in comparisons
    ]
    for a, b in combinations(_in_all(tables)[:MOST_ACROSS], 2):
        yield a, b, chance_of_beating([t[a] for t in tables], [t[b] for t in tables])


def normalised(comparisons: Sequence[Comparison], file: Path) -> Aggregates:
    """Returns the aggregates of the settings that have a score in every environment."""
    references = _read_references(file)
    tables = []
    for comparison in comparisons:
        refusal = BadInput(f"For {comparison.environment}, {file} needs {REFERENCE_LINE}.")
        try:
            zero, one = np.array(references[comparison.environment], float)
        except (LookupError, TypeError, ValueError):
            raise refusal from None
        if not 0 < abs(one - zero) < np.inf:
            raise refusal
        tables.append({g.label: (g.scores - zero) / (one - zero) for g in comparison.scored})
    return {label: aggregates([table[label] for table in tables]) for label in _in_all(tables)}


def _chance(leader: Group, rival: Group, sign: int) -> Estimate:
    return chance_of_beating([sign * leader.scores], [sign * rival.scores])


def _verdict(ranked: Sequence[Group], sign: int) -> str:
    if not sign:
        return "To rank these settings, add better=higher or better=lower."
    if len(ranked) < 2:
        return "There is one setting, so nothing to compare." if ranked else "No run has a score."
    leader, *rivals = ranked
    best = "highest" if sign > 0 else "lowest"
    level = SIGNIFICANCE / len(rivals)
    # If n seeds each beat all n of a rival's, p is 2 / comb(2n, n). No result has a smaller p.
    needed = next(n for n in count(FEWEST_SEEDS) if 2 / math.comb(2 * n, n) < level)
    fewest = min(len(group.curves) for group in ranked)
    if fewest < needed:
        return (
            f"Too few seeds to tell: {leader.label} scores {best}, but the smallest number of "
            f"seeds is {fewest}. Run at least {needed} seeds of each setting."
        )
    close = []
    for rival in rivals:
        differs = p_value(leader.scores, rival.scores) < level
        if not differs or _chance(leader, rival, sign).value <= 0.5:
            close.append(rival.label)
    if not close:
        beaten = rivals[0].label if len(rivals) == 1 else "every other setting"
        return f"{leader.label} wins: it beats {beaten} by more than noise."
    named = ", ".join(close[:3])
    if len(close) > 3:
        named += f" and {len(close) - 3} more"
    return (
        f"No clear winner: {leader.label} scores {best}, but its lead over {named} is within noise."
    )


def _caveats(groups: Sequence[Group]) -> Iterator[str]:
    """Yields a sentence on each thing that may bias the comparison."""
    if any(group.is_fresh and not group.config for group in groups):
        yield "Stable-Baselines3's scores are those of its own last evaluations."
    left_out = sum(len(group.left_out) for group in groups)
    if left_out:
        yield f"This leaves out {left_out} of the runs, which may bias the comparison."
    with_skips = sum(group.with_skips for group in groups)
    if with_skips:
        yield f"Episodes that failed are not in the scores of {with_skips} of the runs."
    for group in groups:
        if group.failing:
            yield f"{group.failing} of the runs of {group.label} fail their task."
    extended = sum(group.extended for group in groups)
    if extended:
        yield (
            f"{extended} of the runs were extended, which raised their decaying learning rates "
            "again."
        )
    unknown = sum(group.codes.count(None) for group in groups if any(group.codes))
    if unknown:
        yield (
            f"{unknown} of the runs did not record the version of your source files, and are "
            "grouped with the runs that did."
        )


def _in_all(tables: Sequence[dict[str, np.ndarray]]) -> list[str]:
    return [label for label in tables[0] if all(label in table for table in tables)]


def _read_references(file: Path) -> dict[str, list[float]]:
    try:
        text = yaml_files.read(file)
        yaml_files.refuse_traps(text, file)
        return yaml_files.parse(text)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise BadInput(
            f"{file} cannot be read ({error}). Each environment needs {REFERENCE_LINE}."
        ) from None

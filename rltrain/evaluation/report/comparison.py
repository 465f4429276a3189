"""Ranks the groups of one environment, and says in words what the seeds can support."""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations, count
from typing import NamedTuple

from rltrain.evaluation.report.groups import Group
from rltrain.evaluation.report.statistics import Estimate, chance_of_beating, iqm, p_value, widened
from rltrain.support.text import number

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

"""A report's table as text, as CSV, as LaTeX and in an HTML page."""

import base64
import math
from collections.abc import Iterator, Sequence
from typing import Any

from rltrain.evaluation.report.comparison import FEWEST_SEEDS, Comparison, Standing, across
from rltrain.evaluation.report.groups import LeftOut, varying
from rltrain.evaluation.report.statistics import RESAMPLES, Estimate
from rltrain.evaluation.report.style import page
from rltrain.support.text import latex

HEADINGS = ["Setting", "Seeds", "Final IQM [95%]", "P(leader beats it)"]
COLUMNS = (
    "environment,setting,seeds,left_out,iqm,iqm_low,iqm_high,"
    "p_leader_beats,p_leader_beats_low,p_leader_beats_high,verdict"
)


def cells(standing: Standing) -> list[str]:
    group, score, leader_wins, _ = standing
    seeds = f"{len(group.curves)}" + (
        f" (+{len(group.left_out)} left out)" if group.left_out else ""
    )
    return [group.label, seeds, estimate(score), estimate(leader_wins, ".2f")]


def estimate(value: Estimate | None, form: str | None = None) -> str:
    if value is None:
        return ""
    form = form or (",.1f" if abs(value.value) >= 10 else ".3g")
    interval = "" if math.isnan(value.low) else f" [{value.low:{form}}, {value.high:{form}}]"
    return f"{value.value:{form}}{interval}"


def across_lines(comparisons: Sequence[Comparison]) -> list[str]:
    return [f"P({a} beats {b}) = {estimate(p, '.2f')}" for a, b, p in across(comparisons)]


def table_rows(comparisons: Sequence[Comparison]) -> Iterator[list[Any]]:
    yield COLUMNS.split(",")
    for environment, standings, verdict, _ in comparisons:
        for group, score, leader_wins, _ in standings:
            figures = [*(score or [math.nan] * 3), *(leader_wins or [math.nan] * 3)]
            counts = len(group.curves), len(group.left_out)
            yield [environment, group.label, *counts, *figures, verdict]


def as_latex(comparisons: Sequence[Comparison]) -> str:
    """A tabular that needs no package."""

    def row(label: str, *figures: str) -> str:
        signed = (latex(figure).replace("{-}", "$-$") for figure in figures)
        return " & ".join([latex(label), *signed]) + r" \\"

    lines = [r"\begin{tabular}{lrrr}", r"\hline", row(*HEADINGS)]
    for environment, standings, _, baselines in comparisons:
        lines += [r"\hline", rf"\multicolumn{{4}}{{l}}{{\textit{{{latex(environment)}}}}} \\"]
        lines += [row(*cells(standing)) for standing in standings]
        for name, score in baselines.items():
            lines.append(row(f"baseline {name}", "", estimate(Estimate(score, math.nan, 0)), ""))
    return "\n".join([*lines, r"\hline", r"\end{tabular}", ""])


def as_html(
    comparisons: Sequence[Comparison], left_out: Sequence[LeftOut], png: bytes, metric: str
) -> str:
    return page(
        "evaluation/report/page.html",
        metric=metric,
        comparisons=comparisons,
        left_out=left_out,
        image=base64.b64encode(png).decode(),
        across=across_lines(comparisons),
        headings=HEADINGS,
        cells=cells,
        varying=lambda standings: varying([standing.group.config for standing in standings]),
        resamples=f"{RESAMPLES:,}",
        fewest_seeds=FEWEST_SEEDS,
    )

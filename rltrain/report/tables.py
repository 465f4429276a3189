"""Makes a report's tables: as cells of text, as CSV and as LaTeX."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rltrain.report.comparison import Aggregates, Comparison, Standing, across
from rltrain.report.statistics import Estimate
from rltrain.support.terminal import latex

COLUMNS = (
    "environment,setting,seeds,left_out,iqm,iqm_low,iqm_high,"
    "p_leader_beats,p_leader_beats_low,p_leader_beats_high,verdict"
)
MOST_ACROSS_A_PAGE = 4  # A paper's page has room for this many columns of figures.
NO_ESTIMATE = Estimate(math.nan, math.nan, math.nan)
# This LaTeX puts an interval in small type under its figure.
STACKED = r"\begin{tabular}[t]{@{}r@{}}%s\\[-2pt]\scriptsize%s\end{tabular}"


class Table(NamedTuple):
    headings: list[str]
    rows: list[list[str]]


def ranking(comparison: Comparison) -> Table:
    """Returns the table of one environment, with a row for each setting."""
    at = comparison.standings[0].group.at
    score = f"IQM at step {at:,} [95%]" if at else "Final IQM [95%]"
    headings = ["Setting", "Seeds", score, "P(leader beats it)"]
    return Table(headings, [_cells(standing) for standing in comparison.standings])


def _cells(standing: Standing) -> list[str]:
    group, score, leader_wins, _ = standing
    left_out = f" (+{len(group.left_out)} left out)" if group.left_out else ""
    seeds = f"{len(group.curves)}{left_out}"
    return [group.label, seeds, estimate(score), estimate(leader_wins, ".2f")]


def overview(comparisons: Sequence[Comparison], aggregates: Aggregates) -> Table:
    """Returns a row for each environment and each aggregate, with a column for each setting."""
    labels = sorted({standing.group.label for c in comparisons for standing in c.standings})
    rows = []
    for comparison in comparisons:
        scores = {standing.group.label: standing.score for standing in comparison.standings}
        rows.append([comparison.environment, *(estimate(scores.get(label)) for label in labels)])
    for name in next(iter(aggregates.values()), ()):
        found = (aggregates.get(label, {}).get(name) for label in labels)
        rows.append([f"{name}, normalised", *(estimate(value, ".2f") for value in found)])
    return Table(["Environment", *labels], rows)


def estimate(value: Estimate | None, form: str | None = None) -> str:
    """Returns text such as "12.3 [11.0, 13.5]", with fewer decimals for a larger value."""
    if value is None:
        return ""
    form = form or _format_for(value)
    interval = "" if math.isnan(value.low) else f" [{value.low:{form}}, {value.high:{form}}]"
    return f"{value.value:{form}}{interval}"


def _format_for(value: Estimate) -> str:
    """Returns one format for a value and its interval, with three digits or more of the largest."""
    size = max((abs(number) for number in value if math.isfinite(number)), default=0) or 1
    if size < 1e-4:
        return ".2e"
    if size >= 10:
        return "z,.0f" if size >= 1000 else "z,.1f"
    return f"z.{2 - math.floor(math.log10(size))}f"


def across_lines(comparisons: Sequence[Comparison]) -> list[str]:
    return [f"P({a} beats {b}) = {estimate(p, '.2f')}" for a, b, p in across(comparisons)]


def csv_rows(comparisons: Sequence[Comparison], aggregates: Aggregates) -> Iterator[list[Any]]:
    yield COLUMNS.split(",")
    for environment, standings, verdict, _ in comparisons:
        for group, score, leader_wins, _ in standings:
            figures = [*(score or NO_ESTIMATE), *(leader_wins or NO_ESTIMATE)]
            counts = [len(group.curves), len(group.left_out)]
            yield [environment, group.label, *counts, *figures, verdict]
    for label, found in aggregates.items():
        yield ["all, normalised", label, "", "", *found["IQM"], "", "", "", ""]


def as_latex(comparisons: Sequence[Comparison], aggregates: Aggregates) -> str:
    """Returns a tabular that needs no package."""
    if len(comparisons) > 1 or aggregates:
        headings, rows = overview(comparisons, aggregates)
        if len(headings) - 1 > max(MOST_ACROSS_A_PAGE, len(rows)):
            transposed = [list(column) for column in zip(headings, *rows, strict=True)]
            return _tabular(transposed, rules={1}, stacks=True)
        return _tabular([headings, *rows], rules={1, 1 + len(comparisons)}, stacks=True)
    (comparison,) = comparisons
    headings, rows = ranking(comparison)
    for name, score in comparison.baselines.items():
        rows.append([f"baseline {name}", "", estimate(NO_ESTIMATE._replace(value=score)), ""])
    return _tabular([[comparison.environment, *headings[1:]], *rows], rules={1}, stacks=False)


def _tabular(rows: list[list[str]], rules: set[int], stacks: bool) -> str:
    """`rules` are the rows with a line above, and `stacks` puts each interval under its figure."""

    def figure(cell: str) -> str:
        value, bracket, interval = latex(cell).replace("{-}", "$-$").partition(latex(" ["))
        if stacks and interval:
            return STACKED % (value, bracket + interval)
        return value + bracket + interval

    lines = [rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}", r"\hline"]
    for number, (label, *cells) in enumerate(rows):
        if number in rules:
            lines.append(r"\hline")
        lines.append(" & ".join([latex(label), *map(figure if number else latex, cells)]) + r" \\")
    return "\n".join([*lines, r"\hline", r"\end{tabular}", ""])

"""A report's table as text, as CSV and in an HTML page."""

import base64
import csv
import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from rltrain.report.comparison import FEWEST_SEEDS, Comparison, Standing, across
from rltrain.report.groups import LeftOut, varying
from rltrain.report.statistics import RESAMPLES, Estimate

HEADINGS = ["Setting", "Seeds", "Final IQM [95%]", "P(leader beats it)"]
COLUMNS = (
    "environment,setting,seeds,left_out,iqm,iqm_low,iqm_high,"
    "p_leader_beats,p_leader_beats_low,p_leader_beats_high,verdict"
)


def cells(standing: Standing) -> list[str]:
    group, score, leader_wins = standing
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


def as_csv(comparisons: Sequence[Comparison]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(COLUMNS.split(","))
    for environment, standings, verdict in comparisons:
        for group, score, leader_wins in standings:
            figures = [*(score or [math.nan] * 3), *(leader_wins or [math.nan] * 3)]
            row = [
                environment,
                group.label,
                len(group.curves),
                len(group.left_out),
                *figures,
                verdict,
            ]
            writer.writerow(map(_inert, row))
    return text.getvalue()


def _inert(cell: Any) -> Any:
    """A spreadsheet runs text that starts like a formula."""
    if isinstance(cell, str):
        return f"'{cell}" if cell.lstrip()[:1] in tuple("=+-@") or cell[:1] in "\t\r" else cell
    return "" if math.isnan(cell) else cell


def as_html(comparisons: Sequence[Comparison], left_out: Sequence[LeftOut], png: bytes) -> str:
    source = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    return jinja2.Template(source, autoescape=True, trim_blocks=True).render(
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

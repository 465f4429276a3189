"""Learning curves: the interquartile mean across seeds, with its bootstrap band."""

import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from rltrain.evaluation.report.comparison import Comparison
from rltrain.evaluation.report.groups import Group
from rltrain.evaluation.report.statistics import Estimate, iqm
from rltrain.evaluation.report.style import COLOURS, rendered, styled

POINTS = 100
AXES = {"steps": "Environment steps", "time": "Wall time (s)"}
COLUMN_INCHES = 3.25  # of a paper with two columns
DASHES = ("-", "--", "-.", ":")  # for print in grey
IN_A_PAPER = {"font.size": 8, "legend.fontsize": 7, "axes.titlesize": 8, "lines.linewidth": 1.2}


def aggregate(group: Group, against: str) -> tuple[np.ndarray, Estimate] | None:
    """Over the stretch that every seed covers, if there is one."""
    xs = [getattr(curve, against) for curve in group.curves]
    start, end = max(x[0] for x in xs), min(x[-1] for x in xs)
    if start > end:
        return None
    grid = np.unique(np.concatenate(xs))
    grid = grid[(start <= grid) & (grid <= end)]
    if len(grid) > POINTS:
        grid = np.linspace(start, end, POINTS)
    values = [np.interp(grid, x, curve.values) for x, curve in zip(xs, group.curves, strict=True)]
    return grid, iqm(np.stack(values, axis=-1))


def curve_rows(comparisons: Sequence[Comparison], against: str) -> Iterator[list[Any]]:
    """The lines and bands as a table."""
    x = "step" if against == "steps" else "seconds"
    yield ["environment", "setting", "seeds", x, "iqm", "iqm_low", "iqm_high"]
    for comparison in comparisons:
        for group in (standing.group for standing in comparison.standings if standing.score):
            if curve := aggregate(group, against):
                for point in zip(curve[0], *curve[1], strict=True):
                    yield [
                        comparison.environment,
                        group.label,
                        len(group.curves),
                        *map(float, point),
                    ]


def curves_png(comparisons: Sequence[Comparison], ylabel: str, against: Sequence[str]) -> bytes:
    """A row for each environment, and a column for each axis."""
    with styled():
        figure = Figure(figsize=(10, 3.6 * len(comparisons)), layout="constrained")
        rows = figure.subplots(len(comparisons), len(against), sharey="row", squeeze=False)
        for row, comparison in zip(rows, comparisons, strict=True):
            for axes, x in zip(row, against, strict=True):
                lines = _panel(axes, comparison, comparisons, x, 50)
            row[0].set_title(_title(comparison), loc="left", fontweight="bold")
            row[0].set_ylabel(ylabel)
            row[-1].legend(lines.values(), lines.keys())
        return rendered(figure, "png", dpi=min(200, 8000 // len(comparisons)))


def for_a_paper(comparisons: Sequence[Comparison], ylabel: str, against: str) -> dict[str, bytes]:
    """One column wide, as PDF and as SVG."""
    with styled(IN_A_PAPER):
        heights = [2.0 + 0.16 * len(_shown(comparison)) for comparison in comparisons]
        figure = Figure(figsize=(COLUMN_INCHES, sum(heights)), layout="constrained")
        parts = figure.subfigures(len(comparisons), height_ratios=heights, squeeze=False)[:, 0]
        for part, comparison in zip(parts, comparisons, strict=True):
            axes = part.subplots()
            lines = _panel(axes, comparison, comparisons, against, 46, DASHES)
            axes.set_title(textwrap.fill(_title(comparison), 40))
            axes.set_ylabel(textwrap.fill(ylabel, 28))
            part.legend(lines.values(), lines.keys(), loc="outside lower center")
        return {kind: rendered(figure, kind) for kind in ("pdf", "svg")}


def _shown(comparison: Comparison) -> list[Group]:
    return [standing.group for standing in comparison.standings if standing.score][: len(COLOURS)]


def _title(comparison: Comparison) -> str:
    shown, count = len(_shown(comparison)), sum(bool(s.score) for s in comparison.standings)
    return comparison.environment + (f" (best {shown} of {count})" if count > shown else "")


def _panel(
    axes: Axes,
    comparison: Comparison,
    everyone: Sequence[Comparison],
    against: str,
    label_width: int,
    dashes: Sequence[str] = ("-",),
) -> dict[str, Any]:
    """Returns the legend's lines by their labels."""
    labels, lines = sorted({group.label for other in everyone for group in _shown(other)}), {}
    for place, group in enumerate(_shown(comparison)):
        # A setting keeps its look across environments while the colours last.
        index = labels.index(group.label) if len(labels) <= len(COLOURS) else place
        label = textwrap.fill(f"{group.label} (n={len(group.curves)})", label_width)
        lines[label] = draw(axes, group, against, COLOURS[index], dashes[index % len(dashes)])
    for name, score in comparison.baselines.items():
        line = axes.axhline(score, color="#555555", linestyle=(0, (1, 1)), linewidth=1.2)
        lines[textwrap.fill(f"baseline {name}", label_width)] = line
    axes.set_xlabel(AXES[against])
    if against == "steps":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return lines


def draw(axes: Axes, group: Group, against: str, colour: str, dash: str = "-") -> Any:
    """Returns the line. The seeds are drawn singly if they share no stretch."""
    curve = aggregate(group, against)
    if curve is None or len(curve[0]) == 1:
        for one in group.curves:
            (line,) = axes.plot(getattr(one, against), one.values, ".-", color=colour)
        return line
    grid, (middle, low, high) = curve
    axes.fill_between(grid, low, high, color=colour, alpha=0.18, linewidth=0)
    return axes.plot(grid, middle, color=colour, linestyle=dash)[0]

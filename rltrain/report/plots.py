"""Learning curves: the interquartile mean across seeds, with its bootstrap band."""

import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from rltrain.report.groups import Group
from rltrain.report.statistics import Comparison, Estimate, iqm
from rltrain.support.pages import COLOURS, rendered, styled

POINTS = 100
AXES = {"steps": "Environment steps", "time": "Wall time (s)"}
COLUMN_INCHES, PAGE_INCHES = 3.25, 6.5  # of a paper's text
MOST_PANELS = 4  # side by side
DASHES = ("-", "--", "-.", ":")  # for print in grey
IN_A_PAPER = {"font.size": 8, "legend.fontsize": 7, "axes.titlesize": 8, "lines.linewidth": 1.2}


def aggregate(group: Group, against: str, smooth: int = 1) -> tuple[np.ndarray, Estimate] | None:
    """Over the stretch that every seed covers, if there is one."""
    xs = [getattr(curve, against) for curve in group.curves]
    start, end = max(x[0] for x in xs), min(x[-1] for x in xs)
    if not start <= end:
        return None
    grid = np.unique(np.concatenate(xs))
    grid = grid[(start <= grid) & (grid <= end)]
    if len(grid) > POINTS:
        grid = np.linspace(start, end, POINTS)
    ys = (_smoothed(curve.values, smooth) for curve in group.curves)
    values = [np.interp(grid, x, y) for x, y in zip(xs, ys, strict=True)]
    return grid, iqm(np.stack(values, axis=-1))


def _smoothed(values: np.ndarray, points: int) -> np.ndarray:
    """The mean of each and those before it, so that nothing seems to be learnt early."""
    sums = np.convolve(values, np.ones(min(points, len(values))))[: len(values)]
    return sums / np.minimum(np.arange(len(values)) + 1, points)


class Curves(NamedTuple):
    comparisons: Sequence[Comparison]
    ylabel: str
    smooth: int

    def rows(self, against: str) -> Iterator[list[Any]]:
        """The lines and bands as a table."""
        x = "step" if against == "steps" else "seconds"
        yield ["environment", "setting", "seeds", x, "iqm", "iqm_low", "iqm_high"]
        for environment, standings, *_ in self.comparisons:
            for group in (standing.group for standing in standings if standing.score):
                if curve := aggregate(group, against, self.smooth):
                    for point in zip(curve[0], *curve[1], strict=True):
                        yield [environment, group.label, len(group.curves), *map(float, point)]

    def for_a_screen(self, against: Sequence[str]) -> bytes:
        """A row for each environment, and a column for each axis."""
        count = len(self.comparisons)
        with styled():
            figure = Figure(figsize=(10, 3.6 * count), layout="constrained")
            rows = figure.subplots(count, len(against), sharey="row", squeeze=False)
            for row, comparison in zip(rows, self.comparisons, strict=True):
                lines: dict[str, Any] = {}
                for axes, x in zip(row, against, strict=True):
                    lines |= self._panel(axes, comparison, x, ("-",))
                row[0].set_title(_title(comparison), loc="left", fontweight="bold")
                row[0].set_ylabel(self.ylabel)
                row[-1].legend(lines.values(), [textwrap.fill(label, 50) for label in lines])
            return rendered(figure, "png", dpi=min(200, 8000 // count))

    def for_a_paper(self, against: str) -> dict[str, bytes]:
        """As PDF and as SVG: one column wide for one environment, and a page wide for several."""
        count = len(self.comparisons)
        rows = -(-count // MOST_PANELS)
        columns, width = -(-count // rows), COLUMN_INCHES if count == 1 else PAGE_INCHES
        with styled(IN_A_PAPER):
            figure = Figure(layout="constrained")
            lines: dict[str, Any] = {}
            for place, comparison in enumerate(self.comparisons):
                axes = figure.add_subplot(rows, columns, place + 1)
                lines |= self._panel(axes, comparison, against, DASHES)
                axes.set_title(textwrap.fill(_title(comparison), round(13 * width / columns)))
                axes.set_ylabel("" if place % columns else textwrap.fill(self.ylabel, 28))
            names = sorted(lines)
            labels = [textwrap.fill(name, 46) for name in names]
            longest = max((min(len(name), 46) for name in names), default=0)
            across = max(int(16 * width / (longest + 8)), 1)
            handles = [lines[name] for name in names]
            figure.legend(handles, labels, loc="outside lower center", ncols=across)
            legend_rows = sum(label.count("\n") + 1 for label in labels) / across + 1
            figure.set_size_inches(
                width, rows * min(width / columns, 2.0) * 0.9 + 0.17 * legend_rows
            )
            return {kind: rendered(figure, kind) for kind in ("pdf", "svg")}

    def _panel(
        self, axes: Axes, comparison: Comparison, against: str, dashes: Sequence[str]
    ) -> dict[str, Any]:
        """Returns the legend's lines by their labels."""
        labels = sorted({group.label for other in self.comparisons for group in _shown(other)})
        lines = {}
        for group in _shown(comparison):
            # A setting keeps its look across environments. Once colours repeat, dashes differ.
            turn, index = divmod(labels.index(group.label), len(COLOURS))
            dash = DASHES[(index + turn) % len(DASHES)] if turn else dashes[index % len(dashes)]
            line = draw(axes, group, against, COLOURS[index], dash, self.smooth)
            lines[f"{group.label} (n={len(group.curves)})"] = line
        for name, score in comparison.baselines.items():
            line = axes.axhline(score, color="#555555", linestyle=(0, (1, 1)), linewidth=1.2)
            lines[f"baseline {name}"] = line
        axes.set_xlabel(AXES[against])
        if against == "steps":
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        return lines


def _shown(comparison: Comparison) -> list[Group]:
    return [standing.group for standing in comparison.standings if standing.score][: len(COLOURS)]


def _title(comparison: Comparison) -> str:
    shown, count = len(_shown(comparison)), sum(bool(s.score) for s in comparison.standings)
    return comparison.environment + (f" (best {shown} of {count})" if count > shown else "")


def draw(
    axes: Axes, group: Group, against: str, colour: str, dash: str = "-", smooth: int = 1
) -> Any:
    """Returns the line. The seeds are drawn singly if they share no stretch."""
    curve = aggregate(group, against, smooth)
    if curve is None or len(curve[0]) == 1:
        for one in group.curves:
            (line,) = axes.plot(getattr(one, against), one.values, ".-", color=colour)
        return line
    grid, (middle, low, high) = curve
    axes.fill_between(grid, low, high, color=colour, alpha=0.18, linewidth=0)
    return axes.plot(grid, middle, color=colour, linestyle=dash)[0]

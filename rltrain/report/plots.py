"""Draws learning curves: the interquartile mean across seeds, with its 95% band."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from rltrain.report.comparison import Comparison
from rltrain.report.groups import Group
from rltrain.report.statistics import Estimate, iqm, widened
from rltrain.support.pages import COLOURS, rendered, styled

POINTS = 100  # A line has at most this many points, since each is bootstrapped.
AXES = {"steps": "Environment steps", "time": "Wall time (s)"}
COLUMN_INCHES = 3.25  # A paper's column is usually this wide.
PAGE_INCHES = 6.5  # Its whole text is this wide.
MOST_PANELS = 4  # This many panels are still legible side by side on a page.
DASHES = ("-", "--", "-.", ":")  # Dashes tell lines apart when they are printed in grey.
IN_A_PAPER = {"font.size": 8, "legend.fontsize": 7, "axes.titlesize": 8, "lines.linewidth": 1.2}


class Curves(NamedTuple):
    """A report's learning curves. `against` always names one of AXES."""

    comparisons: Sequence[Comparison]
    ylabel: str
    smooth: int

    def rows(self, against: str) -> Iterator[list[Any]]:
        """Yields the lines and their bands as a table."""
        x = "step" if against == "steps" else "seconds"
        yield ["environment", "setting", "seeds", x, "iqm", "iqm_low", "iqm_high"]
        for comparison in self.comparisons:
            for group in comparison.scored:
                curve = _aggregate(group, against, self.smooth)
                if curve is None:
                    continue
                grid, (middle, low, high) = curve
                for point in np.column_stack([grid, middle, low, high]).tolist():
                    yield [comparison.environment, group.label, len(group.curves), *point]

    def for_a_screen(self, against: Sequence[str]) -> bytes:
        """Returns a PNG with a row for each environment, and a column for each axis."""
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
        """Returns a PDF and an SVG, a column wide for one environment and a page for several."""
        count = len(self.comparisons)
        rows = math.ceil(count / MOST_PANELS)
        columns = math.ceil(count / rows)
        width = COLUMN_INCHES if count == 1 else PAGE_INCHES
        with styled(IN_A_PAPER):
            figure = Figure(layout="constrained")
            lines: dict[str, Any] = {}
            for place, comparison in enumerate(self.comparisons):
                axes = figure.add_subplot(rows, columns, place + 1)
                lines |= self._panel(axes, comparison, against, DASHES)
                axes.set_title(textwrap.fill(_title(comparison), round(13 * width / columns)))
                axes.set_ylabel("" if place % columns else textwrap.fill(self.ylabel, 28))
            # The legend gets as many columns as fit, at about 16 characters to the inch.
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
        """Draws one environment, and returns the legend's lines by their labels."""
        labels = sorted({group.label for other in self.comparisons for group in _shown(other)})
        lines = {}
        for group in _shown(comparison):
            # A setting keeps its look across environments. Once colours repeat, dashes differ.
            turn, index = divmod(labels.index(group.label), len(COLOURS))
            dash = DASHES[(index + turn) % len(DASHES)] if turn else dashes[index % len(dashes)]
            line = _draw(axes, group, against, COLOURS[index], dash, self.smooth)
            lines[f"{group.label} (n={len(group.curves)})"] = line
        for name, score in comparison.baselines.items():
            line = axes.axhline(score, color="#555555", linestyle=(0, (1, 1)), linewidth=1.2)
            lines[f"baseline {name}"] = line
        axes.set_xlabel(AXES[against])
        if against == "steps":
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        return lines


def _shown(comparison: Comparison) -> list[Group]:
    """Returns as many of the best groups as there are colours."""
    return comparison.scored[: len(COLOURS)]


def _title(comparison: Comparison) -> str:
    if len(comparison.scored) > len(COLOURS):
        return f"{comparison.environment} (best {len(COLOURS)} of {len(comparison.scored)})"
    return comparison.environment


def _draw(axes: Axes, group: Group, against: str, colour: str, dash: str, smooth: int) -> Any:
    """Draws a group and returns its line. Seeds that share no stretch are drawn singly."""
    curve = _aggregate(group, against, smooth)
    if curve is None or len(curve[0]) == 1:
        for one in group.curves:
            (line,) = axes.plot(getattr(one, against), one.values, ".-", color=colour)
        _draw_score(axes, group, against, colour)
        return line
    grid, (middle, low, high) = curve
    if not np.allclose([middle[-1], low[-1], high[-1]], group.estimate, equal_nan=True):
        _draw_score(axes, group, against, colour)
    axes.fill_between(grid, low, high, color=colour, alpha=0.18, linewidth=0)
    return axes.plot(grid, middle, color=colour, linestyle=dash)[0]


def _draw_score(axes: Axes, group: Group, against: str, colour: str) -> None:
    """Draws the table's score and interval, for a group whose band does not end in them."""
    places = [
        np.interp(group.at or np.inf, curve.steps, getattr(curve, against))
        for curve in group.curves
    ]
    value, low, high = group.estimate
    axes.plot([np.mean(places)] * 2, [low, high], marker="_", color=colour)
    axes.plot(np.mean(places), value, marker="o", markersize=4, color=colour)


def _aggregate(group: Group, against: str, smooth: int) -> tuple[np.ndarray, Estimate] | None:
    """Returns a grid over the stretch that every seed covers, if any, and the IQM on that grid."""
    xs = [getattr(curve, against) for curve in group.curves]
    start = max(x[0] for x in xs)
    end = min(x[-1] for x in xs)
    if not start <= end:
        return None
    grid = np.unique(np.concatenate(xs))
    grid = grid[(start <= grid) & (grid <= end)]
    if len(grid) > POINTS:
        grid = np.linspace(start, end, POINTS)
    values = []
    errors = []
    for x, curve in zip(xs, group.curves, strict=True):
        values.append(np.interp(grid, x, _smoothed(curve.values, smooth)))
        errors.append(np.interp(grid, x, _smoothed(curve.errors, smooth)))
    return grid, widened(iqm(np.stack(values, axis=-1)), np.mean(errors, axis=0))


def _smoothed(values: np.ndarray, points: int) -> np.ndarray:
    """Returns a trailing mean, since a centred one would show learning before it happened."""
    sums = np.convolve(values, np.ones(min(points, len(values))))[: len(values)]
    return sums / np.minimum(np.arange(len(values)) + 1, points)

"""Learning curves: the interquartile mean across seeds, with its bootstrap band."""

import io
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from rltrain.report.comparison import Comparison
from rltrain.report.groups import Group
from rltrain.report.statistics import iqm

POINTS = 100
# Okabe and Ito's colours, which readers with colour blindness can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
STYLE: Any = {
    "text.parse_math": False,  # labels are the user's text
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "legend.fontsize": 9,
}


def curves_png(comparisons: Sequence[Comparison]) -> bytes:
    shown = [[s.group for s in c.standings if s.score][: len(COLOURS)] for c in comparisons]
    labels = sorted({group.label for groups in shown for group in groups})
    with matplotlib.rc_context(STYLE), warnings.catch_warnings(action="ignore"):  # rare glyphs
        figure = Figure(figsize=(10, 3.6 * len(comparisons)), layout="constrained")
        rows = figure.subplots(len(comparisons), 2, sharey="row", squeeze=False)
        for (by_steps, by_time), comparison, groups in zip(rows, comparisons, shown, strict=True):
            for i, group in enumerate(groups):
                # A setting keeps its colour across environments while the colours last.
                colour = COLOURS[labels.index(group.label) if len(labels) <= len(COLOURS) else i]
                draw(by_steps, group, "steps", colour)
                draw(by_time, group, "seconds", colour)
            count = sum(bool(s.score) for s in comparison.standings)
            cut = f" (best {len(groups)} of {count})" if count > len(groups) else ""
            by_steps.set_title(comparison.environment + cut, loc="left", fontweight="bold")
            by_steps.set(xlabel="Environment steps", ylabel="Evaluation return")
            by_steps.xaxis.set_major_formatter(EngFormatter(sep=""))
            by_time.set(xlabel="Wall time (s)")
            if groups:
                by_time.legend()
        image = io.BytesIO()
        figure.savefig(image, format="png", dpi=min(200, 8000 // len(comparisons)))
    return image.getvalue()


def draw(axes: Axes, group: Group, against: str, colour: str) -> None:
    """Over the stretch that every seed covers; the seeds are drawn singly if there is none."""
    xs = [getattr(curve, against) for curve in group.curves]
    label = textwrap.fill(f"{group.label} (n={len(xs)})", 50)
    start, end = max(x[0] for x in xs), min(x[-1] for x in xs)
    if start >= end:
        for i, (x, curve) in enumerate(zip(xs, group.curves, strict=True)):
            axes.plot(x, curve.returns, ".-", color=colour, label=None if i else label)
        return
    grid = np.unique(np.concatenate(xs))
    grid = grid[(start <= grid) & (grid <= end)]
    if len(grid) > POINTS:
        grid = np.linspace(start, end, POINTS)
    returns = [np.interp(grid, x, curve.returns) for x, curve in zip(xs, group.curves, strict=True)]
    middle, low, high = iqm(np.stack(returns, axis=-1))
    axes.plot(grid, middle, color=colour, label=label)
    axes.fill_between(grid, low, high, color=colour, alpha=0.18, linewidth=0)

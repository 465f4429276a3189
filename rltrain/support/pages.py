"""Draws plots and fills HTML pages, in the look that all of rltrain's share."""

import io
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import matplotlib
from matplotlib.figure import Figure

# These are Okabe and Ito's colours, which readers with colour blindness can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
CREATOR = "Written by rltrain"
SCREEN_DPI = 130  # A figure of 10 inches is then a little wider than a page's text.
LIMIT_STYLE: Any = {"color": "#b00020", "linewidth": 1, "linestyle": ":"}
STYLE: Any = {
    "text.parse_math": False,  # Labels are the user's text.
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "pdf.fonttype": 42,  # Publishers refuse the Type 3 fonts that are the default.
}


class Line(NamedTuple):
    """One signal over time."""

    label: str  # Lines with one label share an entry in the legend, and "" has none.
    times: Any
    values: Any
    style: dict[str, Any]  # These are keywords of matplotlib's `plot`.


class Panel(NamedTuple):
    """One pair of axes, with its signals and its horizontal limits."""

    title: str
    lines: Sequence[Line]
    limits: Sequence[float] = ()
    is_logarithmic: bool = False


def plot_signals(panels: Sequence[Panel], xlabel: str, columns: int = 1) -> bytes:
    """Returns a PNG of the panels, row by row, with a shared time axis and one legend."""
    rows = math.ceil(len(panels) / columns)
    with styled():
        figure = Figure(figsize=(10, 0.8 + 1.8 * rows), layout="constrained")
        legend = {}
        axes = None
        for place, panel in enumerate(panels):
            axes = figure.add_subplot(rows, columns, place + 1, sharex=axes)
            for line in panel.lines:
                style: dict[str, Any] = {"linewidth": 1.2} | line.style
                legend[line.label] = axes.plot(line.times, line.values, **style)[0]
            for limit in panel.limits:
                legend["limit"] = axes.axhline(limit, **LIMIT_STYLE)
            if panel.is_logarithmic:
                axes.loglog()
                for axis in (axes.xaxis, axes.yaxis):  # The usual labels would need parsed maths.
                    axis.set_major_formatter("{x:g}")
                    axis.set_minor_formatter("")
            axes.set_title(panel.title, loc="left", fontsize=10)
            is_lowest = place + columns >= len(panels)
            axes.tick_params(labelbottom=is_lowest)
            if is_lowest:
                axes.set_xlabel(xlabel)
        legend.pop("", None)
        if legend:
            figure.legend(legend.values(), legend, loc="outside upper right", ncols=len(legend))
        return rendered(figure, "png", SCREEN_DPI)


@contextmanager
def styled(changes: Any = None) -> Iterator[None]:
    """Applies rltrain's style, and silences matplotlib's warnings about rare glyphs."""
    with matplotlib.rc_context(STYLE | (changes or {})), warnings.catch_warnings(action="ignore"):
        yield


def rendered(figure: Figure, kind: str, dpi: int = 200) -> bytes:
    """Returns the figure as the content of a file of this kind, such as "png"."""
    image = io.BytesIO()
    figure.savefig(image, format=kind, dpi=dpi, metadata={"Creator": CREATOR})
    return image.getvalue()


def page(template: str, **values: Any) -> str:
    """Returns the HTML of a Jinja template, which is named by its path inside the package."""
    loader = jinja2.FileSystemLoader(Path(__file__).parents[1])
    pages = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    return pages.get_template(template).render(values)

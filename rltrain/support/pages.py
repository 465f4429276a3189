"""The look that all of rltrain's plots and pages share."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure

# Okabe and Ito's colours, which readers with colour blindness can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
CREATOR = "Written by rltrain"
STYLE: Any = {
    "text.parse_math": False,  # labels are the user's text
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "pdf.fonttype": 42,  # publishers refuse the Type 3 fonts that are the default
}


@contextmanager
def styled(changes: Any = None) -> Iterator[None]:
    # The warnings are about rare glyphs.
    with matplotlib.rc_context(STYLE | (changes or {})), warnings.catch_warnings(action="ignore"):
        yield


def rendered(figure: Figure, kind: str, dpi: int = 200) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format=kind, dpi=dpi, metadata={"Creator": CREATOR})
    return image.getvalue()


def page(template: str, **values: Any) -> str:
    """`template` is a path inside the package."""
    loader = jinja2.FileSystemLoader(Path(__file__).parents[1])
    pages = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    return pages.get_template(template).render(values)

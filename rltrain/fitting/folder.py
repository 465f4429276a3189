"""A model's folder: the model, a task file to start from, the test's table, and a page."""

import base64
from pathlib import Path
from typing import Any

import numpy as np

from rltrain.config import config_file
from rltrain.config.task import MODEL_FILE
from rltrain.evaluation.report.style import page
from rltrain.fitting import plots
from rltrain.fitting.identify import Comparison, Identified
from rltrain.plants.models.state_space import Fit
from rltrain.support import outputs
from rltrain.support.files import check_writable, make_folder, write_text
from rltrain.support.text import number, write_csv

TASK, TABLE, PAGE = "task.yaml", "test.csv", "fit.html"
FILES = (MODEL_FILE, TASK, TABLE, PAGE)
ADVICE = """\
# A task to start from. The inputs' bounds are the widest that the log shows, and the setpoints lie
# within what it covers. Put in the real bounds, and add each input's rate and safe value.
"""


def check(folder: Path) -> None:
    check_writable(folder, "to")
    outputs.refuse_to_overwrite(folder / name for name in FILES)


def description(found: Identified, test: Comparison | None) -> list[str]:
    fit, best = found.fit, found.fit.members[0]
    kind = f"with a nonlinear part of {len(best.hidden)} units" if len(best.hidden) else "linear"
    lines = [f"The model is of order {best.order}, {kind}, at dt={fit.dt:g}."]
    for name, delay, load in zip(fit.inputs, best.delays, fit.loads, strict=True):
        slow = f", and a slow load of about ±{load:.2g}" if load else ""
        lines.append(f"{name} has a dead time of {round(delay, 2) * fit.dt:.3g}{slow}.")
    for i, name in enumerate(fit.outputs):
        spread, errors = fit.scale[len(fit.inputs) + i], found.held_out.errors
        lines.append(
            f"{name} runs free over held-out data with an RMS error of {number(errors[i])}, a fit "
            f"of {1 - errors[i] / spread:.0%}. Its sensor's noise is {fit.noise[i]:.2g}."
            + (f" On the test log the RMS error is {number(test.errors[i])}." if test else "")
        )
    return lines


def write(folder: Path, found: Identified, test: Comparison | None) -> None:
    fit, shown = found.fit, test or found.held_out
    headings = [heading for name in fit.outputs for heading in (name, f"{name}_model")]
    table = np.stack([shown.measured, shown.simulated], axis=2).reshape(len(shown.measured), -1)
    pictures = {"Held-out data": plots.comparison(fit, found.held_out)}
    pictures |= {"The test log": plots.comparison(fit, test)} if test else {}
    responses = plots.step_responses(fit, found.typical_length)
    pictures["Step responses"] = plots.responses(fit, responses)
    images = {heading: base64.b64encode(png).decode() for heading, png in pictures.items()}
    html = page("fitting/page.html", lines=description(found, test), images=images)
    make_folder(folder, "to")
    check(folder)  # again, since the fit has taken a while
    with outputs.listed(folder, FILES):
        write_text(folder / MODEL_FILE, fit.text())
        write_text(folder / TASK, ADVICE + config_file.render(_task(fit, responses.shape[1])))
        write_csv(folder / TABLE, [headings, *([float(f"{v:.7g}") for v in row] for row in table)])
        write_text(folder / PAGE, html)


def _task(fit: Fit, steps: int) -> dict[str, Any]:
    split, margin = len(fit.inputs), 0.05 * (fit.highest - fit.lowest)
    bounds = zip(fit.inputs, fit.lowest, fit.highest, strict=False)
    ranges = zip(
        fit.outputs, (fit.lowest + margin)[split:], (fit.highest - margin)[split:], strict=True
    )
    return {
        "plant": ".",
        "duration": _short(steps * fit.dt),
        "inputs": {name: {"min": _short(low), "max": _short(high)} for name, low, high in bounds},
        # No more outputs can be held than there are inputs.
        "outputs": {
            name: {"setpoint": [_short(low), _short(high)]} if k < split else {}
            for k, (name, low, high) in enumerate(ranges)
        },
    }


def _short(value: float) -> float:
    return float(f"{value:.6g}")

"""Describes a fit, and writes its folder: the model, a task file, a table and a page."""

import base64
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from rltrain.config import yaml_files
from rltrain.control.kinds import MODEL_FILE
from rltrain.control.models.fitted import Fit, Loop
from rltrain.control.sysid.data import Experiment
from rltrain.control.sysid.figures import Figures
from rltrain.control.sysid.fit import Identified, Validation
from rltrain.control.sysid.simulation import Simulation, Windows
from rltrain.support import files
from rltrain.support.files import check_writable, make_folder, write_text
from rltrain.support.pages import COLOURS, Line, Panel, page, plot_signals
from rltrain.support.terminal import number, write_csv

TASK = "task.yaml"
TABLE = "test.csv"
PAGE = "fit.html"
FILES = (MODEL_FILE, TASK, TABLE, PAGE)
STEP = 0.5  # A step of this share of an input's spread stays within what the log covers.
# A step response has between these numbers of samples. The task's episodes are as long, so more
# samples show slower dynamics but make training slower.
SHORTEST_RESPONSE = 150
LONGEST_RESPONSE = 600
# A log shows a plant on one day, so its controller is trained to bear more change than is usual.
SPREAD = 1.3
SETPOINT_MARGIN = 0.05  # Setpoints keep this share of the log's range away from its ends.
ADVICE = """\
# A task to start from. The inputs' bounds are the widest that the log shows, and the setpoints lie
# within what it covers. Put in the real bounds, and add each input's rate and safe value.
"""


def check_folder(folder: Path) -> None:
    """Refuses a folder that cannot be written, or in which a user's file would be replaced."""
    check_writable(folder, "to")
    files.refuse_to_overwrite(folder / name for name in FILES)


def describe(found: Identified, test: Validation | None) -> list[str]:
    """Returns lines on the model, its channels, the loads, the outputs and the log's loops."""
    fit = found.fit
    best = fit.ensemble[0]
    lines = [f"The model is linear, at dt={fit.dt:g}. Brackets give each figure's uncertainty."]
    if not found.is_quoted:
        units = len(best.hidden)
        kind = f"with a nonlinear part of {units} hidden units" if units else "linear"
        lines = [f"The model is of order {best.order}, {kind}, at dt={fit.dt:g}."]
        if found.figures:
            lines.append(
                "The figures are those of the nearest transfer functions, and only a guide."
            )
    if found.starts_at_rest:
        lines.append("The fit assumes that the plant was in a steady state before the log.")
    lines += map(_quoted, found.figures)
    shown = {(figures.input, figures.output) for figures in found.figures}
    for name, output in product(fit.inputs, fit.outputs):
        if found.is_quoted and (name, output) not in shown:
            lines.append(f"{name} to {output}: the log shows no effect.")
    for name, load in zip(fit.inputs, fit.loads, strict=True):
        if load:
            lines.append(f"A slow, unmeasured disturbance of about ±{load:.2g} acts on {name}.")
    for i, name in enumerate(fit.outputs):
        spread = fit.scale[len(fit.inputs) + i]
        error = found.held_out.errors[i]
        tested = f" On the test log the RMS error is {number(test.errors[i])}." if test else ""
        lines.append(
            f"{name} is simulated on held-out data with an RMS error of {number(error)}, a fit "
            f"of {1 - error / spread:.0%}. Its sensor's noise is {fit.noise[i]:.2g}.{tested}"
        )
    return lines + [_described(loop) for loop in fit.loops]


def _quoted(figures: Figures) -> str:
    parts = [f"gain {figures.gain}", f"dead time {figures.dead_time}"]
    if figures.integrates:
        parts[0] = f"integrating, {parts[0]} per unit of time"
    if figures.time_constant:
        parts.append(f"time constant {figures.time_constant}")
        if figures.time_constant.best < 0:
            parts.insert(0, "unstable")
    if figures.period:
        parts.append(f"oscillating with a period of {figures.period}")
    return f"{figures.input} to {figures.output}: {', '.join(parts)}."


def _described(loop: Loop) -> str:
    integral = f", Ti {loop.kp / loop.ki:.3g}" if loop.ki else ""
    derivative = f", Td {loop.kd / loop.kp:.3g}" if loop.kd else ""
    return (
        f"A controller with Kp {loop.kp:.3g}{integral}{derivative} moved {loop.input} to hold "
        f"{loop.output} at {loop.setpoint}."
    )


def write(folder: Path, found: Identified, test: Validation | None) -> None:
    fit = found.fit
    responses = _step_responses(fit, found.typical_length)
    pictures = {"Held-out data": _plot_validation(fit, found.held_out)}
    if test:
        pictures["The test log"] = _plot_validation(fit, test)
    pictures["Step responses"] = _plot_responses(fit, responses)
    images = {heading: base64.b64encode(png).decode() for heading, png in pictures.items()}
    html = page("control/sysid/page.html", lines=describe(found, test), images=images)
    make_folder(folder, "to")
    check_folder(folder)  # The folder may have changed during the fit.
    with files.listed(folder, FILES):
        write_text(folder / MODEL_FILE, fit.text())
        write_text(folder / TASK, ADVICE + yaml_files.render(_task(fit, responses.shape[1])))
        write_csv(folder / TABLE, _table(fit, test or found.held_out))
        write_text(folder / PAGE, html)


def _step_responses(fit: Fit, experiment_length: int) -> np.ndarray:
    """Returns the responses per unit of input, from the mean, as [model, sample, output, input]."""
    inputs = len(fit.inputs)
    steps = []
    # The first run has no step, and is subtracted from the others.
    for level in np.eye(inputs + 1, inputs, -1) * STEP:
        u = np.vstack([0 * level, np.tile(level, (LONGEST_RESPONSE, 1))])
        steps.append(Experiment(u, np.zeros((len(u), len(fit.outputs))), first=1))
    windows = Windows.of(steps, LONGEST_RESPONSE)
    responses = []
    for model, states in zip(fit.ensemble, fit.states, strict=True):
        runs = Simulation(model, np.tile(states.mean(axis=0), (len(steps), 1)), windows).outputs
        responses.append(np.moveaxis(runs[1:] - runs[0], 0, -1))
    curves = np.array(responses) / STEP * fit.scale[inputs:, None] / fit.scale[:inputs]
    # An integrating plant never settles, but its rate does.
    bends = np.abs(np.diff(curves[0], 2, axis=0)).cumsum(axis=0)
    settled = int(np.argmax(bends >= 0.95 * bends[-1], axis=0).max())
    length = np.clip(min(2 * settled, experiment_length), SHORTEST_RESPONSE, LONGEST_RESPONSE)
    return curves[:, :length]


def _plot_responses(fit: Fit, curves: np.ndarray) -> bytes:
    times = fit.dt * np.arange(curves.shape[1])
    thin = {"color": COLOURS[0], "linewidth": 0.6, "alpha": 0.5}
    thick = {"color": COLOURS[0], "linewidth": 1.8}
    panels = []
    for i, j in np.ndindex(len(fit.outputs), len(fit.inputs)):
        best, *others = curves[:, :, i, j]
        lines = [Line("", times, curve, thin) for curve in others] + [Line("", times, best, thick)]
        panels.append(Panel(f"{fit.outputs[i]} per unit of {fit.inputs[j]}", lines))
    return plot_signals(panels, "Time", columns=len(fit.inputs))


def _plot_validation(fit: Fit, validation: Validation) -> bytes:
    rows = np.arange(len(validation.measured))
    grey = {"color": COLOURS[7], "linewidth": 1.5}
    blue = {"color": COLOURS[0], "linewidth": 1}
    panels = []
    for i, name in enumerate(fit.outputs):
        measured = Line("measured", rows, validation.measured[:, i], grey)
        simulated = Line("simulated", rows, validation.simulated[:, i], blue)
        panels.append(Panel(name, [measured, simulated]))
    return plot_signals(panels, "Row")


def _table(fit: Fit, validation: Validation) -> list[list[Any]]:
    """Returns rows in which each measured output stands beside the simulated one."""
    headings = [heading for name in fit.outputs for heading in (name, f"{name}_model")]
    pairs = np.stack([validation.measured, validation.simulated], axis=2)
    return [headings, *([_rounded(value, 7) for value in row.ravel()] for row in pairs)]


def _task(fit: Fit, steps: int) -> dict[str, Any]:
    """Returns a task file for the model, which stays within what the log covers."""
    inputs = {}
    for i, name in enumerate(fit.inputs):
        low = _rounded(fit.lowest[i])
        high = _rounded(fit.highest[i])
        # The start is written out, or it would follow the bounds and `safe` that the user puts in.
        start = 0.0 if low <= 0 <= high else _rounded((low + high) / 2)
        inputs[name] = {"min": low, "max": high, "start": start}
    outputs: dict[str, Any] = {name: {} for name in fit.outputs}
    margin = SETPOINT_MARGIN * (fit.highest - fit.lowest)
    # No more outputs can be held at a setpoint than there are inputs.
    for i, name in enumerate(fit.outputs[: len(inputs)], start=len(inputs)):
        low = _rounded(fit.lowest[i] + margin[i])
        high = _rounded(fit.highest[i] - margin[i])
        outputs[name]["setpoint"] = [low, high]
    duration = _rounded(steps * fit.dt)
    signals = {"inputs": inputs, "outputs": outputs}
    return {"plant": ".", "duration": duration, "spread": SPREAD} | signals


def _rounded(value: float, digits: int = 6) -> float:
    return float(f"{value:.{digits}g}")

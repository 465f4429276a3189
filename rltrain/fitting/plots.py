"""A model's outputs against the measured ones, and its step responses."""

import numpy as np
from matplotlib.figure import Figure

from rltrain.evaluation.report.style import COLOURS, rendered, styled
from rltrain.fitting.identify import Comparison
from rltrain.fitting.records import Record
from rltrain.fitting.simulation import Simulation, Windows
from rltrain.plants.models.state_space import Fit

STEP, DPI = 0.5, 130  # the former in an input's spreads
SHORTEST, LONGEST = 150, 600  # samples of a step response, which is also a task's duration


def step_responses(fit: Fit, record_length: int) -> np.ndarray:
    """For each unit of an input, from the log's mean, as [member, sample, output, input]."""
    inputs, outputs = len(fit.inputs), len(fit.outputs)
    levels = np.eye(inputs + 1, inputs, -1) * STEP  # the first run has no step
    steps = (np.vstack([0 * level, np.tile(level, (LONGEST, 1))]) for level in levels)
    windows = Windows.of([Record(u, np.zeros((len(u), outputs)), 1) for u in steps], LONGEST)
    found = []
    for member, states in zip(fit.members, fit.states, strict=True):
        runs = Simulation(member, np.tile(states.mean(axis=0), (inputs + 1, 1)), windows).outputs
        found.append(np.moveaxis(runs[1:] - runs[0], 0, -1))
    curves = np.array(found) / STEP * fit.scale[inputs:, None] / fit.scale[:inputs]
    # A plant that integrates never settles, but its rate does.
    bends = np.abs(np.diff(curves[0], 2, axis=0)).cumsum(axis=0)
    settled = int(np.argmax(bends >= 0.95 * bends[-1], axis=0).max())
    return curves[:, : np.clip(min(2 * settled, record_length), SHORTEST, LONGEST)]


def responses(fit: Fit, curves: np.ndarray) -> bytes:
    with styled():
        figure = Figure(figsize=(10, 0.8 + 2 * len(fit.outputs)), layout="constrained")
        panels = figure.subplots(len(fit.outputs), len(fit.inputs), sharex=True, squeeze=False)
        times = fit.dt * np.arange(curves.shape[1])
        for (i, j), axes in np.ndenumerate(panels):
            axes.plot(times, curves[1:, :, i, j].T, color=COLOURS[0], linewidth=0.6, alpha=0.5)
            axes.plot(times, curves[0, :, i, j], color=COLOURS[0], linewidth=1.8)
            axes.set_title(f"{fit.outputs[i]} per unit of {fit.inputs[j]}", loc="left", fontsize=10)
        figure.supxlabel("Time", fontsize=10)
        return rendered(figure, "png", DPI)


def comparison(fit: Fit, shown: Comparison) -> bytes:
    with styled():
        figure = Figure(figsize=(10, 0.8 + 2 * len(fit.outputs)), layout="constrained")
        panels = figure.subplots(len(fit.outputs), sharex=True, squeeze=False)[:, 0]
        for i, axes in enumerate(panels):
            axes.plot(shown.measured[:, i], color=COLOURS[7], linewidth=1.5, label="measured")
            axes.plot(shown.simulated[:, i], color=COLOURS[0], linewidth=1, label="simulated")
            axes.set_title(fit.outputs[i], loc="left", fontsize=10)
        panels[-1].set_xlabel("Row")
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper right", ncols=2)
        return rendered(figure, "png", DPI)

"""Draws a review's episodes: each signal under its own name, with its setpoint and limits."""

from typing import Any

import numpy as np

from rltrain.control.review import Signals, TaskFindings
from rltrain.control.task import Task
from rltrain.evaluation.plots import STYLES
from rltrain.evaluation.results import Picture
from rltrain.support.pages import Line, Panel, plot_signals

SLOWEST_SHOWN = 0.3  # The sensitivity is drawn from so many radians in a duration on.
HELD = {"drawstyle": "steps-post"}  # Inputs and setpoints keep their value between samples.
SETPOINT = {"color": "black", "linewidth": 1, "linestyle": "--"} | HELD


def pictures(findings: TaskFindings) -> list[Picture]:
    """Draws the episodes with the policy's median and highest cost, steps, and the sensitivity."""
    task = findings.task
    episodes = {name: review.episodes for name, review in findings.reviews.items()}

    def picture(episode: int, file_name: str, heading: str) -> Picture:
        seed = findings.seeds[episode]
        caption = f"The episode has the seed {seed}. The outputs are drawn without sensor noise."
        return Picture(file_name, heading, caption, _draw(task, episodes, episode))

    ranked = np.argsort(findings.reviews["policy"].costs)
    drawn = [
        picture(ranked[len(ranked) // 2], "typical.png", "A typical episode"),
        picture(ranked[-1], "worst.png", "The policy's worst episode"),
    ]
    tests = {name: review.tests for name, review in findings.reviews.items() if review.tests}
    if tests and task.tracked:
        caption = "There is no noise, and the disturbances stay in the middle of their ranges."
        png = _draw(task, tests, episode=1)
        drawn.append(Picture("step.png", "A step of the first setpoint", caption, png))
    if tests:
        caption = (
            "Halfway through, the largest disturbance steps from the middle of its range to its "
            "end. If the task has none, the first input gets a load of 5% of its range."
        )
        drawn.append(Picture("load.png", "A load step", caption, _draw(task, tests, 0)))
    lines = []
    for name, review in findings.reviews.items():
        if review.card.margins and review.card.margins.sensitivity:
            frequencies, gains = review.card.margins.sensitivity
            is_shown = frequencies * task.duration > SLOWEST_SHOWN
            lines.append(Line(name, frequencies[is_shown], gains[is_shown], STYLES[name]))
    if lines:
        caption = (
            "The sensitivity is the factor by which the linearised loop amplifies a load at the "
            "inputs, at the worst operating point and in the worst direction. A peak above 2 is a "
            "sign of poor damping."
        )
        panel = Panel("Sensitivity", lines, limits=[2], is_logarithmic=True)
        png = plot_signals([panel], "Frequency, in radians per unit of time")
        drawn.append(Picture("sensitivity.png", "The sensitivity", caption, png))
    return drawn


def _draw(task: Task, by_controller: dict[str, Signals], episode: int) -> bytes:
    named: dict[str, Any] = task.signals
    panels = []
    for place, (name, signal) in enumerate(named.items()):
        lines = []
        setpoints = []
        for controller, signals in by_controller.items():
            length = int(signals.is_played[:, episode].sum())
            times = task.dt * np.arange(length)
            if name in task.inputs:
                # An input is drawn from the moment at which it was chosen.
                values = signals.inputs[1 : length + 1, episode, place - len(task.outputs)]
                lines.append(Line(controller, times, values, STYLES[controller] | HELD))
            else:
                values = signals.outputs[:length, episode, place]
                lines.append(Line(controller, times, values, STYLES[controller]))
            if place in task.tracked:
                values = signals.setpoints[:length, episode, task.tracked.index(place)]
                setpoints.append(Line("setpoint", times, values, SETPOINT))
        title = f"{name} ({signal.unit})" if signal.unit else name
        limits = [limit for limit in (signal.min, signal.max) if limit is not None]
        panels.append(Panel(title, lines + setpoints, limits))
    return plot_signals(panels, "Time, in the plant's unit")

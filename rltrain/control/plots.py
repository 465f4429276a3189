"""Draws a review's episodes: each signal under its own name, with its setpoint and limits."""

from typing import Any

import numpy as np

from rltrain.control.review import Signals, TaskFindings
from rltrain.control.task import Task
from rltrain.evaluation.plots import STYLES
from rltrain.evaluation.results import Picture
from rltrain.support.pages import Line, Panel, plot_signals

HELD = {"drawstyle": "steps-post"}  # Inputs and setpoints keep their value between samples.
SETPOINT = {"color": "black", "linewidth": 1, "linestyle": "--"} | HELD


def pictures(findings: TaskFindings) -> list[Picture]:
    """Draws the episodes with the policy's median and highest cost, and a step test."""
    task = findings.task
    episodes = {name: review.episodes for name, review in findings.reviews.items()}

    def picture(episode: int, file_name: str, heading: str) -> Picture:
        seed = findings.seeds[episode]
        caption = f"Reset seed {seed}. The outputs are the true ones, without noise."
        return Picture(file_name, heading, caption, _draw(task, episodes, episode))

    ranked = np.argsort(findings.reviews["policy"].costs)
    drawn = [
        picture(ranked[len(ranked) // 2], "typical.png", "A typical episode"),
        picture(ranked[-1], "worst.png", "The policy's worst episode"),
    ]
    if findings.follows_scenarios:
        tests = {name: review.step_tests for name, review in findings.reviews.items()}
        caption = "Without noise, and with the disturbances in the middle of their ranges."
        png = _draw(task, tests, episode=0)
        drawn.append(Picture("step.png", "A step of the first setpoint", caption, png))
    return drawn


def _draw(task: Task, by_controller: dict[str, Signals], episode: int) -> bytes:
    named: dict[str, Any] = task.outputs | task.inputs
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

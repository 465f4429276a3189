"""A task's signals under their own names, with setpoints and limits."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from rltrain.control.review import Review, Signals
from rltrain.control.task import Task
from rltrain.evaluation.plots import DPI, LOOKS, Picture
from rltrain.support.pages import rendered

SETPOINT: dict[str, Any] = {"color": "black", "linewidth": 1, "linestyle": "--"}
LIMIT: dict[str, Any] = {"color": "#b00020", "linewidth": 1, "linestyle": ":"}


def pictures(review: Review) -> Iterator[Picture]:
    order, task = np.argsort(review.found["policy"].costs), review.task
    episodes = {name: found.episodes for name, found in review.found.items()}
    for kind, heading, copy in (
        ("typical", "A typical episode", order[len(order) // 2]),
        ("worst", "The policy's worst episode", order[-1]),
    ):
        caption = f"Reset seed {review.seeds[copy]}. The outputs are the true ones, without noise."
        yield Picture(f"{kind}.png", heading, caption, _drawn(task, episodes, copy))
    if task.kind != "gymnasium":
        steps = {name: found.steps for name, found in review.found.items()}
        caption = "Without noise, and with the disturbances in the middle of their ranges."
        yield Picture("step.png", "A step of the first setpoint", caption, _drawn(task, steps, 0))


def _drawn(task: Task, signals: dict[str, Signals], copy: int) -> bytes:
    named: dict[str, Any] = task.outputs | task.inputs
    figure = Figure(figsize=(10, 0.8 + 1.8 * len(named)), layout="constrained")
    panels, lines = figure.subplots(len(named), sharex=True), {}
    for place, (axes, (name, signal)) in enumerate(zip(panels, named.items(), strict=True)):
        for controller, one in signals.items():
            length = int(one.is_played[:, copy].sum())
            times = task.dt * np.arange(length)
            # An input is drawn from the moment at which it was chosen.
            values = np.hstack([one.outputs[:length, copy], one.inputs[1 : length + 1, copy]])
            style = "steps-post" if name in task.inputs else "default"
            (lines[controller],) = axes.plot(
                times, values[:, place], drawstyle=style, linewidth=1.2, **LOOKS[controller]
            )
            if place in task.tracked:
                setpoint = one.setpoints[:length, copy, task.tracked.index(place)]
                (lines["setpoint"],) = axes.plot(times, setpoint, ds="steps-post", **SETPOINT)
        for limit in (signal.min, signal.max):
            if limit is not None:
                lines["limit"] = axes.axhline(limit, **LIMIT)
        axes.set_title(name + (f" ({signal.unit})" if signal.unit else ""), loc="left", fontsize=10)
    panels[-1].set_xlabel("Time, in the plant's unit")
    names = [name for name in (*signals, "setpoint", "limit") if name in lines]
    figure.legend([lines[n] for n in names], names, loc="outside upper right", ncols=len(names))
    return rendered(figure, "png", DPI)

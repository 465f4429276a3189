"""Draws the pictures of an evaluation: the returns, and single episodes over time."""

import json
import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rltrain.evaluation.grid import Played
from rltrain.evaluation.paired import Mean
from rltrain.evaluation.results import Findings, Picture
from rltrain.runs.folder import safe_name
from rltrain.support.pages import COLOURS, SCREEN_DPI, Line, Panel, plot_signals, rendered, styled
from rltrain.support.terminal import number

# The policy is drawn over the baseline.
STYLES: dict[str, Any] = {
    "policy": {"color": COLOURS[0], "zorder": 3},
    "baseline": {"color": COLOURS[1], "zorder": 2},
}
# An episode's picture shows so many columns of each kind, so that its panels stay readable.
MOST_PANELS = {"observation": 12, "action": 8, "info": 9, "reward": 1}
MOST_TICKS = 8  # More labels on a grid's axis would overlap.
LOG_SPAN = 8  # A grid's axis is logarithmic if its values span at least this factor.
FEW_POINTS = 10  # A shorter signal gets markers, since a line alone might not show.


def of_returns(findings: Findings) -> list[Picture]:
    """Draws the return against each key of a grid, or without a grid each episode's return."""
    with styled():
        if not findings.is_grid:
            return [_each_return(findings)]
        return [
            _return_against(findings, key, f"grid-{place}-{safe_name(key)}.png")
            for place, key in enumerate(findings.points[0].values, start=1)
        ]


def of_episodes(findings: Findings) -> list[Picture]:
    """Draws the episodes with the policy's median and lowest return."""
    ranked = [one for one in findings.played if one.controller == "policy"]
    ranked.sort(key=lambda one: one.episode.total)
    return [
        _episode(findings, ranked[len(ranked) // 2], "typical.png", "A typical episode"),
        _episode(findings, ranked[0], "worst.png", "The policy's worst episode"),
    ]


def _each_return(findings: Findings) -> Picture:
    figure = Figure(figsize=(10, 3), layout="constrained")
    axes = figure.subplots()
    order = np.argsort(findings.returns("policy"))
    for name in findings.controllers:
        returns = np.array(findings.returns(name))[order]
        axes.plot(np.arange(1, len(order) + 1), returns, ".", label=name, **STYLES[name])
    axes.set(xlabel="Episodes, from the policy's worst to its best", ylabel="Return")
    axes.locator_params(axis="x", integer=True)
    axes.legend()
    caption = ""
    if findings.options.baseline:
        caption = "Points above each other have the same reset seed."
    png = rendered(figure, "png", SCREEN_DPI)
    return Picture("returns.png", "Each episode's return", caption, png)


def _return_against(findings: Findings, key: str, file_name: str) -> Picture:
    groups: dict[str, list[int]] = {}  # Each value of the key, as JSON, has these points.
    for index, point in enumerate(findings.points):
        groups.setdefault(json.dumps(point.values[key]), []).append(index)
    values = [json.loads(text) for text in groups]
    is_numeric = all(type(value) in (int, float) for value in values)
    xs = np.array(values if is_numeric else range(len(values)), float)

    def samples(controller: str) -> np.ndarray:
        """Returns [value, seed]. Points share their seeds, so a seed's mean is one sample."""
        returns = np.array([findings.returns(controller, i) for i in range(len(findings.points))])
        return np.array([returns[group].mean(axis=0) for group in groups.values()])

    figure = Figure(figsize=(10, 3.4), layout="constrained")
    panels = figure.subplots(1, len(findings.controllers), squeeze=False)[0]
    for name in findings.controllers:
        _band(panels[0], xs, samples(name), label=name, **STYLES[name])
    panels[0].set_ylabel("Return")
    panels[0].legend()
    if findings.options.baseline:
        _band(panels[1], xs, samples("policy") - samples("baseline"), color=COLOURS[2])
        panels[1].axhline(0, color="black", linewidth=1)
        panels[1].set_ylabel("Policy minus baseline")
    stride = math.ceil(len(xs) / MOST_TICKS)
    for axes in panels:
        if is_numeric and xs.min() > 0 and xs.max() >= LOG_SPAN * xs.min():
            axes.set_xscale("log")
        axes.set_xticks(xs[::stride], [str(value)[:20] for value in values[::stride]])
        axes.minorticks_off()
        axes.set_xlabel(key)
    caption = "Means with their 95% intervals"
    if len(groups) < len(findings.points):
        caption += ", over all values of the other keys"
    png = rendered(figure, "png", SCREEN_DPI)
    return Picture(file_name, f"Return against {key}", f"{caption}.", png)


def _band(axes: Axes, xs: np.ndarray, samples: np.ndarray, **style: Any) -> None:
    """Draws the mean of the samples at each x, and shades its interval."""
    order = np.argsort(xs)
    mean, low, high = np.array([Mean.of(samples[i]) for i in order], float).T
    axes.plot(xs[order], mean, "o-", **style)
    axes.fill_between(xs[order], low, high, color=style["color"], alpha=0.18, linewidth=0)


def _episode(findings: Findings, chosen: Played, file_name: str, heading: str) -> Picture:
    """Draws one of the policy's episodes, and the baseline's episode with the same seed."""
    seed = chosen.episode.seed
    episodes = [p for p in findings.played if p.point == chosen.point and p.episode.seed == seed]
    names = list(dict.fromkeys(name for one in episodes for name in one.trace or ()))
    clock = "time" if "time" in names else "step"
    panels = []
    left_out = 0
    for kind, most in MOST_PANELS.items():
        of_kind = [name for name in names if name.startswith(kind)]
        panels += [
            _panel(episodes, name, clock, is_held=kind == "action") for name in of_kind[:most]
        ]
        left_out += len(of_kind[most:])
    xlabel = "Time, in the units of the environment's dt" if clock == "time" else "Step"
    png = plot_signals(panels, xlabel, columns=2 if len(panels) <= 8 else 3)

    label = findings.points[chosen.point].label
    caption = f"Reset seed {seed}, with {label}." if label else f"Reset seed {seed}."
    if left_out:
        caption += f" trace.csv has {left_out} more columns."
    return Picture(file_name, heading, caption, png)


def _panel(episodes: list[Played], name: str, clock: str, is_held: bool) -> Panel:
    lines = []
    for one in episodes:
        if one.trace and name in one.trace:
            values = one.trace[name]
            style = STYLES[one.controller] | {
                "drawstyle": "steps-post" if is_held else "default",
                "marker": "." if np.isfinite(values).sum() < FEW_POINTS else "",
            }
            label = f"{one.controller}, return {number(one.episode.total)}"
            lines.append(Line(label, one.trace[clock], values, style))
    return Panel(name[:48], lines)

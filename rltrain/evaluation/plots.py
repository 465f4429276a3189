"""The pictures of an evaluation. The policy is drawn over the baseline."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rltrain.evaluation.grid import Played
from rltrain.evaluation.paired import Mean
from rltrain.evaluation.results import Findings
from rltrain.runs.folder import safe_name
from rltrain.support.pages import COLOURS, rendered, styled
from rltrain.support.terminal import number

LOOKS: dict[str, Any] = {
    "policy": {"color": COLOURS[0], "zorder": 3},
    "baseline": {"color": COLOURS[1], "zorder": 2},
}
MOST_PANELS = {"observation": 12, "action": 8, "info": 9, "reward": 1}
DPI = 130


class Picture(NamedTuple):
    name: str  # of its file
    heading: str
    caption: str
    png: bytes


def pictures(findings: Findings) -> list[Picture]:
    with styled():
        return list(_pictures(findings))


def _pictures(findings: Findings) -> Iterator[Picture]:
    for place, key in enumerate(findings.points[0].values, start=1):
        yield _against(findings, key, f"grid-{place}-{safe_name(key)}.png")
    if not findings.is_grid:
        yield _returns(findings)
    if findings.review:
        from rltrain.control import plots  # which builds on this module

        yield from plots.pictures(findings.review)
    elif findings.options.trace:
        for kind, episodes in findings.examples().items():
            yield _episode(findings, kind, episodes)


def _returns(findings: Findings) -> Picture:
    figure = Figure(figsize=(10, 3), layout="constrained")
    axes = figure.subplots()
    order = np.argsort(findings.returns("policy", 0))
    for name in findings.controllers:
        returns = np.array(findings.returns(name, 0))[order]
        axes.plot(np.arange(1, len(order) + 1), returns, ".", label=name, **LOOKS[name])
    axes.set(xlabel="Episodes, from the policy's worst to its best", ylabel="Return")
    axes.locator_params(axis="x", integer=True)
    axes.legend()
    caption = (
        "Points above each other have the same reset seed." if findings.options.baseline else ""
    )
    return Picture("returns.png", "Each episode's return", caption, rendered(figure, "png", DPI))


def _against(findings: Findings, key: str, file: str) -> Picture:
    members: dict[str, list[int]] = {}  # the points that have each value
    for index, point in enumerate(findings.points):
        members.setdefault(json.dumps(point.values[key]), []).append(index)
    values = [json.loads(text) for text in members]
    is_numeric = all(type(value) in (int, float) for value in values)
    xs = np.array(values if is_numeric else range(len(values)), float)

    def by_seed(name: str) -> list[np.ndarray]:
        """The points share their seeds, so a seed's mean over them is one sample."""
        return [np.mean([findings.returns(name, i) for i in at], axis=0) for at in members.values()]

    figure = Figure(figsize=(10, 3.4), layout="constrained")
    panels = figure.subplots(1, len(findings.controllers), squeeze=False)[0]
    for name in findings.controllers:
        _band(panels[0], xs, by_seed(name), label=name, **LOOKS[name])
    panels[0].set_ylabel("Return")
    panels[0].legend()
    if findings.options.baseline:
        gains = [a - b for a, b in zip(by_seed("policy"), by_seed("baseline"), strict=True)]
        _band(panels[1], xs, gains, color=COLOURS[2])
        panels[1].axhline(0, color="black", linewidth=1)
        panels[1].set_ylabel("Policy minus baseline")
    for axes in panels:
        if is_numeric and xs.min() > 0 and xs.max() >= 8 * xs.min():
            axes.set_xscale("log")
        step = -(-len(xs) // 8)  # more labels would overlap
        axes.set_xticks(xs[::step], [str(value)[:20] for value in values[::step]])
        axes.minorticks_off()
        axes.set_xlabel(key)
    caption = "Means with their 95% intervals"
    caption += (
        ", over all values of the other keys." if len(members) < len(findings.points) else "."
    )
    return Picture(file, f"Return against {key}", caption, rendered(figure, "png", DPI))


def _band(axes: Axes, xs: np.ndarray, samples: list[np.ndarray], **look: Any) -> None:
    order = np.argsort(xs)
    mean, low, high = np.array([Mean.of(samples[i]) for i in order], float).T
    axes.plot(xs[order], mean, "o-", **look)
    axes.fill_between(xs[order], low, high, color=look["color"], alpha=0.18, linewidth=0)


def _episode(findings: Findings, kind: str, episodes: list[Played]) -> Picture:
    traces = {one.controller: one.trace or {} for one in episodes}
    every = list(dict.fromkeys(name for trace in traces.values() for name in trace))
    by_kind = {start: [name for name in every if name.startswith(start)] for start in MOST_PANELS}
    names = [name for start, most in MOST_PANELS.items() for name in by_kind[start][:most]]
    clock = "time" if "time" in every else "step"
    columns = 2 if len(names) <= 8 else 3
    rows = -(-len(names) // columns)
    figure = Figure(figsize=(10, 0.6 + 1.7 * rows), layout="constrained")
    lines = {}
    for place, name in enumerate(names):
        axes = figure.add_subplot(rows, columns, place + 1)
        for controller, trace in traces.items():
            if name in trace:
                (lines[controller],) = axes.plot(
                    trace[clock],
                    trace[name],
                    drawstyle="steps-post" if name.startswith("action") else "default",
                    marker="." if np.isfinite(trace[name]).sum() < 10 else "",
                    linewidth=1.2,
                    **LOOKS[controller],
                )
        axes.set_title(name[:48], loc="left", fontsize=10)
        if place >= len(names) - columns:
            axes.set_xlabel("Time, in the units of the plant's dt" if clock == "time" else "Step")
    labels = [f"{one.controller}, return {number(one.episode.total)}" for one in episodes]
    figure.legend([lines[name] for name in traces], labels, loc="outside upper right", ncols=2)
    first, left_out = episodes[0], sum(map(len, by_kind.values())) - len(names)
    label = findings.points[first.point].label
    caption = f"Reset seed {first.episode.seed}{f', with {label}' if label else ''}."
    caption += f" trace.csv has {left_out} more columns." if left_out else ""
    heading = "A typical episode" if kind == "typical" else "The policy's worst episode"
    return Picture(f"{kind}.png", heading, caption, rendered(figure, "png", DPI))

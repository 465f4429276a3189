"""The policy's figures beside the baseline's.

One controller's figures, in the plant's units.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rltrain.control import scenarios, settling
from rltrain.control.margins import margins
from rltrain.control.simulation import ClosedLoop, Simulation
from rltrain.control.task import PID, Task
from rltrain.envs import isolation
from rltrain.evaluation.grid import Grid
from rltrain.evaluation.paired import Paired, Verdict
from rltrain.policy.base import Controller
from rltrain.support.terminal import number

SETTLED = 0.02  # of the step
Figures = dict[tuple[str, str], float]  # by signal and figure
Found = Iterator[tuple[tuple[str, str], float]]


class Signals(NamedTuple):
    """Of some episodes, as [step, episode, signal]. The outputs are the true ones."""

    outputs: np.ndarray
    setpoints: np.ndarray
    inputs: np.ndarray
    is_played: np.ndarray

    @classmethod
    def of(cls, process: Simulation) -> "Signals":
        inputs = process.actions.scale(process.commands)
        return cls(process.outputs, process.setpoints, inputs, process.is_played)


class Examination(NamedTuple):
    figures: Figures
    episodes: Signals  # those that are scored
    costs: np.ndarray  # of each of them
    steps: Signals  # the step tests
    lost: int  # episodes in which the plant ran away


def examine(
    bench: ClosedLoop, controller_for: Callable[[int], Controller], seeds: range
) -> Examination:
    task = bench.task
    process = bench.run(controller_for(len(seeds)), scenarios.drawn(bench.model, seeds))
    episodes, costs = Signals.of(process), process.costs().sum(axis=0)
    moves = process.moves() * process.actions.radius
    lost = 0 if process.lost is None else int(process.lost.sum())
    if (
        not process.follows_scenarios
    ):  # it sets its own setpoints, so its episodes are all that there is
        steps = held = episodes
        starts = np.zeros(len(seeds), int)
    else:
        steps, starts = _step_tests(bench, controller_for)
        corners = settling.corners(task, 2 * task.steps, load=1)
        held = Signals.of(bench.run(controller_for(len(corners.draws.seeds)), corners))
    figures = dict(_of_outputs(bench, episodes, held, steps, starts))
    for name, *values in zip(task.inputs, moves, *margins(bench, controller_for), strict=True):
        names = "moves", "gain_margin", "delay_margin"
        figures |= {(name, figure): value for figure, value in zip(names, values, strict=True)}
    return Examination({k: float(v) for k, v in figures.items()}, episodes, costs, steps, lost)


def _step_tests(
    bench: ClosedLoop, controller_for: Callable[[int], Controller]
) -> tuple[Signals, np.ndarray]:
    """Each setpoint goes up and down across the middle half of its range. Also gives when."""
    task = bench.task
    widths = np.ptp(scenarios.ranges(task)["setpoints"], axis=0)
    sizes = np.concatenate([np.diag(widths), -np.diag(widths)]) / 2
    scenario = scenarios.steady(task, len(sizes), 3 * task.steps)
    scenario.setpoints[: task.steps] -= sizes / 2
    scenario.setpoints[task.steps :] += sizes / 2
    # For a fixed setpoint, the way there from the start is the only step.
    starts = np.where(sizes.any(axis=1), task.steps, 0)
    return Signals.of(bench.run(controller_for(len(sizes)), scenario)), starts


def _of_outputs(
    bench: ClosedLoop, episodes: Signals, held: Signals, steps: Signals, starts: np.ndarray
) -> Found:
    task, is_own = bench.task, not bench.simulation.follows_scenarios
    for i, (name, output) in enumerate(task.outputs.items()):
        values = episodes.outputs[1:, :, i][episodes.is_played]
        if i in task.tracked:
            k = task.tracked.index(i)
            errors = values - episodes.setpoints[:-1, :, k][episodes.is_played]
            yield (name, "error"), np.abs(errors).mean()
            last = max(task.steps // 10, 1)
            offsets = np.abs((held.outputs[1:, :, i] - held.setpoints[:-1, :, k])[-last:].mean(0))
            yield (name, "offset"), np.median(offsets) if is_own else offsets.max()
            copies = range(len(starts)) if is_own else (k, k + len(task.tracked))
            width = bench.simulation.cost.width[i]
            found = [r for c in copies if (r := _response(steps, c, starts[c], i, k, width))]
            if found:
                overshoot, samples = np.median(found, axis=0) if is_own else np.max(found, axis=0)
                yield (name, "overshoot"), overshoot
                yield (name, "settling_time"), samples * task.dt
        if output.min is not None or output.max is not None:
            yield (name, "beyond_limit"), np.abs(values - values.clip(output.min, output.max)).max()


def _response(
    signals: Signals, copy: int, start: int, output: int, goal: int, width: float
) -> tuple[float, float] | None:
    """The overshoot in percent and the samples to settle, until the setpoint changes again."""
    values, setpoints = signals.outputs[start:, copy, output], signals.setpoints[start:, copy, goal]
    length = int(np.argmin(np.append(setpoints == setpoints[0], False)))
    size = setpoints[0] - values[0]
    if abs(size) < 0.05 * width or length < 5:
        return None
    beyond = (values[:length] - setpoints[0]) / size
    samples = np.flatnonzero(np.abs(beyond) > SETTLED)[-1] + 1
    return 100 * max(beyond.max(), 0), samples if samples < length else np.inf


MOST_EPISODES = 100
THIN_MARGIN = 1.5
FAR_BEYOND = 0.03  # of an output's range


class Review:
    def __init__(self, grid: Grid) -> None:
        settings, options = grid.points[0].settings, grid.options
        self.seeds = range(options.seed, options.seed + min(options.episodes, MOST_EPISODES))
        with ExitStack() as stack:
            stack.enter_context(isolation.standard(threads=1))
            bench = stack.enter_context(ClosedLoop(settings.env, training=False))
            self.task: Task = bench.task
            self.widths = dict(zip(self.task.outputs, bench.simulation.cost.width, strict=True))
            policy = grid.policy(settings)
            makers: dict[str, Any] = {"policy": lambda _: policy}
            if options.baseline:
                makers["baseline"] = partial(grid.rival(policy).controlling, bench)
            self.found = {name: examine(bench, make, self.seeds) for name, make in makers.items()}

    def rows(self) -> Iterator[list[Any]]:
        yield ["controller", "signal", "figure", "value"]
        for controller, found in self.found.items():
            yield from ([controller, *key, value] for key, value in found.figures.items())

    def table(self) -> tuple[list[str], list[list[str]]]:
        every = [found.figures for found in self.found.values()]
        rows = [
            [self._label(*key), *(number(f[key]) if key in f else "" for f in every)]
            for key in dict.fromkeys(key for figures in every for key in figures)
        ]
        return ["Review", *(name.capitalize() for name in self.found)], rows

    def _label(self, signal: str, figure: str) -> str:
        signals: dict[str, Any] = self.task.inputs | self.task.outputs
        unit = signals[signal].unit
        units = {"overshoot": "%", "gain_margin": "factor", "moves": f"{unit} a sample".strip()}
        unit = "time" if figure in ("settling_time", "delay_margin") else units.get(figure, unit)
        return f"{signal}: {figure.replace('_', ' ')}" + (f" ({unit})" if unit else "")

    def notices(self) -> Iterator[str]:
        for controller, found in self.found.items():
            if found.lost:
                yield f"Under the {controller}, the plant blows up in {found.lost} episodes."
            for name, width in self.widths.items():
                if (excess := found.figures.get((name, "beyond_limit"), 0)) > FAR_BEYOND * width:
                    yield f"Under the {controller}, {name} passes its limit by {number(excess)}."
            for name in self.task.inputs:
                if (margin := found.figures[name, "gain_margin"]) == 1:
                    yield f"The {controller}'s loop does not come to rest, so it has no margins."
                    break
                if margin < THIN_MARGIN:
                    yield f"The {controller}'s gain margin at {name} is below {THIN_MARGIN}."


WORTHWHILE = 0.03  # the share of the PID's cost that a network must save


class TaskVerdict(Verdict):
    def against(self, paired: Paired, baseline: str) -> str:
        if baseline != PID:
            return paired.sentence(baseline)
        gain = paired.difference.value / (abs(paired.baseline) or 1)
        advice = f"Its cost is {gain:.0%} lower."
        if paired.outcome != "better" or gain < WORTHWHILE:
            advice = "Use the PID, which is as good and simpler: export it with policy=pid."
        return f"{paired.sentence('the tuned PID')} {advice}"

    def reservation(self) -> str:
        if Task.of(self.env).kind == "fitted":
            return " This was reached on a model that is fitted to a log, not on the plant itself."
        return ""

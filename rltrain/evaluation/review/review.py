"""The policy's figures beside the baseline's."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from rltrain.config.task import Task
from rltrain.design.bench import Bench
from rltrain.evaluation.grid import Grid
from rltrain.evaluation.review.figures import examine
from rltrain.support import modes
from rltrain.support.text import number

MOST_EPISODES = 100
THIN_MARGIN = 1.5
FAR_BEYOND = 0.03  # of an output's range


class Review:
    def __init__(self, grid: Grid) -> None:
        settings, options = grid.points[0].settings, grid.options
        self.seeds = range(options.seed, options.seed + min(options.episodes, MOST_EPISODES))
        with ExitStack() as stack:
            stack.enter_context(modes.standard(threads=1))
            bench = stack.enter_context(Bench(settings.env, training=False))
            self.task: Task = bench.task
            self.widths = dict(zip(self.task.outputs, bench.process.cost.width, strict=True))
            policy = grid.policy(settings)
            makers: dict[str, Any] = {"policy": lambda _: policy}
            if options.baseline:
                makers["baseline"] = partial(grid.rival(policy).controlling, bench.simulator)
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

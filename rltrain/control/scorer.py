"""Scores a controller on a task. Tuning, model selection, the review and the verdict all use this.

For an output y with the setpoint r, and an input u, the figures are

    error           mean |y - r| over fixed random episodes, with noise and disturbances
    offset          the largest |y - r| at rest, over the operating points that are within reach
    overshoot       100 max (y - r) / (r - y0), after r has taken a large or a small step from y0
    settling time   the time after which |y - r| stays within 2% of the large step
    ramp error      |y - r| at the end of a ramp across the setpoint's range
    beyond limit    the furthest that y passes its min or its max
    time outside    the percentage of the episodes' time for which it does
    moves, use      mean |u[t] - u[t - 1]|, and mean u

and the margins of margins.py. A controller passes if it is stable and settles at every operating
point of settling.py, keeps its limits to 2% of the output's range, and meets each `require`.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from rltrain.control import scenarios, settling
from rltrain.control.margins import Margins, margins
from rltrain.control.pid_structure import OpenLoop
from rltrain.control.scenarios import Scenario
from rltrain.control.settling import NO_OFFSET, SATURATED, TOLERANCE, Rest
from rltrain.control.simulation import ClosedLoop, ControllerFor, Simulation
from rltrain.control.task import MARGINS
from rltrain.support.errors import BadInput
from rltrain.support.terminal import number

FAST_EPISODES = 128  # A score has this many where the plant is compiled, so that they are cheap.
SLOW_EPISODES = 24
FIRST_SEED = 2_000_000  # The episodes from this seed on neither tune a controller nor train one.
SETTLED = 0.02  # An output has settled within this share of the step, as is customary.
# A step below this share of the output's range, or one that is held for fewer samples, gives no
# response worth measuring.
SMALLEST_STEP = 0.05
SHORTEST_HOLD = 5
FOLLOWING = 0.9  # A loop must leave less than this share of the error that still inputs leave.
FROM_STEPS = ("overshoot", "settling_time")
FROM_TESTS = (*FROM_STEPS, "ramp_error")
NO_STEP = (
    "Its setpoint is fixed, and the middle of its starts is already there. Give the setpoint a "
    "range, or move the start away from it, or require `error` or a limit instead."
)
NO_STEP_IN_EPISODES = (
    "The environment's episodes start at their setpoint, or change it within "
    f"{SHORTEST_HOLD} samples. Require `error` or a limit instead."
)

Key = tuple[str, str]  # This is a signal's name and a figure's name.
Figures = dict[Key, Any]  # A figure is a number, or an array with one for each of many controllers.


class Fault(NamedTuple):
    kind: str  # This is "unstable", "out_of_reach", or a figure's name.
    text: str


class Scorecard(NamedTuple):
    figures: Figures
    costs: np.ndarray  # Each episode has this total cost.
    faults: list[Fault]
    limits: list[str]  # Each names an operating point that no controller could hold.
    has_offset: bool  # An offset of over 0.1% may be allowed, but none is better.
    rest: Rest
    margins: Margins | None

    @property
    def settles(self) -> bool:
        return not any(
            fault.kind in ("unstable", "out_of_reach", "offset") for fault in self.faults
        )

    @property
    def grade(self) -> tuple[bool, bool, bool]:
        """The better of two controllers has the lower grade, whatever they cost."""
        return not self.settles, bool(self.faults), self.settles and self.has_offset

    @property
    def rank(self) -> tuple[Any, float]:
        return self.grade, float(self.costs.mean())


class Scorer:
    def __init__(self, loop: ClosedLoop) -> None:
        self.loop = loop
        self.task = loop.task
        self.cost = loop.simulation.cost
        count = FAST_EPISODES if loop.model.is_fast else SLOW_EPISODES
        self.seeds = range(FIRST_SEED, FIRST_SEED + count)
        self.episodes = scenarios.drawn(loop.model, self.seeds)
        self.bounds: dict[Key, float] = {}  # A controller must keep these to pass.
        for (name, output), width in zip(self.task.outputs.items(), self.cost.width, strict=True):
            for figure in {"offset", "beyond_limit"}.intersection(output.figures):
                self.bounds[name, figure] = TOLERANCE * width
        for name, signal in self.task.signals.items():
            self.bounds |= {(name, figure): bound for figure, bound in signal.require.items()}

    @cached_property
    def logged_cost(self) -> float | None:
        """The mean cost of the controller that made the plant's log, if that is known."""
        controller = self.loop.model.logged_controller()
        if controller is None:
            return None
        return float(self.loop.run(controller, self.episodes).costs().sum(axis=0).mean())

    @cached_property
    def _idle_figures(self) -> Figures:
        start = self.loop.actions.scale(self.loop.simulation.actuators.start)
        return self.responses(lambda count: OpenLoop(np.tile(start, (count, 1))), 1, False)[0]

    def refuse_untestable(self) -> None:
        """Refuses a requirement on a step response that no trial has, since nothing could pass."""
        task = self.task
        for name, output in task.outputs.items():
            if task.kind.follows_scenarios and not output.has_fixed_setpoint:
                continue
            for figure in FROM_STEPS:
                if figure in output.require and (name, figure) not in self._idle_figures:
                    cause = NO_STEP if task.kind.follows_scenarios else NO_STEP_IN_EPISODES
                    raise BadInput(
                        f"{task.file}: outputs.{name}.require.{figure} cannot be measured, since "
                        f"{name} has no step response. {cause}"
                    )

    def score(self, controller_for: ControllerFor, in_full: bool = False) -> Scorecard:
        """Unless it is `in_full`, the card lacks the margins, if the task requires none."""
        task = self.task
        needs_margins = in_full or any(figure in MARGINS for _, figure in self.bounds)
        rest = settling.rest_of(self.loop, controller_for, needs_margins)
        is_overtaxed = bool(rest.is_out_of_reach.any())
        figures, costs, diverged = self.responses(controller_for, 1, is_overtaxed)
        figures = {key: float(value[0]) for key, value in figures.items()}
        within_reach = ~rest.is_out_of_reach | rest.is_out_of_reach.all()
        # Where the inputs are at their bounds, not even the limits can be asked for.
        is_answerable = within_reach | ~rest.is_pinned.any(axis=1)
        for i, (name, output) in enumerate(task.outputs.items()):
            if output.has_limit:
                excess = rest.excess[is_answerable, i].max()
                figures[name, "beyond_limit"] = max(figures[name, "beyond_limit"], excess)
            if i in task.tracked:
                offsets = np.abs(rest.offsets[within_reach, task.tracked.index(i)])
                offsets = offsets[~np.isnan(offsets)]
                if offsets.size:
                    figures[name, "offset"] = self._combined(offsets)
        found = margins(self.loop, rest, controller_for) if needs_margins else None
        for j, name in enumerate(task.inputs if found else ()):
            assert found
            values = (found.gain[j], found.delay[j], found.disk)
            figures |= {(name, key): float(x) for key, x in zip(MARGINS, values, strict=True)}
        order = [(name, key) for name, signal in task.signals.items() for key in signal.figures]
        figures = {key: figures[key] for key in order if key in figures}
        limits = [
            self._point(rest.points, i) + ", where it drifts away" * bool(rest.runs_away[i])
            for i in np.flatnonzero(rest.is_out_of_reach).tolist()
        ]
        limits = list(dict.fromkeys(limits))
        faults = list(self._faults(figures, rest, diverged))
        is_off = np.abs(rest.offsets[within_reach]) > NO_OFFSET * self.cost.width[task.tracked]
        has_offset = self.loop.simulation.follows_scenarios and bool(is_off.any())
        return Scorecard(figures, costs[0], faults, limits, has_offset, rest, found)

    def responses(
        self, controller_for: ControllerFor, count: int, is_overtaxed: bool
    ) -> tuple[Figures, np.ndarray, int]:
        """Returns the figures of the episodes and the step tests, the costs, and the blow-ups.

        `count` controllers play at once, each in its own block of episodes. Several get the step
        tests only if the task requires one of those figures. If the plant `is_overtaxed` somewhere,
        an episode that passes a limit with an input at its bound is not held against the loop.
        """
        task = self.task
        simulation = self._run(controller_for, self.episodes, count)
        diverged = 0 if simulation.diverged is None else int(simulation.diverged.sum())
        costs = simulation.costs().sum(axis=0).reshape(count, -1)
        is_played = simulation.is_played[..., None]

        def by_controller(values: np.ndarray) -> np.ndarray:
            return values.reshape(len(values), count, len(self.seeds), -1)

        def mean(values: np.ndarray) -> np.ndarray:
            total = by_controller(values * is_played).sum(axis=(0, 2))
            return (total / by_controller(is_played).sum(axis=(0, 2)).clip(1)).T

        excess = settling.beyond_limits(simulation)
        if is_overtaxed:
            is_at_bound = (np.abs(simulation.commands[1:]) > SATURATED).any(axis=2, keepdims=True)
            excess *= ~(is_at_bound & (excess > 0)).any(axis=0)
        deviations = self.cost.deviations(simulation.outputs[1:], simulation.targets())
        outputs = list(task.outputs)
        inputs = simulation.actions.scale(simulation.commands)
        figures: Figures = {}
        for figure, names, values in (
            ("beyond_limit", outputs, by_controller(excess).max(axis=(0, 2)).T),
            ("time_outside", outputs, 100 * mean(excess > 0)),
            ("error", [outputs[i] for i in task.tracked], mean(np.abs(deviations))),
            ("moves", list(task.inputs), mean(np.abs(np.diff(inputs, axis=0)))),
            ("use", list(task.inputs), mean(inputs[1:])),
        ):
            figures |= {(name, figure): value for name, value in zip(names, values, strict=False)}
        if task.tracked and (count == 1 or any(figure in FROM_TESTS for _, figure in self.bounds)):
            figures |= self._tested(controller_for, count, simulation)
        return figures, costs, diverged

    def step_tests(self) -> Scenario:
        """Returns five blocks of episodes, each with one for each setpoint in turn.

        After a duration, the first two blocks step it up and down across the middle half of its
        range. The third ramps it across the whole range, if it has a `ramp`. The fourth gives it a
        small step, since the limits that a large one meets can hide an overshoot. The fifth holds
        it, and so shows what is left of the start's transient in the fourth.
        """
        steps = self.task.steps
        widths = np.diag(np.ptp(scenarios.ranges(self.task)["setpoints"], axis=0))
        rates = np.diag(scenarios.ramps(self.task))
        scenario = scenarios.steady(self.task, 5 * len(widths), 3 * steps)
        since = np.arange(3 * steps + 1)[:, None, None] - steps
        step = np.where(since < 0, -widths, widths) / 4
        ramp = (rates * since).clip(0, widths) - (rates > 0) * widths / 2
        small = (since >= 0) * SMALLEST_STEP * widths
        scenario.setpoints[:] += np.concatenate([step, -step, ramp, small, 0 * small], axis=1)
        return scenario

    def _tested(self, controller_for: ControllerFor, count: int, episodes: Simulation) -> Figures:
        """Measures the responses. A plant that sets its own setpoints has only its `episodes`."""
        task = self.task
        simulation = episodes
        if episodes.follows_scenarios:
            simulation = self._run(controller_for, self.step_tests(), count)
        errors = self.cost.deviations(simulation.outputs, simulation.setpoints)
        blocks = np.arange(errors.shape[1]).reshape(count, -1)
        figures: Figures = {}
        for k, i in enumerate(task.tracked):
            name = list(task.outputs)[i]
            setpoints = simulation.setpoints[..., k]
            tests = blocks[:, k :: len(task.tracked)] if simulation.follows_scenarios else blocks
            stepped = tests[:, :2] if simulation.follows_scenarios else tests
            # A fixed setpoint's only step is that from the start.
            is_stepped = simulation.follows_scenarios and np.ptp(setpoints) > 0
            start = task.steps if is_stepped else 0
            width = self.cost.width[i]
            responses = np.array(
                [
                    [_step_response(errors[start:, e, k], setpoints[start:, e], width) for e in row]
                    for row in stepped
                ]
            )
            responses = responses[:, ~np.isnan(responses).any(axis=(0, 2))]
            if responses.size:
                overshoot, samples = self._combined(responses, axis=1).T
                if is_stepped:
                    small = errors[start:, tests[:, 3], k] - errors[start:, tests[:, 4], k]
                    overshoot = np.fmax(overshoot, 100 * (small / -small[0]).max(axis=0))
                figures[name, "overshoot"] = overshoot
                figures[name, "settling_time"] = samples * task.dt
            if task.outputs[name].ramp and simulation.follows_scenarios:
                end = np.flatnonzero(np.diff(setpoints[:, tests[0, 2]]))[-1]
                figures[name, "ramp_error"] = np.abs(errors[end, tests[:, 2], k])
        return figures

    def _run(self, controller_for: ControllerFor, scenario: Scenario, count: int) -> Simulation:
        episodes = np.tile(np.arange(len(scenario.draws.seeds)), count)
        return self.loop.run(controller_for(len(episodes)), scenario.take(episodes))

    def _combined(self, values: np.ndarray, axis: int | None = None) -> Any:
        """A plant that runs its own episodes may upset any one of them, so it gets the median."""
        combine = np.max if self.loop.simulation.follows_scenarios else np.median
        return combine(values, axis=axis)

    def _faults(self, figures: Figures, rest: Rest, diverged: int) -> Iterator[Fault]:
        unstable = [i for i, how in enumerate(rest.instabilities) if how]
        if unstable:
            where = self._point(rest.points, unstable[0])
            yield Fault("unstable", f"{rest.instabilities[unstable[0]]} ({where})")
        elif diverged:
            yield Fault(
                "unstable", f"the plant diverges in {diverged} of {len(self.seeds)} episodes"
            )
        if unstable or diverged:  # The other figures of such a loop mean nothing.
            return
        if rest.is_out_of_reach[0 if self.loop.simulation.follows_scenarios else ...].all():
            where = self._point(rest.points, 0)
            yield Fault("out_of_reach", f"the inputs cannot hold the plant with {where}")
            return
        for name, output in self.task.outputs.items():
            # A setpoint that keeps moving shows no offset, so the error must show some control.
            is_moving = output.setpoint is not None and (name, "offset") not in figures
            if is_moving and figures[name, "error"] > FOLLOWING * self._idle_figures[name, "error"]:
                yield Fault("offset", f"{name} follows its setpoint no better than without control")
        for name, signal in self.task.signals.items():
            for figure in sorted(signal.require.keys() - {key for s, key in figures if s == name}):
                yield Fault(figure, f"the {figure} of {name} is required, but no trial measures it")
        for (name, figure), value in figures.items():
            bound = self.bounds.get((name, figure))
            if bound is None or (value >= bound if figure in MARGINS else value <= bound):
                continue
            allowed = f"at {'least' if figure in MARGINS else 'most'} {number(bound)}"
            yield Fault(figure, f"the {figure} of {name} is {number(value)}, and must be {allowed}")

    def _point(self, points: Scenario, index: int) -> str:
        """Names an operating point."""
        task = self.task
        if not self.loop.simulation.follows_scenarios:
            return f"the episode of seed {points.draws.seeds[index]}"
        names = [list(task.outputs)[i] for i in task.tracked]
        values = dict(zip(names, points.setpoints[0, index], strict=True))
        values |= zip(task.disturbances, points.disturbances[0, index], strict=True)
        values |= zip(task.parameters, points.draws.parameters[index], strict=True)
        words = [f"{name} at {value:.4g}" for name, value in values.items()]
        starts = points.draws.starts
        for name, start, middle in zip(task.states, starts[index], starts[0], strict=True):
            words += [f"{name} from {start:.4g}"] * bool(start != middle)
        delays = np.hstack([points.delay[0], points.sensor_delay])
        measured = [name for name, output in task.outputs.items() if output.measured]
        for name, change in zip([*task.inputs, *measured], delays[index] - delays[0], strict=True):
            words += [f"the {'longest' if change > 0 else 'shortest'} delay of {name}"] * bool(
                change
            )
        if points.draws.is_varied:
            words.append(f"model {index % self.loop.model.variants + 1} of the ensemble")
        return ", ".join(words) or "no setpoint or disturbance"


def _step_response(errors: np.ndarray, setpoints: np.ndarray, width: float) -> tuple[float, float]:
    """Returns the overshoot in percent and the samples to settle, or NaN for a slight step.

    The signals start at the step, and count until the setpoint changes again.
    """
    changes = np.flatnonzero(setpoints != setpoints[0])
    length = changes[0] if changes.size else len(setpoints)
    if abs(errors[0]) < SMALLEST_STEP * width or length < SHORTEST_HOLD:
        return np.nan, np.nan
    beyond = errors[:length] / -errors[0]
    samples = np.flatnonzero(np.abs(beyond) > SETTLED)[-1] + 1
    return 100 * max(beyond.max(), 0), samples if samples < length else np.inf

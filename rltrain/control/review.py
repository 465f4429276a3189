"""Reviews a task's controller as a control engineer would, in the plant's units.

For an output y with the setpoint r, and an input u, the figures are

    error           mean |y - r| over the scored episodes
    offset          |mean (y - r)| at the end of an episode in which nothing changes
    overshoot       100 max (y - r) / (r - y0), after r has stepped away from y0
    settling time   the time after which |y - r| stays within 2% of that step
    beyond limit    the furthest that y passes its min or its max
    moves           mean |u[t] - u[t - 1]|

and the gain and delay margins of margins.py. All come from simulating the closed loop, so the
policy, the PID and the user's own controller are measured alike.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rltrain.control import scenarios, settling
from rltrain.control.margins import margins
from rltrain.control.simulation import ClosedLoop, Simulation
from rltrain.control.task import PID, Task
from rltrain.envs import isolation
from rltrain.evaluation.grid import Grid, Played
from rltrain.evaluation.paired import Paired, Verdict
from rltrain.evaluation.results import Findings, Picture, Rows, Table
from rltrain.policy.base import Controller
from rltrain.policy.policy import Policy
from rltrain.support.terminal import number

MOST_EPISODES = 100  # The review simulates its episodes all at once, so this bounds its memory.
SETTLED = 0.02  # An output has settled within this share of the step, as is customary.
# A step below this share of the output's range, or one that is held for fewer samples, gives no
# response worth measuring.
SMALLEST_STEP = 0.05
SHORTEST_HOLD = 5
THIN_MARGIN = 1.5  # A smaller gain margin leaves little room for a wrong model, and gets a notice.
FAR_BEYOND = 0.03  # Passing a limit by more than this share of the output's range gets a notice.
WORTHWHILE = 0.03  # A network must save this share of the PID's cost to be worth its complexity.

METHOD = (
    "Error and moves are means over the episodes, and the excess over a limit is the largest in "
    "any of them. {responses} Settled means within 2% of the step. A margin is the change of gain, "
    "up or down, or the further dead time at one input, at which the loop no longer comes to rest. "
    "It is the smallest of three operating points, and is tried up to a factor of 30 and a quarter "
    "of the duration."
)
FROM_TESTS = (
    "Offset is the largest without noise, two durations after the start, with setpoints and "
    "disturbances at the ends of their ranges. Overshoot and settling time are the worse of a step "
    "up and a step down, across the middle half of the setpoint's range."
)
FROM_EPISODES = (
    "Offset, overshoot and settling time are medians over those episodes, since the plant sets its "
    "own setpoints."
)

Figures = dict[tuple[str, str], float]  # A key is a signal's name and a figure's name.
ControllerFor = Callable[[int], Controller]  # It makes a controller for so many episodes at once.


class Signals(NamedTuple):
    """The signals of some episodes, as [step, episode, signal]. The outputs have no noise."""

    outputs: np.ndarray
    setpoints: np.ndarray
    inputs: np.ndarray
    is_played: np.ndarray

    @classmethod
    def of(cls, simulation: Simulation) -> "Signals":
        return cls(
            outputs=simulation.outputs,
            setpoints=simulation.setpoints,
            inputs=simulation.actions.scale(simulation.commands),
            is_played=simulation.is_played,
        )


class Review(NamedTuple):
    """One controller's figures, and the simulations that the pictures show."""

    figures: Figures
    episodes: Signals
    costs: np.ndarray  # Each of the episodes has this total cost.
    step_tests: Signals
    diverged: int  # The plant diverged in so many of the episodes.


class TaskFindings(Findings):
    """An evaluation's findings, with a review of the policy and of the baseline."""

    def __init__(self, grid: Grid, policy: Policy, played: list[Played]) -> None:
        super().__init__(grid, policy, played)
        first = self.options.seed
        self.seeds = range(first, first + min(self.options.episodes, MOST_EPISODES))
        env = grid.points[0].settings.env
        with isolation.standard(threads=1), ClosedLoop(env, training=False) as loop:
            self.task: Task = loop.task
            self.follows_scenarios = loop.simulation.follows_scenarios
            self.widths = dict(zip(self.task.outputs, loop.simulation.cost.width, strict=True))
            makers: dict[str, ControllerFor] = {"policy": lambda _: policy}
            if self.options.baseline:
                makers["baseline"] = partial(grid.baseline(policy).controlling, loop)
            self.reviews = {name: examine(loop, make, self.seeds) for name, make in makers.items()}

    @property
    def needs_table(self) -> bool:
        return True

    def table(self) -> Table:
        columns = [review.figures for review in self.reviews.values()]
        rows = []
        for key in dict.fromkeys(key for figures in columns for key in figures):
            cells = [number(figures[key]) if key in figures else "" for figures in columns]
            rows.append([self._label(*key), *cells])
        return Table(["Review"] + [name.capitalize() for name in self.reviews], rows)

    def _label(self, signal: str, figure: str) -> str:
        signals: dict[str, Any] = self.task.inputs | self.task.outputs
        own_unit = signals[signal].unit
        other_units = {
            "overshoot": "%",
            "settling_time": "time",
            "moves": f"{own_unit} a sample".strip(),
            "gain_margin": "factor",
            "delay_margin": "time",
        }
        unit = other_units.get(figure, own_unit)
        label = f"{signal}: {figure.replace('_', ' ')}"
        return f"{label} ({unit})" if unit else label

    def notices(self) -> list[str]:
        found = super().notices()
        for controller, review in self.reviews.items():
            found += self._faults(controller, review)
        return found

    def _faults(self, controller: str, review: Review) -> Iterator[str]:
        if review.diverged:
            yield f"Under the {controller}, the plant blows up in {review.diverged} episodes."
        for name, width in self.widths.items():
            excess = review.figures.get((name, "beyond_limit"), 0)
            if excess > FAR_BEYOND * width:
                yield f"Under the {controller}, {name} passes its limit by {number(excess)}."
        for name in self.task.inputs:
            margin = review.figures[name, "gain_margin"]
            if margin == 1:
                yield f"The {controller}'s loop does not come to rest, so it has no margins."
                return
            if margin < THIN_MARGIN:
                yield f"The {controller}'s gain margin at {name} is below {THIN_MARGIN}."

    def method(self) -> str:
        return METHOD.format(responses=FROM_TESTS if self.follows_scenarios else FROM_EPISODES)

    def episode_pictures(self) -> list[Picture]:
        from rltrain.control import plots  # The import is late, since Matplotlib's is slow.

        return plots.pictures(self)

    def csv_files(self) -> dict[str, Rows]:
        rows: list[list[Any]] = [["controller", "signal", "figure", "value"]]
        for controller, review in self.reviews.items():
            for (signal, figure), value in review.figures.items():
                rows.append([controller, signal, figure, value])
        return super().csv_files() | {"review.csv": rows}


class TaskVerdict(Verdict):
    """A verdict that also says whether the network is worth more than the tuned PID alone."""

    def against(self, paired: Paired, baseline: str) -> str:
        if baseline != PID:
            return paired.sentence(baseline)
        saving = paired.difference.value / (abs(paired.baseline) or 1)
        if paired.outcome != "better" or saving < WORTHWHILE:
            advice = "Use the PID, which is as good and simpler: export it with policy=pid."
        else:
            advice = f"Its cost is {saving:.0%} lower."
        return f"{paired.sentence('the tuned PID')} {advice}"

    def reservation(self) -> str:
        return Task.of(self.env).kind.reservation


def examine(loop: ClosedLoop, controller_for: ControllerFor, seeds: range) -> Review:
    """Reviews one controller: on the episodes of these seeds, and then in tests."""
    task = loop.task
    simulation = loop.run(controller_for(len(seeds)), scenarios.drawn(loop.model, seeds))
    # The next run reuses the simulation, so all that is needed of this run is taken now.
    episodes = Signals.of(simulation)
    costs = simulation.costs().sum(axis=0)
    moves = simulation.moves() * simulation.actions.radius
    diverged = 0 if simulation.diverged is None else int(simulation.diverged.sum())

    if simulation.follows_scenarios:
        tests = _run_tests(loop, controller_for)
    else:
        # The plant sets its own setpoints, so the episodes must serve as the tests.
        every_episode = dict.fromkeys(range(len(seeds)), 0)
        tests = _Tests(
            held=episodes,
            steps=episodes,
            step_times=[every_episode] * len(task.tracked),
            combine=np.median,
        )
    figures: Figures = {}
    for index, name in enumerate(task.outputs):
        for figure, value in _output_figures(loop, index, episodes, tests).items():
            figures[name, figure] = float(value)
    found = margins(loop, controller_for)
    for index, name in enumerate(task.inputs):
        figures[name, "moves"] = float(moves[index])
        figures[name, "gain_margin"] = float(found.gain[index])
        figures[name, "delay_margin"] = float(found.delay[index])
    return Review(figures, episodes, costs, step_tests=tests.steps, diverged=diverged)


class _Tests(NamedTuple):
    """The simulations that show a loop's offsets and step responses."""

    held: Signals  # These end with the loop settled.
    steps: Signals
    step_times: list[dict[int, int]]  # For each setpoint, these episodes step it at these samples.
    combine: Callable[..., Any]  # It makes one figure from those of several episodes.


def _run_tests(loop: ClosedLoop, controller_for: ControllerFor) -> _Tests:
    """Steps each setpoint up and down across the middle half of its range, then holds corners."""
    task = loop.task
    widths = np.ptp(scenarios.ranges(task)["setpoints"], axis=0)
    sizes = np.concatenate([np.diag(widths), -np.diag(widths)]) / 2
    scenario = scenarios.steady(task, len(sizes), 3 * task.steps)
    scenario.setpoints[: task.steps] -= sizes / 2
    scenario.setpoints[task.steps :] += sizes / 2
    steps = Signals.of(loop.run(controller_for(len(sizes)), scenario))
    step_times = []
    for up, width in enumerate(widths):
        down = up + len(widths)
        time = task.steps if width else 0  # A fixed setpoint's only step is that from the start.
        step_times.append({up: time, down: time})

    corners = settling.corners(task, 2 * task.steps, load=1)
    held = Signals.of(loop.run(controller_for(len(corners.draws.seeds)), corners))
    return _Tests(held, steps, step_times, combine=np.max)


def _output_figures(
    loop: ClosedLoop, index: int, episodes: Signals, tests: _Tests
) -> dict[str, float]:
    """Returns one output's figures. An output is compared with the setpoint one sample before."""
    task = loop.task
    output = list(task.outputs.values())[index]
    values = episodes.outputs[1:, :, index][episodes.is_played]
    figures = {}
    if index in task.tracked:
        k = task.tracked.index(index)
        figures["error"] = np.abs(values - episodes.setpoints[:-1, :, k][episodes.is_played]).mean()

        errors = tests.held.outputs[1:, :, index] - tests.held.setpoints[:-1, :, k]
        tail = max(task.steps // 10, 1)
        figures["offset"] = tests.combine(np.abs(errors[-tail:].mean(axis=0)))

        responses = []
        for episode, time in tests.step_times[k].items():
            response = _step_response(
                tests.steps.outputs[time:, episode, index],
                tests.steps.setpoints[time:, episode, k],
                loop.simulation.cost.width[index],
            )
            if response:
                responses.append(response)
        if responses:
            overshoot, samples = tests.combine(responses, axis=0)
            figures["overshoot"] = overshoot
            figures["settling_time"] = samples * task.dt
    if output.min is not None or output.max is not None:
        figures["beyond_limit"] = np.abs(values - values.clip(output.min, output.max)).max()
    return figures


def _step_response(
    values: np.ndarray, setpoints: np.ndarray, width: float
) -> tuple[float, float] | None:
    """Returns the overshoot in percent and the samples to settle, or None for a slight step.

    The signals start at the step, and count until the setpoint changes again.
    """
    changes = np.flatnonzero(setpoints != setpoints[0])
    length = changes[0] if changes.size else len(setpoints)
    size = setpoints[0] - values[0]
    if abs(size) < SMALLEST_STEP * width or length < SHORTEST_HOLD:
        return None
    beyond = (values[:length] - setpoints[0]) / size
    overshoot = 100 * max(beyond.max(), 0)
    samples = np.flatnonzero(np.abs(beyond) > SETTLED)[-1] + 1
    return overshoot, samples if samples < length else np.inf

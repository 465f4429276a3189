"""Reviews a task's controller for `rltrain eval`: its scorecard, verdict, plots and law.

scorer.py has the figures. All come from the closed loop, so the policy, the tuned bases and the
user's own controller are measured alike.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rltrain.config.algorithms import ALGORITHMS
from rltrain.control import scenarios, verdict
from rltrain.control.scorer import Scorecard, Scorer
from rltrain.control.service import TaskPolicy
from rltrain.control.simulation import ClosedLoop, ControllerFor, Simulation
from rltrain.control.statement import statement
from rltrain.control.task import LQG, PID, Task
from rltrain.control.verdict import MOST_EPISODES, POLICY
from rltrain.envs import isolation
from rltrain.evaluation.grid import Grid, Played
from rltrain.evaluation.results import Findings, Picture, Rows, Table
from rltrain.support.terminal import number

THIN_MARGIN = 1.5  # A smaller gain margin leaves little room for a wrong model, and gets a notice.
LOAD_STEP = 0.1  # A task without a disturbance is shown this step on its first scaled input.

METHOD = (
    "The review's figures come from the same fixed trials that judged the run in training. Error, "
    "moves and use are means over {episodes} random episodes, and the excess over a limit is the "
    "largest in any trial. {responses} An output has settled once it stays within 2% of the step. "
    "The gain margin is the smallest factor, up or down, on one input's gain that makes the loop "
    "unstable. The delay margin is the added dead time that does so. The disk margin is the factor "
    "by which all inputs' gains may change at once. Each margin is the worst over the operating "
    "points. It comes from the linearised loop, is confirmed by simulation, and is at most a "
    "factor of 30 or a quarter of the duration. A loop that is unstable or saturated has no margin."
)
FROM_TESTS = (
    "Offset is the largest error that is left after ten durations without noise, at the corners of "
    "the task's ranges. Overshoot and settling time are the worse of a step up and a step down, "
    "across the middle half of the setpoint's range."
)
FROM_EPISODES = (
    "Offset, overshoot and settling time are medians over episodes, since the plant sets its own "
    "setpoints."
)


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
    """One controller's scorecard, and the simulations that the pictures show."""

    card: Scorecard
    episodes: Signals
    costs: np.ndarray  # Each of the episodes has this total cost.
    tests: Signals | None  # These are a step of a load, and then any step of a setpoint.


class TaskFindings(Findings):
    """An evaluation's findings, with a review of the policy and of the baseline."""

    def __init__(self, grid: Grid, policy: TaskPolicy, played: list[Played]) -> None:
        super().__init__(grid, policy, played)
        options = self.options
        settings = grid.points[0].settings
        self.seeds = range(options.seed, options.seed + min(options.episodes, MOST_EPISODES))
        self.name = str(options.policy) if options.policy in (PID, LQG) else POLICY
        self.explores = not ALGORITHMS[settings.algo.name].unrolls
        self.law = statement(policy, settings.env)
        with isolation.standard(threads=1), ClosedLoop(settings.env, training=False) as loop:
            self.task: Task = loop.task
            self.scorer = Scorer(loop)
            self.logged_cost = self.scorer.logged_cost
            self.reviews = {"policy": examine(self.scorer, lambda _: policy, self.seeds)}
            rivals = {self.name: self.reviews["policy"]}
            if options.baseline:
                baseline = partial(grid.baseline(policy).controlling, loop)
                self.reviews["baseline"] = examine(self.scorer, baseline, self.seeds)
                rivals.setdefault(options.baseline, self.reviews["baseline"])
            for name in policy.law.base_names:
                if name not in rivals:
                    base = policy.built_in(name)
                    rivals[name] = examine(self.scorer, lambda _: base, self.seeds, False)  # noqa: B023
        self.rivals = {name: rivals[name] for name in verdict.TITLES if name in rivals}

    @property
    def needs_table(self) -> bool:
        return True

    @property
    def passes(self) -> bool:
        return not self.reviews["policy"].card.faults

    def verdict(self) -> str:
        cards = {name: review.card for name, review in self.rivals.items()}
        is_hopeless = all(card.faults for card in cards.values())
        # Only the policy's own review can tell that nothing passes.
        says_why = is_hopeless and self.name == POLICY
        parts = [verdict.judgement(self.task, self.name, cards[self.name], says_why, self.explores)]
        if self.passes and self.options.baseline:
            parts.append(self._conclusion())
        if self.name == POLICY and not is_hopeless:
            costs = {name: review.costs for name, review in self.rivals.items()}
            parts.append(verdict.recommendation(cards, costs).text)
        if self.passes:
            parts[-1] += verdict.beside_the_log(self.name, cards[self.name], self.logged_cost)
            parts[-1] += self.wording.reservation()
        return " ".join(parts)

    def table(self) -> Table:
        columns = [review.card.figures for review in self.reviews.values()]
        rows = []
        for key in dict.fromkeys(key for figures in columns for key in figures):
            cells = [_cell(figures[key]) if key in figures else "" for figures in columns]
            rows.append([self._label(*key), *cells])
        return Table(["Review"] + [name.capitalize() for name in self.reviews], rows)

    def _label(self, signal: str, figure: str) -> str:
        own_unit = self.task.signals[signal].unit
        other_units = {
            "overshoot": "%",
            "time_outside": "%",
            "settling_time": "time units",
            "moves": f"{own_unit} per sample".strip(),
            "gain_margin": "factor",
            "delay_margin": "time units",
            "disk_margin": "factor",
        }
        unit = other_units.get(figure, own_unit)
        label = f"{signal}: {figure.replace('_', ' ')}"
        return f"{label} ({unit})" if unit else label

    def notices(self) -> list[str]:
        found = super().notices()
        for controller, review in self.reviews.items():
            faults = [fault.text for fault in review.card.faults]
            if controller == "baseline" and faults:
                found.append(verdict.failure(controller, faults))
            for (name, figure), value in review.card.figures.items() if not faults else ():
                if figure == "gain_margin" and value < THIN_MARGIN:
                    found.append(
                        f"The {controller}'s gain margin at {name} is below {THIN_MARGIN}."
                    )
                if figure == "settling_time" and value == np.inf:
                    found.append(
                        f"Under the {controller}, {name} does not settle in its step test."
                    )
        return found

    def method(self) -> str:
        responses = FROM_TESTS if self.task.kind.follows_scenarios else FROM_EPISODES
        return METHOD.format(episodes=len(self.scorer.seeds), responses=responses)

    def listing(self) -> list[str]:
        return self.law

    def episode_pictures(self) -> list[Picture]:
        from rltrain.control import plots  # The import is late, since Matplotlib's is slow.

        return plots.pictures(self)

    def rows(self) -> list[dict[str, Any]]:
        passes = {name: not review.card.faults for name, review in self.reviews.items()}
        return [row | {"passes": passes[row["controller"]]} for row in super().rows()]

    def csv_files(self) -> dict[str, Rows]:
        rows: list[list[Any]] = [["controller", "signal", "figure", "value"]]
        for controller, review in self.reviews.items():
            for (signal, figure), value in review.card.figures.items():
                rows.append([controller, signal, figure, float(value)])
        return super().csv_files() | {"review.csv": rows}


def examine(
    scorer: Scorer, controller_for: ControllerFor, seeds: range, in_full: bool = True
) -> Review:
    """Reviews one controller. Unless it is `in_full`, that is only enough to recommend it."""
    loop = scorer.loop
    task = loop.task
    simulation = loop.run(controller_for(len(seeds)), scenarios.drawn(loop.model, seeds))
    # The next run reuses the simulation, so all that is needed of this run is taken now.
    episodes = Signals.of(simulation)
    costs = simulation.costs().sum(axis=0)
    tests = None
    if in_full and simulation.follows_scenarios:
        scenario = scenarios.steady(task, 2, 2 * task.steps)
        if task.tracked:
            scenario.setpoints[:, 1] = scorer.step_tests().setpoints[: 2 * task.steps + 1, 0]
        reach = np.ptp(scenarios.ranges(task)["disturbances"], axis=0) / 2
        if reach.any():
            scenario.disturbances[task.steps :, 0, reach.argmax()] += reach.max()
        else:
            scenario.load[task.steps :, 0, 0] = LOAD_STEP
        tests = Signals.of(loop.run(controller_for(2), scenario))
    return Review(scorer.score(controller_for, in_full), episodes, costs, tests)


def _cell(value: float) -> str:
    return "none" if np.isnan(value) else number(value)

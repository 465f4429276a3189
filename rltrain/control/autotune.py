"""Designs the control law that training starts from: the better of a tuned PID and a tuned LQG.

pid_structure.py and lqg_design.py each map a vector v to a controller. Tuning looks for the v with
the least

    J(v) = mean over the episodes of  ln(1 + the episode's mean cost)

where the episodes have the task's domain randomisation. For a plant with its own reward, J is the
plain mean. J has kinks and cliffs, where an input saturates or a loop diverges, and some plants
have no gradients. So the search uses only J's values:

1. Many random vectors play a few episodes each, which finds the region where the loop is stable.
2. The best of those play all the episodes.
3. CMA-ES (Hansen and Ostermeier, 2001) goes on from the winner, and the best vector seen is kept.
4. If the scorer finds that controller stable, but beyond a limit or a requirement, CMA-ES goes on
   with a penalty on the shortfall.
5. An episode's cost hardly shows a slow tail. If one leaves an offset, the integral is made faster.

Every vector meets the same episodes and every seed is fixed, so a task always gets the same bases.
The better one's episodes then set the network's authority, and the range in which it may act.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from cmaes import CMA
from torch import nn

from rltrain.control import scenarios, settling
from rltrain.control.base import Base
from rltrain.control.controller import NO_BOUND, ControlLaw
from rltrain.control.cost import NO_PERIOD
from rltrain.control.guard import sensor_guard, with_trained_range
from rltrain.control.lqg_design import LqgStructure
from rltrain.control.pid_structure import StepResponses, Structure, estimator
from rltrain.control.scorer import Scorecard, Scorer
from rltrain.control.service import TaskPolicy
from rltrain.control.simulation import ClosedLoop, RecordingController
from rltrain.control.task import LQG, MARGINS, ONE_UNIT, PID, ends
from rltrain.policy.actions import Actions
from rltrain.policy.base import Readings
from rltrain.policy.policy import Spaces
from rltrain.support.errors import BadInput


class Effort(NamedTuple):
    """How much tuning may simulate. Each run plays `population * episodes` episodes at once."""

    rounds_of_guesses: int
    population: int
    episodes: int
    generations: int  # CMA-ES gets two more for each entry of v, up to MOST_COUNTED entries.


# A plant that steps its episodes one after another gets less effort, or tuning would take too long.
WHERE_FAST = Effort(rounds_of_guesses=12, population=20, episodes=32, generations=40)
WHERE_SLOW = Effort(rounds_of_guesses=4, population=10, episodes=10, generations=16)
SMALLER_SEARCH = (
    "{plant} simulates one episode at a time, so the PID and the LQG are tuned by a smaller "
    "search. A plant that is written as equations gets the full search."
)
NO_MODEL = "No LQG could be designed for {plant}, so the PID is the base controller."
MOST_COUNTED = 30
EPISODES_OF_A_GUESS = 4  # A few episodes are enough to tell a stable loop from an unstable one.
LQG_GUESSES = 1 / 4  # Every LQG is stable on its model, so it needs this share of the guesses.
FIRST_STEP_SIZE = 0.7  # CMA-ES starts by varying each gain by a factor of about exp(0.7) = 2.
FIRST_SEED = 1_000_000  # These episodes' seeds lie far from those that score a controller.
AIM = 0.8  # The penalty starts at this share of a bound, so that the result lies within it.
FIRMER = (4.0, 16.0)  # An integral that leaves an offset is tried at so many times its pace.
USUAL_EPISODES = 32  # This many episodes show the usual sizes of the signals under the base.
# The network remembers this many samples, whatever the dead time. A few show a trend through noise,
# and each one adds to the network's size.
SHORTEST_MEMORY = 4
LONGEST_MEMORY = 100
LEAST_VARIATION = 0.1  # Steady states must span this share of a width to show an estimate's slope.
WHOLE_RANGE = 2.0  # No correction is larger than a scaled input's range.

Costs = Callable[[np.ndarray], np.ndarray]  # It gives each vector's cost.


def design_controller(
    scorer: Scorer, authority: float, length: int, warn: Callable[[str], None]
) -> tuple[ControlLaw, dict[str, Scorecard]]:
    """Returns the law with its tuned bases, and their scorecards by name.

    `authority` is the largest correction, in standard deviations of the base's commands. `length`
    is the number of samples that the network remembers, where 0 lets the dead time choose.
    """
    loop = scorer.loop
    task = loop.task
    if loop.model.objections:
        raise BadInput(f"{task.file}: {loop.model.objections[0]}")
    scorer.refuse_untestable()
    responses = StepResponses.of(loop)
    responses.refuse_uncontrollable(task)
    for remark in loop.model.remarks + responses.remarks(task):
        warn(remark)
    if not loop.model.is_fast:
        warn(SMALLER_SEARCH.format(plant=task.plant))
    structure = Structure(loop.simulation, responses)
    law = _untuned_law(loop, structure, length or _memory_length(loop, responses))

    tuner = Tuner(scorer, structure, law)
    vector = tuner.tuned(1.0)
    if loop.simulation.follows_scenarios and not set(task.tracked).issubset(task.measured):
        _refit_estimate(loop, structure, tuner.law_of(vector))
    cards = {}
    law, cards[PID] = tuner.repaired(vector)
    for kind, text in cards[PID].faults:
        if kind == "out_of_reach":
            raise BadInput(f"{task.file}: {text}. Move the setpoint, or widen an input. {ONE_UNIT}")

    plant = settling.rest_of(loop, lambda _: base_policy(law, loop), needs_models=True).plant
    try:
        if not plant:
            raise ValueError
        lqgs = LqgStructure(loop.simulation, plant, structure)
    except (np.linalg.LinAlgError, ValueError):
        warn(NO_MODEL.format(plant=task.plant))
    else:
        tuner = Tuner(scorer, lqgs, law)
        law, cards[LQG] = tuner.repaired(tuner.tuned(LQG_GUESSES))
    better = min(cards, key=lambda name: cards[name].rank)
    law = law.alone(better)

    controller = usual_episodes(loop, law)
    simulation = loop.simulation
    is_kept = simulation.is_played & ~simulation.has_ended()
    deviation = WHOLE_RANGE
    if cards[better].settles and is_kept.any():
        observations = np.array(controller.observations)[is_kept]
        law = with_trained_range(law, simulation, observations)
        deviation = authority * simulation.commands[1:][is_kept].std(axis=0)
    law = law._replace(authority=law.authority + np.minimum(deviation, WHOLE_RANGE))
    return law.in_float32(), cards


class Tuner:
    """Searches one structure's vectors. `law` gives the signals' scales and the rates."""

    def __init__(
        self, scorer: Scorer, structure: Structure | LqgStructure, law: ControlLaw
    ) -> None:
        self.scorer = scorer
        self.loop = scorer.loop
        self.structure = structure
        self.law = law
        self.effort = WHERE_FAST if self.loop.model.is_fast else WHERE_SLOW
        seeds = range(FIRST_SEED, FIRST_SEED + self.effort.episodes)
        self.scenario = scenarios.drawn(self.loop.model, seeds, self.loop.task.spread)

    def law_of(self, vector: np.ndarray) -> ControlLaw:
        return self.law.with_base(self.structure.base(vector)).in_float32()

    def tuned(self, share_of_guesses: float) -> np.ndarray:
        """Returns the best vector that was found."""
        effort = self.effort
        rng = np.random.default_rng(0)
        count = effort.population * effort.episodes // EPISODES_OF_A_GUESS
        rounds = math.ceil(share_of_guesses * effort.rounds_of_guesses)
        guesses = [self.structure.guesses(count, rng) for _ in range(rounds)]
        order = np.argsort(np.concatenate([self._costs(vectors) for vectors in guesses]))
        finalists = np.concatenate(guesses)[order[: effort.population]]
        generations = effort.generations + 2 * min(self.structure.size, MOST_COUNTED)
        return self._searched(self._costs, finalists, generations)

    def repaired(self, vector: np.ndarray) -> tuple[ControlLaw, Scorecard]:
        """Returns the law and its card, after any further search that may better its grade."""
        card = self._card(vector)
        if card.settles and any(fault.kind not in MARGINS for fault in card.faults):
            costs_of = partial(self._penalised_costs, bool(card.limits))
            found = self._searched(costs_of, vector[None], self.effort.generations // 2)
            vector, card = min((vector, card), (found, self._card(found)), key=lambda x: x[1].rank)
        for factor in FIRMER if card.has_offset else ():
            firmer = self.structure.with_faster_integral(vector, factor)
            firmer_card = self._card(firmer)
            if firmer_card.grade < card.grade:
                return self.law_of(firmer), firmer_card
        return self.law_of(vector), card

    def _card(self, vector: np.ndarray) -> Scorecard:
        policy = base_policy(self.law_of(vector), self.loop)
        return self.scorer.score(lambda _: policy)

    def _searched(self, costs_of: Costs, starts: np.ndarray, generations: int) -> np.ndarray:
        population = self.effort.population
        costs = costs_of(starts)
        best = starts[costs.argmin()]
        lowest_cost = costs.min()
        search = CMA(best.copy(), FIRST_STEP_SIZE, seed=0, population_size=population)
        for _ in range(generations):
            vectors = np.array([search.ask() for _ in range(population)])
            costs = costs_of(vectors)
            search.tell(list(zip(vectors, costs, strict=True)))
            if costs.min() < lowest_cost:
                best = vectors[costs.argmin()]
                lowest_cost = costs.min()
        return best

    def _population(self, vectors: np.ndarray) -> "Population":
        return Population(self.structure.bases(vectors), len(vectors), self.law, self.loop.actions)

    def _costs(self, vectors: np.ndarray, population: "Population | None" = None) -> np.ndarray:
        """Returns each vector's J. Beyond a population, more vectors play fewer episodes each."""
        effort = self.effort
        each = min(effort.population * effort.episodes // len(vectors), effort.episodes)
        scenario = self.scenario.take(np.tile(np.arange(each), len(vectors)))
        simulation = self.loop.run(population or self._population(vectors), scenario)
        return simulation.ranking_costs().reshape(len(vectors), -1).mean(axis=1)

    def _penalised_costs(self, is_overtaxed: bool, vectors: np.ndarray) -> np.ndarray:
        population = self._population(vectors)
        costs = self._costs(vectors, population)
        figures, _, _ = self.scorer.responses(lambda _: population, len(vectors), is_overtaxed)
        shortfall = np.zeros(len(vectors))
        for key in sorted(figures.keys() & self.scorer.bounds.keys()):
            bound = abs(self.scorer.bounds[key]) + 1e-9
            shortfall += np.log((figures[key] / (AIM * bound)).clip(1, NO_BOUND))
        return costs + np.abs(costs) * shortfall


class Population:
    """Many base controllers as one. Each plays an equal block of consecutive episodes."""

    def __init__(self, bases: Base, count: int, law: ControlLaw, actions: Actions) -> None:
        self.law = law.with_base(bases)._replace(length=1)
        self.count = count
        self.actions = actions

    def reset(self) -> None:
        self.memory: np.ndarray | None = None

    def act(self, readings: Readings, applied: np.ndarray | None = None) -> np.ndarray:
        law = self.law
        obs = readings.flat.reshape(self.count, -1, law.obs_size)
        memory = law.start(obs) if self.memory is None else self.memory
        self.memory = law.act(law.sense(memory, obs), 0.0)
        commands = law.last_command(self.memory).reshape(len(readings.flat), -1)
        return self.actions.centre + self.actions.radius * commands


def base_policy(law: ControlLaw, loop: ClosedLoop) -> TaskPolicy:
    """Returns the law's base controller as it would be put in service."""
    spaces = Spaces(loop.observations, loop.actions, law.alone(law.base_name))
    return TaskPolicy(spaces, nn.Identity(), {})


def base_alone(law: ControlLaw, loop: ClosedLoop) -> RecordingController:
    """Returns a controller that plays the law without any correction, and keeps what it saw."""
    return RecordingController(law, lambda _: 0 * law.authority, loop.actions)


def usual_episodes(loop: ClosedLoop, law: ControlLaw) -> RecordingController:
    """Plays the base alone in episodes like those of training, and returns it with all it saw."""
    seeds = range(FIRST_SEED, FIRST_SEED + USUAL_EPISODES)
    controller = base_alone(law, loop)
    loop.run(controller, scenarios.drawn(loop.model, seeds, loop.task.spread))
    return controller


def _memory_length(loop: ClosedLoop, responses: StepResponses) -> int:
    """Returns a number of samples that covers the dead time, with all that training adds to it."""
    task = loop.task
    dead_time = responses.early(task.steps).dead_time()
    ranges = scenarios.delay_ranges(task)
    # The step tests had the inputs' dead times in the middle of their ranges, and no sensor's.
    longest = dead_time + ranges["delay"].max() / 2 + ranges["sensor_delay"].max()
    longest += task.spread * scenarios.longest_added_delay(dead_time)
    return min(max(math.ceil(longest) + 1, SHORTEST_MEMORY), LONGEST_MEMORY)


def _untuned_law(loop: ClosedLoop, structure: Structure, length: int) -> ControlLaw:
    """Returns a law that has the task's scales and its guard, but no gain and no authority."""
    task = loop.task
    cost = loop.simulation.cost
    actuators = loop.simulation.actuators
    entries = task.measured + task.tracked
    fed = len(task.feedforward)
    middles = [np.mean(ends(given.range)) for given in task.feedforward.values()]
    width = np.append(cost.width[entries], structure.reading_widths[structure.fed])
    period = None
    if cost.period is not None:
        shares = np.where(cost.period < NO_PERIOD, cost.period / cost.width, NO_PERIOD)
        period = np.append(shares[entries], np.full(fed, NO_PERIOD))
    ramps = scenarios.ramps(task) / cost.width[task.tracked]
    safe = np.array([given.safe for given in task.inputs.values()], float)  # None becomes NaN.
    centre = np.append(cost.centre[entries], middles)
    return ControlLaw(
        pid=structure.base(np.zeros(structure.size)),
        lqg=None,
        base_name=PID,
        length=length,
        centre=centre,
        width=width,
        period=period,
        guard=sensor_guard(loop.simulation, centre, width),
        setpoint_entries=[len(task.measured), len(entries)],
        pairs=np.pad(np.equal.outer(task.measured, task.tracked), ((0, fed), (0, 0))).astype(float),
        steepest=2 * ramps if ramps.any() else None,
        rate=actuators.rate,
        first=actuators.start,
        safe=actuators.scaled(safe).clip(-1, 1),
        authority=np.zeros(len(safe)),
        gate=0.0,
        observation_names=task.observation_names(),
        input_names=list(task.inputs),
    )


def _refit_estimate(loop: ClosedLoop, structure: Structure, law: ControlLaw) -> None:
    """Fits the estimate of the unmeasured outputs to steady states, where it decides the offset."""
    task = loop.task
    simulation = loop.run(base_alone(law, loop), settling.corners(task, 3 * task.steps, load=1))
    if simulation.diverged is not None:
        return
    cost = simulation.cost
    steady = (simulation.outputs[-task.steps :].mean(axis=0) - cost.centre) / cost.width
    middle = steady.mean(axis=0)
    if np.ptp(steady[:, task.tracked], axis=0).min() > LEAST_VARIATION:
        structure.estimate = estimator(steady - middle, task, task.tracked)
    estimate = middle[task.measured] @ structure.estimate[: len(task.measured)]
    structure.estimate_offset = middle[task.tracked] - estimate

"""Designs the control law that training starts from: a tuned PID, with room for a correction.

pid_structure.py maps a vector v to a PID. Tuning looks for the v with the least

    J(v) = mean over the episodes of  ln(1 + the episode's mean cost)

where the episodes have the task's domain randomisation. For a plant with its own reward, J is the
plain mean. J has kinks and cliffs, where an input saturates or a loop diverges, and some plants
have no gradients. So the search uses only J's values:

1. Many random vectors play a few episodes each, which finds the region where the loop is stable.
2. The best of those play all the episodes.
3. CMA-ES (Hansen and Ostermeier, 2001) goes on from the winner, and the best vector seen is kept.

Every vector meets the same episodes and every seed is fixed, so a task always gets the same PID.
The PID's own episodes then set the network's authority, and the range of believable readings.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from cmaes import CMA

from rltrain.control import scenarios, settling
from rltrain.control.controller import ControlLaw
from rltrain.control.pid import Pid, PidState
from rltrain.control.pid_structure import StepResponses, Structure, estimator
from rltrain.control.simulation import ClosedLoop, RecordingController
from rltrain.policy.actions import Actions
from rltrain.policy.base import Readings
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
    "{plant} plays its episodes one at a time, so the PID gets a smaller search. "
    "A plant that is written as equations gets the full one."
)
MOST_COUNTED = 30
EPISODES_OF_A_GUESS = 4  # A few episodes are enough to tell a stable loop from an unstable one.
FIRST_STEP_SIZE = 0.7  # CMA-ES starts by varying each gain by a factor of about exp(0.7) = 2.
FIRST_SEED = 1_000_000  # These episodes' seeds lie far from those that score a controller.
USUAL_EPISODES = 32  # This many episodes show the usual sizes of the signals under the PID.
# The network remembers this many samples, whatever the dead time. A few show a trend through noise,
# and each one adds to the network's size.
SHORTEST_MEMORY = 4
LONGEST_MEMORY = 100
# A reading is believed up to this many times its usual range beyond that range. A smaller margin
# catches more faults of a sensor, but may take a real upset for one.
BELIEVED_MARGIN = 2.0
LEAST_VARIATION = 0.1  # Steady states must span this share of a width to show an estimate's slope.


def design_controller(
    closed_loop: ClosedLoop, authority: float, length: int, warn: Callable[[str], None]
) -> ControlLaw:
    """Returns the law with a tuned PID, or refuses a task that no PID can hold.

    `authority` is the largest correction, in standard deviations of the PID's commands. `length` is
    the number of samples that the network remembers, where 0 lets the dead time choose.
    """
    task = closed_loop.task
    responses = StepResponses.of(closed_loop)
    responses.refuse_uncontrollable(task)
    for remark in closed_loop.model.remarks + responses.remarks(task):
        warn(remark)
    if not closed_loop.model.is_fast:
        warn(SMALLER_SEARCH.format(plant=task.plant))
    structure = Structure(closed_loop.simulation, responses)
    if not length:
        length = _memory_length(responses.early(task.steps).dead_time(), task.spread)
    law = _untuned_law(closed_loop, structure, length)
    vector = tune(closed_loop, structure, law)
    law = _with_pid(law, structure.pid(vector))
    if closed_loop.simulation.follows_scenarios:
        if not set(task.tracked).issubset(task.measured):
            _refit_estimate(closed_loop, structure, law)
            law = _with_pid(law, structure.pid(vector))
        corners = settling.corners(task, 3 * task.steps, load=0)
        settling.refuse_out_of_reach(closed_loop.run(pid_alone(law, closed_loop), corners))
    return _with_usual_ranges(closed_loop, law, authority)


def tune(closed_loop: ClosedLoop, structure: Structure, law: ControlLaw) -> np.ndarray:
    """Returns the best vector that was found. `law` gives the signals' scales and the rates."""
    effort = WHERE_FAST if closed_loop.model.is_fast else WHERE_SLOW
    seeds = range(FIRST_SEED, FIRST_SEED + effort.episodes)
    scenario = scenarios.drawn(closed_loop.model, seeds, closed_loop.task.spread)
    at_once = effort.population * effort.episodes

    def costs_of(vectors: np.ndarray) -> np.ndarray:
        """Returns each vector's J. The more vectors there are, the fewer episodes each plays."""
        episodes = np.tile(np.arange(at_once // len(vectors)), len(vectors))
        controller = Population(structure.pids(vectors), law, closed_loop.actions)
        simulation = closed_loop.run(controller, scenario.take(episodes))
        return simulation.ranking_costs().reshape(len(vectors), -1).mean(axis=1)

    rng = np.random.default_rng(0)
    count = at_once // EPISODES_OF_A_GUESS
    guesses = [structure.guesses(count, rng) for _ in range(effort.rounds_of_guesses)]
    order = np.argsort(np.concatenate([costs_of(vectors) for vectors in guesses]))
    finalists = np.concatenate(guesses)[order[: effort.population]]
    costs = costs_of(finalists)
    best = finalists[costs.argmin()]
    lowest_cost = costs.min()

    search = CMA(best.copy(), FIRST_STEP_SIZE, seed=0, population_size=effort.population)
    for _ in range(effort.generations + 2 * min(structure.size, MOST_COUNTED)):
        vectors = np.array([search.ask() for _ in range(effort.population)])
        costs = costs_of(vectors)
        search.tell(list(zip(vectors, costs, strict=True)))
        if costs.min() < lowest_cost:
            best = vectors[costs.argmin()]
            lowest_cost = costs.min()
    return best


class Population:
    """Many PIDs as one controller. Each PID plays an equal block of consecutive episodes."""

    def __init__(self, pids: Pid, law: ControlLaw, actions: Actions) -> None:
        self.pids = pids
        self.law = law
        self.actions = actions

    def reset(self) -> None:
        self.state: PidState | None = None
        self.last = self.law.first

    def act(self, readings: Readings, applied: np.ndarray | None = None) -> np.ndarray:
        pids = self.pids
        obs = readings.flat.reshape(len(pids.kp), -1, self.law.obs_size)
        outputs, setpoints = self.law.scaled(obs)
        if self.state is None:
            state = pids.start(outputs, setpoints)
        else:
            state = pids.sense(self.state, outputs, setpoints)
        self.last, integral = pids.act(state, pids.wanted(state), self.last, self.law.rate)
        self.state = state._replace(integral=integral)
        return self.actions.centre + self.actions.radius * self.last.reshape(len(readings.flat), -1)


def pid_alone(law: ControlLaw, closed_loop: ClosedLoop) -> RecordingController:
    """Returns a controller that plays the law without any correction."""
    return RecordingController(law, lambda _: 0 * law.authority, closed_loop.actions)


def usual_episodes(closed_loop: ClosedLoop, law: ControlLaw) -> RecordingController:
    """Plays the PID alone in episodes like those of training, and returns it with all it saw."""
    seeds = range(FIRST_SEED, FIRST_SEED + USUAL_EPISODES)
    controller = pid_alone(law, closed_loop)
    closed_loop.run(controller, scenarios.drawn(closed_loop.model, seeds, closed_loop.task.spread))
    return controller


def _memory_length(dead_time: int, spread: float) -> int:
    """Returns a number of samples that covers the dead time, with all that training adds to it."""
    longest = dead_time + spread * scenarios.longest_added_delay(dead_time)
    return min(max(math.ceil(longest) + 1, SHORTEST_MEMORY), LONGEST_MEMORY)


def _untuned_law(closed_loop: ClosedLoop, structure: Structure, length: int) -> ControlLaw:
    """Returns a law that has the task's scales, but no gain, no authority and no guard."""
    task = closed_loop.task
    cost = closed_loop.simulation.cost
    actuators = closed_loop.simulation.actuators
    entries = task.measured + task.tracked
    safe = np.array([given.safe for given in task.inputs.values()], float)  # None becomes NaN.
    return ControlLaw(
        pid=structure.pid(np.zeros(structure.size)),
        length=length,
        centre=cost.centre[entries],
        width=cost.width[entries],
        lowest=np.full(len(entries), -np.inf),
        highest=np.full(len(entries), np.inf),
        rate=actuators.rate,
        first=actuators.start,
        safe=actuators.scaled(safe).clip(-1, 1),
        authority=np.zeros(len(safe)),
        observation_names=task.observation_names(),
        input_names=list(task.inputs),
    )


def _with_pid(law: ControlLaw, pid: Pid) -> ControlLaw:
    """Returns the law with that PID, in float32 as it will be stored."""
    return ControlLaw.from_description(law._replace(pid=pid).describe())


def _refit_estimate(closed_loop: ClosedLoop, structure: Structure, law: ControlLaw) -> None:
    """Fits the estimate of the unmeasured outputs to steady states, where it decides the offset."""
    task = closed_loop.task
    corners = settling.corners(task, 3 * task.steps, load=1)
    simulation = closed_loop.run(pid_alone(law, closed_loop), corners)
    if simulation.diverged is not None:
        return
    cost = simulation.cost
    steady = (simulation.outputs[-task.steps :].mean(axis=0) - cost.centre) / cost.width
    middle = steady.mean(axis=0)
    if np.ptp(steady[:, task.tracked], axis=0).min() > LEAST_VARIATION:
        structure.estimate = estimator(steady - middle, task)
    structure.estimate_offset = middle[task.tracked] - middle[task.measured] @ structure.estimate


def _with_usual_ranges(closed_loop: ClosedLoop, law: ControlLaw, authority: float) -> ControlLaw:
    """Sets the believable readings and the network's authority from the PID's usual episodes."""
    controller = usual_episodes(closed_loop, law)
    simulation = closed_loop.simulation
    is_stable = (
        np.ones(USUAL_EPISODES, bool) if simulation.diverged is None else ~simulation.diverged
    )
    if is_stable.mean() < 0.5:
        raise BadInput(
            f"{closed_loop.task.file}: the plant blows up under the best PID that was found. "
            f"{simulation.divergence} Check its signs, measure more of it, or start it nearer to "
            "its setpoint."
        )
    observations = np.array(controller.observations)[:, is_stable].reshape(-1, law.obs_size)
    low = observations.min(axis=0)
    high = observations.max(axis=0)
    margin = BELIEVED_MARGIN * np.maximum(high - low, law.width)
    deviation = simulation.commands[1:, is_stable].std(axis=(0, 1))
    law = law._replace(lowest=low - margin, highest=high + margin, authority=authority * deviation)
    return ControlLaw.from_description(law.describe())

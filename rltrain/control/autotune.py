"""From a task to the loop that training starts from: a tuned PID, and what it has to remember.

Tunes a PID by CMA-ES, on the task's own cost and spread. The same task gives the same PID.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from cmaes import CMA

from rltrain.control import scenarios, settling
from rltrain.control.controller import ControlLaw
from rltrain.control.pid import Pid, PidState
from rltrain.control.pid_structure import Responses, Structure, estimator
from rltrain.control.simulation import ClosedLoop, Learning
from rltrain.policy.base import Readings
from rltrain.support.errors import BadInput

FIRST_SEED = 1_000_000  # far from those that score a controller


class Effort(NamedTuple):
    rounds_of_guesses: int
    population: int
    episodes: int
    generations: int  # and two more for each number that is tuned


WHERE_FAST, WHERE_SLOW = Effort(12, 20, 32, 40), Effort(4, 10, 10, 16)


class Pids:
    """Many PIDs as one controller. Each has a group of copies that follow each other."""

    def __init__(self, pids: Pid, frame: ControlLaw, bench: ClosedLoop) -> None:
        self.pids, self.frame, self.actions = pids, frame, bench.actions

    def reset(self) -> None:
        self.state: PidState | None = None
        self.last = self.frame.first

    def act(self, readings: Readings, applied: np.ndarray | None = None) -> np.ndarray:
        pids = self.pids
        seen = self.frame.scaled(readings.flat.reshape(len(pids.kp), -1, self.frame.obs_size))
        state = pids.sense(self.state, *seen) if self.state else pids.start(*seen)
        self.last, integral = pids.act(state, pids.wanted(state), self.last, self.frame.rate)
        self.state = state._replace(integral=integral)
        return self.actions.centre + self.actions.radius * self.last.reshape(len(readings.flat), -1)


def tune(bench: ClosedLoop, structure: Structure, frame: ControlLaw) -> np.ndarray:
    """The best vector for `structure`. `frame` has all of a loop but its gains."""
    effort = WHERE_FAST if bench.model.is_fast else WHERE_SLOW
    seeds = range(FIRST_SEED, FIRST_SEED + effort.episodes)
    scenario = scenarios.drawn(bench.model, seeds, bench.task.spread)
    copies = effort.population * effort.episodes

    def merits(vectors: np.ndarray) -> np.ndarray:
        """The more vectors there are, the fewer episodes each plays."""
        episodes = np.tile(np.arange(copies // len(vectors)), len(vectors))
        process = bench.run(Pids(structure.pids(vectors), frame, bench), scenario.take(episodes))
        return process.merits().reshape(len(vectors), -1).mean(axis=1)

    rng = np.random.default_rng(0)
    guesses = [structure.guesses(copies // 4, rng) for _ in range(effort.rounds_of_guesses)]
    ranks = np.argsort(np.concatenate([merits(vectors) for vectors in guesses]))
    finalists = np.concatenate(guesses)[ranks[: effort.population]]
    found = merits(finalists)
    best, best_merit = finalists[found.argmin()], found.min()
    search = CMA(best.copy(), 0.7, seed=0, population_size=effort.population)
    for _ in range(effort.generations + 2 * min(structure.size, 30)):
        vectors = np.array([search.ask() for _ in range(effort.population)])
        found = merits(vectors)
        search.tell(list(zip(vectors, found, strict=True)))
        if found.min() < best_merit:
            best, best_merit = vectors[found.argmin()], found.min()
    return best


SHORTEST_MEMORY, LONGEST_MEMORY = 4, 100  # samples
BELIEVED = 2.0  # a reading may lie so many times its usual range beyond that range
EPISODES = 32


def design_controller(
    bench: ClosedLoop, authority: float, length: int, warn: Callable[[str], None]
) -> ControlLaw:
    """`authority` is in standard deviations of the PID's commands. A `length` of 0 is chosen."""
    task, responses = bench.task, Responses.of(bench)
    responses.refuse_idle(bench)
    for remark in (*bench.model.remarks, *responses.remarks(bench)):
        warn(remark)
    structure = Structure(bench.simulation, responses)
    loop = _frame(bench, structure, length or _memory(bench, responses))
    vector = tune(bench, structure, loop)
    loop = _with_gains(loop, structure, vector)
    if not bench.simulation.environment:
        if not {*task.tracked} <= {*task.measured}:
            _calibrate(bench, structure, loop)
            loop = _with_gains(loop, structure, vector)
        corners = settling.corners(task, 3 * task.steps, load=0)
        settling.refuse_out_of_reach(bench.run(pid_alone(loop, bench), corners))
    controller = usual_episodes(bench, loop)
    process = bench.simulation
    is_kept = np.ones(EPISODES, bool) if process.lost is None else ~process.lost
    if is_kept.mean() < 0.5:
        raise BadInput(
            f"{task.file}: the plant blows up under the best PID that was found. {process.runaway} "
            "Check its signs, measure more of it, or start it nearer to its setpoint."
        )
    seen = np.array(controller.observations)[:, is_kept].reshape(-1, loop.obs_size)
    low, high = seen.min(axis=0), seen.max(axis=0)
    margin = BELIEVED * np.maximum(high - low, loop.width)
    spread = process.commands[1:, is_kept].std(axis=(0, 1))
    ranges = {"lowest": low - margin, "highest": high + margin}
    return ControlLaw.from_description(loop.describe() | ranges | {"authority": authority * spread})


def usual_episodes(bench: ClosedLoop, loop: ControlLaw) -> Learning:
    """Plays the PID alone as in training, and returns it with all that it saw."""
    seeds, controller = range(FIRST_SEED, FIRST_SEED + EPISODES), pid_alone(loop, bench)
    bench.run(controller, scenarios.drawn(bench.model, seeds, bench.task.spread))
    return controller


def pid_alone(loop: ControlLaw, bench: ClosedLoop) -> Learning:
    return Learning(loop, lambda _: 0 * loop.authority, bench.actions)


def _memory(bench: ClosedLoop, responses: Responses) -> int:
    """It covers the longest dead time, with the spread."""
    dead = responses.dead_times(len(responses.early(bench.task.steps))).max()
    spread = bench.task.spread * (scenarios.SAMPLES + scenarios.DELAY_SHARE * dead)
    return min(max(math.ceil(dead + spread) + 1, SHORTEST_MEMORY), LONGEST_MEMORY)


def _frame(bench: ClosedLoop, structure: Structure, length: int) -> ControlLaw:
    task, cost, actuators = bench.task, bench.simulation.cost, bench.simulation.actuators
    entries = task.measured + task.tracked
    safe = np.array([i.safe for i in task.inputs.values()], float)
    return ControlLaw(
        pid=structure.pids(np.zeros((1, structure.size))),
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


def _with_gains(loop: ControlLaw, structure: Structure, vector: np.ndarray) -> ControlLaw:
    """For one PID, whose vectors have no further axes."""
    gains = structure.pids(vector[None])._asdict()
    for name in Pid._fields[2:]:
        gains[name] = gains[name][0] if name[0] == "k" or name == "guard" else gains[name][0, 0]
    return ControlLaw.from_description(loop.describe() | {"pid": gains})


def _calibrate(bench: ClosedLoop, structure: Structure, loop: ControlLaw) -> None:
    """An output that is not measured is estimated so that it is right at rest."""
    task = bench.task
    held = bench.run(pid_alone(loop, bench), settling.corners(task, 3 * task.steps, load=1))
    if held.lost is None:
        rows = (held.outputs[-task.steps :].mean(axis=0) - held.cost.centre) / held.cost.width
        middle = rows.mean(axis=0)
        if np.ptp(rows[:, task.tracked], axis=0).min() > 0.1:  # a fixed setpoint shows no slope
            structure.estimate = estimator(rows - middle, task)
        structure.estimate_offset = (
            middle[task.tracked] - middle[task.measured] @ structure.estimate
        )

"""Tunes a PID by CMA-ES, on the task's own cost and spread. The same task gives the same PID."""

from typing import NamedTuple

import numpy as np
from cmaes import CMA

from rltrain.controllers.base import Readings
from rltrain.controllers.loop import Loop
from rltrain.controllers.pid import Pid, PidState
from rltrain.design.bench import Bench
from rltrain.design.structure import Structure
from rltrain.plants.tasks import scenarios

FIRST_SEED = 1_000_000  # far from those that score a controller


class Effort(NamedTuple):
    rounds_of_guesses: int
    population: int
    episodes: int
    generations: int  # and two more for each number that is tuned


WHERE_FAST, WHERE_SLOW = Effort(12, 20, 32, 40), Effort(4, 10, 10, 16)


class Pids:
    """Many PIDs as one controller. Each has a group of copies that follow each other."""

    def __init__(self, pids: Pid, frame: Loop, bench: Bench) -> None:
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


def tune(bench: Bench, structure: Structure, frame: Loop) -> np.ndarray:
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

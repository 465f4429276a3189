"""Turn the steps that are played into transitions: n-step returns, or hindsight goals.

n-step returns: for live play, for logs, and for a store that sums at sampling.
"""

import copy
from collections.abc import Iterable
from functools import cache
from itertools import pairwise
from typing import Any, Protocol

import numpy as np

from rltrain.envs.base import Outcome
from rltrain.replay.her import Goals, Step
from rltrain.replay.transitions import Steps, Transitions
from rltrain.support.arrays import Array, library_of, on_host


def n_step_return(
    reward: Array, later: Iterable[tuple[Array, Array]], gamma: float
) -> tuple[Array, Array]:
    """For each row: the discounted sum of its rewards, and the number of steps in that sum.

    `later` has an item for each further step: its rewards, and where it follows the step before.
    A row's sum stops for good where one does not.
    """
    length: Any = 1
    goes_on: Any = True
    for k, (later_reward, follows) in enumerate(later, start=1):
        goes_on = goes_on & follows
        reward = reward + goes_on * gamma**k * later_reward
        length = length + goes_on
    return reward, length


class Writer(Protocol):
    def write(self, steps: Steps, outcome: Outcome) -> list[Transitions]:
        """Those that are complete now. If the user's code fails, nothing has changed."""

    def cut(self, copies: np.ndarray) -> list[Transitions]:
        """The same, for episodes that are given up between two steps."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class NStep:
    """Sums up to `n` rewards. An episode's end shortens the sum; only termination stops it."""

    def __init__(self, n: int, gamma: float) -> None:
        self.n, self.gamma = n, gamma
        self.pending: list[Steps] = []

    def write(self, steps: Steps, outcome: Outcome) -> list[Transitions]:
        if self.n == 1 and not len(steps.ended):  # the usual step, which needs no sum
            discount = _filled(len(steps.reward), self.gamma)
            return [Transitions(*steps[:4], discount, steps.next_obs, info=steps.info)]
        self.pending.append(steps)
        return self._complete()

    def cut(self, copies: np.ndarray) -> list[Transitions]:
        if not self.pending:
            return []
        self.pending[-1] = self.pending[-1]._replace(
            ended=np.union1d(self.pending[-1].ended, copies)
        )
        return self._complete()

    def _complete(self) -> list[Transitions]:
        newest = self.pending[-1]
        waiting = 0 if len(newest.ended) == len(newest.reward) else self.n - 1
        return [self._pop() for _ in range(len(self.pending) - waiting)]

    def _pop(self) -> Transitions:
        window, self.pending = self.pending, self.pending[1:]
        first, last = window[0], window[-1]
        later = ((step.reward, _follows(before, step)) for before, step in pairwise(window))
        reward, length = n_step_return(first.reward, later, self.gamma)
        next_obs, terminated = last.next_obs, last.terminated
        has_ends = any(len(step.ended) for step in window)
        if has_ends:  # so the rows lead to different steps
            places = length - 1, np.arange(len(reward))
            next_obs = library_of(next_obs).stack([step.next_obs for step in window])[places]
            terminated = np.stack([step.terminated for step in window])[places]
        discount = np.where(terminated, 0.0, self.gamma**length)
        rows = Transitions(first.obs, first.action, reward, next_obs, discount, first.next_obs)
        if first.info is not None:
            later = ((np.asarray(b.info).T, _follows(a, b)) for a, b in pairwise(window))
            rows = rows._replace(info=n_step_return(first.info.T, later, self.gamma)[0].T)
        return rows.take(first.valid) if has_ends else rows

    def state_dict(self) -> dict[str, Any]:
        return {"pending": self.pending}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.pending = [Steps(*fields) for fields in state["pending"]]


_filled = cache(np.full)


def _follows(before: Steps, steps: Steps) -> np.ndarray:
    if not len(before.ended):
        return steps.valid
    follows = steps.valid.copy()
    follows[before.ended] = False
    return follows


class Linked(NStep):
    """Passes each step on singly, for a store that joins an episode's steps itself."""

    def __init__(self, gamma: float) -> None:
        super().__init__(1, gamma)

    def write(self, steps: Steps, outcome: Outcome) -> list[Transitions]:
        (rows,), copies = super().write(steps, outcome), steps.valid.nonzero()[0]
        return [rows._replace(copy=copies, is_first=steps.length[copies] == 1)]


class Hindsight:
    """HER's "future" strategy, as in Algorithm 1 of Andrychowicz et al. (2017).

    Each step is stored at once. When its episode ends it is stored `repeats` more times, each
    with a goal achieved later in the episode. Relabelling here rather than at sampling keeps
    the user's `compute_reward` out of the update, which can then run as a recording.
    """

    LONGEST = 1000  # an endless episode is relabelled in stretches of this many steps

    def __init__(self, goals: Goals, repeats: int, gamma: float, copies: int, seed: int) -> None:
        self.goals, self.repeats, self.gamma = goals, repeats, gamma
        self.rng, self.as_played = np.random.default_rng(seed), NStep(1, gamma)
        self.episodes: list[list[Step]] = [[] for _ in range(copies)]

    def write(self, steps: Steps, outcome: Outcome) -> list[Transitions]:
        obs, action, next_obs = map(on_host, (steps.obs, steps.action, steps.next_obs))
        new: list[list[Step]] = [[] for _ in self.episodes]
        for i in steps.valid.nonzero()[0].tolist():
            results = float(steps.reward[i]), next_obs[i], bool(steps.terminated[i])
            new[i].append(
                Step(obs[i], action[i], *results, outcome.infos.of(i), outcome.success[i])
            )
        due = [
            i
            for i, episode in enumerate(self.episodes)
            if outcome.done[i] or len(episode) + 1 == self.LONGEST
        ]
        relabelled = self._relabel([self.episodes[i] + new[i] for i in due])
        for episode, more in zip(self.episodes, new, strict=True):
            episode += more
        for i in due:
            self.episodes[i] = []
        return self.as_played.write(steps, outcome) + relabelled

    def cut(self, copies: np.ndarray) -> list[Transitions]:
        relabelled = self._relabel([self.episodes[i] for i in copies])
        for i in copies:
            self.episodes[i] = []
        return relabelled

    def _relabel(self, episodes: list[list[Step]]) -> list[Transitions]:
        if not (episodes := [episode for episode in episodes if episode]):
            return []
        rng = copy.deepcopy(self.rng)  # it moves on only if the user's code does not fail
        relabelled = self.goals.aside(lambda: [self._with_later_goals(e, rng) for e in episodes])
        for episode in episodes:
            self.goals.check(episode)
        self.rng = rng
        return relabelled

    def _with_later_goals(self, episode: list[Step], rng: np.random.Generator) -> Transitions:
        rows = []
        for t, step in enumerate(episode):
            for future in rng.integers(t, len(episode), self.repeats):
                source = episode[future].next_obs
                obs = self.goals.aim(step.obs, at=source)
                next_obs = self.goals.aim(step.next_obs, at=source)
                reward, terminated = self.goals.outcome(next_obs, step)
                rows.append((obs, step.action, reward, next_obs, 0.0 if terminated else self.gamma))
        return Transitions(*map(np.array, zip(*rows, strict=True)))

    def state_dict(self) -> dict[str, Any]:
        return {"episodes": self.episodes, "rng": self.rng.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.episodes = [[Step(*fields) for fields in episode] for episode in state["episodes"]]
        self.rng.bit_generator.state = state["rng"]

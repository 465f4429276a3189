"""The writers, which turn the steps that are played into transitions for the replay buffer.

An n-step transition from step t spans m = n steps, or fewer if its episode ends sooner:

    reward   = r[t] + gamma r[t+1] + ... + gamma^(m-1) r[t+m-1]
    next_obs = obs[t+m]
    discount = gamma^m, or 0 if the episode terminated at t+m

Every agent's target is then reward + discount * Q(next_obs), so no agent needs to know about n,
time limits or goals.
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

_cached_full = cache(np.full)  # Most steps have the same discounts, so they share one array.


class Writer(Protocol):
    """Takes the steps of a vector environment, and returns each transition once it is complete."""

    def write(self, steps: Steps, outcome: Outcome) -> list[Transitions]:
        """Takes one step. If the user's code fails in here, the writer is left unchanged."""

    def cut(self, environments: np.ndarray, /) -> list[Transitions]:
        """Ends the episodes of these environments, which were abandoned between two steps."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class NStep:
    """Writes n-step transitions. A step waits in `pending` until its sum is complete."""

    def __init__(self, n: int, gamma: float) -> None:
        self.n = n
        self.gamma = gamma
        self.pending: list[Steps] = []

    def write(self, steps: Steps, outcome: Outcome) -> list[Transitions]:
        if self.n == 1 and not len(steps.ended):  # The usual step needs no sum.
            transitions = Transitions(
                obs=steps.obs,
                action=steps.action,
                reward=steps.reward,
                next_obs=steps.next_obs,
                discount=_cached_full(len(steps.reward), self.gamma),
                successor=steps.next_obs,
                info=steps.info,
            )
            return [transitions]
        self.pending.append(steps)
        return self._complete()

    def cut(self, environments: np.ndarray) -> list[Transitions]:
        if not self.pending:
            return []
        newest = self.pending[-1]
        self.pending[-1] = newest._replace(ended=np.union1d(newest.ended, environments))
        return self._complete()

    def _complete(self) -> list[Transitions]:
        """Removes the pending steps that wait for no further reward, and returns transitions."""
        newest = self.pending[-1]
        have_all_ended = len(newest.ended) == len(newest.reward)
        waiting = 0 if have_all_ended else self.n - 1
        return [self._pop() for _ in range(len(self.pending) - waiting)]

    def _pop(self) -> Transitions:
        """Removes the oldest pending step, and returns the transitions that start from it."""
        window = self.pending
        self.pending = window[1:]
        first = window[0]
        later = ((step.reward, _follows(before, step)) for before, step in pairwise(window))
        reward, length = n_step_return(first.reward, later, self.gamma)

        next_obs = window[-1].next_obs
        terminated = window[-1].terminated
        has_ends = any(len(step.ended) for step in window)
        if has_ends:  # The environments' sums may then stop at different steps.
            places = (length - 1, np.arange(len(reward)))
            next_obs = library_of(next_obs).stack([step.next_obs for step in window])[places]
            terminated = np.stack([step.terminated for step in window])[places]

        info = None
        if first.info is not None:
            later = ((np.asarray(b.info).T, _follows(a, b)) for a, b in pairwise(window))
            info = n_step_return(first.info.T, later, self.gamma)[0].T
        transitions = Transitions(
            obs=first.obs,
            action=first.action,
            reward=reward,
            next_obs=next_obs,
            discount=np.where(terminated, 0.0, self.gamma**length),
            successor=first.next_obs,
            info=info,
        )
        return transitions.take(first.valid) if has_ends else transitions

    def state_dict(self) -> dict[str, Any]:
        return {"pending": self.pending}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.pending = [Steps(*fields) for fields in state["pending"]]


class Linked(NStep):
    """Writes single steps for the store of pictures, which joins an episode's steps itself."""

    def __init__(self, gamma: float) -> None:
        super().__init__(1, gamma)

    def write(self, steps: Steps, outcome: Outcome) -> list[Transitions]:
        (transitions,) = super().write(steps, outcome)
        environments = steps.valid.nonzero()[0]
        return [transitions._replace(copy=environments, is_first=steps.length[environments] == 1)]


class Hindsight:
    """Writes by HER's "future" strategy, as in Algorithm 1 of Andrychowicz et al. (2017).

    Each step is stored at once. When its episode ends, the step is stored `repeats` more times,
    each with a goal that was achieved later in the episode. Relabelling here, and not at sampling,
    keeps the user's `compute_reward` out of the update, which can then be compiled.
    """

    # An endless episode is relabelled after each stretch of this many steps. A longer stretch
    # offers more distant goals, but its transitions reach the buffer later.
    LONGEST = 1000

    def __init__(self, goals: Goals, repeats: int, gamma: float, num_envs: int, seed: int) -> None:
        self.goals = goals
        self.repeats = repeats
        self.gamma = gamma
        self.rng = np.random.default_rng(seed)
        self.as_played = NStep(1, gamma)
        self.episodes: list[list[Step]] = [[] for _ in range(num_envs)]

    def write(self, steps: Steps, outcome: Outcome) -> list[Transitions]:
        obs, action, next_obs = map(on_host, (steps.obs, steps.action, steps.next_obs))
        new: list[list[Step]] = [[] for _ in self.episodes]
        for i in steps.valid.nonzero()[0].tolist():
            step = Step(
                obs=obs[i],
                action=action[i],
                reward=float(steps.reward[i]),
                next_obs=next_obs[i],
                terminated=bool(steps.terminated[i]),
                info=outcome.infos.of(i),
                success=outcome.success[i],
            )
            new[i].append(step)
        due = [
            i
            for i, episode in enumerate(self.episodes)
            if outcome.done[i] or len(episode) + 1 == self.LONGEST
        ]
        # Relabelling runs the user's code, which may fail, so the episodes change only after it.
        relabelled = self._relabel([self.episodes[i] + new[i] for i in due])
        for episode, more in zip(self.episodes, new, strict=True):
            episode += more
        for i in due:
            self.episodes[i] = []
        return self.as_played.write(steps, outcome) + relabelled

    def cut(self, environments: np.ndarray) -> list[Transitions]:
        relabelled = self._relabel([self.episodes[i] for i in environments])
        for i in environments:
            self.episodes[i] = []
        return relabelled

    def _relabel(self, episodes: list[list[Step]]) -> list[Transitions]:
        episodes = [episode for episode in episodes if episode]
        if not episodes:
            return []
        for episode in episodes:
            self.goals.check(episode)
        rng = copy.deepcopy(self.rng)  # The generator advances only if the user's code succeeds.
        relabelled = self.goals.aside(lambda: [self._with_later_goals(e, rng) for e in episodes])
        self.rng = rng
        return relabelled

    def _with_later_goals(self, episode: list[Step], rng: np.random.Generator) -> Transitions:
        rows = []
        for t, step in enumerate(episode):
            for future in rng.integers(t, len(episode), self.repeats):
                achieved = episode[future].next_obs
                obs = self.goals.aim(step.obs, at=achieved)
                next_obs = self.goals.aim(step.next_obs, at=achieved)
                reward, terminated = self.goals.outcome(next_obs, step)
                rows.append((obs, step.action, reward, next_obs, 0.0 if terminated else self.gamma))
        obs, action, rewards, next_obs, discount = map(np.array, zip(*rows, strict=True))
        return Transitions(
            obs=obs, action=action, reward=rewards, next_obs=next_obs, discount=discount
        )

    def state_dict(self) -> dict[str, Any]:
        return {"episodes": self.episodes, "rng": self.rng.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.episodes = [[Step(*fields) for fields in episode] for episode in state["episodes"]]
        self.rng.bit_generator.state = state["rng"]


def n_step_return(
    reward: Array, later: Iterable[tuple[Array, Array]], gamma: float
) -> tuple[Array, Array]:
    """Returns each transition's discounted sum of rewards, and the number of steps in that sum.

    `later` has a pair for each further step: its rewards, and whether each continues the step
    before. A sum stops for good at the first step that does not.
    """
    length: Any = 1
    goes_on: Any = True
    for k, (later_reward, follows) in enumerate(later, start=1):
        goes_on = goes_on & follows
        reward = reward + goes_on * gamma**k * later_reward
        length = length + goes_on
    return reward, length


def _follows(before: Steps, steps: Steps) -> np.ndarray:
    """Returns whether each environment's step continues the episode of its step before."""
    if not len(before.ended):
        return steps.valid
    follows = steps.valid.copy()
    follows[before.ended] = False
    return follows

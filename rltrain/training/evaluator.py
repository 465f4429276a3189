"""A run's evaluations: the same episodes each time, and how far Q is from their returns."""

from collections.abc import Callable, Iterator
from itertools import count, islice

import numpy as np

from rltrain.config.schema import Eval
from rltrain.controllers.policy import Policy
from rltrain.evaluation.rollout import Episode, Limit, rollout
from rltrain.plants.base import Plant

Value = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Evaluator:
    def __init__(self, plant: Plant, settings: Eval, value: Value | None, gamma: float) -> None:
        self.plant, self.settings, self.value, self.gamma = plant, settings, value, gamma
        self.limit = Limit(plant, settings.max_steps)

    def episodes(self, policy: Policy) -> Iterator[Episode]:
        """Those that fail give way to those of later seeds."""
        played = rollout(self.plant, policy, count(self.settings.seed, self.plant.size), self.limit)
        return islice(filter(None, played), self.settings.episodes)

    def bias(self, policy: Policy, episode: Episode) -> float:
        assert self.value
        actions = policy.actions.unscale(episode.actions)
        inputs = policy.history.inputs_of(episode.observations, actions)
        q = self.value(inputs, np.concatenate([actions, policy.outputs(inputs[-1:])]))
        return q_bias(q, episode.rewards.tolist(), episode.terminated, self.gamma)


def q_bias(q: np.ndarray, rewards: list[float], terminated: bool, gamma: float) -> float:
    """The mean of Q minus the discounted return. `q` has an extra entry for the last state.

    What would have followed a time limit is unknown. Q stands in for it, and only the first half
    of the episode, where that guess counts least, is used.
    """
    returns = [0.0 if terminated else float(q[-1])]
    for reward in reversed(rewards):
        returns.append(reward + gamma * returns[-1])
    used = len(rewards) if terminated else (len(rewards) + 1) // 2
    return float(np.mean(q[:used] - np.array(returns[::-1][:used])))

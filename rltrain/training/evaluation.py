"""What a run has achieved: its evaluations, and its latest and best policies.

A run's evaluations: the same episodes each time, and how far Q is from their returns.
"""

import copy
from collections.abc import Callable, Iterator
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np

from rltrain.config.schema import Eval
from rltrain.envs.base import Environments
from rltrain.evaluation.rollout import Episode, Limit, rollout
from rltrain.policy.policy import Policy
from rltrain.runs import evaluations, tensor_file
from rltrain.runs.evaluations import Evaluation
from rltrain.runs.folder import RunFolder
from rltrain.support.files import make_folder

Value = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Evaluator:
    def __init__(
        self, plant: Environments, settings: Eval, value: Value | None, gamma: float
    ) -> None:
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


class Results:
    def __init__(self, folder: RunFolder, keeps_all: bool) -> None:
        """`keeps_all` is whether the policy of every evaluation gets a file."""
        self.folder, self.keeps_all = folder, keeps_all
        self.last_returns: dict[int, float] = {}  # by seed
        self.action_gap: float | None = None  # from a log's actions, where there is no score
        self.rows: list[Evaluation] = []
        self.seconds: list[float] = []  # apart from the rows, which a resume reproduces exactly
        self.policies: dict[str, tensor_file.State] = {}
        self.first_comparable = 0  # the rows before it were scored on another task

    @property
    def last_return(self) -> float | None:
        return self.rows[-1].return_mean if self.rows[self.first_comparable :] else None

    @property
    def best_return(self) -> float | None:
        return max((row.return_mean for row in self.rows[self.first_comparable :]), default=None)

    def start_afresh(self, step: int) -> Path | None:
        """For a task that has changed. Returns where the earlier best policy is kept."""
        self.first_comparable, self.last_returns = len(self.rows), {}
        if "best" not in self.policies:
            return None
        self.policies[f"best-until-{step}"] = self.policies.pop("best")
        return self.folder.policy(f"best-until-{step}")

    def add(
        self, row: Evaluation, returns: dict[int, float], policy: Policy, seconds: float
    ) -> None:
        if self.best_return is None or row.return_mean > self.best_return:
            self.keep("best", policy)
        self.keep("latest", policy)
        if self.keeps_all:
            self.keep_by_step()
        self.last_returns = returns
        self.rows.append(row)
        self.seconds.append(round(seconds, 3))
        evaluations.write(self.folder.evaluations, self.rows)

    def keep(self, which: str, policy: Policy) -> None:
        self.policies[which] = policy.state_dict()
        tensor_file.save(self.folder.policy(which), "policy", self.policies[which])

    def keep_by_step(self) -> Path:
        """Gives the latest policy a file that later ones will not replace."""
        latest = self.policies["latest"]
        make_folder((file := self.folder.policy_of_step(latest["step"])).parent, "out")
        tensor_file.save(file, "policy", latest)
        return file

    def rewrite(self, reached: int) -> None:
        """Takes the files back to the loaded state, which has `reached` that step."""
        evaluations.write(self.folder.evaluations, self.rows)
        for which, policy in self.policies.items():
            tensor_file.save(self.folder.policy(which), "policy", policy)
        if "best" not in self.policies:
            self.folder.policy("best").unlink(missing_ok=True)
        for step in self.folder.kept_steps():
            if step > reached:
                self.folder.policy_of_step(step).unlink()

    def state_dict(self) -> dict[str, Any]:
        return {
            "rows": self.rows,
            "last_returns": self.last_returns,
            "action_gap": self.action_gap,
            "seconds": self.seconds,
            "policies": self.policies,
            "first_comparable": self.first_comparable,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.action_gap = state["action_gap"]
        self.rows = [Evaluation(*row) for row in state["rows"]]
        self.seconds, self.policies = state["seconds"], copy.deepcopy(state["policies"])
        self.first_comparable, self.last_returns = state["first_comparable"], state["last_returns"]

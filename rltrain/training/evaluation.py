"""Evaluates a run's policy on the same episodes each time, and keeps the scores and policies."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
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
from rltrain.support.state import Stateful

Value = Callable[[np.ndarray, np.ndarray], np.ndarray]  # This gives Q for inputs and actions.


@dataclass
class Evaluator:
    """Plays the evaluation's episodes, and compares the critic with their returns."""

    envs: Environments
    settings: Eval
    value: Value | None
    gamma: float
    speed: float | None = None  # The last evaluation made this many steps a second.

    def __post_init__(self) -> None:
        self.limit = Limit(self.envs, self.settings.max_steps)

    def episodes(self, policy: Policy, plays_all: bool) -> Iterator[Episode]:
        """Yields `eval.episodes` episodes, or as few as `eval.interim_steps` allows.

        An episode that fails is replaced by one of a later seed.
        """
        seeds = count(self.settings.seed, self.envs.size)
        played = filter(None, rollout(self.envs, policy, seeds, self.limit))
        start = time.perf_counter()
        steps = 0
        for number, episode in enumerate(islice(played, self.settings.episodes), start=1):
            yield episode
            steps += len(episode.rewards)
            is_enough = number >= self.settings.interim_episodes(steps / number)
            # A vector environment has played the rest of its round already.
            if is_enough and not plays_all and number % self.envs.size == 0:
                break
        self.speed = steps / (time.perf_counter() - start)

    def bias(self, policy: Policy, episode: Episode) -> float:
        """Returns by how much the critic overestimates this episode's returns."""
        assert self.value
        actions = policy.actions.unscale(episode.actions)
        inputs = policy.history.inputs_of(episode.observations, actions)
        action_at_end = policy.outputs(inputs[-1:])
        q = self.value(inputs, np.concatenate([actions, action_at_end]))
        return q_bias(q, episode.rewards.tolist(), episode.terminated, self.gamma)


def q_bias(q: np.ndarray, rewards: list[float], terminated: bool, gamma: float) -> float:
    """Returns the mean of Q minus the discounted return. `q` has an entry for the last state too.

    What would have followed a time limit is unknown. Q stands in for it, and only the first half
    of the episode, where that guess counts least, is used.
    """
    returns = [0.0 if terminated else float(q[-1])]
    for reward in reversed(rewards):
        returns.append(reward + gamma * returns[-1])
    returns.reverse()
    used = len(rewards) if terminated else (len(rewards) + 1) // 2
    return float(np.mean(q[:used] - np.array(returns[:used])))


class Results(Stateful):
    """The rows of eval.csv, and the latest and best policies. It keeps their files up to date."""

    SAVED = ("rows", "last_returns", "action_gap", "seconds", "policies", "first_comparable")

    def __init__(self, folder: RunFolder, keeps_all: bool) -> None:
        """With `keeps_all`, the policy of every evaluation gets a file."""
        self.folder = folder
        self.keeps_all = keeps_all
        self.rows: list[Evaluation] = []
        self.seconds: list[float] = []  # The rows hold no time, so a resume reproduces them.
        self.first_comparable = 0  # Earlier rows were scored before the environment changed.
        self.last_returns: dict[int, float] = {}  # Each seed has its episode's return.
        self.action_gap: float | None = None  # A run on a log alone has this in place of a score.
        self.policies: dict[str, tensor_file.State] = {}

    @property
    def last_return(self) -> float | None:
        return self.rows[-1].return_mean if self.rows[self.first_comparable :] else None

    @property
    def best_return(self) -> float | None:
        return max((row.return_mean for row in self.rows[self.first_comparable :]), default=None)

    def add(
        self, row: Evaluation, returns: dict[int, float], policy: Policy, seconds: float
    ) -> None:
        """Records an evaluation, and keeps the policy that was evaluated."""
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

    def keep_by_step(self) -> None:
        """Gives the latest policy a file that later policies will not replace."""
        latest = self.policies["latest"]
        file = self.folder.policy_of_step(latest["step"])
        make_folder(file.parent, "out")
        tensor_file.save(file, "policy", latest)

    def start_afresh(self, step: int) -> Path | None:
        """Stops comparing with the scores so far. Returns where their best policy is kept."""
        self.first_comparable = len(self.rows)
        self.last_returns = {}
        if "best" not in self.policies:
            return None
        name = f"best-until-{step}"
        self.policies[name] = self.policies.pop("best")
        return self.folder.policy(name)

    def rewrite(self, step: int) -> None:
        """Takes the files back to the loaded state, which is that of this step."""
        evaluations.write(self.folder.evaluations, self.rows)
        for which, policy in self.policies.items():
            tensor_file.save(self.folder.policy(which), "policy", policy)
        if "best" not in self.policies:
            self.folder.policy("best").unlink(missing_ok=True)
        for kept in self.folder.kept_steps():
            if kept > step:
                self.folder.policy_of_step(kept).unlink()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.rows = [Evaluation(*row) for row in state["rows"]]

"""A goal environment's goals and reward function, on flat observations."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from rltrain.envs.simulator import Simulator
from rltrain.envs.wrappers import as_reward
from rltrain.support.errors import BadInput

Report = Callable[[str, str], None]  # it takes the kind of fault, and a message
KEYS = ("achieved_goal", "desired_goal")
ENOUGH_RELABELLED = 500  # rows, of which some should have got another reward
FLUKES = 2  # episodes in which rounding may have put a step on the other side of a goal's edge
DISAGREES = (
    "compute_reward() gives {:g} for a step that was rewarded {:g}, so relabelled and real rewards "
    "disagree. Make step() use compute_reward(), and remove wrappers that change the reward."
)
IGNORES_GOAL = (
    "compute_reward() ignores the goal that it is given: no relabelled step has got another reward "
    "than the real one. Make it use its second argument, and not a goal in info or in self."
)
ENDS_AT_GOAL = (
    "Episodes end at the goal, but relabelled ones cannot, which distorts their values. Give the "
    "environment or a wrapper the method compute_terminated(achieved, desired, info)."
)


class Step(NamedTuple):
    """Of one copy. Its observations may be followed by their history."""

    obs: np.ndarray
    action: np.ndarray
    reward: float
    next_obs: np.ndarray
    terminated: bool
    info: dict[str, Any]
    success: bool | None


def has_goals(simulator: Simulator) -> bool:
    space = simulator.observation_space
    return isinstance(space, gym.spaces.Dict) and all(key in space.spaces for key in KEYS)


class Goals:
    def __init__(
        self,
        simulator: Simulator,
        changes_of: Callable[[slice], list[slice]],
        warn: Report,
        refuse: Report,
    ) -> None:
        """`changes_of` says where the history holds the changes of an observation's entries."""
        compute_reward = simulator.method("compute_reward")
        if has_goals(simulator) and isinstance(simulator.env.unwrapped, gym.vector.AsyncVectorEnv):
            raise BadInput(
                "replay=her cannot reach compute_reward() inside an AsyncVectorEnv. Give the "
                "single environment, with env.num_envs and env.subprocess=true."
            )
        if not (has_goals(simulator) and compute_reward):
            raise BadInput(
                "replay=her needs a goal environment: a Dict observation with achieved_goal and "
                "desired_goal, and compute_reward(achieved, desired, info). Use replay=uniform."
            )
        parts = {part.path: part for part in simulator.observations.parts}
        achieved, desired = (parts.get((key,)) for key in KEYS)
        arrays = gym.spaces.Box | gym.spaces.MultiBinary
        if not (
            achieved
            and desired
            and isinstance(achieved.space, arrays)
            and isinstance(desired.space, arrays)
            and achieved.space.shape == desired.space.shape
        ):
            raise BadInput(
                "replay=her needs achieved_goal and desired_goal to be Box or MultiBinary spaces "
                "of one shape. Convert them with env.wrappers."
            )
        self.achieved, self.desired, self.space = achieved.place, desired.place, achieved.space
        self.goal_changes = changes_of(self.desired)
        self.compute_reward = compute_reward
        self.compute_terminated = simulator.method("compute_terminated")
        self.aside = (
            simulator.unchanged_by
        )  # compute_terminated may draw a new goal, as AntMaze's does
        self.warn, self.refuse = warn, refuse
        self.checked_episodes, self.disagreements, self.unmoved_rewards = 0, 0, 0.0

    def aim(self, obs: np.ndarray, at: np.ndarray) -> np.ndarray:
        """`obs` with the goal that was achieved in `at`."""
        aimed = obs.copy()
        aimed[self.desired] = at[self.achieved]
        for change in self.goal_changes:  # the new goal has stood still all along
            aimed[change] = 0
        return aimed

    def outcome(self, next_obs: np.ndarray, step: Step) -> tuple[float, bool]:
        """The reward and termination that `step` would have had with the goal in `next_obs`."""
        reward = self._reward(next_obs, step)
        self.unmoved_rewards += 1 if _same(reward, step.reward) else -math.inf
        if self.compute_terminated:
            try:
                return reward, bool(np.any(self._call(self.compute_terminated, next_obs, step)))
            except NotImplementedError:  # left abstract by the environment
                self.compute_terminated = None
        return reward, step.terminated

    def _reward(self, next_obs: np.ndarray, step: Step) -> float:
        return as_reward(self._call(self.compute_reward, next_obs, step), "compute_reward()")

    def check(self, episode: Sequence[Step]) -> None:
        """Looks for what would make relabelled steps wrong or useless."""
        if episode:
            self.aside(lambda: self._check(episode))

    def _check(self, episode: Sequence[Step]) -> None:
        first, last = episode[0], episode[-1]
        self.checked_episodes += 1
        for step in (first, max(episode, key=lambda step: step.reward)):
            has_new_goal = (step.obs[self.desired] != step.next_obs[self.desired]).any()
            reward = self._reward(step.next_obs, step)
            if not (has_new_goal or _same(reward, step.reward)):
                self.disagreements += 1
                if self.checked_episodes == 1 or self.disagreements > FLUKES:
                    self.refuse("her reward", DISAGREES.format(reward, step.reward))
                break
        if self.unmoved_rewards >= ENOUGH_RELABELLED:
            self.refuse("her goal", IGNORES_GOAL)
        if last.terminated and not self.compute_terminated:
            on_goal = self._reward(self.aim(last.next_obs, at=last.next_obs), last)
            if last.success or (_same(on_goal, last.reward) and not _same(on_goal, first.reward)):
                self.warn("her ending", ENDS_AT_GOAL)

    def _call(self, function: Callable[..., Any], obs: np.ndarray, step: Step) -> Any:
        """One goal at a time: on a batch, a function written for one can be silently wrong."""
        achieved, desired = (
            obs[place].astype(self.space.dtype).reshape(self.space.shape)
            for place in (self.achieved, self.desired)
        )
        info = _Info(step.info)
        try:
            result = function(achieved, desired, info)
            if np.size(result) == 1:
                return result
        except (BadInput, NotImplementedError):
            raise
        except Exception:  # written for batches only; if not, both tracebacks are shown
            return function(achieved[None], desired[None], np.array([info], object))
        return function(achieved[None], desired[None], np.array([info], object))


def _same(reward: float, other: float) -> bool:
    return math.isclose(reward, other, rel_tol=1e-3, abs_tol=1e-4)


class _Info(dict):
    def __missing__(self, key: Any) -> Any:
        if not isinstance(key, str):
            raise KeyError(key)  # taken for a batch of infos
        raise BadInput(
            f"compute_reward() reads info[{key!r}], which replay=her cannot pass. It keeps the "
            "numbers, text, arrays, lists and dicts in the step's info: make it one of those."
        )

"""The goals of hindsight experience replay (HER), for the `Hindsight` writer in n_step.py.

`Goals` swaps the goal in a flat observation, asks the environment for the reward that the new goal
would have earned, and checks that the environment's answers can be trusted.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from rltrain.envs.simulator import Simulator
from rltrain.envs.wrappers import as_reward
from rltrain.support.errors import BadInput

Report = Callable[[str, str], None]  # A report takes the kind of fault, and a message.

KEYS = ("achieved_goal", "desired_goal")
# compute_reward() is refused if none of this many relabelled steps gets another reward. A smaller
# number would refuse sooner, but might refuse a sound environment by chance.
ENOUGH_RELABELLED = 500
# Rewards may disagree in this many episodes, since rounding can move a step over a goal's edge.
FLUKES = 2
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
    """One step of one environment. Its observations may be followed by their history.

    Checkpoints hold these fields by position, so their order is a stored format.
    """

    obs: np.ndarray
    action: np.ndarray
    reward: float
    next_obs: np.ndarray
    terminated: bool
    info: dict[str, Any]
    success: bool | None


class Goals:
    """A goal environment's goals and its reward function, on flat observations."""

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
        achieved = parts.get(("achieved_goal",))
        desired = parts.get(("desired_goal",))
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
        self.achieved = achieved.place
        self.desired = desired.place
        self.space = achieved.space
        self.goal_changes = changes_of(self.desired)
        self.compute_reward = compute_reward
        self.compute_terminated = simulator.method("compute_terminated")
        # The environment's methods are called through `aside`, which leaves it unchanged, because
        # compute_terminated() may draw a new goal, as AntMaze's does.
        self.aside = simulator.unchanged_by
        self.warn = warn
        self.refuse = refuse
        self.checked_episodes = 0
        self.disagreements = 0
        self.relabelled_steps = 0
        self.has_changed_a_reward = False

    def aim(self, obs: np.ndarray, at: np.ndarray) -> np.ndarray:
        """Returns `obs` with the goal that was achieved in `at` as its desired goal."""
        aimed = obs.copy()
        aimed[self.desired] = at[self.achieved]
        for change in self.goal_changes:  # The new goal has been the same all along.
            aimed[change] = 0
        return aimed

    def outcome(self, next_obs: np.ndarray, step: Step) -> tuple[float, bool]:
        """Returns the reward and termination that `step` would have with `next_obs`'s goal."""
        reward = self._reward(next_obs, step)
        self.relabelled_steps += 1
        self.has_changed_a_reward |= not _same(reward, step.reward)
        if self.compute_terminated:
            try:
                return reward, bool(np.any(self._call(self.compute_terminated, next_obs, step)))
            except NotImplementedError:  # The environment has left the method abstract.
                self.compute_terminated = None
        return reward, step.terminated

    def _reward(self, next_obs: np.ndarray, step: Step) -> float:
        return as_reward(self._call(self.compute_reward, next_obs, step), "compute_reward()")

    def check(self, episode: Sequence[Step]) -> None:
        """Reports the faults that would make relabelled steps wrong or useless."""
        self.aside(lambda: self._check(episode))

    def _check(self, episode: Sequence[Step]) -> None:
        first = episode[0]
        last = episode[-1]
        self.checked_episodes += 1
        for step in (first, max(episode, key=lambda step: step.reward)):
            has_new_goal = (step.obs[self.desired] != step.next_obs[self.desired]).any()
            reward = self._reward(step.next_obs, step)
            if not (has_new_goal or _same(reward, step.reward)):
                self.disagreements += 1
                if self.checked_episodes == 1 or self.disagreements > FLUKES:
                    self.refuse("her reward", DISAGREES.format(reward, step.reward))
                break
        if self.relabelled_steps >= ENOUGH_RELABELLED and not self.has_changed_a_reward:
            self.refuse("her goal", IGNORES_GOAL)
        if last.terminated and not self.compute_terminated:
            on_goal = self._reward(self.aim(last.next_obs, at=last.next_obs), last)
            if last.success or (_same(on_goal, last.reward) and not _same(on_goal, first.reward)):
                self.warn("her ending", ENDS_AT_GOAL)

    def _call(self, function: Callable[..., Any], obs: np.ndarray, step: Step) -> Any:
        """Calls the environment's function on a single goal.

        A function that was written for one goal can be silently wrong on a batch of them. A
        function that was written for batches fails on one goal, and then gets a batch of one.
        """
        achieved = obs[self.achieved].astype(self.space.dtype).reshape(self.space.shape)
        desired = obs[self.desired].astype(self.space.dtype).reshape(self.space.shape)
        info = _Info(step.info)
        try:
            result = function(achieved, desired, info)
            if np.size(result) == 1:
                return result
        except (BadInput, NotImplementedError):
            raise
        except Exception:  # If the batch fails too, the user sees both tracebacks.
            return function(achieved[None], desired[None], np.array([info], object))
        return function(achieved[None], desired[None], np.array([info], object))


def has_goals(simulator: Simulator) -> bool:
    """Returns whether the observation is a Dict with an achieved goal and a desired goal."""
    space = simulator.observation_space
    return isinstance(space, gym.spaces.Dict) and all(key in space.spaces for key in KEYS)


def _same(reward: float, other: float) -> bool:
    return math.isclose(reward, other, rel_tol=1e-3, abs_tol=1e-4)


class _Info(dict):
    """A step's info, which explains why an entry is missing."""

    def __missing__(self, key: Any) -> Any:
        if not isinstance(key, str):
            raise KeyError(key)  # The function has taken this info for a batch of infos.
        raise BadInput(
            f"compute_reward() reads info[{key!r}], which replay=her cannot pass. It keeps the "
            "numbers, text, arrays, lists and dicts in the step's info: make it one of those."
        )

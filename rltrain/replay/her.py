"""The goals of hindsight experience replay (HER), for the `Hindsight` writer in n_step.py.

`Goals` swaps the goal in a flat observation, asks the environment for the reward that the new goal
would have earned, and checks that the environment's answers can be trusted.

A relabelled step terminates if its new goal ends the episode, or if the real step ended for another
reason than its goal. An environment without compute_terminated() shows what a goal does when a real
episode first ends on one. A sparse reward then tells which other goals have been reached.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import gymnasium as gym
import numpy as np

from rltrain.envs.simulator import Simulator
from rltrain.envs.wrappers import as_reward
from rltrain.support.errors import BadInput

KEYS = ("achieved_goal", "desired_goal")
# compute_reward() is refused if none of this many relabelled steps gets another reward. A smaller
# number would refuse sooner, but might refuse a sound environment by chance.
ENOUGH_RELABELLED = 500
# Rewards may disagree in this many episodes, since rounding can move a step over a goal's edge.
FLUKES = 2
# If the first so many terminations all come nearest to the goal, they are no chance failures.
ENDS_NEAR_GOAL = 8
ENDING = "her ending"  # The run notes this once an episode has ended on reaching its goal.
DISAGREES = (
    "compute_reward() gives {:g} for a step that was rewarded {:g}, so relabelled and real rewards "
    "disagree. Make step() use compute_reward(), and remove wrappers that change the reward."
)
IGNORES_GOAL = (
    "compute_reward() ignores the goal that it is given: every relabelled transition has got the "
    "same reward as the real one. Make it use its second argument, and not a goal in info or in "
    "self."
)
UNKNOWN_ENDS = (
    "Episodes end at the goal, but the reward does not show when, so relabelled transitions would "
    "get wrong values. Give the environment the method compute_terminated(achieved, desired, "
    "info), or use replay=uniform."
)


class Faults(Protocol):
    """The run's record of its environment's faults, by kind. It lasts through a resume."""

    def note(self, kind: str) -> None: ...
    def has(self, kind: str) -> bool: ...
    def refuse(self, kind: str, message: str) -> None: ...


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
        faults: Faults,
        terminate_at: Callable[[float], None],
    ) -> None:
        """`changes_of` says where the history holds the changes of an observation's entries.

        `terminate_at` turns the transitions in replay that have a given reward into terminations.
        """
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
        self.faults = faults
        self.terminate_at = terminate_at
        self.ends_near_goal: list[bool] = []  # Each of the first terminations has an entry.
        self.stays_at_goal = 0  # This many episodes have gone on after reaching their goal.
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
        if step.terminated and not self._ends_at_goal(step.next_obs, step, step.reward):
            return reward, True
        return reward, self._ends_at_goal(next_obs, step, reward)

    def _ends_at_goal(self, next_obs: np.ndarray, step: Step, reward: float) -> bool:
        """Returns whether `next_obs`'s goal, which earns this reward, would end the episode."""
        if self.faults.has(ENDING):
            is_as_real = _same(reward, step.reward) and not step.terminated
            return not is_as_real and _same(reward, self._goal_reward(step))
        if self.compute_terminated:
            try:
                return bool(np.any(self._call(self.compute_terminated, next_obs, step)))
            except NotImplementedError:  # The environment has left the method abstract.
                self.compute_terminated = None
        return False

    def _goal_reward(self, step: Step) -> float:
        """Returns what the step would have earned by landing exactly on its goal."""
        return self._reward(self.aim(step.next_obs, at=step.next_obs), step)

    def _reward(self, next_obs: np.ndarray, step: Step) -> float:
        return as_reward(self._call(self.compute_reward, next_obs, step), "compute_reward()")

    def check(self, episode: Sequence[Step]) -> None:
        """Reports the faults that would make relabelled steps wrong or useless."""
        self.aside(lambda: self._check(episode))

    def _check(self, episode: Sequence[Step]) -> None:
        first = episode[0]
        self.checked_episodes += 1
        for step in (first, max(episode, key=lambda step: step.reward)):
            has_new_goal = (step.obs[self.desired] != step.next_obs[self.desired]).any()
            reward = self._reward(step.next_obs, step)
            if not (has_new_goal or _same(reward, step.reward)):
                self.disagreements += 1
                if self.checked_episodes == 1 or self.disagreements > FLUKES:
                    self.faults.refuse("her reward", DISAGREES.format(reward, step.reward))
                break
        if self.relabelled_steps >= ENOUGH_RELABELLED and not self.has_changed_a_reward:
            self.faults.refuse("her goal", IGNORES_GOAL)
        self._check_ending(episode)

    def _check_ending(self, episode: Sequence[Step]) -> None:
        """Learns whether reaching a goal ends an episode, unless compute_terminated() says so."""
        *earlier, last = episode
        best = max(earlier, key=lambda step: step.reward, default=None)
        if best and (best.success or _same(best.reward, self._goal_reward(best))):
            self.stays_at_goal += 1
        if not last.terminated or self._ends_at_goal(last.next_obs, last, last.reward):
            return
        goal_reward = self._goal_reward(last)
        # A failure may have one reward whatever the goal is.
        from_afar = self._reward(self.aim(last.next_obs, at=episode[0].obs), last)
        is_on_goal = _same(goal_reward, last.reward) and not _same(goal_reward, from_afar)
        if is_on_goal and not self.stays_at_goal:
            self.faults.note(ENDING)
            self.terminate_at(goal_reward)  # Goals were relabelled before this was known.
            return
        if best and len(self.ends_near_goal) < ENDS_NEAR_GOAL:
            self.ends_near_goal.append(is_on_goal or last.reward > best.reward)
        is_first_success = last.success and not self.stays_at_goal
        if is_first_success or sum(self.ends_near_goal) == ENDS_NEAR_GOAL:
            self.faults.refuse(ENDING, UNKNOWN_ENDS)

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
            f"compute_reward() reads info[{key!r}], which replay=her cannot pass. HER keeps only "
            "the numbers, text, arrays, lists and dicts in the step's info, so give the entry one "
            "of those types."
        )

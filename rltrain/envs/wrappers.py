"""The wrappers that rltrain puts around an environment, and its checks of what one returns."""

import math
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np

from rltrain.envs.info import before_self_reset
from rltrain.policy.pictures import shrunk
from rltrain.support.arrays import on_host
from rltrain.support.errors import BadInput, RunFailed

FLOAT32_MAX = float(np.finfo(np.float32).max)  # The replay buffer stores rewards as float32.
NEW_RESET = "Define reset(self, *, seed=None, options=None) and return (observation, info)."


class ApiCheck(gym.Wrapper):
    """Explains the results of the old Gym API, which would fail obscurely further out."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        try:
            return check_reset(self.env.reset(seed=seed, options=options))
        except TypeError as error:
            if "reset() got an unexpected keyword" not in str(error):
                raise
            raise BadInput(f"{error}: this is the old Gym API. {NEW_RESET}") from None

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = check_step(self.env.step(action))
        if info and (terminated or truncated):  # Outer wrappers must see the true last step.
            obs, info = before_self_reset(obs, info)
        return obs, reward, terminated, truncated, info


def check_reset(result: Any) -> Any:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise BadInput(f"reset() returned no info dict, as in the old Gym API. {NEW_RESET}")
    return result


def check_step(result: Any) -> Any:
    count = len(result) if isinstance(result, tuple | list) else 1
    if count != 5:
        raise BadInput(
            f"step() returned {count} values; the old Gym API had 4, Gymnasium has 5. Return "
            "(observation, reward, terminated, truncated, info), where terminated means the "
            "task ended and truncated means that time ran out."
        )
    return result


def as_reward(value: Any, name: str = "the reward") -> float:
    """Returns one finite number that fits a float32, or raises with the remedy."""
    try:
        reward = float(value if isinstance(value, float) else np.asarray(value).item())
    except (TypeError, ValueError):
        raise BadInput(f"{name} is {value!r}. Return one number.") from None
    if not math.isfinite(reward):
        raise RunFailed(f"{name} is {reward}. Make the environment return finite rewards.")
    if abs(reward) > FLOAT32_MAX:
        raise RunFailed(
            f"{name} is {reward:g}, too large for a float32. If the simulation has diverged, end "
            "the episode sooner; otherwise limit the reward."
        )
    return reward


class ActionRepeat(gym.Wrapper):
    """Repeats each action for several steps, or until the episode ends, and sums their rewards."""

    def __init__(self, env: gym.Env, times: int) -> None:
        super().__init__(env)
        self.times = times

    def step(self, action: Any) -> Any:
        total = 0.0
        for _ in range(self.times):
            obs, reward, terminated, truncated, info = self.env.step(deepcopy(action))
            total += as_reward(reward)
            if terminated or truncated:
                break
        return obs, total, terminated, truncated, info


class Tap(gym.Wrapper):
    """Lies inside the user's wrappers, and notes each action and observation that passes."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.passed: list[tuple[Any, Any]] = []

    def step(self, action: Any) -> Any:
        sent = _frozen(action)
        result = self.env.step(action)
        self.passed.append((sent, _frozen(result[0])))
        return result


class ChangeWatch(gym.Wrapper):
    """Lies outside the user's wrappers, and notices if they change an action or an observation."""

    def __init__(self, env: gym.Env, inside: Tap) -> None:
        super().__init__(env)
        self.inside = inside
        self.has_seen_a_change = (
            env.observation_space != inside.observation_space
            or env.action_space != inside.action_space
        )

    def step(self, action: Any) -> Any:
        self.inside.passed.clear()
        sent = _frozen(action)
        result = self.env.step(action)
        self.has_seen_a_change |= self.inside.passed != [(sent, _frozen(result[0]))]
        return result


def _frozen(value: Any) -> Any:
    """Returns a copy that can be compared with ==, and is quick to make."""
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if isinstance(value, Mapping):
        return {key: _frozen(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_frozen(part) for part in value]
    return on_host(value).tobytes()


class Rendered(gym.ObservationWrapper):
    """Replaces the observation with a square picture of what the environment renders."""

    def __init__(self, env: gym.Env, size: int) -> None:
        super().__init__(env)
        self.size = size
        self.observation_space = gym.spaces.Box(0, 255, (size, size, 3), np.uint8)

    def observation(self, observation: Any) -> np.ndarray:
        try:
            picture: Any = self.env.render()
        except NotImplementedError:
            picture = None  # `shrunk` refuses this, and explains what render() must give.
        return shrunk(picture, self.size)

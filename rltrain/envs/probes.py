"""Tries a few resets and steps to find what would silently spoil training or scores."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np
from gymnasium.wrappers import NormalizeObservation, NormalizeReward

from rltrain.envs.environment import Environment
from rltrain.envs.failures import Failures
from rltrain.envs.workers import Remote

SEED, STEPS = 1, 3
UNREPEATABLE = (
    "The environment gives other observations for the same reset seed and actions, so scores will "
    "not repeat and a resume will not be exact. That is as it must be for a real machine. In a "
    "simulator, make reset() call super().reset(seed=seed), draw from self.np_random, and keep "
    "nothing from the episode before."
)
DRIFTING_REWARD = (
    "The rewards differ for the same reset seed and actions. If they depend on earlier episodes, "
    "the scores are not the task's: use hparams.reward_scale=auto in place of a wrapper that "
    "scales them, or move that to env.train_wrappers."
)
NORMALIZED_REWARD = (
    "NormalizeReward would make each score depend on the episodes before it. Remove it and set "
    "hparams.reward_scale=auto, or move it to env.train_wrappers."
)
NORMALIZED = (
    "NormalizeObservation keeps statistics that evaluation, resuming and the saved policy do not "
    "share. Remove it and set network.normalize_obs=true."
)
SHARED = (
    "The environment's instances drive one simulator, so they disturb each other's episodes. Give "
    "each its own, or set env.subprocess=true, or keep env.num_envs=1 and set eval.episodes=0."
)


def wrapper_fault(env: Environment) -> str | None:
    """A wrapper that would spoil the policy, or the scores if `env` is one that is scored."""
    wrappers = list(env.wrappers())
    if any(isinstance(wrapper, NormalizeObservation) for wrapper in wrappers):
        return NORMALIZED
    if env.is_scored and any(isinstance(wrapper, NormalizeReward) for wrapper in wrappers):
        return NORMALIZED_REWARD
    return None


def resets_repeat(env: Environment | Remote) -> bool:
    with suppress(Exception):  # the run will meet the same failure, and report it properly
        return not _differ(env.reset(SEED), env.reset(SEED))
    return True


def fault_in_play(
    env: Environment | Remote, action_size: int, other: Environment | None
) -> str | None:
    """It makes a few steps. `other` is a second instance, which is only ever reset."""
    play = partial(_play, env, action_size)
    with suppress(Exception):
        (obs, rewards), (obs_again, rewards_again) = play(), play()
        if _differ(obs, obs_again):
            return UNREPEATABLE
        if _differ(rewards, rewards_again):
            return DRIFTING_REWARD
        if other and _differ(obs, play(lambda: other.reset(SEED + 1))[0]):
            return SHARED
    return None


def changed_bounds(env: Environment) -> str | None:
    if env.env.action_space == env.action_space:
        return None
    return (
        f"The action space was {env.action_space} when the environment was made, and is now "
        f"{env.env.action_space}. Actions need fixed bounds: set the widest in __init__, and "
        "limit the action in step()."
    )


def _play(
    env: Environment | Remote, action_size: int, disturb: Callable[[], object] = lambda: None
) -> tuple[np.ndarray, np.ndarray]:
    observations, rewards = [env.reset(SEED)], []
    for step in range(STEPS):
        outcome = env.step(np.full(action_size, 0.25, np.float32))
        observations.append(outcome.obs)
        rewards.append(outcome.reward)
        if outcome.terminated or outcome.truncated:
            break
        if step == 0:
            disturb()
    return np.array(observations), np.array(rewards)


def _differ(a: np.ndarray, b: np.ndarray) -> bool:
    """By more than a solver's rounding."""
    return a.shape != b.shape or not np.allclose(a, b, rtol=1e-3, atol=1e-5 * np.abs(a).max())


def episode_length(
    env: Environment | Remote, action_size: int, longest: int, failures: Failures
) -> int:
    """Found by random play, for a plant that has no time limit but may end its episodes itself."""
    rng, lengths = np.random.default_rng(0), set()
    for seed in range(3):
        try:
            env.reset(seed)
            for length in range(1, longest + 1):
                outcome = env.step(rng.uniform(-1, 1, action_size).astype(np.float32))
                if outcome.truncated or length == longest:
                    return length
                if outcome.terminated:
                    lengths.add(length)
                    break
        except Exception as error:
            failures.excuse(error, 0)
    # Episodes that all terminate at one length have a horizon. Otherwise random play fails early.
    return lengths.pop() if len(lengths) == 1 else longest

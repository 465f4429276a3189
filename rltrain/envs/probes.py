"""Tries a few resets and steps to find what would silently spoil training or scores."""

from collections.abc import Callable, Iterator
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
    "not repeat and a resume will not be exact. Make reset() call super().reset(seed=seed), draw "
    "from self.np_random, and keep nothing from the episode before."
)
DRIFTING_REWARD = (
    "The rewards depend on earlier episodes, as under NormalizeReward, so the scores are not the "
    "task's. Use hparams.reward_scale=auto instead, or move the wrapper to env.train_wrappers."
)
NORMALIZED = (
    "NormalizeObservation keeps statistics that evaluation, resuming and the saved policy do not "
    "share. Remove it and set network.normalize_obs=true."
)
SHARED = (
    "The environment's instances drive one simulator, so they disturb each other's episodes. Give "
    "each its own, or set env.subprocess=true, or keep env.num_envs=1 and set eval.episodes=0."
)


def faults(
    env: Environment, other: Environment | None = None, double: Remote | None = None
) -> Iterator[tuple[str, str]]:
    """A kind of warning and its message for each fault of `env`.

    `other` is a second instance, which is only ever reset. A `double` is played in `env`'s place.
    """
    play = partial(_play, double or env, env.actions.size)
    wrappers = tuple(map(type, env.wrappers()))
    if any(issubclass(kind, NormalizeObservation) for kind in wrappers):
        yield "wrapper", NORMALIZED
        return
    with suppress(Exception):  # the run will meet the same failure, and report it properly
        (obs, rewards), (obs_again, rewards_again) = play(), play()
        if _differ(obs, obs_again):
            yield "seed", UNREPEATABLE
        elif NormalizeReward in wrappers or _differ(rewards, rewards_again):
            yield "reward", DRIFTING_REWARD
        elif other and _differ(obs, play(lambda: other.reset(SEED + 1))[0]):
            yield "shared", SHARED


def faults_of_resets(env: Environment) -> Iterator[tuple[str, str]]:
    """For the only instance, which may be a real machine and so is not moved."""
    if any(isinstance(wrapper, NormalizeObservation) for wrapper in env.wrappers()):
        yield "wrapper", NORMALIZED
        return
    with suppress(Exception):
        if _differ(env.reset(SEED), env.reset(SEED)):
            yield "seed", UNREPEATABLE


def changed_bounds(env: Environment) -> str | None:
    if env.env.action_space == env.action_space:
        return None
    return (
        f"The action space was {env.action_space} when the environment was made, and is now "
        f"{env.env.action_space}. rltrain acts within the first. Set the true one in __init__."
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

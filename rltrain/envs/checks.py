"""Tries a few resets and steps to find what would silently spoil training or scores."""

from collections.abc import Callable
from contextlib import suppress
from itertools import count

import numpy as np
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, vector

from rltrain.envs.base import Environments
from rltrain.envs.simulator import Simulator
from rltrain.support.arrays import on_host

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


def wrapper_fault(simulator: Simulator) -> str | None:
    """A wrapper that would spoil the policy, or the scores if this instance is scored."""
    wrappers = list(simulator.layers())
    if any(
        isinstance(wrapper, NormalizeObservation | vector.NormalizeObservation)
        for wrapper in wrappers
    ):
        return NORMALIZED
    kinds = NormalizeReward, vector.NormalizeReward
    if simulator.is_scored and any(isinstance(wrapper, kinds) for wrapper in wrappers):
        return NORMALIZED_REWARD
    return None


def changed_bounds(simulator: Simulator) -> str | None:
    if (present := simulator.present_action_space()) == simulator.action_space:
        return None
    return (
        f"The action space was {simulator.action_space} when the environment was made, and is now "
        f"{present}. Actions need fixed bounds: set the widest in __init__, and "
        "limit the action in step()."
    )


def resets_repeat(plant: Environments) -> bool:
    with suppress(Exception):  # the run will meet the same failure, and report it properly
        return not _differ(_reset(plant, SEED), _reset(plant, SEED))
    return True


def fault_in_play(plant: Environments, other: Environments | None) -> str | None:
    """It makes a few steps. `other` is a second instance, which is only ever reset."""
    with suppress(Exception):
        (obs, rewards), (obs_again, rewards_again) = _play(plant), _play(plant)
        if _differ(obs, obs_again):
            return UNREPEATABLE
        if _differ(rewards, rewards_again):
            return DRIFTING_REWARD
        if other and _differ(obs, _play(plant, lambda: _reset(other, SEED + 1))[0]):
            return SHARED
    return None


def episode_length(plant: Environments, longest: int) -> int:
    """Found by random play, for a plant that has no time limit but may end its episodes itself."""
    rng, lengths = np.random.default_rng(0), set()
    try:
        for seed in range(3):
            _reset(plant, seed)
            for length in range(1, longest + 1):
                actions = rng.uniform(-1, 1, (plant.size, plant.actions.size)).astype(np.float32)
                outcome = plant.step(plant.actions.scale(actions))
                if outcome.truncated[0] or length == longest:
                    return length
                if outcome.terminated[0]:
                    lengths.add(length)
                if outcome.done[0]:
                    break
    finally:
        with suppress(Exception):
            _reset(plant, 0)  # so that a machine is not left with a random action
    # Episodes that all terminate at one length have a horizon. Otherwise random play fails early.
    return lengths.pop() if len(lengths) == 1 else longest


def _reset(plant: Environments, seed: int) -> np.ndarray:
    return on_host(plant.reset(plant.all_copies, count(seed)))


def _play(
    plant: Environments, disturb: Callable[[], object] = lambda: None
) -> tuple[np.ndarray, np.ndarray]:
    observations, rewards = [_reset(plant, SEED)], []
    actions = plant.actions.scale(np.full((plant.size, plant.actions.size), 0.25, np.float32))
    for step in range(STEPS):
        outcome = plant.step(actions)
        observations.append(on_host(outcome.obs))
        rewards.append(outcome.reward)
        if outcome.done.any():
            break
        if step == 0:
            disturb()
    return np.array(observations), np.array(rewards)


def _differ(a: np.ndarray, b: np.ndarray) -> bool:
    """By more than a solver's rounding."""
    return a.shape != b.shape or not np.allclose(a, b, rtol=1e-3, atol=1e-5 * np.abs(a).max())

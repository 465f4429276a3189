"""Tries a few resets and steps, to find what would silently spoil training or scores.

A check returns a message for the user, or None. The checks ignore an environment's exceptions,
because the run will meet the same ones and report them with their step.
"""

from contextlib import suppress
from itertools import count

import numpy as np
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, vector

from rltrain.envs.base import Environments
from rltrain.envs.simulator import Simulator
from rltrain.policy.actions import NEAR
from rltrain.support.arrays import on_host

SEED = 1  # Any seed would do, as long as the trials that are compared share it.
STEPS = 3  # A trial is short, because it delays every start and may move real hardware.
MOST_STEPS = 30  # A trial goes on for this long if nothing moves, as a coarse sensor may not.
RANDOM_EPISODES = 3  # This many episodes tell a fixed horizon from a chance termination.
# Rewards that do not repeat are tried this often. Noise then has a correlation of 0 ± 0.16 from one
# trial to the next, and a drift has one near 1.
REWARD_TRIALS = 40
DRIFT_CORRELATION = 0.6

UNREPEATABLE = (
    "The environment gives different observations for the same reset seed and actions, so scores "
    "will not repeat and a resume will not be exact. This is expected on a real machine, so "
    "rltrain explores gently. In a simulator, make reset() call super().reset(seed=seed), draw "
    "from self.np_random, and keep nothing from the episode before."
)
DRIFTING_REWARD = (
    "The rewards for the same reset seed and actions change from one episode to the next, so the "
    "scores could not be compared. Move the code that changes the rewards to env.train_wrappers or "
    "env.train_kwargs, or use hparams.reward_scale=auto in place of a wrapper that scales them. "
    "Draw any random rewards from self.np_random."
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
    "each instance its own simulator, or set env.subprocess=true, or keep env.num_envs=1 and set "
    "eval.episodes=0."
)


def wrapper_fault(simulator: Simulator) -> str | None:
    """Looks for a wrapper that would spoil the policy, or the scores of a scored instance."""

    def has(*kinds: type) -> bool:
        return any(isinstance(layer, kinds) for layer in simulator.layers())

    if has(NormalizeObservation, vector.NormalizeObservation):
        return NORMALIZED
    if simulator.is_scored and has(NormalizeReward, vector.NormalizeReward):
        return NORMALIZED_REWARD
    return None


def changed_bounds(simulator: Simulator) -> str | None:
    """Looks for an action space that has changed since the environment was made."""
    present = simulator.present_action_space()
    if present == simulator.action_space:
        return None
    return (
        f"The action space was {simulator.action_space} when the environment was made, and is now "
        f"{present}. Actions need fixed bounds: set the widest bounds in __init__, and limit the "
        "action in step()."
    )


def resets_repeat(envs: Environments) -> bool:
    """Returns whether two resets with one seed give the same observations."""
    with suppress(Exception):
        return not _differ(_reset(envs, SEED), _reset(envs, SEED))
    return True


def fault_in_play(envs: Environments, other: Environments | None, is_scored: bool) -> str | None:
    """Looks for steps that do not repeat, or that change when a second instance is reset."""
    with suppress(Exception):
        obs, rewards = _play(envs)
        obs_again, rewards_again = _play(envs)
        if _differ(obs, obs_again) or _moves_differ(obs, obs_again):
            return UNREPEATABLE
        if other and _differ(obs, _play(envs, other)[0]):
            return SHARED
        # A solver's rounding moves the observations too, so it is not taken for a drift.
        has_other_rewards = np.array_equal(obs, obs_again) and _differ(rewards, rewards_again)
        if is_scored and has_other_rewards and not _has_noisy_rewards(envs):
            return DRIFTING_REWARD
    return None


def _has_noisy_rewards(envs: Environments) -> bool:
    """Tells unseeded noise, which averages out, from rewards that follow earlier episodes."""
    totals = np.array([_play(envs)[1].sum() for _ in range(REWARD_TRIALS)])
    late = totals[REWARD_TRIALS // 2 :]
    if not _differ(late[1:], late[:-1]):
        return False
    deviations = totals - totals.mean()
    return bool(deviations[1:] @ deviations[:-1] < DRIFT_CORRELATION * (deviations @ deviations))


def episode_length(envs: Environments, longest: int, at_rest: bool) -> int:
    """Finds how long the episodes are, by random actions or with a machine left `at_rest`."""
    rng = np.random.default_rng(0)
    terminated_at = set()
    try:
        for seed in range(RANDOM_EPISODES):
            _reset(envs, seed)
            for length in range(1, longest + 1):
                actions = rng.uniform(-1, 1, (envs.size, envs.actions.size)).astype(np.float32)
                if at_rest:
                    actions[:] = envs.actions.at_rest()
                outcome = envs.step(envs.actions.scale(actions))
                if outcome.truncated[0] or length == longest:
                    return length
                if outcome.terminated[0]:
                    terminated_at.add(length)
                if outcome.done[0]:
                    break
    finally:
        with suppress(Exception):
            _reset(envs, 0)  # Real hardware must not be left with a random action.
    # Episodes that all terminate at one length have a horizon. Otherwise random play fails early.
    return terminated_at.pop() if len(terminated_at) == 1 else longest


def _reset(envs: Environments, seed: int) -> np.ndarray:
    return on_host(envs.reset(envs.all_copies, count(seed)))


def _play(envs: Environments, other: Environments | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Returns a trial's observations and rewards. `other` is reset after the first step."""
    observations = [_reset(envs, SEED)]
    rewards = []
    rest = envs.actions.at_rest()
    mild = np.where(rest > 0, rest - NEAR, rest + NEAR)
    actions = envs.actions.scale(np.tile(mild, (envs.size, 1)))
    for step in range(MOST_STEPS):
        outcome = envs.step(actions)
        observations.append(on_host(outcome.obs))
        rewards.append(outcome.reward)
        has_moved = not np.array_equal(observations[0], observations[-1])
        if outcome.done.any() or (has_moved and len(rewards) >= STEPS):
            break
        if other and step == 0:
            _reset(other, SEED + 1)
    return np.array(observations), np.array(rewards)


def _differ(a: np.ndarray, b: np.ndarray) -> bool:
    """Returns whether two arrays differ by more than a solver's rounding."""
    return a.shape != b.shape or not np.allclose(a, b, rtol=1e-3, atol=1e-5 * np.abs(a).max())


def _moves_differ(a: np.ndarray, b: np.ndarray) -> bool:
    """Compares two trials by how far they move, since an offset such as 300 K hides noise."""
    tolerance = 0.01 * np.ptp(a, axis=0) + 1e-6 * np.abs(a).max()
    return not np.allclose(a, b, rtol=0, atol=tolerance)

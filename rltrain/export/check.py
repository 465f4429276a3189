"""Compares an exported policy with the original over whole episodes.

The observations are made up, since export must not move a plant that may be real.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from rltrain.control.controller import TaskPolicy
from rltrain.policy.base import Readings
from rltrain.policy.normalizer import IGNORED_STD, Normalizer
from rltrain.policy.policy import Policy
from rltrain.support.errors import RunFailed

TOLERANCE = 1e-3  # of the action range
STEPS, MOST_NUMBERS = 100, 500_000  # in an episode
TASK_STEPS = 24  # few, since without a plant to answer it a controller may amplify its own rounding
# From observations as [steps, episodes, size] to actions in units, laid out likewise.
Player = Callable[[np.ndarray], np.ndarray]


def verify(policy: Policy, play: Player, episodes: int, what: str) -> float:
    """Returns the largest difference as a share of the action range, and raises if it is large."""
    compare = _errors_of_a_task if isinstance(policy, TaskPolicy) else _errors
    difference = float(np.nan_to_num(compare(policy, play, episodes), nan=np.inf).max(initial=0))
    if not difference <= TOLERANCE:
        raise RunFailed(
            f"The {what} differs from the policy by {difference:.2g} of the action range, so it "
            "was not written. If the actor is your own, remove randomness and branches on data."
        )
    return difference


def _errors_of_a_task(policy: Any, play: Player, episodes: int) -> list[np.ndarray]:
    """The readings wander about the setpoints, and fail once briefly and once for longer."""
    loop, rng = policy.law, np.random.default_rng(0)
    shares = np.cumsum(rng.normal(0, 0.002, (TASK_STEPS, episodes, loop.obs_size)), axis=0)
    shares[TASK_STEPS // 2 :, :, loop.sensors :] += 0.02
    observations = (loop.centre + loop.width * shares).astype(np.float32)
    observations[5, :, 0], observations[10:15, :, 0] = np.nan, loop.highest[0] + loop.width[0]
    errors = []
    policy.reset()
    for obs, theirs in zip(observations, play(observations), strict=True):
        ours = policy.act(Readings(obs, obs.__getitem__))
        errors.append(np.abs(theirs - ours) / policy.actions.radius / 2)
    policy.reset()
    return errors


def _errors(policy: Policy, play: Player, episodes: int) -> list[np.ndarray]:
    observations, history = _made_up(policy, episodes), policy.history
    actual = policy.actions.unscale(play(observations))
    inputs, errors = history.start(observations[0]), []
    # How far float32 actions in the plant's units can be from those that the export remembers.
    size = np.abs(policy.actions.centre) + policy.actions.radius + 1e-30
    with np.errstate(divide="ignore"):
        blur = (3e-7 * size / policy.actions.radius).astype(np.float32)
    for theirs, following in zip(actual, np.roll(observations, -1, axis=0), strict=True):
        ours = policy.outputs(inputs)
        errors.append(np.abs(theirs - ours)[:, policy.actions.radius > 0] / 2)
        # The history takes the export's action, so that rounding is not fed back and amplified.
        inputs = history.advance(inputs, np.clip(ours, theirs - blur, theirs + blur), following)
    return errors


def _made_up(policy: Policy, episodes: int) -> np.ndarray:
    """They lie, and with a history also move, about as those of training did."""
    history, size = policy.history, policy.observations.size
    steps = min(STEPS, max(MOST_NUMBERS // history.size, 5))
    noise = np.random.default_rng(0).standard_normal((steps, episodes, size), np.float32)
    if picture := policy.picture:
        levels = (noise[..., picture.start : picture.stop] / 4 + 0.5).clip(0, 1)
        noise[..., picture.start : picture.stop] = (
            picture.low + (picture.high - picture.low) * levels
        )
    if not isinstance(normalizer := policy.network.normalizer, Normalizer):
        return noise
    mean, std = normalizer.mean.numpy(), normalizer.std.numpy()
    std = np.where(std < IGNORED_STD / 2, std, np.float32(0))  # what never varied keeps its value
    if not history.length:
        return mean + std * noise
    walk = np.cumsum(noise * std[size : 2 * size], axis=0)
    return mean[:size] + std[:size] * noise[0] + walk

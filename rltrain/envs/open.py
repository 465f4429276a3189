"""Opens the environments that the settings describe, for training, for scoring or in a window.

Each function closes what it has opened if it fails. Otherwise closing its result does that.
"""

import math
import os
import sys
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from gymnasium.envs.registration import EnvSpec

from rltrain.config.schema import Env
from rltrain.envs.base import Environments, Warn
from rltrain.envs.make import source_of
from rltrain.envs.simulator import Simulator
from rltrain.envs.subprocess_env import SubprocessEnv
from rltrain.envs.sync import LocalEnv, Member, SyncEnvs
from rltrain.envs.vector import VectorEnvs
from rltrain.support.arrays import derive
from rltrain.support.errors import BadInput
from rltrain.support.memory import require

BYTES_PER_OBSERVED = 12  # A step holds each float32 of the last, the next and the kept input.
SECOND_INSTANCE = (
    "rltrain: this was a second instance of the environment. If only one can be open, "
    "set eval.episodes=0 and keep env.num_envs=1 and env.subprocess=false."
)


def open_for_training(settings: Env, seed: int, warn: Warn) -> Environments:
    """Opens `env.num_envs` environments, with the settings that apply only in training."""
    first = Simulator(
        settings, training=True, seed=derive(seed, "make", 0), num_envs=settings.num_envs
    )
    if first.is_batch:
        return _as_vector(first, warn)
    with ExitStack() as opened:
        opened.callback(first.close)
        _check_memory(first)
        # With subprocesses, the instance in this process only describes the others.
        members: list[Member] = [] if settings.subprocess else [LocalEnv(first)]
        try:
            for index in range(len(members), settings.num_envs):
                member = _another(first, seed=derive(seed, "make", index))
                members.append(opened.enter_context(closing(member)))
        except Exception as error:
            blame_second_instance(error)
            raise
        return SyncEnvs(first, members, warn, opened.pop_all().close)


def open_for_scoring(
    settings: Env, warn: Warn, spec: EnvSpec | None = None, episodes: int = 1, **extra_kwargs: Any
) -> Environments:
    """Opens the environment as it is scored, in this process.

    A vector environment gets the smallest size that plays the episodes in the fewest rounds.
    """
    rounds = math.ceil(episodes / source_of(settings).most_scored_at_once)
    num_envs = math.ceil(episodes / rounds)
    simulator = Simulator(settings, spec=spec, num_envs=num_envs, **extra_kwargs)
    if simulator.is_batch:
        return _as_vector(simulator, warn)
    return SyncEnvs(simulator, [LocalEnv(simulator)], warn, simulator.close)


def open_beside(training: Environments, warn: Warn, episodes: int) -> Environments:
    """Opens the environment that is scored during a run. `env.subprocess` gives it a process."""
    settings = training.settings
    simulator = training.simulator
    if not settings.subprocess:
        return open_for_scoring(settings, warn, simulator.spec, episodes)
    with ExitStack() as opened:
        # Training's instance can describe the scored one only if both are built alike.
        if settings.train_kwargs or settings.train_wrappers:
            simulator = Simulator(settings, spec=simulator.spec)
            opened.callback(simulator.close)
        member = SubprocessEnv(settings, training=False, seed=0, spec=simulator.spec)
        opened.callback(member.close)
        return SyncEnvs(simulator, [member], warn, opened.pop_all().close)


def in_window(settings: Env, warn: Warn) -> Environments:
    """Opens the scored environment so that it draws in a window of its own."""
    settings = replace(settings, num_envs=1)  # An id with both kinds then gives the single one.
    instead = "Use video=true or trace=true instead."
    if settings.pixels:
        raise BadInput(f"render=true cannot go with env.pixels, which renders too. {instead}")
    with open_for_scoring(settings, warn) as envs:
        modes = envs.simulator.env.metadata.get("render_modes") or ()
    if "human" not in modes and "rgb_array" not in modes:  # Gymnasium can show either in a window.
        raise BadInput(
            f"render=true: {settings.id} has no window, since its metadata['render_modes'] has "
            "neither 'human' nor 'rgb_array'. Use trace=true to plot its episodes."
        )
    if sys.platform == "linux" and not (os.getenv("DISPLAY") or os.getenv("WAYLAND_DISPLAY")):
        raise BadInput(f"render=true needs a screen, and DISPLAY is not set. {instead}")
    try:
        return open_for_scoring(settings, warn, render_mode="human")
    except BadInput as error:
        raise BadInput(
            f"render=true gives the environment render_mode='human', which failed. {error}"
        ) from None


def blame_second_instance(error: Exception) -> None:
    """Adds to an error of the user's code that the environment may allow only one instance."""
    if not isinstance(error, BadInput):
        error.add_note(SECOND_INSTANCE)


def _another(first: Simulator, seed: int) -> Member:
    """Opens one more training environment like the first."""
    if first.settings.subprocess:
        return SubprocessEnv(first.settings, training=True, seed=seed, spec=first.spec)
    return LocalEnv(Simulator(first.settings, training=True, seed=seed, spec=first.spec))


def _as_vector(simulator: Simulator, warn: Warn) -> VectorEnvs:
    try:
        return VectorEnvs(simulator, warn)
    except BaseException:
        simulator.close()
        raise


def _check_memory(first: Simulator) -> None:
    """Refuses more environments than there is room for, by the size of their observations."""
    settings = first.settings
    floats = first.observations.size * (settings.frames + settings.history)
    part = "the environments' observations. Lower env.num_envs, or shrink the observation."
    require({part: BYTES_PER_OBSERVED * floats * settings.num_envs})

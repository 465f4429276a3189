"""Opens an environment that draws in a window of its own.

Opens the plant that the settings describe.
"""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from gymnasium.envs.registration import EnvSpec

from rltrain.config.schema import Env
from rltrain.envs.base import Environments, Failures
from rltrain.envs.make import source_of
from rltrain.envs.simulator import Simulator
from rltrain.envs.single import LocalEnv, SubprocessEnv
from rltrain.envs.sync import SyncEnvs
from rltrain.envs.vector import VectorEnvs
from rltrain.support.arrays import derive
from rltrain.support.errors import BadInput

Warn = Callable[[str], None]
SECOND_INSTANCE = (
    "rltrain: this was a second instance of the environment. If only one can be open, "
    "set eval.episodes=0 and keep env.num_envs=1 and env.subprocess=false."
)


def open_for_training(settings: Env, seed: int, warn: Warn) -> Environments:
    """With `env.num_envs` copies, and with what applies in training only."""
    with ExitStack() as opened:
        first = Simulator(settings, True, derive(seed, "make", 0), copies=settings.num_envs)
        opened.callback(first.close)
        if first.is_batch:
            return _vector(first, warn, opened)
        members: list[LocalEnv | SubprocessEnv] = [] if settings.subprocess else [LocalEnv(first)]
        try:
            for copy in range(len(members), settings.num_envs):
                member = _member(first, True, derive(seed, "make", copy))
                members.append(opened.enter_context(closing(member)))
        except Exception as error:
            blame_second_instance(error)
            raise
        return _copies(first, members, warn, opened)


def open_for_scoring(
    settings: Env, warn: Warn, spec: EnvSpec | None = None, episodes: int = 1, **extra_kwargs: Any
) -> Environments:
    """The task as it is scored, in this process. A batch is no larger than the `episodes` need."""
    with ExitStack() as opened:
        rounds = -(-episodes // source_of(settings).most_scored_at_once)
        simulator = Simulator(settings, spec=spec, copies=-(-episodes // rounds), **extra_kwargs)
        opened.callback(simulator.close)
        if simulator.is_batch:
            return _vector(simulator, warn, opened)
        return _copies(simulator, [LocalEnv(simulator)], warn, opened)


def open_beside(training: Environments, warn: Warn, episodes: int) -> Environments:
    """The task as it is scored during a run. With `env.subprocess`, it has a process too."""
    settings, simulator = training.settings, training.simulator
    if not settings.subprocess:
        return open_for_scoring(settings, warn, simulator.spec, episodes)
    with ExitStack() as opened:
        if settings.train_kwargs or settings.train_wrappers:  # or training's instance describes it
            simulator = opened.enter_context(closing(Simulator(settings, spec=simulator.spec)))
        member = opened.enter_context(closing(_member(simulator, False, 0)))
        return _copies(simulator, [member], warn, opened)


def blame_second_instance(error: Exception) -> None:
    if not isinstance(error, BadInput):
        error.add_note(SECOND_INSTANCE)


def _member(like: Simulator, training: bool, seed: int) -> LocalEnv | SubprocessEnv:
    order = like.settings, training, seed, like.spec
    return SubprocessEnv(*order) if like.settings.subprocess else LocalEnv(Simulator(*order))


def _vector(simulator: Simulator, warn: Warn, opened: ExitStack) -> VectorEnvs:
    plant = VectorEnvs(simulator, Failures(simulator.settings.on_error, warn))
    opened.pop_all()
    return plant


def _copies(
    simulator: Simulator, members: Sequence[LocalEnv | SubprocessEnv], warn: Warn, opened: ExitStack
) -> SyncEnvs:
    plant = SyncEnvs(simulator, members, Failures(simulator.settings.on_error, warn))
    plant.opened = opened.pop_all()
    return plant


def in_window(settings: Env, warn: Warn) -> Environments:
    settings = replace(settings, num_envs=1)  # so an id gives its single environment
    instead = "Use video=true or trace=true instead."
    if settings.pixels:
        raise BadInput(f"render=true cannot go with env.pixels, which renders too. {instead}")
    with open_for_scoring(settings, warn) as plant:
        modes = plant.simulator.env.metadata.get("render_modes") or ()
    if not {"human", "rgb_array"} & set(modes):  # Gymnasium shows pictures in a window itself
        raise BadInput(
            f"render=true: {settings.id} has no window, since its metadata['render_modes'] has "
            "neither 'human' nor 'rgb_array'. Use trace=true to plot its episodes."
        )
    if sys.platform == "linux" and not any(map(os.getenv, ("DISPLAY", "WAYLAND_DISPLAY"))):
        raise BadInput(f"render=true needs a screen, and DISPLAY is not set. {instead}")
    try:
        return open_for_scoring(settings, warn, render_mode="human")
    except BadInput as error:
        raise BadInput(f"render=true gives it render_mode='human', which failed. {error}") from None

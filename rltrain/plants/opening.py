"""Opens the plant that the settings describe."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from typing import Any

from gymnasium.envs.registration import EnvSpec

from rltrain.config.schema import Env
from rltrain.plants.base import Plant
from rltrain.plants.copies import Copies
from rltrain.plants.failures import Failures
from rltrain.plants.remote import Remote
from rltrain.plants.simulator import Simulator
from rltrain.plants.single import Single
from rltrain.plants.vector import Vector
from rltrain.support.errors import BadInput
from rltrain.support.seeding import derive

Warn = Callable[[str], None]
TASK_COPIES = 100  # rltrain's own batch, which may have any size
SECOND_INSTANCE = (
    "rltrain: this was a second instance of the environment. If only one can be open, "
    "set eval.episodes=0 and keep env.num_envs=1 and env.subprocess=false."
)


def open_for_training(settings: Env, seed: int, warn: Warn) -> Plant:
    """With `env.num_envs` copies, and with what applies in training only."""
    with ExitStack() as opened:
        first = Simulator(settings, True, derive(seed, "make", 0), copies=settings.num_envs)
        opened.callback(first.close)
        if first.is_batch:
            return _vector(first, warn, opened)
        members: list[Single | Remote] = [] if settings.subprocess else [Single(first)]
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
) -> Plant:
    """The task as it is scored, in this process. A batch is no larger than the `episodes` need."""
    with ExitStack() as opened:
        rounds = -(-episodes // (TASK_COPIES if settings.plant else settings.num_envs))
        simulator = Simulator(settings, spec=spec, copies=-(-episodes // rounds), **extra_kwargs)
        opened.callback(simulator.close)
        if simulator.is_batch:
            return _vector(simulator, warn, opened)
        return _copies(simulator, [Single(simulator)], warn, opened)


def open_beside(training: Plant, warn: Warn, episodes: int) -> Plant:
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


def _member(like: Simulator, training: bool, seed: int) -> Single | Remote:
    order = like.settings, training, seed, like.spec
    return Remote(*order) if like.settings.subprocess else Single(Simulator(*order))


def _vector(simulator: Simulator, warn: Warn, opened: ExitStack) -> Vector:
    plant = Vector(simulator, Failures(simulator.settings.on_error, warn))
    opened.pop_all()
    return plant


def _copies(
    simulator: Simulator, members: Sequence[Single | Remote], warn: Warn, opened: ExitStack
) -> Copies:
    plant = Copies(simulator, members, Failures(simulator.settings.on_error, warn))
    plant.opened = opened.pop_all()
    return plant

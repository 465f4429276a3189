"""Opens the plants that a run needs, and tries them for known faults."""

from contextlib import ExitStack
from typing import NamedTuple

from rltrain.config.algorithms import ALGORITHMS, FOR_PICTURES
from rltrain.config.schema import Settings
from rltrain.envs import checks
from rltrain.envs.base import Environments
from rltrain.envs.open import Warn, blame_second_instance, open_beside, open_for_training
from rltrain.policy.observations import is_picture
from rltrain.policy.pictures import Picture
from rltrain.policy.policy import Spaces
from rltrain.support.errors import BadInput


class Plants(NamedTuple):
    training: Environments
    scored: Environments | None
    repeats: bool  # false for a plant, such as a rig, whose resets differ for one seed
    warnings: dict[str, str]  # a message for each kind

    @property
    def may_be_one_machine(self) -> bool:
        """Whether evaluation may move the very plant that training uses."""
        return self.scored is self.training or (not self.repeats and self.training.size == 1)

    def wrappers_matter(self) -> bool:
        return any(plant.wrappers_matter() for plant in (self.training, self.scored) if plant)


def open_plants(settings: Settings, stack: ExitStack, warn: Warn, is_new: bool) -> Plants:
    """A run that is not new goes on as it began, and its plant is not tried again."""
    training = stack.enter_context(open_for_training(settings.env, settings.seed, warn))
    scored = _open_scored(training, settings, stack, warn) if settings.eval.episodes else None
    if scored and scored.spaces() != training.spaces():
        raise BadInput(
            f"Training has the spaces {training.spaces()}, but the scored task has "
            f"{scored.spaces()}. Move what changes them from env.train_kwargs or "
            "env.train_wrappers to env.kwargs or env.wrappers."
        )
    parts = training.parts()
    probed = scored or parts[-1]
    for plant in (training, probed):
        if is_new and (fault := checks.wrapper_fault(plant.simulator)):
            raise BadInput(fault)
    repeats = checks.resets_repeat(probed)  # a reset may also settle its bounds
    if is_new and (fault := checks.changed_bounds(probed.simulator)):
        raise BadInput(fault)
    warnings = {} if repeats else {"seed": checks.UNREPEATABLE}
    # An only instance may be a machine, and so may one that does not repeat.
    if is_new and repeats and probed is not parts[0]:
        fault = checks.fault_in_play(probed, parts[0])
        if fault == checks.SHARED or (fault == checks.UNREPEATABLE and settings.env.plant):
            raise BadInput(fault)
        warnings |= {"seed": fault} if fault else {}
    if not ALGORITHMS[settings.algo.name].sees_pictures and (message := _unseen_picture(training)):
        warnings["picture"] = message
    return Plants(training, scored, repeats, warnings)


def _open_scored(
    training: Environments, settings: Settings, stack: ExitStack, warn: Warn
) -> Environments:
    try:
        return stack.enter_context(open_beside(training, warn, settings.eval.episodes))
    except Exception as error:
        is_the_same_task = not (settings.env.train_kwargs or settings.env.train_wrappers)
        if isinstance(error, BadInput) or not (training.simulator.is_batch and is_the_same_task):
            blame_second_instance(error)
            raise
        warn(
            f"A second batch cannot be opened ({error!r}), so evaluation takes turns with training "
            "on the first, and ends the episodes that are in progress there."
        )
        return training


def spaces_of(plant: Environments, settings: Settings) -> Spaces:
    picture = None
    if ALGORITHMS[settings.algo.name].sees_pictures:
        picture = Picture.of(plant.observations, bool(settings.env.pixels))
    return Spaces.of(plant.observations, plant.actions, settings.env, picture)


def _unseen_picture(plant: Environments) -> str | None:
    for name, space in ((part.name, part.space) for part in plant.observations.parts):
        is_no_matrix = space.dtype == "uint8" or len(space.shape or ()) == 3
        if is_picture(space) and is_no_matrix:
            return f"The {name} is a picture, which algo={FOR_PICTURES} learns from far better."
    return None

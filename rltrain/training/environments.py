"""Opens a run's environments for training and for evaluation, and tries them for known faults."""

from contextlib import ExitStack
from typing import NamedTuple

from rltrain.config.algorithms import ALGORITHMS, FOR_PICTURES
from rltrain.config.auto import MANY_ENVS
from rltrain.config.problems import problem_of
from rltrain.config.schema import Settings
from rltrain.envs import checks
from rltrain.envs.base import Environments
from rltrain.envs.open import Warn, blame_second_instance, open_beside, open_for_training
from rltrain.policy.observations import is_picture
from rltrain.policy.pictures import Picture
from rltrain.policy.policy import Spaces
from rltrain.support.errors import BadInput

# The environments in these packages are all simulators.
SUITES = ("gymnasium.envs.", "gymnasium_robotics.", "shimmy.")


class RunEnvironments(NamedTuple):
    """The environments of one run, and what trying them has shown."""

    training: Environments
    evaluation: Environments | None
    is_repeatable: bool  # One seed always gives one first observation, unlike on real hardware.
    is_machine: bool  # It does not repeat itself, and is not known to be a simulator.
    warnings: dict[str, str]  # Each kind of warning has its message.

    @property
    def may_be_shared(self) -> bool:
        """Whether evaluation may move the very simulator or hardware that training uses."""
        may_be_hardware = not self.is_repeatable and self.training.size == 1
        return self.evaluation is self.training or may_be_hardware

    def wrappers_matter(self) -> bool:
        """Returns whether the user's wrappers have changed an observation or an action."""
        return any(envs.wrappers_matter() for envs in (self.training, self.evaluation) if envs)


def open_environments(
    settings: Settings, stack: ExitStack, warn: Warn, warned: list[str] | None
) -> RunEnvironments:
    """Only a new run is refused for a fault. A resumed run goes on as it began.

    `warned` has the kinds of warning that a resumed run has given, and is None for a new run.
    """
    is_new = warned is None
    training = stack.enter_context(open_for_training(settings.env, settings.seed, warn))
    evaluation = None
    if settings.eval.episodes:
        evaluation = _open_for_evaluation(training, settings, stack, warn)
        _refuse_unequal_spaces(training, evaluation)
    parts = training.parts()
    probed = evaluation or parts[-1]
    if is_new:
        _refuse(checks.wrapper_fault(training.simulator))
        _refuse(checks.wrapper_fault(probed.simulator))
    is_repeatable = checks.resets_repeat(probed)
    repeats_in_play = is_repeatable and "unrepeatable" not in (warned or ())
    if is_new:  # The resets just made may have changed the bounds.
        _refuse(checks.changed_bounds(probed.simulator))
    # A machine that homes has resets that repeat, so only a few mild steps can give it away.
    other = None if probed is parts[0] else parts[0]
    if is_new and is_repeatable and (other or not _is_known_simulator(training)):
        fault = checks.fault_in_play(probed, other, is_scored=evaluation is not None)
        repeats_in_play = fault != checks.UNREPEATABLE
        # A controller that was tuned beforehand was tuned by comparing runs of the same episodes.
        if repeats_in_play or problem_of(settings.env).must_repeat:
            _refuse(fault)
    is_machine = not (repeats_in_play or _is_known_simulator(training))
    warnings = {} if repeats_in_play else {"unrepeatable": checks.UNREPEATABLE}
    if not ALGORITHMS[settings.algo.name].sees_pictures:
        warnings |= _unseen_picture(training)
    return RunEnvironments(
        training, evaluation, is_repeatable and not is_machine, is_machine, warnings
    )


def spaces_of(envs: Environments, settings: Settings) -> Spaces:
    """Returns what a policy sees and does in these environments."""
    picture = None
    if ALGORITHMS[settings.algo.name].sees_pictures:
        picture = Picture.of(envs.observations, bool(settings.env.pixels))
    return Spaces.of(envs.observations, envs.actions, settings.env, picture)


def _open_for_evaluation(
    training: Environments, settings: Settings, stack: ExitStack, warn: Warn
) -> Environments:
    """Falls back on the training environments for a simulator that allows only one batch."""
    try:
        return stack.enter_context(open_beside(training, warn, settings.eval.episodes))
    except Exception as error:
        are_alike = not (settings.env.train_kwargs or settings.env.train_wrappers)
        if isinstance(error, BadInput) or not (training.simulator.is_batch and are_alike):
            blame_second_instance(error)
            raise
        warn(
            f"A second vector environment cannot be opened ({error!r}), so evaluation shares the "
            "first with training, and ends the training episodes that are in progress."
        )
        return training


def _refuse_unequal_spaces(training: Environments, evaluation: Environments) -> None:
    if evaluation.spaces() != training.spaces():
        raise BadInput(
            f"Training has the spaces {training.spaces()}, but evaluation has "
            f"{evaluation.spaces()}. Move whatever changes the spaces from env.train_kwargs or "
            "env.train_wrappers to env.kwargs or env.wrappers."
        )


def _is_known_simulator(envs: Environments) -> bool:
    """Some simulators do not repeat either, such as BipedalWalker, or large batches on a GPU."""
    classes = type(list(envs.simulator.layers())[-1]).__mro__
    return envs.size >= MANY_ENVS or any(kind.__module__.startswith(SUITES) for kind in classes)


def _refuse(fault: str | None) -> None:
    if fault:
        raise BadInput(fault)


def _unseen_picture(envs: Environments) -> dict[str, str]:
    """Returns a warning if a picture would be learnt from as a plain vector."""
    for part in envs.observations.parts:
        is_more_than_a_matrix = part.space.dtype == "uint8" or len(part.space.shape or ()) == 3
        if is_picture(part.space) and is_more_than_a_matrix:
            advice = f"algo={FOR_PICTURES} learns from far better"
            return {"picture": f"The {part.name} is an image, which {advice}."}
    return {}

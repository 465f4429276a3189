"""Opens the instances of the environment that a run needs, and tries them for known faults."""

from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple

from rltrain.agents.registry import ALGORITHMS, FOR_PICTURES
from rltrain.envs import probes
from rltrain.envs.environment import Environment
from rltrain.envs.failures import Failures
from rltrain.envs.group import EnvGroup
from rltrain.envs.observations import is_picture
from rltrain.envs.pictures import Picture
from rltrain.envs.spaces import Spaces
from rltrain.envs.workers import Local, Remote
from rltrain.settings import gamma
from rltrain.settings.schema import Settings
from rltrain.support.errors import BadInput
from rltrain.support.seeding import derive


class Environments(NamedTuple):
    example: Environment  # a training instance in this process, to read the spaces from
    group: EnvGroup
    scored: Environment | None
    double: Remote | None  # with env.subprocess, it is played in place of the scored one
    warnings: dict[str, str]  # a message for each kind

    @property
    def may_be_one_machine(self) -> bool:
        """Whether evaluation may move the very plant that training uses. No probe can tell."""
        return not self.group.repeats and len(self.group.workers) == 1

    def wrappers_matter(self) -> bool:
        instances = (self.example, self.scored, self.double, *self.group.workers)
        return any(instance.wrappers_matter for instance in instances if instance)


def open_environments(
    settings: Settings, stack: ExitStack, warn: Callable[[str], None], is_new: bool
) -> Environments:
    """A run that is not new goes on as it began, and its plant is not tried again."""
    env = settings.env
    seeds = [derive(settings.seed, "make", index) for index in range(env.num_envs)]
    differs = bool(env.train_kwargs or env.train_wrappers)
    # Beside subprocesses the example is idle, so it can be the one that is scored.
    is_spare = env.subprocess and not differs
    example = stack.enter_context(Environment(env, True, 0 if is_spare else seeds[0]))
    workers: list[Local | Remote]
    try:
        if env.subprocess:
            workers = [
                stack.enter_context(closing(Remote(env, True, s, example.spec))) for s in seeds
            ]
        else:
            others = [stack.enter_context(Environment(env, True, seed)) for seed in seeds[1:]]
            workers = [Local(instance) for instance in (example, *others)]
        scored = double = None
        if settings.eval.episodes:
            if env.subprocess:
                double = stack.enter_context(closing(Remote(env, False, 0, example.spec)))
            scored = example if is_spare else stack.enter_context(Environment(env))
    except BadInput:
        raise
    except Exception as error:
        error.add_note(
            "rltrain: this was a second instance of the environment. If only one can be open, "
            "set eval.episodes=0 and keep env.num_envs=1 and env.subprocess=false."
        )
        raise
    if scored and scored.spaces() != example.spaces():
        raise BadInput(
            f"Training has the spaces {example.spaces()}, but the scored task has "
            f"{scored.spaces()}. Move what changes them from env.train_kwargs or "
            "env.train_wrappers to env.kwargs or env.wrappers."
        )
    here = [worker.env for worker in workers if isinstance(worker, Local)]
    probed = scored or (here[-1] if here else example)
    for instance in (example, probed):
        if is_new and (fault := probes.wrapper_fault(instance)):
            raise BadInput(fault)
    repeats = probes.resets_repeat(probed)  # a reset may also settle its bounds
    if is_new and (fault := probes.changed_bounds(probed)):
        raise BadInput(fault)
    warnings = {} if repeats else {"seed": probes.UNREPEATABLE}
    # An only instance may be a machine, and so may one that does not repeat. With subprocesses no
    # step is made in this process, where a crash would cost the run.
    spare = double if env.subprocess else None if probed is example else probed
    if is_new and repeats and spare:
        fault = probes.fault_in_play(spare, example.actions.size, None if double else example)
        if fault == probes.SHARED:
            raise BadInput(fault)
        warnings |= {"seed": fault} if fault else {}
    if not ALGORITHMS[settings.algo.name].sees_pictures and (message := _unseen_picture(example)):
        warnings["picture"] = message
    group = EnvGroup(workers, settings.seed, Failures(env.on_error, warn), repeats)
    return Environments(example, group, scored, double, warnings)


def with_gamma(settings: Settings, envs: Environments) -> Settings:
    """With a number in place of hparams.gamma=auto."""
    if not gamma.is_open(settings):
        return settings
    if not (length := envs.example.time_limit):
        first = envs.group.workers[0]
        played = envs.double or envs.scored or (first.env if isinstance(first, Local) else first)
        failures = Failures(settings.env.on_error, warn=lambda _: None)  # the run itself will warn
        length = probes.episode_length(played, envs.example.actions.size, gamma.LONGEST, failures)
        with suppress(Exception):  # the run will meet the same failure, and report it properly
            played.reset(0)  # so that a machine is not left with a random action
    return gamma.settled(settings, gamma.for_length(length))


def spaces_of(env: Environment, settings: Settings) -> Spaces:
    spaces = Spaces(env.observations, env.actions, env.history)
    if ALGORITHMS[settings.algo.name].sees_pictures:
        return spaces._replace(picture=Picture.of(env.observations, bool(settings.env.pixels)))
    return spaces


def _unseen_picture(env: Environment) -> str | None:
    for name, space in ((part.name, part.space) for part in env.observations.parts):
        is_no_matrix = space.dtype == "uint8" or len(space.shape or ()) == 3
        if is_picture(space) and is_no_matrix:
            return f"The {name} is a picture, which algo={FOR_PICTURES} learns from far better."
    return None

"""The only wiring: makes a run's parts and hands each the parts and the settings that it needs."""

from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rltrain.agents import own
from rltrain.agents.base import Agent, Blueprint, ErrorLoss
from rltrain.agents.registry import ALGORITHMS
from rltrain.envs.environment import Environment
from rltrain.envs.goals import Goals
from rltrain.envs.group import EnvGroup
from rltrain.experience.collector import Collector
from rltrain.experience.logs.formats import open_log
from rltrain.experience.logs.logged import Logged
from rltrain.experience.noise import make_exploration
from rltrain.experience.offline import Offline
from rltrain.experience.writers import Hindsight, Linked, NStep, Writer
from rltrain.networks.normalizer import Normalizer, RunningMoments
from rltrain.policy import video
from rltrain.policy.evaluation import Evaluator
from rltrain.policy.policy import Policy
from rltrain.replay.frames import FrameStore
from rltrain.replay.mixed import Mixed
from rltrain.replay.replay import Replay, capacity, keeps_successor
from rltrain.replay.store import Store
from rltrain.settings.schema import Hparams, Settings
from rltrain.storage.folder import RunFolder
from rltrain.support.errors import BadInput
from rltrain.support.seeding import borrowed_torch_generator, derive
from rltrain.tracking.board import Board
from rltrain.tracking.clock import Clock
from rltrain.tracking.monitor import Monitor
from rltrain.tracking.sinks import Sinks
from rltrain.tracking.status import Display, Status
from rltrain.tracking.trackers.sink import Tracker
from rltrain.training import data
from rltrain.training.baseline import Baseline
from rltrain.training.diagnostics import Diagnostics, Warnings, setup_faults
from rltrain.training.environments import open_environments, spaces_of, with_gamma
from rltrain.training.hardware import Hardware, choose
from rltrain.training.learner import Learner
from rltrain.training.memory import check_memory
from rltrain.training.results import Results
from rltrain.training.reward_scale import AutoRewardScale, RewardScale
from rltrain.training.run import Run
from rltrain.training.users_code import UsersCode


class Seat(NamedTuple):
    """A run's place among those that a sweep has going on this machine."""

    number: int = 0  # it picks the GPU
    claims: Path | None = None  # the folder in which they note their needs of memory
    sweep: str | None = None  # its name, under which trackers group the runs


def make_run(
    settings: Settings, folder: RunFolder, display: Display, stack: ExitStack, seat: Seat
) -> Run:
    """`stack` closes what is opened."""
    # Environments come first: a process that has started CUDA cannot safely fork.
    is_new, envs = not folder.checkpoint.exists(), None
    if settings.env.exists:
        envs = open_environments(settings, stack, display.warn, is_new)
    env, faults = (envs.example, envs.warnings) if envs else (None, {})
    settings = with_gamma(settings, envs) if envs else settings
    log = open_log(settings.data, env.observations if env else None) if settings.data.path else None
    spaces = spaces_of(env, settings) if env else data.spaces_of(log, settings.env)
    hardware = choose(settings, seat.number)
    stack.enter_context(hardware.in_use())
    hparams, device, once = settings.hparams, hardware.device, Warnings(display.warn)
    sizes = spaces.history.size, spaces.actions.size
    blueprint = Blueprint(*sizes, settings.algo, settings.network, spaces.picture)
    rows = _capacity(settings), log.estimated_rows if log else 0
    check_memory(blueprint, *rows, hparams, device, seat.claims, faults.get("picture", ""))

    logged = data.load(log, settings, spaces, device, display.say) if log else None
    faults |= data.faults(settings, logged, spaces.history) if logged else ()
    replay = make_replay(settings, blueprint, device, logged)
    learner = make_learner(settings, blueprint, replay, hardware, display)
    stack.callback(learner.close)
    if is_new and learner.users_code and (untrained := learner.users_code.untrained()):
        raise BadInput(untrained)
    collector: Collector | Offline = Offline()
    if logged and ALGORITHMS[settings.algo.name].offline:
        data.standardize(learner.normalizer, logged.store, spaces.history, settings.data)
    elif envs:
        collector = make_collector(settings, envs.example, envs.group, learner, replay, once)
    collector.largest_reward = logged.largest_reward if logged else 0.0
    evaluator = baseline = None
    if envs and (scored := envs.scored):
        bias = learner.value, hparams.gamma
        evaluator = Evaluator(
            scored, settings.eval.max_steps, display.warn, *bias, double=envs.double
        )
        baseline = Baseline(settings, scored, display.warn) if settings.eval.baseline else None
    return Run(
        settings=settings,
        folder=folder,
        hardware=hardware,
        replay=replay,
        learner=learner,
        collector=collector,
        logged=logged,
        schedule=learner.schedule(),
        policy=Policy(spaces, settings.algo, settings.network),
        envs=envs,
        evaluator=evaluator,
        baseline=baseline,
        film=(lambda: video.gif(settings, folder.policy("latest")))
        if settings.eval.video
        else None,
        results=Results(folder, settings.checkpoint.keep_policies),
        monitor=Monitor(),
        clock=Clock(),
        sinks=make_sinks(settings, folder, seat, display),
        status=Status(folder, display, hardware.describe()),
        diagnostics=Diagnostics(
            hparams,
            settings.network,
            env,
            spaces,
            replay,
            dict(setup_faults(settings, env, hardware)) | faults,
            once,
        ),
    )


def make_sinks(settings: Settings, folder: RunFolder, seat: Seat, display: Display) -> Sinks:
    notes = settings.log.notes or ""
    trackers: dict[str, Tracker] = {
        name: Tracker(name, folder, seat.sweep, notes, display.warn) for name in settings.log.to
    }
    return Sinks({"tensorboard": Board(folder, notes), **trackers})


def make_replay(
    settings: Settings, blueprint: Blueprint, device: torch.device, logged: Logged | None = None
) -> Replay:
    hparams, sizes = settings.hparams, (blueprint.obs_size, blueprint.action_size)
    generator, rows = _generator(settings.seed, "sampling", device), _capacity(settings)
    if picture := blueprint.picture:
        env = settings.env
        frames = FrameStore(rows, picture, env.frames, sizes[1], env.num_envs, hparams, device)
        return Replay(settings.replay, hparams.batch_size, frames, generator, device)
    store = Store(rows, *sizes, device, keeps_successor(hparams))
    parts = settings.replay, hparams.batch_size, store, generator, device
    return Mixed(*parts, logged.store, settings.data.share) if logged else Replay(*parts)


def make_agent(
    settings: Settings, blueprint: Blueprint, error_loss: ErrorLoss, like: Tensor
) -> Agent:
    generator = _generator(settings.seed, "smoothing", like.device)
    with borrowed_torch_generator(derive(settings.seed, "weights")):
        return own.make(settings.algo, blueprint, settings.hparams, error_loss, generator, like)


def make_learner(
    settings: Settings, blueprint: Blueprint, replay: Replay, hardware: Hardware, display: Display
) -> Learner:
    like = torch.zeros(0, dtype=torch.float32, device=hardware.device)
    agent = make_agent(settings, blueprint, replay.error_loss, like)
    normalizer = Normalizer(blueprint.obs_size) if settings.network.normalize_obs else nn.Identity()
    normalizer.to(hardware.device)
    scale = make_reward_scale(settings.hparams, hardware.device, display)
    is_users = settings.algo._target_ or settings.network.has_users_class
    users_code = UsersCode(agent, settings.seed, hardware.device) if is_users else None
    return Learner(agent, normalizer, scale, replay, hardware, users_code, display.warn)


def make_reward_scale(
    hparams: Hparams, device: torch.device, display: Display
) -> RewardScale | None:
    if isinstance(setting := hparams.reward_scale, str):
        return AutoRewardScale(hparams.gamma**hparams.n_step, device, display.say)
    return RewardScale(setting, device) if setting != 1 else None


def make_collector(
    settings: Settings,
    env: Environment,
    envs: EnvGroup,
    learner: Learner,
    replay: Replay,
    once: Warnings,
) -> Collector:
    seed, hparams, members = settings.seed, settings.hparams, range(settings.env.num_envs)
    noises = [
        make_exploration(settings.noise, env.actions.size, derive(seed, "noise", i), env.time_limit)
        for i in members
    ]
    writers: list[Writer] = [NStep(hparams.n_step, hparams.gamma) for _ in members]
    if ALGORITHMS[settings.algo.name].sees_pictures:
        writers = [Linked(hparams.gamma, i) for i in members]
    if settings.replay.name == "her":
        goals, copies = Goals(env, once, once.refuse), settings.replay.goals
        writers = [Hindsight(goals, copies, hparams.gamma, derive(seed, "her", i)) for i in members]
    normalizer, scale, moments = learner.normalizer, learner.reward_scale, None
    if isinstance(normalizer, Normalizer):
        moments = RunningMoments(normalizer, is_frozen=bool(settings.init_from))
    return Collector(
        envs=envs,
        act=learner.act,
        noises=noises,
        writers=writers,
        replay=replay,
        moments=moments,
        observe_reward=scale.observe if scale else None,
        warmup_steps=hparams.warmup_steps,
        replay_episode=settings.checkpoint.replay_episode,
        starts_trained=bool(settings.init_from),
    )


def _capacity(settings: Settings) -> int:
    if ALGORITHMS[settings.algo.name].offline:
        return 1
    # The environments step together, so the last round may overshoot `steps`.
    steps = -(-settings.steps // settings.env.num_envs) * settings.env.num_envs
    if ALGORITHMS[settings.algo.name].sees_pictures:
        steps += steps // 8  # each episode's first frame takes a place too
    return capacity(settings.replay, settings.hparams, steps)


def _generator(seed: int, purpose: str, device: torch.device) -> torch.Generator:
    home = "cpu" if device.type == "meta" else device  # tests use "meta", which has no generator
    return torch.Generator(home).manual_seed(derive(seed, purpose))

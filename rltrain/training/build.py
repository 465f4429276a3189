"""The only wiring: makes a run's parts and hands each the parts and the settings that it needs."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rltrain.agents import custom
from rltrain.agents.base import Agent, ErrorLoss, NetworkSpec, Selection, borrowed_torch_generator
from rltrain.agents.traceable import UsersCode
from rltrain.config import auto
from rltrain.config.algorithms import ALGORITHMS
from rltrain.config.problems import problem_of
from rltrain.config.schema import Settings
from rltrain.envs import checks
from rltrain.evaluation import video
from rltrain.evaluation.baseline import Baseline
from rltrain.logs.logged import Logged
from rltrain.logs.open import longest_episode, open_log
from rltrain.policy.history import History, Memory
from rltrain.policy.normalizer import Normalizer, RunningMoments
from rltrain.policy.policy import Policy, Spaces
from rltrain.replay.buffer import Mixed, Replay, capacity, keeps_successor
from rltrain.replay.frames import FrameStore
from rltrain.replay.her import Goals
from rltrain.replay.n_step import Hindsight, Linked, NStep, Writer
from rltrain.replay.store import Store
from rltrain.runs.folder import RunFolder
from rltrain.runs.policies import blank_policy
from rltrain.runs.sinks import Sinks
from rltrain.runs.status import Display, Status
from rltrain.runs.tensorboard import Board
from rltrain.runs.trackers import Tracker
from rltrain.support.arrays import derive
from rltrain.support.errors import BadInput
from rltrain.training import offline_data
from rltrain.training.collector import Collector, Episodes
from rltrain.training.device import Hardware, choose
from rltrain.training.diagnostics import Diagnostics, Warnings, setup_faults
from rltrain.training.environments import Plants, open_plants, spaces_of
from rltrain.training.evaluation import Evaluator, Results, Value
from rltrain.training.learner import Learner, Updater
from rltrain.training.memory import check_memory
from rltrain.training.metrics import Clock, Monitor
from rltrain.training.noise import make_exploration
from rltrain.training.reward_scale import AutoRewardScale, BoundedRewardScale, RewardScale
from rltrain.training.run import Run, Schedule


class Slot(NamedTuple):
    """A run's place among those that a sweep has going on this machine."""

    number: int = 0  # it picks the GPU
    claims: Path | None = None  # the folder in which they note their needs of memory
    sweep: str | None = None  # its name, under which trackers group the runs


class Training(NamedTuple):
    """The parts that train the policy. An updater that needs no transitions is the only one."""

    updater: Updater
    replay: Replay | None = None
    collector: Collector | None = None
    logged: Logged | None = None


def make_run(
    settings: Settings, folder: RunFolder, display: Display, stack: ExitStack, slot: Slot
) -> Run:
    """Builds a run at step 0. `stack` closes what is opened."""
    wiring = problem_of(settings.env).part("wiring")
    return wiring(settings, folder, display, stack, slot).run()


class Wiring:
    """Builds one run. A problem may subclass it, and replace the three methods after `run`."""

    POLICY = Policy
    OBSERVES_MOMENTS = True  # The normaliser follows the observations that are collected.

    def __init__(
        self, settings: Settings, folder: RunFolder, display: Display, stack: ExitStack, slot: Slot
    ) -> None:
        self.folder = folder
        self.display = display
        self.stack = stack
        self.slot = slot
        self.is_new = not folder.checkpoint.exists()
        self.monitor = Monitor()
        self.once = Warnings(display.warn)
        # Environments come first: a process that has started CUDA cannot safely fork.
        self.plants = None
        if settings.env.exists:
            self.plants = open_plants(settings, stack, display.warn, self.is_new)
        self.envs = self.plants.training if self.plants else None
        self.faults = self.plants.warnings if self.plants else {}
        self.settings = _with_gamma(settings, self.plants)
        self.log = None
        if settings.data.path:
            self.log = open_log(settings.data, self.envs.observations if self.envs else None)

    def run(self) -> Run:
        settings = self.settings
        spaces = self.spaces()
        hardware = choose(settings, self.slot.number)
        self.stack.enter_context(hardware.in_use())
        trained = spaces.for_training(self.envs.observations) if self.envs else spaces
        spec = NetworkSpec.of(trained, settings.algo, settings.network)
        updater, replay, collector, logged = self.training(spec, spaces, trained.memory, hardware)
        policy = blank_policy(spaces, settings.algo, settings.network, kind=self.POLICY)
        # q/bias needs a critic that sees what the policy sees, in the episodes that are scored.
        value = updater.value if isinstance(updater, Learner) and not spec.critic_only else None
        evaluator, baseline = make_judges(settings, self.plants, policy, value, self.display)
        faults = dict(setup_faults(settings, self.envs, hardware)) | self.faults
        return Run(
            settings=settings,
            folder=self.folder,
            hardware=hardware,
            replay=replay,
            learner=updater,
            collector=collector,
            logged=logged,
            schedule=Schedule(settings.hparams, self.selection(updater)),
            policy=policy,
            plants=self.plants,
            evaluator=evaluator,
            baseline=baseline,
            film=self._video if settings.eval.video else None,
            results=Results(self.folder, settings.checkpoint.keep_policies),
            monitor=self.monitor,
            clock=Clock(),
            sinks=make_sinks(settings, self.folder, self.slot, self.display),
            status=Status(self.folder, self.display, hardware.describe()),
            diagnostics=Diagnostics(
                settings.hparams, settings.network, self.envs, spaces, replay, faults, self.once
            ),
        )

    def spaces(self) -> Spaces:
        """Returns what the policy sees and does."""
        if self.envs:
            return spaces_of(self.envs, self.settings)
        return offline_data.spaces_of(self.log, self.settings.env)

    def training(
        self, spec: NetworkSpec, spaces: Spaces, memory: Memory, hardware: Hardware
    ) -> Training:
        """Builds a learner on replay. `memory` makes its inputs, the critics' entries included."""
        settings = self.settings
        device = hardware.device
        logged_rows = self.log.estimated_rows if self.log else 0
        hint = self.faults.get("picture", "")
        check_memory(
            spec, _capacity(settings), logged_rows, settings, device, self.slot.claims, hint
        )
        logged = None
        if self.log:
            logged = offline_data.load(self.log, settings, spaces, device, self.display.say)
            self.faults |= offline_data.faults(settings, logged, spaces.history)
        replay = make_replay(settings, spec, device, logged)
        learner = make_learner(settings, spec, replay, hardware, self.display)
        self.stack.callback(learner.close)
        if self.is_new and learner.users_code:
            untrained = learner.users_code.untrained()
            if untrained:
                raise BadInput(untrained)
        if logged and ALGORITHMS[settings.algo.name].offline:
            offline_data.standardize(
                learner.normalizer, logged.store, spaces.history, settings.data
            )
            return Training(learner, replay, logged=logged)
        collector = self._collector(memory, learner)
        collector.largest_reward = logged.largest_reward if logged else 0.0
        return Training(learner, replay, collector, logged)

    def selection(self, updater: Updater) -> Selection:
        """Returns what picks the policy to keep."""
        return updater.agent.selection(updater.policy)

    def _video(self) -> bytes:
        return video.gif(self.settings, self.folder.policy("latest"))

    def _collector(self, memory: Memory, learner: Learner) -> Collector:
        settings = self.settings
        plants = self.plants
        assert plants
        seed, hparams, plant = settings.seed, settings.hparams, plants.training
        writer: Writer = NStep(hparams.n_step, hparams.gamma)
        if ALGORITHMS[settings.algo.name].sees_pictures:
            writer = Linked(hparams.gamma)
        if settings.replay.name == "her":
            assert isinstance(memory, History)
            goals = Goals(plant.simulator, memory.changes_of, self.once, self.once.refuse)
            repeats = settings.replay.goals
            writer = Hindsight(goals, repeats, hparams.gamma, plant.size, derive(seed, "her", 0))
        normalizer, scale, moments = learner.normalizer, learner.reward_scale, None
        if isinstance(normalizer, Normalizer) and self.OBSERVES_MOMENTS:
            moments = RunningMoments(normalizer, is_frozen=bool(settings.init_from))
        no_rerun = (
            None if settings.checkpoint.replay_episode else "checkpoint.replay_episode is false"
        )
        shape, noise_seed = (plant.size, plant.actions.size), derive(seed, "noise", 0)
        noise = make_exploration(
            settings.noise, shape, noise_seed, plant.time_limit, is_machine=not plants.repeats
        )
        return Collector(
            plant=plant,
            episodes=Episodes(plant, partial(derive, seed, "episode")),
            memory=memory,
            act=learner.act,
            noise=noise,
            writer=writer,
            replay=learner.replay,
            moments=moments,
            observe_rewards=scale.observe if scale else None,
            monitor=self.monitor,
            warmup_steps=hparams.warmup_steps,
            starts_trained=bool(settings.init_from) or problem_of(settings.env).starts_trained,
            no_rerun=no_rerun if plants.repeats else "the plant does not repeat itself",
        )


def make_judges(
    settings: Settings, plants: Plants | None, policy: Policy, value: Value | None, display: Display
) -> tuple[Evaluator | None, Baseline | None]:
    if not (plants and (scored := plants.scored)):
        return None, None
    policy.refuse_other_spaces(scored.observations, scored.actions)
    baseline = Baseline(settings, scored, policy, display.warn) if settings.eval.baseline else None
    return Evaluator(scored, settings.eval, value, settings.hparams.gamma), baseline


def make_sinks(settings: Settings, folder: RunFolder, slot: Slot, display: Display) -> Sinks:
    notes = settings.log.notes or ""
    trackers: dict[str, Tracker] = {
        name: Tracker(name, folder, slot.sweep, notes, display.warn) for name in settings.log.to
    }
    return Sinks({"tensorboard": Board(folder, notes), **trackers})


def make_replay(
    settings: Settings, spec: NetworkSpec, device: torch.device, logged: Logged | None = None
) -> Replay:
    hparams, sizes = settings.hparams, (spec.obs_size, spec.action_size)
    generator, rows = _generator(settings.seed, "sampling", device), _capacity(settings)
    if picture := spec.picture:
        env = settings.env
        frames = FrameStore(rows, picture, env.frames, sizes[1], env.num_envs, hparams, device)
        return Replay(settings.replay, hparams.batch_size, frames, generator, device)
    store = Store(rows, *sizes, device, keeps_successor(hparams), settings.env.keep_info)
    parts = settings.replay, hparams.batch_size, store, generator, device
    return Mixed(*parts, logged.store, settings.data.share) if logged else Replay(*parts)


def make_agent(settings: Settings, spec: NetworkSpec, error_loss: ErrorLoss, like: Tensor) -> Agent:
    generator = _generator(settings.seed, "smoothing", like.device)
    with borrowed_torch_generator(derive(settings.seed, "weights")):
        return custom.make(settings.algo, spec, settings.hparams, error_loss, generator, like)


def make_learner(
    settings: Settings, spec: NetworkSpec, replay: Replay, hardware: Hardware, display: Display
) -> Learner:
    like = torch.zeros(0, dtype=torch.float32, device=hardware.device)
    agent = make_agent(settings, spec, replay.error_loss, like)
    normalizer = Normalizer(spec.obs_size) if settings.network.normalize_obs else nn.Identity()
    normalizer.to(hardware.device)
    scale = make_reward_scale(agent, hardware.device, display)
    is_users = settings.algo._target_ or settings.network.has_users_class
    users_code = UsersCode(agent, settings.seed, hardware.device) if is_users else None
    return Learner(agent, normalizer, scale, replay, hardware, users_code, display.warn)


def make_reward_scale(agent: Agent, device: torch.device, display: Display) -> RewardScale | None:
    hparams = agent.hparams
    discount = hparams.gamma**hparams.n_step
    if agent.LARGEST_VALUE:
        return BoundedRewardScale(discount, agent.LARGEST_VALUE, device, display.say)
    if isinstance(setting := hparams.reward_scale, str):
        return AutoRewardScale(discount, device, display.say)
    return RewardScale(setting, device) if setting != 1 else None


def _with_gamma(settings: Settings, plants: Plants | None) -> Settings:
    """With a number in place of hparams.gamma=auto."""
    if not auto.is_open(settings):
        return settings
    if plants and plants.training.time_limit:
        length = plants.training.time_limit
    elif plants and not ALGORITHMS[settings.algo.name].offline:
        length = checks.episode_length(plants.scored or plants.training.parts()[0], auto.LONGEST)
    else:
        length = longest_episode(settings.data, auto.LONGEST)
    return auto.settled(settings, auto.for_length(length))


def _capacity(settings: Settings) -> int:
    if ALGORITHMS[settings.algo.name].offline:
        return 1
    # The copies step together, so the last round may overshoot `steps`.
    steps = settings.steps + settings.env.num_envs - 1
    if ALGORITHMS[settings.algo.name].sees_pictures:
        steps += steps // 8  # each episode's first frame takes a place too
    return capacity(settings.replay, settings.hparams, steps)


def _generator(seed: int, purpose: str, device: torch.device) -> torch.Generator:
    home = "cpu" if device.type == "meta" else device  # tests use "meta", which has no generator
    return torch.Generator(home).manual_seed(derive(seed, purpose))

"""Makes a run's parts, and hands each of them the other parts and the settings that it needs."""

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
from rltrain.envs.base import Environments
from rltrain.evaluation import video
from rltrain.evaluation.baseline import Baseline
from rltrain.logs.logged import Logged
from rltrain.logs.open import longest_episode, open_log
from rltrain.policy.history import History, Memory
from rltrain.policy.normalizer import Normalizer, RunningMoments
from rltrain.policy.policy import Policy, Spaces
from rltrain.replay.buffer import Mixed, Replay, Store, capacity, keeps_successor
from rltrain.replay.frames import FrameStore
from rltrain.replay.her import Goals
from rltrain.replay.n_step import Hindsight, Linked, NStep, Writer
from rltrain.runs import tensor_file
from rltrain.runs.folder import RunFolder
from rltrain.runs.policies import blank_policy
from rltrain.runs.sinks import Sinks
from rltrain.runs.status import Display, Status
from rltrain.runs.tensorboard import Board
from rltrain.runs.trackers import Tracker
from rltrain.support.arrays import derive
from rltrain.support.memory import require
from rltrain.training import offline_data
from rltrain.training.callbacks import Callbacks
from rltrain.training.collector import Collector, Episodes, Monitor
from rltrain.training.device import Hardware, Needs, choose, find_device, memory_needs
from rltrain.training.diagnostics import Diagnostics, Warnings, setup_faults
from rltrain.training.environments import RunEnvironments, open_environments, spaces_of
from rltrain.training.evaluation import Evaluator, Results, Value
from rltrain.training.learner import Learner, Updater
from rltrain.training.noise import Limits, make_exploration
from rltrain.training.reward_scale import AutoRewardScale, BoundedRewardScale, RewardScale
from rltrain.training.run import Clock, Run, Schedule
from rltrain.training.timetable import Timetable


class Slot(NamedTuple):
    """A run's place among those that a sweep has going on this machine."""

    number: int = 0  # This picks the GPU.
    claims: Path | None = None  # The runs note their needs of memory in this folder.
    sweep: str | None = None  # Trackers group the runs under this name.


class Training(NamedTuple):
    """The parts that train the policy. APG needs only the `updater`."""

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
    """Builds one run. A problem's subclass may replace `spaces`, `training` and `selection`."""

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
        self.starts_trained = bool(settings.init_from) or problem_of(settings.env).starts_trained
        self.monitor = Monitor()
        self.warn_once = Warnings(display.warn)
        self.faults: dict[str, str] = {}  # The run warns of these, by kind, when it starts.
        # Environments come first, since a process that has started CUDA cannot safely fork.
        self.envs = None
        if settings.env.exists:
            warned = None if self.is_new else _warnings_given(folder)
            self.envs = open_environments(settings, stack, display.warn, warned)
            self.faults |= self.envs.warnings
        self.settings = _with_gamma(settings, self.envs)
        if self.envs and self.envs.is_machine and self.is_new:
            self.settings = auto.for_machine(self.settings)
        self.log = None
        if settings.data.path:
            observations = self.envs.training.observations if self.envs else None
            self.log = open_log(settings.data, observations)

    def run(self) -> Run:
        settings = self.settings
        envs = self.envs.training if self.envs else None
        spaces = self.spaces()
        training_spaces = spaces.for_training(envs.observations) if envs else spaces
        spec = NetworkSpec.of(training_spaces, settings.algo, settings.network)
        hardware = choose(settings, self._device(spec))
        self.stack.enter_context(hardware.in_use())
        updater, replay, collector, logged = self.training(
            spec, spaces, training_spaces.memory, hardware
        )
        policy = blank_policy(spaces, settings.algo, settings.network, kind=self.POLICY)
        # q/bias needs a critic that sees what the policy sees in the evaluation's episodes.
        value = updater.value if isinstance(updater, Learner) and not spec.critic_only else None
        evaluator, baseline = self._evaluation(policy, value)
        faults = setup_faults(settings, envs, hardware) | self.faults
        first_evaluation = collector.limits.free_from if collector and collector.limits else 0
        diagnostics = Diagnostics(settings, envs, spaces, replay, faults, self.warn_once)
        if collector and self.is_new and not self.starts_trained:
            diagnostics.look_for_time_limit()
        return Run(
            settings=settings,
            folder=self.folder,
            hardware=hardware,
            timetable=Timetable(settings, evaluator is not None, first_evaluation),
            envs=self.envs,
            collector=collector,
            replay=replay,
            logged=logged,
            updater=updater,
            schedule=Schedule(settings.hparams, self.selection(updater)),
            policy=policy,
            evaluator=evaluator,
            baseline=baseline,
            make_video=self._video if settings.eval.video else None,
            results=Results(self.folder, settings.checkpoint.keep_policies),
            monitor=self.monitor,
            clock=Clock(),
            sinks=self._sinks(),
            status=Status(self.folder, self.display, hardware.describe()),
            diagnostics=diagnostics,
            callbacks=self._callbacks(updater, collector is not None, evaluator is not None),
        )

    def _device(self, spec: NetworkSpec) -> torch.device:
        envs = [self.envs.training, self.envs.evaluation] if self.envs else []
        # A resume is exact only on the kind of device that saved the run.
        was_on_gpu = not self.is_new and "cuda" in self.folder.read_summary().get("device", "")
        is_tied_to_gpu = was_on_gpu or any(part.is_on_gpu for part in envs if part)
        needs = partial(self._memory_needs, spec)
        return find_device(
            self.settings, self.slot.number, is_tied_to_gpu, needs, self.display.warn
        )

    def _memory_needs(self, spec: NetworkSpec) -> Needs:
        rows = self.log.estimated_rows if self.log else 0
        hint = self.faults.get("picture", "")
        return memory_needs(spec, self.settings, _capacity(self.settings), rows, hint)

    def spaces(self) -> Spaces:
        """Returns what the policy sees and does."""
        if self.envs:
            return spaces_of(self.envs.training, self.settings)
        return offline_data.spaces_of(self.log, self.settings.env)

    def training(
        self, spec: NetworkSpec, spaces: Spaces, memory: Memory, hardware: Hardware
    ) -> Training:
        """Builds a learner on replay. `memory` makes its inputs, the critics' entries included."""
        settings = self.settings
        device = hardware.device
        needs = self._memory_needs(spec)
        # Beside a GPU, the host needs room only for the copy of replay that saving makes.
        require(needs.replay if device.type == "cuda" else needs.whole, self.slot.claims)
        logged = None
        if self.log:
            logged = offline_data.load(self.log, settings, spaces, device, self.display.say)
            self.faults |= offline_data.faults(settings, logged, spaces.history)
        replay = make_replay(settings, spec, device, logged)
        learner = make_learner(settings, spec, replay, hardware, self.display)
        # A CUDA graph that is collected as garbage while a later run captures its own spoils that.
        self.stack.callback(learner.drop_graphs)
        if self.is_new and learner.users_code:
            learner.users_code.refuse_faults()
        if logged and ALGORITHMS[settings.algo.name].offline:
            offline_data.standardize(
                learner.normalizer, logged.store, spaces.history, settings.data
            )
            return Training(learner, replay, logged=logged)
        return Training(learner, replay, self._collector(memory, learner, logged), logged)

    def selection(self, updater: Updater) -> Selection:
        """Returns what picks the policy to keep."""
        return updater.agent.selection(updater.policy)

    def _collector(self, memory: Memory, learner: Learner, logged: Logged | None) -> Collector:
        assert self.envs
        settings = self.settings
        envs = self.envs.training
        writer = self._writer(envs, memory, learner.replay)
        moments = None
        if isinstance(learner.normalizer, Normalizer) and self.OBSERVES_MOMENTS:
            moments = RunningMoments(learner.normalizer, is_frozen=bool(settings.init_from))
        why_no_rerun = None
        if not self.envs.is_repeatable:
            why_no_rerun = "the environment is not reproducible from its seed"
        elif not settings.checkpoint.replay_episode:
            why_no_rerun = "checkpoint.replay_episode is false"
        noise = make_exploration(
            settings.noise,
            shape=(envs.size, envs.actions.size),
            seed=derive(settings.seed, "noise", 0),
            time_limit=envs.time_limit,
            is_gentle=self.envs.is_machine or bool(settings.init_from),
        )
        limits = None
        if self.envs.is_machine:
            warmup_steps = settings.hparams.warmup_steps
            rest = envs.actions.at_rest()
            limits = Limits(rest, warmup_steps, settings.steps, self.starts_trained)
        return Collector(
            envs=envs,
            episodes=Episodes(envs, partial(derive, settings.seed, "episode")),
            memory=memory,
            act=learner.act,
            noise=noise,
            limits=limits,
            writer=writer,
            replay=learner.replay,
            moments=moments,
            observe_rewards=learner.reward_scale.observe if learner.reward_scale else None,
            monitor=self.monitor,
            warmup_steps=settings.hparams.warmup_steps,
            starts_trained=self.starts_trained,
            why_no_rerun=why_no_rerun,
            largest_reward=logged.largest_reward if logged else 0.0,
        )

    def _writer(self, envs: Environments, memory: Memory, replay: Replay) -> Writer:
        settings = self.settings
        gamma = settings.hparams.gamma
        if settings.replay.name == "her":
            assert isinstance(memory, History)
            goals = Goals(envs.simulator, memory.changes_of, self.warn_once, replay.terminate_at)
            seed = derive(settings.seed, "her", 0)
            return Hindsight(goals, settings.replay.goals, gamma, envs.size, seed)
        if ALGORITHMS[settings.algo.name].sees_pictures:
            return Linked(gamma)
        return NStep(settings.hparams.n_step, gamma)

    def _evaluation(
        self, policy: Policy, value: Value | None
    ) -> tuple[Evaluator | None, Baseline | None]:
        settings = self.settings
        envs = self.envs.evaluation if self.envs else None
        if not envs:
            return None, None
        policy.refuse_other_spaces(envs.observations, envs.actions)
        baseline = None
        if settings.eval.baseline:
            baseline = Baseline(settings, envs, policy, self.display.warn)
        return Evaluator(envs, settings.eval, value, settings.hparams.gamma), baseline

    def _callbacks(self, updater: Updater, plays: bool, evaluates: bool) -> Callbacks | None:
        if not self.settings.callbacks:
            return None
        callbacks = Callbacks(self.settings, updater.agent, self.display.warn)
        callbacks.refuse_idle(plays, evaluates)
        return callbacks

    def _video(self) -> bytes:
        return video.gif(self.settings, self.folder.policy("latest"))

    def _sinks(self) -> Sinks:
        notes = self.settings.log.notes or ""
        trackers: dict[str, Tracker] = {
            name: Tracker(name, self.folder, self.slot.sweep, notes, self.display.warn)
            for name in self.settings.log.to
        }
        return Sinks({"tensorboard": Board(self.folder, notes), **trackers})


def make_replay(
    settings: Settings, spec: NetworkSpec, device: torch.device, logged: Logged | None = None
) -> Replay:
    hparams = settings.hparams
    env = settings.env
    size = _capacity(settings)
    generator = _generator(settings.seed, "sampling", device)
    if spec.picture:
        sizes = env.frames, spec.action_size, env.num_envs
        frames = FrameStore(size, spec.picture, *sizes, hparams, device, keeps_successor(settings))
        return Replay(settings.replay, hparams.batch_size, frames, generator, device)
    store = Store(
        size, spec.obs_size, spec.action_size, device, keeps_successor(settings), env.keep_info
    )
    parts = settings.replay, hparams.batch_size, store, generator, device
    if logged:
        return Mixed(*parts, logged.store, settings.data.share, hparams.recency)
    return Replay(*parts, hparams.recency)


def make_learner(
    settings: Settings, spec: NetworkSpec, replay: Replay, hardware: Hardware, display: Display
) -> Learner:
    device = hardware.device
    like = torch.zeros(0, dtype=torch.float32, device=device)
    agent = make_agent(settings, spec, replay.error_loss, like)
    normalizer = Normalizer(spec.obs_size) if settings.network.normalize_obs else nn.Identity()
    normalizer.to(device)
    reward_scale = _reward_scale(agent, device, display)
    users_code = None
    if settings.algo._target_ or settings.network.has_users_class:
        users_code = UsersCode(agent, settings.seed, device)
    return Learner(agent, normalizer, reward_scale, replay, hardware, users_code, display.warn)


def make_agent(settings: Settings, spec: NetworkSpec, error_loss: ErrorLoss, like: Tensor) -> Agent:
    """The agent's tensors get the type and the device of `like`."""
    generator = _generator(settings.seed, "smoothing", like.device)
    with borrowed_torch_generator(derive(settings.seed, "weights")):
        return custom.make(settings.algo, spec, settings.hparams, error_loss, generator, like)


def _reward_scale(agent: Agent, device: torch.device, display: Display) -> RewardScale | None:
    hparams = agent.hparams
    discount = hparams.gamma**hparams.n_step
    if agent.LARGEST_VALUE:
        return BoundedRewardScale(discount, agent.LARGEST_VALUE, device, display.say)
    if isinstance(hparams.reward_scale, str):  # The only word that it takes is "auto".
        return AutoRewardScale(discount, device, display.say)
    return RewardScale(hparams.reward_scale, device) if hparams.reward_scale != 1 else None


def _warnings_given(folder: RunFolder) -> list[str]:
    return tensor_file.load(folder.checkpoint, "checkpoint")["diagnostics"]["given"]


def _with_gamma(settings: Settings, envs: RunEnvironments | None) -> Settings:
    """Replaces hparams.gamma=auto with a number that suits the length of an episode."""
    if not auto.is_open(settings):
        return settings
    if envs and envs.training.time_limit:
        length = envs.training.time_limit
    elif envs and not ALGORITHMS[settings.algo.name].offline:
        played = envs.evaluation or envs.training.parts()[0]
        length = checks.episode_length(played, auto.LONGEST, at_rest=envs.is_machine)
    else:
        length = longest_episode(settings.data, auto.LONGEST)
    return auto.settled(settings, auto.for_length(length))


def _capacity(settings: Settings) -> int:
    """Returns the number of transitions that replay must have room for."""
    algorithm = ALGORITHMS[settings.algo.name]
    if algorithm.offline:
        return 1
    # The environments step together, so the last round may overshoot `steps`.
    steps = settings.steps + settings.env.num_envs - 1
    if algorithm.sees_pictures:
        steps += steps // 8  # Each episode's first frame takes a place too.
    return capacity(settings.replay, settings.hparams, steps)


def _generator(seed: int, purpose: str, device: torch.device) -> torch.Generator:
    """Returns a random stream of its own for each purpose."""
    home = "cpu" if device.type == "meta" else device  # Tests use "meta", which has no generator.
    return torch.Generator(home).manual_seed(derive(seed, purpose))

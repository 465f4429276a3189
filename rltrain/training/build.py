"""Builds a run's parts from its settings."""

from collections.abc import Callable
from contextlib import ExitStack, closing

import torch
from torch import nn

from rltrain.agents.base import Agent, ErrorLoss
from rltrain.agents.td3 import TD3
from rltrain.agents.td7 import TD7
from rltrain.envs.environment import Environment
from rltrain.envs.fleet import Single, Vector
from rltrain.envs.goals import Goals
from rltrain.networks.actor_critic import Actor, Critic, Critics
from rltrain.networks.custom import custom_actor, custom_critic
from rltrain.networks.embedded import EmbeddedActor, EmbeddedCritic, Encoder
from rltrain.networks.normalizer import Normalizer, RunningMoments
from rltrain.noise import make_exploration
from rltrain.policy import Policy
from rltrain.replay.buffer import ReplayBuffer
from rltrain.replay.samplers import LAP, Uniform
from rltrain.replay.writers import Hindsight, NStep
from rltrain.seeding import borrowed_torch_generator, derive
from rltrain.settings import Settings
from rltrain.training.collector import Collector
from rltrain.training.hardware import Hardware
from rltrain.training.learner import Learner
from rltrain.training.schedule import PolicyCheckpoints, Schedule

Warn = Callable[[str], None]


def environments(
    settings: Settings, stack: ExitStack
) -> tuple[Environment, Single | Vector, Environment | None]:
    """An instance to read the spaces from, those that train, and the one that evaluates."""
    env = stack.enter_context(Environment(settings.env))
    evaluates = settings.eval.episodes > 0
    try:
        if settings.env.num_envs > 1 or settings.env.subprocess:
            fleet = stack.enter_context(closing(Vector(settings.env, settings.seed)))
            return env, fleet, env if evaluates else None
        eval_env = stack.enter_context(Environment(settings.env)) if evaluates else None
    except Exception as error:
        error.add_note(
            "rltrain: this was a second instance of the environment. If only one can be open, "
            "set eval.episodes=0 and keep env.num_envs=1 and env.subprocess=false."
        )
        raise
    return env, Single(env, settings.seed), eval_env


def agent(
    settings: Settings, obs_size: int, action_size: int, error_loss: ErrorLoss, to: torch.Tensor
) -> Agent:
    """The networks start on the CPU, for the same weights anywhere, then move to be like `to`."""
    algo, network, sizes = settings.algo, settings.network, (obs_size, action_size)
    shared = (settings.hparams, error_loss, _generator(settings, "smoothing", to.device))
    with borrowed_torch_generator(derive(settings.seed, "weights")):
        if algo.name == "td7":
            encoder = Encoder(*sizes, network, algo).to(to)
            td7_actor = EmbeddedActor(*sizes, network, algo).to(to)
            critics = Critics(EmbeddedCritic(*sizes, network, algo) for _ in range(algo.critics))
            return TD7(encoder, td7_actor, critics.to(to), algo, *shared)
        actor = custom_actor(network.actor, *sizes) if network.actor else Actor(*sizes, network)
        critics = Critics(
            custom_critic(network.critic, *sizes) if network.critic else Critic(*sizes, network)
            for _ in range(algo.critics)
        )
        return TD3(actor.to(to), critics.to(to), algo, *shared)


def learner(
    settings: Settings, obs_size: int, action_size: int, hardware: Hardware, warn: Warn
) -> Learner:
    device = hardware.device
    buffer = ReplayBuffer(settings.capacity, obs_size, action_size, device)
    generator = _generator(settings, "sampling", device)
    sampler = Uniform(generator, device)
    if settings.replay.name == "lap":
        sampler = LAP(generator, device, buffer.capacity, settings.replay.alpha)
    normalizer = Normalizer(obs_size) if settings.network.normalize_obs else nn.Identity()
    model = agent(settings, obs_size, action_size, sampler.error_loss, to=buffer.rows)
    return Learner(model, normalizer.to(device), buffer, sampler, settings, hardware, warn)


def collector(
    settings: Settings, env: Environment, fleet: Single | Vector, learner: Learner, warn: Warn
) -> Collector:
    seed, hparams, members = settings.seed, settings.hparams, range(settings.env.num_envs)
    noises = [
        make_exploration(settings.noise, env.actions.size, derive(seed, "noise", i), env.time_limit)
        for i in members
    ]
    writers: list[NStep] | list[Hindsight] = [NStep(hparams.n_step, hparams.gamma) for _ in members]
    if settings.replay.name == "her":
        goals, copies = Goals(env, warn), settings.replay.goals
        writers = [Hindsight(goals, copies, hparams.gamma, derive(seed, "her", i)) for i in members]
    normalizer = learner.controller.normalizer
    moments = RunningMoments(normalizer) if isinstance(normalizer, Normalizer) else None
    return Collector(fleet, noises, writers, moments, learner, settings)


def schedule(settings: Settings, learner: Learner) -> Schedule:
    if settings.algo.name == "td7" and settings.algo.policy_checkpoints:
        return PolicyCheckpoints(settings.hparams, learner.controller, settings.algo)
    return Schedule(settings.hparams, learner.controller)


def policy(settings: Settings, env: Environment) -> Policy:
    td7 = settings.algo if settings.algo.name == "td7" else None
    return Policy(env.observations, env.actions, settings.network, td7)


def _generator(settings: Settings, purpose: str, device: torch.device) -> torch.Generator:
    home = "cpu" if device.type == "meta" else device
    return torch.Generator(home).manual_seed(derive(settings.seed, purpose))

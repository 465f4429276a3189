"""Rebuilds the agent of a run's checkpoint on the CPU, without its environment or its replay."""

import torch

from rltrain.agents.base import Agent, NetworkSpec
from rltrain.config.algorithms import ALGORITHMS
from rltrain.config.checks import validate
from rltrain.policy.policy import Spaces
from rltrain.replay.buffer import Replay, Store
from rltrain.runs import origin, tensor_file, trust
from rltrain.runs.folder import RunFolder
from rltrain.runs.policies import load_for_run
from rltrain.runs.status import QuietTerminal
from rltrain.support.errors import BadInput
from rltrain.training.build import make_learner
from rltrain.training.device import CPU, Hardware

AGENTS_CODE = ("algo._target_", "network.actor", "network.critic")


def load(folder: RunFolder, target: str | None) -> Agent:
    """`target` names the class that stands in for the run's `algo._target_`."""
    typed = ["algo._target_="] if target else []
    origin.follow(folder, typed)
    config = folder.read_config()
    config["algo"]["_target_"] = target or config["algo"]["_target_"]
    settings = validate(config, is_stored=True)
    if ALGORITHMS[settings.algo.name].unrolls:
        raise BadInput(f"algo={settings.algo.name} has no critics. Use rltrain.load_policy.")
    trust.check(folder, settings, typed, AGENTS_CODE)
    state = tensor_file.load(folder.checkpoint, "checkpoint")
    policy = load_for_run(folder.saved_policy("latest"), settings)
    spaces = Spaces(policy.observations, policy.actions, policy.memory, policy.picture)
    spec = NetworkSpec.of(spaces, settings.algo, settings.network)
    if settings.env.critic_only:  # A policy does not know of the entries that only critics see.
        size = state["collector"]["inputs"].shape[1]
        spec = spec._replace(obs_size=size, critic_only=size - spec.obs_size)

    empty = Store(1, 1, 1, CPU)
    replay = Replay(settings.replay, 1, empty, torch.Generator(), CPU)
    hardware = Hardware(CPU, bf16=False, torch_threads=1, backends=[])
    learner = make_learner(settings, spec, replay, hardware, QuietTerminal())
    # The saved generator may be a GPU's.
    generator = learner.agent.generator.get_state()
    learner.load_state_dict(state["learner"] | {"generator": generator})
    return learner.agent.requires_grad_(False)

"""Wires what only a control task has: its bench, its tuned PID, and a start from that PID."""

from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from rltrain.agents.apg import APG
from rltrain.agents.base import Blueprint
from rltrain.agents.generators import borrowed_torch_generator
from rltrain.agents.learning.hardware import Hardware
from rltrain.agents.learning.learner import Learner
from rltrain.agents.learning.unroller import Unroller
from rltrain.config.algorithms import ALGORITHMS
from rltrain.config.schema import Settings
from rltrain.controllers.loop import Loop
from rltrain.controllers.normalizer import Normalizer, RunningMoments
from rltrain.design.bench import Bench
from rltrain.design.commissioning import commission, usual_episodes
from rltrain.runs import tensor_file
from rltrain.runs.folder import RunFolder
from rltrain.runs.status import Display
from rltrain.support.seeding import derive
from rltrain.training.screening import Screening

# The largest correction, in standard deviations of the PID's commands. An agent that explores gets
# less, since its noise and its errors grow with it.
AUTHORITY_WITH_GRADIENTS, AUTHORITY_WITHOUT = 5.0, 1.0


class TaskParts(NamedTuple):
    settings: Settings
    bench: Bench
    loop: Loop

    @classmethod
    def open(
        cls, settings: Settings, folder: RunFolder, display: Display, stack: ExitStack
    ) -> "TaskParts":
        bench = stack.enter_context(Bench(settings.env, training=True))
        if folder.checkpoint.exists():  # the network has learnt to correct that very PID
            policies = tensor_file.load(folder.checkpoint, "checkpoint")["results"]["policies"]
            return cls(settings, bench, Loop.from_description(policies["latest"]["loop"]))
        display.say(f"Tuning a PID for {settings.env.id}")
        unrolls = ALGORITHMS[settings.algo.name].unrolls
        authority = AUTHORITY_WITH_GRADIENTS if unrolls else AUTHORITY_WITHOUT
        return cls(
            settings, bench, commission(bench, authority, settings.env.history, display.warn)
        )

    def unroller(self, blueprint: Blueprint, hardware: Hardware, display: Display) -> Unroller:
        settings = self.settings
        with borrowed_torch_generator(derive(settings.seed, "weights")):
            agent = APG(blueprint, settings.hparams)
        normalizes = settings.network.normalize_obs
        normalizer = Normalizer(blueprint.obs_size) if normalizes else nn.Identity()
        return Unroller(agent, normalizer, self.loop, self.bench, settings, hardware, display.warn)

    def start_from_pid(self, learner: Learner | Unroller) -> Screening:
        """The correction starts at zero, and its inputs are scaled as the PID's episodes are."""
        with torch.no_grad():
            for name, network in learner.agent.named_modules():
                if "actor" in name and hasattr(network, "linears"):  # its target too
                    for weights in network.linears[-1].parameters():
                        weights.zero_()
        if isinstance(learner.normalizer, Normalizer):
            memories = np.array(usual_episodes(self.bench, self.loop).memories[1:])
            RunningMoments(learner.normalizer).observe(memories[self.bench.process.is_played])
        return Screening(self.settings, learner.policy, self.loop, self.bench)

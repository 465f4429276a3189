"""Wires a task's run, which starts from its base: the better of a tuned PID and a tuned LQG."""

import math
from contextlib import ExitStack

import numpy as np
import torch
from torch import nn

from rltrain.agents.base import Footprint, NetworkSpec, Selection, borrowed_torch_generator
from rltrain.config.algorithms import ALGORITHMS
from rltrain.config.schema import Settings
from rltrain.control import autotune
from rltrain.control.apg import APG, Unroller
from rltrain.control.autotune import (
    LONGEST_MEMORY,
    SHORTEST_MEMORY,
    design_controller,
    usual_episodes,
)
from rltrain.control.controller import ControlLaw
from rltrain.control.models.base import StateModel
from rltrain.control.scorer import Scorecard, Scorer
from rltrain.control.selection import ModelSelection, scale_correction
from rltrain.control.service import TaskPolicy
from rltrain.control.simulation import ClosedLoop
from rltrain.control.task import ends
from rltrain.envs.make import source_of
from rltrain.policy.history import Memory
from rltrain.policy.normalizer import Normalizer, RunningMoments
from rltrain.policy.policy import Spaces
from rltrain.runs import tensor_file
from rltrain.runs.folder import RunFolder
from rltrain.runs.policies import blank_policy
from rltrain.runs.status import Display
from rltrain.support.arrays import derive
from rltrain.support.memory import require
from rltrain.training.build import Slot, Training, Wiring
from rltrain.training.device import COPIES_OF_ACTIVATION, COPIES_OF_WEIGHT, Hardware
from rltrain.training.learner import Updater

# The authority is the network's largest correction, in standard deviations of the base's commands.
# An agent that explores gets less, since its noise and its errors grow with its authority.
AUTHORITY_WITH_GRADIENTS = 5.0
AUTHORITY_WITHOUT = 1.0

# The check of memory allows for this many arrays of each kind at a time.
COPIES_OF_SIGNAL = 8  # The scenario, the actuators and the cost each keep a few.
COPIES_OF_JACOBIAN = 4  # Its columns are stacked and then cleaned, beside the last update's.


class TaskWiring(Wiring):
    POLICY = TaskPolicy
    OBSERVES_MOMENTS = False  # The base's own episodes set the normaliser, once.

    def __init__(
        self, settings: Settings, folder: RunFolder, display: Display, stack: ExitStack, slot: Slot
    ) -> None:
        """The plant shows its size first, since opening the environments allocates episodes."""
        source_of(settings.env).check()
        self.closed_loop = stack.enter_context(ClosedLoop(settings.env, training=True))
        self.scorer = Scorer(self.closed_loop)
        require(_memory_needs(settings, self.scorer), slot.claims)
        self.cards: dict[str, Scorecard] = {}  # A new run has scored its bases while tuning them.
        super().__init__(settings, folder, display, stack, slot)

    def spaces(self) -> Spaces:
        """The control law takes the place of the history. A new run tunes its bases here."""
        spaces = super().spaces()
        self.law = self._tuned_law() if self.is_new else self._stored_law()
        self.task_spaces = spaces._replace(memory=self.law)
        return self.task_spaces

    def _tuned_law(self) -> ControlLaw:
        env = self.settings.env
        self.display.say(f"Tuning a PID and an LQG for {env.id}")
        unrolls = ALGORITHMS[self.settings.algo.name].unrolls
        authority = AUTHORITY_WITH_GRADIENTS if unrolls else AUTHORITY_WITHOUT
        law, self.cards = design_controller(self.scorer, authority, env.history, self.display.warn)
        return law

    def _stored_law(self) -> ControlLaw:
        """A resumed run's network has learnt to correct that very base, and without a gate."""
        policies = tensor_file.load(self.folder.checkpoint, "checkpoint")["results"]["policies"]
        return TaskPolicy.load_memory(policies["latest"])._replace(gate=0.0)

    def training(
        self, spec: NetworkSpec, spaces: Spaces, memory: Memory, hardware: Hardware
    ) -> Training:
        settings = self.settings
        if ALGORITHMS[settings.algo.name].unrolls:
            training = Training(self._unroller(spec, hardware))
        else:
            training = super().training(spec, spaces, memory, hardware)
        self._start_from_base(training.updater)
        return training

    def _unroller(self, spec: NetworkSpec, hardware: Hardware) -> Unroller:
        settings = self.settings
        with borrowed_torch_generator(derive(settings.seed, "weights")):
            agent = APG(spec, settings.hparams)
        normalizer = Normalizer(spec.obs_size) if settings.network.normalize_obs else nn.Identity()
        warn = self.display.warn
        return Unroller(agent, normalizer, self.law, self.closed_loop, settings, hardware, warn)

    def selection(self, updater: Updater) -> Selection:
        settings = self.settings
        candidate = blank_policy(self.task_spaces, settings.algo, settings.network, kind=TaskPolicy)
        assert isinstance(candidate, TaskPolicy)
        return ModelSelection(settings, updater.policy, candidate, self.scorer, self.cards)

    @torch.no_grad()
    def _start_from_base(self, updater: Updater) -> None:
        """Sets the correction to zero, and scales the network's inputs by the base's episodes."""
        scale_correction(updater.agent, 0)
        if isinstance(updater.normalizer, Normalizer):
            memories = np.array(usual_episodes(self.closed_loop, self.law).memories[1:])
            is_played = self.closed_loop.simulation.is_played
            RunningMoments(updater.normalizer).observe(memories[is_played])


def _memory_needs(settings: Settings, scorer: Scorer) -> dict[str, int]:
    """Estimates the bytes of each large part of a run. A key names the part, and its remedy."""
    closed_loop = scorer.loop
    task = closed_loop.task
    model = closed_loop.model
    inputs = len(task.inputs)
    outputs = len(task.outputs)
    states = model.x.shape[1] if isinstance(model, StateModel) else 0
    drives = len(closed_loop.simulation.actuators.spans) * (inputs + len(task.disturbances))
    # These three sizes are in bytes, for one sample of one episode.
    sample = 8 * (states + COPIES_OF_SIGNAL * (drives + outputs))
    dead_time = max(ends(given.delay)[1] for given in task.signals.values()) / task.dt
    length = settings.env.history or min(SHORTEST_MEMORY + math.ceil(dead_time), LONGEST_MEMORY)
    memory = 4 * (length + SHORTEST_MEMORY) * (inputs + outputs)
    jacobian = 8 * COPIES_OF_JACOBIAN * (states + drives) * (states + outputs)

    effort = autotune.WHERE_FAST if model.is_fast else autotune.WHERE_SLOW
    # A base that passes a limit or misses a requirement is tuned further, on the scorer's episodes.
    has_bounds = any(y.has_limit for y in task.outputs.values())
    has_bounds |= any(signal.require for signal in task.signals.values())
    each = max(effort.episodes, len(scorer.seeds) * has_bounds)
    tuning = effort.population * each * task.steps * (sample + memory // 2)
    needs = {f"tuning on episodes of {task.steps:,} samples. Shorten duration or raise dt.": tuning}
    if not ALGORITHMS[settings.algo.name].unrolls:
        episodes = settings.env.num_envs * task.steps * sample
        return needs | {"the environments' episodes. Lower env.num_envs or duration.": episodes}
    network = Footprint.of(1, [memory // 4, *settings.network.hidden, inputs])
    if isinstance(model, StateModel) and model.is_linear:  # One Jacobian serves all samples.
        jacobian //= task.steps
    episode = task.steps * (2 * sample + memory + jacobian)
    episode += 4 * COPIES_OF_ACTIVATION * network.activations
    return needs | {
        "a batch. Lower hparams.batch_size or duration.": settings.hparams.batch_size * episode,
        "the network. Lower network.hidden.": 4 * COPIES_OF_WEIGHT * network.weights,
    }

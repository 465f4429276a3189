"""Wires a task's run: it starts from a tuned PID, and keeps the best controller that it has tried.

The first controller tried is the PID itself. So training that goes wrong, by a gradient that
explodes or a critic that errs, costs only time.
"""

import math
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rltrain.agents.base import Footprint, NetworkSpec, Selection, borrowed_torch_generator
from rltrain.config.algorithms import ALGORITHMS
from rltrain.config.schema import Settings
from rltrain.control import autotune, scenarios, settling
from rltrain.control.apg import APG, Unroller
from rltrain.control.autotune import (
    LONGEST_MEMORY,
    SHORTEST_MEMORY,
    design_controller,
    usual_episodes,
)
from rltrain.control.controller import ControlLaw, TaskPolicy
from rltrain.control.models.base import StateModel
from rltrain.control.simulation import ClosedLoop, RecordingController
from rltrain.envs.make import source_of
from rltrain.policy.history import Memory
from rltrain.policy.normalizer import Normalizer, RunningMoments
from rltrain.policy.policy import Spaces
from rltrain.replay.transitions import Steps
from rltrain.runs import tensor_file
from rltrain.runs.folder import RunFolder
from rltrain.runs.status import Display
from rltrain.support.arrays import derive
from rltrain.support.memory import require
from rltrain.training.build import Slot, Training, Wiring
from rltrain.training.device import COPIES_OF_ACTIVATION, COPIES_OF_WEIGHT, Hardware
from rltrain.training.learner import Updater

# The authority is the network's largest correction, in standard deviations of the PID's commands.
# An agent that explores gets less, since its noise and its errors grow with its authority.
AUTHORITY_WITH_GRADIENTS = 5.0
AUTHORITY_WITHOUT = 1.0

TRIALS = 20  # A run tries its policy this often. Each trial costs a few batches of episodes.
FAST_EPISODES = 128  # A trial has this many where the plant is compiled, so that they are cheap.
SLOW_EPISODES = 24
MOVE_EPISODES = 32  # The inputs' mean moves vary less than the cost, so fewer episodes do.
MOST_MOVES = 2.75  # A kept controller may move each input this many times as much as the PID.
FIRST_SEED = 2_000_000  # The episodes from this seed on neither tune the PID nor score anything.

# The check of memory allows for this many arrays of each kind at a time.
COPIES_OF_SIGNAL = 8  # The scenario, the actuators and the cost each keep a few.
COPIES_OF_JACOBIAN = 4  # Its columns are stacked and then cleaned, beside the last update's.


class TaskWiring(Wiring):
    POLICY = TaskPolicy
    OBSERVES_MOMENTS = False  # The PID's own episodes set the normaliser, once.

    def __init__(
        self, settings: Settings, folder: RunFolder, display: Display, stack: ExitStack, slot: Slot
    ) -> None:
        """The plant shows its size first, since opening the environments allocates episodes."""
        source_of(settings.env).check()
        self.closed_loop = stack.enter_context(ClosedLoop(settings.env, training=True))
        require(_memory_needs(settings, self.closed_loop), slot.claims)
        super().__init__(settings, folder, display, stack, slot)

    def spaces(self) -> Spaces:
        """The control law takes the place of the history. A new run tunes its PID here."""
        spaces = super().spaces()
        self.law = self._tuned_law() if self.is_new else self._stored_law()
        return spaces._replace(memory=self.law)

    def _tuned_law(self) -> ControlLaw:
        env = self.settings.env
        self.display.say(f"Tuning a PID for {env.id}")
        unrolls = ALGORITHMS[self.settings.algo.name].unrolls
        authority = AUTHORITY_WITH_GRADIENTS if unrolls else AUTHORITY_WITHOUT
        return design_controller(self.closed_loop, authority, env.history, self.display.warn)

    def _stored_law(self) -> ControlLaw:
        """A resumed run's network has learnt to correct that very PID."""
        policies = tensor_file.load(self.folder.checkpoint, "checkpoint")["results"]["policies"]
        return TaskPolicy.load_memory(policies["latest"])

    def training(
        self, spec: NetworkSpec, spaces: Spaces, memory: Memory, hardware: Hardware
    ) -> Training:
        settings = self.settings
        if ALGORITHMS[settings.algo.name].unrolls:
            training = Training(self._unroller(spec, hardware))
        else:
            training = super().training(spec, spaces, memory, hardware)
        self._start_from_pid(training.updater)
        return training

    def _unroller(self, spec: NetworkSpec, hardware: Hardware) -> Unroller:
        settings = self.settings
        with borrowed_torch_generator(derive(settings.seed, "weights")):
            agent = APG(spec, settings.hparams)
        normalizer = Normalizer(spec.obs_size) if settings.network.normalize_obs else nn.Identity()
        warn = self.display.warn
        return Unroller(agent, normalizer, self.law, self.closed_loop, settings, hardware, warn)

    def selection(self, updater: Updater) -> Selection:
        return ModelSelection(self.settings, updater.policy, self.law, self.closed_loop)

    @torch.no_grad()
    def _start_from_pid(self, updater: Updater) -> None:
        """Sets the correction to zero, and scales the network's inputs by the PID's episodes."""
        for name, network in updater.agent.named_modules():
            if "actor" in name and hasattr(network, "linears"):  # This finds its target too.
                for weights in network.linears[-1].parameters():
                    weights.zero_()
        if isinstance(updater.normalizer, Normalizer):
            memories = np.array(usual_episodes(self.closed_loop, self.law).memories[1:])
            is_played = self.closed_loop.simulation.is_played
            RunningMoments(updater.normalizer).observe(memories[is_played])


def _memory_needs(settings: Settings, closed_loop: ClosedLoop) -> dict[str, int]:
    """Estimates the bytes of each large part of a run. A key names the part, and its remedy."""
    task = closed_loop.task
    model = closed_loop.model
    inputs = len(task.inputs)
    outputs = len(task.outputs)
    states = model.x.shape[1] if isinstance(model, StateModel) else 0
    drives = len(closed_loop.simulation.actuators.spans) * (inputs + len(task.disturbances))
    # These three sizes are in bytes, for one sample of one episode.
    sample = 8 * (states + COPIES_OF_SIGNAL * (drives + outputs))
    dead_time = max(given.delay for given in task.inputs.values()) / task.dt
    length = settings.env.history or min(SHORTEST_MEMORY + math.ceil(dead_time), LONGEST_MEMORY)
    memory = 4 * (length + SHORTEST_MEMORY) * (inputs + outputs)
    jacobian = 8 * COPIES_OF_JACOBIAN * (states + drives) * (states + outputs)

    effort = autotune.WHERE_FAST if model.is_fast else autotune.WHERE_SLOW
    tuning = effort.population * effort.episodes * task.steps * (sample + memory // 2)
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


class ModelSelection(Selection):
    """Keeps the weights with the lowest cost on fixed validation episodes.

    A lower cost is not enough: the controller must also settle without an offset as often as the
    PID does, and move the inputs no more than a few times as much.
    """

    def __init__(
        self, settings: Settings, policy: nn.Module, law: ControlLaw, closed_loop: ClosedLoop
    ) -> None:
        super().__init__(policy)
        self.last_step = settings.steps
        self.closed_loop = closed_loop
        self.controller = RecordingController(law, self._correction, closed_loop.actions)
        model = closed_loop.model
        seeds = range(FIRST_SEED, FIRST_SEED + (FAST_EPISODES if model.is_fast else SLOW_EPISODES))
        self.randomised = scenarios.drawn(model, seeds, closed_loop.task.spread)
        self.nominal = scenarios.drawn(model, seeds[:MOVE_EPISODES])
        # The correction is still zero, so these are the PID's figures.
        self.kept = self._snapshot()
        self.kept_cost = self._cost()
        self.most_moves = MOST_MOVES * self._moves()
        self.fewest_settled = settling.settled_trials(closed_loop, self.controller)

    def observe(self, steps: Steps | None, before: int, total: int, earned: int) -> int:
        if total * TRIALS // self.last_step > before * TRIALS // self.last_step:
            cost = self._cost()
            if cost < self.kept_cost and self._is_well_behaved():
                self.kept = self._snapshot()
                self.kept_cost = cost
        return earned

    def weights(self) -> dict[str, Tensor]:
        return self.kept

    def _is_well_behaved(self) -> bool:
        settled = settling.settled_trials(self.closed_loop, self.controller)
        return settled >= self.fewest_settled and bool((self._moves() <= self.most_moves).all())

    def _cost(self) -> float:
        return float(self.closed_loop.run(self.controller, self.randomised).ranking_costs().mean())

    def _moves(self) -> np.ndarray:
        return self.closed_loop.run(self.controller, self.nominal).moves()

    @torch.no_grad()
    def _correction(self, memory: np.ndarray) -> np.ndarray:
        device = next(self.policy.parameters()).device
        return np.nan_to_num(self.policy(torch.from_numpy(memory).to(device)).cpu().numpy())

    def _snapshot(self) -> dict[str, Tensor]:
        return {name: tensor.clone() for name, tensor in self.policy.state_dict().items()}

    def state_dict(self) -> dict[str, Any]:
        return {"kept": self.kept, "merit": self.kept_cost}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.kept = {name: tensor.clone() for name, tensor in state["kept"].items()}
        self.kept_cost = state["merit"]

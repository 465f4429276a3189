"""Wires what only a control task has: its bench, its tuned PID, and a start from that PID.

A task's run keeps the best controller that it has tried, and the first is the PID itself.

So training that goes wrong, by a gradient that explodes or a critic that errs, costs only time.
A lower cost is not enough: a controller must also come to rest without an offset as often as the
PID does, and move the inputs no more than a few times as much.
"""

from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rltrain.agents.base import NetworkSpec, Schedule, borrowed_torch_generator
from rltrain.config.algorithms import ALGORITHMS
from rltrain.config.schema import Settings
from rltrain.control import scenarios, settling
from rltrain.control.apg import APG, Unroller
from rltrain.control.autotune import design_controller, usual_episodes
from rltrain.control.controller import ControlLaw
from rltrain.control.simulation import ClosedLoop, Learning
from rltrain.policy.normalizer import Normalizer, RunningMoments
from rltrain.replay.transitions import Steps
from rltrain.runs import tensor_file
from rltrain.runs.folder import RunFolder
from rltrain.runs.status import Display
from rltrain.support.arrays import derive
from rltrain.training.device import Hardware
from rltrain.training.learner import Learner

TRIALS = 20  # in a run
MOST_MOVES = 2.75  # times the PID's
FIRST_SEED = 2_000_000  # these episodes neither tune the PID nor score anything


class ModelSelection(Schedule):
    def __init__(
        self, settings: Settings, policy: nn.Module, loop: ControlLaw, bench: ClosedLoop
    ) -> None:
        super().__init__(settings.hparams, policy)
        self.last_step, self.bench = settings.steps, bench
        self.controller = Learning(loop, self._correction, bench.actions)
        seeds = range(FIRST_SEED, FIRST_SEED + (128 if bench.model.is_fast else 24))
        self.scenario = scenarios.drawn(bench.model, seeds, bench.task.spread)
        self.kept, self.merit = self._copy(), self._try()
        self.most_moves, self.rests = MOST_MOVES * self._moves(), self._rests()

    @torch.no_grad()
    def _correction(self, memory: np.ndarray) -> np.ndarray:
        device = next(self.policy.parameters()).device
        return np.nan_to_num(self.policy(torch.from_numpy(memory).to(device)).cpu().numpy())

    def _copy(self) -> dict[str, Tensor]:
        return {name: tensor.clone() for name, tensor in self.policy.state_dict().items()}

    def _try(self) -> float:
        return float(self.bench.run(self.controller, self.scenario).merits().mean())

    def _moves(self) -> np.ndarray:
        """Of each input, in episodes like those that are scored."""
        scenario = scenarios.drawn(self.bench.model, self.scenario.draws.seeds[:32])
        return self.bench.run(self.controller, scenario).moves()

    def _rests(self) -> int:
        """In how many of the trials."""
        return settling.settled_trials(self.bench, self.controller)

    def _is_fit(self) -> bool:
        return bool(self._rests() >= self.rests and (self._moves() <= self.most_moves).all())

    def observe(self, steps: Steps | None, before: int, total: int) -> None:
        super().observe(steps, before, total)
        is_due = total * TRIALS // self.last_step > before * TRIALS // self.last_step
        if is_due and (merit := self._try()) < self.merit and self._is_fit():
            self.kept, self.merit = self._copy(), merit

    def weights(self) -> dict[str, Tensor]:
        return self.kept

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"kept": self.kept, "merit": self.merit}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.kept = {name: tensor.clone() for name, tensor in state["kept"].items()}
        self.merit = state["merit"]


# The largest correction, in standard deviations of the PID's commands. An agent that explores gets
# less, since its noise and its errors grow with it.
AUTHORITY_WITH_GRADIENTS, AUTHORITY_WITHOUT = 5.0, 1.0


class TaskParts(NamedTuple):
    settings: Settings
    bench: ClosedLoop
    loop: ControlLaw

    @classmethod
    def open(
        cls, settings: Settings, folder: RunFolder, display: Display, stack: ExitStack
    ) -> "TaskParts":
        bench = stack.enter_context(ClosedLoop(settings.env, training=True))
        if folder.checkpoint.exists():  # the network has learnt to correct that very PID
            policies = tensor_file.load(folder.checkpoint, "checkpoint")["results"]["policies"]
            return cls(settings, bench, ControlLaw.from_description(policies["latest"]["loop"]))
        display.say(f"Tuning a PID for {settings.env.id}")
        unrolls = ALGORITHMS[settings.algo.name].unrolls
        authority = AUTHORITY_WITH_GRADIENTS if unrolls else AUTHORITY_WITHOUT
        return cls(
            settings, bench, design_controller(bench, authority, settings.env.history, display.warn)
        )

    def unroller(self, spec: NetworkSpec, hardware: Hardware, display: Display) -> Unroller:
        settings = self.settings
        with borrowed_torch_generator(derive(settings.seed, "weights")):
            agent = APG(spec, settings.hparams)
        normalizes = settings.network.normalize_obs
        normalizer = Normalizer(spec.obs_size) if normalizes else nn.Identity()
        return Unroller(agent, normalizer, self.loop, self.bench, settings, hardware, display.warn)

    def start_from_pid(self, learner: Learner | Unroller) -> ModelSelection:
        """The correction starts at zero, and its inputs are scaled as the PID's episodes are."""
        with torch.no_grad():
            for name, network in learner.agent.named_modules():
                if "actor" in name and hasattr(network, "linears"):  # its target too
                    for weights in network.linears[-1].parameters():
                        weights.zero_()
        if isinstance(learner.normalizer, Normalizer):
            memories = np.array(usual_episodes(self.bench, self.loop).memories[1:])
            RunningMoments(learner.normalizer).observe(memories[self.bench.simulation.is_played])
        return ModelSelection(self.settings, learner.policy, self.loop, self.bench)

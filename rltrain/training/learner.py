"""Runs the agent on its device: samples a batch and updates, eagerly or as a recorded graph."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from rltrain.accel.graphs import CaptureFailed, Inference, Replay, capture
from rltrain.accel.mlp import tuned
from rltrain.agents.base import Agent, Phase
from rltrain.errors import RunFailed
from rltrain.policy import controller
from rltrain.replay.buffer import ReplayBuffer
from rltrain.replay.samplers import Uniform
from rltrain.seeding import borrowed_torch_generator, derive
from rltrain.settings import Settings
from rltrain.training.hardware import Hardware

DIVERGED = (
    "training has diverged. Lower hparams.critic_lr and hparams.actor_lr, scale the rewards down, "
    "or set network.normalize_obs=true."
)


class Learner:
    def __init__(
        self,
        agent: Agent,
        normalizer: nn.Module,
        buffer: ReplayBuffer,
        sampler: Uniform,
        settings: Settings,
        hardware: Hardware,
        warn: Callable[[str], None],
    ) -> None:
        self.agent, self.buffer, self.sampler = agent.eval(), buffer, sampler
        self.normalize = normalizer.forward
        self.controller = controller(normalizer, agent.behaviour())
        self.settings, self.device, self.warn = settings, hardware.device, warn
        self.tuned = tuned(hardware.tuning)
        self.generators = [sampler.generator, agent.generator]
        self.has_users_network = bool(settings.network.actor or settings.network.critic)
        self.updates = 0
        self.sums = {name: torch.zeros((), device=self.device) for name in agent.METRICS}
        self.counts = dict.fromkeys(agent.METRICS, 0)
        # The user's Python may branch or count where no recording can see. On a GPU the gain is
        # too large to give up, and such code fails to record or fails the check.
        on_cpu = self.device.type == "cpu" and not self.has_users_network
        self.use_graphs = settings.graphs and (on_cpu or self.device.type == "cuda")
        self.graphs: dict[Phase, Replay] = {}
        self.measured: dict[Phase, list[str]] = {}
        self.inference: Inference | None = None

    def update(self) -> None:
        phase = self.agent.phase(self.updates + 1)
        if self.use_graphs and phase not in self.graphs:
            with self.tuned, self._mode(), self._or_eagerly():
                update = partial(self._update, phase)
                self.graphs[phase] = capture(update, self, self.generators, self.has_users_network)
        with self.tuned, self._mode():
            if self.use_graphs:
                self.graphs[phase]()
            else:
                self._update(phase)
        for name in self.measured[phase]:
            self.counts[name] += 1
        self.updates += 1
        self.sampler.after_update(self.updates)

    def _update(self, phase: Phase) -> None:
        indices = self.sampler.sample(self.settings.hparams.batch_size)
        batch = self.buffer.gather(indices)
        obs, next_obs = self.normalize(batch.obs), self.normalize(batch.next_obs)
        metrics, td_error = self.agent.update(batch._replace(obs=obs, next_obs=next_obs), phase)
        self.sampler.learned(indices, td_error)
        for name, value in metrics.items():
            self.sums[name].add_(value)
        self.measured[phase] = list(metrics)

    def act(self, obs: np.ndarray) -> np.ndarray:
        """Noise-free actions, a row for each environment."""
        if self.use_graphs and self.inference is None:
            with self._or_eagerly():
                self.inference = Inference(self.controller, torch.tensor(obs, device=self.device))
        if self.inference:
            return self.inference(obs)
        with torch.no_grad():
            return self.controller(torch.from_numpy(obs).to(self.device)).cpu().numpy()

    @torch.no_grad()
    def value(self, obs: np.ndarray, action: np.ndarray) -> np.ndarray:
        states, actions = (torch.from_numpy(x).to(self.device) for x in (obs, action))
        return self.agent.value(self.normalize(states), actions).cpu().numpy()

    def take_means(self) -> dict[str, float]:
        """Each metric's mean since the last call."""
        self.check_finite()
        means = {name: self.sums[name].item() / n for name, n in self.counts.items() if n}
        for name, total in self.sums.items():
            total.zero_()
            self.counts[name] = 0
        return means

    def check_finite(self) -> None:
        for name, total in self.sums.items():
            if not total.isfinite():
                raise RunFailed(f"{name} is {total.item()}: {DIVERGED}")
        if not torch.stack([p.isfinite().all() for p in self.agent.parameters()]).all():
            raise RunFailed(f"the weights are not finite: {DIVERGED}")

    def _mode(self) -> AbstractContextManager[None]:
        return self._training_mode() if self.has_users_network else nullcontext()

    @contextmanager
    def _training_mode(self) -> Iterator[None]:
        """The user's layers may hold dropout or batch statistics; rltrain's own hold neither."""
        seed = derive(self.settings.seed, "dropout", self.updates)
        self.agent.train()
        try:
            with borrowed_torch_generator(seed, self.device):
                yield
        finally:
            self.agent.eval()

    @contextmanager
    def _or_eagerly(self) -> Iterator[None]:
        try:
            yield
        except CaptureFailed as error:
            self.use_graphs = False
            self.warn(f"Training eagerly, which is slower: a graph cannot be recorded ({error}).")

    def state_dict(self) -> dict[str, Any]:
        return {
            "agent": self.agent.state_dict(),
            "sampler": self.sampler.state_dict(),
            "device": self.device.type,
            "generators": [generator.get_state() for generator in self.generators],
            "updates": self.updates,
            "sums": self.sums,
            "counts": self.counts,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.agent.load_state_dict(state["agent"])
        self.sampler.load_state_dict(state["sampler"])
        self.updates, self.counts = state["updates"], dict(state["counts"])
        for name, total in self.sums.items():
            total.copy_(state["sums"][name])
        for i, generator in enumerate(self.generators):
            if state["device"] == self.device.type:
                generator.set_state(state["generators"][i].clone())
            else:  # each kind of device has its own kind of generator
                generator.manual_seed(derive(self.settings.seed, "moved", i, self.updates))

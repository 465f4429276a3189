"""Runs the agent on its device: samples a batch and updates, eagerly or from a recording.

Sums the update's metrics on the device, so that they are read only when they are logged.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from rltrain.agents.base import Agent, Metrics, Phase
from rltrain.agents.networks import Arithmetic
from rltrain.agents.optimizer import deaf_to_rounding
from rltrain.agents.traceable import UsersCode
from rltrain.compiler.capture import Backend, CaptureFailed, Effects, Inference, capture
from rltrain.compiler.program import Function
from rltrain.policy.actions import refuse_nan
from rltrain.policy.normalizer import normalized
from rltrain.replay.buffer import Replay
from rltrain.replay.store import Batch
from rltrain.support.arrays import Array, on_host
from rltrain.support.errors import RltrainError, RunFailed
from rltrain.training.device import Hardware
from rltrain.training.reward_scale import RewardScale


class Meter:
    def __init__(self, names: Iterable[str], device: torch.device) -> None:
        """A user's agent may add further names."""
        self.device = device
        self.sums: dict[str, Tensor] = {}
        self.counts: dict[str, int] = {}
        for name in names:
            self._total(name)

    def _total(self, name: str) -> Tensor:
        if name not in self.sums:
            self.sums[name], self.counts[name] = torch.zeros((), device=self.device), 0
        return self.sums[name]

    def add(self, metrics: Metrics) -> None:
        """This is part of the recorded update, and `count` is not."""
        for name, value in metrics.items():
            self._total(name).add_(value)

    def count(self, names: Iterable[str]) -> None:
        for name in names:
            self.counts[name] += 1

    def forget_uncounted(self) -> None:
        """After an update that was only a trial."""
        for name, count in self.counts.items():
            if not count:
                self.sums[name].zero_()

    def take_means(self) -> dict[str, float]:
        """Each metric's mean since the last call."""
        means = {name: self.sums[name].item() / n for name, n in self.counts.items() if n}
        self.counts = dict.fromkeys(self.counts, 0)
        self.forget_uncounted()
        return means

    def state_dict(self) -> dict[str, Any]:
        return {"sums": self.sums, "counts": self.counts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, total in state["sums"].items():
            self._total(name).copy_(total)
        self.counts |= state["counts"]


DIVERGED = (
    "training has diverged. Lower hparams.critic_lr and hparams.actor_lr, or try preset=auto, "
    "which scales rewards and observations."
)
FORESEEN = 2_000  # updates, whose phases are recorded before the first step


class Updater(Protocol):
    """What updates a policy: a `Learner` from replay, or APG through a task's model."""

    agent: Any
    normalizer: nn.Module
    policy: Any  # This is the live network, behind the normaliser.
    updates: int
    seconds_per_update: float
    backends: list[Backend]  # The first is in use. Without any, updates run eagerly.

    @property
    def backend(self) -> str: ...

    def prepare(self, updates: int, obs: np.ndarray | None) -> None:
        """Compiles what the next `updates` need, and acting on inputs like `obs`."""

    def update(self, progress: float, sigma: float) -> None:
        """`progress` runs from 0 to 1, and sets the learning rates. `sigma` is the noise's."""

    def take_means(self) -> dict[str, float]:
        """Returns each metric's mean since the last call."""

    def check_finite(self) -> None:
        """Raises if training has diverged."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Learner:
    def __init__(
        self,
        agent: Agent,
        normalizer: nn.Module,
        reward_scale: RewardScale | None,
        replay: Replay,
        hardware: Hardware,
        users_code: UsersCode | None,
        warn: Callable[[str], None],
    ) -> None:
        self.agent, self.normalizer, self.replay = agent.eval(), normalizer, replay
        self.reward_scale = reward_scale
        self.behaviour = normalized(normalizer, agent.behaviour())
        self.policy = normalized(normalizer, agent.policy())
        self.device, self.backends = hardware.device, list(hardware.backends)
        self.arithmetic = Arithmetic(hardware.bf16)
        self.users_code, self.is_checked, self.warn = users_code, users_code is None, warn
        if users_code and users_code.fault:
            self._train_eagerly(users_code.fault)
        self.updates, self.seconds_per_update = 0, 0.0
        self.meter = Meter(agent.METRICS, self.device)
        self.measured: dict[Phase, list[str]] = {}  # the metrics that each phase gives
        self.recordings: dict[Phase, Function] = {}
        self.inference: Inference | None = None

    @property
    def backend(self) -> str:
        """The name of the one in use. Eager updates run through torch too."""
        return self.backends[0].name if self.backends else "torch"

    def prepare(self, updates: int, obs: np.ndarray | None) -> None:
        """Records what the next `updates` need, which would otherwise stall a moving plant.

        `obs` has the shape that `act` will be given.
        """
        numbers = range(self.updates, self.updates + min(updates, FORESEEN))
        after_warmup = range(self.agent.hparams.critic_warmup, self.updates + updates)[:FORESEEN]
        if not self.backends:
            return
        try:
            with self.replay.with_some_rows():
                for phase in dict.fromkeys(map(self._phase, [*numbers, *after_warmup])):
                    self._record(phase)
                self._time_updates()
            if obs is not None:
                self._record_acting(obs)
        except Exception as error:
            # The user's code may object to made-up rows. If real ones fail too, that is raised.
            if isinstance(error, RltrainError) or not self.users_code:
                raise

    def _time_updates(self) -> None:
        """For an estimate of the run's time before its first update."""
        start, began = self.effects().snapshot(), time.perf_counter()
        with self.arithmetic, self._mode():
            for update in self.recordings.values():
                update()
        self.seconds_per_update = (time.perf_counter() - began) / max(len(self.recordings), 1)
        self.effects().restore(start)

    def close(self) -> None:
        """On a GPU, a recording that is collected while a later run makes its own spoils that."""
        self.recordings, self.inference = {}, None

    def _phase(self, done: int) -> Phase:
        phase = self.agent.phase(done + 1)
        return phase._replace(actor=False) if done < self.agent.hparams.critic_warmup else phase

    def _record(self, phase: Phase) -> None:
        if self.backends and not self.is_checked:
            self._check_users_code()
        while self.backends and phase not in self.recordings:
            steady = deaf_to_rounding(self.agent)
            with self.arithmetic, self._mode(), self._or_next_backend(), steady:
                self.recordings[phase] = capture(
                    partial(self._update, phase),
                    self.effects(),
                    self.backends[0],
                    self.users_code is not None,
                )

    def _record_acting(self, obs: np.ndarray) -> None:
        while self.backends and self.inference is None:
            with self._or_next_backend():
                example = torch.tensor(obs, device=self.device)
                self.inference = Inference(self.behaviour, example, self.backends[0])

    def update(self, progress: float = 0.0, sigma: float = 0.0) -> None:
        """`progress` runs from 0 to 1, and sets the learning rates. `sigma` is the noise's."""
        self.agent.set_noise(sigma)
        self.agent.set_progress(progress, self.updates)
        if self.reward_scale:
            self.reward_scale.prepare(self.replay)
        if (phase := self._phase(self.updates)) not in self.recordings:
            self._record(phase)
        update = self.recordings.get(phase) or partial(self._update, phase)
        with self.arithmetic, self._mode():
            update()
        self.meter.count(self.measured[phase])
        self.updates += 1
        self.replay.after_update(self.updates)

    def _update(self, phase: Phase) -> None:
        batch, indices = self.replay.sample()
        batch = self._in_agents_units(batch)
        metrics, td_error = self.agent.update(batch, phase)
        self.agent.update_extras(batch)
        if self.reward_scale:
            metrics = self.reward_scale.metrics(metrics, self.agent.ACTOR_LOSS_IS_MINUS_Q)
        self.replay.update(indices, td_error)
        metrics, self.agent.logged = self.agent.logged | metrics, {}
        self.meter.add(metrics)
        self.measured[phase] = list(metrics)

    def _in_agents_units(self, batch: Batch) -> Batch:
        obs, next_obs = self.normalizer(batch.obs), self.normalizer(batch.next_obs)
        successor = (
            next_obs if batch.successor is batch.next_obs else self.normalizer(batch.successor)
        )
        batch = replace(batch, obs=obs, next_obs=next_obs, successor=successor)
        return self.reward_scale.scaled(batch) if self.reward_scale else batch

    def effects(self) -> Effects:
        """All that an update changes."""
        tensors = [*self.meter.sums.values(), *self.replay.updated_tensors()]
        generators = [self.replay.generator, self.agent.generator]
        if self.users_code:
            generators.append(self.users_code.generator)
            tensors += self.users_code.tensors()
        return Effects(self.agent, tensors, generators)

    def act(self, obs: Array) -> Array:
        """The actor's outputs, a row for each copy, where the observations are."""
        outputs: Array
        if isinstance(obs, np.ndarray):
            if self.inference is None:
                self._record_acting(obs)
            outputs = self.inference(obs) if self.inference else on_host(self._act_eagerly(obs))
        else:
            outputs = self._act_eagerly(obs).to(obs.device)
        try:
            refuse_nan(outputs)
        except RunFailed:
            self.check_finite()  # divergence is the likelier cause
            raise
        return outputs

    @torch.no_grad()
    def _act_eagerly(self, obs: Array) -> torch.Tensor:
        return self.behaviour(torch.as_tensor(obs).to(self.device))

    @torch.no_grad()
    def value(self, obs: np.ndarray, action: np.ndarray) -> np.ndarray:
        rows = max(2**22 // obs.shape[1], 1)  # a whole episode's feature maps may not fit
        parts = (torch.from_numpy(x).to(self.device).split(rows) for x in (obs, action))
        q = torch.cat(
            [self.agent.value(self.normalizer(s), a) for s, a in zip(*parts, strict=True)]
        )
        return (self.reward_scale.value(q) if self.reward_scale else q).cpu().numpy()

    def take_means(self) -> dict[str, float]:
        """Each metric's mean since the last call."""
        self.check_finite()
        return self.meter.take_means()

    def check_finite(self) -> None:
        for name in self.agent.METRICS:
            if not (total := self.meter.sums[name]).isfinite():
                raise RunFailed(f"{name} is {total.item()}: {DIVERGED}")
        if not torch.stack([p.isfinite().all() for p in self.agent.parameters()]).all():
            raise RunFailed(f"the weights are not finite: {DIVERGED}")

    def _mode(self) -> AbstractContextManager[None]:
        return self.users_code.running(self.updates) if self.users_code else nullcontext()

    def _check_users_code(self) -> None:
        """Once, before the first recording."""
        assert self.users_code
        phases = (Phase(actor=True, targets=True), Phase(actor=False, targets=False))
        updates: list[Function] = [partial(self._update, phase) for phase in phases]
        try:
            with self.arithmetic, self._mode():
                reason = self.users_code.why_not_recorded(updates, self.effects)
        finally:
            self.meter.forget_uncounted()
        self.is_checked = True
        if reason:
            self._train_eagerly(reason)

    def _train_eagerly(self, reason: str) -> None:
        if self.backends:
            self.warn(
                f"Training eagerly, which is slower: your code cannot be recorded ({reason})."
            )
        self.backends, self.inference = [], None

    @contextmanager
    def _or_next_backend(self) -> Iterator[None]:
        try:
            yield
        except CaptureFailed as error:
            failed, *self.backends = self.backends
            self.recordings, self.inference = {}, None
            if failed.name == "native":
                self.warn(f"Training through torch, which is slower: compiling failed ({error}).")
            else:
                self.warn(
                    f"Training eagerly, which is slower: the update cannot be recorded ({error})."
                )

    def state_dict(self) -> dict[str, Any]:
        return {
            "agent": self.agent.state_dict(),
            "normalizer": self.normalizer.state_dict(),
            "generator": self.agent.generator.get_state(),
            "reward_scale": self.reward_scale and self.reward_scale.state_dict(),
            "own": self.users_code.state_dict() if self.users_code else {},
            "updates": self.updates,
            **self.meter.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.agent.load_state_dict(state["agent"])
        self.normalizer.load_state_dict(state["normalizer"])
        self.agent.generator.set_state(state["generator"].clone())
        if self.reward_scale:
            self.reward_scale.load_state_dict(state["reward_scale"])
        if self.users_code:
            self.users_code.load_state_dict(state["own"])
        self.meter.load_state_dict(state)
        self.updates = state["updates"]

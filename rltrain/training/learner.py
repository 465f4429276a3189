"""Runs the agent on its device: samples a batch from replay and updates, and acts.

The update is written once, in `Learner._update`. Each of its phases (with or without the actor's
step, say) is compiled to a graph, which then runs without that Python. Where no backend can
compile the update, it runs eagerly.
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
from rltrain.compiler.capture import (
    Backend,
    CaptureFailed,
    Effects,
    Inference,
    capture,
    is_flushing_denormals,
)
from rltrain.compiler.program import Function
from rltrain.policy.actions import refuse_nan
from rltrain.policy.normalizer import normalized
from rltrain.replay.buffer import Replay
from rltrain.replay.transitions import Batch
from rltrain.support.arrays import Array, on_host
from rltrain.support.errors import RltrainError, RunFailed
from rltrain.training.device import Hardware
from rltrain.training.reward_scale import RewardScale

# The phases of this many updates are compiled before the first step. A rarer phase is compiled
# when it first comes up.
UPDATES_AHEAD = 2_000
# `value` gives the critic this many numbers at a time, since an episode of pictures may not fit.
VALUE_CHUNK = 2**22
DIVERGED = (
    "training has diverged. Lower hparams.critic_lr and hparams.actor_lr, or try preset=auto, "
    "which scales rewards and observations."
)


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
    """The `Updater` of every algorithm that learns from replay."""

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
        """`users_code` is given if the agent or one of its networks is the user's own."""
        self.agent = agent.eval()
        self.normalizer = normalizer
        self.reward_scale = reward_scale
        # This puts a critic's Q in the units of the environment's rewards.
        self.unscaled: Callable[[Tensor], Tensor] = (
            reward_scale.value if reward_scale else torch.clone
        )
        self.replay = replay
        self.users_code = users_code
        self.warn = warn
        self.behaviour = normalized(normalizer, agent.behaviour())
        self.policy = normalized(normalizer, agent.policy())
        self.device = hardware.device
        self.arithmetic = Arithmetic(hardware.bf16)
        self.updates = 0
        self.seconds_per_update = 0.0
        self.meter = Meter(agent.METRICS, self.device)
        self.metric_names: dict[Phase, list[str]] = {}
        self.backends = list(hardware.backends)
        self.graphs: dict[Phase, Function] = {}  # Each phase has its own compiled graph.
        self.inference: Inference | None = None  # This is `behaviour`, compiled.
        self.has_checked_users_code = False
        # Callbacks and `load_agent` offer these two. They are no part of the agent's state.
        for name, tool in {"normalizer": normalizer, "unscaled": self.unscaled}.items():
            if not hasattr(agent, name):
                vars(agent)[name] = tool
        if users_code and users_code.fault:
            self._train_eagerly(users_code.fault)

    @property
    def backend(self) -> str:
        """The name of the backend in use. Eager updates run through torch too."""
        return self.backends[0].name if self.backends else "torch"

    def update(self, progress: float = 0.0, sigma: float = 0.0) -> None:
        self.agent.set_noise(sigma)
        self.agent.set_progress(progress, self.updates)
        if self.reward_scale:
            self.reward_scale.prepare(self.replay)
        phase = self._phase(self.updates)
        if phase not in self.graphs:
            self._compile(phase)
        with self._users_context():
            if self.agent.has_own_schedule:
                self._follow_own_schedule(progress)
            if phase in self.graphs:
                _run_graph(self.graphs[phase])
            else:
                with self.arithmetic:
                    self._update(phase)
        self.meter.count(self.metric_names[phase])
        self.updates += 1
        self.replay.after_update(self.updates)

    @torch.no_grad()
    def _follow_own_schedule(self, progress: float) -> None:
        """Calls a variant's `before_update`, and logs what that has logged or done to the rates."""
        agent = self.agent
        agent.before_update(self.updates + 1, progress)
        assert agent.lr_share is not None
        metrics = agent.logged | {
            "hparams/actor_lr": agent.lr_share * agent.hparams.actor_lr,
            "hparams/critic_lr": agent.lr_share * agent.hparams.critic_lr,
        }
        agent.logged = {}
        self.meter.add(metrics)
        self.meter.count(metrics)

    def _update(self, phase: Phase) -> None:
        """Makes one gradient step. This is the function that is compiled."""
        batch, indices = self.replay.sample()
        batch = self._in_agents_units(batch)
        self.agent.note_terminations(batch)
        metrics, td_error = self.agent.update(batch, phase)
        self.agent.update_extras(batch)
        if self.reward_scale:
            metrics = self.reward_scale.metrics(metrics, self.agent.ACTOR_LOSS_IS_MINUS_Q)
        self.replay.update(indices, td_error)
        metrics = self.agent.logged | metrics
        self.agent.logged = {}
        self.meter.add(metrics)
        self.metric_names[phase] = list(metrics)

    def _in_agents_units(self, batch: Batch) -> Batch:
        """Normalises the observations and scales the rewards, which replay keeps raw."""
        obs = self.normalizer(batch.obs)
        next_obs = self.normalizer(batch.next_obs)
        is_one_step = batch.successor is batch.next_obs
        successor = next_obs if is_one_step else self.normalizer(batch.successor)
        batch = replace(batch, obs=obs, next_obs=next_obs, successor=successor)
        return self.reward_scale.scaled(batch) if self.reward_scale else batch

    def _phase(self, updates_done: int) -> Phase:
        phase = self.agent.phase(updates_done + 1)
        if updates_done < self.agent.hparams.critic_warmup:
            return phase._replace(actor=False)
        return phase

    def _users_context(self) -> AbstractContextManager[None]:
        """Seeds the generators that the user's own layers, such as dropout, draw from."""
        return self.users_code.running(self.updates) if self.users_code else nullcontext()

    def act(self, obs: Array) -> Array:
        """Returns the actor's outputs, in the same kind of array as `obs`."""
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
            self.check_finite()  # Divergence is the likelier cause, and has the better message.
            raise
        return outputs

    @torch.no_grad()
    def _act_eagerly(self, obs: Array) -> Tensor:
        return self.behaviour(torch.as_tensor(obs).to(self.device))

    @torch.no_grad()
    def value(self, obs: np.ndarray, action: np.ndarray) -> np.ndarray:
        """Returns the first critic's Q for each row, in the units of the environment's rewards."""
        rows = max(VALUE_CHUNK // obs.shape[1], 1)
        obs_chunks = torch.from_numpy(obs).to(self.device).split(rows)
        action_chunks = torch.from_numpy(action).to(self.device).split(rows)
        chunks = zip(obs_chunks, action_chunks, strict=True)
        q = torch.cat([self.agent.value(self.normalizer(s), a) for s, a in chunks])
        return self.unscaled(q).cpu().numpy()

    def take_means(self) -> dict[str, float]:
        self.check_finite()
        return self.meter.take_means()

    def check_finite(self) -> None:
        for name in self.agent.METRICS:
            total = self.meter.sums[name]
            if not total.isfinite():
                raise RunFailed(f"{name} is {total.item()}: {DIVERGED}")
        if not torch.stack([p.isfinite().all() for p in self.agent.parameters()]).all():
            raise RunFailed(f"the weights are not finite: {DIVERGED}")

    def prepare(self, updates: int, obs: np.ndarray | None) -> None:
        if not self.backends:
            return
        end = self.updates + updates
        next_updates = range(self.updates, end)[:UPDATES_AHEAD]
        after_critic_warmup = range(self.agent.hparams.critic_warmup, end)[:UPDATES_AHEAD]
        phases = dict.fromkeys(self._phase(n) for n in [*next_updates, *after_critic_warmup])
        try:
            with self.replay.with_some_rows():
                for phase in phases:
                    self._compile(phase)
                self._time_updates()
            if obs is not None:
                self._record_acting(obs)
        except Exception as error:
            # The user's code may object to made-up transitions. If it fails on real ones too,
            # that error is raised then.
            if isinstance(error, RltrainError) or not self.users_code:
                raise

    def _time_updates(self) -> None:
        """Tries each graph once, so that the time left can be estimated in warm-up."""
        snapshot = self.effects().snapshot()
        start = time.perf_counter()
        with self._users_context():
            for graph in self.graphs.values():
                _run_graph(graph)
        self.seconds_per_update = (time.perf_counter() - start) / max(len(self.graphs), 1)
        self.effects().restore(snapshot)

    def _compile(self, phase: Phase) -> None:
        """Compiles one phase of the update, with the first backend that can."""
        if self.backends and self.users_code and not self.has_checked_users_code:
            self._check_users_code(self.users_code)
        while self.backends and phase not in self.graphs:
            with (
                self.arithmetic,
                self._users_context(),
                self._dropping_failed_backend(),
                deaf_to_rounding(self.agent),
            ):
                update = partial(self._update, phase)
                is_opaque = self.users_code is not None
                graph = capture(update, self.effects(), self.backends[0], is_opaque)
                self.graphs[phase] = graph

    def _record_acting(self, obs: np.ndarray) -> None:
        while self.backends and self.inference is None:
            with self._dropping_failed_backend():
                example = torch.tensor(obs, device=self.device)
                self.inference = Inference(self.behaviour, example, self.backends[0])

    def effects(self) -> Effects:
        """Returns all that an update changes, so that a trial update can be undone."""
        tensors = [*self.meter.sums.values(), *self.replay.updated_tensors()]
        generators = [self.replay.generator, self.agent.generator]
        if self.users_code:
            generators.append(self.users_code.generator)
            tensors += self.users_code.tensors()
        return Effects(self.agent, tensors, generators)

    def _check_users_code(self, users_code: UsersCode) -> None:
        """Falls back to eager updates if a compiled graph would skip some of the user's Python."""
        phases = (Phase(actor=True, targets=True), Phase(actor=False, targets=False))
        updates: list[Function] = [partial(self._update, phase) for phase in phases]
        try:
            with self.arithmetic, self._users_context():
                reason = users_code.why_not_recorded(updates, self.effects)
        finally:
            self.meter.forget_uncounted()
        self.has_checked_users_code = True
        if reason:
            self._train_eagerly(reason)

    def _train_eagerly(self, reason: str) -> None:
        if self.backends:
            self.warn(
                "Training eagerly, which is slower: your code cannot become a compiled graph "
                f"({reason})."
            )
        self.backends = []
        self.inference = None

    @contextmanager
    def _dropping_failed_backend(self) -> Iterator[None]:
        try:
            yield
        except CaptureFailed as error:
            failed = self.backends.pop(0)
            self.drop_graphs()
            if failed.name == "native":
                self.warn(f"Training through torch, which is slower: compiling failed ({error}).")
            else:
                self.warn(
                    "Training eagerly, which is slower: the update cannot become a compiled graph "
                    f"({error})."
                )

    def drop_graphs(self) -> None:
        self.graphs = {}
        self.inference = None

    def state_dict(self) -> dict[str, Any]:
        return {
            "agent": self.agent.state_dict(),
            "normalizer": self.normalizer.state_dict(),
            "generator": self.agent.generator.get_state(),
            "reward_scale": self.reward_scale.state_dict() if self.reward_scale else None,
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


def _run_graph(graph: Function) -> None:
    """Runs a compiled update with denormal numbers taken as zero, as an eager update runs.

    The graph has its precision built in, but this flag belongs to the CPU's thread. The user's
    simulator shares that thread, so the flag is put back.
    """
    was_flushing = is_flushing_denormals()
    torch.set_flush_denormal(True)
    try:
        graph()
    finally:
        torch.set_flush_denormal(was_flushing)


class Meter:
    """Sums the update's metrics on the device, so that they are read only when they are logged."""

    def __init__(self, names: Iterable[str], device: torch.device) -> None:
        self.device = device
        self.sums: dict[str, Tensor] = {}
        self.counts: dict[str, int] = {}
        for name in names:
            self._sum_of(name)

    def _sum_of(self, name: str) -> Tensor:
        """Starts the sum if the name is new, since a user's agent may log names of its own."""
        if name not in self.sums:
            self.sums[name] = torch.zeros((), device=self.device)
            self.counts[name] = 0
        return self.sums[name]

    def add(self, metrics: Metrics) -> None:
        """Adds to the sums. This is part of the compiled graph, which cannot do the counting."""
        for name, value in metrics.items():
            self._sum_of(name).add_(value)

    def count(self, names: Iterable[str]) -> None:
        for name in names:
            self.counts[name] += 1

    def forget_uncounted(self) -> None:
        """Clears the sums that have no count, such as those that a trial update has left."""
        for name, count in self.counts.items():
            if not count:
                self.sums[name].zero_()

    def take_means(self) -> dict[str, float]:
        """Returns each metric's mean since the last call."""
        means = {name: self.sums[name].item() / n for name, n in self.counts.items() if n}
        self.counts = dict.fromkeys(self.counts, 0)
        self.forget_uncounted()
        return means

    def state_dict(self) -> dict[str, Any]:
        return {"sums": self.sums, "counts": self.counts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, total in state["sums"].items():
            self._sum_of(name).copy_(total)
        self.counts |= state["counts"]

"""Runs an agent that learns through a task's model. It takes the place of the `Learner`.

Analytic policy gradients: backpropagation through time, through a model of the plant.

An update plays a batch of closed loops from start to end, with noise, disturbances and the spread.
Then it goes back through them a step at a time, and descends the task's cost. There is no critic.
`d_x` is the cost's derivative by x.

How a cost depends on a process's inputs: the chain rule, from the last step to the first.

A task's controller whose step is compiled twice: forwards, and backwards for its gradient.
"""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rltrain.agents.base import ActorClass, NetworkSpec, share_of_rate
from rltrain.agents.networks import ActorMLP, Arithmetic
from rltrain.agents.optimizer import Adam
from rltrain.compiler.capture import Backend, CaptureFailed, Effects, capture
from rltrain.compiler.program import Function
from rltrain.config.schema import Hparams, Settings
from rltrain.control import scenarios
from rltrain.control.autotune import FIRST_SEED, pid_alone
from rltrain.control.controller import ControlLaw
from rltrain.control.models.base import StateModel
from rltrain.control.scenarios import Scenario
from rltrain.control.simulation import ClosedLoop, Simulation
from rltrain.policy.actions import Actions
from rltrain.policy.base import Readings
from rltrain.policy.normalizer import normalized
from rltrain.support.arrays import converted, derive
from rltrain.support.errors import RunFailed
from rltrain.training.device import Hardware


class CompiledLoop:
    """It keeps the memory of every step. `d_x` is a cost's derivative by x."""

    def __init__(self, loop: ControlLaw, network: nn.Module, actions: Actions, copies: int) -> None:
        self.loop, self.network, self.actions = loop, network, actions
        self.in_torch: ControlLaw = converted(loop, torch.from_numpy)
        # A recording works on fixed tensors. These arrays are the same memory.
        sizes = loop.size, loop.size, loop.obs_size, loop.obs_size
        self.tensors = [torch.zeros(copies, size) for size in sizes]
        self.memory, self.d_memory, self.obs, self.d_obs = (t.numpy() for t in self.tensors)
        self.forwards: Function = self._forwards
        self.backwards: Function = self._backwards

    def compile(self, backend: Backend, gradient: Tensor) -> None:
        """`gradient` is where that of the network's weights is summed."""
        rng = np.random.default_rng(0)  # each recording is checked on these numbers
        self.obs[:] = self.loop.centre + self.loop.width * rng.normal(0, 0.01, self.obs.shape)
        self.memory[:] = self.loop.start(self.obs)
        self.d_memory[:] = rng.normal(size=self.d_memory.shape)
        effects = Effects(nn.Module(), [*self.tensors, gradient], [])
        self.forwards, self.backwards = (
            capture(function, effects, backend, False)
            for function in (self._forwards, self._backwards)
        )

    def _step(self, memory: Tensor, obs: Tensor) -> Tensor:
        memory = self.in_torch.sense(memory, obs)
        return self.in_torch.act(memory, self.network(memory))

    @torch.no_grad()
    def _forwards(self) -> None:
        memory, _, obs, _ = self.tensors
        memory.copy_(self._step(memory, obs))

    def _backwards(self) -> None:
        memory, d_memory, obs, d_obs = self.tensors
        memory, obs = memory.detach().requires_grad_(), obs.detach().requires_grad_()
        (self._step(memory, obs) * d_memory).sum().backward()
        assert memory.grad is not None and obs.grad is not None
        d_memory.copy_(memory.grad)
        d_obs.copy_(obs.grad)

    def reset(self) -> None:
        self.past: list[tuple[np.ndarray, np.ndarray]] = []
        self.d_memory[:] = 0

    def act(self, readings: Readings, applied: np.ndarray | None = None) -> np.ndarray:
        if not self.past:
            self.memory[:] = self.loop.start(readings.flat)
        self.past.append((self.memory.copy(), readings.flat))
        self.obs[:] = readings.flat
        self.forwards()
        return self.actions.centre + self.actions.radius * self.loop.last_command(self.memory)

    def backward(self, t: int, d_command: np.ndarray) -> np.ndarray:
        """Adds step `t`'s share to the weights' gradient. Returns the derivative by readings."""
        self.memory[:], self.obs[:] = self.past[t]
        self.loop.last_command(self.d_memory)[:] += d_command
        self.backwards()
        return self.d_obs[:, : self.loop.sensors]

    def shrink(self, factors: np.ndarray) -> None:
        self.d_memory *= factors


class Sensitivity:
    """For the episodes that the process has just played. `d_x` is the cost's derivative by x."""

    def __init__(self, process: Simulation) -> None:
        model, self.actuators, self.scenario = process.model, process.actuators, process.scenario
        assert isinstance(model, StateModel)
        self.radius = process.actions.radius
        with np.errstate(all="ignore"):
            self.jacobians = model.jacobians(self.actuators.spans, 1e-5 * self.radius)
        self.d_state: np.ndarray = np.zeros(model.x.shape)
        self.d_sent = np.zeros(self.actuators.sent.shape)
        self.d_pivot = np.zeros(self.actuators.pivot.shape)

    def backward(self, t: int, d_outputs: np.ndarray) -> np.ndarray:
        """From the derivative by the outputs after step `t`, to that by its scaled command."""
        actuators, (copies, states) = self.actuators, self.d_state.shape
        d_results = np.concatenate([self.d_state, d_outputs], axis=1)
        d_arguments = np.einsum("cij,cj->ci", self.jacobians[t], d_results)
        self.d_state = d_arguments[:, :states]
        d_drives = d_arguments[:, states:].reshape(copies, -1, len(self.radius)) * self.radius
        d_sent = self.d_sent.reshape(-1)
        for span, (places, mix) in enumerate(
            zip(actuators.places[t], actuators.mix[t], strict=True)
        ):
            d_sent[places] += (1 - mix) * d_drives[:, span]
            d_sent[places - actuators.row] += mix * d_drives[:, span]
        row, gain, follow = actuators.before + t, self.scenario.gain[t], self.scenario.follow[t]
        d_varied = self.d_sent[row] * (np.abs(actuators.sent[row]) < 1)
        d_command = gain * d_varied + follow * self.d_pivot
        self.d_pivot = (1 - gain) * d_varied + (1 - follow) * self.d_pivot
        return d_command

    def shrink(self, factors: np.ndarray) -> None:
        """Scales all that each copy carries back, by a column of factors."""
        for derivative in (self.d_state, self.d_sent, self.d_pivot):
            derivative *= factors


BETAS = (0.7, 0.95)  # short memories, for a few hundred updates
# Times the median loop's largest derivative so far. If it is much lower, the few loops that are
# close to falling over no longer make themselves heard.
EXPLODED = 50.0
SETBACK = 2.0  # times the median loop's lowest cost so far
MOST_MOVES = 2.3  # times the PID's


class Actor(nn.Module):
    """A small perceptron beside a linear path."""

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__()
        network, size = spec.network, spec.action_size
        seen = spec.obs_size - spec.critic_only
        self.linear = ActorMLP([seen, size], network.activation)
        self.mlp = ActorMLP([seen, *network.hidden, size], network.activation, network.layer_norm)

    def forward(self, obs: Tensor) -> Tensor:
        return (self.linear(obs) + self.mlp(obs)).tanh()


class APG(nn.Module):
    def __init__(self, spec: NetworkSpec, hparams: Hparams) -> None:
        super().__init__()
        self.actor, self.lr_share, h = Actor(spec), torch.ones(()), hparams
        self.actor_optimizer = Adam(
            self.actor, h.actor_lr, h.actor_weight_decay, h.max_grad_norm, self.lr_share, BETAS
        )
        self.move_prices = nn.Buffer(torch.ones(spec.action_size))
        self.trust, self.lowest_cost = nn.Buffer(torch.tensor(0.1)), nn.Buffer(torch.tensor(np.inf))
        self.sound_weights = nn.Buffer(self.actor_optimizer.vector.clone())

    def update(
        self, bench: ClosedLoop, controller: CompiledLoop, scenario: Scenario, rate: float
    ) -> dict[str, float]:
        """`rate` is the share of the learning rate that its schedule gives."""
        process, optimizer = bench.run(controller, scenario), self.actor_optimizer
        costs = process.costs().sum(axis=0)
        cut, typical = self.backward(process, controller), float(np.median(costs))
        if typical <= SETBACK * self.lowest_cost and optimizer.grad.isfinite().all():
            self.lowest_cost.clamp_(max=typical)
            self.sound_weights.copy_(optimizer.vector)
            self.lr_share.copy_(rate * self.trust.mul_(1.1).clamp_(max=1))
            optimizer.step()
        else:  # among loops that ring, no gradient leads back. So the last step is undone
            optimizer.vector.copy_(self.sound_weights)
            optimizer.mean.zero_()
            self.trust.mul_(0.5)
            self.lowest_cost.mul_(1.05)  # in case that was a lucky batch
        return {"train/return": -float(costs.mean()), "actor/exploded": float(cut.mean())}

    def backward(self, process: Simulation, controller: CompiledLoop) -> np.ndarray:
        """Leaves the gradient in the optimiser. Returns the loops in which it had to be cut."""
        d_outputs, d_commands = _cost_derivatives(process, self.move_prices)
        plant, usual, cut = Sensitivity(process), 0.0, np.zeros(d_outputs.shape[1], bool)
        self.actor_optimizer.grad.zero_()
        for t in reversed(range(process.t)):
            d_command = plant.backward(t, d_outputs[t + 1])
            # A loop that rings or runs away would drown the others, so its share is limited.
            sizes = np.abs(d_command).max(axis=1)
            usual = max(usual, np.sort(sizes)[len(sizes) // 2], np.abs(d_commands[t + 1]).max())
            if (is_large := sizes > EXPLODED * usual).any():
                factors = np.where(is_large, EXPLODED * usual / (sizes + 1e-30), 1.0)[:, None]
                plant.shrink(factors)
                controller.shrink(factors)
                d_command, cut = d_command * factors, cut | is_large
            d_readings = controller.backward(t, d_command + d_commands[t + 1])
            d_outputs[t][:, process.measured] += d_readings
        return cut

    def reprice(self, moves: np.ndarray) -> None:
        """An input that moves too much, as a multiple of the PID's moves, gets dearer to move."""
        self.move_prices.mul_(torch.from_numpy(moves / MOST_MOVES).clip(0.5, 2)).clamp_(1, 1e3)

    @classmethod
    def blank_policy(cls, spec: NetworkSpec, actor_class: ActorClass | None = None) -> nn.Module:
        return Actor(spec)


def _cost_derivatives(process: Simulation, move_prices: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Those of the mean episode's cost, by each step's outputs and commands alone."""
    cost = converted(process.cost, torch.from_numpy)
    outputs, commands = (
        torch.from_numpy(x).requires_grad_() for x in (process.outputs, process.commands)
    )
    moves = move_prices * commands.diff(dim=0)
    costs = cost(outputs[1:], torch.from_numpy(process.setpoints[:-1]), moves)
    total = (costs * torch.from_numpy(process.is_played)).sum(dim=0).mean()
    d_outputs, d_commands = torch.autograd.grad(total, [outputs, commands])
    return d_outputs.numpy(), d_commands.numpy()


REPRICE_EVERY = 5  # updates


class Unroller:
    users_code = None

    def __init__(
        self,
        agent: APG,
        normalizer: nn.Module,
        loop: ControlLaw,
        bench: ClosedLoop,
        settings: Settings,
        hardware: Hardware,
        warn: Callable[[str], None],
    ) -> None:
        self.agent, self.normalizer, self.bench = agent, normalizer, bench
        self.hparams, self.seed, self.warn = settings.hparams, settings.seed, warn
        self.policy = normalized(normalizer, agent.actor)
        self.controller = CompiledLoop(loop, self.policy, bench.actions, self.hparams.batch_size)
        # Moves are compared without the spread, as a review compares them.
        self.plain = scenarios.drawn(bench.model, FIRST_SEED + np.arange(self.hparams.batch_size))
        self.pid_moves = bench.run(pid_alone(loop, bench), self.plain).moves() + 1e-9
        self.backends = list(hardware.backends)
        self.updates, self.seconds_per_update = 0, 0.0
        self.metrics: list[dict[str, float]] = []

    @property
    def backend(self) -> str:
        return self.backends[0].name if self.backends else "torch"

    def prepare(self, updates: int, obs: np.ndarray | None) -> None:
        while self.backends:
            try:
                return self.controller.compile(self.backends[0], self.agent.actor_optimizer.grad)
            except CaptureFailed as error:
                self.warn(f"Training is slower, since backend={self.backend} failed ({error}).")
                del self.backends[0]

    def update(self, progress: float = 0.0, sigma: float = 0.0) -> None:
        began, first = time.perf_counter(), derive(self.seed, "loops", self.updates)
        seeds = range(first, first + self.hparams.batch_size)
        scenario = scenarios.drawn(self.bench.model, seeds, self.bench.task.spread)
        rate = share_of_rate(self.hparams.lr_schedule, progress)
        with Arithmetic(bf16=False), np.errstate(all="ignore"):
            self.metrics.append(self.agent.update(self.bench, self.controller, scenario, rate))
            if (self.updates + 1) % REPRICE_EVERY == 0:
                moves = self.bench.run(self.controller, self.plain).moves()
                self.agent.reprice(moves / self.pid_moves)
        self.updates, self.seconds_per_update = self.updates + 1, time.perf_counter() - began

    def take_means(self) -> dict[str, float]:
        rows, self.metrics = self.metrics, []
        names = rows[0] if rows else ()
        return {name: float(np.mean([row[name] for row in rows])) for name in names}

    def check_finite(self) -> None:
        if not self.agent.actor_optimizer.vector.isfinite().all():
            raise RunFailed("the weights are not finite. Lower hparams.actor_lr.")

    def state_dict(self) -> dict[str, Any]:
        return {
            "agent": self.agent.state_dict(),
            "normalizer": self.normalizer.state_dict(),
            "updates": self.updates,
            "metrics": self.metrics,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.agent.load_state_dict(state["agent"])
        self.normalizer.load_state_dict(state["normalizer"])
        self.updates, self.metrics = state["updates"], state["metrics"]

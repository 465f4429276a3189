"""Analytic policy gradients: trains the network by descending the task's cost through the plant.

An update plays a batch of closed loops from start to end, with noise, disturbances and domain
randomisation, and takes one step of Adam on J, their mean total cost. There is no critic. For the
weights p, the controller's memory m, its command u, the plant's state x and its outputs y:

    m[t + 1], u[t]     = C(m[t], y[t] + noise[t]; p)       the control law of controller.py
    v[t]               = A(u[t], u[t - 1], ...)            the actuators of actuators.py
    x[t + 1], y[t + 1] = F(x[t], v[t])                     the plant

The gradient comes from the adjoint method, which is also called backpropagation through time.
Write d_z for the whole derivative of J by z, and J_z for the part by which z enters the cost
directly. Starting from d_x = d_m = 0 at the episode's end, each step back is the chain rule:

    d_x[t], d_v[t]        = F'^T (d_x[t + 1], d_y[t + 1])
    d_u[t]                = J_u[t] + A'^T (d_v[t], d_v[t + 1], ...)
    d_m[t], d_y[t], d_p   = C'^T (d_m[t + 1], d_u[t]),   then  d_y[t] += J_y[t]

The gradient is the sum of d_p over the steps. The plant is the user's NumPy code, which autograd
cannot see, so F' comes from finite differences (models/base.py). `PlantAdjoint` applies F' and A',
and `CompiledLaw` applies C' by autograd, compiled once for all steps.

In a loop that is close to instability, the adjoint grows exponentially. Two safeguards deal with
that: such an episode's adjoint is scaled down, and a step that makes the cost much worse is undone.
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
from rltrain.control.autotune import FIRST_SEED, base_alone
from rltrain.control.controller import ControlLaw
from rltrain.control.models.base import StateModel
from rltrain.control.scenarios import Scenario
from rltrain.control.settling import beyond_limits
from rltrain.control.simulation import ClosedLoop, Simulation
from rltrain.policy.actions import Actions
from rltrain.policy.base import Readings
from rltrain.policy.normalizer import normalized
from rltrain.support.arrays import converted, derive
from rltrain.support.errors import RunFailed
from rltrain.training.device import Hardware

BETAS = (0.7, 0.95)  # Adam's averages are short, since a run has only a few hundred updates.
# An episode's adjoint is cut to this many times the median episode's largest one so far. If this is
# much lower, the few loops that are close to instability no longer steer the weights away from it.
EXPLODED = 50.0
SETBACK = 2.0  # A step is undone if the median cost is now this many times its lowest so far.
# The trust is a factor on the learning rate. It starts low, as a warm-up, grows slowly up to 1 with
# each good step, and falls fast at a setback.
FIRST_TRUST = 0.1
TRUST_GROWTH = 1.1
TRUST_CUT = 0.5
FORGIVENESS = 1.05  # A setback raises the lowest cost by this factor, in case that was luck.
# An input that moves more than this many times as much as under the base gets dearer to move. Model
# selection in training.py allows a little more, so training aims inside what will be accepted.
MOST_MOVES = 2.3
HIGHEST_PRICE = 1e3  # This bounds the factor on the cost of an input's moves.
REPRICE_EVERY = 5  # Measuring the moves takes a run of its own, so only every fifth update does.
# An output that passes its limit by more than this share of its width is trained on a limit that
# lies further in. The verdict allows more, since it tries more episodes.
MOST_EXCESS = 0.005
BACK_OFF_RATE = 0.2  # The limit moves by this share of the difference each time.
LARGEST_BACK_OFF = 0.05
INPUT_NUDGE = 1e-5  # A finite difference changes a scaled input by this much.


class Actor(nn.Module):
    """The correction: a small perceptron beside a linear path, squashed to [-1, 1]."""

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__()
        network = spec.network
        inputs = spec.obs_size - spec.critic_only
        sizes = [inputs, *network.hidden, spec.action_size]
        self.linear = ActorMLP([inputs, spec.action_size], network.activation)
        self.mlp = ActorMLP(sizes, network.activation, network.layer_norm)

    def forward(self, obs: Tensor) -> Tensor:
        return (self.linear(obs) + self.mlp(obs)).tanh()


class APG(nn.Module):
    """The agent. The names of its buffers are stored in checkpoints."""

    def __init__(self, spec: NetworkSpec, hparams: Hparams) -> None:
        super().__init__()
        self.actor = Actor(spec)
        self.lr_share = torch.ones(())
        self.actor_optimizer = Adam(
            self.actor,
            hparams.actor_lr,
            hparams.actor_weight_decay,
            hparams.max_grad_norm,
            self.lr_share,
            BETAS,
        )
        self.move_prices = nn.Buffer(torch.ones(spec.action_size))
        self.back_off = nn.Buffer(torch.zeros(()))
        self.trust = nn.Buffer(torch.tensor(FIRST_TRUST))
        self.lowest_cost = nn.Buffer(torch.tensor(np.inf))
        # These are the last weights whose episodes went well.
        self.sound_weights = nn.Buffer(self.actor_optimizer.vector.clone())

    @classmethod
    def blank_policy(cls, spec: NetworkSpec, actor_class: ActorClass | None = None) -> nn.Module:
        return Actor(spec)

    def update(
        self, closed_loop: ClosedLoop, controller: "CompiledLaw", scenario: Scenario, rate: float
    ) -> dict[str, float]:
        """Plays the scenario and takes one step. `rate` is the schedule's share of the step."""
        optimizer = self.actor_optimizer
        simulation = closed_loop.run(controller, scenario)
        costs = simulation.costs().sum(axis=0)
        has_exploded = self.backward(simulation, controller)
        median_cost = float(np.median(costs))
        if median_cost <= SETBACK * self.lowest_cost and optimizer.grad.isfinite().all():
            self.lowest_cost.clamp_(max=median_cost)
            self.sound_weights.copy_(optimizer.vector)
            self.trust.mul_(TRUST_GROWTH).clamp_(max=1)
            self.lr_share.copy_(rate * self.trust)
            optimizer.step()
        else:  # The gradient of oscillating loops does not lead back, so the last step is undone.
            optimizer.vector.copy_(self.sound_weights)
            optimizer.mean.zero_()
            self.trust.mul_(TRUST_CUT)
            self.lowest_cost.mul_(FORGIVENESS)
        return {"train/return": -float(costs.mean()), "actor/exploded": float(has_exploded.mean())}

    def backward(self, simulation: Simulation, controller: "CompiledLaw") -> np.ndarray:
        """Leaves the gradient in the optimiser. Returns which episodes' adjoints had to be cut."""
        d_outputs, d_commands = _cost_derivatives(simulation, self.move_prices, self.back_off)
        plant = PlantAdjoint(simulation)
        has_exploded = np.zeros(d_outputs.shape[1], bool)
        usual = 0.0
        self.actor_optimizer.grad.zero_()
        # The simulation's arrays begin before the first step, so step t has the index t + 1 there.
        for t in reversed(range(simulation.t)):
            d_command = plant.backward(t, d_outputs[t + 1])
            sizes = np.abs(d_command).max(axis=1)
            median = np.sort(sizes)[len(sizes) // 2]
            usual = max(usual, median, np.abs(d_commands[t + 1]).max())
            is_large = sizes > EXPLODED * usual
            if is_large.any():
                factors = np.where(is_large, EXPLODED * usual / (sizes + 1e-30), 1.0)[:, None]
                plant.shrink(factors)
                controller.shrink(factors)
                d_command = d_command * factors
                has_exploded |= is_large
            d_readings = controller.backward(t, d_command + d_commands[t + 1])
            d_readings = d_readings[:, : len(simulation.measured)]
            newer, older, fraction = simulation.sensed(t)
            d_outputs[newer] += (1 - fraction) * d_readings
            d_outputs[older] += fraction * d_readings
        return has_exploded

    def reprice(self, moves: np.ndarray, excess: float) -> None:
        """Adapts the cost to the moves, as multiples of the base's, and to the largest excess."""
        self.back_off.add_(BACK_OFF_RATE * (excess - MOST_EXCESS)).clamp_(0, LARGEST_BACK_OFF)
        factors = torch.from_numpy(moves / MOST_MOVES).clip(0.5, 2)
        self.move_prices.mul_(factors).clamp_(1, HIGHEST_PRICE)


def _cost_derivatives(
    simulation: Simulation, move_prices: Tensor, back_off: Tensor
) -> tuple[np.ndarray, np.ndarray]:
    """Returns J_y and J_u, in the shapes of the simulation's outputs and commands."""
    cost = converted(simulation.cost, torch.from_numpy)
    cost = cost._replace(low=cost.low + back_off, high=cost.high - back_off)
    outputs = torch.from_numpy(simulation.outputs).requires_grad_()
    commands = torch.from_numpy(simulation.commands).requires_grad_()
    moves = move_prices * commands.diff(dim=0)
    costs = cost(outputs[1:], torch.from_numpy(simulation.targets()), commands[1:], moves)
    total = (costs * torch.from_numpy(simulation.is_played)).sum(dim=0).mean()
    d_outputs, d_commands = torch.autograd.grad(total, [outputs, commands])
    return d_outputs.numpy(), d_commands.numpy()


class PlantAdjoint:
    """Goes back through the plant and the actuators, for the episodes that were just played.

    The actuators' rate limit has no part here, since the control law already keeps within it.
    """

    def __init__(self, simulation: Simulation) -> None:
        model = simulation.model
        assert isinstance(model, StateModel)
        self.actuators = simulation.actuators
        self.scenario = simulation.scenario
        self.radius = simulation.actions.radius
        with np.errstate(all="ignore"):
            self.jacobians = model.jacobians(self.actuators.spans, INPUT_NUDGE * self.radius)
        self.d_state: np.ndarray = np.zeros(model.x.shape)
        self.d_sent = np.zeros(self.actuators.sent.shape)
        self.d_operating_point = np.zeros(self.actuators.operating_point.shape)

    def backward(self, t: int, d_outputs: np.ndarray) -> np.ndarray:
        """Takes d_y[t + 1], and returns the part of d_u[t] that comes through the plant."""
        actuators = self.actuators
        episodes, states = self.d_state.shape
        d_results = np.concatenate([self.d_state, d_outputs], axis=1)
        d_arguments = np.einsum("eij,ej->ei", self.jacobians[t], d_results)
        self.d_state = d_arguments[:, :states]
        d_arrived = d_arguments[:, states:].reshape(episodes, -1, len(self.radius)) * self.radius

        # What arrived in each span was a mix of two samples that were sent earlier.
        flat_d_sent = self.d_sent.reshape(-1)
        for span, arriving in enumerate(actuators.arriving[t]):
            fraction = actuators.fraction[t, span]
            flat_d_sent[arriving] += (1 - fraction) * d_arrived[:, span]
            flat_d_sent[arriving - actuators.stride] += fraction * d_arrived[:, span]

        # No earlier step received what this step sent, so that derivative is now complete.
        is_unsaturated = np.abs(actuators.sent[actuators.lead + t]) < 1
        d_varied = self.d_sent[actuators.lead + t] * is_unsaturated
        gain = self.scenario.gain[t]
        adaptation = self.scenario.adaptation[t]
        d_command = gain * d_varied + adaptation * self.d_operating_point
        self.d_operating_point = (1 - gain) * d_varied + (1 - adaptation) * self.d_operating_point
        return d_command

    def shrink(self, factors: np.ndarray) -> None:
        """Scales each episode's adjoint by its entry in a column of factors."""
        self.d_state *= factors
        self.d_sent *= factors
        self.d_operating_point *= factors


class CompiledLaw:
    """A controller whose step is compiled twice: forwards, and backwards for its adjoint.

    It keeps each step's memory and observation, from which the backward pass repeats that step.
    """

    def __init__(
        self, law: ControlLaw, network: nn.Module, actions: Actions, episodes: int
    ) -> None:
        self.law = law
        self.torch_law: ControlLaw = converted(law, torch.from_numpy)
        self.network = network
        self.actions = actions
        # A compiled graph works on fixed tensors, and the four arrays are views of those.
        sizes = (law.size, law.size, law.obs_size, law.obs_size)
        self.tensors = [torch.zeros(episodes, size) for size in sizes]
        self.memory, self.d_memory, self.obs, self.d_obs = (x.numpy() for x in self.tensors)
        self.forwards: Function = self._forwards
        self.backwards: Function = self._backwards

    def compile(self, backend: Backend, gradient: Tensor) -> None:
        """`gradient` is the tensor in which the weights' gradient is summed."""
        # Each compiled graph is checked against the eager step, on these plausible numbers.
        rng = np.random.default_rng(0)
        self.obs[:] = self.law.centre + self.law.width * rng.normal(0, 0.01, self.obs.shape)
        self.memory[:] = self.law.start(self.obs)
        self.d_memory[:] = rng.normal(size=self.d_memory.shape)
        effects = Effects(nn.Module(), [*self.tensors, gradient], [])
        forwards = capture(self._forwards, effects, backend, False)
        # If this one fails, both passes stay as they were.
        self.backwards = capture(self._backwards, effects, backend, False)
        self.forwards = forwards

    def reset(self) -> None:
        self.past: list[tuple[np.ndarray, np.ndarray]] = []
        self.d_memory[:] = 0

    def act(self, readings: Readings, applied: np.ndarray | None = None) -> np.ndarray:
        if not self.past:
            self.memory[:] = self.law.start(readings.flat)
        self.past.append((self.memory.copy(), readings.flat))
        self.obs[:] = readings.flat
        self.forwards()
        return self.actions.centre + self.actions.radius * self.law.last_command(self.memory)

    def backward(self, t: int, d_command: np.ndarray) -> np.ndarray:
        """Takes d_u[t], adds the step's d_p to the gradient, and returns d by the observation."""
        self.memory[:], self.obs[:] = self.past[t]
        self.law.last_command(self.d_memory)[:] += d_command  # The command is a part of the memory.
        self.backwards()
        return self.d_obs

    def shrink(self, factors: np.ndarray) -> None:
        """Scales each episode's adjoint by its entry in a column of factors."""
        self.d_memory *= factors

    def _step(self, memory: Tensor, obs: Tensor) -> Tensor:
        memory = self.torch_law.sense(memory, obs)
        return self.torch_law.act(memory, self.network(memory))

    @torch.no_grad()
    def _forwards(self) -> None:
        memory, _, obs, _ = self.tensors
        memory.copy_(self._step(memory, obs))

    def _backwards(self) -> None:
        memory, d_memory, obs, d_obs = self.tensors
        memory = memory.detach().requires_grad_()
        obs = obs.detach().requires_grad_()
        (self._step(memory, obs) * d_memory).sum().backward()
        assert memory.grad is not None and obs.grad is not None
        d_memory.copy_(memory.grad)
        d_obs.copy_(obs.grad)


class Unroller:
    """The `Updater` of an APG agent. It plays its own episodes, so the run collects none."""

    users_code = None

    def __init__(
        self,
        agent: APG,
        normalizer: nn.Module,
        law: ControlLaw,
        closed_loop: ClosedLoop,
        settings: Settings,
        hardware: Hardware,
        warn: Callable[[str], None],
    ) -> None:
        self.agent = agent
        self.normalizer = normalizer
        self.closed_loop = closed_loop
        self.hparams = settings.hparams
        self.seed = settings.seed
        self.warn = warn
        self.policy = normalized(normalizer, agent.actor)
        episodes = self.hparams.batch_size
        self.controller = CompiledLaw(law, self.policy, closed_loop.actions, episodes)
        # Moves are compared without domain randomisation, as a review compares them.
        self.nominal = scenarios.drawn(closed_loop.model, FIRST_SEED + np.arange(episodes))
        base_moves = closed_loop.run(base_alone(law, closed_loop), self.nominal).moves()
        self.base_moves = base_moves + 1e-9  # The base may never move an input.
        self.backends = list(hardware.backends)
        self.updates = 0
        self.seconds_per_update = 0.0
        self.metrics: list[dict[str, float]] = []

    @property
    def backend(self) -> str:
        return self.backends[0].name if self.backends else "torch"

    def prepare(self, updates: int, obs: np.ndarray | None) -> None:
        """Compiles the controller with the first backend that can."""
        while self.backends:
            try:
                self.controller.compile(self.backends[0], self.agent.actor_optimizer.grad)
                return
            except CaptureFailed as error:
                self.warn(f"Training is slower, since backend={self.backend} failed ({error}).")
                del self.backends[0]

    def update(self, progress: float = 0.0, sigma: float = 0.0) -> None:
        began = time.perf_counter()
        closed_loop = self.closed_loop
        first_seed = derive(self.seed, "loops", self.updates)
        seeds = range(first_seed, first_seed + self.hparams.batch_size)
        scenario = scenarios.drawn(closed_loop.model, seeds, closed_loop.task.spread)
        rate = share_of_rate(self.hparams, progress)
        with Arithmetic(bf16=False), np.errstate(all="ignore"):
            self.metrics.append(self.agent.update(closed_loop, self.controller, scenario, rate))
            if (self.updates + 1) % REPRICE_EVERY == 0:
                nominal = closed_loop.run(self.controller, self.nominal)
                excess = (beyond_limits(nominal) / nominal.cost.width).max()
                self.agent.reprice(nominal.moves() / self.base_moves, float(excess))
        self.updates += 1
        self.seconds_per_update = time.perf_counter() - began

    def take_means(self) -> dict[str, float]:
        """Returns each metric's mean over the updates since the last call."""
        rows = self.metrics
        self.metrics = []
        if not rows:
            return {}
        return {name: float(np.mean([row[name] for row in rows])) for name in rows[0]}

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
        self.updates = state["updates"]
        self.metrics = state["metrics"]

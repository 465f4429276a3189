"""Analytic policy gradients: backpropagation through time, through a model of the plant.

An update plays a batch of closed loops from start to end, with noise, disturbances and the spread.
Then it goes back through them a step at a time, and descends the task's cost. There is no critic.
`d_x` is the cost's derivative by x.
"""

import numpy as np
import torch
from torch import Tensor, nn

from rltrain.agents.base import ActorClass, Blueprint
from rltrain.agents.learning.compiled_loop import CompiledLoop
from rltrain.agents.networks.actor_critic import ActorMLP
from rltrain.agents.networks.optimizer import Adam
from rltrain.config.schema import Hparams
from rltrain.design.bench import Bench
from rltrain.plants.tasks.process import Process
from rltrain.plants.tasks.scenarios import Scenario
from rltrain.plants.tasks.sensitivity import Sensitivity
from rltrain.support.arrays import converted

BETAS = (0.7, 0.95)  # short memories, for a few hundred updates
# Times the median loop's largest derivative so far. If it is much lower, the few loops that are
# close to falling over no longer make themselves heard.
EXPLODED = 50.0
SETBACK = 2.0  # times the median loop's lowest cost so far
MOST_MOVES = 2.3  # times the PID's


class Actor(nn.Module):
    """A small perceptron beside a linear path."""

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        network, size = blueprint.network, blueprint.action_size
        seen = blueprint.obs_size - blueprint.critic_only
        self.linear = ActorMLP([seen, size], network.activation)
        self.mlp = ActorMLP([seen, *network.hidden, size], network.activation, network.layer_norm)

    def forward(self, obs: Tensor) -> Tensor:
        return (self.linear(obs) + self.mlp(obs)).tanh()


class APG(nn.Module):
    def __init__(self, blueprint: Blueprint, hparams: Hparams) -> None:
        super().__init__()
        self.actor, self.lr_share, h = Actor(blueprint), torch.ones(()), hparams
        self.actor_optimizer = Adam(
            self.actor, h.actor_lr, h.actor_weight_decay, h.max_grad_norm, self.lr_share, BETAS
        )
        self.move_prices = nn.Buffer(torch.ones(blueprint.action_size))
        self.trust, self.lowest_cost = nn.Buffer(torch.tensor(0.1)), nn.Buffer(torch.tensor(np.inf))
        self.sound_weights = nn.Buffer(self.actor_optimizer.vector.clone())

    def update(
        self, bench: Bench, controller: CompiledLoop, scenario: Scenario, rate: float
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

    def backward(self, process: Process, controller: CompiledLoop) -> np.ndarray:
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
    def blank_policy(cls, blueprint: Blueprint, actor_class: ActorClass | None = None) -> nn.Module:
        return Actor(blueprint)


def _cost_derivatives(process: Process, move_prices: Tensor) -> tuple[np.ndarray, np.ndarray]:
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

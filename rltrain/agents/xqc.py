"""XQC (Palenicek et al., 2025): SAC with batch norm, unit weights and categorical critics.

A critic gives the probabilities p of fixed values z, the atoms, and Q = sum p z.

    z' = r + discount * (z - alpha * log pi(a' | s'))
    target = the lower target critic's p at (s', a'), moved to z' and projected back onto z
    critic loss = the cross-entropy from the target to each critic's p at (s, a)

After each step, every unit's incoming weights are scaled to length 1. The actor's loss is SAC's.
With `hparams.min_q=after_termination`, the critics' mean p stands in for the lower one's until an
episode has terminated.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rltrain.agents.base import ActorClass, Footprint, Metrics, NetworkSpec, Phase
from rltrain.agents.networks import ACTIVATIONS, ActorMLP, Critics, seen_by_actor
from rltrain.agents.sac import SAC, GaussianActor
from rltrain.config.schema import XQCAlgo
from rltrain.replay.transitions import Batch

MOMENTUM = 0.01  # Batch norm's running statistics average over about 100 updates.
EPSILON = 1e-3  # Batch norm adds this to a variance, so that a quiet unit is not blown up.
LARGEST_VALUE = 5.0  # The atoms span plus and minus this, and rewards are scaled to fit them.


class BatchNorm(nn.Module):
    """A batch norm that uses its running statistics, except inside `batch_statistics`."""

    def __init__(self, size: int, learns_bias: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.bias = nn.Parameter(torch.zeros(size), requires_grad=learns_bias)
        self.mean = nn.Buffer(torch.zeros(size))
        self.variance = nn.Buffer(torch.ones(size))
        self.uses_batch = False

    def forward(self, x: Tensor) -> Tensor:
        statistics = self.mean, self.variance, self.weight, self.bias
        return functional.batch_norm(x, *statistics, self.uses_batch, MOMENTUM, EPSILON)

    def as_line(self) -> tuple[Tensor, Tensor]:
        """Returns the slope and the intercept that the running statistics amount to."""
        slope = self.weight / (self.variance + EPSILON).sqrt()
        return slope, self.bias - self.mean * slope


@contextmanager
def batch_statistics(network: nn.Module) -> Iterator[None]:
    norms = [module for module in network.modules() if isinstance(module, BatchNorm)]
    for norm in norms:
        norm.uses_batch = True
    try:
        yield
    finally:
        for norm in norms:
            norm.uses_batch = False


class NormedMLP(nn.Module):
    """A perceptron with batch norm on its input and before each activation."""

    def __init__(self, sizes: Sequence[int], activation: str) -> None:
        super().__init__()
        self.sizes = sizes
        self.activation = activation
        hidden = (nn.Linear(*pair, bias=False) for pair in pairwise(sizes[:-1]))
        self.linears: Any = nn.ModuleList([*hidden, nn.Linear(sizes[-2], sizes[-1])])
        # The second norm would remove any bias that the first one added.
        self.norms: Any = nn.ModuleList(BatchNorm(n, i > 0) for i, n in enumerate(sizes[:-1]))

    def forward(self, x: Tensor) -> Tensor:
        x = self.norms[0](seen_by_actor(x, self.sizes[0]))
        for linear, norm in zip(self.linears, self.norms[1:], strict=False):
            x = ACTIVATIONS[self.activation](norm(linear(x)))
        return self.linears[-1](x)

    @torch.no_grad()
    def folded(self) -> ActorMLP:
        """Returns the same function without a norm, by folding the running statistics in."""
        plain = ActorMLP(self.sizes, self.activation)
        (*hidden, output) = self.linears
        (first, *lines) = (norm.as_line() for norm in self.norms)
        layers = [(s[:, None] * a.weight, b) for a, (s, b) in zip(hidden, lines, strict=True)]
        layers.append((output.weight, output.bias))
        (weight, bias) = layers[0]
        (slope, intercept) = first
        layers[0] = weight * slope, bias + weight @ intercept
        for linear, (weight, bias) in zip(plain.linears, layers, strict=True):
            linear.load_state_dict({"weight": weight, "bias": bias})
        return plain.requires_grad_(False)


@torch.no_grad()
def to_unit_length(linears: Sequence[nn.Linear]) -> None:
    """Batch norm makes the weights' length arbitrary, and fixing it keeps Adam's steps as large."""
    for linear in linears:
        linear.weight.mul_((linear.weight * linear.weight).sum(dim=1, keepdim=True).rsqrt())


def with_norms_folded(network: nn.Module) -> nn.Module:
    """Returns a copy for export, with each batch norm folded into its layer."""
    network = copy.deepcopy(network)
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if isinstance(child, NormedMLP):
                setattr(parent, name, child.folded())
    return network


class Critic(NormedMLP):
    def forward(self, obs: Tensor, action: Tensor) -> Tensor:  # type: ignore[override]
        """Returns the logits of the atoms."""
        return super().forward(torch.cat([obs, action], dim=1))


class XQC(SAC):
    LARGEST_VALUE = LARGEST_VALUE
    ENTROPY_PER_ACTION = -0.5
    HAS_OWN_CRITICS = True
    UNUSED_HOOKS = ("td_target", "critic_loss")
    algo: XQCAlgo

    def build(self, spec: NetworkSpec, like: Tensor) -> None:
        self.atoms = torch.linspace(-LARGEST_VALUE, LARGEST_VALUE, self.algo.atoms).to(like)
        super().build(spec, like)
        # The actor's last layer is left free, so that a task can start from no correction.
        self.actor_layers = list(self.actor.mlp.linears[:-1])
        self.critic_layers = [m for m in self.critics.modules() if isinstance(m, nn.Linear)]
        to_unit_length(self.actor_layers + self.critic_layers)
        self.target_critics.follow(1.0)

    def make_critics(self, count: int, outputs: int = 1) -> Critics:
        hidden = [self.algo.critic_width] * len(self.network.hidden)
        sizes = [self.obs_size + self.action_size, *hidden, self.algo.atoms]
        members = (Critic(sizes, self.network.activation) for _ in range(count))
        return Critics(members, lambda logits: self.mean_of(logits.softmax(dim=1))).to(self.like)

    def update(self, batch: Batch, phase: Phase) -> tuple[Metrics, Tensor]:
        with torch.no_grad():
            next_action, log_prob = self.sample(batch.next_obs)
        # (s, a) and (s', a') pass as one batch, so that they are normalised alike.
        rows = len(batch.obs)
        both = torch.cat([batch.obs, batch.next_obs]), torch.cat([batch.action, next_action])
        with batch_statistics(self.critics), batch_statistics(self.target_critics):
            logits = self.critics.outputs(*both)[:, :rows]
            next_logits = self.target_critics.outputs(*both)[:, rows:]
        target = self.target_distribution(batch, next_logits.softmax(dim=2), log_prob)
        log_probs = logits.log_softmax(dim=2)
        critic_loss = -(target * log_probs).sum(dim=2).mean(dim=1).sum()
        self.critic_optimizer.minimize(critic_loss)
        to_unit_length(self.critic_layers)
        q = self.mean_of(log_probs.detach().exp())
        metrics = {"loss/critic": critic_loss.detach(), "q/mean": q.mean()}

        if phase.actor:
            with batch_statistics(self.actor):
                action, log_prob = self.sample(batch.obs)
            metrics |= self.improve_actor(batch, action, log_prob)
            to_unit_length(self.actor_layers)

        self.target_critics.follow(self.hparams.tau)
        return metrics, q - self.mean_of(target)

    def target_distribution(self, batch: Batch, next_probs: Tensor, log_prob: Tensor) -> Tensor:
        """Shifts the lower critic's distribution, and projects it back onto the atoms."""
        means = self.mean_of(next_probs)
        # The lowest critic counts or, where `combine` takes their mean, each does.
        counts = (means == means.amin(dim=0)).to(means.dtype)
        if self.hparams.min_q == "after_termination":
            counts = counts.clamp(min=1 - self.has_terminated)
        probs = (next_probs * (counts / counts.sum(dim=0))[..., None]).sum(dim=0)
        next_values = self.atoms - self.alpha * log_prob[:, None]
        shifted = batch.reward[:, None] + batch.discount[:, None] * next_values
        # Each shifted atom is shared between its two neighbours, as [shifted atoms * batch, atoms].
        # In this order, the compiler needs one pass for the shares and one for their sum.
        spacing = 2 * LARGEST_VALUE / (len(self.atoms) - 1)
        gaps = shifted.clamp(-LARGEST_VALUE, LARGEST_VALUE).T.reshape(-1, 1) - self.atoms
        shares = (1 - gaps.abs() * (1 / spacing)).clamp(min=0) * probs.T.reshape(-1, 1)
        return shares.view(len(self.atoms), -1).sum(dim=0).view_as(probs)

    def mean_of(self, probs: Tensor) -> Tensor:
        return (probs * self.atoms).sum(dim=-1)

    @classmethod
    def blank_policy(cls, spec: NetworkSpec, actor_class: ActorClass | None = None) -> nn.Module:
        network = spec.network
        size = spec.action_size
        sizes = [spec.obs_size - spec.critic_only, *network.hidden, 2 * size]
        return GaussianActor(NormedMLP(sizes, network.activation), size)

    @classmethod
    def footprint(cls, spec: NetworkSpec) -> Footprint:
        obs_size, action_size, algo, network, *_ = spec
        hidden = [algo.critic_width] * len(network.hidden)
        actor = Footprint.of(1, [obs_size, *network.hidden, action_size])
        critics = Footprint.of(algo.critics, [obs_size + action_size, *hidden, algo.atoms])
        activations = actor.activations + 4 * critics.activations + 2 * algo.atoms**2
        return Footprint(actor.weights + critics.weights, activations)

"""Perceptrons with batch norm, whose units have incoming weights of length 1."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rltrain.agents.networks.actor_critic import ActorMLP
from rltrain.agents.networks.mlp import ACTIVATIONS, seen_by_actor

MOMENTUM, EPSILON = 0.01, 1e-3


class BatchNorm(nn.Module):
    """It uses its running statistics, except inside `batch_statistics`."""

    def __init__(self, size: int, learns_bias: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.bias = nn.Parameter(torch.zeros(size), requires_grad=learns_bias)
        self.mean, self.variance = nn.Buffer(torch.zeros(size)), nn.Buffer(torch.ones(size))
        self.uses_batch = False

    def forward(self, x: Tensor) -> Tensor:
        statistics = self.mean, self.variance, self.weight, self.bias
        return functional.batch_norm(x, *statistics, self.uses_batch, MOMENTUM, EPSILON)

    def as_line(self) -> tuple[Tensor, Tensor]:
        """Its slope and its intercept, by the running statistics."""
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
    """Batch norm on the input and before each activation."""

    def __init__(self, sizes: Sequence[int], activation: str) -> None:
        super().__init__()
        self.sizes, self.activation = sizes, activation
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
        """The same function, by the running statistics, without a norm."""
        plain = ActorMLP(self.sizes, self.activation)
        (*hidden, output), (first, *lines) = self.linears, (norm.as_line() for norm in self.norms)
        layers = [(s[:, None] * a.weight, b) for a, (s, b) in zip(hidden, lines, strict=True)]
        layers.append((output.weight, output.bias))
        (weight, bias), (slope, intercept) = layers[0], first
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
    """A copy, for export."""
    network = copy.deepcopy(network)
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if isinstance(child, NormedMLP):
                setattr(parent, name, child.folded())
    return network

"""The actor and critics of DDPG and TD3."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from rltrain.accel.mlp import MLP
from rltrain.settings import Network


class Actor(nn.Module):
    def __init__(self, obs_size: int, action_size: int, network: Network) -> None:
        super().__init__()
        sizes = [obs_size, *network.hidden, action_size]
        self.mlp = MLP(sizes, network.activation, network.layer_norm)

    def forward(self, obs: Tensor) -> Tensor:
        return self.mlp(obs).tanh()


class Critic(nn.Module):
    def __init__(self, obs_size: int, action_size: int, network: Network) -> None:
        super().__init__()
        sizes = [obs_size + action_size, *network.hidden, 1]
        self.mlp = MLP(sizes, network.activation, network.layer_norm)

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.mlp(torch.cat([obs, action], dim=1))


class Critics(nn.ModuleList):
    """Independent critics. Their values have the shape [critics, batch]."""

    def __init__(self, members: Iterable[nn.Module]) -> None:
        super().__init__(members)

    def forward(self, *inputs: Tensor) -> Tensor:
        return torch.stack([critic(*inputs).reshape(-1) for critic in self])

    def first(self, *inputs: Tensor) -> Tensor:
        return next(iter(self))(*inputs).reshape(-1)

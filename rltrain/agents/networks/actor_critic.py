"""An actor and critics that are perceptrons, unless the user has classes of their own."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from rltrain.agents.networks.custom import custom_actor, custom_critic
from rltrain.agents.networks.mlp import MLP, seen_by_actor
from rltrain.config.schema import Network


class ActorMLP(MLP):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(seen_by_actor(x, self.linears[0].in_features))


class Actor(nn.Module):
    def __init__(self, obs_size: int, action_size: int, network: Network) -> None:
        super().__init__()
        sizes = [obs_size, *network.hidden, action_size]
        self.mlp = ActorMLP(sizes, network.activation, network.layer_norm)

    def forward(self, obs: Tensor) -> Tensor:
        return self.mlp(obs).tanh()


class Critic(nn.Module):
    def __init__(self, obs_size: int, action_size: int, network: Network, outputs: int) -> None:
        super().__init__()
        sizes = [obs_size + action_size, *network.hidden, outputs]
        self.mlp = MLP(sizes, network.activation, network.layer_norm or network.critic_layer_norm)

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.mlp(torch.cat([obs, action], dim=1))


class Critics(nn.ModuleList):
    """Independent critics. Their values have the shape [critics, batch]."""

    def __init__(
        self, members: Iterable[nn.Module], q_value: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        """`q_value` makes one value of a row's outputs, where there are several."""
        super().__init__(members)
        self.q_value = q_value or torch.flatten

    def forward(self, *inputs: Tensor) -> Tensor:
        return torch.stack([self.q_value(critic(*inputs)) for critic in self])

    def outputs(self, *inputs: Tensor) -> Tensor:
        """As [critics, batch, outputs]."""
        return torch.stack([critic(*inputs).reshape(len(inputs[0]), -1) for critic in self])

    def first(self, *inputs: Tensor) -> Tensor:
        return self.q_value(next(iter(self))(*inputs))


def make_actor(
    obs_size: int, action_size: int, network: Network, maker: Callable[..., nn.Module] | None = None
) -> nn.Module:
    """`maker` stands in for the class that `network.actor` names, which is then not imported."""
    if network.actor:
        return custom_actor(network.actor, obs_size, action_size, maker)
    return Actor(obs_size, action_size, network)


def make_critic(obs_size: int, action_size: int, network: Network, outputs: int = 1) -> nn.Module:
    if network.critic:
        return custom_critic(network.critic, obs_size, action_size, outputs)
    return Critic(obs_size, action_size, network, outputs)

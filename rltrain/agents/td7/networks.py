"""TD7's encoder, and the actor and critic that read its embeddings zs and zsa."""

import torch
from torch import Tensor, nn

from rltrain.agents.networks.mlp import MLP
from rltrain.config.schema import Network, TD7Algo


def avg_l1_norm(x: Tensor) -> Tensor:
    return x / x.abs().mean(dim=-1, keepdim=True).clamp(min=1e-8)


class StateEncoder(nn.Module):
    def __init__(self, obs_size: int, network: Network, algo: TD7Algo) -> None:
        super().__init__()
        sizes = [obs_size, *network.hidden, algo.embedding]
        self.mlp = MLP(sizes, algo.critic_activation, network.layer_norm)

    def forward(self, obs: Tensor) -> Tensor:
        return avg_l1_norm(self.mlp(obs))


class Encoder(nn.Module):
    def __init__(self, obs_size: int, action_size: int, network: Network, algo: TD7Algo) -> None:
        super().__init__()
        self.zs = StateEncoder(obs_size, network, algo)
        sizes = [algo.embedding + action_size, *network.hidden, algo.embedding]
        self.mlp = MLP(sizes, algo.critic_activation, network.layer_norm)

    def zsa(self, zs: Tensor, action: Tensor) -> Tensor:
        return self.mlp(torch.cat([zs, action], dim=1))


class EmbeddedActor(nn.Module):
    def __init__(self, obs_size: int, action_size: int, network: Network, algo: TD7Algo) -> None:
        super().__init__()
        self.linear = MLP([obs_size, network.hidden[0]], network.activation)
        sizes = [network.hidden[0] + algo.embedding, *network.hidden, action_size]
        self.mlp = MLP(sizes, network.activation, network.layer_norm, raw_input=False)

    def forward(self, obs: Tensor, zs: Tensor) -> Tensor:
        return self.mlp(torch.cat([avg_l1_norm(self.linear(obs)), zs], dim=1)).tanh()


class EmbeddedCritic(nn.Module):
    def __init__(self, obs_size: int, action_size: int, network: Network, algo: TD7Algo) -> None:
        super().__init__()
        self.linear = MLP([obs_size + action_size, network.hidden[0]], algo.critic_activation)
        sizes = [network.hidden[0] + 2 * algo.embedding, *network.hidden, 1]
        layer_norm = network.layer_norm or network.critic_layer_norm
        self.mlp = MLP(sizes, algo.critic_activation, layer_norm, raw_input=False)

    def forward(self, obs: Tensor, action: Tensor, zsa: Tensor, zs: Tensor) -> Tensor:
        features = avg_l1_norm(self.linear(torch.cat([obs, action], dim=1)))
        return self.mlp(torch.cat([features, zsa, zs], dim=1))


class EncodedActor(nn.Module):
    """The two parts that act, as one network from observation to action."""

    def __init__(self, zs: StateEncoder, actor: EmbeddedActor) -> None:
        super().__init__()
        self.zs, self.actor = zs, actor

    def forward(self, obs: Tensor) -> Tensor:
        return self.actor(obs, self.zs(obs))

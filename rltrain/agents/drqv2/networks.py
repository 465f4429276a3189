"""DrQ-v2's random shift, its convolutional encoder, and the actor and critics that share that."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from rltrain.agents.base import Blueprint
from rltrain.agents.networks.actor_critic import Critics
from rltrain.agents.networks.mlp import MLP
from rltrain.support.errors import BadInput


class Features(NamedTuple):
    picture: Tensor
    vectors: Tensor  # the rest of the observation, which passes the encoder and the trunks by

    def detach(self) -> "Features":
        return Features(self.picture.detach(), self.vectors)


def shifted(pictures: Tensor, padding: int, generator: torch.Generator) -> Tensor:
    """Pads by repeating the edge, and crops at a random offset. Channels come last."""
    count, height, width, channels = pictures.shape
    device = pictures.device
    offsets = torch.randint(
        -padding, padding + 1, (2, count, 1), generator=generator, device=device
    )
    rows = (torch.arange(height, device=device) + offsets[0]).clamp(0, height - 1)
    columns = (torch.arange(width, device=device) + offsets[1]).clamp(0, width - 1)
    rows = rows + height * torch.arange(count, device=device)[:, None]
    places = rows[:, :, None] * width + columns[:, None, :]
    return pictures.reshape(-1, channels).index_select(0, places.view(-1)).view(pictures.shape)


def feature_maps(blueprint: Blueprint) -> list[int]:
    """The size of each convolution's output."""
    assert blueprint.picture
    height, width, sizes = blueprint.picture.height, blueprint.picture.width, []
    for stride in blueprint.algo.strides:
        height, width = ((side - 3) // stride + 1 for side in (height, width))
        if min(height, width) < 1:
            raise BadInput("The picture is too small for algo.strides. Use fewer or shorter ones.")
        sizes.append(blueprint.algo.channels * height * width)
    return sizes


def _orthogonal(network: nn.Module) -> None:
    for layer in network.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None:
            nn.init.orthogonal_(layer.weight, gain=2**0.5 if isinstance(layer, nn.Conv2d) else 1)
            nn.init.zeros_(layer.bias)


class Encoder(nn.Module):
    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        assert blueprint.picture
        self.picture, algo = blueprint.picture, blueprint.algo
        self.frames, self.padding = blueprint.obs_size // self.picture.observed, algo.padding
        self.layers, channels = nn.Sequential(), self.frames * self.picture.channels
        for stride in algo.strides:
            self.layers.extend([nn.Conv2d(channels, algo.channels, 3, stride), nn.ReLU()])
            channels = algo.channels
        _orthogonal(self)

    def forward(self, obs: Tensor, generator: torch.Generator | None = None) -> Features:
        """With a generator, each row's frames are shifted together."""
        p, frames = self.picture, obs.unflatten(1, (self.frames, -1))
        pixels = frames[:, :, p.start : p.stop]
        if p.channels_first:
            pixels = pixels.unflatten(2, (p.channels, p.height, p.width)).permute(0, 3, 4, 1, 2)
        else:
            pixels = pixels.unflatten(2, (p.height, p.width, p.channels)).permute(0, 2, 3, 1, 4)
        pixels = pixels.flatten(3)
        if generator is not None:
            pixels = shifted(pixels, self.padding, generator)
        pixels = pixels / (p.high - p.low) - (p.low / (p.high - p.low) + 0.5)
        maps = self.layers(pixels.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        vectors = torch.cat([frames[:, :, : p.start], frames[:, :, p.stop :]], dim=2)
        return Features(maps.flatten(1), vectors.flatten(1))


class Trunk(nn.Module):
    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        assert blueprint.picture
        width, picture = blueprint.algo.trunk, blueprint.picture
        self.linear, self.norm = nn.Linear(feature_maps(blueprint)[-1], width), nn.LayerNorm(width)
        self.has_vectors = picture.vector_size > 0
        self.size = width + blueprint.obs_size // picture.observed * picture.vector_size

    def forward(self, features: Features) -> Tensor:
        x = self.norm(self.linear(features.picture)).tanh()
        return torch.cat([x, features.vectors], dim=1) if self.has_vectors else x


class Actor(nn.Module):
    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        self.trunk, network = Trunk(blueprint), blueprint.network
        sizes = [self.trunk.size, *network.hidden, blueprint.action_size]
        self.mlp = MLP(sizes, network.activation, network.layer_norm)
        _orthogonal(self)

    def forward(self, features: Features) -> Tensor:
        return self.mlp(self.trunk(features)).tanh()


class TrunkCritics(nn.Module):
    """They share one trunk, and join the action after it."""

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        self.trunk, network = Trunk(blueprint), blueprint.network
        sizes = [self.trunk.size + blueprint.action_size, *network.hidden, 1]
        layer_norm = network.layer_norm or network.critic_layer_norm
        heads = (MLP(sizes, network.activation, layer_norm) for _ in range(blueprint.algo.critics))
        self.heads = Critics(heads)
        _orthogonal(self)

    def forward(self, features: Features, action: Tensor) -> Tensor:
        return self.heads(torch.cat([self.trunk(features), action], dim=1))

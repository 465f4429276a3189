"""DrQ-v2 (Yarats et al., 2021): DDPG with two critics, on pictures that are shifted at random.

    h = encoder(shift(s)),  a~ = actor(h) + clip(sigma * noise, -c, c)
    y = r + discount * min_i target_Q_i(h', a~')
    actor loss = -mean min_i Q_i(h, a~), with no gradient through h

The actor and the critics share the encoder, and only the critics' loss trains it.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from rltrain.agents.base import ActorClass, Agent, Footprint, Metrics, NetworkSpec, Phase
from rltrain.agents.networks import MLP, Critics
from rltrain.config.schema import DrQv2Algo
from rltrain.replay.transitions import Batch
from rltrain.support.errors import BadInput


class Features(NamedTuple):
    """What the encoder makes of an observation."""

    picture: Tensor
    vectors: Tensor  # The rest of the observation bypasses the convolutions and the trunks.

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


def feature_maps(spec: NetworkSpec) -> list[int]:
    """Returns the size of each convolution's output."""
    assert spec.picture
    height = spec.picture.height
    width = spec.picture.width
    sizes = []
    for stride in spec.algo.strides:
        height, width = ((side - 3) // stride + 1 for side in (height, width))
        if min(height, width) < 1:
            raise BadInput("The image is too small for algo.strides. Use fewer or shorter strides.")
        sizes.append(spec.algo.channels * height * width)
    return sizes


def _orthogonal(network: nn.Module) -> None:
    """Initialises the weights as the paper's authors do."""
    for layer in network.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None:
            nn.init.orthogonal_(layer.weight, gain=2**0.5 if isinstance(layer, nn.Conv2d) else 1)
            nn.init.zeros_(layer.bias)


class Encoder(nn.Module):
    """Convolves the stacked pictures of a flat observation."""

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__()
        assert spec.picture
        self.picture = spec.picture
        algo = spec.algo
        self.frames = spec.obs_size // self.picture.observed
        self.padding = algo.padding
        self.layers = nn.Sequential()
        channels = self.frames * self.picture.channels
        for stride in algo.strides:
            self.layers.extend([nn.Conv2d(channels, algo.channels, 3, stride), nn.ReLU()])
            channels = algo.channels
        _orthogonal(self)

    def forward(self, obs: Tensor, generator: torch.Generator | None = None) -> Features:
        """With a generator, each observation's frames are shifted together."""
        p = self.picture
        frames = obs.unflatten(1, (self.frames, -1))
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
    """Narrows the feature maps to a few bounded numbers."""

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__()
        assert spec.picture
        width = spec.algo.trunk
        picture = spec.picture
        self.linear = nn.Linear(feature_maps(spec)[-1], width)
        self.norm = nn.LayerNorm(width)
        self.has_vectors = picture.vector_size > 0
        self.size = width + spec.obs_size // picture.observed * picture.vector_size

    def forward(self, features: Features) -> Tensor:
        x = self.norm(self.linear(features.picture)).tanh()
        return torch.cat([x, features.vectors], dim=1) if self.has_vectors else x


class Actor(nn.Module):
    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__()
        self.trunk = Trunk(spec)
        network = spec.network
        sizes = [self.trunk.size, *network.hidden, spec.action_size]
        self.mlp = MLP(sizes, network.activation, network.layer_norm)
        _orthogonal(self)

    def forward(self, features: Features) -> Tensor:
        return self.mlp(self.trunk(features)).tanh()


class TrunkCritics(nn.Module):
    """Critics that share one trunk, and join the action after it."""

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__()
        self.trunk = Trunk(spec)
        network = spec.network
        sizes = [self.trunk.size + spec.action_size, *network.hidden, 1]
        layer_norm = network.layer_norm or network.critic_layer_norm
        heads = (MLP(sizes, network.activation, layer_norm) for _ in range(spec.algo.critics))
        self.heads = Critics(heads)
        _orthogonal(self)

    def forward(self, features: Features, action: Tensor) -> Tensor:
        return self.heads(torch.cat([self.trunk(features), action], dim=1))


class DrQv2(Agent):
    HAS_OWN_CRITICS = True
    UNUSED_HOOKS = ("critic_loss",)
    algo: DrQv2Algo

    def build(self, spec: NetworkSpec, like: Tensor) -> None:
        self.encoder = Encoder(spec).to(like)
        self.actor = Actor(spec).to(like)
        self.critics = TrunkCritics(spec).to(like)
        h = self.hparams
        self.actor_optimizer = self.optimizer(self.actor, h.actor_lr, h.actor_weight_decay)
        self.encoder_optimizer = self.optimizer(self.encoder, h.critic_lr, h.critic_weight_decay)
        self.critic_optimizer = self.optimizer(self.critics, h.critic_lr, h.critic_weight_decay)
        self.target_critics = self.target_of(self.critics)
        self.sigma = like.new_zeros(())

    def set_noise(self, sigma: float) -> None:
        self.sigma.fill_(sigma)

    def phase(self, update: int) -> Phase:
        return Phase(actor=True, targets=True)

    def update(self, batch: Batch, phase: Phase) -> tuple[Metrics, Tensor]:
        features = self.encoder(batch.obs, self.generator)
        with torch.no_grad():
            target = self.td_target(batch)
        q = self.critics(features, batch.action)  # [critics, batch]
        td_error = q - target
        critic_loss = self.error_loss(td_error).mean(dim=1).sum()
        self.critic_optimizer.minimize(critic_loss, also=self.encoder_optimizer)
        metrics = {"loss/critic": critic_loss.detach(), "q/mean": q.detach().mean()}

        if phase.actor:
            with self.critic_optimizer.frozen(), self.encoder_optimizer.frozen():
                actor_loss = self.actor_loss(features.detach())
                penalties = self.penalties(batch)
            self.actor_optimizer.minimize(actor_loss + penalties)
            metrics["loss/actor"] = actor_loss.detach()

        self.target_critics.follow(self.hparams.tau)
        return metrics, td_error.detach()

    def td_target(self, batch: Batch) -> Tensor:
        features = self.encoder(batch.next_obs, self.generator)
        next_value = self.combine(self.target_critics(features, self.noisy_action(features)))
        return batch.reward + batch.discount * next_value

    def actor_loss(self, features: Features) -> Tensor:
        return -self.combine(self.critics(features, self.noisy_action(features))).mean()

    def noisy_action(self, features: Features) -> Tensor:
        action = self.actor(features)
        limit = self.algo.noise_clip
        noise = torch.empty_like(action).normal_(generator=self.generator) * self.sigma
        noisy = action + noise.clamp(-limit, limit)
        return noisy + (noisy.clamp(-1, 1) - noisy).detach()  # Gradients pass through the clamp.

    def value(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.critics(self.encoder(obs), action)[0]

    def policy(self) -> nn.Module:
        return nn.Sequential(self.encoder, self.actor)

    @classmethod
    def blank_policy(cls, spec: NetworkSpec, actor_class: ActorClass | None = None) -> nn.Module:
        return nn.Sequential(Encoder(spec), Actor(spec))

    @classmethod
    def footprint(cls, spec: NetworkSpec) -> Footprint:
        algo = spec.algo
        maps = feature_maps(spec)
        heads = Footprint.of(algo.critics + 1, [algo.trunk, *spec.network.hidden, 1])
        weights = 2 * maps[-1] * algo.trunk + 9 * len(maps) * algo.channels**2
        return Footprint(
            heads.weights + weights, heads.activations + 2 * (spec.obs_size + sum(maps))
        )

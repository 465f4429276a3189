"""TD7 (Fujimoto et al., 2023): TD3 with state-action embeddings and value clipping.

    zs = AvgL1Norm(f(s)),  zsa = g(zs, a)
    encoder loss = mean (zsa - zs')^2, with no gradient through zs'
    y = r + discount * clip(min_i target_Q_i(s', a', zs'a', zs'), range of earlier targets)
    actor loss = -mean_i Q_i(s, actor(s, zs), zsa, zs)

The actor and the critics read a fixed copy of the encoder, and the TD target reads a copy of that.
The paper's other two parts can be switched alone: LAP is in replay/, and `PolicyCheckpoints` below.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rltrain.agents.base import (
    ActorClass,
    Agent,
    Footprint,
    Metrics,
    NetworkSpec,
    Phase,
    Selection,
    smooth,
)
from rltrain.agents.networks import MLP, Critics
from rltrain.agents.optimizer import TargetNetwork
from rltrain.config.schema import Network, TD7Algo
from rltrain.replay.transitions import Batch, Steps


def avg_l1_norm(x: Tensor) -> Tensor:
    return x / x.abs().mean(dim=-1, keepdim=True).clamp(min=1e-8)


class StateEncoder(nn.Module):
    """Maps an observation to its embedding zs."""

    def __init__(self, obs_size: int, network: Network, algo: TD7Algo) -> None:
        super().__init__()
        sizes = [obs_size, *network.hidden, algo.embedding]
        self.mlp = MLP(sizes, algo.critic_activation, network.layer_norm)

    def forward(self, obs: Tensor) -> Tensor:
        return avg_l1_norm(self.mlp(obs))


class Encoder(nn.Module):
    """Gives zs, and the embedding zsa of a state with an action."""

    def __init__(self, obs_size: int, action_size: int, network: Network, algo: TD7Algo) -> None:
        super().__init__()
        self.zs = StateEncoder(obs_size, network, algo)
        sizes = [algo.embedding + action_size, *network.hidden, algo.embedding]
        self.mlp = MLP(sizes, algo.critic_activation, network.layer_norm)

    def zsa(self, zs: Tensor, action: Tensor) -> Tensor:
        return self.mlp(torch.cat([zs, action], dim=1))


class EmbeddedActor(nn.Module):
    """An actor that reads zs beside the observation."""

    def __init__(self, obs_size: int, action_size: int, network: Network, algo: TD7Algo) -> None:
        super().__init__()
        self.linear = MLP([obs_size, network.hidden[0]], network.activation)
        sizes = [network.hidden[0] + algo.embedding, *network.hidden, action_size]
        self.mlp = MLP(sizes, network.activation, network.layer_norm, raw_input=False)

    def forward(self, obs: Tensor, zs: Tensor) -> Tensor:
        return self.mlp(torch.cat([avg_l1_norm(self.linear(obs)), zs], dim=1)).tanh()


class EmbeddedCritic(nn.Module):
    """A critic that reads zsa and zs beside the observation and the action."""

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
        self.zs = zs
        self.actor = actor

    def forward(self, obs: Tensor) -> Tensor:
        return self.actor(obs, self.zs(obs))


@dataclass(frozen=True)
class EmbeddedBatch(Batch):
    """A batch with the fixed encoder's embeddings, which the actor and the critics share."""

    zs: Tensor
    zsa: Tensor


class TD7(Agent):
    HAS_OWN_CRITICS = True
    METRICS = ("loss/encoder", *Agent.METRICS)
    algo: TD7Algo
    seen_range: Tensor  # It holds the lowest and the highest TD target so far.
    value_range: Tensor  # Values are clipped to this, which is refreshed with the targets.

    def build(self, spec: NetworkSpec, like: Tensor) -> None:
        obs_size, action_size, algo, network, *_ = spec
        shapes = (obs_size, action_size, network, algo)
        h = self.hparams
        self.encoder = Encoder(*shapes).to(like)
        self.actor = EmbeddedActor(*shapes).to(like)
        self.critics = Critics(EmbeddedCritic(*shapes) for _ in range(algo.critics)).to(like)
        self.encoder_optimizer = self.optimizer(self.encoder, algo.encoder_lr)
        self.actor_optimizer = self.optimizer(self.actor, h.actor_lr, h.actor_weight_decay)
        self.critic_optimizer = self.optimizer(self.critics, h.critic_lr, h.critic_weight_decay)
        self.fixed_encoder = self.target_of(self.encoder)
        self.target_encoder = TargetNetwork(self.encoder, follows=self.fixed_encoder)
        self.target_actor = self.target_of(self.actor)
        self.target_critics = self.target_of(self.critics)
        self.register_buffer("seen_range", like.new_tensor([1e30, -1e30]))
        self.register_buffer("value_range", like.new_zeros(2))

    def phase(self, update: int) -> Phase:
        algo = self.algo
        return Phase(actor=update % algo.policy_delay == 0, targets=update % algo.target_every == 0)

    def update(self, batch: Batch, phase: Phase) -> tuple[Metrics, Tensor]:
        encoder_loss = self.encoder_loss(batch)
        self.encoder_optimizer.minimize(encoder_loss)

        with torch.no_grad():
            target = self.td_target(batch)
            lowest, highest = self.seen_range
            lowest.clamp_(max=target.min())
            highest.clamp_(min=target.max())
            batch = self.embed(batch)
        q = self.critics(batch.obs, batch.action, batch.zsa, batch.zs)
        td_error = q - target
        critic_loss = self.critic_loss(batch, td_error)
        self.critic_optimizer.minimize(critic_loss)
        metrics = {
            "loss/encoder": encoder_loss.detach(),
            "loss/critic": critic_loss.detach(),
            "q/mean": q.detach().mean(),
        }

        if phase.actor:
            with self.critic_optimizer.frozen():
                actor_loss = self.actor_loss(batch)
            self.actor_optimizer.minimize(actor_loss + self.penalties(batch))
            metrics["loss/actor"] = actor_loss.detach()

        if phase.targets:
            self.target_actor.follow(1.0)
            self.target_critics.follow(1.0)
            self.target_encoder.follow(1.0)  # It goes first, since it follows the fixed encoder.
            self.fixed_encoder.follow(1.0)
            self.value_range.copy_(self.seen_range)
        return metrics, td_error.detach()

    def encoder_loss(self, batch: Batch) -> Tensor:
        with torch.no_grad():
            next_zs = self.encoder.zs(batch.next_obs)
        predicted = self.encoder.zsa(self.encoder.zs(batch.obs), batch.action)
        error = predicted - next_zs
        return (error * error).mean()

    def td_target(self, batch: Batch) -> Tensor:
        encoder = self.target_encoder.network
        zs = encoder.zs(batch.next_obs)
        action = smooth(self.target_actor(batch.next_obs, zs), self.algo, self.generator)
        values = self.target_critics(batch.next_obs, action, encoder.zsa(zs, action), zs)
        value = self.combine(values)
        return batch.reward + batch.discount * value.clamp(*self.value_range)

    def critic_loss(self, batch: EmbeddedBatch, td_error: Tensor) -> Tensor:
        return self.error_loss(td_error).mean(dim=1).sum()

    def actor_loss(self, batch: EmbeddedBatch) -> Tensor:
        action = self.actor(batch.obs, batch.zs)
        zsa = self.fixed_encoder.network.zsa(batch.zs, action)
        return -self.critics(batch.obs, action, zsa, batch.zs).mean()

    def embed(self, batch: Batch) -> EmbeddedBatch:
        fixed = self.fixed_encoder.network
        zs = fixed.zs(batch.obs)
        return EmbeddedBatch(**vars(batch), zs=zs, zsa=fixed.zsa(zs, batch.action))

    def value(self, obs: Tensor, action: Tensor) -> Tensor:
        fixed = self.fixed_encoder.network
        zs = fixed.zs(obs)
        return self.critics.first(obs, action, fixed.zsa(zs, action), zs)

    def policy(self) -> nn.Module:
        return EncodedActor(self.fixed_encoder.network.zs, self.actor)

    def selection(self, policy: nn.Module) -> Selection:
        if self.algo.policy_checkpoints:
            return PolicyCheckpoints(policy, self.algo, self.hparams.warmup_steps)
        return super().selection(policy)

    @classmethod
    def blank_policy(cls, spec: NetworkSpec, actor_class: ActorClass | None = None) -> nn.Module:
        obs_size, action_size, algo, network, *_ = spec
        zs = StateEncoder(obs_size, network, algo)
        return EncodedActor(zs, EmbeddedActor(obs_size, action_size, network, algo))

    @classmethod
    def footprint(cls, spec: NetworkSpec) -> Footprint:
        obs_size, action_size, algo, network, *_ = spec
        inputs = obs_size + action_size + 2 * algo.embedding + network.hidden[0]
        return Footprint.of(algo.critics + 3, [inputs, *network.hidden, action_size])


class PolicyCheckpoints(Selection):
    """Holds the policy still, judges it by its worst episode, then makes the updates held back."""

    LONGEST = 10_000  # An endless episode is judged in stretches of this many steps.
    DELAY = " plus a whole episode"
    SAVED = (
        "held_back",
        "released",
        "episodes",
        "episodes_needed",
        "worst",
        "best",
        "stretch_start",
        "champion",
    )

    def __init__(self, policy: nn.Module, algo: TD7Algo, warmup_steps: int) -> None:
        super().__init__(policy)
        self.algo = algo
        self.warmup_steps = warmup_steps
        self.held_back = 0  # This and the next count updates.
        self.released = 0
        self.episodes = 0
        self.episodes_needed = 1
        self.worst = math.inf
        self.best = -math.inf
        self.stretch_start = 0.0
        self.champion: dict[str, Tensor] | None = None  # These weights were judged best.

    def observe(self, steps: Steps | None, before: int, total: int, earned: int) -> int:
        self.held_back += earned
        if not (steps and steps.valid[0]):  # The episode is skipped.
            self.stretch_start = 0.0
            return 0
        has_ended = len(steps.ended) > 0
        length = int(steps.length[0])
        if not has_ended and length % self.LONGEST:
            return 0
        so_far = float(steps.total[0])
        score = so_far - self.stretch_start
        self.stretch_start = 0.0 if has_ended else so_far
        # An episode begun in warm-up says little about the policy, so it trains but is not judged.
        if total - min(length, self.LONGEST) < self.warmup_steps:
            return self._release()
        self.episodes += 1
        self.worst = min(self.worst, score)
        if self.worst < self.best:
            return self._release()
        if self.episodes < self.episodes_needed:
            return 0
        self.best = self.worst
        self.champion = {k: v.cpu().clone() for k, v in self.policy.state_dict().items()}
        return self._release()

    def _release(self) -> int:
        if self.released <= self.algo.checkpoint_after < self.released + self.held_back:
            self.episodes_needed = self.algo.checkpoint_episodes
            # The paper multiplies, which would raise the bar for a negative score.
            reset = self.algo.checkpoint_reset
            self.best *= reset if self.best > 0 else 2 - reset
        updates = self.held_back
        self.released += updates
        self.held_back = 0
        self.episodes = 0
        self.worst = math.inf
        return updates

    def weights(self) -> dict[str, Tensor]:
        return self.champion or super().weights()

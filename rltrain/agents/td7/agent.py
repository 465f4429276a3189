"""TD7 (Fujimoto et al., 2023): TD3 with state-action embeddings and value clipping.

Its other two parts are switches of their own: LAP is in `replay/samplers.py`, and policy
checkpoints are in schedule.py.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rltrain.agents.base import ActorClass, Agent, Blueprint, Footprint, Metrics, Phase, smooth
from rltrain.agents.networks.actor_critic import Critics
from rltrain.agents.networks.optimizer import TargetNetwork
from rltrain.agents.schedule import Schedule
from rltrain.agents.td7.networks import (
    EmbeddedActor,
    EmbeddedCritic,
    EncodedActor,
    Encoder,
    StateEncoder,
)
from rltrain.agents.td7.schedule import PolicyCheckpoints
from rltrain.config.schema import TD7Algo
from rltrain.data.replay.store import Batch


@dataclass(frozen=True)
class EmbeddedBatch(Batch):
    """With the fixed encoder's embeddings, which the actor and the critics share."""

    zs: Tensor
    zsa: Tensor


class TD7(Agent):
    METRICS = ("loss/encoder", *Agent.METRICS)
    algo: TD7Algo
    seen_range: Tensor  # the lowest and highest TD target so far
    value_range: Tensor  # the range in force

    def build(self, blueprint: Blueprint, like: Tensor) -> None:
        obs_size, action_size, algo, network, *_ = blueprint
        shapes, h = (obs_size, action_size, network, algo), self.hparams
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
            self.target_encoder.follow(1.0)  # before the fixed encoder, which it follows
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
        value = self.target_critics(batch.next_obs, action, encoder.zsa(zs, action), zs).amin(dim=0)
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

    def schedule(self, policy: nn.Module) -> Schedule:
        if self.algo.policy_checkpoints:
            return PolicyCheckpoints(self.hparams, policy, self.algo)
        return super().schedule(policy)

    @classmethod
    def blank_policy(cls, blueprint: Blueprint, actor_class: ActorClass | None = None) -> nn.Module:
        obs_size, action_size, algo, network, *_ = blueprint
        zs = StateEncoder(obs_size, network, algo)
        return EncodedActor(zs, EmbeddedActor(obs_size, action_size, network, algo))

    @classmethod
    def footprint(cls, blueprint: Blueprint) -> Footprint:
        obs_size, action_size, algo, network, *_ = blueprint
        inputs = obs_size + action_size + 2 * algo.embedding + network.hidden[0]
        return Footprint.of(algo.critics + 3, [inputs, *network.hidden, action_size])

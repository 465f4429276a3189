"""TD7 (Fujimoto et al., 2023): TD3 with state-action embeddings and value clipping.

Its other two parts are switches of their own: LAP is `replay/samplers.py`, and policy
checkpoints are `training/schedule.py`.
"""

import torch
from torch import Tensor, nn

from rltrain.accel.flat import Adam, Target
from rltrain.agents.base import Agent, ErrorLoss, Metrics, Phase, smooth
from rltrain.networks.actor_critic import Critics
from rltrain.networks.embedded import EmbeddedActor, EncodedActor, Encoder
from rltrain.replay.buffer import Batch
from rltrain.settings import Hparams, TD7Algo


class TD7(Agent):
    METRICS = ("loss/encoder", *Agent.METRICS)
    seen_range: Tensor  # the lowest and highest TD target so far
    value_range: Tensor  # the range in force

    def __init__(
        self,
        encoder: Encoder,
        actor: EmbeddedActor,
        critics: Critics,
        algo: TD7Algo,
        hparams: Hparams,
        error_loss: ErrorLoss,
        generator: torch.Generator,
    ) -> None:
        super().__init__()
        self.algo, self.error_loss, self.generator = algo, error_loss, generator
        self.encoder, self.actor, self.critics = encoder, actor, critics
        self.encoder_optimizer = Adam(encoder, algo.encoder_lr)
        self.actor_optimizer = Adam(actor, hparams.actor_lr, hparams.actor_weight_decay)
        self.critic_optimizer = Adam(critics, hparams.critic_lr, hparams.critic_weight_decay)
        self.fixed_encoder = Target(encoder, follows=self.encoder_optimizer)
        self.target_encoder = Target(encoder, follows=self.fixed_encoder)
        self.target_actor = Target(actor, follows=self.actor_optimizer)
        self.target_critics = Target(critics, follows=self.critic_optimizer)
        like = self.actor_optimizer.vector
        self.register_buffer("seen_range", like.new_tensor([1e30, -1e30]))
        self.register_buffer("value_range", like.new_zeros(2))

    def phase(self, update: int) -> Phase:
        algo = self.algo
        return Phase(actor=update % algo.policy_delay == 0, targets=update % algo.target_every == 0)

    def update(self, batch: Batch, phase: Phase) -> tuple[Metrics, Tensor]:
        encoder_loss = self.encoder_loss(batch)
        self.encoder_optimizer.minimize(encoder_loss)

        target = self.td_target(batch)
        fixed = self.fixed_encoder.network
        with torch.no_grad():
            zs = fixed.zs(batch.obs)
            zsa = fixed.zsa(zs, batch.action)
        q = self.critics(batch.obs, batch.action, zsa, zs)
        td_error = q - target
        critic_loss = self.error_loss(td_error).mean(dim=1).sum()
        self.critic_optimizer.minimize(critic_loss)
        metrics = {
            "loss/encoder": encoder_loss.detach(),
            "loss/critic": critic_loss.detach(),
            "q/mean": q.detach().mean(),
        }

        if phase.actor:
            action = self.actor(batch.obs, zs)
            with self.critic_optimizer.frozen():
                actor_loss = -self.critics(batch.obs, action, fixed.zsa(zs, action), zs).mean()
            self.actor_optimizer.minimize(actor_loss)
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

    @torch.no_grad()
    def td_target(self, batch: Batch) -> Tensor:
        encoder = self.target_encoder.network
        zs = encoder.zs(batch.next_obs)
        action = smooth(self.target_actor(batch.next_obs, zs), self.algo, self.generator)
        value = self.target_critics(batch.next_obs, action, encoder.zsa(zs, action), zs).amin(dim=0)
        target = batch.reward + batch.discount * value.clamp(*self.value_range)
        lowest, highest = self.seen_range
        lowest.clamp_(max=target.min())
        highest.clamp_(min=target.max())
        return target

    def value(self, obs: Tensor, action: Tensor) -> Tensor:
        fixed = self.fixed_encoder.network
        zs = fixed.zs(obs)
        return self.critics.first(obs, action, fixed.zsa(zs, action), zs)

    def behaviour(self) -> nn.Module:
        return EncodedActor(self.fixed_encoder.network.zs, self.actor)

"""DrQ-v2 (Yarats et al., 2021): DDPG with two critics, on pictures that are shifted at random."""

import torch
from torch import Tensor, nn

from rltrain.agents.base import ActorClass, Agent, Blueprint, Footprint, Metrics, Phase
from rltrain.agents.drqv2.networks import Actor, Encoder, Features, TrunkCritics, feature_maps
from rltrain.config.schema import DrQv2Algo
from rltrain.data.replay.store import Batch


class DrQv2(Agent):
    algo: DrQv2Algo

    def build(self, blueprint: Blueprint, like: Tensor) -> None:
        self.encoder, self.actor = Encoder(blueprint).to(like), Actor(blueprint).to(like)
        self.critics, h = TrunkCritics(blueprint).to(like), self.hparams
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
                actor_loss, penalties = self.actor_loss(features.detach()), self.penalties(batch)
            self.actor_optimizer.minimize(actor_loss + penalties)
            metrics["loss/actor"] = actor_loss.detach()

        self.target_critics.follow(self.hparams.tau)
        return metrics, td_error.detach()

    def td_target(self, batch: Batch) -> Tensor:
        features = self.encoder(batch.next_obs, self.generator)
        next_value = self.target_critics(features, self.noisy_action(features)).amin(dim=0)
        return batch.reward + batch.discount * next_value

    def actor_loss(self, features: Features) -> Tensor:
        return -self.critics(features, self.noisy_action(features)).amin(dim=0).mean()

    def noisy_action(self, features: Features) -> Tensor:
        action, limit = self.actor(features), self.algo.noise_clip
        noise = torch.empty_like(action).normal_(generator=self.generator) * self.sigma
        noisy = action + noise.clamp(-limit, limit)
        return noisy + (noisy.clamp(-1, 1) - noisy).detach()  # gradients pass straight through

    def value(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.critics(self.encoder(obs), action)[0]

    def policy(self) -> nn.Module:
        return nn.Sequential(self.encoder, self.actor)

    @classmethod
    def blank_policy(cls, blueprint: Blueprint, actor_class: ActorClass | None = None) -> nn.Module:
        return nn.Sequential(Encoder(blueprint), Actor(blueprint))

    @classmethod
    def footprint(cls, blueprint: Blueprint) -> Footprint:
        algo, maps = blueprint.algo, feature_maps(blueprint)
        heads = Footprint.of(algo.critics + 1, [algo.trunk, *blueprint.network.hidden, 1])
        weights = 2 * maps[-1] * algo.trunk + 9 * len(maps) * algo.channels**2
        return Footprint(
            heads.weights + weights, heads.activations + 2 * (blueprint.obs_size + sum(maps))
        )

"""TD3 (Fujimoto, van Hoof and Meger, 2018).

DDPG (Lillicrap et al., 2016) is the same with one critic, no delay and no smoothing.
"""

import torch
from torch import Tensor, nn

from rltrain.accel.flat import Adam, Target
from rltrain.agents.base import Agent, ErrorLoss, Metrics, Phase, smooth
from rltrain.networks.actor_critic import Critics
from rltrain.replay.buffer import Batch
from rltrain.settings import Hparams, TD3Algo


class TD3(Agent):
    def __init__(
        self,
        actor: nn.Module,
        critics: Critics,
        algo: TD3Algo,
        hparams: Hparams,
        error_loss: ErrorLoss,
        generator: torch.Generator,
    ) -> None:
        super().__init__()
        self.algo, self.tau = algo, hparams.tau
        self.error_loss, self.generator = error_loss, generator
        self.actor, self.critics = actor, critics
        self.actor_optimizer = Adam(actor, hparams.actor_lr, hparams.actor_weight_decay)
        self.critic_optimizer = Adam(critics, hparams.critic_lr, hparams.critic_weight_decay)
        self.target_actor = Target(actor, follows=self.actor_optimizer)
        self.target_critics = Target(critics, follows=self.critic_optimizer)

    def phase(self, update: int) -> Phase:
        due = update % self.algo.policy_delay == 0
        return Phase(actor=due, targets=due)

    def update(self, batch: Batch, phase: Phase) -> tuple[Metrics, Tensor]:
        target = self.td_target(batch)
        q = self.critics(batch.obs, batch.action)  # [critics, batch]
        td_error = q - target
        critic_loss = self.error_loss(td_error).mean(dim=1).sum()
        self.critic_optimizer.minimize(critic_loss)
        metrics = {"loss/critic": critic_loss.detach(), "q/mean": q.detach().mean()}

        if phase.actor:
            with self.critic_optimizer.frozen():
                actor_loss = -self.value(batch.obs, self.actor(batch.obs)).mean()
            self.actor_optimizer.minimize(actor_loss)
            metrics["loss/actor"] = actor_loss.detach()

        if phase.targets:
            self.target_actor.follow(self.tau)
            self.target_critics.follow(self.tau)
        return metrics, td_error.detach()

    @torch.no_grad()
    def td_target(self, batch: Batch) -> Tensor:
        next_action = smooth(self.target_actor(batch.next_obs), self.algo, self.generator)
        next_value = self.target_critics(batch.next_obs, next_action).amin(dim=0)
        return batch.reward + batch.discount * next_value  # gamma, or 0 at a termination

    def value(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.critics.first(obs, action)

    def behaviour(self) -> nn.Module:
        return self.actor

"""TD3 (Fujimoto, van Hoof and Meger, 2018), and its relatives DDPG and TD3+BC.

    a' = clip(target_actor(s') + clip(noise, -c, c), -1, 1)
    y = r + discount * min_i target_Q_i(s', a')
    critic loss = sum_i mean (Q_i(s, a) - y)^2
    actor loss = -mean Q_1(s, actor(s))

The actor and the targets move only at every `policy_delay`-th update. DDPG (Lillicrap et al., 2016)
is the same with one critic, no delay and no noise.

preset=auto changes two things. The target takes the critics' mean until an episode has terminated
(`hparams.min_q`). And with actor(s) = tanh(u), the actor's loss gains `hparams.tanh_penalty` times
mean u^2, since an actor whose tanh has saturated gets no gradient to leave its bound.
"""

import torch
from torch import Tensor, nn

from rltrain.agents.base import ActorClass, Agent, Footprint, Metrics, NetworkSpec, Phase, smooth
from rltrain.agents.networks import inputs_of_tanh, make_actor
from rltrain.config.schema import TD3BCAlgo, TD3Family
from rltrain.replay.transitions import Batch


class TD3(Agent):
    algo: TD3Family

    def build(self, spec: NetworkSpec, like: Tensor) -> None:
        self.actor = self.blank_policy(spec).to(like)
        self.critics = self.make_critics(self.algo.critics, self.critic_outputs)
        h = self.hparams
        self.actor_optimizer = self.optimizer(self.actor, h.actor_lr, h.actor_weight_decay)
        self.critic_optimizer = self.optimizer(self.critics, h.critic_lr, h.critic_weight_decay)
        self.target_actor = self.target_of(self.actor)
        self.target_critics = self.target_of(self.critics)

    def phase(self, update: int) -> Phase:
        due = update % self.algo.policy_delay == 0
        return Phase(actor=due, targets=due)

    def update(self, batch: Batch, phase: Phase) -> tuple[Metrics, Tensor]:
        with torch.no_grad():
            target = self.td_target(batch)
        q = self.critics(batch.obs, batch.action)  # [critics, batch]
        td_error = q - target
        critic_loss = self.critic_loss(batch, td_error)
        self.critic_optimizer.minimize(critic_loss)
        metrics = {"loss/critic": critic_loss.detach(), "q/mean": q.detach().mean()}

        if phase.actor:
            with self.critic_optimizer.frozen(), inputs_of_tanh(self.actor) as unbounded:
                actor_loss = self.actor_loss(batch)
            loss = actor_loss + self.penalties(batch)
            if self.hparams.tanh_penalty:
                loss = loss + self.hparams.tanh_penalty * sum((u * u).mean() for u in unbounded)
            self.actor_optimizer.minimize(loss)
            metrics["loss/actor"] = actor_loss.detach()

        if phase.targets:
            self.target_actor.follow(self.hparams.tau)
            self.target_critics.follow(self.hparams.tau)
        return metrics, td_error.detach()

    def td_target(self, batch: Batch) -> Tensor:
        """`next_obs` is n steps ahead, and `reward` is a shifted and scaled sum: see `Batch`."""
        next_action = smooth(self.target_actor(batch.next_obs), self.algo, self.generator)
        next_value = self.combine(self.target_critics(batch.next_obs, next_action))
        return batch.reward + batch.discount * next_value  # The discount is 0 at a termination.

    def critic_loss(self, batch: Batch, td_error: Tensor) -> Tensor:
        return self.error_loss(td_error).mean(dim=1).sum()

    def actor_loss(self, batch: Batch) -> Tensor:
        return -self.value(batch.obs, self.actor(batch.obs)).mean()

    def value(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.critics.first(obs, action)

    def policy(self) -> nn.Module:
        return self.actor

    @classmethod
    def blank_policy(cls, spec: NetworkSpec, actor_class: ActorClass | None = None) -> nn.Module:
        seen = spec.obs_size - spec.critic_only
        return make_actor(seen, spec.action_size, spec.network, actor_class)

    @classmethod
    def footprint(cls, spec: NetworkSpec) -> Footprint:
        widths = [spec.obs_size + spec.action_size, *spec.network.hidden, spec.action_size]
        return Footprint.of(spec.algo.critics + 1, widths)


class TD3BC(TD3):
    """TD3+BC (Fujimoto and Gu, 2021) learns from a fixed log, and stays near the log's actions.

    The paper's other change, standardised observations, is `network.normalize_obs`.
    """

    ACTOR_LOSS_IS_MINUS_Q = False
    algo: TD3BCAlgo

    def actor_loss(self, batch: Batch) -> Tensor:
        action = self.actor(batch.obs)
        q = self.value(batch.obs, action)
        weight = self.algo.alpha / q.detach().abs().mean().clamp(min=1e-12)
        gap = action - batch.action
        return -weight * q.mean() + (gap * gap).mean()

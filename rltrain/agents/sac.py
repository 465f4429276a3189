"""Soft actor-critic (Haarnoja et al., 2018), with a learned temperature alpha.

y = r + discount * (min_i target_Q_i(s', a') - alpha * log pi(a' | s')),  a' ~ pi(. | s')
critic loss = sum_i mean (Q_i(s, a) - y)^2
actor loss = mean(alpha * log pi(a~ | s) - min_i Q_i(s, a~)),  a~ ~ pi(. | s)
temperature loss = log(alpha) * (entropy - target entropy)
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rltrain.agents.base import ActorClass, Agent, Footprint, Metrics, NetworkSpec, Phase
from rltrain.agents.networks import ActorMLP, custom_gaussian
from rltrain.config.schema import SACFamily
from rltrain.replay.transitions import Batch
from rltrain.support.errors import BadInput

LOG_STD_RANGE = (-20.0, 2.0)  # Stable-Baselines3 clamps to the same range.


class GaussianActor(nn.Module):
    """Its action is tanh of a Gaussian sample. Called plainly, it takes the Gaussian's mean."""

    def __init__(self, mlp: nn.Module, action_size: int) -> None:
        """`mlp` gives the means, and then the logarithms of the standard deviations."""
        super().__init__()
        self.mlp = mlp
        self.size = action_size

    def forward(self, obs: Tensor) -> Tensor:
        return self.mlp(obs)[:, : self.size].tanh()

    def gaussian(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the Gaussian's mean, and the logarithm of its standard deviation."""
        mean, log_std = self.mlp(obs).split(self.size, dim=1)
        return mean, log_std.clamp(*LOG_STD_RANGE)

    def sample(self, obs: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Draws an action, and returns it with the logarithm of its probability density."""
        mean, log_std = self.gaussian(obs)
        noise = mean.new_empty(mean.shape).normal_(generator=generator)
        action = (mean + log_std.exp() * noise).tanh()
        gaussian = -0.5 * noise * noise - log_std - 0.5 * math.log(2 * math.pi)
        # The second term corrects the density for the tanh.
        return action, (gaussian - (1 - action * action + 1e-6).log()).sum(dim=1)


class Distribution(nn.Module):
    """Gives the collector the means and then the standard deviations, to draw actions from."""

    def __init__(self, actor: GaussianActor) -> None:
        super().__init__()
        self.actor = actor

    def forward(self, obs: Tensor) -> Tensor:
        mean, log_std = self.actor.gaussian(obs)
        return torch.cat([mean, log_std.exp()], dim=1)


@dataclass(frozen=True)
class SampledBatch(Batch):
    """A batch with a fresh action for each observation, for the actor's loss."""

    sampled: Tensor
    log_prob: Tensor


class SAC(Agent):
    METRICS = (*Agent.METRICS, "actor/entropy", "actor/alpha")
    ENTROPY_PER_ACTION = -1.0  # This is the target, unless algo.target_entropy gives one.
    algo: SACFamily

    def build(self, spec: NetworkSpec, like: Tensor) -> None:
        action_size = spec.action_size
        algo = self.algo
        self.actor: Any = self.blank_policy(spec).to(like)
        self.critics = self.make_critics(algo.critics, self.critic_outputs)
        self.log_alpha = nn.ParameterList([like.new_tensor([math.log(algo.initial_alpha)])])
        h = self.hparams
        self.actor_optimizer = self.optimizer(self.actor, h.actor_lr, h.actor_weight_decay)
        self.critic_optimizer = self.optimizer(self.critics, h.critic_lr, h.critic_weight_decay)
        self.alpha_optimizer = self.optimizer(self.log_alpha, h.actor_lr)
        self.target_critics = self.target_of(self.critics)
        usual = self.ENTROPY_PER_ACTION * action_size
        self.target_entropy = usual if algo.target_entropy is None else algo.target_entropy
        most = action_size * math.log(2)  # Uniform actions have this entropy.
        if self.target_entropy >= most:
            raise BadInput(
                f"algo.target_entropy={self.target_entropy:g} cannot be reached: these actions "
                f"have an entropy of {most:.2f} at most. Lower the target; the default is "
                f"{usual:g}."
            )

    @property
    def alpha(self) -> Tensor:
        return self.log_alpha[0].detach().exp()

    def phase(self, update: int) -> Phase:
        return Phase(actor=update % self.algo.policy_delay == 0, targets=True)

    def sample(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """Draws an action, and returns it with the logarithm of its probability density."""
        return self.actor.sample(obs, self.generator)

    def update(self, batch: Batch, phase: Phase) -> tuple[Metrics, Tensor]:
        with torch.no_grad():
            target = self.td_target(batch)
        q = self.critics(batch.obs, batch.action)  # [critics, batch]
        td_error = q - target
        critic_loss = self.critic_loss(batch, td_error)
        self.critic_optimizer.minimize(critic_loss)
        metrics = {"loss/critic": critic_loss.detach(), "q/mean": q.detach().mean()}

        if phase.actor:
            metrics |= self.improve_actor(batch, *self.sample(batch.obs))

        self.target_critics.follow(self.hparams.tau)
        return metrics, td_error.detach()

    def improve_actor(self, batch: Batch, action: Tensor, log_prob: Tensor) -> Metrics:
        """Makes a step of the actor, and then one of the temperature."""
        with self.critic_optimizer.frozen():
            loss = self.actor_loss(SampledBatch(**vars(batch), sampled=action, log_prob=log_prob))
        self.actor_optimizer.minimize(loss + self.penalties(batch))
        entropy = -log_prob.detach().mean()
        alpha = self.alpha.sum()
        self.alpha_optimizer.minimize((self.log_alpha[0] * (entropy - self.target_entropy)).sum())
        return {"loss/actor": loss.detach(), "actor/entropy": entropy, "actor/alpha": alpha}

    def td_target(self, batch: Batch) -> Tensor:
        next_action, log_prob = self.sample(batch.next_obs)
        next_value = self.combine(self.target_critics(batch.next_obs, next_action))
        return batch.reward + batch.discount * (next_value - self.alpha * log_prob)

    def critic_loss(self, batch: Batch, td_error: Tensor) -> Tensor:
        return self.error_loss(td_error).mean(dim=1).sum()

    def actor_loss(self, batch: SampledBatch) -> Tensor:
        value = self.combine(self.critics(batch.obs, batch.sampled))
        return (self.alpha * batch.log_prob - value).mean()

    def value(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.critics.first(obs, action)

    def policy(self) -> nn.Module:
        return self.actor

    def behaviour(self) -> nn.Module:
        return Distribution(self.actor)

    @classmethod
    def blank_policy(cls, spec: NetworkSpec, actor_class: ActorClass | None = None) -> nn.Module:
        network = spec.network
        size = spec.action_size
        seen = spec.obs_size - spec.critic_only
        if network.actor:
            return GaussianActor(custom_gaussian(network.actor, seen, size, actor_class), size)
        sizes = [seen, *network.hidden, 2 * size]
        return GaussianActor(ActorMLP(sizes, network.activation, network.layer_norm), size)

    @classmethod
    def footprint(cls, spec: NetworkSpec) -> Footprint:
        widths = [spec.obs_size + spec.action_size, *spec.network.hidden, spec.action_size]
        return Footprint.of(spec.algo.critics + 1, widths)

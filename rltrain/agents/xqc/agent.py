"""XQC (Palenicek et al., 2025): SAC with batch norm, unit weights and categorical critics."""

import torch
from torch import Tensor, nn

from rltrain.agents.base import ActorClass, Blueprint, Footprint, Metrics, Phase
from rltrain.agents.networks.actor_critic import Critics
from rltrain.agents.sac import SAC, GaussianActor
from rltrain.agents.xqc.networks import NormedMLP, batch_statistics, to_unit_length
from rltrain.config.schema import XQCAlgo
from rltrain.data.replay.store import Batch

LARGEST_VALUE = 5.0


class Critic(NormedMLP):
    def forward(self, obs: Tensor, action: Tensor) -> Tensor:  # type: ignore[override]
        """The logits of the atoms."""
        return super().forward(torch.cat([obs, action], dim=1))


class XQC(SAC):
    LARGEST_VALUE = LARGEST_VALUE
    ENTROPY_PER_ACTION = -0.5
    algo: XQCAlgo

    def build(self, blueprint: Blueprint, like: Tensor) -> None:
        self.atoms = torch.linspace(-LARGEST_VALUE, LARGEST_VALUE, self.algo.atoms).to(like)
        super().build(blueprint, like)
        # The actor's last layer is left free, so that a task can start from no correction.
        self.actor_layers = list(self.actor.mlp.linears[:-1])
        self.critic_layers = [m for m in self.critics.modules() if isinstance(m, nn.Linear)]
        to_unit_length(self.actor_layers + self.critic_layers)
        self.target_critics.follow(1.0)

    def make_critics(self, count: int, outputs: int = 1) -> Critics:
        hidden = [self.algo.critic_width] * len(self.network.hidden)
        sizes = [self.obs_size + self.action_size, *hidden, self.algo.atoms]
        members = (Critic(sizes, self.network.activation) for _ in range(count))
        return Critics(members, lambda logits: self.mean_of(logits.softmax(dim=1))).to(self.like)

    def update(self, batch: Batch, phase: Phase) -> tuple[Metrics, Tensor]:
        with torch.no_grad():
            next_action, log_prob = self.sample(batch.next_obs)
        # Both pairs pass as one batch, so that they are normalised alike.
        rows = len(batch.obs)
        both = torch.cat([batch.obs, batch.next_obs]), torch.cat([batch.action, next_action])
        with batch_statistics(self.critics), batch_statistics(self.target_critics):
            logits = self.critics.outputs(*both)[:, :rows]
            next_logits = self.target_critics.outputs(*both)[:, rows:]
        target = self.target_distribution(batch, next_logits.softmax(dim=2), log_prob)
        log_probs = logits.log_softmax(dim=2)
        critic_loss = -(target * log_probs).sum(dim=2).mean(dim=1).sum()
        self.critic_optimizer.minimize(critic_loss)
        to_unit_length(self.critic_layers)
        q = self.mean_of(log_probs.detach().exp())
        metrics = {"loss/critic": critic_loss.detach(), "q/mean": q.mean()}

        if phase.actor:
            with batch_statistics(self.actor):
                action, log_prob = self.sample(batch.obs)
            metrics |= self.improve_actor(batch, action, log_prob)
            to_unit_length(self.actor_layers)

        self.target_critics.follow(self.hparams.tau)
        return metrics, q - self.mean_of(target)

    def target_distribution(self, batch: Batch, next_probs: Tensor, log_prob: Tensor) -> Tensor:
        """That of the critic with the lower mean, shifted, and projected back onto the atoms."""
        means = self.mean_of(next_probs)
        is_lowest = (means == means.amin(dim=0)).to(means.dtype)
        probs = (next_probs * (is_lowest / is_lowest.sum(dim=0))[..., None]).sum(dim=0)
        next_values = self.atoms - self.alpha * log_prob[:, None]
        shifted = batch.reward[:, None] + batch.discount[:, None] * next_values
        # Each shifted atom is shared between its two neighbours, as [atoms, batch, shifted atoms].
        spacing = 2 * LARGEST_VALUE / (len(self.atoms) - 1)
        gaps = shifted.clamp(-LARGEST_VALUE, LARGEST_VALUE) - self.atoms[:, None, None]
        return ((1 - gaps.abs() / spacing).clamp(min=0) * probs).sum(dim=2).T.contiguous()

    def mean_of(self, probs: Tensor) -> Tensor:
        return (probs * self.atoms).sum(dim=-1)

    @classmethod
    def blank_policy(cls, blueprint: Blueprint, actor_class: ActorClass | None = None) -> nn.Module:
        network, size = blueprint.network, blueprint.action_size
        sizes = [blueprint.obs_size - blueprint.critic_only, *network.hidden, 2 * size]
        return GaussianActor(NormedMLP(sizes, network.activation), size)

    @classmethod
    def footprint(cls, blueprint: Blueprint) -> Footprint:
        obs_size, action_size, algo, network, *_ = blueprint
        hidden = [algo.critic_width] * len(network.hidden)
        actor = Footprint.of(1, [obs_size, *network.hidden, action_size])
        critics = Footprint.of(algo.critics, [obs_size + action_size, *hidden, algo.atoms])
        activations = actor.activations + 4 * critics.activations + 2 * algo.atoms**2
        return Footprint(actor.weights + critics.weights, activations)

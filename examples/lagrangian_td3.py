"""TD3 under a constraint: a cost from `info` is to stay below a budget, on average over the steps.

A second critic learns the cost, and a multiplier rises while the cost is over the budget.
Run it with algo._target_=lagrangian_td3.LagrangianTD3 'env.keep_info=[cost]'.
"""

import torch

from rltrain.agents import TD3


class LagrangianTD3(TD3):
    budget: float = 0.1  # for each step
    multiplier_lr: float = 1e-2
    key: str = "cost"

    def build_extras(self):
        self.cost_critic = self.make_critics(1)
        self.cost_optimizer = self.optimizer(self.cost_critic, self.hparams.critic_lr)
        self.target_cost_critic = self.target_of(self.cost_critic)
        self.multiplier = torch.zeros(())

    def actor_loss(self, batch):
        action = self.actor(batch.obs)
        with self.cost_optimizer.frozen():
            cost = self.cost_critic(batch.obs, action)[0]
        value = self.critics(batch.obs, action)[0]
        return (self.multiplier * cost - value).mean() / (1 + self.multiplier)

    def update_extras(self, batch):
        with torch.no_grad():
            later = self.target_cost_critic(batch.next_obs, self.target_actor(batch.next_obs))
            target = batch.info[self.key] + batch.discount * later
        cost = self.cost_critic(batch.obs, batch.action)
        self.cost_optimizer.minimize(((cost - target) ** 2).mean())
        self.target_cost_critic.follow(self.hparams.tau)

        for_each_step = cost.detach().mean() * (1 - self.hparams.gamma)
        self.multiplier.add_(self.multiplier_lr * (for_each_step / self.budget - 1)).clamp_(min=0)
        self.log("lagrangian/multiplier", self.multiplier)

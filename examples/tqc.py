"""TQC (Kuznetsov et al., 2020): SAC whose critics give quantiles, of which the top are dropped.

Dropping the top quantiles replaces SAC's minimum. Run TQC with algo=sac algo._target_=tqc.TQC.
"""

import torch

from rltrain.agents import SAC


class TQC(SAC):
    critic_outputs: int = 25  # the quantiles of each critic
    dropped: int = 2  # for each critic

    def target_quantiles(self, batch):
        action, log_prob = self.sample(batch.next_obs)
        pooled = torch.cat(self.target_critics.outputs(batch.next_obs, action).unbind(), dim=1)
        kept = self.algo.critics * (self.critic_outputs - self.dropped)
        soft = pooled.sort(dim=1).values[:, :kept] - self.alpha * log_prob[:, None]
        return batch.reward[:, None] + batch.discount[:, None] * soft

    def build_extras(self):
        self.levels = (torch.arange(self.critic_outputs) + 0.5) / self.critic_outputs

    def critic_loss(self, batch, td_error):
        quantiles = self.critics.outputs(batch.obs, batch.action)  # [critics, batch, quantiles]
        with torch.no_grad():
            gaps = self.target_quantiles(batch)[:, None, :] - quantiles[..., None]
            # The quantile Huber loss's gradient is written out, since autograd's costs more.
            pull = gaps.clamp(-1, 1)
            up = pull.clamp(min=0).mean(dim=3)
            down = pull.clamp(max=0).mean(dim=3)
            aim = quantiles + self.levels * up + (1 - self.levels) * down
        return ((quantiles - aim) ** 2).mean() / 2

    def actor_loss(self, batch):
        value = self.critics(batch.obs, batch.sampled).mean(dim=0)
        return (self.alpha * batch.log_prob - value).mean()

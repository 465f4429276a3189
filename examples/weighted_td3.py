"""WD3 (He and Hou, 2020): TD3 whose target mixes the smaller critic with the critics' mean.

TD3's minimum makes its values too low. beta=1 is TD3, and beta=0 takes the mean alone.
"""

import torch

from rltrain.agents import TD3


class WD3(TD3):
    beta: float = 0.45  # algo.beta

    def td_target(self, batch):
        # next_obs is n steps ahead, and reward is the n rewards' sum, shifted and scaled.
        action = self.target_actor(batch.next_obs)
        limit = self.algo.target_noise_clip
        noise = (self.algo.target_noise * torch.randn_like(action)).clamp(-limit, limit)
        values = self.target_critics(batch.next_obs, (action + noise).clamp(-1, 1))
        smaller = values.amin(dim=0)
        mean = values.mean(dim=0)
        self.log("wd3/disagreement", mean - smaller)
        return batch.reward + batch.discount * (self.beta * smaller + (1 - self.beta) * mean)

"""TD3+BC (Fujimoto and Gu, 2021): TD3 on a fixed log, with an actor that stays near its actions.

The paper's other change, standardised observations, is `network.normalize_obs`.
"""

from torch import Tensor

from rltrain.agents.td3 import TD3
from rltrain.config.schema import TD3BCAlgo
from rltrain.data.replay.store import Batch


class TD3BC(TD3):
    ACTOR_LOSS_IS_MINUS_Q = False
    algo: TD3BCAlgo

    def actor_loss(self, batch: Batch) -> Tensor:
        action = self.actor(batch.obs)
        q = self.value(batch.obs, action)
        weight = self.algo.alpha / q.detach().abs().mean().clamp(min=1e-12)
        gap = action - batch.action
        return -weight * q.mean() + (gap * gap).mean()

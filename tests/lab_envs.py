"""Probes for env.keep_info and env.critic_only."""

import gymnasium as gym
import numpy as np
from gymnasium.vector import SyncVectorEnv

UNIT = gym.spaces.Box(-1, 1, (1,))


class Throttle(gym.Env):
    """More always pays, but it costs. A mean cost of 0.25 allows an action of 0.5."""

    observation_space = UNIT
    action_space = UNIT

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        info = {"cost": float(action[0]) ** 2, "clock": {"t": self.t}}
        return np.float32([self.t / 10]), float(action[0]), False, self.t == 5, info


def throttles(num_envs):
    return SyncVectorEnv([Throttle] * num_envs)


class Windy(gym.Env):
    """The best action is the aim. The wind buries that in the reward, unless the critics see it."""

    observation_space = gym.spaces.Dict({"aim": UNIT, "gust": UNIT, "speed": UNIT})
    action_space = UNIT

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = {
            key: self.np_random.uniform(-0.8, 0.8, 1).astype("f") for key in self.observation_space
        }
        return self.obs, {}

    def step(self, action):
        reward = 20 * self.obs["gust"][0] - (action[0] - self.obs["aim"][0]) ** 2
        return self.obs, float(reward), True, False, {}


class UsesCuda(Throttle):
    def __init__(self):
        import torch

        if torch.cuda.is_available():
            self.state = torch.zeros(1, device="cuda")

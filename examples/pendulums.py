"""Gymnasium's Pendulum-v1 as a vector environment in NumPy.

rltrain env=pendulums:Pendulums env.num_envs=256 steps=1e6
"""

from typing import Any

import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space


class Pendulums(VectorEnv):
    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012
    single_observation_space = Box(np.float32([-1, -1, -8]), np.float32([1, 1, 8]))
    single_action_space = Box(-2, 2, (1,))
    dt = 0.05
    max_episode_steps = 200

    def __init__(self, num_envs: int) -> None:
        self.num_envs = num_envs
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.angle = self.np_random.uniform(-np.pi, np.pi, self.num_envs)
        self.speed = self.np_random.uniform(-1, 1, self.num_envs)
        self.steps = 0
        return self.observe(), {}

    def step(self, actions: np.ndarray) -> Any:
        torque = actions[:, 0]
        from_upright = (self.angle + np.pi) % (2 * np.pi) - np.pi
        reward = -(from_upright**2 + 0.1 * self.speed**2 + 0.001 * torque**2)
        self.speed = (self.speed + (15 * np.sin(self.angle) + 3 * torque) * self.dt).clip(-8, 8)
        self.angle = self.angle + self.speed * self.dt
        self.steps += 1
        obs = self.observe()
        info = {}
        done = self.steps == self.max_episode_steps
        if done:
            info["final_obs"] = obs
            obs, _ = self.reset()
        return obs, reward, np.zeros(self.num_envs, bool), np.full(self.num_envs, done), info

    def observe(self) -> np.ndarray:
        return np.stack([np.cos(self.angle), np.sin(self.angle), self.speed], 1, dtype=np.float32)

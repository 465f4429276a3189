"""The plants of the stored runs beside this file. The runs hold a copy, so it must never change."""

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space


def heater(t, x, u, params):
    return [(20 + 0.6 * u[0] - u[1] - x[0]) / params["lag"]]


class Tank(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Box(-2, 2, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.float32([self.np_random.uniform(-1, 1), 0])
        self.t = 0
        return self.state.copy(), {}

    def step(self, action):
        self.state[1] += 0.3 * (action[0] - self.state[1])
        self.t += 1
        return self.state.copy(), -abs(self.state[0] - self.state[1]), False, self.t == 12, {}


class Tanks(VectorEnv):
    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012
    single_observation_space = Tank.observation_space
    single_action_space = Tank.action_space
    max_episode_steps = 12

    def __init__(self, num_envs):
        self.num_envs = num_envs
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed=None, options=None):
        self.state = np.zeros((self.num_envs, 2), np.float32)
        self.state[:, 0] = np.random.default_rng(seed).uniform(-1, 1, self.num_envs)
        self.t = 0
        return self.state.copy(), {}

    def step(self, actions):
        self.state[:, 1] += 0.3 * (actions[:, 0] - self.state[:, 1])
        self.t += 1
        rewards = -abs(self.state[:, 0] - self.state[:, 1])
        truncated = np.full(self.num_envs, self.t == self.max_episode_steps)
        return self.state.copy(), rewards, np.zeros_like(truncated), truncated, {}

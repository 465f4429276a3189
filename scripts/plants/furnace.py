"""A furnace with a dead time and an unknown draught, in large units. Train it with env.history=4.

The action is up to 2e5 W, and the reward is a profit of about 5,000 a step less a cost of error.
"""

from collections import deque

import gymnasium as gym
import numpy as np

CAPACITY = 4e5  # J/K
LOSS = 120.0  # W/K
AMBIENT = 300.0  # K
DT = 60.0  # s
DELAY = 3  # steps


class Furnace(gym.Env):
    """obs = [measured temperature (K), setpoint (K)], action = burner power (W)."""

    observation_space = gym.spaces.Box(0, np.inf, (2,), np.float32)
    action_space = gym.spaces.Box(0.0, 2e5, (1,), np.float32)

    def observe(self):
        return np.float32([self.temperature + self.np_random.normal(0, 0.3), self.setpoint])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.temperature, self.setpoint = self.np_random.uniform(850, 1000, 2)
        self.loss = LOSS * self.np_random.uniform(0.85, 1.15)
        self.on_the_way = deque([self.loss * (self.temperature - AMBIENT)] * DELAY)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.on_the_way.append(float(action[0]))
        power = self.on_the_way.popleft() - self.loss * (self.temperature - AMBIENT)
        self.temperature += DT * power / CAPACITY
        self.t += 1
        error = abs(self.temperature - self.setpoint)
        return self.observe(), 5000 - error, False, self.t >= 120, {"error_k": error}


class Controller:
    """PI control with the nominal loss fed forward. Its gains are tuned by a search."""

    def __init__(self, kp=1191, ki=119, band=4.2):
        self.kp = kp
        self.ki = ki
        self.band = band

    def reset(self):
        self.integral = 0.0

    def __call__(self, obs):
        error = obs[1] - obs[0]
        self.integral += self.ki * np.clip(error, -self.band, self.band)
        power = LOSS * (obs[1] - AMBIENT) + self.kp * error + self.integral
        return np.float32([np.clip(power, 0, 2e5)])

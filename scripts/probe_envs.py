"""Environments for the measuring scripts."""

import time

import gymnasium as gym
import numpy as np
from pendulums import Pendulums

TIMES = []  # Each step adds its time here, so that every trainer is timed in the same way.


class LargeQ(gym.Env):
    """With gamma 0.9, Q is near 1000, and the best and worst actions differ by about 1."""

    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def show(self):
        self.target = self.np_random.uniform(-0.5, 0.5, 1).astype(np.float32)
        return self.target

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.show(), {}

    def step(self, action):
        miss = float(action[0] - self.target[0])
        return self.show(), 100 - miss**2, False, False, {}


class Timed(gym.Wrapper):
    def step(self, action):
        TIMES.append(time.perf_counter())
        return self.env.step(action)


class TimedPendulums(Pendulums):
    def step(self, actions):
        TIMES.append(time.perf_counter())
        return super().step(actions)


def pendulum_score(act):
    """Returns the mean return of a batched policy, from Pendulum-v1's reset seeds 1000 to 1099."""
    batch = Pendulums(100)
    single = gym.make("Pendulum-v1").unwrapped
    batch.reset(seed=0)
    for i in range(100):
        single.reset(seed=1000 + i)
        batch.angle[i], batch.speed[i] = single.state
    obs = batch.observe()
    total = 0.0
    for _ in range(batch.max_episode_steps):
        obs, reward, *_ = batch.step(act(obs))
        total += float(reward.mean())
    return total


gym.register("LargeQ-v0", LargeQ, max_episode_steps=100)

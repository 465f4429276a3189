"""A steel ball held under an electromagnet: unstable, in very small units, and it ends on failure.

The reward is about 1e-3 a step, and the gap is measured in metres.
"""

import gymnasium as gym
import numpy as np

G = 9.81  # m/s^2
MASS = 0.02  # kg
PULL = 2.5e-5  # The magnet's force is PULL * (current / gap)^2.
DT = 0.005  # s


class Maglev(gym.Env):
    """obs = [gap (m), its speed (m/s), wanted gap (m)], action = coil current (A)."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,), np.float32)
    action_space = gym.spaces.Box(0.0, 2.5, (1,), np.float32)

    def observe(self):
        return np.float32([self.gap, self.speed, self.wanted])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.gap, self.wanted = self.np_random.uniform(0.008, 0.013, 2)
        self.speed = 0.0
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        for _ in range(5):
            self.speed += DT / 5 * (G - PULL / MASS * (float(action[0]) / max(self.gap, 1e-3)) ** 2)
            self.gap += DT / 5 * self.speed
        self.t += 1
        error = abs(self.gap - self.wanted)
        failed = not 0.003 < self.gap < 0.02
        reward = 0.0 if failed else 1e-3 * np.exp(-error / 0.001)
        return self.observe(), reward, failed, self.t >= 200, {"error_m": error}


def controller(obs, kp=14400, kd=186):
    """Feedback linearisation around a PD loop, whose gains are tuned by a search."""
    gap, speed, wanted = obs
    acceleration = kp * (wanted - gap) - kd * speed
    return np.float32([min(gap * np.sqrt(max(G - acceleration, 0) * MASS / PULL), 2.5)])

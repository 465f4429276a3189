"""Four coupled water tanks fed by two pumps: several inputs that each disturb the other's level."""

import gymnasium as gym
import numpy as np

AREA = 30.0  # cm^2
OUTLET = 0.065  # cm^2
FLOW = 3.3  # cm^3/(V s)
SPLIT = 0.65  # the share of a pump's flow that goes to its lower tank
DT = 3.0  # s
# How each pump's flow is divided between the two lower and the two upper tanks.
FEED = FLOW * np.array([[SPLIT, 0], [0, SPLIT], [0, 1 - SPLIT], [1 - SPLIT, 0]])


def outflow(levels):
    return OUTLET * np.sqrt(2 * 981 * np.maximum(levels, 0))


class Tanks(gym.Env):
    """obs = [four levels, two wanted lower levels] (cm), action = two pump voltages (V)."""

    observation_space = gym.spaces.Box(0, np.inf, (6,), np.float32)
    action_space = gym.spaces.Box(0.0, 10.0, (2,), np.float32)

    def observe(self):
        return np.float32([*self.levels, *self.wanted])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.levels = self.np_random.uniform([8, 8, 1, 1], [16, 16, 3, 3])
        self.wanted = self.np_random.uniform(10, 15, 2)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        for _ in range(3):
            out = outflow(self.levels)
            net = FEED @ action - out + [out[2], out[3], 0, 0]
            self.levels = np.clip(self.levels + DT / 3 * net / AREA, 0, 30)
        self.t += 1
        error = np.abs(self.levels[:2] - self.wanted).sum()
        return self.observe(), -error, False, self.t >= 100, {"error_cm": error}


def controller(obs, gain=0.339):
    """Proportional control of each lower tank, with the measured flows fed forward, tuned."""
    out = outflow(obs[:4])
    needed = out[:2] - out[2:] + gain * AREA * (obs[4:] - obs[:2])
    return np.clip(needed / (FLOW * SPLIT), 0, 10).astype(np.float32)

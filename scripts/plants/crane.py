"""An overhead crane that must move its load without leaving it swinging. Its costs are near 1e6."""

import gymnasium as gym
import numpy as np
from scipy.linalg import solve_discrete_are

G = 9.81  # m/s^2
TROLLEY = 1000.0  # kg
LOAD = 1500.0  # kg
ROPE = 6.0  # m
DT = 0.2  # s
FORCE = 4000.0  # the largest force on the trolley, in N
WEIGHTS = np.diag([1.0, 0, 100, 0])  # the cost of the squared state
EFFORT = 0.5 / FORCE**2  # the cost of the squared force


def advance(state, force):
    """Returns the state one sample later, by four semi-implicit Euler steps."""
    position, speed, angle, spin = state
    for _ in range(4):
        sin = np.sin(angle)
        cos = np.cos(angle)
        push = (force + LOAD * sin * (ROPE * spin**2 + G * cos)) / (TROLLEY + LOAD * sin**2)
        speed = speed + DT / 4 * push
        spin = spin - DT / 4 * (push * cos + G * sin) / ROPE
        position = position + DT / 4 * speed
        angle = angle + DT / 4 * spin
    return np.array([position, speed, angle, spin])


class Crane(gym.Env):
    """obs = [position (mm), speed (mm/s), angle (rad), its rate], action = force (N)."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (4,), np.float32)
    action_space = gym.spaces.Box(-FORCE, FORCE, (1,), np.float32)

    def observe(self):
        return np.float32(self.state * [1000, 1000, 1, 1])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-1, 1, 4) * [8, 0, 0.1, 0]
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        force = float(action[0])
        cost = 1e4 * (self.state @ WEIGHTS @ self.state + EFFORT * force**2)
        self.state = advance(self.state, force)
        self.t += 1
        return self.observe(), -cost, False, self.t >= 100, {"angle_rad": self.state[2]}


class Controller:
    """The linear-quadratic regulator for the very cost that is scored."""

    def __init__(self):
        a = np.stack([advance(1e-6 * unit, 0) / 1e-6 for unit in np.eye(4)], axis=1)
        b = advance(np.zeros(4), 1e-3)[:, None] / 1e-3
        p = solve_discrete_are(a, b, WEIGHTS, [[EFFORT]])
        self.gain = b.T @ p @ a / (EFFORT + b.T @ p @ b)

    def __call__(self, obs):
        return np.clip(-self.gain @ (obs / [1000, 1000, 1, 1]), -FORCE, FORCE).astype(np.float32)

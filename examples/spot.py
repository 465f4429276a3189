"""A camera task: push a red spot to the middle of a 32x32 image. Nothing else is observed."""

import gymnasium as gym
import numpy as np

GRID = np.linspace(-1, 1, 32)


class Spot(gym.Env):
    """obs = a colour image, action = the spot's velocity. The reward is minus its distance."""

    observation_space = gym.spaces.Box(0, 255, (32, 32, 3), np.uint8)
    action_space = gym.spaces.Box(-1.0, 1.0, (2,), np.float32)
    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def render(self):
        x, y = self.position
        glow = np.exp(-((GRID - x) ** 2 + (GRID[:, None] - y) ** 2) / 0.03)
        return (30 + glow[:, :, None] * [225, 40, 0]).astype(np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-0.9, 0.9, 2)
        self.t = 0
        return self.render(), {}

    def step(self, action):
        self.position = np.clip(self.position + 0.05 * action, -1, 1)
        self.t += 1
        distance = float(np.linalg.norm(self.position))
        info = {"distance": distance, "is_success": distance < 0.15}
        return self.render(), -distance, False, self.t >= 50, info

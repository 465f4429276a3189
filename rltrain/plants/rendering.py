"""Makes an observation of what a plant renders, also where there is no screen."""

import os
import sys
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from rltrain.spaces.pictures import shrunk


class Rendered(gym.ObservationWrapper):
    def __init__(self, env: gym.Env, size: int) -> None:
        super().__init__(env)
        self.size, self.observation_space = size, gym.spaces.Box(0, 255, (size, size, 3), np.uint8)

    def observation(self, observation: Any) -> np.ndarray:
        try:
            return shrunk(self.env.render(), self.size)
        except NotImplementedError:
            return shrunk(None, self.size)


def allow_rendering_without_a_screen() -> None:
    """MuJoCo picks its OpenGL library when it is imported, and by default that needs a screen."""
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        has_gpu = any(Path(device).exists() for device in ("/dev/nvidiactl", "/dev/dri"))
        os.environ.setdefault("MUJOCO_GL", "egl" if has_gpu else "osmesa")
        os.environ.setdefault("SDL_VIDEODRIVER", "offscreen")
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")

import numpy as np
from toy_envs import Aim, box


class Timed(Aim):
    """Its second entry is a setpoint that never moves."""

    dt = 0.02
    observation_space = box([-1, 0], [1, 100])

    def show(self):
        return np.float32([self.target, 60.1])

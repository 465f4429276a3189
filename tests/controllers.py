"""Controllers for the toy environments, some of them faulty."""

import numpy as np


def perfect(obs):
    return obs


def idle(obs):
    return 0.0


def flat_out(obs):
    return [1]


def two_actions(obs):
    return np.zeros(2)


def forgetful(obs):
    pass


def broken(obs):
    return 1 / 0


class Alternating:
    def reset(self):
        self.sign = 1

    def __call__(self, obs):
        self.sign *= -1
        return [0.5 * self.sign]


class Needy:
    def __init__(self, gain):
        self.gain = gain


def still(obs):
    return np.zeros_like(obs["desired_goal"])


def wild(obs):
    return [50]

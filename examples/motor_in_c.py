"""Drives the Python motor with its exported policy: python motor_in_c.py libmotor.so"""

import ctypes
import sys
from pathlib import Path

import numpy as np
from motor import Motor

code = ctypes.CDLL(Path(sys.argv[1]).absolute())
state = ctypes.create_string_buffer(4096)  # room enough for a motor_state
env = Motor()
volts = np.zeros(1, np.float32)
total = 0.0
for seed in range(1000, 1100):
    obs, _ = env.reset(seed=seed)
    code.motor_reset(state)
    done = False
    while not done:
        if code.motor_act(state, obs.ctypes, volts.ctypes) != 0:
            sys.exit(f"The policy rejected the reading {obs}.")
        obs, reward, _, done, _ = env.step(volts)
        total += reward
print(f"mean return {total / 100:.1f}")

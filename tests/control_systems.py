"""The lag of task_plants.py, as python-control has it."""

import control
from task_plants import lag

TRANSFER = control.tf([2], [5, 1])
SAMPLED = control.ss(TRANSFER).sample(0.25)
NAMED = control.ss([[-0.2]], [[0.4]], [[7], [1]], 0, inputs=["u"], outputs=["z", "y"])
NONLINEAR = control.nlsys(lag, None, states=1, inputs=["u"], outputs=["y"])

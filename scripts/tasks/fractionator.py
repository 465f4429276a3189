"""Shell's heavy-oil fractionator (Prett and Morari, 1987), in minutes."""

import math

import control

DT = 4
# From the three inputs and the disturbance, to each output: gain, lag and dead time.
ENTRIES = [
    [(4.05, 50, 27), (1.77, 60, 28), (5.88, 50, 27), (1.20, 45, 27)],
    [(5.39, 50, 18), (5.72, 60, 14), (6.90, 40, 15), (1.52, 25, 15)],
    [(4.38, 33, 20), (4.42, 44, 22), (7.20, 19, 0), (1.14, 27, 0)],
]

# Each dead time is rounded to whole samples, which makes it a power of z.
SHELL = control.tf(
    [[[gain * (1 - math.exp(-DT / lag))] for gain, lag, _ in row] for row in ENTRIES],
    [
        [[1, -math.exp(-DT / lag), *[0] * round(dead / DT)] for _, lag, dead in row]
        for row in ENTRIES
    ],
    dt=DT,
)

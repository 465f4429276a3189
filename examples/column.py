"""The distillation column of Wood and Berry (1973), in minutes. It needs the control extra."""

import math

import control

# From the reflux, the steam and the feed, to the top and the bottom: gain, lag and dead time.
ENTRIES = [
    [(12.8, 16.7, 1), (-18.9, 21.0, 3), (3.8, 14.9, 8)],
    [(6.6, 10.9, 7), (-19.4, 14.4, 3), (4.9, 13.2, 3)],
]

# python-control has no dead time, but at one sample a minute a dead time is a power of z.
COLUMN = control.tf(
    [[[gain * (1 - math.exp(-1 / lag))] for gain, lag, _ in row] for row in ENTRIES],
    [[[1, -math.exp(-1 / lag), *[0] * dead] for _, lag, dead in row] for row in ENTRIES],
    dt=1,
)

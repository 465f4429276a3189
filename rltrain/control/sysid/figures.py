"""The gain, the dead time and the main time constant of each channel, with their intervals.

An interval is the range over the draws of linear.py. With the pole a of transfer.py, a channel's
steady gain is gain / a. If the draws disagree on the sign of a, the log does not show whether the
output ever settles. The plant is then quoted as an integrator, by its output's rate.
"""

from collections.abc import Sequence
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Context
from typing import NamedTuple

import numpy as np

from rltrain.control.sysid.transfer import Channel, Transfer

DELAY_MARGIN = 0.25  # A log cannot show where in a sample an input moved, so intervals get this.
CANCELS = 0.3  # A lag is not the main one if a zero cancels this share of it.
RINGING = 0.7  # A pair with less damping than this overshoots visibly.


class Interval(NamedTuple):
    """The best model's value, and the range that the log leaves open."""

    best: float
    low: float
    high: float

    @classmethod
    def of(cls, values: np.ndarray) -> "Interval":
        """The first of the values is the best model's."""
        return cls(float(values[0]), float(values.min()), float(values.max()))

    def __str__(self) -> str:
        """Gives three digits, with the ends rounded outwards."""
        roundings = (ROUND_HALF_EVEN, ROUND_FLOOR, ROUND_CEILING)
        best, low, high = (
            float(Context(3, rounding).create_decimal(f"{value:.9g}"))
            for value, rounding in zip(self, roundings, strict=True)
        )
        return f"{best:g} ({low:g} to {high:g})"


class Figures(NamedTuple):
    """What an engineer would quote of one channel, in the plant's units."""

    input: str
    output: str
    integrates: bool
    gain: Interval  # If the plant integrates, this is the output's rate for each unit of input.
    dead_time: Interval
    time_constant: Interval | None  # It is negative if unstable, and None for a pure integrator.
    period: Interval | None  # It is None unless the plant rings.


def figures(
    transfers: Sequence[Transfer], place: int, names: tuple[str, str], unit: float, dt: float
) -> Figures:
    """Sums up one channel of the best model and its draws. `unit` is a standardised gain of 1."""
    channels = [transfer.channels[place] for transfer in transfers]
    poles = np.array([transfer.pole for transfer in transfers])
    gains = unit * np.array([channel.gain for channel in channels])
    delays = Interval.of(dt * np.array([channel.delay for channel in channels]))
    margin = DELAY_MARGIN * dt
    best = round(delays.best / dt, 2) * dt
    dead_time = Interval(best, max(delays.low - margin, 0), delays.high + margin)
    period = None
    if channels[0].pair and channels[0].pair[1] < RINGING:
        time, damping = np.transpose([channel.pair for channel in channels])
        period = Interval.of(2 * np.pi * dt * time / np.sqrt(1 - np.minimum(damping, 0.99) ** 2))
    integrates = poles.size and poles.min() <= 0 <= poles.max()
    gain = Interval.of(gains / (dt if integrates else poles.prod(axis=1)))
    times = None
    if channels[0].order or not integrates:
        others = poles[:, :0] if integrates else poles
        times = Interval.of(dt * np.array(list(map(_main_lag, channels, others))))
    return Figures(*names, bool(integrates), gain, dead_time, times, period)


def _main_lag(channel: Channel, pole: np.ndarray) -> float:
    """Returns the slowest time constant that the zero does not cancel, or the unstable one."""
    if (pole < 0).any():
        return float(1 / pole[0])
    lags = [*channel.lags, *channel.pair_lags, *1 / pole]
    zero = sum(channel.lead) / channel.gain
    nearest = min(lags, key=lambda lag: abs(lag - zero))
    if len(lags) > 1 and zero > CANCELS * nearest:
        lags.remove(nearest)
    return float(max(lags))

"""The transfer functions from the inputs to one output, in the form that engineers quote.

Time counts samples, and the signals are standardised. Each input that has an effect has a channel:

                     (gain + lead s) exp(-delay s)
    G(s) = ---------------------------------------------------
           (1 + lag s) ... (1 + 2 damping T s + T^2 s^2) (s + a)

Every factor but the gain and the delay is optional. The *pair* (T, damping) can ring. The *pole* a
is shared by the output's channels, and it alone may be zero or negative, so that the plant
integrates or runs away. Zeros are rationed, since a few of them can stand in for any dead time.

The factors are a chain of states dx/dt = A x + B u, whose last state is the output. The input is
held over each sample, so a delay of k + f samples, with 0 <= f < 1, is sampled exactly by

    x[t + 1] = exp(A) x[t] + H(1 - f) u[t - k] + (H(1) - H(1 - f)) u[t - k - 1]
    H(h)     = the integral of exp(A t) B from 0 to h

The delay is therefore the plant's continuous dead time, without the half sample of the hold.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from math import comb, prod
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag, expm

from rltrain.control.models.fitted import StateSpace

ALL_PASS_ORDER = 4  # The part of a dead time that only one output has takes this many states.


class Channel(NamedTuple):
    """The way from one input to the output, apart from the shared pole."""

    gain: float
    delay: float
    lags: tuple[float, ...] = ()
    pair: tuple[float, ...] = ()  # It is empty, or holds T and the damping ratio.
    lead: tuple[float, ...] = ()  # It is empty, or holds the numerator's coefficient of s.

    @property
    def order(self) -> int:
        return len(self.lags) + len(self.pair)

    @property
    def pair_lags(self) -> list[float]:
        """The time constants with which the pair's two poles decay."""
        if not self.pair:
            return []
        time, damping = self.pair
        return (-time / np.roots([1, 2 * max(damping, 1e-4), 1]).real).tolist()

    def interpolated_delay(self, pole: tuple[float, ...]) -> float:
        """Returns the delay that acts alike in a model which mixes two neighbouring inputs.

        The difference matters for a fast channel, which has all but forgotten the older input.
        """
        if pole:
            return self.delay
        whole, fraction = divmod(self.delay, 1)
        lag = max((*self.lags, *self.pair[:1]))
        return float(whole + 1 - np.expm1((fraction - 1) / lag) / np.expm1(-1 / lag))

    def flat(self) -> list[float]:
        return [self.gain, self.delay, *self.lags, *self.pair, *self.lead]

    def like(self, values: Iterator[float]) -> "Channel":
        """Returns a channel of this shape from the next of the values."""
        gain, delay = islice(values, 2)
        factors = [tuple(islice(values, len(part))) for part in (self.lags, self.pair, self.lead)]
        return Channel(gain, delay, *factors)

    def matrices(self, pole: tuple[float, ...]) -> np.ndarray:
        """Returns [[0, 0], [B, A]], in which the held input is a state before the others."""
        chain = np.zeros((1 + self.order + len(pole),) * 2)
        for k, lag in enumerate(self.lags, start=1):
            chain[k, k - 1 : k + 1] = (1 / lag, -1 / lag)
        if self.pair:
            time, damping = self.pair
            k = len(self.lags) + 1
            chain[k, k - 1 : k + 2] = (1 / time, -2 * damping / time, -1 / time)
            chain[k + 1, k] = 1 / time
        if pole:
            chain[-1, -2:] = (1, -pole[0])
        # A B in place of B gives the output's derivative, since a zero needs two states or more.
        chain[:, 0] = self.gain * chain[:, 0] + sum(self.lead) * chain @ chain[:, 0]
        return chain


class Transfer(NamedTuple):
    """The model of one output."""

    channels: dict[int, Channel]  # The keys are the places of the inputs.
    pole: tuple[float, ...]  # It is empty, or holds a.
    noise: tuple[float, ...]  # prediction.py explains these weights.

    def flat(self) -> np.ndarray:
        channels = [value for channel in self.channels.values() for value in channel.flat()]
        return np.array([*channels, *self.pole, *self.noise])

    def like(self, flat: np.ndarray) -> "Transfer":
        values = iter(flat.tolist())
        channels = {place: channel.like(values) for place, channel in self.channels.items()}
        return Transfer(channels, tuple(islice(values, len(self.pole))), tuple(values))

    def entries(self, place: int) -> range:
        """Returns the indices of one channel in `flat`."""
        sizes = [len(channel.flat()) for channel in self.channels.values()]
        k = list(self.channels).index(place)
        return range(sum(sizes[:k]), sum(sizes[: k + 1]))

    def without_channel(self, place: int) -> "Transfer":
        others = {key: channel for key, channel in self.channels.items() if key != place}
        return Transfer(others, self.pole if others else (), self.noise)

    def with_channel(self, place: int, channel: Channel) -> "Transfer":
        return self._replace(channels=self.channels | {place: channel})

    @property
    def order(self) -> int:
        return sum(channel.order for channel in self.channels.values()) + len(self.pole)


def state_space(transfers: Sequence[Transfer], drives: Sequence[float], inputs: int) -> StateSpace:
    """Returns the outputs' models as one. `drives` are constants that add to the outputs' changes.

    A `StateSpace` has one dead time for each input, which is the shortest of that input's channels.
    """
    delays = np.zeros(inputs)
    for place in range(inputs):
        own = [
            t.channels[place].interpolated_delay(t.pole) for t in transfers if place in t.channels
        ]
        delays[place] = min(own, default=0)
    parts = [_sampled(transfer, delays) for transfer in transfers]
    a = block_diag(*(part[0] for part in parts))
    b = np.vstack([part[1] for part in parts])
    firsts = np.cumsum([0] + [len(part[0]) for part in parts[:-1]])
    constant = np.zeros(len(a))
    constant[firsts] = drives
    order = np.append(firsts, np.delete(np.arange(len(a)), firsts))
    change = (a - np.eye(len(a)))[:, order]
    return StateSpace.of_linear(np.column_stack([change, b, constant])[order], delays)


def _sampled(transfer: Transfer, delays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns A and B of one output's discrete model, whose first state is the output."""
    count = len(transfer.channels)
    blocks = []
    for place, channel in transfer.channels.items():
        further = channel.interpolated_delay(transfer.pole) - delays[place]
        blocks.append(_behind(expm(channel.matrices(transfer.pole)), further))
    a = block_diag(*(block[1:, 1:] for block in blocks))
    b = np.zeros((len(a), len(delays)))
    b[:, list(transfer.channels)] = block_diag(*(block[1:, :1] for block in blocks))
    # The sum of the channels' last states takes the place of the first channel's.
    lasts = np.cumsum([len(block) - 1 for block in blocks]) - 1
    transform = np.eye(len(a))
    transform[lasts[0], lasts] = 1
    a = transform @ a @ np.linalg.inv(transform)
    # The other last states then have no effect if they share the pole, and are left out.
    kept = np.append(lasts[0], np.delete(np.arange(len(a)), lasts[: count if transfer.pole else 1]))
    return a[np.ix_(kept, kept)], (transform @ b)[kept]


def _behind(chain: np.ndarray, delay: float) -> np.ndarray:
    """Puts a further delay before a sampled chain, as Thiran's all-pass filter.

    The filter is exact for a whole number of samples up to its order, and keeps the gain for any.
    """
    n = min(int(np.ceil(delay - 0.1)), ALL_PASS_ORDER)
    if n <= 0:
        return chain
    weights = np.ones(n + 1)
    for k in range(1, n + 1):
        ratios = ((delay - n + i) / (delay - n + k + i) for i in range(n + 1))
        weights[k] = (-1) ** k * comb(n, k) * prod(ratios)
    # The filter's output is its first state plus weights[n] u, as in the transposed direct form.
    output = np.append(weights[n], np.eye(n)[0])
    longer = block_diag(0, np.eye(n, k=1), chain[1:, 1:])
    longer[1 : n + 1, 0] = weights[-2::-1]
    longer[1:, : n + 1] += np.outer(np.append(-weights[1:], chain[1:, 0]), output)
    return longer

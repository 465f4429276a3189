"""A task's controller in service: it takes over without a bump, and survives bad readings.

Python and ONNX run this very function, and export/loop.c.jinja is its translation.
"""

from collections.abc import Callable
from typing import NamedTuple

from rltrain.controllers.loop import Loop
from rltrain.support.arrays import Array, library_of, limited

STARTING, RUNNING, TAKING_OVER = 0, 1, 2  # the phases
GOOD, HOLDING, FAILED = 0, 1, 2  # the statuses
MOST_BAD = 3  # readings in a row; the last of them fails
PHASE, STATUS, BAD_READINGS, ACTION = range(4)  # places in the state. The memory comes last


class Service(NamedTuple):
    """A state of zeros starts an episode. Its action is in the plant's units."""

    loop: Loop
    centre: Array  # of each input, in the plant's units
    radius: Array
    low: Array
    high: Array

    @property
    def size(self) -> int:
        return ACTION + self.loop.action_size + self.loop.size

    def action(self, state: Array) -> Array:
        """The last one, as a view. Overwriting it says what was really applied."""
        return state[:, ACTION : ACTION + self.loop.action_size]

    def step(self, state: Array, obs: Array, network: Callable[[Array], Array]) -> Array:
        loop, library = self.loop, library_of(state)
        where, zero = library.where, library.zeros_like(state[:, :1])
        phase, before = state[:, PHASE : PHASE + 1], state[:, ACTION + loop.action_size :]
        applied = (self.action(state) - self.centre) / self.radius
        applied = where(abs(applied) < 1e30, applied.clip(-1, 1), loop.last_command(before))
        last = where(phase == STARTING, loop.first, applied)
        is_good = ((obs >= loop.lowest) & (obs <= loop.highest)).all(1)[:, None]  # NaN is not
        obs, before = where(is_good, obs, loop.centre), loop.told(before, last)

        memory = where(phase == RUNNING, loop.sense(before, obs), loop.start(obs, last))
        correction = network(memory)
        memory = where(phase == TAKING_OVER, loop.taking_over(memory, correction), memory)
        memory = loop.act(memory, correction)

        count = where(is_good, zero, state[:, BAD_READINGS : BAD_READINGS + 1] + 1)
        has_failed = count >= MOST_BAD
        safer = limited(loop.safe, last - loop.rate, last + loop.rate)
        fallback = where(has_failed & (abs(loop.safe) <= 1), safer, last)
        command = where(is_good, loop.last_command(memory), fallback)
        parts = [
            where(is_good, zero + RUNNING, where(has_failed, zero + TAKING_OVER, phase)),
            where(is_good, zero + GOOD, where(has_failed, zero + FAILED, zero + HOLDING)),
            count,
            limited(self.centre + self.radius * command, self.low, self.high),
            where(is_good, memory, before),
        ]
        return library.concatenate(parts, 1)

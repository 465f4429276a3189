"""What the control law asks of a base controller, which is the PID or the LQG.

Signals are scaled: a reading or a setpoint as (value - centre) / width, an input to [-1, 1], and
time by the sample. They are row vectors, and `last` is always the command at the sample before.
Arrays may be NumPy's or torch's, and may have a first axis that holds many controllers at once.
"""

from typing import NamedTuple, Protocol

from rltrain.support.arrays import Array


class BaseState(NamedTuple):
    readings: Array  # y holds the measured outputs, and then the measured disturbances.
    setpoints: Array  # r
    errors: Array  # e
    filtered: Array  # This is the PID's slopes d, or the LQG's estimate x.
    integral: Array  # i is added to the command.


class Base(Protocol):
    @property
    def lead(self) -> Array:
        """For each setpoint, the samples by which the loop would trail a ramp."""

    @property
    def sizes(self) -> tuple[int, int]:
        """The sizes of its state's `errors` and `filtered`."""

    def start(self, readings: Array, setpoints: Array, last: Array, is_steady: Array) -> BaseState:
        """Returns the first state. `is_steady` is 1 where the inputs have long been at `last`."""

    def sense(self, state: BaseState, readings: Array, setpoints: Array, last: Array) -> BaseState:
        """Returns the state at a new sample, before the controller acts."""

    def wanted(self, state: BaseState, last: Array) -> Array:
        """Returns the command before the network's correction and the limiter."""

    def integrated(self, state: BaseState, correction: Array, below: Array, above: Array) -> Array:
        """Returns the next integral. The limiter's bounds lie `below` and `above` the wish."""

    def tracked(self, state: BaseState, gap: Array) -> BaseState:
        """Returns the state for a plant that got `gap` more than the last command."""

    def turned(self, state: BaseState, turns: Array) -> BaseState:
        """Returns the state for readings that have been moved by whole periods, by `turns`."""

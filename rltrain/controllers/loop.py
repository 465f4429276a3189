"""A task's controller: a PID, plus a bounded correction from the network.

The correction is bounded, so the integral always has the last word and leaves no offset. The
network's input is also the whole memory, as in history.py:

    readings, setpoints, errors, steep errors, slopes, past changes, past commands, integral

Only the critics see the integral. So it can be set freely, which is what makes a start bumpless.
"""

from typing import Any, NamedTuple

import numpy as np

from rltrain.controllers.pid import Pid, PidState
from rltrain.support.arrays import Array, converted, library_of

STEEP = 0.05  # of a setpoint's range; a tanh of this width makes small errors visible


class Loop(NamedTuple):
    pid: Pid
    length: int  # of the past that it remembers, in samples
    centre: Array  # of each entry of the observation, as are the next three
    width: Array
    lowest: Array  # a reading beyond these is not believed
    highest: Array
    rate: Array  # of each input, scaled to [-1, 1], as are the next three
    first: Array  # where it is before the first command
    safe: Array  # NaN if none is declared
    authority: Array  # the largest correction
    observation_names: list[str]
    input_names: list[str]

    @property
    def obs_size(self) -> int:
        return len(self.observation_names)

    @property
    def action_size(self) -> int:
        return len(self.input_names)

    @property
    def sensors(self) -> int:
        return self.pid.estimate.shape[-2]

    @property
    def widths(self) -> list[int]:
        """Of the memory's parts."""
        sensors, goals, inputs = self.sensors, self.obs_size - self.sensors, self.action_size
        past = self.length * sensors, self.length * inputs
        return [sensors, goals, goals, goals, sensors, *past, inputs]

    @property
    def size(self) -> int:
        return sum(self.widths)

    @property
    def hidden(self) -> int:
        """So many entries at the end, the integral's, are for the critics alone."""
        return self.action_size

    def without_network(self) -> "Loop":
        return self._replace(authority=0 * self.authority)

    def scaled(self, obs: Array) -> tuple[Array, Array]:
        """The readings and the setpoints."""
        shares = (obs - self.centre) / self.width
        return shares[..., : self.sensors], shares[..., self.sensors :]

    def start(self, obs: Array, last: Array | None = None) -> Array:
        """The memory at the first observation. `last` is where the inputs are."""
        state, library = self.pid.start(*self.scaled(obs)), library_of(obs)
        last = library.zeros_like(state.integral) + (self.first if last is None else last)
        changes, commands = (library.tile(x, (1, self.length)) for x in (state.slopes, last))
        return _joined(state, changes, commands)

    def sense(self, memory: Array, obs: Array) -> Array:
        before, changes, commands = self._parts(memory)
        state = self.pid.sense(before, *self.scaled(obs))
        return _joined(state, _pushed(changes, state.readings - before.readings), commands)

    def act(self, memory: Array, correction: Array) -> Array:
        """The memory with the new command in it. `correction` lies in [-1, 1]."""
        state, changes, commands = self._parts(memory)
        wanted = self.pid.wanted(state) + self.authority * correction
        command, integral = self.pid.act(state, wanted, self.last_command(memory), self.rate)
        return _joined(state._replace(integral=integral), changes, _pushed(commands, command))

    def last_command(self, memory: Array) -> Array:
        """A view into the memory."""
        start = memory.shape[-1] - (self.length + 1) * self.action_size
        return memory[..., start : start + self.action_size]

    def told(self, memory: Array, applied: Array) -> Array:
        """The memory if the plant got `applied` in place of the last command."""
        state, changes, commands = self._parts(memory)
        integral = state.integral + self.pid.tracking * (applied - self.last_command(memory))
        commands = library_of(memory).concatenate([applied, commands[:, self.action_size :]], 1)
        return _joined(state._replace(integral=integral), changes, commands)

    def taking_over(self, memory: Array, correction: Array) -> Array:
        """The memory with which the next command equals the last."""
        state, changes, commands = self._parts(memory)
        bump = self.pid.wanted(state) + self.authority * correction - self.last_command(memory)
        return _joined(state._replace(integral=state.integral - bump), changes, commands)

    def command(self, inputs: Array, action: Array) -> Array:
        """For the collector, as is `advance`: what the plant gets for the network's action."""
        return self.last_command(self.act(inputs, action))

    def advance(self, before: Array, action: Array, obs: Array) -> Array:
        return self.sense(self.act(before, action), obs)

    def _parts(self, memory: Array) -> tuple[PidState, Array, Array]:
        parts, start = [], 0
        for width in self.widths:
            parts.append(memory[..., start : (start := start + width)])
        readings, setpoints, errors, _, slopes, changes, commands, integral = parts
        return PidState(readings, setpoints, errors, slopes, integral), changes, commands

    def describe(self) -> dict[str, Any]:
        return self._asdict() | {"pid": self.pid._asdict()}

    @classmethod
    def from_description(cls, values: dict[str, Any]) -> "Loop":
        loop = cls(**values)._replace(pid=Pid(**values["pid"]))
        return converted(loop, lambda array: array.astype(np.float32))


def _joined(state: PidState, changes: Array, commands: Array) -> Array:
    library = library_of(changes)
    seen = *state[:3], library.tanh(state.errors / STEEP), state.slopes, changes, commands
    return library.concatenate([*seen, state.integral], -1)


def _pushed(past: Array, newest: Array) -> Array:
    return library_of(past).concatenate([newest, past[..., : -newest.shape[-1]]], -1)

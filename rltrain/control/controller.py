"""A task's control law: a base controller, a bounded correction from a network, and a limiter.

The base is the PID of pid.py or the LQG of lqg.py. An observation holds the measured outputs, the
setpoints r and the measured disturbances, each scaled as (value - centre) / width. The readings y
are those outputs and disturbances. Commands u are scaled to [-1, 1], and a prime marks the value at
the sample before. The base has the errors e, a filtered state f and an integral i. At each sample:

    m = (y, r, e, tanh(e / STEEP), f, the last `length` changes of y, the last `length` commands, i)
    w = base(m) + authority * network(m)                          with the network in [-1, 1]
    u = clip(w, max(u' - rate, -1), min(u' + rate, 1))            the limiter

The correction is bounded and the integral is not, so a loop that settles clear of its limits has
e = 0, whatever the network has learnt. In m the newest past comes first. At the start, the past
changes are zero and the past commands `first`. A gated law multiplies the correction by
q / (1 + q), with q = sum (e / gate)^2, so that near the setpoints it has its base's margins.

Some tasks change y and r on their way in:

    Period  r is moved by whole periods towards its centre, and y towards r. Where that makes y
            jump, the past is moved along, so the loop takes the short way round without a bump.
    Ramp    r = r + lead * slope. The slope is the smaller of r's last two changes if they agree in
            sign, and otherwise 0, so a step has none. m holds the given r and its change before i.
    Zone    A task without any setpoint has r = 0, and the base aims at a tuned place in the zone.

m is both the network's input and the controller's whole memory. The actor ignores its last part, i,
which only critics see. So a takeover can set i without changing the network's output.

Training uses this law alone. service.py adds what a real plant needs.
"""

from typing import Any, NamedTuple

import numpy as np

from rltrain.control.base import Base, BaseState
from rltrain.control.lqg import Lqg
from rltrain.control.pid import Pid
from rltrain.control.task import LQG, PID
from rltrain.support.arrays import Array, converted, library_of, limited, wrapped

STEEP = 0.05  # A tanh over this share of a setpoint's range lets the network see small errors.
NO_BOUND = 1e30  # This stands for a missing bound, since C's -ffast-math has no infinity.


class Guard(NamedTuple):
    """What service.py checks. Each has a value for each entry of the observation, in its units."""

    lowest: Array
    highest: Array
    # A reading this near the one before is believed, also beyond those two.
    jump: Array
    # This value is a device's code for a fault. It is NO_BOUND for an entry that has none.
    code: Array
    # The network was trained between these two.
    trained_low: Array
    trained_high: Array


class Parts(NamedTuple):
    """The memory m, in parts."""

    state: BaseState
    changes: Array
    commands: Array
    ramp: Array  # It holds the setpoints as they were given, and then their last changes.


class ControlLaw(NamedTuple):
    """The law's constants, whose names are stored in policy files. It is a policy's `Memory`.

    Its methods take and return the memory m, with a row for each episode, and change no argument.
    Arrays may be NumPy's or torch's.
    """

    pid: Pid
    lqg: Lqg | None  # A plant for which no linear model was found has none.
    base_name: str
    length: int
    # These have a value for each entry of the observation. The first two are in the plant's units.
    centre: Array
    width: Array
    period: Array | None  # This is scaled, and None if no entry has one.
    guard: Guard
    setpoint_entries: list[int]  # The setpoints start and stop at these entries.
    pairs: Array  # [reading, setpoint] is 1 for a reading of that setpoint's output.
    steepest: Array | None  # No setpoint's slope counts as steeper. It is None without any ramp.
    # These four have a value for each input, scaled to [-1, 1].
    rate: Array
    first: Array
    safe: Array  # It is NaN for an input that has no safe value.
    authority: Array
    gate: float  # The correction is halved at an error of this share of a width. 0 is no gate.
    observation_names: list[str]
    input_names: list[str]

    @property
    def base(self) -> Base:
        return self.lqg if self.base_name == LQG and self.lqg else self.pid

    @property
    def base_names(self) -> list[str]:
        return [PID, LQG] if self.lqg else [PID]

    @property
    def obs_size(self) -> int:
        return len(self.observation_names)

    @property
    def action_size(self) -> int:
        return len(self.input_names)

    @property
    def reading_entries(self) -> list[int]:
        """The entries of the observation that are readings."""
        start, stop = self.setpoint_entries
        return [*range(start), *range(stop, self.obs_size)]

    @property
    def sensors(self) -> int:
        """The number of readings."""
        start, stop = self.setpoint_entries
        return self.obs_size - stop + start

    @property
    def part_sizes(self) -> list[int]:
        """The sizes of the memory's nine parts."""
        sensors = self.sensors
        inputs = self.action_size
        errors, filtered = self.base.sizes
        pasts = [self.length * sensors, self.length * inputs]
        ramp = 0 if self.steepest is None else 2 * errors
        return [sensors, errors, errors, errors, filtered, *pasts, ramp, inputs]

    @property
    def size(self) -> int:
        return sum(self.part_sizes)

    @property
    def hidden(self) -> int:
        """The number of entries at the memory's end that only critics see: the integral's."""
        return self.action_size

    def alone(self, base_name: str) -> "ControlLaw":
        """Returns the law of one base controller, without the network."""
        return self._replace(base_name=base_name, authority=0 * self.authority)

    def with_base(self, base: Base) -> "ControlLaw":
        name = type(base).__name__.lower()
        return self._replace(base_name=name, **{name: base})  # type: ignore[arg-type]

    def readings_of(self, entries: Array) -> Array:
        """Picks the readings' values from those of the observation's entries."""
        start, stop = self.setpoint_entries
        if stop == self.obs_size:
            return entries[..., :start]
        return library_of(entries).concatenate([entries[..., :start], entries[..., stop:]], -1)

    def scaled(self, obs: Array) -> tuple[Array, Array]:
        """Returns the readings y and the setpoints r."""
        start, stop = self.setpoint_entries
        shares = (obs - self.centre) / self.width
        if self.period is not None:
            shares = wrapped(shares, self.period)
        readings = self.readings_of(shares)
        if start == stop:
            zeros = library_of(obs).zeros_like(readings[..., :1])
            return readings, library_of(obs).concatenate([zeros] * self.base.sizes[0], -1)
        setpoints = shares[..., start:stop]
        if self.period is not None:
            readings = readings + self._turns(setpoints @ self.pairs.T - readings)
        return readings, setpoints

    def start(self, obs: Array, last: Array | None = None, is_steady: Array = 0.0) -> Array:
        """Returns the memory at the first observation. `last` says where the inputs are."""
        library = library_of(obs)
        readings, setpoints = self.scaled(obs)
        last = library.zeros_like(obs[..., :1]) + (self.first if last is None else last)
        state = self.base.start(readings, setpoints, last, is_steady)
        changes = library.tile(library.zeros_like(readings), (1, self.length))
        commands = library.tile(last, (1, self.length))
        ramp = library.concatenate([setpoints, library.zeros_like(setpoints)], -1)
        return self._joined(Parts(state, changes, commands, ramp))

    def sense(self, memory: Array, obs: Array) -> Array:
        """Returns the memory at a new observation, which is the network's input."""
        before, changes, commands, ramp = self.parts(memory)
        readings, setpoints = self.scaled(obs)
        if self.period is not None:
            turns = self._turns(readings - before.readings)
            before = self.base.turned(before, turns)._replace(readings=before.readings + turns)
            if self.pairs.shape[1]:
                before = before._replace(setpoints=before.setpoints + turns @ self.pairs)
        if self.steepest is not None:
            setpoints, ramp = self._led(setpoints, ramp)
        state = self.base.sense(before, readings, setpoints, self.last_command(memory))
        changes = _pushed(changes, readings - before.readings)
        return self._joined(Parts(state, changes, commands, ramp))

    def act(self, memory: Array, correction: Array) -> Array:
        """Returns the memory with the new command in it. `correction` is the network's output."""
        state, changes, commands, ramp = self.parts(memory)
        last = self.last_command(memory)
        correction = self._sized(correction, state)
        wanted = self.base.wanted(state, last) + correction
        low = (last - self.rate).clip(min=-1)
        high = (last + self.rate).clip(max=1)
        integral = self.base.integrated(state, correction, low - wanted, high - wanted)
        commands = _pushed(commands, limited(wanted, low, high))
        return self._joined(Parts(state._replace(integral=integral), changes, commands, ramp))

    def last_command(self, memory: Array) -> Array:
        """Returns the newest command, as a view into the memory."""
        start = sum(self.part_sizes[:6])
        return memory[..., start : start + self.action_size]

    def command(self, inputs: Array, action: Array) -> Array:
        """Returns the command for an agent's action, which is the correction."""
        return self.last_command(self.act(inputs, action))

    def advance(self, before: Array, action: Array, obs: Array) -> Array:
        """Returns the memory after an agent's action has led to `obs`."""
        return self.sense(self.act(before, action), obs)

    def track(self, memory: Array, applied: Array) -> Array:
        """Returns the memory for a plant that got `applied` in place of the last command."""
        state, changes, commands, ramp = self.parts(memory)
        state = self.base.tracked(state, applied - self.last_command(memory))
        commands = library_of(memory).concatenate([applied, commands[:, self.action_size :]], 1)
        return self._joined(Parts(state, changes, commands, ramp))

    def take_over(self, memory: Array, correction: Array) -> Array:
        """Returns the memory with the integral at which the next command equals the last."""
        parts = self.parts(memory)
        state = parts.state
        last = self.last_command(memory)
        bump = self.base.wanted(state, last) + self._sized(correction, state) - last
        return self._joined(parts._replace(state=state._replace(integral=state.integral - bump)))

    def describe(self) -> dict[str, Any]:
        """Returns the law as a policy file stores it."""
        lqg = self.lqg._asdict() if self.lqg else None
        return self._asdict() | {
            "pid": self.pid._asdict(),
            "lqg": lqg,
            "guard": self.guard._asdict(),
        }

    @classmethod
    def from_description(cls, values: dict[str, Any]) -> "ControlLaw":
        lqg = Lqg(**values["lqg"]) if values["lqg"] else None
        parts: dict[str, Any] = {
            "pid": Pid(**values["pid"]),
            "lqg": lqg,
            "guard": Guard(**values["guard"]),
        }
        return cls(**values)._replace(**parts).in_float32()

    def in_float32(self) -> "ControlLaw":
        """Returns the law in the precision in which training, Python, ONNX and C all run it."""
        return converted(self, lambda array: np.ascontiguousarray(array, np.float32))

    def parts(self, memory: Array) -> Parts:
        views = []
        start = 0
        for width in self.part_sizes:
            views.append(memory[..., start : start + width])
            start += width
        readings, setpoints, errors, _, filtered, changes, commands, ramp, integral = views
        state = BaseState(readings, setpoints, errors, filtered, integral)
        return Parts(state, changes, commands, ramp)

    def _joined(self, parts: Parts) -> Array:
        state = parts.state
        library = library_of(parts.changes)
        steep_errors = library.tanh(state.errors / STEEP)
        present = [state.readings, state.setpoints, state.errors, steep_errors, state.filtered]
        ramp = [] if self.steepest is None else [parts.ramp]
        pasts = [parts.changes, parts.commands, *ramp]
        return library.concatenate([*present, *pasts, state.integral], -1)

    def _sized(self, correction: Array, state: BaseState) -> Array:
        if self.gate:
            distance = (state.errors * state.errors).sum(-1)[..., None] / self.gate**2
            correction = correction * distance / (1 + distance)
        return self.authority * correction

    def _turns(self, differences: Array) -> Array:
        """Returns the whole periods in differences between readings."""
        return differences - wrapped(differences, self.readings_of(self.period))

    def _led(self, setpoints: Array, ramp: Array) -> tuple[Array, Array]:
        """Returns the setpoints with their lead, and the memory's new part for the ramp."""
        assert self.steepest is not None
        count = setpoints.shape[-1]
        change = setpoints - ramp[..., :count]
        if self.period is not None:
            change = wrapped(change, self.period[slice(*self.setpoint_entries)])
        earlier = limited(ramp[..., count:], -self.steepest, self.steepest)
        slope = limited(change, earlier.clip(max=0), earlier.clip(min=0))
        ramp = library_of(ramp).concatenate([setpoints, change], -1)
        return setpoints + self.base.lead * slope, ramp


def _pushed(past: Array, newest: Array) -> Array:
    """Puts a sample at the front of a past, and drops the oldest."""
    return library_of(past).concatenate([newest, past[..., : -newest.shape[-1]]], -1)

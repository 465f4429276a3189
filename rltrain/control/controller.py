"""A control task's policy: the measured outputs and the setpoints in, the inputs out.

A task's controller in service: it takes over without a bump, and survives bad readings.

Python and ONNX run this very function, and export/loop.c.jinja is its translation.

A task's controller: a PID, plus a bounded correction from the network.

The correction is bounded, so the integral always has the last word and leaves no offset. The
network's input is also the whole memory, as in history.py:

    readings, setpoints, errors, steep errors, slopes, past changes, past commands, integral

Only the critics see the integral. So it can be set freely, which is what makes a start bumpless.
"""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from rltrain.control.pid import Pid, PidState
from rltrain.policy.actions import refuse_nan
from rltrain.policy.base import Readings
from rltrain.policy.policy import Policy, Spaces
from rltrain.support.arrays import Array, converted, library_of, limited
from rltrain.support.errors import BadInput

STEEP = 0.05  # of a setpoint's range; a tanh of this width makes small errors visible


class ControlLaw(NamedTuple):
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

    def without_network(self) -> "ControlLaw":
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
    def from_description(cls, values: dict[str, Any]) -> "ControlLaw":
        loop = cls(**values)._replace(pid=Pid(**values["pid"]))
        return converted(loop, lambda array: array.astype(np.float32))


def _joined(state: PidState, changes: Array, commands: Array) -> Array:
    library = library_of(changes)
    seen = *state[:3], library.tanh(state.errors / STEEP), state.slopes, changes, commands
    return library.concatenate([*seen, state.integral], -1)


def _pushed(past: Array, newest: Array) -> Array:
    return library_of(past).concatenate([newest, past[..., : -newest.shape[-1]]], -1)


STARTING, RUNNING, TAKING_OVER = 0, 1, 2  # the phases
GOOD, HOLDING, FAILED = 0, 1, 2  # the statuses
MOST_BAD = 3  # readings in a row; the last of them fails
PHASE, STATUS, BAD_READINGS, ACTION = range(4)  # places in the state. The memory comes last


class Service(NamedTuple):
    """A state of zeros starts an episode. Its action is in the plant's units."""

    loop: ControlLaw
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


class TaskPolicy(Policy):
    DEPLOYMENT = "rltrain.control.export:TaskDeployment"

    def __init__(self, spaces: Spaces, network: nn.Module, settings: dict[str, Any]) -> None:
        super().__init__(spaces, network, settings)
        assert isinstance(spaces.memory, ControlLaw)
        self.law = spaces.memory

    @staticmethod
    def load_memory(state: dict[str, Any]) -> ControlLaw:
        return ControlLaw.from_description(state["loop"])

    @property
    def service(self) -> Service:
        actions = self.actions
        scales = np.array([actions.centre, actions.radius, *actions.float32_bounds()], np.float32)
        return Service(self.law, *scales)

    @property
    def is_pid(self) -> bool:
        return not self.law.authority.any()

    def built_in(self, name: str) -> "TaskPolicy":
        """The tuned PID that it corrects."""
        pid = copy.copy(self)
        pid.memory = pid.law = self.law.without_network()
        pid.reset()
        return pid

    @property
    def status(self) -> Any:
        """0, or 1 while a bad reading makes it hold, or 2 after several. A batch has one a row."""
        if self.state is None:
            return 0
        statuses = self.state[:, STATUS].astype(int)
        return statuses if len(statuses) > 1 else int(statuses[0])

    def reset(self, action: Any = None) -> None:
        """With the `action` that the plant has now, it goes on from there without a bump."""
        self.state: np.ndarray | None = None
        self.taken_over = None if action is None else self._rows(action, "action")
        if self.taken_over is not None and not np.isfinite(self.taken_over).all():
            raise BadInput(f"action is {action}. Give the inputs' present values.")

    def act(self, readings: Readings, applied: np.ndarray | None = None) -> np.ndarray:
        if self.state is None:
            self.running = self.service
            self.state = np.zeros((len(readings.flat), self.running.size), np.float32)
            if (applied := self.taken_over if applied is None else applied) is not None:
                self.state[:, PHASE] = TAKING_OVER
        self._refuse_other_rows(len(self.state), readings)
        if applied is not None:
            self.running.action(self.state)[:] = applied
        with np.errstate(invalid="ignore"):
            self.state = self.running.step(self.state, readings.flat, self._correction)
        refuse_nan(actions := self.running.action(self.state))
        return self.actions.clip(actions)

    def _correction(self, memory: np.ndarray) -> np.ndarray:
        return 0 * self.law.authority if self.is_pid else self.outputs(memory)

    def _read(self, observations: list[Any], remedy: str) -> Readings:
        """A reading that is not finite passes, since it gets a status."""
        names = self.law.observation_names
        try:
            with np.errstate(over="ignore"):
                flat = np.array(observations, np.float32).reshape(len(observations), len(names))
        except (TypeError, ValueError):
            raise BadInput(f"An observation is the numbers {', '.join(names)}. {remedy}") from None
        return Readings(flat, observations.__getitem__)

    def constant_entries(self) -> dict[str, float]:
        return {}

    def spaces(self) -> list[Any]:
        return [*super().spaces(), self.law.observation_names, self.law.input_names]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"loop": self.law.describe()}

"""A task's controller: a PID, a bounded correction from a network, a limiter and a sensor check.

An observation holds the readings y and then the setpoints r, each scaled as (value - centre) /
width. Commands u are scaled to [-1, 1]. A prime marks the value at the sample before. pid.py
defines the errors e, the filtered slopes d, the integral i and the gains. At each sample:

    m = (y, r, e, tanh(e / STEEP), d, the last `length` changes of y, the last `length` commands, i)
    w = i + e kp - y ks - d kd + authority * network(m)           with the network in [-1, 1]
    u = clip(w, max(u' - rate, -1), min(u' + rate, 1))            the limiter

The integral is then advanced as in pid.py, with this w. The correction is bounded and the integral
is not, so a loop that settles clear of its limits has e = 0, whatever the network has learnt. In m
the newest past comes first. At the start, the past changes are zero and the past commands `first`.

m is both the network's input and the controller's whole memory. The actor ignores its last part, i,
which only critics see. So a takeover can set i without changing the network's output.

`ControlLaw` is the law above, and training uses it alone. `Service` adds what a real plant needs:

    Tracking  If the plant got a in place of u', then i = i + tracking * (a - u'), and u' = a.
              a is first clipped to [-1, 1], and it is ignored if any of its entries is not finite.
    Takeover  The memory starts afresh, with u' and the past commands where the inputs now are,
              and i is set so that w = u'.
    Sensors   An observation is bad if an entry is NaN or outside [lowest, highest]. Then the memory
              ignores it, and u = u'. From the MOST_BAD-th bad one in a row, each input that has a
              `safe` value moves there at its rate, and the next good observation is a takeover.

Python and ONNX both run `Service.step`, and loop.c.jinja is its translation into C. The C also
takes a w that is not finite for a bad observation, since it cannot raise an error as Python does.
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

STEEP = 0.05  # A tanh over this share of a setpoint's range lets the network see small errors.
MOST_BAD = 3  # One or two bad observations may be a glitch, and this many in a row are a failure.
LARGEST_APPLIED = 1e30  # An applied input below this is finite, by a test that ONNX can also run.

# A `Service`'s state holds these entries, then the rest of the action, and then the memory.
PHASE, STATUS, BAD_READINGS, ACTION = range(4)
STARTING, RUNNING, TAKING_OVER = range(3)  # These are the phases.
GOOD, HOLDING, FAILED = range(3)  # These are the statuses.


class ControlLaw(NamedTuple):
    """The law's constants, whose names are stored in policy files. It is a policy's `Memory`.

    Its methods take and return the memory m, with a row for each episode, and change no argument.
    Arrays may be NumPy's or torch's.
    """

    pid: Pid
    length: int
    # These four have a value for each entry of the observation, in the plant's units.
    centre: Array
    width: Array
    lowest: Array
    highest: Array
    # These four have a value for each input, scaled to [-1, 1].
    rate: Array
    first: Array
    safe: Array  # It is NaN for an input that has no safe value.
    authority: Array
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
        """The number of readings."""
        return self.pid.estimate.shape[-2]

    @property
    def part_sizes(self) -> list[int]:
        """The sizes of the memory's eight parts."""
        sensors = self.sensors
        setpoints = self.obs_size - sensors
        changes = self.length * sensors
        commands = self.length * self.action_size
        integral = self.action_size
        return [sensors, setpoints, setpoints, setpoints, sensors, changes, commands, integral]

    @property
    def size(self) -> int:
        return sum(self.part_sizes)

    @property
    def hidden(self) -> int:
        """The number of entries at the memory's end that only critics see: the integral's."""
        return self.action_size

    def without_network(self) -> "ControlLaw":
        return self._replace(authority=0 * self.authority)

    def scaled(self, obs: Array) -> tuple[Array, Array]:
        """Returns the readings y and the setpoints r."""
        shares = (obs - self.centre) / self.width
        return shares[..., : self.sensors], shares[..., self.sensors :]

    def start(self, obs: Array, last: Array | None = None) -> Array:
        """Returns the memory at the first observation. `last` says where the inputs are."""
        library = library_of(obs)
        state = self.pid.start(*self.scaled(obs))
        last = library.zeros_like(state.integral) + (self.first if last is None else last)
        changes = library.tile(state.slopes, (1, self.length))  # The slopes are zero here.
        commands = library.tile(last, (1, self.length))
        return _joined(state, changes, commands)

    def sense(self, memory: Array, obs: Array) -> Array:
        """Returns the memory at a new observation, which is the network's input."""
        before, changes, commands = self._parts(memory)
        state = self.pid.sense(before, *self.scaled(obs))
        return _joined(state, _pushed(changes, state.readings - before.readings), commands)

    def act(self, memory: Array, correction: Array) -> Array:
        """Returns the memory with the new command in it. `correction` is the network's output."""
        state, changes, commands = self._parts(memory)
        wanted = self.pid.wanted(state) + self.authority * correction
        command, integral = self.pid.act(state, wanted, self.last_command(memory), self.rate)
        return _joined(state._replace(integral=integral), changes, _pushed(commands, command))

    def last_command(self, memory: Array) -> Array:
        """Returns the newest command, as a view into the memory."""
        start = memory.shape[-1] - (self.length + 1) * self.action_size
        return memory[..., start : start + self.action_size]

    def command(self, inputs: Array, action: Array) -> Array:
        """Returns the command for an agent's action, which is the correction."""
        return self.last_command(self.act(inputs, action))

    def advance(self, before: Array, action: Array, obs: Array) -> Array:
        """Returns the memory after an agent's action has led to `obs`."""
        return self.sense(self.act(before, action), obs)

    def track(self, memory: Array, applied: Array) -> Array:
        """Returns the memory for a plant that got `applied` in place of the last command."""
        state, changes, commands = self._parts(memory)
        integral = state.integral + self.pid.tracking * (applied - self.last_command(memory))
        commands = library_of(memory).concatenate([applied, commands[:, self.action_size :]], 1)
        return _joined(state._replace(integral=integral), changes, commands)

    def take_over(self, memory: Array, correction: Array) -> Array:
        """Returns the memory with the integral at which the next command equals the last."""
        state, changes, commands = self._parts(memory)
        bump = self.pid.wanted(state) + self.authority * correction - self.last_command(memory)
        return _joined(state._replace(integral=state.integral - bump), changes, commands)

    def describe(self) -> dict[str, Any]:
        """Returns the law as a policy file stores it."""
        return self._asdict() | {"pid": self.pid._asdict()}

    @classmethod
    def from_description(cls, values: dict[str, Any]) -> "ControlLaw":
        """Returns the law in float32, in which training, Python, ONNX and C all run it."""
        law = cls(**values)._replace(pid=Pid(**values["pid"]))
        return converted(law, lambda array: array.astype(np.float32))

    def _parts(self, memory: Array) -> tuple[PidState, Array, Array]:
        """Splits the memory into the PID's state, the past changes and the past commands."""
        parts = []
        start = 0
        for width in self.part_sizes:
            parts.append(memory[..., start : start + width])
            start += width
        readings, setpoints, errors, _, slopes, changes, commands, integral = parts
        state = PidState(
            readings=readings, setpoints=setpoints, errors=errors, slopes=slopes, integral=integral
        )
        return state, changes, commands


def _joined(state: PidState, changes: Array, commands: Array) -> Array:
    """Returns the memory m that has these parts."""
    library = library_of(changes)
    steep_errors = library.tanh(state.errors / STEEP)
    present = [state.readings, state.setpoints, state.errors, steep_errors, state.slopes]
    return library.concatenate([*present, changes, commands, state.integral], -1)


def _pushed(past: Array, newest: Array) -> Array:
    """Puts a sample at the front of a past, and drops the oldest."""
    return library_of(past).concatenate([newest, past[..., : -newest.shape[-1]]], -1)


class Service(NamedTuple):
    """The law with tracking, takeover and the sensor check, as one pure function of a state.

    A state of zeros starts an episode. Every choice is a `where`, so that ONNX can record it.
    """

    law: ControlLaw
    # These four have a value for each input, in the plant's units.
    centre: Array
    radius: Array
    low: Array
    high: Array

    @property
    def size(self) -> int:
        return ACTION + self.law.action_size + self.law.size

    def action(self, state: Array) -> Array:
        """Returns a view of the last action. Overwriting it says what the plant really got.

        In a state of zeros, that counts only if the phase is also set to TAKING_OVER.
        """
        return state[:, ACTION : ACTION + self.law.action_size]

    def step(self, state: Array, obs: Array, network: Callable[[Array], Array]) -> Array:
        """Returns the next state, which holds the action in the plant's units."""
        law = self.law
        library = library_of(state)
        where = library.where
        zero = library.zeros_like(state[:, :1])
        phase = state[:, PHASE : PHASE + 1]
        before = state[:, ACTION + law.action_size :]

        # The memory tracks what the plant really got, unless that is not finite.
        applied = (self.action(state) - self.centre) / self.radius
        is_finite = (abs(applied) < LARGEST_APPLIED).all(1)[:, None]
        applied = where(is_finite, applied.clip(-1, 1), law.last_command(before))
        last = where(phase == STARTING, law.first, applied)
        before = law.track(before, last)

        # The law runs in any case. A bad observation is replaced, and its result is dropped below.
        is_good = ((obs >= law.lowest) & (obs <= law.highest)).all(1)[:, None]  # NaN fails both.
        obs = where(is_good, obs, law.centre)
        memory = where(phase == RUNNING, law.sense(before, obs), law.start(obs, last))
        correction = network(memory)
        memory = where(phase == TAKING_OVER, law.take_over(memory, correction), memory)
        memory = law.act(memory, correction)

        # Bad observations hold the inputs, or move them to their safe values.
        bad_readings = where(is_good, zero, state[:, BAD_READINGS : BAD_READINGS + 1] + 1)
        has_failed = bad_readings >= MOST_BAD
        has_safe_value = abs(law.safe) <= 1
        safer = limited(law.safe, last - law.rate, last + law.rate)
        fallback = where(has_failed & has_safe_value, safer, last)
        command = where(is_good, law.last_command(memory), fallback)

        phase = where(is_good, zero + RUNNING, where(has_failed, zero + TAKING_OVER, phase))
        status = where(is_good, zero + GOOD, where(has_failed, zero + FAILED, zero + HOLDING))
        action = limited(self.centre + self.radius * command, self.low, self.high)
        memory = where(is_good, memory, before)
        return library.concatenate([phase, status, bad_readings, action, memory], 1)


class TaskPolicy(Policy):
    """A task's trained controller: the readings and the setpoints go in, the inputs come out."""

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
        low, high = self.actions.float32_bounds()
        return Service(
            law=self.law,
            centre=np.array(self.actions.centre, np.float32),
            radius=np.array(self.actions.radius, np.float32),
            low=np.array(low, np.float32),
            high=np.array(high, np.float32),
        )

    @property
    def is_pid(self) -> bool:
        """Whether the network has no say."""
        return not self.law.authority.any()

    def built_in(self, name: str) -> "TaskPolicy":
        """Returns the tuned PID that the network corrects."""
        pid = copy.copy(self)
        pid.law = self.law.without_network()
        pid.memory = pid.law
        pid.reset()
        return pid

    @property
    def status(self) -> Any:
        """This is 0, or 1 while a bad reading holds the inputs, or 2 after several in a row.

        After `batch`, it is an array with a status for each row.
        """
        if self.state is None:
            return GOOD
        statuses = self.state[:, STATUS].astype(int)
        return statuses if len(statuses) > 1 else int(statuses[0])

    def reset(self, action: Any = None) -> None:
        """Starts afresh. Given the `action` that the plant has now, it goes on without a bump."""
        self.state: np.ndarray | None = None
        self.taken_over = None if action is None else self._rows(action, "action")
        if self.taken_over is not None and not np.isfinite(self.taken_over).all():
            raise BadInput(f"action is {action}. Give the inputs' present values.")

    def act(self, readings: Readings, applied: np.ndarray | None = None) -> np.ndarray:
        if self.state is None:
            self.in_service = self.service  # It is built once for the episode.
            self.state = np.zeros((len(readings.flat), self.in_service.size), np.float32)
            if applied is None or not np.isfinite(applied).all():
                applied = self.taken_over
            if applied is not None:
                self.state[:, PHASE] = TAKING_OVER
        self._refuse_other_rows(len(self.state), readings)
        if applied is not None:
            self.in_service.action(self.state)[:] = applied
        with np.errstate(invalid="ignore"):
            self.state = self.in_service.step(self.state, readings.flat, self._correction)
        actions = self.in_service.action(self.state)
        refuse_nan(actions)
        return self.actions.clip(actions)

    def _correction(self, memory: np.ndarray) -> np.ndarray:
        return 0 * self.law.authority if self.is_pid else self.outputs(memory)

    def _read(self, observations: list[Any], remedy: str) -> Readings:
        """Lets a reading that is not finite pass, since the sensor check deals with it."""
        names = self.law.observation_names
        try:
            with np.errstate(over="ignore"):
                flat = np.array(observations, np.float32).reshape(len(observations), len(names))
        except (TypeError, ValueError):
            raise BadInput(f"An observation is the numbers {', '.join(names)}. {remedy}") from None
        return Readings(flat, observations.__getitem__)

    def constant_entries(self) -> dict[str, float]:
        """Returns none, since the normaliser has seen the memory and not the observation."""
        return {}

    def spaces(self) -> list[Any]:
        return [*super().spaces(), self.law.observation_names, self.law.input_names]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"loop": self.law.describe()}

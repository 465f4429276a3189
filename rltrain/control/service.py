"""The control law in service: what a real plant needs beside the law of controller.py.

    Tracking  If the plant got a in place of the last command u', the base is told, and u' = a.
              a is first clipped to [-1, 1], and it is ignored if any of its entries is not finite.
    Takeover  The memory starts afresh, with u' and the past commands where the inputs now are,
              and the integral is set so that the command is u'.
    Guard     An observation is bad if an entry is NaN, is a fault's code, or lies outside [lowest,
              highest], unless it is within `jump` of the reading before. Then the memory ignores
              it, and u = u'. From the MOST_BAD-th bad one in a row, each input that has a `safe`
              value moves there at its rate, and the next good observation is a takeover.
    Training  Beyond the range in which the network was trained, its correction fades to nothing
              within FADE of a width, and the base controller acts alone.

Python and ONNX both run `Service.step`, and loop.c.jinja is its translation into C. The C also
takes a command that is not finite for a bad observation, since it cannot raise an error.
"""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from rltrain.control.controller import ControlLaw
from rltrain.policy.actions import refuse_nan
from rltrain.policy.base import Readings
from rltrain.policy.policy import Policy, Spaces
from rltrain.support.arrays import Array, library_of, limited
from rltrain.support.errors import BadInput

MOST_BAD = 3  # One or two bad observations may be a glitch, and this many in a row are a failure.
LARGEST_APPLIED = 1e30  # An applied input below this is finite, by a test that ONNX can also run.
FADE = 0.05  # A correction that stopped at once would chatter for a setpoint at the range's end.
NO_LQG = (
    "This run has no LQG, since it is from an earlier rltrain or no linear model of its plant was "
    "found. Use pid, or train again."
)

# A `Service`'s state holds these entries, then the rest of the action, and then the memory.
PHASE, STATUS, BAD_READINGS, ACTION = range(4)
STARTING, RUNNING, TAKING_OVER = range(3)  # These are the phases.
GOOD, HOLDING, FAILED, UNTRAINED = range(4)  # These are the statuses.


class Service(NamedTuple):
    """The law with tracking, takeover and the guard, as one pure function of a state.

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
        applied = where(is_finite, limited(applied, zero - 1, zero + 1), law.last_command(before))
        last = where(phase == STARTING, law.first, applied)
        before = law.track(before, last)

        # The law runs in any case. A bad observation is replaced, and its result is dropped below.
        is_good = self._is_believed(obs, before, phase == RUNNING)
        obs = where(is_good, obs, law.centre)
        is_steady = where(phase == TAKING_OVER, zero + 1, zero)
        memory = _where_rarely(phase != RUNNING, lambda: law.start(obs, last, is_steady), before)
        sensed = law.sense(memory, obs)
        beyond = abs(obs - limited(obs, law.guard.trained_low, law.guard.trained_high))
        untrained = (beyond / law.width).sum(1)[:, None]
        correction = network(sensed) * library.maximum(1 - untrained / FADE, zero)
        memory = _where_rarely(is_steady > 0, lambda: law.take_over(sensed, correction), sensed)
        memory = law.act(memory, correction)
        status = where(untrained > 0, zero + UNTRAINED, zero + GOOD)
        good = self._state(zero + RUNNING, status, zero, law.last_command(memory), memory)
        return _where_rarely(~is_good, lambda: self._after_bad_reading(state, before), good)

    def _after_bad_reading(self, state: Array, memory: Array) -> Array:
        """Returns the state in which the inputs are held, or move to their safe values."""
        law = self.law
        where = library_of(state).where
        last = law.last_command(memory)
        bad_readings = state[:, BAD_READINGS : BAD_READINGS + 1] + 1
        zero = 0 * bad_readings
        has_failed = bad_readings >= MOST_BAD
        has_safe_value = abs(law.safe) <= 1
        safer = limited(law.safe, last - law.rate, last + law.rate)
        return self._state(
            phase=where(has_failed, zero + TAKING_OVER, state[:, PHASE : PHASE + 1]),
            status=where(has_failed, zero + FAILED, zero + HOLDING),
            bad_readings=bad_readings,
            command=where(has_failed & has_safe_value, safer, last),
            memory=memory,
        )

    def _state(
        self, phase: Array, status: Array, bad_readings: Array, command: Array, memory: Array
    ) -> Array:
        action = limited(self.centre + self.radius * command, self.low, self.high)
        return library_of(memory).concatenate([phase, status, bad_readings, action, memory], 1)

    def _is_believed(self, obs: Array, before: Array, is_running: Array) -> Array:
        """Returns a column that says which observations are good. NaN fails every comparison."""
        law = self.law
        guard = law.guard
        is_valid = (obs >= guard.lowest) & (obs <= guard.highest) & (obs != guard.code)
        start, stop = law.setpoint_entries
        readings = law.readings_of(obs - law.centre)
        earlier = law.readings_of(law.width) * before[:, : law.sensors]
        is_near = is_running & (abs(readings - earlier) < law.readings_of(guard.jump))
        is_good = (law.readings_of(is_valid) | is_near).all(1)
        if stop > start:
            is_good = is_good & is_valid[:, start:stop].all(1)
        return is_good[:, None]


def _where_rarely(condition: Array, rare: Callable[[], Array], usual: Array) -> Array:
    """This is `where`, but NumPy computes the rare case only if it occurs."""
    if isinstance(condition, np.ndarray) and not condition.any():
        return usual
    return library_of(usual).where(condition, rare(), usual)


class TaskPolicy(Policy):
    """A task's trained controller: an observation goes in, and the inputs come out."""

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
    def is_base(self) -> bool:
        """Whether the network has no say."""
        return not self.law.authority.any()

    def simplified(self) -> "TaskPolicy":
        """Returns the base alone if training has kept no network, and otherwise this policy."""
        last = [weights for layer in output_layers(self.network) for weights in layer.parameters()]
        is_idle = last and not any(weights.any() for weights in last)
        return self.built_in(self.law.base_name) if is_idle else self

    def built_in(self, name: str) -> "TaskPolicy":
        """Returns the tuned PID or LQG, without the network."""
        if name not in self.law.base_names:
            raise BadInput(NO_LQG)
        base = copy.copy(self)
        base.use(self.law.alone(name))
        return base

    def use(self, law: ControlLaw) -> None:
        self.law = law
        self.memory = law
        self.reset()

    @property
    def status(self) -> Any:
        """This is 0, or 1 while a bad reading holds the inputs, or 2 after several in a row.

        It is 3 while a setpoint or a reading lies where the network was not trained.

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
        self._refuse_other_rows(len(self.state), readings)
        if applied is not None:
            self.in_service.action(self.state)[:] = applied
            is_first = (self.state[:, PHASE] == STARTING) & np.isfinite(applied).all(axis=1)
            self.state[is_first, PHASE] = TAKING_OVER
        with np.errstate(invalid="ignore"):
            self.state = self.in_service.step(self.state, readings.flat, self._correction)
        actions = self.in_service.action(self.state)
        refuse_nan(actions)
        return self.actions.clip(actions)

    def _correction(self, memory: np.ndarray) -> np.ndarray:
        return 0 * self.law.authority if self.is_base else self.outputs(memory)

    def _read(self, observations: list[Any], remedy: str) -> Readings:
        """Lets a reading that is not finite pass, since the guard deals with it."""
        names = self.law.observation_names
        try:
            with np.errstate(over="ignore"):
                flat = np.array(observations, np.float32).reshape(len(observations), len(names))
        except (TypeError, ValueError):
            raise BadInput(f"An observation must hold {', '.join(names)}. {remedy}") from None
        return Readings(flat, observations.__getitem__)

    def constant_entries(self) -> dict[str, float]:
        """Returns none, since the normaliser has seen the memory and not the observation."""
        return {}

    def spaces(self) -> list[Any]:
        return [*super().spaces(), self.law.observation_names, self.law.input_names]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"loop": self.law.describe()}


def output_layers(module: nn.Module) -> list[nn.Module]:
    """Returns the last layer of each actor in the module, a target's too."""
    actors = [network for name, network in module.named_modules() if "actor" in name]
    return [actor.linears[-1] for actor in actors if hasattr(actor, "linears")]

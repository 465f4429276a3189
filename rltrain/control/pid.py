"""A PID for several inputs and outputs, with a setpoint weight, a filter and anti-windup.

Signals are scaled: an output as (value - centre) / width, an input to [-1, 1], and time by the
sample. They are row vectors, and a gain is a matrix from signals to inputs. At each sample, the
readings y and the setpoints r give the command u. A prime marks the value at the sample before.

    e = r - (y estimate + estimate_offset)              the errors
    d = d' + smoothing * (y - y' - d')                  the readings' slopes, filtered
    i = i' - (r - r') kw                                the integral, less a setpoint's step
    w = i + e kp - y ks - d kd                          the command that is wanted

    low  = max(u' - rate, -1)
    high = min(u' + rate,  1)
    u = clip(w, low, high)                              the limiter

    c = (band * tanh(e / band)) ki                      the integral's change
    c = clip(c, guard_low - y guard, guard_high - y guard)        slowed near an output's limit
    c = clip(c, min(low - w, 0), max(high - w, 0))                anti-windup
    i = i + c                                           which is i' at the next sample

At the first sample, y' = y, r' = r, d' = 0 and i' = rest - e kw, as if the setpoints had just
stepped away from the outputs. If the plant got a in place of u, then i = i + tracking * (a - u).

For one loop this is the textbook's PID with two degrees of freedom (Astrom and Hagglund, Advanced
PID Control), with kp = K, ki = K / Ti, kd = K Td, and kw = K (1 - b) for the setpoint weight b.
The derivative acts on the readings alone, so a setpoint's step causes no spike. The setpoint
weight is kept inside the integral, so that w = i wherever the errors, y ks and the slopes are zero.

Arrays may be NumPy's or torch's, and may have a first axis that holds many PIDs at once.
"""

from typing import NamedTuple

from rltrain.control.base import BaseState
from rltrain.support.arrays import Array, library_of, limited


class Pid(NamedTuple):
    """The law's parameters, whose names are stored in policy files. It is a `Base`."""

    # These two give the outputs that have a setpoint. For a measured one, they pick its reading.
    estimate: Array  # [reading, setpoint]
    estimate_offset: Array  # [setpoint]
    # These are the proportional and the integral gain.
    kp: Array  # [setpoint, input]
    ki: Array  # [setpoint, input]
    # A setpoint's step does not get this part of kp, which softens the overshoot.
    kw: Array  # [setpoint, input]
    # This is the proportional gain on the readings that have no loop of their own.
    ks: Array  # [reading, input]
    # This is the derivative gain, and `smoothing` is its filter's share, where 1 is no filter.
    kd: Array  # [reading, input]
    smoothing: Array  # [reading]
    # An error beyond the band is integrated no faster, so a large step winds up less.
    band: Array  # [setpoint]
    # The integral starts from this guess at the steady input.
    rest: Array  # [input]
    # The integral follows an input that was not applied as commanded by this share at each sample.
    tracking: Array  # [input]
    # These three stop the integral at an output's limit, and turn it back beyond that limit.
    guard: Array  # [reading, input]
    guard_low: Array  # [input]
    guard_high: Array  # [input]
    # controller.py moves a ramping setpoint ahead by so many samples.
    lead: Array  # [setpoint]

    @property
    def sizes(self) -> tuple[int, int]:
        readings, errors = self.estimate.shape[-2:]
        return errors, readings

    def start(self, readings: Array, setpoints: Array, last: Array, is_steady: Array) -> BaseState:
        errors = self._errors(readings, setpoints)
        return BaseState(
            readings=readings,
            setpoints=setpoints,
            errors=errors,
            filtered=library_of(readings).zeros_like(readings),
            integral=self.rest - errors @ self.kw,
        )

    def sense(self, state: BaseState, readings: Array, setpoints: Array, last: Array) -> BaseState:
        slopes = state.filtered + self.smoothing * (readings - state.readings - state.filtered)
        integral = state.integral - (setpoints - state.setpoints) @ self.kw
        return BaseState(
            readings=readings,
            setpoints=setpoints,
            errors=self._errors(readings, setpoints),
            filtered=slopes,
            integral=integral,
        )

    def wanted(self, state: BaseState, last: Array) -> Array:
        feedback = state.errors @ self.kp - state.readings @ self.ks - state.filtered @ self.kd
        return state.integral + feedback

    def integrated(self, state: BaseState, correction: Array, below: Array, above: Array) -> Array:
        banded = self.band * library_of(below).tanh(state.errors / self.band)
        guarded = state.readings @ self.guard
        change = limited(banded @ self.ki, self.guard_low - guarded, self.guard_high - guarded)
        # The integral goes only as far as the actuator can follow.
        return state.integral + limited(change, below.clip(max=0), above.clip(min=0))

    def tracked(self, state: BaseState, gap: Array) -> BaseState:
        return state._replace(integral=state.integral + self.tracking * gap)

    def turned(self, state: BaseState, turns: Array) -> BaseState:
        return state

    def _errors(self, readings: Array, setpoints: Array) -> Array:
        return setpoints - readings @ self.estimate - self.estimate_offset

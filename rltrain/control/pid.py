"""A PID for several inputs and outputs, with a setpoint weight, a filter and anti-windup.

Signals are scaled: outputs by their range, inputs to [-1, 1], and time by the sample. A gain is a
matrix from signals to inputs. Arrays may be NumPy's or torch's, and may hold many PIDs at once.
"""

from typing import NamedTuple

from rltrain.support.arrays import Array, library_of, limited


class PidState(NamedTuple):
    readings: Array
    setpoints: Array
    errors: Array
    slopes: Array  # the readings' changes, filtered
    integral: Array


class Pid(NamedTuple):
    estimate: Array  # from the readings to the outputs that have a setpoint, measured or not
    estimate_offset: Array
    kp: Array  # on the errors
    ki: Array
    kw: Array  # the part of kp that a setpoint's step does not get: kp (1 - setpoint weight)
    ks: Array  # on the readings that have no loop of their own
    kd: Array  # on the slopes
    smoothing: Array  # the share of a new change in a slope
    band: Array  # an error beyond this is integrated no faster
    rest: Array  # the integral at the start
    tracking: Array  # how fast the integral follows an input that was not applied as asked
    # Near an output's limit the integral may move by only this much: bound - readings @ guard.
    guard: Array
    guard_low: Array
    guard_high: Array

    def _errors(self, readings: Array, setpoints: Array) -> Array:
        return setpoints - readings @ self.estimate - self.estimate_offset

    def start(self, readings: Array, setpoints: Array) -> PidState:
        """As if the setpoints had just stepped away from the outputs."""
        errors = self._errors(readings, setpoints)
        slopes = library_of(readings).zeros_like(readings)
        return PidState(readings, setpoints, errors, slopes, self.rest - errors @ self.kw)

    def sense(self, state: PidState, readings: Array, setpoints: Array) -> PidState:
        slopes = state.slopes + self.smoothing * (readings - state.readings - state.slopes)
        integral = state.integral - (setpoints - state.setpoints) @ self.kw
        return PidState(readings, setpoints, self._errors(readings, setpoints), slopes, integral)

    def wanted(self, state: PidState) -> Array:
        feedback = state.errors @ self.kp - state.readings @ self.ks - state.slopes @ self.kd
        return state.integral + feedback

    def act(self, state: PidState, wanted: Array, last: Array, rate: Array) -> tuple[Array, Array]:
        """The command within its bounds and its rate, and the next integral."""
        low, high = (last - rate).clip(min=-1), (last + rate).clip(max=1)
        banded = self.band * library_of(wanted).tanh(state.errors / self.band)
        nearness = state.readings @ self.guard
        change = limited(banded @ self.ki, self.guard_low - nearness, self.guard_high - nearness)
        # Anti-windup: it integrates only as far as the actuator can follow.
        change = limited(change, (low - wanted).clip(max=0), (high - wanted).clip(min=0))
        return limited(wanted, low, high), state.integral + change

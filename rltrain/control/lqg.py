"""An offset-free LQG controller: a Kalman filter, and feedback about the steady state it implies.

base.py has the conventions, and lqg_design.py finds the matrices. The estimate x holds the states
of a linear model, the loads that act on it, and a bias for each input. With the readings y, the
setpoints r, the last command u', and the operating point y0, u0, each sample is

    x = x + x model + (u' - u0) drive                 the prediction
    n = y - y0 - x sensing                            the innovation
    x = x + n kalman                                  the estimate
    e = r - aim - x outputs - n unexplained           the errors
    w = u0 + i + x feedback + (u' - u0) inertia + (r - aim - e + clip(e, -band, band)) reference
    u = clip(w + correction, max(u' - rate, -1), min(u' + rate, 1))
    i = i - (i + correction) washout / (1 + 20 sum |e|)

An error beyond the band counts as no larger, so a far setpoint is approached at a steady pace.
The filter sees the command that was really given, so nothing winds up at a bound.

The loads remove the offset if the model is right, and the biases remove what is left. i cancels
the network's correction and a takeover's difference: fast near the setpoints, and slowly in a large
transient, where the network has most to add. So these equations can rest clear of the limiter only
with e = 0, whatever the plant and the network are.

The filter starts from x = (y - y0) first, as if the plant rested at y without a load. A takeover
starts it from (y - y0) steady + (u' - u0) steady_drive, where it would rest for that y and u'.
"""

from typing import NamedTuple

from rltrain.control.base import BaseState
from rltrain.support.arrays import Array, library_of, limited

SLOWING = 20.0  # The equations above give this as a number, since an export quotes them.


class Lqg(NamedTuple):
    """The law's parameters, whose names are stored in policy files. It is a `Base`."""

    y0: Array  # [reading]
    u0: Array  # [input]
    # `model` gives the state's change, which keeps the digits of a slow plant in float32.
    model: Array  # [state, state]
    drive: Array  # [input, state]
    sensing: Array  # [state, reading]
    kalman: Array  # [reading, state]
    aim: Array  # [setpoint]
    outputs: Array  # [state, setpoint]
    unexplained: Array  # [reading, setpoint]
    band: Array  # [setpoint]
    feedback: Array  # [state, input]
    inertia: Array  # [input, input]
    reference: Array  # [setpoint, input]
    washout: Array  # [input, input]
    first: Array  # [reading, state]
    steady: Array  # [reading, state]
    steady_drive: Array  # [input, state]
    # controller.py moves a ramping setpoint ahead by so many samples.
    lead: Array  # [setpoint]

    @property
    def sizes(self) -> tuple[int, int]:
        states, errors = self.outputs.shape[-2:]
        return errors, states

    def start(self, readings: Array, setpoints: Array, last: Array, is_steady: Array) -> BaseState:
        y = readings - self.y0
        steady = y @ self.steady + (last - self.u0) @ self.steady_drive
        x = is_steady * steady + (1 - is_steady) * (y @ self.first)
        innovation = y - x @ self.sensing
        return BaseState(
            readings=readings,
            setpoints=setpoints,
            errors=self._errors(setpoints, x, innovation),
            filtered=x,
            integral=library_of(last).zeros_like(last),
        )

    def sense(self, state: BaseState, readings: Array, setpoints: Array, last: Array) -> BaseState:
        x = state.filtered + (state.filtered @ self.model + (last - self.u0) @ self.drive)
        innovation = readings - self.y0 - x @ self.sensing
        x = x + innovation @ self.kalman
        return BaseState(
            readings=readings,
            setpoints=setpoints,
            errors=self._errors(setpoints, x, innovation),
            filtered=x,
            integral=state.integral,
        )

    def wanted(self, state: BaseState, last: Array) -> Array:
        errors = state.errors
        target = state.setpoints - self.aim - errors + limited(errors, -self.band, self.band)
        feedback = state.filtered @ self.feedback + (last - self.u0) @ self.inertia
        return self.u0 + state.integral + feedback + target @ self.reference

    def integrated(self, state: BaseState, correction: Array, below: Array, above: Array) -> Array:
        slowing = 1 + SLOWING * abs(state.errors).sum(-1)[..., None]
        return state.integral - (state.integral + correction) @ self.washout / slowing

    def tracked(self, state: BaseState, gap: Array) -> BaseState:
        return state

    def turned(self, state: BaseState, turns: Array) -> BaseState:
        return state._replace(filtered=state.filtered + turns @ self.steady)

    def _errors(self, setpoints: Array, x: Array, innovation: Array) -> Array:
        return setpoints - self.aim - x @ self.outputs - innovation @ self.unexplained

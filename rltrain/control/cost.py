"""A task's cost, which tunes the bases, trains the network and scores them all.

For the outputs y, the setpoints r and the inputs u, one sample costs

    c =   sum of weight      * |y - r| / width                   over the outputs with a setpoint
        + sum of move_weight * MOVE_COST * |u[t] - u[t - 1]| / (max - min)      over the inputs
        + sum of price       * (u[t] - min) / (max - min)                       over the inputs
        + sum of limit_weight * (y's excess over a limit) / width         over the outputs

    cost = c  up to c = LINEAR_UP_TO,  and  LINEAR_UP_TO (1 + ln(c / LINEAR_UP_TO))  beyond

An output's width is the range of its setpoint, where it has one. Every term is thus a share of a
range, and the same weights suit plants in any units. The terms are absolute values, since a square
would hardly notice a small offset or a small limit cycle. The error of an output that has a period
is taken the short way round.
"""

from typing import Any, NamedTuple

import numpy as np

from rltrain.control.task import Output, Task
from rltrain.support.arrays import Array, library_of, wrapped

# Crossing an input's range costs as much as an error of this share for one sample. A higher cost
# gives calmer inputs and a slower response.
MOVE_COST = 0.2
LIMIT_COST = 20.0  # An excess costs this many times an error, so that passing a limit seldom pays.
CLEARANCE = 0.01  # An excess counts from this share of the width inside the limit.
LINEAR_UP_TO = 10.0  # The logarithm beyond this keeps one diverging episode from ruling a mean.
NO_LIMIT = 1e6  # A missing limit lies this many widths away, since infinity times 0 would be NaN.
NO_PERIOD = 1e30  # No signal comes near this, so wrapping by it changes nothing.
NEGLIGIBLE = 1e-9  # A range below this share of its upper end is only rounding.


class Cost(NamedTuple):
    """The cost's constants. Its arrays may be NumPy's, or torch's for its derivatives."""

    centre: Array  # An output is scaled as (y - centre) / width.
    width: Array
    low: Array  # These two are each output's limits, scaled and moved in by the clearance.
    high: Array
    period: Array | None  # This is in the outputs' units, and None if no output has one.
    tracked: list[int]
    weights: Array
    move_weights: Array
    prices: Array
    limit_weight: float

    @classmethod
    def of(cls, task: Task, outputs: np.ndarray, setpoints: np.ndarray) -> "Cost":
        """`outputs` and `setpoints` come from a trial, as [step, episode, signal]."""
        signals = list(task.outputs.values())
        setpoints_of = {i: setpoints[..., k] for k, i in enumerate(task.tracked)}
        scales = [
            _centre_and_width(output, outputs[..., i], setpoints_of.get(i))
            for i, output in enumerate(signals)
        ]
        centre, width = np.array(scales).T
        low = np.array([output.min for output in signals], float)  # None becomes NaN.
        high = np.array([output.max for output in signals], float)
        weights = np.array([signals[i].weight for i in task.tracked])
        move_weights = MOVE_COST * np.array([given.move_weight for given in task.inputs.values()])
        prices = np.array([given.price for given in task.inputs.values()])
        periods = np.array([output.period or NO_PERIOD for output in signals])
        return cls(
            centre=centre,
            width=width,
            low=np.nan_to_num((low - centre) / width + CLEARANCE, nan=-NO_LIMIT),
            high=np.nan_to_num((high - centre) / width - CLEARANCE, nan=NO_LIMIT),
            period=periods if periods.min() < NO_PERIOD else None,
            tracked=task.tracked,
            weights=weights,
            move_weights=move_weights / 2,  # A scaled input's range is 2.
            prices=prices / 2,
            # A limit's weight grows with the others, so that none of them can outbid it.
            limit_weight=LIMIT_COST * max(weights.sum(), move_weights.max(), prices.sum(), 1.0),
        )

    def __call__(self, outputs: Array, setpoints: Array, commands: Array, moves: Array) -> Array:
        """Returns each sample's cost. The commands and their moves are scaled to [-1, 1]."""
        cost = self.errors(outputs, setpoints) + self.penalties(outputs, commands, moves)
        beyond = library_of(cost).log(cost.clip(min=LINEAR_UP_TO) / LINEAR_UP_TO)
        return cost.clip(max=LINEAR_UP_TO) + LINEAR_UP_TO * beyond

    def errors(self, outputs: Array, setpoints: Array) -> Array:
        """Returns the term for the errors."""
        return abs(self.deviations(outputs, setpoints) / self.width[self.tracked]) @ self.weights

    def deviations(self, outputs: Array, setpoints: Array) -> Array:
        """Returns y - r for each setpoint, in the plant's units."""
        return self.shortest(outputs[..., self.tracked] - setpoints, self.tracked)

    def shortest(self, differences: Array, outputs: Any = slice(None)) -> Array:
        """Takes differences between values of these outputs the short way round."""
        return differences if self.period is None else wrapped(differences, self.period[outputs])

    def penalties(self, outputs: Array, commands: Array, moves: Array) -> Array:
        """Returns the terms for the moves, the prices and the limits."""
        scaled = (outputs - self.centre) / self.width
        excess = (scaled - self.high).clip(min=0) + (self.low - scaled).clip(min=0)
        use = (commands + 1) @ self.prices
        return abs(moves) @ self.move_weights + use + self.limit_weight * excess.sum(-1)


def _centre_and_width(
    output: Output, values: np.ndarray, setpoints: np.ndarray | None
) -> tuple[float, float]:
    """Scales an output by the first of several ranges that is more than a point.

    The ranges are those of its setpoint, of its two limits, of its starts, and of the whole trial.
    The last two are stretched to hold any limit and the mean setpoint.
    """
    limits = [limit for limit in (output.min, output.max) if limit is not None]
    anchors = limits if setpoints is None else [*limits, setpoints.mean()]
    candidates = []
    if isinstance(output.setpoint, list):
        candidates.append(output.setpoint)
    elif isinstance(output.setpoint, dict) and setpoints is not None:
        candidates.append([setpoints.min(), setpoints.max()])
    if len(limits) == 2:
        candidates.append(limits)
    for seen in (values[0], values[np.isfinite(values)]):
        candidates.append([min([*anchors, seen.min()]), max([*anchors, seen.max()])])
    for low, high in candidates:
        if high - low > NEGLIGIBLE * abs(high):
            return (low + high) / 2, high - low
    return (low + high) / 2, max(abs(high), 1.0)  # The output has never moved.

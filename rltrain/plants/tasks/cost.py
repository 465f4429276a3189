"""A task's cost, which needs no tuning: errors, moves and limits, each as a share of its range."""

from typing import Any, NamedTuple

import numpy as np

from rltrain.config.task import Task
from rltrain.support.arrays import Array, library_of

MOVE = 0.2  # crossing an input's range costs as much as this share of error for one sample
LIMIT, CLEARANCE = 20.0, 0.01  # passing a limit costs so many times an error, from so far inside
STEEP_UP_TO = 10.0  # a larger cost grows only as its logarithm, so that one runaway cannot rule
FAR = 1e6  # stands for no limit


class Cost(NamedTuple):
    """Its arrays may be NumPy's or torch's. The first four have an entry for each output."""

    centre: Array
    width: Array
    low: Array  # the limits, as shares of the width from the centre
    high: Array
    tracked: list[int]
    weights: Array
    move_weights: Array
    limit_weight: float

    @classmethod
    def of(cls, task: Task, outputs: np.ndarray, setpoints: np.ndarray) -> "Cost":
        """`outputs` and `setpoints` are a trial's, as [step, copy, signal]."""
        goals = dict(zip(task.tracked, np.moveaxis(setpoints, -1, 0), strict=True))
        signals = list(task.outputs.values())
        scales = [_scale(o, outputs[..., i], goals.get(i)) for i, o in enumerate(signals)]
        centre, width = np.array(scales).T
        low, high = (np.array([getattr(o, end) for o in signals], float) for end in ("min", "max"))
        weights = np.array([signals[i].weight for i in task.tracked])
        moves = np.array([i.move_weight for i in task.inputs.values()])
        return cls(
            *(centre, width),
            np.nan_to_num((low - centre) / width + CLEARANCE, nan=-FAR),
            np.nan_to_num((high - centre) / width - CLEARANCE, nan=FAR),
            *(task.tracked, weights, MOVE * moves / 2),
            LIMIT * max(weights.sum(), moves.max() * MOVE, 1.0),  # so no weight can outbid a limit
        )

    def errors(self, outputs: Array, setpoints: Array) -> Array:
        shares = (outputs[..., self.tracked] - setpoints) / self.width[self.tracked]
        return abs(shares) @ self.weights

    def penalties(self, outputs: Array, moves: Array) -> Array:
        """`moves` are the changes of the inputs, scaled to [-1, 1]."""
        y = (outputs - self.centre) / self.width
        excess = (y - self.high).clip(min=0) + (self.low - y).clip(min=0)
        return abs(moves) @ self.move_weights + self.limit_weight * excess.sum(-1)

    def __call__(self, outputs: Array, setpoints: Array, moves: Array) -> Array:
        cost = self.errors(outputs, setpoints) + self.penalties(outputs, moves)
        beyond = library_of(cost).log(cost.clip(min=STEEP_UP_TO) / STEEP_UP_TO)
        return cost.clip(max=STEEP_UP_TO) + STEEP_UP_TO * beyond


def _scale(output: Any, values: np.ndarray, setpoints: np.ndarray | None) -> tuple[float, float]:
    """An output's centre and width, by its setpoints, its limits, its starts or the trial."""
    pairs = [output.setpoint] if isinstance(output.setpoint, list) else []
    if isinstance(output.setpoint, dict) and setpoints is not None:
        pairs.append([setpoints.min(), setpoints.max()])
    limits = [limit for limit in (output.min, output.max) if limit is not None]
    pairs += [limits] if len(limits) == 2 else []
    anchors = [*limits, *([] if setpoints is None else [setpoints.mean()])]
    for seen in (values[0], values[np.isfinite(values)]):
        pairs.append([min([*anchors, seen.min()]), max([*anchors, seen.max()])])
    low, high = next(((a, b) for a, b in pairs if b - a > 1e-9 * abs(b)), pairs[-1])
    return (low + high) / 2, high - low if high - low > 1e-9 * abs(high) else max(abs(high), 1.0)

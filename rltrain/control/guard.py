"""Sets the ranges that service.py checks an observation against.

A reading is valid within its `sensor`. Without that key, the range comes from the task file alone,
and is so generous that a healthy loop stays inside:

    the span of zero and of all that the file says of the signal,  and GENEROUS such spans beyond

A signal of which the file says nothing has no range. A reading that has left the range by small
steps is believed too, and -9999 is a fault unless it is reached in that way. The file says where an
output starts, and if it gives no range for the output, a short trial stands in for that.

A setpoint is no sensor, so any finite one but -9999 is followed.
"""

from typing import Any

import numpy as np

from rltrain.control.controller import NO_BOUND, ControlLaw, Guard
from rltrain.control.simulation import Simulation
from rltrain.control.task import ends

GENEROUS = 10.0
FAULT_CODE = -9999.0  # Many devices and historians write this for a reading that they lack.
# The network may act on readings up to this many times their usual range beyond that range.
TRAINED_MARGIN = 2.0
ROUNDING = 1e-4  # A setpoint this share of its width beyond its range still counts as inside.


def sensor_guard(simulation: Simulation, centre: np.ndarray, width: np.ndarray) -> Guard:
    """Returns the guard of a law with these scales. Its network may act anywhere."""
    task = simulation.task
    outputs = list(task.outputs.values())
    signals = [outputs[i] for i in task.measured + task.tracked] + [*task.feedforward.values()]
    setpoints = range(len(task.measured), len(task.measured) + len(task.tracked))
    rows = []
    for entry, signal in enumerate(signals):
        span = [0, centre[entry] - width[entry] / 2, centre[entry] + width[entry] / 2]
        span += _limits(signal)
        if entry < len(task.measured):
            span += simulation.first_seen[:, task.measured[entry]].tolist()
        reach = GENEROUS * np.ptp(span) if _is_described(signal) else np.inf
        if entry in setpoints:
            is_usual = min(span) <= FAULT_CODE
            rows.append([-np.inf, np.inf, 0, np.inf if is_usual else FAULT_CODE])
        elif signal.sensor:
            rows.append([*signal.sensor, 0, FAULT_CODE])
        else:
            jump = min(width[entry], -FAULT_CODE / 2)
            rows.append([min(span) - reach, max(span) + reach, jump, FAULT_CODE])
    anywhere = np.full(len(rows), NO_BOUND)
    return Guard._make([*np.clip(rows, -NO_BOUND, NO_BOUND).T, -anywhere, anywhere])


def with_trained_range(law: ControlLaw, simulation: Simulation, usual: np.ndarray) -> ControlLaw:
    """Confines the network to the task's setpoints, and to readings near the `usual` ones."""
    task = simulation.task
    low = usual.min(axis=0).astype(float)
    high = usual.max(axis=0).astype(float)
    margin = TRAINED_MARGIN * np.maximum(high - low, law.width)
    outputs = list(task.outputs.values())
    for entry, i in enumerate(task.tracked, start=len(task.measured)):
        if not isinstance(outputs[i].setpoint, dict):
            low[entry], high[entry] = ends(outputs[i].setpoint)
            margin[entry] = ROUNDING * law.width[entry] + np.spacing(np.abs(law.centre[entry]))
    for entry, i in enumerate(task.measured + task.tracked):
        period = outputs[i].period
        if period and (entry < len(task.measured) or high[entry] - low[entry] >= period):
            margin[entry] = NO_BOUND
    guard = law.guard._replace(trained_low=low - margin, trained_high=high + margin)
    return law._replace(guard=guard)


def _limits(signal: Any) -> list[float]:
    limits = (getattr(signal, "min", None), getattr(signal, "max", None))
    return [limit for limit in limits if limit is not None]


def _is_described(signal: Any) -> bool:
    """A disturbance always has a range, and an angle with a period may count any turns."""
    return not hasattr(signal, "figures") or bool(signal.figures and not signal.period)

"""Refuses a log from which no model can be had, and says which experiment to run."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rltrain.fitting.records import Record
from rltrain.support.errors import BadInput

EXPERIMENT = (
    "Log the plant again while you step each input in turn, or its loop's setpoint, up and down "
    "five times or more, by far more than the noise, and let it nearly settle each time."
)
FEWEST_ROWS, SHORTEST_RECORD, LAGS = 200, 20, 4


def check(records: Sequence[Record], inputs: Sequence[str], outputs: Sequence[str]) -> None:
    if (rows := sum(record.length for record in records)) < FEWEST_ROWS:
        raise BadInput(
            f"The log has {rows} rows in stretches of {SHORTEST_RECORD} or more without a gap, and "
            f"a fit needs {FEWEST_ROWS}. {EXPERIMENT}"
        )
    u, y = (np.concatenate([record[k] for record in records]) for k in (0, 1))
    for name, values in zip([*inputs, *outputs], np.hstack([u, y]).T, strict=True):
        if np.ptp(values) <= 1e-6 * np.abs(values).max():
            raise BadInput(f"{name} never moved: it is {values[0]:g} throughout. {EXPERIMENT}")
    for a, b in combinations(range(len(inputs)), 2):
        if abs(np.corrcoef(u[:, a], u[:, b])[0, 1]) > 0.995:
            raise BadInput(
                f"{inputs[a]} and {inputs[b]} always moved together, so their effects cannot be "
                f"told apart. {EXPERIMENT}"
            )
    late = np.concatenate([record.y[record.length // 2 :] - record.y[-1] for record in records])
    travel = np.concatenate([record.y - record.y[-1] for record in records])
    if (np.ptp(travel, axis=0) > 5 * np.ptp(late, axis=0)).any():
        return  # the way from the start to the setpoint is an experiment too
    for j, name in enumerate(inputs):
        if _only_reacts(records, j):
            raise BadInput(
                f"{name} only ever answered the outputs, as in a loop whose setpoint stood still. "
                f"A fit would find the controller, not the plant. {EXPERIMENT}"
            )


def _only_reacts(records: Sequence[Record], j: int) -> bool:
    """Whether the outputs explain what the input's own past cannot, with no surprise left over."""
    own, outputs = (
        np.concatenate([sliding_window_view(x, 3 * LAGS, axis=0) for x in signals])
        for signals in ([r.u[:, j] for r in records], [r.y for r in records])
    )
    now, past = own[:, -1], np.column_stack([own[:, :-1], np.ones(len(own))])
    recent = outputs[..., -LAGS:].reshape(len(own), -1)
    alone, helped = (
        now - known @ np.linalg.lstsq(known, now)[0] for known in (past, np.hstack([past, recent]))
    )
    is_smooth = alone.std() < 1e-3 * now.std()  # as a sum of sines is
    has_surprises = np.abs(helped).max() > max(8 * helped.std(), 0.01 * alone.std())
    return helped.std() < 0.3 * alone.std() and not (is_smooth or has_surprises)

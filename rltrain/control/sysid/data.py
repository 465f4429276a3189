"""Refuses a log from which no model can be had, and says which experiment to run.

A log as records: stretches of rows without a gap.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rltrain.config.schema import Data
from rltrain.logs.base import FOLLOWS, Block
from rltrain.logs.open import open_log, reading
from rltrain.support.errors import BadInput


class Record(NamedTuple):
    u: np.ndarray  # [row, input]
    y: np.ndarray
    first: int = 0  # the rows before this one are only the inputs' past

    @property
    def length(self) -> int:
        return len(self.y) - self.first

    def between(self, start: int, stop: int) -> "Record":
        end = self.first + stop
        return Record(self.u[:end], self.y[:end], self.first + start)

    def from_idle(self) -> "Record":
        """With standardised inputs that were at their mean until it began."""
        u, y = (np.vstack([0 * x[0], x]) for x in (self.u, self.y))
        return Record(u, y, self.first + 1)


class Log(NamedTuple):
    records: list[Record]
    places: list[int]  # of each record's first row in the table
    outputs: np.ndarray  # of every row of the table, with NaN in the gaps
    period: float | None  # by its clock
    remarks: list[str]

    def stride(self, dt: float) -> int:
        """The rows in one sample. Without a clock, `dt` is that of a row."""
        stride = max(round(dt / (self.period or dt)), 1)
        if self.period and not math.isclose(stride * self.period, dt, rel_tol=0.05):
            raise BadInput(
                f"dt={dt:g} is no multiple of the log's step, {self.period:g}. Give one in the "
                "clock's unit, or add data.time=none to take each row as one dt."
            )
        return stride

    def sampled(self, dt: float) -> list[Record]:
        """An input becomes its mean over the sample, and an output its value at the start."""
        k, sampled = self.stride(dt), []
        for u, y, _ in self.records:
            starts = np.arange(0, len(u), k)
            counts = np.diff(starts, append=len(u))[:, None]
            sampled.append(Record(np.add.reduceat(u, starts) / counts, y[starts]))
        return sampled


def read(path: str, data: Data, inputs: Sequence[Any], outputs: Sequence[Any]) -> Log:
    # The table's reader wants a reward, for which any column will do.
    columns: Any = {"observation": list(outputs), "action": list(inputs), "reward": outputs[0]}
    try:
        table: Any = open_log(replace(data, path=path, **columns))
        with reading(path):
            blocks = list(table.blocks())
    except BadInput as error:
        text = str(error).replace("data.observation", "outputs").replace("data.action", "inputs")
        raise BadInput(text.replace("data.path: ", "")) from None
    if not blocks:
        raise BadInput(f"{path} has no rows. Check the file.")
    rows = reduce(Block.then, blocks)
    if (rows.action.shape[1], rows.obs.shape[1]) != (len(inputs), len(outputs)):
        raise BadInput(f"{path}: a name stands for several columns. Name each, as in 'q[0]'.")
    starts = np.flatnonzero(rows.acted & ((rows.begins != FOLLOWS) | ~np.roll(rows.acted, 1)))
    records = []
    for start, end in zip(starts, [*starts[1:], len(rows.acted)], strict=True):
        stop = start + int(rows.acted[start:end].sum())
        records.append(
            Record(rows.action[start:stop].astype(float), rows.obs[start:stop].astype(float))
        )
    remarks = [remark for remark in table.remarks if remark[0].isupper() or remark[0].isdigit()]
    shown = np.where(rows.acted[:, None], rows.obs, np.nan)
    return Log(records, starts.tolist(), shown, table.period, remarks)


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

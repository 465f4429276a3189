"""A log as records: stretches of rows without a gap."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from rltrain.config.schema import Data
from rltrain.data.logs.block import FOLLOWS, Block
from rltrain.data.logs.formats import open_log, reading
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

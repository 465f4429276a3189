"""Reads an HDF5 file of flat arrays, as D4RL and d3rlpy write them."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from rltrain.logs.base import AFTER_GAP, NEW_EPISODE, Block, as_float32, rows_per_block, with_last
from rltrain.logs.table import LATE, is_late
from rltrain.policy.observations import Observations
from rltrain.support.errors import BadInput

NEEDED = ("observations", "actions", "rewards", "terminals")
OTHER_ENDS = ("timeouts", "episode_terminals")  # of episodes that may not have terminated
FOLLOWING = "next_observations"
HEAD_ROWS = 20_000  # in which late timeouts are looked for


class FlatArrays:
    def __init__(self, path: Path) -> None:
        self.path, self.remarks = path, list[str]()
        with h5py.File(path, "r") as file:
            shapes = {
                k: v.shape for k, v in file.items() if isinstance(v, h5py.Dataset) and v.shape
            }
            if missing := [name for name in NEEDED if name not in shapes]:
                raise BadInput(f"{path} has no array {missing[0]}. It has: {', '.join(file)}.")
        self.names = [name for name in (*NEEDED, *OTHER_ENDS, FOLLOWING) if name in shapes]
        self.estimated_rows = shapes["actions"][0]
        for name in self.names:
            is_single = (
                name in ("observations", "actions", FOLLOWING) or math.prod(shapes[name][1:]) == 1
            )
            if shapes[name][0] != self.estimated_rows or not is_single:
                raise BadInput(
                    f"{path}: {name} has shape {shapes[name]}, but actions has "
                    f"{shapes['actions']}. Give each array one row for each step."
                )
        self.observations = Observations.flat(shapes["observations"][1:] or (1,))
        self.action_size = math.prod(shapes["actions"][1:])

    def most_rows(self) -> int:
        return self.estimated_rows

    def blocks(self) -> Iterator[Block]:
        size, next_begins = rows_per_block(self.observations.size), NEW_EPISODE
        with h5py.File(self.path, "r", rdcc_nbytes=2**23) as file:
            has_late_timeouts = self._has_late_timeouts(file)
            self.remarks = [LATE] if has_late_timeouts else []
            for start in range(0, self.estimated_rows, size):
                arrays = {name: _rows(file[name], start, size) for name in self.names}
                if has_late_timeouts:
                    later = _rows(file["timeouts"], start + 1, size)
                    arrays["timeouts"][:] = 0
                    arrays["timeouts"][: len(later)] = later
                obs, action, reward, terminals = (arrays[name] for name in NEEDED)
                ends = np.any(
                    [arrays[k] for k in ("terminals", *OTHER_ENDS) if k in arrays], (0, 2)
                )
                breaks = ends * NEW_EPISODE
                if FOLLOWING in arrays:  # a gap follows a row that the next does not continue
                    after = _rows(file["observations"], start + 1, size)
                    is_joined = np.zeros(len(obs), bool)
                    is_joined[: len(after)] = (arrays[FOLLOWING][: len(after)] == after).all(axis=1)
                    breaks[~ends & ~is_joined] = AFTER_GAP
                begins, next_begins = np.append(next_begins, breaks[:-1]), breaks[-1]
                numbers = start + np.arange(len(obs))
                block = Block(
                    obs, action, reward[:, 0], terminals[:, 0] != 0, begins, numbers >= 0, numbers
                )
                if FOLLOWING in arrays:
                    block = with_last(block, arrays[FOLLOWING], breaks > 0)
                yield block

    def _has_late_timeouts(self, file: h5py.File) -> bool:
        if "timeouts" not in self.names:
            return False
        timeouts, obs = (_rows(file[name], 0, HEAD_ROWS) for name in ("timeouts", "observations"))
        return is_late(timeouts[:, 0] != 0, obs)


def _rows(array: Any, start: int, count: int) -> np.ndarray:
    return as_float32(array[start : start + count]).reshape(-1, math.prod(array.shape[1:]))

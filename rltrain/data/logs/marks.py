"""Reads the columns of a table that mark its episodes."""

from collections.abc import Callable

import numpy as np

from rltrain.data.logs import ends
from rltrain.data.logs.cells import Column, flags, labels
from rltrain.data.logs.columns import DONE, RUN, Columns
from rltrain.support.errors import BadInput


class Marks:
    def __init__(
        self, columns: Columns, read: Callable[[int], Column], obs: np.ndarray, is_shuffled: bool
    ) -> None:
        """It adds the columns that it takes to `columns.places`."""
        self.columns, self.read, self.remarks = columns, read, list[str]()
        self.is_known = np.ones(len(obs), bool)
        self.starts = None if is_shuffled else self._starts()  # of the episodes that are labelled
        self.terminated, self.truncated = self._flags("terminated"), self._flags("truncated")
        if not is_shuffled and ends.is_late(self.truncated, obs, self.starts):
            self.truncated = np.append(self.truncated[1:], False)
            self.remarks.append(ends.LATE)
        if not columns.places["terminated"]:
            self._take_done()
        for key, is_set in ("terminated", self.terminated), ("truncated", self.truncated):
            for place in [] if is_shuffled else columns.places[key]:
                ends.refuse_stuck(read(place), is_set, self.starts)

    def is_new(self) -> np.ndarray:
        is_new = ends.after(self.terminated | self.truncated, first=True)
        return is_new if self.starts is None else is_new | self.starts

    def _starts(self) -> np.ndarray | None:
        places = self.columns.places["episode"]
        if not places:  # a column `run` that returns to an earlier value is a switch
            runs = self.columns.unused(RUN)
            places += [p for p in runs if (np.diff(labels(self.read(p))) >= 0).all()][:1]
        if not places:
            return None
        numbers = labels(self.read(places[0]))
        is_known = ~np.isnan(numbers)
        self.is_known &= is_known
        last_known = np.maximum.accumulate(np.where(is_known, np.arange(len(numbers)), 0))
        numbers = np.nan_to_num(numbers[last_known])
        starts = np.diff(numbers, prepend=numbers[0]) != 0
        returns = starts & (numbers <= np.append(-1, np.maximum.accumulate(numbers)[:-1]))
        if returns.mean() > 0.5:
            raise self.read(places[0]).fault(
                int(np.argmax(returns)),
                "as it was further up, so the episodes' rows are mixed. Sort them by episode "
                "and time.",
            )
        return starts

    def _flags(self, key: str) -> np.ndarray:
        if not (places := self.columns.places[key]):
            return np.zeros(len(self.is_known), bool)
        values = ends.checked_flags(self.read(places[0]))
        self.is_known &= np.isfinite(values)
        return values == 1

    def _take_done(self) -> None:
        """A column `done` does not say whether the task ended or time ran out."""
        for place in self.columns.unused(DONE):
            values = flags(column := self.read(place))
            if not np.isin(values[~np.isnan(values)], (0, 1)).all() or not (values == 1).any():
                continue
            done = values == 1
            if self.columns.places["truncated"]:
                self.columns.places["terminated"] = [place]
                self.terminated = self._flags("terminated") & ~self.truncated
            elif ends.is_time_limit(done, self.starts):
                self.columns.places["truncated"] = [place]
                self.truncated = self._flags("truncated")
            else:
                raise BadInput(
                    f"{column.path}: the column {column.name!r} ends episodes, but does not say "
                    f"why. Set data.terminated={column.name} if the task ended there, or "
                    f"data.truncated={column.name} if time ran out."
                )
            return

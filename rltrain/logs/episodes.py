"""Finds a table's episodes from its labels and flags, which are not always set correctly."""

from collections.abc import Callable

import numpy as np

from rltrain.logs.base import after
from rltrain.logs.columns import DONE, RUN, Columns
from rltrain.logs.values import Column, flags, labels
from rltrain.support.errors import BadInput

# An observation jumps, as at a reset, if it changes this many times as much as in the steps
# around. A smaller factor would take noise for a reset, and a larger one would miss resets.
JUMP = 5
# Timeouts count as late if over this share of them fall on a change of the episode's label.
LATE_BY_LABEL = 0.8
# Without labels, this share must fall on a jump. It is lower, as a reset may land close by.
LATE_BY_JUMP = 0.7
LATE = "Each time limit is flagged a row late, so each flag is moved to the row before."


class Episodes:
    """The rows at which a table's episodes begin, terminate and are truncated.

    The columns that it finds by their cells, such as `done`, are added to `columns.places`.
    """

    def __init__(
        self, columns: Columns, read: Callable[[int], Column], obs: np.ndarray, is_shuffled: bool
    ) -> None:
        """`read` gives the column at a place. Shuffled rows have flags, but form no episodes."""
        self.columns = columns
        self.read = read
        self.remarks: list[str] = []
        self.is_known = np.ones(len(obs), bool)  # false where a label or a flag is missing
        self.starts = None if is_shuffled else self._starts()
        self.terminated = self._flags("terminated")
        self.truncated = self._flags("truncated")
        if not is_shuffled and is_late(self.truncated, obs, self.starts):
            self.truncated = np.append(self.truncated[1:], False)
            self.remarks.append(LATE)
        if not columns.places["terminated"]:
            self._take_done()
        if not is_shuffled:
            self._refuse_stuck("terminated", self.terminated)
            self._refuse_stuck("truncated", self.truncated)

    def is_new(self) -> np.ndarray:
        """Returns whether each row begins an episode."""
        return self._begins(self.terminated | self.truncated)

    def _begins(self, done: np.ndarray) -> np.ndarray:
        is_new = after(done, first=True)
        return is_new if self.starts is None else is_new | self.starts

    def _starts(self) -> np.ndarray | None:
        """Returns whether the episode's label changes at each row, or None without labels."""
        places = self.columns.places["episode"]
        if not places:
            # A column `run` that returns to an earlier value is a switch, and labels no episodes.
            runs = self.columns.unused(RUN)
            rising = [place for place in runs if (np.diff(labels(self.read(place))) >= 0).all()]
            places.extend(rising[:1])
        if not places:
            return None
        column = self.read(places[0])
        numbers = labels(column)
        is_known = ~np.isnan(numbers)
        self.is_known &= is_known
        last_known = np.maximum.accumulate(np.where(is_known, np.arange(len(numbers)), 0))
        numbers = np.nan_to_num(numbers[last_known])
        starts = np.diff(numbers, prepend=numbers[0]) != 0
        highest_before = np.append(-1, np.maximum.accumulate(numbers)[:-1])
        returns = starts & (numbers <= highest_before)
        if returns.mean() > 0.5:
            raise column.fault(
                int(np.argmax(returns)),
                "as it was further up, so the episodes' rows are mixed. Sort them by episode "
                "and time.",
            )
        return starts

    def _flags(self, key: str) -> np.ndarray:
        """Returns where the flag `key` is set, which is nowhere if the table lacks its column."""
        places = self.columns.places[key]
        if not places:
            return np.zeros(len(self.is_known), bool)
        column = self.read(places[0])
        values = flags(column)
        is_other = np.isfinite(values) & (values != 0) & (values != 1)
        if is_other.any():
            index = int(np.argmax(is_other))
            raise column.fault(index, "but must be 0, 1, true or false. Correct it.")
        self.is_known &= np.isfinite(values)
        return values == 1

    def _take_done(self) -> None:
        """Works out whether a column such as `done` marks terminations or time limits."""
        place = next(filter(self._holds_flags, self.columns.unused(DONE)), None)
        if place is None:
            return
        column = self.read(place)
        if self.columns.places["truncated"]:
            self.columns.places["terminated"] = [place]
            self.terminated = self._flags("terminated") & ~self.truncated
        elif self._is_time_limit(flags(column) == 1):
            self.columns.places["truncated"] = [place]
            self.truncated = self._flags("truncated")
        else:
            raise BadInput(
                f"{column.path}: the column {column.name!r} ends episodes, but does not say "
                f"why. Set data.terminated={column.name} if the task ended there, or "
                f"data.truncated={column.name} if time ran out."
            )

    def _holds_flags(self, place: int) -> bool:
        """Returns whether a column holds only flags, of which at least one is set."""
        values = flags(self.read(place))
        return bool(np.isin(values[~np.isnan(values)], (0, 1)).all() and (values == 1).any())

    def _is_time_limit(self, done: np.ndarray) -> bool:
        """Returns whether several episodes end with `done`, all after the same number of rows."""
        index = np.arange(len(done))
        first = np.maximum.accumulate(np.where(self._begins(done), index, 0))
        lengths = (index - first)[done]
        return len(lengths) > 1 and bool((lengths == lengths[0]).all())

    def _refuse_stuck(self, key: str, is_set: np.ndarray) -> None:
        """Refuses a flag that stays set, since each of those rows would become an episode."""
        is_again = is_set & after(is_set)
        if self.starts is not None:
            is_again &= ~self.starts
        elif is_set.all() or 3 * is_again.sum() < is_set.sum():
            return  # All episodes, or a few of them, may really have only one step.
        if is_again.any():
            raise self.read(self.columns.places[key][0]).fault(
                int(np.argmax(is_again)),
                "as it is in the row before, so the flag stays set. Set it in an episode's last "
                "row only, and remove the rows after that. If those are episodes of one step, "
                "number the episodes in a column, and name it with data.episode.",
            )


def is_late(timeouts: np.ndarray, obs: np.ndarray, starts: np.ndarray | None = None) -> bool:
    """Returns whether timeouts are flagged on the next episode's first row, a row too late.

    The evidence is `starts`, the rows at which the episode's label changes. Without labels, it is
    the observation, which jumps at a reset.
    """
    rows = np.flatnonzero(timeouts[1:-1]) + 1
    if starts is not None and starts.any():
        return bool(len(rows)) and (starts[rows] & ~starts[rows + 1]).mean() > LATE_BY_LABEL
    if len(rows) < 3:
        return False
    before = np.abs(obs[rows - 1] - obs[np.maximum(rows - 2, 0)])
    into = np.abs(obs[rows] - obs[rows - 1])
    out_of = np.abs(obs[rows + 1] - obs[rows])
    is_jump = into > JUMP * np.maximum(before, out_of)
    # One entry is enough: others, such as a speed, may change as much in a step as at a reset.
    return bool((is_jump.mean(axis=0) > LATE_BY_JUMP).any())

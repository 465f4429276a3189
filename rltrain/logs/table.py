"""Reads a table with named columns as rows in the order of time, with its episodes and gaps.

Reads the columns of a table that mark its episodes.

Checks the flags that end a log's episodes, which are not always set as they should be.
"""

import re
from collections.abc import Callable, Iterator

import numpy as np

from rltrain.config.schema import Data
from rltrain.logs.base import AFTER_GAP, FOLLOWS, NEW_EPISODE, Block, rows_per_block, with_last
from rltrain.logs.columns import COUNTER, DONE, RUN, TIME, VAGUE_TIME, Columns
from rltrain.logs.files import TableFile
from rltrain.logs.measurements import Measurements
from rltrain.logs.time import Candidates, Clock, holds_times
from rltrain.logs.values import Column, flags, labels
from rltrain.policy.observations import Observations
from rltrain.support.errors import BadInput

JUMP = 5  # times the change of an ordinary step
LATE = "Each time limit is flagged a row late, so it is taken for the row before."


def after(is_set: np.ndarray, first: bool = False) -> np.ndarray:
    """For each row, whether the one before it is set."""
    return np.append(first, is_set[:-1])


def checked_flags(column: Column) -> np.ndarray:
    """0, 1, or NaN where the cell does not say."""
    values = flags(column)
    if (is_other := np.isfinite(values) & (values != 0) & (values != 1)).any():
        raise column.fault(int(np.argmax(is_other)), "but must be 0, 1, true or false. Correct it.")
    return values


def is_late(timeouts: np.ndarray, obs: np.ndarray, starts: np.ndarray | None = None) -> bool:
    """Whether the flags are on the first row of the next episode, and not on the last of their own.

    That shows in `starts`, the rows at which the episode's label changes, or else in the
    observation, which jumps at a reset.
    """
    rows = np.flatnonzero(timeouts[1:-1]) + 1
    if starts is not None and starts.any():
        return bool(len(rows)) and (starts[rows] & ~starts[rows + 1]).mean() > 0.8
    if len(rows) < 3:
        return False
    into, out_of = (np.abs(obs[rows + k] - obs[rows + k - 1]) for k in (0, 1))
    before = np.abs(obs[rows - 1] - obs[np.maximum(rows - 2, 0)])
    # One entry is enough: others, such as a speed, may change as much in a step as at a reset.
    is_jump = into > JUMP * np.maximum(before, out_of)
    return bool((is_jump.mean(axis=0) > 0.7).any())


def refuse_stuck(column: Column, is_set: np.ndarray, starts: np.ndarray | None) -> None:
    """A flag that stays set would make an episode of each row. Some episodes are that short."""
    is_again = is_set & after(is_set)
    if starts is not None:
        is_again &= ~starts
    elif is_set.all() or 3 * is_again.sum() < is_set.sum():
        return
    if is_again.any():
        raise column.fault(
            int(np.argmax(is_again)),
            "as it is in the row before, so the flag stays set. Set it in an episode's last row "
            "only, and remove the rows after that. If those are episodes of one step, number the "
            "episodes in a column, and name it with data.episode.",
        )


def is_time_limit(done: np.ndarray, starts: np.ndarray | None) -> bool:
    """Whether several episodes end with `done`, and all after the same number of rows."""
    is_new = after(done, first=True) if starts is None else after(done, first=True) | starts
    index = np.arange(len(done))
    lengths = (index - np.maximum.accumulate(np.where(is_new, index, 0)))[done]
    return len(lengths) > 1 and bool((lengths == lengths[0]).all())


class Marks:
    def __init__(
        self, columns: Columns, read: Callable[[int], Column], obs: np.ndarray, is_shuffled: bool
    ) -> None:
        """It adds the columns that it takes to `columns.places`."""
        self.columns, self.read, self.remarks = columns, read, list[str]()
        self.is_known = np.ones(len(obs), bool)
        self.starts = None if is_shuffled else self._starts()  # of the episodes that are labelled
        self.terminated, self.truncated = self._flags("terminated"), self._flags("truncated")
        if not is_shuffled and is_late(self.truncated, obs, self.starts):
            self.truncated = np.append(self.truncated[1:], False)
            self.remarks.append(LATE)
        if not columns.places["terminated"]:
            self._take_done()
        for key, is_set in ("terminated", self.terminated), ("truncated", self.truncated):
            for place in [] if is_shuffled else columns.places[key]:
                refuse_stuck(read(place), is_set, self.starts)

    def is_new(self) -> np.ndarray:
        is_new = after(self.terminated | self.truncated, first=True)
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
        values = checked_flags(self.read(places[0]))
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
            elif is_time_limit(done, self.starts):
                self.columns.places["truncated"] = [place]
                self.truncated = self._flags("truncated")
            else:
                raise BadInput(
                    f"{column.path}: the column {column.name!r} ends episodes, but does not say "
                    f"why. Set data.terminated={column.name} if the task ended there, or "
                    f"data.truncated={column.name} if time ran out."
                )
            return


TEMPERATURES = ("T", "Ts")  # which may rise as evenly as a clock
FEWEST_ROWS = 200  # in which disorder can be told from chance


class Table:
    """Opening it reads the header. `blocks` reads the rest, and can be called once."""

    def __init__(self, file: TableFile, settings: Data) -> None:
        self.file, self.missing, self.columns = file, settings.missing, Columns(file, settings)
        self.places, self.estimated_rows = self.columns.places, file.most_rows
        self.observations = Observations.flat((len(self.places["observation"]),))
        self.action_size = len(self.places["action"])
        self.remarks: list[str] = []
        self.period: float | None = None  # the usual time between rows, once they have been read
        self.is_backwards, self.span = False, slice(None)  # which rows count, once they are turned

    def most_rows(self) -> int:
        return self.estimated_rows

    def blocks(self) -> Iterator[Block]:
        if not len(self.file.row_numbers()):
            return
        self.is_backwards = self._clock_candidates().run_backwards()
        values = Measurements(self.columns, self._column, self._numbers(), self.missing)
        self.span = values.span
        whole, is_last = self._rows(values)
        self.file.close()
        size = rows_per_block(self.observations.size)
        for start in range(0, len(is_last), size):
            rows = slice(start, start + size)
            if values.following is None:
                yield whole.take(rows)
            else:
                yield with_last(whole.take(rows), values.following[rows], is_last[rows])

    def _numbers(self) -> np.ndarray:
        numbers = self.file.row_numbers()
        return (numbers[::-1] if self.is_backwards else numbers)[self.span]

    def _column(self, place: int) -> Column:
        cells = self.file.column(place)
        cells = (cells[::-1] if self.is_backwards else cells)[self.span]
        return Column(self.file.path, self.file.names[place], self._numbers(), cells)

    def _head(self, place: int) -> Column:
        cells = self.file.head(place)
        return Column(self.file.path, self.file.names[place], np.arange(len(cells)), cells)

    def _rows(self, values: Measurements) -> tuple[Block, np.ndarray]:
        """All of them, and those whose next observation is only in `values.following`."""
        obs, following = values.obs, values.following
        is_joined = _is_joined(obs, following)
        is_shuffled = bool(is_joined.mean() < 0.5)  # so each row stands alone
        marks = Marks(self.columns, self._column, obs, is_shuffled)
        is_new = np.arange(len(obs)) == 0 if is_shuffled else marks.is_new()
        clock = None if is_shuffled else self._clock(is_new)
        if following is None and not clock and not is_new[1:].any():
            self._refuse_disorder(obs)

        is_seen = np.isfinite(obs).all(axis=1) & marks.is_known
        is_gap = np.zeros(len(obs), bool)
        if clock:
            is_seen, is_gap = is_seen & clock.is_known, clock.is_gap
            is_counter = re.fullmatch(f"{COUNTER}s?|sample|index|frame", clock.column.name.lower())
            self.period = None if is_counter else clock.usual
        acted = is_seen & values.is_complete
        is_gap = is_gap | ~is_seen | after(~acted)
        is_unforeseen_gap = after(~is_joined) & ~is_new & ~is_gap
        begins = np.where(is_new, NEW_EPISODE, (is_gap | is_unforeseen_gap) * AFTER_GAP)
        has_next = np.append(begins[1:] == FOLLOWS, False)

        # Columns that were not named are left alone where the rows' order says the same.
        if is_unforeseen_gap.any():
            self.places["next_observation"] = self.columns.successors
        is_last = np.zeros(len(obs), bool)
        if following is not None and self.places["next_observation"]:
            self._refuse_looking_ahead()
            # A column that was made by shifting another runs on over a reset, where it is false.
            is_last = acted & ~has_next & ~is_joined & np.isfinite(following).all(axis=1)

        self.remarks = [*self._uses(values), *self._notes(clock, acted), *marks.remarks]
        reward = values.reward(acted, has_next)
        for array in (obs, values.action):
            array[np.isnan(array)] = 0
        terminated = marks.terminated & acted
        return Block(obs, values.action, reward, terminated, begins, acted, values.numbers), is_last

    def _clock_candidates(self) -> Candidates:
        if self.places["time"] or self.columns.has_no_clock:
            return Candidates(list(map(self._column, self.places["time"])), [], [])
        names, unused = self.file.names, self.columns.unused
        times = [place for place in unused(TIME) if names[place] not in TEMPERATURES]
        times += [p for p in unused() if p not in times and holds_times(self._head(p))]
        vague = [p for p in unused(VAGUE_TIME) if p not in times and self._head(p).is_plain]
        observed = [p for p in self.places["observation"] if names[p].lower().startswith("time")]
        kinds = times, unused(COUNTER), vague + observed
        return Candidates(*(list(map(self._column, places)) for places in kinds))

    def _clock(self, is_new: np.ndarray) -> Clock | None:
        candidates = self._clock_candidates()
        clock = candidates.choose(is_new)
        if self.places["time"] and not clock:
            raise Clock(candidates.times[0], is_new).fault()
        if clock:
            self.places["time"] = [self.file.names.index(clock.column.name)]
        return clock

    def _refuse_disorder(self, obs: np.ndarray) -> None:
        """A plant's next state is like its last one, in some entry at least."""
        rows = obs[:10_000][np.isfinite(obs[:10_000]).all(axis=1)].astype(float)
        if len(rows) < FEWEST_ROWS or not (varies := np.ptp(rows, axis=0) > 0).any():
            return
        rows = rows[:, varies] - rows[:, varies].mean(axis=0)
        likeness = (rows[1:] * rows[:-1]).mean(axis=0) / rows.var(axis=0)
        if np.abs(likeness).max() < 0.2 and not self.columns.has_no_clock:
            raise BadInput(
                f"{self.file.path} has no clock, and its rows look shuffled: none is like the one "
                "before. Sort them by time, or name the columns that hold each row's successor "
                "with data.next_observation. If they are in order, set data.time=none."
            )

    def _refuse_looking_ahead(self) -> None:
        if self.columns.formula and self.columns.formula.looks_ahead:
            names = ", ".join(self.file.names[place] for place in self.columns.successors)
            raise BadInput(
                f"data.reward has next(), but {self.file.path} gives each row's successor in "
                f"columns of its own. Use those in the formula: {names}."
            )

    def _uses(self, values: Measurements) -> Iterator[str]:
        def shown(place: int) -> str:
            name = self.file.names[place]
            return f"{name} ({values.ranges[place]})" if place in values.ranges else name

        for role, places in (self.places | {"not used": self.columns.unused(".+")}).items():
            if places:
                yield f"{role}: {', '.join(map(shown, places))}"
            elif role == "reward" and self.columns.formula:
                yield f"reward: {self.columns.formula.text}"

    def _notes(self, clock: Clock | None, acted: np.ndarray) -> Iterator[str]:
        if self.is_backwards:
            yield "The newest row comes first, so the log is read from its end."
        if not clock and not self.places["next_observation"]:
            yield "There is no clock (data.time), so each row is taken to follow the one before."
        if clock and clock.rows_at_other_rate:
            yield (
                f"{clock.rows_at_other_rate:,} rows were logged at another rate than one every "
                f"{clock.usual:g}, and count as gaps."
            )
        if not acted.all():
            yield (
                f"Rows that lack a value count as gaps: {(~acted).sum():,}, of which the first is "
                f"row {self._numbers()[~acted].min()}."
            )
        if skipped := len(self.file.row_numbers()) - len(acted):
            yield f"Rows at the table's start or end that lack values are skipped: {skipped:,}."


def _is_joined(obs: np.ndarray, following: np.ndarray | None) -> np.ndarray:
    """Whether the next row holds a row's next observation, as far as is known."""
    if following is None:
        return np.ones(len(obs), bool)
    is_same = np.isclose(following[:-1], obs[1:], rtol=1e-5, atol=0) | np.isnan(following[:-1])
    return np.append(is_same.all(axis=1), False)

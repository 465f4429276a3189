"""Reads a table with named columns as rows in the order of time, with its episodes and gaps."""

import re
from collections.abc import Iterator

import numpy as np

from rltrain.config.schema import Data
from rltrain.data.logs.block import (
    AFTER_GAP,
    FOLLOWS,
    NEW_EPISODE,
    Block,
    rows_per_block,
    with_last,
)
from rltrain.data.logs.cells import Column
from rltrain.data.logs.clock import Candidates, Clock
from rltrain.data.logs.columns import COUNTER, TIME, VAGUE_TIME, Columns
from rltrain.data.logs.ends import after
from rltrain.data.logs.files import TableFile
from rltrain.data.logs.marks import Marks
from rltrain.data.logs.measurements import Measurements
from rltrain.data.logs.times import holds_times
from rltrain.spaces.observations import Observations
from rltrain.support.errors import BadInput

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

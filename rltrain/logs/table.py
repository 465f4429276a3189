"""Reads a table with named columns as rows in the order of time, with its episodes and gaps."""

import re
from collections.abc import Callable, Iterator

import numpy as np

from rltrain.config.schema import Data
from rltrain.logs.base import (
    AFTER_GAP,
    FOLLOWS,
    NEW_EPISODE,
    Block,
    after,
    as_float32,
    rows_per_block,
)
from rltrain.logs.columns import COUNTER, TIME, VAGUE_TIME, Columns
from rltrain.logs.episodes import Episodes
from rltrain.logs.files import TableFile
from rltrain.logs.time import Candidates, Clock, holds_times
from rltrain.logs.values import Column, DecimalMarks, readings
from rltrain.policy.observations import Observations
from rltrain.support.errors import BadInput

# These names match the pattern for times, but are temperatures, which may rise as evenly.
TEMPERATURES = ("T", "Ts")
# A clock with such a name counts steps, so it does not tell the time between rows.
COUNTS_STEPS = f"{COUNTER}s?|sample|index|frame"
# Rows look shuffled if no observed column has this correlation with itself one row later.
LEAST_CORRELATION = 0.2
# That test needs this many rows, among which a chance correlation is about 0.07.
FEWEST_ROWS = 200
# The test looks at no more than this many rows, so that it stays quick on a long log.
MOST_ROWS = 10_000


class Table:
    """The reader of a table. Opening it reads the header, and `blocks` can be called once."""

    def __init__(self, file: TableFile, settings: Data) -> None:
        self.file = file
        self.missing = settings.missing
        self.columns = Columns(file, settings)
        self.places = self.columns.places
        self.estimated_rows = file.most_rows
        self.observations = Observations.flat((len(self.places["observation"]),))
        self.action_size = len(self.places["action"])
        # `blocks` sets the remaining attributes.
        self.notes: list[str] = []  # These say what was found in the file.
        self.remarks: list[str] = []  # These also say which column has which role.
        self.period: float | None = None  # the usual time between rows
        self.doubt = ""  # This says why the period's unit is unclear, if it is.
        self.is_backwards = False  # whether the newest row comes first in the file
        self.span = slice(None)  # the rows that count, once they are in the order of time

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
            block = whole.take(rows)
            if values.next_obs is not None:
                block = block.with_last(values.next_obs[rows], is_last[rows])
            yield block

    def _numbers(self) -> np.ndarray:
        """Returns the file's number for each row that counts, in the order of time."""
        numbers = self.file.row_numbers()
        return (numbers[::-1] if self.is_backwards else numbers)[self.span]

    def _column(self, place: int) -> Column:
        """Returns a column's cells in the rows that count, in the order of time."""
        cells = self.file.column(place)
        cells = (cells[::-1] if self.is_backwards else cells)[self.span]
        name = self.file.names[place]
        return Column(path=self.file.path, name=name, rows=self._numbers(), cells=cells)

    def _head(self, place: int) -> Column:
        cells = self.file.head(place)
        name = self.file.names[place]
        return Column(path=self.file.path, name=name, rows=np.arange(len(cells)), cells=cells)

    def _rows(self, values: "Measurements") -> tuple[Block, np.ndarray]:
        """Returns all the rows, and marks those whose next observation no other row holds."""
        obs = values.obs
        next_obs = values.next_obs
        is_joined = _is_joined(obs, next_obs)
        is_shuffled = bool(is_joined.mean() < 0.5)  # Each row is then a transition by itself.
        episodes = Episodes(self.columns, self._column, obs, is_shuffled)
        is_new = np.arange(len(obs)) == 0 if is_shuffled else episodes.is_new()
        clock = None if is_shuffled else self._clock(is_new)
        if next_obs is None and not clock and not is_new[1:].any():
            self._refuse_disorder(obs)

        is_seen = np.isfinite(obs).all(axis=1) & episodes.is_known
        is_gap = np.zeros(len(obs), bool)
        if clock:
            is_seen &= clock.is_known
            is_gap |= clock.is_gap
            if not re.fullmatch(COUNTS_STEPS, clock.column.name.lower()):
                self.period = clock.usual
                self.doubt = clock.doubt
        acted = is_seen & values.is_complete
        is_gap |= ~is_seen | after(~acted)
        is_unforeseen_gap = after(~is_joined) & ~is_new & ~is_gap
        begins = np.select([is_new, is_gap | is_unforeseen_gap], [NEW_EPISODE, AFTER_GAP], FOLLOWS)
        has_next = np.append(begins[1:] == FOLLOWS, False)

        # Columns such as next_y that the user did not name are used only if they reveal a gap.
        if is_unforeseen_gap.any():
            self.places["next_observation"] = self.columns.successors
        is_last = np.zeros(len(obs), bool)
        if next_obs is not None and self.places["next_observation"]:
            self._refuse_looking_ahead()
            # A column that was made by shifting another is wrong at a reset, where it stays joined.
            is_last = acted & ~has_next & ~is_joined & np.isfinite(next_obs).all(axis=1)

        self.notes = [*self._notes(clock, acted), *episodes.remarks]
        self.remarks = [*self._roles(values), *self.notes]
        for array in (obs, values.action):
            array[np.isnan(array)] = 0
        block = Block(
            obs=obs,
            action=values.action,
            reward=values.reward(acted, has_next),
            terminated=episodes.terminated & acted,
            begins=begins,
            acted=acted,
            number=values.numbers,
        )
        return block, is_last

    def _clock_candidates(self) -> Candidates:
        if self.places["time"] or self.columns.has_no_clock:
            named = [self._column(place) for place in self.places["time"]]
            return Candidates(times=named, counters=[], vague=[])
        names = self.file.names
        unused = self.columns.unused
        times = [place for place in unused(TIME) if names[place] not in TEMPERATURES]
        times += [p for p in unused() if p not in times and holds_times(self._head(p))]
        vague = [p for p in unused(VAGUE_TIME) if p not in times and self._head(p).is_plain]
        observed = [p for p in self.places["observation"] if names[p].lower().startswith("time")]
        return Candidates(
            times=[self._column(place) for place in times],
            counters=[self._column(place) for place in unused(COUNTER)],
            vague=[self._column(place) for place in vague + observed],
        )

    def _clock(self, is_new: np.ndarray) -> Clock | None:
        candidates = self._clock_candidates()
        clock = candidates.choose(is_new)
        if self.places["time"] and not clock:
            raise Clock(candidates.times[0], is_new).fault()
        if clock:
            self.places["time"] = [self.file.names.index(clock.column.name)]
        return clock

    def _refuse_disorder(self, obs: np.ndarray) -> None:
        """Refuses shuffled rows. In time's order, some entry is like its value a row before."""
        head = obs[:MOST_ROWS]
        rows = head[np.isfinite(head).all(axis=1)].astype(float)
        if self.columns.has_no_clock or len(rows) < FEWEST_ROWS:
            return
        varies = np.ptp(rows, axis=0) > 0
        rows = rows[:, varies] - rows[:, varies].mean(axis=0)
        correlation = (rows[1:] * rows[:-1]).mean(axis=0) / rows.var(axis=0)
        if varies.any() and np.abs(correlation).max() < LEAST_CORRELATION:
            raise BadInput(
                f"{self.file.path} has no time column, and its rows look shuffled: no row is like "
                "the row before. Sort them by time, or name the columns that hold each row's "
                "successor with data.next_observation. If they are in order, set data.time=none."
            )

    def _refuse_looking_ahead(self) -> None:
        if self.columns.formula and self.columns.formula.looks_ahead:
            names = ", ".join(self.file.names[place] for place in self.columns.successors)
            raise BadInput(
                f"data.reward has next(), but {self.file.path} gives each row's successor in "
                f"columns of its own. Use those columns in the formula: {names}."
            )

    def _roles(self, values: "Measurements") -> Iterator[str]:
        """Yields a line for each role, which names its columns and the range of their values."""

        def shown(place: int) -> str:
            name = self.file.names[place]
            return f"{name} ({values.ranges[place]})" if place in values.ranges else name

        for role, places in (self.places | {"not used": self.columns.unused(".+")}).items():
            if places:
                yield f"{role}: {', '.join(map(shown, places))}"
            elif role == "reward" and self.columns.formula:
                yield f"reward: {self.columns.formula.text}"

    def _notes(self, clock: Clock | None, acted: np.ndarray) -> Iterator[str]:
        """Yields a sentence for each thing about the rows that the user might not expect."""
        if self.is_backwards:
            yield "The newest row comes first, so the log is read from its end."
        if not clock and not self.places["next_observation"]:
            yield (
                "There is no time column (data.time), so each row is taken to follow the one "
                "before."
            )
        if clock and clock.remark and self.period:
            yield clock.remark
        if clock and clock.rows_at_other_rate:
            yield (
                f"{clock.rows_at_other_rate:,} rows were logged at another sample time than "
                f"{clock.usual:g}, and count as gaps."
            )
        if not acted.all():
            yield (
                f"Rows that lack a value count as gaps: {(~acted).sum():,}, of which the first is "
                f"row {self._numbers()[~acted].min()}."
            )
        skipped = len(self.file.row_numbers()) - len(acted)
        if skipped:
            yield f"Rows at the table's start or end that lack values are skipped: {skipped:,}."


class Measurements:
    """A table's observations, actions and rewards, with NaN where a value is missing.

    The arrays cover the rows in `span`, which leaves out any units above them and any footer.
    """

    def __init__(
        self,
        columns: Columns,
        read: Callable[[int], Column],
        numbers: np.ndarray,
        missing: list[float | str],
    ) -> None:
        """`read` gives the column at a place, and `numbers` are the numbers of its rows."""
        self.columns = columns
        self.read = read
        self.missing = missing
        self.marks = DecimalMarks(columns.path, columns.separator)
        self.ranges: dict[int, str] = {}  # the range of each column that was read, as text
        self.counts = np.zeros(len(numbers), np.int32)  # the number of needed values in each row
        obs = self._matrix("observation")
        action = self._matrix("action")
        reward = self._matrix("reward")
        variables = {name: self._needed(place) for name, place in columns.variables.items()}
        successors = [self._values(place) for place in columns.successors]
        self.marks.refuse_doubt()

        needed = obs.shape[1] + action.shape[1] + reward.shape[1] + len(variables)
        is_complete = self.counts == needed
        if not is_complete.any():
            raise self._no_whole_row()
        # The next row may hold the last observation, unless it ends the file and may be cut short.
        end = np.flatnonzero(is_complete)[-1] + 1
        if end < len(numbers) - 1 and np.isfinite(obs[end]).all():
            end += 1
        span = slice(np.argmax(self.counts > 0), end)
        self.span = span
        self.numbers = numbers[span]
        self.is_complete = is_complete[span]
        self.obs = obs[span]
        self.action = action[span]
        self.logged_reward = reward[span]
        self.variables = {name: values[span] for name, values in variables.items()}
        self.next_obs = as_float32(successors).T[span] if successors else None

    def reward(self, acted: np.ndarray, has_next: np.ndarray) -> np.ndarray:
        """Returns the rewards from their column or their formula, and 0 where no action counts."""
        formula = self.columns.formula
        if not formula:
            return np.where(acted, self.logged_reward[:, 0], 0)
        reward = np.where(acted, as_float32(formula.evaluate(self.variables, has_next)), 0)
        is_finite = np.isfinite(reward)
        if not is_finite.all():
            index = np.argmin(is_finite)
            raise BadInput(
                f"{self.columns.path}, row {self.numbers[index]}: data.reward={formula.text} is "
                f"{reward[index]} there. Change the formula so that it is finite in every row."
            )
        return reward

    def _matrix(self, key: str) -> np.ndarray:
        places = self.columns.places[key]
        matrix = np.empty((len(places), len(self.counts)), np.float32)
        for row, place in zip(matrix, places, strict=True):
            row[:] = self._needed(place, allows_outliers=key == "reward")
        return matrix.T

    def _needed(self, place: int, allows_outliers: bool = False) -> np.ndarray:
        """Reads a column that a whole row needs, and counts the rows that have a value in it."""
        values = self._values(place, allows_outliers)
        self.counts += ~np.isnan(values)
        return values

    def _values(self, place: int, allows_outliers: bool = False) -> np.ndarray:
        values = readings(self.read(place), self.missing, self.marks, allows_outliers)
        self.ranges[place] = f"{np.fmin.reduce(values):.4g} to {np.fmax.reduce(values):.4g}"
        return values

    def _no_whole_row(self) -> BadInput:
        """Returns an error that points at the column with the fewest numbers."""
        places = list(self.ranges)
        unread = {p: np.isnan(self._values(p, allows_outliers=True)) for p in places}
        worst = max(places, key=lambda place: unread[place].sum())
        return self.read(worst).fault(
            int(np.argmax(unread[worst])),
            "and no row has a number in every column that is used. Name other columns, or resample "
            "the log so that each row is complete.",
        )


def _is_joined(obs: np.ndarray, next_obs: np.ndarray | None) -> np.ndarray:
    """Returns whether each row's next observation is in the row below, as far as is known."""
    if next_obs is None:
        return np.ones(len(obs), bool)
    is_same = np.isclose(next_obs[:-1], obs[1:], rtol=1e-5, atol=0) | np.isnan(next_obs[:-1])
    return np.append(is_same.all(axis=1), False)

"""Chooses a table's clock, reads its times, and finds the gaps in them.

The usual step is the median time between two rows of an episode. A gap is a step that is not
positive or is over 1.5 times the usual one, or any step in a stretch that has another rate.

Dates and times of day become seconds, and other numbers stay in the plant's unit. A spreadsheet
stores a time as a number of days. Its step gives that away: 2 seconds are 0.0000231 days.
"""

import re
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.ndimage import binary_opening

from rltrain.logs.values import LIKE_THOUSANDS, TRIAL_CELLS, Column, floats, matches
from rltrain.support.errors import BadInput

NO_CLOCK = "none"  # data.time has this value if each row is simply one step.
# A step of over this many times the usual one is a gap. It is halfway to one missing row.
LONGEST_STEP = 1.5
# A stretch has another rate if RUN steps in a row are all longer, or all shorter, than usual by
# the factor OTHER_RATE. Jitter seldom errs to one side for so long.
RUN = 10
OTHER_RATE = 1.15
# The direction of time is taken from this many rows, so that a long clock is parsed only once.
HEAD_ROWS = 1_000
# The formats are tried on this many cells, since there are too many to try on a whole column.
SAMPLE_CELLS = 200
HOUR = 3_600  # seconds
DAY = 24 * HOUR
SERIAL_DATES = (25_569, 73_051)  # A spreadsheet counts these days for the years 1970 and 2100.
# Logs are usually written at one of these periods, in seconds. None is a round number of days.
USUAL_PERIODS = np.array(
    [0.01, 0.02, 0.05, 0.1, 0.2, 0.25, 0.5, 1, 2, 3, 4, 5, 6, 10, 12, 15, 20, 30, 60]
    + [60 * minutes for minutes in (1.5, 2, 3, 4, 5, 6, 10, 15, 20, 30, 60, 120, 240)]
)
PERIOD_TOLERANCE = 0.01  # This allows for jitter, and is too little for 44.1 kHz to pass for 2 s.
# A clock's name may end in its unit, as in time_s or "t [min]", or may say that it holds dates.
NAMES_UNIT = r"(?i)(^|time|^t|[\W_])([mµμun]?s|secs?|seconds|min|minutes|h|hours|d|days)\W*$"
NAMES_DATES = r"(?i)dat(e|um)"

DATES = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y%m%d"),
    *("%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y"),
    *("%d %b %Y", "%d-%b-%Y", "%b %d, %Y"),
)
TIMES = ("%H:%M:%S", "%H:%M", "%I:%M:%S %p", "%I:%M %p", "%H:%M:%S%z")
TIMES_OF_DAY = (*TIMES, "%M:%S")
FORMATS = (
    *(date + between + time for date in DATES for between in (" ", "T", ", ") for time in TIMES),
    *TIMES_OF_DAY,
    *DATES,
)
FRACTION = r"(?P<whole>:\d\d)[.,](?P<digits>\d+)"  # strptime takes no fraction of a second.


class Times(NamedTuple):
    """A column's times, with what the user should know about their unit."""

    values: np.ndarray
    remark: str = ""
    doubt: str = ""  # If the unit could be either of two, this says so, with a remedy.


class Clock:
    """A column that is read as the time of each row, with the gaps that follow from it."""

    def __init__(self, column: Column, is_new: np.ndarray) -> None:
        """`is_new` marks the rows that begin an episode, where the time may start again."""
        self.column = column
        times, self.remark, self.doubt = _times(column)
        self.is_known = np.isfinite(times)
        steps = np.diff(np.where(self.is_known, times, np.nan), prepend=np.nan)
        valid = ~is_new & ~np.isnan(steps)
        steps = steps[valid]
        self.steps = steps
        self.usual = float(np.median(steps)) if len(steps) else np.nan
        is_other_rate = _in_runs(steps > OTHER_RATE * self.usual)
        is_other_rate |= _in_runs((steps > 0) & (steps < self.usual / OTHER_RATE))
        self.rows_at_other_rate = int(is_other_rate.sum())
        is_even = (steps > 0) & (steps <= LONGEST_STEP * self.usual) & ~is_other_rate
        self.is_gap = ~is_new
        self.is_gap[valid] = ~is_even
        is_near = is_even & (steps >= self.usual / LONGEST_STEP)
        self.evenness = float(is_near.mean()) if len(steps) else 1.0  # the share of usual steps

    @property
    def is_readable(self) -> bool:
        return self.is_known.mean() > 0.5

    @property
    def is_even(self) -> bool:
        return self.is_readable and self.evenness > 0.5

    @property
    def is_idle(self) -> bool:
        """An idle column is empty, or has one value for each episode."""
        if self.is_readable:
            return not self.steps.any()
        return self.column.texts().unique().to_pylist() == [""]

    def fault(self) -> BadInput:
        """Returns an error that says why this column cannot be the clock."""
        other = (
            "name another time column with data.time. If each row is one step, set "
            f"data.time={NO_CLOCK}."
        )
        if not self.is_readable:
            return self.column.fault(
                int(np.argmin(self.is_known)),
                f"but must be a number, or a time such as 2026-01-31 12:00:00. "
                f"Correct it, or {other}",
            )
        if (self.steps < 0).mean() > 0.1:
            problem = "goes back and forth. Sort the rows by episode and time"
        elif (self.steps == 0).mean() > 0.2:
            problem = "often stays the same from row to row. Save it with more digits"
        else:
            short, long = np.quantile(self.steps, [0.1, 0.9])
            problem = f"takes steps from {short:g} to {long:g}. Resample the log at one sample time"
        return BadInput(
            f"{self.column.path}: the time column {self.column.name!r} {problem}, or {other}"
        )


class Candidates(NamedTuple):
    """The columns that may be the clock."""

    times: list[Column]  # columns whose names or cells show that they hold times
    counters: list[Column]  # columns that count steps
    vague: list[Column]  # names such as time_exp, which is a clock, and cycle_time, which is not

    def run_backwards(self) -> bool:
        """Returns whether the newest row comes first, by the first candidate that moves."""
        for column in self.times + self.counters:
            head = column.take(np.arange(min(len(column.rows), HEAD_ROWS)))
            steps = np.diff(_times(head).values)
            falling = (steps < 0).sum()
            rising = (steps > 0).sum()
            if falling or rising:
                return bool(falling > 3 * rising)
        return False

    def choose(self, is_new: np.ndarray) -> Clock | None:
        """Returns the best of the even clocks, if any. Refuses to guess where that is unclear."""
        named = [Clock(column, is_new) for column in self.times]
        clocks = [clock for clock in named if clock.is_even]
        counters = (Clock(column, is_new) for column in self.counters)
        counts = [clock for clock in counters if clock.is_even]
        if not clocks:
            doubtful = [clock for clock in named if not clock.is_idle]
            if doubtful:
                raise doubtful[0].fault()
            vague = [Clock(column, is_new) for column in self.vague]
            clocks = [clock for clock in vague if clock.is_even and clock.evenness > 0.9]
            if not clocks and not counts:
                _refuse_vague(vague)
        clocks += counts
        # A counter of rows runs on over a gap, so a clock with gaps is preferred to it.
        with_gaps = [clock for clock in clocks if clock.is_gap.any()]
        for other in with_gaps[1:]:
            _refuse_other_gaps(with_gaps[0], other)
        return next(iter(with_gaps + clocks), None)


def holds_times(column: Column) -> bool:
    """Returns whether the cells themselves are times, whatever the column is called."""
    if not (column.is_text and column.is_plain):
        return pa.types.is_timestamp(column.cells.type) or pa.types.is_time(column.cells.type)
    texts = column.texts()
    return bool(len(texts)) and matches(texts, r"\d:\d\d").mean() > 0.5 and bool(_formats(texts))


def _times(column: Column) -> Times:
    """Returns dates and times of day in seconds, and plain numbers as they are."""
    kind = column.cells.type
    if pa.types.is_date(kind):
        return _times(column._replace(cells=column.cells.cast(pa.timestamp("ms"))))
    if pa.types.is_temporal(kind):
        ticks = column.cells.cast(pa.int32() if kind.bit_width == 32 else pa.int64())
        per_second = {"ms": 1e3, "us": 1e6, "ns": 1e9}.get(getattr(kind, "unit", ""), 1)
        return Times(ticks.cast(pa.float64(), safe=False).to_numpy() / per_second)
    count = len(column.rows)
    sample = column.take(np.arange(0, count, count // SAMPLE_CELLS + 1))
    if not column.is_text or np.isfinite(floats(sample)).mean() > 0.5:
        return _numbers(column)
    texts = column.texts()
    with suppress(pa.ArrowInvalid):  # ISO times are the most common, and a cast reads them quickly.
        texts[:TRIAL_CELLS].cast(pa.timestamp("ns"))
        return _times(column._replace(cells=texts.cast(pa.timestamp("ns"))))
    whole, fraction = _split_off_fractions(texts)
    forms = _formats(sample.texts())
    if not forms:
        return _numbers(column)
    if "%H:%M" in forms and "%M:%S" in forms:
        return _hours_or_minutes(column, whole, fraction)
    readings = [_seconds(whole, form) for form in forms]
    # The dates 01/02 and 02/02 may be a day or a month apart. The reading with the shortest span
    # is safe: it joins two rows at midnight only if the time of day runs on too.
    best = min(readings, key=lambda x: (np.isnan(x).sum(), np.nanmax(x) - np.nanmin(x)))
    return Times(best + fraction)


def _hours_or_minutes(column: Column, whole: pa.ChunkedArray, fraction: np.ndarray) -> Times:
    """Reads times such as 12:30, which may be hours and minutes, or minutes and seconds."""
    hours = _seconds(whole, "%H:%M")
    minutes = _seconds(whole, "%M:%S")
    name = column.name.lower()
    if fraction.any() or np.isnan(hours).sum() > np.isnan(minutes).sum() or "mm:ss" in name:
        return Times(minutes + fraction)
    if "hh:mm" in name or np.nanmax(hours) // DAY > np.nanmin(hours) // DAY:  # It passes midnight.
        return Times(hours)
    doubt = (
        f"{column.path}: the times in {column.name!r} may be hours and minutes, or minutes and "
        "seconds. Put (hh:mm) or (mm:ss) after the column's name."
    )
    return Times(hours, doubt=doubt)


def _numbers(column: Column) -> Times:
    """Returns times that are plain numbers, and refuses those with thousands separators."""
    values = floats(column)
    # The times seem to fall where 998 is followed by 1.000.
    if column.is_text and (np.diff(values) < 0).any():
        texts = column.texts()
        is_grouped = matches(texts, LIKE_THOUSANDS)
        is_whole = is_grouped | ~matches(texts, "[.,]")
        if is_grouped.any() and is_whole.all() and matches(texts, r"^[1-9]\d\d?$").sum() > 1:
            raise column.fault(
                int(np.argmax(is_grouped)),
                "so it is unclear what the decimal mark is. Save the times with no thousands "
                "separators, or all with the same number of decimals.",
            )
    return Times(values) if re.search(NAMES_UNIT, column.name) else _from_days(column, values)


def _from_days(column: Column, values: np.ndarray) -> Times:
    """Turns a spreadsheet's days into seconds, and leaves any other numbers as they are."""
    known = values[np.isfinite(values)]
    steps = np.abs(np.diff(known))
    steps = DAY * steps[steps > 0]
    if not len(steps):
        return Times(values)
    # The median suits a log with gaps, and the mean one whose days were saved with few digits.
    median = np.median(steps)
    estimates = np.array([[median], [steps[steps < 2.5 * median].mean()]])
    periods = USUAL_PERIODS[np.isclose(estimates, USUAL_PERIODS, PERIOD_TOLERANCE).any(axis=0)]
    period = periods.max(initial=0)
    may_be_dates = SERIAL_DATES[0] <= known.min() and known.max() <= SERIAL_DATES[1]
    are_dates = may_be_dates and (period or re.search(NAMES_DATES, column.name))
    # Without a date, only the step tells days from another unit, so only the commonest ones count.
    if are_dates or period in (1, 2, 5, 10, 15, 30, 60):
        seconds = np.round(DAY * values, 3)
        # Five decimals of a day miss a whole second by up to 0.432.
        if period >= 1 and np.nanmax(np.abs(seconds - seconds.round())) < 0.44:
            seconds = seconds.round()
        remark = (
            f"The time column {column.name!r} counts days as a spreadsheet does, and is read in "
            "seconds. If it has another unit, end its name with the unit, as in time_h."
        )
        return Times(seconds, remark)
    if not may_be_dates:
        return Times(values)
    remark = (
        f"The time column {column.name!r} may count days as a spreadsheet does, or another unit. "
        "Its numbers are taken as they are. To convert days to seconds, call the column date."
    )
    return Times(values, remark)


def _formats(texts: pa.ChunkedArray) -> list[str]:
    """Returns the formats that fit most of the cells."""
    whole = _split_off_fractions(texts)[0]
    return [form for form in FORMATS if np.isfinite(_seconds(whole, form)).mean() > 0.5]


def _split_off_fractions(texts: pa.ChunkedArray) -> tuple[pa.ChunkedArray, np.ndarray]:
    """Returns the times in whole seconds, as text, and the fractions of a second, as numbers."""
    digits = pc.struct_field(pc.extract_regex(texts, FRACTION), "digits").fill_null("")
    fraction = pc.binary_join_element_wise("0.", digits, "").cast(pa.float64()).to_numpy()
    return pc.replace_substring_regex(texts, FRACTION, r"\1"), fraction


def _seconds(texts: pa.ChunkedArray, form: str) -> np.ndarray:
    stamps = pc.strptime(texts, form, "s", error_is_null=True)
    seconds = stamps.cast(pa.int64()).cast(pa.float64()).to_numpy().copy()
    if form in TIMES_OF_DAY:  # Time runs on at midnight, or at the full hour.
        is_known = np.isfinite(seconds)
        period = HOUR if form == "%M:%S" else DAY
        seconds[is_known] = np.unwrap(seconds[is_known], period=period)
    return seconds


def _in_runs(is_set: np.ndarray) -> np.ndarray:
    """Keeps only the entries that lie in a run of at least RUN entries that are set."""
    return binary_opening(is_set, np.ones(RUN, bool)) if is_set.any() else is_set


def _refuse_vague(clocks: list[Clock]) -> None:
    """Refuses a column that may be a clock with many gaps, a reversed clock or a countdown."""
    for clock in clocks:
        if len(clock.steps) and (clock.is_even or (clock.steps < 0).mean() > 0.9):
            raise BadInput(
                f"{clock.column.path}: it is unclear whether the column {clock.column.name!r} is "
                f"the time column. If so, name it with data.time. If not, set data.time={NO_CLOCK}."
            )


def _refuse_other_gaps(first: Clock, second: Clock) -> None:
    differs = first.is_gap != second.is_gap
    if differs.any():
        raise BadInput(
            f"{first.column.path}: the columns {first.column.name!r} and {second.column.name!r} "
            "both look like time columns, but only one has a gap at row "
            f"{first.column.rows[np.argmax(differs)]}. Name the right one with data.time."
        )

"""Reads a column of times as numbers: seconds, unless the cells are numbers already."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rltrain.data.logs.cells import LIKE_THOUSANDS, Column, floats, matches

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
FRACTION = r"(?P<whole>:\d\d)[.,](?P<digits>\d+)"  # of a second, which strptime does not take
DAY = 86_400
SAMPLE = 200  # cells


def holds_times(column: Column) -> bool:
    """Whether the cells themselves show that they are times, whatever the column is called."""
    if not (column.is_text and column.is_plain):
        return pa.types.is_timestamp(column.cells.type) or pa.types.is_time(column.cells.type)
    texts = column.texts()
    return bool(len(texts)) and matches(texts, r"\d:\d\d").mean() > 0.5 and bool(_formats(texts))


def times(column: Column) -> np.ndarray:
    if pa.types.is_temporal(kind := column.cells.type):
        ticks = column.cells.cast(pa.int32() if kind.bit_width == 32 else pa.int64())
        per_second = {"ms": 1e3, "us": 1e6, "ns": 1e9}.get(getattr(kind, "unit", ""), 1)
        return ticks.cast(pa.float64(), safe=False).to_numpy() / per_second
    sample = column.take(np.arange(0, len(column.rows), len(column.rows) // SAMPLE + 1))
    if not column.is_text or np.isfinite(floats(sample)).mean() > 0.5:
        return _numbers(column)
    texts = column.texts()
    with suppress(pa.ArrowInvalid):  # ISO times, which are the most common, are read quickly
        texts[:8].cast(pa.timestamp("ns"))
        return times(column._replace(cells=texts.cast(pa.timestamp("ns"))))
    whole, fraction = _split_off_fractions(texts)
    readings = [_seconds(whole, form) for form in _formats(sample.texts())]
    if not readings:
        return _numbers(column)
    # 01/02 and 02/02 may be a day or a month apart. Only the reading that makes them a day apart
    # can join them at midnight, and they are joined only if the time of day runs on too.
    return min(readings, key=lambda x: (np.isnan(x).sum(), np.nanmax(x) - np.nanmin(x))) + fraction


def _numbers(column: Column) -> np.ndarray:
    values = floats(column)
    # Where 998 is followed by 1.000, the times that are read as numbers fall.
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
    return values


def _formats(texts: pa.ChunkedArray) -> list[str]:
    """Those that fit most of the cells."""
    whole = _split_off_fractions(texts)[0]
    return [form for form in FORMATS if np.isfinite(_seconds(whole, form)).mean() > 0.5]


def _split_off_fractions(texts: pa.ChunkedArray) -> tuple[pa.ChunkedArray, np.ndarray]:
    digits = pc.struct_field(pc.extract_regex(texts, FRACTION), "digits").fill_null("")
    fraction = pc.binary_join_element_wise("0.", digits, "").cast(pa.float64()).to_numpy()
    return pc.replace_substring_regex(texts, FRACTION, r"\1"), fraction


def _seconds(texts: pa.ChunkedArray, form: str) -> np.ndarray:
    stamps = pc.strptime(texts, form, "s", error_is_null=True)
    seconds = stamps.cast(pa.int64()).cast(pa.float64()).to_numpy().copy()
    if form in TIMES_OF_DAY:
        is_known = np.isfinite(seconds)
        seconds[is_known] = np.unwrap(seconds[is_known], period=DAY)  # past midnight
    return seconds

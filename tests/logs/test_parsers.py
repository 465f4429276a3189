"""Times, headers and reward formulas are read as an independent reading has them, or refused."""

import csv
import gzip
from dataclasses import fields
from datetime import date, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from rltrain.config.schema import Data
from rltrain.control.sysid import data
from rltrain.logs.open import open_log
from rltrain.support.errors import BadInput

pyarrow = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")
FUZZ = settings(
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
DEFAULTS = {field.name: field.metadata["earlier"] for field in fields(Data)}
ROWS = np.arange(60)
U = (ROWS % 7 - 3) / 4
Y = 2 + ROWS / 8
SERIAL = 46_094.5  # A spreadsheet has this for noon on 13 March 2026.


def write(columns, separator=","):
    with Path("log.csv").open("w", newline="") as file:
        rows = zip(*columns.values(), strict=True)
        csv.writer(file, delimiter=separator).writerows([list(columns), *rows])


def fitted(times, name="time"):
    write({name: times, "u": U, "y": Y})
    return data.read("log.csv", Data(**DEFAULTS), ["u"], ["y"])


def assert_period(log, period):
    assert log.period == pytest.approx(period, rel=1e-3)
    assert [experiment.length for experiment in log.experiments] == [len(ROWS)]


@pytest.mark.parametrize(
    ("name", "start", "step", "digits", "period"),
    [
        ("time", SERIAL, 2 / 86_400, 10, 2),
        ("time", SERIAL, 1 / 86_400, 5, 1),
        ("Timestamp", SERIAL, 1 / 24, 6, 3_600),
        ("time", 0.5, 10 / 86_400, 10, 10),
        ("date", SERIAL, 1, 1, 86_400),
        # These are no days.
        ("time", 43_200, 0.1, 1, 0.1),
        ("time", 0, 1 / 44_100, 12, 1 / 44_100),
        ("time_h", 43_200, 1 / 720, 9, 1 / 720),
    ],
)
def test_a_spreadsheets_days_become_seconds(name, start, step, digits, period):
    assert_period(fitted([f"{start + step * row:.{digits}f}" for row in ROWS], name), period)


def test_numbers_that_may_be_days_are_called_so():
    log = fitted(SERIAL + ROWS)
    assert log.period == 1 and "may count days" in log.remarks[0]


@pytest.mark.parametrize("kind", [pyarrow.date32(), pyarrow.date64()])
def test_parquet_dates_become_seconds(kind):
    days = pyarrow.array([date(2026, 1, 1) + timedelta(int(row)) for row in ROWS], kind)
    parquet.write_table(pyarrow.table({"date": days, "u": U, "y": Y}), "log.parquet")
    assert_period(data.read("log.parquet", Data(**DEFAULTS), ["u"], ["y"]), 86_400)


def test_a_time_with_one_colon_needs_its_unit():
    times = [f"12:{row:02}" for row in ROWS]
    with pytest.raises(BadInput, match="hours and minutes, or minutes and seconds"):
        fitted(times)
    assert_period(fitted(times, "time (hh:mm)"), 60)
    assert_period(fitted(times, "time (mm:ss)"), 1)


DATES = ["%Y-%m-%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%m/%d/%y", "%d-%b-%Y", "%Y%m%d", ""]
TIMES = ["%H:%M:%S", "%H:%M:%S.%f", "%I:%M:%S %p", "%H:%M", "%H:%M:%S+02:00"]


@FUZZ
@given(
    st.datetimes(datetime(2001, 1, 1), datetime(2060, 1, 1)),
    st.sampled_from([1, 2, 7, 60, 90, 600, 3_600]),
    st.sampled_from(DATES),
    st.sampled_from(TIMES),
)
def test_dates_and_times_give_their_period(start, period, date_form, time_form):
    assume(period % 60 == 0 or "%S" in time_form)
    moments = [start + timedelta(seconds=period * int(row)) for row in ROWS]
    try:
        log = fitted([f"{moment:{date_form} {time_form}}".strip() for moment in moments])
    except BadInput as refusal:
        assert "hh:mm" in str(refusal) and (date_form, time_form) == ("", "%H:%M")
        return
    assert_period(log, period)


NAMES = st.text("abKé°µ_ ()[]/%.-,;|1#'", min_size=1, max_size=8).map(str.strip).filter(bool)


@FUZZ
@given(st.lists(NAMES, min_size=3, max_size=3, unique=True), st.sampled_from(",;\t|"))
def test_a_named_column_is_that_column_or_is_refused(names, separator):
    other, u, y = names
    write({other: U + 9, u: U, y: Y, "time": ROWS}, separator)
    try:
        log = data.read("log.csv", Data(**DEFAULTS), [u], [y])
    except BadInput:
        assert not all(name.isalpha() for name in names)
        return
    np.testing.assert_array_equal(log.experiments[0].signals, np.column_stack([U, Y]))


def rewards(formula):
    write({"time": ROWS, "u": U, "y": Y, "y2": -Y, "Set point": Y + 1})
    named = {"path": "log.csv", "observation": "y", "action": "u", "reward": formula}
    (block,) = open_log(Data(**DEFAULTS | named)).blocks()
    return block.reward


def combined(parts):
    """Each part is a formula's text, with its values."""
    operators = {"+": np.add, "-": np.subtract, "*": np.multiply, "<": np.less}
    functions = {"-": np.negative, "abs": np.abs, "tanh": np.tanh}

    def binary(a, sign, b):
        return f"({a[0]} {sign} {b[0]})", 1.0 * operators[sign](a[1], b[1])

    def unary(name, a):
        return f"{name}({a[0]})", functions[name](a[1])

    return st.one_of(
        st.builds(binary, parts, st.sampled_from(list(operators)), parts),
        st.builds(unary, st.sampled_from(list(functions)), parts),
    )


TERMS = [
    ("u", U),
    ("y**2", Y**2),
    ("`Set point`", Y + 1),
    ("next(y)", np.append(Y[1:], Y[-1])),
    ("max(u, .5)", np.maximum(U, 0.5)),
    ("2**-1", np.full(len(ROWS), 0.5)),
]


@FUZZ
@given(st.recursive(st.sampled_from(TERMS), combined, max_leaves=6))
def test_a_formula_gives_its_value(term):
    text, values = term
    np.testing.assert_allclose(rewards(f"+{text}"), values, rtol=1e-5, atol=1e-6)


@FUZZ
@given(st.text("uy2 .,+-*/()<=^|#`!%\N{MINUS SIGN}", min_size=1, max_size=6))
def test_any_text_gives_what_python_gives_or_is_refused(text):
    assume("`" not in text and text.strip())
    try:
        found = rewards(text)
    except BadInput:
        return
    with np.errstate(all="ignore"):
        wanted = eval(text.replace(" ", ""), {"u": U, "y": Y, "y2": -Y})
    np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "text",
    ["|y|", "y^2", "\N{MINUS SIGN}y", "-y#2", "y)", "y" + "+y" * 600, "-" * 9_000 + "y"],
    ids=lambda text: text[:9],
)
def test_a_faulty_formula_is_not_taken_for_a_column(text):
    with pytest.raises(BadInput, match="nor a formula"):
        rewards(text)


def test_a_log_beyond_the_memory_is_refused(monkeypatch):
    write({"time": ROWS, "u": U, "y": Y})
    Path("log.csv.gz").write_bytes(gzip.compress(Path("log.csv").read_bytes()))
    for module, says in (("control.sysid.data", "too many"), ("logs.text", "GiB of text")):
        monkeypatch.setattr(f"rltrain.{module}.free_memory", lambda: 1_000)
        with pytest.raises(BadInput, match=says):
            data.read("log.csv.gz", Data(**DEFAULTS), ["u"], ["y"])

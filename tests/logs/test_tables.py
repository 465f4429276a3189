"""One log of an oven, saved in many ways. Each gives the clean one's rows, or the cause."""

import gzip
from dataclasses import replace
from datetime import datetime, timedelta
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from faulty_envs import Oven
from helpers import settings

from rltrain.logs.logged import Logged
from rltrain.logs.open import open_log
from rltrain.support.errors import BadInput
from rltrain.training.offline_data import spaces_of

pyarrow = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")
OFFLINE = ("algo=td3_bc", "env=none", "env.action_low=0", "env.action_high=100")
NAMED = ("data.observation=[y,sp]", "data.action=u", "hparams.gamma=0.5")
HEADER = ["time", "y", "sp", "u", "reward"]
EPISODES = 8
STEPS = 50


def play():
    """Yields the HEADER's columns and the next y and sp. Only the clock shows the resets."""
    rng = np.random.default_rng(0)
    oven = Oven(spread=15)
    for episode in range(EPISODES):
        obs = oven.reset(seed=episode)[0]
        for step in range(STEPS):
            action = np.clip(obs[1] - 20 + 3 * (obs[1] - obs[0]) + rng.normal(0, 5), 0, 100)
            following, reward, *_ = oven.step([action])
            numbers = *obs, action, reward, *following
            yield [str(1000 * episode + 2 * step), *(f"{x:.4f}" for x in numbers)]
            obs = following


WHOLE = list(play())
CLEAN = [row[:5] for row in WHOLE]
IS_LAST = np.arange(len(CLEAN)) % STEPS == STEPS - 1


def text(header=HEADER, rows=CLEAN, separator=","):
    return "".join(separator.join(row) + "\n" for row in [header, *rows])


def with_cell(value, column=1, row=120):
    rows = [list(cells) for cells in CLEAN]
    rows[row][column] = value
    return text(rows=rows)


def with_column(name, values):
    rows = [[*row[1:], str(int(value))] for row, value in zip(CLEAN, values, strict=True)]
    return text([*HEADER[1:], name], rows)


def dated(form):
    start = datetime(2026, 3, 13, 23)
    return [[(start + timedelta(seconds=int(t))).strftime(form), *rest] for t, *rest in CLEAN]


def read(content, *overrides, name="log.csv", holds_out=False):
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    chosen = settings(*OFFLINE, *NAMED, "data.path=log.csv", *overrides)  # The result is cached.
    log = open_log(replace(chosen.data, path=name))
    spaces = spaces_of(log, chosen.env)
    return Logged(log, name, spaces, chosen, torch.device("cpu"), holds_out)


def rows_of(logged):
    return logged.store.rows[: len(logged.store)].numpy()


@cache
def expected():
    """Returns a transition for each row of the log, even for those that end an episode."""
    _, y, sp, u, reward, next_y, next_sp = np.array(WHOLE, float).T
    return np.column_stack([y, sp, u / 50 - 1, reward, next_y, next_sp, np.full(len(y), 0.5)])


def assert_clean(logged, lacks=()):
    kept = ~IS_LAST & ~np.isin(np.arange(len(CLEAN)), lacks)
    np.testing.assert_allclose(rows_of(logged), expected()[kept], atol=2e-4)


ISO = "%Y-%m-%d %H:%M:%S"
SAME = {
    "clean": text(),
    "datetime": text(["DateTime", *HEADER[1:]], dated(ISO)),
    "German time": text(["Zeit", *HEADER[1:]], dated("%d.%m.%Y %H:%M:%S")),
    "time of day": text(["Stamp", *HEADER[1:]], dated("%H:%M:%S")),
    "newest first": text(["DateTime", *HEADER[1:]], dated(ISO)[::-1]),
    "counter first": text(["step", *HEADER], [[str(i), *row] for i, row in enumerate(CLEAN)]),
    **{name: text([name, *HEADER[1:]]) for name in ("time_us", "Time (min)", "tout")},
    "units": text(rows=[["s", "degC", "degC", "%", "-"], *CLEAN]),
    "footer": text() + "End of export\n",
    "cut short": text() + "40002,61.",
    "spaces": text(separator="  "),
    "done": with_column("done", IS_LAST),
    "timeouts a row late": with_column("timeouts", [False, *IS_LAST[:-1]]),
    "a character across a block's edge": "x" * (2**18 - 1) + "°\n" + text(),
}


@pytest.mark.parametrize("way", SAME)
def test_each_way_of_saving_gives_the_clean_logs_transitions(way):
    assert_clean(read(SAME[way]))


def test_encodings():
    for encoding in ("utf-8", "utf-16", "cp1252"):
        content = text(["time", "Temp °C", *HEADER[2:]]).encode(encoding)
        assert_clean(read(content, "data.observation=['Temp °C',sp]"))
    content = text(["time", "温度", *HEADER[2:]]).encode("shift_jis")
    assert_clean(read(content, "data.observation=['温度',sp]", "data.encoding=shift_jis"))


def test_other_kinds_of_file():
    assert_clean(read(gzip.compress(text().encode()), name="log.csv.gz"))
    labview = "LabVIEW Measurement\t\nSeparator\tTab\n***End_of_Header***\t\n\n"
    assert_clean(read(labview + text(["X_Value", *HEADER[1:]], separator="\t"), name="log.lvm"))

    numbers = np.array(CLEAN, float)
    columns = {"t": numbers[:, 0], "q": list(numbers[:, 1:3]), "u": numbers[:, 3]}
    parquet.write_table(pyarrow.table(columns | {"reward": numbers[:, 4]}), "log.parquet")
    assert_clean(read(None, "data.observation=q", name="log.parquet"))

    book = pytest.importorskip("openpyxl").Workbook()
    for row in (["Oven 3"], [], HEADER, *numbers.tolist()):
        book.active.append(row)
    book.save("log.xlsx")
    assert_clean(read(None, name="log.xlsx"))


@pytest.mark.parametrize("suffix", [".mat", ".mf4", ".tdms"])
def test_a_format_that_is_not_read_says_what_to_save_it_as(suffix):
    with pytest.raises(BadInput, match="Save it as CSV or Parquet"):
        read(b"\0", name=f"log{suffix}")


@pytest.mark.parametrize("cell", ["Bad", "", "#N/A", "nan", "-9999", "9.9E37"])
def test_a_missing_reading_is_a_gap_that_is_counted(cell):
    logged = read(with_cell(cell), "data.missing=[-9999,9.9e37]")
    assert_clean(logged, lacks=(119, 120))
    assert f"{EPISODES} gaps" in logged.lines[0] and "row 122" in "".join(logged.lines)


def test_rows_at_another_rate_are_gaps():
    assert_clean(read(text(rows=CLEAN[:150:3] + CLEAN[150:])), lacks=range(150))


def test_shuffled_rows_take_their_successors_from_their_columns():
    order = np.random.default_rng(0).permutation(len(WHOLE))
    logged = read(text([*HEADER[1:], "next_y", "next_sp"], [WHOLE[i][1:] for i in order]))
    np.testing.assert_allclose(rows_of(logged), expected()[order], atol=2e-4)


def test_a_formula_stands_in_for_a_reward():
    content = text(HEADER[:4], [row[:4] for row in CLEAN])
    assert_clean(read(content, "data.reward='-abs(sp - next(y))'"))
    for formula in ("__import__(1)", "y.real", "(lambda: 1)()"):
        with pytest.raises(BadInput, match="nor a formula"):
            read(content, f"data.reward='{formula}'")


def test_one_long_record_is_held_out_by_time():
    logged = read(text(rows=[[str(i), *row[1:]] for i, row in enumerate(CLEAN)]), holds_out=True)
    held = logged.held_out.columns().obs[:, 0]
    np.testing.assert_allclose(held, expected()[-40:-1, 0], atol=1e-4)


NOTES = [[*row, '"valve stuck' if i == 10 else "ok"] for i, row in enumerate(CLEAN)]
SHARES = [[*row[:3], f"{float(row[3]) / 100:.4f}", row[4]] for row in CLEAN]
SHUFFLED = [CLEAN[i][1:] for i in np.random.default_rng(0).permutation(len(CLEAN))]
REFUSED = {
    "sentinel": (with_cell("-9999"), r"row 122.*data\.missing=\[-9999\]"),
    "overrange": (with_cell("9.9E37"), r"row 122.*data\.missing"),
    "lone quote": (text([*HEADER, "note"], NOTES), "line 12"),
    "shares": (text(rows=SHARES), "but its bounds are 0 to 100"),
    "shuffled": (text(HEADER[1:], SHUFFLED), "look shuffled"),
    "no reward": (text(HEADER[:4], [row[:4] for row in CLEAN]), "or to a formula"),
    "stuck flag": (with_column("terminated", np.arange(len(CLEAN)) % STEPS > 30), "stays set"),
    "done, but why": (with_column("done", np.isin(range(len(CLEAN)), [7, 99])), "data.terminated"),
}


@pytest.mark.parametrize("way", REFUSED)
def test_what_is_ambiguous_is_refused_with_its_cause(way):
    content, cause = REFUSED[way]
    with pytest.raises(BadInput, match=cause):
        read(content)


def test_two_keys_may_not_name_one_column():
    with pytest.raises(BadInput, match="named twice"):
        read(text(), "data.reward=u")

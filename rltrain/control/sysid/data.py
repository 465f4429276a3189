"""Reads a log as experiments, and refuses a log that holds too little to identify a plant.

An experiment is a stretch of rows without a gap. A log is refused if it is short, if a signal
never moves, if two inputs always move together, or if an input is nothing but feedback from the
outputs. In the last case the data would describe the controller as well as the plant.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rltrain.config.schema import Data
from rltrain.logs.base import AFTER_GAP, FOLLOWS, Block
from rltrain.logs.open import open_log, reading
from rltrain.logs.values import Column, floats
from rltrain.support.errors import BadInput
from rltrain.support.memory import free_memory

FEWEST_ROWS = 200  # A quarter is held out, and fewer than 50 rows could not judge a model.
SHORTEST_EXPERIMENT = 20  # A shorter experiment shows little but its own initial state.
COLLINEAR = 0.995  # Two inputs with a higher correlation cannot be told apart.
FEEDBACK_LAGS = 4  # A controller is taken to act on this many of the latest outputs.
BYTES_PER_VALUE = 64  # Reading keeps several copies of each value, and of its row's time and flags.
MOST_COLUMNS = 100  # Setpoints are looked for among this many of the columns that were not named.
STILL = 0.1  # An input stands still if it stays within this share of its range.
MANY = 4  # With this many experiments, whole ones can be held out.
BASELINE = 5  # Fewer rows than this cannot show that a plant is at rest.
FLAT = 0.02  # An output is flat if it stays within this share of its range.
HOW_TO_LOG = (
    "Log the plant again while you step each input in turn, or its loop's setpoint, up and down "
    "five times or more, by far more than the noise, and let it nearly settle each time."
)


class Experiment(NamedTuple):
    """The inputs and outputs of a stretch without a gap, as [row, signal]."""

    u: np.ndarray
    y: np.ndarray
    first: int = 0  # The rows before this one only supply the inputs' past.

    @property
    def length(self) -> int:
        return len(self.y) - self.first

    @property
    def signals(self) -> np.ndarray:
        return np.hstack([self.u, self.y])

    def between(self, start: int, stop: int) -> "Experiment":
        end = self.first + stop
        return Experiment(self.u[:end], self.y[:end], first=self.first + start)

    def standardised(self, centre: np.ndarray, scale: np.ndarray) -> "Experiment":
        u, y = np.split((self.signals - centre) / scale, [self.u.shape[1]], axis=1)
        return Experiment(u, y, self.first)

    def from_idle(self) -> "Experiment":
        """Returns a standardised experiment whose inputs were at their mean until it began."""
        u = np.vstack([0 * self.u[0], self.u[self.first :]])
        y = np.vstack([0 * self.y[0], self.y[self.first :]])
        return Experiment(u, y, first=1)


class PlantLog(NamedTuple):
    """One log, cut into experiments."""

    experiments: list[Experiment]
    first_rows: list[int]  # Each experiment begins at this row of the log.
    outputs: np.ndarray  # These cover every row of the log, with NaN in the gaps.
    period: float | None  # This is the time between rows, if the log has a clock.
    remarks: list[str]
    setpoints: dict[str, np.ndarray]  # These other columns stay near an output, in every row.

    def stride(self, dt: float) -> int:
        """Returns the number of rows in one sample. Without a clock, `dt` is a row's time."""
        stride = max(round(dt / (self.period or dt)), 1)
        if stride > len(self.outputs):
            raise BadInput(f"dt={dt:g} is longer than the whole log. Give one in the clock's unit.")
        if self.period and not math.isclose(stride * self.period, dt, rel_tol=0.05):
            raise BadInput(
                f"dt={dt:g} is not a multiple of the log's step, {self.period:g}. Give one in the "
                "clock's unit, or add data.time=none to take each row as one dt."
            )
        return stride

    def resampled(self, dt: float) -> list[Experiment]:
        """Returns a row for each `dt`, with the inputs' means and the outputs at its start.

        The log's first row goes before them as their past, since a mean could hide a step there.
        """
        stride = self.stride(dt)
        resampled = []
        for u, y, _ in self.experiments:
            starts = np.arange(0, len(u), stride)
            counts = np.diff(starts, append=len(u))[:, None]
            means = np.add.reduceat(u, starts) / counts
            resampled.append(Experiment(np.vstack([u[0], means]), y[[0, *starts]], first=1))
        return resampled


def read(path: str, data: Data, inputs: Sequence[Any], outputs: Sequence[Any]) -> PlantLog:
    """Reads the named columns of a log, with the reader that offline RL uses."""
    # That reader wants a reward, for which any column will do.
    columns: Any = {"observation": list(outputs), "action": list(inputs), "reward": outputs[0]}
    data = replace(data, path=path, **columns)
    try:
        table: Any = open_log(data)
        if table.estimated_rows * (len(inputs) + len(outputs)) * BYTES_PER_VALUE > free_memory():
            raise BadInput(
                f"{path} has {table.estimated_rows:,} rows, too many for the free memory. Use a "
                "part of it."
            )
        with reading(path):
            blocks = list(table.blocks())
    except BadInput as error:
        text = str(error).replace("data.observation", "outputs").replace("data.action", "inputs")
        raise BadInput(text.replace("data.path: ", "")) from None
    if not blocks:
        raise BadInput(f"{path} has no rows. Check the file.")
    if table.doubt:
        raise BadInput(table.doubt)
    rows = reduce(Block.then, blocks)
    if rows.action.shape[1] != len(inputs) or rows.obs.shape[1] != len(outputs):
        raise BadInput(f"{path}: a name stands for several columns. Name each, as in 'q[0]'.")
    starts = _starts(rows)
    experiments = []
    for start, end in zip(starts, [*starts[1:], len(rows.acted)], strict=True):
        kept = slice(start, start + int(rows.acted[start:end].sum()))
        u = rows.action[kept].astype(float)
        y = rows.obs[kept].astype(float)
        experiments.append(Experiment(u, y))
    return PlantLog(
        experiments=experiments,
        first_rows=starts.tolist(),
        outputs=np.where(rows.acted[:, None], rows.obs, np.nan),
        period=table.period,
        remarks=table.notes,
        setpoints=_setpoints(open_log(data), rows),
    )


def is_step_test(experiments: Sequence[Experiment]) -> bool:
    """Tells whether the log has few experiments, in each of which the inputs move only briefly."""
    spans = [(moving_rows(e), e.length) for e in experiments]
    return len(spans) < MANY and all(len(rows) < length / 4 for rows, length in spans)


def moving_rows(experiment: Experiment) -> range:
    """Returns the rows between the inputs' leaving their first values and reaching their last."""
    u = experiment.u
    band = STILL * np.ptp(u, axis=0)
    has_left = (np.abs(u - u[0]) > band).any(axis=1)
    is_on_the_way = (np.abs(u - u[-1]) > band).any(axis=1)
    return range(np.argmax(has_left), max(np.flatnonzero(is_on_the_way), default=0))


def begins_still(experiments: Sequence[Experiment], output: int) -> bool:
    """Tells whether each experiment begins with steady inputs, and the output flat until then."""
    for u, y, _ in experiments:
        first_move = int(np.argmax((u != u[0]).any(axis=1)))
        if first_move < BASELINE or np.ptp(y[:first_move, output]) > FLAT * np.ptp(y[:, output]):
            return False
    return True


def check_excitation(
    experiments: Sequence[Experiment], inputs: Sequence[str], outputs: Sequence[str]
) -> None:
    """Refuses experiments from which no model can be identified, and says how to log again."""
    rows = sum(experiment.length for experiment in experiments)
    if rows < FEWEST_ROWS:
        raise BadInput(
            f"The log has {rows} rows in stretches of {SHORTEST_EXPERIMENT} or more without a gap, "
            f"and a fit needs {FEWEST_ROWS}. {HOW_TO_LOG}"
        )
    signals = np.concatenate([experiment.signals for experiment in experiments])
    for name, values in zip([*inputs, *outputs], signals.T, strict=True):
        if np.ptp(values) <= 1e-6 * np.abs(values).max():
            raise BadInput(f"{name} never moved: it is {values[0]:g} throughout. {HOW_TO_LOG}")
    for a, b in combinations(range(len(inputs)), 2):
        if abs(np.corrcoef(signals[:, a], signals[:, b])[0, 1]) > COLLINEAR:
            raise BadInput(
                f"{inputs[a]} and {inputs[b]} always moved together, so their effects cannot be "
                f"told apart. {HOW_TO_LOG}"
            )
    if _begins_with_a_transient(experiments):
        return
    for place, name in enumerate(inputs):
        if _is_pure_feedback(experiments, place):
            raise BadInput(
                f"{name} moved only in response to the outputs, as in a loop with a constant "
                f"setpoint. A fit would find the controller, not the plant. {HOW_TO_LOG}"
            )


def _starts(rows: Block) -> np.ndarray:
    """Returns the rows at which experiments begin.

    A logger may write the moment of a step twice, with the old input and with the new, and the
    repeated time looks like a gap. The few rows before it are kept, if the outputs carry on.
    """
    follows_a_break = (rows.begins != FOLLOWS) | ~np.roll(rows.acted, 1)
    starts = np.flatnonzero(rows.acted & follows_a_break)
    if len(starts) > 1 and starts[1] < SHORTEST_EXPERIMENT and rows.begins[starts[1]] == AFTER_GAP:
        around = slice(starts[1] - 1, starts[1] + 1)
        is_step = np.ptp(rows.action[around], axis=0).any() and rows.acted[: starts[1]].all()
        if is_step and (np.ptp(rows.obs[around], axis=0) < STILL * np.ptp(rows.obs, axis=0)).all():
            return np.delete(starts, 1)
    return starts


def _setpoints(table: Any, rows: Block) -> dict[str, np.ndarray]:
    """Returns the unnamed columns that an output follows, more closely than it spreads."""
    file = table.file
    numbers = file.row_numbers()
    places = np.searchsorted(numbers, rows.number)
    y = rows.obs[rows.acted]
    found = {}
    for place in table.columns.unused(".+")[:MOST_COLUMNS]:
        head = file.head(place)
        # A column that fails to be read is merely no setpoint, since nobody asked for it.
        with suppress(BadInput), reading(file.path), np.errstate(all="ignore"):
            if Column(file.path, "", np.arange(len(head)), head).is_plain and len(head):
                values = floats(Column(file.path, "", numbers, file.column(place)))[places]
                if (np.abs(values[rows.acted, None] - y).mean(axis=0) < y.std(axis=0)).any():
                    found[file.names[place]] = values.astype(float)
    file.close()
    return found


def _begins_with_a_transient(experiments: Sequence[Experiment]) -> bool:
    """Tells whether an output travels far before it settles, which excites even a closed loop."""
    whole = np.concatenate([e.y - e.y[-1] for e in experiments])
    second_half = np.concatenate([e.y[e.length // 2 :] - e.y[-1] for e in experiments])
    return bool((np.ptp(whole, axis=0) > 5 * np.ptp(second_half, axis=0)).any())


def _is_pure_feedback(experiments: Sequence[Experiment], place: int) -> bool:
    """Tells whether the outputs explain all of an input that the input's own past does not.

    The input is regressed on its own past, first alone and then with the latest outputs. A step of
    the setpoint would show as an outlier among the residuals of the second regression.
    """
    span = 3 * FEEDBACK_LAGS
    u = np.concatenate([sliding_window_view(e.u[:, place], span) for e in experiments])
    y = np.concatenate([sliding_window_view(e.y, span, axis=0) for e in experiments])
    now = u[:, -1]
    past = np.column_stack([u[:, :-1], np.ones(len(u))])
    latest_outputs = y[..., -FEEDBACK_LAGS:].reshape(len(u), -1)
    alone = _residuals(now, past)
    with_outputs = _residuals(now, np.hstack([past, latest_outputs]))
    is_predictable = alone.std() < 1e-3 * now.std()  # A sum of sines is, and it does excite.
    has_outliers = np.abs(with_outputs).max() > max(8 * with_outputs.std(), 0.01 * alone.std())
    return with_outputs.std() < 0.3 * alone.std() and not (is_predictable or has_outliers)


def _residuals(values: np.ndarray, regressors: np.ndarray) -> np.ndarray:
    return values - regressors @ np.linalg.lstsq(regressors, values)[0]

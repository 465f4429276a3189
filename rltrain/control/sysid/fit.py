"""A model's folder: the model, a task file to start from, the test's table, and a page.

A model's outputs against the measured ones, and its step responses.

From records in the plant's units to a model, and to how well that simulates other data.
"""

import base64
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from rltrain.config import yaml_files
from rltrain.control.models.fitted import Fit
from rltrain.control.sysid import data
from rltrain.control.sysid.data import EXPERIMENT, SHORTEST_RECORD, Log, Record
from rltrain.control.sysid.search import SEEN, Choice, Search, simulated, unseen
from rltrain.control.sysid.simulation import Fitted, Simulation, Windows
from rltrain.control.task import MODEL_FILE
from rltrain.support import files
from rltrain.support.errors import BadInput
from rltrain.support.files import check_writable, make_folder, write_text
from rltrain.support.pages import COLOURS, page, rendered, styled
from rltrain.support.terminal import number, write_csv

MOST_ROWS = 100_000  # the latest are fitted
STATES = 64  # that are kept, for episodes to start from
POOR = 0.5  # of an output's spread


class Comparison(NamedTuple):
    """Measured and simulated outputs as [row, output], in the plant's units."""

    measured: np.ndarray
    simulated: np.ndarray
    is_free: np.ndarray  # for each row, whether the model ran without seeing it

    @property
    def errors(self) -> np.ndarray:
        return np.sqrt(np.mean((self.simulated - self.measured)[self.is_free] ** 2, axis=0))


class Identified(NamedTuple):
    fit: Fit
    members: list[Fitted]
    held_out: Comparison  # by models that were fitted without those rows
    typical_length: int  # of a record
    starts_idle: bool

    def test(self, log: Log) -> Comparison:
        """Each record runs free after its first rows. The result has the rows of the log."""
        fit, stride = self.fit, log.stride(self.fit.dt)
        centre, scale = fit.centre[len(fit.inputs) :], fit.scale[len(fit.inputs) :]
        found, is_free = np.full(log.outputs.shape, np.nan), np.zeros(len(log.outputs), bool)
        for record, sampled, place in zip(
            log.records, log.sampled(fit.dt), log.places, strict=True
        ):
            sampled = _standardised(sampled, fit.centre, fit.scale)
            windows = Windows.of(
                [sampled.from_idle() if self.starts_idle else sampled], len(sampled.y)
            )
            y = centre + scale * simulated(self.members, windows, max(SEEN // stride, 1))[0]
            rows = np.arange(record.length)
            columns = [np.interp(rows, rows[::stride], column) for column in y.T]
            found[place + rows], is_free[place + rows] = np.transpose(columns), rows >= SEEN
        if not is_free.any():
            raise BadInput(f"The test log needs over {SEEN} rows without a gap. Give a longer one.")
        return Comparison(log.outputs, found, is_free)


def identify(
    records: Sequence[Record],
    dt: float,
    inputs: list[str],
    outputs: list[str],
    seed: int,
    say: Callable[[str], None],
) -> Identified:
    records = _latest([record for record in records if record.length >= SHORTEST_RECORD], say)
    data.check(records, inputs, outputs)
    signals = np.concatenate([np.hstack(record[:2]) for record in records])
    centre, scale = signals.mean(axis=0), signals.std(axis=0)
    search = Search([_standardised(record, centre, scale) for record in records], seed, say)
    with np.errstate(all="ignore"):
        choice = search.choose()
        held_out = _held_out(search, choice, outputs)
        members = search.finish(choice)
    best, split = members[0], len(inputs)
    windows = Windows.of(search.records, choice.window)
    # A second difference leaves the sensor's noise, and little of the model's own error.
    jitter = np.diff(Simulation(best.model, best.own, windows).errors, 2, axis=1)
    noise = jitter[windows.weights[:, 2:] > 0].std(axis=0) / np.sqrt(6) * scale[split:]
    loads = best.own[:, best.model.order :].std(axis=0) if best.has_loads else 0
    rows = np.linspace(0, len(best.states) - 1, STATES).astype(int)
    rows = np.random.default_rng(0).permutation(rows)
    fit = Fit(
        ensemble=[member.model for member in members],
        states=np.array([member.states[rows] for member in members]),
        dt=dt,
        inputs=inputs,
        outputs=outputs,
        centre=centre,
        scale=scale,
        lowest=signals.min(axis=0),
        highest=signals.max(axis=0),
        noise=noise,
        loads=loads * scale[:split],
    )
    measured, found = (centre[split:] + scale[split:] * y for y in held_out[:2])
    return Identified(
        fit,
        members,
        Comparison(measured, found, held_out.is_free),
        search.whole,
        search.starts_idle,
    )


def _standardised(record: Record, centre: np.ndarray, scale: np.ndarray) -> Record:
    u, y = np.split((np.hstack(record[:2]) - centre) / scale, [record.u.shape[1]], axis=1)
    return Record(u, y)


def _latest(records: list[Record], say: Callable[[str], None]) -> list[Record]:
    kept, room = [], MOST_ROWS
    for u, y, _ in reversed(records):
        if room >= SHORTEST_RECORD:
            kept.append(Record(u[-room:], y[-room:]))
        room -= len(y)
    if room < 0:
        say(f"Only the last {MOST_ROWS:,} samples are fitted. A larger dt= would cover more.")
    return kept[::-1]


def _held_out(search: Search, choice: Choice, outputs: list[str]) -> Comparison:
    """In standardised units. It raises if the model foresees too little."""
    windows = Windows.of(search.held_out, search.horizon)
    (seen, is_free), is_row = unseen(windows), windows.weights > 0
    found = simulated(choice.members, windows, seen)
    comparison = Comparison(windows.y[is_row], found[is_row], is_free[is_row])
    standing = windows.y[:, seen - 1 : seen].repeat(is_row.shape[1], axis=1)
    idle = comparison._replace(simulated=standing[is_row]).errors  # if nothing were to change
    for name, error, guess in zip(outputs, comparison.errors, idle, strict=True):
        if not error < POOR or (guess > 0.15 and error > 0.7 * guess):
            raise BadInput(
                f"No model was found that foresees {name}. On held-out data the best is off by "
                f"{error:.0%} of its spread, and taking it to stand still is off by {guess:.0%}. "
                f"Check that the inputs are those that move it, and that the plant is stable or "
                f"integrating. {EXPERIMENT}"
            )
    return comparison


STEP, DPI = 0.5, 130  # the former in an input's spreads
SHORTEST, LONGEST = 150, 600  # samples of a step response, which is also a task's duration


def step_responses(fit: Fit, record_length: int) -> np.ndarray:
    """For each unit of an input, from the log's mean, as [member, sample, output, input]."""
    inputs, outputs = len(fit.inputs), len(fit.outputs)
    levels = np.eye(inputs + 1, inputs, -1) * STEP  # the first run has no step
    steps = (np.vstack([0 * level, np.tile(level, (LONGEST, 1))]) for level in levels)
    windows = Windows.of([Record(u, np.zeros((len(u), outputs)), 1) for u in steps], LONGEST)
    found = []
    for member, states in zip(fit.ensemble, fit.states, strict=True):
        runs = Simulation(member, np.tile(states.mean(axis=0), (inputs + 1, 1)), windows).outputs
        found.append(np.moveaxis(runs[1:] - runs[0], 0, -1))
    curves = np.array(found) / STEP * fit.scale[inputs:, None] / fit.scale[:inputs]
    # A plant that integrates never settles, but its rate does.
    bends = np.abs(np.diff(curves[0], 2, axis=0)).cumsum(axis=0)
    settled = int(np.argmax(bends >= 0.95 * bends[-1], axis=0).max())
    return curves[:, : np.clip(min(2 * settled, record_length), SHORTEST, LONGEST)]


def draw_responses(fit: Fit, curves: np.ndarray) -> bytes:
    with styled():
        figure = Figure(figsize=(10, 0.8 + 2 * len(fit.outputs)), layout="constrained")
        panels = figure.subplots(len(fit.outputs), len(fit.inputs), sharex=True, squeeze=False)
        times = fit.dt * np.arange(curves.shape[1])
        for (i, j), axes in np.ndenumerate(panels):
            axes.plot(times, curves[1:, :, i, j].T, color=COLOURS[0], linewidth=0.6, alpha=0.5)
            axes.plot(times, curves[0, :, i, j], color=COLOURS[0], linewidth=1.8)
            axes.set_title(f"{fit.outputs[i]} per unit of {fit.inputs[j]}", loc="left", fontsize=10)
        figure.supxlabel("Time", fontsize=10)
        return rendered(figure, "png", DPI)


def comparison(fit: Fit, shown: Comparison) -> bytes:
    with styled():
        figure = Figure(figsize=(10, 0.8 + 2 * len(fit.outputs)), layout="constrained")
        panels = figure.subplots(len(fit.outputs), sharex=True, squeeze=False)[:, 0]
        for i, axes in enumerate(panels):
            axes.plot(shown.measured[:, i], color=COLOURS[7], linewidth=1.5, label="measured")
            axes.plot(shown.simulated[:, i], color=COLOURS[0], linewidth=1, label="simulated")
            axes.set_title(fit.outputs[i], loc="left", fontsize=10)
        panels[-1].set_xlabel("Row")
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper right", ncols=2)
        return rendered(figure, "png", DPI)


TASK, TABLE, PAGE = "task.yaml", "test.csv", "fit.html"
FILES = (MODEL_FILE, TASK, TABLE, PAGE)
ADVICE = """\
# A task to start from. The inputs' bounds are the widest that the log shows, and the setpoints lie
# within what it covers. Put in the real bounds, and add each input's rate and safe value.
"""


def check(folder: Path) -> None:
    check_writable(folder, "to")
    files.refuse_to_overwrite(folder / name for name in FILES)


def description(found: Identified, test: Comparison | None) -> list[str]:
    fit, best = found.fit, found.fit.ensemble[0]
    kind = f"with a nonlinear part of {len(best.hidden)} units" if len(best.hidden) else "linear"
    lines = [f"The model is of order {best.order}, {kind}, at dt={fit.dt:g}."]
    for name, delay, load in zip(fit.inputs, best.delays, fit.loads, strict=True):
        slow = f", and a slow load of about ±{load:.2g}" if load else ""
        lines.append(f"{name} has a dead time of {round(delay, 2) * fit.dt:.3g}{slow}.")
    for i, name in enumerate(fit.outputs):
        spread, errors = fit.scale[len(fit.inputs) + i], found.held_out.errors
        lines.append(
            f"{name} runs free over held-out data with an RMS error of {number(errors[i])}, a fit "
            f"of {1 - errors[i] / spread:.0%}. Its sensor's noise is {fit.noise[i]:.2g}."
            + (f" On the test log the RMS error is {number(test.errors[i])}." if test else "")
        )
    return lines


def write(folder: Path, found: Identified, test: Comparison | None) -> None:
    fit, shown = found.fit, test or found.held_out
    headings = [heading for name in fit.outputs for heading in (name, f"{name}_model")]
    table = np.stack([shown.measured, shown.simulated], axis=2).reshape(len(shown.measured), -1)
    pictures = {"Held-out data": comparison(fit, found.held_out)}
    pictures |= {"The test log": comparison(fit, test)} if test else {}
    responses = step_responses(fit, found.typical_length)
    pictures["Step responses"] = draw_responses(fit, responses)
    images = {heading: base64.b64encode(png).decode() for heading, png in pictures.items()}
    html = page("control/sysid/page.html", lines=description(found, test), images=images)
    make_folder(folder, "to")
    check(folder)  # again, since the fit has taken a while
    with files.listed(folder, FILES):
        write_text(folder / MODEL_FILE, fit.text())
        write_text(folder / TASK, ADVICE + yaml_files.render(_task(fit, responses.shape[1])))
        write_csv(folder / TABLE, [headings, *([float(f"{v:.7g}") for v in row] for row in table)])
        write_text(folder / PAGE, html)


def _task(fit: Fit, steps: int) -> dict[str, Any]:
    split, margin = len(fit.inputs), 0.05 * (fit.highest - fit.lowest)
    bounds = zip(fit.inputs, fit.lowest, fit.highest, strict=False)
    ranges = zip(
        fit.outputs, (fit.lowest + margin)[split:], (fit.highest - margin)[split:], strict=True
    )
    return {
        "plant": ".",
        "duration": _short(steps * fit.dt),
        "inputs": {name: {"min": _short(low), "max": _short(high)} for name, low, high in bounds},
        # No more outputs can be held than there are inputs.
        "outputs": {
            name: {"setpoint": [_short(low), _short(high)]} if k < split else {}
            for k, (name, low, high) in enumerate(ranges)
        },
    }


def _short(value: float) -> float:
    return float(f"{value:.6g}")

"""Identifies a plant from experiments in its own units, and measures how well the fit predicts.

Every signal is first standardised, as (value - centre) / scale with the log's mean and standard
deviation. search.py then finds the ensemble. The best model's errors e give each sensor's noise:

    noise = std(e[t + 1] - 2 e[t] + e[t - 1]) / sqrt(6)

The second difference removes most of the model's own error, which is smooth, and multiplies the
variance of white noise by 1 + 4 + 1.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rltrain.control.models.fitted import Fit
from rltrain.control.sysid.data import (
    HOW_TO_LOG,
    SHORTEST_EXPERIMENT,
    Experiment,
    PlantLog,
    check_excitation,
)
from rltrain.control.sysid.optimiser import Candidate
from rltrain.control.sysid.search import SEEN, Choice, Search, predict, seen_and_unseen
from rltrain.control.sysid.simulation import Simulation, Windows
from rltrain.support.errors import BadInput

MOST_ROWS = 100_000  # Only this many of the latest samples are fitted, to bound time and memory.
STATES = 64  # Each model keeps this many of the log's states, for episodes to start from.
POOR = 0.5  # A model is refused if its held-out error is this share of an output's spread.


class Validation(NamedTuple):
    """Measured and simulated outputs as [row, output], in the plant's units."""

    measured: np.ndarray
    simulated: np.ndarray
    is_unseen: np.ndarray  # It is true for each row whose outputs the simulation did not use.

    @property
    def errors(self) -> np.ndarray:
        """Each output's root mean square error over the unseen rows."""
        return np.sqrt(np.mean((self.simulated - self.measured)[self.is_unseen] ** 2, axis=0))


class Identified(NamedTuple):
    """A fit, with what is needed to describe it and to test it on another log."""

    fit: Fit
    ensemble: list[Candidate]
    held_out: Validation  # It comes from models that were fitted without those rows.
    typical_length: int  # An experiment usually has this many samples.
    starts_idle: bool  # The inputs were at their mean before each experiment.

    def test(self, log: PlantLog) -> Validation:
        """Simulates each experiment of a log. The result has a row for each of the log's rows."""
        stride = log.stride(self.fit.dt)
        simulated = np.full(log.outputs.shape, np.nan)
        is_unseen = np.zeros(len(log.outputs), bool)
        for experiment, resampled, first_row in zip(
            log.experiments, log.resampled(self.fit.dt), log.first_rows, strict=True
        ):
            y = self._simulate(resampled, seen=max(SEEN // stride, 1))
            rows = np.arange(experiment.length)
            columns = [np.interp(rows, rows[::stride], column) for column in y.T]
            simulated[first_row + rows] = np.transpose(columns)
            is_unseen[first_row + rows] = rows >= SEEN
        if not is_unseen.any():
            raise BadInput(f"The test log needs over {SEEN} rows without a gap. Give a longer one.")
        return Validation(log.outputs, simulated, is_unseen)

    def _simulate(self, experiment: Experiment, seen: int) -> np.ndarray:
        experiment = experiment.standardised(self.fit.centre, self.fit.scale)
        if self.starts_idle:
            experiment = experiment.from_idle()
        windows = Windows.of([experiment], experiment.length)
        return _in_plant_units(self.fit, predict(self.ensemble, windows, seen)[0])


def identify(
    experiments: Sequence[Experiment],
    dt: float,
    inputs: list[str],
    outputs: list[str],
    seed: int,
    say: Callable[[str], None],
) -> Identified:
    """Fits an ensemble to experiments with a row for each `dt`, or says why none can be fitted."""
    experiments = _latest([e for e in experiments if e.length >= SHORTEST_EXPERIMENT], say)
    check_excitation(experiments, inputs, outputs)
    signals = np.concatenate([experiment.signals for experiment in experiments])
    centre = signals.mean(axis=0)
    scale = signals.std(axis=0)
    search = Search([e.standardised(centre, scale) for e in experiments], seed, say)
    with np.errstate(all="ignore"):  # Poor guesses overflow, and the search discards them.
        choice = search.choose()
        held_out = _validate(search, choice, outputs)
        ensemble = search.fit_ensemble(choice)
    best = ensemble[0]
    input_scale, output_scale = np.split(scale, [len(inputs)])
    loads = best.local[:, best.model.order :].std(axis=0) if best.has_loads else 0
    rows = np.linspace(0, len(best.states) - 1, STATES).astype(int)
    rows = np.random.default_rng(0).permutation(rows)
    fit = Fit(
        ensemble=[candidate.model for candidate in ensemble],
        states=np.array([candidate.states[rows] for candidate in ensemble]),
        dt=dt,
        inputs=inputs,
        outputs=outputs,
        centre=centre,
        scale=scale,
        lowest=signals.min(axis=0),
        highest=signals.max(axis=0),
        noise=_sensor_noise(best, Windows.of(search.experiments, choice.window)) * output_scale,
        loads=loads * input_scale,
    )
    held_out = held_out._replace(
        measured=_in_plant_units(fit, held_out.measured),
        simulated=_in_plant_units(fit, held_out.simulated),
    )
    return Identified(fit, ensemble, held_out, search.typical_length, search.starts_idle)


def _latest(experiments: list[Experiment], say: Callable[[str], None]) -> list[Experiment]:
    """Returns the last MOST_ROWS rows."""
    kept = []
    room = MOST_ROWS
    for u, y, _ in reversed(experiments):
        if room >= SHORTEST_EXPERIMENT:
            kept.append(Experiment(u[-room:], y[-room:]))
        room -= len(y)
    if room < 0:
        say(f"Only the last {MOST_ROWS:,} samples are fitted. A larger dt= would cover more.")
    return kept[::-1]


def _validate(search: Search, choice: Choice, outputs: list[str]) -> Validation:
    """Returns the held-out simulation in standardised units, and refuses a poor model.

    A model must also clearly beat the guess that the outputs stand still, unless they nearly do.
    """
    windows = Windows.of(search.held_out, search.horizon)
    seen, is_unseen = seen_and_unseen(windows)
    is_row = windows.weights > 0
    simulated = predict(choice.ensemble, windows, seen)
    validation = Validation(windows.y[is_row], simulated[is_row], is_unseen[is_row])
    last_seen = windows.y[:, seen - 1 : seen].repeat(windows.length, axis=1)
    standing = validation._replace(simulated=last_seen[is_row])
    for name, error, naive in zip(outputs, validation.errors, standing.errors, strict=True):
        if not error < POOR or (naive > 0.15 and error > 0.7 * naive):
            raise BadInput(
                f"No model was found that foresees {name}. On held-out data the best is off by "
                f"{error:.0%} of its spread, and taking it to stand still is off by {naive:.0%}. "
                f"Check that the inputs are those that move it, and that the plant is stable or "
                f"integrating. {HOW_TO_LOG}"
            )
    return validation


def _sensor_noise(candidate: Candidate, windows: Windows) -> np.ndarray:
    errors = Simulation(candidate.model, candidate.local, windows).errors
    differences = np.diff(errors, 2, axis=1)
    return differences[windows.weights[:, 2:] > 0].std(axis=0) / np.sqrt(6)


def _in_plant_units(fit: Fit, outputs: np.ndarray) -> np.ndarray:
    first = len(fit.inputs)
    return fit.centre[first:] + fit.scale[first:] * outputs

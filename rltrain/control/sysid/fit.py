"""Identifies a plant from experiments in its own units, and measures how well the fit predicts.

Every signal is first standardised, as (value - centre) / scale with the log's mean and standard
deviation. Transfer functions come first (ensemble.py), and give the figures. If they leave a
pattern in their errors or predict poorly, a general model (search.py) may take their place. The
best model's errors e give each sensor's noise:

    noise = std(e[t + 1] - 2 e[t] + e[t - 1]) / sqrt(6)

The second difference removes most of the model's own error, which is smooth, and multiplies the
variance of white noise by 1 + 4 + 1.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rltrain.control.models.fitted import Fit, Loop
from rltrain.control.sysid import search as general
from rltrain.control.sysid.data import (
    HOW_TO_LOG,
    SHORTEST_EXPERIMENT,
    Experiment,
    PlantLog,
    check_excitation,
    is_step_test,
)
from rltrain.control.sysid.ensemble import (
    OutputFit,
    all_figures,
    fit_output,
    linear_choice,
    linear_ensemble,
)
from rltrain.control.sysid.figures import Figures
from rltrain.control.sysid.optimiser import Candidate
from rltrain.control.sysid.search import SEEN, Choice, Search, predict, seen_and_unseen
from rltrain.control.sysid.simulation import Simulation, Windows
from rltrain.support.errors import BadInput

MOST_ROWS = 100_000  # Only this many of the latest samples are fitted, to bound time and memory.
STATES = 64  # Each model keeps this many of the log's states, for episodes to start from.
POOR = 0.5  # A model is refused if its held-out error is this share of an output's spread.
DOUBTFUL = 0.3  # Above this held-out error, a general model is tried beside the transfer functions.
FAR_BETTER = 0.5  # Unless it explains a bend, it must bring the error down to this share.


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
    starts_at_rest: bool  # The plant is taken to have settled before the log.
    figures: list[Figures]
    is_quoted: bool  # The ensemble consists of the transfer functions that the figures describe.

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
    loops: list[Loop],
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
        rng = np.random.default_rng([seed, 1])
        fits = [fit_output(search, output, rng) for output in range(len(outputs))]
        figures = all_figures(fits, inputs, outputs, scale, dt)
        choice, is_quoted = _choose(search, fits, outputs)
        held_out, standing = _held_out(search, choice)
        # What transfer functions leave unexplained is a drift, unless it has a pattern.
        if not is_quoted or any(output.leaves_a_pattern for output in fits):
            _refuse_poor_fit(held_out, standing, outputs)
        if not len(choice.ensemble[0].model.hidden):
            _refuse_open_gains(figures, outputs)
        if is_quoted:
            ensemble = linear_ensemble(fits, search, choice, general.ENSEMBLE_SIZE)
        else:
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
        loops=loops,
    )
    held_out = held_out._replace(
        measured=_in_plant_units(fit, held_out.measured),
        simulated=_in_plant_units(fit, held_out.simulated),
    )
    return Identified(
        fit=fit,
        ensemble=ensemble,
        held_out=held_out,
        typical_length=search.typical_length,
        starts_idle=search.starts_idle,
        starts_at_rest=any(output.starts_at_rest for output in fits),
        figures=figures,
        is_quoted=is_quoted,
    )


def _choose(search: Search, fits: Sequence[OutputFit], outputs: list[str]) -> tuple[Choice, bool]:
    """Returns the structure, and whether it is the transfer functions and not a general model."""
    is_one_step = is_step_test(search.experiments)  # One step can show no bend.
    silent = [name for name, fit in zip(outputs, fits, strict=True) if not fit.on_training.channels]
    if silent and is_one_step:
        raise _open_gain(silent[0])
    # Outputs that never settle must share their states, or no input could steer them all.
    slowest = 1 / search.typical_length
    unsettled = [pole for fit in fits for pole in fit.transfers[0].pole if pole < slowest]
    if silent or len(unsettled) > search.experiments[0].u.shape[1]:
        return search.choose(), False
    quoted = linear_choice(fits, search)
    search.shorten_horizon(quoted.ensemble)
    has_pattern = any(fit.leaves_a_pattern for fit in fits)
    is_doubtful = (_held_out(search, quoted)[0].errors > DOUBTFUL).any()
    if (has_pattern or is_doubtful) and not is_one_step:
        other = search.choose()
        explains_it = has_pattern and len(other.ensemble[0].model.hidden)
        if search.beats(other, quoted, general.IMPROVEMENT if explains_it else FAR_BETTER):
            return other, False
    return quoted, True


def _refuse_open_gains(figures: Sequence[Figures], outputs: list[str]) -> None:
    """Refuses a linear model unless the log shows, for each output, which way an input moves it."""
    for name in outputs:
        if not any(f.output == name and f.gain.low * f.gain.high > 0 for f in figures):
            raise _open_gain(name)


def _open_gain(name: str) -> BadInput:
    return BadInput(
        f"The log does not determine the gain from the inputs to {name}. The inputs moved too "
        f"little, or never let the plant settle. {HOW_TO_LOG}"
    )


def _latest(experiments: list[Experiment], say: Callable[[str], None]) -> list[Experiment]:
    """Returns the last MOST_ROWS rows."""
    kept = []
    room = MOST_ROWS
    for u, y, first in reversed(experiments):
        if room >= SHORTEST_EXPERIMENT:
            kept.append(Experiment(u[-room - first :], y[-room - first :], first))
        room -= len(y) - first
    if room < 0:
        say(f"Only the last {MOST_ROWS:,} samples are fitted. A larger dt= would cover more.")
    return kept[::-1]


def _held_out(search: Search, choice: Choice) -> tuple[Validation, Validation]:
    """Returns the standardised held-out simulation, and the guess that the outputs stand still."""
    windows = Windows.of(search.held_out, search.horizon)
    seen, is_unseen = seen_and_unseen(windows)
    is_row = windows.weights > 0
    simulated = predict(choice.ensemble, windows, seen)
    validation = Validation(windows.y[is_row], simulated[is_row], is_unseen[is_row])
    last_seen = windows.y[:, seen - 1 : seen].repeat(windows.length, axis=1)
    return validation, validation._replace(simulated=last_seen[is_row])


def _refuse_poor_fit(held_out: Validation, standing: Validation, outputs: list[str]) -> None:
    """A model must also clearly beat the guess that the outputs stand still, unless they do."""
    for name, error, naive in zip(outputs, held_out.errors, standing.errors, strict=True):
        if not error < POOR or (naive > 0.15 and error > 0.7 * naive):
            raise BadInput(
                f"No model was found that predicts {name}. On held-out data, the best model's "
                f"error is {error:.0%} of that output's standard deviation, and a constant "
                f"prediction's is {naive:.0%}. Check that these inputs drive {name}. {HOW_TO_LOG}"
            )


def _sensor_noise(candidate: Candidate, windows: Windows) -> np.ndarray:
    errors = Simulation(candidate.model, candidate.local, windows).errors
    differences = np.diff(errors, 2, axis=1)
    return differences[windows.weights[:, 2:] > 0].std(axis=0) / np.sqrt(6)


def _in_plant_units(fit: Fit, outputs: np.ndarray) -> np.ndarray:
    first = len(fit.inputs)
    return fit.centre[first:] + fit.scale[first:] * outputs

"""The linear ensemble: each output's transfer functions and their draws, as state-space models.

The inputs before an experiment are unknown, so the rows within its first dead time are left out.
A log that begins at rest, or is one step, is the exception. Its first rows may hold all that it
shows of a gain, so the plant is taken to have settled before it, unless the outputs say otherwise.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rltrain.control.models.fitted import StateSpace
from rltrain.control.sysid import linear, structures
from rltrain.control.sysid.data import Experiment, begins_still, is_step_test
from rltrain.control.sysid.figures import Figures, figures
from rltrain.control.sysid.optimiser import ERROR_FLOOR, Candidate, estimate_local
from rltrain.control.sysid.prediction import Predictor
from rltrain.control.sysid.search import Choice, Search
from rltrain.control.sysid.simulation import Simulation, Windows
from rltrain.control.sysid.transfer import Transfer, state_space

NOT_AT_REST = 15  # A free initial state must lower the deviance by this much to be believed.
MOST_GROWTH = 2  # A free run of an unstable model lasts this many of its time constants.
LOAD_GAIN = 0.8  # Loads are kept if they bring a free run's error down to this share.
LOAD_PRIOR = 0.5  # A load is taken to be about this share of its input's spread.


class OutputFit(NamedTuple):
    """The transfer functions to one output."""

    transfers: list[Transfer]  # The best is first, and the draws follow.
    on_training: Transfer  # This is the best, fitted again without the held-out rows.
    starts_at_rest: bool
    leaves_a_pattern: bool


def fit_output(search: Search, output: int, rng: np.random.Generator) -> OutputFit:
    def predictor(experiments: Sequence[Experiment], skip: int, at_rest: bool) -> Predictor:
        later = [e._replace(first=max(e.first, min(skip, e.length // 4))) for e in experiments]
        longest = max(e.length for e in later) if at_rest else search.typical_length
        return Predictor(Windows.of(later, longest), output, at_rest)

    free = predictor(search.experiments, 0, False)
    is_one_step = is_step_test(search.experiments)
    shows_rest = begins_still(search.experiments, output)
    at_rest = is_one_step or shows_rest
    skip = 0
    if at_rest:
        whole = predictor(search.experiments, 0, True)
        best = linear.search(whole, linear.first_fit(whole, search.short).transfer, search.short)
        at_rest = free.fit(best.transfer, linear.ITERATIONS).deviance > best.deviance - NOT_AT_REST
        # In one step's response, a zero looks just like a plant that was still moving.
        if not shows_rest and any(channel.lead for channel in best.transfer.channels.values()):
            at_rest = False
    if not at_rest:
        first = linear.first_fit(free, search.short).transfer
        skip = int(1.25 * max(channel.delay for channel in first.channels.values())) + 3
        whole = predictor(search.experiments, skip, False)
        best = linear.search(whole, first, search.short)
    transfer = best.transfer
    if not transfer.channels:
        return OutputFit([transfer], transfer, at_rest, leaves_a_pattern=True)
    # Only the training rows of a step test are sure to begin where the log does.
    training = predictor(search.training, skip, at_rest and is_one_step)
    return OutputFit(
        transfers=[transfer, *linear.draws(whole, transfer, rng)],
        on_training=training.fit(transfer, linear.ITERATIONS).transfer,
        starts_at_rest=at_rest,
        leaves_a_pattern=linear.leaves_a_pattern(whole, transfer),
    )


def all_figures(
    fits: Sequence[OutputFit], inputs: list[str], outputs: list[str], scale: np.ndarray, dt: float
) -> list[Figures]:
    """Returns the figures of each channel that the log shows."""
    found = []
    for fit, output, size in zip(fits, outputs, scale[len(inputs) :], strict=True):
        for place in sorted(fit.transfers[0].channels):
            unit = size / scale[place]
            found.append(figures(fit.transfers, place, (inputs[place], output), unit, dt))
    return found


def linear_choice(fits: Sequence[OutputFit], search: Search) -> Choice:
    """Returns the linear model that has not seen the held-out rows."""
    transfers = [fit.on_training for fit in fits]
    growth = max(-sum(transfer.pole) for transfer in transfers)
    window = search.short
    if growth * search.horizon > MOST_GROWTH:
        search.horizon = max(int(MOST_GROWTH / growth), 12)
        window = min(window, search.horizon)
    windows = Windows.of(search.training, window)
    loaded = _candidate(transfers, windows, has_loads=True)
    steady = _candidate(transfers, windows, has_loads=False)
    is_loaded = (loaded.errors < LOAD_GAIN * steady.errors).any()
    return Choice([loaded if is_loaded else steady], window)


def linear_ensemble(
    fits: Sequence[OutputFit], search: Search, choice: Choice, size: int
) -> list[Candidate]:
    """Returns the best model and the most extreme draws, all with as many states."""
    windows = Windows.of(search.experiments, choice.window)
    members = zip(*(_extremes(fit.transfers)[:size] for fit in fits), strict=True)
    ensemble = [_candidate(member, windows, choice.ensemble[0].has_loads) for member in members]
    order = max(candidate.model.order for candidate in ensemble)
    return [structures.padded(candidate, order) for candidate in ensemble]


def _extremes(transfers: Sequence[Transfer]) -> list[Transfer]:
    """Puts the best first, and then the draws at the ends of the intervals, and then the rest."""
    columns = []
    for place in transfers[0].channels:
        each = [figures([transfer], place, ("", ""), 1, 1) for transfer in transfers]
        columns.append(
            [(f.dead_time.best, f.gain.best, (f.time_constant or f.gain).best) for f in each]
        )
    values = np.transpose(columns, (2, 0, 1)).reshape(-1, len(transfers))
    ends = np.column_stack([values.argmin(axis=1), values.argmax(axis=1)]).ravel().tolist()
    return [transfers[k] for k in dict.fromkeys([0, *ends, *range(len(transfers))])]


def _candidate(transfers: Sequence[Transfer], windows: Windows, has_loads: bool) -> Candidate:
    """Returns the transfer functions as one model, with its states and loads over the windows."""
    inputs = windows.u.shape[2]
    drives = []
    errors = []
    for output, transfer in enumerate(transfers):
        unfiltered = Predictor(windows, output).errors(transfer._replace(noise=()))
        drives.append(unfiltered.local[:, -1].mean())
        errors.append(unfiltered.free[windows.weights > 0].std() + ERROR_FLOOR)
    model = state_space(transfers, drives, inputs)
    # A run from the outputs alone shows how large each state gets, which is the prior for the next.
    local = np.zeros((len(windows.y), model.order))
    local[:, : len(transfers)] = windows.y[:, 0]
    rough = _run(model, local, windows)
    loads = np.outer([-1, 1], np.full(inputs * has_loads, LOAD_PRIOR))
    prior = rough._replace(local=np.hstack([local[[0, 0]], loads]), errors=np.array(errors))
    candidate = _run(model, estimate_local(prior, windows, windows.length), windows)
    return structures.standardised(candidate, len(transfers))


def _run(model: StateSpace, local: np.ndarray, windows: Windows) -> Candidate:
    run = Simulation(model, local, windows)
    is_row = windows.weights > 0
    errors = np.sqrt(np.mean(run.errors[is_row] ** 2, axis=0)) + ERROR_FLOOR
    return Candidate(model, local, run.states[is_row], errors, float(2 * np.log(errors).mean()))

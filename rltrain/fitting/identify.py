"""From records in the plant's units to a model, and to how well that simulates other data."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rltrain.fitting import excitation
from rltrain.fitting.descent import Fitted
from rltrain.fitting.excitation import EXPERIMENT, SHORTEST_RECORD
from rltrain.fitting.records import Log, Record
from rltrain.fitting.search import SEEN, Choice, Search, simulated, unseen
from rltrain.fitting.simulation import Simulation, Windows
from rltrain.plants.models.state_space import Fit
from rltrain.support.errors import BadInput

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
    excitation.check(records, inputs, outputs)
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
        members=[member.model for member in members],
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

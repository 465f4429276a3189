"""Finds the order, the dead times, the loads and a nonlinear part, each by held-out data."""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from rltrain.control.sysid import structures
from rltrain.control.sysid.data import Record
from rltrain.control.sysid.simulation import Fitted, Simulation, Windows, descend, first_numbers
from rltrain.control.sysid.structures import Guess

SEEN = 50  # rows whose outputs a simulation may use to find where it starts
MOST_HIDDEN = 4  # states beside the outputs
GAIN = 0.9  # a larger model must bring the held-out error down to this share
DEARER = 0.4  # by how much each further state, or shape of network, must lower the objective
CLOSE_ENOUGH = (
    0.01  # of the outputs' spread. A network that is larger still learns the log's quirks
)
STARTS, KEPT, MEMBERS = 30, 10, 10  # networks that are tried, those that are kept, and final fits
BLOCKS, ITERATIONS = 24, 60
LONG_WINDOW, LONGEST_WINDOW = 1_024, 10_000


class Choice(NamedTuple):
    members: list[Fitted]
    window: int  # the rows that were simulated at a stretch


def simulated(members: Sequence[Fitted], windows: Windows, seen: int = SEEN) -> np.ndarray:
    """The members' median."""
    runs = (Simulation(m.model, first_numbers(m, windows, seen), windows) for m in members)
    return np.median([run.outputs for run in runs], axis=0)


def unseen(windows: Windows) -> tuple[int, np.ndarray]:
    """The rows that a held-out simulation sees, and a mask of the others."""
    seen = min(SEEN, windows.y.shape[1] // 3)
    return seen, (windows.weights > 0) & (np.arange(windows.y.shape[1]) >= seen)


class Search:
    def __init__(self, records: Sequence[Record], seed: int, say: Callable[[str], None]) -> None:
        """The records are standardised."""
        self.records, self.rng, self.say = records, np.random.default_rng(seed), say
        self.outputs = records[0].y.shape[1]
        self.training, self.held_out = _split(records)
        lengths = np.array([record.length for record in records])
        self.whole = min(int(np.median(np.repeat(lengths, lengths))), LONGEST_WINDOW)
        self.short = min(max(4 * _memory(records), 150), self.whole)
        self.long = min(max(self.short, LONG_WINDOW), self.whole)
        self.starts_idle, self.horizon = False, self.whole  # the latter, of held-out simulations

    def choose(self) -> Choice:
        """A model of the training records."""
        fits, linear = self._linear(self.training, self.held_out)
        # Episodes often begin with an idle actuator, which shows in their dead time.
        if len(self.records) > 1:
            records = [record.from_idle() for record in self.records]
            idle = self._linear(*_split(records))
            if idle[1].objective < linear.objective - 0.05:
                (fits, linear), self.records, self.starts_idle = idle, records, True
                self.training, self.held_out = _split(records)
        best = self._with_or_without_loads(linear)
        self.say("Trying a nonlinear part")
        highest = min(max(linear.model.order, self.outputs + 1), self.outputs + 2)
        has_loads = best.members[0].has_loads
        other = self._nonlinear([fit for fit in fits if fit.model.order <= highest], has_loads)
        other = other if has_loads else self._lengthened(other.members)
        members = sorted(other.members, key=lambda fitted: self._error([fitted]))[:KEPT]
        fits_better = np.median([m.objective for m in members]) < best.members[0].objective - 0.1
        is_better = fits_better and self._error(members) < GAIN * self._error(best.members)
        return Choice(members, other.window) if is_better else best

    def _with_or_without_loads(self, loaded: Fitted) -> Choice:
        """Loads would also soak up what a network should learn, so they must gain much."""
        steady = self._refit(loaded, self.training, self.short, has_loads=False)
        is_needed = loaded.objective < steady.objective - 1
        unloaded = self._lengthened([steady])
        both = unloaded.members, [loaded]
        if min(map(self._free_error, both)) > 0.5:
            self.horizon = self.short  # a load that drifts leaves only the near future foreseeable
        without, with_loads = map(self._free_error, both)
        is_better = with_loads < (1.3 if is_needed else 0.65) * without
        return Choice([loaded], self.short) if is_better else unloaded

    def _lengthened(self, members: list[Fitted]) -> Choice:
        """Long windows pin down what is slow. They come second, as they have many false minima."""
        if self.long > self.short:
            members = [self._refit(fit, self.training, self.long, False) for fit in members]
        return Choice(members, self.long)

    def finish(self, choice: Choice) -> list[Fitted]:
        """Fits all the records. Each member but the first weighs their parts at random."""
        starts = (choice.members * MEMBERS)[:MEMBERS]
        return [
            self._refit(start, self.records, choice.window, start.has_loads, is_weighted=k > 0)
            for k, start in enumerate(starts)
        ]

    def _error(self, members: Sequence[Fitted]) -> float:
        """With loads, a free run's error is mostly that of guessing them."""
        if members[0].has_loads:
            return _misfit(members, Windows.of(self.held_out, self.short))
        return self._free_error(members)

    def _free_error(self, members: Sequence[Fitted]) -> float:
        windows = Windows.of(self.held_out, self.horizon)
        seen, mask = unseen(windows)
        errors = (simulated(members, windows, seen) - windows.y)[mask]
        return float(np.sqrt(np.mean(errors**2))) + 1e-3  # so that rounding is no gain

    def _linear(
        self, training: Sequence[Record], held_out: Sequence[Record]
    ) -> tuple[list[Fitted], Fitted]:
        """One of each order, and the best. Each window has a load, which so needs no state."""
        windows, others = Windows.of(training, self.short), Windows.of(held_out, self.short)

        def best_of(guesses: Iterable[Guess]) -> Fitted:
            tried = (descend(*guess, windows, 15) for guess in guesses)
            best = min(tried, key=lambda fitted: fitted.objective)
            others = (descend(*guess, windows, 15) for guess in structures.with_other_delays(best))
            model, own, *_ = min([best, *others], key=lambda fitted: fitted.objective)
            return structures.standardised(descend(model, own, windows, ITERATIONS), self.outputs)

        fits = [best_of(structures.simplest(windows))]
        best, least = fits[0], _misfit(fits, others)
        while len(fits) <= MOST_HIDDEN and fits[-1].model.order < best.model.order + 2:
            guesses = list(structures.with_a_state(fits[-1], windows, self.rng))
            guesses += [structures.with_a_resonance(fitted, windows) for fitted in fits[-2:-1]]
            guesses += structures.in_series(windows) if len(fits) == 1 else ()
            fits.append(best_of(guesses))
            error = _misfit(fits[-1:], others)
            # Held-out data may be too quiet to show a gain that is plain in the rest.
            gain = (best.objective - fits[-1].objective) / (fits[-1].model.order - best.model.order)
            if gain > DEARER and error < (least / GAIN if gain > 1 else GAIN * least):
                best, least = fits[-1], error
        return fits, best

    def _nonlinear(self, linears: Sequence[Fitted], has_loads: bool) -> Choice:
        """A linear model may need more states to mimic a bend, so the order is chosen afresh."""
        windows = Windows.of(self.training, self.short)
        refitted = (self._refit(fit, self.training, self.short, has_loads) for fit in linears)
        starts = [structures.standardised(fit, self.outputs) for fit in refitted]

        def tried(linear: Fitted, seen: range, count: int) -> list[Fitted]:
            shape = linear, self.outputs, seen, self.rng
            guesses = (structures.with_a_network(*shape) for _ in range(count))
            return [descend(*guess, windows, ITERATIONS) for guess in guesses]

        shapes = [
            (fit, seen) for fit in starts for seen in structures.sights(fit.model, self.outputs)
        ]
        # One held-out stretch is too noisy to rank so many. It judges only the winner.
        trials, merits = [], []
        for shape in shapes:
            trials.append(tried(*shape, count=3))
            merits.append(np.median([fit.objective for fit in trials[-1]]))
            if merits[-1] < 2 * np.log(CLOSE_ENOUGH):
                break
        chosen = int(np.argmin(merits + DEARER * np.arange(len(merits))))
        return Choice(trials[chosen] + tried(*shapes[chosen], count=STARTS - 3), self.short)

    def _refit(
        self,
        fitted: Fitted,
        records: Sequence[Record],
        window: int,
        has_loads: bool,
        is_weighted: bool = False,
    ) -> Fitted:
        windows, n = Windows.of(records, window), fitted.model.order
        if not has_loads:
            fitted = fitted._replace(own=fitted.own[:, :n])
        own = first_numbers(fitted, windows, SEEN)
        if is_weighted:  # a Bayesian bootstrap, over blocks since neighbouring rows are alike
            blocks = np.arange(windows.weights.size) * BLOCKS // windows.weights.size
            shares = self.rng.gamma(2, size=BLOCKS)[blocks].reshape(windows.weights.shape)
            windows = windows._replace(weights=windows.weights * shares)
        return descend(fitted.model, own, windows, ITERATIONS)


def _misfit(members: Sequence[Fitted], windows: Windows) -> float:
    """The error that remains where each window's start and load are found from all its rows."""
    errors = simulated(members, windows, windows.y.shape[1]) - windows.y
    return float(np.sqrt(np.mean(errors[windows.weights > 0] ** 2))) + 1e-3


def _split(records: Sequence[Record]) -> tuple[list[Record], list[Record]]:
    """A quarter is held out: every fourth record if there are many alike, or a part of each."""
    lengths = [record.length for record in records]
    if len(records) >= 4 and max(lengths) < 3 * np.median(lengths):
        return [r for k, r in enumerate(records) if k % 4 != 1], list(records[1::4])
    training, held_out = [], []
    for record in records:
        if record.length < min(4 * SEEN, max(lengths)):
            training.append(record)
            continue
        start, stop = _most_typical_quarter(record)
        parts = record.between(0, start), record.between(stop, record.length)
        training += [part for part in parts if part.length]
        held_out.append(record.between(start, stop))
    return training, held_out


def _most_typical_quarter(record: Record) -> tuple[int, int]:
    """One whose outputs move, but not beyond the others', where no model can know them."""
    y = record.y[record.first :]

    def merit(rows: tuple[int, int]) -> float:
        part, rest = y[slice(*rows)], np.delete(y, slice(*rows), axis=0)
        beyond = part - part.clip(*np.quantile(rest, [0.05, 0.95], axis=0))
        return float(np.sum(np.minimum(part.std(axis=0), 0.5) - beyond.std(axis=0)))

    edges = np.linspace(0, len(y), 5).astype(int).tolist()
    return max(pairwise(edges), key=merit)


def _memory(records: Sequence[Record]) -> int:
    """The rows after which the slowest output is only half like itself."""
    y = max(records, key=lambda record: record.length).y
    power = np.abs(np.fft.rfft(y - y.mean(axis=0), 2 * len(y), axis=0)) ** 2
    likeness = np.fft.irfft(power, axis=0)[: len(y)]
    return int(np.argmax(likeness < likeness[0] / 2, axis=0).max())

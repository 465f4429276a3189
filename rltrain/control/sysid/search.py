"""Chooses a general model's structure by held-out data, and fits an ensemble of that structure.

A quarter of the log is held out. Two figures judge a model: its `objective` on the training data,
which is about log(mean squared error), and its RMS `error` on the held-out data. The search goes
from small to large, since each fit is the first guess of the next:

1. Linear models gain one state at a time. With gain = the objective's fall for each added state,
   a larger model wins if   gain > COMPLEXITY_PRICE   and   error < IMPROVEMENT * the best error.
2. Each window has had a load on each input so far. The loads stay only if they are needed.
3. Networks are tried in several shapes, of which the k-th costs k COMPLEXITY_PRICE. The best
   networks replace the linear model if their   error < IMPROVEMENT * its error.

The ensemble is then fitted to the whole log. Its first model weighs all rows alike. Each of the
others is a block-wise Bayesian bootstrap (after Rubin, 1981), in which

    a row's weight = w[its block],      w ~ Gamma(2),      for BLOCKS blocks of neighbouring rows

so the models differ where the log leaves room. An ensemble predicts its models' median.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from rltrain.control.sysid import structures
from rltrain.control.sysid.data import (
    MANY,
    SHORTEST_EXPERIMENT,
    Experiment,
    is_step_test,
    moving_rows,
)
from rltrain.control.sysid.optimiser import Candidate, estimate_local, optimise
from rltrain.control.sysid.simulation import Simulation, Windows
from rltrain.control.sysid.structures import Guess

SEEN = 50  # A free run may estimate its initial state from the outputs of this many rows.
MOST_HIDDEN = 4  # A model has at most this many states beside its outputs, which bounds the time.
IMPROVEMENT = 0.9  # A larger model must bring the held-out error down to this share.
COMPLEXITY_PRICE = 0.4  # This fall of the objective is a third of the mean squared error.
CLEAR_GAIN = 1  # A fall of the objective this large counts even if held-out data barely shows it.
CLOSE_ENOUGH = 0.01  # Below this standardised error, a larger network would only learn quirks.
ERROR_OFFSET = 1e-3  # Held-out errors include this, so that a gain in rounding counts for nothing.
DRIFTING = 0.5  # A long free run with a larger standardised error has lost the output.
TRIALS = 3  # Each shape of network is judged by the median of this many random starts.
STARTS = 30  # The chosen shape gets this many starts, since many end in poor minima.
KEPT = 20  # This many of the best go on. Networks differ so much that fewer give a noisy median.
JUDGED = 10  # The median of this many of the best must beat the linear model.
ENSEMBLE_SIZE = 10  # An ensemble has at least this many models. Each costs time in training.
BLOCKS = 24  # The bootstrap weighs blocks and not rows, since neighbouring errors are alike.
QUICK_ITERATIONS = 15  # This many iterations rank first guesses.
ITERATIONS = 60  # A full fit takes at most this many.
SHORTEST_WINDOW = 150  # A shorter window would be explained mostly by its initial state.
LONG_WINDOW = 1_024  # Longer windows pin down slower dynamics, but have more local minima.
LONGEST_WINDOW = 10_000  # A held-out simulation runs for at most this many rows.


class Choice(NamedTuple):
    """Models of one structure, and the length of the windows that they were fitted to."""

    ensemble: list[Candidate]
    window: int
    further: Sequence[Candidate] = ()  # These are not judged, but start the final fits too.


class Search:
    """The search over one log, whose experiments are standardised."""

    def __init__(
        self, experiments: Sequence[Experiment], seed: int, say: Callable[[str], None]
    ) -> None:
        self.experiments = experiments
        self.rng = np.random.default_rng(seed)
        self.say = say
        self.outputs = experiments[0].y.shape[1]
        self.training, self.held_out = _split(experiments)
        lengths = np.array([experiment.length for experiment in experiments])
        self.typical_length = min(int(np.median(np.repeat(lengths, lengths))), LONGEST_WINDOW)
        short = max(4 * _correlation_time(experiments), SHORTEST_WINDOW)
        self.short = min(short, self.typical_length)
        self.long = min(max(self.short, LONG_WINDOW), self.typical_length)
        self.horizon = self.typical_length  # Held-out simulations run for this many rows.
        self.starts_idle = False

    def choose(self) -> Choice:
        """Returns the best structure, fitted to the training data."""
        each_order, linear = self._linear_with_best_past()
        best = self._with_or_without_loads(linear)
        self.say("Trying a nonlinear part")
        highest_order = min(max(linear.model.order, self.outputs + 1), self.outputs + 2)
        bases = [candidate for candidate in each_order if candidate.model.order <= highest_order]
        has_loads = best.ensemble[0].has_loads
        nonlinear = self._nonlinear(bases, has_loads)
        if not has_loads:
            nonlinear = self._on_long_windows(nonlinear.ensemble)
        kept = sorted(nonlinear.ensemble, key=lambda candidate: self._error([candidate]))[:KEPT]
        gain = best.ensemble[0].objective - _median_objective(kept[:JUDGED])
        # The held-out rows may reach a bend that the others lack, which few networks then guess.
        count = TRIALS if gain > CLEAR_GAIN else JUDGED
        if gain > 0.1 and self._error(kept[:count]) < IMPROVEMENT * self._error(best.ensemble):
            return Choice(kept[:count], nonlinear.window, further=kept[count:])
        return best

    def beats(self, choice: Choice, rival: Choice, share: float) -> bool:
        """Tells whether a choice's held-out error is below that share of a rival's."""
        error = self._error if choice.ensemble[0].has_loads else self._free_error
        return self._error(choice.ensemble) < share * error(rival.ensemble)

    def shorten_horizon(self, *ensembles: Sequence[Candidate]) -> None:
        """Judges only the near future if a drifting load leaves no more that is predictable."""
        if min(map(self._free_error, ensembles)) > DRIFTING:
            self.horizon = min(self.horizon, self.short)

    def fit_ensemble(self, choice: Choice) -> list[Candidate]:
        """Fits the chosen structure to the whole log, once plainly and then by the bootstrap."""
        starts = [*choice.ensemble, *choice.further]
        starts = (starts * ENSEMBLE_SIZE)[: max(ENSEMBLE_SIZE, len(starts))]
        return [
            self._refit(start, self.experiments, choice.window, start.has_loads, bootstrap=k > 0)
            for k, start in enumerate(starts)
        ]

    def _linear_with_best_past(self) -> tuple[list[Candidate], Candidate]:
        """Runs the linear search, and decides what the inputs were before each experiment.

        Episodes often begin with an idle actuator, which shows during their first dead time.
        """
        each_order, best = self._linear(self.training, self.held_out)
        if len(self.experiments) > 1:
            experiments = [experiment.from_idle() for experiment in self.experiments]
            training, held_out = _split(experiments)
            each_idle, best_idle = self._linear(training, held_out)
            if best_idle.objective < best.objective - 0.05:
                self.experiments = experiments
                self.training = training
                self.held_out = held_out
                self.starts_idle = True
                return each_idle, best_idle
        return each_order, best

    def _linear(
        self, training: Sequence[Experiment], held_out: Sequence[Experiment]
    ) -> tuple[list[Candidate], Candidate]:
        """Returns a linear model of each order that was tried, and the best of them.

        Each window has loads, so that no state is spent on following a drift.
        """
        windows = Windows.of(training, self.short)
        held_out_windows = Windows.of(held_out, self.short)
        best = self._best_of(structures.simplest(windows), windows)
        best_error = _residual_error([best], held_out_windows)
        each_order = [best]
        while len(each_order) <= MOST_HIDDEN and each_order[-1].model.order < best.model.order + 2:
            guesses = list(structures.with_a_state(each_order[-1], windows, self.rng))
            if len(each_order) == 1:
                guesses += structures.two_lags(windows)
            else:
                guesses.append(structures.with_a_resonance(each_order[-2], windows))
            larger = self._best_of(guesses, windows)
            each_order.append(larger)
            error = _residual_error([larger], held_out_windows)
            gain = (best.objective - larger.objective) / (larger.model.order - best.model.order)
            # Held-out data may be too quiet to show a gain that is plain in the training data.
            allowed = best_error / IMPROVEMENT if gain > CLEAR_GAIN else IMPROVEMENT * best_error
            if gain > COMPLEXITY_PRICE and error < allowed:
                best = larger
                best_error = error
        return each_order, best

    def _best_of(self, guesses: Iterable[Guess], windows: Windows) -> Candidate:
        """Fits each linear guess briefly, tries other delays on the best, and finishes that one."""

        def brief_fits(guesses: Iterable[Guess]) -> list[Candidate]:
            return [optimise(model, local, windows, QUICK_ITERATIONS) for model, local in guesses]

        best = min(brief_fits(guesses), key=attrgetter("objective"))
        others = brief_fits(structures.with_other_delays(best))
        best = min([best, *others], key=attrgetter("objective"))
        finished = optimise(best.model, best.local, windows, ITERATIONS)
        return structures.standardised(finished, self.outputs)

    def _with_or_without_loads(self, loaded: Candidate) -> Choice:
        """Keeps the loads only for a large gain, as they absorb what a network should learn."""
        steady = self._refit(loaded, self.training, self.short, has_loads=False)
        unloaded = self._on_long_windows([steady])
        self.shorten_horizon(unloaded.ensemble, [loaded])
        allowed = 1.3 if loaded.objective < steady.objective - CLEAR_GAIN else 0.65
        if self._free_error([loaded]) < allowed * self._free_error(unloaded.ensemble):
            return Choice([loaded], self.short)
        return unloaded

    def _nonlinear(self, bases: Sequence[Candidate], has_loads: bool) -> Choice:
        """Returns many networks of the best shape, each added to one of the linear `bases`.

        The order is chosen afresh, since a linear model may have spent states on mimicking a bend.
        """
        windows = Windows.of(self.training, self.short)
        shapes = []
        for base in bases:
            base = self._refit(base, self.training, self.short, has_loads)
            base = structures.standardised(base, self.outputs)
            shapes += [(base, c) for c in structures.network_inputs(base.model, self.outputs)]

        def random_start(base: Candidate, columns: range) -> Candidate:
            model, local = structures.with_a_network(base, self.outputs, columns, self.rng)
            return optimise(model, local, windows, ITERATIONS)

        # The held-out data is too noisy to rank so many shapes, so it judges only the winner.
        trials = []
        costs = []
        for place, (base, columns) in enumerate(shapes):
            trials.append([random_start(base, columns) for _ in range(TRIALS)])
            objective = _median_objective(trials[-1])
            costs.append(objective + COMPLEXITY_PRICE * place)
            if objective < 2 * np.log(CLOSE_ENOUGH):
                break
        chosen = int(np.argmin(costs))
        if _median_objective(trials[chosen]) < 2 * np.log(CLOSE_ENOUGH):
            return Choice(trials[chosen], self.short)
        base, columns = shapes[chosen]
        more = [random_start(base, columns) for _ in range(STARTS - TRIALS)]
        return Choice(trials[chosen] + more, self.short)

    def _on_long_windows(self, ensemble: list[Candidate]) -> Choice:
        """Refits without loads on long windows, which is safe once short ones have led the way."""
        if self.long > self.short:
            ensemble = [self._refit(c, self.training, self.long, has_loads=False) for c in ensemble]
        return Choice(ensemble, self.long)

    def _refit(
        self,
        candidate: Candidate,
        experiments: Sequence[Experiment],
        window: int,
        has_loads: bool,
        bootstrap: bool = False,
    ) -> Candidate:
        """Fits a candidate's model again, to other windows."""
        windows = Windows.of(experiments, window)
        if not has_loads:
            candidate = candidate._replace(local=candidate.local[:, : candidate.model.order])
        local = estimate_local(candidate, windows, SEEN)
        if bootstrap:
            blocks = np.arange(windows.weights.size) * BLOCKS // windows.weights.size
            shares = self.rng.gamma(2, size=BLOCKS)[blocks].reshape(windows.weights.shape)
            windows = windows._replace(weights=windows.weights * shares)
        return optimise(candidate.model, local, windows, ITERATIONS)

    def _error(self, ensemble: Sequence[Candidate]) -> float:
        """Returns the held-out error. With loads, a free run would mostly test their guess."""
        if ensemble[0].has_loads:
            return _residual_error(ensemble, Windows.of(self.held_out, self.short))
        return self._free_error(ensemble)

    def _free_error(self, ensemble: Sequence[Candidate]) -> float:
        """Returns the held-out RMS error over the rows that the free run has not seen."""
        windows = Windows.of(self.held_out, self.horizon)
        seen, is_unseen = seen_and_unseen(windows)
        errors = (predict(ensemble, windows, seen) - windows.y)[is_unseen]
        return float(np.sqrt(np.mean(errors**2))) + ERROR_OFFSET


def predict(ensemble: Sequence[Candidate], windows: Windows, seen: int) -> np.ndarray:
    """Returns the median of the models' free runs, whose starts come from the first `seen` rows."""
    runs = (Simulation(c.model, estimate_local(c, windows, seen), windows) for c in ensemble)
    return np.median([run.outputs for run in runs], axis=0)


def seen_and_unseen(windows: Windows) -> tuple[int, np.ndarray]:
    """Returns how many rows a held-out simulation sees, and a mask of the other rows."""
    seen = min(SEEN, windows.length // 3)
    return seen, (windows.weights > 0) & (np.arange(windows.length) >= seen)


def _residual_error(ensemble: Sequence[Candidate], windows: Windows) -> float:
    """Returns the RMS error that remains if the local parameters are estimated from all rows."""
    errors = predict(ensemble, windows, windows.length) - windows.y
    return float(np.sqrt(np.mean(errors[windows.weights > 0] ** 2))) + ERROR_OFFSET


def _median_objective(candidates: Sequence[Candidate]) -> float:
    return float(np.median([candidate.objective for candidate in candidates]))


def _split(experiments: Sequence[Experiment]) -> tuple[list[Experiment], list[Experiment]]:
    """Holds out a quarter: every fourth experiment if many are alike, or else a part of each."""
    lengths = [experiment.length for experiment in experiments]
    if is_step_test(experiments):  # The rows of the step itself cannot be spared.
        spare = [
            max((e.length - moving_rows(e).stop) // 4, SHORTEST_EXPERIMENT // 2)
            for e in experiments
        ]
        ends = [(e, e.length - rows) for e, rows in zip(experiments, spare, strict=True)]
        return [e.between(0, k) for e, k in ends], [e.between(k, e.length) for e, k in ends]
    if len(experiments) >= MANY and max(lengths) < 3 * np.median(lengths):
        return [e for k, e in enumerate(experiments) if k % 4 != 1], list(experiments[1::4])
    training = []
    held_out = []
    for experiment in experiments:
        if experiment.length < min(4 * SEEN, max(lengths)):
            training.append(experiment)
            continue
        start, stop = _most_typical_quarter(experiment)
        parts = (experiment.between(0, start), experiment.between(stop, experiment.length))
        training += [part for part in parts if part.length]
        held_out.append(experiment.between(start, stop))
    return training, held_out


def _most_typical_quarter(experiment: Experiment) -> tuple[int, int]:
    """Returns the quarter whose outputs move most while they stay in the range of the others."""
    y = experiment.y[experiment.first :]

    def score(rows: tuple[int, int]) -> float:
        start, stop = rows
        quarter = y[start:stop]
        low, high = np.quantile(np.vstack([y[:start], y[stop:]]), [0.05, 0.95], axis=0)
        beyond = quarter - quarter.clip(low, high)
        return float(np.sum(np.minimum(quarter.std(axis=0), 0.5) - beyond.std(axis=0)))

    edges = np.linspace(0, len(y), 5).astype(int).tolist()
    return max(pairwise(edges), key=score)


def _correlation_time(experiments: Sequence[Experiment]) -> int:
    """Returns the lag in rows at which the slowest output's autocorrelation has halved."""
    y = max(experiments, key=attrgetter("length")).y
    power = np.abs(np.fft.rfft(y - y.mean(axis=0), 2 * len(y), axis=0)) ** 2
    autocorrelation = np.fft.irfft(power, axis=0)[: len(y)]
    return int(np.argmax(autocorrelation < autocorrelation[0] / 2, axis=0).max())

"""Finds the narrow bumps in a function that is not compiled, so that no step passes over one.

An integrator sees f only at a few points of each step. It misses a force that acts only while
0.5 < x < 0.501, unless one of those points lies there. switching.py finds such places in the graph
of a compiled function. Any other function is sampled along one state at a time, from the middle of
the starts to beyond where a simulation has come. That is repeated whenever the distance doubles.

With S(x) = f(x - w) - 2 f(x) + f(x + w), there is a bump of a width of about w at x if

    S(x - w) and S(x + w) have one sign, and are far larger than S(x - 2 w) and S(x + 2 w)

A slope, a curve, a kink or a single jump fails that test, and the error estimate sees those anyway.
A step may then move the state by at most its stride,

    stride = max(distance to the bump, w) / 2

A bump may move with another argument, as one in the gap between two masses does. Then its distance
counts as zero everywhere.
"""

from typing import NamedTuple

import numpy as np

from rltrain.control.models.function import BatchFunction
from rltrain.control.models.integrator import LEAST_SIZE

CELLS = (10_000, 100)  # A line is sampled in so many cells, once finely and once coarsely.
WIDTHS = (1, 2, 4, 8, 16, 32, 64)  # w is so many cells.
STENCIL = np.arange(-3, 4)  # The test reads f at these multiples of w from x.
CONTRAST = 4  # The inner S must be so many times the outer S.
NOTABLE = 1e-3  # A bump must be this share of the result's usual size along the line.
NOISE = 1e-6  # A solver in f may err by this share of the result's usual size at the start.
# The outer S must be below this share of the usual size too. That leaves out a pole, which the
# error estimate sees from afar.
CALM = 0.1
FADED = 1e-12  # Where the usual size is zero, the outer S may be this share of the inner S.
SHIFT = 0.2  # The other arguments go this share of the way to a sample, to show if a bump moves.
VANISHED = 0.01  # The bump has moved if less than this share of its height is left.
MOST_PLACES = 64  # Further bumps of a state count as lying everywhere, which bounds the list.
FARTHEST = 1e15  # A state beyond this distance has diverged.


class Bump(NamedTuple):
    place: float  # This is NaN for a bump that may lie anywhere.
    width: float


class Bumps:
    """The bumps that have been found so far. A row holds the arguments of f."""

    def __init__(self, f: BatchFunction) -> None:
        self.f = f
        self.states = range(f.size)
        self.origin = f.samples[0, 1 : 1 + f.size]
        at_start = f.samples.copy()
        at_start[:, 1 : 1 + f.size] = self.origin
        self.noise = NOISE * _usual_size(f.probed(at_start))
        self.first_reach = np.zeros(f.size)  # A state's lines are this long, times a power of 2.
        self.searched: set[tuple[int, float, bool]] = set()
        self.found: list[list[Bump]] = [[] for _ in self.states]

    def strides(self, x: np.ndarray) -> np.ndarray:
        """Returns how far a step may move each state, from an x of [state, simulation]."""
        return np.array([self._stride(i, x[i]) for i in self.states])

    def _stride(self, i: int, values: np.ndarray) -> np.ndarray:
        places, widths = np.reshape(self.found[i], (-1, 2)).T
        return np.fmax(np.abs(values[:, None] - places), widths).min(axis=1, initial=np.inf) / 2

    def search_spans(self, before: np.ndarray, after: np.ndarray) -> bool:
        """Searches the ground that is new between these rows. Returns whether a bump was found."""
        count = sum(map(len, self.found))
        rows = np.vstack([after, before])
        for i in self.states:
            # A bump may act in one direction only, as friction may, so each direction is searched.
            is_rising = np.tile(after[:, 1 + i] > before[:, 1 + i], 2)
            reaches = self._reaches(i, rows[:, 1 + i] - self.origin[i])
            lines = zip(reaches.tolist(), is_rising.tolist(), strict=True)
            for row, (reach, rises) in enumerate(lines):
                if reach and (i, reach, rises) not in self.searched:
                    self.searched.add((i, reach, rises))
                    self._search(i, rows[row], self.origin[i], reach)
        return sum(map(len, self.found)) > count

    def _reaches(self, i: int, offsets: np.ndarray) -> np.ndarray:
        """Returns the signed length of the line that covers each offset from the origin, or 0."""
        offsets = np.where(np.abs(offsets) < FARTHEST, offsets, 0)
        if not offsets.any():
            return offsets
        if not self.first_reach[i]:
            self.first_reach[i] = max(np.abs(offsets).max(), LEAST_SIZE * abs(self.origin[i]))
        doublings = np.ceil(np.log2((np.abs(offsets) / self.first_reach[i]).clip(1)))
        return np.sign(offsets) * self.first_reach[i] * 2**doublings

    def search_episode(self, visited: np.ndarray) -> None:
        """Searches an episode's range again, since a bump may vanish at some other arguments."""
        for i in self.states:
            values = visited[:, 1 + i]
            if np.ptp(values) > LEAST_SIZE * np.abs(values).max():
                self._search(i, visited[len(visited) // 2], values.min(), np.ptp(values))

    def _search(self, i: int, row: np.ndarray, start: float, length: float) -> None:
        """Notes the bumps along a line of state i, with the row's other arguments."""
        margin = STENCIL[-1] * WIDTHS[-1]
        for cells in CELLS:
            line = start + length / cells * np.arange(-margin, cells + margin + 1)
            results = self.f.along(row, 1 + i, line)
            centres = margin + np.arange(cells + 1)
            size = _usual_size(results[:, centres])
            for w in WIDTHS:
                height, outer = _height(results[:, centres + w * STENCIL[:, None]])
                is_bump = height > np.maximum(CONTRAST * outer, NOTABLE * size + self.noise)
                is_bump &= outer < CALM * size + FADED * height
                # The highest point comes first, so that it stands for the rest of its bump.
                for result, k in np.argwhere(is_bump)[np.argsort(-height[is_bump])]:
                    bump = Bump(place=line[centres[k]], width=w * abs(length) / cells)
                    self._note(i, row, bump, result, height[result, k])

    def _note(self, i: int, row: np.ndarray, bump: Bump, result: int, height: float) -> None:
        if self._stride(i, np.array([bump.place])) <= bump.width:
            return
        is_anywhere = len(self.found[i]) >= MOST_PLACES
        for sample in self.f.samples[:2]:
            shifted = row + SHIFT * (sample - row)
            results = self.f.along(shifted, 1 + i, bump.place + bump.width * STENCIL)
            left, outer = _height(results)
            is_anywhere |= left[result] < max(outer[result], VANISHED * height)
        self.found[i].append(bump._replace(place=np.nan) if is_anywhere else bump)


def _height(results: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the lesser inner S and the greater outer S, for results of [result, STENCIL, ...]."""
    with np.errstate(all="ignore"):
        far_left, left, _, right, far_right = np.diff(results, 2, axis=1).swapaxes(0, 1)
        inner = np.minimum(np.abs(left), np.abs(right)) * (np.sign(left) == np.sign(right))
    return inner, np.maximum(np.abs(far_left), np.abs(far_right))


def _usual_size(results: np.ndarray) -> np.ndarray:
    """Returns the median size of each row's finite entries, as a column."""
    finite = [np.abs(row[np.isfinite(row)]) for row in results]
    return np.array([[np.median(row) if row.size else 0.0] for row in finite])

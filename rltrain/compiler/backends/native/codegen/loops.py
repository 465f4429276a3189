"""Writes the kernels that are loops over rows: element-wise work, reductions and lookups.

A loop's vectors run along whichever axis is contiguous. Where they run across the columns, a
reduction keeps one total in each lane, and folds the lanes together at the end of the row. Where
they run down the rows, each lane is a row of its own. Either way one thread sums a whole row.

The lookups are what sampling from replay needs: gathering rows, running sums, searching and
scattering.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from operator import add

from rltrain.compiler.backends.native.codegen.arrays import LARGE, Index, KernelFunction, rounded
from rltrain.compiler.backends.native.codegen.ir import DOUBLE, FLOAT, INT, Value, where
from rltrain.compiler.backends.native.codegen.maths import maximum, minimum
from rltrain.compiler.backends.native.cpus import Cpu
from rltrain.compiler.backends.native.fuse import COLUMNS, ROWS, Kernel
from rltrain.compiler.backends.native.statements import Assign, Lookup
from rltrain.compiler.program import View

# Each reduction has a way to combine two values, and a neutral value to start from.
REDUCTIONS: dict[str | None, tuple[Callable[[Value, Value], Value], float]] = {
    "sum": (add, 0.0),
    "mean": (add, 0.0),
    "amax": (maximum, -math.inf),
    "amin": (minimum, math.inf),
}
# A large vector is prefetched this many elements ahead. Less would leave memory too little time to
# answer, and more would leave more of the vector's start without a prefetch.
AHEAD = 512
INDEPENDENT_SUMS = 4  # vectors summed side by side, since each addition waits for the one before


def write_loop(function: KernelFunction, kernel: Kernel, cpu: Cpu) -> None:
    """A unit of work is a block of rows. Each sweep does the whole block before the next begins.

    The CPU can then overlap the rows' sums, and a sweep over one column takes a single vector.
    """
    rows = kernel.sweeps[0][0].shape[ROWS]
    size = cpu.lanes
    if kernel.axis == ROWS:
        size *= INDEPENDENT_SUMS

    def block(top: Value, height: int) -> None:
        for view, to_write in large_views(kernel, (rows, 1)):  # such as Adam's vectors
            function.array(view).prefetch(top + AHEAD, 0, to_write)
        for sweep in kernel.sweeps:
            write = partial(_sweep, function, kernel, sweep)
            if kernel.axis == COLUMNS and sweep[0].shape[COLUMNS] > 1:
                function.repeat(0, height, partial(_across, write, top, cpu.lanes))
            else:
                write(top, height, ROWS)

    function.units = math.ceil(rows / size)
    function.some_chunks(rows, size, function.start, function.stop, block)


def large_views(
    kernel: Kernel, shape: tuple[int, ...], apart_from: Sequence[View] = ()
) -> list[tuple[View, bool]]:
    """Returns the views of this shape that are worth prefetching, and whether each is written."""
    if math.prod(shape) < LARGE:
        return []
    stores = kernel.stores()
    views = dict.fromkeys(kernel.loads() + stores)
    return [(v, v in stores) for v in views if v.shape == shape and v not in apart_from]


def _across(write: Callable[..., None], top: Value, lanes: int, row: Value) -> None:
    """Writes a sweep over one row of the block, with vectors that run across the columns."""
    write(top + row, lanes, COLUMNS)


def _sweep(
    function: KernelFunction, kernel: Kernel, sweep: list[Assign], row: Value, lanes: int, axis: int
) -> None:
    """Writes a loop over the columns, for one row or, if `axis` is ROWS, for `lanes` rows."""
    reductions = [statement for statement in sweep if statement.reduction]
    rules = [REDUCTIONS[statement.reduction] for statement in reductions]
    columns = sweep[0].shape[COLUMNS]

    def step(column: Value, width: int, *totals: Value) -> list[Value]:
        width = width if axis == COLUMNS else lanes
        terms = compute(function, kernel, sweep, {}, row, column, width, axis)
        return [
            combine(total, term.padded(lanes, neutral))
            for total, term, (combine, neutral) in zip(totals, terms, rules, strict=True)
        ]

    starts = [function.constant(neutral, FLOAT, lanes) for _, neutral in rules]
    totals = function.chunks(columns, lanes if axis == COLUMNS else 1, step, starts)
    for statement, total, (combine, _) in zip(reductions, totals or (), rules, strict=True):
        while axis == COLUMNS and total.width > 1:
            half = total.width // 2
            total = combine(total.shuffle(range(half)), total.shuffle(range(half, 2 * half)))
        if statement.reduction == "mean":
            total = total * (1 / columns)
        if statement.target not in kernel.unread:
            function.array(statement.target).store(total, row, 0, axis)


def compute(
    function: KernelFunction,
    kernel: Kernel,
    sweep: list[Assign],
    results: dict[View, Value],
    row: Index,
    column: Index,
    width: int,
    axis: int = COLUMNS,
) -> list[Value]:
    """Computes and stores one vector of each statement, and returns the reductions' terms.

    `results` holds the values that are in registers already, by their view.
    """

    def value(item: View | float) -> Value:
        if not isinstance(item, View):
            return function.alike(item)[0]
        if item in results:
            return results[item]
        return function.array(item).load(row, column, width, axis)

    terms = []
    for statement in sweep:
        (result,) = function.alike(statement.formula(*map(value, statement.inputs)))
        result = rounded(result, statement.target.dtype).spread(width)
        if statement.reduction:
            terms.append(result)
        else:
            results[statement.target] = result
    for view, result in results.items():
        if view not in kernel.unread:
            function.array(view).store(result, row, column, axis)
    return terms


def write_lookup(function: KernelFunction, lookup: Lookup, cpu: Cpu) -> None:
    """A unit of work is a row of the target."""
    write_row = getattr(_Rows(function, lookup.target, cpu), lookup.name)
    function.units = lookup.target.shape[0]
    function.repeat(function.start, function.stop, lambda row: write_row(row, *lookup.reads))


class _Rows:
    """Each method writes the code for one row of the lookup that has its name."""

    def __init__(self, function: KernelFunction, target: View, cpu: Cpu) -> None:
        self.function = function
        self.array = function.array
        self.lanes = cpu.lanes
        self.target = function.array(target)
        self.columns = target.shape[1]

    def gather(self, row: Value, source: View, indices: View) -> None:
        chosen = self._within(self.array(indices).load(row, 0), source.shape[0])

        def copy(column: Value, width: int) -> None:
            vector = self.array(source).load(chosen, column, width).spread(width)
            self.target.store(vector, row, column)

        self.function.chunks(self.columns, self.lanes, copy)

    def cumsum(self, row: Value, source: View) -> None:
        """Sums in double precision, as torch does, so that both sample the same transitions."""

        def add(column: Value, total: Value) -> list[Value]:
            total += self.array(source).load(row, column)
            self.target.store(total.to(FLOAT), row, column)
            return [total]

        self.function.repeat(0, self.columns, add, [self.function.constant(0, DOUBLE)])

    def search(self, row: Value, sums: View, wanted: View) -> None:
        """Counts the sorted `sums` that are below each wanted value.

        This is a binary search without branches, which settles the count's highest bit first.
        """
        size = sums.shape[1]
        sums_row = row if sums.shape[0] > 1 else 0

        def find(column: Value) -> None:
            value = self.array(wanted).load(row, column)
            count = self.function.constant(0, INT)
            for bit in reversed(range(size.bit_length())):
                more = minimum(count + (1 << bit), size)
                count = where(self.array(sums).load(sums_row, more - 1) >= value, count, more)
            self.target.store(count, row, column)

        self.function.repeat(0, self.columns, find)

    def scatter(self, row: Value, _: View, indices: View, values: View) -> None:
        self._each_index(indices, values, lambda index, value: value)

    def scatter_largest(self, row: Value, target: View, indices: View, values: View) -> None:
        """An index that comes twice keeps its larger value."""
        self.scatter(row, target, indices, values)
        self._each_index(indices, values, lambda i, value: maximum(self.target.load(0, i), value))

    def _each_index(self, indices: View, values: View, new: Callable[..., Value]) -> None:
        """Stores `new(index, value)` in the target at each of the indices."""

        def put(column: Value) -> None:
            index = self._within(self.array(indices).load(0, column), self.columns)
            self.target.store(new(index, self.array(values).load(0, column)), 0, index)

        self.function.repeat(0, indices.shape[1], put)

    def _within(self, index: Value, size: int) -> Value:
        return self.function.checked(index, (index >= 0) & (index < size), harmless=0)

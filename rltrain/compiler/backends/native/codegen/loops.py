"""Writes the kernels that are loops over rows: element-wise work and reductions."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from operator import add

from rltrain.compiler.backends.native.codegen.arrays import LARGE, Index, KernelFunction, rounded
from rltrain.compiler.backends.native.codegen.ir import FLOAT, Value
from rltrain.compiler.backends.native.codegen.maths import maximum, minimum
from rltrain.compiler.backends.native.cpus import Cpu
from rltrain.compiler.backends.native.fuse import COLUMNS, ROWS, Kernel
from rltrain.compiler.backends.native.statements import Assign
from rltrain.compiler.program import View

# For each reduction, how it combines two values and what it starts from.
REDUCTIONS: dict[str | None, tuple[Callable[[Value, Value], Value], float]] = {
    "sum": (add, 0.0),
    "mean": (add, 0.0),
    "amax": (maximum, -math.inf),
    "amin": (minimum, math.inf),
}
AHEAD = 512  # elements
INDEPENDENT_SUMS = 4  # vectors summed side by side, since each addition waits for the one before


def write_loop(function: KernelFunction, kernel: Kernel, cpu: Cpu) -> None:
    """A unit of work is a block of rows. Each sweep does the whole block before the next begins.

    The CPU can then overlap the rows' sums, and a sweep over one column takes a single vector.
    """
    rows, size = kernel.sweeps[0][0].shape[ROWS], cpu.lanes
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

    function.units = -(-rows // size)
    function.some_chunks(rows, size, function.start, function.stop, block)


def large_views(
    kernel: Kernel, shape: tuple[int, ...], apart_from: Sequence[View] = ()
) -> list[tuple[View, bool]]:
    """Those of this shape that are worth prefetching, and whether the kernel writes each."""
    stores = kernel.stores()
    views = dict.fromkeys(kernel.loads() + stores if math.prod(shape) >= LARGE else [])
    return [(v, v in stores) for v in views if v.shape == shape and v not in apart_from]


def _across(write: Callable[..., None], top: Value, lanes: int, row: Value) -> None:
    write(top + row, lanes, COLUMNS)


def _sweep(
    function: KernelFunction, kernel: Kernel, sweep: list[Assign], row: Value, lanes: int, axis: int
) -> None:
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
    """One vector of each statement. Stores the results, and returns the terms of the reductions.

    `results` holds those that are in registers already.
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

"""Writes matrix products, c = a b, in the way of the BLAS libraries.

The scheme is that of Goto and van de Geijn, "Anatomy of high-performance matrix multiplication"
(2008). For a of rows x depth, and b of depth x columns:

    for each panel of b, which is W columns wide:
        pack the panel, so that it is contiguous and stays in a near cache
        for each H rows of a:
            tile = 0                                    H x W sums, all in registers
            for k in range(depth):
                tile[i, :] += a[i, k] panel[k, :]       for each of the H rows i
            finish the tile with the kernel's other statements, and store it

With V vectors across a tile, a step in k takes H + V loads for H V multiply-adds, so arithmetic
sets the pace and memory does not. cpus.py chooses H and V to fill the registers.

The depth is never split. Each sum therefore runs in one order, whichever thread computes it, and
a bias and an activation can be applied while the tile is still in the nearest cache.
"""

import math
from functools import cache, partial

from rltrain.compiler.backends.native.codegen.arrays import LARGE, LINE, Array, KernelFunction
from rltrain.compiler.backends.native.codegen.ir import FLOAT, POINTER, Function, Value
from rltrain.compiler.backends.native.codegen.loops import compute, large_views
from rltrain.compiler.backends.native.codegen.maths import minimum
from rltrain.compiler.backends.native.cpus import Cpu
from rltrain.compiler.backends.native.fuse import ROWS, Kernel
from rltrain.compiler.backends.native.statements import Product

# One round of the inner loop takes this many steps in k. More would spread the loop's own
# instructions thinner, but would make more code to compile.
UNROLL = 4


def write_product(function: KernelFunction, kernel: Kernel, product: Product, cpu: Cpu) -> None:
    """A unit of work is a tile's height of rows, and a piece is a panel."""
    rows, depth = product.a.shape
    columns = product.b.shape[1]
    a = function.array(product.a)
    b = function.array(product.b)
    widest = cpu.tile_vectors * cpu.lanes
    tile = Array(function.workspace, (widest, 1))  # the workspace holds a tile, and then a panel
    uncached = large_views(kernel, product.target.shape, apart_from=product.reads)

    def each_panel(column: Value, width: int) -> None:
        padded = math.ceil(width / cpu.lanes) * cpu.lanes
        if b.strides == (padded, 1) and width == padded:  # b already has a panel's layout
            panel = b.at(0, column)
        else:
            panel = tile.at(cpu.tile_rows, 0)
            pack = _pack(depth, width, padded, b.strides, cpu.lanes)
            function.call(function.include(pack), [b.at(0, column), panel])

        def each_tile(top: Value, height: int) -> None:
            def prefetch(row: Value) -> None:
                for view, to_write in uncached:
                    for line in range(0, width, LINE):
                        function.array(view).prefetch(top + row, column + line, to_write)

            def finish(row: Value) -> None:
                results = {product.target: tile.load(row, 0, width)}
                compute(function, kernel, kernel.sweeps[0], results, top + row, column, width)

            if uncached:  # what `finish` needs then arrives while the tile is summed
                function.repeat(0, height, prefetch)
            number = top.integer("udiv", cpu.tile_rows) - function.start
            ahead = _share_of_panel(b, column + widest, depth, widest, number)
            stride = ahead.strides[ROWS] if depth * columns >= LARGE else 0
            multiply = function.include(_multiply(height, depth, padded, a.strides, widest, stride))
            function.call(multiply, [a.at(top, 0), panel, tile.pointer, ahead.pointer])
            function.repeat(0, height, finish)

        function.some_chunks(rows, cpu.tile_rows, function.start, function.stop, each_tile)

    function.some_chunks(columns, widest, function.piece, function.piece + 1, each_panel)
    function.units = math.ceil(rows / cpu.tile_rows)
    function.pieces = math.ceil(columns / widest)
    function.workspace_size = (cpu.tile_rows + depth) * widest


def _share_of_panel(b: Array, column: Value, depth: int, width: int, number: Value) -> Array:
    """Returns the cache lines of the next panel that a tile prefetches, one in each round.

    A thread's tiles are numbered from 0, and each takes another share, so that the whole panel
    has arrived when it is to be packed.
    """
    if b.strides[ROWS] == 1:  # b's columns are contiguous, and a tile takes a few of them
        return Array(b.at(0, column + minimum(number * (LINE // UNROLL), width)), (LINE, 0))
    # Otherwise b's rows are contiguous, and a tile takes one line from each of a block of rows.
    row = number.integer("urem", UNROLL) * (depth // UNROLL)
    line = minimum(number.integer("udiv", UNROLL) * LINE, max(width - LINE, 0))
    return Array(b.at(row, column + line), (b.strides[ROWS], 0))


@cache
def _multiply(
    height: int,
    depth: int,
    width: int,
    strides: tuple[int, ...],
    tile_stride: int,
    ahead_stride: int,
) -> Function:
    """Returns the inner kernel, which multiplies `height` rows of a by a panel into a tile.

    Unless `ahead_stride` is 0, it also prefetches one line of `ahead` in each round.
    """
    function = Function(POINTER, POINTER, POINTER, POINTER)
    a = Array(function.parameters[0], strides)
    panel = Array(function.parameters[1], (width, 1))
    tile = Array(function.parameters[2], (tile_stride, 1))
    ahead = Array(function.parameters[3], (ahead_stride, 0))

    def one_round(first: Value, count: int, *sums: Value) -> list[Value]:
        a_here = a._replace(pointer=a.at(0, first))
        panel_here = panel._replace(pointer=panel.at(first, 0))
        if ahead_stride:
            ahead.prefetch(first.integer("udiv", UNROLL), 0, level=2)
        totals = list(sums)
        for k in range(count):
            row_of_b = panel_here.load(k, 0, width)
            totals = [total + a_here.load(i, k) * row_of_b for i, total in enumerate(totals)]
        return totals

    zeros = [function.constant(0, FLOAT, width)] * height
    for i, total in enumerate(function.chunks(depth, UNROLL, one_round, zeros)):
        tile.store(total, i, 0)
    return function


@cache
def _pack(depth: int, width: int, padded: int, strides: tuple[int, ...], lanes: int) -> Function:
    """Returns a function that copies columns of b to a panel, padded with 0 to whole vectors."""
    function = Function(POINTER, POINTER)
    b = Array(function.parameters[0], strides)
    panel = Array(function.parameters[1], (padded, 1))

    def copy_row(k: Value) -> None:
        panel.store(b.load(k, 0, width).spread(width).padded(padded, 0), k, 0)

    def transpose_square(column: Value, across: int, k: Value, down: int) -> None:
        vectors = [b.load(k, column + j, down, ROWS).padded(lanes, 0) for j in range(across)]
        vectors += [function.constant(0, FLOAT, lanes)] * (lanes - across)
        for i, vector in enumerate(_transpose(vectors)[:down]):
            panel.store(vector, k + i, column)

    def transpose_columns(column: Value, across: int) -> None:
        function.chunks(depth, lanes, partial(transpose_square, column, across))

    # In a forward pass b is a layer's weights, transposed. Loading its contiguous columns and
    # turning them in registers is quicker than gathering its rows.
    if strides[ROWS] == 1:
        function.chunks(width, lanes, transpose_columns)
    else:
        function.repeat(0, depth, copy_row)
    return function


def _transpose(rows: list[Value]) -> list[Value]:
    """Transposes a square of vectors in log2(size) rounds of shuffles.

    The first round swaps the square's two off-diagonal blocks, the next does so within each of its
    four blocks, and so on.
    """
    size = len(rows)
    half = size // 2
    while half:
        upper = [size + j - half if j & half else j for j in range(size)]
        lower = [size + j if j & half else j + half for j in range(size)]
        swapped = []
        for i in range(size):
            if i & half:
                swapped.append(rows[i - half].shuffle(lower, rows[i]))
            else:
                swapped.append(rows[i].shuffle(upper, rows[i + half]))
        rows = swapped
        half //= 2
    return rows

"""Writes matrix products, c = a b, in the way of the BLAS libraries.

A panel of b's columns is copied so that it is contiguous and stays in the nearest cache. Each
tile of c is then summed in registers from that panel and a few rows of a. The kernel's other
statements, such as a bias and an activation, finish the tile before it is stored.
"""

import itertools
from functools import cache, partial

from rltrain.compiler.backends.native.codegen.arrays import LARGE, LINE, Array, KernelFunction
from rltrain.compiler.backends.native.codegen.ir import FLOAT, POINTER, Function, Value
from rltrain.compiler.backends.native.codegen.loops import compute, large_views
from rltrain.compiler.backends.native.codegen.maths import minimum
from rltrain.compiler.backends.native.cpus import Cpu
from rltrain.compiler.backends.native.fuse import ROWS, Kernel
from rltrain.compiler.backends.native.statements import Product

UNROLL = 4


def write_product(function: KernelFunction, kernel: Kernel, product: Product, cpu: Cpu) -> None:
    """A unit of work is a tile's height of rows, and a piece is a panel."""
    (rows, depth), columns = product.a.shape, product.b.shape[1]
    a, b = function.array(product.a), function.array(product.b)
    widest = cpu.tile_vectors * cpu.lanes
    tile = Array(function.workspace, (widest, 1))
    cold = large_views(kernel, product.target.shape, apart_from=product.reads)

    def each_panel(column: Value, width: int) -> None:
        padded = -(-width // cpu.lanes) * cpu.lanes
        if b.strides == (padded, 1) and width == padded:  # b is a panel as it lies
            panel = b.at(0, column)
        else:
            panel = tile.at(cpu.tile_rows, 0)
            pack = _pack(depth, width, padded, b.strides, cpu.lanes)
            function.call(function.include(pack), [b.at(0, column), panel])

        def each_tile(top: Value, height: int) -> None:
            def prefetch(row: Value) -> None:
                for (view, to_write), line in itertools.product(cold, range(0, width, LINE)):
                    function.array(view).prefetch(top + row, column + line, to_write)

            def finish(row: Value) -> None:
                results = {product.target: tile.load(row, 0, width)}
                compute(function, kernel, kernel.sweeps[0], results, top + row, column, width)

            if cold:
                function.repeat(0, height, prefetch)
            number = top.binary("", "udiv", cpu.tile_rows) - function.start
            ahead = _share_of_panel(b, column + widest, depth, widest, number)
            stride = ahead.strides[ROWS] if depth * columns >= LARGE else 0
            multiply = function.include(_multiply(height, depth, padded, a.strides, widest, stride))
            function.call(multiply, [a.at(top, 0), panel, tile.pointer, ahead.pointer])
            function.repeat(0, height, finish)

        function.some_chunks(rows, cpu.tile_rows, function.start, function.stop, each_tile)

    function.some_chunks(columns, widest, function.piece, function.piece + 1, each_panel)
    function.units, function.pieces = -(-rows // cpu.tile_rows), -(-columns // widest)
    function.workspace_size = (cpu.tile_rows + depth) * widest


def _share_of_panel(b: Array, column: Value, depth: int, width: int, number: Value) -> Array:
    """The cache lines of a coming panel that a tile prefetches, one for each round of its loop.

    The tiles numbered from 0 take turns, so that the panel has arrived when it is to be packed.
    """
    if b.strides[ROWS] == 1:
        return Array(b.at(0, column + minimum(number * (LINE // UNROLL), width)), (LINE, 0))
    row = number.binary("", "urem", UNROLL) * (depth // UNROLL)
    line = minimum(number.binary("", "udiv", UNROLL) * LINE, max(width - LINE, 0))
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
    """From some rows of a and a panel to a tile."""
    function = Function(POINTER, POINTER, POINTER, POINTER)
    layouts = (strides, (width, 1), (tile_stride, 1), (ahead_stride, 0))
    a, panel, tile, ahead = map(Array, function.parameters, layouts)

    def one_round(first: Value, count: int, *sums: Value) -> list[Value]:
        a_here = a._replace(pointer=a.at(0, first))
        panel_here = panel._replace(pointer=panel.at(first, 0))
        if ahead_stride:
            ahead.prefetch(first.binary("", "udiv", UNROLL), 0, level=2)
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
    """From some columns of b to a panel, which is padded with zeros to whole vectors."""
    function = Function(POINTER, POINTER)
    b, panel = map(Array, function.parameters, (strides, (padded, 1)))

    def copy_row(k: Value) -> None:
        panel.store(b.load(k, 0, width).spread(width).padded(padded, 0), k, 0)

    def turn_square(column: Value, across: int, k: Value, down: int) -> None:
        vectors = [b.load(k, column + j, down, ROWS).padded(lanes, 0) for j in range(across)]
        vectors += [function.constant(0, FLOAT, lanes)] * (lanes - across)
        for i, vector in enumerate(_transpose(vectors)[:down]):
            panel.store(vector, k + i, column)

    if strides[ROWS] == 1:  # a layer's weights, on the way forward
        function.chunks(
            width, lanes, lambda j, n: function.chunks(depth, lanes, partial(turn_square, j, n))
        )
    else:
        function.repeat(0, depth, copy_row)
    return function


def _transpose(rows: list[Value]) -> list[Value]:
    """Swaps the off-diagonal halves of the square, then those of its quarters, and so on."""
    size = len(rows)
    half = size // 2
    while half:
        upper = [size + j - half if j & half else j for j in range(size)]
        lower = [size + j if j & half else j + half for j in range(size)]
        rows = [
            rows[i - half].shuffle(lower, rows[i])
            if i & half
            else rows[i].shuffle(upper, rows[i + half])
            for i in range(size)
        ]
        half //= 2
    return rows

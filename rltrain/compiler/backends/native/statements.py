"""The compiler's own language. Every view in a statement is a matrix; a vector is one column."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from rltrain.compiler.program import Op, View

MOST_SLICES = 256


class Unsupported(Exception):
    """The operator is left to torch."""


class Assign(NamedTuple):
    """target[i, j] = formula(*inputs[i, j]), or a reduction of that over j into one column."""

    target: View
    formula: Callable[..., Any]
    inputs: tuple[View | float, ...]
    shape: tuple[int, ...]  # the ranges of i and j
    reduction: str | None = None  # sum, mean, amax or amin

    @property
    def reads(self) -> list[View]:
        return [view for view in self.inputs if isinstance(view, View)]

    @property
    def writes(self) -> list[View]:
        return [self.target]


class Product(NamedTuple):
    """The matrix product target = a b."""

    target: View
    a: View
    b: View

    @property
    def reads(self) -> list[View]:
        return [self.a, self.b]

    @property
    def writes(self) -> list[View]:
        return [self.target]


class Lookup(NamedTuple):
    """Work on a row at a time whose addresses or order depend on the data, such as a gather."""

    name: str  # of its function in codegen/lookups.py
    target: View
    reads: list[View]

    @property
    def writes(self) -> list[View]:
        return [self.target]


Statement = Assign | Product | Lookup | Op  # an Op runs through torch
Statements = Iterator[Statement]


def require(condition: bool) -> None:
    if not condition:
        raise Unsupported


def assign(
    target: View,
    formula: Callable[..., Any],
    inputs: Sequence[View | float],
    reduction: str | None = None,
    over: Collection[int] = (),
) -> Assign:
    """An Assign from views of any rank, broadcast as in torch. A reduced target keeps its rank."""
    views = [target, *(view for view in inputs if isinstance(view, View))]
    shape = np.broadcast_shapes(*(view.shape for view in views))
    strides = [_broadcast(view, len(shape)) for view in views]
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    inner = [axis for axis in axes if axis in over]
    outer = [axis for axis in axes if axis not in over]
    if not inner:
        reduction = None
        outer.sort(key=lambda axis: -strides[0][axis])
        if len(outer) > 1:
            inner = [outer.pop()]
    for group in (outer, inner):
        for slow, fast in pairwise(group):
            if any(steps[slow] != steps[fast] * shape[fast] for steps in strides):
                raise Unsupported
    sizes = tuple(math.prod(shape[axis] for axis in group) for group in (outer, inner))

    def matrix(view: View) -> View:
        steps = _broadcast(view, len(shape))
        flat = tuple(steps[group[-1]] if group else 0 for group in (outer, inner))
        return view._replace(
            shape=tuple(n if s else 1 for n, s in zip(sizes, flat, strict=True)), strides=flat
        )

    matrices = tuple(matrix(view) if isinstance(view, View) else view for view in inputs)
    return Assign(matrix(target), formula, matrices, sizes, reduction)


def assigns(
    target: View,
    formula: Callable[..., Any],
    inputs: Sequence[View | float],
    reduction: str | None = None,
    over: Collection[int] = (),
) -> list[Assign]:
    """One Assign or, where the views make no matrices, one for each slice along the short axes."""
    with suppress(Unsupported):
        return [assign(target, formula, inputs, reduction, over)]
    axes = [axis for axis, size in enumerate(target.shape) if size > 1]
    axes.sort(key=lambda axis: target.shape[axis])
    count = math.prod(target.shape[axis] for axis in axes[: -1 if over else -2])
    require(bool(axes) and count <= MOST_SLICES)
    axis = axes[0] - len(target.shape)

    def part(view: Any, index: int) -> Any:
        varies = isinstance(view, View) and len(view.shape) >= -axis and view.shape[axis] > 1
        return sliced(view, axis % len(view.shape), index, 1) if varies else view

    parts = (
        assigns(part(target, i), formula, [part(view, i) for view in inputs], reduction, over)
        for i in range(target.shape[axis])
    )
    return [statement for statements in parts for statement in statements]


def _broadcast(view: View, rank: int) -> list[int]:
    """Its strides, with 0 along each axis on which it does not vary."""
    own = [stride if size > 1 else 0 for size, stride in zip(view.shape, view.strides, strict=True)]
    return [0] * (rank - len(own)) + own


def transposed(view: View) -> View:
    return view._replace(shape=view.shape[::-1], strides=view.strides[::-1])


def unsqueezed(view: View, axis: int) -> View:
    shape, strides = view.shape, view.strides
    return view._replace(
        shape=(*shape[:axis], 1, *shape[axis:]), strides=(*strides[:axis], 0, *strides[axis:])
    )


def sliced(view: View, axis: int, start: int, size: int) -> View:
    shape = (*view.shape[:axis], size, *view.shape[axis + 1 :])
    return view._replace(offset=view.offset + start * view.strides[axis], shape=shape)


def columns(view: View, pitch: int) -> range:
    """The columns that it touches if its buffer is cut into rows of `pitch` elements."""
    steps = zip(view.shape, view.strides, strict=True)
    start = view.offset % pitch
    stop = start + 1 + sum((size - 1) * stride for size, stride in steps if stride % pitch)
    return range(start, stop) if stop <= pitch else range(pitch)


def overlap(a: View, b: View) -> bool:
    """Unlike `View.overlaps`, this tells apart the column blocks of a concatenation."""
    if not a.overlaps(b):
        return False
    pitch = max([1, *a.strides, *b.strides])
    ours, theirs = columns(a, pitch), columns(b, pitch)
    return a.dtype != b.dtype or (ours.start < theirs.stop and theirs.start < ours.stop)


def hazards(first: Statement, second: Statement) -> list[tuple[View, View]]:
    """The pairs of views that fix the order of two statements."""
    pairs = [(a, b) for a in first.writes for b in second.reads + second.writes]
    pairs += [(a, b) for a in first.reads for b in second.writes]
    return [(a, b) for a, b in pairs if overlap(a, b)]

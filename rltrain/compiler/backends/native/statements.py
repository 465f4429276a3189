"""The compiler's own language. Each of torch's operators becomes a few statements of three kinds:

    Assign    target[i, j] = formula(x[i, j], y[i, j], ...), or a reduction of that over j
    Product   target[i, j] = sum over k of a[i, k] b[k, j]
    Lookup    work on one row at a time, whose addresses or order depend on the data

Every view in a statement is a matrix. A vector is one column, and a stride of 0 broadcasts.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from itertools import chain, pairwise, product
from typing import Any, NamedTuple

import numpy as np

from rltrain.compiler.program import Op, View

# An operator on many axes may be cut into this many statements. Each adds to the time to compile,
# so one that needs more is left to torch.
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

    name: str  # of its function in codegen/loops.py
    target: View
    reads: list[View]

    @property
    def writes(self) -> list[View]:
        return [self.target]


Statement = Assign | Product | Lookup | Op  # an Op runs through torch
Statements = Iterator[Statement]


def require(condition: bool) -> None:
    """Leaves the present operator to torch unless the condition holds."""
    if not condition:
        raise Unsupported


def assign(
    target: View,
    formula: Callable[..., Any],
    inputs: Sequence[View | float],
    reduction: str | None = None,
    over: Collection[int] = (),
) -> Assign:
    """Returns an Assign for views of any rank, which are broadcast as in torch.

    The axes are merged into an outer one, i, and an inner one, j. A reduction runs over the axes
    `over`, which its target keeps with size 1. Raises Unsupported if the strides allow no merging.
    """
    views = [target, *(view for view in inputs if isinstance(view, View))]
    shape = np.broadcast_shapes(*(view.shape for view in views))
    strides = [_broadcast(view, len(shape)) for view in views]
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    inner = [axis for axis in axes if axis in over]
    outer = [axis for axis in axes if axis not in over]
    if not inner:  # nothing is reduced, so j is the axis along which the target is densest
        reduction = None
        outer.sort(key=lambda axis: -strides[0][axis])
        if len(outer) > 1:
            inner = [outer.pop()]
    groups = (outer, inner)
    for group in groups:
        # Two axes merge if, in every view, a step along the slow one spans the whole fast one.
        for slow, fast in pairwise(group):
            require(all(steps[slow] == steps[fast] * shape[fast] for steps in strides))
    sizes = tuple(math.prod(shape[axis] for axis in group) for group in groups)

    def matrix(view: View) -> View:
        steps = _broadcast(view, len(shape))
        merged = tuple(steps[group[-1]] if group else 0 for group in groups)
        own_sizes = tuple(size if step else 1 for size, step in zip(sizes, merged, strict=True))
        return view._replace(shape=own_sizes, strides=merged)

    matrices = tuple(matrix(view) if isinstance(view, View) else view for view in inputs)
    return Assign(matrix(target), formula, inputs=matrices, shape=sizes, reduction=reduction)


def assigns(
    target: View,
    formula: Callable[..., Any],
    inputs: Sequence[View | float],
    reduction: str | None = None,
    over: Collection[int] = (),
) -> list[Assign]:
    """Like `assign`, but where the axes do not merge, returns an Assign for each slice."""
    with suppress(Unsupported):
        return [assign(target, formula, inputs, reduction, over)]
    axes = [axis for axis, size in enumerate(target.shape) if size > 1]
    axes.sort(key=lambda axis: target.shape[axis])
    kept = 1 if over else 2  # a matrix has room for this many of the target's axes, the longest
    count = math.prod(target.shape[axis] for axis in axes[:-kept])
    require(bool(axes) and count <= MOST_SLICES)
    axis = axes[0] - len(target.shape)  # the shortest, counted from the end as broadcasting does

    def part(view: Any, index: int) -> Any:
        varies = isinstance(view, View) and len(view.shape) >= -axis and view.shape[axis] > 1
        return sliced(view, axis % len(view.shape), index, 1) if varies else view

    statements = []
    for index in range(target.shape[axis]):
        parts = [part(view, index) for view in inputs]
        statements += assigns(part(target, index), formula, parts, reduction, over)
    return statements


def _broadcast(view: View, rank: int) -> list[int]:
    """Returns the view's strides for `rank` axes, with 0 wherever the view does not vary."""
    own = [stride if size > 1 else 0 for size, stride in zip(view.shape, view.strides, strict=True)]
    return [0] * (rank - len(own)) + own


def transposed(view: View) -> View:
    return view._replace(shape=view.shape[::-1], strides=view.strides[::-1])


def unsqueezed(view: View, axis: int) -> View:
    """Returns the view with a new axis of size 1."""
    shape = (*view.shape[:axis], 1, *view.shape[axis:])
    strides = (*view.strides[:axis], 0, *view.strides[axis:])
    return view._replace(shape=shape, strides=strides)


def sliced(view: View, axis: int, start: int, size: int) -> View:
    shape = (*view.shape[:axis], size, *view.shape[axis + 1 :])
    return view._replace(offset=view.offset + start * view.strides[axis], shape=shape)


def columns(view: View, pitch: int) -> range:
    """Returns the columns that the view touches if its buffer has rows of `pitch` elements."""
    steps = zip(view.shape, view.strides, strict=True)
    start = view.offset % pitch
    stop = start + 1 + sum((size - 1) * stride for size, stride in steps if stride % pitch)
    return range(start, stop) if stop <= pitch else range(pitch)


def overlap(a: View, b: View) -> bool:
    """Whether two views may share memory.

    Unlike `View.overlaps`, this tells apart the column blocks of a concatenation, whose rows
    interleave.
    """
    if not a.overlaps(b):
        return False
    pitch = max([1, *a.strides, *b.strides])
    ours = columns(a, pitch)
    theirs = columns(b, pitch)
    return a.dtype != b.dtype or (ours.start < theirs.stop and theirs.start < ours.stop)


def hazards(first: Statement, second: Statement) -> list[tuple[View, View]]:
    """Returns the overlapping pairs of views, one of them written, that order two statements."""
    pairs = chain(
        product(first.writes, second.reads + second.writes),
        product(first.reads, second.writes),
    )
    # Most pairs lie in different buffers, and comparing those first saves time in compiling.
    return [(a, b) for a, b in pairs if a.buffer == b.buffer and overlap(a, b)]

"""Passes over the statements that remove work, or clear the way for fusing."""

import math
from collections.abc import Iterator
from operator import mul

import torch

from rltrain.compiler.backends.native.formulas import same
from rltrain.compiler.backends.native.statements import (
    Assign,
    Product,
    Statement,
    assign,
    columns,
    overlap,
    sliced,
    transposed,
    unsqueezed,
)
from rltrain.compiler.program import Op, View

# A product's vectors run along its rows, so with this few columns most lanes would be empty. Such
# a product is quicker when transposed.
THIN = 8


def simplify(statements: list[Statement], scratch: set[int]) -> list[Statement]:
    """`scratch` numbers the buffers that nothing outside the program reads."""
    statements = draw_first(statements, scratch)
    statements = drop_unread(statements, scratch)
    return list(skip_zeroing([reshape_thin(statement) for statement in statements]))


def draw_first(statements: list[Statement], scratch: set[int]) -> list[Statement]:
    """Moves random draws to the front, so that they do not split the compiled kernels.

    Draws stay with torch, whose generators they use, and they keep their own order.
    """
    draws: list[Statement] = []
    others: list[Statement] = []
    untouched = set(scratch)  # the scratch buffers that no other statement has used so far
    for statement in statements:
        buffers = {view.buffer for view in statement.reads + statement.writes}
        if _is_draw(statement):
            if buffers <= untouched:
                draws.append(statement)
                continue
            untouched.clear()  # later draws must not overtake this one
        others.append(statement)
        untouched -= buffers
    return draws + others


def _is_draw(statement: Statement) -> bool:
    seeded = torch.Tag.nondeterministic_seeded
    return isinstance(statement, Op) and seeded in statement.operator.tags


def drop_unread(statements: list[Statement], scratch: set[int]) -> list[Statement]:
    """Drops results that nothing reads, and those columns of a product that nothing reads."""
    kept: list[Statement] = []
    later_reads: dict[int, list[View]] = {}
    for statement in reversed(statements):
        if not isinstance(statement, Op) and statement.target.buffer in scratch:
            target = statement.target
            readers = [view for view in later_reads.get(target.buffer, []) if overlap(view, target)]
            if not readers:
                continue
            if isinstance(statement, Product):
                statement = _narrowed(statement, readers)
        kept.append(statement)
        for view in statement.reads:
            later_reads.setdefault(view.buffer, []).append(view)
    return kept[::-1]


def _narrowed(product: Product, readers: list[View]) -> Product:
    """Returns the product of only those columns that the readers need.

    A critic's gradient, for example, is needed for its action but not for its observation.
    """
    target = product.target
    pitch = target.shape[1]
    is_plain = target.offset == 0 and target.strides == (pitch, 1)
    if not is_plain or any(view.dtype != target.dtype for view in readers):
        return product
    spans = [columns(view, pitch) for view in readers]
    start = min(span.start for span in spans)
    width = max(span.stop for span in spans) - start
    return product._replace(
        target=sliced(target, 1, start, width), b=sliced(product.b, 1, start, width)
    )


def reshape_thin(statement: Statement) -> Statement:
    """Rewrites a product with a very short side, which would leave most of a tile empty.

    With a side of 1 it becomes a sum of element-wise products, and otherwise (a b)' = b' a'.
    """
    if not isinstance(statement, Product):
        return statement
    target, a, b = statement
    if 1 in a.shape + b.shape:
        inputs = [unsqueezed(a, 1), unsqueezed(transposed(b), 0)]  # on the axes i, j and k
        return assign(unsqueezed(target, 2), mul, inputs, "sum", over=[2])
    if b.shape[1] <= THIN < a.shape[0] and a.strides[0] == 1:  # a first layer's weight gradient
        return Product(transposed(target), a=transposed(b), b=transposed(a))
    return statement


def skip_zeroing(statements: list[Statement]) -> Iterator[Statement]:
    """Turns `g = 0; g += x` into `g = 0 + x`, which saves two passes over each gradient."""
    zeros: list[View] = []  # vectors whose zeroing has been put off
    for statement in statements:
        if isinstance(statement, Assign) and _is_dense(statement.target):
            target = statement.target
            if not statement.inputs and statement.formula() == 0:
                yield from _write_zeros(zeros, statement)
                zeros.append(_vector(target, target.offset, math.prod(target.shape)))
                continue
            statement = _over_zeros(statement, zeros)
        yield from _write_zeros(zeros, statement)
        yield statement
    yield from (assign(vector, same, [0]) for vector in zeros)


def _over_zeros(statement: Assign, zeros: list[View]) -> Assign:
    """Returns the statement with 0 for its target's old values, if the target lies in `zeros`.

    The target then needs no zeroing, so it is cut out of `zeros`.
    """
    target = statement.target
    start = target.offset
    stop = start + math.prod(target.shape)
    for vector in zeros:
        end = vector.offset + vector.shape[0]
        same_buffer = vector.buffer == target.buffer and vector.dtype == target.dtype
        is_inside = same_buffer and vector.offset <= start and stop <= end
        if is_inside and all(view == target for view in statement.reads if overlap(view, vector)):
            zeros.remove(vector)
            if vector.offset < start:
                zeros.append(_vector(vector, vector.offset, start - vector.offset))
            if stop < end:
                zeros.append(_vector(vector, stop, end - stop))
            inputs = tuple(0.0 if view == target else view for view in statement.inputs)
            return statement._replace(inputs=inputs)
    return statement


def _write_zeros(zeros: list[View], statement: Statement) -> Iterator[Assign]:
    """Yields the postponed zeroing of each vector that the statement is about to touch."""
    for vector in list(zeros):
        if any(overlap(vector, view) for view in statement.reads + statement.writes):
            zeros.remove(vector)
            yield assign(vector, same, [0])


def _is_dense(view: View) -> bool:
    """Whether the view holds floats with no gaps between them."""
    size = math.prod(view.shape) * view.dtype.itemsize
    return view.dtype == torch.float32 and len(view.span) == size


def _vector(like: View, offset: int, size: int) -> View:
    return like._replace(offset=offset, shape=(size,), strides=(1,))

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

THIN = 8  # a product with no more columns than this is quicker when transposed


def simplify(statements: list[Statement], scratch: set[int]) -> list[Statement]:
    """`scratch` numbers the buffers that nothing outside the program reads."""
    statements = draw_first(statements, scratch)
    statements = drop_unread(statements, scratch)
    return list(skip_zeroing([reshape_thin(statement) for statement in statements]))


def draw_first(statements: list[Statement], scratch: set[int]) -> list[Statement]:
    """Random numbers come from torch's generators. Drawn first, they do not split the rest."""
    draws: list[Statement] = []
    others: list[Statement] = []
    untouched = set(scratch)
    for statement in statements:
        buffers = {view.buffer for view in statement.reads + statement.writes}
        if (
            isinstance(statement, Op)
            and torch.Tag.nondeterministic_seeded in statement.operator.tags
        ):
            if buffers <= untouched:
                draws.append(statement)
                continue
            untouched.clear()  # later draws must not overtake this one
        others.append(statement)
        untouched -= buffers
    return draws + others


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
    target, pitch = product.target, product.target.shape[1]
    is_plain = (target.offset, target.strides) == (0, (pitch, 1))
    if not is_plain or any(view.dtype != target.dtype for view in readers):
        return product
    read = [columns(view, pitch) for view in readers]
    start, stop = min(span.start for span in read), max(span.stop for span in read)
    target, b = (sliced(view, 1, start, stop - start) for view in (target, product.b))
    return Product(target, product.a, b)


def reshape_thin(statement: Statement) -> Statement:
    """A product with a very short side would leave most of a register tile empty."""
    if not isinstance(statement, Product):
        return statement
    target, a, b = statement
    if 1 in a.shape + b.shape:
        inputs = [unsqueezed(a, 1), unsqueezed(transposed(b), 0)]  # on the axes i, j and k
        return assign(unsqueezed(target, 2), mul, inputs, "sum", over=[2])
    if b.shape[1] <= THIN < a.shape[0] and a.strides[0] == 1:  # a first layer's weight gradient
        return Product(transposed(target), transposed(b), transposed(a))
    return statement


def skip_zeroing(statements: list[Statement]) -> Iterator[Statement]:
    """Gradients are zeroed and then added to. Writing them outright saves two passes over them."""
    zeros: list[View] = []  # vectors whose zeroing has been put off
    for statement in statements:
        if isinstance(statement, Assign) and _is_dense(target := statement.target):
            if not statement.inputs and statement.formula() == 0:
                yield from _write_zeros(zeros, statement)
                zeros.append(_vector(target, target.offset, math.prod(target.shape)))
                continue
            statement = _over_zeros(statement, zeros)
        yield from _write_zeros(zeros, statement)
        yield statement
    yield from (assign(vector, same, [0]) for vector in zeros)


def _over_zeros(statement: Assign, zeros: list[View]) -> Assign:
    """A statement that overwrites part of `zeros` takes 0 for the old values there.

    That part then needs no zeroing, so it is cut out of the list.
    """
    target = statement.target
    start, stop = target.offset, target.offset + math.prod(target.shape)
    for vector in zeros:
        end = vector.offset + vector.shape[0]
        is_inside = vector[:2] == target[:2] and vector.offset <= start and stop <= end
        if is_inside and all(view == target for view in statement.reads if overlap(view, vector)):
            zeros.remove(vector)
            sides = [(vector.offset, start - vector.offset), (stop, end - stop)]
            zeros += [_vector(vector, offset, size) for offset, size in sides if size]
            inputs = tuple(0.0 if view == target else view for view in statement.inputs)
            return statement._replace(inputs=inputs)
    return statement


def _write_zeros(zeros: list[View], statement: Statement) -> Iterator[Assign]:
    """Really zeroes whatever the statement is about to touch."""
    for vector in list(zeros):
        if any(overlap(vector, view) for view in statement.reads + statement.writes):
            zeros.remove(vector)
            yield assign(vector, same, [0])


def _is_dense(view: View) -> bool:
    size = math.prod(view.shape) * view.dtype.itemsize
    return view.dtype == torch.float32 and len(view.span) == size


def _vector(like: View, offset: int, size: int) -> View:
    return like._replace(offset=offset, shape=(size,), strides=(1,))

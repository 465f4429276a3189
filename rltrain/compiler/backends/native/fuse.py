"""Gathers statements into kernels.

A statement joins a kernel that touches the same data, if it can run inside that kernel's loop over
rows and depends on no later kernel. Its inputs are then still in cache, and often in registers.
Otherwise it starts a kernel.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from rltrain.compiler.backends.native.statements import (
    Assign,
    Lookup,
    Product,
    Statement,
    hazards,
    overlap,
)
from rltrain.compiler.program import Op, View

ROWS, COLUMNS = 0, 1


@dataclass
class Kernel:
    """A product, a lookup or a torch operator; or, without such a head, a loop over rows.

    A sweep is a list of statements that share one loop over a row's columns. A product has one
    sweep, which finishes each of its tiles.
    """

    head: Product | Lookup | Op | None
    sweeps: list[list[Assign]] = field(default_factory=list)
    axis: int | None = None  # along which its vectors run, once a statement has a preference
    unread: set[View] = field(default_factory=set)  # results that need not leave the registers

    @property
    def statements(self) -> list[Statement]:
        heads: list[Statement] = [self.head] if self.head else []
        return heads + [statement for sweep in self.sweeps for statement in sweep]

    def loads(self) -> list[View]:
        """What it reads from memory."""
        views = list(self.head.reads) if self.head else []
        for sweep in self.sweeps:
            in_registers = {self.head.target} if isinstance(self.head, Product) else set()
            for statement in sweep:
                views += [view for view in statement.reads if view not in in_registers]
                in_registers.add(statement.target)
        return views

    def stores(self) -> list[View]:
        writes = (view for statement in self.statements for view in statement.writes)
        return [view for view in writes if view not in self.unread]


def fuse(statements: list[Statement], scratch: set[int]) -> list[Kernel]:
    kernels: list[Kernel] = []
    users: dict[int, list[tuple[int, Statement]]] = {}  # of each buffer, with their kernel's number
    barrier = -1  # nothing moves past a torch operator, which may write where it does not say
    for statement in statements:
        buffers = {view.buffer for view in statement.reads + statement.writes}
        earlier = [user for buffer in buffers for user in users.get(buffer, [])]
        first = max([barrier, *(n for n, other in earlier if hazards(other, statement))])
        for number in sorted({n for n, _ in earlier if n >= first}):
            if isinstance(statement, Assign) and _join(kernels[number], statement):
                break
        else:
            number = len(kernels)
            kernels.append(_start(statement))
        if isinstance(statement, Op):
            barrier = number
        for buffer in buffers:
            users.setdefault(buffer, []).append((number, statement))
    _mark_unread(kernels, scratch)
    return kernels


def _start(statement: Statement) -> Kernel:
    if isinstance(statement, Assign):
        return Kernel(None, [[statement]], _best_axis(statement))
    return Kernel(statement, [[]] if isinstance(statement, Product) else [])


def _join(kernel: Kernel, statement: Assign) -> bool:
    """Adds the statement to the kernel, if it can run there."""
    if isinstance(kernel.head, Product):
        product = kernel.head
        fits = statement.shape == product.target.shape and not statement.reduction
        spoils_operands = any(overlap(statement.target, view) for view in product.reads)
        if fits and not spoils_operands and _element_by_element(kernel.statements, statement):
            kernel.sweeps[0].append(statement)
            return True
    if kernel.head:
        return False
    last, axis = kernel.sweeps[-1], _best_axis(statement)
    pairs = [pair for other in kernel.statements for pair in hazards(other, statement)]
    if last[0].shape[ROWS] != statement.shape[ROWS] or {axis, kernel.axis} == {ROWS, COLUMNS}:
        return False
    if not all(_row_by_row(a, b, statement.shape[ROWS]) for a, b in pairs):
        return False
    kernel.axis = kernel.axis if axis is None else axis
    if last[0].shape == statement.shape and _element_by_element(last, statement):
        last.append(statement)
    else:
        kernel.sweeps.append([statement])
    return True


def _element_by_element(others: Sequence[Statement], statement: Assign) -> bool:
    """Whether each element of the statement needs only that same element of the others."""
    pairs = (pair for other in others for pair in hazards(other, statement))
    return all(a == b and a.shape == statement.shape for a, b in pairs)


def _row_by_row(a: View, b: View, rows: int) -> bool:
    """Whether row i of one view overlaps no row of the other but i."""
    if rows == 1 or (a == b and a.shape[ROWS] == rows):
        return True
    pitch, start = a.strides[ROWS], min(a.offset, b.offset)
    stop = max(v.offset + (v.shape[COLUMNS] - 1) * v.strides[COLUMNS] + 1 for v in (a, b))
    return a.dtype == b.dtype and b.strides[ROWS] == pitch and stop - start <= pitch


def _best_axis(statement: Assign) -> int | None:
    """The one along which fewer of its views would have to be gathered."""
    rows, columns = statement.shape
    if columns == 1:
        return None
    views = statement.reads + statement.writes
    gathers = [sum(view.strides[axis] > 1 for view in views) for axis in (ROWS, COLUMNS)]
    return ROWS if rows > 1 and gathers[ROWS] < gathers[COLUMNS] else COLUMNS


def _mark_unread(kernels: list[Kernel], scratch: set[int]) -> None:
    unread = scratch - {view.buffer for kernel in kernels for view in kernel.loads()}
    for kernel in kernels:
        if kernel.sweeps:
            kernel.unread = {view for view in kernel.stores() if view.buffer in unread}

"""Gathers statements into kernels, so that each kernel is one pass over its data.

Element-wise work is limited by memory and not by arithmetic. Run apart, the three statements

    h = x w;  z = h + bias;  y = max(z, 0)

would each store a whole matrix and load the one before. Fused, h and z stay in registers.

A statement joins the earliest kernel that uses one of its buffers, provided that it depends on no
later kernel and can run inside that kernel's loop. Otherwise it starts a kernel. It can run

- on a product's tiles, or in a loop's last sweep over the columns, if each of its elements needs
  only the same element of the statements there;
- in a new sweep of a loop over rows, if each of its rows needs only the same row of the others.
  Layer norm's mean, variance and result are three sweeps over a row that stays in the cache.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import itemgetter

from rltrain.compiler.backends.native.statements import (
    Assign,
    Lookup,
    Product,
    Statement,
    hazards,
    overlap,
)
from rltrain.compiler.program import Op, View

# These number a matrix's axes.
ROWS = 0
COLUMNS = 1


@dataclass
class Kernel:
    """One pass over some data. Its head is a product, a lookup or a torch operator.

    A kernel without a head is a loop over rows.

    A sweep is a list of statements that share one loop over a row's columns. A product has one
    sweep, which finishes each of its tiles.
    """

    head: Product | Lookup | Op | None
    sweeps: list[list[Assign]] = field(default_factory=list)
    axis: int | None = None  # the axis along which its vectors run, once a statement prefers one
    unread: set[View] = field(default_factory=set)  # results that need not leave the registers

    @property
    def statements(self) -> list[Statement]:
        heads: list[Statement] = [self.head] if self.head else []
        return heads + [statement for sweep in self.sweeps for statement in sweep]

    def loads(self) -> list[View]:
        """Returns the views that the kernel reads from memory, and not from registers."""
        views = list(self.head.reads) if self.head else []
        for sweep in self.sweeps:
            in_registers = {self.head.target} if isinstance(self.head, Product) else set()
            for statement in sweep:
                views += [view for view in statement.reads if view not in in_registers]
                in_registers.add(statement.target)
        return views

    def stores(self) -> list[View]:
        """Returns the views that the kernel writes to memory."""
        writes = (view for statement in self.statements for view in statement.writes)
        return [view for view in writes if view not in self.unread]


def fuse(statements: list[Statement], scratch: set[int]) -> list[Kernel]:
    """`scratch` numbers the buffers that nothing outside the program reads."""
    kernels: list[Kernel] = []
    users: dict[int, list[tuple[int, Statement]]] = {}  # by buffer: (kernel's number, statement)
    barrier = -1  # nothing moves past a torch operator, which may write where it does not say
    for statement in statements:
        buffers = {view.buffer for view in statement.reads + statement.writes}
        earlier = [user for buffer in buffers for user in users.get(buffer, [])]
        for number in _candidates(statement, earlier, barrier):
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


def _candidates(
    statement: Statement, earlier: list[tuple[int, Statement]], barrier: int
) -> list[int]:
    """Returns the numbers of the kernels that the statement may join, the earliest first.

    The search goes backwards, and ends at the last kernel that the statement depends on.
    """
    numbers = set()
    for number, other in sorted(earlier, key=itemgetter(0), reverse=True):
        if number < barrier:
            break
        numbers.add(number)
        if hazards(other, statement):
            break
    return sorted(numbers)


def _start(statement: Statement) -> Kernel:
    if isinstance(statement, Assign):
        return Kernel(head=None, sweeps=[[statement]], axis=_best_axis(statement))
    if isinstance(statement, Product):
        return Kernel(head=statement, sweeps=[[]])
    return Kernel(head=statement)


def _join(kernel: Kernel, statement: Assign) -> bool:
    """Adds the statement to the kernel if it can run there, and returns whether it could."""
    if isinstance(kernel.head, Product):
        return _join_product(kernel, kernel.head, statement)
    if kernel.head is None:
        return _join_loop(kernel, statement)
    return False


def _join_product(kernel: Kernel, product: Product, statement: Assign) -> bool:
    if statement.shape != product.target.shape or statement.reduction:
        return False
    if any(overlap(statement.target, view) for view in product.reads):
        return False  # later tiles still need the operands
    if not _element_by_element(kernel.statements, statement):
        return False
    kernel.sweeps[0].append(statement)
    return True


def _join_loop(kernel: Kernel, statement: Assign) -> bool:
    last = kernel.sweeps[-1]
    rows = statement.shape[ROWS]
    axis = _best_axis(statement)
    if last[0].shape[ROWS] != rows or {axis, kernel.axis} == {ROWS, COLUMNS}:
        return False
    pairs = (pair for other in kernel.statements for pair in hazards(other, statement))
    if not all(_row_by_row(a, b, rows) for a, b in pairs):
        return False
    if axis is not None:
        kernel.axis = axis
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
    # The first rows of both views must fit between the start of one row and the next.
    pitch = a.strides[ROWS]
    start = min(a.offset, b.offset)
    stop = max(v.offset + (v.shape[COLUMNS] - 1) * v.strides[COLUMNS] + 1 for v in (a, b))
    return a.dtype == b.dtype and b.strides[ROWS] == pitch and stop - start <= pitch


def _best_axis(statement: Assign) -> int | None:
    """Returns the axis along which most of the statement's views are contiguous.

    A vector along any other axis has to be gathered. A single column suits either, and gives None.
    """
    rows, columns = statement.shape
    if columns == 1:
        return None
    views = statement.reads + statement.writes
    gathers = [sum(view.strides[axis] > 1 for view in views) for axis in (ROWS, COLUMNS)]
    return ROWS if rows > 1 and gathers[ROWS] < gathers[COLUMNS] else COLUMNS


def _mark_unread(kernels: list[Kernel], scratch: set[int]) -> None:
    """Spares the kernels from storing results that no kernel loads."""
    unread = scratch - {view.buffer for kernel in kernels for view in kernel.loads()}
    for kernel in kernels:
        if kernel.sweeps:
            kernel.unread = {view for view in kernel.stores() if view.buffer in unread}

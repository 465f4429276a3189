"""A traced function as plain data: a list of operators over views of numbered buffers.

The passes at the end of this file analyse or rewrite a program. None of them touches a tensor.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

Function = Callable[[], None]  # what is recorded, and what a backend returns in its place


class Buffer(NamedTuple):
    """A block of memory. One without a storage is scratch, which a backend may put anywhere."""

    size: int  # in bytes
    device: torch.device
    storage: torch.UntypedStorage | None  # of a tensor that lives outside the program


class View(NamedTuple):
    """A tensor's place in a buffer. The offset and the strides count elements."""

    buffer: int
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def span(self) -> range:
        """The buffer's bytes from the view's first element to its last."""
        steps = zip(self.shape, self.strides, strict=True)
        end = self.offset + 1 + sum((size - 1) * stride for size, stride in steps)
        return range(self.offset * self.dtype.itemsize, end * self.dtype.itemsize)

    def overlaps(self, other: "View") -> bool:
        if self.buffer != other.buffer:
            return False
        mine = self.span
        theirs = other.span
        return mine.start < theirs.stop and theirs.start < mine.stop


class Op(NamedTuple):
    """One call of a torch operator, with a View in place of each tensor."""

    operator: Any
    args: list[Any]
    kwargs: dict[str, Any]
    results: list[View | None]  # empty if the operator works in place
    reads: list[View]
    writes: list[View]


class Program(NamedTuple):
    """The operators in the order in which they ran. A view's `buffer` indexes `buffers`."""

    ops: list[Op]
    buffers: list[Buffer]


def substitute(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Returns `value` with `change` applied to each `kind` in its nested lists and dicts."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, dict):
        return {key: substitute(item, kind, change) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [substitute(item, kind, change) for item in value]
    return value


def reuse_scratch(program: Program) -> Program:
    """Puts new results into buffers whose contents are no longer needed.

    That keeps the results in the CPU's cache, but the operators must then run in their order.
    """
    scratch = {number for number, buffer in enumerate(program.buffers) if buffer.storage is None}
    used = [{v.buffer for v in op.reads + op.writes if v.buffer in scratch} for op in program.ops]
    last_use = {buffer: i for i, buffers in enumerate(used) for buffer in buffers}
    free: dict[int, list[int]] = defaultdict(list)  # by size
    homes: dict[int, int] = {}  # the buffer that takes each scratch buffer's place
    for i, buffers in enumerate(used):
        for buffer in buffers - homes.keys():
            spares = free[program.buffers[buffer].size]
            homes[buffer] = spares.pop() if spares else buffer
        for buffer in buffers:
            if last_use[buffer] == i:
                free[program.buffers[buffer].size].append(homes[buffer])

    def moved(view: View) -> View:
        return view._replace(buffer=homes.get(view.buffer, view.buffer))

    return program._replace(ops=[Op(*substitute(op, View, moved)) for op in program.ops])


def dependencies(program: Program) -> list[set[int]]:
    """Returns, for each operator, the numbers of the earlier ones that it must follow.

    Two operators keep their order if one writes memory that the other uses, or if both draw
    random numbers, since a draw's numbers depend on the draws before it.
    """
    accesses: dict[int, list[tuple[int, View, bool]]] = defaultdict(list)  # by buffer
    needs: list[set[int]] = [set() for _ in program.ops]
    last_draw = None
    for i, op in enumerate(program.ops):
        if "generator" in op.kwargs:
            if last_draw is not None:
                needs[i].add(last_draw)
            last_draw = i
        for view in op.reads + op.writes:
            writes = view in op.writes
            for j, other, wrote in accesses[view.buffer]:
                if j < i and (writes or wrote) and view.overlaps(other):
                    needs[i].add(j)
            accesses[view.buffer].append((i, view, writes))
    return needs


def assign_lanes(program: Program, count: int) -> list[tuple[int, list[int]]]:
    """Spreads the operators over `count` lanes, which are queues that run side by side.

    Returns each operator's lane, and the operators in other lanes that it waits for.
    """
    plan: list[tuple[int, list[int]]] = []
    tails = [-1] * count  # each lane's last operator, or -1 while the lane is empty
    finished: dict[int, set[int]] = {-1: set()}  # what is sure to be done once an operator is
    for op, needs in enumerate(dependencies(program)):
        ancestors = set().union(*(finished[need] for need in needs))
        # An operator queues behind one that it must follow anyway. If no lane ends in such an
        # operator, it takes the lane that has been idle longest.
        tail = max(ancestors.intersection(tails), default=min(tails))
        lane = tails.index(tail)
        finished[op] = finished[tail] | {op}
        waits = []
        for need in sorted(needs, reverse=True):
            if need not in finished[op]:
                waits.append(need)
                finished[op] |= finished[need]
        tails[lane] = op
        plan.append((lane, waits))
    return plan

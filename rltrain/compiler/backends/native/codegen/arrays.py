"""Reads and writes matrices from generated code, and gives a kernel its matrices' addresses.

A bfloat16 is the upper half of a float32's bits. It is widened on loading, and rounded on storing.
"""

from typing import NamedTuple

import torch

from rltrain.compiler.backends.native.codegen.ir import (
    BOOL,
    BYTE,
    FLOAT,
    INT,
    INT32,
    POINTER,
    SHORT,
    Function,
    Value,
    vector_type,
    where,
)
from rltrain.compiler.program import View


class Kinds(NamedTuple):
    """The kinds that a tensor's elements have in memory, and once loaded into registers."""

    stored: str
    loaded: str


KINDS = {
    torch.float32: Kinds(stored=FLOAT, loaded=FLOAT),
    torch.bfloat16: Kinds(stored=SHORT, loaded=FLOAT),
    torch.int64: Kinds(stored=INT, loaded=INT),
    torch.bool: Kinds(stored=BYTE, loaded=BOOL),
}
Index = Value | int
LINE = 16  # floats in a cache line
LARGE = 32_768  # an array of this many floats (128 KiB) outgrows the nearest cache: prefetch it


class Array(NamedTuple):
    """A matrix in memory. A vector of `width` elements runs along `axis` from a row and column."""

    pointer: Value
    strides: tuple[int, ...]
    dtype: torch.dtype = torch.float32

    def at(self, row: Index, column: Index) -> Value:
        """Returns the address of an element."""
        function = self.pointer.function
        pointer = self.pointer
        for index, stride in zip((row, column), self.strides, strict=True):
            if stride and (isinstance(index, Value) or index):
                (offset,) = function.alike(index * stride)
                text = f"getelementptr {KINDS[self.dtype].stored}, {pointer}, {offset}"
                pointer = function.emit(text, POINTER)
        return pointer

    def load(self, row: Index, column: Index, width: int = 1, axis: int = 1) -> Value:
        """Loads a vector, or a single number if the matrix is broadcast along the axis."""
        function = self.pointer.function
        stored, loaded = KINDS[self.dtype]
        pointer = self.at(row, column)
        if not self.strides[axis]:
            width = 1
        if width == 1 or self.strides[axis] == 1:
            text = f"load {vector_type(stored, width)}, {pointer}, align 1"
            value = function.emit(text, stored, width)
        else:
            name, arguments = self._scattered("gather", pointer, width, axis)
            masked_lanes = function.constant(0, stored, width)
            value = function.call(name, [*arguments, masked_lanes], stored, width)
        if self.dtype == torch.bfloat16:
            return (value.to(INT32) * 0x10000).cast("bitcast", FLOAT)
        return value.to(loaded)

    def store(self, value: Value, row: Index, column: Index, axis: int = 1) -> None:
        """Stores a vector, which `rounded` must already have brought to this matrix's type."""
        function = self.pointer.function
        pointer = self.at(row, column)
        if self.dtype == torch.bfloat16:
            value = value.cast("bitcast", INT32).integer("lshr", 16)
        value = value.to(KINDS[self.dtype].stored)
        if value.width == 1 or self.strides[axis] == 1:
            function.lines.append(f"store {value}, {pointer}, align 1")
        else:
            name, arguments = self._scattered("scatter", pointer, value.width, axis)
            function.call(name, [value, *arguments])

    def prefetch(self, row: Index, column: Index, to_write: bool = False, level: int = 1) -> None:
        """Asks for a line to be brought to the given level of cache. Any address is harmless.

        With `to_write`, the line is also taken from the other cores' caches early.
        """
        function = self.pointer.function
        locality = 4 - level  # LLVM gives the nearest cache the number 3
        is_data = 1
        flags = [function.constant(flag, INT32) for flag in (int(to_write), locality, is_data)]
        function.call("llvm.prefetch.p0", [self.at(row, column), *flags])

    def _scattered(self, verb: str, first: Value, width: int, axis: int) -> tuple[str, list[Value]]:
        """Returns the intrinsic that gathers or scatters a strided vector, and its arguments."""
        function = first.function
        stored = KINDS[self.dtype].stored
        offsets = ", ".join(f"i64 {lane * self.strides[axis]}" for lane in range(width))
        text = f"getelementptr {stored}, {first}, <{width} x i64> <{offsets}>"
        pointers = function.emit(text, POINTER, width)
        alignment = function.constant(1, INT32)
        every_lane = function.constant(1, BOOL, width)
        name = f"llvm.masked.{verb}.v{width}{stored.replace(FLOAT, 'f32')}.v{width}p0"
        return name, [pointers, alignment, every_lane]


def rounded(value: Value, dtype: torch.dtype) -> Value:
    """Returns the value as it would be after a tensor of this type had held it."""
    value = value.to(KINDS[dtype].loaded)
    if dtype != torch.bfloat16:
        return value
    # Just under half a unit, plus the last bit that is kept, rounds to nearest and a tie to even.
    bits = value.cast("bitcast", INT32)
    bits = (bits + 0x7FFF + (bits.integer("lshr", 16) & 1)) & -0x10000
    return where(value.compare("uno", "", value), float("nan"), bits.cast("bitcast", FLOAT))


class KernelFunction(Function):
    """A kernel's code. A call does one piece of each unit of work from `start` to `stop`.

    Its arrays come in a table, whose first entry is the fault flag's address, and whose others are
    the addresses of `views`. So the code holds no address, and serves every kernel of its shapes.
    """

    def __init__(self) -> None:
        super().__init__(POINTER, INT, INT, INT, POINTER)
        self.table, self.start, self.stop, self.piece, self.workspace = self.parameters
        self.fault = self.emit(f"load ptr, {self.table}", POINTER)
        self.views: dict[View, Array] = {}
        self.units = 1  # the blocks of rows that threads divide between them
        self.pieces = 1  # the steps in which a thread does its part
        self.workspace_size = 0  # in floats; each thread has a workspace of its own

    def array(self, view: View) -> Array:
        """Returns the view's matrix, and gives the view a place in the table if it has none."""
        if view not in self.views:
            name = f"%a{len(self.views)}"
            # The pointer is loaded in the first block, so that every other block can use it.
            self.prologue += [
                f"{name}.at = getelementptr ptr, {self.table}, i64 {len(self.views) + 1}",
                f"{name} = load ptr, ptr {name}.at",
            ]
            self.views[view] = Array(Value(self, name, POINTER), view.strides, view.dtype)
        return self.views[view]

"""Reads and writes memory from generated code."""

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
    where,
)
from rltrain.compiler.program import View

# For each type of tensor, its kind in memory and its kind in registers.
KINDS = {
    torch.float32: (FLOAT, FLOAT),
    torch.bfloat16: (SHORT, FLOAT),
    torch.int64: (INT, INT),
    torch.bool: (BYTE, BOOL),
}
Index = Value | int
LINE = 16  # floats in a cache line
LARGE = 32_768  # floats in an array that is unlikely to be cached, and so is worth prefetching


class Array(NamedTuple):
    """A matrix in memory. A vector of `width` elements runs along `axis` from a row and column."""

    pointer: Value
    strides: tuple[int, ...]
    dtype: torch.dtype = torch.float32

    def at(self, row: Index, column: Index) -> Value:
        function, pointer = self.pointer.function, self.pointer
        for index, stride in zip((row, column), self.strides, strict=True):
            if stride and (isinstance(index, Value) or index):
                (offset,) = function.alike(index * stride)
                text = f"getelementptr {KINDS[self.dtype][0]}, {pointer}, {offset}"
                pointer = function.emit(text, POINTER)
        return pointer

    def load(self, row: Index, column: Index, width: int = 1, axis: int = 1) -> Value:
        """It is one number if all its lanes would be the same."""
        function, (stored, kind) = self.pointer.function, KINDS[self.dtype]
        pointer, width = self.at(row, column), width if self.strides[axis] else 1
        if width == 1 or self.strides[axis] == 1:
            empty = Value(function, "", stored, width)
            value = function.emit(f"load {empty.type}, {pointer}, align 1", stored, width)
        else:
            name, arguments = self._scattered("gather", pointer, width, axis)
            value = function.call(
                name, [*arguments, function.constant(0, stored, width)], stored, width
            )
        if self.dtype == torch.bfloat16:
            return (value.to(INT32) * 0x10000).cast("bitcast", FLOAT)
        return value.to(kind)

    def store(self, value: Value, row: Index, column: Index, axis: int = 1) -> None:
        function, pointer = self.pointer.function, self.at(row, column)
        if self.dtype == torch.bfloat16:
            value = value.cast("bitcast", INT32).binary("", "lshr", 16)
        value = value.to(KINDS[self.dtype][0])
        if value.width == 1 or self.strides[axis] == 1:
            function.lines.append(f"store {value}, {pointer}, align 1")
        else:
            name, arguments = self._scattered("scatter", pointer, value.width, axis)
            function.call(name, [value, *arguments])

    def prefetch(self, row: Index, column: Index, to_write: bool = False, level: int = 1) -> None:
        """Asks for a line to be brought to that level of cache. Any address is harmless.

        Asking for it to write takes it from the other cores' caches early too.
        """
        function = self.pointer.function
        is_write, locality, is_data = int(to_write), 4 - level, 1
        flags = [function.constant(flag, INT32) for flag in (is_write, locality, is_data)]
        function.call("llvm.prefetch.p0", [self.at(row, column), *flags])

    def _scattered(self, verb: str, first: Value, width: int, axis: int) -> tuple[str, list[Value]]:
        function, stored = first.function, KINDS[self.dtype][0]
        offsets = ", ".join(f"i64 {lane * self.strides[axis]}" for lane in range(width))
        text = f"getelementptr {stored}, {first}, <{width} x i64> <{offsets}>"
        pointers = function.emit(text, POINTER, width)
        alignment, every_lane = function.constant(1, INT32), function.constant(1, BOOL, width)
        name = f"llvm.masked.{verb}.v{width}{stored.replace(FLOAT, 'f32')}.v{width}p0"
        return name, [pointers, alignment, every_lane]


def rounded(value: Value, dtype: torch.dtype) -> Value:
    """What a tensor of this type would hold, as its kind in registers."""
    value = value.to(KINDS[dtype][1])
    if dtype != torch.bfloat16:
        return value
    bits = value.cast("bitcast", INT32)  # to nearest, and a tie to even
    bits = (bits + 0x7FFF + (bits.binary("", "lshr", 16) & 1)) & -0x10000
    return where(value.compare("uno", "", value), float("nan"), bits.cast("bitcast", FLOAT))


class KernelFunction(Function):
    """Does one piece of each unit of work from `start` to `stop`, on the arrays in a table.

    The table's first entry is the fault flag, and the rest are the addresses of `views`. So the
    code holds no address, and serves every kernel of the same shapes.
    """

    def __init__(self) -> None:
        super().__init__(POINTER, INT, INT, INT, POINTER)
        self.table, self.start, self.stop, self.piece, self.workspace = self.parameters
        self.fault = self.emit(f"load ptr, {self.table}", POINTER)
        self.views: dict[View, Array] = {}
        self.units = self.pieces = 1
        self.workspace_size = 0  # in floats; each thread has a workspace of its own

    def array(self, view: View) -> Array:
        if view not in self.views:
            name = f"%a{len(self.views)}"
            # In the first block, so that the pointer is loaded once and is known everywhere.
            self.prologue += [
                f"{name}.at = getelementptr ptr, {self.table}, i64 {len(self.views) + 1}",
                f"{name} = load ptr, ptr {name}.at",
            ]
            self.views[view] = Array(Value(self, name, POINTER), view.strides, view.dtype)
        return self.views[view]

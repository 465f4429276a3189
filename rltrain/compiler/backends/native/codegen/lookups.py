"""Writes the kernels that sampling needs: gathering rows, running sums, searching, scattering."""

from collections.abc import Callable

from rltrain.compiler.backends.native.codegen.arrays import KernelFunction
from rltrain.compiler.backends.native.codegen.ir import DOUBLE, FLOAT, INT, Value, where
from rltrain.compiler.backends.native.codegen.maths import maximum, minimum
from rltrain.compiler.backends.native.cpus import Cpu
from rltrain.compiler.backends.native.statements import Lookup
from rltrain.compiler.program import View


def write_lookup(function: KernelFunction, lookup: Lookup, cpu: Cpu) -> None:
    """A unit of work is a row of the target."""
    write_row = getattr(_Rows(function, lookup.target, cpu), lookup.name)
    function.units = lookup.target.shape[0]
    function.repeat(function.start, function.stop, lambda row: write_row(row, *lookup.reads))


class _Rows:
    def __init__(self, function: KernelFunction, target: View, cpu: Cpu) -> None:
        self.function, self.array, self.lanes = function, function.array, cpu.lanes
        self.target, self.columns = function.array(target), target.shape[1]

    def gather(self, row: Value, source: View, indices: View) -> None:
        chosen = self._within(self.array(indices).load(row, 0), source.shape[0])

        def copy(column: Value, width: int) -> None:
            vector = self.array(source).load(chosen, column, width).spread(width)
            self.target.store(vector, row, column)

        self.function.chunks(self.columns, self.lanes, copy)

    def cumsum(self, row: Value, source: View) -> None:
        """In double precision, as torch does it, so that both pick the same rows of replay."""

        def add(column: Value, total: Value) -> list[Value]:
            total += self.array(source).load(row, column)
            self.target.store(total.to(FLOAT), row, column)
            return [total]

        self.function.repeat(0, self.columns, add, [self.function.constant(0, DOUBLE)])

    def search(self, row: Value, sums: View, wanted: View) -> None:
        """Counts the sorted `sums` that fall short of each wanted value, one bit at a time."""
        size, sums_row = sums.shape[1], row if sums.shape[0] > 1 else 0

        def find(column: Value) -> None:
            value, count = self.array(wanted).load(row, column), self.function.constant(0, INT)
            for bit in reversed(range(size.bit_length())):
                more = minimum(count + (1 << bit), size)
                count = where(self.array(sums).load(sums_row, more - 1) >= value, count, more)
            self.target.store(count, row, column)

        self.function.repeat(0, self.columns, find)

    def scatter(self, row: Value, _: View, indices: View, values: View) -> None:
        self._each_index(indices, values, lambda index, value: value)

    def scatter_largest(self, row: Value, target: View, indices: View, values: View) -> None:
        """An index that comes twice keeps its larger value."""
        self.scatter(row, target, indices, values)
        self._each_index(indices, values, lambda i, value: maximum(self.target.load(0, i), value))

    def _each_index(self, indices: View, values: View, new: Callable[..., Value]) -> None:
        def put(column: Value) -> None:
            index = self._within(self.array(indices).load(0, column), self.columns)
            self.target.store(new(index, self.array(values).load(0, column)), 0, index)

        self.function.repeat(0, indices.shape[1], put)

    def _within(self, index: Value, size: int) -> Value:
        return self.function.checked(index, (index >= 0) & (index < size), harmless=0)

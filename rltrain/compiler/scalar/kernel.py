"""Compiles a function of numbers to machine code that applies it to each row of a table, in place.

With f the function, c the constants and n the number of results, the three modes are

    once     row[i][:n] = f(row[i], c)
    repeat   the same, again and again on one row, while the first result is above 0
    scan     row[i + 1][:n] = f(row[i], c), which is a recurrence

The code is one loop in LLVM's intermediate representation (IR), with an instruction for each
operation of the graph. The operations keep their order, and none is fused with another. A
`Subroutine` is compiled once, however often the function calls it.
"""

import ctypes
import hashlib
import struct
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from rltrain.compiler.backends.native.cpus import this_cpu
from rltrain.compiler.backends.native.jit import compiler
from rltrain.compiler.scalar.symbols import Graph, Symbol, Table, in_order, pack

Mode = Literal["once", "repeat", "scan"]
ARITHMETIC = ("add", "sub", "mul", "div")
COMPARISONS = {"lt": "olt", "le": "ole", "eq": "oeq", "knot": "olt", "pivot": "olt"}
# LLVM has these functions built in. Any other function is called in the C maths library.
INTRINSICS = ("fabs", "floor", "ceil", "sqrt", "copysign", "minimum", "maximum")
SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
NO_CONSTANTS = np.zeros(0)
MATRIX = -1  # This size marks a square matrix, which lies in memory and is passed by its address.
# The loop over the rows. It stays on the same row while `again` is above 0.
LOOP = """(ptr %rows, i64 %count, ptr %constants) {{
entry:
  {memory}
  br label %head
head:
  %i = phi i64 [0, %entry], [%next, %body]
  %goes_on = icmp slt i64 %i, %count
  br i1 %goes_on, label %body, label %done
body:
  %row = getelementptr [{width} x double], ptr %rows, i64 %i
  {body}
  %again = fcmp ogt double {again}, 0.0
  %following = add i64 %i, 1
  %next = select i1 %again, i64 %i, i64 %following
  br label %head
done:
  ret void
}}"""


class Kernel:
    """A compiled function. Calling it changes a float64 table of `width` columns in place."""

    def __init__(
        self,
        function: Callable[[list[Any]], Sequence[Any]],
        width: int,
        mode: Mode = "once",
        constants: int = 0,
    ) -> None:
        """`function` gets one list: a row's entries, and then the constants.

        Raises OSError if the system forbids executable memory.
        """
        self.width = width
        self.mode = mode
        self.constants = constants

        inputs = [Symbol() for _ in range(width + constants)]
        results = function(inputs)
        block = Block()
        for index, symbol in enumerate(inputs[:width]):
            block.load(symbol, "%row", index)
        for index, symbol in enumerate(inputs[width:]):
            block.load(symbol, "%constants", index)
        block.compute(results)
        first = width if mode == "scan" else 0  # the next row starts `width` entries further on
        for index, result in enumerate(results, start=first):
            block.lines.append(f"store {block.typed(result)}, ptr {block.at('%row', index)}")

        self.needs = block.needs
        self.text = LOOP.format(
            width=width,
            memory="\n  ".join(block.memory),
            body="\n  ".join(block.lines),
            again=block.name(results[0] if mode == "repeat" else 0.0),
        )
        self.code = SIGNATURE(*compiler(this_cpu()).addresses([self]))

    def __call__(self, rows: np.ndarray, constants: np.ndarray = NO_CONSTANTS) -> None:
        constants = np.ascontiguousarray(constants, float)
        assert rows.dtype == float and rows.flags.c_contiguous
        assert (rows.shape[1], len(constants)) == (self.width, self.constants)
        count = len(rows) - 1 if self.mode == "scan" else len(rows)  # the last row has no next
        self.code(rows.ctypes.data, count, constants.ctypes.data)

    def definition(self) -> tuple[str, str]:
        """Returns the function's name and its IR."""
        name = name_of(self.text)
        return name, f"define void @{name}{self.text}"


class Routine(NamedTuple):
    """The operation that calls a function in IR. One that gives a matrix first takes its memory."""

    name: str
    needs: dict[str, str]  # the text of the function and of all that it uses, by name
    sizes: Sequence[int]  # those of the arguments
    order: int = 0  # the number of rows of the matrix that it gives, if it gives one

    @classmethod
    def of(
        cls, result: str, text: str, needs: dict[str, str], sizes: Sequence[int], order: int = 0
    ) -> "Routine":
        """`result` is the type that the function returns, and `text` follows its name."""
        name = name_of(text)
        return cls(name, needs | {name: f"define internal {result} @{name}{text}"}, sizes, order)


class Subroutine:
    """A graph as a function from numbers and vectors to a vector, for symbols and for arrays."""

    def __init__(self, parameters: Sequence[Any], results: Sequence[Any]) -> None:
        """Each parameter is a symbol, or a list of the symbols that a vector's entries give."""
        self.sizes = [len(p) if isinstance(p, list) else 0 for p in parameters]
        inputs = [s for p in parameters for s in (p if isinstance(p, list) else [p])]
        self.graph = Graph(inputs, results)

    def __call__(self, *arguments: Any) -> Any:
        if any(isinstance(argument, Symbol) for argument in arguments):
            return Symbol(self.routine, arguments, len(self.graph.results))
        values = [v for a, n in zip(arguments, self.sizes, strict=True) for v in (a if n else [a])]
        *results, _ = np.broadcast_arrays(*self.graph(values), values[0])
        return pack(results)

    @cached_property
    def routine(self) -> Routine:
        block = Block()
        inputs = iter(self.graph.inputs)
        parameters = [f"{type_of(size)} %p{place}" for place, size in enumerate(self.sizes)]
        for place, size in enumerate(self.sizes):
            if not size:
                block.names[id(next(inputs))] = f"%p{place}"
            for index in range(size):
                entry = block.emit(f"extractelement {parameters[place]}, i32 {index}")
                block.names[id(next(inputs))] = entry
        result = Symbol("pack", self.graph.results, len(self.graph.results))
        block.compute([result])
        body = "\n  ".join([*block.lines, f"ret {block.typed(result, result.size)}"])
        text = f"({', '.join(parameters)}) {{\n  {body}\n}}"
        return Routine.of(type_of(result.size), text, block.needs, self.sizes)


class Block:
    """The instructions of a graph, which run one after the other."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.memory: list[str] = []  # the instructions that reserve room for matrices
        self.needs: dict[str, str] = {}  # the text of each function or table that the code uses
        self.names: dict[int, str] = {}  # each symbol's name in the IR, by the symbol's id

    def emit(self, instruction: str) -> str:
        """Appends the instruction, and returns the name of its result."""
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def at(self, pointer: str, index: int | str) -> str:
        return self.emit(f"getelementptr double, ptr {pointer}, i64 {index}")

    def load(self, symbol: Symbol, pointer: str, index: int) -> None:
        self.names[id(symbol)] = self.emit(f"load double, ptr {self.at(pointer, index)}")

    def name(self, value: Any, size: int = 0) -> str:
        """Returns a symbol's name, or a number's exact bits. A number fills a vector of `size`."""
        if not isinstance(value, Symbol):
            bits = "0x" + struct.pack(">d", value).hex()
            return f"splat (double {bits})" if size else bits
        name = self.names[id(value)]
        if value.size == size:
            return name
        first = self.emit(f"insertelement <1 x double> poison, double {name}, i32 0")
        return self.emit(
            f"shufflevector <1 x double> {first}, <1 x double> poison, "
            f"<{size} x i32> zeroinitializer"
        )

    def typed(self, value: Any, size: int = 0) -> str:
        return f"{type_of(size)} {self.name(value, size)}"

    def compute(self, results: Sequence[Any]) -> None:
        for symbol in in_order(results, self.names):
            self.names[id(symbol)] = self._operation(symbol)

    def _operation(self, symbol: Symbol) -> str:
        """Emits the symbol's operation, and returns the name of its result."""
        size = symbol.size
        match symbol.operation, *symbol.arguments:
            case Routine() as routine, *arguments:
                return self._routine(routine, arguments, size)
            case Table() as table, index:
                return self._lookup(table, index)
            case "copy", value:
                return self.name(value)
            case "pack", *numbers:
                vector = "zeroinitializer"
                for index, number in enumerate(numbers):
                    entry = f"{self.typed(number)}, i32 {index}"
                    vector = self.emit(f"insertelement {type_of(size)} {vector}, {entry}")
                return vector
            case "entry", vector, index:
                return self.emit(f"extractelement {self.typed(vector, vector.size)}, i32 {index}")
            case "largest", vector:
                callee = f"llvm.vector.reduce.fmaximum.v{vector.size}f64"
                return self._call(callee, [self.name(vector, vector.size)], vector.size, 0)
        return self._arithmetic(symbol.operation, symbol.arguments, size)

    def _arithmetic(self, operation: str, arguments: Sequence[Any], size: int) -> str:
        kind = type_of(size)
        flags = f"<{size} x i1>" if size else "i1"
        names = [self.name(argument, size) for argument in arguments]
        if operation in ARITHMETIC:
            return self.emit(f"f{operation} {kind} {names[0]}, {names[1]}")
        if operation in COMPARISONS:
            flag = self.emit(f"fcmp {COMPARISONS[operation]} {kind} {names[0]}, {names[1]}")
            sides = f"{self.typed(1.0, size)}, {self.typed(0.0, size)}"
            return self.emit(f"select {flags} {flag}, {sides}")
        if operation == "where":
            flag = self.emit(f"fcmp une {kind} {names[0]}, zeroinitializer")
            return self.emit(f"select {flags} {flag}, {kind} {names[1]}, {kind} {names[2]}")
        if operation == "mod":  # C's remainder has the dividend's sign, and Python's the divisor's.
            rest = self.emit(f"frem double {names[0]}, {names[1]}")
            product = self.emit(f"fmul double {rest}, {names[1]}")
            flag = self.emit(f"fcmp olt double {product}, 0.0")
            other = self.emit(f"fadd double {rest}, {names[1]}")
            return self.emit(f"select i1 {flag}, double {other}, double {rest}")
        if operation in INTRINSICS:
            operation = f"llvm.{operation}.v{size}f64" if size else f"llvm.{operation}.f64"
        return self._call(operation, names, size, size)

    def _call(self, callee: str, names: list[str], size: int, result_size: int) -> str:
        types = ", ".join([type_of(size)] * len(names))
        arguments = ", ".join(f"{type_of(size)} {name}" for name in names)
        self.needs[callee] = f"declare {type_of(result_size)} @{callee}({types})"
        return self.emit(f"call {type_of(result_size)} @{callee}({arguments})")

    def _routine(self, routine: Routine, arguments: Sequence[Any], size: int) -> str:
        self.needs |= routine.needs
        passed = ", ".join(map(self.typed, arguments, routine.sizes))
        if size != MATRIX:
            return self.emit(f"call {type_of(size)} @{routine.name}({passed})")
        matrix = f"%m{len(self.memory)}"
        self.memory.append(f"{matrix} = alloca double, i64 {routine.order**2}")
        self.lines.append(f"call void @{routine.name}(ptr {matrix}, {passed})")
        return matrix

    def _lookup(self, table: Table, index: Symbol) -> str:
        text = f"[{len(table)} x double] [{', '.join(map(self.typed, table))}]"
        name = name_of(text)
        self.needs[name] = f"@{name} = internal constant {text}"
        # These two functions also turn NaN into a valid index.
        place = self._call("llvm.maxnum.f64", [self.name(index), "0.0"], 0, 0)
        place = self._call("llvm.minnum.f64", [place, self.name(len(table) - 1)], 0, 0)
        whole = self.emit(f"fptosi double {place} to i64")
        return self.emit(f"load double, ptr {self.at(f'@{name}', whole)}")


def type_of(size: int) -> str:
    if size == MATRIX:
        return "ptr"
    return f"<{size} x double>" if size else "double"


def name_of(text: str) -> str:
    """Returns a name for a piece of IR. Equal pieces get equal names."""
    return f"scalar_{hashlib.sha256(text.encode()).hexdigest()[:24]}"

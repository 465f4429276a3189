"""Compiles a function of numbers to machine code that applies it to each row of a table, in place.

With f the function, c the constants and n the number of results, the three modes are

    once     row[i][:n] = f(row[i], c)
    repeat   the same, again and again on one row, while the first result is above 0
    scan     row[i + 1][:n] = f(row[i], c), which is a recurrence

The code is one loop in LLVM's intermediate representation (IR), with an instruction for each
operation of the graph. The operations keep their order, and none is fused with another.
"""

import ctypes
import hashlib
import struct
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from rltrain.compiler.backends.native.cpus import this_cpu
from rltrain.compiler.backends.native.jit import compiler
from rltrain.compiler.scalar.symbols import Symbol, in_order

Mode = Literal["once", "repeat", "scan"]
ARITHMETIC = ("add", "sub", "mul", "div")
COMPARISONS = ("lt", "le", "eq")
# LLVM has these functions built in. Any other function is called in the C maths library.
INTRINSICS = ("fabs", "floor", "ceil", "sqrt", "copysign", "minimum", "maximum")
SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
NO_CONSTANTS = np.zeros(0)
# The loop over the rows. It stays on the same row while `again` is above 0.
LOOP = """(ptr %rows, i64 %count, ptr %constants) {{
entry:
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
        self.needs: dict[str, str] = {}  # the declaration of each function that the code calls
        self.lines: list[str] = []
        self.names: dict[int, str] = {}  # each symbol's name in the IR, by the symbol's id

        inputs = [Symbol() for _ in range(width + constants)]
        results = function(inputs)
        for index, symbol in enumerate(inputs[:width]):
            self._load(symbol, "%row", index)
        for index, symbol in enumerate(inputs[width:]):
            self._load(symbol, "%constants", index)
        for symbol in in_order(results):
            if symbol.arguments:
                self.names[id(symbol)] = self._compute(symbol)
        first = width if mode == "scan" else 0  # the next row starts `width` entries further on
        for index, result in enumerate(results, start=first):
            self.lines.append(f"store double {self._name(result)}, ptr {self._at('%row', index)}")

        again = self._name(results[0] if mode == "repeat" else 0.0)
        self.text = LOOP.format(width=width, body="\n  ".join(self.lines), again=again)
        self.code = SIGNATURE(*compiler(this_cpu()).addresses([self]))

    def __call__(self, rows: np.ndarray, constants: np.ndarray = NO_CONSTANTS) -> None:
        constants = np.ascontiguousarray(constants, float)
        assert rows.dtype == float and rows.flags.c_contiguous
        assert (rows.shape[1], len(constants)) == (self.width, self.constants)
        count = len(rows) - 1 if self.mode == "scan" else len(rows)  # the last row has no next
        self.code(rows.ctypes.data, count, constants.ctypes.data)

    def definition(self) -> tuple[str, str]:
        """Returns the function's name and its IR. Equal functions get equal names."""
        name = f"scalar_{hashlib.sha256(self.text.encode()).hexdigest()[:24]}"
        return name, f"define void @{name}{self.text}"

    def _emit(self, instruction: str) -> str:
        """Appends the instruction, and returns the name of its result."""
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def _at(self, pointer: str, index: int) -> str:
        return self._emit(f"getelementptr double, ptr {pointer}, i64 {index}")

    def _load(self, symbol: Symbol, pointer: str, index: int) -> None:
        self.names[id(symbol)] = self._emit(f"load double, ptr {self._at(pointer, index)}")

    def _name(self, value: Any) -> str:
        """Returns a symbol's name in the IR, or a number's exact bits."""
        if isinstance(value, Symbol):
            return self.names[id(value)]
        return "0x" + struct.pack(">d", value).hex()

    def _compute(self, symbol: Symbol) -> str:
        """Emits the symbol's operation, and returns the name of its result."""
        operation = symbol.operation
        names = [self._name(argument) for argument in symbol.arguments]
        if operation in ARITHMETIC:
            return self._emit(f"f{operation} double {names[0]}, {names[1]}")
        if operation in COMPARISONS:
            flag = self._emit(f"fcmp o{operation} double {names[0]}, {names[1]}")
            return self._emit(f"select i1 {flag}, double 1.0, double 0.0")
        if operation == "where":
            flag = self._emit(f"fcmp une double {names[0]}, 0.0")
            return self._emit(f"select i1 {flag}, double {names[1]}, double {names[2]}")
        callee = f"llvm.{operation}.f64" if operation in INTRINSICS else operation
        types = ", ".join(["double"] * len(names))
        arguments = ", ".join(f"double {name}" for name in names)
        self.needs[callee] = f"declare double @{callee}({types})"
        return self._emit(f"call double @{callee}({arguments})")

"""Machine code that applies a function of numbers to each row of a table, in place."""

import ctypes
import hashlib
import struct
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from rltrain.compiler.backends.native.cpus import this_cpu
from rltrain.compiler.backends.native.jit import compiler
from rltrain.compiler.scalar.symbols import Symbol, in_order

# Where the results go: to the start of their own row; likewise, again and again while the first of
# them is above 0; or to the start of the next row, which makes a recurrence.
Mode = Literal["once", "repeat", "scan"]
ARITHMETIC, COMPARISONS = ("add", "sub", "mul", "div"), ("lt", "le", "eq")
INTRINSICS = ("fabs", "floor", "ceil", "sqrt", "copysign", "minimum", "maximum")
SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
NO_CONSTANTS = np.zeros(0)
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
    def __init__(
        self,
        function: Callable[[list[Any]], Sequence[Any]],
        width: int,
        mode: Mode = "once",
        constants: int = 0,
    ) -> None:
        """`function` gets a row, and after it the constants. Raises OSError if code cannot run."""
        self.width, self.mode, self.constants = width, mode, constants
        self.needs: dict[str, str] = {}  # the declarations of what it calls
        self.lines: list[str] = []
        self.names: dict[int, str] = {}
        inputs = [Symbol() for _ in range(width + constants)]
        results = function(inputs)
        for place, symbol in enumerate(inputs):
            at = self._at("%row", place) if place < width else self._at("%constants", place - width)
            self.names[id(symbol)] = self._emit(f"load double, ptr {at}")
        for symbol in in_order(results):
            if symbol.arguments:
                self.names[id(symbol)] = self._compute(symbol)
        for place, result in enumerate(results, start=width if mode == "scan" else 0):
            self.lines.append(f"store double {self._name(result)}, ptr {self._at('%row', place)}")
        again = self._name(results[0] if mode == "repeat" else 0.0)
        self.text = LOOP.format(width=width, body="\n  ".join(self.lines), again=again)
        self.code = SIGNATURE(*compiler(this_cpu()).addresses([self]))

    def __call__(self, rows: np.ndarray, constants: np.ndarray = NO_CONSTANTS) -> None:
        constants = np.ascontiguousarray(constants, float)
        assert rows.dtype == float and rows.flags.c_contiguous
        assert (rows.shape[1], len(constants)) == (self.width, self.constants)
        self.code(rows.ctypes.data, len(rows) - (self.mode == "scan"), constants.ctypes.data)

    def definition(self) -> tuple[str, str]:
        name = f"scalar_{hashlib.sha256(self.text.encode()).hexdigest()[:24]}"
        return name, f"define void @{name}{self.text}"

    def _emit(self, instruction: str) -> str:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def _at(self, pointer: str, place: int) -> str:
        return self._emit(f"getelementptr double, ptr {pointer}, i64 {place}")

    def _name(self, value: Any) -> str:
        if isinstance(value, Symbol):
            return self.names[id(value)]
        return "0x" + struct.pack(">d", value).hex()

    def _compute(self, symbol: Symbol) -> str:
        operation, names = symbol.operation, list(map(self._name, symbol.arguments))
        if operation in ARITHMETIC:
            return self._emit(f"f{operation} double {names[0]}, {names[1]}")
        if operation in COMPARISONS:
            flag = self._emit(f"fcmp o{operation} double {names[0]}, {names[1]}")
            return self._emit(f"select i1 {flag}, double 1.0, double 0.0")
        if operation == "where":
            flag = self._emit(f"fcmp une double {names[0]}, 0.0")
            return self._emit(f"select i1 {flag}, double {names[1]}, double {names[2]}")
        called = f"llvm.{operation}.f64" if operation in INTRINSICS else operation  # or libm's
        self.needs[called] = f"declare double @{called}({', '.join(['double'] * len(names))})"
        return self._emit(f"call double @{called}({', '.join(f'double {n}' for n in names)})")

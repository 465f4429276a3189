"""Writes an LLVM function as text. Arithmetic on a `Value` appends the instruction that does it.

A value is a vector of any width. LLVM splits one that is wider than a register, and touches no
memory past the end of a narrower one, so the same text suits every CPU and every odd size.
"""

import ctypes
import hashlib
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any

BOOL, BYTE, SHORT, INT32, INT, FLOAT, DOUBLE = "i1", "i8", "i16", "i32", "i64", "float", "double"
POINTER = "ptr"
RANKED = (BOOL, BYTE, SHORT, INT32, INT, FLOAT, DOUBLE)  # mixing two kinds gives the later
REALS = (FLOAT, DOUBLE)


@dataclass(eq=False)
class Value:
    function: "Function"
    name: str
    kind: str
    width: int = 1

    @property
    def type(self) -> str:
        return vector_type(self.kind, self.width)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("A value is not known until the code runs. Use where().")

    def to(self, kind: str) -> "Value":
        """The same number as another kind."""
        if kind == self.kind:
            return self
        if kind == BOOL:
            return self.compare("une", "ne", 0)
        widens = RANKED.index(kind) > RANKED.index(self.kind)
        if self.kind in REALS:
            how = "fptosi" if kind not in REALS else "fpext" if widens else "fptrunc"
        elif kind in REALS:
            how = "uitofp" if self.kind == BOOL else "sitofp"
        else:
            how = "zext" if self.kind == BOOL else "sext" if widens else "trunc"
        return self.cast(how, kind)

    def cast(self, how: str, kind: str) -> "Value":
        text = f"{how} {self} to {vector_type(kind, self.width)}"
        return self.function.emit(text, kind, self.width)

    def spread(self, width: int) -> "Value":
        """A single number in every lane."""
        if width == self.width:
            return self
        text = f"insertelement {vector_type(self.kind, width)} poison, {self}, i32 0"
        return self.function.emit(text, self.kind, width).shuffle([0] * width)

    def padded(self, width: int, filler: float) -> "Value":
        if self.width == width:
            return self
        vector = self.spread(2) if self.width == 1 else self
        lanes = [i if i < self.width else vector.width for i in range(width)]
        return vector.shuffle(lanes, self.function.constant(filler, self.kind, vector.width))

    def shuffle(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """The given lanes. Those of `other` are numbered after this one's."""
        if len(lanes) == 1:
            return self.function.emit(f"extractelement {self}, i32 {lanes[0]}", self.kind)
        mask = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        text = f"shufflevector {self}, {self if other is None else other}, {mask}"
        return self.function.emit(text, self.kind, len(lanes))

    def binary(self, for_reals: str, for_integers: str, other: Any, swap: bool = False) -> "Value":
        a, b = self.function.alike(*((other, self) if swap else (self, other)))
        if a.kind == BOOL and for_reals:
            a, b = a.to(INT), b.to(INT)
        # "contract" lets LLVM fuse a product with a sum. NaN and infinity keep their meaning.
        how = f"{for_reals} contract" if a.kind in REALS else for_integers
        return self.function.emit(f"{how} {a}, {b.name}", a.kind, a.width)

    def compare(self, for_reals: str, for_integers: str, other: Any) -> "Value":
        a, b = self.function.alike(self, other)
        if a.kind == BOOL:
            a, b = a.to(INT), b.to(INT)
        how = f"fcmp {for_reals}" if a.kind in REALS else f"icmp {for_integers}"
        return self.function.emit(f"{how} {a}, {b.name}", BOOL, a.width)

    def intrinsic(self, name: str) -> "Value":
        suffix = "f32" if self.width == 1 else f"v{self.width}f32"
        value = self.to(FLOAT)
        return self.function.call(f"llvm.{name}.{suffix}", [value], FLOAT, self.width)

    def __add__(self, other: Any) -> "Value":
        return self.binary("fadd", "add", other)

    def __sub__(self, other: Any) -> "Value":
        return self.binary("fsub", "sub", other)

    def __rsub__(self, other: Any) -> "Value":
        return self.binary("fsub", "sub", other, swap=True)

    def __mul__(self, other: Any) -> "Value":
        return self.binary("fmul", "mul", other)

    def __truediv__(self, other: Any) -> "Value":
        return self.to(FLOAT).binary("fdiv", "", other)

    def __rtruediv__(self, other: Any) -> "Value":
        return self.to(FLOAT).binary("fdiv", "", other, swap=True)

    def __neg__(self) -> "Value":
        return self * -1

    def __and__(self, other: Any) -> "Value":
        return self.binary("", "and", other)

    def __or__(self, other: Any) -> "Value":
        return self.binary("", "or", other)

    def __lt__(self, other: Any) -> "Value":
        return self.compare("olt", "slt", other)

    def __le__(self, other: Any) -> "Value":
        return self.compare("ole", "sle", other)

    def __gt__(self, other: Any) -> "Value":
        return self.compare("ogt", "sgt", other)

    def __ge__(self, other: Any) -> "Value":
        return self.compare("oge", "sge", other)

    __radd__, __rmul__ = __add__, __mul__


def vector_type(kind: str, width: int) -> str:
    return kind if width == 1 else f"<{width} x {kind}>"


def where(condition: Value, yes: Any, no: Any) -> Value:
    function = condition.function
    a, b = function.alike(yes, no)
    width = max(condition.width, a.width)
    text = f"select {condition.spread(width)}, {a.spread(width)}, {b.spread(width)}"
    return function.emit(text, a.kind, width)


Body = Callable[..., Sequence[Value] | None]


class Function:
    """It returns nothing. Its name follows from its text, so equal functions are compiled once."""

    def __init__(self, *parameters: str) -> None:
        self.parameters = [Value(self, f"%p{i}", kind) for i, kind in enumerate(parameters)]
        self.prologue = ["start:"]
        self.lines: list[str] = []
        self.block = "start"
        self.numbers = count()
        self.needs: dict[str, str] = {}  # what it calls: the text that defines or declares each
        self.fault: Value | None = None  # where to note an impossible index or divisor

    def emit(self, text: str, kind: str, width: int = 1) -> Value:
        result = Value(self, f"%v{next(self.numbers)}", kind, width)
        self.lines.append(f"{result.name} = {text}")
        return result

    def constant(self, number: float, kind: str, width: int = 1) -> Value:
        if kind in REALS:  # LLVM wants a double's bits, even for a float
            rounded = ctypes.c_float(number).value if kind == FLOAT else number
            text = f"0x{struct.pack('>d', rounded).hex()}"
        else:
            text = str(int(bool(number) if kind == BOOL else number))
        return Value(self, text if width == 1 else f"splat ({kind} {text})", kind, width)

    def alike(self, *operands: Any) -> list[Value]:
        """Values and Python numbers, brought to one kind and width."""
        values = [x for x in operands if isinstance(x, Value)]
        kinds = [value.kind for value in values]
        kinds += [FLOAT for x in operands if isinstance(x, float)]
        kind = max(kinds, key=RANKED.index, default=INT)
        if kind == BOOL and any(type(x) is int for x in operands):
            kind = INT
        width = max((value.width for value in values), default=1)
        return [
            x.to(kind).spread(width) if isinstance(x, Value) else self.constant(x, kind, width)
            for x in operands
        ]

    def call(self, name: str, arguments: Sequence[Value], kind: str = "", width: int = 1) -> Any:
        """Calls one of LLVM's intrinsics, or a function that `include` has named."""
        returns = vector_type(kind, width) or "void"
        types = ", ".join(argument.type for argument in arguments)
        self.needs.setdefault(name, f"declare {returns} @{name}({types})")
        text = f"call {returns} @{name}({', '.join(map(str, arguments))})"
        return self.emit(text, kind, width) if kind else self.lines.append(text)

    def include(self, helper: "Function") -> str:
        name, text = helper.definition("internal")
        self.needs |= helper.needs | {name: text}
        return name

    def definition(self, linkage: str = "") -> tuple[str, str]:
        """Its name and its text."""
        body = "\n".join([*self.prologue, *self.lines, "ret void"])
        rest = f"({', '.join(map(str, self.parameters))}) nounwind #0 {{\n{body}\n}}"
        name = f"f{hashlib.sha256(rest.encode()).hexdigest()[:24]}"
        return name, f"define {linkage} void @{name}{rest}"

    def label(self) -> str:
        return f"b{next(self.numbers)}"

    def branch(self, text: str, then_write: str) -> None:
        """Ends this block with a jump, and begins the block `then_write`."""
        self.lines += [f"br {text}", f"{then_write}:"]
        self.block = then_write

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        inside, after = self.label(), self.label()
        self.branch(f"{condition}, label %{inside}, label %{after}", inside)
        yield
        self.branch(f"label %{after}", after)

    def loop(self, carried: Sequence[Value], body: Callable[..., Sequence[Value]]) -> list[Value]:
        """Runs `body` at least once. It returns whether to go on, then the new carried values."""
        before, inside, after = self.block, self.label(), self.label()
        self.branch(f"label %{inside}", inside)
        first_line = len(self.lines)
        current = [self.emit("", value.kind, value.width) for value in carried]
        again, *following = body(*current)
        for i, (start, now, then) in enumerate(zip(carried, current, following, strict=True)):
            sources = f"[{start.name}, %{before}], [{then.name}, %{self.block}]"
            self.lines[first_line + i] += f"phi {now.type} {sources}"
        self.branch(f"{again}, label %{inside}, label %{after}", after)
        return following

    def repeat(
        self, start: Value | int, stop: Value | int, body: Body, carried: Sequence[Value] = ()
    ) -> list[Value]:
        """`carried = body(i, *carried)` for each i from `start` to `stop`, which must be larger."""
        first, end = self.alike(start, stop)
        if isinstance(start, int) and isinstance(stop, int) and stop == start + 1:
            return list(body(first, *carried) or ())

        def step(i: Value, *values: Value) -> list[Value]:
            results, following = body(i, *values) or (), i + 1
            return [following < end, following, *results]

        return self.loop([first, *carried], step)[1:]

    def chunks(self, total: int, size: int, body: Body, carried: Sequence[Value] = ()) -> Any:
        """`carried = body(first, size, *carried)` across `total`. The last may be smaller."""
        whole, rest = divmod(total, size)
        if whole:
            carried = self.repeat(0, whole, lambda i, *c: body(i * size, size, *c), carried)
        return body(self.constant(whole * size, INT), rest, *carried) if rest else carried

    def some_chunks(self, total: int, size: int, start: Value, stop: Value, body: Body) -> None:
        """Like `chunks`, but only those numbered from `start` to `stop`."""
        whole, rest = divmod(total, size)
        if whole:
            end = where(stop < whole, stop, whole)
            with self.when(start < end):
                self.repeat(start, end, lambda i: body(i * size, size))
        if rest:
            with self.when(stop > whole):
                body(self.constant(whole * size, INT), rest)

    def checked(self, value: Value, is_valid: Value, harmless: int) -> Value:
        """`value`, unless it would crash the process. Then a fault is noted for Python to raise."""
        if self.fault is not None:
            flags = is_valid.cast("zext", BYTE)
            if flags.width > 1:
                flags = self.call(f"llvm.vector.reduce.and.v{flags.width}i8", [flags], BYTE)
            with self.when(flags < 1):
                self.lines.append(f"store i8 1, {self.fault}")
        return where(is_valid, value, harmless)

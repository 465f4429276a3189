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

# A value's kind is LLVM's name for the type of its elements.
BOOL = "i1"
BYTE = "i8"
SHORT = "i16"
INT32 = "i32"
INT = "i64"
FLOAT = "float"
DOUBLE = "double"
POINTER = "ptr"
RANKED = (BOOL, BYTE, SHORT, INT32, INT, FLOAT, DOUBLE)  # mixing two kinds gives the later
REALS = (FLOAT, DOUBLE)

Body = Callable[..., Sequence["Value"] | None]  # writes a loop's body, and returns what it carries


@dataclass(eq=False, slots=True)
class Value:
    """A constant or an instruction's result: a vector of `width` lanes, or a single number."""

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
        """Converts the value to another kind."""
        if kind == self.kind:
            return self
        if kind == BOOL:
            return self.compare("une", "ne", 0)
        widens = RANKED.index(kind) > RANKED.index(self.kind)
        if self.kind in REALS and kind in REALS:
            how = "fpext" if widens else "fptrunc"
        elif self.kind in REALS:
            how = "fptosi"
        elif self.kind == BOOL:  # read as signed, a true bit would be -1
            how = "uitofp" if kind in REALS else "zext"
        elif kind in REALS:
            how = "sitofp"
        else:
            how = "sext" if widens else "trunc"
        return self.cast(how, kind)

    def cast(self, how: str, kind: str) -> "Value":
        """Applies the conversion that LLVM calls `how`."""
        text = f"{how} {self} to {vector_type(kind, self.width)}"
        return self.function.emit(text, kind, self.width)

    def spread(self, width: int) -> "Value":
        """Copies a single number into every lane."""
        if width == self.width:
            return self
        text = f"insertelement {vector_type(self.kind, width)} poison, {self}, i32 0"
        return self.function.emit(text, self.kind, width).shuffle([0] * width)

    def padded(self, width: int, filler: float) -> "Value":
        """Widens the vector, with `filler` in the new lanes."""
        if self.width == width:
            return self
        vector = self.spread(2) if self.width == 1 else self
        lanes = [i if i < self.width else vector.width for i in range(width)]
        return vector.shuffle(lanes, self.function.constant(filler, self.kind, vector.width))

    def shuffle(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """Picks the given lanes. The lanes of `other` are numbered after this vector's."""
        if len(lanes) == 1:
            return self.function.emit(f"extractelement {self}, i32 {lanes[0]}", self.kind)
        numbers = ", ".join(f"i32 {lane}" for lane in lanes)
        mask = f"<{len(lanes)} x i32> <{numbers}>"
        text = f"shufflevector {self}, {self if other is None else other}, {mask}"
        return self.function.emit(text, self.kind, len(lanes))

    def binary(self, for_reals: str, for_integers: str, other: Any, swap: bool = False) -> "Value":
        """Applies whichever of the two instructions suits the operands' kind."""
        a, b = self.function.alike(other, self) if swap else self.function.alike(self, other)
        if a.kind == BOOL and for_reals:  # arithmetic counts booleans as 0 and 1
            a = a.to(INT)
            b = b.to(INT)
        # "contract" lets LLVM fuse a product with a sum. NaN and infinity keep their meaning.
        how = f"{for_reals} contract" if a.kind in REALS else for_integers
        return self.function.emit(f"{how} {a}, {b.name}", a.kind, a.width)

    def integer(self, instruction: str, other: Any) -> "Value":
        """Applies an instruction that only whole numbers and booleans have, such as a shift."""
        return self.binary("", instruction, other)

    def compare(self, for_reals: str, for_integers: str, other: Any) -> "Value":
        """Compares by whichever of the two predicates suits the operands' kind."""
        a, b = self.function.alike(self, other)
        if a.kind == BOOL:
            a = a.to(INT)
            b = b.to(INT)
        how = f"fcmp {for_reals}" if a.kind in REALS else f"icmp {for_integers}"
        return self.function.emit(f"{how} {a}, {b.name}", BOOL, a.width)

    def intrinsic(self, name: str) -> "Value":
        """Applies one of LLVM's built-in functions of a float."""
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
        return self.integer("and", other)

    def __or__(self, other: Any) -> "Value":
        return self.integer("or", other)

    def __lt__(self, other: Any) -> "Value":
        return self.compare("olt", "slt", other)

    def __le__(self, other: Any) -> "Value":
        return self.compare("ole", "sle", other)

    def __gt__(self, other: Any) -> "Value":
        return self.compare("ogt", "sgt", other)

    def __ge__(self, other: Any) -> "Value":
        return self.compare("oge", "sge", other)

    __radd__ = __add__
    __rmul__ = __mul__


def vector_type(kind: str, width: int) -> str:
    return kind if width == 1 else f"<{width} x {kind}>"


def where(condition: Value, yes: Any, no: Any) -> Value:
    """Chooses in each lane, without a branch."""
    function = condition.function
    a, b = function.alike(yes, no)
    width = max(condition.width, a.width)
    text = f"select {condition.spread(width)}, {a.spread(width)}, {b.spread(width)}"
    return function.emit(text, a.kind, width)


class Function:
    """An LLVM function that is being written, and that returns nothing.

    Its name follows from its text, so equal functions are compiled once.
    """

    def __init__(self, *parameters: str) -> None:
        self.parameters = [Value(self, f"%p{i}", kind) for i, kind in enumerate(parameters)]
        self.prologue = ["start:"]
        self.lines: list[str] = []
        self.block = "start"  # the label of the block that is being written
        self.numbers = count()  # these name the values and the blocks
        self.needs: dict[str, str] = {}  # the text of each function that this one calls, by name
        self.fault: Value | None = None  # where to note an impossible index or divisor

    def emit(self, text: str, kind: str, width: int = 1) -> Value:
        """Appends an instruction, and returns its result."""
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
        """Brings values and Python numbers to one kind and one width."""
        kinds = []
        width = 1
        for x in operands:
            if isinstance(x, Value):
                kinds.append(x.kind)
                width = max(width, x.width)
            elif isinstance(x, float):
                kinds.append(FLOAT)
        kind = max(kinds, key=RANKED.index, default=INT)
        if kind == BOOL and any(type(x) is int for x in operands):
            kind = INT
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
        if kind:
            return self.emit(text, kind, width)
        self.lines.append(text)
        return None

    def include(self, helper: "Function") -> str:
        """Lets this function call the helper, and returns the helper's name."""
        name, text = helper.definition("internal")
        self.needs |= helper.needs | {name: text}
        return name

    def definition(self, linkage: str = "") -> tuple[str, str]:
        """Returns the function's name and its text."""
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
        """Makes the code that the `with` block writes run only if the condition holds."""
        inside = self.label()
        after = self.label()
        self.branch(f"{condition}, label %{inside}, label %{after}", inside)
        yield
        self.branch(f"label %{after}", after)

    def loop(self, carried: Sequence[Value], body: Callable[..., Sequence[Value]]) -> list[Value]:
        """Writes a loop that runs at least once, and returns the last values that it carried.

        `body` gets the carried values. It returns whether to go on, and then their new values.
        """
        before = self.block
        inside = self.label()
        after = self.label()
        self.branch(f"label %{inside}", inside)
        # Each carried value is a phi instruction, which is completed once the body is written.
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
        """Writes `carried = body(i, *carried)` for i in range(start, stop), which is not empty."""
        first, end = self.alike(start, stop)
        if isinstance(start, int) and isinstance(stop, int) and stop == start + 1:
            return list(body(first, *carried) or ())

        def step(i: Value, *values: Value) -> list[Value]:
            results = body(i, *values) or ()
            following = i + 1
            return [following < end, following, *results]

        return self.loop([first, *carried], step)[1:]

    def chunks(self, total: int, size: int, body: Body, carried: Sequence[Value] = ()) -> Any:
        """Writes `carried = body(first, size, *carried)` for each chunk of range(total).

        A last, smaller chunk gets code of its own, so that no loop needs a mask.
        """
        whole, rest = divmod(total, size)
        if whole:
            carried = self.repeat(0, whole, lambda i, *c: body(i * size, size, *c), carried)
        if rest:
            return body(self.constant(whole * size, INT), rest, *carried)
        return carried

    def some_chunks(self, total: int, size: int, start: Value, stop: Value, body: Body) -> None:
        """Writes `body(first, size)` for only the chunks numbered from `start` to `stop`."""
        whole, rest = divmod(total, size)
        if whole:
            end = where(stop < whole, stop, whole)
            with self.when(start < end):
                self.repeat(start, end, lambda i: body(i * size, size))
        if rest:
            with self.when(stop > whole):
                body(self.constant(whole * size, INT), rest)

    def checked(self, value: Value, is_valid: Value, harmless: int) -> Value:
        """Returns `value` where it is valid, and `harmless` where it would crash the process.

        An invalid value also sets the fault flag, so that Python raises an error afterwards.
        """
        if self.fault is not None:
            flags = is_valid.cast("zext", BYTE)
            if flags.width > 1:
                flags = self.call(f"llvm.vector.reduce.and.v{flags.width}i8", [flags], BYTE)
            with self.when(flags < 1):
                self.lines.append(f"store i8 1, {self.fault}")
        return where(is_valid, value, harmless)

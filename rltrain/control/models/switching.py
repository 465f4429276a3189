"""Splits a traced dx/dt = f(t, x) into smooth pieces, and says where each piece ends.

An integrator's error estimate holds only where f is smooth. So each switch in f (a comparison, abs,
min, max, floor or modulo) gets a mode, which is chosen at the start of a step and held throughout:

    held = modes(t, x),     dx/dt = rates(t, x, held),     valid while guards(t, x, held) >= 0

A guard is measured in units of its slack, so a step may end where it lies between -1 and 0.

A jump that depends on the state can trap the state on its surface g = 0, as dry friction and relays
do. Such a jump becomes a steep ramp, across a boundary layer of width w:

    f = f_off + c (f_on - f_off),     c = clip(g / w, 0, 1)

As w shrinks, this tends to Filippov's sliding motion (Differential Equations with Discontinuous
Righthand Sides, 1988). A root z^p with 0 < p < 1 has no finite slope at zero, so it becomes the
line z w^(p - 1) in a layer of its own. Each w is how far g or z moves when each state moves by a
tiny share of its size, so nothing here depends on the plant's units.

A smooth pulse, such as exp(-((t - 5) / 0.01)^2), has no switch. It gets a guard at its peak, where
a step then ends and the error estimate sees it.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from rltrain.compiler.scalar.kernel import Subroutine
from rltrain.compiler.scalar.symbols import (
    Graph,
    Symbol,
    Table,
    apply,
    in_order,
    is_number,
    minimum,
    where,
)

LAYER = 1e-8  # A jump's layer is this share of the states' sizes, which is below a step's error.
LEAST_LAYER = 3e-11  # This share of their values is added, which keeps c clear of rounding.
ROOT_LAYER = 100  # A root's layer is so many times as wide, so that a step's error fits inside.
BELOW_ROOT = 100  # A root has no value where its argument is so many layers below zero.
SLACK = 0.25  # A step may pass the edge of a layer by this share of it, and so ends inside.
ROUNDING = 1e-12  # No width is below this share of its value, which leaves four exact digits.
NARROWEST = 1e-28  # This is the width of a state that has been exactly zero so far.
NOT_ZERO = 1e-100  # Guards are divided by their widths, so each width has at least this.
KINKS = ("minimum", "maximum", "fabs", "knot")
JUMPS = ("lt", "le", "floor", "ceil", "mod", "copysign")
STEPS = ("tanh", "erf", "erfc", "atan", "cosh")  # These change only while their argument is small.
# These bits say what a value depends on.
TIME = 1
STATE = 2


class Jump(NamedTuple):
    """A value on both sides of one jump. The sides stay apart for as long as possible."""

    share: Any  # This is c above.
    on: Any
    off: Any


class Pieces:
    """The functions `modes`, `rates` and `guards` of a graph of (t, x, constants)."""

    def __init__(self, graph: Graph, states: int) -> None:
        time, *rest = graph.inputs
        x = rest[:states]
        constants = rest[states:]
        span = Symbol()
        sizes = [Symbol() for _ in x]
        self.strictness = Symbol()  # This multiplies the guards that keep a state inside a layer.
        self.held = list(constants)
        self.limits: list[Any] = []
        # The dictionaries know symbols by id, so this list keeps those symbols alive.
        self.alive: list[Any] = []
        self.causes = {id(time): TIME} | {id(state): STATE for state in x}
        self.widths = {
            id(state): LAYER * size + LEAST_LAYER * abs(state) + NARROWEST
            for state, size in zip(x, sizes, strict=True)
        }
        self.widths[id(time)] = ROUNDING * (abs(time) + span)

        results = self._rewritten(graph)
        self.rates = Subroutine([time, x, self.held], results)
        self.modes = None
        self.guards = None
        if self.limits:
            self.modes = Subroutine([time, x, constants, sizes, span], self.held)
            self.guards = Subroutine([time, x, self.held, self.strictness], self.limits)

    def _rewritten(self, graph: Graph) -> list[Any]:
        sharp = [s for s in graph.steps if s.operation in (*KINKS, *JUMPS, "exp")]
        feeds_sharp = {id(s) for s in in_order(a for step in sharp for a in step.arguments)}
        known: dict[int, Any] = {}
        for step in graph.steps:
            arguments = [known.get(id(a), a) for a in step.arguments]
            self._mark_peaks(step, arguments[0], id(step) in feeds_sharp)
            known[id(step)] = self._on_both_sides(step.operation, *arguments)
        return [self._joined(known.get(id(result), result)) for result in graph.results]

    def _on_both_sides(self, operation: Any, *arguments: Any) -> Any:
        """Applies the operation to each side of a jump. Two different jumps are joined first."""
        shares = {id(a.share): a.share for a in arguments if isinstance(a, Jump)}
        if len(shares) != 1:
            return self._frozen(operation, *map(self._joined, arguments))
        on = self._frozen(operation, *(a.on if isinstance(a, Jump) else a for a in arguments))
        off = self._frozen(operation, *(a.off if isinstance(a, Jump) else a for a in arguments))
        (share,) = shares.values()
        return Jump(share, on=self._joined(on), off=self._joined(off))

    def _joined(self, value: Any) -> Any:
        return _mixed(*value) if isinstance(value, Jump) else value

    def _frozen(self, operation: Any, *arguments: Any) -> Any:
        """Returns the operation's result with its mode held."""
        if operation not in (*KINKS, *JUMPS, "eq", "where", "sqrt", "pow"):
            return apply(operation, *arguments)
        if not any(map(self._cause, arguments)):
            return apply(operation, *arguments)
        then = self._on_both_sides
        match operation, *arguments:
            case "where", condition, a, b if self._cause(condition) & STATE:
                return _mixed(condition, a, b)
            case "minimum", a, b:
                return where(self._is_below(a, b), a, b)
            case "maximum", a, b:
                return where(self._is_below(a, b), b, a)
            case "fabs", z:
                return where(self._is_below(z, 0.0), -z, z)
            case "knot", a, b:
                return self._is_below(a, b)
            case "lt", a, b:
                return self._less(a, b, 1.0, 0.0)
            case "le", a, b:
                return self._less(b, a, 0.0, 1.0)
            case "eq", a, b if a is not b:
                is_equal = self._hold(a == b)
                self._guard(where(is_equal, -abs(a - b), 0.0), self._width(a, b))
                return is_equal
            case "floor", z:
                return self._floor(z)
            case "ceil", z:
                return then("mul", self._floor(-z), -1.0)
            case "mod", a, b:
                return then("sub", a, then("mul", b, self._floor(a / b)))
            case "copysign", a, b:
                return then("mul", then("fabs", a), self._less(b, 0.0, -1.0, 1.0))
            case "sqrt", z if self._cause(z) & STATE:
                return self._root(z, 0.5, apply("sqrt", z))
            case "pow", z, power if self._cause(z) & STATE and not self._cause(power):
                return self._root(z, power, z**power)
        return apply(operation, *arguments)

    def _is_below(self, a: Any, b: Any, slack: float | None = None) -> Any:
        is_below = self._hold(a < b)
        self._guard(where(is_below, b - a, a - b), slack or self._width(a, b))
        return is_below

    def _less(self, a: Any, b: Any, on: float, off: float) -> Any:
        """Returns `on` if a < b, and otherwise `off`."""
        if not (self._cause(a) | self._cause(b)) & STATE:
            return where(self._is_below(a, b), on, off)
        width = self._hold(self._width(a, b))
        return Jump(self._ramp((b - a) / width), on, off)

    def _floor(self, z: Any) -> Any:
        whole = self._hold(apply("floor", z))
        width = self._hold(self._width(z, 1.0))
        if not self._cause(z) & STATE:
            self._guard(z - whole, width)
            self._guard(whole + 1 - z, width)
            return whole
        self._guard(z - whole, SLACK * width)
        return Jump(self._ramp((z - whole - 1) / width + 1), whole + 1, whole)

    def _ramp(self, depth: Any) -> Any:
        """Returns `depth` clipped to [0, 1], with a mode for each of the three parts."""
        is_off = self._hold(depth <= 0)
        is_on = self._hold(depth >= 1)
        inside = self.strictness * minimum(depth, 1 - depth)
        self._guard(where(is_off, -depth, where(is_on, depth - 1, inside)), SLACK)
        share = where(is_off, 0.0, where(is_on, 1.0, depth))
        self.alive.append(share)
        self.widths[id(share)] = 0.0  # A later switch must not take the ramp for a large error.
        return share

    def _root(self, z: Any, power: Any, exact: Any) -> Any:
        """Returns z^power, whose value is `exact`, with a layer at zero for a fractional power."""
        if not isinstance(power, Symbol) and (power <= 0 or power % 1 == 0):
            return exact
        is_root = (power > 0) * (1 - apply("eq", power, apply("floor", power)))
        width = self._hold(ROOT_LAYER * self._width(z, 0.0))
        is_near = self._hold(is_root * (z < width))
        self._guard(is_root * where(is_near, width - z, z - width), SLACK * width)
        line = where(z < -BELOW_ROOT * width, math.nan, z * self._hold(width ** (power - 1)))
        return where(is_near, line, exact)

    def _mark_peaks(self, step: Symbol, argument: Any, feeds_sharp: bool) -> None:
        """Ends a step where a smooth function turns, or makes its whole change."""
        operation = step.operation
        is_square = operation == "mul" and step.arguments[0] is step.arguments[1]
        if not is_square and operation not in (*STEPS, "exp", "sin", "cos", "pow"):
            return
        z = self._joined(argument)
        cause = self._cause(z)
        if operation in STEPS or operation == "exp":
            if cause & TIME or (cause and operation != "exp"):
                self._is_below(z, 0.0, slack=1.0)
        elif cause & TIME or (cause and feeds_sharp):
            if operation in ("sin", "cos"):
                turns = z / math.pi + (0.5 if operation == "sin" else 0.0)
                whole = self._hold(apply("floor", turns))
                self._guard(turns - whole, self._width(turns, 1.0))
                self._guard(whole + 1 - turns, self._width(turns, 1.0))
            else:
                self._is_below(z, 0.0)

    def _hold(self, value: Any) -> Any:
        """Returns a symbol that keeps, throughout a step, what the value is at its start."""
        if not isinstance(value, Symbol):
            return value
        held = apply("copy", value)
        if id(held) not in self.causes:
            self.held.append(held)
            self.causes[id(held)] = 0
            self.widths[id(held)] = 0.0
        return held

    def _guard(self, distance: Any, slack: Any) -> None:
        limit = distance * self._hold(1 / slack)
        if not any(limit is other for other in self.limits):
            self.limits.append(limit)

    def _cause(self, value: Any) -> int:
        """Returns whether the value changes within a step, as the bits TIME and STATE."""
        for symbol in self._new(value, self.causes):
            self.causes[id(symbol)] = 0
            for argument in symbol.arguments:
                self.causes[id(symbol)] |= self.causes.get(id(argument), 0)
        return self.causes.get(id(value), 0)

    def _width(self, a: Any, b: Any) -> Any:
        """Returns how far a - b moves when the time and each state move by their own widths."""
        total = NOT_ZERO
        for value in (a, b):
            for symbol in self._new(value, self.widths):
                self.widths[id(symbol)] = self._propagated(symbol)
            # An infinite bound is never reached, and must not make the width infinite too.
            size = where(abs(value) < math.inf, abs(value), 0.0)
            total = total + self.widths.get(id(value), 0.0) + ROUNDING * size
        return total

    def _propagated(self, symbol: Symbol) -> Any:
        arguments = symbol.arguments
        widths = [self.widths.get(id(argument), 0.0) for argument in arguments]
        operation = symbol.operation
        if operation in ("add", "sub"):
            return sum(widths)
        if operation == "where":
            return where(arguments[0], *widths[1:])
        if isinstance(operation, Table) or operation in ("lt", "le", "eq", "pivot"):
            return 0.0
        total = 0.0
        for place, width in enumerate(widths):
            moved = [*arguments[:place], arguments[place] + width, *arguments[place + 1 :]]
            total = total + abs(apply(operation, *moved) - symbol)
        return total

    def _new(self, value: Any, known: dict[int, Any]) -> Sequence[Symbol]:
        """Returns the symbols that the value depends on and that `known` lacks, in order."""
        symbols = in_order([value], known)
        self.alive += symbols
        return symbols


def _mixed(share: Any, on: Any, off: Any) -> Any:
    """Returns off + share (on - off). A side without a value is left out within the layer."""
    mixed = where(is_number(on), where(is_number(off), off + share * (on - off), on), off)
    return where(share == 1, on, where(share == 0, off, mixed))

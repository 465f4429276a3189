"""The matrix operations of an implicit integrator, for symbols and for arrays.

    jacobian   column j of J = (f(t, x + d[j] e[j], c) - f(t, x, c)) / d[j]
    inverse    (I - h J)^-1, by Gauss-Jordan elimination on the columns
    times      M b = the sum over j of b[j] (column j of M)

Written out as a graph, an inverse would take n^3 instructions, which LLVM needs minutes to compile.
So each operation is a loop over columns in LLVM's intermediate representation. As an array, a
matrix is [column, entry, row of the table].

The elimination does not pivot. I - h J nears I as h shrinks, so a bad pivot costs a shorter step.
"""

from typing import Any

import numpy as np

from rltrain.compiler.scalar.kernel import MATRIX, Routine, type_of
from rltrain.compiler.scalar.symbols import Symbol

JACOBIAN = """(ptr %out, double %t, {vector} %x, {held} %c, {vector} %slope, {vector} %nudges) {{
entry:
  br label %column
column:
  %j = phi i32 [0, %entry], [%next, %column]
  {j_mask}
  %all_moved = fadd {vector} %x, %nudges
  %moved = select <{n} x i1> %j.mask, {vector} %all_moved, {vector} %x
  %rates = call {vector} @{f}(double %t, {vector} %moved, {held} %c)
  %change = fsub {vector} %rates, %slope
  %nudge = extractelement {vector} %nudges, i32 %j
  {nudge_all}
  %quotient = fdiv {vector} %change, %nudge.all
  %to = getelementptr [{n} x double], ptr %out, i32 %j
  store {vector} %quotient, ptr %to, align 8
  %next = add i32 %j, 1
  %more = icmp slt i32 %next, {n}
  br i1 %more, label %column, label %done
done:
  ret void
}}"""
INVERSE = """(ptr %out, ptr %jacobian, double %h) {{
entry:
  {h_all}
  br label %fill
fill:
  %j = phi i32 [0, %entry], [%next_j, %fill]
  {j_mask}
  %unit = uitofp <{n} x i1> %j.mask to {vector}
  %from = getelementptr [{n} x double], ptr %jacobian, i32 %j
  %given = load {vector}, ptr %from, align 8
  %scaled = fmul {vector} %given, %h.all
  %filled = fsub {vector} %unit, %scaled
  %to = getelementptr [{n} x double], ptr %out, i32 %j
  store {vector} %filled, ptr %to, align 8
  %next_j = add i32 %j, 1
  %more_j = icmp slt i32 %next_j, {n}
  br i1 %more_j, label %fill, label %choose
choose:
  %k = phi i32 [0, %fill], [%next_k, %finish]
  {k_mask}
  %at_k = getelementptr [{n} x double], ptr %out, i32 %k
  %old_k = load {vector}, ptr %at_k, align 8
  %at_pivot = getelementptr double, ptr %at_k, i32 %k
  %pivot = load double, ptr %at_pivot
  %share = fdiv double 1.0, %pivot
  {share_all}
  %with_one = select <{n} x i1> %k.mask, {vector} splat (double 1.0), {vector} %old_k
  %new_k = fmul {vector} %with_one, %share.all
  br label %eliminate
eliminate:
  %i = phi i32 [0, %choose], [%next_i, %eliminate]
  %at_i = getelementptr [{n} x double], ptr %out, i32 %i
  %old_i = load {vector}, ptr %at_i, align 8
  %at_factor = getelementptr double, ptr %at_i, i32 %k
  %factor = load double, ptr %at_factor
  {factor_all}
  %with_zero = select <{n} x i1> %k.mask, {vector} zeroinitializer, {vector} %old_i
  %multiple = fmul {vector} %new_k, %factor.all
  %new_i = fsub {vector} %with_zero, %multiple
  store {vector} %new_i, ptr %at_i, align 8
  %next_i = add i32 %i, 1
  %more_i = icmp slt i32 %next_i, {n}
  br i1 %more_i, label %eliminate, label %finish
finish:
  store {vector} %new_k, ptr %at_k, align 8
  %next_k = add i32 %k, 1
  %more_k = icmp slt i32 %next_k, {n}
  br i1 %more_k, label %choose, label %done
done:
  ret void
}}"""
TIMES = """(ptr %matrix, {vector} %b) {{
entry:
  %entries = alloca {vector}, align 8
  store {vector} %b, ptr %entries, align 8
  br label %column
column:
  %j = phi i32 [0, %entry], [%next, %column]
  %sum = phi {vector} [zeroinitializer, %entry], [%total, %column]
  %from = getelementptr [{n} x double], ptr %matrix, i32 %j
  %given = load {vector}, ptr %from, align 8
  %at_weight = getelementptr double, ptr %entries, i32 %j
  %weight = load double, ptr %at_weight
  {weight_all}
  %term = fmul {vector} %given, %weight.all
  %total = fadd {vector} %sum, %term
  %next = add i32 %j, 1
  %more = icmp slt i32 %next, {n}
  br i1 %more, label %column, label %done
done:
  ret {vector} %total
}}"""


def jacobian(f: Any, time: Any, x: Any, held: Any, slope: Any, nudges: Any) -> Any:
    """Returns df/dx by forward differences. `slope` is f(time, x, held)."""
    if not isinstance(x, Symbol):
        units = np.eye(len(x))[:, :, None]
        return (
            np.array([f(time, x + unit * nudges, held) - slope for unit in units]) / nudges[:, None]
        )
    n = x.size
    text = JACOBIAN.format(
        n=n,
        vector=type_of(n),
        held=type_of(held.size),
        f=f.routine.name,
        j_mask=_mask("j", n),
        nudge_all=_filled("nudge", n),
    )
    routine = Routine.of("void", text, f.routine.needs, [0, n, held.size, n, n], order=n)
    return Symbol(routine, (time, x, held, slope, nudges), MATRIX)


def inverse(matrix: Any, h: Any) -> Any:
    """Returns the inverse of I - h `matrix`."""
    if not isinstance(matrix, Symbol):
        columns = np.eye(len(matrix))[:, :, None] - h * matrix
        for k in range(len(columns)):
            factors = columns[:, k].copy()
            columns[:, k] = 0
            columns[k, k] = 1
            column = columns[k] / factors[k]
            columns -= factors[:, None] * column
            columns[k] = column
        return columns
    n = matrix.operation.order
    text = INVERSE.format(
        n=n,
        vector=type_of(n),
        j_mask=_mask("j", n),
        k_mask=_mask("k", n),
        h_all=_filled("h", n),
        share_all=_filled("share", n),
        factor_all=_filled("factor", n),
    )
    return Symbol(Routine.of("void", text, {}, [MATRIX, 0], order=n), (matrix, h), MATRIX)


def times(matrix: Any, vector: Any) -> Any:
    if not isinstance(matrix, Symbol):
        return np.einsum("jir,jr->ir", matrix, vector)
    n = matrix.operation.order
    text = TIMES.format(n=n, vector=type_of(n), weight_all=_filled("weight", n))
    return Symbol(Routine.of(type_of(n), text, {}, [MATRIX, n]), (matrix, vector), n)


def _filled(name: str, n: int, kind: str = "double") -> str:
    """Returns the instructions that make %NAME.all, a vector with %NAME in each entry."""
    return (
        f"%{name}.first = insertelement <1 x {kind}> poison, {kind} %{name}, i32 0\n  "
        f"%{name}.all = shufflevector <1 x {kind}> %{name}.first, <1 x {kind}> poison, "
        f"<{n} x i32> zeroinitializer"
    )


def _mask(index: str, n: int) -> str:
    """Returns the instructions that make %INDEX.mask, a vector that is true only at %INDEX."""
    places = ", ".join(f"i32 {place}" for place in range(n))
    comparison = f"%{index}.mask = icmp eq <{n} x i32> %{index}.all, <{places}>"
    return f"{_filled(index, n, 'i32')}\n  {comparison}"

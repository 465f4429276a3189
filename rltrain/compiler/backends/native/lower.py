"""Turns each of torch's operators into statements, or leaves it to torch.

An element-wise operator takes its formula from formulas.py. Any other has a rule here or in
norms.py, which is a method with the operator's name and arguments.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from rltrain.compiler.backends.native.codegen.arrays import KINDS
from rltrain.compiler.backends.native.codegen.ir import Function, Value
from rltrain.compiler.backends.native.codegen.maths import expm1_up_to_88, sqrt
from rltrain.compiler.backends.native.formulas import FORMULAS, same
from rltrain.compiler.backends.native.norms import Norms
from rltrain.compiler.backends.native.statements import (
    Lookup,
    Product,
    Statement,
    Statements,
    Unsupported,
    assign,
    assigns,
    require,
    sliced,
    transposed,
    unsqueezed,
)
from rltrain.compiler.program import Buffer, Program, View, substitute

LARGEST_COUNT = 2**24  # booleans are counted in float32, whose whole numbers are exact up to this


def lower(program: Program) -> tuple[list[Statement], list[Buffer]]:
    """Returns the statements, and the program's buffers with the scratch that they add."""
    buffers = list(program.buffers)
    statements: list[Statement] = []
    for op in program.ops:
        try:
            statements += list(_Rules(op, buffers).statements())
        except (Unsupported, TypeError):  # a rule raises TypeError for arguments that it lacks
            statements.append(op)
    return statements, buffers


class _Rules(Norms):
    """Lowers one operator. A rule raises Unsupported for a case that it does not cover."""

    def statements(self) -> Statements:
        operator = self.op.operator
        views = self.op.reads + self.op.writes
        name = operator.overloadpacket.__name__.removesuffix("_")
        require(operator.namespace == "aten" and "out" not in self.op.kwargs)
        require(all(view.dtype in KINDS for view in views))
        # Batch norm has empty arguments in place of those that it does not need.
        require(name.startswith("native_batch_norm") or all(0 not in v.shape for v in views))
        if any(view.dtype == torch.bfloat16 for view in self.op.reads):
            require(name in ("_to_copy", "copy"))  # torch has its own rules for bf16 arithmetic
        if name in FORMULAS:
            return self._element_wise(FORMULAS[name])
        if name in ("sum", "mean", "amax", "amin"):
            return self._reduce(name, *self.op.args, **self.op.kwargs)
        require(hasattr(self, name))
        return getattr(self, name)(*self.op.args, **self.op.kwargs)

    def _element_wise(self, formula: Callable[..., Any]) -> Statements:
        op = self.op

        def apply(views: list[View], *values: Any) -> Any:
            known = dict(zip(views, values, strict=True))
            args, kwargs = substitute((op.args, op.kwargs), View, known.get)
            return formula(*args, **kwargs)

        # A trial shows whether the formula takes these arguments, and which of them it reads.
        # `zeros_like`, for example, must not count as reading its argument.
        trial = Function()
        views = list(dict.fromkeys(op.reads))
        values = [Value(trial, f"%{i}?", KINDS[view.dtype].loaded) for i, view in enumerate(views)]
        text = f"{apply(views, *values)}{trial.lines}"
        read = [view for view, value in zip(views, values, strict=True) if value.name in text]
        yield from assigns(self.result, partial(apply, read), read)

    def _reduce(self, how: str, x: View, axes: Any = None, keepdim: bool = False) -> Statements:
        """Reduces over the axes, or over all of them if none is given."""
        rank = len(x.shape)
        over = sorted(axis % max(rank, 1) for axis in axes or range(rank))
        is_count = how == "sum" and x.dtype == torch.bool and math.prod(x.shape) < LARGEST_COUNT
        require(is_count or x.dtype == self.result.dtype == torch.float32)
        total = self._scratch(*self.result.shape) if is_count else self.result
        target = total
        if rank and not keepdim:  # `assigns` wants the reduced axes back, with size 1
            for axis in over:
                target = unsqueezed(target, axis)
        yield from assigns(target, same, [x], how, over)
        if is_count:
            yield assign(self.result, same, [total])

    def max(self, x: View) -> Statements:
        return self._reduce("amax", x)

    def min(self, x: View) -> Statements:
        return self._reduce("amin", x)

    def cat(self, parts: list[View], axis: int = 0) -> Statements:
        axis %= len(self.result.shape)
        start = 0
        for part in parts:
            yield assign(sliced(self.result, axis, start, part.shape[axis]), same, [part])
            start += part.shape[axis]

    def stack(self, parts: list[View], axis: int = 0) -> Statements:
        return self.cat([unsqueezed(part, axis % len(self.result.shape)) for part in parts], axis)

    def slice_backward(
        self, grad: View, shape: list[int], axis: int, start: int, end: int, step: int
    ) -> Statements:
        """A slice's gradient is `grad` where the slice lay, and zero on either side."""
        require(step == 1 and start >= 0)
        axis %= len(shape)
        end = start + grad.shape[axis]
        for first, stop, source in ((0, start, 0.0), (start, end, grad), (end, shape[axis], 0.0)):
            if stop != first:
                yield from assigns(sliced(self.result, axis, first, stop - first), same, [source])

    def select_backward(self, grad: View, shape: list[int], axis: int, index: int) -> Statements:
        axis %= len(shape)
        index %= shape[axis]
        return self.slice_backward(unsqueezed(grad, axis), shape, axis, index, index + 1, 1)

    def mm(self, a: View, b: View) -> Statements:
        yield _product(self.result, a, b)

    def mv(self, a: View, x: View) -> Statements:
        yield _product(unsqueezed(self.result, 1), a, unsqueezed(x, 1))

    def addmm(self, start: View, a: View, b: View, *, alpha: float = 1) -> Statements:
        return self._add_product(self.result, start, a, b, alpha)

    def addmv(self, start: View, a: View, x: View) -> Statements:
        result, start, x = (unsqueezed(v, len(v.shape)) for v in (self.result, start, x))
        return self._add_product(result, start, a, x, 1)

    def _add_product(self, result: View, start: View, a: View, b: View, alpha: float) -> Statements:
        """result = start + alpha a b. Fusion later moves the sum into the product's kernel."""
        product = self._scratch(*result.shape)
        yield _product(product, a, b)
        yield assign(result, partial(FORMULAS["add"], alpha=alpha), [start, product])

    def _fused_adam(
        self,
        *tensors: list[View],
        lr: View | float,
        beta1: float,
        beta2: float,
        weight_decay: float,
        eps: float,
        amsgrad: bool,
        maximize: bool,
    ) -> Statements:
        """Adam (Kingma and Ba, 2015) at step t, for weights w with the gradient g:

        g = g + weight_decay w
        m = beta1 m + (1 - beta1) g
        v = beta2 v + (1 - beta2) g^2
        w = w - lr / (1 - beta1^t) m / (sqrt(v) / sqrt(1 - beta2^t) + eps)
        """
        require(not amsgrad and not maximize and beta1 > 0 and beta2 > 0)
        *lists, _, steps = tensors  # the list that is skipped is AMSGrad's

        def correction(step: Value, beta: float) -> Value:
            return -expm1_up_to_88(step * math.log(beta))  # 1 - beta^step, precise for beta near 1

        def decayed(g: Value, w: Value) -> Value:
            return g + w * weight_decay if weight_decay else g

        def new_mean(m: Value, g: Value, w: Value) -> Value:
            return m + (decayed(g, w) - m) * (1 - beta1)

        def new_square(v: Value, g: Value, w: Value) -> Value:
            g = decayed(g, w)
            return v * beta2 + g * g * (1 - beta2)

        def new_weights(w: Value, m: Value, v: Value, rate: Value, scale: Value) -> Value:
            return w - rate * m / (sqrt(v) * scale + eps)

        for weights, grad, mean, square, step in zip(*lists, steps, strict=True):
            rate = self._scratch()
            scale = self._scratch()
            yield assign(rate, lambda t, lr: lr / correction(t, beta1), [step, lr])
            yield assign(scale, lambda t: 1 / sqrt(correction(t, beta2)), [step])
            yield assign(mean, new_mean, [mean, grad, weights])
            yield assign(square, new_square, [square, grad, weights])
            yield assign(weights, new_weights, [weights, mean, square, rate, scale])

    def index_select(self, x: View, axis: int, indices: View) -> Statements:
        require(axis == 0)
        yield Lookup("gather", _rows(self.result), [_rows(x), _rows(indices)])

    def cumsum(self, x: View, axis: int) -> Statements:
        require(x.dtype == torch.float32 and axis in (-1, len(x.shape) - 1))
        yield Lookup("cumsum", _last_axis(self.result), [_last_axis(x)])

    def searchsorted(self, sums: View, wanted: View) -> Statements:
        yield Lookup("search", _last_axis(self.result), [_last_axis(sums), _last_axis(wanted)])

    def scatter(self, x: View, axis: int, indices: View, values: Any) -> Iterator[Lookup]:
        require(x == self.result and len(x.shape) == 1 and isinstance(values, View))
        x, indices, values = (_last_axis(view) for view in (x, indices, values))
        yield Lookup("scatter", x, [x, indices, values])

    def scatter_reduce(
        self, x: View, axis: int, indices: View, values: View, how: str, *, include_self: bool
    ) -> Statements:
        require(how == "amax" and not include_self)
        for lookup in self.scatter(x, axis, indices, values):
            yield lookup._replace(name="scatter_largest")


def _product(result: View, a: View, b: View) -> Product:
    require(a.dtype == torch.float32)
    return Product(result, a, b)


def _rows(view: View) -> View:
    """Returns the view as a matrix, in which a vector becomes a column."""
    require(len(view.shape) in (1, 2))
    return view if len(view.shape) == 2 else unsqueezed(view, 1)


def _last_axis(view: View) -> View:
    """Returns the view as a matrix, in which a vector becomes a row."""
    return view if len(view.shape) == 2 else transposed(_rows(view))

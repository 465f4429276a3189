"""The rules for operators that normalise: layer norm, batch norm and softmax.

Layer norm takes its means along each row, and batch norm down each column. With g the gradient of
y, and n the normalised x:

    m = mean(x),  r = 1 / sqrt(mean((x - m)^2) + eps),  n = (x - m) r,  y = n w + b
    dx = r (g w - mean(g w) - n mean(g w n)),  dw = sum(g n),  db = sum(g)

The sums for dw and db run over the batch. The variance takes a second pass, because
mean(x^2) - m^2 would lose its digits where m is large. Outside training, batch norm takes m and
the variance from its running statistics, so dx = r g w.

Softmax subtracts the largest entry first, so that no exponential overflows:

    softmax       y = exp(x - max x) / sum(exp(x - max x))    dx = y (g - sum(g y))
    log softmax   y = x - max x - log sum(exp(x - max x))     dx = g - exp(y) sum(g)
"""

import math
from operator import mul
from typing import Any

import torch

from rltrain.compiler.backends.native.codegen.maths import exp, log, sqrt
from rltrain.compiler.backends.native.formulas import same
from rltrain.compiler.backends.native.statements import Statements, assign, assigns, require
from rltrain.compiler.program import Buffer, Op, View


class Norms:
    """Each rule has its operator's name and arguments. lower.py adds the other operators."""

    def __init__(self, op: Op, buffers: list[Buffer]) -> None:
        self.op = op
        self.buffers = buffers
        self.result = op.writes[0]

    def _scratch(self, *shape: int) -> View:
        """Adds a buffer for an intermediate result, and returns a contiguous view of it."""
        size = math.prod(shape) * torch.float32.itemsize
        self.buffers.append(Buffer(size, torch.device("cpu"), storage=None))
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return View(len(self.buffers) - 1, torch.float32, offset=0, shape=shape, strides=strides)

    def native_layer_norm(
        self, x: View, shape: list[int], weight: View | None, bias: View | None, eps: float
    ) -> Statements:
        require(len(x.shape) == 2 and len(shape) == 1 and x.dtype == torch.float32)
        y, mean, rstd = self.op.writes
        yield assign(mean, same, [x], "mean", [1])
        yield assign(rstd, lambda x, m: (x - m) * (x - m), [x, mean], "mean", [1])
        yield assign(rstd, lambda variance: 1 / sqrt(variance + eps), [rstd])
        inputs = [x, mean, rstd, weight or 1.0, bias or 0.0]
        yield assign(y, lambda x, m, r, w, b: (x - m) * r * w + b, inputs)

    def native_layer_norm_backward(
        self,
        grad: View,
        x: View,
        shape: list[int],
        mean: View,
        rstd: View,
        weight: View | None,
        *_: Any,
    ) -> Statements:
        require(len(x.shape) == 2 and len(shape) == 1 and x.dtype == torch.float32)
        x_grad, weight_grad, bias_grad = self.op.results
        if x_grad:
            plain = self._scratch(x.shape[0], 1)  # p = mean(g w)
            weighted = self._scratch(x.shape[0], 1)  # q = mean(g w n)
            inputs = [grad, weight or 1.0, x, mean, rstd]
            yield assign(plain, mul, inputs[:2], "mean", [1])
            yield assign(weighted, lambda g, w, x, m, r: g * w * (x - m) * r, inputs, "mean", [1])
            yield assign(
                x_grad,
                lambda g, w, x, m, r, p, q: (g * w - p - (x - m) * r * q) * r,
                [*inputs, plain, weighted],
            )
        if weight_grad:
            inputs = [grad, x, mean, rstd]
            yield assign(weight_grad, lambda g, x, m, r: g * (x - m) * r, inputs, "sum", [0])
        if bias_grad:
            yield assign(bias_grad, same, [grad], "sum", [0])

    def native_batch_norm(
        self,
        x: View,
        weight: View | None,
        bias: View | None,
        running_mean: Any,
        running_variance: Any,
        training: bool,
        momentum: float,
        eps: float,
    ) -> Statements:
        require(len(x.shape) == 2 and x.dtype == torch.float32)
        rows, size = x.shape
        y, mean, rstd = self.op.writes[:3]
        variance = self._scratch(size)
        slope = self._scratch(size)  # s = r w
        if training:
            yield assign(mean, same, [x], "mean", [0])
            yield assign(variance, lambda x, m: (x - m) * (x - m), [x, mean], "mean", [0])
        else:
            mean = running_mean
            variance = running_variance
            rstd = self._scratch(size)
        yield assign(rstd, lambda variance: 1 / sqrt(variance + eps), [variance])
        yield assign(slope, mul, [rstd, weight or 1.0])
        if training and running_mean:

            def blend(old: Any, new: Any, factor: Any) -> Any:
                return old + (new * factor - old) * momentum

            unbiased = rows / (rows - 1)  # Bessel's correction
            yield assign(running_mean, blend, [running_mean, mean, 1.0])
            yield assign(running_variance, blend, [running_variance, variance, unbiased])
        yield assign(y, lambda x, m, s, b: (x - m) * s + b, [x, mean, slope, bias or 0.0])

    def native_batch_norm_backward(
        self,
        grad: View,
        x: View,
        weight: View | None,
        running_mean: Any,
        running_variance: Any,
        mean: View,
        rstd: View,
        training: bool,
        eps: float,
        _: Any,
    ) -> Statements:
        require(len(x.shape) == 2 and x.dtype == torch.float32)
        rows, size = x.shape
        x_grad, weight_grad, bias_grad = self.op.results
        if not training:
            mean = running_mean
            rstd = self._scratch(size)
            yield assign(rstd, lambda variance: 1 / sqrt(variance + eps), [running_variance])
        # w is the same down a column, so dx needs the very sums that make db and dw.
        plain = bias_grad or self._scratch(size)  # p = sum(g)
        weighted = weight_grad or self._scratch(size)  # q = sum(g n)
        yield assign(plain, same, [grad], "sum", [0])
        inputs = [grad, x, mean, rstd]
        yield assign(weighted, lambda g, x, m, r: g * (x - m) * r, inputs, "sum", [0])
        if x_grad and training:
            yield assign(
                x_grad,
                lambda g, x, m, r, w, p, q: (g - (p + (x - m) * r * q) * (1 / rows)) * r * w,
                [*inputs, weight or 1.0, plain, weighted],
            )
        elif x_grad:
            yield assign(x_grad, lambda g, r, w: g * r * w, [grad, rstd, weight or 1.0])

    def _along(self, x: View, axis: int) -> tuple[View, list[int]]:
        """Returns scratch for reducing x along the axis, and the axis as `assign` takes it."""
        require(x.dtype == torch.float32 and len(x.shape) > 0)
        axis %= len(x.shape)
        return self._scratch(*x.shape[:axis], 1, *x.shape[axis + 1 :]), [axis]

    def _softmax(self, x: View, axis: int, half_to_float: bool) -> Statements:
        top, over = self._along(x, axis)
        total = self._scratch(*top.shape)
        yield from assigns(top, same, [x], "amax", over)
        yield from assigns(self.result, lambda x, top: exp(x - top), [x, top])
        yield from assigns(total, same, [self.result], "sum", over)
        yield from assigns(self.result, lambda e, total: e / total, [self.result, total])

    def _log_softmax(self, x: View, axis: int, half_to_float: bool) -> Statements:
        top, over = self._along(x, axis)
        total = self._scratch(*top.shape)
        yield from assigns(top, same, [x], "amax", over)
        yield from assigns(total, lambda x, top: exp(x - top), [x, top], "sum", over)
        yield from assigns(self.result, lambda x, top, s: x - top - log(s), [x, top, total])

    def _softmax_backward_data(self, grad: View, y: View, axis: int, _: Any) -> Statements:
        total, over = self._along(grad, axis)
        yield from assigns(total, mul, [grad, y], "sum", over)
        yield from assigns(self.result, lambda g, y, s: y * (g - s), [grad, y, total])

    def _log_softmax_backward_data(self, grad: View, y: View, axis: int, _: Any) -> Statements:
        total, over = self._along(grad, axis)
        yield from assigns(total, same, [grad], "sum", over)
        yield from assigns(self.result, lambda g, y, s: g - exp(y) * s, [grad, y, total])

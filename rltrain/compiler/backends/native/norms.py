"""The rules for operators that normalise: layer norm, batch norm and softmax."""

import math
from operator import mul
from typing import Any

import torch

from rltrain.compiler.backends.native.codegen.maths import exp, log, sqrt
from rltrain.compiler.backends.native.formulas import same
from rltrain.compiler.backends.native.statements import Statements, assign, assigns, require
from rltrain.compiler.program import Buffer, Op, View


class Norms:
    """A method has its operator's name and arguments. lower.py adds the other operators."""

    def __init__(self, op: Op, buffers: list[Buffer]) -> None:
        self.op, self.buffers, self.result = op, buffers, op.writes[0]

    def _scratch(self, *shape: int) -> View:
        self.buffers.append(Buffer(4 * math.prod(shape), torch.device("cpu"), None))
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return View(len(self.buffers) - 1, torch.float32, 0, shape, strides)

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
            plain, weighted = self._scratch(x.shape[0], 1), self._scratch(x.shape[0], 1)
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
        (rows, size), (y, mean, rstd) = x.shape, self.op.writes[:3]
        variance, slope = self._scratch(size), self._scratch(size)
        if training:
            yield assign(mean, same, [x], "mean", [0])
            yield assign(variance, lambda x, m: (x - m) * (x - m), [x, mean], "mean", [0])
        else:
            mean, variance, rstd = running_mean, running_variance, self._scratch(size)
        yield assign(rstd, lambda variance: 1 / sqrt(variance + eps), [variance])
        yield assign(slope, mul, [rstd, weight or 1.0])
        if training and running_mean:
            news = (running_mean, mean, 1.0), (running_variance, variance, rows / (rows - 1))
            for old, new, factor in news:
                yield assign(old, lambda a, b, k: a + (b * k - a) * momentum, [old, new, factor])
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
        (rows, size), (x_grad, weight_grad, bias_grad) = x.shape, self.op.results
        if not training:
            mean, rstd = running_mean, self._scratch(size)
            yield assign(rstd, lambda variance: 1 / sqrt(variance + eps), [running_variance])
        plain, weighted = bias_grad or self._scratch(size), weight_grad or self._scratch(size)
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
        """Scratch for a reduction along that axis, and the axis as `assign` wants it."""
        require(x.dtype == torch.float32 and len(x.shape) > 0)
        axis %= len(x.shape)
        return self._scratch(*x.shape[:axis], 1, *x.shape[axis + 1 :]), [axis]

    def _softmax(self, x: View, axis: int, half_to_float: bool) -> Statements:
        (top, over), (total, _) = self._along(x, axis), self._along(x, axis)
        yield from assigns(top, same, [x], "amax", over)
        yield from assigns(self.result, lambda x, top: exp(x - top), [x, top])
        yield from assigns(total, same, [self.result], "sum", over)
        yield from assigns(self.result, lambda e, total: e / total, [self.result, total])

    def _log_softmax(self, x: View, axis: int, half_to_float: bool) -> Statements:
        (top, over), (total, _) = self._along(x, axis), self._along(x, axis)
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

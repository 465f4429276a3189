"""A linear layer whose products are in bf16, for `precision=bf16`."""

from typing import Any

import torch
from torch import Tensor


class Bf16Linear(torch.autograd.Function):
    """A batch's mean row is multiplied in fp32, and only the differences from it in bf16.

    bf16 has 8 significant bits. Rounding whole activations would blur a Q near 1000 by 0.3.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        (mean, differences), rounded = _split(x), weight.bfloat16()
        ctx.save_for_backward(mean, differences, weight, rounded)
        return _mm(differences, rounded.t()).add_(bias.addmv(weight, mean))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        mean_x, x, weight, rounded = ctx.saved_tensors
        (mean_grad, grad), rows = _split(grad), len(grad)
        for_x = for_weight = for_bias = None
        if ctx.needs_input_grad[0]:
            for_x = _mm(grad, rounded).add_(weight.t().mv(mean_grad))
        if ctx.needs_input_grad[1]:  # the cross terms vanish, since the differences sum to zero
            for_weight = _mm(grad.t(), x).addmm_(mean_grad[:, None], mean_x[None], alpha=rows)
            for_bias = mean_grad * rows
        return for_x, for_weight, for_bias


def _split(x: Tensor) -> tuple[Tensor, Tensor]:
    mean = x.mean(dim=0)
    return mean, (x - mean).bfloat16()


def _mm(a: Tensor, b: Tensor) -> Tensor:
    return a.mm(b).float()

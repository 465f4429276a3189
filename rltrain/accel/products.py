"""The three matrix products of a linear layer, and the choice of library for them."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

# Below this width, oneDNN's cost per call outweighs the faster product.
WIDE = 128


class Products:
    """Through torch's BLAS, in the weights' own type."""

    dtype: torch.dtype | None = None

    def output(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return torch.nn.functional.linear(x, weight, bias)

    def relu_output(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        if x.is_cuda and hasattr(torch, "_addmm_activation"):
            return torch._addmm_activation(bias, x, weight.t())
        return self.output(x, weight, bias).relu_()

    def input_grad(self, grad: Tensor, weight: Tensor) -> Tensor:
        if weight.shape[0] == 1:
            return grad * weight
        return grad.mm(weight)

    def add_weight_grad(self, total: Tensor, grad: Tensor, x: Tensor) -> None:
        total.addmm_(grad.t(), x)

    def add_bias_grad(self, total: Tensor, grad: Tensor) -> None:
        total.addmv_(grad.t(), _ones(grad.shape[0], grad.dtype, grad.device))


class OneDnnProducts(Products):
    """fp32 through oneDNN, which uses AVX-512 on AMD where MKL does not."""

    def output(self, x: Tensor, weight: Tensor, bias: Tensor | None, then: str = "none") -> Tensor:
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, then, [], "")

    def relu_output(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return self.output(x, weight, bias, "relu")

    def input_grad(self, grad: Tensor, weight: Tensor) -> Tensor:
        return self.output(grad, weight.t(), None)

    def add_weight_grad(self, total: Tensor, grad: Tensor, x: Tensor) -> None:
        total.add_(self.output(grad.t(), x.t(), None))


class Bf16Products(Products):
    """bf16 operands; the gradients are added to fp32 totals."""

    dtype = torch.bfloat16

    def add_weight_grad(self, total: Tensor, grad: Tensor, x: Tensor) -> None:
        total.add_(grad.t().mm(x))

    def add_bias_grad(self, total: Tensor, grad: Tensor) -> None:
        total.add_(grad.sum(dim=0))


BLAS, ONEDNN, BF16 = Products(), OneDnnProducts(), Bf16Products()


@dataclass(frozen=True)
class Tuning:
    """Which products a layer gets."""

    bf16: bool = False
    onednn: bool = False

    def products(self, width: int, hidden: bool) -> Products:
        if self.bf16 and hidden:
            return BF16
        return ONEDNN if self.onednn and width >= WIDE else BLAS


def cpu_has_bf16() -> bool:
    return _cpu_says("_is_avx512_bf16_supported", "avx512_bf16") and _has_onednn()


def cpu_prefers_onednn() -> bool:
    """Decided by what the CPU is, never by timing, so that a seed stays repeatable."""
    avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return avx512 and "AuthenticAMD" in _cpuinfo() and _has_onednn()


def _has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def _cpu_says(torch_check: str, linux_flag: str) -> bool:
    check = getattr(torch.cpu, torch_check, None)
    return bool(check()) if check else linux_flag in _cpuinfo().split()


@cache
def _cpuinfo() -> str:
    path = Path("/proc/cpuinfo")
    return path.read_text() if path.exists() else ""


@cache
def _ones(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.ones(size, dtype=dtype, device=device)

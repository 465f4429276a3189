"""The three matrix products of a linear layer, and the choice of library for them."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

# Below this width, oneDNN's cost per call outweighs the faster product.
WIDE = 128


class Products:
    """One pass through a layer, by torch's BLAS. `backward` comes before the gradients."""

    def __init__(self, x: Tensor, weight: Tensor) -> None:
        self.x, self.weight = x, weight

    def output(self, bias: Tensor) -> Tensor:
        return functional.linear(self.x, self.weight, bias)

    def relu_output(self, bias: Tensor) -> Tensor:
        if self.x.is_cuda and hasattr(torch, "_addmm_activation"):
            return torch._addmm_activation(bias, self.x, self.weight.t())
        return self.output(bias).relu_()

    def backward(self, grad: Tensor) -> None:
        self.grad = grad

    def input_grad(self) -> Tensor:
        if self.weight.shape[0] == 1:
            return self.grad * self.weight
        return self.grad.mm(self.weight)

    def add_weight_grad(self, total: Tensor) -> None:
        total.addmm_(self.grad.t(), self.x)

    def add_bias_grad(self, total: Tensor) -> None:
        total.addmv_(self.grad.t(), _filled(self.grad, 1.0))


class OneDnnProducts(Products):
    """fp32 through oneDNN, which uses AVX-512 on AMD where MKL does not."""

    def output(self, bias: Tensor) -> Tensor:
        return _onednn(self.x, self.weight, bias)

    def relu_output(self, bias: Tensor) -> Tensor:
        return _onednn(self.x, self.weight, bias, "relu")

    def input_grad(self) -> Tensor:
        return _onednn(self.grad, self.weight.t())

    def add_weight_grad(self, total: Tensor) -> None:
        total.add_(_onednn(self.grad.t(), self.x.t()))


class Bf16Products(Products):
    """A batch's mean row is multiplied in fp32, and only the differences from it in bf16.

    bf16 has 8 significant bits. Rounding whole activations would blur a Q near 1000 by 0.3.
    """

    def __init__(self, x: Tensor, weight: Tensor) -> None:
        self.mean_x, self.x = _split(x)
        self.exact_weight, self.weight = weight, weight.bfloat16()

    def output(self, bias: Tensor) -> Tensor:
        return _mm(self.x, self.weight.t()).add_(bias.addmv(self.exact_weight, self.mean_x))

    def relu_output(self, bias: Tensor) -> Tensor:
        return self.output(bias).relu_()

    def backward(self, grad: Tensor) -> None:
        self.mean_grad, self.grad = _split(grad)

    def input_grad(self) -> Tensor:
        return _mm(self.grad, self.weight).add_(self.exact_weight.t().mv(self.mean_grad))

    def add_weight_grad(self, total: Tensor) -> None:
        # The cross terms vanish, since the differences sum to zero.
        total.add_(_mm(self.grad.t(), self.x))
        total.addmm_(self.mean_grad[:, None], self.mean_x[None], alpha=len(self.x))

    def add_bias_grad(self, total: Tensor) -> None:
        total.add_(self.mean_grad, alpha=len(self.x))


@dataclass(frozen=True)
class Tuning:
    """Which products a layer gets."""

    bf16: bool = False
    onednn: bool = False

    def products(self, width: int, hidden: bool) -> type[Products]:
        if self.bf16 and hidden:
            return Bf16Products
        return OneDnnProducts if self.onednn and width >= WIDE else Products


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None, then: str = "none") -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, then, [], "")


def _split(x: Tensor) -> tuple[Tensor, Tensor]:
    mean = x.t().mv(_filled(x, 1 / len(x)))  # several times faster than x.mean(0)
    return mean, (x - mean).bfloat16()


def _mm(a: Tensor, b: Tensor) -> Tensor:
    return a.mm(b).float()


def _filled(x: Tensor, value: float) -> Tensor:
    """A constant for each row of `x`."""
    return _constant(len(x), value, x.dtype, x.device)


@cache
def _constant(size: int, value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((size,), value, dtype=dtype, device=device)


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

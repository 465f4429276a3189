"""A multilayer perceptron, and the way that it computes during an update."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rltrain.agents.networks.bf16 import Bf16Linear
from rltrain.compiler.cpu import is_flushing_denormals

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu_,
    "elu": functional.elu_,
    "tanh": torch.tanh_,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "leaky_relu": functional.leaky_relu_,
}
_uses_bf16 = ContextVar("uses_bf16", default=False)


class Arithmetic:
    """Like `torch.autocast`: a block in which denormals are zero, and MLPs perhaps use bf16."""

    def __init__(self, bf16: bool) -> None:
        self.bf16 = bf16

    def __enter__(self) -> None:
        self.token = _uses_bf16.set(self.bf16)
        # Adam's moments of dead units decay into denormals, which some CPUs compute slowly.
        # The flag is put back because the user's simulator shares this thread.
        self.was_flushing = is_flushing_denormals()
        torch.set_flush_denormal(True)

    def __exit__(self, *exception: object) -> None:
        torch.set_flush_denormal(self.was_flushing)
        _uses_bf16.reset(self.token)


class MLP(nn.Module):
    """Linear layers of the given sizes. All but the last get the layer norm and activation."""

    def __init__(
        self,
        sizes: Sequence[int],
        activation: str,
        layer_norm: bool = False,
        raw_input: bool = True,
    ) -> None:
        super().__init__()
        self.linears: Any = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(sizes))
        self.norms: Any = nn.ModuleList(nn.LayerNorm(size) for size in sizes[1:-1] if layer_norm)
        self.activation, self.raw_input = activation, raw_input

    def forward(self, x: Tensor) -> Tensor:
        *hidden, output = self.linears
        for i, linear in enumerate(hidden):
            # bf16 is not precise enough for a layer that reads raw input or gives the output.
            is_rounded = _uses_bf16.get() and (i > 0 or not self.raw_input)
            product: Any = Bf16Linear.apply if is_rounded else functional.linear
            x = product(x, linear.weight, linear.bias)
            x = ACTIVATIONS[self.activation](self.norms[i](x) if self.norms else x)
        return functional.linear(x, output.weight, output.bias)


def seen_by_actor(obs: Tensor, size: int) -> Tensor:
    """An actor reads only as many entries as it has inputs. Any others are for the critics."""
    return obs[:, :size] if size < obs.shape[1] else obs

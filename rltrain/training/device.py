"""Chooses the device, the precision and the backend that runs the updates."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from rltrain.compiler import cpu
from rltrain.compiler.backends import cuda
from rltrain.compiler.backends import torch as torch_backend
from rltrain.compiler.capture import Backend
from rltrain.config.algorithms import ALGORITHMS
from rltrain.config.schema import Settings
from rltrain.envs import isolation
from rltrain.support.errors import BadInput

TORCH = Backend("torch", torch_backend.record)
CUDA = Backend("torch", cuda.record)


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    bf16: bool
    torch_threads: int
    backends: list[Backend]  # to be tried in turn. Without one, training is eager

    @property
    def precision(self) -> str:
        """What really runs, once `in_use` has asked for full precision."""
        if self.device.type == "cuda" and not self.bf16 and _is_tf32_forced():
            return "tf32"
        return "bf16" if self.bf16 else "fp32"

    def describe(self) -> dict[str, str]:
        return {"device": str(self.device), "precision": self.precision}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Sets torch's process-wide choices, and puts them back for a calling program."""
        with ExitStack() as stack:
            stack.enter_context(isolation.standard(self.torch_threads))
            if self.device.type == "cuda":
                stack.enter_context(torch.cuda.device(self.device))
                stack.enter_context(_exact_cudnn())
            yield


@contextmanager
def _exact_cudnn() -> Iterator[None]:
    """Left alone, cuDNN rounds to TF32 and sums in no fixed order, so no resume would be exact."""
    cudnn: Any = torch.backends.cudnn
    was_deterministic = cudnn.deterministic
    precisions = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    cudnn.deterministic = True
    _set_cudnn_precisions("ieee", "ieee")
    try:
        yield
    finally:
        cudnn.deterministic = was_deterministic
        _set_cudnn_precisions(*precisions)


def _set_cudnn_precisions(conv: str, rnn: str) -> None:
    """Reading torch's older `allow_tf32` raises unless it agrees with both of these."""
    cudnn: Any = torch.backends.cudnn
    cudnn.allow_tf32 = conv == "tf32"  # first, since it overwrites the other two
    cudnn.conv.fp32_precision = conv
    cudnn.rnn.fp32_precision = rnn


def _is_tf32_forced() -> bool:
    by_the_driver = os.environ.get("NVIDIA_TF32_OVERRIDE") == "1"
    return by_the_driver or torch.backends.cuda.matmul.fp32_precision == "tf32"


def choose(settings: Settings, slot: int = 0) -> Hardware:
    """`slot` numbers the runs that a sweep has going on this machine."""
    device = _device("cpu" if ALGORITHMS[settings.algo.name].unrolls else settings.device, slot)
    on_cpu = device.type == "cpu"
    bf16 = settings.precision == "bf16"  # `auto` means fp32; docs/performance.md says why
    if settings.backend == "native" and not on_cpu:
        raise BadInput(
            f"backend=native is for the CPU, not {device}. Use device=cpu or backend=auto."
        )
    # Convolutions are left to torch in any case, and under the native backend it has one thread.
    compiles = on_cpu and settings.graphs and not ALGORITHMS[settings.algo.name].sees_pictures
    if settings.backend == "native" or (settings.backend == "auto" and compiles):
        # torch gets one thread, since its results depend on their number.
        return Hardware(device, bf16, 1, [_native(settings.threads), TORCH])
    cpu.keep_freed_memory()
    backends = {"cpu": [TORCH], "cuda": [CUDA]}.get(device.type, []) if settings.graphs else []
    return Hardware(device, bf16, settings.threads, backends)


def _native(threads: int) -> Backend:
    @cache
    def compiler() -> Any:
        from rltrain.compiler.backends.native.backend import Native  # late, as LLVM is large

        return Native(min(threads, cpu.usable_cores()))

    return Backend("native", lambda *what: compiler().record(*what), rounds_like_torch=False)


def _device(name: str, slot: int) -> torch.device:
    if name == "mps" and not torch.backends.mps.is_available():
        raise BadInput("device=mps, but torch finds no Apple GPU here. Use device=cpu.")
    if name in ("cpu", "mps"):
        return torch.device(name)
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "auto" and not gpus:
        return torch.device("cpu")
    index = int(name.partition(":")[2] or slot % max(gpus, 1))
    if index >= gpus:
        remedy = f"cuda:0 to cuda:{gpus - 1}" if gpus else "device=cpu, or install torch for CUDA"
        raise BadInput(f"device={name}, but torch finds {gpus} CUDA devices here. Use {remedy}.")
    return torch.device("cuda", index)

"""Chooses a run's device, precision and backend, and refuses a run that will not fit in memory."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch

from rltrain.agents.base import NetworkSpec, agent_class
from rltrain.compiler import cpu
from rltrain.compiler.backends import cuda
from rltrain.compiler.backends.torch import TORCH
from rltrain.compiler.capture import Backend
from rltrain.config.algorithms import ALGORITHMS
from rltrain.config.schema import Settings
from rltrain.envs import isolation
from rltrain.replay.buffer import column_widths, keeps_successor
from rltrain.replay.frames import slot_bytes
from rltrain.support.errors import BadInput
from rltrain.support.memory import refuse_above

CUDA = Backend("torch", cuda.record)

CPU = torch.device("cpu")

# From this width on, device=auto takes a GPU. The number is a guess, which gpu-check can test.
NARROWEST_FOR_GPU = 256
FLOAT_BYTES = 4
COPIES_OF_WEIGHT = 6  # A weight has a gradient, two moments, a target and a saved copy.
COPIES_OF_ACTIVATION = 2  # An activation has a gradient.


@dataclass(frozen=True)
class Hardware:
    """Where and how a run's updates are computed."""

    device: torch.device
    bf16: bool
    torch_threads: int
    backends: list[Backend]  # These are tried in turn. Without any, updates run eagerly.

    @property
    def precision(self) -> str:
        """The precision that really applies, which a GPU's settings may force down to TF32."""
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


class Needs(NamedTuple):
    """The bytes that a run needs. Each key names a part, and its remedy."""

    whole: dict[str, int]
    replay: dict[str, int]


def find_device(
    settings: Settings,
    slot: int,
    is_tied_to_gpu: bool,
    needs: Callable[[], Needs],
    warn: Callable[[str], None],
) -> torch.device:
    """`slot` numbers the runs that a sweep has going on this machine, which share its GPUs."""
    is_auto = settings.device == "auto"
    needs_cpu = ALGORITHMS[settings.algo.name].unrolls or settings.backend == "native"
    if is_auto and (needs_cpu or not (is_tied_to_gpu or _suits_gpu(settings))):
        return CPU
    device = _named(settings.device, slot)
    fault = _gpu_fault(device, needs()) if device.type == "cuda" else None
    if fault and not is_auto:
        raise BadInput(f"{fault} To train without this GPU, use device=cpu.")
    if fault:
        warn(f"Training on the CPU. {fault}")
    return CPU if fault else device


def _suits_gpu(settings: Settings) -> bool:
    """Guesses whether a GPU is faster than one core. The user's own networks may have any size."""
    own_widths = [getattr(settings.algo, key, 0) for key in ("embedding", "critic_width")]
    is_wide = max(*settings.network.hidden, *own_widths) >= NARROWEST_FOR_GPU
    sees_pictures = ALGORITHMS[settings.algo.name].sees_pictures
    return is_wide or sees_pictures or settings.network.has_users_class


def _gpu_fault(device: torch.device, needs: Needs) -> str | None:
    """Returns why the run cannot use this GPU, or None if it can."""
    try:
        ones = torch.ones(8, 8, device=device)
        (ones @ ones).sum().item()
        refuse_above(torch.cuda.mem_get_info(device)[0], needs.whole, str(device))
    except RuntimeError as error:
        return f"{device} fails its first kernel ({str(error).strip().splitlines()[0]})."
    except BadInput as error:
        return str(error)
    return None


def choose(settings: Settings, device: torch.device) -> Hardware:
    """Returns how the run's updates are computed on this device."""
    algorithm = ALGORITHMS[settings.algo.name]
    on_cpu = device.type == "cpu"
    bf16 = settings.precision == "bf16"  # `auto` means fp32, and docs/performance.md says why.
    if settings.backend == "native" and not on_cpu:
        raise BadInput(
            f"backend=native is for the CPU, not {device}. Use device=cpu or backend=auto."
        )
    # The native backend would leave convolutions to torch, which then has only one thread.
    suits_native = on_cpu and settings.graphs and not algorithm.sees_pictures
    if settings.backend == "native" or (settings.backend == "auto" and suits_native):
        # torch gets one thread, since its results depend on their number.
        return Hardware(device, bf16, torch_threads=1, backends=[_native(settings.threads), TORCH])
    cpu.keep_freed_memory()
    backends = []
    if settings.graphs and on_cpu:
        backends = [TORCH]
    elif settings.graphs and device.type == "cuda":
        backends = [CUDA]
    return Hardware(device, bf16, torch_threads=settings.threads, backends=backends)


def _native(threads: int) -> Backend:
    """Returns the native backend, which imports LLVM only when it first compiles."""

    @cache
    def compiler() -> Any:
        from rltrain.compiler.backends.native.backend import Native

        return Native(min(threads, cpu.usable_cores()))

    return Backend("native", lambda *what: compiler().record(*what), rounds_like_torch=False)


def _named(name: str, slot: int) -> torch.device:
    if name == "mps" and not torch.backends.mps.is_available():
        raise BadInput("device=mps, but torch finds no Apple GPU here. Use device=cpu.")
    if name in ("cpu", "mps"):
        return torch.device(name)
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "auto" and not gpus:
        return CPU
    named = name.partition(":")[2]
    index = int(named) if named else slot % max(gpus, 1)
    if index >= gpus:
        remedy = f"cuda:0 to cuda:{gpus - 1}" if gpus else "device=cpu, or install torch for CUDA"
        raise BadInput(f"device={name}, but torch finds {gpus} CUDA devices here. Use {remedy}.")
    return torch.device("cuda", index)


@contextmanager
def _exact_cudnn() -> Iterator[None]:
    """Left alone, cuDNN rounds to TF32 and sums in no fixed order, so no resume would be exact."""
    cudnn: Any = torch.backends.cudnn
    was_deterministic = cudnn.deterministic
    conv_precision = cudnn.conv.fp32_precision
    rnn_precision = cudnn.rnn.fp32_precision
    cudnn.deterministic = True
    _set_cudnn_precisions("ieee", "ieee")
    try:
        yield
    finally:
        cudnn.deterministic = was_deterministic
        _set_cudnn_precisions(conv_precision, rnn_precision)


def _set_cudnn_precisions(conv: str, rnn: str) -> None:
    """Reading torch's older `allow_tf32` raises unless it agrees with both of these."""
    cudnn: Any = torch.backends.cudnn
    cudnn.allow_tf32 = conv == "tf32"  # This comes first, since it overwrites the other two.
    cudnn.conv.fp32_precision = conv
    cudnn.rnn.fp32_precision = rnn


def _is_tf32_forced() -> bool:
    by_the_driver = os.environ.get("NVIDIA_TF32_OVERRIDE") == "1"
    return by_the_driver or torch.backends.cuda.matmul.fp32_precision == "tf32"


def memory_needs(
    spec: NetworkSpec, settings: Settings, capacity: int, logged_rows: int, hint: str
) -> Needs:
    """Estimates a run's memory before anything is allocated. Each remedy ends with `hint`."""
    hparams = settings.hparams
    widths = column_widths(
        spec.obs_size, spec.action_size, keeps_successor(settings), settings.env.keep_info
    )
    # All these sizes count floats.
    transition = sum(widths)
    stored = transition
    if spec.picture:
        stored = slot_bytes(spec.picture, spec.action_size) // FLOAT_BYTES
    weights, activations = agent_class(spec.algo.name).footprint(spec)
    batch = hparams.batch_size * (transition + COPIES_OF_ACTIVATION * activations)
    for_replay = (
        f"the replay buffer ({capacity:,} transitions of {spec.obs_size:,} observed numbers). "
        "Lower hparams.buffer_size, or shrink the observation"
    )
    for_log = (
        f"the log ({logged_rows:,} rows of {spec.obs_size:,} observed numbers). Use a part "
        "of it, or a shorter env.history"
    )
    for_networks = (
        "the networks. Lower network.hidden or the sizes under algo, or shrink the observation"
    )
    floats = {
        for_replay: capacity * stored,
        for_log: logged_rows * transition,
        for_networks: COPIES_OF_WEIGHT * weights,
        "a batch. Lower hparams.batch_size, or the networks' sizes": batch,
    }
    needs = {f"{part}. {hint}".strip(): FLOAT_BYTES * count for part, count in floats.items()}
    return Needs(whole=needs, replay={f"{for_replay}.": FLOAT_BYTES * floats[for_replay]})

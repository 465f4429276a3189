"""Chooses the device and precision, and checks that the run fits in memory."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import psutil
import torch

from rltrain.accel.memory import keep_freed_memory
from rltrain.accel.products import Tuning, cpu_prefers_onednn
from rltrain.errors import BadInput
from rltrain.replay.buffer import row_size
from rltrain.settings import Settings


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    tuning: Tuning
    threads: int

    @property
    def precision(self) -> str:
        return "bf16" if self.tuning.bf16 else "fp32"

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Sets torch's process-wide choices, and puts them back for a calling program."""
        keep_freed_memory()
        threads = torch.get_num_threads()
        torch.set_num_threads(self.threads)
        try:
            with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
                yield
        finally:
            torch.set_num_threads(threads)


def choose(settings: Settings, slot: int = 0) -> Hardware:
    """`slot` numbers the runs that a sweep has going on this machine."""
    device = _device(settings.device, slot)
    # `auto` means fp32, since bf16 scored lower on Hopper; see docs/performance.md.
    tuning = Tuning(settings.precision == "bf16", device.type == "cpu" and cpu_prefers_onednn())
    return Hardware(device, tuning, settings.threads)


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


def check_memory(settings: Settings, obs_size: int, action_size: int, device: torch.device) -> None:
    row = row_size(obs_size, action_size)
    hidden, batch = settings.network.hidden, settings.hparams.batch_size
    networks, inputs = settings.algo.critics + 1, obs_size + action_size
    if settings.algo.name == "td7":
        networks, inputs = networks + 2, inputs + 2 * settings.algo.embedding + hidden[0]
    weights = networks * sum(a * b for a, b in pairwise([inputs, *hidden, action_size]))
    needs = {
        f"the replay buffer ({settings.capacity:,} transitions of {obs_size:,} observed numbers). "
        "Lower hparams.buffer_size, or shrink the observation": settings.capacity * row,
        # Each weight has a gradient, two moments, a target and a saved copy.
        "the networks. Lower network.hidden, or shrink the observation": 6 * weights,
        "a batch. Lower hparams.batch_size": batch * (row + 2 * networks * (inputs + sum(hidden))),
    }
    needed = 4 * sum(needs.values())
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else _free_host_memory()
    if needed > free:
        raise BadInput(
            f"This run needs {needed / 2**30:,.1f} GiB of memory, and {device} has "
            f"{free / 2**30:,.1f} GiB free. Most is for {max(needs, key=needs.__getitem__)}."
        )


def _free_host_memory() -> int:
    """Within the limit of this process's container or cluster job, if it has one."""
    free = psutil.virtual_memory().available
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            group = Path(line.split(":", 2)[2].lstrip("/"))
            for level in (group, *group.parents):
                for file in (f"{level}/memory.max", f"memory/{level}/memory.limit_in_bytes"):
                    with suppress(OSError, ValueError):
                        free = min(free, int(Path("/sys/fs/cgroup", file).read_text()))
    return free

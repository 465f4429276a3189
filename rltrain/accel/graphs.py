"""Records a function of fixed shapes once, checks the recording, and replays it."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from rltrain.accel.cuda_graph import cuda_graph
from rltrain.accel.recording import Recording

Replay = Callable[[], None]


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class CaptureFailed(Exception):
    """The function cannot be captured, or its replay differs from running it."""


def capture(
    function: Replay, owner: Stateful, generators: Sequence[torch.Generator], opaque: bool = False
) -> Replay:
    """`function` may change only `owner`'s state, which capturing leaves as it was.

    An `opaque` function may use operators that write where they do not say, so it keeps its order.
    """
    start = copy.deepcopy(owner.state_dict())
    try:
        function()
        expected = copy.deepcopy(owner.state_dict())
        replay = _record(function, generators[0].device, generators, opaque)
        owner.load_state_dict(start)
        replay()
        if not _close(owner.state_dict(), expected):
            raise CaptureFailed("a replayed update differs from the eager one")
    finally:
        owner.load_state_dict(start)
    return replay


class Inference:
    """A network from host array to host array. On a GPU, both transfers are in the graph."""

    @torch.no_grad()
    def __init__(self, network: Callable[[Tensor], Tensor], example: Tensor) -> None:
        expected = network(example).cpu()
        source, sink = example.cpu(), torch.empty_like(expected)
        self.stream = torch.cuda.current_stream() if example.is_cuda else None
        if self.stream:
            source, sink = source.pin_memory(), sink.pin_memory()
        self.inputs, self.outputs = source.numpy(), sink.numpy()

        def run() -> None:
            sink.copy_(network(source.to(example.device, non_blocking=True)), non_blocking=True)

        self.replay = _record(run, example.device, [], opaque=True)
        sink.zero_()
        if not _close(torch.from_numpy(self(self.inputs)), expected):
            raise CaptureFailed("a replayed action differs from the eager one")

    def __call__(self, x: np.ndarray) -> np.ndarray:
        self.inputs[...] = x
        self.replay()
        if self.stream:
            self.stream.synchronize()
        return self.outputs.copy()


def _record(
    function: Replay, device: torch.device, generators: Sequence[torch.Generator], opaque: bool
) -> Replay:
    try:
        if device.type == "cuda":
            return cuda_graph(function, generators, in_branches=not opaque)
        return _cpu_graph(function)
    except (RuntimeError, AttributeError, ImportError, TypeError) as error:
        # The last three would come from a torch whose private parts have moved.
        raise CaptureFailed(str(error).partition("\n")[0]) from error


def _cpu_graph(function: Replay) -> Replay:
    with Recording() as recording:
        function()
    with torch.inference_mode():
        steps = recording.steps(reuse_memory=True)

    @torch.inference_mode()
    def replay() -> None:
        for step in steps:
            step()

    return replay


def _close(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor):
        return torch.allclose(a, b, rtol=1e-4, atol=1e-6, equal_nan=True)
    if isinstance(a, Mapping):
        return all(_close(a[key], b[key]) for key in a)
    if isinstance(a, tuple | list):
        return all(_close(x, y) for x, y in zip(a, b, strict=True))
    return bool(a == b)

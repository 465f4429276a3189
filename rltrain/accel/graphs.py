"""Replays a function of fixed shapes as a CUDA graph."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

Result = TypeVar("Result")


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class CaptureFailed(Exception):
    """The function cannot be captured, or its replay differs from running it."""


def capture(
    function: Callable[[], Result], owner: Stateful, generators: Sequence[torch.Generator]
) -> Callable[[], Result]:
    """A checked replay of `function`, which may change only `owner`'s state and leaves it as is.

    Each replay overwrites and returns the same result tensors.
    """
    start = copy.deepcopy(owner.state_dict())
    try:
        expected = copy.deepcopy((function(), owner.state_dict()))
        graph, result = _record(function, generators)
        owner.load_state_dict(start)
        graph.replay()
        if not _close((result, owner.state_dict()), expected):
            raise CaptureFailed("a replayed update differs from the eager one")
    finally:
        owner.load_state_dict(start)

    def replay() -> Result:
        graph.replay()
        return result

    return replay


class Inference:
    """A network from host array to host array, with both transfers inside one graph."""

    @torch.no_grad()
    def __init__(self, network: Callable[[Tensor], Tensor], example: Tensor) -> None:
        expected = network(example).cpu()
        source, sink = example.cpu().pin_memory(), torch.empty_like(expected).pin_memory()
        self.on_device = example  # kept here because the graph does not own it
        self.inputs, self.outputs = source.numpy(), sink.numpy()
        self.stream = torch.cuda.current_stream()

        def run() -> None:
            sink.copy_(network(example.copy_(source, non_blocking=True)), non_blocking=True)

        self.graph, _ = _record(run, [])
        sink.zero_()
        if not _close(torch.from_numpy(self(self.inputs)), expected):
            raise CaptureFailed("a replayed action differs from the eager one")

    def __call__(self, x: np.ndarray) -> np.ndarray:
        self.inputs[...] = x
        self.graph.replay()
        self.stream.synchronize()
        return self.outputs.copy()


def _record(
    function: Callable[[], Result], generators: Sequence[torch.Generator]
) -> tuple[torch.cuda.CUDAGraph, Result]:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream):
            function()  # libraries set up their workspaces on first use of a stream
            # A host read is found here, where it is harmless; a capture that fails
            # half-way leaves torch's generators unusable.
            torch.cuda.set_sync_debug_mode("error")
            try:
                function()
            finally:
                torch.cuda.set_sync_debug_mode("default")
            for generator in generators:
                graph.register_generator_state(generator)
            with torch.cuda.graph(graph, stream=stream):
                result = function()
    except RuntimeError as error:
        raise CaptureFailed(str(error).splitlines()[0]) from error
    finally:
        torch.cuda.current_stream().wait_stream(stream)
    return graph, result


def _close(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor):
        return torch.allclose(a, b, rtol=1e-4, atol=1e-6, equal_nan=True)
    if isinstance(a, Mapping):
        return all(_close(a[key], b[key]) for key in a)
    if isinstance(a, tuple | list):
        return all(_close(x, y) for x, y in zip(a, b, strict=True))
    return bool(a == b)

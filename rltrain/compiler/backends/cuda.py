"""Captures a CUDA graph in which operators that do not depend on each other run side by side.

An update is a hundred tiny kernels. One after another, they leave most of a GPU idle.
"""

import gc
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch

from rltrain.compiler.backends.torch import Call, bind
from rltrain.compiler.program import Function, assign_lanes
from rltrain.compiler.trace import trace

# Each lane is a CUDA stream. More lanes let more branches of an update overlap, such as its
# critics, their targets and their weights' gradients, but add waits between streams.
LANES = 8


@dataclass
class _CompiledGraph:
    graph: torch.cuda.CUDAGraph
    calls: Sequence[Call]  # they own the scratch memory, of which the graph has only addresses

    def __call__(self) -> None:
        self.graph.replay()


def record(function: Function, generators: Sequence[torch.Generator], opaque: bool) -> Function:
    """Returns the function as a CUDA graph. An opaque function is captured on a single stream.

    The caller must keep alive the tensors that an opaque function uses. The result does not keep
    `function`, which may be a method of the result's owner: that cycle would leave the graph to
    the garbage collector.
    """
    main, *lanes = _streams(torch.cuda.current_device())
    calls: Sequence[Call] = ()
    if not opaque:
        program = trace(function)
        calls = bind(program)
        function = partial(_run, calls, assign_lanes(program, len(lanes)), lanes)

    graph = torch.cuda.CUDAGraph()
    main.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(main):
            function()  # libraries set up their workspaces on first use of a stream
            _refuse_host_reads(function)
            if hasattr(graph, "register_generator_state"):  # torch 2.14 deprecates it
                with warnings.catch_warnings(action="ignore"):
                    for generator in generators:
                        graph.register_generator_state(generator)
            # By default, a CUDA call in any other thread, such as a simulator's, ends a capture.
            capture = torch.cuda.graph(graph, stream=main, capture_error_mode="thread_local")
            with _no_collection(), capture:
                function()
    finally:
        torch.cuda.current_stream().wait_stream(main)
    return _CompiledGraph(graph, calls)


@contextmanager
def _no_collection() -> Iterator[None]:
    """Pauses the garbage collector, since freeing an earlier graph would ruin a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@torch.inference_mode()
def _run(
    calls: Sequence[Call], plan: Sequence[tuple[int, list[int]]], lanes: list[torch.cuda.Stream]
) -> None:
    """Launches each call on its lane's stream, after the calls that it waits for."""
    main = torch.cuda.current_stream()
    done: list[Any] = []  # an event for each call
    for lane in lanes:
        lane.wait_stream(main)
    for call, (index, waits) in zip(calls, plan, strict=True):
        for earlier in waits:
            lanes[index].wait_event(done[earlier])
        with torch.cuda.stream(lanes[index]):
            call()
        done.append(lanes[index].record_event())
    for lane in lanes:
        main.wait_stream(lane)


def _refuse_host_reads(function: Function) -> None:
    """Raises if the function reads a tensor on the host.

    Such a read would also stop the capture, but half-way, which leaves torch's generators unusable.
    torch's check applies to every thread, so it only warns, and only this thread's warnings count.
    """
    caught = []
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = lambda text, *_, **__: caught.append((threading.get_ident(), text))
        torch.cuda.set_sync_debug_mode("warn")
        try:
            function()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    for thread, text in caught:
        if thread == threading.get_ident() and "called a synchronizing" in str(text):
            raise RuntimeError(str(text))


@cache
def _streams(device: int) -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream(device) for _ in range(1 + LANES)]

"""Captures a CUDA graph in which operators that do not depend on each other run side by side.

An update is a hundred tiny kernels. One after another, they leave most of a GPU idle.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch

from rltrain.accel.recording import Recording, Step

LANES = 8


def cuda_graph(
    function: Callable[[], None], generators: Sequence[torch.Generator], in_branches: bool
) -> Callable[[], None]:
    main, *lanes = _streams(torch.cuda.current_device())
    if in_branches:
        with Recording() as recording:
            function()
        plan = assign_lanes(recording.dependencies(), len(lanes))
        with torch.inference_mode():
            function = partial(_run, recording.steps(reuse_memory=False), plan, lanes)

    graph = torch.cuda.CUDAGraph()
    graph.memory = function  # type: ignore[attr-defined]  # it owns the tensors that the graph uses
    main.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(main):
            function()  # libraries set up their workspaces on first use of a stream
            _refuse_host_reads(function)
            for generator in generators:
                graph.register_generator_state(generator)
            with torch.cuda.graph(graph, stream=main):
                function()
    finally:
        torch.cuda.current_stream().wait_stream(main)
    return graph.replay


def assign_lanes(dependencies: Sequence[set[int]], count: int) -> list[tuple[int, list[int]]]:
    """For each step, its lane and the steps in other lanes that it waits for."""
    plan: list[tuple[int, list[int]]] = []
    tails = [-1] * count
    after: dict[int, set[int]] = {-1: set()}  # each step, with all that is sure to precede it
    for step, needs in enumerate(dependencies):
        known = set().union(*(after[need] for need in needs))
        # Behind a step that it must follow anyway, else in the lane that has been idle longest.
        lane = tails.index(max(known.intersection(tails), default=min(tails)))
        after[step], waits = after[tails[lane]] | {step}, []
        for need in sorted(needs, reverse=True):
            if need not in after[step]:
                waits.append(need)
                after[step] |= after[need]
        tails[lane] = step
        plan.append((lane, waits))
    return plan


@torch.inference_mode()
def _run(
    steps: Sequence[Step], plan: Sequence[tuple[int, list[int]]], lanes: list[torch.cuda.Stream]
) -> None:
    main = torch.cuda.current_stream()
    done: list[Any] = []  # an event for each step
    for lane in lanes:
        lane.wait_stream(main)
    for step, (index, waits) in zip(steps, plan, strict=True):
        for earlier in waits:
            lanes[index].wait_event(done[earlier])
        with torch.cuda.stream(lanes[index]):
            step()
        done.append(lanes[index].record_event())
    for lane in lanes:
        main.wait_stream(lane)


def _refuse_host_reads(function: Callable[[], None]) -> None:
    """Here they are harmless. A capture that fails half-way leaves torch's generators unusable."""
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        function()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@cache
def _streams(device: int) -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream(device) for _ in range(1 + LANES)]

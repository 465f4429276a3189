"""The native backend: from a function to calls of machine code."""

import math
from collections.abc import Callable, Sequence
from itertools import groupby

import torch

from rltrain.compiler.backends import torch as torch_backend
from rltrain.compiler.backends.native.codegen.arrays import KernelFunction
from rltrain.compiler.backends.native.codegen.lookups import write_lookup
from rltrain.compiler.backends.native.codegen.loops import write_loop
from rltrain.compiler.backends.native.codegen.products import write_product
from rltrain.compiler.backends.native.cpus import Cpu, this_cpu
from rltrain.compiler.backends.native.fuse import Kernel, fuse
from rltrain.compiler.backends.native.jit import compiler
from rltrain.compiler.backends.native.lower import lower
from rltrain.compiler.backends.native.runner import Stretch, Task, Threads
from rltrain.compiler.backends.native.scratch import Scratch
from rltrain.compiler.backends.native.simplify import simplify
from rltrain.compiler.backends.native.statements import Lookup, Product
from rltrain.compiler.program import Buffer, Function, Op, Program, View
from rltrain.compiler.trace import trace


class Native:
    def __init__(self, threads: int, cpu: Cpu | None = None) -> None:
        self.cpu = cpu or this_cpu()
        self.compiler = compiler(self.cpu)
        self.threads, self.scratch = Threads(threads, self.compiler), Scratch()

    def record(
        self, function: Function, generators: Sequence[torch.Generator] = (), opaque: bool = False
    ) -> Function:
        kernels, buffers = plan(trace(function), self.scratch)
        calls: list[Callable[[], object]] = []
        for for_torch, group in groupby(kernels, lambda kernel: isinstance(kernel.head, Op)):
            if for_torch:
                ops = [kernel.head for kernel in group if isinstance(kernel.head, Op)]
                calls.append(torch_backend.on_first_call(Program(ops, buffers)))
            else:
                calls.append(self._compile(list(group), buffers))

        def run() -> None:
            for call in calls:
                call()

        return run

    def _compile(self, kernels: list[Kernel], buffers: list[Buffer]) -> Stretch:
        functions = [write(kernel, self.cpu) for kernel in kernels]
        tasks = [
            Task(
                code,
                [address(view, buffers) for view in f.views],
                f.units,
                f.pieces,
                _cost(k),
                f.workspace_size,
            )
            for k, f, code in zip(
                kernels, functions, self.compiler.addresses(functions), strict=True
            )
        ]
        return Stretch(tasks, self.threads, memory=buffers)


def plan(program: Program, pool: Scratch) -> tuple[list[Kernel], list[Buffer]]:
    """The kernels, and the memory that they work on."""
    statements, buffers = lower(program)
    scratch = {number for number, buffer in enumerate(buffers) if buffer.storage is None}
    kernels = fuse(simplify(statements, scratch), scratch)
    return kernels, pool.place(kernels, buffers)


def write(kernel: Kernel, cpu: Cpu) -> KernelFunction:
    function = KernelFunction()
    if isinstance(kernel.head, Product):
        write_product(function, kernel, kernel.head, cpu)
    elif isinstance(kernel.head, Lookup):
        write_lookup(function, kernel.head, cpu)
    else:
        write_loop(function, kernel, cpu)
    return function


def address(view: View, buffers: list[Buffer]) -> int:
    storage = buffers[view.buffer].storage
    assert storage is not None and view.span.stop <= storage.nbytes()
    return storage.data_ptr() + view.span.start


def _cost(kernel: Kernel) -> int:
    cost = sum(math.prod(statement.shape) for sweep in kernel.sweeps for statement in sweep)
    if isinstance(kernel.head, Product):  # a multiplication in a tile is about 8 times as cheap
        cost += math.prod(kernel.head.target.shape) * kernel.head.a.shape[1] // 8
    return cost

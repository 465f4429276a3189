"""The native backend: compiles a function to kernels of machine code, and calls them in order.

Consecutive kernels form a stretch, which takes one call from Python. Operators that were left to
torch run between the stretches. Helper threads share a large stretch, and sleep between calls.
"""

import ctypes
import math
import threading
import weakref
from collections.abc import Sequence
from itertools import groupby
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
import torch

from rltrain.compiler.backends import torch as torch_backend
from rltrain.compiler.backends.native.codegen import driver
from rltrain.compiler.backends.native.codegen.arrays import KernelFunction
from rltrain.compiler.backends.native.codegen.loops import write_lookup, write_loop
from rltrain.compiler.backends.native.codegen.products import write_product
from rltrain.compiler.backends.native.cpus import Cpu, this_cpu
from rltrain.compiler.backends.native.fuse import Kernel, fuse
from rltrain.compiler.backends.native.jit import Compiler, compiler
from rltrain.compiler.backends.native.lower import lower
from rltrain.compiler.backends.native.scratch import Scratch
from rltrain.compiler.backends.native.simplify import simplify
from rltrain.compiler.backends.native.statements import Lookup, Product
from rltrain.compiler.capture import is_flushing_denormals
from rltrain.compiler.program import Buffer, Function, Op, Program, View
from rltrain.compiler.trace import trace

# Costs count operations on single elements. Below the two that follow, waking a helper and moving
# the data between cores takes longer than the helper saves.
SMALLEST_SHARED = 5_000_000  # the cost of a stretch that is worth several threads
SMALLEST_PART = 2_000  # the cost of one thread's part of a kernel
PRODUCT_SPEEDUP = 8  # about this many multiplications in a product's tile cost one operation
DRIVER = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)  # the signature of `driver.driver`


class Native:
    """Compiles the functions of one run, which share their threads and their scratch memory."""

    def __init__(self, threads: int, cpu: Cpu | None = None) -> None:
        self.cpu = cpu or this_cpu()
        self.compiler = compiler(self.cpu)
        self.threads = Threads(threads, self.compiler)
        self.scratch = Scratch()

    def record(
        self, function: Function, generators: Sequence[torch.Generator] = (), opaque: bool = False
    ) -> Function:
        """Returns a compiled function with the same effects."""
        kernels, buffers = plan(trace(function), self.scratch)
        parts: list[Program | Stretch] = []
        for for_torch, group in groupby(kernels, lambda kernel: isinstance(kernel.head, Op)):
            if for_torch:
                ops = [kernel.head for kernel in group if isinstance(kernel.head, Op)]
                parts.append(Program(ops, buffers))
            else:
                parts.append(self._compile(list(group), buffers))
        calls: list[Function] = []

        def run() -> None:
            for call in calls:
                call()
            if not calls:  # Binding runs torch's operators, so it waits until the inputs are ready.
                calls.extend([call for part in parts for call in _run_and_bind(part)])

        return run

    def _compile(self, kernels: list[Kernel], buffers: list[Buffer]) -> "Stretch":
        functions = [write(kernel, self.cpu) for kernel in kernels]
        codes = self.compiler.addresses(functions)
        tasks = [
            Task(
                code=code,
                addresses=[_address(view, buffers) for view in function.views],
                units=function.units,
                pieces=function.pieces,
                cost=_cost(kernel),
                workspace_size=function.workspace_size,
            )
            for kernel, function, code in zip(kernels, functions, codes, strict=True)
        ]
        return Stretch(tasks, self.threads, memory=buffers)


def _run_and_bind(part: "Program | Stretch") -> list[Function]:
    if isinstance(part, Program):
        return torch_backend.run_and_bind(part)
    part()
    return [part]


def plan(program: Program, pool: Scratch) -> tuple[list[Kernel], list[Buffer]]:
    """Returns the program's kernels, and the memory that they work on."""
    statements, buffers = lower(program)
    scratch = {number for number, buffer in enumerate(buffers) if buffer.storage is None}
    kernels = fuse(simplify(statements, scratch), scratch)
    return kernels, pool.place(kernels, buffers)


def write(kernel: Kernel, cpu: Cpu) -> KernelFunction:
    """Returns the kernel as an LLVM function for this kind of CPU."""
    function = KernelFunction()
    if isinstance(kernel.head, Product):
        write_product(function, kernel, kernel.head, cpu)
    elif isinstance(kernel.head, Lookup):
        write_lookup(function, kernel.head, cpu)
    else:
        write_loop(function, kernel, cpu)
    return function


def _address(view: View, buffers: list[Buffer]) -> int:
    storage = buffers[view.buffer].storage
    assert storage is not None and view.span.stop <= storage.nbytes()
    return storage.data_ptr() + view.span.start


def _cost(kernel: Kernel) -> int:
    """Estimates the kernel's work, in operations on single elements."""
    cost = sum(math.prod(statement.shape) for sweep in kernel.sweeps for statement in sweep)
    if isinstance(kernel.head, Product):
        multiplications = math.prod(kernel.head.target.shape) * kernel.head.a.shape[1]
        cost += multiplications // PRODUCT_SPEEDUP
    return cost


class Task(NamedTuple):
    """A compiled kernel with its data."""

    code: int  # the address of its machine code
    addresses: list[int]  # the addresses of its arrays
    units: int  # the blocks of rows that threads divide between them
    pieces: int  # the steps in which a thread does its part
    cost: int
    workspace_size: int  # the floats that each thread needs for itself


class Threads:
    """The calling thread and its helpers. The helpers end when this object is freed."""

    def __init__(self, count: int, compiler: Compiler) -> None:
        self.count = count
        self.drive = DRIVER(*compiler.addresses([driver.driver(count)]))
        self.sched_yield = 0  # the address of the C function, which a lone thread never calls
        if count > 1:
            sched_yield = ctypes.CDLL(None).sched_yield
            self.sched_yield = ctypes.cast(sched_yield, ctypes.c_void_p).value or 0
        self.queues: list[SimpleQueue[Any]] = [SimpleQueue() for _ in range(count - 1)]
        for queue in self.queues:
            threading.Thread(target=_help, args=(queue,), daemon=True).start()
            weakref.finalize(self, queue.put, None)


def _help(queue: SimpleQueue[Any]) -> None:
    """Works on each stretch that arrives in the queue, until None arrives."""
    while order := queue.get():
        stretch, call, thread, flush = order
        torch.set_flush_denormal(flush)  # as in the calling thread, or the bits would differ
        stretch.work(call, thread)
        del order, stretch  # or they would keep this thread's owner alive


class Stretch:
    """Consecutive kernels with no torch operator between them. One call runs them all."""

    def __init__(self, tasks: Sequence[Task], threads: Threads, memory: object) -> None:
        """`memory` is whatever the tasks' addresses point into, which must outlive them."""
        self.threads = threads
        self.memory = memory
        self.calls = 0
        self.fault = ctypes.c_bool(False)  # a kernel sets this on a bad index or divisor
        fault_address = ctypes.addressof(self.fault)
        self.tables = [np.array([fault_address, *task.addresses], np.int64) for task in tasks]

        count = threads.count if sum(task.cost for task in tasks) >= SMALLEST_SHARED else 1
        self.plan = torch.zeros(len(tasks), driver.row_size(threads.count), dtype=torch.int64)
        for row, task, table in zip(self.plan.numpy(), tasks, self.tables, strict=True):
            row[driver.CODE] = task.code
            row[driver.TABLE] = table.ctypes.data
            row[driver.UNITS] = task.units
            row[driver.PIECES] = task.pieces
            row[driver.PARTS] = max(min(count, task.units, task.cost // SMALLEST_PART), 1)
        self.plan_address = self.plan.data_ptr()
        self.length = len(tasks)

        busy = int(self.plan[:, driver.PARTS].max())  # the threads that any kernel uses
        self.helpers = list(enumerate(threads.queues[: busy - 1], start=1))
        size = max(task.workspace_size for task in tasks)
        self.workspaces = [torch.zeros(size, dtype=torch.float32) for _ in range(busy)]
        self.workspace_addresses = [workspace.data_ptr() for workspace in self.workspaces]

    def __call__(self) -> None:
        self.calls += 1
        try:
            for thread, queue in self.helpers:
                queue.put((self, self.calls, thread, is_flushing_denormals()))
        finally:  # even on an interrupt, since the next call counts on this one being complete
            self.work(self.calls, 0)
        if self.fault:
            self.fault.value = False
            raise IndexError("an index is out of range, or a whole number was divided by zero")

    def work(self, call: int, thread: int) -> None:
        """Does this thread's share of the numbered call, and returns once every kernel is done."""
        threads = self.threads
        workspace = self.workspace_addresses[thread]
        threads.drive(self.plan_address, self.length, call, thread, workspace, threads.sched_yield)

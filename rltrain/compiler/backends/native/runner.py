"""Calls compiled kernels, with helper threads that sleep between calls."""

import ctypes
import threading
import weakref
from collections.abc import Sequence
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
import torch

from rltrain.compiler.backends.native.codegen import driver
from rltrain.compiler.backends.native.jit import Compiler
from rltrain.compiler.cpu import is_flushing_denormals

# Below these costs, moving the data between cores takes longer than a helper saves.
SMALLEST_SHARED, SMALLEST_PART = 5_000_000, 2_000
DRIVER = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)


class Task(NamedTuple):
    """A compiled kernel with its data."""

    code: int
    addresses: list[int]
    units: int
    pieces: int
    cost: int  # roughly, in operations on elements
    workspace_size: int


class Threads:
    """The calling thread and its helpers. These end when nothing refers to them any more."""

    def __init__(self, count: int, compiler: Compiler) -> None:
        self.count = count
        self.drive = DRIVER(*compiler.addresses([driver.driver(count)]))
        self.sched_yield = 0
        self.queues: list[SimpleQueue[Any]] = [SimpleQueue() for _ in range(count - 1)]
        for queue in self.queues:
            self.sched_yield = (
                ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value or 0
            )
            threading.Thread(target=_help, args=(queue,), daemon=True).start()
            weakref.finalize(self, queue.put, None)


def _help(queue: SimpleQueue[Any]) -> None:
    while order := queue.get():
        stretch, call, thread, flush = order
        torch.set_flush_denormal(flush)  # as in the calling thread, or the bits would differ
        stretch.work(call, thread)
        del order, stretch  # or they would keep this thread's owner alive


class Stretch:
    """Kernels with no torch operator between them. They take one call into machine code."""

    def __init__(self, tasks: Sequence[Task], threads: Threads, memory: object) -> None:
        """`memory` is whatever the tasks' addresses point into, which must outlive them."""
        self.threads, self.memory, self.calls = threads, memory, 0
        self.fault = ctypes.c_bool(False)
        self.tables = [
            np.array([ctypes.addressof(self.fault), *t.addresses], np.int64) for t in tasks
        ]
        self.plan = torch.zeros(len(tasks), driver.row_size(threads.count), dtype=torch.int64)
        count = threads.count if sum(task.cost for task in tasks) >= SMALLEST_SHARED else 1
        for row, task, table in zip(self.plan.numpy(), tasks, self.tables, strict=True):
            row[[driver.CODE, driver.TABLE, driver.UNITS]] = (
                task.code,
                table.ctypes.data,
                task.units,
            )
            row[driver.PIECES] = task.pieces
            row[driver.PARTS] = max(min(count, task.units, task.cost // SMALLEST_PART), 1)
        busy = int(self.plan[:, driver.PARTS].max())
        self.helpers = list(enumerate(threads.queues[: busy - 1], start=1))
        size = max(task.workspace_size for task in tasks)
        self.workspaces = [torch.zeros(size, dtype=torch.float32) for _ in range(busy)]
        self.addresses = [workspace.data_ptr() for workspace in self.workspaces]
        self.whole_plan = (self.plan.data_ptr(), len(tasks))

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
        threads = self.threads
        threads.drive(*self.whole_plan, call, thread, self.addresses[thread], threads.sched_yield)

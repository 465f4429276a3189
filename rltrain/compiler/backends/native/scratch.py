"""Gives intermediate results memory, reusing the most recently freed so that it is still cached."""

from collections import Counter, defaultdict

import torch

from rltrain.compiler.backends.native.fuse import Kernel
from rltrain.compiler.program import Buffer

PAGE = 4096  # bytes
# Large blocks all start on a page. A CPU takes equal offsets within pages for equal addresses, and
# waits ("4K aliasing"), so each slot starts this many bytes later than the one before. An odd
# number of 64-byte cache lines visits all 64 lines of a page before it repeats.
SKEW = 5 * 64


class Scratch:
    """A pool of memory. One serves all of a run's programs, since they never run at once."""

    def __init__(self) -> None:
        self.slots: dict[tuple[int, int], torch.UntypedStorage] = {}  # by size and number

    def place(self, kernels: list[Kernel], buffers: list[Buffer]) -> list[Buffer]:
        """Returns the buffers, with a storage for each scratch buffer that a kernel touches."""
        used = []  # each kernel's scratch buffers
        for kernel in kernels:
            touched = {view.buffer for view in kernel.loads() + kernel.stores()}
            used.append(sorted(number for number in touched if buffers[number].storage is None))
        last_use = {number: i for i, numbers in enumerate(used) for number in numbers}
        free: dict[int, list[torch.UntypedStorage | None]] = defaultdict(list)  # by size
        taken: Counter[int] = Counter()  # how many slots of each size this program has
        placed = list(buffers)
        for i, numbers in enumerate(used):
            for number in numbers:
                size, _, storage = placed[number]
                if storage is None:
                    if not free[size]:
                        free[size].append(self._slot(size, taken[size]))
                        taken[size] += 1
                    placed[number] = placed[number]._replace(storage=free[size].pop())
            for number in numbers:
                if last_use[number] == i:
                    free[placed[number].size].append(placed[number].storage)
        return placed

    def _slot(self, size: int, number: int) -> torch.UntypedStorage:
        """Returns the pool's block of this size and number, which is made on first use."""
        if (size, number) not in self.slots:
            skew = len(self.slots) * SKEW % PAGE
            memory = torch.zeros(skew + size, dtype=torch.uint8).untyped_storage()
            self.slots[size, number] = memory[skew : skew + size]
        return self.slots[size, number]

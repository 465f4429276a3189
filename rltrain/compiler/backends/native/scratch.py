"""Gives intermediate results memory, reusing the most recently freed so that it is still cached."""

from collections import Counter, defaultdict

import torch

from rltrain.compiler.backends.native.fuse import Kernel
from rltrain.compiler.program import Buffer

LINE = 64  # bytes in a cache line


class Scratch:
    """One pool serves all of a run's programs, since only one of them runs at a time."""

    def __init__(self) -> None:
        self.slots: dict[tuple[int, int], torch.UntypedStorage] = {}  # by size and number

    def place(self, kernels: list[Kernel], buffers: list[Buffer]) -> list[Buffer]:
        """The buffers, with a storage for each that a kernel touches."""
        used = [
            sorted({v.buffer for v in k.loads() + k.stores() if buffers[v.buffer].storage is None})
            for k in kernels
        ]
        last_use = {number: i for i, numbers in enumerate(used) for number in numbers}
        free: dict[int, list[torch.UntypedStorage | None]] = defaultdict(list)
        taken: Counter[int] = Counter()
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
        if (size, number) not in self.slots:
            # Large blocks all start on a page. A CPU mistakes their equal offsets for equal
            # addresses and waits, so each block starts a little later than the one before.
            skew = len(self.slots) * 5 * LINE % 4096
            memory = torch.zeros(skew + size, dtype=torch.uint8).untyped_storage()
            self.slots[size, number] = memory[skew : skew + size]
        return self.slots[size, number]

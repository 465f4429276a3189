"""Choose the rows of a batch, with fixed shapes and no host reads, as a recording needs."""

from typing import Any

import torch
from torch import Tensor

FANOUT = 32


class Uniform:
    """Gives every stored row the same chance."""

    def __init__(self, generator: torch.Generator, device: torch.device) -> None:
        self.generator = generator
        self.size = torch.zeros((), dtype=torch.int64, device=device)
        self.host_size = self.size.numpy() if self.size.is_cpu else None  # quicker to write

    def added(self, rows: range, size: int) -> None:
        """`rows` count on beyond the capacity, and `size` is the number that are stored now."""
        if self.host_size is None:
            self.size.fill_(size)
        else:
            self.host_size[()] = size

    def sample(self, count: int) -> Tensor:
        limit = 2**31 - 1 if self.size.is_mps else 2**62  # Apple's generator draws 32 bits
        draws = torch.randint(limit, (count,), generator=self.generator, device=self.size.device)
        return draws.remainder_(self.size)

    @staticmethod
    def error_loss(td_error: Tensor) -> Tensor:
        return td_error * td_error

    def update(self, indices: Tensor, td_error: Tensor) -> None:
        """Uniform sampling has no use for the errors."""

    def after_update(self, update: int) -> None:
        """Uniform sampling has nothing to refresh between updates."""

    def state_dict(self) -> dict[str, Any]:
        return {"size": self.size}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.size.copy_(state["size"])


class LAP(Uniform):
    """Loss-adjusted prioritised replay (Fujimoto, Meger and Precup, 2020).

    Priorities are summed in blocks of 32, and those sums in groups of 32. A draw picks a
    group, a block in it and a row in that, so it never passes over the whole buffer.
    """

    REFRESH_EVERY = 250

    def __init__(
        self, generator: torch.Generator, device: torch.device, capacity: int, alpha: float
    ) -> None:
        super().__init__(generator, device)
        self.capacity, self.alpha = capacity, alpha
        groups = -(-capacity // FANOUT**2)
        self.priorities = torch.zeros(groups * FANOUT**2, device=device)
        self.block_sums = torch.zeros(groups * FANOUT, device=device)
        self.block_peaks = torch.zeros(groups * FANOUT, device=device)
        self.group_sums = torch.zeros(groups, device=device)
        self.highest = torch.ones(1, device=device)
        self.blocks = self.priorities.view(-1, FANOUT)
        self.groups = self.block_sums.view(-1, FANOUT)

    def added(self, rows: range, size: int) -> None:
        super().added(rows, size)
        indices = torch.arange(rows.start, rows.stop, device=self.size.device) % self.capacity
        self._set(indices, self.highest.expand(len(rows)))

    def sample(self, count: int) -> Tensor:
        # Draws lie in (0, 1], so an empty row, which adds nothing to the sum, is never the first
        # to reach one.
        draws = 1 - torch.rand(3, count, 1, generator=self.generator, device=self.size.device)
        sums = self.group_sums.cumsum(0)
        chosen = torch.searchsorted(sums, draws[0] * sums[-1]).view(-1)
        for level, draw in ((self.groups, draws[1]), (self.blocks, draws[2])):
            sums = level.index_select(0, chosen).cumsum(1)
            chosen = (
                torch.searchsorted(sums, draw * sums[:, -1:]).view(-1).add_(chosen, alpha=FANOUT)
            )
        return chosen.clamp_(max=self.size - 1)  # a GPU's parallel sums round unevenly

    @staticmethod
    def error_loss(td_error: Tensor) -> Tensor:
        size = td_error.abs()
        return torch.where(size < 1, 0.5 * size * size, size)

    def update(self, indices: Tensor, td_error: Tensor) -> None:
        # A diverged run must live to report its loss, not fail on an index here.
        size = td_error.abs().amax(dim=0).nan_to_num_(1.0).clamp_(1, 1e30)
        priorities = size.pow_(self.alpha).float()
        self._set(indices, priorities)
        self.highest.clamp_(min=priorities.max())

    def after_update(self, update: int) -> None:
        if update % self.REFRESH_EVERY == 0:
            self.highest.copy_(self.block_peaks.max())

    def _set(self, indices: Tensor, priorities: Tensor) -> None:
        # A row drawn twice keeps its larger priority; a plain write would race on a GPU.
        self.priorities.scatter_reduce_(0, indices, priorities, "amax", include_self=False)
        blocks, groups = indices // FANOUT, indices // FANOUT**2
        members = self.blocks.index_select(0, blocks)
        self.block_sums.scatter_(0, blocks, members.sum(1))
        self.block_peaks.scatter_(0, blocks, members.amax(1))
        self.group_sums.scatter_(0, groups, self.groups.index_select(0, groups).sum(1))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | self._tree()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        for key, mine in self._tree().items():
            # A run whose `steps` has changed has another capacity.
            mine[: len(state[key])].copy_(state[key][: len(mine)])

    def _tree(self) -> dict[str, Tensor]:
        return {
            "priorities": self.priorities,
            "block_sums": self.block_sums,
            "block_peaks": self.block_peaks,
            "group_sums": self.group_sums,
            "highest": self.highest,
        }

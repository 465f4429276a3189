"""The samplers, which choose the transitions of each batch.

`Uniform` gives every transition the same chance, and its critics minimise the squared TD error d.
`Recent` favours the transitions of the newest policies, and lets older ones fade:

    P(i) is proportional to i^recency       with i = 1 for the oldest transition

`LAP` is loss-adjusted prioritised replay (Fujimoto, Meger and Precup, 2020):

    priority_i = max(|d_i|, 1)^alpha        with the largest |d_i| among the critics
    P(i)       = priority_i / sum_j priority_j
    loss(d)    = d^2 / 2 if |d| < 1, and otherwise |d|

The Huber loss does not weight a large error a second time, so no importance weights are needed.
The samplers use fixed shapes and read nothing on the host, as a compiled graph requires.
"""

import math
from typing import Any

import torch
from torch import Tensor

# Each node of LAP's sum tree has this many children. Three levels cover a million transitions
# with about a thousand sums at the top, and a deeper tree would take more operations.
FANOUT = 32
# LAP's highest priority may fall again after this many updates, as in TD7's target updates.
REFRESH_EVERY = 250
# TD errors are clipped to this size, so that the priorities stay finite in float32.
LARGEST_ERROR = 1e30


class Uniform:
    """Gives every stored transition the same chance."""

    def __init__(self, generator: torch.Generator, device: torch.device) -> None:
        self.generator = generator
        self.size = torch.zeros((), dtype=torch.int64, device=device)
        # NumPy writes one number faster than torch does.
        self.host_size = self.size.numpy() if self.size.is_cpu else None

    def added(self, rows: range, size: int) -> None:
        """Notes new transitions. `rows` count on past the capacity, and `size` are stored now."""
        if self.host_size is None:
            self.size.fill_(size)
        else:
            self.host_size[()] = size

    def sample(self, count: int) -> Tensor:
        """Returns the indices of `count` transitions, drawn with replacement."""
        limit = 2**31 - 1 if self.size.is_mps else 2**62  # Apple's generator draws only 32 bits.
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


class Recent(Uniform):
    """Draws a transition more often the newer it is."""

    def __init__(self, generator: torch.Generator, device: torch.device, recency: float) -> None:
        super().__init__(generator, device)
        self.recency = recency
        self.oldest = torch.zeros_like(self.size)  # This index moves once the buffer is full.

    def added(self, rows: range, size: int) -> None:
        super().added(rows, size)
        if rows.stop > size:
            self.oldest.fill_(rows.stop % size)

    def sample(self, count: int) -> Tensor:
        draws = torch.rand(count, generator=self.generator, device=self.size.device)
        # This inverts the cumulative distribution, which is (rank / size)^(recency + 1).
        ranks = (draws.pow(1 / (self.recency + 1)) * self.size).long()
        return ranks.clamp_(max=self.size - 1).add_(self.oldest).remainder_(self.size)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"oldest": self.oldest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.oldest.copy_(state["oldest"])


class LAP(Uniform):
    """Draws each transition in proportion to its priority.

    The priorities are summed in blocks, and the blocks' sums in groups. A draw picks a group, a
    block in the group and a transition in the block, so it never passes over the whole buffer.
    """

    def __init__(
        self, generator: torch.Generator, device: torch.device, capacity: int, alpha: float
    ) -> None:
        super().__init__(generator, device)
        self.capacity = capacity
        self.alpha = alpha
        groups = math.ceil(capacity / FANOUT**2)
        self.priorities = torch.zeros(groups * FANOUT**2, device=device)
        self.block_sums = torch.zeros(groups * FANOUT, device=device)
        self.block_peaks = torch.zeros(groups * FANOUT, device=device)
        self.group_sums = torch.zeros(groups, device=device)
        self.highest = torch.ones(1, device=device)  # the priority of a new transition
        self.blocks = self.priorities.view(-1, FANOUT)
        self.groups = self.block_sums.view(-1, FANOUT)

    def added(self, rows: range, size: int) -> None:
        super().added(rows, size)
        indices = torch.arange(rows.start, rows.stop, device=self.size.device) % self.capacity
        self._set(indices, self.highest.expand(len(rows)))

    def sample(self, count: int) -> Tensor:
        # The draws lie in (0, 1], so an empty place, which adds nothing to the cumulative sum,
        # is never the first to reach a draw.
        draws = 1 - torch.rand(3, count, 1, generator=self.generator, device=self.size.device)
        sums = self.group_sums.cumsum(0)
        chosen = torch.searchsorted(sums, draws[0] * sums[-1]).view(-1)
        for level, draw in ((self.groups, draws[1]), (self.blocks, draws[2])):
            sums = level.index_select(0, chosen).cumsum(1)
            child = torch.searchsorted(sums, draw * sums[:, -1:]).view(-1)
            chosen = child.add_(chosen, alpha=FANOUT)
        return chosen.clamp_(max=self.size - 1)  # A GPU's parallel sums round unevenly.

    @staticmethod
    def error_loss(td_error: Tensor) -> Tensor:
        size = td_error.abs()
        return torch.where(size < 1, 0.5 * size * size, size)

    def update(self, indices: Tensor, td_error: Tensor) -> None:
        # NaN is replaced so that a diverged run reports its loss, and does not fail on an index.
        size = td_error.abs().amax(dim=0).nan_to_num_(1.0).clamp_(1, LARGEST_ERROR)
        priorities = size.pow_(self.alpha).float()
        self._set(indices, priorities)
        self.highest.clamp_(min=priorities.max())

    def after_update(self, update: int) -> None:
        if update % REFRESH_EVERY == 0:
            self.highest.copy_(self.block_peaks.max())

    def _set(self, indices: Tensor, priorities: Tensor) -> None:
        # A transition drawn twice keeps its larger priority. A plain write would race on a GPU.
        self.priorities.scatter_reduce_(0, indices, priorities, "amax", include_self=False)
        blocks = indices // FANOUT
        groups = indices // FANOUT**2
        members = self.blocks.index_select(0, blocks)
        self.block_sums.scatter_(0, blocks, members.sum(1))
        self.block_peaks.scatter_(0, blocks, members.amax(1))
        self.group_sums.scatter_(0, groups, self.groups.index_select(0, groups).sum(1))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | self._tree()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        for key, tensor in self._tree().items():
            # The lengths differ if the run is resumed with another number of steps.
            saved = state[key]
            tensor[: len(saved)].copy_(saved[: len(tensor)])

    def _tree(self) -> dict[str, Tensor]:
        return {
            "priorities": self.priorities,
            "block_sums": self.block_sums,
            "block_peaks": self.block_peaks,
            "group_sums": self.group_sums,
            "highest": self.highest,
        }

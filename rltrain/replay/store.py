"""A preallocated ring of float32 rows on the training device."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Batch:
    """Transitions to learn from, a row each."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    discount: Tensor  # gamma^n, or 0 after a real termination
    successor: Tensor  # one step after obs, if the smoothness penalty is on; otherwise next_obs


class Transition(NamedTuple):
    obs: np.ndarray
    action: np.ndarray
    reward: float
    next_obs: np.ndarray
    discount: float
    successor: np.ndarray | None = None
    origin: tuple[int, bool] | None = None  # its environment, and whether an episode began with it


def row_size(obs_size: int, action_size: int, keeps_successor: bool) -> int:
    return (2 + keeps_successor) * obs_size + action_size + 2


class Store:
    def __init__(
        self,
        capacity: int,
        obs_size: int,
        action_size: int,
        device: torch.device,
        keeps_successor: bool = False,
    ) -> None:
        self.capacity = capacity
        self.added, self.sizes = 0, (obs_size, action_size)
        width = row_size(obs_size, action_size, keeps_successor)
        self.rows = torch.empty(capacity, width, dtype=torch.float32, device=device)
        self.widths = [obs_size, action_size, 1, obs_size, 1] + [obs_size] * keeps_successor
        self.host_rows = self.rows.numpy() if self.rows.is_cpu else None

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def add(self, transition: Transition) -> int:
        """Stores the transition over the oldest one and returns its index."""
        obs, action, reward, next_obs, discount, successor, _ = transition
        parts: Any = (obs, action, (reward,), next_obs, (discount,), successor)[: len(self.widths)]
        index = self.added % self.capacity
        if self.host_rows is not None:
            np.concatenate(parts, out=self.host_rows[index])
        else:
            row = torch.from_numpy(np.concatenate(parts, dtype=np.float32))
            self.rows[index].copy_(row, non_blocking=self.rows.is_cuda)
        self.added += 1
        return index

    def as_rows(self, transitions: Transition) -> np.ndarray:
        """Of many transitions, given as one whose fields have a row for each."""
        return np.column_stack(transitions[: len(self.widths)]).astype(np.float32)  # type: ignore[arg-type]

    def extend(self, rows: np.ndarray) -> None:
        """They must fit without wrapping around."""
        if self.added + len(rows) > self.capacity:
            raise ValueError("it has more rows than it says")
        self.rows[self.added : self.added + len(rows)] = torch.from_numpy(rows)
        self.added += len(rows)

    def gather(self, indices: Tensor) -> Batch:
        return self.as_batch(self.rows.index_select(0, indices))

    def columns(self) -> Batch:
        """Views of all that is stored."""
        return self.as_batch(self.rows[: len(self)])

    def as_batch(self, rows: Tensor) -> Batch:
        obs, action, reward, next_obs, discount, *kept = rows.split_with_sizes(self.widths, dim=1)
        return Batch(
            obs, action, reward.squeeze(1), next_obs, discount.squeeze(1), *kept or [next_obs]
        )

    def newest_rewards(self, count: int) -> tuple[Tensor, Tensor]:
        indices = (
            torch.arange(self.added - count, self.added, device=self.rows.device) % self.capacity
        )
        _, _, reward, _, discount, *_ = self.rows.split_with_sizes(self.widths, dim=1)
        return reward[indices, 0], discount[indices, 0]

    def state_dict(self) -> dict[str, Any]:
        return {"added": self.added, "rows": self.rows[: len(self)]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.added = state["added"]
        self.rows[: len(self)].copy_(state["rows"])

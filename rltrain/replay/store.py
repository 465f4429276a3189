"""A preallocated ring of float32 rows on the training device."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rltrain.replay.transitions import Transitions
from rltrain.support.arrays import Array, beside
from rltrain.support.errors import BadInput


class KeptInfo(dict[str, Tensor]):
    def __missing__(self, name: str) -> Tensor:
        raise BadInput(f"Your agent reads batch.info[{name!r}]. Add 'env.keep_info=[{name}]'.")


@dataclass(frozen=True)
class Batch:
    """Transitions to learn from, a row each."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    discount: Tensor  # gamma^n, or 0 after a real termination
    successor: Tensor  # one step after obs, if the smoothness penalty is on; otherwise next_obs
    info: KeptInfo = field(default_factory=KeptInfo, kw_only=True)  # summed as the rewards are


def column_widths(
    obs_size: int, action_size: int, keeps_successor: bool, info_names: Sequence[str]
) -> list[int]:
    """In the order of a `Batch`."""
    successor = [obs_size] if keeps_successor else []
    return [obs_size, action_size, 1, obs_size, 1, *successor, *[1] * len(info_names)]


class Store:
    def __init__(
        self,
        capacity: int,
        obs_size: int,
        action_size: int,
        device: torch.device,
        keeps_successor: bool = False,
        info_names: Sequence[str] = (),
    ) -> None:
        self.capacity = capacity
        self.added, self.sizes = 0, (obs_size, action_size)
        self.keeps_successor, self.info_names = keeps_successor, info_names
        self.widths = column_widths(obs_size, action_size, keeps_successor, info_names)
        self.rows = torch.empty(capacity, sum(self.widths), dtype=torch.float32, device=device)
        self.host_rows = self.rows.numpy() if self.rows.is_cpu else None

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def add(self, transitions: Transitions) -> range:
        """Stores them over the oldest. Their indices are the result, modulo the capacity."""
        return self.extend(self.as_rows(transitions))

    def as_rows(self, transitions: Transitions) -> Array:
        obs, action, reward, next_obs, discount, successor, *_ = transitions
        columns = [obs, action, reward[:, None], next_obs, discount[:, None]]
        if self.keeps_successor:
            columns.append(successor)
        if self.info_names:  # the rows that are made up for a recording have none
            blank = np.zeros((len(reward), len(self.info_names)))
            columns.append(blank if transitions.info is None else transitions.info)
        if isinstance(obs, np.ndarray):
            return np.concatenate(columns, axis=1, dtype=np.float32)
        return torch.cat([beside(column, obs).float() for column in columns], dim=1)

    def extend(self, rows: Array) -> range:
        first, self.added = self.added, self.added + len(rows)
        if not len(rows):
            return range(0)
        if len(rows) > self.capacity:
            rows = rows[-self.capacity :]
        start = (self.added - len(rows)) % self.capacity
        if start + len(rows) > self.capacity:
            self._write(0, rows[self.capacity - start :])
            rows = rows[: self.capacity - start]
        self._write(start, rows)
        return range(first, self.added)

    def _write(self, start: int, rows: Array) -> None:
        if self.host_rows is not None and isinstance(rows, np.ndarray):
            self.host_rows[start : start + len(rows)] = rows  # many times quicker than torch
        else:
            place = self.rows[start : start + len(rows)]
            place.copy_(torch.as_tensor(rows), non_blocking=self.rows.is_cuda)

    def gather(self, indices: Tensor) -> Batch:
        return self.as_batch(self.rows.index_select(0, indices))

    def columns(self) -> Batch:
        """Views of all that is stored."""
        return self.as_batch(self.rows[: len(self)])

    def as_batch(self, rows: Tensor) -> Batch:
        obs, action, reward, next_obs, discount, *kept = rows.split_with_sizes(self.widths, dim=1)
        successor = kept.pop(0) if self.keeps_successor else next_obs
        info = KeptInfo(zip(self.info_names, (column.squeeze(1) for column in kept), strict=True))
        reward, discount = reward.squeeze(1), discount.squeeze(1)
        return Batch(obs, action, reward, next_obs, discount, successor, info=info)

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

"""A replay that draws a share of each batch, or all of it, from a log."""

import torch
from torch import Tensor

from rltrain.config.schema import AnyReplay
from rltrain.data.replay.replay import Replay
from rltrain.data.replay.samplers import Uniform
from rltrain.data.replay.store import Batch, Store


class Mixed(Replay):
    """The run's own rows come first in a batch. The logged ones are drawn uniformly."""

    store: Store

    def __init__(
        self,
        settings: AnyReplay,
        batch_size: int,
        store: Store,
        generator: torch.Generator,
        device: torch.device,
        logged: Store,
        share: float,
    ) -> None:
        self.logged, self.logged_rows = logged, round(share * batch_size)
        super().__init__(settings, batch_size - self.logged_rows, store, generator, device)
        self.logged_sampler = Uniform(generator, device)
        self.logged_sampler.added(range(len(logged)), len(logged))

    def __len__(self) -> int:
        return len(self.store if self.batch_size else self.logged)

    def sample(self) -> tuple[Batch, Tensor]:
        indices = self.logged_sampler.sample(self.logged_rows)
        rows = self.logged.rows.index_select(0, indices)
        if self.batch_size:
            indices = self.sampler.sample(self.batch_size)
            rows = torch.cat([self.store.rows.index_select(0, indices), rows])
        return self.store.as_batch(rows), indices

    def update(self, indices: Tensor, td_error: Tensor) -> None:
        super().update(indices, td_error[:, : self.batch_size])

    def observations(self, count: int) -> Tensor:
        return self.logged.columns().obs[:count]

    def newest_rewards(self, count: int) -> tuple[Tensor, Tensor]:
        """With some from all through the log."""
        rewards, discounts = self.store.newest_rewards(min(count, len(self.store)))
        logged, stride = self.logged.columns(), -(-len(self.logged) // count)
        return (
            torch.cat([rewards, logged.reward[::stride]]),
            torch.cat([discounts, logged.discount[::stride]]),
        )

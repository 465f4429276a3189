"""A replay that draws a share of each batch, or all of it, from a log.

The replay buffer: a store that holds transitions, and a sampler that picks each batch.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rltrain.config.schema import AnyReplay, Hparams
from rltrain.replay.frames import FrameStore
from rltrain.replay.samplers import LAP, Uniform
from rltrain.replay.store import Batch, Store
from rltrain.replay.transitions import Transitions

MADE_UP_ROWS = 64


def capacity(settings: AnyReplay, hparams: Hparams, steps: int) -> int:
    """The rows to allocate for a run of so many steps: no more than it will fill."""
    copies = 1 + settings.goals if settings.name == "her" else 1
    return min(hparams.buffer_size, steps * copies)


def keeps_successor(hparams: Hparams) -> bool:
    """The smoothness penalty needs the very next observation, which an n-step row would lack."""
    return hparams.smoothness > 0 and hparams.n_step > 1


class Replay:
    """`sample` and `update` are part of the recorded update, so they read nothing on the host."""

    def __init__(
        self,
        settings: AnyReplay,
        batch_size: int,
        store: Store | FrameStore,
        generator: torch.Generator,
        device: torch.device,
    ) -> None:
        self.store, self.capacity = store, store.capacity
        self.batch_size, self.generator = batch_size, generator
        self.sampler = Uniform(generator, device)
        if settings.name == "lap":
            self.sampler = LAP(generator, device, self.capacity, settings.alpha)
        self.error_loss = self.sampler.error_loss  # the loss that suits this way of sampling

    def __len__(self) -> int:
        return len(self.store)

    def add(self, transitions: Transitions) -> None:
        added = self.store.add(transitions)
        self.sampler.added(added, len(self.store))

    @contextmanager
    def with_some_rows(self) -> Iterator[None]:
        """Lends made-up rows to an empty replay, so that an update can be recorded."""
        if len(self):
            yield
            return
        empty, rng = _copied(self.state_dict()), np.random.default_rng(0)
        obs_size, action_size = self.store.sizes
        t = np.arange(min(MADE_UP_ROWS, self.capacity // 2 + 1))
        obs, action, next_obs = (
            rng.random((len(t), n), np.float32) for n in (obs_size, action_size, obs_size)
        )
        discount = np.where(t % 8 < 7, 0.9, 0.0)  # in episodes of eight steps
        self.add(
            Transitions(
                obs, action, rng.random(len(t)), next_obs, discount, next_obs, 0 * t, t % 8 == 0
            )
        )
        try:
            yield
        finally:
            self.load_state_dict(empty)

    def sample(self) -> tuple[Batch, Tensor]:
        """A batch, and the indices of its rows."""
        indices = self.sampler.sample(self.batch_size)
        return self.store.gather(indices), indices

    def update(self, indices: Tensor, td_error: Tensor) -> None:
        """Takes note of the TD errors, [critics, batch], that a batch has had."""
        self.sampler.update(indices, td_error)

    def after_update(self, update: int) -> None:
        """Does the work that is due only after some updates, and so is not recorded."""
        self.sampler.after_update(update)

    def updated_tensors(self) -> list[Tensor]:
        """The tensors that `update` may change."""
        return list(self.sampler.state_dict().values())

    def observations(self, count: int) -> Tensor:
        """Those of the first `count` rows."""
        indices = torch.arange(min(count, len(self)), device=self.sampler.size.device)
        return self.store.gather(indices).obs

    def newest_rewards(self, count: int) -> tuple[Tensor, Tensor]:
        """The rewards and discounts of the last `count` rows."""
        return self.store.newest_rewards(min(count, len(self)))

    def state_dict(self) -> dict[str, Any]:
        return {
            "store": self.store.state_dict(),
            "sampler": self.sampler.state_dict(),
            "generator": self.generator.get_state(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.store.load_state_dict(state["store"])
        self.sampler.load_state_dict(state["sampler"])
        self.generator.set_state(state["generator"].clone())


def _copied(state: Any) -> Any:
    """`copy.deepcopy` would copy all the memory that an empty view belongs to."""
    if isinstance(state, dict):
        return {key: _copied(value) for key, value in state.items()}
    return state.clone() if isinstance(state, Tensor) else copy.copy(state)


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

"""The replay buffer: a store that holds transitions, and a sampler that picks each batch."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rltrain.config.schema import AnyReplay, Hparams, Settings
from rltrain.replay.frames import FrameStore
from rltrain.replay.samplers import LAP, Recent, Uniform
from rltrain.replay.transitions import Batch, KeptInfo, Transitions
from rltrain.support.arrays import Array, beside

# An empty buffer borrows this many random transitions while an update is compiled. They form
# several short episodes, so that a batch has both terminal and ordinary transitions.
MADE_UP_TRANSITIONS = 64
MADE_UP_EPISODE_STEPS = 8


class Replay:
    """Stores transitions and samples batches of them.

    `sample` and `update` are part of the update's compiled graph, so they read nothing on the host.
    """

    def __init__(
        self,
        settings: AnyReplay,
        batch_size: int,
        store: "Store | FrameStore",
        generator: torch.Generator,
        device: torch.device,
        recency: float = 0.0,
    ) -> None:
        self.store = store
        self.capacity = store.capacity
        self.batch_size = batch_size
        self.generator = generator
        self.sampler: Uniform
        if settings.name == "lap":
            self.sampler = LAP(generator, device, self.capacity, settings.alpha)
        elif recency:
            self.sampler = Recent(generator, device, recency)
        else:
            self.sampler = Uniform(generator, device)
        self.error_loss = self.sampler.error_loss  # the critic's loss that suits the sampler

    def __len__(self) -> int:
        return len(self.store)

    @property
    def is_overwriting(self) -> bool:
        """Whether new transitions have begun to replace old ones."""
        return self.store.added > len(self.store)

    def add(self, transitions: Transitions) -> None:
        added = self.store.add(transitions)
        self.sampler.added(added, len(self.store))

    def sample(self) -> tuple[Batch, Tensor]:
        """Returns a batch, and the indices of its transitions."""
        indices = self.sampler.sample(self.batch_size)
        return self.store.gather(indices), indices

    def update(self, indices: Tensor, td_error: Tensor) -> None:
        """Tells the sampler a batch's TD errors, whose shape is [critics, batch]."""
        self.sampler.update(indices, td_error)

    def after_update(self, update: int) -> None:
        """Does the work that only some updates need, which a compiled graph cannot hold."""
        self.sampler.after_update(update)

    def updated_tensors(self) -> list[Tensor]:
        """Returns the tensors that `update` may change."""
        return list(self.sampler.state_dict().values())

    def observations(self, count: int) -> Tensor:
        """Returns the observations of the first `count` transitions."""
        indices = torch.arange(min(count, len(self)), device=self.sampler.size.device)
        return self.store.gather(indices).obs

    def newest_rewards(self, count: int) -> tuple[Tensor, Tensor]:
        """Returns the rewards and the discounts of the last `count` transitions."""
        return self.store.newest_rewards(min(count, len(self)))

    def terminate_at(self, reward: float) -> None:
        """Turns each of the run's stored transitions that has this reward into a termination."""
        assert isinstance(self.store, Store)
        stored = self.store.columns()
        stored.discount.masked_fill_(stored.reward == reward, 0)

    @contextmanager
    def with_some_rows(self) -> Iterator[None]:
        """Lends random transitions to an empty buffer, so that an update can be compiled."""
        if len(self):
            yield
            return
        empty = _copied(self.state_dict())
        obs_size, action_size = self.store.sizes
        count = min(MADE_UP_TRANSITIONS, self.capacity // 2 + 1)
        self.add(_made_up(count, obs_size, action_size))
        try:
            yield
        finally:
            self.load_state_dict(empty)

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


class Store:
    """A ring of transitions, allocated once on the training device.

    A transition is one float32 row of `rows`, so that one indexing operation gathers a batch.
    """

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
        self.sizes = (obs_size, action_size)
        self.keeps_successor = keeps_successor
        self.info_names = info_names
        self.added = 0  # the number of transitions so far, including the overwritten ones
        self.widths = column_widths(obs_size, action_size, keeps_successor, info_names)
        self.rows = torch.empty(capacity, sum(self.widths), dtype=torch.float32, device=device)
        # NumPy writes a few rows many times faster than torch does.
        self.host_rows = self.rows.numpy() if self.rows.is_cpu else None

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def add(self, transitions: Transitions) -> range:
        """Stores transitions over the oldest. Modulo the capacity, the result is their indices."""
        return self.extend(self.as_rows(transitions))

    def as_rows(self, transitions: Transitions) -> Array:
        """Lays the fields of the transitions side by side, as `rows` holds them."""
        obs = transitions.obs
        reward = transitions.reward[:, None]
        discount = transitions.discount[:, None]
        columns = [obs, transitions.action, reward, transitions.next_obs, discount]
        if self.keeps_successor:
            columns.append(transitions.successor)
        if self.info_names:
            blank = np.zeros((len(reward), len(self.info_names)))  # for made-up transitions
            columns.append(blank if transitions.info is None else transitions.info)
        if isinstance(obs, np.ndarray):
            return np.concatenate(columns, axis=1, dtype=np.float32)
        return torch.cat([beside(column, obs).float() for column in columns], dim=1)

    def extend(self, rows: Array) -> range:
        """Does what `add` does, for the result of `as_rows`."""
        if not len(rows):
            return range(0)
        first = self.added
        self.added += len(rows)
        if len(rows) > self.capacity:
            rows = rows[-self.capacity :]
        start = (self.added - len(rows)) % self.capacity
        room = self.capacity - start
        if len(rows) > room:
            self._write(0, rows[room:])
            rows = rows[:room]
        self._write(start, rows)
        return range(first, self.added)

    def _write(self, start: int, rows: Array) -> None:
        if self.host_rows is not None and isinstance(rows, np.ndarray):
            self.host_rows[start : start + len(rows)] = rows
        else:
            place = self.rows[start : start + len(rows)]
            place.copy_(torch.as_tensor(rows), non_blocking=self.rows.is_cuda)

    def gather(self, indices: Tensor) -> Batch:
        return self.as_batch(self.rows.index_select(0, indices))

    def columns(self) -> Batch:
        """Returns views of all the stored transitions."""
        return self.as_batch(self.rows[: len(self)])

    def as_batch(self, rows: Tensor) -> Batch:
        """Splits rows into their fields, without a copy."""
        obs, action, reward, next_obs, discount, *kept = rows.split_with_sizes(self.widths, dim=1)
        successor = kept.pop(0) if self.keeps_successor else next_obs
        info = KeptInfo(zip(self.info_names, (column.squeeze(1) for column in kept), strict=True))
        return Batch(
            obs=obs,
            action=action,
            reward=reward.squeeze(1),
            next_obs=next_obs,
            discount=discount.squeeze(1),
            successor=successor,
            info=info,
        )

    def newest_rewards(self, count: int) -> tuple[Tensor, Tensor]:
        """Returns the rewards and the discounts of the last `count` transitions."""
        numbers = torch.arange(self.added - count, self.added, device=self.rows.device)
        indices = numbers % self.capacity
        stored = self.as_batch(self.rows)
        return stored.reward[indices], stored.discount[indices]

    def state_dict(self) -> dict[str, Any]:
        return {"added": self.added, "rows": self.rows[: len(self)]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.added = state["added"]
        rows = state["rows"]
        if rows.shape[1] < self.rows.shape[1]:  # That variant was given next_obs as the successor.
            fields = rows.split([*self.widths[:5], *self.widths[6:]], dim=1)
            rows = torch.cat([*fields[:5], fields[3], *fields[5:]], dim=1)
        self.rows[: len(self)].copy_(rows)


class Mixed(Replay):
    """A replay buffer that draws a share of each batch, or the whole batch, from a log.

    The run's own transitions come first in a batch. The logged ones are drawn uniformly.
    """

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
        recency: float = 0.0,
    ) -> None:
        self.logged = logged
        self.logged_batch_size = round(share * batch_size)
        own_size = batch_size - self.logged_batch_size
        super().__init__(settings, own_size, store, generator, device, recency)
        self.logged_sampler = Uniform(generator, device)
        self.logged_sampler.added(range(len(logged)), len(logged))

    def __len__(self) -> int:
        return len(self.store if self.batch_size else self.logged)

    def sample(self) -> tuple[Batch, Tensor]:
        indices = self.logged_sampler.sample(self.logged_batch_size)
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
        """Returns the run's newest rewards and discounts, and as many from all through the log."""
        rewards, discounts = self.store.newest_rewards(min(count, len(self.store)))
        logged = self.logged.columns()
        stride = math.ceil(len(self.logged) / count)
        return (
            torch.cat([rewards, logged.reward[::stride]]),
            torch.cat([discounts, logged.discount[::stride]]),
        )


def capacity(settings: AnyReplay, hparams: Hparams, steps: int) -> int:
    """Returns the number of transitions to allocate, which is no more than the run will store."""
    per_step = 1 + settings.goals if settings.name == "her" else 1
    return min(hparams.buffer_size, steps * per_step)


def keeps_successor(settings: Settings) -> bool:
    """An n-step transition lacks the very next observation, which smoothness or a variant needs."""
    is_read = settings.hparams.smoothness > 0 or bool(settings.algo._target_)
    return is_read and settings.hparams.n_step > 1


def column_widths(
    obs_size: int, action_size: int, keeps_successor: bool, info_names: Sequence[str]
) -> list[int]:
    """Returns the width of each field of a stored transition, in the order of a `Batch`."""
    successor = [obs_size] if keeps_successor else []
    info = [1] * len(info_names)
    return [obs_size, action_size, 1, obs_size, 1, *successor, *info]


def _made_up(count: int, obs_size: int, action_size: int) -> Transitions:
    rng = np.random.default_rng(0)
    obs = rng.random((count, obs_size), np.float32)
    action = rng.random((count, action_size), np.float32)
    next_obs = rng.random((count, obs_size), np.float32)
    step = np.arange(count) % MADE_UP_EPISODE_STEPS
    return Transitions(
        obs=obs,
        action=action,
        reward=rng.random(count),
        next_obs=next_obs,
        discount=np.where(step == MADE_UP_EPISODE_STEPS - 1, 0.0, 0.9),
        successor=next_obs,
        copy=np.zeros(count, int),
        is_first=step == 0,
    )


def _copied(state: Any) -> Any:
    """Copies a state dict. `copy.deepcopy` would copy the whole store behind an empty view."""
    if isinstance(state, dict):
        return {key: _copied(value) for key, value in state.items()}
    return state.clone() if isinstance(state, Tensor) else copy.copy(state)

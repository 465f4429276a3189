"""A store for pictures. It keeps each frame once, as uint8, and builds a batch's rows on sampling.

The slots are a ring of observations. Each knows how far back and how far on its neighbours in the
episode lie, and at an episode's edge that distance is 0. So following the distances gives a stack
of frames, or an n-step return, that never leaves the episode. A second ring lists the slots that
a transition can start from.
"""

from typing import Any

import torch
from torch import Tensor

from rltrain.config.schema import Hparams
from rltrain.policy.pictures import Picture
from rltrain.replay.n_step import n_step_return
from rltrain.replay.store import Batch
from rltrain.replay.transitions import Transitions
from rltrain.support.arrays import Array


def slot_bytes(picture: Picture, action_size: int) -> int:
    return picture.stop - picture.start + 4 * (picture.vector_size + action_size) + 21


def margin(frames: int, num_envs: int) -> int:
    """The slots within which a stack lies. Each environment adds up to two in a round."""
    return 2 * (frames + 1) * num_envs


class FrameStore:
    def __init__(
        self,
        capacity: int,
        picture: Picture,
        frames: int,
        action_size: int,
        num_envs: int,
        hparams: Hparams,
        device: torch.device,
    ) -> None:
        self.margin = margin(frames, num_envs)
        self.capacity, self.picture, self.frames = capacity + 2 * self.margin, picture, frames
        self.sizes = picture.observed, action_size  # of what `add` reads
        self.n_step, self.gamma = hparams.n_step, hparams.gamma
        self.needs_successor = hparams.smoothness > 0

        def ring(dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.empty(self.capacity, *shape, dtype=dtype, device=device)

        self.slots = {
            "pixels": ring(torch.uint8, picture.stop - picture.start),
            "vector": ring(torch.float32, picture.vector_size),
            "action": ring(torch.float32, action_size),  # the one taken there
            "reward": ring(torch.float32),
            "is_terminal": ring(torch.bool),
            "back": ring(torch.int32),
            "on": ring(torch.int32),
        }
        # Slots and starts are numbered from the run's start, and lie at that modulo the capacity.
        self.starts = ring(torch.int64)
        self.filled = self.added = self.dropped = 0  # slots; starts; starts that are overwritten
        self.oldest = torch.zeros((), dtype=torch.int64, device=device)  # `dropped`, for sampling
        self.newest = [0] * num_envs  # each environment's last slot

    def __len__(self) -> int:
        return self.added - self.dropped

    def add(self, transitions: Transitions) -> range:
        """Takes single steps. A picture is so large that one at a time costs nothing more."""
        for row in range(len(transitions.reward)):
            self._add_one(transitions.take(row))
        return range(len(self) - len(transitions.reward), len(self))

    def _add_one(self, transition: Any) -> None:
        env = int(transition.copy)
        start = self._fill(transition.obs, 0, False) if transition.is_first else self.newest[env]
        back = self.filled - start
        self.newest[env] = self._fill(transition.next_obs, back, transition.discount == 0)
        self._write(start, action=transition.action, reward=transition.reward, on=back)
        self.starts[self.added % self.capacity] = start
        self.added += 1
        while (safe := self.filled - self.capacity + self.margin) > 0:
            if self.starts[self.dropped % self.capacity] >= safe:
                break
            self.dropped += 1
            self.oldest.fill_(self.dropped)

    def _fill(self, inputs: Array, back: int, is_terminal: bool) -> int:
        p, obs = self.picture, torch.as_tensor(inputs[: self.picture.observed])
        levels = (obs[p.start : p.stop] - p.low) * (255 / (p.high - p.low))
        self._write(
            self.filled,
            pixels=levels.round().clip(0, 255),
            vector=torch.cat([obs[: p.start], obs[p.stop :]]),
            action=0,
            reward=0,
            is_terminal=is_terminal,
            back=back,
            on=0,
        )
        self.filled += 1
        return self.filled - 1

    def _write(self, slot: int, **values: Any) -> None:
        for name, value in values.items():
            self.slots[name][slot % self.capacity] = torch.as_tensor(value)

    def _at(self, name: str, slots: Tensor) -> Tensor:
        return self.slots[name].index_select(0, slots % self.capacity)

    def gather(self, indices: Tensor) -> Batch:
        first = self.starts.index_select(0, (indices + self.oldest) % self.capacity)
        reward, discount, last = self._n_step(first)
        next_obs = self._stack(last)
        successor = self._stack(first + self._at("on", first)) if self.needs_successor else next_obs
        return Batch(
            self._stack(first), self._at("action", first), reward, next_obs, discount, successor
        )

    def _n_step(self, slots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The rewards, the discounts and the slots that they lead to."""
        visited = [slots]
        for _ in range(self.n_step):  # an episode's last slot leads to itself
            visited.append(visited[-1] + self._at("on", visited[-1]))
        later = ((self._at("reward", at), self._at("on", at) > 0) for at in visited[1:-1])
        reward, length = n_step_return(self._at("reward", slots), later, self.gamma)
        discount = torch.full_like(reward, self.gamma) ** length
        return reward, discount.masked_fill(self._at("is_terminal", visited[-1]), 0), visited[-1]

    def _stack(self, slots: Tensor) -> Tensor:
        """The policy's inputs, as the environment gave them."""
        p, members = self.picture, [slots]
        for _ in range(self.frames - 1):
            members.append(members[-1] - self._at("back", members[-1]))
        flat = torch.stack(members, dim=1).view(-1)
        obs = self._at("pixels", flat).float()
        if (p.low, p.high) != (0, 255):
            obs = obs * ((p.high - p.low) / 255) + p.low
        if p.vector_size:
            vector = self._at("vector", flat)
            obs = torch.cat([vector[:, : p.start], obs, vector[:, p.start :]], dim=1)
        return obs.view(len(slots), -1)

    def newest_rewards(self, count: int) -> tuple[Tensor, Tensor]:
        numbers = torch.arange(self.added - count, self.added, device=self.starts.device)
        return self._n_step(self.starts[numbers % self.capacity])[:2]

    def state_dict(self) -> dict[str, Any]:
        return {
            "slots": {name: ring[: self.filled] for name, ring in self.slots.items()},
            "starts": self.starts[: self.added],
            "filled": self.filled,
            "added": self.added,
            "dropped": self.dropped,
            "newest": self.newest,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.filled, self.added, self.dropped = state["filled"], state["added"], state["dropped"]
        self.newest = state["newest"]
        for name, ring in self.slots.items():
            _refill(ring, state["slots"][name], self.filled)
        _refill(self.starts, state["starts"], self.added)
        self.oldest.fill_(self.dropped)


def _refill(ring: Tensor, saved: Tensor, count: int) -> None:
    """A run whose `steps` has changed has another capacity, so each entry has another place."""
    ring[: min(count, len(ring))] = 0
    for numbers in torch.arange(count - min(len(saved), len(ring)), count).split(1024):
        ring[numbers % len(ring)] = saved[numbers % max(len(saved), 1)].to(ring.device)

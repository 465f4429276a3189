"""A store for pictures, which keeps each frame once, as uint8, and builds transitions on sampling.

The slots are a ring of observations. Each slot holds the distances `back` and `on` to its
neighbours in the episode, and at an episode's edge that distance is 0. Following the distances
therefore gives a stack of frames, or an n-step return, that never leaves the episode. A second
ring, `starts`, lists the slots from which a transition starts.

Slots and starts are numbered from the run's beginning. Each lies at its number modulo the capacity.
"""

from typing import Any

import torch
from torch import Tensor

from rltrain.config.schema import Hparams
from rltrain.policy.pictures import Picture
from rltrain.replay.n_step import n_step_return
from rltrain.replay.transitions import Batch, Transitions
from rltrain.support.arrays import Array

# A slot's reward (4), is_terminal (1), back (4) and on (4), and its start (8), take these bytes.
BOOKKEEPING_BYTES = 21
# A resume copies this many slots at a time, so that it needs no second copy of all the pictures.
REFILL_SLOTS = 1024


class FrameStore:
    """Holds the transitions of a run that observes pictures, in place of a `Store`."""

    def __init__(
        self,
        capacity: int,
        picture: Picture,
        frames: int,
        action_size: int,
        num_envs: int,
        hparams: Hparams,
        device: torch.device,
        needs_successor: bool,
    ) -> None:
        # A stack of frames lies within this many slots, as each environment fills up to two a step.
        self.margin = 2 * (frames + 1) * num_envs
        self.capacity = capacity + 2 * self.margin
        self.picture = picture
        self.frames = frames
        self.sizes = (picture.observed, action_size)  # of the arrays that `add` reads
        self.n_step = hparams.n_step
        self.gamma = hparams.gamma
        self.needs_successor = needs_successor

        def ring(dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.empty(self.capacity, *shape, dtype=dtype, device=device)

        self.slots = {
            "pixels": ring(torch.uint8, picture.stop - picture.start),
            "vector": ring(torch.float32, picture.vector_size),
            "action": ring(torch.float32, action_size),  # the action taken at this observation
            "reward": ring(torch.float32),
            "is_terminal": ring(torch.bool),
            "back": ring(torch.int32),
            "on": ring(torch.int32),
        }
        self.starts = ring(torch.int64)
        self.filled = 0  # the number of slots written so far
        self.added = 0  # the number of starts written so far
        self.dropped = 0  # the number of starts whose slots may have been overwritten
        self.oldest = torch.zeros((), dtype=torch.int64, device=device)  # `dropped`, for sampling
        self.newest = [0] * num_envs  # each environment's last slot

    def __len__(self) -> int:
        return self.added - self.dropped

    def add(self, transitions: Transitions) -> range:
        """Stores single steps. A picture is so large that a loop over them costs little."""
        for row in range(len(transitions.reward)):
            self._add_one(transitions.take(row))
        return range(len(self) - len(transitions.reward), len(self))

    def _add_one(self, transition: Any) -> None:
        env = int(transition.copy)
        if transition.is_first:
            start = self._fill(transition.obs, back=0, is_terminal=False)
        else:
            start = self.newest[env]
        back = self.filled - start
        self.newest[env] = self._fill(transition.next_obs, back, transition.discount == 0)
        self._write(start, action=transition.action, reward=transition.reward, on=back)
        self.starts[self.added % self.capacity] = start
        self.added += 1
        first_safe = self.filled - self.capacity + self.margin  # The slot's stack is still whole.
        while first_safe > 0 and self.starts[self.dropped % self.capacity] < first_safe:
            self.dropped += 1
            self.oldest.fill_(self.dropped)

    def _fill(self, inputs: Array, back: int, is_terminal: bool) -> int:
        """Writes an observation to the next slot, and returns that slot's number."""
        picture = self.picture
        obs = torch.as_tensor(inputs[: picture.observed])
        pixels = obs[picture.start : picture.stop]
        levels = (pixels - picture.low) * (255 / (picture.high - picture.low))
        self._write(
            self.filled,
            pixels=levels.round().clip(0, 255),
            vector=torch.cat([obs[: picture.start], obs[picture.stop :]]),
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
            obs=self._stack(first),
            action=self._at("action", first),
            reward=reward,
            next_obs=next_obs,
            discount=discount,
            successor=successor,
        )

    def _n_step(self, slots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the n-step rewards and discounts from these slots, and the slots n steps on."""
        visited = [slots]
        for _ in range(self.n_step):  # An episode's last slot leads to itself.
            visited.append(visited[-1] + self._at("on", visited[-1]))
        later = ((self._at("reward", at), self._at("on", at) > 0) for at in visited[1:-1])
        reward, length = n_step_return(self._at("reward", slots), later, self.gamma)
        discount = torch.full_like(reward, self.gamma) ** length
        return reward, discount.masked_fill(self._at("is_terminal", visited[-1]), 0), visited[-1]

    def _stack(self, slots: Tensor) -> Tensor:
        """Returns the policy's inputs at these slots: stacks of frames, with the newest first."""
        picture = self.picture
        stack = [slots]
        for _ in range(self.frames - 1):
            stack.append(stack[-1] - self._at("back", stack[-1]))
        flat = torch.stack(stack, dim=1).view(-1)
        obs = self._at("pixels", flat).float()
        if (picture.low, picture.high) != (0, 255):
            obs = obs * ((picture.high - picture.low) / 255) + picture.low
        if picture.vector_size:
            vector = self._at("vector", flat)
            obs = torch.cat([vector[:, : picture.start], obs, vector[:, picture.start :]], dim=1)
        return obs.view(len(slots), -1)

    def newest_rewards(self, count: int) -> tuple[Tensor, Tensor]:
        """Returns the rewards and the discounts of the last `count` transitions."""
        numbers = torch.arange(self.added - count, self.added, device=self.starts.device)
        reward, discount, _ = self._n_step(self.starts[numbers % self.capacity])
        return reward, discount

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
        self.filled = state["filled"]
        self.added = state["added"]
        self.dropped = state["dropped"]
        self.newest = state["newest"]
        for name, ring in self.slots.items():
            _refill(ring, state["slots"][name], self.filled)
        _refill(self.starts, state["starts"], self.added)
        self.oldest.fill_(self.dropped)


def slot_bytes(picture: Picture, action_size: int) -> int:
    """Returns the memory that one stored step takes."""
    pixels = picture.stop - picture.start
    return pixels + 4 * (picture.vector_size + action_size) + BOOKKEEPING_BYTES


def _refill(ring: Tensor, saved: Tensor, count: int) -> None:
    """Copies a saved ring, whose length differs if the run is resumed with other `steps`."""
    ring[: min(count, len(ring))] = 0
    kept = min(len(saved), len(ring))
    for numbers in torch.arange(count - kept, count).split(REFILL_SLOTS):
        ring[numbers % len(ring)] = saved[numbers % max(len(saved), 1)].to(ring.device)

"""Gives the policy a memory of the last few steps, for delays and for speeds that are not measured.

With `env.history=N`, observations o and actions a, the network's input at step t is

    o[t],   o[t] - o[t-1], ..., o[t-N+1] - o[t-N],   a[t-1], ..., a[t-N]

It holds changes in place of old observations because, once normalised, a small change is as visible
as a large value. Before an episode began, nothing changed and each action was 0.

An input holds all that is needed to make the next one, so it is also the only state.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np

from rltrain.support.arrays import Array, library_of


class Memory(Protocol):
    """What carries state from one step to the next: the history, or a controller's own state.

    The network's input is the whole state, so a memory itself never changes.
    """

    @property
    def size(self) -> int:
        """The size of the network's input."""

    @property
    def hidden(self) -> int:
        """The number of entries at the input's end that only the critics see."""

    @property
    def length(self) -> int:
        """The number of past steps that the input holds."""

    def start(self, obs: Array) -> Array:
        """Returns the input at an episode's first observation."""

    def command(self, inputs: Array, action: Array) -> Array:
        """Returns what the environment gets for the network's action, scaled to [-1, 1]."""

    def advance(self, before: Array, action: Array, obs: Array) -> Array:
        """Returns the input after the network's `action` has led to `obs`."""


class History(NamedTuple):
    """The `Memory` of the last `length` steps. Its methods take one row or a batch of rows."""

    length: int
    obs_size: int
    action_size: int

    @property
    def size(self) -> int:
        return self.first_action + self.length * self.action_size

    @property
    def hidden(self) -> int:
        return 0

    @property
    def first_action(self) -> int:
        """The index in the input at which the past actions begin."""
        return (1 + self.length) * self.obs_size

    def start(self, obs: Array) -> Array:
        if not self.length:
            return obs
        library = library_of(obs)
        shape = (*obs.shape[:-1], self.size - self.obs_size)
        blank = library.zeros(shape, dtype=obs.dtype, device=obs.device)
        return library.concatenate([obs, blank], axis=-1)

    def command(self, inputs: Array, action: Array) -> Array:
        """The environment gets the network's action as it is."""
        return action

    def advance(self, before: Array, action: Array, obs: Array) -> Array:
        if not self.length:
            return obs
        return library_of(obs).concatenate(self.parts(before, action, obs), axis=-1)

    def inputs_of(self, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Returns the input at each observation of an episode, which has one action fewer."""
        if not self.length:
            return observations
        inputs = [self.start(observations[0])]
        for action, obs in zip(actions, observations[1:], strict=True):
            inputs.append(self.advance(inputs[-1], action, obs))
        return np.array(inputs)

    def parts(self, before: Any, action: Any, obs: Any) -> list[Any]:
        """Returns the pieces of the next input, from NumPy's arrays or from torch's."""
        change = obs - before[..., : self.obs_size]
        older_changes = before[..., self.obs_size : self.first_action - self.obs_size]
        older_actions = before[..., self.first_action : -self.action_size]
        return [obs, change, older_changes, action, older_actions]

    def changes_of(self, place: slice) -> list[slice]:
        """Returns where the input holds the changes of the observation's entries at `place`."""
        shifts = (i * self.obs_size for i in range(1, self.length + 1))
        return [slice(place.start + shift, place.stop + shift) for shift in shifts]


class Frames(History):
    """The memory for pictures: the last observations, whole. An episode's first is repeated."""

    @property
    def size(self) -> int:
        return self.first_action

    def start(self, obs: Array) -> Array:
        return library_of(obs).concatenate([obs] * (1 + self.length), axis=-1)

    def parts(self, before: Any, action: Any, obs: Any) -> list[Any]:
        return [obs, before[..., : -self.obs_size]]


class Privileged(NamedTuple):
    """The memory for training with env.critic_only: it appends the entries for the critics."""

    history: Memory
    shown: np.ndarray  # The policy sees these entries of the whole observation.
    private: np.ndarray  # Only the critics see these.

    @property
    def hidden(self) -> int:
        return len(self.private)

    @property
    def length(self) -> int:
        return self.history.length

    @property
    def size(self) -> int:
        return self.history.size + self.hidden

    def start(self, obs: Array) -> Array:
        return self._joined(self.history.start(obs[..., self.shown]), obs)

    def command(self, inputs: Array, action: Array) -> Array:
        return action

    def advance(self, before: Array, action: Array, obs: Array) -> Array:
        own = before[..., : self.history.size]
        return self._joined(self.history.advance(own, action, obs[..., self.shown]), obs)

    def _joined(self, inputs: Array, obs: Array) -> Array:
        return library_of(obs).concatenate([inputs, obs[..., self.private]], axis=-1)

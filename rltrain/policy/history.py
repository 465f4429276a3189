"""Gives the policy a memory of the last few steps, for delays and for speeds that are not measured.

The policy's input is the observation, then how the observation changed at each of the last N
steps, then the last N actions; the newest come first. Changes are used rather than the old
observations themselves because, once normalised, a small change is as visible as a large value.
Before an episode began, nothing changed and each action was in the middle of its range.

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
    length: int
    obs_size: int
    action_size: int

    @property
    def size(self) -> int:
        """Of the policy's input."""
        return self.first_action + self.length * self.action_size

    @property
    def hidden(self) -> int:
        """So many entries at the end are for the critics alone."""
        return 0

    @property
    def first_action(self) -> int:
        return (1 + self.length) * self.obs_size

    def start(self, obs: Array) -> Array:
        """The input at an episode's start. Like `advance`, it takes one row or a batch."""
        if not self.length:
            return obs
        library, shape = library_of(obs), (*obs.shape[:-1], self.size - self.obs_size)
        blank = library.zeros(shape, dtype=obs.dtype, device=obs.device)
        return library.concatenate([obs, blank], axis=-1)

    def command(self, inputs: Array, action: Array) -> Array:
        """The environment gets the network's action as it is."""
        return action

    def advance(self, before: Array, action: Array, obs: Array) -> Array:
        """The input after `action` has led to `obs`."""
        if not self.length:
            return obs
        return library_of(obs).concatenate(self.parts(before, action, obs), axis=-1)

    def inputs_of(self, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """For each observation of an episode, which has one fewer actions."""
        if not self.length:
            return observations
        inputs = [self.start(observations[0])]
        for action, obs in zip(actions, observations[1:], strict=True):
            inputs.append(self.advance(inputs[-1], action, obs))
        return np.array(inputs)

    def parts(self, before: Any, action: Any, obs: Any) -> list[Any]:
        """What `advance` joins, from NumPy's arrays or from torch's."""
        n, split = self.obs_size, self.first_action
        older_changes, older_actions = (
            before[..., n : split - n],
            before[..., split : -self.action_size],
        )
        return [obs, obs - before[..., :n], older_changes, action, older_actions]

    def changes_of(self, place: slice) -> list[slice]:
        """Where the input holds the changes of the observation's entries at `place`."""
        shifts = (i * self.obs_size for i in range(1, self.length + 1))
        return [slice(place.start + shift, place.stop + shift) for shift in shifts]


class Frames(History):
    """For pictures: the observation and then the last N, whole. A reset repeats the first."""

    @property
    def size(self) -> int:
        return self.first_action

    def start(self, obs: Array) -> Array:
        return library_of(obs).concatenate([obs] * (1 + self.length), axis=-1)

    def parts(self, before: Any, action: Any, obs: Any) -> list[Any]:
        return [obs, before[..., : -self.obs_size]]


class Privileged(NamedTuple):
    """Training's input under env.critic_only: the policy's input, and then the critics' entries."""

    history: Memory
    shown: np.ndarray  # places in the plant's observation, as the next are
    private: np.ndarray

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

"""The records of experience: steps as played, transitions as stored, and a batch as sampled."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from rltrain.support.arrays import Array
from rltrain.support.errors import BadInput


class Steps(NamedTuple):
    """One step of a vector environment. Each array has a row for each environment.

    Checkpoints hold these fields by position, so their order is a stored format.
    """

    obs: Array  # the policy's input, with its history
    action: Array  # in [-1, 1]
    reward: np.ndarray
    next_obs: Array
    terminated: np.ndarray
    valid: np.ndarray  # false for an environment that made no transition
    ended: np.ndarray  # the indices of the environments whose episodes end here
    total: np.ndarray  # each episode's return so far
    length: np.ndarray  # each episode's number of steps so far
    info: np.ndarray | None = None  # a column for each name in env.keep_info


class Transitions(NamedTuple):
    """Transitions to store, one in each row. A transition may span n steps, or be relabelled."""

    obs: Array
    action: Array
    reward: np.ndarray
    next_obs: Array
    discount: np.ndarray  # gamma^n, or 0 after a termination
    successor: Array | None = None  # the observation one step after obs
    # The store for pictures joins an episode's steps itself, and needs the next two fields for it.
    copy: np.ndarray | None = None  # the index of the environment
    is_first: np.ndarray | None = None  # whether the step begins an episode
    info: np.ndarray | None = None  # summed as the rewards are

    def take(self, rows: Any) -> "Transitions":
        """Returns the transitions that an index or a mask selects."""
        columns: Any = (None if column is None else column[rows] for column in self)
        return Transitions._make(columns)


class KeptInfo(dict[str, Tensor]):
    """The entries of the steps' info that `env.keep_info` names."""

    def __missing__(self, name: str) -> Tensor:
        raise BadInput(f"Your agent reads batch.info[{name!r}]. Add 'env.keep_info=[{name}]'.")


@dataclass(frozen=True)
class Batch:
    """The transitions that one update learns from, one in each row.

    A transition spans n = `hparams.n_step` steps, which is 3 in preset=auto, or fewer at an
    episode's end. An agent gets the observations normalised, and the reward shifted and scaled.
    """

    obs: Tensor
    action: Tensor
    reward: Tensor  # the discounted sum of the n rewards
    next_obs: Tensor  # n steps after obs
    discount: Tensor  # gamma^n, or 0 after a termination
    successor: Tensor  # one step after obs, where `keeps_successor` says that something reads it
    info: KeptInfo = field(default_factory=KeptInfo, kw_only=True)  # summed as the rewards are

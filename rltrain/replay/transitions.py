"""Steps as they are played, and the transitions that replay keeps of them."""

from typing import Any, NamedTuple

import numpy as np

from rltrain.support.arrays import Array


class Steps(NamedTuple):
    """One step of a plant, with a row for each copy."""

    obs: Array  # the policy's input, with its history
    action: Array  # in [-1, 1]
    reward: np.ndarray
    next_obs: Array
    terminated: np.ndarray
    valid: np.ndarray  # false where there is no transition
    ended: np.ndarray  # the numbers of the copies whose episodes do not go on
    total: np.ndarray  # each episode's return so far
    length: np.ndarray  # and its steps
    info: np.ndarray | None = None  # a column for each name in env.keep_info


class Transitions(NamedTuple):
    """Rows of replay. One may sum several steps, or have a hindsight goal."""

    obs: Array
    action: Array
    reward: np.ndarray
    next_obs: Array
    discount: np.ndarray  # gamma^n, or 0 after a termination
    successor: Array | None = None  # one step after obs
    # For a store that joins an episode's steps itself:
    copy: np.ndarray | None = None
    is_first: np.ndarray | None = None
    info: np.ndarray | None = None  # summed as the rewards are

    def take(self, rows: Any) -> "Transitions":
        columns: Any = (None if column is None else column[rows] for column in self)
        return Transitions(*columns)

"""n-step returns: for live play, for logs, and for a store that sums at sampling."""

from collections.abc import Iterable
from typing import Any

from rltrain.support.arrays import Array


def n_step_return(
    reward: Array, later: Iterable[tuple[Array, Array]], gamma: float
) -> tuple[Array, Array]:
    """For each row: the discounted sum of its rewards, and the number of steps in that sum.

    `later` has an item for each further step: its rewards, and where it follows the step before.
    A row's sum stops for good where one does not.
    """
    length: Any = 1
    goes_on: Any = True
    for k, (later_reward, follows) in enumerate(later, start=1):
        goes_on = goes_on & follows
        reward = reward + goes_on * gamma**k * later_reward
        length = length + goes_on
    return reward, length

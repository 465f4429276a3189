"""Reads the reward that an environment gives."""

import math
from typing import Any

import numpy as np

from rltrain.support.errors import BadInput, RunFailed

FLOAT32_MAX = float(np.finfo(np.float32).max)


def as_reward(value: Any, name: str = "the reward") -> float:
    try:
        reward = float(value if isinstance(value, float) else np.asarray(value).item())
    except (TypeError, ValueError):
        raise BadInput(f"{name} is {value!r}. Return one number.") from None
    if not math.isfinite(reward):
        raise RunFailed(f"{name} is {reward}. Make the environment return finite rewards.")
    if abs(reward) > FLOAT32_MAX:
        raise RunFailed(
            f"{name} is {reward:g}, too large for a float32. If the plant has run away, end the "
            "episode before that; otherwise limit the reward."
        )
    return reward

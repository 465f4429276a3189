"""Finds out how a batch starts new episodes. A wrong guess would join two of them in one row.

next step   the step after an episode's end only resets that copy, so it is no transition
same step   the observation is the new episode's, and the last one may be in `info`
disabled    it waits to be told
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from rltrain.plants.batches import attribute
from rltrain.plants.wrappers import FINAL_KEYS
from rltrain.support.arrays import on_host
from rltrain.support.errors import BadInput

LONGEST_TRIAL = 5_000  # steps
DECLARE = "Set metadata['autoreset_mode'] to one of gymnasium.vector.AutoresetMode."
UNKNOWN = f"Trying this batch does not show how it starts new episodes. {DECLARE}"
# Makes a random step, and returns the rewards, where episodes have ended, and the info.
Step = Callable[[], tuple[np.ndarray, np.ndarray, Mapping[str, Any]]]


def declared(env: Any) -> AutoresetMode | None:
    mode = (attribute(env, "metadata") or {}).get("autoreset_mode")
    try:
        return mode and AutoresetMode(mode)
    except ValueError:
        raise BadInput(f"The batch's autoreset mode is {mode!r}. {DECLARE}") from None


def gives_last_observations(info: Mapping[str, Any]) -> bool:
    return any(info.get(key) is not None for key in FINAL_KEYS)


def by_trial(env: Any, step: Step, most_steps: int) -> AutoresetMode | None:
    """From the step after the first end of an episode, or None if there is none."""
    paid = []
    for _ in range(most_steps):
        reward, ended, info = step()
        paid.append(np.mean(reward != 0))
        if ended.any():
            break
    else:
        return None
    if gives_last_observations(info):
        return AutoresetMode.SAME_STEP
    reward, ended_again, _ = step()
    ages = attribute(env, "elapsed_steps")  # ManiSkill's, whose episodes may go on after their end
    goes_on = np.shape(ages) == ended.shape and (on_host(ages)[ended] > 1).all()
    if goes_on or (ended_again[ended].all() and len(paid) > 1):
        return AutoresetMode.DISABLED
    if reward[ended].any() or ended_again[ended].any():
        return AutoresetMode.SAME_STEP
    if np.mean(paid) > 0.99:  # so a step without a reward is no ordinary one
        return AutoresetMode.NEXT_STEP
    raise BadInput(UNKNOWN)

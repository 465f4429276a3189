"""Checks the flags that end a log's episodes, which are not always set as they should be."""

import numpy as np

from rltrain.data.logs.cells import Column, flags

JUMP = 5  # times the change of an ordinary step
LATE = "Each time limit is flagged a row late, so it is taken for the row before."


def after(is_set: np.ndarray, first: bool = False) -> np.ndarray:
    """For each row, whether the one before it is set."""
    return np.append(first, is_set[:-1])


def checked_flags(column: Column) -> np.ndarray:
    """0, 1, or NaN where the cell does not say."""
    values = flags(column)
    if (is_other := np.isfinite(values) & (values != 0) & (values != 1)).any():
        raise column.fault(int(np.argmax(is_other)), "but must be 0, 1, true or false. Correct it.")
    return values


def is_late(timeouts: np.ndarray, obs: np.ndarray, starts: np.ndarray | None = None) -> bool:
    """Whether the flags are on the first row of the next episode, and not on the last of their own.

    That shows in `starts`, the rows at which the episode's label changes, or else in the
    observation, which jumps at a reset.
    """
    rows = np.flatnonzero(timeouts[1:-1]) + 1
    if starts is not None and starts.any():
        return bool(len(rows)) and (starts[rows] & ~starts[rows + 1]).mean() > 0.8
    if len(rows) < 3:
        return False
    into, out_of = (np.abs(obs[rows + k] - obs[rows + k - 1]) for k in (0, 1))
    before = np.abs(obs[rows - 1] - obs[np.maximum(rows - 2, 0)])
    # One entry is enough: others, such as a speed, may change as much in a step as at a reset.
    is_jump = into > JUMP * np.maximum(before, out_of)
    return bool((is_jump.mean(axis=0) > 0.7).any())


def refuse_stuck(column: Column, is_set: np.ndarray, starts: np.ndarray | None) -> None:
    """A flag that stays set would make an episode of each row. Some episodes are that short."""
    is_again = is_set & after(is_set)
    if starts is not None:
        is_again &= ~starts
    elif is_set.all() or 3 * is_again.sum() < is_set.sum():
        return
    if is_again.any():
        raise column.fault(
            int(np.argmax(is_again)),
            "as it is in the row before, so the flag stays set. Set it in an episode's last row "
            "only, and remove the rows after that. If those are episodes of one step, number the "
            "episodes in a column, and name it with data.episode.",
        )


def is_time_limit(done: np.ndarray, starts: np.ndarray | None) -> bool:
    """Whether several episodes end with `done`, and all after the same number of rows."""
    is_new = after(done, first=True) if starts is None else after(done, first=True) | starts
    index = np.arange(len(done))
    lengths = (index - np.maximum.accumulate(np.where(is_new, index, 0)))[done]
    return len(lengths) > 1 and bool((lengths == lengths[0]).all())

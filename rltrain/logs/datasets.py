"""The readers of the data sets of offline RL: Minari's, and HDF5 files of flat arrays."""

import math
from collections.abc import Iterator
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from gymnasium import spaces
from minari.dataset.minari_storage import MinariStorage
from minari.storage.datasets_root_dir import get_dataset_path

from rltrain.logs.base import AFTER_GAP, FOLLOWS, NEW_EPISODE, Block, as_float32, rows_per_block
from rltrain.logs.episodes import LATE, is_late
from rltrain.policy.observations import Observations
from rltrain.support.errors import BadInput

# These are the names of the arrays in an HDF5 file.
NEEDED = ("observations", "actions", "rewards", "terminals")
ENDS = ("terminals", "timeouts", "episode_terminals")
VECTORS = ("observations", "actions", "next_observations")  # The others have one number a step.
KNOWN = tuple(dict.fromkeys(NEEDED + ENDS + VECTORS))
# Late timeouts are looked for in this many rows, which hold 20 episodes of the usual 1,000 steps.
HEAD_ROWS = 20_000
# HDF5 may cache this many bytes of an array, so that a compressed chunk is unpacked only once.
CACHE_BYTES = 2**23


class MinariSet:
    """Reads a Minari data set, with one block for each episode."""

    def __init__(self, folder: Path, expected: Observations | None) -> None:
        """`expected` is the environment's layout, which decides the order of a Dict's parts."""
        # Without the spaces, Minari would build the environment that the file names.
        metadata = MinariStorage.read_raw_metadata(folder)
        if not {"observation_space", "action_space"} <= metadata.keys():
            raise BadInput(
                f"{folder} does not state its spaces, and finding them would run the code that it "
                "names. If you trust it, open it with Minari and save it with its spaces."
            )
        self.storage = MinariStorage.read(folder)
        actions = self.storage.action_space
        if not isinstance(actions, spaces.Box):
            raise BadInput(f"{folder} has the actions {actions}. rltrain needs a Box of floats.")
        self.observations = Observations.of(self.storage.observation_space)
        if expected and len(self.observations.parts) > 1:
            if _sizes(self.observations) != _sizes(expected):
                raise BadInput(
                    f"{folder} observes {_sizes(self.observations)}, but the environment observes "
                    f"{_sizes(expected)}. Use the environment that the data come from."
                )
            self.observations = expected
        self.action_size = math.prod(actions.shape)
        self.estimated_rows = self.storage.total_steps
        self.remarks: list[str] = []

    def blocks(self) -> Iterator[Block]:
        start = 0
        for episode in self.storage.get_episodes(range(self.storage.total_episodes)):
            steps = np.arange(len(episode["rewards"]) + 1)
            action = as_float32(episode["actions"]).reshape(-1, self.action_size)
            obs = self._flat(episode["observations"])
            if not len(obs) == len(action) + 1 == len(steps):
                raise ValueError(f"episode {episode['id']} needs one more observation than steps")
            yield Block(  # The last row holds only the episode's last observation.
                obs=obs,
                action=np.pad(action, ((0, 1), (0, 0))),
                reward=np.pad(as_float32(episode["rewards"]).ravel(), (0, 1)),
                terminated=np.append(episode["terminations"], 0) != 0,
                begins=np.where(steps == 0, NEW_EPISODE, FOLLOWS),
                acted=steps < len(action),
                number=start + steps,
            )
            start += len(action)

    def _flat(self, observations: Any) -> np.ndarray:
        """Returns an episode's observations, which may be nested, with one flat row for each."""
        columns = []
        for part in self.observations.parts:
            values = reduce(getitem, part.path, observations)
            if not isinstance(part.space, spaces.Box):
                values = [spaces.flatten(part.space, value) for value in values]
            columns.append(as_float32(values).reshape(len(values), -1))
        return np.concatenate(columns, axis=1)


class FlatArrays:
    """Reads an HDF5 file whose arrays have a row for each step, as D4RL and d3rlpy write them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with h5py.File(path, "r") as file:
            shapes = {name: file[name].shape for name in KNOWN if _is_array(file.get(name))}
            missing = [name for name in NEEDED if name not in shapes]
            if missing:
                raise BadInput(f"{path} has no array {missing[0]}. It has: {', '.join(file)}.")
        self.names = list(shapes)
        self.estimated_rows = shapes["actions"][0]
        for name, shape in shapes.items():
            is_too_wide = name not in VECTORS and math.prod(shape[1:]) != 1
            if shape[0] != self.estimated_rows or is_too_wide:
                raise BadInput(
                    f"{path}: {name} has shape {shape}, but actions has {shapes['actions']}. "
                    "Give each array one row for each step."
                )
        self.observations = Observations.flat(shapes["observations"][1:] or (1,))
        self.action_size = math.prod(shapes["actions"][1:])
        self.remarks: list[str] = []

    def blocks(self) -> Iterator[Block]:
        size = rows_per_block(self.observations.size)
        first_begins = NEW_EPISODE
        with h5py.File(self.path, "r", rdcc_nbytes=CACHE_BYTES) as file:
            has_late_timeouts = self._has_late_timeouts(file)
            self.remarks = [LATE] if has_late_timeouts else []
            for start in range(0, self.estimated_rows, size):
                arrays = {name: _rows(file[name], start, size) for name in self.names}
                obs = arrays["observations"]
                next_obs = arrays.get("next_observations")
                if has_late_timeouts:
                    later = _rows(file["timeouts"], start + 1, size)
                    arrays["timeouts"] = np.pad(later, ((0, len(obs) - len(later)), (0, 0)))
                done = np.any([arrays[name][:, 0] for name in ENDS if name in arrays], axis=0)
                next_begins = np.where(done, NEW_EPISODE, FOLLOWS)
                if next_obs is not None:  # A gap follows a row that does not lead to the next row.
                    later = _rows(file["observations"], start + 1, size)
                    is_joined = np.zeros(len(obs), bool)
                    is_joined[: len(later)] = (next_obs[: len(later)] == later).all(axis=1)
                    next_begins[~done & ~is_joined] = AFTER_GAP
                block = Block(
                    obs=obs,
                    action=arrays["actions"],
                    reward=arrays["rewards"][:, 0],
                    terminated=arrays["terminals"][:, 0] != 0,
                    begins=np.append(first_begins, next_begins[:-1]),
                    acted=np.ones(len(obs), bool),
                    number=start + np.arange(len(obs)),
                )
                first_begins = next_begins[-1]
                if next_obs is not None:
                    block = block.with_last(next_obs, next_begins != FOLLOWS)
                yield block

    def _has_late_timeouts(self, file: h5py.File) -> bool:
        if "timeouts" not in self.names:
            return False
        timeouts = _rows(file["timeouts"], 0, HEAD_ROWS)[:, 0] != 0
        return is_late(timeouts, _rows(file["observations"], 0, HEAD_ROWS))


def minari_folder(path: Path) -> Path | None:
    """Returns the data folder of the Minari data set that a path or a local id names, if any."""
    if not path.exists():
        path = get_dataset_path(str(path))
    places = [path.parent] if path.name == "main_data.hdf5" else [path / "data", path]
    return next((place for place in places if (place / "metadata.json").is_file()), None)


def _sizes(observations: Observations) -> dict[str, int]:
    return {part.name: part.place.stop - part.place.start for part in observations.parts}


def _is_array(item: Any) -> bool:
    return isinstance(item, h5py.Dataset) and bool(item.shape)


def _rows(array: h5py.Dataset, start: int, count: int) -> np.ndarray:
    """Reads up to `count` rows of an array, as a float32 matrix."""
    return as_float32(array[start : start + count]).reshape(-1, math.prod(array.shape[1:]))

"""Reads a Minari data set."""

import math
from collections.abc import Iterator
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from minari.dataset.minari_storage import MinariStorage
from minari.storage.datasets_root_dir import get_dataset_path

from rltrain.logs.base import NEW_EPISODE, Block, as_float32
from rltrain.policy.observations import Observations
from rltrain.support.errors import BadInput


def folder_of(path: Path) -> Path | None:
    """The data folder of the set that a path or a local id names."""
    path = path if path.exists() else get_dataset_path(str(path))
    places = [path.parent] if path.name == "main_data.hdf5" else [path / "data", path]
    return next((place for place in places if (place / "metadata.json").is_file()), None)


class MinariSet:
    def __init__(self, folder: Path, expected: Observations | None) -> None:
        # Without the spaces, Minari would build the environment that the file names.
        if (
            not {"observation_space", "action_space"}
            <= MinariStorage.read_raw_metadata(folder).keys()
        ):
            raise BadInput(
                f"{folder} does not state its spaces, and finding them would run the code that it "
                "names. If you trust it, open it with Minari and save it with its spaces."
            )
        self.storage = MinariStorage.read(folder)
        if not isinstance(actions := self.storage.action_space, spaces.Box):
            raise BadInput(f"{folder} has the actions {actions}. rltrain needs a Box of floats.")
        own = Observations.of(self.storage.observation_space)
        if expected and len(own.parts) > 1 and _sizes(own) != _sizes(expected):
            raise BadInput(
                f"{folder} observes {_sizes(own)}, but the environment observes "
                f"{_sizes(expected)}. Use the environment that the data come from."
            )
        self.observations = expected if expected and len(own.parts) > 1 else own
        self.action_size, self.estimated_rows = math.prod(actions.shape), self.storage.total_steps
        self.remarks = list[str]()

    def most_rows(self) -> int:
        return self.estimated_rows

    def blocks(self) -> Iterator[Block]:
        start = 0
        for episode in self.storage.get_episodes(range(self.storage.total_episodes)):
            steps = np.arange(len(episode["rewards"]) + 1)
            action = as_float32(episode["actions"]).reshape(-1, self.action_size)
            obs = self._flat(episode["observations"])
            if not len(obs) == len(action) + 1 == len(steps):
                raise ValueError(f"episode {episode['id']} needs one more observation than steps")
            yield Block(
                obs,
                np.pad(action, ((0, 1), (0, 0))),
                np.pad(as_float32(episode["rewards"]).ravel(), (0, 1)),
                np.append(episode["terminations"], 0) != 0,
                (steps == 0) * NEW_EPISODE,
                steps < len(action),
                start + steps,
            )
            start += len(action)

    def _flat(self, observations: Any) -> np.ndarray:
        columns = []
        for part in self.observations.parts:
            values = reduce(getitem, part.path, observations)
            if not isinstance(part.space, spaces.Box):
                values = [spaces.flatten(part.space, value) for value in values]
            columns.append(as_float32(values).reshape(len(values), -1))
        return np.concatenate(columns, axis=1)


def _sizes(observations: Observations) -> dict[str, int]:
    return {part.name: part.place.stop - part.place.start for part in observations.parts}

"""Plays a policy or a controller, and writes what happens as a data set."""

import copy
from collections.abc import Iterable, Iterator
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import flatten_space
from gymnasium.vector.utils import concatenate, create_empty_array

from rltrain.envs.base import Environments
from rltrain.evaluation.rollout import Episode, Limit, rollout
from rltrain.logs.open import PARQUET, need_libraries
from rltrain.policy.base import Controller, Readings
from rltrain.support.arrays import derive
from rltrain.support.errors import BadInput
from rltrain.support.files import check_writable, make_folder, replacing
from rltrain.support.terminal import write_csv


class Recorded(NamedTuple):
    episode: Episode
    raw: list[Any]  # its observations, as the plant gave them

    def ends(self) -> tuple[np.ndarray, np.ndarray]:
        """For each step, whether the episode terminated there, and whether it was truncated."""
        episode = self.episode
        is_last = np.arange(len(episode.rewards)) == len(episode.rewards) - 1
        return is_last & episode.terminated, is_last & (episode.truncated or not episode.terminated)


def play(
    plant: Environments, controller: Controller, sigma: float, limit: Limit, first_seed: int
) -> Iterator[Recorded]:
    """`sigma` is that of Gaussian noise on actions that are scaled to [-1, 1]."""
    for seed in count(first_seed, plant.size):
        yield from _play_once(plant, controller, sigma, limit, seed)


def _play_once(
    plant: Environments, controller: Controller, sigma: float, limit: Limit, seed: int
) -> Iterator[Recorded]:
    rng, seen = np.random.default_rng(derive(seed, "record")), []

    def watch(readings: Readings) -> None:
        seen.append([copy.deepcopy(readings.raw(i)) for i in range(plant.size)])

    def disturb(actions: np.ndarray) -> np.ndarray:
        noisy = actions + sigma * plant.actions.radius * rng.standard_normal(actions.shape)
        return plant.simulator.source.reachable(plant.simulator.env, noisy)

    for i, episode in enumerate(rollout(plant, controller, [seed], limit, watch, disturb)):
        if episode and not episode.is_end_seen:  # so its last step is no transition
            episode = episode._replace(
                observations=episode.observations[:-1],
                actions=episode.actions[:-1],
                rewards=episode.rewards[:-1],
            )
        if episode and len(episode.rewards):
            yield Recorded(episode, [raw[i] for raw in seen[: len(episode.observations)]])


def check(to: Path) -> None:
    if to.exists():
        raise BadInput(f"{to} exists, and is left as it is. Choose another to=.")
    if to.suffix.lower() not in ("", ".csv", *PARQUET):
        raise BadInput(
            f"to={to} must end in .csv or .parquet, or name a Minari folder such as pid-v0."
        )
    if to.suffix.lower() != ".csv":
        need_libraries(f"to={to}")
    check_writable(to.parent, "to")


def write(episodes: Iterator[Recorded], plant: Environments, to: Path) -> None:
    episodes = chain([next(episodes)], episodes)  # a faulty controller leaves no folder behind
    make_folder(to.parent, "to")
    if not to.suffix:
        return _as_minari(episodes, plant, to)
    tables = (_columns(number, episode) for number, episode in enumerate(episodes))
    first = next(tables)
    if to.suffix.lower() == ".csv":
        rows = (
            row for table in chain([first], tables) for row in zip(*table.values(), strict=True)
        )
        return write_csv(to, chain([first], rows))
    import pyarrow.parquet

    whole = pyarrow.concat_tables(map(pyarrow.table, chain([first], tables)))
    with replacing(to) as partial:
        pyarrow.parquet.write_table(whole, partial)


def _columns(number: int, recorded: Recorded) -> dict[str, np.ndarray]:
    episode, (terminated, truncated) = recorded.episode, recorded.ends()
    steps = len(episode.rewards)
    return {
        "episode": np.full(steps, number),
        "step": np.arange(steps),
        **{f"observation_{i}": column for i, column in enumerate(episode.observations[:-1].T)},
        **{f"action_{i}": column for i, column in enumerate(episode.actions.T)},
        "reward": episode.rewards,
        "terminated": terminated.astype(int),
        "truncated": truncated.astype(int),
    }


def _as_minari(episodes: Iterable[Recorded], plant: Environments, to: Path) -> None:
    import minari
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    space, action_space = plant.simulator.observation_space, plant.simulator.action_space
    actions = flatten_space(action_space) if plant.actions.layout else action_space

    def buffer(recorded: Recorded) -> Any:
        episode, raw = recorded
        empty: Any = create_empty_array(space, len(raw))
        taken = episode.actions.reshape(-1, *plant.actions.low.shape)
        fields: Any = (
            concatenate(space, raw, empty),
            taken,
            episode.rewards.tolist(),
            *recorded.ends(),
        )
        return EpisodeBuffer(None, episode.seed, None, *fields, infos={})

    with replacing(to) as partial:
        partial.mkdir(exist_ok=True)
        storage = MinariStorage.new(
            partial.absolute() / "data", space, actions, jpeg_encoding=False
        )
        storage.update_metadata({"dataset_id": to.name, "minari_version": minari.__version__})
        storage.update_episodes(map(buffer, episodes))

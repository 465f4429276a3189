"""Plays a controller for `rltrain record`, and writes its episodes as CSV, Parquet or Minari."""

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
    """An episode, with its observations as the environment returned them."""

    episode: Episode
    raw: list[Any]

    def ends(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns for each step whether the episode terminated there, and whether it was cut."""
        episode = self.episode
        is_last = np.arange(len(episode.rewards)) == len(episode.rewards) - 1
        was_cut = episode.truncated or not episode.terminated
        return is_last & episode.terminated, is_last & was_cut


def play(
    envs: Environments, controller: Controller, sigma: float, limit: Limit, first_seed: int
) -> Iterator[Recorded]:
    """Yields episodes without end. Actions, scaled to [-1, 1], get Gaussian noise of `sigma`."""
    for seed in count(first_seed, envs.size):
        yield from _play_once(envs, controller, sigma, limit, seed)


def _play_once(
    envs: Environments, controller: Controller, sigma: float, limit: Limit, seed: int
) -> Iterator[Recorded]:
    rng = np.random.default_rng(derive(seed, "record"))
    seen = []

    def watch(readings: Readings) -> None:
        seen.append([copy.deepcopy(readings.raw(i)) for i in range(envs.size)])

    def disturb(actions: np.ndarray) -> np.ndarray:
        noisy = actions + sigma * envs.actions.radius * rng.standard_normal(actions.shape)
        return envs.simulator.source.reachable(envs.simulator.env, noisy)

    for i, episode in enumerate(rollout(envs, controller, [seed], limit, watch, disturb)):
        if episode is None:
            continue
        if not episode.is_end_seen:  # A step without its next observation is no transition.
            episode = episode._replace(
                observations=episode.observations[:-1],
                actions=episode.actions[:-1],
                rewards=episode.rewards[:-1],
            )
        if len(episode.rewards):
            yield Recorded(episode, [raw[i] for raw in seen[: len(episode.observations)]])


def check(to: Path) -> None:
    """Refuses a path that cannot take the recording, before any episode is played."""
    if to.exists():
        raise BadInput(f"{to} exists, and is left as it is. Choose another to=.")
    if to.suffix.lower() not in ("", ".csv", *PARQUET):
        raise BadInput(
            f"to={to} must end in .csv or .parquet, or name a Minari folder such as pid-v0."
        )
    if to.suffix.lower() != ".csv":
        need_libraries(f"to={to}")
    check_writable(to.parent, "to")


def write(episodes: Iterator[Recorded], envs: Environments, to: Path) -> None:
    """Writes the episodes as they are played, in the format that the suffix of `to` names."""
    first = next(episodes)  # A faulty controller fails here, and so leaves no folder behind.
    episodes = chain([first], episodes)
    make_folder(to.parent, "to")
    if not to.suffix:
        _write_minari(episodes, envs, to)
    elif to.suffix.lower() == ".csv":
        write_csv(to, _csv_rows(episodes))
    else:
        _write_parquet(episodes, to)


def _columns(number: int, recorded: Recorded) -> dict[str, np.ndarray]:
    episode = recorded.episode
    terminated, truncated = recorded.ends()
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


def _csv_rows(episodes: Iterable[Recorded]) -> Iterator[Iterable[Any]]:
    for number, recorded in enumerate(episodes):
        columns = _columns(number, recorded)
        if number == 0:
            yield list(columns)
        yield from zip(*columns.values(), strict=True)


def _write_parquet(episodes: Iterable[Recorded], to: Path) -> None:
    import pyarrow.parquet

    tables = [pyarrow.table(_columns(number, one)) for number, one in enumerate(episodes)]
    with replacing(to) as partial:
        pyarrow.parquet.write_table(pyarrow.concat_tables(tables), partial)


def _write_minari(episodes: Iterable[Recorded], envs: Environments, to: Path) -> None:
    import minari
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    observation_space = envs.simulator.observation_space
    action_space = envs.simulator.action_space
    if envs.actions.layout:
        action_space = flatten_space(action_space)

    def buffer(recorded: Recorded) -> Any:
        episode = recorded.episode
        empty: Any = create_empty_array(observation_space, len(recorded.raw))
        fields: dict[str, Any] = {
            "observations": concatenate(observation_space, recorded.raw, empty),
            "actions": episode.actions.reshape(-1, *envs.actions.low.shape),
            "rewards": episode.rewards.tolist(),
        }
        fields["terminations"], fields["truncations"] = recorded.ends()
        return EpisodeBuffer(seed=episode.seed, infos={}, **fields)

    with replacing(to) as partial:
        partial.mkdir(exist_ok=True)
        storage = MinariStorage.new(
            partial.absolute() / "data", observation_space, action_space, jpeg_encoding=False
        )
        storage.update_metadata({"dataset_id": to.name, "minari_version": minari.__version__})
        storage.update_episodes(map(buffer, episodes))

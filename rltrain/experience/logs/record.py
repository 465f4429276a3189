"""Plays a policy or a controller, and writes what happens as a data set."""

import copy
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import flatten_space
from gymnasium.vector.utils import concatenate, create_empty_array

from rltrain.envs.actions import refuse_nan
from rltrain.envs.environment import Environment
from rltrain.experience.logs.formats import PARQUET, need_libraries
from rltrain.policy.controller import Controller
from rltrain.policy.policy import Policy
from rltrain.support.errors import BadInput
from rltrain.support.files import check_writable, make_folder, replacing
from rltrain.support.seeding import derive
from rltrain.support.text import write_csv


class Recording(NamedTuple):
    """One episode. It has one more observation than actions."""

    seed: int
    observations: list[Any]
    actions: np.ndarray
    rewards: list[float]
    terminated: np.ndarray
    truncated: np.ndarray
    limited: int  # the controller's actions that lay outside the bounds


def play(
    env: Environment, player: Policy | Controller, sigma: float, cap: int, seed: int
) -> Recording:
    """`sigma` is that of Gaussian noise on actions that are scaled to [-1, 1]."""
    rng, inputs = np.random.default_rng(derive(seed, "record")), env.reset(seed)
    if isinstance(player, Controller):
        player.begin(env)
    observations, actions, rewards = [copy.deepcopy(env.raw)], [], list[float]()
    terminated = truncated = False
    while not (terminated or truncated or len(rewards) == cap):
        if isinstance(player, Controller):
            wanted = player.choose(env)
        else:
            refuse_nan(wanted := env.actions.scale(player.act(inputs)))
        low, high = env.actions.low, env.actions.high
        noise = sigma * env.actions.radius * rng.standard_normal(env.actions.size)
        actions.append((wanted + noise.reshape(low.shape)).clip(low, high).astype(low.dtype))
        inputs, reward, terminated, truncated, *_ = env.step_in_units(actions[-1])
        observations.append(copy.deepcopy(env.raw))
        rewards.append(reward)
    is_last = np.arange(len(rewards)) == len(rewards) - 1
    ends = is_last & terminated, is_last & (truncated or not terminated)
    limited = player.limited if isinstance(player, Controller) else 0
    return Recording(seed, observations, np.array(actions), rewards, *ends, limited)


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


def write(episodes: Iterator[Recording], env: Environment, to: Path) -> None:
    episodes = chain([next(episodes)], episodes)  # a faulty controller leaves no folder behind
    make_folder(to.parent, "to")
    if not to.suffix:
        return _as_minari(episodes, env, to)
    tables = (_columns(number, episode, env) for number, episode in enumerate(episodes))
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


def _columns(number: int, episode: Recording, env: Environment) -> dict[str, np.ndarray]:
    steps = len(episode.rewards)
    obs = np.array([env.observations.flatten(raw) for raw in episode.observations[:-1]])
    return {
        "episode": np.full(steps, number),
        "step": np.arange(steps),
        **{f"observation_{i}": column for i, column in enumerate(obs.T)},
        **{f"action_{i}": column for i, column in enumerate(episode.actions.reshape(steps, -1).T)},
        "reward": np.array(episode.rewards),
        "terminated": episode.terminated.astype(int),
        "truncated": episode.truncated.astype(int),
    }


def _as_minari(episodes: Iterable[Recording], env: Environment, to: Path) -> None:
    import minari
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    space = env.env.observation_space

    def buffer(episode: Recording) -> Any:
        seed, observations, actions, rewards, terminated, truncated, _ = episode
        empty: Any = create_empty_array(space, len(observations))
        fields: Any = (
            concatenate(space, observations, empty),
            actions,
            rewards,
            terminated,
            truncated,
            {},
        )
        return EpisodeBuffer(None, seed, None, *fields)

    with replacing(to) as partial:
        partial.mkdir(exist_ok=True)
        actions = flatten_space(env.action_space) if env.actions.layout else env.action_space
        storage = MinariStorage.new(
            partial.absolute() / "data", space, actions, jpeg_encoding=False
        )
        storage.update_metadata({"dataset_id": to.name, "minari_version": minari.__version__})
        storage.update_episodes(map(buffer, episodes))

"""What happened at each step of an episode, in the plant's units, and the figures that follow."""

import numpy as np

from rltrain.config.task import Task
from rltrain.evaluation.rollout import Episode
from rltrain.plants.base import Plant
from rltrain.plants.info import numbers
from rltrain.spaces.actions import SATURATED, Actions

Columns = dict[str, np.ndarray]


def columns(episode: Episode, plant: Plant) -> Columns:
    """A row holds an observation, the action taken then, and the reward and info it led to."""
    steps = np.arange(len(episode.rewards))
    table: Columns = {"step": steps}
    if plant.dt:
        table["time"] = (steps * plant.dt).round(12)
    for index in plant.observations.plain_entries():
        table[plant.observations.name(index)] = episode.observations[:-1, index].copy()
    table |= {f"action[{i}]": column for i, column in enumerate(episode.actions.T)}
    if plant.settings.plant:
        task = Task.of(plant.settings)
        names = ["step", "time", *task.observation_names(), *task.inputs]
        if len({*names, "reward", "controller", "seed"}) == len(names) + 3:  # or two would merge
            table = dict(zip(names, table.values(), strict=True))
    return table | {"reward": episode.rewards} | _info_columns(episode)


def figures(episode: Episode, plant: Plant) -> dict[str, float]:
    found = action_figures(episode.actions.astype(np.float64), plant.actions)
    given = {name: values[~np.isnan(values)] for name, values in _info_columns(episode).items()}
    found |= {name: float(values.mean()) for name, values in given.items()}
    return found | {f"last_{name}": float(values[-1]) for name, values in given.items()}


def _info_columns(episode: Episode) -> Columns:
    """With NaN at the steps that lack an entry."""
    table: Columns = {}
    for step, info in enumerate(episode.infos):
        for name, value in numbers(info):
            if name not in table:
                table[name] = np.full(len(episode.infos), np.nan)
            table[name][step] = value
    return table


def action_figures(actions: np.ndarray, bounds: Actions) -> dict[str, float]:
    """`actions` has a row for each step."""
    reach = np.abs(actions - bounds.centre)[:, bounds.radius > 0] / bounds.radius[bounds.radius > 0]
    changes = np.abs(np.diff(actions, axis=0))
    return {
        "action_effort": float(np.sqrt(np.mean(actions**2))),
        "action_change": float(changes.mean()) if changes.size else 0.0,
        "share_at_bound": float((reach > SATURATED).any(axis=1).mean()),
    }

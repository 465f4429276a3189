"""What happened at each step of an episode, in the plant's units, and the figures that follow."""

from typing import Any

import numpy as np

from rltrain.envs.actions import SATURATED, Actions
from rltrain.envs.environment import Environment
from rltrain.envs.info import numbers

Columns = dict[str, np.ndarray]


class Trace:
    """A row holds an observation, the action taken then, and the reward and info it led to."""

    def __init__(self, env: Environment) -> None:
        self.env, self.shown = env, env.observations.plain_entries()
        self.observations: list[np.ndarray] = []
        self.actions: list[np.ndarray] = []
        self.rewards: list[float] = []
        self.info: dict[str, dict[int, float]] = {}  # an entry may be missing at some steps

    def add(self, obs: np.ndarray, action: np.ndarray, reward: float, info: dict[str, Any]) -> None:
        for name, value in numbers(info):
            self.info.setdefault(name, {})[len(self.rewards)] = float(value)
        self.observations.append(obs[self.shown])
        self.actions.append(action.ravel())
        self.rewards.append(reward)

    def cut(self, length: int) -> None:
        del self.observations[length:], self.actions[length:], self.rewards[length:]
        kept = {name: {t: v for t, v in by.items() if t < length} for name, by in self.info.items()}
        self.info = {name: values for name, values in kept.items() if values}

    def figures(self) -> dict[str, float]:
        figures = action_figures(np.array(self.actions, np.float64), self.env.actions)
        for name, values in self.info.items():
            figures[name] = float(np.mean(list(values.values())))
        return figures | {f"last_{name}": v[max(v)] for name, v in self.info.items()}

    def columns(self) -> Columns:
        steps = np.arange(len(self.rewards))
        columns: Columns = {"step": steps}
        if self.env.step_seconds:
            columns["time"] = (steps * self.env.step_seconds).round(12)
        names = [self.env.observations.name(index) for index in self.shown]
        columns |= zip(names, np.array(self.observations).T, strict=True)
        columns |= {f"action[{i}]": row for i, row in enumerate(np.array(self.actions).T)}
        columns["reward"] = np.array(self.rewards)
        for name, values in self.info.items():
            columns[name] = np.array([values.get(step, np.nan) for step in range(len(steps))])
        return columns


def action_figures(actions: np.ndarray, bounds: Actions) -> dict[str, float]:
    """`actions` has a row for each step."""
    reach = np.abs(actions - bounds.centre)[:, bounds.radius > 0] / bounds.radius[bounds.radius > 0]
    changes = np.abs(np.diff(actions, axis=0))
    return {
        "action_effort": float(np.sqrt(np.mean(actions**2))),
        "action_change": float(changes.mean()) if changes.size else 0.0,
        "share_at_bound": float((reach > SATURATED).any(axis=1).mean()),
    }

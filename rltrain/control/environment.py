"""Presents a task's simulation as a Gymnasium environment, whose reward is minus the cost.

Agents that explore, such as TD3, learn through this, and every policy is scored through it. Only
training has domain randomisation.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from rltrain.control import scenarios
from rltrain.control.simulation import Simulation, open_simulation
from rltrain.control.task import Task
from rltrain.envs.make import Source
from rltrain.support.errors import BadInput

MOST_SCORED_AT_ONCE = 100  # rltrain's own simulation takes any number, so this only bounds memory.


class TaskSource(Source):
    """Builds a task's simulation in place of a Gymnasium environment."""

    @property
    def task(self) -> Task:
        return Task.of(self.settings)

    def check(self) -> None:
        task = self.task
        task.kind.find(task)

    def find(self) -> EnvSpec:
        return EnvSpec("Task")

    def known_spec(self) -> None:
        return None

    def make(self, spec: EnvSpec, training: bool, num_envs: int, extra: dict[str, Any]) -> Any:
        if extra:
            raise BadInput("A control task cannot be rendered. Add to=FOLDER for its plots.")
        simulation = open_simulation(self.settings, training)
        if simulation.follows_scenarios:
            return TaskVectorEnv(simulation, training, num_envs)
        return gym.wrappers.TimeLimit(TaskEnv(simulation, training), simulation.task.steps)

    @property
    def is_harmless_to_build(self) -> bool:
        """A plant that runs its own episodes might be a real machine."""
        return self.task.kind.follows_scenarios

    @property
    def most_scored_at_once(self) -> int:
        return MOST_SCORED_AT_ONCE

    def signal_names(self) -> list[str]:
        task = self.task
        return [*task.observation_names(), *task.inputs]

    def reachable(self, env: Any, actions: np.ndarray) -> np.ndarray:
        return env.unwrapped.simulation.actuators.reachable(actions)


class TaskVectorEnv(VectorEnv):
    """A simulation that follows scenarios. Its episodes end together, and are reset together."""

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012

    def __init__(self, simulation: Simulation, training: bool, num_envs: int) -> None:
        self.simulation = simulation
        self.num_envs = num_envs
        self.spread = simulation.task.spread if training else 0.0
        self.dt = simulation.task.dt
        self.max_episode_steps = simulation.task.steps
        self.single_observation_space, self.single_action_space = _spaces(simulation)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        seeds = range(seed, seed + self.num_envs)
        scenario = scenarios.drawn(self.simulation.model, seeds, self.spread)
        return self.simulation.begin(scenario), {}

    def step(self, actions: Any) -> Any:
        simulation = self.simulation
        obs = simulation.step(actions)
        rewards = -simulation.costs(simulation.t - 1)[0]
        terminated = np.zeros(self.num_envs, bool)
        truncated = np.full(self.num_envs, simulation.t == self.max_episode_steps)
        outputs = zip(simulation.task.outputs, simulation.outputs[simulation.t].T, strict=True)
        return obs, rewards, terminated, truncated, {"true": dict(outputs)}

    def close_extras(self, **kwargs: Any) -> None:
        self.simulation.model.close()


class TaskEnv(gym.Env):
    """An `EpisodicSimulation`, one episode at a time, since each ends when the plant says.

    It is scored by the plant's own reward. Training also pays for moves and for passing limits.
    """

    def __init__(self, simulation: Simulation, training: bool) -> None:
        self.simulation = simulation
        self.model: Any = simulation.model
        self.training = training
        self.spread = simulation.task.spread if training else 0.0
        self.dt = simulation.task.dt
        self.observation_space, self.action_space = _spaces(simulation)

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        scenario = scenarios.drawn(self.model, [seed], self.spread)
        return self.simulation.begin(scenario)[0], {}

    def step(self, action: Any) -> Any:
        simulation = self.simulation
        model = self.model
        obs = simulation.step(action[None])[0]
        reward = -simulation.costs(simulation.t - 1)[0, 0] if self.training else model.rewards[0]
        return obs, reward, model.terminated[0], model.truncated[0], model.info

    def close(self) -> None:
        self.model.close()


def _spaces(simulation: Simulation) -> tuple[gym.Space, gym.Space]:
    """Returns the spaces of one episode's observation and action."""
    size = len(simulation.task.observation_names())
    return (
        gym.spaces.Box(-np.inf, np.inf, (size,), np.float32),
        gym.spaces.Box(simulation.actions.low, simulation.actions.high, dtype=np.float64),
    )

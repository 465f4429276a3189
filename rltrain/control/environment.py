"""A task as a Gymnasium environment, whose reward is minus its cost."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from rltrain.config.schema import Env
from rltrain.control import scenarios
from rltrain.control.models.open import check, open_model
from rltrain.control.simulation import Simulation
from rltrain.control.task import Task
from rltrain.envs.make import Source
from rltrain.support.errors import BadInput, RltrainError, placed

MOST_SCORED_AT_ONCE = 100  # rltrain's own simulation takes any number, so this only bounds memory.


class TaskSource(Source):
    """Builds a task's simulation in place of a Gymnasium environment."""

    def check(self) -> None:
        check(self.settings)

    def find(self) -> EnvSpec:
        return EnvSpec("Task")

    def known_spec(self) -> None:
        return None

    def make(self, spec: EnvSpec, training: bool, num_envs: int, extra: dict[str, Any]) -> Any:
        if extra:
            raise BadInput("A control task cannot be rendered. Add to=FOLDER for its plots.")
        return make_task(self.settings, training, num_envs)

    @property
    def is_harmless_to_build(self) -> bool:
        return Task.of(self.settings).kind != "gymnasium"

    @property
    def most_scored_at_once(self) -> int:
        return MOST_SCORED_AT_ONCE

    def signal_names(self) -> list[str]:
        task = Task.of(self.settings)
        return [*task.observation_names(), *task.inputs]

    def reachable(self, env: Any, actions: np.ndarray) -> np.ndarray:
        return env.unwrapped.simulation.actuators.reachable(actions)


def make_task(settings: Env, training: bool, copies: int) -> Any:
    """In training it has the spread. A plant whose episodes end at its own times is no batch."""
    model = None
    try:
        with np.errstate(all="ignore"):
            model = open_model(settings, training)
            process = Simulation(model)
    except BaseException as error:
        if model:
            model.close()
        if isinstance(error, RltrainError) and settings.id not in str(error):
            placed(error, f"{settings.id}:")
        raise
    if process.environment:
        return gym.wrappers.TimeLimit(SingleTask(process, training), process.task.steps)
    return BatchedTask(process, training, copies)


def _spaces(process: Simulation) -> tuple[gym.Space, gym.Space]:
    size, actions = len(process.task.observation_names()), process.actions
    return (
        gym.spaces.Box(-np.inf, np.inf, (size,), np.float32),
        gym.spaces.Box(actions.low, actions.high, dtype=np.float64),
    )


class BatchedTask(VectorEnv):
    # All episodes end together, and then the whole batch is reset.
    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012

    def __init__(self, process: Simulation, training: bool, copies: int) -> None:
        self.simulation, self.num_envs, task = process, copies, process.task
        self.spread = task.spread if training else 0.0
        self.dt, self.max_episode_steps = task.dt, task.steps
        self.single_observation_space, self.single_action_space = spaces = _spaces(process)
        self.observation_space, self.action_space = (batch_space(s, copies) for s in spaces)

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        seeds = range(seed, seed + self.num_envs)
        return self.simulation.begin(scenarios.drawn(self.simulation.model, seeds, self.spread)), {}

    def step(self, actions: Any) -> Any:
        process = self.simulation
        obs = process.step(actions)
        is_last = np.full(self.num_envs, process.t == self.max_episode_steps)
        info = {"true": dict(zip(process.task.outputs, process.outputs[process.t].T, strict=True))}
        return obs, -process.costs(process.t - 1)[0], np.zeros_like(is_last), is_last, info

    def close_extras(self, **kwargs: Any) -> None:
        self.simulation.model.close()


class SingleTask(gym.Env):
    """It is scored by its own reward. Training also pays for moves and for passing limits."""

    def __init__(self, process: Simulation, training: bool) -> None:
        self.simulation, self.training, self.dt = process, training, process.task.dt
        self.observation_space, self.action_space = _spaces(process)

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        spread = self.simulation.task.spread if self.training else 0.0
        return self.simulation.begin(scenarios.drawn(self.simulation.model, [seed], spread))[0], {}

    def step(self, action: Any) -> Any:
        process, own = self.simulation, self.simulation.environment
        assert own
        obs = process.step(action[None])[0]
        reward = -process.costs(process.t - 1)[0, 0] if self.training else own.rewards[0]
        return obs, reward, own.terminated[0], own.truncated[0], own.info

    def close(self) -> None:
        self.simulation.model.close()

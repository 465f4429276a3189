"""A Gymnasium environment as a task's plant.

The task names entries of the environment's flat observation as outputs and setpoints, and entries
of its flat action as inputs. The environment keeps its own episodes and its own reward. One
instance of it is built for each episode that is played at the same time.
"""

import random
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import gymnasium as gym
import numpy as np

from rltrain.config.schema import Env
from rltrain.control.models.base import Draws, Model
from rltrain.control.task import Task
from rltrain.envs.make import Source, is_batch
from rltrain.envs.registry import load
from rltrain.envs.wrappers import as_reward
from rltrain.policy.actions import Actions
from rltrain.policy.observations import Observations
from rltrain.support.errors import BadInput

# If nothing gives an episode's length, a trial episode must reach its time limit within this many
# steps. The bound keeps an environment that has no limit from being stepped for ever.
LONGEST_TRIAL = 2_000
A_MACHINE = (
    "gives different results for the same seed, so it may be a real machine. Tuning needs "
    "thousands of episodes, so rltrain has sent it no action. Seed the simulator in reset(), or "
    "log the machine and use rltrain fit."
)


class GymModel(Model):
    """Beside the outputs, it keeps each episode's setpoints, last reward and end."""

    is_fast = False
    is_continuous = False
    is_lengthened = False  # The next episodes go on beyond the time limit, if the plant allows.

    def __init__(self, task: Task, settings: Env, training: bool) -> None:
        super().__init__(task)
        self.spec = load(task.plant)
        self.training = training
        self.settings = replace(settings, id=task.plant, num_envs=1)
        self.envs: list[Any] = []
        env = self._add_env()
        try:
            if is_batch(env):
                raise BadInput(f"{task.plant} is a vector environment. Name a single environment.")
            self.observations = Observations.of(env.observation_space)
            if not np.array_equal(self._reset(env, 0), self._reset(env, 0)):
                raise BadInput(f"{task.plant} {A_MACHINE}")
            self.input_entries = self._input_entries(env.action_space)
            self.actions = self._bounded_actions(env.action_space)
            self.task = self._completed_task(env)
            self.output_entries = [self._entry(output.at) for output in task.outputs.values()]
            self.setpoint_entries = self._setpoint_entries()
        except BaseException:
            self.close()
            raise

    def begin(self, draws: Draws, drive: np.ndarray) -> np.ndarray:
        while len(self.envs) < len(drive):
            self._add_env()
        seeded = zip(self.envs, draws.seeds.tolist(), strict=False)
        self.obs = np.array([self._reset(env, seed) for env, seed in seeded], float)
        self.terminated = np.zeros(len(drive), bool)
        self.truncated = np.zeros(len(drive), bool)
        self.is_overtime = np.zeros(len(drive), bool)
        return self.obs[:, self.output_entries]

    def step(self, time: float, spans: Sequence[float], drives: np.ndarray) -> np.ndarray:
        """An episode that is over keeps its last outputs, and gets no reward."""
        actions = drives[0][:, np.argsort(self.input_entries)]
        self.rewards = np.zeros(len(actions))
        for i in np.flatnonzero(self.is_running).tolist():
            action = self._shaped(actions[i])
            try:
                obs, reward, terminated, truncated, self.info = self.envs[i].step(action)
            except Exception:
                # A plant need not work beyond its time limit, where a table of setpoints may end.
                if not (self.is_overtime[i] or round(time / self.task.dt) >= self.task.steps):
                    raise
                self.truncated[i] = True
                continue
            self.obs[i] = self.observations.flatten(obs)
            self.rewards[i] = as_reward(reward)
            self.terminated[i] = terminated
            self.is_overtime[i] |= bool(truncated)
            self.truncated[i] = truncated and not self.is_lengthened
        return self.obs[:, self.output_entries]

    @property
    def is_running(self) -> np.ndarray:
        return ~(self.terminated | self.truncated)

    def abandon(self, episodes: np.ndarray) -> None:
        self.truncated = self.truncated | episodes

    def close(self) -> None:
        for env in self.envs:
            env.close()

    def _add_env(self) -> Any:
        self.envs.append(Source(self.settings).make(self.spec, self.training, 1, {}))
        return self.envs[-1]

    def _reset(self, env: Any, seed: int) -> np.ndarray:
        # A simulator may draw from the global generators in place of its own.
        random.seed(seed)
        np.random.seed(seed % 2**32)
        obs, _ = env.reset(seed=seed)
        return self.observations.flatten(obs)

    def _shaped(self, flat_action: np.ndarray) -> Any:
        return self.actions.shaped(self.actions.clip(flat_action))

    def _entry(self, at: Any) -> int:
        size = self.observations.size
        if at >= size:
            raise BadInput(f"`at: {at}` is out of range. Give an index from 0 to {size - 1}.")
        return at

    def _setpoint_entries(self) -> dict[int, int]:
        """Maps the index of each setpoint that the environment sets to its observation's entry."""
        outputs = list(self.task.outputs.values())
        setpoints = [outputs[i].setpoint for i in self.task.tracked]
        return {
            k: self._entry(setpoint["at"])
            for k, setpoint in enumerate(setpoints)
            if isinstance(setpoint, dict)
        }

    def _input_entries(self, space: gym.Space) -> list[int]:
        """Returns each input's entry in the flat action. Without `at`, the inputs go in order."""
        inputs = self.task.inputs.values()
        entries = [j if given.at is None else given.at for j, given in enumerate(inputs)]
        size = gym.spaces.flatdim(space)
        if sorted(entries) != list(range(size)):
            raise BadInput(f"the action has {size} entries. List an input for each, from `at: 0`.")
        return entries

    def _bounded_actions(self, space: gym.Space) -> Actions:
        """Narrows the action space to the bounds that the task gives its inputs."""
        flat: Any = gym.spaces.flatten_space(space)
        low = flat.low.astype(float)
        high = flat.high.astype(float)
        for (name, given), entry in zip(self.task.inputs.items(), self.input_entries, strict=True):
            lowest = low[entry] if given.min is None else given.min
            highest = high[entry] if given.max is None else given.max
            if np.isinf(lowest) or np.isinf(highest):
                raise BadInput(f"inputs.{name} needs min and max, since its action is unbounded.")
            if np.float32(lowest) < low[entry] or np.float32(highest) > high[entry]:
                raise BadInput(f"inputs.{name} must lie from {low[entry]:g} to {high[entry]:g}.")
            low[entry] = lowest
            high[entry] = highest
        return Actions.of(space, low.tolist(), high.tolist())

    def _completed_task(self, env: Any) -> Task:
        """Fills in the sample time, the duration and the inputs' bounds from the environment."""
        task = self.task
        dt = task.dt or 1.0
        own_dt = getattr(env.unwrapped, "dt", None)
        if isinstance(own_dt, Real):
            if task.dt and not np.isclose(float(own_dt), task.dt):
                raise BadInput(f"dt is {task.dt:g}, but {task.plant} has {own_dt}. Remove it.")
            dt = task.dt or float(own_dt)
        low = self.actions.flat_low.tolist()
        high = self.actions.flat_high.tolist()
        inputs = {
            name: replace(given, min=low[entry], max=high[entry])
            for (name, given), entry in zip(task.inputs.items(), self.input_entries, strict=True)
        }
        duration = task.duration or dt * self._time_limit(env)
        return replace(task, dt=dt, duration=duration, inputs=inputs)

    def _time_limit(self, env: Any) -> int:
        """Returns an episode's steps, by playing one if neither the settings nor the spec say."""
        declared = self.settings.max_episode_steps or self.spec.max_episode_steps
        if declared:
            return declared
        for steps in range(1, LONGEST_TRIAL):
            _, _, terminated, truncated, _ = env.step(self._shaped(self.actions.centre))
            if truncated:
                return steps
            if terminated:
                break
        raise BadInput(f"no time limit was found for {self.task.plant}. Give the task a duration.")

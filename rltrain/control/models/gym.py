"""A Gymnasium environment whose entries a task names. It keeps its own episodes and reward."""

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
from rltrain.envs.make import is_batch, make
from rltrain.envs.registry import load
from rltrain.envs.wrappers import as_reward
from rltrain.policy.actions import Actions
from rltrain.policy.observations import Observations
from rltrain.support.errors import BadInput

LONGEST = 2_000  # steps, within which an episode must end if nothing says when it does
A_MACHINE = (
    "does not repeat itself for one seed, as if it were a real machine. A task is tuned on "
    "thousands of episodes, so nothing was moved. Seed the simulator in reset(), or log the "
    "machine and use rltrain fit."
)


class GymModel(Model):
    is_fast = is_continuous = False

    def __init__(self, task: Task, settings: Env, training: bool) -> None:
        super().__init__(task)
        self.spec, self.training = load(task.plant), training
        self.settings = replace(settings, id=task.plant, num_envs=1)
        self.copies: list[Any] = []
        env = self._another()
        try:
            if is_batch(env):
                raise BadInput(f"{task.plant} is a batch. A task needs the single environment.")
            self.observations = Observations.of(env.observation_space)
            if not np.array_equal(self._reset(env, 0), self._reset(env, 0)):
                raise BadInput(f"{task.plant} {A_MACHINE}")
            self.actions, self.places = self._actions(env.action_space)
            self.task = self._completed(env)
        except BaseException:
            self.close()
            raise
        outputs = list(task.outputs.values())
        self.entries = [self._entry(output.at) for output in outputs]
        setpoints = enumerate(outputs[i].setpoint for i in task.tracked)
        self.goals = {k: self._entry(s["at"]) for k, s in setpoints if isinstance(s, dict)}

    def _another(self) -> Any:
        self.copies.append(make(self.spec, self.settings, self.training, 1))
        return self.copies[-1]

    def _entry(self, at: Any) -> int:
        if at >= (size := self.observations.size):
            raise BadInput(f"`at: {at}` is beyond the {size} entries, which count from 0.")
        return at

    def _actions(self, space: gym.Space) -> tuple[Actions, list[int]]:
        inputs, size = list(self.task.inputs.values()), gym.spaces.flatdim(space)
        places = [place if i.at is None else i.at for place, i in enumerate(inputs)]
        if sorted(places) != list(range(size)):
            raise BadInput(f"the action has {size} entries. List an input for each, from `at: 0`.")
        flat: Any = gym.spaces.flatten_space(space)
        low, high = flat.low.astype(float), flat.high.astype(float)
        for (name, i), place in zip(self.task.inputs.items(), places, strict=True):
            wanted = (
                low[place] if i.min is None else i.min,
                high[place] if i.max is None else i.max,
            )
            if np.isinf(wanted).any():
                raise BadInput(f"inputs.{name} needs min and max, since its action is unbounded.")
            if np.float32(wanted[0]) < low[place] or np.float32(wanted[1]) > high[place]:
                raise BadInput(f"inputs.{name} must lie from {low[place]:g} to {high[place]:g}.")
            low[place], high[place] = wanted
        return Actions.of(space, low.tolist(), high.tolist()), places

    def _completed(self, env: Any) -> Task:
        task, own = self.task, getattr(env.unwrapped, "dt", None)
        if isinstance(own, Real) and task.dt and not np.isclose(float(own), task.dt):
            raise BadInput(f"dt is {task.dt:g}, but {task.plant} has {own}. Remove it.")
        dt = task.dt or (float(own) if isinstance(own, Real) else 1.0)
        limit = self.settings.max_episode_steps or self.spec.max_episode_steps
        low, high = self.actions.flat_low.tolist(), self.actions.flat_high.tolist()
        inputs = {
            name: replace(i, min=low[place], max=high[place])
            for (name, i), place in zip(task.inputs.items(), self.places, strict=True)
        }
        duration = task.duration or dt * (limit or self._length(env))
        return replace(task, dt=dt, duration=duration, inputs=inputs)

    def _length(self, env: Any) -> int:
        for steps in range(1, LONGEST):
            *_, terminated, truncated, _ = env.step(self._action(self.actions.centre))
            if truncated:
                return steps
            if terminated:
                break
        raise BadInput(f"trying {self.task.plant} shows no time limit. Give the task a duration.")

    def _action(self, flat: np.ndarray) -> Any:
        return self.actions.shaped(self.actions.clip(flat))

    def _reset(self, env: Any, seed: int) -> np.ndarray:
        random.seed(seed)  # for a simulator that draws from the global generators
        np.random.seed(seed % 2**32)
        return self.observations.flatten(env.reset(seed=seed)[0])

    def begin(self, draws: Draws, drive: np.ndarray) -> np.ndarray:
        while len(self.copies) < len(drive):
            self._another()
        seeded = zip(self.copies, draws.seeds.tolist(), strict=False)
        self.seen = np.array([self._reset(env, seed) for env, seed in seeded], float)
        self.terminated, self.truncated = np.zeros((2, len(drive)), bool)
        return self.seen[:, self.entries]

    def step(self, time: float, spans: Sequence[float], drives: np.ndarray) -> np.ndarray:
        actions = drives[0][:, np.argsort(self.places)]
        self.rewards = np.zeros(len(actions))
        for i in np.flatnonzero(~(self.terminated | self.truncated)).tolist():
            raw, reward, terminated, truncated, self.info = self.copies[i].step(
                self._action(actions[i])
            )
            self.seen[i], self.rewards[i] = self.observations.flatten(raw), as_reward(reward)
            self.terminated[i], self.truncated[i] = terminated, truncated
        return self.seen[:, self.entries]

    def abandon(self, copies: np.ndarray) -> None:
        self.truncated = self.truncated | copies

    def close(self) -> None:
        for env in self.copies:
            env.close()

"""Plays one Gymnasium environment, in this process."""

from typing import Any, NamedTuple

import numpy as np

from rltrain.plants.info import plain, success
from rltrain.plants.rewards import as_reward
from rltrain.plants.simulator import Simulator
from rltrain.plants.wrappers import before_self_reset


class Result(NamedTuple):
    """Of a step."""

    obs: np.ndarray
    reward: float
    terminated: bool
    truncated: bool
    success: bool | None
    info: dict[str, Any]


class Single:
    """It takes a request and then answers it, as one in another process does."""

    def __init__(self, simulator: Simulator) -> None:
        self.simulator, self.env, self.boundary = simulator, simulator.env, simulator.boundary
        self.raw: Any = None
        self.wrappers_matter, self.close = simulator.wrappers_matter, simulator.close

    def request(self, method: str, argument: Any) -> None:
        self.method, self.argument = method, argument

    def answer(self) -> Any:
        return getattr(self, self.method)(self.argument)

    def reset(self, seed: int) -> np.ndarray:
        self.succeeded: bool | None = None
        self.has_stepped = False
        self.boundary.seed(seed)
        return self.boundary.call(self._reset, seed)

    def _reset(self, seed: int) -> np.ndarray:
        self.raw = self.env.reset(seed=seed)[0]
        return self.simulator.observations.flatten(self.raw)

    def step(self, action: np.ndarray) -> Result:
        """The process's modes are checked at an episode's first step and at its last."""
        call = self.boundary.call_again if self.has_stepped else self.boundary.call
        result, self.has_stepped = call(self._step, action), True
        if (result.terminated or result.truncated) and not self.boundary.own:
            self.boundary.restore_modes()
        return result

    def _step(self, action: np.ndarray) -> Result:
        simulator = self.simulator
        self.raw, reward, terminated, truncated, info = self.env.step(
            simulator.actions.shaped(action)
        )
        if info and (terminated or truncated):  # a wrapper may have reset it
            self.raw, info = before_self_reset(self.raw, info)
        obs = simulator.observations.flatten(self.raw)
        if not (self.succeeded and simulator.settings.success == "any"):
            self.succeeded = success(info) if info else None
        ending = bool(terminated), bool(truncated)
        return Result(obs, as_reward(reward), *ending, self.succeeded, plain(info) if info else {})

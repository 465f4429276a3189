"""Plays one Gymnasium environment, in this process or in a process of its own.

Both classes take a request and answer it later, so that several processes can step side by side.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector.utils import CloudpickleWrapper

from rltrain.config.schema import Env
from rltrain.envs.info import plain, success
from rltrain.envs.simulator import Simulator
from rltrain.envs.wrappers import as_reward, before_self_reset
from rltrain.support.errors import RunFailed
from rltrain.support.processes import Child, ChildDied, ChildRaised
from rltrain.support.signals import waiting


class Result(NamedTuple):
    """What one step of one environment gave."""

    obs: np.ndarray
    reward: float
    terminated: bool
    truncated: bool
    success: bool | None
    info: dict[str, Any]


class LocalEnv:
    """An environment in this process. It does the work when it is asked for the answer."""

    def __init__(self, simulator: Simulator) -> None:
        self.simulator = simulator
        self.env = simulator.env
        self.boundary = simulator.boundary
        self.wrappers_matter = simulator.wrappers_matter
        self.close = simulator.close
        self.raw: Any = None  # the last observation, as the environment gave it

    def request(self, method: str, argument: Any) -> None:
        self.method = method
        self.argument = argument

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
        """Only an episode's first and last steps check for changes to process-wide settings."""
        call = self.boundary.call_again if self.has_stepped else self.boundary.call
        result = call(self._step, action)
        self.has_stepped = True
        if (result.terminated or result.truncated) and not self.boundary.own:
            self.boundary.restore_modes()
        return result

    def _step(self, action: np.ndarray) -> Result:
        simulator = self.simulator
        shaped = simulator.actions.shaped(action)
        self.raw, reward, terminated, truncated, info = self.env.step(shaped)
        if info and (terminated or truncated):  # A wrapper may have reset the environment.
            self.raw, info = before_self_reset(self.raw, info)
        obs = simulator.observations.flatten(self.raw)
        if not (self.succeeded and simulator.settings.success == "any"):
            self.succeeded = success(info) if info else None
        return Result(
            obs=obs,
            reward=as_reward(reward),
            terminated=bool(terminated),
            truncated=bool(truncated),
            success=self.succeeded,
            info=plain(info) if info else {},
        )


class SubprocessEnv:
    """An environment in a child process. The next request replaces a child that has died."""

    def __init__(self, settings: Env, training: bool, seed: int, spec: EnvSpec) -> None:
        # Only this process may know the id or the class, so a spawned child gets the spec by value.
        by_value: Any = CloudpickleWrapper
        self.arguments = (settings, training, seed, by_value(lambda: spec))
        self.raw: Any = None
        self.wrappers_have_mattered = False
        self._start()

    def _start(self) -> None:
        self.child = Child(_ChildsEnv, *self.arguments, fork=True, ignores_signals=True)

    def wrappers_matter(self) -> bool:
        return self.wrappers_have_mattered

    def request(self, method: str, argument: Any) -> None:
        if self.child.pipe.closed:
            self._start()
        self.child.request("play", method, argument)

    def answer(self) -> Any:
        with waiting:
            try:
                result, self.raw, wrappers_matter = self.child.answer()
            except ChildRaised as error:
                raise RunFailed(f"your code raised:\n{error}") from None
            except ChildDied as death:
                self.close()
                raise RunFailed(
                    f"its process died with exit code {death.code}. To see why, repeat the command "
                    "with env.subprocess=false."
                ) from None
        self.wrappers_have_mattered |= wrappers_matter
        return result

    def close(self) -> None:
        self.child.close()


class _ChildsEnv:
    """The child's end of a `SubprocessEnv`."""

    def __init__(
        self, settings: Env, training: bool, seed: int, spec: Callable[[], EnvSpec]
    ) -> None:
        self.build = lambda: LocalEnv(Simulator(settings, training, seed, spec()))
        self.training = training
        self.env: LocalEnv | None = None

    def play(self, method: str, argument: Any) -> tuple[Any, Any, bool]:
        if self.env is None:  # The first request builds it, so that a failure is that one's answer.
            self.env = self.build()
        result = getattr(self.env, method)(argument)
        raw = None if self.training else self.env.raw  # Only a baseline needs the raw observation.
        return result, raw, self.env.wrappers_matter()

    def close(self) -> None:
        if self.env:
            self.env.close()

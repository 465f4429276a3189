"""Steps separate Gymnasium environments together, and gathers their results into an `Outcome`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np

from rltrain.envs.base import Environments, Outcome, Warn
from rltrain.envs.info import Infos, before_self_reset, numbers, plain, success
from rltrain.envs.simulator import Simulator
from rltrain.envs.wrappers import as_reward
from rltrain.support.errors import placed


class Result(NamedTuple):
    """What one step of one environment gave."""

    obs: np.ndarray
    reward: float
    terminated: bool
    truncated: bool
    success: bool | None
    info: dict[str, Any]


class Member(Protocol):
    """One of the environments: a `LocalEnv`, or a `SubprocessEnv` that holds one in a child.

    A request and its answer are two calls, so that several processes can step side by side.
    """

    raw: Any  # This is the latest observation, as the environment gave it.

    def request(self, method: str, argument: Any) -> None:
        """Asks for `reset` with a seed, or for `step` with an action."""

    def answer(self) -> Any:
        """Returns a reset's flat observation, or a step's `Result`."""

    def wrappers_matter(self) -> bool: ...

    def close(self) -> None: ...


class SyncEnvs(Environments):
    """Separate environments, of which each can be seeded, be reset and fail by itself."""

    def __init__(
        self, simulator: Simulator, members: Sequence[Member], warn: Warn, close: Callable[[], None]
    ) -> None:
        super().__init__(simulator, len(members), warn)
        self.members = members
        self._close = close
        self.lengths = [0] * self.size
        self.failed_resets: set[int] = set()
        # This result stands in for a step or a reset that failed.
        self.failed = Result(
            obs=np.zeros(self.observations.size, np.float32),
            reward=0.0,
            terminated=False,
            truncated=False,
            success=None,
            info={},
        )

    def reset(self, indices: np.ndarray, seeds: Iterable[int]) -> np.ndarray:
        for index, seed in zip(indices.tolist(), seeds, strict=False):
            self.members[index].request("reset", seed)
            self.lengths[index] = 0
        observations = []
        for index in indices.tolist():
            obs = self._answer(index)
            if obs is None:
                self.failed_resets.add(index)
                obs = self.failed.obs
            else:
                self.failed_resets.discard(index)
            observations.append(obs)
        return np.array(observations)

    def step(self, actions: np.ndarray) -> Outcome:
        for index, member in enumerate(self.members):
            if index not in self.failed_resets:
                member.request("step", actions[index])
        results = []
        done = []
        valid = []
        for index in range(self.size):
            result = None if index in self.failed_resets else self._answer(index)
            has_ended = result is not None and (result.terminated or result.truncated)
            if has_ended:
                self.failures.episode_ended()
            self.lengths[index] += 1
            results.append(result or self.failed)
            done.append(has_ended or result is None)
            valid.append(result is not None)
        obs, reward, terminated, truncated, success, infos = zip(*results, strict=True)
        return Outcome(
            obs=np.array(obs),
            reward=np.array(reward),
            terminated=_flags(terminated),
            truncated=_flags(truncated),
            done=_flags(tuple(done)),
            valid=_flags(tuple(valid)),
            success=success,
            infos=SeparateInfos(infos),
        )

    def _answer(self, index: int) -> Any:
        """Returns a member's answer, or None if it failed and its episode is to be skipped."""
        member = self.members[index]
        try:
            return member.answer()
        except Exception as error:
            if self.size > 1 or not isinstance(member, LocalEnv):
                placed(error, f"in environment {index},")
            self.failures.excuse(error, self.lengths[index])
        return None

    def raw(self, index: int) -> Any:
        return self.members[index].raw

    def parts(self) -> list[Environments]:
        parts: list[Environments] = []
        for member in self.members:
            # The whole still closes each member, and counts its failures.
            part = SyncEnvs(self.simulator, [member], self.failures.warn, close=lambda: None)
            part.failures = self.failures
            parts.append(part)
        return parts

    def wrappers_matter(self) -> bool:
        return self.simulator.wrappers_matter() or any(m.wrappers_matter() for m in self.members)

    def close(self) -> None:
        self._close()


class LocalEnv:
    """A `Member` in this process. It does the work when it is asked for the answer."""

    def __init__(self, simulator: Simulator) -> None:
        self.simulator = simulator
        self.env = simulator.env
        self.boundary = simulator.boundary
        self.raw: Any = None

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
        # Only an episode's first and last steps look for changes to the process's modes.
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
        if not (self.succeeded and simulator.settings.success == "any"):
            self.succeeded = success(info) if info else None
        return Result(
            obs=simulator.observations.flatten(self.raw),
            reward=as_reward(reward),
            terminated=bool(terminated),
            truncated=bool(truncated),
            success=self.succeeded,
            info=plain(info) if info else {},
        )

    def wrappers_matter(self) -> bool:
        return self.simulator.wrappers_matter()

    def close(self) -> None:
        self.simulator.close()


class SeparateInfos(Infos):
    """A plain info for each environment."""

    def __init__(self, infos: Sequence[dict[str, Any]]) -> None:
        self.infos = infos

    def of(self, index: int) -> dict[str, Any]:
        return self.infos[index]

    def totals(self) -> Iterator[tuple[str, float, int]]:
        for info in self.infos:
            if info:
                for name, value in numbers(info):
                    yield name, value, 1

    def column(self, name: str) -> np.ndarray:
        return np.array([dict(numbers(info)).get(name, np.nan) for info in self.infos], float)


@lru_cache(64)
def _flags(values: tuple[bool, ...]) -> np.ndarray:
    """Returns a shared array. Nearly all steps have the same flags, and a new array is slower."""
    return np.array(values)

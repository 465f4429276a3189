"""A plant that is made of separate Gymnasium environments."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import lru_cache
from typing import Any

import numpy as np

from rltrain.envs.base import Environments, Failures, Outcome
from rltrain.envs.info import Infos
from rltrain.envs.simulator import Simulator
from rltrain.envs.single import LocalEnv, Result, SubprocessEnv
from rltrain.support.errors import placed


class SyncEnvs(Environments):
    def __init__(
        self, simulator: Simulator, members: Sequence[LocalEnv | SubprocessEnv], failures: Failures
    ) -> None:
        super().__init__(simulator, len(members), failures)
        self.members, self.opened = members, ExitStack()  # the latter holds what it must close
        # Stands in for a step or a reset that failed.
        self.nothing = Result(
            np.zeros(self.observations.size, np.float32), 0.0, False, False, None, {}
        )
        self.failed_resets: set[int] = set()
        self.lengths = [0] * self.size

    def reset(self, copies: np.ndarray, seeds: Iterable[int]) -> np.ndarray:
        for copy, seed in zip(copies.tolist(), seeds, strict=False):
            self.members[copy].request("reset", seed)
            self.lengths[copy] = 0
        answers = {copy: self._answer(copy) for copy in copies.tolist()}
        self.failed_resets -= answers.keys()
        self.failed_resets |= {copy for copy, obs in answers.items() if obs is None}
        return np.array([self.nothing.obs if obs is None else obs for obs in answers.values()])

    def step(self, actions: np.ndarray) -> Outcome:
        for copy, member in enumerate(self.members):
            if copy not in self.failed_resets:
                member.request("step", actions[copy])
        rows = []
        for copy in range(self.size):
            result = None if copy in self.failed_resets else self._answer(copy)
            has_ended = result is None or result.terminated or result.truncated
            if result and has_ended:
                self.failures.episode_ended()
            self.lengths[copy] += 1
            rows.append((*(result or self.nothing), has_ended, result is not None))
        obs, reward, terminated, truncated, success, infos, done, valid = zip(*rows, strict=True)
        flags = _flags(terminated), _flags(truncated), _flags(done), _flags(valid)
        return Outcome(np.array(obs), np.array(reward), *flags, success, Infos(infos))

    def _answer(self, copy: int) -> Any:
        """None stands for a failure whose episode is to be skipped."""
        try:
            return self.members[copy].answer()
        except Exception as error:
            if self.size > 1 or isinstance(self.members[copy], SubprocessEnv):
                placed(error, f"in environment {copy},")
            self.failures.excuse(error, self.lengths[copy])
        return None

    def raw(self, copy: int) -> Any:
        return self.members[copy].raw

    def parts(self) -> list[Environments]:
        return [SyncEnvs(self.simulator, [member], self.failures) for member in self.members]

    def wrappers_matter(self) -> bool:
        return any(part.wrappers_matter() for part in (self.simulator, *self.members))

    def close(self) -> None:
        self.opened.close()


@lru_cache(64)
def _flags(values: tuple[bool, ...]) -> np.ndarray:
    """Nearly every step has the same ones, and making an array takes longer than finding it."""
    return np.array(values)

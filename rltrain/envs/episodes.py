"""The record of one environment's episodes. The one in progress is restored by replaying it."""

import zlib
from typing import Any, NamedTuple

import numpy as np

from rltrain.envs.environment import Outcome
from rltrain.support.seeding import derive

LONGEST_REPLAY = 100_000  # steps; a longer episode is not worth replaying, or recording


class Step(NamedTuple):
    obs: np.ndarray
    action: np.ndarray
    reward: float
    next_obs: np.ndarray
    terminated: bool
    truncated: bool
    info: dict[str, Any]
    episode_return: float  # up to and including this step
    episode_length: int
    success: bool | None = None

    @property
    def done(self) -> bool:
        return self.terminated or self.truncated


class Episodes:
    """Each episode has a reset seed of its own, so it does not depend on those before it."""

    def __init__(self, seed: int, index: int) -> None:
        self.run_seed, self.index = seed, index
        self.go_to(0)

    def go_to(self, episode: int) -> None:
        self.episode, self.total, self.length = episode, 0.0, 0
        self.actions = bytearray()
        self.checksums: list[int] = []  # of the observation before each action
        self.obs: np.ndarray | None = None  # until the environment has been reset

    @property
    def seed(self) -> int:
        return derive(self.run_seed, "episode", self.index, self.episode)

    def step(self, action: np.ndarray, outcome: Outcome) -> Step:
        """It is not yet part of the record."""
        assert self.obs is not None
        obs, reward, terminated, truncated, info, success = outcome
        so_far = self.total + reward, self.length + 1
        return Step(self.obs, action, reward, obs, terminated, truncated, info, *so_far, success)

    def record(self, step: Step) -> None:
        if step.done:
            return self.go_to(self.episode + 1)
        self.obs, self.total, self.length = step.next_obs, step.episode_return, step.episode_length
        if self.length <= LONGEST_REPLAY:
            self.actions += step.action.tobytes()
            self.checksums.append(checksum(step.obs))

    def state_dict(self) -> dict[str, Any]:
        actions = np.frombuffer(bytes(self.actions), np.float32)
        progress = {"episode": self.episode, "total": self.total, "length": self.length}
        rows = min(self.length, LONGEST_REPLAY)
        return progress | {
            "actions": actions.reshape(rows, -1 if rows else 0),
            "checksums": np.array(self.checksums, np.uint32),
            "obs": self.obs,
        }


def checksum(obs: np.ndarray) -> int:
    return zlib.crc32(obs.tobytes())

"""A plant that is made of separate Gymnasium environments."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from rltrain.plants.base import Outcome, Plant
from rltrain.plants.failures import Failures
from rltrain.plants.info import Infos
from rltrain.plants.remote import Remote
from rltrain.plants.simulator import Simulator
from rltrain.plants.single import Result, Single
from rltrain.support.errors import placed


class Copies(Plant):
    def __init__(
        self, simulator: Simulator, members: Sequence[Single | Remote], failures: Failures
    ) -> None:
        super().__init__(simulator, len(members), failures)
        self.members, self.opened = members, ExitStack()  # the latter holds what it must close
        # Stands in for a step or a reset that failed.
        self.nothing = Result(
            np.zeros(self.observations.size, np.float32), 0, False, False, None, {}
        )
        self.failed_resets: set[int] = set()
        self.lengths = [0] * self.size

    def reset(self, copies: np.ndarray, seeds: Iterable[int]) -> np.ndarray:
        answers = self._ask("reset", dict(zip(copies.tolist(), seeds, strict=False)))
        self.failed_resets -= answers.keys()
        self.failed_resets |= {copy for copy, obs in answers.items() if obs is None}
        return np.array([self.nothing.obs if obs is None else obs for obs in answers.values()])

    def step(self, actions: np.ndarray) -> Outcome:
        sound = {i: actions[i] for i in range(self.size) if i not in self.failed_resets}
        answers = self._ask("step", sound)
        rows = []
        for copy in range(self.size):
            result = answers.get(copy) or self.nothing
            is_step, has_ended = result is not self.nothing, result.terminated or result.truncated
            if has_ended:
                self.failures.episode_ended()
            rows.append((*result, has_ended or not is_step, is_step))
        obs, reward, terminated, truncated, success, infos, is_over, are_steps = zip(
            *rows, strict=True
        )
        flags = np.array((terminated, truncated, is_over, are_steps))
        return Outcome(np.array(obs), np.array(reward), *flags, success, Infos(infos))  # type: ignore[call-arg]

    def _ask(self, method: str, arguments: dict[int, Any]) -> dict[int, Any]:
        """None stands for a failure whose episode is to be skipped."""
        for copy, argument in arguments.items():
            self.members[copy].request(method, argument)
        answers = dict.fromkeys(arguments)
        for copy in arguments:
            self.lengths[copy] = self.lengths[copy] + 1 if method == "step" else 0
            try:
                answers[copy] = self.members[copy].answer()
            except Exception as error:
                if self.size > 1 or isinstance(self.members[copy], Remote):
                    placed(error, f"in environment {copy},")
                self.failures.excuse(error, self.lengths[copy])
        return answers

    def raw(self, copy: int) -> Any:
        return self.members[copy].raw

    def parts(self) -> list[Plant]:
        return [Copies(self.simulator, [member], self.failures) for member in self.members]

    def wrappers_matter(self) -> bool:
        return any(part.wrappers_matter() for part in (self.simulator, *self.members))

    def close(self) -> None:
        self.opened.close()

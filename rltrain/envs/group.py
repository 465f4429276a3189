"""The training environments, which step together.

Their records are kept in this process and change only in `record`. So however a simulator fails,
the group still stands as it did after the last good step.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rltrain.envs.episodes import LONGEST_REPLAY, Episodes, Step, checksum
from rltrain.envs.failures import Failures
from rltrain.envs.workers import Local, Remote
from rltrain.support.errors import placed


class EnvGroup:
    def __init__(
        self, workers: Sequence[Local | Remote], seed: int, failures: Failures, repeats: bool
    ) -> None:
        """`repeats` is false for a plant, such as a rig, whose resets differ for one seed."""
        self.workers, self.failures, self.repeats = workers, failures, repeats
        self.records = [Episodes(seed, index) for index in range(len(workers))]

    def observe(self) -> np.ndarray:
        """A row for each environment. Those whose episode has ended are reset first."""
        while due := {i: r.seed for i, r in enumerate(self.records) if r.obs is None}:
            for i, obs in self._ask("reset", due).items():
                if obs is None:
                    self.records[i].go_to(self.records[i].episode + 1)
                self.records[i].obs = obs
        return np.array([record.obs for record in self.records])

    def step(self, actions: Sequence[np.ndarray]) -> list[Step | None]:
        """None stands for a step that failed, and whose episode is to be skipped."""
        outcomes = self._ask("step", dict(enumerate(actions)))
        return [o and self.records[i].step(actions[i], o) for i, o in outcomes.items()]

    def record(self, steps: Sequence[Step | None]) -> None:
        for record, step in zip(self.records, steps, strict=True):
            if step is None:
                record.go_to(record.episode + 1)
                continue
            record.record(step)
            if step.done:
                self.failures.episode_ended()

    def _ask(self, method: str, arguments: dict[int, Any]) -> dict[int, Any]:
        for i, argument in arguments.items():
            self.workers[i].request(method, argument)
        answers = dict.fromkeys(arguments)
        for i in arguments:
            try:
                answers[i] = self.workers[i].answer()
            except Exception as error:
                if len(self.workers) > 1 or isinstance(self.workers[i], Remote):
                    placed(error, f"in environment {i},")
                self.failures.excuse(error, self.records[i].length)
        return answers

    def states(self) -> list[dict[str, Any]]:
        return [record.state_dict() for record in self.records]

    def restore(self, states: list[dict[str, Any]], replay: bool) -> list[str | None]:
        """For each environment: None if its saved episode goes on, else why a new one starts."""
        reasons = [_why_not(state, replay, self.repeats) for state in states]
        begun = [i for i, s in enumerate(states) if s["obs"] is not None and not reasons[i]]
        for record, state in zip(self.records, states, strict=True):
            record.go_to(state["episode"])
        self._replay({i: states[i] for i in begun})
        for i in begun:
            record, state = self.records[i], states[i]
            is_there = record.obs is not None and np.array_equal(record.obs, state["obs"])
            if not (
                is_there and (record.total, record.length) == (state["total"], state["length"])
            ):
                reasons[i] = f"replaying the episode gave other results after {record.length} steps"
        for record, state, reason in zip(self.records, states, reasons, strict=True):
            if reason:
                record.go_to(state["episode"] + 1)
        return reasons

    def _replay(self, states: dict[int, dict[str, Any]]) -> None:
        """An action is sent again only while the plant stands exactly where it did then."""
        records = self.records
        for i, obs in self._ask("reset", {i: records[i].seed for i in states}).items():
            records[i].obs = obs
        while due := {
            i: state["actions"][records[i].length]
            for i, state in states.items()
            if _is_on_track(records[i], state)
        }:
            for i, outcome in self._ask("step", due).items():
                if outcome:
                    records[i].record(records[i].step(due[i], outcome))
                else:
                    records[i].obs = None


def _is_on_track(record: Episodes, state: dict[str, Any]) -> bool:
    if record.obs is None or record.length >= len(state["actions"]):
        return False
    if state["checksums"] is None:  # a checkpoint of format 1 or 2 can be compared only at the end
        return True
    return checksum(record.obs) == state["checksums"][record.length]


def _why_not(state: dict[str, Any], replay: bool, repeats: bool) -> str | None:
    if not repeats and state["obs"] is not None:
        return "the plant does not repeat itself"
    if not replay and state["length"]:
        return "checkpoint.replay_episode is false"
    if state["length"] > LONGEST_REPLAY:
        return f"the episode is longer than {LONGEST_REPLAY:,} steps"
    return None

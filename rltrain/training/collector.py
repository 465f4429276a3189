"""Stands in for the collector where an algorithm learns from a log alone.

Explores the plant and hands what happens to replay.

The episodes in progress. A checkpoint restores a plant by running their actions again.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rltrain.envs.base import Environments, Outcome
from rltrain.policy.history import Memory
from rltrain.policy.normalizer import RunningMoments
from rltrain.replay.buffer import Replay
from rltrain.replay.n_step import Writer
from rltrain.replay.transitions import Steps, Transitions
from rltrain.support.arrays import Array, beside, with_rows
from rltrain.training.metrics import Monitor
from rltrain.training.noise import Exploration

# Beyond these, a tape is not worth keeping, or running again.
MOST_STEPS, MOST_BYTES = 100_000, 2**25
NO_COPIES = np.zeros(0, int)


class Tape:
    """All that a part of a plant has been told since it was seeded."""

    def __init__(self, seed: int) -> None:
        self.seed, self.actions = seed, bytearray()
        self.checksums: list[int] = []  # of the observations before each action

    def add(self, obs: np.ndarray, actions: np.ndarray) -> bool:
        """Returns whether it is still worth keeping."""
        self.actions += actions.tobytes()
        self.checksums.append(_checksum(obs))
        return len(self.checksums) <= MOST_STEPS and len(self.actions) <= MOST_BYTES


class Episodes:
    def __init__(self, plant: Environments, seed_of: Callable[[int, int], int]) -> None:
        """`seed_of` takes a copy and the number of its episode, which then depends on no other."""
        self.plant, self.seed_of, self.parts = plant, seed_of, plant.parts()
        width = plant.size // len(self.parts)
        self.places = [slice(start, start + width) for start in range(0, plant.size, width)]
        self.numbers, self.lengths = np.zeros((2, plant.size), int)
        self.totals = np.zeros(plant.size)
        self.obs: Array = None
        self.due = plant.all_copies  # those that wait for a reset
        self.tapes: list[Tape | None] = [None] * len(self.parts)

    def begin(self) -> Array:
        """Resets the copies that are due, and returns their observations."""
        due = self.due
        obs = self.plant.reset(due, map(self._seed, due.tolist()))
        self.obs = obs if len(due) == self.plant.size else with_rows(self.obs, due, obs)
        if isinstance(obs, np.ndarray):  # copying each step from a GPU would cost too much
            for part in self._whole_parts(due):
                self.tapes[part] = Tape(self._seed(self.places[part].start))
        self.due = NO_COPIES
        return obs

    def _seed(self, copy: int) -> int:
        return self.seed_of(copy, int(self.numbers[copy]))

    def _whole_parts(self, copies: np.ndarray) -> list[int]:
        width = self.plant.size // len(self.parts)
        return (np.bincount(copies // width) == width).nonzero()[0].tolist()

    def after(self, outcome: Outcome) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """What this step would lead to: the copies that need a reset, the returns, the lengths."""
        return outcome.done.nonzero()[0], self.totals + outcome.reward, self.lengths + 1

    def advance(self, actions: Array, obs: Array, after: tuple[np.ndarray, ...]) -> None:
        for part, tape in enumerate(self.tapes):
            if tape and not tape.add(self.obs[self.places[part]], actions[self.places[part]]):
                self.tapes[part] = None
        self.obs, (over, self.totals, self.lengths) = obs, after
        if len(over):
            self.end(over)

    def end(self, copies: np.ndarray) -> None:
        self.numbers[np.setdiff1d(copies, self.due)] += 1
        self.totals, self.lengths = (
            with_rows(self.totals, copies, 0),
            with_rows(self.lengths, copies, 0),
        )
        self.due = np.union1d(self.due, copies)

    def state_dict(self) -> dict[str, Any]:
        return {
            "numbers": self.numbers,
            "lengths": self.lengths,
            "totals": self.totals,
            "obs": self.obs,
            "due": self.due,
            "tapes": [tape and _tape_as_state(tape) for tape in self.tapes],
        }

    def restore(self, state: dict[str, Any], veto: str | None) -> dict[str, np.ndarray]:
        """Returns the copies whose episodes cannot go on, by reason. A `veto` holds for all."""
        self.numbers, self.lengths, self.totals = (
            state["numbers"],
            state["lengths"],
            state["totals"],
        )
        self.obs, self.due = state["obs"], state["due"]
        if len(state["tapes"]) != len(self.parts):
            veto = "the run began with separate environments, and they are one batch now"
        lost: dict[str, np.ndarray] = {}
        for part in set(range(len(self.parts))).difference(self._whole_parts(self.due)):
            if reason := veto or self._run_again(part, state["tapes"][part]):
                copies = self.plant.all_copies[self.places[part]]
                lost[reason] = np.append(lost.get(reason, NO_COPIES), copies)
        return lost

    def _run_again(self, part: int, saved: dict[str, Any] | None) -> str | None:
        """An action is sent again only while the plant stands exactly where it did then."""
        if saved is None:
            return "the plant has run too long since it was seeded, or runs on a GPU"
        plant, place = self.parts[part], self.places[part]
        again, shape = Episodes(plant, lambda *_: saved["seed"]), (plant.size, plant.actions.size)
        taped = np.frombuffer(saved["actions"], plant.actions.low.dtype).reshape(-1, *shape)
        checksums = saved["checksums"]  # which a migrated checkpoint lacks
        differs = "running the episode again gave other results after {} steps"
        again.begin()
        for step, actions in enumerate(taped):
            if len(again.due):
                again.begin()
            if checksums is not None and _checksum(again.obs) != checksums[step]:
                return differs.format(step)
            outcome = plant.step(actions)
            again.advance(actions, outcome.obs, again.after(outcome))
        if len(again.due) and not len(self.due):
            again.begin()
        is_there = np.array_equal(again.obs, self.obs[place])
        if not (is_there and np.array_equal(again.totals, self.totals[place])):
            return differs.format(len(taped))
        self.tapes[part] = again.tapes[0]
        return None


def _checksum(obs: np.ndarray) -> int:
    return zlib.crc32(obs.tobytes())


def _tape_as_state(tape: Tape) -> dict[str, Any]:
    actions = np.frombuffer(bytes(tape.actions), np.uint8)
    return {"seed": tape.seed, "actions": actions, "checksums": np.array(tape.checksums, np.uint32)}


@dataclass
class Collector:
    plant: Environments
    episodes: Episodes
    memory: Memory
    act: Callable[[Array], Array]  # from the policy's inputs to the actor's outputs
    noise: Exploration
    writer: Writer
    replay: Replay
    moments: RunningMoments | None
    observe_rewards: Callable[[Transitions], None] | None
    monitor: Monitor
    warmup_steps: int
    starts_trained: bool  # if so, the policy plays the warm-up too
    no_rerun: str | None  # why loading may not restore an episode by repeating its actions
    steps: int = 0
    largest_reward: float = 0.0
    inputs: Array = None  # the policy's, for the next step
    # The next actions, with and without noise. They are kept until the step has been made, so that
    # a run which is saved after a simulator's failure tries the very same step again.
    chosen: tuple[Array, Array | None] | None = None
    new_episodes: list[str] = field(default_factory=list)  # why loading could not restore them

    def collect(self) -> tuple[Steps, Outcome]:
        """A step of every copy."""
        # First comes all that runs the user's code. If that fails, nothing is half done.
        if len(self.episodes.due):
            self._begin_episodes()
        self.chosen = actions, noise_free = self.chosen or self._choose()
        in_units = self.plant.actions.scale(self.memory.command(self.inputs, actions))
        outcome = self.plant.step(in_units)
        next_inputs = self.memory.advance(self.inputs, actions, outcome.obs)
        over, *_ = after = self.episodes.after(outcome)
        results = outcome.reward, next_inputs, outcome.terminated, outcome.valid
        names = self.plant.settings.keep_info
        info = outcome.infos.kept(names, outcome.valid) if names else None
        steps = Steps(self.inputs, actions, *results, *after, info)
        transitions = self.writer.write(steps, outcome)

        self.episodes.advance(in_units, outcome.obs, after)
        self.inputs, self.chosen = next_inputs, None
        self.steps += self.plant.size
        if len(over):
            self.steps -= int(np.count_nonzero(~(outcome.valid | outcome.truncated)))
            self.noise.new_episodes(over)
        self._store(transitions)
        self.monitor.observe(steps, outcome, noise_free)
        return steps, outcome

    def _begin_episodes(self) -> None:
        due = self.episodes.due
        first = self.memory.start(self.episodes.begin())
        self.inputs = first if len(due) == self.plant.size else with_rows(self.inputs, due, first)

    def _choose(self) -> tuple[Array, Array | None]:
        """Random actions have no noise-free ones."""
        if self.steps < self.warmup_steps and not self.starts_trained:
            return beside(self.noise.random(), self.inputs), None
        outputs, after_warmup = self.act(self.inputs), max(self.steps - self.warmup_steps, 0)
        return self.noise.perturb(outputs, after_warmup), self.noise.noise_free(outputs)

    def _store(self, batches: list[Transitions]) -> None:
        for rows in batches:
            if not len(rows.reward):
                continue
            self.replay.add(rows)
            self.largest_reward = max(self.largest_reward, *map(abs, rows.reward.tolist()))
            if self.moments:
                self.moments.observe(rows.obs)
            if self.observe_rewards:
                self.observe_rewards(rows)

    @property
    def sigma(self) -> float:
        return self.noise.sigma(max(self.steps - self.warmup_steps, 0))

    @property
    def skipped(self) -> int:
        return self.plant.failures.count

    def give_up(self, copies: np.ndarray) -> None:
        """Their episodes end here, as if their time had run out."""
        self._store(self.writer.cut(copies))
        self.episodes.end(copies)
        self.noise.new_episodes(copies)
        self.chosen = None

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "largest_reward": self.largest_reward,
            "inputs": self.inputs,
            "chosen": self.chosen,
            "skipped": self.skipped,
            "moments": self.moments and self.moments.state_dict(),
            "episodes": self.episodes.state_dict(),
            "noise": self.noise.state_dict(),
            "writer": self.writer.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps, self.largest_reward = state["steps"], state["largest_reward"]
        self.inputs, self.chosen = state["inputs"], state["chosen"]
        self.plant.failures.count = state["skipped"]
        if self.moments and state["moments"]:
            self.moments.load_state_dict(state["moments"])
        self.noise.load_state_dict(state["noise"])
        self.writer.load_state_dict(state["writer"])
        for reason, copies in self.episodes.restore(state["episodes"], self.no_rerun).items():
            self.new_episodes.append(reason)
            self.give_up(copies)

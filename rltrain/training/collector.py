"""Collects experience: acts with exploration noise, steps the environments, and fills replay.

A simulator's state cannot be saved in general. So a checkpoint holds the seed and the actions of
each episode in progress, and a resumed run plays those actions again to get back to that state.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rltrain.envs.base import Environments, Outcome
from rltrain.envs.info import Infos
from rltrain.policy.actions import SATURATED
from rltrain.policy.history import Memory
from rltrain.policy.normalizer import RunningMoments
from rltrain.replay.buffer import Replay
from rltrain.replay.n_step import Writer
from rltrain.replay.transitions import Steps, Transitions
from rltrain.support.arrays import Array, beside, on_host, with_rows
from rltrain.support.state import Stateful
from rltrain.training.noise import Exploration, Limits

MOST_TAPED_STEPS = 100_000  # A longer tape would make a resume slow, so it is dropped.
MOST_TAPED_BYTES = 2**25  # A larger tape would swell each checkpoint, so it is dropped too.
NO_ENVS = np.zeros(0, int)
DIFFERS = "running the episode again gave other results after {} steps"


@dataclass
class Collector:
    """Makes the training steps. Each array has a row for each environment."""

    envs: Environments
    episodes: "Episodes"
    memory: Memory
    act: Callable[[Array], Array]  # This maps the network's inputs to the actor's outputs.
    noise: Exploration
    limits: Limits | None  # Only a real machine has these.
    writer: Writer  # This turns steps into transitions: n-step returns, or hindsight goals.
    replay: Replay
    moments: RunningMoments | None
    observe_rewards: Callable[[Transitions], None] | None
    monitor: "Monitor"
    warmup_steps: int
    starts_trained: bool  # A trained policy plays the warm-up, in place of random actions.
    why_no_rerun: str | None  # With a reason here, a resume starts new episodes.
    largest_reward: float

    steps: int = 0
    inputs: Array = None  # The network gets these at the next step.
    # The next actions, with and without noise, are kept until the step has been made. A run that
    # is saved after a simulator's failure then tries the very same step again.
    chosen: tuple[Array, Array | None] | None = None
    why_restarted: list[str] = field(default_factory=list)  # A resume lost episodes for these.

    def collect(self) -> tuple[Steps, Outcome]:
        """Steps every environment once, and stores the transitions that this completes."""
        # All that runs the user's code comes first, so that a failure leaves nothing half done.
        if len(self.episodes.to_reset):
            self._begin_episodes()
        self.chosen = self.chosen or self._choose_actions()
        actions, noise_free = self.chosen
        in_units = self.envs.actions.scale(self.memory.command(self.inputs, actions))
        outcome = self.envs.step(in_units)
        progress = self.episodes.preview(outcome)
        kept_names = self.envs.settings.keep_info
        steps = Steps(
            obs=self.inputs,
            action=actions,
            reward=outcome.reward,
            next_obs=self.memory.advance(self.inputs, actions, outcome.obs),
            terminated=outcome.terminated,
            valid=outcome.valid,
            ended=progress.ended,
            total=progress.totals,
            length=progress.lengths,
            info=outcome.infos.kept(kept_names, outcome.valid) if kept_names else None,
        )
        transitions = self.writer.write(steps, outcome)

        self.episodes.advance(in_units, outcome.obs, progress)
        self.inputs = steps.next_obs
        self.chosen = None
        self.steps += self.envs.size
        if len(progress.ended):
            has_failed = ~(outcome.valid | outcome.truncated)
            self.steps -= int(np.count_nonzero(has_failed))
            self.noise.new_episodes(progress.ended)
        self._store(transitions)
        self.monitor.observe(steps, outcome, noise_free)
        return steps, outcome

    def _begin_episodes(self) -> None:
        to_reset = self.episodes.to_reset
        first = self.memory.start(self.episodes.begin())
        is_all = len(to_reset) == self.envs.size
        self.inputs = first if is_all else with_rows(self.inputs, to_reset, first)

    def _choose_actions(self) -> tuple[Array, Array | None]:
        """Returns the actions in [-1, 1], and the same without noise unless they are random."""
        if self.steps < self.warmup_steps and not self.starts_trained:
            actions = beside(self.noise.random(), self.inputs)
            noise_free = None
        else:
            outputs = self.act(self.inputs)
            actions = self.noise.perturb(outputs, max(self.steps - self.warmup_steps, 0))
            noise_free = self.noise.noise_free(outputs)
        if self.limits:
            actions = self.limits.apply(actions, noise_free, self.sigma, self.steps)
        return actions, noise_free

    def _store(self, batches: list[Transitions]) -> None:
        for transitions in batches:
            if not len(transitions.reward):
                continue
            self.replay.add(transitions)
            self.largest_reward = max(self.largest_reward, *map(abs, transitions.reward.tolist()))
            if self.moments:
                self.moments.observe(transitions.obs)
            if self.observe_rewards:
                self.observe_rewards(transitions)

    @property
    def sigma(self) -> float:
        """The exploration noise's standard deviation at this step."""
        return self.noise.sigma(max(self.steps - self.warmup_steps, 0))

    def end_episodes(self, indices: np.ndarray) -> None:
        """Ends the episodes of these environments here, as if their time had run out."""
        self._store(self.writer.cut(indices))
        self.episodes.end(indices)
        self.noise.new_episodes(indices)
        self.chosen = None

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "largest_reward": self.largest_reward,
            "inputs": self.inputs,
            "chosen": self.chosen,
            "skipped": self.envs.failures.count,
            "moments": self.moments.state_dict() if self.moments else None,
            "episodes": self.episodes.state_dict(),
            "noise": self.noise.state_dict(),
            "writer": self.writer.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = state["steps"]
        self.largest_reward = state["largest_reward"]
        self.inputs = state["inputs"]
        self.chosen = state["chosen"]
        self.envs.failures.count = state["skipped"]
        if self.moments and state["moments"]:
            self.moments.load_state_dict(state["moments"])
        self.noise.load_state_dict(state["noise"])
        self.writer.load_state_dict(state["writer"])
        for reason, indices in self.episodes.restore(state["episodes"], self.why_no_rerun).items():
            self.why_restarted.append(reason)
            self.end_episodes(indices)


class Progress(NamedTuple):
    """How the episodes stand after a step."""

    ended: np.ndarray  # These environments need a reset.
    totals: np.ndarray  # These are the returns so far.
    lengths: np.ndarray


class Episodes:
    """Follows the episodes in progress, seeds new ones, and restores them from a checkpoint.

    A part is a set of environments that are seeded together: a single one, or a whole vector
    environment. Each part has a tape of its own.
    """

    def __init__(self, envs: Environments, seed_of: Callable[[int, int], int]) -> None:
        """`seed_of` takes an environment's index and the number of its episode."""
        self.envs = envs
        self.seed_of = seed_of
        self.parts = envs.parts()
        self.part_size = envs.size // len(self.parts)
        self.places = [slice(i, i + self.part_size) for i in range(0, envs.size, self.part_size)]
        self.tapes: list[Tape | None] = [None] * len(self.parts)
        self.numbers = np.zeros(envs.size, int)  # Each environment has ended this many episodes.
        self.lengths = np.zeros(envs.size, int)
        self.totals = np.zeros(envs.size)
        self.obs: Array = None
        self.to_reset = envs.all_copies

    def begin(self) -> Array:
        """Resets the environments that wait for it, and returns their observations."""
        indices = self.to_reset
        obs = self.envs.reset(indices, map(self._seed, indices.tolist()))
        self.obs = obs if len(indices) == self.envs.size else with_rows(self.obs, indices, obs)
        if isinstance(obs, np.ndarray):  # A tape would have to copy each step from a GPU.
            for part in self._whole_parts(indices):
                self.tapes[part] = Tape(self._seed(self.places[part].start))
        self.to_reset = NO_ENVS
        return obs

    def _seed(self, index: int) -> int:
        return self.seed_of(index, int(self.numbers[index]))

    def _whole_parts(self, indices: np.ndarray) -> list[int]:
        """Returns the parts that have all their environments among these."""
        counts = np.bincount(indices // self.part_size)
        return (counts == self.part_size).nonzero()[0].tolist()

    def preview(self, outcome: Outcome) -> Progress:
        """Returns how the episodes will stand after this step, and changes nothing."""
        return Progress(
            ended=outcome.done.nonzero()[0],
            totals=self.totals + outcome.reward,
            lengths=self.lengths + 1,
        )

    def advance(self, actions: Array, obs: Array, progress: Progress) -> None:
        """Takes in the step that `preview` has seen."""
        for part, tape in enumerate(self.tapes):
            if tape:
                tape.add(self.obs[self.places[part]], actions[self.places[part]])
                if len(tape.checksums) > MOST_TAPED_STEPS or len(tape.actions) > MOST_TAPED_BYTES:
                    self.tapes[part] = None
        self.obs = obs
        self.totals = progress.totals
        self.lengths = progress.lengths
        if len(progress.ended):
            self.end(progress.ended)

    def end(self, indices: np.ndarray) -> None:
        self.numbers[np.setdiff1d(indices, self.to_reset)] += 1
        self.totals = with_rows(self.totals, indices, 0)
        self.lengths = with_rows(self.lengths, indices, 0)
        self.to_reset = np.union1d(self.to_reset, indices)

    def state_dict(self) -> dict[str, Any]:
        return {
            "numbers": self.numbers,
            "lengths": self.lengths,
            "totals": self.totals,
            "obs": self.obs,
            "due": self.to_reset,
            "tapes": [tape.state_dict() if tape else None for tape in self.tapes],
        }

    def restore(self, state: dict[str, Any], why_not: str | None) -> dict[str, np.ndarray]:
        """Returns the environments whose episodes cannot go on, by reason.

        With a reason in `why_not`, no episode is played again.
        """
        self.numbers = state["numbers"]
        self.lengths = state["lengths"]
        self.totals = state["totals"]
        self.obs = state["obs"]
        self.to_reset = state["due"]
        if len(state["tapes"]) != len(self.parts):
            why_not = "the run began with separate environments, and now has a vector environment"
        lost: dict[str, np.ndarray] = {}
        for part in set(range(len(self.parts))).difference(self._whole_parts(self.to_reset)):
            reason = why_not or self._rerun(part, state["tapes"][part])
            if reason:
                indices = self.envs.all_copies[self.places[part]]
                lost[reason] = np.append(lost.get(reason, NO_ENVS), indices)
        return lost

    def _rerun(self, part: int, tape: dict[str, Any] | None) -> str | None:
        """Plays a saved tape on a part. Returns the reason if that does not restore its state."""
        if tape is None:
            return "the environment has run too long since it was seeded, or runs on a GPU"
        envs = self.parts[part]
        numbers = np.frombuffer(tape["actions"], envs.actions.low.dtype)
        taped_actions = numbers.reshape(-1, envs.size, envs.actions.size)
        checksums = tape["checksums"]  # A migrated checkpoint has none.
        rerun = Episodes(envs, lambda *_: tape["seed"])
        rerun.begin()
        for step, actions in enumerate(taped_actions):
            if len(rerun.to_reset):
                rerun.begin()
            # An old action could harm real hardware that stands elsewhere than it did then.
            if checksums is not None and zlib.crc32(rerun.obs.tobytes()) != checksums[step]:
                return DIFFERS.format(step)
            outcome = envs.step(actions)
            rerun.advance(actions, outcome.obs, rerun.preview(outcome))
        if len(rerun.to_reset) and not len(self.to_reset):
            rerun.begin()
        has_same_obs = np.array_equal(rerun.obs, self.obs[self.places[part]])
        has_same_totals = np.array_equal(rerun.totals, self.totals[self.places[part]])
        if not (has_same_obs and has_same_totals):
            return DIFFERS.format(len(taped_actions))
        self.tapes[part] = rerun.tapes[0]
        return None


class Tape:
    """A part's seed, its actions since then, and a checksum of the observations before each."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.actions = bytearray()
        self.checksums: list[int] = []

    def add(self, obs: np.ndarray, actions: np.ndarray) -> None:
        self.actions += actions.tobytes()
        self.checksums.append(zlib.crc32(obs.tobytes()))

    def state_dict(self) -> dict[str, Any]:
        return {
            "seed": self.seed,
            "actions": np.frombuffer(bytes(self.actions), np.uint8),
            "checksums": np.array(self.checksums, np.uint32),
        }


class Monitor(Stateful):
    """Averages the returns, the actions and the numbers in `info` from one log to the next."""

    SAVED = ("sums", "actions", "recent_return")

    def __init__(self) -> None:
        self.sums: dict[str, list[float]] = {}  # Each tag has a total and a count.
        self.actions: list[Array] = []  # These are the actions without their noise.
        self.recent_return: float | None = None

    def observe(self, steps: Steps, outcome: Outcome, noise_free: Array | None) -> None:
        if noise_free is not None:
            self.actions.append(noise_free)
        self.observe_infos(outcome.infos)
        if len(steps.ended):
            self._observe_ends(steps, outcome)

    def observe_infos(self, infos: Infos) -> None:
        for tag, total, count in infos.totals():
            self._add(tag, total, count)

    def _observe_ends(self, steps: Steps, outcome: Outcome) -> None:
        """An episode that has failed is neither terminated nor truncated, and does not count."""
        ended = (outcome.terminated | outcome.truncated).nonzero()[0]
        if len(ended):
            self._add("train/return", float(steps.total[ended].sum()), len(ended))
            self._add("train/length", float(steps.length[ended].sum()), len(ended))
        flags = [outcome.success[i] for i in ended]
        successes = [flag for flag in flags if flag is not None]
        if successes:
            self._add("train/success_rate", sum(successes), len(successes))

    def _add(self, tag: str, total: float, count: int) -> None:
        entry = self.sums.setdefault(tag, [0.0, 0])
        entry[0] += total
        entry[1] += count

    def _all_actions(self) -> np.ndarray:
        return np.concatenate([on_host(actions) for actions in self.actions])

    def take_means(self) -> dict[str, float]:
        """Returns each tag's mean since the last call."""
        means = {tag: total / count for tag, (total, count) in self.sums.items()}
        if self.actions:
            actions = self._all_actions()
            means["actor/saturation"] = float(np.mean(np.abs(actions) > SATURATED))
            means["actor/offset"] = float(np.abs(actions.mean(axis=0)).mean())
        self.sums = {}
        self.actions = []
        self.recent_return = means.get("train/return", self.recent_return)
        return means

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"actions": [self._all_actions()] if self.actions else []}

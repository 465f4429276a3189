"""Watches a run for known faults. It refuses the certain ones, and warns once of the likely."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rltrain.compiler import cpu
from rltrain.config.schema import Settings
from rltrain.envs.base import Environments, Outcome
from rltrain.envs.checks import changed_bounds
from rltrain.evaluation.rollout import inner_limit
from rltrain.policy.pictures import Picture
from rltrain.policy.policy import Spaces
from rltrain.replay.buffer import Replay
from rltrain.replay.her import has_goals
from rltrain.replay.transitions import Steps
from rltrain.support.arrays import on_host
from rltrain.support.errors import BadInput
from rltrain.support.signals import blame_simulator
from rltrain.training.device import Hardware

# Each threshold trades an early warning against a false one.
STUCK_OFFSET = 0.9  # Actions whose mean is this far from the middle of [-1, 1] are at a bound.
STUCK_STEPS = 5_000  # They must stay there this long, while the return does not improve.
IMPROVEMENT = 0.1  # A return has improved once it has risen by this share of its size.
SCALE_RATIO = 1_000  # Observations are badly scaled if one entry is this many times another.
SCALE_SAMPLE = 1_000  # Their sizes are taken from this many transitions.
CHECKED_FRAMES = 100  # The first pictures are checked. If all these are blank, the run is refused.
# If this many episodes all terminate at the same step, that is no chance. Short episodes agree by
# chance more often, so they must also add up to this many steps.
ALIKE_ENDS = 5
ALIKE_STEPS = 100
ENDLESS_LENGTH = 5_000  # A first episode of this many steps may never end.
SUSPECT_LENGTH = 1_000  # A run that ends sooner warns of a first episode this long.


class Warnings:
    """Gives each kind of warning once in a run."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self.warn = warn
        self.given: list[str] = []

    def __call__(self, kind: str, message: str | None) -> None:
        if message and kind not in self.given:
            self.given.append(kind)
            self.warn(message)

    def note(self, kind: str) -> None:
        """Remembers a fault that the run puts right by itself, also after a resume."""
        self.given.append(kind)

    def has(self, kind: str) -> bool:
        return kind in self.given

    def refuse(self, kind: str, message: str | None) -> None:
        """Stops the run, unless it was begun by a version that only warned of this fault."""
        if message and kind not in self.given:
            raise blame_simulator(BadInput(message))


class Diagnostics:
    """Checks the run before its first step, as episodes begin and end, and at each log."""

    def __init__(
        self,
        settings: Settings,
        envs: Environments | None,
        spaces: Spaces,
        replay: Replay | None,
        setup_faults: Mapping[str, str],
        warn_once: Warnings,
    ) -> None:
        self.envs = envs
        self.replay = replay
        self.setup_faults = setup_faults
        self.warn_once = warn_once
        self.gamma = settings.hparams.gamma
        self.time_limit = envs.time_limit if envs else None
        self.observations = spaces.observations
        self.picture = spaces.picture
        self.normalizes = settings.network.normalize_obs or bool(spaces.picture)
        self.frames_to_check = CHECKED_FRAMES if spaces.picture else 0
        self.has_seen_something = False
        self.terminations: Terminations | None = None
        self.needs_every_step = bool(self.frames_to_check)
        self.timed_out: list[int] = []  # The first truncated episodes had these lengths.
        self.stuck_since: list[float] | None = None  # This holds a step, and the return then.
        self.scale_checked = False

    def look_for_time_limit(self) -> None:
        """A trained policy may well end each episode at the same step, so it is not checked."""
        assert self.envs
        self.terminations = Terminations(self.envs.settings.action_repeat)

    def check_setup(self) -> None:
        for kind, message in self.setup_faults.items():
            self.warn_once(kind, message)

    def observe(self, steps: Steps, outcome: Outcome) -> None:
        """Checks a step that begins or ends an episode, or any while `needs_every_step`."""
        assert self.envs
        if self.picture and self.frames_to_check:
            for obs in on_host(outcome.obs)[outcome.valid]:
                self._check_frame(self.picture, obs)
        if steps.length[0] == 1:
            self.warn_once.refuse("bounds", changed_bounds(self.envs.simulator))
        for i in steps.ended[:ALIKE_ENDS]:
            if outcome.truncated[i] and not outcome.terminated[i]:
                self._check_time_out(int(steps.length[i]))
        if self.terminations and not self.terminations.observe(steps):
            self.terminations = None
        is_recording = self.terminations is not None and self.terminations.is_recording
        self.needs_every_step = is_recording or bool(self.frames_to_check)

    def _check_frame(self, picture: Picture, obs: np.ndarray) -> None:
        self.frames_to_check = max(self.frames_to_check - 1, 0)
        fault = picture.range_fault(obs)
        if fault:
            raise blame_simulator(BadInput(fault))
        self.has_seen_something = self.has_seen_something or not picture.is_blank(obs)
        if not self.frames_to_check and not self.has_seen_something:
            raise BadInput(
                f"all {CHECKED_FRAMES} frames so far are blank, so there is nothing to learn. "
                "Check what the environment renders, and unset SDL_VIDEODRIVER if it is dummy."
            )

    def _check_time_out(self, length: int) -> None:
        if self.envs and len(self.timed_out) < 2:
            self.timed_out.append(length)
            wanted_length = self.envs.settings.wanted_length
            self.warn_once("inner limit", inner_limit(self.timed_out, wanted_length))

    def check(
        self,
        step: int,
        means: Mapping[str, float],
        recent_return: float | None,
        largest_reward: float,
    ) -> None:
        """Checks the means that have just been logged."""
        offset = means.get("actor/offset", 0.0)
        self.warn_once("q", self._impossible_q(means.get("q/mean", 0.0), largest_reward))
        self.warn_once("stuck", self._stuck(step, offset, recent_return or 0.0))
        self.warn_once("scale", self._unequal_scales())
        if self.envs:
            self.warn_once.refuse("bounds", changed_bounds(self.envs.simulator))

    def check_first_episode(self, length: int, is_last_step: bool) -> None:
        """Checks a first episode that has lasted `length` steps and has not ended."""
        longest = SUSPECT_LENGTH if is_last_step else ENDLESS_LENGTH
        if self.time_limit is None and length >= longest:
            self.warn_once(
                "cap",
                f"The episodes seem to have no end: the first has lasted {length:,} steps, so "
                "training never sees another initial state. Set a time limit with "
                "env.max_episode_steps.",
            )

    def _impossible_q(self, q: float, largest_reward: float) -> str | None:
        horizon = 1 / (1 - self.gamma) if self.gamma < 1 else (self.time_limit or math.inf)
        bound = largest_reward * horizon
        # The margin leaves room for a critic that is merely untrained or optimistic.
        is_impossible = abs(q) > 3 * bound + 1
        if not is_impossible:
            return None
        return (
            f"Q averages {q:.3g}, but the rewards so far allow at most {bound:.3g} in size: the "
            "critic is diverging. Try preset=auto, network.layer_norm=true or a lower "
            "hparams.critic_lr."
        )

    def _stuck(self, step: int, offset: float, score: float) -> str | None:
        """Bang-bang control swings between the bounds, whereas a stuck actor stays at one."""
        since, score_then = self.stuck_since or (step, score)
        has_improved = score > score_then + IMPROVEMENT * abs(score_then)
        if offset < STUCK_OFFSET or has_improved:
            self.stuck_since = None
            return None
        self.stuck_since = [since, score_then]
        if step - since < STUCK_STEPS:
            return None
        return (
            f"The actions have been stuck at their bounds for {step - since:,} steps while the "
            "return is flat. Unless that solves the task, try preset=auto, a lower "
            "hparams.actor_lr, network.layer_norm=true or a longer warm-up."
        )

    def _unequal_scales(self) -> str | None:
        if self.replay is None or self.normalizes or self.scale_checked:
            return None
        if len(self.replay) < min(SCALE_SAMPLE, self.replay.capacity):
            return None
        self.scale_checked = True
        obs = self.replay.observations(SCALE_SAMPLE)[:, : self.observations.size]
        peaks = obs.abs().amax(dim=0).tolist()
        # Entries that never move, or only by rounding errors, carry nothing to drown out.
        ranges = obs.amax(dim=0) - obs.amin(dim=0)
        varying = (ranges > 1e-6).nonzero().view(-1).tolist()
        largest = max(range(len(peaks)), key=peaks.__getitem__)
        smallest = min(varying, key=peaks.__getitem__, default=largest)
        if peaks[largest] <= SCALE_RATIO * min(peaks[smallest], 1.0):
            return None
        sizes = f"{self.observations.name(largest)} reaches {peaks[largest]:.3g}"
        if smallest != largest:
            sizes += f" and {self.observations.name(smallest)} only {peaks[smallest]:.3g}"
        return (
            f"The observations are badly scaled: {sizes}. "
            "Add preset=auto, or set network.normalize_obs=true."
        )

    def state_dict(self) -> dict[str, Any]:
        return {
            "given": self.warn_once.given,
            "stuck_since": self.stuck_since,
            "scale_checked": self.scale_checked,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.warn_once.given = state["given"]
        self.stuck_since = state["stuck_since"]
        self.scale_checked = state["scale_checked"]


class Terminations:
    """Refuses episodes that all terminate at one step, if nothing that is observed foretells it.

    Such an end is a time limit. As a termination it teaches the critic that the world may end at
    any moment. A clock in the observation, or a state that always fails so soon, makes it right.
    """

    def __init__(self, action_repeat: int) -> None:
        self.action_repeat = action_repeat
        self.length = 0  # Every episode so far has terminated at this step.
        self.rounds = 0  # Each environment has played this many of them.
        self.low: Any = np.inf  # These are each entry's extremes, before an episode's last step.
        self.high: Any = -np.inf
        self.before_end: list[np.ndarray] = []  # The last steps began from these observations.
        self.at_end: list[np.ndarray] = []

    @property
    def is_recording(self) -> bool:
        """Recording begins with the second round, which most runs never come to."""
        return self.rounds > 0

    def observe(self, steps: Steps) -> bool:
        """Returns whether the question is still open."""
        length = int(steps.length[0])
        if not len(steps.ended):
            if self.is_recording:
                obs = on_host(steps.obs)
                self.low = np.minimum(self.low, obs.min(axis=0))
                self.high = np.maximum(self.high, obs.max(axis=0))
            return not self.is_recording or length < self.length
        if not steps.terminated.all() or length == 1 or self.length not in (0, length):
            return False
        if self.is_recording:
            self.before_end += list(on_host(steps.obs))
            self.at_end += list(on_host(steps.next_obs))
        self.length = length
        self.rounds += 1
        episodes = self.rounds * len(steps.ended)
        if self.rounds == 1 or episodes < max(ALIKE_ENDS, ALIKE_STEPS / length):
            return True
        if not self._is_foretold():
            raise BadInput(
                f"every episode has terminated at step {length * self.action_repeat:,}, and "
                "nothing in the observation predicts the end, so the end is a time limit. Return "
                "truncated in place of terminated, or start again with "
                f"env.max_episode_steps={(length - 1) * self.action_repeat}. If the task does end "
                "there, add the time to the observation."
            )
        return False

    def _is_foretold(self) -> bool:
        """Returns whether some entry has a value at every end that it has at no other time."""
        before = np.array(self.before_end)
        at_end = np.array(self.at_end)
        # A clock that is a sine and a cosine has no extreme at the end, but always the same value.
        is_clock = (np.ptp(at_end, axis=0) == 0) & (before != at_end).all(axis=0)
        extremes = [((x < self.low) | (x > self.high)).all(axis=0) for x in (before, at_end)]
        return bool(np.any([is_clock, *extremes]))


def setup_faults(
    settings: Settings, envs: Environments | None, hardware: Hardware
) -> dict[str, str]:
    """Returns the warnings, by kind, that can be given before the first step."""
    faults = {}
    if settings.precision == "bf16" and hardware.device.type == "cpu" and not cpu.has_bf16():
        faults["bf16"] = "This CPU has no bf16 instructions, so precision=fp32 would be faster."
    learns_goals_unaided = settings.replay.name != "her" and not settings.data.path
    if envs and has_goals(envs.simulator) and learns_goals_unaided:
        faults["goals"] = "This is a goal environment. If its rewards are sparse, add replay=her."
    return faults

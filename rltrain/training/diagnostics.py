"""Watches a run for known faults. It refuses the certain ones, and warns once of the likely."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from rltrain.compiler import cpu
from rltrain.config.schema import Hparams, Network, Settings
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

STUCK_STEPS = 5_000
SCALE_RATIO = 1_000
SCALE_ROWS = 1_000
MOST_BLANK_FRAMES = 100
ALIKE_ENDS = 5  # episodes
SUSPECT_LENGTH, ENDLESS_LENGTH = 1_000, 5_000


def setup_faults(
    settings: Settings, plant: Environments | None, hardware: Hardware
) -> Iterator[tuple[str, str]]:
    """What is wrong before the first step: a kind of warning, and its message."""
    if settings.precision == "bf16" and hardware.device.type == "cpu" and not cpu.has_bf16():
        yield "bf16", "This CPU has no bf16 instructions, so precision=fp32 would be faster."
    if (
        plant
        and has_goals(plant.simulator)
        and settings.replay.name != "her"
        and not settings.data.path
    ):
        yield "goals", "This is a goal environment. If its rewards are sparse, add replay=her."


class Warnings:
    """Gives each kind of warning once in a run."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self.warn = warn
        self.given: list[str] = []

    def __call__(self, kind: str, message: str | None) -> None:
        if message and kind not in self.given:
            self.given.append(kind)
            self.warn(message)

    def refuse(self, kind: str, message: str | None) -> None:
        """Stops the run, unless a version that only warned of this has let it go on."""
        if message and kind not in self.given:
            raise blame_simulator(BadInput(message))


class Diagnostics:
    def __init__(
        self,
        hparams: Hparams,
        network: Network,
        plant: Environments | None,
        spaces: Spaces,
        replay: Replay | None,
        setup_faults: Mapping[str, str],
        once: Warnings,
    ) -> None:
        self.gamma, self.normalizes = hparams.gamma, network.normalize_obs or bool(spaces.picture)
        self.picture, self.frames, self.has_seen_something = spaces.picture, 0, False
        self.first_ends: list[int] = []  # the step at which each terminated, or 0 if it did not
        self.plant, self.time_limit = plant, plant.time_limit if plant else None
        self.observations = spaces.observations
        self.replay, self.setup_faults, self.once = replay, setup_faults, once
        self.stuck_since: list[float] | None = None  # the step, and the return then
        self.scale_checked = False
        self.timed_out: list[int] = []  # the lengths of the first episodes that ran out of time

    def observe(self, steps: Steps, outcome: Outcome) -> None:
        assert self.plant
        if self.picture and self.frames < MOST_BLANK_FRAMES:
            for obs in on_host(outcome.obs)[outcome.valid]:
                self._look_at(self.picture, obs)
        if steps.length[0] == 1:
            self.once.refuse("bounds", changed_bounds(self.plant.simulator))
        for copy in steps.ended[:ALIKE_ENDS]:
            if outcome.terminated[copy] or outcome.truncated[copy]:
                self._note_end(int(steps.length[copy]), bool(outcome.terminated[copy]))

    def _note_end(self, length: int, has_terminated: bool) -> None:
        if self.plant and not has_terminated and len(self.timed_out) < 2:
            self.timed_out.append(length)
            self.once("inner limit", inner_limit(self.timed_out, self.plant.settings.wanted_length))
        if len(self.first_ends) < ALIKE_ENDS:
            self.first_ends.append(length if has_terminated else 0)
            self.once("terminated", _time_limit_as_termination(self.first_ends))

    def _look_at(self, picture: Picture, obs: np.ndarray) -> None:
        self.frames += 1
        if fault := picture.range_fault(obs):
            raise blame_simulator(BadInput(fault))
        self.has_seen_something = self.has_seen_something or not picture.is_blank(obs)
        if self.frames == MOST_BLANK_FRAMES and not self.has_seen_something:
            raise BadInput(
                f"all {MOST_BLANK_FRAMES} frames so far are blank, so there is nothing to learn. "
                "Check what the environment renders, and unset SDL_VIDEODRIVER if it is dummy."
            )

    def check_setup(self) -> None:
        for kind, message in self.setup_faults.items():
            self.once(kind, message)

    def check(
        self,
        step: int,
        means: Mapping[str, float],
        recent_return: float | None,
        largest_reward: float,
    ) -> None:
        self.once("q", self._impossible_q(means.get("q/mean", 0.0), largest_reward))
        self.once("stuck", self._stuck(step, means.get("actor/offset", 0.0), recent_return or 0.0))
        self.once("scale", self._unequal_scales())
        self.once.refuse("bounds", changed_bounds(self.plant.simulator) if self.plant else None)

    def no_episode_has_ended(self, length: int, is_last_step: bool) -> None:
        if self.time_limit is None and length >= (
            SUSPECT_LENGTH if is_last_step else ENDLESS_LENGTH
        ):
            self.once(
                "cap",
                f"The episodes seem to have no end: the first has lasted {length:,} steps, so "
                "training never sees another start. Set a time limit with env.max_episode_steps.",
            )

    def _impossible_q(self, q: float, largest_reward: float) -> str | None:
        horizon = 1 / (1 - self.gamma) if self.gamma < 1 else self.time_limit or math.inf
        bound = largest_reward * horizon
        if not abs(q) > 3 * bound + 1:
            return None
        return (
            f"Q averages {q:.3g}, but the rewards so far allow at most {bound:.3g} in size: the "
            "critic is diverging. Try preset=auto, network.layer_norm=true or a lower "
            "hparams.critic_lr."
        )

    def _stuck(self, step: int, offset: float, score: float) -> str | None:
        """Bang-bang control swings between the bounds; a stuck actor stays at one."""
        since, then = self.stuck_since or (step, score)
        improved = score > then + 0.1 * abs(then)
        self.stuck_since = None if offset < 0.9 or improved else [since, then]
        if self.stuck_since is None or step - since < STUCK_STEPS:
            return None
        return (
            f"The actions have been stuck at their bounds for {step - since:,} steps while the "
            "return is flat. Unless that solves the task, try preset=auto, a lower "
            "hparams.actor_lr, network.layer_norm=true or a longer warm-up."
        )

    def _unequal_scales(self) -> str | None:
        replay, observations = self.replay, self.observations
        if replay is None or self.normalizes or self.scale_checked:
            return None
        if len(replay) < min(SCALE_ROWS, replay.capacity):
            return None
        self.scale_checked = True
        obs = replay.observations(SCALE_ROWS)[:, : observations.size]
        peaks = obs.abs().amax(dim=0).tolist()
        # Entries that never move, or only by rounding errors, carry nothing to drown out.
        varying = (obs.amax(dim=0) - obs.amin(dim=0) > 1e-6).nonzero().view(-1).tolist()
        largest = max(range(len(peaks)), key=peaks.__getitem__)
        smallest = min(varying, key=peaks.__getitem__, default=largest)
        if peaks[largest] <= SCALE_RATIO * min(peaks[smallest], 1.0):
            return None
        other = f" and {observations.name(smallest)} only {peaks[smallest]:.3g}"
        return (
            f"The observations are badly scaled: {observations.name(largest)} reaches "
            f"{peaks[largest]:.3g}{other if smallest != largest else ''}. "
            "Add preset=auto, or set network.normalize_obs=true."
        )

    def state_dict(self) -> dict[str, Any]:
        return {
            "given": self.once.given,
            "stuck_since": self.stuck_since,
            "scale_checked": self.scale_checked,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.once.given, self.stuck_since = state["given"], state["stuck_since"]
        self.scale_checked = state["scale_checked"]


def _time_limit_as_termination(ends: list[int]) -> str | None:
    length = ends[0]
    if ends != [length] * ALIKE_ENDS or length <= 1:
        return None
    return (
        f"Every episode has terminated at step {length:,}, which looks like a time limit. The "
        "policy is then taught that the world ends there, at a moment that it may not see coming. "
        "If it is one, return truncated in place of terminated, or start again with "
        f"env.max_episode_steps={length - 1}."
    )

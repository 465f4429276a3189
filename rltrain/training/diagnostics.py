"""Warnings that explain a failing run. Each is given once, with a remedy."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from gymnasium.wrappers import NormalizeObservation

from rltrain.accel.products import cpu_has_bf16
from rltrain.envs.environment import Environment
from rltrain.envs.goals import has_goals
from rltrain.settings import Settings
from rltrain.training.collector import Collector

STUCK_STEPS = 5_000
SCALE_RATIO = 1_000
SCALE_ROWS = 1_000


class Diagnostics:
    def __init__(
        self,
        settings: Settings,
        env: Environment,
        collector: Collector,
        warn: Callable[[str], None],
    ) -> None:
        self.settings, self.env, self.collector, self.warn = settings, env, collector, warn
        self.given: list[str] = []
        self.stuck_since: list[float] | None = None  # the step, and the return then
        self.scale_checked = False

    def once(self, kind: str, message: str | None) -> None:
        if message and kind not in self.given:
            self.given.append(kind)
            self.warn(message)

    def check_setup(self) -> None:
        for kind, message in self._setup_faults():
            self.once(kind, message)

    def check(self, means: Mapping[str, float], recent_return: float | None) -> None:
        self.once("q", self._impossible_q(means.get("q/mean", 0.0)))
        self.once("stuck", self._stuck(means.get("actor/offset", 0.0), recent_return))
        self.once("scale", self._unequal_scales())

    def check_end(self) -> None:
        if not self.collector.learner.updates and "warmup" not in self.given:
            self.warn(
                "The run made no updates. Raise steps above hparams.warmup_steps plus "
                "hparams.update_every, and for TD7 plus a whole episode."
            )

    def _setup_faults(self) -> Iterator[tuple[str, str]]:
        steps, warmup = self.settings.steps, self.settings.hparams.warmup_steps
        if steps <= warmup:
            yield "warmup", (
                f"All {steps:,} steps are random warm-up, so nothing will be learnt. "
                f"Raise steps, or lower hparams.warmup_steps from {warmup:,}."
            )  # fmt: skip
        on_cpu = self.collector.learner.device.type == "cpu"
        if self.settings.precision == "bf16" and on_cpu and not cpu_has_bf16():
            yield "bf16", "This CPU has no bf16 instructions, so precision=fp32 would be faster."
        if has_goals(self.env) and self.settings.replay.name != "her":
            yield "goals", "This is a goal environment. If its rewards are sparse, add replay=her."
        if any(isinstance(wrapper, NormalizeObservation) for wrapper in self.env.wrappers()):
            yield "wrapper", (
                "NormalizeObservation keeps statistics that evaluation, resuming and the saved "
                "policy do not share. Remove it and set network.normalize_obs=true."
            )  # fmt: skip

    def _impossible_q(self, q: float) -> str | None:
        gamma = self.settings.hparams.gamma
        horizon = 1 / (1 - gamma) if gamma < 1 else self.env.time_limit or math.inf
        bound = self.collector.largest_reward * horizon
        if not abs(q) > 3 * bound + 1:
            return None
        return (
            f"Q averages {q:.3g}, but the rewards so far allow at most {bound:.3g} in size: the "
            "critic is diverging. Try network.layer_norm=true, network.normalize_obs=true or a "
            "lower hparams.critic_lr."
        )

    def _stuck(self, offset: float, recent_return: float | None) -> str | None:
        """Bang-bang control swings between the bounds; a stuck actor stays at one."""
        step, score = self.collector.steps, recent_return or 0.0
        since, then = self.stuck_since or (step, score)
        improved = score > then + 0.1 * abs(then)
        self.stuck_since = None if offset < 0.9 or improved else [since, then]
        if self.stuck_since is None or step - since < STUCK_STEPS:
            return None
        return (
            f"The actions have been stuck at their bounds for {step - since:,} steps while the "
            "return is flat. Unless that solves the task, try a lower hparams.actor_lr, "
            "network.layer_norm=true, network.normalize_obs=true or a longer warm-up."
        )

    def _unequal_scales(self) -> str | None:
        buffer, observations = self.collector.buffer, self.env.observations
        enough = len(buffer) >= min(SCALE_ROWS, buffer.capacity)
        if self.settings.network.normalize_obs or self.scale_checked or not enough:
            return None
        self.scale_checked = True
        obs = buffer.rows[: min(len(buffer), SCALE_ROWS), : observations.size]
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
            "Set network.normalize_obs=true."
        )

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("given", "stuck_since", "scale_checked")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

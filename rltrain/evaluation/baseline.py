"""`eval.baseline`: a controller that is scored once, and then stands beside each evaluation."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from itertools import count, islice
from statistics import fmean
from typing import Any

from rltrain.config.compare import scoring
from rltrain.config.schema import Settings
from rltrain.controllers.policy import Policy
from rltrain.evaluation.paired import Paired, reservation
from rltrain.evaluation.rivals import Rival
from rltrain.evaluation.rollout import Limit, rollout
from rltrain.evaluation.scores import Score, beyond_bounds
from rltrain.plants.base import Plant
from rltrain.plants.opening import open_for_scoring


def for_a_baseline(
    rival: Rival, plant: Plant, shares: bool = True
) -> AbstractContextManager[Plant]:
    """The same task as a controller meets it: with the plant's own observation, at every step."""
    is_bare = not plant.settings.pixels and plant.settings.action_repeat == 1
    if not rival.is_law or (shares and is_bare):
        return nullcontext(plant)
    bare = replace(plant.settings, pixels=None, action_repeat=1)
    return open_for_scoring(bare, plant.failures.warn, plant.simulator.spec)


class Baseline:
    def __init__(
        self, settings: Settings, scored: Plant, policy: Policy, warn: Callable[[str], None]
    ) -> None:
        assert settings.eval.baseline
        self.name, self.settings, self.scored = settings.eval.baseline, settings.eval, scored
        self.rival, self.warn = Rival(self.name, "eval.baseline", policy), warn
        self.reservation = reservation(settings.env)
        self.task = repr((self.name, scoring(asdict(settings))))
        # A law acts at each of the plant's steps.
        self.repeats = settings.env.action_repeat if self.rival.is_law else 1
        self.returns: dict[int, float] = {}  # by seed

    @property
    def mean(self) -> float:
        return fmean(self.returns.values())

    def score(self, interrupted: Callable[[], bool]) -> None:
        played, settings = [], self.settings
        with for_a_baseline(self.rival, self.scored) as plant:
            seeds = count(settings.seed, plant.size)
            limit = Limit(plant, settings.max_steps, self.repeats)
            controller = self.rival.controlling(plant.simulator, plant.size)
            episodes = filter(None, rollout(plant, controller, seeds, limit))
            for episode in islice(episodes, settings.episodes):
                if interrupted():
                    return
                played.append(Score.of(episode))
        self.returns = {episode.seed: episode.total for episode in played}
        if message := beyond_bounds(self.name, played):
            self.warn(message)

    def beside(self, policy: dict[int, float]) -> dict[str, Any] | None:
        """What the summary says of it, given the policy's last returns by seed."""
        if not self.returns:
            return None
        verdict = f"The baseline {self.name} scores {self.mean:.5g}."
        if seeds := sorted(policy.keys() & self.returns.keys()):
            paired = Paired.of([policy[s] for s in seeds], [self.returns[s] for s in seeds])
            verdict = paired.sentence(self.name)
        return {"name": self.name, "return": self.mean, "verdict": verdict + self.reservation}

    def state_dict(self) -> dict[str, Any]:
        return {"task": self.task, "returns": self.returns}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["task"] == self.task:  # otherwise it is scored again
            self.returns = state["returns"]

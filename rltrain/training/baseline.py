"""`eval.baseline`: a controller that is scored once, and then stands beside each evaluation."""

from collections.abc import Callable
from dataclasses import asdict
from itertools import islice
from statistics import fmean
from typing import Any

from rltrain.envs.environment import Environment
from rltrain.policy.controller import Controller
from rltrain.policy.evaluation import Evaluator, beyond_bounds, for_a_baseline
from rltrain.policy.paired import Paired
from rltrain.settings.compare import scoring
from rltrain.settings.schema import Settings


class Baseline:
    def __init__(
        self, settings: Settings, scored: Environment, warn: Callable[[str], None]
    ) -> None:
        assert settings.eval.baseline
        self.name, self.settings, self.scored = settings.eval.baseline, settings.eval, scored
        self.controller, self.warn = Controller(self.name, "eval.baseline"), warn
        self.task = repr((self.name, scoring(asdict(settings))))
        self.repeats = settings.env.action_repeat  # it acts at each of the plant's steps
        self.returns: dict[int, float] = {}  # by seed

    @property
    def mean(self) -> float:
        return fmean(self.returns.values())

    def score(self, interrupted: Callable[[], bool]) -> None:
        played, settings = [], self.settings
        with for_a_baseline(self.scored) as env:
            evaluator = Evaluator(env, settings.max_steps, self.warn, repeats=self.repeats)
            episodes = evaluator.episodes(self.controller, settings.seed)
            for episode in islice(episodes, settings.episodes):
                if interrupted():
                    return
                played.append(episode)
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
        return {"name": self.name, "return": self.mean, "verdict": verdict}

    def state_dict(self) -> dict[str, Any]:
        return {"task": self.task, "returns": self.returns}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["task"] == self.task:  # otherwise it is scored again
            self.returns = state["returns"]

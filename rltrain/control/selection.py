"""Model selection for a task: it keeps the best controller that training has tried.

The first controller tried is the base itself. So training that goes wrong, by a gradient that
explodes or a critic that errs, costs only time.

A controller that passes without an offset is best, and one that does not even settle is worst.
Among equals the lower cost under domain randomisation wins, if the scorer also finds it cheaper
than the base. A network must not give up what a base that settles has: it leaves no more offset,
still settles after a step and follows a ramp, bears as many trials of robustness, keeps its
margins, and moves the inputs at most MOST_MOVES times as much.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rltrain.agents.base import Selection
from rltrain.config.algorithms import ALGORITHMS
from rltrain.config.schema import Settings
from rltrain.control import scenarios, settling, verdict
from rltrain.control.margins import margins
from rltrain.control.scorer import Scorecard, Scorer
from rltrain.control.service import TaskPolicy, output_layers
from rltrain.replay.transitions import Steps

TRIALS = 10  # A run tries its policy this often. Each trial costs as much as a few updates.
# If the last network gives up too much, it is tried with these gates and shares of its correction.
LAST_TRIES = ((0.0, 1), (0.05, 1), (0.15, 1), (0.15, 0.5), (0.4, 0.5))
MOST_MOVES = 2.75
LEAST_GAIN = 0.005  # A network that saves less than this share of the base's cost is not kept.
# A network keeps this share of its base's linear margins, the gain's in decibels, unless it has
# this gain margin and a sample of delay margin.
KEPT_MARGIN = 0.7
ENOUGH_GAIN = 1.5
RAMP_ERROR = 0.005  # A ramp that is trailed by less than this share of the width is followed.


class ModelSelection(Selection):
    def __init__(
        self,
        settings: Settings,
        policy: nn.Module,
        candidate: TaskPolicy,
        scorer: Scorer,
        cards: dict[str, Scorecard],
    ) -> None:
        """`candidate` is a policy on the CPU to try weights in. `cards` may hold the bases'."""
        super().__init__(policy)
        self.last_step = settings.steps
        self.explores = not ALGORITHMS[settings.algo.name].unrolls
        self.candidate = candidate
        candidate.allow_recording()
        self.scorer = scorer
        self.loop = scorer.loop
        law = candidate.law
        self.randomised = scenarios.drawn(self.loop.model, scorer.seeds, self.loop.task.spread)
        self.cards = cards or {
            name: self._card(candidate.built_in(name)) for name in law.base_names
        }
        self.base = self.cards[law.base_name]
        base = candidate.built_in(law.base_name)
        self.base_trials = settling.robust_trials(self.loop, base) if self.base.settles else 0
        # The correction is still zero, so what is kept is the base.
        self.kept = _snapshot(policy)
        self.kept_merit = self._merit(base)
        self.kept_card = self.base
        self.gate = 0.0

    def observe(self, steps: Steps | None, before: int, total: int, earned: int) -> int:
        if total * TRIALS // self.last_step > before * TRIALS // self.last_step:
            for gate, share in LAST_TRIES if total >= self.last_step else LAST_TRIES[:1]:
                self.candidate.use(self.candidate.law._replace(gate=gate))
                self.candidate.network.load_state_dict(self.policy.state_dict())
                scale_correction(self.candidate.network, share)
                if not self._try():
                    break
        return earned

    def weights(self) -> dict[str, Tensor]:
        return self.kept

    def complete(self, policy: TaskPolicy) -> None:
        policy.use(policy.law._replace(gate=self.gate))
        cards = self.cards | {verdict.POLICY: self.kept_card}
        policy.verdict = verdict.stored(self.scorer, cards, self.explores)

    def _try(self) -> bool:
        """Keeps the candidate if it is better. Returns whether it was cheaper, but too daring."""
        candidate = self.candidate
        if not all(tensor.isfinite().all() for tensor in candidate.network.state_dict().values()):
            return False
        merit = self._merit(candidate)
        if merit >= self.kept_merit and not self.kept_card.faults:
            return False
        if self.base_trials and settling.robust_trials(self.loop, candidate) < self.base_trials:
            return True
        card = self._card(candidate)
        if card.grade > self.kept_card.grade or (self.base.settles and not self._keeps_up(card)):
            return True
        base_cost = self.base.costs.mean()
        is_cheaper = card.costs.mean() < base_cost - LEAST_GAIN * abs(base_cost)
        is_better = (card.grade, merit) < (self.kept_card.grade, self.kept_merit)
        if is_better and (is_cheaper or card.grade < self.base.grade):
            self.kept = _snapshot(candidate.network)
            self.kept_merit = merit
            self.kept_card = card
            self.gate = candidate.law.gate
        return False

    def _keeps_up(self, card: Scorecard) -> bool:
        task = self.loop.task
        widths = dict(zip(task.outputs, self.scorer.cost.width, strict=True))
        for (name, figure), value in self.base.figures.items():
            most = {
                "offset": max(value, settling.NO_OFFSET * widths.get(name, 0)),
                "ramp_error": max(value, RAMP_ERROR * widths.get(name, 0)),
                "settling_time": max(value, task.duration),
                "moves": MOST_MOVES * value,
            }
            if card.figures.get((name, figure), 0) > most.get(figure, np.inf):
                return False
        found = margins(self.loop, card.rest, None)
        of_base = margins(self.loop, self.base.rest, None)
        least_gain = np.minimum(of_base.gain**KEPT_MARGIN, ENOUGH_GAIN)
        least_delay = np.minimum(of_base.delay * KEPT_MARGIN, task.dt)
        return not ((found.gain < least_gain) | (found.delay < least_delay)).any()

    def _merit(self, policy: TaskPolicy) -> float:
        return float(self.loop.run(policy, self.randomised).ranking_costs().mean())

    def _card(self, policy: TaskPolicy) -> Scorecard:
        return self.scorer.score(lambda _: policy)

    def state_dict(self) -> dict[str, Any]:
        return {"kept": self.kept, "merit": self.kept_merit, "gate": self.gate}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.kept = {name: tensor.clone() for name, tensor in state["kept"].items()}
        self.kept_merit = state["merit"]
        self.gate = state["gate"]
        self.candidate.use(self.candidate.law._replace(gate=self.gate))
        self.candidate.network.load_state_dict(self.kept)
        self.kept_card = self._card(self.candidate)


@torch.no_grad()
def scale_correction(module: nn.Module, share: float) -> None:
    for layer in output_layers(module):
        for weights in layer.parameters():
            weights.mul_(share)


def _snapshot(network: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in network.state_dict().items()}

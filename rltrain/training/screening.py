"""A task's run keeps the best controller that it has tried, and the first is the PID itself.

So training that goes wrong, by a gradient that explodes or a critic that errs, costs only time.
A lower cost is not enough: a controller must also come to rest without an offset as often as the
PID does, and move the inputs no more than a few times as much.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rltrain.agents.schedule import Schedule
from rltrain.config.schema import Settings
from rltrain.controllers.loop import Loop
from rltrain.data.transitions import Steps
from rltrain.design import holding
from rltrain.design.bench import Bench, Learning
from rltrain.plants.tasks import scenarios

TRIALS = 20  # in a run
MOST_MOVES = 2.75  # times the PID's
FIRST_SEED = 2_000_000  # these episodes neither tune the PID nor score anything


class Screening(Schedule):
    def __init__(self, settings: Settings, policy: nn.Module, loop: Loop, bench: Bench) -> None:
        super().__init__(settings.hparams, policy)
        self.last_step, self.bench = settings.steps, bench
        self.controller = Learning(loop, self._correction, bench.actions)
        seeds = range(FIRST_SEED, FIRST_SEED + (128 if bench.model.is_fast else 24))
        self.scenario = scenarios.drawn(bench.model, seeds, bench.task.spread)
        self.kept, self.merit = self._copy(), self._try()
        self.most_moves, self.rests = MOST_MOVES * self._moves(), self._rests()

    @torch.no_grad()
    def _correction(self, memory: np.ndarray) -> np.ndarray:
        device = next(self.policy.parameters()).device
        return np.nan_to_num(self.policy(torch.from_numpy(memory).to(device)).cpu().numpy())

    def _copy(self) -> dict[str, Tensor]:
        return {name: tensor.clone() for name, tensor in self.policy.state_dict().items()}

    def _try(self) -> float:
        return float(self.bench.run(self.controller, self.scenario).merits().mean())

    def _moves(self) -> np.ndarray:
        """Of each input, in episodes like those that are scored."""
        scenario = scenarios.drawn(self.bench.model, self.scenario.draws.seeds[:32])
        return self.bench.run(self.controller, scenario).moves()

    def _rests(self) -> int:
        """In how many of the trials."""
        task = self.bench.task
        if task.kind == "gymnasium":  # it sets its own setpoints and loads
            return 0
        load = 1 if task.kind == "fmu" else 3  # an FMU may crash beyond what the file allows
        held = self.bench.run(self.controller, holding.trials_of_rest(task, load))
        return int(holding.is_at_rest(held).sum())

    def _is_fit(self) -> bool:
        return bool(self._rests() >= self.rests and (self._moves() <= self.most_moves).all())

    def observe(self, steps: Steps | None, before: int, total: int) -> None:
        super().observe(steps, before, total)
        is_due = total * TRIALS // self.last_step > before * TRIALS // self.last_step
        if is_due and (merit := self._try()) < self.merit and self._is_fit():
            self.kept, self.merit = self._copy(), merit

    def weights(self) -> dict[str, Tensor]:
        return self.kept

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"kept": self.kept, "merit": self.merit}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.kept = {name: tensor.clone() for name, tensor in state["kept"].items()}
        self.merit = state["merit"]

"""Runs an agent that learns through a task's model. It takes the place of the `Learner`."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import nn

from rltrain.agents.apg import APG
from rltrain.agents.base import share_of_rate
from rltrain.agents.learning.compiled_loop import CompiledLoop
from rltrain.agents.learning.hardware import Hardware
from rltrain.agents.networks.mlp import Arithmetic
from rltrain.compiler.capture import CaptureFailed
from rltrain.config.schema import Settings
from rltrain.controllers.loop import Loop
from rltrain.controllers.normalizer import normalized
from rltrain.design.bench import Bench
from rltrain.design.commissioning import pid_alone
from rltrain.design.tuning import FIRST_SEED
from rltrain.plants.tasks import scenarios
from rltrain.support.errors import RunFailed
from rltrain.support.seeding import derive

REPRICE_EVERY = 5  # updates


class Unroller:
    users_code = None

    def __init__(
        self,
        agent: APG,
        normalizer: nn.Module,
        loop: Loop,
        bench: Bench,
        settings: Settings,
        hardware: Hardware,
        warn: Callable[[str], None],
    ) -> None:
        self.agent, self.normalizer, self.bench = agent, normalizer, bench
        self.hparams, self.seed, self.warn = settings.hparams, settings.seed, warn
        self.policy = normalized(normalizer, agent.actor)
        self.controller = CompiledLoop(loop, self.policy, bench.actions, self.hparams.batch_size)
        # Moves are compared without the spread, as a review compares them.
        self.plain = scenarios.drawn(bench.model, FIRST_SEED + np.arange(self.hparams.batch_size))
        self.pid_moves = bench.run(pid_alone(loop, bench), self.plain).moves() + 1e-9
        self.backends = list(hardware.backends)
        self.updates, self.seconds_per_update = 0, 0.0
        self.metrics: list[dict[str, float]] = []

    @property
    def backend(self) -> str:
        return self.backends[0].name if self.backends else "torch"

    def prepare(self, updates: int, obs: np.ndarray | None) -> None:
        while self.backends:
            try:
                return self.controller.compile(self.backends[0], self.agent.actor_optimizer.grad)
            except CaptureFailed as error:
                self.warn(f"Training is slower, since backend={self.backend} failed ({error}).")
                del self.backends[0]

    def update(self, progress: float = 0.0, sigma: float = 0.0) -> None:
        began, first = time.perf_counter(), derive(self.seed, "loops", self.updates)
        seeds = range(first, first + self.hparams.batch_size)
        scenario = scenarios.drawn(self.bench.model, seeds, self.bench.task.spread)
        rate = share_of_rate(self.hparams.lr_schedule, progress)
        with Arithmetic(bf16=False), np.errstate(all="ignore"):
            self.metrics.append(self.agent.update(self.bench, self.controller, scenario, rate))
            if (self.updates + 1) % REPRICE_EVERY == 0:
                moves = self.bench.run(self.controller, self.plain).moves()
                self.agent.reprice(moves / self.pid_moves)
        self.updates, self.seconds_per_update = self.updates + 1, time.perf_counter() - began

    def take_means(self) -> dict[str, float]:
        rows, self.metrics = self.metrics, []
        names = rows[0] if rows else ()
        return {name: float(np.mean([row[name] for row in rows])) for name in names}

    def check_finite(self) -> None:
        if not self.agent.actor_optimizer.vector.isfinite().all():
            raise RunFailed("the weights are not finite. Lower hparams.actor_lr.")

    def state_dict(self) -> dict[str, Any]:
        return {
            "agent": self.agent.state_dict(),
            "normalizer": self.normalizer.state_dict(),
            "updates": self.updates,
            "metrics": self.metrics,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.agent.load_state_dict(state["agent"])
        self.normalizer.load_state_dict(state["normalizer"])
        self.updates, self.metrics = state["updates"], state["metrics"]

"""Closes the loop on many copies of a task at once, in scenarios of one's own choosing."""

from collections.abc import Callable
from typing import Self

import numpy as np

from rltrain.config.schema import Env
from rltrain.controllers.base import Controller, Readings
from rltrain.controllers.loop import Loop
from rltrain.plants.simulator import Simulator
from rltrain.plants.tasks.process import Process
from rltrain.plants.tasks.scenarios import Scenario
from rltrain.spaces.actions import Actions


class Bench:
    def __init__(self, settings: Env, training: bool) -> None:
        self.simulator = Simulator(settings, training)
        self.process: Process = self.simulator.env.unwrapped.process
        self.task, self.model = self.process.task, self.process.model
        self.actions = self.process.actions

    def run(self, controller: Controller, scenario: Scenario) -> Process:
        """Returns the process, which holds what happened until the next run."""
        process, boundary = self.process, self.simulator.boundary
        boundary.seed(0)
        obs = boundary.call(process.begin, scenario)
        controller.reset()
        for _ in range(len(scenario.load)):
            actions = controller.act(Readings(obs, obs.copy().__getitem__))
            obs = boundary.call_again(process.step, self.actions.clip(actions))
        boundary.restore_modes()
        return process

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.simulator.close()


class Learning:
    """A loop and a network that is still learning. It keeps the memory of every step."""

    def __init__(
        self, loop: Loop, network: Callable[[np.ndarray], np.ndarray], actions: Actions
    ) -> None:
        self.loop, self.network, self.actions = loop, network, actions

    def reset(self) -> None:
        self.observations: list[np.ndarray] = []
        self.memories: list[np.ndarray] = []  # as they were before each observation

    def act(self, readings: Readings, applied: np.ndarray | None = None) -> np.ndarray:
        if not self.memories:
            self.memories.append(self.loop.start(readings.flat))
        memory = self.loop.sense(self.memories[-1], readings.flat)
        self.observations.append(readings.flat)
        self.memories.append(self.loop.act(memory, self.network(memory)))
        return self.actions.centre + self.actions.radius * self.loop.last_command(self.memories[-1])

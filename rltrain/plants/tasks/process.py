"""A task's plant with its actuators, its sensors and its cost. All copies go in step."""

from typing import Any

import numpy as np

from rltrain.plants.models.base import Model
from rltrain.plants.models.environment import Environment
from rltrain.plants.tasks import scenarios
from rltrain.plants.tasks.actuators import Actuators
from rltrain.plants.tasks.cost import Cost
from rltrain.plants.tasks.scenarios import Scenario
from rltrain.support.errors import BadInput

RUNAWAY = 300  # times an output's width, or its distance at the start. Beyond it a copy is lost
LOST = 100.0  # the cost of each step from then on
TRIAL_COPIES = 8


class Process:
    """It keeps the episode so far, in arrays of [step, copy, signal]."""

    def __init__(self, model: Model) -> None:
        self.model, self.task, self.measured = model, model.task, model.task.measured
        self.task.check()
        self.environment = model if isinstance(model, Environment) else None
        self.actuators = Actuators(self.task, model.is_continuous)
        self.actions = self.actuators.actions
        self.reach: Any = np.inf
        self.centre: Any = 0.0
        self._try()
        played = slice(self.t + 1)
        self.cost = cost = Cost.of(self.task, self.outputs[played], self.setpoints[played])
        if self.environment:
            # What an error of a whole range costs in its own reward sizes the other costs.
            errors = cost.errors(self.outputs[1:], self.setpoints[:-1])[self.is_played]
            self.price = float(self.rewards[self.is_played].std() / max(errors.std(), 1e-3))
        else:
            distance = np.abs(self.outputs[0] - cost.centre).max(axis=0)
            self.centre, self.reach = cost.centre, RUNAWAY * np.maximum(cost.width, distance)

    def _try(self) -> None:
        """Shows the sizes of the signals for which the file gives none."""
        self.begin(scenarios.drawn(self.model, range(TRIAL_COPIES)))
        held = np.random.default_rng(0).uniform(-0.5, 0.5, self.commands[0].shape)
        for _ in range(self.task.steps if self.environment else self.task.steps // 10):
            self.step(self.actions.scale(held))

    def begin(self, scenario: Scenario) -> np.ndarray:
        """Returns the observations: the measured outputs, and then the setpoints."""
        self.scenario, self.t, (steps, copies, inputs) = scenario, 0, scenario.load.shape
        self.actuators.begin(scenario, self.model.delays(scenario.draws))
        self.commands = np.zeros((steps + 1, copies, inputs))  # scaled; the first is the start
        self.commands[0] = self.actuators.last
        self.outputs = np.zeros((steps + 1, copies, len(self.task.outputs)))
        self.setpoints = scenario.setpoints.copy()
        self.rewards, self.is_played = np.zeros((steps, copies)), np.ones((steps, copies), bool)
        self.lost: np.ndarray | None = None
        self.runaway = ""  # what the first copy to be lost did
        drive = np.hstack([self.actions.scale(self.commands[0]), scenario.disturbances[0]])
        with np.errstate(all="ignore"):
            outputs = self.model.begin(scenario.draws, drive)
        for i in np.flatnonzero(~np.isfinite(outputs).all(axis=0)):
            name = list(self.task.outputs)[i]
            raise BadInput(f"the output {name} is not finite at the start. Check the states.")
        return self._observe(outputs)

    def step(self, actions: np.ndarray) -> np.ndarray:
        t, environment = self.t, self.environment
        drives = self.actuators.step(t, self.actuators.scaled(actions))
        if self.task.disturbances:
            disturbances = self.scenario.disturbances[t][None].repeat(len(drives), axis=0)
            drives = np.concatenate([drives, disturbances], axis=2)
        if environment:
            self.is_played[t] = ~(environment.terminated | environment.truncated)
        with np.errstate(all="ignore"):
            outputs = self.model.step(t * self.task.dt, self.actuators.spans, drives)
        if environment:
            self.rewards[t] = environment.rewards
        is_near = np.abs(outputs - self.centre) < self.reach
        if self.lost is not None or not is_near.all():
            outputs = self._without_lost(outputs, is_near)
        self.t += 1
        self.commands[self.t] = self.actuators.last
        return self._observe(outputs)

    def _without_lost(self, outputs: np.ndarray, is_near: np.ndarray) -> np.ndarray:
        """A copy that is lost keeps its last outputs."""
        if self.lost is None:
            copy, i = np.argwhere(~is_near)[0]
            name, time = list(self.task.outputs)[i], (self.t + 1) * self.task.dt
            self.runaway = self.model.fault or f"{name} is {outputs[copy, i]:g} at time {time:g}."
            self.lost = np.zeros(len(outputs), bool)
        self.lost = self.lost | ~is_near.all(axis=1)
        self.is_played[self.t] = ~self.lost
        self.model.abandon(self.lost)
        return np.where(self.lost[:, None], self.outputs[self.t], outputs)

    def _observe(self, outputs: np.ndarray) -> np.ndarray:
        t = self.t
        self.outputs[t] = outputs
        for place, entry in self.environment.goals.items() if self.environment else ():
            self.setpoints[t, :, place] = self.environment.seen[:, entry]  # type: ignore[union-attr]
        readings = outputs[:, self.measured] + self.scenario.noise[t]
        return np.concatenate([readings, self.setpoints[t]], axis=1, dtype=np.float32)

    def costs(self, first: int = 0) -> np.ndarray:
        """Of each step from that one on, as [step, copy]."""
        before, after = slice(first, self.t), slice(first + 1, self.t + 1)
        outputs, moves = self.outputs[after], self.commands[after] - self.commands[before]
        if self.environment:
            penalties = self.price * self.cost.penalties(outputs, moves)
            return (penalties - self.rewards[before]) * self.is_played[before]
        costs = self.cost(outputs, self.setpoints[before], moves)
        return np.where(self.is_played[before], costs, LOST)

    def merits(self) -> np.ndarray:
        """For each copy, lower is better. Their mean ranks controllers."""
        mean = self.costs().mean(axis=0)
        return mean if self.environment else np.log1p(mean)  # so a lost copy cannot drown the rest

    def moves(self) -> np.ndarray:
        """Of each scaled input, the mean size of its change from one sample to the next."""
        return np.abs(np.diff(self.commands, axis=0))[self.is_played].mean(axis=0)

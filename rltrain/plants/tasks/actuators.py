"""What lies between the controller and the plant: rate limits, gains, loads and dead times.

Inputs are scaled to [-1, 1] here.
"""

from typing import Any

import numpy as np

from rltrain.config.task import Input, Task
from rltrain.plants.tasks.scenarios import Scenario
from rltrain.spaces.actions import Actions
from rltrain.support.arrays import limited

NO_RATE_LIMIT = 4.0  # for each sample; twice the range


class Actuators:
    def __init__(self, task: Task, is_continuous: bool) -> None:
        inputs = list(task.inputs.values())
        self.actions = actions = Actions(*np.array([[i.min, i.max] for i in inputs], float).T)
        rates = np.array([i.rate or np.inf for i in inputs]) * task.dt
        self.rate = np.minimum(rates / actions.radius, NO_RATE_LIMIT)
        self.start = self.scaled(np.array([_start(i) for i in inputs]))
        delays = np.round([i.delay / task.dt for i in inputs], 9)
        # An input that is late by a part of a sample changes within one, which splits that.
        splits = np.unique([0, 1, *(delays % 1 if is_continuous else [])])
        self.spans: list[float] = (np.diff(splits) * task.dt).tolist()
        whole = np.floor(delays) + (splits[:-1, None] < delays % 1)
        self.delays = whole if is_continuous else delays[None]  # [span, input]

    def scaled(self, in_units: np.ndarray) -> np.ndarray:
        return (in_units - self.actions.centre) / self.actions.radius

    def reachable(self, in_units: np.ndarray) -> np.ndarray:
        """The nearest inputs that the rate limits allow now."""
        nearest = limited(self.scaled(in_units), self.last - self.rate, self.last + self.rate)
        return self.actions.centre + self.actions.radius * nearest

    def begin(self, scenario: Scenario, more_delay: Any) -> None:
        self.scenario, (steps, copies, inputs) = scenario, scenario.load.shape
        self.last = self.pivot = np.tile(self.start, (copies, 1))
        late = self.delays[:, None] + (scenario.delay + more_delay)[:, None]
        # Any other part of a sample is had by mixing two neighbours.
        whole, self.mix = np.divmod(late, 1)
        self.before, self.row = int(whole.max()) + 1, copies * inputs
        self.sent = np.tile(self.start, (self.before + steps, copies, 1))
        rows = self.before + np.arange(steps)[:, None, None, None] - whole.astype(int)
        self.places = rows * self.row + np.arange(self.row).reshape(copies, inputs)

    def step(self, t: int, command: np.ndarray) -> np.ndarray:
        """What reaches the plant in each span, in its units."""
        scenario, pivot = self.scenario, self.pivot
        self.last = command = limited(command, self.last - self.rate, self.last + self.rate)
        varied = pivot + scenario.gain[t] * (command - pivot) + scenario.load[t]
        self.sent[self.before + t] = limited(varied, -1.0, 1.0)
        self.pivot = pivot + scenario.follow[t] * (command - pivot)
        newer, older = self.sent.take(self.places[t]), self.sent.take(self.places[t] - self.row)
        return self.actions.centre + self.actions.radius * (newer + self.mix[t] * (older - newer))


def _start(given: Input) -> float:
    """Where an input has been before an episode."""
    assert given.min is not None and given.max is not None
    idle = 0.0 if given.min <= 0 <= given.max else (given.min + given.max) / 2
    return next(value for value in (given.start, given.safe, idle) if value is not None)

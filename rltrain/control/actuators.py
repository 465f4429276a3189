"""What lies between the controller and the plant: rate limits, gains, loads and dead times.

Each input is scaled to [-1, 1] here, and time counts samples. For the controller's command c:

    u[t]     = clip(c[t], u[t - 1] - rate, u[t - 1] + rate)           the rate limit
    s[t]     = clip(o[t] + gain[t] (u[t] - o[t]) + load[t], -1, 1)    what is sent to the plant
    o[t + 1] = o[t] + adaptation[t] (u[t] - o[t])                     the operating point
    v[t]     = (1 - m) s[t - n] + m s[t - n - 1]                      what arrives, n + m late

The scenario gives the gain, the load and the adaptation. The gain acts about the operating point o,
a slow average of the input, so it changes the loop's gain but not the steady states within reach.

The dead time is n whole samples and a fraction m. If the plant is continuous, the fraction of a
dead time that the task declares is exact: the sample is split into spans at the moment at which
the input changes. Any other fraction mixes two neighbouring samples, as above. Of a range of dead
times, the shortest counts as declared, and the scenario adds the rest.
"""

from typing import Any

import numpy as np

from rltrain.control.scenarios import Scenario
from rltrain.control.task import Input, Task, ends
from rltrain.policy.actions import Actions
from rltrain.support.arrays import limited

NO_RATE_LIMIT = 4.0  # This is twice a scaled input's range, so it never binds, and it is finite.


class Actuators:
    """The actuators of many episodes at once. apg.py has the adjoint of `step`."""

    def __init__(self, task: Task, is_continuous: bool) -> None:
        inputs = list(task.inputs.values())
        low, high = np.array([[given.min, given.max] for given in inputs], float).T
        self.actions = Actions(low, high)
        rates = np.array([given.rate or np.inf for given in inputs]) * task.dt
        self.rate = np.minimum(rates / self.actions.radius, NO_RATE_LIMIT)
        self.start = self.scaled(np.array([_start(given) for given in inputs]))
        # Rounding keeps a quotient such as 0.3 / 0.1 from splitting off a span of 1e-16.
        delays = np.round([ends(given.delay)[0] / task.dt for given in inputs], 9)
        if is_continuous:
            fractions = delays % 1
            edges = np.unique([0, 1, *fractions])
            # In a span that starts before an input changes, the input is one more sample old.
            self.delays = np.floor(delays) + (edges[:-1, None] < fractions)  # [span, input]
        else:
            edges = np.array([0, 1])
            self.delays = delays[None]
        self.spans: list[float] = (np.diff(edges) * task.dt).tolist()

    def begin(self, scenario: Scenario, plant_delays: Any) -> None:
        """Starts the episodes. `plant_delays` are the dead times that the model leaves to it."""
        steps, episodes, inputs = scenario.load.shape
        self.scenario = scenario
        self.last = np.tile(self.start, (episodes, 1))
        self.operating_point = self.last
        # The next four arrays of delays and indices are [step, span, episode, input].
        delays = self.delays[:, None] + (scenario.delay + plant_delays)[:, None]
        self.last_delays = delays[-1]
        whole, self.fraction = np.divmod(delays, 1)
        # `sent` holds s, after a lead of samples from before the episode that covers every delay.
        self.lead = int(whole.max()) + 1
        self.sent = np.tile(self.start, (self.lead + steps, episodes, 1))
        # `arriving` indexes s[t - n] in the flattened `sent`. s[t - n - 1] is a stride earlier.
        self.stride = episodes * inputs
        samples = self.lead + np.arange(steps)[:, None, None, None] - whole.astype(int)
        self.arriving = samples * self.stride + np.arange(self.stride).reshape(episodes, inputs)

    def step(self, t: int, command: np.ndarray) -> np.ndarray:
        """Takes the scaled commands, and returns what arrives in each span in the plant's units."""
        scenario = self.scenario
        self.last = limited(command, self.last - self.rate, self.last + self.rate)
        distance = self.last - self.operating_point
        varied = self.operating_point + scenario.gain[t] * distance + scenario.load[t]
        self.sent[self.lead + t] = limited(varied, -1.0, 1.0)
        self.operating_point = self.operating_point + scenario.adaptation[t] * distance
        newer = self.sent.take(self.arriving[t])
        older = self.sent.take(self.arriving[t] - self.stride)
        arrived = newer + self.fraction[t] * (older - newer)
        return self.actions.centre + self.actions.radius * arrived

    def scaled(self, in_units: np.ndarray) -> np.ndarray:
        return (in_units - self.actions.centre) / self.actions.radius

    def reachable(self, in_units: np.ndarray) -> np.ndarray:
        """Returns the nearest inputs that the rate limits allow now."""
        nearest = limited(self.scaled(in_units), self.last - self.rate, self.last + self.rate)
        return self.actions.centre + self.actions.radius * nearest


def _start(given: Input) -> float:
    """Returns the value that an input has had before an episode."""
    assert given.min is not None and given.max is not None
    if given.start is not None:
        return given.start
    if given.safe is not None:
        return given.safe
    return 0.0 if given.min <= 0 <= given.max else (given.min + given.max) / 2

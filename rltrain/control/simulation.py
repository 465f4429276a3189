"""Closes the loop on many copies of a task at once, in scenarios of one's own choosing.

A task's plant with its actuators, its sensors and its cost. All copies go in step.

A task's cost, which needs no tuning: errors, moves and limits, each as a share of its range.

What lies between the controller and the plant: rate limits, gains, loads and dead times.

Inputs are scaled to [-1, 1] here.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from rltrain.config.schema import Env
from rltrain.control import scenarios
from rltrain.control.controller import ControlLaw
from rltrain.control.models.base import Model
from rltrain.control.models.gym import GymModel
from rltrain.control.scenarios import Scenario
from rltrain.control.task import Input, Task
from rltrain.envs.simulator import Simulator
from rltrain.policy.actions import Actions
from rltrain.policy.base import Controller, Readings
from rltrain.support.arrays import Array, library_of, limited
from rltrain.support.errors import BadInput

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


MOVE = 0.2  # crossing an input's range costs as much as this share of error for one sample
LIMIT, CLEARANCE = 20.0, 0.01  # passing a limit costs so many times an error, from so far inside
STEEP_UP_TO = 10.0  # a larger cost grows only as its logarithm, so that one runaway cannot rule
FAR = 1e6  # stands for no limit


class Cost(NamedTuple):
    """Its arrays may be NumPy's or torch's. The first four have an entry for each output."""

    centre: Array
    width: Array
    low: Array  # the limits, as shares of the width from the centre
    high: Array
    tracked: list[int]
    weights: Array
    move_weights: Array
    limit_weight: float

    @classmethod
    def of(cls, task: Task, outputs: np.ndarray, setpoints: np.ndarray) -> "Cost":
        """`outputs` and `setpoints` are a trial's, as [step, copy, signal]."""
        goals = dict(zip(task.tracked, np.moveaxis(setpoints, -1, 0), strict=True))
        signals = list(task.outputs.values())
        scales = [_scale(o, outputs[..., i], goals.get(i)) for i, o in enumerate(signals)]
        centre, width = np.array(scales).T
        low, high = (np.array([getattr(o, end) for o in signals], float) for end in ("min", "max"))
        weights = np.array([signals[i].weight for i in task.tracked])
        moves = np.array([i.move_weight for i in task.inputs.values()])
        return cls(
            *(centre, width),
            np.nan_to_num((low - centre) / width + CLEARANCE, nan=-FAR),
            np.nan_to_num((high - centre) / width - CLEARANCE, nan=FAR),
            *(task.tracked, weights, MOVE * moves / 2),
            LIMIT * max(weights.sum(), moves.max() * MOVE, 1.0),  # so no weight can outbid a limit
        )

    def errors(self, outputs: Array, setpoints: Array) -> Array:
        shares = (outputs[..., self.tracked] - setpoints) / self.width[self.tracked]
        return abs(shares) @ self.weights

    def penalties(self, outputs: Array, moves: Array) -> Array:
        """`moves` are the changes of the inputs, scaled to [-1, 1]."""
        y = (outputs - self.centre) / self.width
        excess = (y - self.high).clip(min=0) + (self.low - y).clip(min=0)
        return abs(moves) @ self.move_weights + self.limit_weight * excess.sum(-1)

    def __call__(self, outputs: Array, setpoints: Array, moves: Array) -> Array:
        cost = self.errors(outputs, setpoints) + self.penalties(outputs, moves)
        beyond = library_of(cost).log(cost.clip(min=STEEP_UP_TO) / STEEP_UP_TO)
        return cost.clip(max=STEEP_UP_TO) + STEEP_UP_TO * beyond


def _scale(output: Any, values: np.ndarray, setpoints: np.ndarray | None) -> tuple[float, float]:
    """An output's centre and width, by its setpoints, its limits, its starts or the trial."""
    pairs = [output.setpoint] if isinstance(output.setpoint, list) else []
    if isinstance(output.setpoint, dict) and setpoints is not None:
        pairs.append([setpoints.min(), setpoints.max()])
    limits = [limit for limit in (output.min, output.max) if limit is not None]
    pairs += [limits] if len(limits) == 2 else []
    anchors = [*limits, *([] if setpoints is None else [setpoints.mean()])]
    for seen in (values[0], values[np.isfinite(values)]):
        pairs.append([min([*anchors, seen.min()]), max([*anchors, seen.max()])])
    low, high = next(((a, b) for a, b in pairs if b - a > 1e-9 * abs(b)), pairs[-1])
    return (low + high) / 2, high - low if high - low > 1e-9 * abs(high) else max(abs(high), 1.0)


RUNAWAY = 300  # times an output's width, or its distance at the start. Beyond it a copy is lost
LOST = 100.0  # the cost of each step from then on
TRIAL_COPIES = 8


class Simulation:
    """It keeps the episode so far, in arrays of [step, copy, signal]."""

    def __init__(self, model: Model) -> None:
        self.model, self.task, self.measured = model, model.task, model.task.measured
        self.task.check()
        self.environment = model if isinstance(model, GymModel) else None
        # False where the plant sets its own setpoints and loads, and ends its own episodes.
        self.follows_scenarios = self.environment is None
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


class ClosedLoop:
    def __init__(self, settings: Env, training: bool) -> None:
        self.simulator = Simulator(settings, training)
        self.simulation: Simulation = self.simulator.env.unwrapped.simulation
        self.task, self.model = self.simulation.task, self.simulation.model
        self.actions = self.simulation.actions
        self.observations = self.simulator.observations
        self.boundary = self.simulator.boundary

    def run(self, controller: Controller, scenario: Scenario) -> Simulation:
        """Returns the process, which holds what happened until the next run."""
        process, boundary = self.simulation, self.simulator.boundary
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
        self, loop: ControlLaw, network: Callable[[np.ndarray], np.ndarray], actions: Actions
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

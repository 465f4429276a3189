"""The closed-loop simulation of a task, for many episodes at once.

    setpoints --> controller --> actuators --> plant --> outputs --> cost
                      ^                                     |
                      +---------- readings <-- noise <------+

A `Simulation` is all of this but the controller, and follows a `Scenario`. A `ClosedLoop` plays a
controller on it. Tuning, APG and the review work through a `ClosedLoop`, and an agent that explores
steps the `Simulation` through environment.py.
"""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from rltrain.config.schema import Env
from rltrain.control import scenarios
from rltrain.control.actuators import Actuators
from rltrain.control.controller import ControlLaw
from rltrain.control.cost import NO_PERIOD, Cost
from rltrain.control.models.base import Model
from rltrain.control.models.gym import GymModel
from rltrain.control.scenarios import Scenario
from rltrain.control.task import Task
from rltrain.envs.isolation import Boundary
from rltrain.policy.actions import Actions
from rltrain.policy.base import Controller, Readings, close_loop
from rltrain.policy.observations import Observations
from rltrain.support import search
from rltrain.support.arrays import wrapped
from rltrain.support.errors import BadInput, RltrainError, placed

# An episode has diverged once an output is this many times further from its centre than its width,
# or than it was at the start. That is far beyond any transient, and far short of an overflow.
DIVERGED_AT = 300
DIVERGED_COST = 100.0  # Each sample costs this from then on, which is more than such an error does.
UNBOUNDED = 1e15  # Any output beyond this has diverged, and its square still fits a float32.
TRIAL_EPISODES = 8  # The trial only has to show the signals' rough sizes.
SMALLEST_DEVIATION = 1e-3  # This floor keeps errors that never vary from dividing by zero.

ControllerFor = Callable[[int], Controller]  # It makes a controller for so many episodes at once.


class Simulation:
    """A task's plant with its actuators, its sensors and its cost.

    It keeps the episodes so far, up to sample `t`, in arrays of [step, episode, signal]:

        outputs      the true outputs, from the start on
        setpoints    the setpoints, from the start on
        commands     the scaled inputs after the rate limit, from their value before the start on
        is_played    whether each step counts, as [step, episode]

    `diverged` marks the episodes that have diverged, and is None while none has.
    """

    follows_scenarios = True  # Its setpoints, loads and length are those that `begin` is given.

    def __init__(self, model: Model) -> None:
        self.model = model
        self.task = model.task
        self.task.check()
        self.measured = self.task.measured
        self.fed_forward = self.task.fed_forward
        periods = [output.period or NO_PERIOD for output in self.task.outputs.values()]
        self.sensor_periods = np.array(periods)[self.measured]
        self.actuators = Actuators(self.task, model.is_continuous)
        self.actions = self.actuators.actions
        # Until the outputs' sizes are known, only one that is not finite counts as diverged.
        self.centre: Any = 0.0
        self.reach: Any = np.inf
        self._calibrate()

    def _calibrate(self) -> None:
        """Sizes the cost and the test of divergence, by a trial too short for a plant to go far."""
        self.cost = self._cost_from_trial(self.task.steps // 10)
        # An output spans these two at its starts or, if the task gives it no range, in the trial.
        has_range = [output.has_range for output in self.task.outputs.values()]
        seen = np.where(has_range, self.outputs[0], self.outputs[: self.t + 1])
        self.first_seen = np.array([seen.min(axis=(0, 1)), seen.max(axis=(0, 1))])
        distance = np.abs(self.first_seen - self.cost.centre).max(axis=0)
        self.centre = self.cost.centre
        self.reach = DIVERGED_AT * np.maximum(self.cost.width, distance)
        for i, output in enumerate(self.task.outputs.values()):
            # A short trial says too little of how far an output with no declared range may go.
            if output.period or (output.setpoint is None and not output.has_limit):
                self.reach[i] = max(self.reach[i], UNBOUNDED)

    def _cost_from_trial(self, steps: int) -> Cost:
        """Holds random inputs, to see the sizes of the signals for which the task gives none."""
        self.begin(scenarios.drawn(self.model, range(TRIAL_EPISODES)))
        held = np.random.default_rng(0).uniform(-0.5, 0.5, self.commands[0].shape)
        for _ in range(steps):
            self.step(self.actions.scale(held))
        return Cost.of(self.task, self.outputs[: steps + 1], self.setpoints[: steps + 1])

    def begin(self, scenario: Scenario) -> np.ndarray:
        """Starts the episodes, and returns their first observations."""
        steps, episodes, inputs = scenario.load.shape
        self.scenario = scenario
        self.t = 0
        self.actuators.begin(scenario, self.model.delays(scenario.draws))
        self.commands = np.zeros((steps + 1, episodes, inputs))
        self.commands[0] = self.actuators.last
        self.outputs = np.zeros((steps + 1, episodes, len(self.task.outputs)))
        self.setpoints = scenario.setpoints.copy()
        self.has_late_sensors = bool(scenario.sensor_delay.any())
        self.is_played = np.ones((steps, episodes), bool)
        self.diverged: np.ndarray | None = None
        self.divergence = ""  # This sentence says how the first episode diverged.
        drive = np.hstack([self.actions.scale(self.commands[0]), scenario.disturbances[0]])
        with np.errstate(all="ignore"):
            outputs = self.model.begin(scenario.draws, drive)
        is_finite = np.isfinite(outputs).all(axis=0)
        if not is_finite.all():
            name = list(self.task.outputs)[is_finite.argmin()]
            raise BadInput(f"the output {name} is not finite at the start. Check the states.")
        return self._observe(outputs)

    def step(self, actions: np.ndarray) -> np.ndarray:
        """Applies inputs in the plant's units for one sample, and returns the observations."""
        drives = self.actuators.step(self.t, self.actuators.scaled(actions))
        if self.task.disturbances:
            disturbances = self.scenario.disturbances[self.t][None].repeat(len(drives), axis=0)
            drives = np.concatenate([drives, disturbances], axis=2)
        with np.errstate(all="ignore"):
            outputs = self.model.step(self.t * self.task.dt, self.actuators.spans, drives)
        is_near = np.abs(outputs - self.centre) < self.reach  # This is False for NaN.
        if self.diverged is not None or not is_near.all():
            outputs = self._freeze_diverged(outputs, is_near)
        self.t += 1
        self.commands[self.t] = self.actuators.last
        return self._observe(outputs)

    def _freeze_diverged(self, outputs: np.ndarray, is_near: np.ndarray) -> np.ndarray:
        """Returns the outputs, in which each episode that has diverged keeps its last good ones."""
        if self.diverged is None:
            episode, i = np.argwhere(~is_near)[0]
            name = list(self.task.outputs)[i]
            time = (self.t + 1) * self.task.dt
            seen = f"{name} is {outputs[episode, i]:g} at time {time:g}."
            self.divergence = self.model.fault or seen
            self.diverged = np.zeros(len(outputs), bool)
        self.diverged = self.diverged | ~is_near.all(axis=1)
        self.is_played[self.t] = ~self.diverged
        self.model.abandon(self.diverged)
        return np.where(self.diverged[:, None], self.outputs[self.t], outputs)

    def _observe(self, outputs: np.ndarray) -> np.ndarray:
        self.outputs[self.t] = outputs
        return self.observation()

    def observation(self) -> np.ndarray:
        """Returns what the controller is given now."""
        readings = self.outputs[self.t][:, self.measured]
        if self.has_late_sensors:
            newer, older, fraction = self.sensed(self.t)
            change = wrapped(self.outputs[older] - self.outputs[newer], self.sensor_periods)
            readings = self.outputs[newer] + fraction * change
        noise = self.scenario.noise[self.t]
        parts = [readings + noise[:, : len(self.measured)], self.setpoints[self.t]]
        if self.fed_forward:
            disturbances = self.scenario.disturbances[min(self.t, len(self.is_played) - 1)]
            parts.append(disturbances[:, self.fed_forward] + noise[:, len(self.measured) :])
        return np.concatenate(parts, axis=1, dtype=np.float32)

    def sensed(self, t: int) -> tuple[Any, Any, np.ndarray]:
        """Returns the indices of the two outputs that each reading mixes, and the older's share."""
        whole, fraction = np.divmod(self.scenario.sensor_delay, 1)
        samples = t - whole.astype(int)
        episodes = np.arange(len(samples))[:, None]
        newer = (samples.clip(0), episodes, self.measured)
        return newer, ((samples - 1).clip(0), episodes, self.measured), fraction

    def targets(self, first: int = 0) -> np.ndarray:
        """Returns what the outputs should be after each step from `first` on.

        That is the setpoint which the controller knew when it acted, but a ramp moves on meanwhile.
        """
        return self.setpoints[first : self.t] + self.scenario.slopes[first : self.t]

    def costs(self, first: int = 0) -> np.ndarray:
        """Returns the cost of each step from `first` on, as [step, episode]."""
        outputs, commands, moves = self._results(first)
        costs = self.cost(outputs, self.targets(first), commands, moves)
        return np.where(self.is_played[first : self.t], costs, DIVERGED_COST)

    def _results(self, first: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the outputs, the commands and their moves, for each step from `first` on."""
        after = slice(first + 1, self.t + 1)
        commands = self.commands[after]
        return self.outputs[after], commands, commands - self.commands[first : self.t]

    def ranking_costs(self) -> np.ndarray:
        """Returns a cost for each episode, whose mean ranks controllers.

        It is a logarithm, so that an episode that has diverged cannot drown the others.
        """
        return np.log1p(self.costs().mean(axis=0))

    def has_ended(self) -> np.ndarray:
        """Marks the episodes that have ended before their time."""
        return ~self.is_played[-1]

    def moves(self) -> np.ndarray:
        """Returns the mean size of each scaled input's change from one sample to the next."""
        return np.abs(np.diff(self.commands, axis=0))[self.is_played].mean(axis=0)


class EpisodicSimulation(Simulation):
    """The simulation of a plant that sets its own setpoints, ends its episodes and gives a reward.

    Only the scenario's seeds, its noise and its changes to the actuators apply. A sample costs

        price * (the terms of cost.py for moves, prices and limits) - reward

    The price is the reward that an error of a whole range loses. So moves and limits weigh as much
    against errors as they do for any other plant.
    """

    follows_scenarios = False
    model: GymModel

    def _calibrate(self) -> None:
        self.cost = self._cost_from_trial(self.task.steps)
        seen = self.outputs[1:][self.is_played]
        self.first_seen = np.array([seen.min(axis=0), seen.max(axis=0)])
        errors = self.cost.errors(self.outputs[1:], self.setpoints[:-1])[self.is_played]
        rewards = self.rewards[self.is_played]
        deviation = max(errors.std(), SMALLEST_DEVIATION) if self.task.tracked else 1.0
        self.price = float(rewards.std() / deviation) or 1.0

    def begin(self, scenario: Scenario) -> np.ndarray:
        self.rewards = np.zeros(scenario.load.shape[:2])
        self.model.is_lengthened = len(scenario.load) > self.task.steps
        return super().begin(scenario)

    def step(self, actions: np.ndarray) -> np.ndarray:
        t = self.t
        self.is_played[t] = self.model.is_running
        obs = super().step(actions)
        self.rewards[t] = self.model.rewards
        return obs

    def _observe(self, outputs: np.ndarray) -> np.ndarray:
        for k, entry in self.model.setpoint_entries.items():
            self.setpoints[self.t, :, k] = self.model.obs[:, entry]
        return super()._observe(outputs)

    def costs(self, first: int = 0) -> np.ndarray:
        steps = slice(first, self.t)
        penalties = self.price * self.cost.penalties(*self._results(first))
        return (penalties - self.rewards[steps]) * self.is_played[steps]

    def has_ended(self) -> np.ndarray:
        return self.model.terminated | (False if self.diverged is None else self.diverged)

    def ranking_costs(self) -> np.ndarray:
        """A reward may have either sign, so this cost is a plain mean."""
        return self.costs().mean(axis=0)


def open_simulation(settings: Env, training: bool) -> Simulation:
    """Opens the task's plant and tries it. The caller must close the simulation's `model`."""
    model = None
    try:
        task = Task.of(settings)
        search.use_task_folder(task.folder)
        simulation_class = Simulation if task.kind.follows_scenarios else EpisodicSimulation
        with np.errstate(all="ignore"):
            model = task.kind.open(task, settings, training)
            return simulation_class(model)
    except BaseException as error:
        if model:
            model.close()
        if isinstance(error, RltrainError) and settings.id not in str(error):
            placed(error, f"{settings.id}:")
        raise


class ClosedLoop:
    """Plays controllers on a task's simulation, in scenarios of the caller's choosing.

    The plant is the user's code, so it runs behind a `Boundary`, which keeps its global modes and
    random generators apart from the trainer's.
    """

    applied: np.ndarray | None = None  # No action is replaced on its way to the actuators.

    def __init__(self, settings: Env, training: bool) -> None:
        self.boundary = Boundary({})
        try:
            self.boundary.seed(0)
            self.simulation = self.boundary.call(open_simulation, settings, training)
        finally:
            self.boundary.release()
        self.task = self.simulation.task
        self.model = self.simulation.model
        self.actions = self.simulation.actions
        self.observations = Observations.flat((len(self.task.observation_names()),))

    def run(self, controller: Controller, scenario: Scenario) -> Simulation:
        """Returns the simulation, which holds what happened until the next run."""
        self.scenario = scenario
        close_loop(self, controller)
        self.boundary.restore_modes()
        return self.simulation

    def begin(self) -> Readings:
        """Starts the scenario. With `step`, this is the `System` that `close_loop` plays."""
        self.boundary.seed(0)
        obs = self.boundary.call(self.simulation.begin, self.scenario)
        return Readings(obs, obs.copy().__getitem__)

    def step(self, actions: np.ndarray) -> Readings | None:
        obs = self.boundary.call_again(self.simulation.step, self.actions.clip(actions))
        if self.simulation.t == len(self.scenario.load):
            return None
        return Readings(obs, obs.copy().__getitem__)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.boundary.close(self.model.close)


class RecordingController:
    """Plays a control law with any function as its network, and keeps all that the law saw.

    Unlike a `TaskPolicy`, it has no guard against bad readings.
    """

    def __init__(
        self, law: ControlLaw, network: Callable[[np.ndarray], np.ndarray], actions: Actions
    ) -> None:
        self.law = law
        self.network = network
        self.actions = actions

    def reset(self) -> None:
        self.observations: list[np.ndarray] = []
        self.memories: list[np.ndarray] = []  # Each is the memory from before an observation.

    def act(self, readings: Readings, applied: np.ndarray | None = None) -> np.ndarray:
        if not self.memories:
            self.memories.append(self.law.start(readings.flat))
        memory = self.law.sense(self.memories[-1], readings.flat)
        memory = self.law.act(memory, self.network(memory))
        self.observations.append(readings.flat)
        self.memories.append(memory)
        return self.actions.centre + self.actions.radius * self.law.last_command(memory)

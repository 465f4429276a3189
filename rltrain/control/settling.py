"""Holds a loop at its operating points, and tells whether it is stable and settles there.

The operating points are the middle of the task's ranges, and their corners: those of the setpoints,
the disturbances, the parameters and the dead times. The middle is also approached from starts all
over their ranges. Each point is held for DURATIONS durations without noise, and once more after a
push on the inputs. A plant that runs its own episodes plays long ones.

A signal's motion is its standard deviation about a straight line, as a share of its range. The line
takes out a slow drift, and leaves any oscillation. Over the last tenth of the time, a loop is

    unstable   if it has diverged, its motion is over half of TOLERANCE or still grows, or its
               linearised loop has a pole outside the unit circle
    off        if |mean (y - r)|, less its motion, is over TOLERANCE or what the task requires

A plant may move by itself, as in a daily cycle. So motion that the pushed twin shares to the letter
does not count, unless the plant's equations ignore the time or the inputs bang to and fro.

A point is out of reach if the loop is held off there by an input's bound or an output's limit, and
the plant has no steady state that would do better.
"""

from itertools import product
from typing import NamedTuple

import numpy as np

from rltrain.control import scenarios
from rltrain.control.cost import CLEARANCE
from rltrain.control.identification import Identified, identify
from rltrain.control.linearisation import Dynamics, Plant, System, linearised_policy, state_sizes
from rltrain.control.models.base import StateModel
from rltrain.control.scenarios import Scenario
from rltrain.control.service import FAILED, HOLDING, TaskPolicy
from rltrain.control.simulation import ClosedLoop, ControllerFor, Simulation
from rltrain.control.task import Task
from rltrain.policy.base import Controller

DURATIONS = 10
TOLERANCE = 0.02  # Unless a task requires otherwise, this share of a range counts as settled.
MOST_CORNERS = 32  # The corners double with each signal, so beyond five signals they are sampled.
OWN_EPISODES = 6  # A plant that sets its own setpoints plays so many in place of the points.
STARTS = 6  # So many starts are tried: both ends of all their ranges, and the rest at random.
PUSH = 0.05  # The twin's scaled inputs get this load for the first tenth of a duration.
STILL = 5e-4  # Less motion than this is none.
GROWTH = 1.5  # Motion that has grown by this factor in the second half of the time is unstable.
SHARED = 0.01  # Twins share their motion if that of their difference is below this share of it.
BANGING = 0.1  # An input that moves by this share of its range at each sample is in a limit cycle.
LARGEST_POLE = 1 + 1e-5  # An integrator outside the loop has a pole at 1, give or take rounding.
# A linear model that grows by this factor over the trial, while the loop lies still, is wrong, as
# it is at a kink.
REFUTED = 1e6
SATURATED = 0.999
NO_OFFSET = 0.001
IDENTIFIED_FROM = 3  # The loop settles for so many durations before it is stirred.
FEWEST_STIRRED = 200

# The trials of robustness change the loop by these pairs of a gain and added samples of dead time.
# They lie within the domain randomisation, so the base controller was tuned to bear them.
CHANGES = ((1, 0), (0.5, 0), (1.6, 0), (1, 1))
LOAD_STEP = 0.01  # This step on the scaled inputs stirs a loop, and leaves it near linear.
# The operating point is found in this many time constants of its filter, before any gain acts.
ADAPTATIONS = 10


class Rest(NamedTuple):
    """How a loop has ended at each operating point. The first point is the middle one."""

    points: Scenario
    instabilities: list[str]  # Each says how the loop is unstable, or is empty.
    offsets: np.ndarray  # [point, setpoint] is NaN for a setpoint that keeps moving.
    excess: np.ndarray  # [point, output] is the furthest beyond a limit, on the way there too.
    is_pinned: np.ndarray  # [point, input] says that the input stays at a bound.
    is_out_of_reach: np.ndarray
    runs_away: np.ndarray  # An output is still on its way at the end.
    is_stuck: np.ndarray  # A bound holds the loop off its setpoint, though that is within reach.
    loops: list[System | None]  # Each is the linearised loop, as `closed` gives it.
    plant: Plant | None  # This is linearised at the middle setpoints, if that was asked for.


def rest_of(loop: ClosedLoop, controller_for: ControllerFor, needs_models: bool) -> Rest:
    """Plays the trials. Without `needs_models`, a plant is identified only where that decides."""
    task = loop.task
    cost = loop.simulation.cost
    points = operating_points(loop, DURATIONS * task.steps)
    count = len(points.draws.seeds)
    scenario = points.take(np.tile(np.arange(count), 2))
    scenario.load[: max(task.steps // 10, 2), count:] = PUSH
    controller = controller_for(2 * count)
    simulation = loop.run(controller, scenario)
    end = _End(simulation)
    instabilities = end.instabilities()
    if isinstance(controller, TaskPolicy):
        is_refused = np.isin(controller.status, (HOLDING, FAILED))[:count] & ~end.has_ended
        for point in np.flatnonzero(is_refused).tolist():
            instabilities[point] = "a reading leaves its valid range, so widen that `sensor`"
    offsets = end.offsets()
    is_off = (np.abs(offsets) > NO_OFFSET * cost.width[task.tracked]).any(axis=1)
    is_held_off = (is_off | end.is_outside()) & (end.is_pinned().any(axis=1) | end.is_at_limit())
    excess = beyond_limits(simulation)[:, :count].max(axis=0)
    setpoints = end.setpoints[-1]
    runs_away = end.runs_away()

    # The next run reuses the simulation, so all that needs this one comes first.
    dynamics = []
    if isinstance(loop.model, StateModel):
        sizes = state_sizes(simulation)
        dynamics = [Dynamics(simulation, point, sizes) for point in range(count)]
    laws: list[System | None] = []
    if isinstance(controller, TaskPolicy) and (dynamics or needs_models):
        laws += linearised_policy(controller, simulation.observation()[:count], len(task.measured))
    models = [Identified(None, None, False)] * count
    lacks_law = dynamics and not laws
    lacks_plant = not dynamics and (needs_models or is_held_off.any())
    if lacks_law or lacks_plant:
        start = IDENTIFIED_FROM * task.steps if simulation.follows_scenarios else 0
        stirred = operating_points(loop, start + max(task.steps, FEWEST_STIRRED))
        models = identify(loop, controller_for, stirred, start)

    is_out_of_reach = np.zeros(count, bool)
    loops: list[System | None] = [None] * count
    for point, (plant, law, is_accurate) in enumerate(models):
        if is_held_off[point] and dynamics:
            is_out_of_reach[point] = dynamics[point].steady_state() is None
        elif is_held_off[point] and plant:
            is_out_of_reach[point] = not plant.can_hold(cost, setpoints[point], task.steps)
        if instabilities[point]:
            continue
        if dynamics:
            plant = dynamics[point].linearised(dynamics[point].x, dynamics[point].u)
        law = laws[point] if laws else law
        if not (plant and law and (dynamics or is_accurate)):
            continue
        linear = closed(plant, law)
        pole = np.abs(np.linalg.eigvals(linear.a)).max(initial=0)
        if pole < LARGEST_POLE:
            loops[point] = linear
        elif dynamics and simulation.t * np.log(pole) < np.log(REFUTED):
            doubling = task.dt / np.log2(pole)
            instabilities[point] = f"the loop is unstable, with a doubling time of {doubling:.3g}"

    middle = models[0].plant
    if dynamics and needs_models:
        found = dynamics[0].steady_state()
        middle = dynamics[0].linearised(*found or (dynamics[0].x, dynamics[0].u))
    is_pinned = end.is_pinned()
    is_stuck = is_off & is_pinned.any(axis=1) & ~is_out_of_reach
    return Rest(
        points=points,
        instabilities=instabilities,
        offsets=offsets,
        excess=excess,
        is_pinned=is_pinned,
        is_out_of_reach=is_out_of_reach,
        runs_away=runs_away,
        is_stuck=is_stuck,
        loops=loops,
        plant=middle,
    )


def closed(plant: Plant, law: System) -> System:
    """Returns the loop from a load on the inputs to minus the commands, which is its T."""
    b = plant.b[:, : len(plant.u0)]
    command = np.hstack([law.d @ plant.sensed, law.c])
    load = np.pad(b, ((0, len(law.a)), (0, 0)))
    opened = np.block([[plant.a, np.zeros((len(b), len(law.a)))], [law.b @ plant.sensed, law.a]])
    return System(opened + load @ command, load, -command, np.zeros((len(command), len(command))))


class _End:
    """The last tenth of each point's trial. Its signals are [sample, point, signal]."""

    def __init__(self, simulation: Simulation) -> None:
        self.simulation = simulation
        self.task = simulation.task
        self.cost = simulation.cost
        self.lengths = simulation.is_played.sum(axis=0).reshape(2, -1).min(axis=0)
        self.count = len(self.lengths)
        self.has_ended = np.logical_or(*simulation.has_ended().reshape(2, -1))
        self.window = max(int(np.median(self.lengths)) // 10, 4)
        self.outputs = self._cut(simulation.outputs)[:, : self.count]
        self.setpoints = self._cut(simulation.setpoints, self.lengths - 1)[:, : self.count]
        self.commands = self._cut(simulation.commands)[:, : self.count]

    def _cut(self, signals: np.ndarray, ends: np.ndarray | None = None) -> np.ndarray:
        """Returns the window up to each point's end, for the points and then for their twins."""
        ends = np.tile(self.lengths if ends is None else ends, 2)
        samples = (ends + np.arange(1 - self.window, 1)[:, None]).clip(0)
        return signals[samples, np.arange(len(ends))]

    def _watched(self, ends: np.ndarray) -> np.ndarray:
        """Returns the outputs that matter and the commands, as shares of their ranges."""
        outputs = self._cut(self.simulation.outputs, ends)
        changes = self.cost.shortest(outputs - outputs[0]) / self.cost.width
        matters = [bool(output.figures) for output in self.task.outputs.values()]
        commands = self._cut(self.simulation.commands, ends) / 2
        return np.concatenate([changes * matters, commands], axis=2)

    def instabilities(self) -> list[str]:
        simulation = self.simulation
        signals = self._watched(self.lengths)
        by_signal = motion(signals).reshape(2, self.count, -1).max(axis=0)
        late = by_signal.max(axis=1)
        earlier = motion(self._watched(self.lengths // 2)).max(axis=1).reshape(2, -1).max(axis=0)
        apart = motion(signals[:, self.count :] - signals[:, : self.count]).max(axis=1)
        is_banging = np.abs(np.diff(self.commands, axis=0)).mean(axis=0).max(axis=1) > 2 * BANGING
        if not simulation.follows_scenarios:
            # The plant's own noise and setpoints move it, so only the push's effect counts.
            late = np.where(is_banging, late, np.minimum(late, apart))
        elif late.max() > STILL and self._may_move_by_itself():
            late = late * ((apart > SHARED * late) | is_banging)
        is_swinging = (late > TOLERANCE / 2) | (late > np.maximum(GROWTH * earlier, STILL))
        is_away = (
            self.cost.errors(self.outputs, self.setpoints)[-1] > TOLERANCE
        ) | self.is_outside()
        has_ended = self.has_ended
        found = []
        for point in range(self.count):
            name = list(self.task.signals)[by_signal[point].argmax()]
            if has_ended[point] and (simulation.follows_scenarios or is_away[point]):
                how = "diverges" if simulation.follows_scenarios else "ends its episode"
                found.append(f"the plant {how} at time {self.lengths[point] * self.task.dt:.3g}")
            elif is_swinging[point] and not has_ended[point]:
                found.append(f"{name} oscillates by {by_signal[point].max():.1%} of its range")
            else:
                found.append("")
        return found

    def offsets(self) -> np.ndarray:
        earlier = self._cut(self.simulation.setpoints, self.lengths - self.window)[:, : self.count]
        is_held = ~np.ptp(np.vstack([earlier, self.setpoints]), axis=0).astype(bool)
        errors = self.cost.deviations(self.outputs, self.setpoints)
        # The mean over a part of a cycle is no offset, so only what exceeds the motion counts.
        swing = motion(errors)
        mean = errors.mean(axis=0)
        return np.where(is_held, mean - mean.clip(-swing, swing), np.nan)

    def runs_away(self) -> np.ndarray:
        outputs = self._watched(self.lengths)[-1, : self.count, : len(self.task.outputs)]
        return (np.abs(outputs) > TOLERANCE).any(axis=1)

    def _may_move_by_itself(self) -> bool:
        """Tells whether the plant's step may depend on the time, within the window."""
        simulation = self.simulation
        model = simulation.model
        if not isinstance(model, StateModel):
            return True
        _, x, drives = model.past[-1]
        first = np.zeros(self.window, int)
        times = self.task.dt * (simulation.t - np.arange(self.window))
        spans = simulation.actuators.spans
        with np.errstate(all="ignore"):
            results = model.sample(times, spans, x[first], drives[:, first], model.constants[first])
        return not all(np.allclose(result, result[0], rtol=1e-9, atol=0) for result in results)

    def is_pinned(self) -> np.ndarray:
        return np.abs(self.commands.mean(axis=0)) > SATURATED

    def is_at_limit(self) -> np.ndarray:
        return self._beyond(TOLERANCE)

    def is_outside(self) -> np.ndarray:
        return self._beyond(-CLEARANCE - NO_OFFSET)

    def _beyond(self, inside: float) -> np.ndarray:
        y = (self.outputs[-1] - self.cost.centre) / self.cost.width
        return ((y < self.cost.low + inside) | (y > self.cost.high - inside)).any(axis=1)


def beyond_limits(simulation: Simulation) -> np.ndarray:
    """Returns each output's excess over its limits, as [step, episode, output].

    An episode may start beyond a limit. That counts only if the output never gets within it.
    """
    limits = [[output.min, output.max] for output in simulation.task.outputs.values()]
    low, high = np.array(limits, float).T  # None becomes NaN, which fmax ignores.
    excess = np.fmax(np.fmax(low - simulation.outputs, simulation.outputs - high), 0)
    counts = np.minimum.accumulate(excess) == 0
    counts[-1] = True
    return (excess * counts)[1:] * simulation.is_played[..., None]


def operating_points(loop: ClosedLoop, steps: int) -> Scenario:
    """Returns a steady episode in the middle of the ranges, and then one at each corner."""
    task = loop.task
    if not loop.simulation.follows_scenarios:
        scenario = scenarios.steady(task, OWN_EPISODES, steps)
        scenario.draws.seeds[:] = range(OWN_EPISODES)
        return scenario
    scenario = corners(task, steps, load=1, with_middle=True)
    low, high = scenarios.ranges(task)["starts"]
    if (low < high).any():
        scenario = scenario.take(np.pad(np.arange(len(scenario.draws.seeds)), (0, STARTS)))
        shares = np.random.default_rng(0).random((STARTS, len(low)))
        shares[:2] = [[0], [1]]
        scenario.draws.starts[-STARTS:] = low + shares * (high - low)
    variants = loop.model.variants
    if variants == 1:
        return scenario
    points = np.arange(max(len(scenario.draws.seeds), variants))
    scenario = scenario.take(points % len(scenario.draws.seeds))
    return scenario._replace(draws=scenario.draws._replace(seeds=points, is_varied=True))


def corners(task: Task, steps: int, load: float, with_middle: bool = False) -> Scenario:
    """Returns a steady episode for each combination of the ranges' ends.

    The disturbances are `load` times as far from their middles as their ends are.
    """
    limits = scenarios.ranges(task) | scenarios.delay_ranges(task)
    keys = ("setpoints", "disturbances", "parameters", "delay", "sensor_delay")
    reaches = [np.ptp(limits[key], axis=0) / 2 for key in keys]
    reaches[1] *= load
    reach = np.concatenate(reaches)
    varied = int(np.count_nonzero(reach))
    if 2**varied <= MOST_CORNERS:
        signs = np.array(list(product([-1, 1], repeat=varied)))
    else:
        signs = np.random.default_rng(0).choice([-1, 1], (MOST_CORNERS, varied))
    if with_middle and varied:
        signs = np.pad(signs, ((1, 0), (0, 0)))
    shifts = np.zeros((len(signs), len(reach)))
    shifts[:, reach > 0] = signs * reach[reach > 0]
    scenario = scenarios.steady(task, len(signs), steps)
    signals = scenario._asdict() | {"parameters": scenario.draws.parameters}
    edges = np.cumsum([len(part) for part in reaches])[:-1]
    for key, shift in zip(keys, np.hsplit(shifts, edges), strict=True):
        signals[key] += shift
    return scenario


def motion(signals: np.ndarray) -> np.ndarray:
    """Returns how far signals of [sample, ...] swing about a straight line."""
    times = np.linspace(-1, 1, len(signals))[:, None, None]
    trend = times * (times * signals).sum(axis=0) / (times**2).sum()
    return (signals - trend).std(axis=0)


def robust_trials(loop: ClosedLoop, controller: Controller) -> int:
    """Counts the trials, under heavy loads and changes to the loop, in which the loop settles.

    A mean cost over noisy episodes hardly shows a small limit cycle, so a network
    must pass as many of these as its base controller does.
    """
    if not loop.simulation.follows_scenarios:
        return 0
    task = loop.task
    steps = 3 * task.steps  # The change and a load step come after the first duration.
    usual = corners(task, steps, load=1)
    count = len(usual.draws.seeds)
    scenario = usual.take(np.tile(np.arange(count), 1 + len(CHANGES)))
    scenario.disturbances[:, :count] = corners(task, steps, task.kind.overload).disturbances
    spread = min(task.spread, 1)
    for k, (gain, delay) in enumerate(CHANGES, start=1):
        changed = np.s_[task.steps :, k * count : (k + 1) * count]
        scenario.gain[changed] = 1 + (gain - 1) * spread
        scenario.delay[changed] += delay * spread
    scenario.load[task.steps :, count:] = LOAD_STEP
    scenario.adaptation[: task.steps] = ADAPTATIONS / task.steps

    simulation = loop.run(controller, scenario)
    cost = simulation.cost
    window = slice(-task.steps // 2, None)
    errors = cost.deviations(simulation.outputs[window], simulation.setpoints[window])
    is_near = (np.abs(errors.mean(axis=0)) < TOLERANCE * cost.width[task.tracked]).all(axis=1)
    is_still = motion(simulation.commands[window] / 2).max(axis=1) < 2 * STILL
    return int((is_near & is_still & simulation.is_played[-1]).sum())

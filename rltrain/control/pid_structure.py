"""Pairs a PID's loops by step tests, and makes its gains from numbers that may vary freely.

Step tests. Each input is stepped in open loop. Its response is the difference from a run without
the step, so the plant need not be at a steady state. G[i, j] is the mean early response of output i
to input j, and `unit[i, j]` is the gain whose effect cancels an error soon after the dead time.

Pairing. Bristol's relative gain array is G * pinv(G)^T, entry by entry. Inputs are assigned to the
outputs with a setpoint so that the relative gains are positive and nearest to 1. Each input gets a
PID on that one error, and a PD on each reading that has no loop of its own, such as a pole's angle.
In a task without a setpoint, each input's loop is on the limited output that it moves most. A
measured disturbance is fed forward with a lead, where F is the gain that cancels it in the end.

Parametrisation. The optimiser varies a vector v, any value of which gives a sensible PID. With N
samples in an episode, and the parameters of pid.py:

    kp = 0.1 sinh(v) unit sign(G)               ks = 0.1 sinh(v) unit          on the other readings
    ki = kp / Ti,   Ti = N / 8  exp(v)          kd = N / 600 sinh(v) unit      on the other readings
    kd = kp Td,     Td = N / 60 exp(v)          smoothing = 1 / (1 + exp(-v))
    kw = kp (1 - b), b = 0.7 + 0.3 v            band = 0.3 exp(v)
    rest = 0.2 v                                guard = 0.1 exp(v) unit sign(G)
    tracking = 1 / Ti                           ks = F (1 + 0.3 v)             on a disturbance
    lead = N / 20 exp(v)                        kd = F N / 60 sinh(v)          on a disturbance

Each v above is an entry of its own. exp makes a step in v a factor, so one step size suits every
plant. sinh does the same and also passes through zero, since a step test may suggest the wrong sign
for a plant that is unstable or at first responds the wrong way. The numbers only set where v = 0
lies. They scale with N, because an episode is meant to last a few settling times.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from rltrain.control import scenarios
from rltrain.control.cost import NO_LIMIT, Cost
from rltrain.control.pid import Pid
from rltrain.control.simulation import ClosedLoop, Simulation
from rltrain.control.task import ONE_UNIT, Task
from rltrain.policy.base import Readings
from rltrain.support.errors import BadInput

STEP = 0.2  # A step test moves a scaled input by a tenth of its range, to stay near linear.
ONSET = 0.002  # A dead time ends when the response passes this share of its peak.
NEGLIGIBLE = 0.02  # A response below this share of the output's largest one has no dead time.
LEAST_REACH = 0.02  # The inputs must be able to move an output by this share of its width.
SETTLED = 0.01  # A response within this share of its last value has settled.
WEAKEST = 0.01  # A weaker response than this share of the output's largest gets no larger a unit.
UNMOVED = 1e-6  # A reading whose response stays below this gets no feedback.
WRONG_SIGN = 100  # A pairing whose relative gain is not positive costs this much more.
# An output with a loop stays near its setpoint, so one without has this many times its claim to a
# guard.
UNLOOPED_CLAIM = 10
LARGEST_ENTRY = 12  # v is clipped to this, so that exp and sinh stay finite in float32.


class StepResponses(NamedTuple):
    """Each output's response to each input, in widths of the output for a scaled input of 1."""

    curves: np.ndarray  # [sample, output, input]
    loads: np.ndarray  # [sample, output, measured disturbance] are for a step across its range.

    @classmethod
    def of(cls, closed_loop: ClosedLoop) -> "StepResponses":
        task = closed_loop.task
        scenario = scenarios.steady(task, 1, task.steps)
        controller = OpenLoop(closed_loop.actions.centre)
        inputs = len(task.inputs)
        # As a load, an input's step is neither held back by a rate limit nor seen as a move.
        tests = [scenario._replace(load=scenario.load + step) for step in np.eye(inputs) * STEP]
        for step in np.diag(scenarios.disturbance_widths(task))[task.fed_forward] * STEP:
            tests.append(scenario._replace(disturbances=scenario.disturbances + step))
        runs = []
        length = task.steps
        for test in (scenario, *tests):
            simulation = closed_loop.run(controller, test)
            outputs = simulation.outputs[:, 0]
            if simulation.cost.period is not None:
                outputs = np.cumsum(
                    simulation.cost.shortest(np.diff(outputs, axis=0, prepend=0)), 0
                )
            runs.append(outputs[1:] / simulation.cost.width)
            length = min(length, int(simulation.is_played.sum()))
            if length < 2:
                raise BadInput(
                    f"{task.file}: the plant diverges or ends at once, with each input in the "
                    f"middle of its range. {simulation.divergence} Check its signs and its states' "
                    f"starts. {ONE_UNIT}"
                )
        unstepped, *stepped = runs
        differences = np.stack([run - unstepped for run in stepped], axis=-1)
        return cls(*np.dsplit(differences[:length] / STEP, [inputs]))

    def early(self, steps: int) -> "StepResponses":
        """Returns the first third of an episode, in which an unstable plant has not gone far.

        The part is longer where that is needed to see a few samples after the dead time.
        """
        length = max(steps // 3, self.dead_time() + 3)
        return StepResponses(self.curves[:length], self.loads[:length])

    def dead_time(self) -> int:
        """Returns the most samples that pass before an output responds to an input."""
        sizes = np.abs(self.curves)
        peaks = sizes.max(axis=0)
        matters = peaks > NEGLIGIBLE * peaks.max(axis=1, keepdims=True)
        onsets = np.argmax(sizes > ONSET * peaks, axis=0)
        return int((onsets * matters).max())

    def refuse_uncontrollable(self, task: Task) -> None:
        """Refuses an input that moves nothing, and a setpoint whose output hardly moves."""
        if len(self.curves) < task.steps:  # A test that ended early may have missed a response.
            return
        peaks = np.abs(self.curves).max(axis=0)
        for j, name in enumerate(task.inputs):
            if not peaks[:, j].any():
                raise BadInput(f"{task.file}: {name} moves no output. Check the inputs' order.")
        for i in task.tracked:
            reach = 2 * peaks[i].sum()  # A scaled input's range is 2.
            if reach < LEAST_REACH:
                raise BadInput(
                    f"{task.file}: in the whole duration, the inputs can move "
                    f"{list(task.outputs)[i]} by only {reach:.2%} of its range. Check their bounds "
                    f"and their order. {ONE_UNIT}"
                )

    def remarks(self, task: Task) -> list[str]:
        """Returns a warning if no sample catches a response between its start and its end."""
        curves = self.curves[:, task.tracked or task.measured]
        has_started = np.abs(curves) > 0
        is_unsettled = np.abs(curves - curves[-1]) > SETTLED * np.abs(curves[-1])
        if (has_started & is_unsettled).any():
            return []
        return [f"The plant settles within one sample of dt={task.dt:g}. {ONE_UNIT}"]


class OpenLoop(NamedTuple):
    """A controller that holds the inputs still."""

    actions: np.ndarray

    def reset(self) -> None:
        pass

    def act(self, readings: Readings, applied: np.ndarray | None = None) -> np.ndarray:
        return np.atleast_2d(self.actions)


class Structure:
    """Which signal feeds which input, and the map from vectors v to PIDs."""

    def __init__(self, simulation: Simulation, responses: StepResponses) -> None:
        task = simulation.task
        cost = simulation.cost
        measured = task.measured
        inputs = len(task.inputs)
        fed = len(task.feedforward)
        self.cost = cost
        self.steps = task.steps
        early = responses.early(task.steps)
        gains = early.curves.mean(axis=0)
        # A unit gain cancels an error within a twentieth of an episode after the dead time.
        soon = early.dead_time() + max(task.steps // 20, 3)
        sizes = np.abs(early.curves[:soon]).max(axis=0)
        units = 1 / np.maximum(sizes, WEAKEST * sizes.max(axis=1, keepdims=True) + 1e-9)

        limited = _limited_readings(cost, measured)
        if task.tracked:
            self.regulated = task.tracked  # These outputs have a loop each.
            self.pairs = np.eye(len(task.tracked))[:, _paired(gains[task.tracked])]
        else:
            zones = [measured[k] for k in limited]
            self.regulated = [zones[k] for k in _paired(gains[zones])]
            self.pairs = np.eye(inputs)
        tracked = self.regulated
        signed_units = np.where(gains < 0, -1, 1) * units
        self.loop_units = (self.pairs * signed_units[tracked]).sum(axis=0)
        samples = np.moveaxis(early.curves, 1, 2).reshape(-1, len(task.outputs))
        self.estimate = estimator(samples, task, tracked)
        self.estimate_offset = np.zeros(len(tracked))

        # `others` indexes the readings that an input moves and that have no loop of their own.
        looped = {tracked[k] for k in self.pairs.argmax(axis=0)}
        if not looped.issubset(measured):  # The reading that stands in for an output has its loop.
            looped |= {measured[k] for k in np.abs(self.estimate).argmax(axis=0)}
        self.others = [
            k for k, i in enumerate(measured) if i not in looped and sizes[i].max() > UNMOVED
        ]
        self.other_units = units[measured][self.others]

        widths = scenarios.disturbance_widths(task)[task.fed_forward]
        self.reading_widths = np.append(cost.width[measured], widths)
        self.fed = slice(len(measured), None)  # These readings are disturbances.
        self.cancelling = np.linalg.lstsq(early.curves[-1, tracked], early.loads[-1, tracked])[0].T

        self.limits = [np.pad(limit[measured], (0, fed)) for limit in (cost.low, cost.high)]
        guard_units = self._guard_units(gains[measured], units[measured], limited)
        self.guard_units = np.pad(guard_units, ((0, fed), (0, 0)))
        self.shapes = {  # These are the parts of v, in order.
            "kp": (1, inputs),
            "ti": (1, inputs),
            "td": (1, inputs),
            "weight": (1, inputs),
            "rest": (1, inputs),
            "band": (1, len(tracked)),
            "smoothing": (1, len(measured) + fed),
            "ks": (len(self.others), inputs),
            "kd": (len(self.others), inputs),
            "guard": (1, inputs if limited else 0),
            "fed": (fed, inputs),
            "fed_lead": (fed, inputs),
            "lead": (1, len(tracked) if scenarios.ramps(task).any() else 0),
            "aim": (1, 0 if task.tracked else inputs),
        }
        self.size = sum(rows * columns for rows, columns in self.shapes.values())

    def _guard_units(self, gains: np.ndarray, units: np.ndarray, limited: list[int]) -> np.ndarray:
        """Gives each input at most one limited reading to guard: one that it moves strongly.

        The two matrices and the result are [reading, input].
        """
        claims = np.abs(gains[limited])
        claims[np.isin(limited, self.others)] *= UNLOOPED_CLAIM
        guard_units = np.zeros(gains.shape)
        for row, j in zip(*linear_sum_assignment(-claims), strict=True):
            k = limited[row]
            guard_units[k, j] = np.sign(gains[k, j]) * units[k, j]
        return guard_units

    def guesses(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Returns vectors that lie far apart, from which tuning picks its start.

        Their kp runs from about 0.05 to 20 units, and has the step tests' sign in three of four.
        Half of them have no PD on the other readings.
        """
        vectors = rng.normal(0, 1, (count, self.size))
        parts = parts_of(vectors, self.shapes)
        shape = (count, 1, 1)
        sizes = rng.uniform(0.5, 6, shape)
        signs = rng.choice([1, 1, 1, -1], shape)
        parts["kp"][:] = (sizes + parts["kp"] / 2) * signs
        has_others = rng.random(shape) < 0.5
        parts["ks"] *= 2.5 * has_others
        parts["kd"] *= 2.5 * has_others
        return vectors

    def with_faster_integral(self, vector: np.ndarray, factor: float) -> np.ndarray:
        vectors = vector[None].copy()
        parts_of(vectors, self.shapes)["ti"] -= np.log(factor)
        return vectors[0]

    def bases(self, vectors: np.ndarray) -> Pid:
        """Returns a PID for each vector. Each array that is tuned is [vector, row, column]."""
        v = parts_of(vectors.clip(-LARGEST_ENTRY, LARGEST_ENTRY), self.shapes)
        kp = self.pairs * self.loop_units * 0.1 * np.sinh(v["kp"])
        ti = (self.steps / 8 * np.exp(v["ti"])).clip(0.2, self.steps)
        td = self.steps / 60 * np.exp(v["td"])
        kd = self.estimate @ (kp * td)
        kd[:, self.others] += self.other_units * self.steps / 600 * np.sinh(v["kd"])
        ks = np.zeros(kd.shape)
        ks[:, self.others] = self.other_units * 0.1 * np.sinh(v["ks"])
        ks[:, self.fed] = self.cancelling * (1 + 0.3 * v["fed"])
        kd[:, self.fed] = self.cancelling * self.steps / 60 * np.sinh(v["fed_lead"])
        lead = self.steps / 20 * np.exp(v["lead"]) if v["lead"].size else 0 * v["band"]
        aim = aims(self.cost, self.regulated, v["aim"]) if v["aim"].size else 0 * v["band"]

        guard_gain = 0.1 * np.exp(v["guard"]) if v["guard"].size else np.zeros_like(ti)
        guard = self.guard_units * guard_gain
        at_limits = np.array([limit[None] @ guard for limit in self.limits])
        is_guarding = self.guard_units.any(axis=0)
        return Pid(
            estimate=self.estimate,
            estimate_offset=self.estimate_offset - aim,
            kp=kp,
            ki=kp / ti,
            kw=kp * (0.3 - 0.3 * v["weight"]).clip(0, 1),
            ks=ks,
            kd=kd,
            smoothing=1 / (1 + np.exp(-v["smoothing"])),
            band=(0.3 * np.exp(v["band"])).clip(0.02, 10),
            rest=0.2 * v["rest"],
            tracking=(1 / ti).clip(0.01, 1),
            guard=guard,
            guard_low=np.where(is_guarding, at_limits.min(axis=0), -NO_LIMIT),
            guard_high=np.where(is_guarding, at_limits.max(axis=0), NO_LIMIT),
            lead=lead,
        )

    def base(self, vector: np.ndarray) -> Pid:
        """Returns a single PID, whose arrays have the shapes that pid.py gives."""
        pids = self.bases(vector[None])
        matrices = ("kp", "ki", "kw", "ks", "kd", "guard")
        vectors = set(Pid._fields) - {"estimate", *matrices}
        return pids._replace(
            **{name: getattr(pids, name)[0] for name in matrices},
            **{name: getattr(pids, name)[0, 0] for name in vectors},
        )


def parts_of(vectors: np.ndarray, shapes: dict[str, tuple[int, int]]) -> dict[str, np.ndarray]:
    """Returns views of the vectors' parts, each as [vector, row, column]."""
    parts = {}
    start = 0
    for name, (rows, columns) in shapes.items():
        end = start + rows * columns
        parts[name] = vectors[:, start:end].reshape(len(vectors), rows, columns)
        start = end
    return parts


def aims(cost: Cost, outputs: list[int], v: np.ndarray) -> np.ndarray:
    """Returns a place within each output's limits, or within a width of its only limit."""
    low = cost.low[outputs]
    high = cost.high[outputs]
    low = np.where(low > -NO_LIMIT, low, high - 1)
    high = np.where(high < NO_LIMIT, high, low + 1)
    return low + (high - low) / (1 + np.exp(-2 * v))


def estimator(samples: np.ndarray, task: Task, regulated: list[int]) -> np.ndarray:
    """Returns the PID's `estimate`, by least squares over `samples` of all the outputs."""
    # The cut-off drops the directions in which the readings hardly differ from one another.
    matrix = np.linalg.lstsq(samples[:, task.measured], samples[:, regulated], rcond=1e-3)[0]
    for k, i in enumerate(regulated):
        if i in task.measured:
            matrix[:, k] = np.equal(task.measured, i)
    return np.pad(matrix, ((0, len(task.feedforward)), (0, 0)))


def _paired(gains: np.ndarray) -> np.ndarray:
    """Returns the index of each input's setpoint. A spare input gets the one that it moves most."""
    relative = gains * np.linalg.pinv(gains).T
    setpoints, inputs = linear_sum_assignment(np.abs(relative - 1) + WRONG_SIGN * (relative <= 0))
    pairs = np.abs(gains).argmax(axis=0)
    pairs[inputs] = setpoints
    return pairs


def _limited_readings(cost: Cost, measured: list[int]) -> list[int]:
    """Returns the indices of the readings whose output has a limit."""
    return [k for k, i in enumerate(measured) if cost.low[i] > -NO_LIMIT or cost.high[i] < NO_LIMIT]

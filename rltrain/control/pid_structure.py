"""Pairs a PID's loops, and makes its gains from numbers that an optimiser can vary freely.

Steps each input in open loop, to see what it moves, which way, and after how long.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from rltrain.control import scenarios
from rltrain.control.pid import Pid
from rltrain.control.simulation import FAR, ClosedLoop, Simulation
from rltrain.control.task import ONE_UNIT, Task
from rltrain.policy.base import Readings
from rltrain.support.errors import BadInput

STEP = 0.2  # of an input that is scaled to [-1, 1]


class Held(NamedTuple):
    """A controller that does nothing."""

    actions: np.ndarray

    def reset(self) -> None:
        pass

    def act(self, readings: Readings, applied: np.ndarray | None = None) -> np.ndarray:
        return self.actions[None]


class Responses(NamedTuple):
    curves: np.ndarray  # [sample, output, input]: a share of its width for each unit of the input

    @classmethod
    def of(cls, bench: ClosedLoop) -> "Responses":
        """A response is the difference from a run without the step, so no rest is needed."""
        task, played, runs = bench.task, [], []
        scenario, inputs = scenarios.steady(task, 1, task.steps), len(task.inputs)
        for step in (np.zeros(inputs), *np.eye(inputs) * STEP):
            # As a load, the step is neither held back by a rate limit nor seen as a move.
            stepped = scenario._replace(load=scenario.load + step)
            process = bench.run(Held(bench.actions.centre), stepped)
            runs.append(process.outputs[1:, 0] / process.cost.width)
            played.append(int(process.is_played.sum()))
            if played[-1] < 2:
                raise BadInput(
                    f"{task.file}: the plant blows up or ends at once, with each input in the "
                    f"middle of its range. {process.runaway} Check its signs and its states' "
                    f"starts. {ONE_UNIT}"
                )
        return cls(np.stack([run - runs[0] for run in runs[1:]], axis=-1)[: min(played)] / STEP)

    def early(self, steps: int) -> np.ndarray:
        """The first third of an episode, before an unstable plant has gone far."""
        return self.curves[: max(steps // 3, int(self.dead_times(len(self.curves)).max()) + 3)]

    def dead_times(self, within: int) -> np.ndarray:
        """For each output and input, the samples before the response shows."""
        sizes = np.abs(self.curves[:within])
        peaks = sizes.max(axis=0)
        matters = peaks > 0.02 * peaks.max(axis=1, keepdims=True)
        return np.argmax(sizes > 0.002 * peaks, axis=0) * matters

    def refuse_idle(self, bench: ClosedLoop) -> None:
        task, peaks = bench.task, np.abs(self.curves).max(axis=0)
        is_whole = len(self.curves) == task.steps
        for j, name in enumerate(task.inputs):
            if is_whole and not peaks[:, j].any():
                raise BadInput(f"{task.file}: {name} moves no output. Check the inputs' order.")
        for i in task.tracked:
            if is_whole and (reach := 2 * peaks[i].sum()) < 0.02:
                raise BadInput(
                    f"{task.file}: in the whole duration, the inputs can move "
                    f"{list(task.outputs)[i]} by only {reach:.2%} of its range. Check their bounds "
                    f"and their order. {ONE_UNIT}"
                )

    def remarks(self, bench: ClosedLoop) -> list[str]:
        task, curves = bench.task, self.curves[:, bench.task.tracked]
        on_the_way = (np.abs(curves) > 0) & (
            np.abs(curves - curves[-1]) > 0.01 * np.abs(curves[-1])
        )
        if on_the_way.any():
            return []
        return [f"The plant settles within one sample of dt={task.dt:g}. {ONE_UNIT}"]


class Structure:
    """Each input has a PID on one error, and a PD on each reading that has no loop of its own."""

    def __init__(self, process: Simulation, responses: Responses) -> None:
        task, cost = process.task, process.cost
        self.steps, measured, tracked = task.steps, task.measured, task.tracked
        curves = responses.early(task.steps)
        gains, inputs = curves.mean(axis=0), range(len(task.inputs))
        self.pairs = np.eye(len(tracked))[:, _paired(gains[tracked])]  # [setpoint, input]
        self.estimate = estimator(np.moveaxis(curves, 1, 2).reshape(-1, len(gains)), task)
        self.estimate_offset = np.zeros(len(tracked))
        # A gain of 1 cancels the response within a twentieth of an episode, after the dead time.
        soon = int(responses.dead_times(len(curves)).max()) + max(task.steps // 20, 3)
        sizes = np.abs(curves[:soon]).max(axis=0)
        units = 1 / np.maximum(sizes, 1e-2 * sizes.max(axis=1, keepdims=True) + 1e-9)
        self.unit = (self.pairs * (np.where(gains < 0, -1, 1) * units)[tracked]).sum(axis=0)
        looped = {tracked[k] for k in self.pairs.argmax(axis=0)}
        if not looped <= {*measured}:  # the reading that stands in for one has that loop
            looped |= {measured[i] for i in np.abs(self.estimate).argmax(axis=0)}
        moved = (i for i in measured if i not in looped and sizes[i].max() > 1e-6)
        self.others = [measured.index(i) for i in moved]
        self.other_units = units[measured][self.others]
        # Each input guards the limit that it moves most, and a limit is guarded once.
        self.guards = np.zeros((len(measured), len(inputs)))
        limited = [k for k, i in enumerate(measured) if max(cost.low[i], -cost.high[i]) > -FAR]
        claims = np.abs(gains[measured][limited])
        claims[np.isin(limited, self.others)] *= 10  # an output with a loop stays near its setpoint
        for row, j in zip(*linear_sum_assignment(-claims), strict=True):
            i = measured[limited[row]]
            self.guards[limited[row], j] = np.sign(gains[i, j]) * units[i, j]
        self.limits = cost.low[measured], cost.high[measured]
        self.shapes = {
            **dict.fromkeys(("gain", "ti", "td", "weight", "rest"), (1, len(inputs))),
            "band": (1, len(tracked)),
            "smoothing": (1, len(measured)),
            **dict.fromkeys(("ks", "kd"), (len(self.others), len(inputs))),
            "guard": (1, len(inputs) * bool(limited)),
        }
        self.size = sum(a * b for a, b in self.shapes.values())

    def named(self, vectors: np.ndarray) -> dict[str, np.ndarray]:
        """Views of the parts, each as [vector, rows, columns]."""
        parts, start = {}, 0
        for name, (a, b) in self.shapes.items():
            parts[name] = vectors[:, start : (start := start + a * b)].reshape(len(vectors), a, b)
        return parts

    def guesses(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Far apart. Most have the sign that the step tests suggest, and half no further PD."""
        vectors = rng.normal(0, 1, (count, self.size))
        parts, shape = self.named(vectors), (count, 1, 1)
        parts["gain"][:] = (rng.uniform(0.5, 6, shape) + parts["gain"] / 2) * rng.choice(
            [1, 1, 1, -1], shape
        )
        has_others = rng.random(shape) < 0.5
        for name in ("ks", "kd"):
            parts[name] *= 2.5 * has_others
        return vectors

    def pids(self, vectors: np.ndarray) -> Pid:
        """One for each row, with its gains as [row, signals, inputs]."""
        v = self.named(vectors.clip(-12, 12))
        kp = self.pairs * self.unit * 0.1 * np.sinh(v["gain"])
        ti = (self.steps / 8 * np.exp(v["ti"])).clip(0.2, self.steps)
        td = self.steps / 60 * np.exp(v["td"])
        ks = np.zeros((len(vectors), *self.guards.shape))
        kd = self.estimate @ (kp * td)
        ks[:, self.others] = self.other_units * 0.1 * np.sinh(v["ks"])
        kd[:, self.others] += self.other_units * self.steps / 600 * np.sinh(v["kd"])
        guard = self.guards * (0.1 * np.exp(v["guard"]) if v["guard"].size else 0 * v["rest"])
        ends = np.array([limit[None] @ guard for limit in self.limits])
        is_guarded = self.guards.any(axis=0)
        return Pid(
            *(self.estimate, self.estimate_offset),
            *(kp, kp / ti, kp * (0.3 - 0.3 * v["weight"]).clip(0, 1), ks, kd),
            smoothing=1 / (1 + np.exp(-v["smoothing"])),
            band=(0.3 * np.exp(v["band"])).clip(0.02, 10),
            rest=0.2 * v["rest"],
            tracking=(1 / ti).clip(0.01, 1),
            guard=guard,
            guard_low=np.where(is_guarded, ends.min(axis=0), -FAR),
            guard_high=np.where(is_guarded, ends.max(axis=0), FAR),
        )


def estimator(rows: np.ndarray, task: Task) -> np.ndarray:
    """From the readings to the outputs with a setpoint. `rows` show how all outputs go together."""
    matrix = np.linalg.lstsq(rows[:, task.measured], rows[:, task.tracked], rcond=1e-3)[0]
    for k, i in enumerate(task.tracked):
        if i in task.measured:
            matrix[:, k] = np.equal(task.measured, i)
    return matrix


def _paired(gains: np.ndarray) -> np.ndarray:
    """For each input its output, by Bristol's relative gains. A spare input helps where it can."""
    relative = gains * np.linalg.pinv(gains).T
    outputs, inputs = linear_sum_assignment(np.abs(relative - 1) + 100 * (relative <= 0))
    pairs = np.abs(gains).argmax(axis=0)
    pairs[inputs] = outputs
    return pairs

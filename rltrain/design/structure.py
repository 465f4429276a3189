"""Pairs a PID's loops, and makes its gains from numbers that an optimiser can vary freely."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from rltrain.config.task import Task
from rltrain.controllers.pid import Pid
from rltrain.design.step_tests import Responses
from rltrain.plants.tasks.cost import FAR
from rltrain.plants.tasks.process import Process


class Structure:
    """Each input has a PID on one error, and a PD on each reading that has no loop of its own."""

    def __init__(self, process: Process, responses: Responses) -> None:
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

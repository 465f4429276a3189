"""A linear plant, stepped exactly."""

from typing import Any

import numpy as np
from scipy.linalg import expm

from rltrain.config.task import Task
from rltrain.plants.models.base import Draws, StateModel

Matrices = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]  # A, B, C and D


class Linear(StateModel):
    is_linear = True

    def __init__(self, task: Task, matrices: Matrices, period: float | None) -> None:
        """`period` is None for a continuous system."""
        super().__init__(task)
        self.a, self.b, self.c, self.d = matrices
        self.period, self.is_continuous = period, period is None
        self.transitions: dict[float, np.ndarray] = {}  # by span

    def first(self, draws: Draws) -> tuple[np.ndarray, np.ndarray]:
        at_rest = np.zeros((len(draws.seeds), len(self.a)))
        return draws.starts if self.task.states else at_rest, draws.parameters

    def following(
        self, time: Any, span: float, x: np.ndarray, drive: np.ndarray, constants: np.ndarray
    ) -> np.ndarray:
        if span not in self.transitions:
            self.transitions[span] = self._transition(span)
        return np.concatenate([x, drive], axis=1) @ self.transitions[span]

    def _transition(self, span: float) -> np.ndarray:
        """The held input counts as a further state, which does not change."""
        states, inputs = self.b.shape
        held = np.eye(inputs, states + inputs, states) * (self.period is not None)
        joint = np.vstack([np.hstack([self.a, self.b]), held])
        if self.period is None:
            return expm(joint * span)[:states].T
        return np.linalg.matrix_power(joint, round(span / self.period))[:states].T

    def measure(
        self, time: Any, x: np.ndarray, drive: np.ndarray, constants: np.ndarray
    ) -> np.ndarray:
        return x @ self.c.T + drive @ self.d.T

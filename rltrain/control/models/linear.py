"""Makes a model of a python-control or SciPy system. A linear system is stepped exactly.

    dx/dt = A x + B u    or, in discrete time,    x(t + period) = A x + B u;        y = C x + D u

The input is held over a span (a zero-order hold), so it counts as a further, constant state:

    (x, u) after the span = exp([[A, B], [0, 0]] span) (x, u)               in continuous time
                          = [[A, B], [0, I]]^(span / period) (x, u)         in discrete time
"""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.linalg import expm

from rltrain.control.models.base import Draws, Model, StateModel
from rltrain.control.models.ode import Equations, Recurrence
from rltrain.control.task import ONE_UNIT, Task
from rltrain.support.errors import BadInput, suggest

Matrices = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]  # A, B, C and D


class Linear(StateModel):
    """A linear plant, whose step is one matrix product."""

    is_linear = True

    def __init__(self, task: Task, matrices: Matrices, period: float | None) -> None:
        """`period` is None for a continuous system."""
        super().__init__(task)
        self.a, self.b, self.c, self.d = matrices
        self.period = period
        self.is_continuous = period is None
        self.transitions: dict[float, np.ndarray] = {}  # The key is the span.

    def first(self, draws: Draws) -> tuple[np.ndarray, np.ndarray]:
        if self.task.states:
            return draws.starts, draws.parameters
        return np.zeros((len(draws.seeds), len(self.a))), draws.parameters

    def following(
        self, time: Any, span: float, x: np.ndarray, drive: np.ndarray, constants: np.ndarray
    ) -> np.ndarray:
        if span not in self.transitions:
            self.transitions[span] = self._transition(span)
        return np.concatenate([x, drive], axis=1) @ self.transitions[span]

    def _transition(self, span: float) -> np.ndarray:
        """Returns the matrix that takes a row (x, u) to the state one span later."""
        states, inputs = self.b.shape
        joint = np.zeros((states + inputs, states + inputs))
        joint[:states] = np.hstack([self.a, self.b])
        if self.period is None:
            return expm(joint * span)[:states].T
        joint[states:, states:] = np.eye(inputs)
        return np.linalg.matrix_power(joint, round(span / self.period))[:states].T

    def measure(
        self, time: Any, x: np.ndarray, drive: np.ndarray, constants: np.ndarray
    ) -> np.ndarray:
        return x @ self.c.T + drive @ self.d.T


def is_system(found: Any) -> bool:
    """Tells whether this is a python-control or SciPy system, without importing either."""
    modules = (kind.__module__ for kind in type(found).__mro__)
    return any(module.startswith(("control.", "scipy.signal.")) for module in modules)


def model_of(system: Any, task: Task) -> Model:
    """Returns the system as a model, with its signals in the task's order."""
    if task.output:
        raise BadInput(f"{task.plant} has its own outputs. Remove `output`.")
    period = _period(system, task)
    if not any(hasattr(system, name) for name in ("A", "num", "to_ss")):
        return _nonlinear(system, task, period)
    if task.parameters:
        raise BadInput(f"{task.plant} is linear, and has no parameters. Write it as a function.")
    a, b, c, d = _matrices(system, task)
    if task.states and len(task.states) != len(a):
        raise BadInput(f"{task.plant} has {len(a)} states. List them all, or none to start at 0.")
    drives = [*task.inputs, *task.disturbances]
    inputs = _places(drives, getattr(system, "input_labels", None), b.shape[1], "inputs", task)
    outputs = _places(task.outputs, getattr(system, "output_labels", None), len(c), "outputs", task)
    return Linear(task, (a, b[:, inputs], c[outputs], d[outputs][:, inputs]), period)


def _period(system: Any, task: Task) -> float | None:
    """Returns the system's sample time, or None if the system is continuous."""
    if not system.dt:
        return None
    period = task.dt if system.dt is True else float(system.dt)
    if not math.isclose(max(round(task.dt / period), 1) * period, task.dt, rel_tol=1e-6):
        raise BadInput(
            f"dt is {task.dt:g}, which is no multiple of {task.plant}'s {period:g}. {ONE_UNIT}"
        )
    return period


def _matrices(system: Any, task: Task) -> Matrices:
    try:
        if hasattr(system, "to_ss") and not hasattr(system, "input_labels"):  # It is SciPy's.
            system = system.to_ss()
        if not hasattr(system, "A"):
            return _realised(system.num, system.den)
    except ValueError as error:
        raise BadInput(f"{task.plant} cannot be simulated: {error} Give it more poles.") from None
    a, b, c, d = (np.array(getattr(system, name), float, ndmin=2) for name in "ABCD")
    return a, b, c, d


def _realised(numerators: Sequence[Any], denominators: Sequence[Any]) -> Matrices:
    """Returns a state-space form of a transfer matrix, in which each entry has its own states.

    python-control's conversion would need slycot for more than one input or output.
    """
    from scipy.linalg import block_diag
    from scipy.signal import tf2ss

    outputs = np.eye(len(numerators))
    inputs = np.eye(len(numerators[0]))
    parts = []
    direct = np.zeros((len(outputs), len(inputs)))
    for i, j in np.ndindex(direct.shape):
        with warnings.catch_warnings(action="ignore"):  # SciPy warns of a numerator that is zero.
            a, b, c, d = tf2ss(numerators[i][j], denominators[i][j])
        parts.append((a, b * inputs[j], outputs[:, [i]] * c))
        direct[i, j] = d.item()
    a, b, c = zip(*parts, strict=True)
    return block_diag(*a), np.vstack(b), np.hstack(c), direct


def _places(names: Any, labels: list[str] | None, count: int, key: str, task: Task) -> list[int]:
    """Finds the task's signals among the system's: by name if those have names, else in order."""
    # python-control labels unnamed signals as u[0], u[1] and so on.
    if labels and (set(names) & set(labels) or "[" not in labels[0]):
        for name in names:
            if name not in labels:
                hint = suggest(name, labels)
                raise BadInput(f"{task.plant} has no {name} among its {key}. {hint}")
        return [labels.index(name) for name in names]
    if len(names) != count:
        raise BadInput(
            f"{task.plant} has {count} {key}, but the file names {len(names)}: {', '.join(names)}. "
            "List one for each, in its order. Its inputs include the disturbances."
        )
    return list(range(count))


def _nonlinear(system: Any, task: Task, period: float | None) -> Model:
    """Returns a model of python-control's NonlinearIOSystem."""
    if system.nstates and len(task.states) != system.nstates:
        raise BadInput(f"{task.plant} has {system.nstates} states. List each with its start.")
    drives = [*task.inputs, *task.disturbances]
    inputs = _places(drives, system.input_labels, system.ninputs or len(drives), "inputs", task)
    routing = np.eye(system.ninputs or len(drives))[:, inputs]

    def adapted(function: Any) -> Any:
        def call(t: Any, x: np.ndarray, u: np.ndarray, params: Any) -> Any:
            params.update({k: v for k, v in system.params.items() if k not in params})
            return function(t, x, routing @ u, params)

        return call

    count = system.noutputs or len(task.outputs)
    outputs = _places(task.outputs, system.output_labels, count, "outputs", task)
    g = adapted(system.outfcn or (lambda t, x, u, params: x))
    if period is None:
        return Equations(task, adapted(system.updfcn), g, outputs)
    return Recurrence(task, adapted(system.updfcn), g, outputs, period)

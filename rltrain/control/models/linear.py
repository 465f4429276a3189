"""Makes a model of a python-control or SciPy system. A linear system is stepped exactly.

    dx/dt = A x + B u    or, in discrete time,    x(t + period) = A x + B u;        y = C x + D u

The input is held over a span (a zero-order hold), so it counts as a further, constant state:

    (x, u) after the span = exp([[A, B], [0, 0]] span) (x, u)               in continuous time
                          = [[A, B], [0, I]]^(span / period) (x, u)         in discrete time
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.linalg import expm

from rltrain.control.models import discrete
from rltrain.control.models.base import Draws, Model, StateModel
from rltrain.control.models.ode import Equations, Recurrence
from rltrain.control.models.transfer import Matrices, realise
from rltrain.control.task import Task
from rltrain.support.errors import BadInput, suggest

# python-control and SciPy give their classes the same names.
TRANSFER_CLASSES = {"TransferFunction", "ZerosPolesGain"}
SYSTEM_CLASSES = {*TRANSFER_CLASSES, "StateSpace", "NonlinearIOSystem"}


class Linear(StateModel):
    """A linear plant, whose step is one matrix product."""

    is_linear = True

    def __init__(self, task: Task, matrices: Matrices, period: float | None) -> None:
        """`period` is None for a continuous system."""
        super().__init__(task)
        self.a, self.b, self.c, self.d = matrices
        self.period = period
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
    """Tells whether this is an object of python-control or SciPy, without importing either."""
    return bool(_library_classes(found))


def model_of(system: Any, task: Task) -> Model:
    """Returns the system as a model, with its inputs and outputs in the task's order."""
    classes = _library_classes(system)
    if not classes & SYSTEM_CLASSES:
        raise BadInput(
            f"{task.plant} is a {type(system).__name__}, which has no equations to simulate. Name "
            "a transfer function, a state-space system or a nonlinear system."
        )
    if task.output:
        raise BadInput(f"{task.plant} has its own outputs. Remove `output`.")
    period = None
    if system.dt:  # True stands for a discrete system that leaves its period open.
        period = task.dt if system.dt is True else float(system.dt)
        discrete.refuse_other_dt(task, period)
    model: StateModel
    if classes & TRANSFER_CLASSES:
        model = _transfer_function(system, task, period)
    elif "StateSpace" in classes:
        model = _state_space(system, task, period)
    else:
        model = _nonlinear(system, task, period)
    return model if period is None else discrete.sampled(model, period)


def _library_classes(found: Any) -> set[str]:
    """Returns the names of the object's classes that belong to python-control or SciPy."""
    libraries = ("control.", "scipy.signal.")
    return {kind.__name__ for kind in type(found).__mro__ if kind.__module__.startswith(libraries)}


def _transfer_function(system: Any, task: Task, period: float | None) -> Linear:
    _refuse_parameters(task)
    if task.states:
        raise BadInput(
            f"{task.plant} is a transfer function, which has no states to start from. Remove "
            "`states` to start it at rest, or give it in state space."
        )
    numerators, denominators = _polynomials(system)
    inputs = _input_places(system, len(numerators[0]), task)
    outputs = _output_places(system, [""] * len(numerators), task)
    entries = [
        [(_real(numerators[i][j], task), _real(denominators[i][j], task)) for j in inputs]
        for i in outputs
    ]
    return Linear(task, realise(entries, task, period), period)


def _polynomials(system: Any) -> tuple[Any, Any]:
    """Returns the coefficients of the numerators and of the denominators, as [output][input]."""
    if hasattr(system, "input_labels"):  # It is python-control's.
        return system.num, system.den
    if hasattr(system, "gain"):  # SciPy's own conversion would drop small coefficients.
        return [[system.gain * np.poly(system.zeros)]], [[np.poly(system.poles)]]
    rows = np.atleast_2d(system.num)  # SciPy has one input, and a row for each output.
    return [[row] for row in rows], [[system.den]] * len(rows)


def _state_space(system: Any, task: Task, period: float | None) -> Linear:
    _refuse_parameters(task)
    a, b, c, d = (_real(getattr(system, name), task) for name in "ABCD")
    if task.states:
        task = _with_ordered_states(system, len(a), task)
    states = list(task.states) or getattr(system, "state_labels", [])
    shown = [""] * len(c)
    for name, row in zip(states, np.eye(len(a)), strict=False):
        for place in np.flatnonzero((c == row).all(axis=1) & ~d.any(axis=1)):
            shown[place] = name
    inputs = _input_places(system, b.shape[1], task)
    outputs = _output_places(system, shown, task)
    return Linear(task, (a, b[:, inputs], c[outputs], d[outputs][:, inputs]), period)


def _nonlinear(system: Any, task: Task, period: float | None) -> StateModel:
    """Returns a model of python-control's NonlinearIOSystem, which may leave its sizes open."""
    if system.nstates == 0:
        raise BadInput(f"{task.plant} has no states. Connect it to the dynamics that it drives.")
    task = _with_ordered_states(system, system.nstates or len(task.states), task)
    drives = system.ninputs or len(task.inputs) + len(task.disturbances)
    order = np.argsort(_input_places(system, drives, task))

    def adapted(function: Any) -> Any:
        def call(t: Any, x: np.ndarray, u: np.ndarray, params: Any) -> Any:
            params.update({k: v for k, v in system.params.items() if k not in params})
            return function(t, x, u[order], params)

        return call

    # A system without an output function gives its states.
    shown = [""] * (system.noutputs or len(task.outputs)) if system.outfcn else list(task.states)
    outputs = _output_places(system, shown, task)
    g = adapted(system.outfcn or (lambda t, x, u, params: x))
    f = adapted(system.updfcn)
    model = Recurrence(task, f, g, outputs, period) if period else Equations(task, f, g, outputs)
    # An interconnection copies all of `params` for its subsystems, so each key counts as read.
    for name in task.parameters if hasattr(system, "syslist") else ():
        if name not in system.params and all(part.ignores(name) for part in model.functions):
            hint = (
                suggest(name, system.params) or "Remove it, or declare it in the system's params."
            )
            model.objections.append(f"parameters.{name} is never read by {task.plant}. {hint}")
    return model


def _refuse_parameters(task: Task) -> None:
    if task.parameters:
        raise BadInput(f"{task.plant} is linear, and has no parameters. Write it as a function.")


def _real(coefficients: Any, task: Task) -> np.ndarray:
    array = np.asarray(coefficients)
    if not np.isfinite(array).all() or np.abs(array.imag).sum() > 1e-9 * np.abs(array).sum():
        raise BadInput(f"{task.plant} has a coefficient that is complex or not finite. Correct it.")
    return array.real.astype(float)


def _with_ordered_states(system: Any, count: int, task: Task) -> Task:
    """Returns the task with its states in the system's order."""
    names = list(task.states)
    if len(names) != count:
        raise BadInput(
            f"{task.plant} has {count} states, but the file lists {len(names)}. List each with its "
            "start."
        )
    places = _places(names, getattr(system, "state_labels", []), count, "states", task)
    return replace(task, states={names[i]: task.states[names[i]] for i in np.argsort(places)})


def _input_places(system: Any, count: int, task: Task) -> list[int]:
    labels = getattr(system, "input_labels", [])
    places = _places([*task.inputs, *task.disturbances], labels, count, "inputs", task)
    omitted = [label for place, label in enumerate(labels) if place not in places]
    if omitted:
        raise BadInput(
            f"{task.plant} has the input {omitted[0]}, which the file omits. List it under inputs, "
            f"or hold it at a value, as in disturbances: {{{omitted[0]}: 0}}."
        )
    return places


def _output_places(system: Any, shown: list[str], task: Task) -> list[int]:
    """`shown` has an entry for each of the system's outputs: the state that it equals, or ""."""
    names = list(task.outputs)
    labels = getattr(system, "output_labels", [])
    if _goes_by_name(names, labels):
        return _places(names, labels, len(shown), "outputs", task)
    if set(names) <= set(shown):
        return [shown.index(name) for name in names]
    places = _places(names, [], len(shown), "outputs", task)
    for name, state in zip(names, shown, strict=True):
        if name in shown and name != state:
            raise BadInput(
                f"{task.plant} gives the state {name} as its output {shown.index(name) + 1}. List "
                "the outputs in its order, or name them in the system."
            )
    return places


def _goes_by_name(names: Sequence[str], labels: list[str]) -> bool:
    """python-control labels the signals that nobody has named as u[0], u[1] and so on."""
    return any(label in names or "[" not in label for label in labels)


def _places(names: list[str], labels: list[str], count: int, key: str, task: Task) -> list[int]:
    """Finds the task's signals among the system's: by name if those have names, else in order."""
    if not _goes_by_name(names, labels):
        if len(names) != count:
            raise BadInput(
                f"{task.plant} has {count} {key}, but the file names {len(names)}: "
                f"{', '.join(names)}. List one for each, in its order. Its inputs include the "
                "disturbances."
            )
        return list(range(count))
    if len(labels) != count:
        raise BadInput(f"{task.plant} has two {key} of one name. Rename one.")
    for name in names:
        if name not in labels:
            raise BadInput(f"{task.plant} has no {name} among its {key}. {suggest(name, labels)}")
    return [labels.index(name) for name in names]

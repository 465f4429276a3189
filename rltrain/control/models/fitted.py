"""The model that `rltrain fit` makes from a log: its equations, its file, and its use as a plant.

The model is a discrete state-space model with dead times and a network of one hidden layer:

    z[t]     = (x[t], u[t - delay] + load, 1)
    x[t + 1] = x[t] + L z[t] + V tanh(W z[t])
    y[t]     = the first entries of x[t], one for each output

u and y are standardised by the log's mean and standard deviation. A delay may be a fraction of a
sample, and the load is an unmeasured, slow offset on each input. A linear model has no rows in W.
L and V give the state's change, so weights near zero describe a state that stays where it is.

A fit is an ensemble of such models. In training, each episode draws one of them.
"""

import json
import math
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rltrain.config.stored import refuse_later
from rltrain.control.kinds import MODEL_FILE
from rltrain.control.models.base import Draws, StateModel
from rltrain.control.task import Task, ends
from rltrain.policy.base import Controller
from rltrain.support.errors import BadInput, suggest

FORMAT = 2  # Format 1 has no loops.
LARGEST_STATE = 1e3  # States are clipped far outside the log, so an unstable model stays finite.
EXTRAPOLATION = 0.1  # A setpoint may lie outside the log's range by this share of that range.
ARRAYS = ("states", "centre", "scale", "lowest", "highest", "noise", "loads")  # They are in a Fit.


class StateSpace(NamedTuple):
    """The weights of one model. With a further first axis, the arrays hold a whole ensemble."""

    linear: np.ndarray  # L
    hidden: np.ndarray  # W
    mixing: np.ndarray  # V
    delays: np.ndarray  # Each input's dead time is in samples.

    @classmethod
    def of_linear(cls, matrix: np.ndarray, delays: np.ndarray) -> "StateSpace":
        order, size = matrix.shape
        return cls(matrix, hidden=np.zeros((0, size)), mixing=np.zeros((order, 0)), delays=delays)

    @property
    def order(self) -> int:
        return self.linear.shape[-2]

    def changes(self, z: np.ndarray, tanh: Callable[[Any], np.ndarray]) -> list[np.ndarray]:
        """Returns the terms that a step adds to x: L z and, if there is a network, V tanh(W z).

        `z` holds numbers or the compiler's symbols, and `tanh` is the function that suits them.
        """
        terms = [z @ self.linear.mT]
        if self.hidden.size:
            terms.append(tanh(z @ self.hidden.mT) @ self.mixing.mT)
        return terms

    def flat(self) -> np.ndarray:
        """Returns all weights, and then the delays, as one vector."""
        return np.concatenate([array.ravel() for array in self])

    def like(self, flat: np.ndarray) -> "StateSpace":
        """Returns a model of this shape from a flat vector, or an ensemble from rows of them."""
        edges = np.cumsum([array.size for array in self])[:-1]
        parts = np.split(flat, edges, axis=-1)
        shapes = [(*flat.shape[:-1], *array.shape) for array in self]
        return StateSpace._make(map(np.reshape, parts, shapes))


class Loop(NamedTuple):
    """A PID controller that made the log, in the plant's units. sysid/logged_pid.py has its law."""

    input: str
    output: str
    setpoint: str  # This is the name of the log's column.
    kp: float
    ki: float
    kd: float
    filter: float
    b: float
    c: float
    bias: float


class Fit(NamedTuple):
    """The content of model.json. All but the ensemble and its states is in the plant's units."""

    ensemble: list[StateSpace]  # The log supports these models about equally. The best is first.
    states: np.ndarray  # Episodes start from these states of the log, as [model, sample, state].
    dt: float
    inputs: list[str]
    outputs: list[str]
    centre: np.ndarray  # This array and the next three cover the inputs and then the outputs.
    scale: np.ndarray
    lowest: np.ndarray
    highest: np.ndarray
    noise: np.ndarray  # This is the standard deviation of each sensor's noise.
    loads: np.ndarray  # This is the standard deviation of the load on each input.
    loops: list[Loop]

    def text(self) -> str:
        values = self._asdict()
        members = [model._asdict() for model in values.pop("ensemble")]
        values["loops"] = [loop._asdict() for loop in self.loops]
        header = {"rltrain": "model", "format": FORMAT, "members": members}
        return json.dumps(header | values, default=np.ndarray.tolist)

    @classmethod
    def read(cls, folder: Path) -> "Fit":
        file = folder / MODEL_FILE
        if not file.is_file():
            raise BadInput(
                f"{folder} is not a fitted model, since it has no {MODEL_FILE}. A plant is a "
                "folder from rltrain fit, module:function, module:SYSTEM or FILE.fmu. Paths are "
                "relative to the task file."
            )
        try:
            values: dict[str, Any] = json.loads(file.read_bytes())
            refuse_later(values["format"], FORMAT, file)
            return cls(
                ensemble=[_stored_model(**member) for member in values["members"]],
                dt=float(values["dt"]),
                inputs=list(values["inputs"]),
                outputs=list(values["outputs"]),
                loops=[Loop(**loop) for loop in values.get("loops", [])],
                **{key: np.array(values[key], float) for key in ARRAYS},
            )
        except (KeyError, TypeError, ValueError) as error:
            raise BadInput(f"{file} is damaged ({error!r}). Fit the model again.") from None


class Fitted(StateModel):
    """A fit as a task's plant. A simulation's one constant is its model's index in the ensemble."""

    is_continuous = False

    def __init__(self, task: Task) -> None:
        fit = Fit.read(task.path)
        _refuse_other_signals(task, fit)
        super().__init__(_completed(task, fit))
        self.fit = fit
        self.variants = len(fit.ensemble)
        drives = [*task.inputs, *task.disturbances]
        self.drive_order = [drives.index(name) for name in fit.inputs]
        self.inputs = [fit.inputs.index(name) for name in task.inputs]
        self.outputs = [fit.outputs.index(name) for name in task.outputs]
        self.ensemble = fit.ensemble[0].like(np.array([model.flat() for model in fit.ensemble]))
        self.centre, self.output_centre = np.split(fit.centre, [len(drives)])
        self.scale, self.output_scale = np.split(fit.scale, [len(drives)])

    def _drawn_models(self, draws: Draws) -> np.ndarray:
        """Returns each simulation's index in the ensemble. Outside training it is the best's."""
        return draws.seeds % len(self.fit.ensemble) * draws.is_varied

    def delays(self, draws: Draws) -> np.ndarray:
        return self.ensemble.delays[self._drawn_models(draws)][:, self.inputs]

    def logged_controller(self) -> Controller | None:
        from rltrain.control.sysid.logged_pid import logged_controller  # That imports this module.

        return logged_controller(self.task, self.fit)

    def loads(self) -> np.ndarray:
        # A uniform draw within this bound has the variance of the fitted loads.
        return math.sqrt(3) * self.fit.loads[self.inputs]

    def first(self, draws: Draws) -> tuple[np.ndarray, np.ndarray]:
        models = self._drawn_models(draws)
        samples = draws.seeds % self.fit.states.shape[1]
        return self.fit.states[models, samples], models[:, None]

    def following(
        self, time: Any, span: float, x: np.ndarray, drive: np.ndarray, constants: np.ndarray
    ) -> np.ndarray:
        u = (drive[:, self.drive_order] - self.centre) / self.scale
        z = np.concatenate([x, u, np.ones((len(x), 1))], axis=1)
        # Applying every model to every row, and then picking, is quicker than sorting the rows.
        drawn = (constants[:, 0], np.arange(len(x)))
        changes = self.ensemble.changes(z, lambda sums: np.tanh(sums[drawn]))
        return (x + reduce(np.add, changes)[drawn]).clip(-LARGEST_STATE, LARGEST_STATE)

    def measure(
        self, time: Any, x: np.ndarray, drive: np.ndarray, constants: np.ndarray
    ) -> np.ndarray:
        outputs = self.outputs
        return self.output_centre[outputs] + self.output_scale[outputs] * x[:, outputs]


def _stored_model(linear: Any, hidden: Any, mixing: Any, delays: Any) -> StateSpace:
    return StateSpace(
        linear=np.array(linear, float),
        # JSON keeps no width for a matrix without rows.
        hidden=np.array(hidden, float).reshape(len(hidden), len(linear[0])),
        mixing=np.array(mixing, float),
        delays=np.array(delays, float),
    )


def _refuse_other_signals(task: Task, fit: Fit) -> None:
    drives = [*task.inputs, *task.disturbances]
    for name in drives:
        if name not in fit.inputs:
            raise BadInput(f"the model has no input {name}. {suggest(name, fit.inputs)}")
    for name in task.outputs:
        if name not in fit.outputs:
            raise BadInput(f"the model has no output {name}. {suggest(name, fit.outputs)}")
    for name in fit.inputs:
        if name not in drives:
            raise BadInput(
                f"the model has the input {name} too. List it under inputs or disturbances."
            )


def _completed(task: Task, fit: Fit) -> Task:
    """Returns the task with the fit's dt and sensor noise, wherever the task gives none."""
    if task.dt and not math.isclose(task.dt, fit.dt, rel_tol=0.01):
        raise BadInput(f"the model has dt={fit.dt:g}. Remove dt, or fit it with dt={task.dt:g}.")
    outputs = {}
    for name, output in task.outputs.items():
        if output.setpoint is not None:
            _refuse_extrapolation(fit, name, output.setpoint)
        noise = float(fit.noise[fit.outputs.index(name)]) if output.noise is None else output.noise
        outputs[name] = replace(output, noise=noise)
    return replace(task, dt=task.dt or fit.dt, outputs=outputs)


def _refuse_extrapolation(fit: Fit, name: str, setpoint: Any) -> None:
    place = len(fit.inputs) + fit.outputs.index(name)
    low = fit.lowest[place]
    high = fit.highest[place]
    margin = EXTRAPOLATION * (high - low)
    for value in ends(setpoint):
        if not low - margin <= value <= high + margin:
            raise BadInput(
                f"the setpoint {value:g} lies outside what the log covers: {name} went from "
                f"{low:.4g} to {high:.4g}. Narrow it, or log the plant there and fit again."
            )

"""A plant that `rltrain fit` has made from a log. In training, each copy is one of its members.

The model that `rltrain fit` makes, and its file. Its signals are standardised.

    x[t + 1] = x[t] + L z + V tanh(W z),   z = (x[t], u[t - delay] + load, 1),   y = x[:outputs]

A linear model has no rows in W.
"""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rltrain.config.stored import refuse_later
from rltrain.control.models.base import Draws, StateModel
from rltrain.control.task import MODEL_FILE, Task, ends
from rltrain.support.errors import BadInput, suggest

FORMAT = 1
LARGEST = 1e3  # a state is kept within this, so that an unstable model stays finite


class StateSpace(NamedTuple):
    """Its arrays may have a first axis, with a model for each copy."""

    linear: np.ndarray  # L
    hidden: np.ndarray  # W
    mixing: np.ndarray  # V
    delays: np.ndarray  # of each input, in samples

    @property
    def order(self) -> int:
        return self.linear.shape[-2]

    def flat(self) -> np.ndarray:
        return np.concatenate([array.ravel() for array in self])

    def like(self, flat: np.ndarray) -> "StateSpace":
        """With these numbers, which may be a row for each copy."""
        parts = np.split(flat, np.cumsum([array.size for array in self])[:-1], axis=-1)
        return StateSpace(
            *(p.reshape(*flat.shape[:-1], *a.shape) for p, a in zip(parts, self, strict=True))
        )


class Fit(NamedTuple):
    """All in the plant's units, but for the members and their states."""

    members: list[StateSpace]  # which the log supports about equally, the best first
    states: np.ndarray  # some that the log went through, as [member, sample, state]
    dt: float
    inputs: list[str]
    outputs: list[str]
    centre: np.ndarray  # of each input and then each output, as are the next three
    scale: np.ndarray
    lowest: np.ndarray
    highest: np.ndarray
    noise: np.ndarray  # each sensor's standard deviation
    loads: np.ndarray  # and that of the slow load on each input

    def text(self) -> str:
        values = self._asdict() | {"members": [member._asdict() for member in self.members]}
        return json.dumps(
            {"rltrain": "model", "format": FORMAT} | values, default=np.ndarray.tolist
        )

    @classmethod
    def read(cls, folder: Path) -> "Fit":
        file = folder / MODEL_FILE
        if not file.is_file():
            raise BadInput(
                f"{folder} is no fitted model, since it has no {MODEL_FILE}. A plant is that "
                "folder, module:function, module:SYSTEM or FILE.fmu, counted from the task file."
            )
        try:
            values: dict[str, Any] = json.loads(file.read_bytes())
            refuse_later(values["format"], FORMAT, file)
            members = [_member(**member) for member in values["members"]]
            arrays = {key: np.array(values[key], float) for key in ("states", *cls._fields[5:])}
            names = {key: list(values[key]) for key in ("inputs", "outputs")}
            return cls(members=members, dt=float(values["dt"]), **names, **arrays)  # type: ignore[arg-type]
        except (KeyError, TypeError, ValueError) as error:
            raise BadInput(f"{file} is damaged ({error!r}). Fit the model again.") from None


def _member(linear: Any, hidden: Any, mixing: Any, delays: Any) -> StateSpace:
    hidden = np.reshape(hidden, (len(hidden), len(linear[0])))
    return StateSpace(*(np.array(a, float) for a in (linear, hidden, mixing, delays)))


BEYOND = 0.1  # the share of the log's range by which a setpoint may lie outside it


class Fitted(StateModel):
    is_continuous = False

    def __init__(self, task: Task) -> None:
        self.fit = fit = Fit.read(task.path)
        super().__init__(_completed(task, fit))
        drives = [*task.inputs, *task.disturbances]
        self.order = [drives.index(name) for name in fit.inputs]
        self.inputs = [fit.inputs.index(name) for name in task.inputs]
        self.outputs = [fit.outputs.index(name) for name in task.outputs]
        self.members = fit.members[0].like(np.array([member.flat() for member in fit.members]))
        self.centre, self.output_centre = np.split(fit.centre, [len(drives)])
        self.scale, self.output_scale = np.split(fit.scale, [len(drives)])

    def _members(self, draws: Draws) -> np.ndarray:
        return draws.seeds % len(self.fit.members) * draws.is_varied

    def delays(self, draws: Draws) -> np.ndarray:
        return self.members.delays[self._members(draws)][:, self.inputs]

    def loads(self) -> np.ndarray:
        return math.sqrt(3) * self.fit.loads[self.inputs]  # a uniform draw of the same variance

    def first(self, draws: Draws) -> tuple[np.ndarray, np.ndarray]:
        members, states = self._members(draws), self.fit.states
        return states[members, draws.seeds % states.shape[1]], members[:, None]

    def following(
        self, time: Any, span: float, x: np.ndarray, drive: np.ndarray, constants: np.ndarray
    ) -> np.ndarray:
        u = (drive[:, self.order] - self.centre) / self.scale
        z, rows = np.concatenate([x, u, np.ones((len(x), 1))], axis=1), np.arange(len(x))
        # Every member on every row is quicker than sorting the rows by member.
        change = z @ self.members.linear.mT
        if self.members.hidden.size:
            hidden = np.tanh((z @ self.members.hidden.mT)[constants[:, 0], rows])
            change += hidden @ self.members.mixing.mT
        return (x + change[constants[:, 0], rows]).clip(-LARGEST, LARGEST)

    def measure(
        self, time: Any, x: np.ndarray, drive: np.ndarray, constants: np.ndarray
    ) -> np.ndarray:
        return (
            self.output_centre[self.outputs] + self.output_scale[self.outputs] * x[:, self.outputs]
        )


def _completed(task: Task, fit: Fit) -> Task:
    drives = [*task.inputs, *task.disturbances]
    for names, known, kind in (
        (drives, fit.inputs, "input"),
        (task.outputs, fit.outputs, "output"),
    ):
        for name in (name for name in names if name not in known):
            raise BadInput(f"the model has no {kind} {name}. {suggest(name, known)}")
    for name in (name for name in fit.inputs if name not in drives):
        raise BadInput(f"the model has the input {name} too. List it under inputs or disturbances.")
    if task.dt and not math.isclose(task.dt, fit.dt, rel_tol=0.01):
        raise BadInput(f"the model has dt={fit.dt:g}. Remove dt, or fit it with dt={task.dt:g}.")
    outputs = {}
    for name, output in task.outputs.items():
        i = fit.outputs.index(name)
        low, high = fit.lowest[len(drives) + i], fit.highest[len(drives) + i]
        for value in () if output.setpoint is None else ends(output.setpoint):
            if not low - BEYOND * (high - low) <= value <= high + BEYOND * (high - low):
                raise BadInput(
                    f"the setpoint {value:g} lies outside what the log covers: {name} went from "
                    f"{low:.4g} to {high:.4g}. Narrow it, or log the plant there and fit again."
                )
        noise = float(fit.noise[i]) if output.noise is None else output.noise
        outputs[name] = replace(output, noise=noise)
    return replace(task, dt=task.dt or fit.dt, outputs=outputs)

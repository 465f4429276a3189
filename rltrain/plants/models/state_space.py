"""The model that `rltrain fit` makes, and its file. Its signals are standardised.

    x[t + 1] = x[t] + L z + V tanh(W z),   z = (x[t], u[t - delay] + load, 1),   y = x[:outputs]

A linear model has no rows in W.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rltrain.config.stored import refuse_later
from rltrain.config.task import MODEL_FILE
from rltrain.support.errors import BadInput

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

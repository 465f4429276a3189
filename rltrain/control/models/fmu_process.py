"""The process that holds an FMU's copies, through FMPy. fmu.py talks to it."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import fmpy
import numpy as np
from fmpy.fmi1 import FMICallException

from rltrain.support import processes
from rltrain.support.errors import BadInput, suggest

CASTS = {"Real": float, "Float64": float, "Float32": float, "Boolean": bool}


class Port:
    """Some variables, read or written together. `x[2]` is an FMI 3 array's entry, from 1."""

    def __init__(self, names: list[str], variables: dict[str, Any]) -> None:
        self.size = len(names)
        self.variables = [_find(name, variables) for name in names]
        # For each type: the references, their count of values, and the places of ours in those.
        self.groups: dict[str, tuple[list[int], int, list[tuple[int, int]]]] = {}
        starts: dict[str, dict[int, int]] = defaultdict(dict)
        for place, (variable, entry) in enumerate(self.variables):
            kind, reference = variable.type, variable.valueReference
            references, count, places = self.groups.get(kind, ([], 0, []))
            if reference not in references:
                references.append(reference)
                starts[kind][reference], count = count, count + math.prod(variable.shape or ())
            places.append((place, starts[kind][reference] + entry))
            self.groups[kind] = references, count, places

    def get(self, fmu: Any) -> list[float]:
        found = [0.0] * self.size
        for kind, (references, count, places) in self.groups.items():
            values = _get(fmu, kind, references, count)
            for place, at in places:
                found[place] = values[at]
        return found

    def set(self, fmu: Any, given: Sequence[float]) -> None:
        for kind, (references, count, places) in self.groups.items():
            values = (
                list(_get(fmu, kind, references, count)) if count > len(places) else [0] * count
            )
            for place, at in places:
                values[at] = CASTS.get(kind, round)(given[place])
            getattr(fmu, f"set{kind}")(references, values)


def _get(fmu: Any, kind: str, references: list[int], count: int) -> Any:
    return getattr(fmu, f"get{kind}")(references, *([count] if count > len(references) else []))


def _find(name: str, variables: dict[str, Any]) -> tuple[Any, int]:
    """The variable, and the place of the named entry in it."""
    indexed = None if name in variables else re.fullmatch(r"(.+)\[(\d+(?:, ?\d+)*)\]", name)
    if (variable := variables.get(indexed[1] if indexed else name)) is None:
        raise BadInput(f"has no variable {name}. {suggest(name, variables)}")
    if variable.type in ("String", "Binary", "Clock", "Enumeration"):
        raise BadInput(f"has {name} as a {variable.type}, not as a number. Name another variable.")
    shape = variable.shape or ()
    index = [int(i) - 1 for i in indexed[2].split(",")] if indexed else []
    if len(index) != len(shape) or not all(0 <= i < n for i, n in zip(index, shape, strict=True)):
        raise BadInput(f"has {variable.name} in the shape {list(shape)}. Name one entry, from 1.")
    return variable, int(np.ravel_multi_index(index, shape)) if shape else 0


class Copies:
    def __init__(self, order: dict[str, Any]) -> None:
        self.order, self.fault = order, ""
        self.copies: list[Any] = []
        self.failed: set[int] = set()

    def open(self) -> None:
        try:
            self.description = fmpy.read_model_description(self.order["file"], validate=False)
            platforms = fmpy.supported_platforms(self.order["file"])
        except Exception as error:
            raise BadInput(f"cannot be read ({error}). Export it again.") from None
        if not self.description.coSimulation or self.description.fmiVersion.startswith("1"):
            raise BadInput("is not for co-simulation in FMI 2 or 3. Export it as that.")
        if fmpy.platform not in platforms:
            raise BadInput(f"has no binary for {fmpy.platform}. Export it for this system.")
        variables = {variable.name: variable for variable in self.description.modelVariables}
        self.settings, self.drives, self.outputs = (
            Port(self.order[key], variables) for key in ("settings", "drives", "outputs")
        )
        for variable, _ in self.drives.variables:
            if variable.causality != "input" and variable.variability != "tunable":
                inputs = (name for name, v in variables.items() if v.causality == "input")
                raise BadInput(f"cannot be driven by {variable.name}. {suggest('', inputs)}")
        for variable, _ in self.settings.variables:
            if variable.start is None or variable.variability == "constant":
                raise BadInput(f"computes {variable.name} itself. Set one that has a start value.")

    def _instance(self, copy: int) -> Any:
        # A library that is loaded from another folder has its own globals.
        is_alone = self.description.coSimulation.canBeInstantiatedOnlyOncePerProcess
        folder = Path(self.order["scratch"], str(copy if is_alone else 0))
        if not folder.exists():
            fmpy.extract(self.order["file"], str(folder))
        try:
            return fmpy.instantiate_fmu(str(folder), self.description, "CoSimulation")
        except Exception as error:
            raise BadInput(f"cannot be loaded ({error}). Try it with FMPy alone.") from None

    def begin(self, settings: np.ndarray, drive: np.ndarray) -> np.ndarray:
        outputs = []
        for copy in range(len(drive)):
            try:
                if copy == len(self.copies):
                    self.copies.append(self._instance(copy))
                else:
                    self._reset(copy)
                outputs.append(self._initialise(self.copies[copy], settings[copy], drive[copy]))
            except FMICallException as error:
                raise BadInput(f"cannot be initialised ({error}). Check the starts.") from None
        return np.array(outputs, float)

    def _reset(self, copy: int) -> None:
        if copy not in self.failed:
            with suppress(FMICallException):  # some FMUs cannot be reset
                return self.copies[copy].reset()
        self.failed.discard(copy)
        self.copies[copy].freeInstance()
        self.copies[copy] = self._instance(copy)

    def _initialise(self, fmu: Any, settings: np.ndarray, drive: np.ndarray) -> list[float]:
        if self.description.fmiVersion.startswith("2"):
            fmu.setupExperiment(startTime=0.0)
        self.settings.set(fmu, settings.tolist())
        fmu.enterInitializationMode()
        self.drives.set(fmu, drive.tolist())
        fmu.exitInitializationMode()
        return self.outputs.get(fmu)

    def step(
        self, time: float, spans: Sequence[float], drives: np.ndarray, abandoned: np.ndarray
    ) -> np.ndarray:
        outputs = np.full((len(abandoned), self.outputs.size), np.nan)
        for copy, held in enumerate(drives.swapaxes(0, 1).tolist()):
            if abandoned[copy] or copy in self.failed:
                continue
            fmu, now = self.copies[copy], time
            try:
                for span, drive in zip(spans, held, strict=True):
                    self.drives.set(fmu, drive)
                    flags = fmu.doStep(now, span)
                    if isinstance(flags, tuple) and any(flags[1:3]):  # FMI 3 ends without an error
                        raise InterruptedError("it has ended the simulation.")
                    now += span
                outputs[copy] = self.outputs.get(fmu)
            except (FMICallException, InterruptedError) as error:
                self.failed.add(copy)
                self.fault = f"The FMU failed at time {time:g}: {error}"
        return outputs


def main() -> None:
    order = processes.read_order()
    processes.when_orphaned(lambda: os._exit(1))
    pipe, copies = Connection(order["pipe"]), Copies(order)
    with suppress(EOFError, ConnectionError):
        while True:
            method, *arguments = pipe.recv()
            try:
                answer = getattr(copies, method)(*arguments)
            except BadInput as error:
                answer = str(error)
            pipe.send((answer, copies.fault))
    for fmu in copies.copies:
        fmu.freeInstance()


if __name__ == "__main__":
    main()

"""Simulates the instances of an FMU through FMPy, in the child process that fmu.py starts.

fmu.py puts "the FMU NAME" before the message of each `BadInput` that is raised here.
"""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import fmpy
import numpy as np
from fmpy.fmi1 import FMICallException

from rltrain.support.errors import BadInput, suggest

# FMI's types that are not listed here hold integers.
CASTS = {"Real": float, "Float64": float, "Float32": float, "Boolean": bool}


class Instances:
    """The instances of one FMU: one for each episode that is simulated side by side."""

    def __init__(self, file: str, scratch: Path) -> None:
        self.file = file
        self.scratch = scratch
        self.instances: list[Any] = []
        self.failed: set[int] = set()
        self.fault = ""  # why an instance last failed

    def open(self, settings: list[str], drives: list[str], outputs: list[str]) -> None:
        """Checks the FMU, and finds the variables that are set once, set at each step, and read."""
        try:
            self.description = fmpy.read_model_description(self.file, validate=False)
            platforms = fmpy.supported_platforms(self.file)
        except Exception as error:
            raise BadInput(f"cannot be read ({error}). Export it again.") from None
        if not self.description.coSimulation or self.description.fmiVersion.startswith("1"):
            raise BadInput("is not for co-simulation in FMI 2 or 3. Export it as that.")
        if fmpy.platform not in platforms:
            raise BadInput(f"has no binary for {fmpy.platform}. Export it for this system.")
        variables = {variable.name: variable for variable in self.description.modelVariables}
        self.settings = Port(settings, variables)
        self.drives = Port(drives, variables)
        self.outputs = Port(outputs, variables)
        for variable in self.drives.variables:
            if variable.causality != "input" and variable.variability != "tunable":
                inputs = (name for name, v in variables.items() if v.causality == "input")
                raise BadInput(f"cannot be driven by {variable.name}. {suggest('', inputs)}")
        for variable in self.settings.variables:
            if variable.start is None or variable.variability == "constant":
                raise BadInput(f"computes {variable.name} itself. Set one that has a start value.")

    def begin(self, settings: np.ndarray, drive: np.ndarray) -> np.ndarray:
        """Starts an instance for each row of the arguments, and returns their outputs."""
        outputs = []
        for index in range(len(drive)):
            try:
                if index == len(self.instances):
                    self.instances.append(self._instantiate(index))
                else:
                    self._reset(index)
                fmu = self.instances[index]
                outputs.append(self._initialise(fmu, settings[index], drive[index]))
            except FMICallException as error:
                raise BadInput(f"cannot be initialised ({error}). Check the starts.") from None
        return np.array(outputs, float)

    def step(
        self, time: float, spans: Sequence[float], drives: np.ndarray, abandoned: np.ndarray
    ) -> tuple[np.ndarray, str]:
        """Returns the outputs, which are NaN for an instance that failed, and the last fault."""
        outputs = np.full((len(abandoned), self.outputs.size), np.nan)
        for index, held in enumerate(drives.swapaxes(0, 1).tolist()):
            if abandoned[index] or index in self.failed:
                continue
            fmu = self.instances[index]
            now = time
            try:
                for span, drive in zip(spans, held, strict=True):
                    self.drives.set(fmu, drive)
                    flags = fmu.doStep(now, span)
                    # FMI 3 reports a termination or an early return by flags, not by an error.
                    if isinstance(flags, tuple) and any(flags[1:3]):
                        raise InterruptedError("it has ended the simulation.")
                    now += span
                outputs[index] = self.outputs.get(fmu)
            except (FMICallException, InterruptedError) as error:
                self.failed.add(index)
                self.fault = f"The FMU failed at time {time:g}: {error}"
        return outputs, self.fault

    def close(self) -> None:
        for fmu in self.instances:
            fmu.freeInstance()

    def _instantiate(self, index: int) -> Any:
        # A library that is loaded from another folder has its own globals.
        is_alone = self.description.coSimulation.canBeInstantiatedOnlyOncePerProcess
        folder = self.scratch / str(index if is_alone else 0)
        if not folder.exists():
            fmpy.extract(self.file, str(folder))
        try:
            return fmpy.instantiate_fmu(str(folder), self.description, "CoSimulation")
        except Exception as error:
            raise BadInput(f"cannot be loaded ({error}). Try it with FMPy alone.") from None

    def _reset(self, index: int) -> None:
        """Replaces an instance that has failed, or that cannot be reset."""
        if index not in self.failed:
            with suppress(FMICallException):
                self.instances[index].reset()
                return
        self.failed.discard(index)
        self.instances[index].freeInstance()
        self.instances[index] = self._instantiate(index)

    def _initialise(self, fmu: Any, settings: np.ndarray, drive: np.ndarray) -> list[float]:
        if self.description.fmiVersion.startswith("2"):
            fmu.setupExperiment(startTime=0.0)
        self.settings.set(fmu, settings.tolist())
        fmu.enterInitializationMode()
        self.drives.set(fmu, drive.tolist())
        fmu.exitInitializationMode()
        return self.outputs.get(fmu)


@dataclass
class _Group:
    """A port's variables of one type, whose values FMI passes in one flat list."""

    references: list[int] = field(default_factory=list)
    starts: dict[int, int] = field(default_factory=dict)  # where in the list each reference begins
    size: int = 0  # of the list, in which an array takes a place for each entry
    places: dict[int, int] = field(default_factory=dict)  # from the port's order to the list's

    def add(self, place: int, variable: Any, entry: int) -> None:
        reference = variable.valueReference
        if reference not in self.starts:
            self.references.append(reference)
            self.starts[reference] = self.size
            self.size += math.prod(variable.shape or ())
        self.places[place] = self.starts[reference] + entry

    def read(self, fmu: Any, kind: str) -> list[Any]:
        get = getattr(fmu, f"get{kind}")
        has_arrays = self.size > len(self.references)
        return list(get(self.references, self.size) if has_arrays else get(self.references))


class Port:
    """Variables that are read or written together. `x[2]` is an FMI 3 array's second entry."""

    def __init__(self, names: list[str], variables: dict[str, Any]) -> None:
        self.size = len(names)
        self.variables = []
        self.groups: dict[str, _Group] = defaultdict(_Group)  # by FMI's name of the type
        for place, name in enumerate(names):
            variable, entry = _find(name, variables)
            self.variables.append(variable)
            self.groups[variable.type].add(place, variable, entry)

    def get(self, fmu: Any) -> list[float]:
        found = [0.0] * self.size
        for kind, group in self.groups.items():
            values = group.read(fmu, kind)
            for place, at in group.places.items():
                found[place] = values[at]
        return found

    def set(self, fmu: Any, given: Sequence[float]) -> None:
        for kind, group in self.groups.items():
            # An array is written whole, so the entries that the port does not name are read first.
            values = group.read(fmu, kind) if group.size > len(group.places) else [0] * group.size
            for place, at in group.places.items():
                values[at] = CASTS.get(kind, round)(given[place])
            getattr(fmu, f"set{kind}")(group.references, values)


def _find(name: str, variables: dict[str, Any]) -> tuple[Any, int]:
    """Returns the variable, and the flat index of the named entry in it."""
    indexed = None if name in variables else re.fullmatch(r"(.+)\[(\d+(?:, ?\d+)*)\]", name)
    variable = variables.get(indexed[1] if indexed else name)
    if variable is None:
        raise BadInput(f"has no variable {name}. {suggest(name, variables)}")
    if variable.type in ("String", "Binary", "Clock", "Enumeration"):
        raise BadInput(f"has {name} as a {variable.type}, not as a number. Name another variable.")
    shape = variable.shape or ()
    index = [int(i) - 1 for i in indexed[2].split(",")] if indexed else []
    if len(index) != len(shape) or not all(0 <= i < n for i, n in zip(index, shape, strict=True)):
        raise BadInput(f"has {variable.name} in the shape {list(shape)}. Name one entry, from 1.")
    entry = int(np.ravel_multi_index(index, shape)) if shape else 0
    return variable, entry

"""Simulates the instances of an FMU through FMPy, in the child process that fmu.py starts.

fmu.py puts "the FMU NAME" before the message of each `BadInput` that is raised here.
"""

import math
import os
import signal
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import fmpy
import numpy as np
from fmpy.fmi1 import FMICallException
from fmpy.fmi2 import FMU2Slave
from fmpy.fmi3 import FMU3Slave

from rltrain.control.models.fmu_description import FLOATS, Description, Variable
from rltrain.support.errors import BadInput
from rltrain.support.processes import Child, ChildDied


class Instances:
    """The instances of one FMU: one for each episode that is simulated side by side."""

    def __init__(self, description: Description, folder: Path) -> None:
        """The FMU is unpacked into `folder`, unless that exists."""
        self.description = description
        self.folder = folder
        self.is_structural = np.array([v.is_structural for v in description.settings], bool)
        self.structure = Port([v for v in description.settings if v.is_structural])
        self.settings = Port([v for v in description.settings if not v.is_structural])
        self.drives = Port(description.drives)
        self.outputs = Port(description.outputs)
        self.fmus: list[Any] = []  # FMPy's wrappers are slow to make, so each serves many episodes.
        self.failed: set[int] = set()
        self.fault = ""  # This says why an instance last failed.

    def begin(self, settings: np.ndarray, drive: np.ndarray) -> np.ndarray:
        """Starts an instance for each row of the arguments, and returns their outputs.

        Every episode gets a new instance, since many an FMU's reset fails or keeps some state.
        """
        self._free()
        self.failed.clear()
        self.fault = ""
        outputs = []
        for index in range(len(drive)):
            fmu = self._instantiate(index)
            try:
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
            fmu = self.fmus[index]
            now = self.description.start_time + time
            try:
                for span, drive in zip(spans, held, strict=True):
                    self.drives.set(fmu, drive)
                    self._advance(fmu, now, span)
                    now += span
                outputs[index] = self.outputs.get(fmu)
            except (FMICallException, InterruptedError) as error:
                self.failed.add(index)
                self.fault = f"The FMU failed at time {time:g}: {error}"
        return outputs, self.fault

    def close(self) -> None:
        self._free()

    def _free(self) -> None:
        """Frees the instances. FMPy's `freeInstance` would also unload the library."""
        for fmu in self.fmus:
            if fmu.component:
                free = fmu.fmi2FreeInstance if self.description.is_fmi2 else fmu.fmi3FreeInstance
                free(fmu.component)
                fmu.component = None

    def _instantiate(self, index: int) -> Any:
        description = self.description
        try:
            if not self.folder.exists():
                fmpy.extract(str(description.file), str(self.folder))
            if index == len(self.fmus):
                wrapper = FMU2Slave if description.is_fmi2 else FMU3Slave
                fmu = wrapper(
                    guid=description.token,
                    modelIdentifier=description.identifier,
                    instanceName=f"{description.identifier}{index}",
                    unzipDirectory=str(self.folder),
                    libraryPath=str(self.folder / description.library),
                )
                self.fmus.append(fmu)
            self.fmus[index].instantiate()
        except Exception as error:
            raise BadInput(f"cannot be loaded ({error}). Try it with FMPy alone.") from None
        return self.fmus[index]

    def _initialise(self, fmu: Any, settings: np.ndarray, drive: np.ndarray) -> list[float]:
        description = self.description
        experiment = {"tolerance": description.tolerance, "startTime": description.start_time}
        if self.structure.size:
            fmu.enterConfigurationMode()
            self.structure.set(fmu, settings[self.is_structural].tolist())
            fmu.exitConfigurationMode()
        if description.is_fmi2:
            fmu.setupExperiment(**experiment)
        self.settings.set(fmu, settings[~self.is_structural].tolist())
        fmu.enterInitializationMode(**({} if description.is_fmi2 else experiment))
        self.drives.set(fmu, drive.tolist())
        fmu.exitInitializationMode()
        return self.outputs.get(fmu)

    def _advance(self, fmu: Any, time: float, span: float) -> None:
        size = self.description.fixed_step or span
        for count in range(round(span / size)):
            flags = fmu.doStep(time + count * size, size)
            # FMI 3 reports a termination or an early return by flags, not by an error.
            if isinstance(flags, tuple) and any(flags[1:3]):
                raise InterruptedError("it has ended the simulation.")


class IsolatedInstances:
    """`Instances` for an FMU that keeps state in globals. Each episode gets a new process.

    Copies of the library would not do, since they share C++'s unique symbols and other libraries.
    """

    def __init__(self, description: Description, folder: Path) -> None:
        self.description = description
        self.folder = folder
        self.children: list[Child] = []

    def begin(self, settings: np.ndarray, drive: np.ndarray) -> np.ndarray:
        self.close()
        for index in range(len(drive)):
            child = Child(Instances, self.description, self.folder / str(index), fork=True)
            self.children.append(child)
            child.request("begin", settings[[index]], drive[[index]])
        return np.concatenate(self._answers())

    def step(
        self, time: float, spans: Sequence[float], drives: np.ndarray, abandoned: np.ndarray
    ) -> tuple[np.ndarray, str]:
        for index, child in enumerate(self.children):
            child.request("step", time, spans, drives[:, [index]], abandoned[[index]])
        outputs, faults = zip(*self._answers(), strict=True)
        return np.concatenate(outputs), next(filter(None, faults), "")

    def close(self) -> None:
        while self.children:
            self.children.pop().close()

    def _answers(self) -> list[Any]:
        try:
            return [child.answer() for child in self.children]
        except ChildDied as death:  # This process ends in the same way, which fmu.py reports.
            if death.code < 0:
                signal.raise_signal(-death.code)
            os._exit(death.code)


@dataclass
class _Group:
    """A port's variables of one type, whose values FMI passes in one flat list."""

    references: list[int] = field(default_factory=list)
    starts: dict[int, int] = field(default_factory=dict)  # where in the list each reference begins
    size: int = 0  # of the list, in which an array takes a place for each entry
    places: dict[int, int] = field(default_factory=dict)  # from the port's order to the list's

    def add(self, place: int, variable: Variable) -> None:
        if variable.reference not in self.starts:
            self.references.append(variable.reference)
            self.starts[variable.reference] = self.size
            self.size += variable.size
        self.places[place] = self.starts[variable.reference] + variable.entry

    def read(self, fmu: Any, kind: str) -> list[Any]:
        get = getattr(fmu, f"get{kind}")
        has_arrays = self.size > len(self.references)
        return list(get(self.references, self.size) if has_arrays else get(self.references))


class Port:
    """Variables that are read or written together."""

    def __init__(self, variables: list[Variable]) -> None:
        self.size = len(variables)
        self.groups: dict[str, _Group] = defaultdict(_Group)  # by FMI's name of the type
        for place, variable in enumerate(variables):
            self.groups[variable.type].add(place, variable)

    def get(self, fmu: Any) -> list[float]:
        found = [0.0] * self.size
        for kind, group in self.groups.items():
            values = group.read(fmu, kind)
            for place, at in group.places.items():
                found[place] = values[at]
        return found

    def set(self, fmu: Any, given: Sequence[float]) -> None:
        """An integer or a Boolean gets the nearest whole number, so a Boolean is on from 0.5."""
        for kind, group in self.groups.items():
            # An array is written whole, so the entries that the port does not name are read first.
            values = group.read(fmu, kind) if group.size > len(group.places) else [0] * group.size
            for place, at in group.places.items():
                values[at] = given[place] if kind in FLOATS else math.floor(given[place] + 0.5)
            getattr(fmu, f"set{kind}")(group.references, values)

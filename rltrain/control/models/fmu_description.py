"""Reads what an FMU declares in its modelDescription.xml, and holds a task against that.

fmu.py puts "the FMU NAME" before the message of each `BadInput` that is raised here.

A task is written in the FMU's own units. Other units are refused and not converted, since a
disturbance or a parameter cannot state a unit, and a file in mixed units would be misread.
"""

import math
import re
import unicodedata
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import fmpy
import numpy as np

from rltrain.control.task import Task, ends
from rltrain.support.errors import BadInput, suggest

FLOATS = ("Real", "Float32", "Float64")  # FMI's other numbers are whole.
NO_NUMBERS = ("String", "Binary", "Clock", "Enumeration")
# Each of these spellings in a unit stands for the one that Modelica uses.
SPELLINGS = {"°": "deg", "Ω": "Ohm", "μ": "u", "%": "percent", "L": "l"}


@dataclass(frozen=True)
class Variable:
    """One number of the FMU: a scalar variable, or an entry of an array."""

    name: str
    type: str
    reference: int
    size: int  # This counts the entries of its array, and is 1 for a scalar.
    entry: int
    low: float
    high: float
    unit: str
    is_structural: bool


@dataclass(frozen=True)
class Description:
    """All that is needed to simulate an FMU for a task."""

    file: Path
    is_fmi2: bool
    token: str
    identifier: str
    library: str  # This is the path of this machine's binary within the FMU.
    start_time: float
    tolerance: float | None
    period: float | None  # Inputs take effect only at multiples of this, if the FMU says so.
    fixed_step: float | None  # Every step must have this size, unless the FMU takes any size.
    is_once_per_process: bool
    settings: list[Variable]  # These are the states and then the parameters.
    drives: list[Variable]
    outputs: list[Variable]


def describe(task: Task) -> Description:
    file = task.path.resolve()
    try:
        model = fmpy.read_model_description(str(file), validate=False)
        with zipfile.ZipFile(file) as archive:
            members = archive.namelist()
            root = ElementTree.fromstring(archive.read("modelDescription.xml"))
        experiment = root.find("DefaultExperiment")
        defaults = {} if experiment is None else {k: float(v) for k, v in experiment.items()}
    except Exception as error:
        raise BadInput(f"cannot be read ({error}). Export it again.") from None
    interface = model.coSimulation
    if not interface or model.fmiVersion.startswith("1"):
        raise BadInput("is not for co-simulation in FMI 2 or 3. Export it as that.")
    is_fmi2 = model.fmiVersion.startswith("2")
    period = float(interface.fixedInternalStepSize or 0) or None
    fixed_step = None
    if not interface.canHandleVariableCommunicationStepSize:
        fixed_step = period or defaults.get("stepSize") or task.dt
    variables = Variables(model, root, task)
    settings = [variables.setting(name) for name in (*task.states, *task.parameters)]
    drives = [variables.drive(name) for name in (*task.inputs, *task.disturbances)]
    _refuse_set_twice([*settings, *drives])
    _refuse_misfits(task, variables)
    return Description(
        file=file,
        is_fmi2=is_fmi2,
        token=model.guid,
        identifier=interface.modelIdentifier,
        library=_library(members, interface.modelIdentifier, is_fmi2),
        start_time=defaults.get("startTime", 0.0),
        tolerance=defaults.get("tolerance"),
        period=fixed_step or period,
        fixed_step=fixed_step,
        is_once_per_process=interface.canBeInstantiatedOnlyOncePerProcess,
        settings=settings,
        drives=drives,
        outputs=[variables.find(name) for name in task.outputs],
    )


class Variables:
    """Finds an FMU's variables by name. `x[2]` is the second entry of an FMI 3 array."""

    def __init__(self, model: Any, root: ElementTree.Element, task: Task) -> None:
        self.declared = {variable.name: variable for variable in model.modelVariables}
        # Units and bounds are read from the XML, since FMPy drops those of unsigned integers.
        self.elements = {
            named.get("name"): node
            for node in root.iterfind("ModelVariables/*")
            for named in (node, *node.iterfind("Alias"))
        }
        self.types = {node.get("name"): node for node in root.iterfind("TypeDefinitions/*")}
        given = {name: state.start for name, state in task.states.items()} | task.parameters
        self.given = {
            self.declared[name].valueReference: given[name] for name in given.keys() & self.declared
        }

    def find(self, name: str) -> Variable:
        declared, index = self._split(name)
        if declared.type in NO_NUMBERS:
            raise BadInput(
                f"has {name} as a {declared.type}, not as a number. Name another variable."
            )
        shape = [self._length(dimension) for dimension in declared.dimensions]
        is_inside = all(0 <= i < length for i, length in zip(index, shape, strict=False))
        if len(index) != len(shape) or not is_inside:
            raise BadInput(f"has {declared.name} in the shape {shape}. Name one entry, from 1.")
        attributes = _attributes(self.elements[declared.name])
        if "declaredType" in attributes:
            attributes = _attributes(self.types[attributes["declaredType"]]) | attributes
        low, high = _range_of_type(declared.type)
        return Variable(
            name=name,
            type=declared.type,
            reference=declared.valueReference,
            size=math.prod(shape),
            entry=int(np.ravel_multi_index(index, shape)) if shape else 0,
            low=float(attributes.get("min", low)),
            high=float(attributes.get("max", high)),
            unit=attributes.get("unit", ""),
            is_structural=declared.causality == "structuralParameter",
        )

    def setting(self, name: str) -> Variable:
        """Finds a variable that is set once, before an episode."""
        declared, _ = self._split(name)
        if declared.start is None or declared.variability == "constant":
            raise BadInput(f"computes {name} itself. Set a variable that has a start value.")
        if declared.initial == "approx":
            raise BadInput(
                f'takes the start of {name} only as a guess (initial="approx"), and computes the '
                f"value itself. Remove {name}, or export the FMU with that start fixed."
            )
        return self.find(name)

    def drive(self, name: str) -> Variable:
        """Finds a variable that is set at every step."""
        declared, _ = self._split(name)
        is_tunable = declared.causality == "parameter" and declared.variability == "tunable"
        if declared.causality != "input" and not is_tunable:
            inputs = (key for key, other in self.declared.items() if other.causality == "input")
            raise BadInput(f"cannot be driven by {name}. {suggest('', inputs)}")
        return self.find(name)

    def _split(self, name: str) -> tuple[Any, list[int]]:
        """Returns FMPy's variable, and the index in it, from 0."""
        if name in self.declared:
            return self.declared[name], []
        indexed = re.fullmatch(r"(.+)\[(\d+(?:, ?\d+)*)\]", name)
        if not indexed or indexed[1] not in self.declared:
            raise BadInput(f"has no variable {name}. {suggest(name, self.declared)}")
        return self.declared[indexed[1]], [int(i) - 1 for i in indexed[2].split(",")]

    def _length(self, dimension: Any) -> int:
        """Returns an array's length along a dimension, which a structural parameter may set."""
        if dimension.start is not None:
            return int(dimension.start)
        low, high = ends(self.given.get(dimension.valueReference, dimension.variable.start))
        if low != high:
            raise BadInput(f"sizes its arrays by {dimension.variable.name}. Give that one number.")
        return int(low)


def _library(members: list[str], identifier: str, is_fmi2: bool) -> str:
    """Returns the path of this machine's binary. FMPy's own list of platforms overlooks Arm."""
    folders = [fmpy.platform_tuple, fmpy.platform] if is_fmi2 else [fmpy.platform_tuple]
    for folder in folders:
        path = f"binaries/{folder}/{identifier}{fmpy.sharedLibraryExtension}"
        if path in members:
            return path
    raise BadInput(f"has no binary for {' or '.join(folders)}. Export it for this system.")


def _attributes(element: ElementTree.Element) -> dict[str, str]:
    """FMI 2 keeps a variable's unit and bounds in a child element, which names its type."""
    typed = [child for child in element if child.tag in ("Real", "Integer", "Boolean")]
    return (typed[0] if typed else element).attrib


def _range_of_type(kind: str) -> tuple[float, float]:
    if kind in FLOATS:
        return -math.inf, math.inf
    if kind == "Boolean":
        return 0, 1
    limits = np.iinfo("int32" if kind == "Integer" else kind.lower())
    return limits.min, limits.max


def _refuse_set_twice(variables: list[Variable]) -> None:
    """An FMU may have several names for one variable."""
    names: dict[tuple[str, int, int], str] = {}
    for variable in variables:
        key = (variable.type, variable.reference, variable.entry)
        if key in names:
            raise BadInput(
                f"has one variable that the file sets twice, as {names[key]} and as "
                f"{variable.name}. Remove one."
            )
        names[key] = variable.name


def _refuse_misfits(task: Task, variables: Variables) -> None:
    """Refuses a unit or a value in the file that does not suit its variable."""
    for section in ("states", "inputs", "outputs"):
        for name, signal in getattr(task, section).items():
            _refuse_other_unit(variables.find(name), signal.unit, section)
    settings = {name: state.start for name, state in task.states.items()} | task.parameters
    inputs = {name: [given.min, given.max] for name, given in task.inputs.items()}
    setpoints = {name: o.setpoint for name, o in task.outputs.items() if o.setpoint is not None}
    for values in (settings, inputs, task.disturbances, setpoints):
        for name, given in values.items():
            _refuse_out_of_bounds(variables.find(name), given)
    for name, given in settings.items():
        kind = variables.find(name).type
        if kind not in FLOATS and any(end % 1 for end in ends(given)):
            raise BadInput(f"has {name} as a whole number ({kind}), so it cannot be {given}.")


def _refuse_other_unit(variable: Variable, unit: str, section: str) -> None:
    if unit and variable.unit and _spelling(unit) != _spelling(variable.unit):
        raise BadInput(
            f"has {variable.name} in {variable.unit}, but {section}.{variable.name} is in {unit}. "
            f'Give its numbers in the FMU\'s unit, with unit: "{variable.unit}".'
        )


def _spelling(unit: str) -> str:
    """Returns a form in which N m, N.m and Nm are equal, and so are m/s², m/s^2 and m/s2."""
    unit = unicodedata.normalize("NFKC", unit).translate(str.maketrans(SPELLINGS))
    return "1" if unit == "-" else re.sub(r"[\s.*·⋅^]", "", unit)


def _refuse_out_of_bounds(variable: Variable, given: Any) -> None:
    for value in ends(given):
        if not variable.low <= value <= variable.high:
            bounds = f"{variable.low:g} to {variable.high:g} {variable.unit}".strip()
            raise BadInput(
                f"has {variable.name} from {bounds}, but the file gives it {value:g}. Keep it "
                "within those bounds."
            )

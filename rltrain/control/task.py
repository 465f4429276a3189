"""A control task: the keys of a task file as typed signals, and the checks that they make sense.

docs/task-file.md gives the meaning of each key. All values here are in the plant's own units.
"""

import math
from collections.abc import Iterator
from dataclasses import MISSING, dataclass, field, fields
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, TypeVar

from rltrain.config.parse import Rule, parse_value
from rltrain.config.schema import Env, NonNegative, Positive, Whole
from rltrain.control.kinds import FITTED, Kind, kind_of
from rltrain.support import search
from rltrain.support.errors import BadInput, suggest
from rltrain.support.files import user_path

# As a baseline or a policy, these name the two base controllers that rltrain tunes for a task.
PID = "pid"
LQG = "lqg"
# An episode outside these bounds usually means that two of the times are in different units.
FEWEST_STEPS = 10
MOST_STEPS = 20_000
SHORTEST_DT = 1e-30  # A controller computes in float32, which holds little less than this.
ONE_UNIT = "dt, duration, rate and delay must all be in the plant's unit of time."
# `require` gives these figures a least value, and any other figure a largest one.
MARGINS = ("gain_margin", "delay_margin", "disk_margin")
SENSOR_KEYS = ("delay", "sensor", "period")  # Only what is measured can have these.
IF_MISSING = {
    "dt": "Give the controller's sample time.",
    "duration": "Give the time of an episode, a few settling times long.",
}

Signal = TypeVar("Signal")
Pair = Annotated[list[float], Rule("[lowest, highest]", lambda r: len(r) == 2 and r[0] <= r[1])]
Range = float | Pair  # Each episode draws a value from a pair, and a number is fixed.
Times = (
    NonNegative
    | Annotated[
        list[NonNegative], Rule("[shortest, longest]", lambda r: len(r) == 2 and r[0] <= r[1])
    ]
)
Span = Annotated[list[float], Rule("[lowest, highest]", lambda r: len(r) == 2 and r[0] < r[1])]
Entry = Annotated[  # This names a place in a Gymnasium environment's observation.
    dict[str, Any],
    Rule("{at: INDEX}", lambda d: list(d) == ["at"] and type(d["at"]) is int and d["at"] >= 0),
]


@dataclass(frozen=True)
class State:
    start: Range
    unit: str = ""


@dataclass(frozen=True)
class Input:
    min: float | None = None
    max: float | None = None
    rate: Positive | None = None  # This is the largest change in a unit of time.
    delay: Times = 0.0
    safe: float | None = None
    start: float | None = None
    move_weight: NonNegative = 1.0
    price: NonNegative = 0.0
    require: dict[str, Any] = field(default_factory=dict)
    unit: str = ""
    at: Whole | None = None

    @property
    def figures(self) -> list[str]:
        """The names of its figures in a review."""
        return ["moves", *["use"] * bool(self.price), *MARGINS]


@dataclass(frozen=True)
class Output:
    setpoint: Range | Entry | None = None
    min: float | None = None
    max: float | None = None
    noise: NonNegative | None = None
    weight: NonNegative = 1.0
    measured: bool = True
    ramp: Positive | None = None  # The setpoint ramps by up to this much in a unit of time.
    period: Positive | None = None
    delay: Times = 0.0
    sensor: Span | None = None
    require: dict[str, Any] = field(default_factory=dict)
    unit: str = ""
    at: Whole | None = None

    @property
    def has_range(self) -> bool:
        return isinstance(self.setpoint, list) or (self.min is not None and self.max is not None)

    @property
    def has_fixed_setpoint(self) -> bool:
        if self.setpoint is None or isinstance(self.setpoint, dict):
            return False
        low, high = ends(self.setpoint)
        return low == high

    @property
    def has_limit(self) -> bool:
        return self.min is not None or self.max is not None

    @property
    def figures(self) -> list[str]:
        """The names of its figures in a review."""
        names = []
        if self.setpoint is not None:
            names += ["error", "offset", "overshoot", "settling_time"]
        if self.ramp and isinstance(self.setpoint, list):
            names.append("ramp_error")
        if self.has_limit:
            names.append("beyond_limit")
        if self.has_limit and self.setpoint is None:
            names.append("time_outside")
        return names


@dataclass(frozen=True)
class Disturbance:
    range: Range
    measured: bool = False
    noise: NonNegative | None = None
    sensor: Span | None = None
    unit: str = ""


@dataclass(frozen=True)
class Task:
    """What a task file says.

    The file may leave out what the plant itself knows, such as a fitted model's `dt` or the bounds
    of a Gymnasium environment's actions. The `task` of an opened `Model` has those filled in.
    """

    file: str
    plant: str
    output: str | None
    dt: Any
    duration: Any
    max_step: float | None  # The integrator takes no longer step than this.
    spread: float  # This scales the domain randomisation, which scenarios.py describes.
    states: dict[str, State]
    inputs: dict[str, Input]
    outputs: dict[str, Output]
    disturbances: dict[str, Range]
    feedforward: dict[str, Disturbance]  # These are the disturbances that are measured.
    parameters: dict[str, Range]

    @classmethod
    def of(cls, env: Env) -> "Task":
        states = _with_key("start", env.states)
        disturbances = _signals(Disturbance, _with_key("range", env.disturbances), "disturbances")
        for name, given in disturbances.items():
            if not given.measured and (given.noise or given.sensor):
                key = "noise" if given.noise else "sensor"
                raise BadInput(f"{env.id}: {without_sensor(f'disturbances.{name}', key)}")
        return cls(
            file=env.id,
            plant=str(env.plant),
            output=env.output,
            dt=env.dt,
            duration=env.duration,
            max_step=env.max_step,
            spread=1.0 if env.spread is None else env.spread,
            states=_signals(State, states, "states"),
            inputs=_signals(Input, env.inputs, "inputs"),
            outputs=_signals(Output, env.outputs, "outputs"),
            disturbances={name: given.range for name, given in disturbances.items()},
            feedforward={name: given for name, given in disturbances.items() if given.measured},
            parameters=_ranges(env.parameters, "parameters"),
        )

    @property
    def kind(self) -> Kind:
        return kind_of(self.plant, any(output.at is not None for output in self.outputs.values()))

    @property
    def folder(self) -> Path:
        """The task file's folder, in which the plant's module or file is looked for."""
        return search.located(self.file).parent

    @property
    def path(self) -> Path:
        """The path of a plant that is an FMU or a fitted model."""
        return self.folder / user_path(self.plant)

    @property
    def steps(self) -> int:
        """The number of samples in an episode."""
        return round(self.duration / self.dt)

    @property
    def measured(self) -> list[int]:
        """The indices of the outputs that the controller can read."""
        return [i for i, output in enumerate(self.outputs.values()) if output.measured]

    @property
    def tracked(self) -> list[int]:
        """The indices of the outputs that have a setpoint."""
        return [i for i, output in enumerate(self.outputs.values()) if output.setpoint is not None]

    @property
    def fed_forward(self) -> list[int]:
        """The indices of the disturbances that the controller can read."""
        return [k for k, name in enumerate(self.disturbances) if name in self.feedforward]

    @property
    def sensors(self) -> list[Any]:
        """The signals that the controller reads: the outputs, and then the disturbances."""
        outputs = [output for output in self.outputs.values() if output.measured]
        return [*outputs, *self.feedforward.values()]

    @property
    def signals(self) -> dict[str, Any]:
        """The outputs and then the inputs, which are the signals that a review has figures for."""
        return self.outputs | self.inputs

    def observation_names(self) -> list[str]:
        """Names what the controller is given: measured outputs, setpoints and disturbances."""
        names = list(self.outputs)
        setpoints = [f"{names[i]}_setpoint" for i in self.tracked]
        return [*(names[i] for i in self.measured), *setpoints, *self.feedforward]

    def check(self) -> None:
        """Refuses the task with its first fault, if it has any."""
        faults = chain(
            self._bad_plant(),
            self._missing(),
            self._misplaced(),
            self._bad_times(),
            self._bad_inputs(),
            self._bad_outputs(),
            self._bad_requirements(),
        )
        fault = next(faults, None)
        if fault:
            raise BadInput(f"{self.file}: {fault}")

    def _bad_plant(self) -> Iterator[str]:
        """Any unknown name counts as a fitted model's folder, so a mistyped one is caught first.

        A real model's folder may be gone, which does not stop the export of its controller.
        """
        if self.kind is not FITTED or self.path.is_dir():
            return
        module, _, name = self.plant.removesuffix(".py").rpartition(".")
        if (self.folder / f"{module.replace('.', '/')}.py").is_file():
            yield f"plant needs a colon after the module. Write `plant: {module}:{name}`."
        elif self.plant.endswith(".py") or any(getattr(self, k) for k in self.kind.unused_keys):
            yield (
                f"the plant {self.plant} is no module:name, FMU or folder from rltrain fit. "
                "For the function motor in equations.py, write `plant: equations:motor`."
            )

    def _missing(self) -> Iterator[str]:
        if not self.inputs:
            yield "it has no inputs. Add one, as in inputs: {power: {min: 0, max: 100}}."
        has_zone = any(output.has_limit and output.measured for output in self.outputs.values())
        if not (self.tracked or has_zone):
            yield (
                "no output has a setpoint, and no measured output has a limit. Add either, as in "
                "outputs: {level: {setpoint: [1, 2]}}."
            )
        if not self.measured:
            yield "no output is measured, so there is nothing to feed back. Measure one."
        for key in self.kind.required_keys:
            if getattr(self, key) is None:
                yield f"{key} is missing. {IF_MISSING[key]}"
        if self.kind.follows_scenarios:
            for name, given in self.inputs.items():
                if given.min is None or given.max is None:
                    yield f"inputs.{name} needs both min and max."
        else:
            for name, output in self.outputs.items():
                if output.at is None:
                    yield f"outputs.{name} needs `at`, its place in the observation."

    def _misplaced(self) -> Iterator[str]:
        follows_scenarios = self.kind.follows_scenarios
        for key in self.kind.unused_keys:
            if getattr(self, key):
                yield f"{key} has no effect on the plant {self.plant}. Remove it."
        for name in self.inputs:
            if name in self.outputs or name in self.disturbances:
                yield f"the input {name} has the name of another signal. Rename one."
        for name, output in self.outputs.items():
            if isinstance(output.setpoint, dict if follows_scenarios else list):
                yield (
                    f"outputs.{name}.setpoint may be a number, a range for a plant that rltrain "
                    "simulates, or {at: INDEX} for a Gymnasium environment."
                )
            if output.weight != 1 and output.setpoint is None:
                yield f"outputs.{name} has a weight but no setpoint. Remove the weight."
            if output.ramp and (output.setpoint is None or output.has_fixed_setpoint):
                yield f"outputs.{name} has a ramp, so its setpoint needs a range. Give it one."
            if output.period and output.has_limit:
                yield f"outputs.{name} has a period, so it can have no min or max. Remove one."
            for key in SENSOR_KEYS:
                if getattr(output, key) and not output.measured:
                    yield without_sensor(f"outputs.{name}", key)
        if follows_scenarios and any(given.at is not None for given in self.inputs.values()):
            yield "`at` is for a Gymnasium environment, whose outputs need it too."

    def _bad_times(self) -> Iterator[str]:
        if self.dt is not None and self.dt < SHORTEST_DT:
            yield f"dt is below {SHORTEST_DT:g}, too small to compute with. Use a smaller unit."
            return
        if self.dt is None or self.duration is None:
            return
        if not FEWEST_STEPS <= self.steps <= MOST_STEPS:
            yield (
                f"duration {self.duration:g} at dt {self.dt:g} is {self.steps:,.9g} samples, but "
                f"must be {FEWEST_STEPS} to {MOST_STEPS:,}. {ONE_UNIT}"
            )
        for name, given in self.signals.items():
            if ends(given.delay)[1] > self.duration / 3:
                section = "inputs" if name in self.inputs else "outputs"
                yield f"{section}.{name}.delay is over a third of the duration. {ONE_UNIT}"
        for name, given in self.inputs.items():
            if given.rate is None or given.min is None or given.max is None:
                continue
            if given.rate * self.duration < (given.max - given.min) / 10:
                yield f"at its rate, {name} cannot cross a tenth of its range in time. {ONE_UNIT}"

    def _bad_inputs(self) -> Iterator[str]:
        for name, given in self.inputs.items():
            if given.min is None or given.max is None:
                continue
            if given.min >= given.max:
                yield f"inputs.{name}.min must be below its max."
            for key, value in (("safe", given.safe), ("start", given.start)):
                if value is not None and not given.min <= value <= given.max:
                    yield f"inputs.{name}.{key} must lie from {given.min:g} to {given.max:g}."

    def _bad_outputs(self) -> Iterator[str]:
        for name, output in self.outputs.items():
            if output.min is not None and output.max is not None and output.min >= output.max:
                yield f"outputs.{name}.min must be below its max."
            if output.setpoint is None or isinstance(output.setpoint, dict):
                continue
            low, high = ends(output.setpoint)
            is_too_low = output.min is not None and low < output.min
            is_too_high = output.max is not None and high > output.max
            if is_too_low or is_too_high:
                yield f"outputs.{name}.setpoint lies beyond that output's limit. Narrow it."
            if output.sensor and not output.sensor[0] <= low <= high <= output.sensor[1]:
                yield f"outputs.{name}.setpoint lies beyond its sensor's range. Narrow it."
            if output.period and high - low > output.period:
                yield f"outputs.{name}.setpoint spans more than its period. Use one unit for both."
        for name, given in self.feedforward.items():
            low, high = ends(given.range)
            if given.sensor and not given.sensor[0] <= low <= high <= given.sensor[1]:
                yield f"disturbances.{name}.range lies beyond its sensor's range. Narrow it."

    def _bad_requirements(self) -> Iterator[str]:
        for name, given in self.signals.items():
            key = f"{'inputs' if name in self.inputs else 'outputs'}.{name}.require"
            for figure, bound in given.require.items():
                if figure not in given.figures:
                    known = ", ".join(given.figures)
                    hint = f"Its figures are {known}." if known else "Give it a setpoint or limit."
                    yield f"{key} names {figure}, which is not a figure of that signal. {hint}"
                elif type(bound) not in (int, float) or not 0 <= bound < math.inf:
                    yield f"{key}.{figure} is {bound!r}. Give a number, 0 or more."


def ends(value: Any) -> tuple[float, float]:
    """Returns the lowest and the highest value of a range. A number is both of its ends."""
    return (value[0], value[1]) if isinstance(value, list) else (value, value)


def without_sensor(signal: str, key: str) -> str:
    """Returns the message that refuses a sensor's key on a signal that is not measured."""
    return (
        f"{signal} is not measured, so it can have no {key}. Remove {key}, or set measured: true."
    )


def _with_key(key: str, section: dict[str, Any]) -> dict[str, Any]:
    """Reads a signal that is given as a bare number or range as if that were under `key`."""
    return {name: v if isinstance(v, dict) else {key: v} for name, v in section.items()}


def _signals(schema: type[Signal], section: dict[str, Any], key: str) -> dict[str, Signal]:
    return {name: _signal(schema, given, f"env.{key}.{name}") for name, given in section.items()}


def _signal(schema: Any, given: Any, key: str) -> Any:
    """Parses the keys of one signal into the dataclass `schema`."""
    known = {entry.name: entry for entry in fields(schema)}
    if not isinstance(given, dict | None):
        raise BadInput(f"{key} is {given!r}, but must hold keys. {suggest('', known)}")
    given = dict(given or {})
    if type(given.get("unit")) in (int, float):  # A ratio has the unit 1.
        given["unit"] = str(given["unit"])
    for name in given:
        if name not in known:
            hint = " A space must follow each colon." if ":" in str(name) else ""
            raise BadInput(f"Unknown key {key}.{name}. {suggest(str(name), known)}{hint}")
    for name, entry in known.items():
        if entry.default is MISSING and entry.default_factory is MISSING and name not in given:
            raise BadInput(f"{key}.{name} is missing. Give a number or a range.")
    values = {name: parse_value(known[name].type, given[name], f"{key}.{name}") for name in given}
    return schema(**values)


def _ranges(section: dict[str, Any], key: str) -> dict[str, Range]:
    return {name: parse_value(Range, given, f"env.{key}.{name}") for name, given in section.items()}

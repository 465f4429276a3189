"""A control task: the keys of `env` that a task file sets, as checked and typed signals."""

from collections.abc import Iterator
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from rltrain.config.parse import Rule, parse_value
from rltrain.config.schema import Env, NonNegative, Positive, Whole
from rltrain.support.errors import BadInput, suggest
from rltrain.support.files import user_path

Signal = TypeVar("Signal")
Pair = Annotated[list[float], Rule("[lowest, highest]", lambda r: len(r) == 2 and r[0] <= r[1])]
Range = float | Pair
Entry = Annotated[
    dict[str, Any],
    Rule("{at: INDEX}", lambda d: list(d) == ["at"] and type(d["at"]) is int and d["at"] >= 0),
]
Kind = Literal["python", "fmu", "fitted", "gymnasium"]
FEWEST_STEPS, MOST_STEPS = 10, 20_000
ONE_UNIT = "dt, duration, rate and delay must all be in the plant's unit of time."
MODEL_FILE = "model.json"  # in the folder of a fitted model
PID = "pid"  # as a baseline or a policy, the one that rltrain has tuned for a task


def ends(value: Any) -> tuple[float, float]:
    """Of a range. A number is both of its ends."""
    return (value[0], value[1]) if isinstance(value, list) else (value, value)


@dataclass(frozen=True)
class State:
    start: Range
    unit: str = ""


@dataclass(frozen=True)
class Input:
    min: float | None = None
    max: float | None = None
    rate: Positive | None = None  # for each unit of time
    delay: NonNegative = 0.0
    safe: float | None = None
    start: float | None = None
    move_weight: NonNegative = 1.0
    unit: str = ""
    at: Whole | None = None


@dataclass(frozen=True)
class Output:
    setpoint: Range | Entry | None = None
    min: float | None = None
    max: float | None = None
    noise: NonNegative | None = None
    weight: NonNegative = 1.0
    measured: bool = True
    unit: str = ""
    at: Whole | None = None


@dataclass(frozen=True)
class Task:
    """A fitted model or a Gymnasium environment fills in what is None, once it is opened."""

    file: str
    plant: str
    output: str | None
    dt: Any
    duration: Any
    spread: float
    states: dict[str, State]
    inputs: dict[str, Input]
    outputs: dict[str, Output]
    disturbances: dict[str, Range]
    parameters: dict[str, Range]

    @classmethod
    def of(cls, env: Env) -> "Task":
        starts = {n: s if isinstance(s, dict) else {"start": s} for n, s in env.states.items()}
        return cls(
            *(env.id, str(env.plant), env.output, env.dt, env.duration),
            1.0 if env.spread is None else env.spread,
            _signals(State, starts, "states"),
            _signals(Input, env.inputs, "inputs"),
            _signals(Output, env.outputs, "outputs"),
            _ranges(env.disturbances, "disturbances"),
            _ranges(env.parameters, "parameters"),
        )

    @property
    def kind(self) -> Kind:
        return kind_of(self.plant, any(o.at is not None for o in self.outputs.values()))

    @property
    def reservation(self) -> str:
        """The sentence, with a space before it, that a verdict must add for this plant, or ""."""
        if self.kind == "fitted":
            return " This was reached on a model that is fitted to a log, not on the plant itself."
        return ""

    @property
    def folder(self) -> Path:
        """The plant's module or file is looked for here."""
        return user_path(self.file).parent

    @property
    def path(self) -> Path:
        """Of an FMU or a fitted model."""
        return self.folder / user_path(self.plant)

    @property
    def steps(self) -> int:
        return round(self.duration / self.dt)

    @property
    def measured(self) -> list[int]:
        """Places among the outputs, as the next one gives too."""
        return [i for i, output in enumerate(self.outputs.values()) if output.measured]

    @property
    def tracked(self) -> list[int]:
        return [i for i, output in enumerate(self.outputs.values()) if output.setpoint is not None]

    def observation_names(self) -> list[str]:
        names = list(self.outputs)
        return [names[i] for i in self.measured] + [f"{names[i]}_setpoint" for i in self.tracked]

    def check(self) -> None:
        for fault in (*self._missing(), *self._misplaced()):
            raise BadInput(f"{self.file}: {fault}")
        for fault in (*self._bad_times(), *self._bad_inputs(), *self._bad_outputs()):
            raise BadInput(f"{self.file}: {fault}")

    def _missing(self) -> Iterator[str]:
        if not self.inputs:
            yield "it has no inputs. Add one, as in inputs: {power: {min: 0, max: 100}}."
        if not self.tracked:
            yield "no output has a setpoint. Add one, as in outputs: {level: {setpoint: [1, 2]}}."
        if not self.measured:
            yield "no output is measured, so there is nothing to feed back. Measure one."
        if self.kind == "gymnasium":
            for name in (name for name, output in self.outputs.items() if output.at is None):
                yield f"outputs.{name} needs `at`, its place in the observation."
            return
        if self.dt is None and self.kind != "fitted":
            yield "dt is missing. Give the controller's sample time."
        if self.duration is None:
            yield "duration is missing. Give the time of an episode, a few settling times long."
        for name in (name for name, i in self.inputs.items() if None in (i.min, i.max)):
            yield f"inputs.{name} needs both min and max."

    def _misplaced(self) -> Iterator[str]:
        unused = {
            "python": (),
            "fmu": ("output",),
            "fitted": ("output", "states", "parameters"),
            "gymnasium": ("output", "states", "parameters", "disturbances"),
        }[self.kind]
        for key in (key for key in unused if getattr(self, key)):
            yield f"{key} means nothing to the plant {self.plant}. Remove it."
        for name in self.inputs.keys() & {*self.outputs, *self.disturbances}:
            yield f"the input {name} has the name of another signal. Rename one."
        for name, output in self.outputs.items():
            if isinstance(output.setpoint, list if self.kind == "gymnasium" else dict):
                yield (
                    f"outputs.{name}.setpoint may be a number, a range for a plant that rltrain "
                    "simulates, or {at: INDEX} for a Gymnasium environment."
                )
            if output.weight != 1 and output.setpoint is None:
                yield f"outputs.{name} has a weight but no setpoint. Remove the weight."
        if self.kind != "gymnasium" and any(i.at is not None for i in self.inputs.values()):
            yield "`at` is for a Gymnasium environment, whose outputs need it too."

    def _bad_times(self) -> Iterator[str]:
        if self.dt is None or self.duration is None:
            return
        if not FEWEST_STEPS <= self.steps <= MOST_STEPS:
            yield (
                f"duration {self.duration:g} at dt {self.dt:g} is {self.steps:,} samples, but must "
                f"be {FEWEST_STEPS} to {MOST_STEPS:,}. {ONE_UNIT}"
            )
        for name, i in self.inputs.items():
            if i.delay > self.duration / 3:
                yield f"inputs.{name}.delay is over a third of the duration. {ONE_UNIT}"
            width = 0 if i.min is None or i.max is None else i.max - i.min
            if i.rate and i.rate * self.duration < width / 10:
                yield f"at its rate, {name} cannot cross a tenth of its range in time. {ONE_UNIT}"

    def _bad_inputs(self) -> Iterator[str]:
        for name, i in self.inputs.items():
            if i.min is None or i.max is None:
                continue
            if i.min >= i.max:
                yield f"inputs.{name}.min must be below its max."
            for key, value in (("safe", i.safe), ("start", i.start)):
                if value is not None and not i.min <= value <= i.max:
                    yield f"inputs.{name}.{key} must lie from {i.min:g} to {i.max:g}."

    def _bad_outputs(self) -> Iterator[str]:
        for name, o in self.outputs.items():
            if o.min is not None and o.max is not None and o.min >= o.max:
                yield f"outputs.{name}.min must be below its max."
            if o.setpoint is None or isinstance(o.setpoint, dict):
                continue
            low, high = ends(o.setpoint)
            if (o.min is not None and low < o.min) or (o.max is not None and high > o.max):
                yield f"outputs.{name}.setpoint lies beyond that output's limit. Narrow it."


def kind_of(plant: str, names_entries: bool) -> Kind:
    """Known without importing the user's code."""
    if names_entries:
        return "gymnasium"
    if plant.lower().endswith(".fmu"):
        return "fmu"
    return "python" if ":" in plant else "fitted"


def _signals(schema: type[Signal], section: dict[str, Any], key: str) -> dict[str, Signal]:
    return {name: _signal(schema, given, f"env.{key}.{name}") for name, given in section.items()}


def _signal(schema: Any, given: Any, key: str) -> Any:
    known = {field.name: field for field in fields(schema)}
    if not isinstance(given, dict | None):
        raise BadInput(f"{key} is {given!r}, but must hold keys. {suggest('', known)}")
    given = given or {}
    for name in (name for name in given if name not in known):
        hint = " A space must follow each colon." if ":" in str(name) else ""
        raise BadInput(f"Unknown key {key}.{name}. {suggest(str(name), known)}{hint}")
    for name in (n for n, field in known.items() if field.default is MISSING and n not in given):
        raise BadInput(f"{key}.{name} is missing. Give a number or a range.")
    return schema(**{n: parse_value(known[n].type, v, f"{key}.{n}") for n, v in given.items()})


def _ranges(section: dict[str, Any], key: str) -> dict[str, Range]:
    return {name: parse_value(Range, v, f"env.{key}.{name}") for name, v in section.items()}

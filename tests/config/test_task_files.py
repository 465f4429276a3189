"""A task file, and each change to a task, is read as it was meant or refused by its cause."""

from dataclasses import asdict
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rltrain.config import yaml_files
from rltrain.config.checks import validate
from rltrain.config.compose import Composer
from rltrain.config.interpolation import resolve
from rltrain.config.overrides import run_settings
from rltrain.control.task import Task
from rltrain.support.errors import BadInput

FUZZ = settings(
    max_examples=30,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
MOTOR = """\
plant: equations:motor
dt: 0.02
duration: 3
states:
  angle: {start: 0}
  speed: {start: 0}
inputs:
  volts: {min: -12, max: 12, delay: 0.04, rate: 100, safe: 0, unit: V}
outputs:
  angle:
    setpoint: [-90, 90]
    unit: deg
disturbances:
  load: [-0.15, 0.15]
parameters:
  inertia: 0.02
"""
STATES = "  angle: {start: 0}\n  speed: {start: 0}\n"


def composed(*arguments, text=MOTOR):
    Path("task.yaml").write_text(text)
    return validate(resolve(Composer().compose(["env=task.yaml", *arguments])))


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """The settings of a run that was trained on the motor."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("motor"))
        return asdict(composed())


def read(stored, text):
    """Reads a task as `rltrain eval RUN env=task.yaml` does, which is quicker than composing."""
    Path("task.yaml").write_text(text)
    return Task.of(run_settings(stored, ["env=task.yaml"]).env)


@pytest.mark.parametrize("name", ["on", "no", "Off", "null", "101", "2026-01-31"])
def test_a_signal_may_have_any_name(name):
    env = composed(text=MOTOR.replace("volts", name).replace("inertia", name)).env
    assert list(env.inputs) == [name] and env.parameters == {name: 0.02}
    assert yaml_files.parse(yaml_files.render(asdict(env))) == asdict(env)


@pytest.mark.parametrize("unit", ["%", "%/s", "% RH", "1", "1/min", "°C"])
def test_a_unit_needs_no_quotes(stored, unit):
    task = read(stored, MOTOR.replace("unit: V", f"unit: {unit}").replace("deg", unit))
    assert task.inputs["volts"].unit == unit and task.outputs["angle"].unit == unit


@pytest.mark.parametrize(
    ("old", "new", "says"),
    [
        ("dt: 0.02", "dt: 1e-320", "dt is below 1e-30"),
        ("duration: 3", "duration: 1e30", "5e+31 samples"),
        ("equations:motor", "equations.motor", "Write `plant: equations:motor`"),
        ("equations:motor", "equations.py", "no module:name"),
        ("equations:motor", "motor", "no module:name"),
        ("delay: 0.04", "delay: 0,04", "line 8: 0,04 is text to YAML, because of its comma"),
        ("unit: V", "start: 1,5", "line 8: 1,5 is text"),
        ("dt: 0.02", "dt: 0,02", "line 2: 0,02 is text"),
        ("max: 12", "max: 0_12", "octal"),
        ("max: 12", "max: 1e39", "The largest is 3e+38"),
        ("unit: V", "unit: no", "unless they are in quotes"),
        (STATES, "  - angle\n  - speed\n", "states is a list"),
        (STATES, "  - angle: 0\n  - speed: 0\n", "states is a list"),
        ("speed", "angle", "line 6: found duplicate key angle"),
    ],
)
def test_a_mistake_is_named(stored, old, new, says):
    Path("equations.py").touch()
    with pytest.raises(BadInput) as refusal:
        read(stored, MOTOR.replace(old, new))
    assert says in str(refusal.value)


def test_empty_braces_empty_a_section_and_other_braces_add_to_it(stored):
    changes = ["env.parameters={}", "env.disturbances={wind: 1}"]
    for env in (composed(*changes).env, run_settings(stored, changes).env):
        assert env.parameters == {} and env.disturbances == {"load": [-0.15, 0.15], "wind": 1}


def test_no_break_spaces_are_spaces(stored):
    assert read(stored, MOTOR.replace(" ", "\xa0")) == read(stored, MOTOR)


@pytest.mark.parametrize(
    "argument", ["eval.max_steps=5", "env.success=any", "env.states=[a,b]", "env.disturbances={}"]
)
def test_training_refuses_a_setting_without_effect(argument):
    with pytest.raises(BadInput, match=argument.partition("=")[0]):
        composed(argument)


@pytest.mark.parametrize(
    ("argument", "says"),
    [
        ("eval.max_steps=5", "no effect"),
        ("env.success=any", "no effect"),
        ("env.disturbances={}", "set it to a number"),
        ("env.inputs.volts.rate=200", "built into the controller"),
        ("env.inputs.volts={rate: null}", "built into the controller"),
        ("~env.inputs.volts.rate", "built into the controller"),
        ("env.inputs.volts.safe=1", "built into the controller"),
        ("~env.disturbances.lode", "Did you mean load?"),
    ],
)
def test_a_command_refuses_a_change_without_effect(stored, argument, says):
    with pytest.raises(BadInput, match=says):
        run_settings(stored, [argument])


def test_a_slower_actuator_may_be_tried(stored):
    assert run_settings(stored, ["env.inputs.volts.rate=50"]).env.inputs["volts"]["rate"] == 50


def test_a_run_that_was_stored_with_a_setting_without_effect_goes_on(stored):
    old = stored | {"eval": stored["eval"] | {"max_steps": 7}}
    assert run_settings(old, ["steps=900"]).steps == 900


@FUZZ
@given(st.from_regex(r"[-+]?[0-9_]{0,4}[.,:]?[0-9]{0,3}([eE][-+]?[0-9])?", fullmatch=True))
def test_a_number_is_what_python_reads_or_is_refused(stored, typed):
    for place in (f"speed: {{start: {typed}}}", f"speed: {typed}"):
        if typed.endswith(","):  # That comma only ends the entry.
            continue
        try:
            task = read(stored, MOTOR.replace("speed: {start: 0}", place))
        except BadInput:
            continue
        assert task.states["speed"].start == float(typed.replace("_", ""))


@FUZZ
@given(st.floats(-1e30, 1e30), st.sampled_from(["{!r}", "{:.17e}", "{:+.17E}", "{:.17g}"]))
def test_a_number_as_programs_write_it_is_read_exactly(stored, value, form):
    task = read(stored, MOTOR.replace("inertia: 0.02", f"inertia: {form.format(value)}"))
    assert task.parameters == {"inertia": value}


PIECES = [
    *"{}[],:-#%&*!|>'\"?@`~=.0e \n\t",
    "${",
    "!!int ",
    "!!bool ",
    "!!set ",
    "<<: ",
    ": ",
    "on",
]
EDITS = st.tuples(st.integers(0, len(MOTOR)), st.integers(0, 6), st.sampled_from(["", *PIECES]))


@FUZZ
@given(st.lists(EDITS, min_size=1, max_size=3))
def test_a_mangled_file_is_refused_or_gives_a_task_that_can_be_stored(stored, edits):
    text = MOTOR
    for start, length, piece in edits:
        text = text[:start] + piece + text[start + length :]
    Path("task.yaml").write_text(text)
    try:
        env = asdict(run_settings(stored, ["env=task.yaml"]).env)
    except BadInput as refusal:
        assert len(str(refusal)) < 600
        return
    assert yaml_files.parse(yaml_files.render(env)) == env

"""What a python-control or SciPy system or an FMU declares is read."""

import os
import runpy
import shutil
from contextlib import closing
from pathlib import Path

import control
import fmpy
import numpy as np
import pytest
import referees
import two_mass_fmu
from helpers import ROOT
from referees import played, task_of
from scipy import signal
from task_plants import bench, write

from rltrain.control import scenarios
from rltrain.control.models.fmu import Fmu
from rltrain.control.models.fmu_description import describe
from rltrain.control.models.linear import model_of
from rltrain.support.errors import BadInput

S = control.tf("s")
TANK = ([[-0.1, 0], [0, -0.02]], [[1], [0]], np.eye(2), 0)
NAMES = {"states": ["level", "temp"], "inputs": ["u"], "outputs": ["level", "temp"]}
SWAPPED = {"temp": 60, "level": 1}
TANK_OUTPUTS = {"temp": {}, "level": {"setpoint": [0.5, 2]}}
DISCRETE = control.tf([2, -0.4], [1, -0.8], 1)
LAG_AT_10 = 1 - 0.9**10  # The FMU's x after a unit step, in ten steps of 1.


def delayed(delay):
    return {"u": {"min": -2, "max": 2, "delay": delay}}


def tank(t, x, u, params):
    return [u[0] - 0.1 * x[0], -0.02 * x[1]]


@pytest.mark.parametrize("seed", range(36))
def test_a_random_linear_system_moves_as_python_control_has_it(seed):
    error, kind = referees.linear_error(seed)
    assert error < (1e-3 if "nlsys" in kind else 1e-8), kind


@pytest.mark.parametrize(
    ("system", "states"),
    [
        (control.ss(*TANK, **NAMES), SWAPPED),
        (control.nlsys(tank, None, **NAMES), SWAPPED),
        (control.ss(*TANK, states=NAMES["states"]), SWAPPED),
        (control.nlsys(tank, None, states=2), {"level": 1, "temp": 60}),
        (signal.StateSpace(*TANK[:3], [[0], [0]]), {"level": 1, "temp": 60}),
    ],
)
def test_states_and_the_outputs_that_show_them_go_by_name(system, states):
    found = played(model_of(system, task_of(states=states, outputs=TANK_OUTPUTS)), [0] * 10)
    assert found[[0, 10]].ravel() == pytest.approx([60, 1, 60 / np.e**0.2, 1 / np.e], rel=1e-4)


HALL_LAGS = np.array([120, 60, 900, 3600, 2e5])


@pytest.mark.parametrize(
    "hall",
    [
        2e-4 * (5e4 * S + 1) / np.prod([lag * S + 1 for lag in HALL_LAGS]),
        signal.ZerosPolesGain([-1 / 5e4], -1 / HALL_LAGS, 2e-4 * 5e4 / HALL_LAGS.prod()),
    ],
)
def test_a_slow_transfer_function_in_si_units_keeps_its_zero(hall):
    task = task_of(dt=120, inputs={"u": {"min": -1e5, "max": 1e5}})
    assert played(model_of(hall, task), [1e5] * 90)[-1] == pytest.approx(5.12, abs=0.005)


@pytest.mark.parametrize("period", [0, 1])
def test_feedback_holds_an_unstable_pole_that_a_transfer_matrixs_entries_share(period):
    pole = np.exp(0.5) if period else 0.5
    first, second = np.poly([pole, -0.3]), np.poly([pole, -0.7])
    system = control.tf([[[1, 0.3], [3]], [[2], [1, 1]]], [[first, second]] * 2, period)
    keys = {"outputs": {"y": {"setpoint": 0}, "z": {}}, "disturbances": {"d": 0}}
    assert np.sum(np.isclose(np.linalg.eigvals(model_of(system, task_of(**keys)).a), pole)) == 2
    task = task_of(disturbances={"d": 1})
    model = model_of(system[0, :], task)
    gain = pole if period else 0.5 * np.exp(0.5) / (np.exp(0.5) - 1)
    y = model.begin(scenarios.steady(task, 1, 1).draws, np.zeros((1, 2)))
    for time in range(200):
        y = model.step(time, [1], np.array([[[-gain * y.item(), 1]]]))
    direct, load = (system[0, j](period).real for j in range(2))
    assert y.item() == pytest.approx(load / (1 + gain * direct))


@pytest.mark.parametrize("delay", [1, 3])
def test_a_discrete_systems_feedthrough_is_not_late(delay):
    pulse = np.eye(10)[0]
    expected = control.forced_response(DISCRETE, None, np.eye(11)[delay]).outputs
    found = played(model_of(DISCRETE, task_of(inputs=delayed(delay))), pulse)
    assert found[delay, 0] == 2
    assert found[:, 0] == pytest.approx(expected)


def test_a_disturbance_may_feed_through_and_rounding_is_no_feedthrough():
    system = control.tf([[[1e-17, 0.2], [2, -0.4]]], [[[1, -0.8]] * 2], 1)
    found = played(model_of(system, task_of(disturbances={"d": 1})), [0] * 10)
    assert found[:, 0] == pytest.approx(control.step_response(DISCRETE, 10).outputs)


@pytest.mark.parametrize(
    ("system", "keys", "message"),
    [
        (1 / (S + 1), {"states": {"y": 1}}, "transfer function, which has no states"),
        (signal.lti([], [-1], 1), {"states": {"y": 1}}, "transfer function, which has no states"),
        (control.ss(-1, [[1, 1]], 1, 0, inputs=["u", "v"]), {}, "input v, which the file omits"),
        (control.nlsys(tank, inputs=["u", "v"]), {"states": SWAPPED}, "v, which the file omits"),
        (control.ss(*TANK, **NAMES), {"states": {"Temp": 1, "level": 1}}, "Did you mean temp"),
        (
            control.ss(*TANK, states=NAMES["states"]),
            {"outputs": {"y": {}, "level": {}}},
            "gives the state level as its output 1",
        ),
        (DISCRETE, {}, r"algebraic loop. Set inputs.u.delay to 1 or more"),
        (
            control.nlsys(lambda t, x, u, p: u, lambda t, x, u, p: x * u, dt=1),
            {"states": {"x": 0}},
            "algebraic loop",
        ),
        (DISCRETE, {"dt": 1.5}, "moves in steps of 1"),
        (S + 1, {}, "more zeros than poles"),
        (signal.ZerosPolesGain([], [-1 + 1j], 1), {}, "complex or not finite"),
        (control.frd([1, 2], [1, 2]), {}, "is a FrequencyResponseData, which has no equations"),
        (control.step_response(1 / (S + 1)), {}, "is a TimeResponseData"),
        (control.nlsys(None, lambda t, x, u, p: u), {}, "has no states"),
    ],
)
def test_a_system_that_does_not_suit_its_task_is_refused(system, keys, message):
    with pytest.raises(BadInput, match=message):
        model_of(system, task_of(**keys))


def test_an_object_that_is_no_system_is_named_as_what_it_is():
    with pytest.raises(BadInput, match=r"task_plants:LAG is a dict\. Name a function"):
        bench(write(plant="task_plants:LAG"))


DESCRIPTION = """<fmiModelDescription fmiVersion="{version}.0" modelName="lag" guid="1"
instantiationToken="1"><CoSimulation modelIdentifier="lag" {interface}/>
<TypeDefinitions>{types}</TypeDefinitions><DefaultExperiment stepSize="1" {experiment}/>
<ModelVariables>{variables}</ModelVariables><ModelStructure/></fmiModelDescription>"""
ANY_STEP = 'canHandleVariableCommunicationStepSize="true"'
FIXED = 'causality="parameter" variability="fixed"'
TYPES = {
    2: '<SimpleType name="Warmth"><Real unit="K" min="200"/></SimpleType>',
    3: '<Float64Type name="Warmth" unit="K" min="200"/>',
}
VARIABLE = {
    2: '<ScalarVariable name="{0}" valueReference="{1}" {2}><{4} {3}/></ScalarVariable>',
    3: '<{4} name="{0}" valueReference="{1}" {2} {3}/>',
}
VARIABLES = [  # Each has its name, its reference in lag_fmu.c, its role and its values.
    ("u", 0, 'causality="input"', 'start="0" min="-40" max="40" unit="N.m/s2"'),
    ("y", 1, 'causality="output" initial="exact"', 'start="0"'),
    ("guess", 1, 'initial="approx"', 'start="0"'),
    ("warmth", 1, 'initial="exact"', 'start="293" declaredType="Warmth"'),
    ("fixed_step", 2, FIXED, 'start="0"'),
    ("tolerance", 3, "", ""),
    ("switched", 4, "", ""),
    ("noise", 5, FIXED, 'start="0"'),
    ("process", 6, "", ""),
]
SWITCH = {
    2: ("switch", 4, 'causality="input" variability="discrete"', 'start="false"', "Boolean"),
    3: ("cells", 7, 'causality="structuralParameter"', 'start="1" max="5"', "UInt8"),
}
ARRAY = '<Float64 name="cell" valueReference="8"><Dimension valueReference="7"/></Float64>'


def lag(version=2, interface=ANY_STEP, experiment="", flags=(), **keys):
    """Writes lag_fmu.c as an FMU, and returns a task for it."""
    if not shutil.which("c++" if flags else "cc"):
        pytest.skip("needs a compiler")
    rows = [(*row, "Real" if version == 2 else "Float64") for row in VARIABLES]
    variables = "".join(VARIABLE[version].format(*row) for row in [*rows, SWITCH[version]])
    text = DESCRIPTION.format(
        version=version,
        interface=interface,
        types=TYPES[version],
        experiment=experiment,
        variables=variables + (ARRAY if version == 3 else ""),
    )
    library = two_mass_fmu.compiled("lag_fmu.c", version, *flags)
    two_mass_fmu.pack(Path("lag.fmu"), text, library, version)
    return task_of("lag.fmu", **keys)


@pytest.mark.parametrize(
    ("dt", "delay", "expected"),
    [(1, 0.5, 1 - 0.95 * 0.9**9), (5, 0, LAG_AT_10), (5, 2, 1 - 0.9**8)],
)
def test_an_fmu_with_a_fixed_step_takes_only_that_step(dt, delay, expected):
    task = lag(interface="", dt=dt, inputs=delayed(delay), parameters={"fixed_step": 1})
    assert played(Fmu(task), [1] * (10 // dt))[-1, 0] == pytest.approx(expected)


@pytest.mark.parametrize(("version", "parameters"), [(2, {}), (3, {"cells": 3})])
def test_an_fmu_gets_its_start_time_tolerance_and_structure_anew_in_each_episode(
    version, parameters
):
    outputs = {"y": {"setpoint": [0, 30]}, "tolerance": {}, "switched": {}}
    experiment = 'startTime="15552000" tolerance="1e-7"'
    task = lag(version, experiment=experiment, outputs=outputs, parameters=parameters)
    found = played(Fmu(task), [1] * 60)
    assert found[0, 0] == 0  # The FMU's reset would have kept the trial's state.
    assert found[-1] == pytest.approx([26 * (1 - 0.9**60), 1e-7, parameters.get("cells", 0)])


def test_a_boolean_input_is_on_from_a_half():
    task = lag(inputs={"switch": {"min": 0, "max": 1}}, outputs={"switched": {"setpoint": 1}})
    assert played(Fmu(task), [0.01, 0.99, 0.49, 0.5])[1:, 0].tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("declared", ['canBeInstantiatedOnlyOncePerProcess="true"', ""])
def test_the_instances_of_an_fmu_with_globals_are_independent(declared):
    task = lag(interface=declared, flags=("-xc++",))
    drives = np.array([[[1.0], [-2.0], [0.0]]])
    with closing(Fmu(task)) as fmu:
        fmu.begin(scenarios.steady(task, 3, 1).draws, drives[0])
        found = [fmu.step(time, [1], drives) for time in range(10)]
    assert found[-1] == pytest.approx(LAG_AT_10 * drives[0])


def test_an_fmu_that_does_not_repeat_is_refused_as_that():
    task = lag(flags=("-xc++",), parameters={"noise": 1}, outputs={"process": {}})
    with pytest.raises(BadInput, match="other outputs for the same starts and inputs"):
        Fmu(task)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"states": {"guess": [10, 20]}}, "start of guess only as a guess"),
        ({"states": {"warmth": {"start": 220, "unit": "degC"}}}, "in K, but states.warmth is in"),
        ({"outputs": {"warmth": {"unit": "°C"}}}, "in K, but outputs.warmth is in °C"),
        ({"states": {"warmth": 20}}, "warmth from 200 to inf K, but the file gives it 20"),
        ({"outputs": {"warmth": {"setpoint": [20, 300]}}}, "but the file gives it 20"),
        ({"inputs": {"u": {"min": 0, "max": 50}}}, "u from -40 to 40"),
        ({"states": {"y": 0, "warmth": 300}}, "sets twice, as y and as warmth"),
        ({"interface": "", "dt": 2.5}, "moves in steps of 1, so dt must be a multiple"),
    ],
)
def test_a_task_that_does_not_suit_its_fmu_is_refused(version, keys, message):
    with pytest.raises(BadInput, match=message):
        Fmu(lag(version, **keys))


@pytest.mark.parametrize(
    ("cells", "message"),
    [(2, r"in the shape \[2\]"), ([3, 4], "Give that one number"), (3.5, "whole"), (6, "0 to 5")],
)
def test_a_structural_parameter_sizes_arrays(cells, message):
    assert describe(lag(3, parameters={"cells": 4}, outputs={"cell[3]": {}})).outputs[0].size == 4
    with pytest.raises(BadInput, match=message):
        describe(lag(3, parameters={"cells": cells}, outputs={"cell[3]": {}}))


@pytest.mark.parametrize("unit", ["N m/s²", "Nm/s^2", "N·m/s2"])
def test_a_unit_may_be_spelt_in_another_way(unit):
    task = lag(inputs={"u": {"min": 0, "max": 1, "unit": unit}})
    assert describe(task).drives[0].unit == "N.m/s2"


def test_an_fmu_needs_the_binary_of_this_processor(monkeypatch):
    monkeypatch.setattr(fmpy, "platform_tuple", "aarch64-linux")
    task = lag(3)
    assert describe(task).library.startswith("binaries/aarch64-linux/lag")
    monkeypatch.setattr(fmpy, "platform_tuple", "x86_64-linux")
    with pytest.raises(BadInput, match="has no binary for x86_64-linux"):
        describe(task)


@pytest.mark.parametrize("name", ["BouncingBall", "Feedthrough", "StateSpace"])
def test_a_reference_fmu_moves_as_fmpy_has_it(name):
    folder = os.environ.get("REFERENCE_FMUS")
    if not folder:
        pytest.skip("needs REFERENCE_FMUS, a folder of Modelica's Reference FMUs for FMI 3")
    assert referees.fmu_error(Path(folder, f"{name}.fmu"), seed=0) < 1e-6


def test_the_script_runs_at_a_tiny_size(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["declarations-check", "--systems=3"])
    assert runpy.run_path(str(ROOT / "scripts/declarations-check"))["main"]() == 0
    assert "0 cases are off" in capsys.readouterr().out

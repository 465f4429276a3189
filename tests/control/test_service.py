"""Feedforward, ramps, periods, zones and the guard, in Python, in C and in ONNX."""

import ctypes
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from shortcuts import keeping_the_network
from task_plants import bench, write

import rltrain
from rltrain.control import scenarios
from rltrain.control.service import ACTION, PHASE, STATUS, TAKING_OVER

pytestmark = pytest.mark.usefixtures("quick_tuning")
BASES = ["pid", "lqg"]
# The observation is the heading, the room, their setpoints, and the current.
BOAT = {
    "plant": "task_plants:boat",
    "output": "task_plants:compass",
    "dt": 1,
    "duration": 40,
    "states": {"heading": {"start": [0, 360]}, "turn": 0, "room": 20},
    "inputs": {
        "rudder": {"min": -60, "max": 60, "safe": 0, "rate": 60, "delay": [0, 0.5]},
        "heat": {"min": 0, "max": 50, "start": 20},
    },
    "outputs": {
        "heading": {"setpoint": [0, 360], "period": 360, "ramp": 5, "noise": 0.2},
        "room": {"setpoint": [18, 22], "ramp": 0.2, "delay": 1, "sensor": [-10, 60]},
    },
    "disturbances": {"current": {"range": [-10, 10], "measured": True, "noise": 0.01}},
}
ZONE = {
    "duration": 30,
    "states": {"temp": {"start": [42, 48]}},
    "inputs": {"power": {"min": 0, "max": 100, "start": 40, "price": 1}},
    "outputs": {"temp": {"min": 40, "max": 50, "noise": 0.02}},
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, quick_tuning):
    """Returns a folder with each task's file and run. The networks have had a few updates."""
    folder = tmp_path_factory.mktemp("service")
    brief = ["steps=4", "hparams.batch_size=8", "eval.episodes=0"]
    with keeping_the_network:
        for name, task in (("boat", BOAT), ("zone", ZONE)):
            backend = "native" if name == "boat" else "torch"
            file = write(folder / f"{name}.yaml", **task)
            summary = rltrain.train([file, *brief, f"backend={backend}", f"out={folder}/{name}"])
            assert summary["backend"] == backend
    return folder


@pytest.fixture(scope="module")
def boat(runs):
    with bench(f"env={runs}/boat.yaml") as loop:
        yield loop


def opened(run, which):
    policy = rltrain.load_policy(run)
    return policy.built_in(which) if which in BASES else policy


@pytest.mark.parametrize("which", [*BASES, "latest"])
def test_an_angle_takes_the_short_way_round(runs, boat, which):
    scenario = scenarios.steady(boat.task, 2, 80)
    scenario.draws.starts[:, 0] = [350, 10]
    scenario.setpoints[:40, :, 0] = [350, 10]
    scenario.setpoints[40:, :, 0] = [10, 350]
    boat.run(opened(runs / "boat", which), scenario)
    headings = np.array([x[:, 0] for _, x, _ in boat.model.past])
    assert headings[-1] == pytest.approx([370, -10], abs=2)
    assert np.ptp(headings[39:], axis=0).max() < 30


def test_a_ramp_is_followed_without_a_lag_also_across_north(runs, boat):
    scenario = scenarios.steady(boat.task, 1, 100)
    rise = np.arange(101)[:, None, None] * [4, 0.03]
    scenario.setpoints[:] = (np.array([180, 18.5]) + rise) % 360
    run = boat.run(opened(runs / "boat", "lqg"), scenario)
    errors = run.cost.deviations(run.outputs, run.setpoints)[40:, 0]
    assert (np.abs(errors) < [0.4, 0.003]).all()  # A lag of one sample would be ten times that.


def test_some_episodes_ramp_and_draw_their_dead_times(boat):
    scenario = scenarios.drawn(boat.model, range(100))
    steepest = np.abs(np.diff(scenario.setpoints[..., 0], axis=0)).max(axis=0)
    assert 35 < (steepest <= 5).sum() < 65 and np.abs(scenario.slopes[..., 0]).max() <= 5
    assert np.ptp(scenario.delay[..., 0]) == pytest.approx(0.5, abs=0.05)


def test_a_sensor_is_late_by_its_dead_time_and_a_disturbance_is_read_at_once(boat):
    simulation = boat.simulation
    scenario = scenarios.steady(boat.task, 1, 3)
    scenario.disturbances[2:] = 7
    simulation.begin(scenario)
    obs = [simulation.step(np.array([[0, 50.0]]))[0] for _ in range(2)]
    assert [row[1] for row in obs] == pytest.approx(simulation.outputs[:2, 0, 1])
    assert [row[4] for row in obs] == [0, 7]


@pytest.mark.parametrize("which", BASES)
def test_a_measured_disturbance_is_met_before_it_shows_in_the_output(runs, which):
    policy = opened(runs / "boat", which)
    policy.reset(action=[0, 20])
    rudder = [policy([180, 20, 180, 20, current])[0] for current in (0, 0, 10)]
    assert abs(rudder[1]) < 0.1 and rudder[2] < -2


@pytest.mark.parametrize("which", [*BASES, "latest"])
def test_a_setpoint_beyond_its_range_is_followed_by_the_base(runs, boat, which):
    scenario = scenarios.steady(boat.task, 2, 200)
    scenario.setpoints[:, :, 1] = [35, -5]
    policy = opened(runs / "boat", which)
    run = boat.run(policy, scenario)
    assert policy.status.tolist() == [3, 3]
    assert run.outputs[-1, 0, 1] == pytest.approx(35, abs=0.01)
    assert run.commands[-1, 1, 1] == -1  # The heater is off.
    commands = run.commands
    assert (commands == boat.run(policy.built_in(policy.law.base_name), scenario).commands).all()


@pytest.mark.parametrize(
    ("name", "good", "entry", "value", "status"),
    [
        ("boat", [180, 20, 180, 20, 0], 1, 61, 1),  # This is beyond its `sensor`.
        ("boat", [180, 20, 180, 20, 0], 0, 7380, 0),  # A compass may count its turns.
        ("boat", [180, 20, 180, 20, 0], 0, -9999, 1),
        ("boat", [180, 20, 180, 20, 0], 3, -9999, 1),
        ("boat", [180, 20, 180, 20, 0], 4, 1000, 1),
        ("zone", [45], 0, 0, 3),  # A cold start is far from training, but is no fault.
    ],
)
def test_the_guard_tells_a_fault_from_a_far_value(runs, name, good, entry, value, status):
    policy = rltrain.load_policy(runs / name)
    policy(good)
    policy([value if i == entry else x for i, x in enumerate(good)])
    assert policy.status == status


def test_a_reading_that_leaves_its_generous_range_by_small_steps_is_believed(runs):
    policy = rltrain.load_policy(runs / "zone")
    statuses = {(policy([temp]), policy.status)[1] for temp in range(45, 900, 5)}
    assert policy.law.guard.highest[0] == 550 and statuses == {0, 3}


def test_a_zone_is_held_near_its_cheaper_limit(runs, cli):
    result = cli("eval", runs / "zone", "episodes=2", "baseline=lqg")
    figures = dict(re.findall(r"(temp: time outside|power: use)\D+([\d.]+)", result.out))
    assert result.code == 0 and "overshoot" not in result.out
    assert 100 / 3 < float(figures["power: use"]) < 39  # It takes 33.3 for 40 °C, and 50 for 50.
    assert float(figures["temp: time outside"]) < 1


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize(
    ("name", "which", "has_onnx"),
    [
        ("boat", "latest", True),
        ("boat", "pid", False),
        ("boat", "lqg", False),
        ("zone", "latest", False),
        ("zone", "pid", True),
        ("zone", "lqg", False),
    ],
)
def test_c_and_onnx_act_as_python_does_in_service(cli, runs, name, which, has_onnx):
    for file in ["law.c", *["law.onnx"] * has_onnx]:
        options = (f"policy={which}", f"to={file}", "allow_failing=true")
        assert cli("export", runs / name, *options).code == 0
    strict = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]
    subprocess.run(["cc", *strict, "law.c", "-o", "law.so", "-lm"], check=True)
    code = ctypes.CDLL(Path("law.so").absolute())
    state = ctypes.create_string_buffer(9999)
    model = onnxruntime.InferenceSession("law.onnx") if has_onnx else None
    policy = opened(runs / name, which)
    action = np.float32(policy.actions.centre + 3)
    applied = action + 2
    memory = np.zeros((1, policy.service.size), np.float32)
    memory[0, PHASE] = TAKING_OVER
    policy.reset(action=action)
    policy.service.action(memory)[:] = action
    code.law_take_over(state, action.ctypes)
    statuses = set()
    for t in range(70):
        # The heading ramps across north, and the room's setpoint leaves its range for a while.
        heading = (340 + 2 * t) % 360
        room = 20 + np.sin(t) / 20
        boat = [heading, room, (heading + 1) % 360, 20 + 2.1 * (t > 60), np.cos(t)]
        obs = np.float32(boat if name == "boat" else [41 + room / 20 if t < 65 else 0])
        obs[0] = {19: np.nan, 30: -9999, 31: np.inf, 32: np.nan, 33: np.nan}.get(t, obs[0])
        is_manual = 45 < t < 50
        if is_manual:
            code.law_applied(state, applied.ctypes)
            memory[0, ACTION : ACTION + len(applied)] = applied
        expected = policy(obs, applied if is_manual else None)
        statuses.add(policy.status)
        assert code.law_act(state, obs.ctypes, action.ctypes) == policy.status
        assert action == pytest.approx(expected, abs=0.02)
        if model:
            from_onnx, memory = model.run(None, {"observation": obs[None], "state": memory})
            assert from_onnx[0] == pytest.approx(expected, abs=0.02)
            assert memory[0, STATUS] == policy.status
    assert statuses == {0, 1, 2, 3}


def test_the_pid_that_is_typed_from_the_header_acts_as_the_exported_one(cli):
    outputs = {"temp": {"setpoint": [40, 60]}}
    task = write(duration=20, inputs={"power": {"min": 0, "max": 100}}, outputs=outputs)
    cli(task, "steps=1", "hparams.batch_size=4", "backend=torch", "eval.episodes=0", "out=run")
    cli("export", "run", "policy=pid", "to=pid.c")
    text = Path("pid.h").read_text()
    law = {key: float(x) for key, x in re.findall(r"(\w+) = ([\d.e+-]*\d)[,.]?\s", text)}
    kp, dt, band = law["Kp"], law["dt"], law["band"]
    policy = opened("run", "pid")
    y_before = 50.0
    r_before = 50.5
    slope = 0.0
    integral = law["I0"] - kp * (1 - law["b"]) * (r_before - y_before)
    for t in range(20):
        y = 50 + np.sin(t) / 10
        r = 50.5 - (t > 10) / 2
        slope += dt / (law["Tf"] + dt) * ((y - y_before) / dt - slope)
        integral -= kp * (1 - law["b"]) * (r - r_before)
        assert policy([y, r])[0] == pytest.approx(integral + kp * (r - y - law["Td"] * slope), 1e-4)
        integral += kp * dt / law["Ti"] * band * np.tanh((r - y) / band)
        y_before = y
        r_before = r

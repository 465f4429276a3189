import csv
import re
import shutil
from pathlib import Path
from signal import SIGTERM, raise_signal
from unittest import mock

import numpy as np
import pytest
import task_plants
import torch
from helpers import ROOT, Recorder, outcome, summary
from shortcuts import keeping_the_network
from task_plants import LAG, QUICK, bench, write

import rltrain
from rltrain.config.checks import validate
from rltrain.config.compose import Composer
from rltrain.config.interpolation import resolve
from rltrain.config.problems import Problem
from rltrain.control import scenarios, settling
from rltrain.control.apg import APG
from rltrain.control.problem import TaskProblem
from rltrain.support.errors import BadInput
from rltrain.sweep import plan
from rltrain.training import session
from rltrain.training.run import Run

pytestmark = pytest.mark.usefixtures("quick_tuning")
TANK = {
    **dict.fromkeys(["dt", "duration", "states", "disturbances"]),
    "plant": "task_plants:Tank",
    "inputs": {"valve": {}},
    "outputs": {"level": {"at": 1, "setpoint": {"at": 0}}},
}
QUICK_TD3 = [
    "steps=480",
    "network.hidden=[16,16]",
    "hparams.batch_size=16",
    "backend=torch",
    "eval.episodes=2",
]


def signal(section, **keys):
    """Returns the heater's inputs or outputs, of which there is one each, with these changes."""
    return {section: {name: given | keys for name, given in task_plants.HEATER[section].items()}}


@pytest.fixture(scope="module")
def heater(tmp_path_factory, quick_tuning):
    folder = tmp_path_factory.mktemp("heater")
    with keeping_the_network:
        rltrain.train([write(folder / "task.yaml"), *QUICK, f"out={folder}/run"])
    return folder / "run"


def test_a_file_alone_gives_a_controller_that_passes_and_a_review(cli, heater):
    result = cli("eval", heater, "episodes=30", "to=review")
    assert result.code == 0 and "The policy passes" in result.out
    assert "The policy beats the tuned PID" in result.out and "temp: offset (°C)" in result.out
    assert summary(heater)["verdict"]["passes"]
    with Path("review/review.csv").open() as file:
        rows = list(csv.DictReader(file))
    found = {(r["controller"], r["signal"], r["figure"]): float(r["value"]) for r in rows}
    assert len(found) == 2 * 9
    assert found["policy", "temp", "offset"] < 0.001 * 20
    assert found["policy", "temp", "beyond_limit"] < 0.02 * 20
    assert found["policy", "power", "gain_margin"] >= found["policy", "power", "disk_margin"] > 1.3
    assert found["policy", "power", "delay_margin"] > 0.5
    page = Path("review/eval.html").read_text()
    assert all(part in page for part in ("gain margin", "A load step", "The sensitivity"))
    cli("export", heater, "to=heater.c")
    checksum = re.search(r"checksum is (\w{16})", Path("heater.h").read_text())[1]
    assert checksum in page and "inputs.power" in page


def test_a_baseline_may_be_another_run_or_a_class_with_arguments(heater):
    def returns(*overrides):
        with mock.patch.dict(TaskProblem.PARTS, findings=Problem.PARTS["findings"]):  # no review
            return [row["return"] for row in rltrain.evaluate(heater, ["episodes=2", *overrides])]

    same = returns(f"baseline={heater}")
    assert same[:2] == same[2:]
    assert returns("baseline=lqg")[2:] == returns("policy=lqg") != returns("policy=pid")
    assert returns("baseline=task_plants:PI") != returns("baseline=task_plants:PI", "baseline.kp=3")


def test_no_offset_remains_under_three_times_the_load_and_inputs_keep_their_limits(heater):
    with bench(write()) as closed_loop:
        held = closed_loop.run(
            rltrain.load_policy(heater), settling.corners(closed_loop.task, 200, load=3)
        )
    assert np.ptp(held.scenario.disturbances) == 12
    assert held.outputs[-1] == pytest.approx(held.setpoints[-1], abs=0.002 * 20)
    policy = rltrain.load_policy(heater)
    powers = [0, *(policy([temp, 50])[0] for temp in [20] * 9 + [70] * 9)]
    assert (min(powers), max(powers), np.abs(np.diff(powers)).max()) == pytest.approx((0, 100, 20))


def test_a_noisy_log_holds_only_inputs_that_the_actuator_can_follow(cli, heater):
    assert cli("record", heater, "episodes=1", "noise=1", "to=log.csv").code == 0
    powers = np.genfromtxt("log.csv", delimiter=",", names=True)["action_0"]
    assert np.nanmax(np.abs(np.diff(powers))) == pytest.approx(20, abs=1e-3)


@pytest.mark.parametrize("which", ["pid", "lqg"])
def test_a_long_time_at_a_bound_winds_nothing_up(heater, which):
    with bench(write()) as closed_loop:
        scenario = scenarios.steady(closed_loop.task, 2, 420)
        scenario.setpoints[:400, 0] = 0
        scenario.setpoints[340:400, 1] = 0
        run = closed_loop.run(rltrain.load_policy(heater).built_in(which), scenario)
    assert run.outputs[400:, 0] == pytest.approx(run.outputs[400:, 1], abs=1)
    assert run.outputs[400].max() < 21 and run.outputs[-1].min() > 40


def test_a_first_applied_action_that_is_not_finite_moves_nothing(heater):
    plain = rltrain.load_policy(heater)([48, 50])
    assert rltrain.load_policy(heater)([48, 50], applied=[np.nan]) == plain


def test_an_applied_action_after_a_bad_first_reading_is_taken_over(heater):
    policy = rltrain.load_policy(heater)
    policy([np.nan, 50])
    assert policy([30, 50], applied=[37]) == pytest.approx(37, abs=1e-3)


def test_it_takes_over_without_a_bump_and_follows_what_was_applied(heater):
    policy = rltrain.load_policy(heater)
    policy.reset(action=[37])
    assert policy([48, 50]) == pytest.approx(37, abs=1e-3)
    for _ in range(300):
        action = policy([50, 50], applied=[80])
    assert action == pytest.approx(80, abs=0.5)


@pytest.mark.parametrize("reading", [np.nan, np.inf, 1e4])
def test_bad_readings_hold_the_input_and_then_make_it_safe_at_its_rate(heater, reading):
    policy = rltrain.load_policy(heater)
    policy.reset(action=[50])
    seen = [(policy([temp, 50])[0], policy.status) for temp in [50, *[reading] * 6, 50]]
    expected = [(50, 0), (50, 1), (50, 1), (30, 2), (10, 2), (0, 2), (0, 2), (0, 0)]
    assert np.array(seen) == pytest.approx(np.array(expected), abs=1e-3)


@pytest.mark.parametrize(("overrides", "stop_at"), [(QUICK, 7), (["algo=td3", *QUICK_TD3], 300)])
def test_a_run_resumes_bit_for_bit_without_its_task_file(cli, overrides, stop_at):
    task = write(duration=16)
    cli(task, *overrides, "out=whole")
    step = Run.step

    def interrupted(self, *what):
        step(self, *what)
        if self.steps >= stop_at:
            raise_signal(SIGTERM)

    with mock.patch.object(Run, "step", interrupted):
        cli(task, *overrides, "out=parts")
    assert summary("parts")["steps"] < summary("whole")["steps"]
    Path("task.yaml").unlink()
    assert cli("resume", "parts").code == 0
    assert outcome("parts") == outcome("whole")


def test_the_gradient_through_the_loop_is_the_slope_of_the_cost(monkeypatch):
    monkeypatch.setattr("rltrain.control.apg.EXPLODED", np.inf)
    backward = APG.backward
    gradients = []
    slopes = []

    def compared(self, simulation, controller):
        has_exploded = backward(self, simulation, controller)
        optimizer = self.actor_optimizer
        direction = optimizer.grad / optimizer.grad.norm()
        costs = []
        for nudge in (2e-5, -4e-5, 2e-5):
            with torch.no_grad():
                optimizer.vector += nudge * direction
            costs.append(closed_loop.run(controller, simulation.scenario).costs().sum(0).mean())
        gradients.append(float(optimizer.grad.norm()))
        slopes.append((costs[0] - costs[1]) / 4e-5)
        return has_exploded

    inputs = {"power": {"min": 0, "max": 100, "rate": 30, "delay": [1.4, 2], "price": 0.1}}
    task = write(inputs=inputs, **signal("outputs", delay=0.7, ramp=2))
    with bench(task) as closed_loop, mock.patch.object(APG, "backward", compared):
        rltrain.train([task, *QUICK, "steps=5", "out=run"])
    # The last layers start at zero, so only the later updates reach every weight.
    assert len(slopes) == 5
    assert gradients[3:] == pytest.approx(slopes[3:], rel=0.01)


def test_training_that_goes_wrong_leaves_the_base(cli):
    result = cli(write(duration=16), *QUICK, "hparams.actor_lr=100", "out=run")
    policy = rltrain.load_policy("run")
    assert result.code == 0 and "Use the policy" not in result.out
    assert policy([45, 46]) == policy.built_in(policy.law.base_name)([45, 46])


MAGLEV = {
    "plant": "task_plants:maglev",
    "dt": 0.005,
    "duration": 0.3,
    "states": {"y": {"start": [0.009, 0.012]}, "speed": 0},
    "inputs": {"current": {"min": 0, "max": 2.5, "start": 0.9}},
    "outputs": {"y": {"setpoint": [0.009, 0.012], "noise": 2e-6}},
}


def test_a_network_that_is_kept_costs_less_than_both_bases():
    task = write(**LAG | MAGLEV)
    overrides = ["steps=30", "hparams.batch_size=16", "eval.episodes=0", "out=run"]
    verdict = rltrain.train([task, *overrides])["verdict"]
    policy = rltrain.load_policy("run")
    costs = []
    with bench(task) as closed_loop:
        for controller in (policy.built_in("pid"), policy.built_in("lqg"), policy):
            simulation = closed_loop.run(controller, scenarios.drawn(closed_loop.model, range(50)))
            costs.append(simulation.costs().mean())
    assert verdict["passes"] and "Use the policy" in verdict["text"]
    assert costs[2] < 0.97 * min(costs[:2])


def test_a_gymnasium_environment_keeps_its_reward_and_is_learnt_by_td3(cli):
    assert "td3" in cli(write(**TANK), *QUICK_TD3, "out=run").out.lower()
    policy = rltrain.load_policy("run")
    env = task_plants.Tank()
    total = 0
    obs, _ = env.reset(seed=1000)
    for _ in range(20):
        obs, reward, *_ = env.step(policy(obs[::-1]))
        total += reward
    assert abs(obs[0] - obs[1]) < 0.02
    assert summary("run")["verdict"]["faults"]["lqg"] == []
    assert rltrain.evaluate("run", ["episodes=1"])[0]["return"] == pytest.approx(total, rel=1e-4)
    assert "Use algo=td3, or make a model" in cli(write(**TANK), "algo=apg").err


def test_a_real_machine_is_not_moved(cli):
    result = cli(write(**TANK | {"plant": "task_plants:Rig"}))
    assert (result.code, task_plants.Rig.moves) == (2, 0) and "real machine" in result.err


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_an_fmu_is_learnt_by_sac_too(cli, tmp_path):
    import two_mass_fmu

    task = f"env={two_mass_fmu.build(tmp_path, 2)}"
    assert cli(task, "algo=sac", "env.duration=0.6", *QUICK_TD3, "out=run").code == 0
    with bench(f"env={ROOT}/examples/two_mass.yaml") as closed_loop:
        held = closed_loop.run(
            rltrain.load_policy("run"), settling.corners(closed_loop.task, 400, load=1)
        )
    assert held.outputs[-1, :, 1] == pytest.approx(held.setpoints[-1, :, 0], abs=0.04)


def test_a_tasks_keys_are_swept_like_any_others():
    task = write(duration=10, **signal("inputs", rate=None))
    composer = Composer()
    arguments = [task, "env.inputs.power.delay=0,3", *QUICK, "steps=1", "backend=torch"]
    short, long = (
        session.train(run.settings, Path(run.name), Recorder())["baseline"]["return"]
        for run in plan.grid(composer, composer.prepare(arguments))
    )
    assert long < short


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"outputs": {"tmp": {"setpoint": 50}}}, "tmp is not a state. Did you mean temp?"),
        (signal("inputs", dealy=1), "env.inputs.power.dealy. Did you mean delay?"),
        ({"durration": 40}, "duration"),
        ({"duration": 2e6}, "must all be in the plant's unit of time"),
        ({"dt": 1e-4, "duration": 4e-3, **signal("inputs", delay=0, rate=None)}, "unit of time"),
        (signal("inputs", safe=-1), "inputs.power.safe must lie from 0 to 100"),
        (signal("outputs", setpoint=[40, 70]), "lies beyond that output's limit"),
        (signal("outputs", setpoint=[90, 95], max=None), "hold the plant with temp at 92.5"),
        (
            signal("outputs", require={"overshot": 5}),
            "that signal. Its figures are error, offset, overshoot,",
        ),
        (signal("inputs", require={"gain_margin": "big"}), "gain_margin is 'big'. Give a number"),
        (signal("outputs", setpoint=50, ramp=1), "has a ramp, so its setpoint needs a range"),
        (signal("outputs", period=360), "has a period, so it can have no min or max"),
        (signal("outputs", sensor=[0, 55]), "lies beyond its sensor's range"),
        (signal("outputs", delay=[1, 30]), "outputs.temp.delay is over a third"),
        (signal("inputs", delay=[3, 1]), "[shortest, longest]"),
        (signal("outputs", setpoint=None, max=None), "no output has a setpoint, and no measured"),
        ({"disturbances": {"draught": {"range": 1, "noise": 1}}}, "or set measured: true"),
        (signal("outputs", setpoint=[50, 50], ramp=1), "its setpoint needs a range"),
        (
            {"outputs": {"temp": {"setpoint": 30, "require": {"settling_time": 9}}}},
            "require.settling_time cannot be measured, since temp has no step response",
        ),
        ({"plant": "task_plants:heeter"}, "Did you mean heater?"),
        ({"plant": "task_plants:runaway"}, "the plant diverges"),
        ({"plant": "task_plants:weighed"}, "reads params['mass']"),
        ({"parameters": {"mass": 1}}, "parameters.mass is never read"),
        ({"states": {"temp": 1, "core": 1}}, "returns 1 numbers, but states has 2"),
        ({"plant": "task_plants:Tank"}, "each output needs its place in the observation"),
        ({"plant": "drive.fmu"}, "there is no"),
    ],
)
def test_a_mistake_in_a_task_is_named_and_leaves_no_run(cli, changes, message):
    result = cli(write(**changes), *QUICK, "out=run")
    assert result.code == 2 and message in " ".join(result.err.split())
    assert not Path("run/config.yaml").exists()


def test_noise_on_an_unmeasured_output_is_refused_unless_the_run_is_stored():
    outputs = {"x": {}, "y": {"setpoint": [0, 1], "measured": False, "noise": 1}}
    values = resolve(Composer().compose([write(**LAG | {"outputs": outputs})]))
    with pytest.raises(BadInput, match="Remove noise, or set measured: true"):
        validate(values)
    validate(values, is_stored=True)


def test_a_tasks_settings_are_shown_without_a_run(cli):
    assert cli(write(), *QUICK, "out=run", "--cfg", "job").code == 0
    assert not Path("run/config.yaml").exists()


def test_an_error_in_the_users_equations_keeps_its_traceback():
    with pytest.raises(IndexError):
        rltrain.train([write(plant="task_plants:broken"), "out=run"])

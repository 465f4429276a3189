"""The verdict is absolute first, and relative second."""

import re
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import ROOT, summary
from shortcuts import keeping_the_network, without_drawing
from task_plants import HEATER, LAG, bench, write

import rltrain
from rltrain.control import scenarios
from rltrain.control.scorer import Scorer
from rltrain.control.verdict import TaskVerdict, recommendation
from rltrain.evaluation.baseline import NamedController
from rltrain.evaluation.paired import Paired

pytestmark = pytest.mark.usefixtures("quick_tuning")
BRIEF = ["steps=2", "hparams.batch_size=4", "backend=torch", "eval.episodes=2"]
CART_POLE = {
    "plant": "task_plants:cart_pole",
    "dt": 0.08,
    "duration": 5,
    "states": {"y": 0, "speed": 0, "angle": {"start": [-0.1, 0.1]}, "spin": 0},
    "inputs": {"force": {"min": -10, "max": 10}},
    "outputs": {"y": {"setpoint": [-0.5, 0.5]}, "angle": {"min": -0.4, "max": 0.4}},
}


def card_of_pi(task, name="PI", **gains):
    named = NamedController(f"task_plants:{name}", "baseline", None, gains)
    with bench(task) as loop:
        return Scorer(loop).score(partial(named.controlling, loop))


def test_a_task_that_nothing_passes_exits_with_3_and_is_exported_only_on_demand(cli):
    weak = ["env.duration=1", "env.inputs.torque.min=-0.1", "env.inputs.torque.max=0.1"]
    result = cli(f"env={ROOT}/examples/swingup.yaml", *weak, *BRIEF, "out=run")
    assert result.code == 3 and "No controller was found" in result.out
    assert "swingup.yaml algo=td3" in result.out and "rltrain export" not in result.out
    assert summary("run")["status"] == "finished" and not summary("run")["verdict"]["passes"]

    result = cli("eval", "run", "episodes=2")
    assert result.code == 3 and "No controller was found" in result.out and "Use" not in result.out
    refused = cli("export", "run", "to=rod.c")
    assert refused.code == 3 and "allow_failing=true" in refused.err and not Path("rod.c").exists()
    assert cli("export", "run", "to=rod.c", "allow_failing=true").code == 0
    assert "WARNING: The LQG fails its task" in Path("rod.h").read_text()


@without_drawing
def test_a_sweep_counts_a_run_as_failing_its_task_and_python_returns_the_verdict(cli):
    outputs = {"temp": HEATER["outputs"]["temp"] | {"require": {"settling_time": 0.5}}}
    task = write(duration=10, outputs=outputs)
    result = cli("-m", task, *BRIEF, "seed=0", "out=sweep")
    assert result.code == 3 and "1 of 1 runs fail their task" in result.out
    assert "failed" not in result.out and "of the runs of apg fail their task" in result.out
    (run,) = Path("sweep").glob("*/summary.json")
    verdict = rltrain.train([task, *BRIEF, f"out={run.parent}"])["verdict"]
    assert "the settling_time of temp is" in verdict["faults"]["policy"][0]
    assert not rltrain.evaluate(run.parent, ["episodes=1", "baseline=null"])[0]["passes"]


def test_the_lqg_holds_a_cart_pole_whose_pid_is_refused(cli):
    task = write(**LAG | CART_POLE)
    with keeping_the_network:
        assert cli(task, *BRIEF, "out=run").code == 0
    policy = rltrain.load_policy("run")
    assert policy.law.base_name == "lqg" and policy.law.authority <= 2
    assert (policy.law.guard.lowest[1], policy.law.guard.highest[1]) == pytest.approx((-8.4, 8.4))
    with bench(task) as loop:
        scenario = scenarios.steady(loop.task, 1, 300)
        scenario.setpoints[:] = 0.5
        scenario.load[:] = 0.02
        assert np.abs(loop.run(policy, scenario).outputs[-50:, 0] - [0.5, 0]).max() < 1e-3

    result = cli("eval", "run", "episodes=2")
    assert result.code == 0 and "The baseline fails its task" in result.out
    assert cli("export", "run", "policy=pid", "to=pid.c").code == 3
    assert cli("export", "run", "policy=pid", "to=pid.c", "allow_failing=true").code == 0
    assert re.search(r"further terms: \S+ \(angle - 0\) \S+ d\(angle\)", Path("pid.h").read_text())


def test_a_corner_that_no_controller_could_hold_is_the_plants_limit():
    card = card_of_pi(write(outputs={"temp": {"setpoint": [40, 79]}}), kp=2, ki=0.5)
    assert not card.faults and card.limits == ["temp at 79, draught at 2"]
    assert card.figures["temp", "offset"] < 1e-4


def test_a_plant_that_moves_by_itself_is_not_called_unstable():
    task = write(**LAG | {"states": {"y": 0}}, plant="task_plants:daily")
    assert not card_of_pi(task).faults
    assert [fault.kind for fault in card_of_pi(task, kp=8).faults] == ["unstable"]


def test_a_loop_that_fails_from_most_starts_fails():
    def card(start):
        outputs = {"y": {"setpoint": 0}, "spin": {}}
        rod = {"dt": 0.05, "duration": 1, "states": {"y": start, "spin": 0}, "outputs": outputs}
        return card_of_pi(write(**LAG | rod, plant="task_plants:rod"), "stiff_rod_holder")

    assert not card([-0.2, 0.2]).faults and not card([-3, 3]).settles


def test_a_limit_cycle_whose_twins_keep_in_step_fails():
    changes = {
        "inputs": {"u": {"min": -2, "max": 2, "delay": 2}},
        "outputs": {"y": {"setpoint": 0.5}},
    }
    task = write(**LAG | changes, plant="task_plants:SCIPY_LAG")
    assert card_of_pi(task, "ClippedPI", kp=6).faults[0].kind == "unstable"


def test_a_state_that_never_rests_excuses_no_corner():
    changes = {"states": {"y": 0, "angle": 0}, "outputs": {"y": {"setpoint": [0, 3]}}}
    card = card_of_pi(write(**LAG | changes, plant="task_plants:shaft"), "ClippedPI", flaw=2.5)
    assert [fault.kind for fault in card.faults] == ["offset"] and not card.limits


def test_a_limit_that_the_plant_is_too_weak_to_keep_is_the_plants_limit():
    inputs = {"power": {"min": 0, "max": 100}}
    outputs = {"temp": {"setpoint": 60, "min": 45}}
    task = write(
        inputs=inputs, outputs=outputs, states={"temp": 60}, disturbances={"draught": [-5, 40]}
    )
    card = card_of_pi(task, "ClippedPI", kp=10)
    assert (
        card.limits == ["temp at 60, draught at 40"] and card.figures["temp", "beyond_limit"] == 0
    )


@pytest.mark.parametrize(
    ("plant", "gains", "passes"),
    [
        ("Swaying", {}, True),
        ("Swaying", {"kp": 0, "ki": 0}, False),
        ("Tank", {"kp": 10}, False),
        ("Festering", {}, False),
    ],
)
def test_a_gymnasium_plant_is_judged_on_long_runs(plant, gains, passes):
    outputs = {"level": {"at": 1, "setpoint": {"at": 0}}}
    unset = dict.fromkeys(["dt", "duration", "states", "disturbances"])
    task = write(**unset, plant=f"task_plants:{plant}", inputs={"valve": {}}, outputs=outputs)
    assert (not card_of_pi(task, "ClippedPI", **gains).faults) == passes


def test_a_fixed_setpoint_has_the_step_response_from_its_start():
    task = write(outputs={"temp": {"setpoint": 50, "require": {"settling_time": 100}}})
    with bench(task) as loop:
        Scorer(loop).refuse_untestable()
    assert not card_of_pi(task, kp=2, ki=0.5).faults


def test_an_overshoot_that_only_small_steps_have_counts():
    task = write(**LAG, plant="task_plants:SCIPY_LAG")
    linear = card_of_pi(task, kp=0.2, ki=0.2).figures["y", "overshoot"]
    banded = card_of_pi(task, kp=0.2, ki=0.2, band=0.11).figures["y", "overshoot"]
    assert linear > 15 and banded == pytest.approx(linear, rel=0.1)


def test_a_run_that_keeps_no_network_exports_and_recommends_a_base(cli):
    result = cli(write(), *BRIEF, "hparams.actor_lr=1e-9", "out=run")
    use = summary("run")["verdict"]["use"]
    assert use != "policy" and f"export run to=run/controller.c policy={use}" in result.out
    assert cli("export", "run", "to=kept.c").code == 0
    base = rltrain.load_policy("run").law.base_name
    assert cli("export", "run", "to=base.c", f"policy={base}").code == 0
    assert "A network" not in Path("kept.h").read_text()
    assert Path("kept.c").stat().st_size == Path("base.c").stat().st_size


def test_a_start_far_from_the_setpoints_is_within_the_guard():
    changes = {"states": {"y": 25}, "outputs": {"y": {"setpoint": [0, 1]}}, "duration": 20}
    assert rltrain.train([write(**LAG | changes, plant="task_plants:lag"), *BRIEF])["verdict"][
        "passes"
    ]


def test_a_limit_may_be_passed_by_2_percent_unless_the_task_requires_otherwise():
    def faults(**keys):
        outputs = {"temp": {"setpoint": [40, 60], "max": 61} | keys}
        return [fault.kind for fault in card_of_pi(write(outputs=outputs), kp=1, ki=1).faults]

    assert faults() == ["beyond_limit"]
    assert faults(require={"beyond_limit": 20, "overshoot": 5}) == ["overshoot"]


@pytest.mark.parametrize(
    ("shares", "failing", "episodes", "sentence"),
    [
        ((1, 1.2, 0.98), [], 50, "Use the PID, since no passing controller is 3% better: export"),
        ((1, 0.8, 0.79), [], 50, "Use the LQG, since no passing controller is 3% better: export"),
        ((1, 0.9, 0.81), [], 50, "Use the policy, since its cost is 19% below the PID's and 10%"),
        ((0.5, 1, 1.1), ["pid"], 50, "Use the LQG, since it is the simplest that passes"),
        ((1, 1, 0.82), [], 2, "There were too few episodes (2) to tell the PID from the policy"),
    ],
)
def test_the_simplest_that_is_about_as_good_is_recommended(shares, failing, episodes, sentence):
    names = ("pid", "lqg", "policy")
    luck = np.random.default_rng(0).uniform(5, 10, episodes)
    cards = {name: SimpleNamespace(faults=name in failing) for name in names}
    costs = {name: share * luck for name, share in zip(names, shares, strict=True)}
    assert recommendation(cards, costs).text.startswith(sentence)
    beside = TaskVerdict(None).against(Paired.of(-costs["policy"], -costs["pid"]), "pid")
    assert not ("beats" in beside and sentence.startswith(("Use the PID", "There were")))


def test_a_run_of_an_earlier_version_is_judged_if_its_plant_can_be_opened(cli):
    shutil.copytree(ROOT / "tests/stored/format-3", ".", dirs_exist_ok=True)
    assert cli("export", "task-equations", "to=judged.c").code == 0
    assert "The policy passes its task." in Path("judged.h").read_text()
    assert "has no LQG" in cli("export", "task-equations", "policy=lqg").err
    Path("stored_plants.py").unlink()
    assert cli("export", "task-equations", "to=unjudged.c").code == 0
    assert "WAS NOT JUDGED" in Path("unjudged.h").read_text()

    policy = rltrain.load_policy("task-equations")  # Its guard is mended too.
    statuses = [(policy(obs), policy.status)[1] for obs in ([50, 50], [50, -80], [-9999, 50])]
    assert statuses == [0, 3, 1]

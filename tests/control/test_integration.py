"""The plant that is simulated is the plant that was written."""

import math
import runpy

import hard_plants
import numpy as np
import pytest
from helpers import ROOT
from referees import played, task_of
from scipy.integrate import quad
from scipy.linalg import expm
from task_plants import bench, response, write

from rltrain.control import scenarios
from rltrain.control.models import bumps, ode
from rltrain.support.errors import BadInput


def task(name, starts, dt=1, samples=10, **changes):
    """Writes a task for a plant of hard_plants.py, all of whose states are outputs."""
    states = {f"x{i}": start for i, start in enumerate(starts)}
    keys = {
        "plant": f"hard_plants:{name}",
        "dt": dt,
        "duration": samples * dt,
        "states": states,
        "inputs": {"u": {"min": -2, "max": 2}},
        "outputs": {name: {} for name in states} | {"x0": {"setpoint": [-1e9, 1e9]}},
        "disturbances": None,
    }
    return write(**keys | changes)


@pytest.mark.parametrize("k", [1e5, 1e6, 1e10])
def test_a_mass_between_springy_stops_keeps_its_speed(k):
    found = response(task("end_stops", [0, 1], 0.02, 50, parameters={"k": k}), [0] * 50)
    energy = found[:, 1] ** 2 + k * (np.abs(found[:, 0]) - 0.1).clip(0) ** 2
    assert energy == pytest.approx(1, abs=1e-4)
    assert found[-1, 0] == pytest.approx(5 * math.pi / math.sqrt(k), abs=1e-5)


@pytest.mark.parametrize("name", ["dosed", "dosed_in_python"])
def test_a_dose_much_shorter_than_a_sample_is_given(name, monkeypatch):
    monkeypatch.setattr("rltrain.control.models.function.TIMES", 2000)
    expected = sum(600 * math.expm1(0.5 / 300) * math.exp((t - 120) / 300) for t in (7, 67))
    assert response(task(name, [0], 10, 12), [0] * 12)[-1, 0] == pytest.approx(expected, rel=1e-4)


def test_max_step_finds_an_event_that_is_too_short_to_be_seen(monkeypatch):
    monkeypatch.setattr("rltrain.control.models.function.TIMES", 10)
    found = response(task("briefly_dosed_in_python", [0], 0.5, max_step=0.01), [0])
    assert found[-1, 0] == pytest.approx(1, rel=1e-4)


def test_a_tiny_state_beside_a_huge_one_is_exact():
    found = response(task("radical", [2e7, 0]), [1] * 10)
    assert found[:, 1] == pytest.approx(1e-7 * np.tanh(np.arange(11)), rel=1e-6, abs=0)


def test_tanks_fill_from_empty_and_run_dry():
    found = response(task("two_tanks", [0, 0], 0.5, 400), [0.5] * 300 + [0] * 100)
    assert found[300] == pytest.approx([1.25, 1], abs=1e-5)
    assert found[-1] == pytest.approx([0, 0], abs=1e-6)


def test_a_root_without_a_guard_drains_to_zero():
    inputs = {"u": {"min": 0, "max": 2}}
    found = response(task("draining", [4], inputs=inputs), [0] * 10)[:, 0]
    assert found == pytest.approx((2 - np.arange(11) / 2).clip(0) ** 2, abs=1e-5)


def test_dry_friction_stops_a_mass_and_holds_it_until_the_force_is_larger():
    found = response(task("dry_friction", [0, 0.75]), [0, 0, 0.499, -0.499, 0.6])
    assert found[2:, 0] == pytest.approx([0.5625, 0.5625, 0.5625, 0.6125], abs=1e-6)
    assert not found[2:5, 1].any()


def test_a_wrapped_angle_does_not_stick_at_the_wrap():
    angle = response(task("wrapped", [0], 2), [1] * 10)[-1, 0]
    time, _ = quad(lambda x: 1 / (1 + 0.9 * math.sin(2 * x)), 0, angle)
    assert time == pytest.approx(20, rel=1e-5)


def test_what_cannot_be_integrated_is_refused_with_the_line_to_rewrite(monkeypatch):
    monkeypatch.setattr(ode, "MOST_PYTHON_ATTEMPTS", 0)
    with pytest.raises(BadInput, match=r"cannot be integrated.*line \d+, `.*longdouble\(u\)"):
        response(task("dry_friction_in_python", [0, 0.1]), [0])


def test_a_crawl_along_a_jump_is_refused_soon(monkeypatch):
    monkeypatch.setattr(ode, "CRAWL_ATTEMPTS", 100)
    with pytest.raises(BadInput, match=r"accurately: \d{3} steps.*longdouble.*smooth each jump"):
        response(task("relay_in_python", [0.499], 0.1), [1])


@pytest.mark.parametrize("name", ["duty", "duty_in_python"])
def test_a_short_duty_cycle_is_found_beside_a_table(name, monkeypatch):
    monkeypatch.setattr("rltrain.control.models.function.TIMES", 1000)
    expected = sum(20 / 0.7 * math.expm1(0.007) * math.exp(0.7 * (t - 2)) for t in (0.87, 1.87))
    found = response(task(name, [0], 0.5), [-1.96] * 4)
    assert found[-1, 0] == pytest.approx(expected, rel=1e-4)


def test_an_event_that_vanishes_at_the_start_is_found(monkeypatch):
    monkeypatch.setattr("rltrain.control.models.function.TIMES", 1000)
    expected = 0.02 + 2.1 / math.e + 0.86
    found = response(task("shot_in_python", [0], 0.5), [1] * 6)
    assert found[-1, 0] == pytest.approx(expected, rel=1e-4)


def test_an_event_that_only_a_simulation_reaches_is_found_afterwards(monkeypatch):
    monkeypatch.setattr("rltrain.control.models.function.TIMES", 1000)
    with bench(task("gated_in_python", [0], 1, 10)) as opened:
        for _ in range(2):
            opened.simulation.begin(scenarios.steady(opened.task, 1, 10))
            for _ in range(10):
                opened.simulation.step(np.ones((1, 1)))
        assert opened.model.past[-1][1][0, 0] % 100 == pytest.approx(50, rel=1e-4)


def test_a_narrow_bump_in_a_table_is_met():
    assert response(task("bumped", [0, 0]), [1] * 3)[-1, 1] == pytest.approx(1)


@pytest.mark.parametrize(
    ("name", "states", "inputs", "expected"),
    [
        ("box_in_python", 2, [2, -1, -2], 1 / 2 + 1 / 2),
        ("bell_on_a_slope_in_python", 2, [-2, -2], 1 / 2 - 12),
        ("ratchet_in_python", 2, [2, -2], 1 / 2),
        ("gap_in_python", 3, [2, 0], 1 + 1),
    ],
)
def test_a_narrow_bump_in_python_is_met_in_the_first_episode(
    name, states, inputs, expected, monkeypatch
):
    """A crossing adds the bump's area over the speed."""
    if name != "box_in_python":
        monkeypatch.setattr(bumps, "CELLS", (1000, 100))
    names = [f"x{i}" for i in range(states)]
    keys = {"states": dict.fromkeys(names, 0), "outputs": {"x0": {"setpoint": [-9, 9]}, "x1": {}}}
    model = ode.Equations(task_of(**keys), getattr(hard_plants, name), None)
    assert played(model, inputs)[-1, 1] == pytest.approx(expected, rel=1e-4)


def test_a_kink_a_jump_and_a_pole_do_not_shorten_the_steps():
    with bench(task("featureless_in_python", [0, 0])) as opened:
        opened.model.bumps.search_episode(np.array([[0, -1, -1, 1], [0, 0, 0, 1], [0, 1, 1, 1]]))
        assert (opened.model.bumps.strides(np.zeros((2, 1))) > 0.1).all()


def test_a_state_may_rest_at_the_end_of_a_bounded_table():
    found = response(task("emptied", [1]), [0] * 10)
    assert found[1:, 0] == pytest.approx(0, abs=1e-9)


def test_friction_beside_a_table_holds_a_mass():
    found = response(task("sprung_friction", [0, 0]), [0.5] * 5)
    assert found[-1] == pytest.approx([2 * (0.5 - 0.3) / 1.4, 0], abs=1e-5)


def test_a_solver_in_a_plant_prints_nothing(capfd):
    assert response(task("solved", [0]), [1])[-1, 0] == pytest.approx(1 - math.exp(-1), rel=1e-6)
    assert not capfd.readouterr().err


@pytest.mark.parametrize("name", ["exploding", "exploding_in_python"])
def test_a_plant_that_blows_up_has_diverged(name):
    """The solution 1 / (1 - t) must not come back from minus infinity."""
    found = response(task(name, [1], 0.4), [1] * 5)[:, 0]
    assert found[:3] == pytest.approx([1, 1 / 0.6, 5], rel=1e-5)
    assert (found[3:] >= found[2]).all()


def test_a_dense_plant_of_fifty_states_moves_as_linear_theory_says():
    joint = np.zeros((51, 51))
    joint[:50] = np.column_stack([hard_plants.MIXING, np.ones(50)])
    found = response(task("dense", [0] * 50), [1] * 3)
    assert found[-1] == pytest.approx(expm(3 * joint)[:50, 50], abs=1e-6)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hysteresis", "hidden state at .*`RELAY.is_on = 1.0`"),
        ("latch", r"hidden state at .*`TRIPS.append\(t\)`"),
        ("memory_in_params", r"hidden state at .*`params\[.is_worn.\] = True`"),
        ("noisy", r"random numbers at .*line \d+, .*randn"),
        ("noisy_when_hot", "random numbers at .*gauss"),
    ],
)
def test_a_function_with_a_memory_or_randomness_is_refused_with_its_line(name, message):
    hard_plants.TRIPS.clear()
    with pytest.raises(BadInput, match=message):
        bench(task(name, [0]))


def test_a_memory_that_only_a_simulation_reaches_is_refused():
    with bench(task("hysteresis_in_python", [0])) as opened:
        scenario = scenarios.steady(opened.task, 1, 10)
        opened.simulation.begin(scenario)
        for _ in range(10):
            opened.simulation.step(np.ones((1, 1)))
        with pytest.raises(BadInput, match=r"hidden state at .*RELAY.is_on"):
            opened.simulation.begin(scenario)


@pytest.mark.parametrize(
    "name",
    ["caught", "booleans", "functions", "algebra", "arrays", "global_arrays", "type_checked"],
)
def test_a_compiled_function_gives_what_python_gives(name):
    function = getattr(hard_plants, name)
    rows = np.random.default_rng(1).uniform([0, -3, -3, -3], 3, (200, 4))
    expected = [np.array(function(t, np.array(x), np.array([u]), {})) for t, *x, u in rows.tolist()]
    argument = task("dry_friction", [1, 1], 0.2, output=f"hard_plants:{name}")
    with bench(argument) as opened:
        model = opened.model
        assert model.remarks == []
        found = model.measure(rows[:, 0], rows[:, 1:3], rows[:, 3:], np.zeros((200, 4)))
    assert found == pytest.approx(np.array(expected), rel=1e-9)
    assert hard_plants.np is np and hard_plants.BUFFER.dtype == float


def test_an_interconnection_of_python_control_compiles(monkeypatch, tmp_path):
    import control

    valve = control.nlsys(None, lambda t, x, u, p: np.clip(u, -1, 1), inputs="u", outputs="v")
    lag = control.ss([[-1]], [[1]], [[1]], 0, inputs="v", outputs="y")
    system = control.interconnect([valve, lag], inputs="u", outputs="y")
    monkeypatch.setattr(hard_plants, "SYSTEM", system, raising=False)
    states = dict.fromkeys(system.state_labels, 0)
    argument = task("SYSTEM", [0], states=states, outputs={"y": {"setpoint": 1}})
    with bench(argument) as opened:
        assert opened.model.remarks == []
    assert response(argument, [2])[-1, 0] == pytest.approx(1 - math.exp(-1))


def test_a_misspelt_parameter_of_an_interconnection_is_refused(cli, monkeypatch):
    import control

    def lag(t, x, u, params):
        return (params.get("gain", 1) * u - x) / params["mass"]

    part = control.nlsys(lag, inputs="u", outputs="y", states=1, params={"mass": 1})
    system = control.interconnect([part], inputs="u", outputs="y")
    monkeypatch.setattr(hard_plants, "SYSTEM", system, raising=False)
    states = dict.fromkeys(system.state_labels, 0)
    keys = {"states": states, "outputs": {"y": {"setpoint": 1}}}
    argument = task("SYSTEM", [0], **keys, parameters={"gain": 3, "mas": 2})
    result = cli(argument, "out=run")
    assert result.code == 2 and "parameters.mas is never read" in " ".join(result.err.split())
    # A stored run's plant still opens.
    assert response(argument, [1])[-1, 0] == pytest.approx(3 - 3 / math.e)


def test_a_plant_that_is_not_compiled_gets_the_same_search():
    with bench(task("dosed_in_python", [0])) as opened:
        assert opened.model.is_fast
        assert "np.longdouble(u)" in opened.model.remarks[0]


def test_random_plants_of_every_kind_agree_with_scipy():
    script = runpy.run_path(str(ROOT / "scripts/integration-check"))
    for plant, error in script["errors"](range(len(script["KINDS"]))):
        assert error < 1e-3, plant.name

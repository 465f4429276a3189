import shutil

import numpy as np
import pytest
import task_plants
from helpers import ROOT
from scipy.integrate import solve_ivp
from scipy.linalg import expm
from task_plants import LAG, bench, response, write

from rltrain.compiler.scalar.kernel import Kernel
from rltrain.compiler.scalar.tracing import trace
from rltrain.control import scenarios
from rltrain.support.errors import BadInput, RunFailed

ONE_STATE = {"states": {"y": 0}}


@pytest.mark.parametrize(
    ("name", "dt", "is_compiled", "takes_arrays"),
    [
        ("reactor", 0.01, True, False),
        ("reactor", 3, True, False),
        ("reactor_on_arrays", 0.3, False, True),
        ("reactor_on_floats", 0.3, False, False),
    ],
)
def test_a_reactor_that_ignites_is_solved_as_scipy_solves_it(name, dt, is_compiled, takes_arrays):
    task = write(
        plant=f"task_plants:{name}",
        dt=dt,
        duration=max(10 * dt, 3),
        states={"c": 0.8, "t": 340},
        inputs={"coolant": {"min": 290, "max": 320}},
        outputs={"c": {"setpoint": 0.8}, "t": {}},
        disturbances=None,
    )
    steps = max(10, round(3 / dt))
    times = dt * np.arange(steps + 1)
    exact = {"method": "LSODA", "rtol": 1e-10, "atol": 1e-12, "args": ([315], {}), "t_eval": times}
    expected = solve_ivp(task_plants.reactor, times[[0, -1]], [0.8, 340], **exact).y.T
    assert expected[:, 0].min() < 0.2
    assert response(task, [315] * steps) == pytest.approx(expected, rel=1e-4)
    with bench(task) as closed_loop:
        f = closed_loop.model.f
        assert (bool(f.graph), f.takes_arrays) == (is_compiled, takes_arrays)


def test_a_compiled_function_takes_the_branches_that_python_takes():
    def f(row):
        return task_plants.odds_and_ends(row[0], np.array(row[1:3]), row[3:], {})

    rows = np.random.default_rng(0).uniform(-1, 2, (200, 4))
    expected = np.array([f(row) for row in rows])
    Kernel(trace(f, 4, [vars(task_plants)]), 4, "once")(rows)
    assert rows[:, :2] == pytest.approx(expected, abs=1e-12)
    assert task_plants.np is np and "min" not in vars(task_plants)


@pytest.mark.parametrize(
    ("plant", "changes", "delay"),
    [
        ("task_plants:lag", ONE_STATE, 0),
        ("task_plants:lag", ONE_STATE, 2.3),
        ("task_plants:SCIPY_LAG", {}, 0.6),
        ("task_plants:SCIPY_STEPS", {}, 1),
        ("control_systems:TRANSFER", {}, 2),
        ("control_systems:SAMPLED", {}, 0),
        ("control_systems:NAMED", {}, 0),
        ("control_systems:NONLINEAR", ONE_STATE, 1.5),
    ],
)
def test_every_form_of_a_lag_with_dead_time_has_the_textbooks_step_response(plant, changes, delay):
    inputs = {"u": {"min": -2, "max": 2, "delay": delay}}
    task = write(**LAG | changes | {"plant": plant, "inputs": inputs})
    expected = 2 * (1 - np.exp(-(np.arange(11.0) - delay).clip(0) / 5))
    assert response(task, [1] * 10)[:, 0] == pytest.approx(expected, abs=1e-6)


def test_the_columns_inputs_reach_each_output_after_their_own_dead_times():
    found = response(f"env={ROOT}/examples/column.yaml", [[0.1, 0]] * 30)
    late = (np.arange(31.0)[:, None] - [1, 7]).clip(0)
    assert found == pytest.approx([1.28, 0.66] * (1 - np.exp(-late / [16.7, 10.9])), abs=1e-9)


def test_an_output_function_and_a_rate_limit_apply():
    changes = {"output": "task_plants:doubled", "inputs": {"u": {"min": -2, "max": 2, "rate": 0.1}}}
    found = response(write(**LAG | ONE_STATE | changes, plant="task_plants:lag"), [2])
    assert found[1, 0] == pytest.approx(2 * 2 * 0.1 * (1 - np.exp(-0.2)))


def test_the_jacobians_of_a_hanging_pendulum_are_those_of_linear_theory():
    changes = {"dt": 0.5, "duration": 20, "states": {"y": 0, "speed": 0}}
    with bench(write(**LAG | changes, plant="task_plants:pendulum")) as closed_loop:
        closed_loop.simulation.begin(scenarios.steady(closed_loop.task, 1, 1))
        closed_loop.simulation.step(np.array([[1e-3]]))
        found = closed_loop.model.jacobians([0.5], np.array([1e-5]))[0, 0].T
    step = expm(0.5 * np.array([[0, 1, 0], [-1, 0, 1], [0, 0, 0]]))
    assert found == pytest.approx(step[[0, 1, 0]], abs=1e-4)


def test_an_episode_follows_from_its_seed_and_only_training_varies_the_loop():
    with bench(write()) as closed_loop:
        many = scenarios.drawn(closed_loop.model, range(9))
        one = scenarios.drawn(closed_loop.model, [7])
        varied = scenarios.drawn(closed_loop.model, range(200), spread=1)
    assert all(map(np.array_equal, many.take(np.array([7]))[1:], one[1:]))
    assert (many.gain == 1).all() and not many.delay.any() and not many.load.any()
    assert (many.setpoints[0] != many.setpoints[-1]).all()
    assert [varied.gain.min(), varied.gain.max()] == pytest.approx([0.5, 2], abs=0.02)
    assert varied.delay.max() == pytest.approx(1.4, abs=0.02)


@pytest.fixture(params=[2, 3])
def fmu(request, tmp_path):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    import two_mass_fmu

    return f"env={two_mass_fmu.build(tmp_path, request.param)}"


def test_an_fmu_moves_as_its_equations_do_and_its_crash_is_a_message(fmu, tmp_path):
    torques = np.random.default_rng(0).uniform(-2, 2, 30)
    expected = response(f"env={ROOT}/examples/two_mass.yaml", torques)
    assert response(fmu, torques) == pytest.approx(expected, abs=2e-3)
    with pytest.raises(RunFailed, match=r"drive.fmu has crashed at time 0.05 \(SIGSEGV\)"):
        bench(fmu, "env.parameters.crash_at=0.045")
    with pytest.raises(BadInput, match=r"no variable inertya.*inertia"):
        bench(fmu, "env.parameters.inertya=1")


@pytest.mark.parametrize("fmu", [3], indirect=True)
def test_an_entry_of_an_fmus_array_is_named_from_one(fmu, tmp_path):
    file = tmp_path / "drive.yaml"
    file.write_text(file.read_text().replace("disturbances:", "  x[3]: {}\ndisturbances:"))
    found = response(fmu, [1] * 9)
    assert found[-1, 2] == found[-1, 1] > 0


def test_an_output_that_moves_only_late_is_not_taken_for_a_divergence():
    outputs = {"y": {"setpoint": [-1, 1]}, "z": {}}
    changes = {"states": {"y": 0, "z": 0}, "outputs": outputs, "plant": "task_plants:late_riser"}
    assert response(write(**LAG | changes), [0] * 30)[-1, 1] == pytest.approx(20**2 / 2)

import json
import re
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from scipy.signal import cont2discrete, lfilter
from task_plants import bench, response

import rltrain
from rltrain.cli.main import main
from rltrain.control.models.fitted import Fit
from rltrain.control.sysid import linear
from rltrain.control.sysid.data import Experiment
from rltrain.control.sysid.logged_pid import logged_controller
from rltrain.control.sysid.prediction import Predictor
from rltrain.control.sysid.simulation import Simulation, Windows
from rltrain.control.sysid.transfer import Channel, Transfer, state_space
from rltrain.control.task import Output
from rltrain.policy.base import Readings

ROWS = 400


def steps(seed, hold=30):
    return np.random.default_rng(seed).uniform(-1, 1, ROWS).repeat(hold)[:ROWS]


def lagged(u, pole, delay=0):
    return lfilter([0] * (1 + delay) + [1 - pole], [1, -pole], u)


def noise(seed, size=0.01):
    return np.random.default_rng(seed).normal(0, size, ROWS)


def save(name, **columns):
    table = np.column_stack([2 * np.arange(ROWS), *columns.values()])
    np.savetxt(name, table, "%.6g", ",", header=",".join(["time", *columns]), comments="")
    return name


def oven(name, seed):
    valve = 50 + 20 * steps(seed)
    temp = 80 + lagged(valve - 50, 0.85, 3)
    return save(name, valve=valve, temp=temp + noise(seed, 0.2), spare=temp + noise(9, 0.2))


@pytest.fixture(scope="module", autouse=True)
def _fewer_tries():
    general = {"TRIALS": 1, "STARTS": 2, "MOST_HIDDEN": 1, "ENSEMBLE_SIZE": 3, "ITERATIONS": 25}
    quoted = {"DRAWS": 5, "ROUNDS": 1, "QUICK_ITERATIONS": 4, "ITERATIONS": 10}
    with (
        mock.patch.multiple("rltrain.control.sysid.search", **general),
        mock.patch.multiple("rltrain.control.sysid.linear", **quoted),
        mock.patch("rltrain.control.sysid.results.plot_signals", return_value=b""),
    ):
        yield


def interval(text, name):
    found = re.search(rf"{name} \S+ \((\S+) to (\S+)\)", " ".join(text.split()))
    return tuple(map(float, found.groups()))


def assert_holds(text, name, true, within):
    low, high = interval(text, name)
    assert true - within < low <= true <= high < true + within, text


@pytest.fixture(scope="module")
def model(tmp_path_factory, _fewer_tries):
    folder = tmp_path_factory.mktemp("fit")
    log = oven(folder / "log.csv", 0)
    test = oven(folder / "test.csv", 1)
    names = ["inputs=[valve]", "outputs=[temp]"]
    assert main(["fit", str(log), *names, f"test={test}", f"to={folder}/oven"]) == 0
    return folder / "oven"


def test_it_finds_the_dead_time_the_gain_and_the_noise(model):
    found = json.loads((model / "model.json").read_text())
    best = found["members"][0]
    assert (found["format"], found["dt"], best["hidden"]) == (2, 2, [])
    assert found["loops"] == []  # The spare sensor must not pass for a setpoint.
    assert_holds((model / "fit.html").read_text(), "time constant", -2 / np.log(0.85), within=2)
    assert best["delays"] == pytest.approx([3], abs=0.1)
    assert found["noise"] == pytest.approx([0.2], rel=0.1)
    assert response(f"env={model}/task.yaml", [60] * 99)[-1] == pytest.approx(90, abs=0.1)
    assert len({str(member["linear"]) for member in found["members"]}) > 1


def test_the_test_log_is_simulated_to_its_noise(model):
    table = np.genfromtxt(model / "test.csv", delimiter=",", names=True)
    assert table.dtype.names == ("temp", "temp_model") and len(table) == ROWS
    assert np.std((table["temp"] - table["temp_model"])[50:]) < 0.22
    assert (model / "fit.html").read_text().count("<img") == 3


def test_its_task_file_trains_a_controller_for_the_true_plant(cli, model, quick_tuning):
    brief = ["steps=4", "hparams.batch_size=16", "eval.every=4", "eval.episodes=4"]
    assert "rests on a model" in cli(f"env={model}/task.yaml", *brief, "out=run").out
    policy = rltrain.load_policy("run")
    temp = 80.0
    on_the_way = [50.0] * 3
    for _ in range(200):
        on_the_way.append(policy([temp, 88])[0])
        temp += 0.15 * (on_the_way.pop(0) + 33 - temp)  # with a load that the log lacks
    assert temp == pytest.approx(88, abs=0.05)
    result = cli(f"env={model}/task.yaml", "env.outputs.temp.setpoint=[80,150]")
    assert result.code == 2 and "outside what the log covers" in result.err


def test_a_model_of_a_later_format_or_a_damaged_one_is_refused(cli, model):
    Path("task.yaml").write_text((model / "task.yaml").read_text())
    text = (model / "model.json").read_text()
    for changed, message in (
        (text.replace('"format": 2', '"format": 9'), "Upgrade rltrain"),
        (text[:99], "is damaged"),
    ):
        Path("model.json").write_text(changed)
        assert message in cli("env=task.yaml").err


def test_several_inputs_and_outputs_are_told_apart(cli):
    a = steps(0)
    b = steps(1, hold=23)
    y = lagged(a, 0.8) + lagged(b, 0.8, 2) / 2 + noise(2)
    z = -lagged(b, 0.6, 2) + noise(3)
    log = save("log.csv", a=a, b=b, y=y, z=z)
    assert cli("fit", log, "inputs=[a,b]", "outputs=[y,z]").code == 0
    found = response("env=model/task.yaml", [[0.5, -0.4]] * 60)[-1]
    assert found == pytest.approx([0.3, 0.4], abs=0.02)
    assert_holds(Path("model/fit.html").read_text(), "b to y: gain", 0.5, within=0.05)


@pytest.mark.parametrize("pole", [(), (0.0,), (-0.02,)])
def test_the_stored_model_responds_as_its_transfer_functions_do(pole):
    late = Channel(0.1, 5, lags=(4,), pair=(3, 0.4), lead=(-0.2,))
    transfers = [
        Transfer({0: Channel(0.2, 2, lags=(3,)), 1: Channel(-0.1, 1, lags=(6,))}, pole, ()),
        Transfer({0: late}, (), ()),
    ]
    u = np.column_stack([steps(0), steps(1)])[:80] * (np.arange(80) > 0)[:, None]
    model = state_space(transfers, [0, 0], inputs=2)
    windows = Windows.of([Experiment(u, 0 * u)], 80)
    y = Simulation(model, np.zeros((1, model.order)), windows).outputs
    for output, transfer in enumerate(transfers):
        predictor = Predictor(windows._replace(y=y), output, starts_at_rest=True)
        assert np.ptp(y[..., output]) > 0.05
        assert predictor.errors(transfer).free == pytest.approx(0, abs=1e-7)


def under_a_pi(plant, kp, ti, delay, setpoints, load):
    """Logs a plant whose input has a drifting load, and whose signals are both quantised."""
    numerator, denominator, _ = cont2discrete(plant, 2)
    state = np.zeros(len(denominator) - 1)
    drift = lagged(noise(4, load), 0.995)
    u, y = np.zeros((2, ROWS))
    integral = 0
    for t, error in enumerate(noise(5, 0.1)):
        y[t] = round(state[0] + error, 1)
        integral += kp * 2 / ti * (setpoints[t] - y[t])
        u[t] = round(kp * (setpoints[t] - y[t]) + integral, 1)
        arrived = (u[t - delay] if t >= delay else 0) + drift[t]
        _, state = lfilter(numerator[0], denominator, [arrived], zi=state)
    return save("log.csv", sp=setpoints, y=y, u=u)


def test_a_closed_loop_with_a_drift_gives_true_intervals_and_its_controller(cli, quick_tuning):
    log = under_a_pi(([2], [144, 30, 1]), 0.35, 28, 6, setpoints=20 * steps(0, 50), load=10)
    printed = cli("fit", log, "inputs=u", "outputs=y").out
    assert_holds(printed, "gain", 2, within=0.4)
    assert_holds(printed, "dead time", 12, within=5)
    delays = [2 * model.delays[0] for model in Fit.read(Path("model")).ensemble]
    assert (min(delays), max(delays)) == pytest.approx(interval(printed, "dead time"), abs=0.65)

    with bench("env=model/task.yaml") as closed_loop:
        controller = closed_loop.model.logged_controller()
    untracked = replace(closed_loop.task, outputs={"y": Output()})
    assert logged_controller(untracked, closed_loop.model.fit) is None
    brief = ["steps=1", "hparams.batch_size=4", "backend=torch", "eval.episodes=0"]
    assert "that of the controller that made the log" in cli("env=model/task.yaml", *brief).out
    _, setpoints, y, u = np.loadtxt(log, delimiter=",", skiprows=1).T
    # The second episode runs into its bound, and must leave it at once when the error turns.
    high = np.where(np.arange(ROWS) < ROWS - 1, 100, -20)
    rows = np.transpose([[y, setpoints], [0 * y, high]], (2, 0, 1))
    # The logged controller began with an empty integrator, and met no bound.
    controller.law = controller.law._replace(bias=0)
    controller.low, controller.high = (-30, 30)
    actions = np.array([controller.act(Readings(row, None))[:, 0] for row in rows])
    assert actions[:, 0] == pytest.approx(u, abs=0.3)
    assert actions[-2, 1] == 30 and actions[-1, 1] < 0


def test_an_unstable_plant_is_found_from_its_loop(cli):
    log = under_a_pi(([0.5], [100, -1]), 7, 150, 6, setpoints=4 * steps(0, 80), load=3)
    printed = cli("fit", log, "inputs=u", "outputs=y").out
    assert "unstable" in printed
    assert_holds(printed, "time constant", -100, within=20)


def one_step(left_over=0):
    """The input steps between the first two rows, which share a time."""
    u = 50 * (np.arange(ROWS) > 0)
    y = 21 + 0.7 * lagged(u, 0.98, 4) + left_over * 0.98 ** np.arange(ROWS) + noise(0, 0.1)
    table = np.column_stack([(np.arange(ROWS) - 1).clip(0), u, y])
    np.savetxt("log.csv", table, "%.6g", ",", header="time,u,y", comments="")
    return "log.csv"


def test_one_step_at_the_start_gives_the_gain(cli):
    printed = cli("fit", one_step(), "inputs=u", "outputs=y", "dt=2").out
    assert_holds(printed, "gain", 0.7, within=0.02)
    assert "steady state before the log" in printed
    fit = Fit.read(Path("model"))
    for model in fit.ensemble:
        gain = -np.linalg.solve(model.linear[:, :-2], model.linear[:, -2])[0]
        assert gain * fit.scale[1] / fit.scale[0] == pytest.approx(0.7, abs=0.02)


@pytest.mark.parametrize("left_over", [10, -10])
def test_one_step_on_a_plant_that_was_still_moving_is_refused(cli, left_over):
    result = cli("fit", one_step(left_over), "inputs=u", "outputs=y")
    assert result.code == 2 and "does not determine the gain" in result.err


def test_a_drift_does_not_turn_the_gain_of_one_of_five_inputs():
    gains = np.array([1, -0.8, 0.6, 0.5, -0.5])
    u = np.column_stack([steps(k, hold=11 + 4 * k) for k in range(5)])
    y = lagged(u @ gains, 0.8, 1) + noise(0, 0.02).cumsum() + noise(1, 0.03)
    predictor = Predictor(Windows.of([Experiment(u, y[:, None])], ROWS), 0)
    found = linear.search(predictor, linear.first_fit(predictor, 150).transfer, 150).transfer
    channels = [found.channels[place] for place in range(5)]
    assert [channel.gain for channel in channels] == pytest.approx(gains, abs=0.15)
    assert not found.pole and max(max(channel.lags) for channel in channels) < 20


def test_a_ringing_plant_gets_its_period_without_the_slow_search_for_a_network(cli):
    numerator, denominator, _ = cont2discrete(([1], [(70 / np.pi) ** 2, 2.2, 1]), 2)
    y = lfilter(numerator[0], denominator, steps(0)) + noise(0)
    printed = cli("fit", save("log.csv", u=steps(0), y=y), "inputs=u", "outputs=y").out
    assert_holds(printed, "period of", 140.17, within=2)
    assert "nonlinear" not in printed


def test_a_nonlinear_part_is_added_where_it_helps(cli):
    for name, u in (("log.csv", steps(0, hold=12)), ("test.csv", 0.9 * steps(1))):
        save(name, u=u, y=lagged(np.tanh(3 * u), 0.7) + noise(0))
    assert "nonlinear part" in cli("fit", "log.csv", "inputs=u", "outputs=y", "test=test.csv").out
    measured, simulated = np.loadtxt("model/test.csv", delimiter=",", skiprows=51).T
    assert np.std(measured - simulated) < 0.03


def regulated():
    """A loop whose setpoint stands still."""
    u, y = np.zeros((2, ROWS))
    for t, push in enumerate(noise(0, 0.1)[:-1]):
        y[t + 1] = 0.9 * y[t] + 0.1 * u[t] + push
        u[t + 1] = -2 * y[t + 1]
    return {"u": u, "y": y}


def unsettled():
    """One step, while the output still rings from an earlier one."""
    u = 1.0 * (np.arange(ROWS) > 0)
    return {"u": u, "y": lagged(u, 0.98) + np.cos(np.arange(ROWS) / 9) * 0.98 ** np.arange(ROWS)}


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"u": np.ones(ROWS), "y": noise(0)}, "u never moved"),
        (regulated(), "u moved only in response to the outputs"),
        ({"u": steps(0), "y": lagged(noise(1, 1), 0.9)}, "No model was found that predicts y"),
        (unsettled(), "does not determine the gain from the inputs to y"),
    ],
)
def test_a_log_that_cannot_give_a_model_is_refused_with_the_experiment(cli, columns, message):
    result = cli("fit", save("log.csv", **columns), "inputs=u", "outputs=y")
    assert result.code == 2 and message in result.err and "step each input" in result.err
    assert not Path("model").exists()

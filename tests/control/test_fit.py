import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from scipy.signal import lfilter
from task_plants import response

import rltrain
from rltrain.cli.main import main

ROWS = 600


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
    return save(name, valve=valve, temp=80 + lagged(valve - 50, 0.85, 3) + noise(seed, 0.2))


@pytest.fixture(scope="module", autouse=True)
def _fewer_tries():
    with mock.patch.multiple("rltrain.control.sysid.search", STARTS=4, KEPT=2, ENSEMBLE_SIZE=4):
        yield


@pytest.fixture(scope="module")
def model(tmp_path_factory, _fewer_tries):
    folder = tmp_path_factory.mktemp("fit")
    log = oven(folder / "log.csv", 0)
    test = oven(folder / "test.csv", 1)
    names = ["inputs=[valve]", "outputs=[temp]"]
    assert main(["fit", str(log), *names, f"test={test}", f"to={folder}/oven"]) == 0
    return folder / "oven"


def test_it_finds_the_order_the_dead_time_the_gain_and_the_noise(model):
    found = json.loads((model / "model.json").read_text())
    best = found["members"][0]
    assert (found["format"], found["dt"], len(best["linear"]), best["hidden"]) == (1, 2, 1, [])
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
    assert "reached on a model" in cli(f"env={model}/task.yaml", *brief, "out=run").out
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
        (text.replace('"format": 1', '"format": 9'), "Upgrade rltrain"),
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


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"u": np.ones(ROWS), "y": noise(0)}, "u never moved"),
        (regulated(), "u only ever answered the outputs"),
        ({"u": steps(0), "y": lagged(noise(1, 1), 0.9)}, "No model was found that foresees y"),
    ],
)
def test_a_log_that_cannot_give_a_model_is_refused_with_the_experiment(cli, columns, message):
    result = cli("fit", save("log.csv", **columns), "inputs=u", "outputs=y")
    assert result.code == 2 and message in result.err and "step each input" in result.err
    assert not Path("model").exists()

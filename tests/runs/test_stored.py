"""What a released version stored must open, whole, for ever. See tests/stored/README.md."""

import csv
import json
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import toy_networks
import yaml
from helpers import ROOT, checkpoint, files, summary, tiny
from shortcuts import without_drawing

import rltrain

STORED = ROOT / "tests/stored"
# For each format and run, this has what the release answered before and after it finished the run.
EXPECTED = {n: json.loads((STORED / f"format-{n}/resumed.json").read_text()) for n in (1, 2, 3)}
RUNS = [(version, name) for version in EXPECTED for name in EXPECTED[version]]
# Another CPU or backend rounds differently, and the updates add that up.
TOLERANCE = {1: 2e-3, 2: 5e-3, 3: 5e-3}
# An ONNX export takes seconds, so one run of each kind of policy has it. The others go to C.
TO_ONNX = {
    (1, "td3"),
    (1, "td7"),
    (1, "her"),
    (1, "own-network"),
    (2, "history"),
    (2, "sac"),
    (2, "drqv2"),
    (2, "own-agent"),
    (3, "xqc"),
    (3, "task-equations"),
}
SWEPT = ("network.hidden=[4,4]", "eval.every=30", "eval.episodes=1", "steps=60")
# The changelog gives these for repeating a command of format 3's preset=auto.
EARLIER_AUTO = """noise=holding network.activation=relu hparams.updates_per_step=1 hparams.recency=0
    hparams.min_q=always hparams.tanh_penalty=0 hparams.buffer_size=10000"""
SWEEP_COMMANDS = {
    1: tiny(*SWEPT),
    3: [
        *EARLIER_AUTO.split(),
        "env=stored_plants:Tank",
        "network.hidden=[4,4]",
        "hparams.batch_size=16",
        "eval.episodes=1",
        "steps=60",
    ],
}


@pytest.fixture(autouse=True)
def _in_a_copy_of_the_format(version, monkeypatch, _in_an_empty_folder):
    shutil.copytree(STORED / f"format-{version}", ".", dirs_exist_ok=True)
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    sys.modules.pop("stored_plants", None)  # The next test imports its own copy.


def actions_of(version, name):
    """Plays the run's policy on the observations for which its format has stored the answers."""
    config = yaml.safe_load(Path(name, "config.yaml").read_text())
    actor = toy_networks.Actor if config["network"]["actor"] else None
    policy = rltrain.load_policy(name, actor)
    if version == 3:
        return [policy(obs) for obs in EXPECTED[version][name]["observations"]]
    env_id = "Pendulum-v1" if config["env"]["id"] == "none" else config["env"]["id"]
    env = gym.make(env_id, **config["env"]["kwargs"])
    obs, _ = env.reset(seed=0)
    if version == 1:
        return policy(obs)
    actions = []
    for _ in range(3):
        actions.append(policy(obs))
        obs = env.step(np.float32([0.5]))[0]
    return actions


def key_paths(state, prefix=""):
    for key, value in state.items():
        yield f"{prefix}{key}"
        holds_data = key in ("sums", "sizes", "last_returns", "normalizer")
        if isinstance(value, dict) and not holds_data:
            yield from key_paths(value, f"{prefix}{key}/")


def checkpoint_keys(name):
    paths = key_paths(checkpoint(name))
    return {key for key in paths if "champion/" not in key and "usage/" not in key}


def seeds_in(report):
    with Path(report).open() as file:
        return [row["seeds"] for row in csv.DictReader(file)]


@pytest.mark.parametrize(("version", "name"), [(1, "td3"), (1, "td7")])
@pytest.mark.parametrize("file", ["policy", "best"])
def test_both_policies_act_as_they_did(name, file):
    expected = json.loads(Path("actions.json").read_text())[name][file]
    action = rltrain.load_policy(f"{name}/{file}.safetensors")([0.6, 0.8, -1.0])
    np.testing.assert_allclose(action, expected, atol=1e-5)


@pytest.mark.parametrize(("version", "name"), RUNS)
def test_a_run_acts_as_it_did_and_resumes_to_where_its_release_took_it(version, name, cli):
    expected = EXPECTED[version][name]
    np.testing.assert_allclose(actions_of(version, name), expected["stored"], rtol=1e-6, atol=1e-5)
    rows = Path(name, "eval.csv").read_text()
    stopped_at = summary(name)["steps"]
    upgraded_keys = checkpoint_keys(name)

    result = cli("resume", name)

    assert f"Resuming at step {stopped_at}" in result.out
    assert "Changed" not in result.out
    inexact = "Warning: The resume may not be exact: the run was saved with backend=torch.\n"
    # That release's integrator rounded differently, so the episode in progress may not repeat.
    is_restarted = name == "task-td3" and result.err.endswith("all else is kept.\n")
    assert not result.err or is_restarted or (version == 1 and result.err == inexact)
    assert summary(name)["updates"] == expected["updates"]
    assert summary(name)["changes"] == []
    assert Path(name, "eval.csv").read_text().startswith(rows)
    if version == 1:  # An upgraded checkpoint has the keys that are written today.
        assert checkpoint_keys(name) == upgraded_keys
    finished = actions_of(version, name)
    np.testing.assert_allclose(
        finished, expected["finished"], atol=0.5 if is_restarted else TOLERANCE[version]
    )
    if "eval_return" in expected:
        assert summary(name)["eval_return"] == pytest.approx(expected["eval_return"], rel=5e-3)


@pytest.mark.parametrize(("version", "name"), RUNS)
def test_a_run_is_evaluated_and_exported_without_being_changed(version, name, cli, monkeypatch):
    monkeypatch.setattr("rltrain.control.scorer.SLOW_EPISODES", 6)  # A task's review is brief.
    monkeypatch.setattr("rltrain.control.margins.GRID_INTERVALS", (2,))
    before = files(name)
    if name == "td3-bc":  # It has no environment of its own, and so no best policy.
        assert "return" in cli("eval", name, "episodes=1", "env=Pendulum-v1").out
    else:
        for policy in ("latest", "best"):
            assert "return" in cli("eval", name, "episodes=1", f"policy={policy}").out
    if (version, name) in TO_ONNX:
        pytest.importorskip("onnxruntime")
        assert cli("export", name).code == 0
    else:
        assert cli("export", name, "to=policy.c").code == 0
    assert before.items() <= files(name).items()


@pytest.mark.parametrize("version", [1])
@without_drawing
def test_a_runs_config_goes_on_with_it_and_repeats_it_in_the_same_group(cli):
    names = list(EXPECTED[1])
    for name in names:
        command = ("--config-name", f"{name}/config.yaml", "backend=torch")  # It compiles nothing.
        assert cli(*command, "seed=1", f"out=new/{name}").code == 0
        assert "Resuming at step" in cli(*command, f"out={name}").out
    assert cli("report", *names, "new", "to=report").code == 0
    assert seeds_in("report/report.csv") == ["2"] * len(names)


@pytest.mark.parametrize("version", [2])
def test_a_run_gives_a_warm_start(cli):
    same = ("env=Pendulum-v1", "env.history=2", "network.hidden=[4,4]", "preset=auto")
    same += ("network.activation=relu",)
    assert cli(*tiny(*same, "init_from=history", "steps=41", "out=new")).code == 0


@pytest.mark.parametrize("version", SWEEP_COMMANDS)
def test_a_repeated_command_finds_its_run_finished(version, cli):
    assert "finished already" in cli(*SWEEP_COMMANDS[version], "seed=1", "out=sweep/seed-1").out


@pytest.mark.parametrize("version", SWEEP_COMMANDS)
@without_drawing
def test_a_sweep_takes_another_seed_into_the_same_group(version, cli):
    result = cli("-m", *SWEEP_COMMANDS[version], "seed=0,1,2", "out=sweep")
    assert result.code == 0
    assert "1 to run, 2 finished" in result.out
    assert seeds_in("sweep/report.csv") == ["3"]


@pytest.mark.parametrize("version", [1, 2])
@without_drawing
def test_a_study_goes_on(version, cli):
    optuna = pytest.importorskip("optuna")
    original = Path("study/study.db").read_bytes()
    result = cli("-m", *tiny(*SWEPT, "tune=td3", "hydra.sweeper.n_trials=3", "out=study"))
    assert result.code == 0
    assert "1 of 3 trials" in result.out
    assert "Best of 3" in result.out
    if version == 1:
        assert Path("study/study-before-upgrade.db").read_bytes() == original
    storage = "sqlite:///study/study.db"
    (name,) = optuna.get_all_study_names(storage)
    first, _, last = optuna.load_study(study_name=name, storage=storage).trials
    assert first.distributions == last.distributions
    assert first.value is not None

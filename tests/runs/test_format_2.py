"""What commit 8572782 stored must open, whole, for ever. See tests/stored/README.md."""

import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import yaml
from helpers import ROOT, summary, tiny

import rltrain

STORED = ROOT / "tests/stored/format-2"
RESUMED = json.loads((STORED / "resumed.json").read_text())
each_run = pytest.mark.parametrize("name", RESUMED)


@pytest.fixture(autouse=True)
def _copies(_in_an_empty_folder):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)


def first_actions(folder):
    policy = rltrain.load_policy(folder)
    task = yaml.safe_load(Path(folder, "config.yaml").read_text())["env"]
    name = "Pendulum-v1" if task["id"] == "none" else task["id"]
    env = gym.make(name, **task["kwargs"])
    obs, actions = env.reset(seed=0)[0], []
    for _ in range(3):
        actions.append(policy(obs))
        obs = env.step(np.float32([0.5]))[0]
    return actions


@each_run
def test_a_run_acts_as_it_did_and_resumes_to_where_its_release_took_it(name, cli):
    np.testing.assert_allclose(first_actions(name), RESUMED[name]["stored"], atol=1e-5)
    rows = Path(name, "eval.csv").read_text()
    result = cli("resume", name)
    assert "Resuming at step 75" in result.out and "Changed" not in result.out and not result.err
    assert (summary(name)["updates"], summary(name)["changes"]) == (RESUMED[name]["updates"], [])
    assert Path(name, "eval.csv").read_text().startswith(rows)
    # Another CPU rounds differently.
    np.testing.assert_allclose(first_actions(name), RESUMED[name]["finished"], atol=5e-3)


@each_run
def test_a_run_is_evaluated_and_exported_without_being_changed(name, cli):
    before = {file: file.read_bytes() for file in Path(name).iterdir()}
    plant = ["env=Pendulum-v1"] if name == "td3-bc" else []
    assert "return" in cli("eval", name, "episodes=2", *plant).out
    pytest.importorskip("onnxruntime")
    assert cli("export", name).code == 0
    assert all(file.read_bytes() == data for file, data in before.items())


def test_a_run_gives_a_warm_start(cli):
    same = ("env=Pendulum-v1", "env.history=2", "network.hidden=[4,4]", "preset=auto")
    assert cli(*tiny(*same, "init_from=history", "out=new")).code == 0


def test_a_study_goes_on(cli):
    optuna = pytest.importorskip("optuna")
    same = ("network.hidden=[4,4]", "eval.every=30", "eval.episodes=1", "steps=60", "tune=td3")
    result = cli("-m", *tiny(*same, "hydra.sweeper.n_trials=3", "out=study"))
    assert result.code == 0 and "1 of 3 trials" in result.out and "Best of 3" in result.out
    (study,) = optuna.get_all_study_summaries("sqlite:///study/study.db")
    assert study.n_trials == 3

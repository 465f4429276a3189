"""What commit 95f12c9 stored must open, whole, for ever. See tests/stored/README.md."""

import csv
import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import toy_networks
import yaml
from helpers import ROOT, tiny

import rltrain

STORED = ROOT / "tests/stored/format-1"
RESUMED = json.loads((STORED / "resumed.json").read_text())
SWEPT = ("network.hidden=[4,4]", "eval.every=30", "eval.episodes=1", "steps=60")
each_run = pytest.mark.parametrize("name", RESUMED)


def stored(name):
    return shutil.copytree(STORED / name, Path(name))


def first_action(folder):
    config = yaml.safe_load((folder / "config.yaml").read_text())
    policy = rltrain.load_policy(folder, config["network"]["actor"] and toy_networks.Actor)
    return policy(gym.make(config["env"]["id"]).reset(seed=0)[0])


@pytest.mark.parametrize("name", ["td3", "td7"])
@pytest.mark.parametrize("file", ["policy", "best"])
def test_both_policies_act_as_they_did(name, file):
    expected = json.loads((STORED / "actions.json").read_text())[name][file]
    action = rltrain.load_policy(STORED / name / f"{file}.safetensors")([0.6, 0.8, -1.0])
    np.testing.assert_allclose(action, expected, atol=1e-5)


@each_run
def test_a_run_resumes_to_where_its_release_took_it(name, cli):
    folder = stored(name)
    np.testing.assert_allclose(first_action(folder), RESUMED[name]["stored"], atol=1e-5)
    rows = (folder / "eval.csv").read_text()
    result = cli("resume", folder)
    assert "Resuming at step" in result.out and "Changed" not in result.out
    assert (
        result.err
        == "Warning: The resume may not be exact: the run was saved with backend=torch.\n"
        or not result.err
    )
    summary = json.loads((folder / "summary.json").read_text())
    assert (summary["updates"], summary["changes"]) == (RESUMED[name]["updates"], [])
    assert (folder / "eval.csv").read_text().startswith(rows)
    # Another CPU or backend rounds differently.
    np.testing.assert_allclose(first_action(folder), RESUMED[name]["finished"], atol=2e-3)


@each_run
def test_a_run_is_evaluated_and_exported_without_being_changed(name, cli):
    before = {file: file.read_bytes() for file in stored(name).iterdir()}
    for policy in ("latest", "best"):
        assert "return" in cli("eval", name, "episodes=2", f"policy={policy}").out
    pytest.importorskip("onnxruntime")
    assert cli("export", name).code == 0
    assert all(file.read_bytes() == data for file, data in before.items())


@each_run
def test_a_runs_config_goes_on_with_it_and_repeats_it_in_the_same_group(name, cli):
    config = stored(name) / "config.yaml"
    assert cli("--config-name", config, "seed=1", "out=new").code == 0
    assert "Resuming at step" in cli("--config-name", config, f"out={name}").out
    assert cli("report", name, "new", "to=report").code == 0
    with Path("report/report.csv").open() as file:
        assert [row["seeds"] for row in csv.DictReader(file)] == ["2"]


def test_a_repeated_command_finds_its_run_finished(cli):
    stored("sweep")
    assert "finished already" in cli(*tiny(*SWEPT, "seed=1", "out=sweep/seed-1")).out


def test_a_sweep_takes_another_seed_into_the_same_group(cli):
    stored("sweep")
    result = cli("-m", *tiny(*SWEPT, "seed=0,1,2", "out=sweep"))
    assert result.code == 0 and "1 to run, 2 finished" in result.out
    with Path("sweep/report.csv").open() as file:
        assert [row["seeds"] for row in csv.DictReader(file)] == ["3"]


def test_a_study_goes_on(cli):
    optuna = pytest.importorskip("optuna")
    stored("study")
    original = Path("study/study.db").read_bytes()
    result = cli("-m", *tiny(*SWEPT, "tune=td3", "hydra.sweeper.n_trials=3", "out=study"))
    assert result.code == 0 and "1 of 3 trials" in result.out and "Best of 3" in result.out
    assert Path("study/study-before-upgrade.db").read_bytes() == original
    first, _, last = optuna.load_study(
        study_name="rltrain", storage="sqlite:///study/study.db"
    ).trials
    assert first.distributions == last.distributions and first.value is not None

import json
import shlex
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import yaml
from helpers import ROOT, tiny, toy, train

import rltrain
from rltrain.config.yaml_files import escaped
from rltrain.runs import evaluations
from rltrain.runs.folder import new_folder


def test_help_does_not_wait_for_torch():
    code = "from rltrain.cli.main import *; main(['-h']); assert 'torch' not in sys.modules"
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0 and "rltrain resume" in result.stdout


@pytest.mark.parametrize("command", ["eval", "export", "fit", "record", "report"])
def test_a_commands_help_names_each_of_its_keys(command, cli):
    keys = yaml.safe_load((ROOT / f"configs/commands/{command}.yaml").read_text())
    shown = cli(command, "--help").out
    assert [key for key in keys if f"{key}=" not in shown] == []


def test_training_from_python_leaves_the_documented_files():
    summary = rltrain.train(tiny())
    folder = Path(summary["folder"])
    names = {"config.yaml", "eval.csv", "summary.json", "policy.safetensors", "best.safetensors"}
    assert folder.parent.name == "outputs" and names < {file.name for file in folder.iterdir()}
    assert json.loads((folder / "summary.json").read_text())["steps"] == summary["steps"] == 120
    header = (folder / "eval.csv").read_text().splitlines()[0]
    assert header == "step,return_mean,return_std,length_mean,success_rate"
    assert [row.step for row in evaluations.read(folder / "eval.csv")] == [50, 100, 120]
    assert summary["steps_per_second"] > 0 and summary["precision"] == "fp32"
    with pytest.raises(rltrain.BadInput):
        rltrain.train(["steps=0"])


def test_the_printed_commands_can_be_pasted(cli):
    name = "it's [bold]a=b,c $HOME ${x}"
    printed = cli(*tiny(f"out={escaped(name)}")).out.splitlines()[-2]
    assert shlex.split(printed) == ["rltrain", "eval", name] and cli("eval", name).code == 0


def test_runs_started_in_one_second_get_their_own_folders():
    assert len({new_folder("a/b") for _ in range(5)}) == 5


def test_eval_gives_the_return_of_the_loaded_policy(cli):
    train("run", toy("Sloppy"))
    policy = rltrain.load_policy("run")
    env = gym.make("toy/Aim-v0", scale=100)
    returns = []
    for seed in range(1000, 1005):
        obs, _ = env.reset(seed=seed)
        rewards = []
        for _ in range(10):
            obs, reward, *_ = env.step(policy(obs))
            rewards.append(reward)
        returns.append(sum(rewards))
    out = cli("eval", "run", "episodes=5", "env.kwargs.scale=100").out
    margin = 2.776 * np.std(returns, ddof=1) / 5**0.5
    mean, low = (float(word) for word in out.split("return")[1].split()[:4:3])
    assert (mean, low) == pytest.approx((np.mean(returns), np.mean(returns) - margin), rel=0.005)
    assert "success" in out and "The best policy" in cli("eval", "run", "policy=best").out
    assert "was trained for" in cli("eval", "run", "env=Pendulum-v1").err

import json
import shlex
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import ROOT, tiny, toy, train
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

import rltrain
from rltrain.cli.help import PAGES
from rltrain.runs import evaluations
from rltrain.runs.folder import new_folder


def test_help_does_not_wait_for_torch():
    code = "from rltrain.cli.main import *; main(['-h']); assert 'torch' not in sys.modules"
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0 and "rltrain resume" in result.stdout


@pytest.mark.parametrize("command", PAGES)
def test_each_command_has_a_page(cli, command):
    assert cli(command, "--help") == (0, PAGES[command] + "\n", "")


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
    printed = cli(*tiny(f"out={name}")).out.splitlines()[-2]
    assert shlex.split(printed) == ["rltrain", "eval", name] and cli("eval", name).code == 0


def test_runs_started_in_one_second_get_their_own_folders():
    assert len({new_folder("a/b") for _ in range(5)}) == 5


def test_hyperparameters_are_in_the_runs_own_events():
    train("run", "hparams.gamma=0.7")
    (content,) = EventAccumulator("run").Reload().PluginTagToContent("hparams").values()
    assert (
        metadata.parse_session_start_info_plugin_data(content).hparams["hparams.gamma"].number_value
        == 0.7
    )


def test_eval_gives_the_return_of_the_loaded_policy(cli):
    train("run", toy("Sloppy"))
    policy, env, returns = rltrain.load_policy("run"), gym.make("toy/Aim-v0", scale=100), []
    for seed in range(1000, 1005):
        obs, rewards = env.reset(seed=seed)[0], []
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


def test_videos(cli):
    imageio = pytest.importorskip("imageio.v2")
    assert train("run", toy("Painted"), "eval.video=true", "eval.every=500")["warnings"] == []
    (event,) = EventAccumulator("run").Reload().Tensors("eval/video")
    assert event.tensor_proto.string_val[2].startswith(b"GIF")
    assert cli("eval", "run", "episodes=1", "video=true").code == 0
    assert len(imageio.mimread("run/policy.mp4")) == 10


def test_a_video_that_cannot_be_made_never_fails_the_run():
    pytest.importorskip("imageio")
    summary = train("run", "eval.video=true")
    (warning,) = summary["warnings"]
    assert summary["status"] == "finished" and "render_mode='rgb_array'" in warning


@pytest.mark.parametrize("name", ["Kelvin", "Nested", "Grid", "Lopsided"])
def test_an_exported_policy_takes_raw_observations_and_gives_real_actions(cli, name):
    onnxruntime = pytest.importorskip("onnxruntime")
    train("run", toy(name), "network.normalize_obs=true", "hparams.actor_lr=0.02")
    assert cli("export", "run", "to=deploy/p.onnx").code == 0
    (file,) = Path("deploy").iterdir()
    env, policy = gym.make(f"toy/{name}-v0").unwrapped, rltrain.load_policy("run")
    raw = [env.reset(seed=seed)[0] for seed in range(7)]
    batch = np.float32([gym.spaces.flatten(env.observation_space, obs) for obs in raw])
    (actions,) = onnxruntime.InferenceSession(file).run(["action"], {"observation": batch})
    np.testing.assert_allclose(actions, [policy(obs) for obs in raw], rtol=1e-4, atol=1e-5)
    assert all(env.action_space.contains(action) for action in actions)
    assert str(ROOT).encode() not in file.read_bytes()

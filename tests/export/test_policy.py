from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import toy_networks
from helpers import OWN_NETWORKS, ROOT, toy, train
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import rltrain
from rltrain.runs import tensor_file
from rltrain.support.errors import BadInput


def test_load_policy_never_imports_what_a_file_names(tmp_path):
    train("run", *OWN_NETWORKS)
    state = tensor_file.load(tmp_path / "run/policy.safetensors", "policy")
    state["settings"]["network"]["actor"]["_target_"] = "planted.Actor"
    tensor_file.save(tmp_path / "other.safetensors", "policy", state)
    (tmp_path / "planted.py").write_text("raise SystemExit('imported')")
    with pytest.raises(BadInput, match="actor=YourActor"):
        rltrain.load_policy("other.safetensors")
    assert rltrain.load_policy("other.safetensors", actor=toy_networks.Actor)([0.1]).shape == (1,)


def test_a_policy_says_that_it_takes_no_batch():
    train("run", "steps=41")
    with pytest.raises(BadInput, match="one observation"):
        rltrain.load_policy("run")(np.zeros((4, 1)))


def test_videos(cli):
    imageio = pytest.importorskip("imageio.v2")
    assert train("run", toy("Painted"), "eval.video=true", "eval.every=500")["warnings"] == []
    (event,) = EventAccumulator("run").Reload().Tensors("eval/video")
    assert event.tensor_proto.string_val[2].startswith(b"GIF")
    assert cli("eval", "run", "episodes=1", "video=true").code == 0
    assert len(imageio.mimread("run/policy.mp4")) == 11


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
    env = gym.make(f"toy/{name}-v0").unwrapped
    policy = rltrain.load_policy("run")
    raw = [env.reset(seed=seed)[0] for seed in range(7)]
    batch = np.float32([gym.spaces.flatten(env.observation_space, obs) for obs in raw])
    (actions,) = onnxruntime.InferenceSession(file).run(["action"], {"observation": batch})
    np.testing.assert_allclose(actions, [policy(obs) for obs in raw], rtol=1e-4, atol=1e-5)
    assert all(env.action_space.contains(action) for action in actions)
    assert str(ROOT).encode() not in file.read_bytes()


def test_an_evaluations_recorded_policy_gives_the_same_bits():
    train("run", "preset=auto", "steps=42", "graphs=false")
    plain = rltrain.load_policy("run")
    recorded = rltrain.load_policy("run")
    recorded.allow_recording()
    for inputs in np.random.default_rng(0).normal(size=(110, 2, 1)).astype(np.float32):
        assert recorded.outputs(inputs).tobytes() == plain.outputs(inputs).tobytes()
    assert recorded.graphs and not plain.graphs

"""Tests that need a GPU. scripts/gpu-check runs them."""

import numpy as np
import pytest
import torch
from helpers import LEARN, OWN_NETWORKS, PIXELS, SEEN, SHAPED, filled_learner, outcome, toy, train

import rltrain
from rltrain.training import device

pytestmark = pytest.mark.cuda
VARIANTS = [
    ("algo=td3",),
    tuple(SHAPED),
    ("algo=ddpg", "network.normalize_obs=true", "network.layer_norm=true"),
    ("replay=lap", "precision=bf16"),
    ("algo=td7", "algo.target_every=5"),
    ("algo=sac",),
    (*PIXELS, toy("Dot")),
    ("algo._target_=own_agents.Noisy",),
]


@pytest.mark.parametrize("variant", VARIANTS, ids=" ".join)
def test_graphs_give_the_eager_result(variant):
    recorded, eager = (
        filled_learner("device=cuda", *variant, f"graphs={on}") for on in (True, False)
    )
    for _ in range(12):
        recorded.update()
        eager.update()
    assert len(recorded.graphs) >= 1
    torch.testing.assert_close(recorded.agent.state_dict(), eager.agent.state_dict())
    obs = np.ones((1, 3 * SEEN.observed if "algo=drqv2" in variant else 3), np.float32)
    np.testing.assert_allclose(recorded.act(obs), eager.act(obs), atol=1e-5)


@pytest.mark.parametrize(
    "variant",
    [*VARIANTS, (toy("Reach"), "replay=her", "env.num_envs=2")],
    ids=" ".join,
)
def test_resume_is_exact(variant, tmp_path):
    summary = train("whole", "device=cuda", *variant)
    assert summary["graphs"] and summary["device"] == "cuda:0"
    train("broken", "device=cuda", *variant, stop_at=73)
    train("broken", "device=cuda", *variant)
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")


@pytest.mark.parametrize(("first", "then"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_run_moves_between_gpu_and_cpu(first, then):
    train("run", *LEARN, f"device={first}", stop_at=600)
    summary = train("run", *LEARN, f"device={then}")
    assert summary["eval_return"] > -0.15 and "not exact" in summary["warnings"][0]
    assert rltrain.load_policy("run")([0.3]) == pytest.approx(0.3, abs=0.15)


def test_the_users_own_networks_train():
    assert train("run", "device=auto", *OWN_NETWORKS)["device"] == "cuda:0"


def test_a_network_that_cannot_be_captured_trains_eagerly(tmp_path):
    nosy = ("device=cuda", "network.critic._target_=toy_networks.NosyCritic")
    summary = train("fallback", *nosy)
    train("eager", *nosy, "graphs=false")
    assert not summary["graphs"] and "a compiled graph" in summary["warnings"][0]
    assert outcome(tmp_path / "fallback") == outcome(tmp_path / "eager")


def test_a_recording_that_differs_is_caught(monkeypatch):
    monkeypatch.setattr(device, "CUDA", device.CUDA._replace(record=lambda *_: lambda: None))
    assert (
        "differs from the eager"
        in train("run", "device=cuda", "hparams.warmup_steps=0")["warnings"][0]
    )

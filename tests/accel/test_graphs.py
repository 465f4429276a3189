"""Recorded updates. All that a CUDA graph relies on is checked here, without a GPU."""

import copy
import random

import pytest
import torch
from helpers import fail, filled_learner, outcome, settings, train
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rltrain.accel import graphs, products
from rltrain.accel.cuda_graph import assign_lanes
from rltrain.accel.products import Tuning
from rltrain.accel.recording import Recording
from rltrain.agents.base import Phase
from rltrain.training import build
from rltrain.training.hardware import Hardware

VARIANTS = [
    ("algo=td3",),
    (
        "algo=ddpg",
        "network.normalize_obs=true",
        "network.layer_norm=true",
        "network.activation=gelu",
    ),
    ("replay=lap", "precision=bf16", "network.activation=leaky_relu"),
    ("algo=td7", "algo.target_every=3", "algo.embedding=8"),
]
each_variant = pytest.mark.parametrize("variant", VARIANTS, ids=" ".join)


def identical(a, b):
    states = [{k: v for k, v in state.items() if k != "device"} for state in (a, b)]
    torch.testing.assert_close(*states, rtol=0, atol=0)


@each_variant
def test_a_replay_is_bit_identical_to_the_eager_update(variant, capfd):
    replayed, eager = filled_learner(*variant), filled_learner(*variant, "graphs=false")
    for _ in range(8):
        replayed.update()
        eager.update()
    assert replayed.graphs and not eager.graphs and not capfd.readouterr().err
    identical(replayed.state_dict(), eager.state_dict())


def test_onednn_products_are_replayed_too():
    tuning = Tuning(onednn=products._has_onednn())
    pair = [
        filled_learner("network.hidden=[128,128]", f"graphs={g}", tuning=tuning)
        for g in (True, False)
    ]
    for learner in pair * 4:
        learner.update()
    identical(*(learner.state_dict() for learner in pair))


@each_variant
def test_any_order_that_the_lanes_allow_gives_the_same_update(variant):
    learner = filled_learner(*variant, "graphs=false")
    learner.update()
    start = copy.deepcopy(learner.state_dict())
    with learner.tuned, Recording() as recording:
        learner._update(Phase(actor=True, targets=True))
    expected = copy.deepcopy(learner.state_dict())
    with learner.tuned, torch.inference_mode():
        steps = recording.steps(reuse_memory=False)
    plan = assign_lanes(recording.dependencies(), 8)

    for rng in map(random.Random, range(10)):
        learner.load_state_dict(copy.deepcopy(start))
        with learner.tuned, torch.inference_mode():
            for step in steps:  # leaves wrong values in the scratch memory
                step()
        learner.load_state_dict(copy.deepcopy(start))
        queues = [[i for i, (lane, _) in enumerate(plan) if lane == n] for n in range(8)]
        rng.shuffle(queues)
        done = []
        while ready := [q for q in queues if q and set(plan[q[0]][1]) <= set(done)]:
            done.append(ready[0].pop(0))
        assert done != sorted(done) == list(range(len(steps)))
        with learner.tuned, torch.inference_mode():
            for i in done:
                steps[i]()
        identical(learner.state_dict(), expected)


class OneDevice(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, torch.Tensor)]
        assert all(tensor.is_meta for tensor in tensors), op
        return result


@each_variant
def test_an_update_reads_nothing_on_the_host_and_mixes_no_devices(variant):
    """A meta tensor has no values, so reading one raises."""
    machine = Hardware(torch.device("meta"), Tuning(bf16="precision=bf16" in variant), 1)
    learner = build.learner(settings(*variant), 3, 2, machine, fail)
    with OneDevice():
        for _ in range(3):
            learner.update()
    assert learner.counts["loss/critic"] == 3


@pytest.mark.parametrize("broken", [lambda _: lambda: None, lambda _: torch.ones(2).item()])
def test_a_bad_recording_is_reported_and_changes_nothing(broken, monkeypatch, tmp_path):
    train("eager", "graphs=false")
    real = graphs._cpu_graph
    monkeypatch.setattr(
        graphs, "_cpu_graph", lambda f: (real if f.__class__.__name__ == "function" else broken)(f)
    )
    summary = train("fallback")
    assert len(summary["warnings"]) == 1 and not summary["graphs"]
    assert outcome(tmp_path / "fallback") == outcome(tmp_path / "eager")


def test_recording_refuses_a_host_read():
    with pytest.raises(RuntimeError, match="on the host"), Recording():
        torch.ones(1).item()

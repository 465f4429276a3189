"""Traced updates. All that a CUDA graph relies on is checked here, without a GPU."""

import random

import pytest
import torch
from helpers import PIXELS, SHAPED, empty_learner, filled_learner, outcome, train
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rltrain.agents.base import Phase
from rltrain.compiler.backends import torch as torch_backend
from rltrain.compiler.capture import Backend, CaptureFailed, Effects, capture
from rltrain.compiler.program import assign_lanes, dependencies, reuse_scratch
from rltrain.compiler.trace import trace
from rltrain.training import device

VARIANTS = [
    ("algo=td3",),
    (*SHAPED[1:], "hparams.reward_scale=3"),
    (
        "algo=ddpg",
        "network.normalize_obs=true",
        "network.layer_norm=true",
        "network.activation=gelu",
    ),
    ("replay=lap", "precision=bf16", "network.activation=leaky_relu"),
    ("algo=td7", "algo.target_every=3", "algo.embedding=8"),
    ("algo=sac", "hparams.cloning=1"),
    tuple(PIXELS),
]
each_variant = pytest.mark.parametrize("variant", VARIANTS, ids=" ".join)


def identical(a, b):
    torch.testing.assert_close(a.effects().snapshot(), b.effects().snapshot(), rtol=0, atol=0)


@each_variant
def test_a_recording_is_bit_identical_to_the_eager_update(variant, capfd):
    recorded = filled_learner(*variant, "backend=torch")
    eager = filled_learner(*variant, "graphs=false")
    for _ in range(8):
        recorded.update()
        eager.update()
    assert recorded.graphs and not eager.graphs and not capfd.readouterr().err
    identical(recorded, eager)


@each_variant
def test_any_order_that_the_lanes_allow_gives_the_same_update(variant):
    learner = filled_learner(*variant, "graphs=false")
    learner.update()
    effects = learner.effects()
    start = effects.snapshot()
    with learner.arithmetic:
        program = trace(lambda: learner._update(Phase(actor=True, targets=True)))
        expected = effects.snapshot()
        steps = torch_backend.bind(program)
    plan = assign_lanes(program, 8)

    for rng in map(random.Random, range(10)):
        effects.restore(expected)
        with learner.arithmetic, torch.inference_mode():
            for step in steps:  # leaves wrong values in the scratch memory
                step()
        effects.restore(start)
        queues = [[i for i, (lane, _) in enumerate(plan) if lane == n] for n in range(8)]
        rng.shuffle(queues)
        done = []
        finished = set()
        while any(queues):
            ready = next(q for q in queues if q and finished.issuperset(plan[q[0]][1]))
            done.append(ready.pop(0))
            finished.add(done[-1])
        assert done != sorted(done) == list(range(len(steps)))
        with learner.arithmetic, torch.inference_mode():
            for i in done:
                steps[i]()
        torch.testing.assert_close(effects.snapshot(), expected, rtol=0, atol=0)


class OneDevice(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, torch.Tensor)]
        assert all(tensor.is_meta for tensor in tensors), op
        return result


@each_variant
def test_an_update_reads_nothing_on_the_host_and_mixes_no_devices(variant):
    """A meta tensor has no values, so reading one raises."""
    learner = empty_learner(*variant, device=torch.device("meta"), backends=[])
    with OneDevice():
        for _ in range(3):
            learner.update()
    assert learner.meter.counts["loss/critic"] == 3


@pytest.mark.parametrize("broken", [lambda _: lambda: None, lambda _: torch.ones(2).item()])
def test_a_bad_recording_is_reported_and_changes_nothing(broken, monkeypatch, tmp_path):
    train("eager", "graphs=false")
    real = torch_backend.record

    def record(function, generators, opaque):
        is_update = bool(generators)
        return real(function, generators, opaque) if not is_update else broken(function)

    monkeypatch.setattr(device, "TORCH", Backend("torch", record))
    summary = train("fallback", "backend=torch")
    assert len(summary["warnings"]) == 1 and not summary["graphs"]
    assert outcome(tmp_path / "fallback") == outcome(tmp_path / "eager")


def test_recording_refuses_a_host_read():
    with pytest.raises(RuntimeError, match="on the host"):
        trace(torch.ones(1).item)


def test_a_program_is_plain_data_that_passes_read_and_rewrite():
    x = torch.ones(4)
    y = torch.zeros(2, 4)
    program = trace(lambda: (y[0].copy_(x.exp().sin().cos()), y[1].add_(x)))
    names = [op.operator.overloadpacket.__name__ for op in program.ops]
    assert names == ["exp", "sin", "cos", "copy_", "add_"]
    assert dependencies(program) == [set(), {0}, {1}, {2}, set()]
    exp, sin, cos, *_ = (op.writes[0].buffer for op in reuse_scratch(program).ops)
    assert exp == cos != sin


class Counting(torch.nn.Module):
    """Keeps state in ways that no recording can follow."""

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))
        self.calls = 0

    def rebind(self):
        self.total = self.total + 1

    def count(self):
        self.calls += 1

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, state):
        self.calls = state


@pytest.mark.parametrize("method", ["rebind", "count"])
def test_state_that_a_recording_would_freeze_fails_the_check_and_is_put_back(method):
    module = Counting()
    with pytest.raises(CaptureFailed, match="differs"):
        capture(getattr(module, method), Effects(module, [], []), device.TORCH, opaque=True)
    assert module.total == module.calls == 0

"""Whole updates under the native backend."""

import gc
import json
import threading
from pathlib import Path

import pytest
import torch
from helpers import OWN_NETWORKS, SHAPED, filled_learner, outcome, tiny, train, wait_for

from rltrain.agents.base import Phase
from rltrain.agents.networks import ACTIVATIONS
from rltrain.agents.td3 import TD3
from rltrain.compiler import cpu
from rltrain.compiler.backends.native import backend, formulas, jit, runner
from rltrain.compiler.backends.native.scratch import Scratch
from rltrain.compiler.backends.native.statements import Product
from rltrain.compiler.program import Op
from rltrain.compiler.trace import trace

VARIANTS = [
    *(f"network.activation={name} network.hidden=[19,70,5]" for name in ACTIVATIONS),
    "algo=ddpg hparams.batch_size=1 network.hidden=[3] hparams.critic_weight_decay=0.1",
    "algo.critics=3 hparams.batch_size=37 network.layer_norm=true network.normalize_obs=true",
    " ".join(SHAPED),
    "replay=lap hparams.batch_size=2 steps=1100",
    "algo=td7 algo.target_every=3 algo.embedding=9 hparams.batch_size=33",
]


def kernels(learner):
    with learner.arithmetic:
        learner._update(Phase(actor=True, targets=True))
        program = trace(lambda: learner._update(Phase(actor=True, targets=True)))
    return backend.plan(program, Scratch())[0]


@pytest.mark.parametrize("variant", VARIANTS)
def test_compiled_updates_follow_the_eager_ones_with_nothing_but_draws_left_to_torch(variant):
    native, eager = (filled_learner(*variant.split(), f"graphs={on}") for on in (True, False))
    for learner in [native, eager] * 7:
        learner.update()
    assert native.backend == "native"
    ours, theirs = (learner.effects().snapshot() for learner in (native, eager))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=2e-5)
    is_torch = [isinstance(kernel.head, Op) for kernel in kernels(native)]
    assert sum(is_torch) <= 2 and is_torch == sorted(is_torch, reverse=True)


@pytest.mark.parametrize("algo", ["sac", "xqc"])
def test_the_sac_family_is_compiled_but_for_its_draws(algo):
    native, eager = (filled_learner(f"algo={algo}", f"graphs={on}") for on in (True, False))
    for learner in [native, eager] * 7:
        learner.update()
    ours, theirs = (learner.effects().snapshot() for learner in (native, eager))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)
    is_torch = [isinstance(kernel.head, Op) for kernel in kernels(native)]
    assert native.backend == "native" and sum(is_torch) == sum(is_torch[:3])


def test_adam_and_the_target_average_share_one_pass_and_gradients_are_not_zeroed():
    learner = filled_learner()
    size = len(learner.agent.critic_optimizer.vector)
    sweeps = [
        s for kernel in kernels(learner) for s in kernel.sweeps if s and s[0].shape[0] == size
    ]
    assert [len(sweep) for sweep in sweeps] == [4]  # two moments, the weights and their target


def test_input_gradients_that_nothing_reads_are_not_computed():
    """A TD7 critic's second layer reads 16 features and two embeddings of 40."""
    heads = [
        kernel.head
        for kernel in kernels(
            filled_learner("algo=td7", "algo.embedding=40", "hparams.batch_size=11")
        )
    ]
    widths = {
        head.target.shape[1]
        for head in heads
        if isinstance(head, Product) and head.a.shape[0] == 11
    }
    assert max(widths) == 16 + 40  # the actor's step needs zsa's gradient, but nothing needs zs's


def test_a_loss_with_an_unknown_operator_is_right_and_mostly_compiled(monkeypatch):
    monkeypatch.setattr(TD3, "critic_loss", lambda self, batch, error: error.cosh().log().mean())
    native, eager = filled_learner(), filled_learner("graphs=false")
    for learner in [native, eager] * 4:
        learner.update()
    torch.testing.assert_close(native.agent.state_dict(), eager.agent.state_dict())
    left = [
        kernel.head.operator.__name__ for kernel in kernels(native) if isinstance(kernel.head, Op)
    ]
    assert native.backend == "native" and left[2:] == ["cosh.default", "sinh.default"]


def test_threads_change_no_bit_of_a_run_and_end_with_it(monkeypatch, tmp_path):
    monkeypatch.setattr(runner, "SMALLEST_SHARED", 1)
    monkeypatch.setattr(runner, "SMALLEST_PART", 1)
    monkeypatch.setattr(cpu, "usable_cores", lambda: 8)
    before = set(threading.enumerate())
    native = ("replay=lap", "backend=auto")
    train("one", *native)
    train("several", *native, "threads=3", stop_at=77)
    assert train("several", *native, "threads=2")["warnings"] == []
    assert outcome(tmp_path / "one") == outcome(tmp_path / "several")
    wait_for(lambda: (gc.collect(), set(threading.enumerate()) <= before)[1])


def refuse_memory(monkeypatch):
    def refuse():
        raise PermissionError("cannot allocate executable memory")

    monkeypatch.setattr(jit.llvm, "check_jit_execution", refuse)
    monkeypatch.setattr(backend, "compiler", jit.Compiler)  # past the cache


def spoil_a_derivative(monkeypatch):
    monkeypatch.setitem(formulas.FORMULAS, "threshold_backward", lambda grad, x, threshold: grad)


@pytest.mark.parametrize("fault", [refuse_memory, spoil_a_derivative])
def test_if_compiling_fails_that_is_said_once_and_torch_trains(fault, monkeypatch):
    fault(monkeypatch)
    summary = train("run", "backend=auto")
    (warning,) = summary["warnings"]
    assert "through torch" in warning and (summary["backend"], summary["graphs"]) == ("torch", True)


@pytest.mark.parametrize(
    ("overrides", "used"),
    [
        ((), "native"),
        (("precision=bf16",), "native"),
        (("backend=torch",), "torch"),
        (("graphs=false",), "torch"),
        (OWN_NETWORKS[1:], "native"),
    ],
)
def test_which_backend_runs(overrides, used):
    assert train("run", "steps=45", "backend=auto", *overrides)["backend"] == used


def test_a_run_that_began_with_torch_keeps_it_until_told_otherwise(cli):
    for name in ("repeated", "switched"):
        train(name, "backend=torch", stop_at=60)
    assert not cli(*tiny("out=repeated")).err
    assert "saved with backend=torch" in cli("resume", "switched", "backend=native").err
    used = [
        json.loads(Path(n, "summary.json").read_text())["backend"] for n in ("repeated", "switched")
    ]
    assert used == ["torch", "native"]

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
from rltrain.compiler.backends.native import backend, formulas, jit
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


@pytest.fixture
def plans(monkeypatch):
    """The kernels of each function that the native backend compiles during the test."""
    seen = []
    place = Scratch.place

    def noting_place(self, kernels, buffers):
        seen.append(kernels)
        return place(self, kernels, buffers)

    monkeypatch.setattr(Scratch, "place", noting_place)
    return seen


def planned_kernels(learner):
    """Returns the kernels of an update with an actor's step, without generating their code."""
    with learner.arithmetic:
        learner._update(Phase(actor=True, targets=True))
        program = trace(lambda: learner._update(Phase(actor=True, targets=True)))
    kernels, _ = backend.plan(program, Scratch())
    return kernels


def left_to_torch(kernels):
    return [kernel.head for kernel in kernels if isinstance(kernel.head, Op)]


def assert_follows_eager(overrides, atol):
    native = filled_learner(*overrides, "graphs=true")
    eager = filled_learner(*overrides, "graphs=false")
    for _ in range(7):
        native.update()
        eager.update()
    assert native.backend == "native"
    ours = native.effects().snapshot()
    torch.testing.assert_close(ours, eager.effects().snapshot(), rtol=1e-3, atol=atol)


def assert_only_draws_are_left(plans, most):
    """Torch's operators must be few, and must all come before the compiled kernels."""
    assert plans
    for kernels in plans:
        left = left_to_torch(kernels)
        assert len(left) <= most
        assert not left_to_torch(kernels[len(left) :])


@pytest.mark.parametrize("variant", VARIANTS)
def test_compiled_updates_follow_the_eager_ones_with_only_draws_left_to_torch(variant, plans):
    assert_follows_eager(variant.split(), atol=2e-5)
    assert_only_draws_are_left(plans, most=2)


@pytest.mark.parametrize("algo", ["sac", "xqc"])
def test_the_sac_family_is_compiled_but_for_its_draws(algo, plans):
    assert_follows_eager([f"algo={algo}"], atol=1e-4)
    assert_only_draws_are_left(plans, most=3)


def test_adam_and_the_target_average_share_one_pass_and_gradients_are_not_zeroed():
    learner = filled_learner()
    size = len(learner.agent.critic_optimizer.vector)
    sweeps = [sweep for kernel in planned_kernels(learner) for sweep in kernel.sweeps if sweep]
    lengths = [len(sweep) for sweep in sweeps if sweep[0].shape[0] == size]
    assert lengths == [4]  # two moments, the weights and their target


def test_input_gradients_that_nothing_reads_are_not_computed():
    """A TD7 critic's second layer reads 16 features and two embeddings of 40."""
    learner = filled_learner("algo=td7", "algo.embedding=40", "hparams.batch_size=11")
    products = [k.head for k in planned_kernels(learner) if isinstance(k.head, Product)]
    widths = {product.target.shape[1] for product in products if product.a.shape[0] == 11}
    assert max(widths) == 16 + 40  # the actor's step needs zsa's gradient, but nothing needs zs's


def test_a_loss_with_an_unknown_operator_is_right_and_mostly_compiled(monkeypatch, plans):
    monkeypatch.setattr(TD3, "critic_loss", lambda self, batch, error: error.cosh().log().mean())
    native = filled_learner()
    eager = filled_learner("graphs=false")
    for _ in range(4):
        native.update()
        eager.update()
    torch.testing.assert_close(native.agent.state_dict(), eager.agent.state_dict())
    left = [op.operator.__name__ for op in left_to_torch(max(plans, key=len))]
    assert native.backend == "native" and left[2:] == ["cosh.default", "sinh.default"]


def test_threads_change_no_bit_of_a_run_and_end_with_it(monkeypatch, tmp_path):
    monkeypatch.setattr(backend, "SMALLEST_SHARED", 1)
    monkeypatch.setattr(backend, "SMALLEST_PART", 1)
    monkeypatch.setattr(cpu, "usable_cores", lambda: 8)
    before = set(threading.enumerate())
    native = ("replay=lap", "backend=auto")
    train("one", *native)
    train("several", *native, "threads=3", stop_at=77)
    assert train("several", *native, "threads=2")["warnings"] == []
    assert outcome(tmp_path / "one") == outcome(tmp_path / "several")

    def helpers_have_ended():
        gc.collect()
        return set(threading.enumerate()) <= before

    wait_for(helpers_have_ended)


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

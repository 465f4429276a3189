"""Probe environments with known answers, and what the loop promises."""

import random

import numpy as np
import pytest
import torch
from helpers import (
    DEFAULTS,
    LEARN,
    OWN_NETWORKS,
    checkpoint,
    curves,
    outcome,
    settings,
    toy,
    train,
    weights,
)

import rltrain
from rltrain.training import device
from rltrain.training.evaluation import q_bias

SMALL_TD7 = (
    "algo=td7 algo.target_every=20 algo.embedding=16 algo.policy_checkpoints=false hparams.tau=1"
)
ALGOS = ["algo=td3", "algo=ddpg", SMALL_TD7]


@pytest.mark.parametrize("algo", ALGOS)
@pytest.mark.parametrize(("name", "q"), [("Salary", 5), ("OneShot", 1)])
def test_only_termination_stops_bootstrapping(algo, name, q):
    train("run", *LEARN, toy(name), "hparams.gamma=0.8", *algo.split())
    assert curves("run")["q/mean"][-1][1] == pytest.approx(q, rel=0.04)
    assert abs(curves("run")["q/bias"][-1][1]) < 0.05 * q


@pytest.mark.parametrize("algo", ALGOS)
def test_credit_reaches_an_earlier_action(algo):
    options = ("hparams.gamma=0.9", "noise.sigma=0.4", *algo.split())
    train("run", *LEARN, *DEFAULTS, toy("Delayed"), *options)
    assert rltrain.load_policy("run")([0, 0]) == pytest.approx(0.5, abs=0.12)


def test_hindsight_solves_a_sparse_goal_task():
    options = ("hparams.gamma=0.8", "steps=2500", "eval.episodes=30", "noise.sigma=0.3")
    train("run", *LEARN, *DEFAULTS, toy("Reach"), "replay=her", *options)
    assert curves("run")["eval/success_rate"][-1][1] >= 0.9


def test_q_bias_by_hand():
    assert q_bias(np.array([3.0, 5, 99]), [1, 2], True, 0.5) == ((3 - 2) + (5 - 2)) / 2
    assert q_bias(np.array([6.0, 99, 8]), [1, 2], False, 0.5) == 6 - (1 + 0.5 * 2 + 0.25 * 8)


def test_warm_up_is_uniform_and_then_the_noise_is_applied():
    frozen = ("hparams.actor_lr=1e-30", "hparams.warmup_steps=1000", "steps=2000", "log.every=1000")
    train("run", *frozen, "noise.sigma=0.15", "eval.episodes=0", "hparams.update_every=500")
    rows = checkpoint("run")["replay"]["store"]["rows"].numpy()
    policy = rltrain.load_policy("run")
    assert rows[:1000, 1].std() == pytest.approx(3**-0.5, rel=0.05)
    noise = [action - policy([obs])[0] for obs, action in rows[1000:, :2]]
    assert np.std(noise) == pytest.approx(0.15, rel=0.08)


@pytest.mark.parametrize("envs", [1, 4])
@pytest.mark.parametrize(("every", "each", "total"), [(1, 1, 80), (4, 1, 20), (7, 3, 33)])
def test_updates_follow_transitions_and_the_delay_follows_updates(envs, every, each, total):
    cadence = (f"hparams.update_every={every}", f"hparams.updates_per_step={each}")
    assert train("run", f"env.num_envs={envs}", *cadence)["steps"] == 120
    agent = checkpoint("run")["learner"]["agent"]
    assert (agent["critic_optimizer.steps"], agent["actor_optimizer.steps"]) == (total, total // 2)


def test_the_buffer_keeps_raw_observations_and_the_policy_their_moments():
    train("run", toy("Kelvin"), "network.normalize_obs=true")
    obs = checkpoint("run")["replay"]["store"]["rows"][:, 0].double()
    normalizer = rltrain.load_policy("run").network.normalizer
    assert obs.min() > 2e4
    assert normalizer.mean.item() == pytest.approx(obs.mean().item())
    assert normalizer.std.item() == pytest.approx(obs.std(correction=0).item())


def test_evaluating_logging_and_saving_do_not_change_the_weights():
    train("often", *DEFAULTS, "eval.every=7", "log.every=3", "checkpoint.every=11")
    train("never", *DEFAULTS, "eval.episodes=0", "checkpoint.every=0")
    assert weights("often") == weights("never")


def test_global_generators_are_neither_read_nor_moved(tmp_path):
    for seed in (1, 2):
        torch.manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)
        before = torch.get_rng_state()
        train(f"run{seed}", *OWN_NETWORKS)
        assert torch.equal(before, torch.get_rng_state())
        assert np.random.rand() == np.random.RandomState(seed).rand()
    assert outcome(tmp_path / "run1") == outcome(tmp_path / "run2")


def test_the_best_policy_is_the_one_that_scored_best():
    summary = train("run", "eval.every=10", "hparams.actor_lr=0.1")
    step, score = max(curves("run")["eval/return"], key=lambda point: point[1])
    assert rltrain.load_policy("run/best.safetensors").step == step < 120
    assert summary["best_eval_return"] == pytest.approx(score)


def test_stop_at_return():
    summary = train("run", "stop_at_return=-100")
    assert (summary["status"], summary["steps"]) == ("finished", 50)


@pytest.mark.parametrize(("asked", "used"), [("auto", "fp32"), ("bf16", "bf16")])
def test_bf16_is_used_only_when_asked_for(asked, used, monkeypatch):
    monkeypatch.setattr("rltrain.compiler.cpu.has_bf16", lambda: False)
    summary = train("run", f"precision={asked}", "network.hidden=[128,128]", "steps=45")
    assert summary["precision"] == used and len(summary["warnings"]) == (used == "bf16")


def test_threads_apply_during_the_run_only():
    with device.choose(settings("threads=2", "backend=torch"), device.CPU).in_use():
        assert torch.get_num_threads() == 2
    assert torch.get_num_threads() == 1

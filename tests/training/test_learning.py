"""Probe environments with known answers, and what the loop promises."""

import random

import numpy as np
import pytest
import torch
from helpers import (
    LEARN,
    OWN_NETWORKS,
    PIXELS,
    checkpoint,
    curves,
    outcome,
    settings,
    toy,
    train,
    weights,
)

import rltrain
from rltrain.config.parse import keys
from rltrain.config.schema import Settings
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
    train("run", *LEARN, toy("Delayed"), "hparams.gamma=0.9", "noise.sigma=0.4", *algo.split())
    assert rltrain.load_policy("run")([0, 0]) == pytest.approx(0.5, abs=0.12)


def test_hindsight_solves_a_sparse_goal_task():
    options = ("hparams.gamma=0.8", "steps=2500", "eval.episodes=30", "noise.sigma=0.3")
    train("run", *LEARN, toy("Reach"), "replay=her", *options)
    assert curves("run")["eval/success_rate"][-1][1] >= 0.9


def test_q_bias_by_hand():
    assert q_bias(np.array([3.0, 5, 99]), [1, 2], True, 0.5) == ((3 - 2) + (5 - 2)) / 2
    assert q_bias(np.array([6.0, 99, 8]), [1, 2], False, 0.5) == 6 - (1 + 0.5 * 2 + 0.25 * 8)


def test_warm_up_is_uniform_and_then_the_noise_is_applied():
    frozen = ("hparams.actor_lr=1e-30", "hparams.warmup_steps=1000", "steps=2000")
    train("run", *frozen, "noise.sigma=0.15", "eval.episodes=0")
    rows, policy = (
        checkpoint("run")["replay"]["store"]["rows"].numpy(),
        rltrain.load_policy("run"),
    )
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
    train(
        "often", "network.normalize_obs=true", "eval.every=7", "log.every=3", "checkpoint.every=11"
    )
    train("never", "network.normalize_obs=true", "eval.episodes=0", "checkpoint.every=0")
    assert weights("often") == weights("never")


def test_global_generators_are_neither_read_nor_moved(tmp_path):
    for seed in (1, 2):
        torch.manual_seed(seed), np.random.seed(seed), random.seed(seed)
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


def test_a_sweeps_runs_are_spread_over_the_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert [device.choose(settings("device=auto"), s).device.index for s in range(3)] == [0, 1, 0]
    assert device.choose(settings("device=cuda:1"), 0).device.index == 1


def test_threads_apply_during_the_run_only():
    with device.choose(settings("threads=2", "backend=torch")).in_use():
        assert torch.get_num_threads() == 2
    assert torch.get_num_threads() == 1


TD7 = "algo=td7 algo.embedding=8 algo.target_every=10 algo.checkpoint_after=15"
CHANGES = {
    "": """algo=ddpg algo.critics=1 algo.policy_delay=3 algo.target_noise=0.4 seed=1 steps=121
        algo.target_noise_clip=0.01 env.kwargs={scale:2} env.max_episode_steps=7 env.num_envs=2
        env.wrappers=[gymnasium.wrappers.TimeAwareObservation] env.action_low=-0.5 precision=bf16
        env.action_high=0.5 network.hidden=[16,17] network.activation=elu network.layer_norm=true
        network.normalize_obs=true network.actor={_target_:toy_networks.Actor} hparams.gamma=0.5
        network.critic={_target_:toy_networks.Critic} hparams.tau=0.5 hparams.batch_size=17
        hparams.buffer_size=30 hparams.actor_lr=0.01 hparams.critic_lr=0.01 hparams.n_step=2
        hparams.actor_weight_decay=0.1 hparams.critic_weight_decay=0.1 hparams.warmup_steps=41
        hparams.update_every=2 hparams.updates_per_step=2 noise=pink noise.sigma=0.3
        eval.every=51 eval.episodes=3 eval.seed=1 log.every=26 stop_at_return=-99
        env.train_kwargs={scale:2} env.train_wrappers=[{_target_:toy_envs.Louder,by:2}]
        network.critic_layer_norm=true
        env.history=1 hparams.reward_scale=3 hparams.reward_scale=auto hparams.smoothness=1
        hparams.cloning=1 hparams.critic_warmup=9 env.action_repeat=2
        hparams.lr_schedule=linear hparams.max_grad_norm=0.001 env=Pendulum-v1""",
    "noise=ou noise.final_sigma=0 noise.decay_steps=50": """noise.theta=0.5 noise.dt=0.1
        noise.final_sigma=0.5 noise.decay_steps=20""",
    "replay=lap env.kwargs.scale=30": "replay.alpha=0.9",
    f"{toy('Reach')} replay=her": "replay.goals=2",
    toy("Endless") + " eval.max_steps=5": "eval.max_steps=6",
    "algo=sac": """algo.initial_alpha=0.1 algo.target_entropy=0 algo.critics=1 hparams.smoothness=1
        algo.policy_delay=2""",
    "algo=xqc steps=60": "algo.critic_width=9 algo.atoms=11 algo.critics=1 network.activation=elu",
    "algo._target_=own_agents.Scaled": "algo.kwargs={weight:3} algo._target_=null",
    f"{' '.join(PIXELS)} {toy('Dot')} steps=50": """algo.channels=3
        algo.strides=[2] algo.trunk=5 algo.padding=0 algo.noise_clip=0.01
        env.frames=2 hparams.smoothness=1 hparams.n_step=1 noise.sigma=0.01""",
    TD7: """algo.embedding=9 algo.encoder_lr=0.01 algo.critic_activation=relu algo.target_every=7
        algo.policy_checkpoints=false algo.checkpoint_episodes=1 hparams.critic_lr=0.01
        hparams.reward_scale=3 hparams.smoothness=1 hparams.lr_schedule=cosine
        hparams.max_grad_norm=0.001 network.critic_layer_norm=true""",
}
# These choose a path with tests of its own, or must not change the result.
ELSEWHERE = """replay.name env.subprocess eval.video checkpoint.every checkpoint.replay_episode
    device threads backend graphs out jobs algo.checkpoint_after algo.checkpoint_reset
    env.success env.on_error eval.baseline checkpoint.keep_policies log.to log.notes init_from
    algo.alpha data.path data.share data.past_actions data.observation data.action data.reward
    data.episode data.terminated data.truncated data.time data.next_observation data.missing
    data.encoding env.pixels env.plant env.output env.dt env.duration env.states env.inputs
    env.outputs env.disturbances env.parameters env.spread env.critic_only env.keep_info
    log.label"""


@pytest.mark.parametrize("base", CHANGES)
def test_every_setting_changes_the_outcome(base, tmp_path):
    def result(folder, *overrides):
        train(folder, *base.split(), *overrides)
        trained, files, points = outcome(tmp_path / folder)
        return trained, files[0], points  # the policy files name their settings

    unchanged = result("base")
    for i, change in enumerate(CHANGES[base].split()):
        assert result(f"run{i}", change) != unchanged, change


def test_no_setting_is_left_untested():
    changed = {
        change.partition("=")[0] for changes in CHANGES.values() for change in changes.split()
    }
    groups = {"algo": "algo.name", "noise": "noise.name", "env": "env.id"}
    assert {groups.get(k, k) for k in changed} | set(ELSEWHERE.split()) == dict(
        keys(Settings)
    ).keys()

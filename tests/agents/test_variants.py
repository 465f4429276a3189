"""What a lab's own agent may use: further networks, several outputs, info and hidden parts."""

import importlib
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import (
    BRIEF,
    FEW_UPDATES,
    LEARN,
    ROOT,
    checkpoint,
    curves,
    filled_learner,
    outcome,
    tiny,
    train,
)
from toy_networks import Gaussian

import rltrain
from rltrain.replay.transitions import Batch

THROTTLE = "env=lab_envs:Throttle"
WINDY = "env=lab_envs:Windy"
TQC = ["algo=sac", "algo._target_=tqc.TQC", "algo.critic_outputs=5"]
LAGRANGIAN = ["algo._target_=lagrangian_td3.LagrangianTD3", "env.keep_info=[cost]"]
OWN_GAUSSIAN = ["algo=sac", "network.actor._target_=toy_networks.Gaussian"]


@pytest.fixture(autouse=True)
def _with_the_examples(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")


@pytest.mark.parametrize("variant", [TQC, LAGRANGIAN, OWN_GAUSSIAN], ids=["tqc", "cost", "actor"])
def test_it_is_compiled_by_default_resumes_bit_for_bit_and_exports(cli, variant):
    chosen = [THROTTLE, *variant, "backend=auto", "hparams.n_step=2"]
    summary = train("whole", *chosen)
    assert summary["backend"] == "native" and summary["graphs"]
    train("broken", *chosen, stop_at=66)
    assert cli("resume", "broken").code == 0 and outcome("broken") == outcome("whole")
    if variant is OWN_GAUSSIAN:
        assert rltrain.load_policy("whole", actor=Gaussian)([0.1]).shape == (1,)
    else:
        assert cli("export", "whole", "to=variant.c").code == 0


def test_the_banner_calls_a_variant_by_its_class(cli):
    assert "Training TQC on" in cli(*tiny(*TQC, *BRIEF)).out


def test_tqc_descends_the_quantile_huber_loss():
    agent = filled_learner(*TQC).agent
    rng = torch.Generator().manual_seed(0)
    obs = torch.randn(9, 3, generator=rng)
    action = torch.randn(9, 2, generator=rng)
    batch = Batch(obs, action, 2 * obs[:, 0], obs + 1, torch.full((9,), 0.9), obs)
    state = agent.generator.get_state()
    weights = list(agent.critics.parameters())
    ours = torch.autograd.grad(agent.critic_loss(batch, None), weights)
    agent.generator.set_state(state)
    targets = agent.target_quantiles(batch).detach()
    gaps = targets[:, None, :] - agent.critics.outputs(obs, action)[..., None]
    huber = torch.where(gaps.abs() < 1, gaps**2 / 2, gaps.abs() - 0.5)
    levels = torch.tensor([0.1, 0.3, 0.5, 0.7, 0.9])[:, None]
    loss = ((levels - (gaps < 0).float()).abs() * huber).mean()
    assert targets.shape == (9, 6)
    torch.testing.assert_close(ours, torch.autograd.grad(loss, weights))


def test_the_lagrangian_agent_keeps_to_its_budget():
    keys = ["algo.budget=0.25", "steps=3000", "hparams.buffer_size=300", "hparams.actor_lr=1e-3"]
    train("run", THROTTLE, *LEARN, *LAGRANGIAN, *keys)
    assert rltrain.load_policy("run")([0.2]) == pytest.approx(0.5, abs=0.1)


def test_init_from_takes_a_variants_tensors_and_says_truly_whether_it_took_the_critics():
    train("first", THROTTLE, *LAGRANGIAN, "algo.budget=1e-4", "hparams.critic_lr=0.01")
    train("second", THROTTLE, *LAGRANGIAN, "init_from=first", "algo.multiplier_lr=0.0")
    first, second = (checkpoint(f)["learner"]["own"]["multiplier"] for f in ("first", "second"))
    assert second == first > 0
    train("sac", "algo=sac", *BRIEF)
    assert "with new critics" in train("tqc", *TQC[:2], "init_from=sac", *BRIEF)["said"]


def test_the_updates_number_is_a_tensor_that_a_recording_follows():
    train("run", "algo._target_=own_agents.Numbered", "backend=auto", "log.every=40")
    assert curves("run")["own/number"] == [(80, 20.5), (120, 60.5)]


def test_a_schedule_and_resets_stay_compiled_follow_their_eager_self_and_resume():
    chosen = ("algo._target_=own_agents.Restarting", "log.every=40")
    assert train("whole", *chosen)["graphs"]
    train("eager", *chosen, "graphs=false", stop_at=66)
    train("eager", *chosen, "graphs=false")
    assert outcome("whole") == outcome("eager")
    logged = curves("whole")
    assert [rate for _, rate in logged["hparams/actor_lr"]] == pytest.approx([3e-4, 1.5e-4])
    assert logged["own/weight"][0] == (80, pytest.approx(1 + 19.5 / 80))
    assert checkpoint("whole")["learner"]["agent"]["critic_optimizer.steps"] == 21


def test_a_schedule_that_a_graph_would_miss_trains_eagerly():
    summary = train("run", "algo._target_=own_agents.Assigning", "steps=42")
    assert "assigns to weight" in summary["warnings"][0]


def test_reinitializing_a_layer_renews_its_weights_moments_and_target_and_no_others():
    learner = filled_learner("graphs=false")
    learner.update()
    learner.update()
    agent = learner.agent
    before = {name: tensor.clone() for name, tensor in agent.state_dict().items()}
    layer = agent.actor.mlp.linears[-1]
    agent.reinitialize(layer)
    changed = {
        name for name, tensor in agent.state_dict().items() if not tensor.equal(before[name])
    }
    networks = ("actor", "target_actor.network")
    weights = {f"{net}.mlp.linears.2.{part}" for net in networks for part in ("weight", "bias")}
    assert changed == weights | {"actor_optimizer.mean", "actor_optimizer.square"}
    assert agent.target_actor.network.mlp.linears[-1].weight.equal(layer.weight)
    assert agent.actor_optimizer.square.any()


def test_a_variant_gets_the_one_step_successor_beside_the_n_step_one():
    train("run", THROTTLE, "algo._target_=own_agents.Foreseeing", "hparams.n_step=3", *BRIEF)
    assert curves("run")["own/one_step"] == [(42, pytest.approx(0.1))]
    assert curves("run")["own/n_steps"] == [(42, pytest.approx(0.3))]


def test_replay_that_was_saved_without_successors_takes_next_obs_for_them():
    keys = ("hparams.n_step=2", "env.keep_info=[cost]", "graphs=false")
    old = filled_learner(*keys).replay.store
    old.rows[:, -1] = 7
    new = filled_learner(*keys, "algo._target_=own_agents.Foreseeing").replay.store
    new.load_state_dict(old.state_dict())
    assert new.columns().successor.equal(old.columns().next_obs)
    assert (new.columns().info["cost"] == 7).all()


@pytest.mark.parametrize("env", [[THROTTLE], ["env=lab_envs:throttles", "env.num_envs=2"]])
def test_kept_info_is_summed_as_the_rewards_are(env):
    keys = ["env.keep_info=[cost,clock/t]", "hparams.n_step=2", "hparams.gamma=0.5"]
    train("run", *env, *keys, "hparams.smoothness=1", *FEW_UPDATES)
    rows = checkpoint("run")["replay"]["store"]["rows"].numpy()
    t = (10 * rows[:, 0] + 1).round()
    action, reward, cost, clock = rows[:, [1, 2, -2, -1]].T
    assert clock == pytest.approx(t + np.where(t < 5, (t + 1) / 2, 0))
    assert cost == pytest.approx(action**2 + 2 * (reward - action) ** 2, abs=1e-5)


def test_critics_that_see_more_teach_a_policy_that_does_not_know_of_it(cli):
    def error(folder, *overrides):
        train(folder, WINDY, *LEARN, "steps=1500", "hparams.lr_schedule=linear", *overrides)
        policy = rltrain.load_policy(folder, None, True)
        aims = np.linspace(-0.7, 0.7, 9)
        return np.abs([policy({"aim": [aim], "speed": [0]})[0] - aim for aim in aims]).mean()

    blind = "env.wrappers=[{_target_:gymnasium.wrappers.FilterObservation,filter_keys:[aim,speed]}]"
    assert error("told", "env.critic_only=[gust]") < min(0.15, error("blind", blind) / 2)
    assert cli("export", "told").code == cli("export", "told", "to=told.c").code == 0
    assert onnxruntime.InferenceSession("told/policy.onnx").get_inputs()[0].shape[1] == 2
    assert "gust" not in Path("told.h").read_text()
    assert cli("eval", "told", "episodes=2").code == 0


@pytest.mark.parametrize("more", ["algo=sac", "network.actor._target_=toy_networks.Actor"])
def test_hidden_parts_go_with_a_history_a_resume_and_a_later_start(cli, more):
    chosen = [WINDY, more, "env.critic_only=[gust]", "env.history=2", "network.normalize_obs=true"]
    train("whole", *chosen)
    train("broken", *chosen, stop_at=66)
    assert cli("resume", "broken").code == 0 and outcome("broken") == outcome("whole")
    train("later", *chosen, "init_from=whole", *BRIEF)
    assert curves("later")["eval/return"][0][1] == curves("whole")["eval/return"][-1][1]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([THROTTLE, "env.keep_info=[cots]"], "Did you mean cost?"),
        ([THROTTLE, LAGRANGIAN[0]], "Add 'env.keep_info=[cost]'"),
        (["algo._target_=own_agents.Mistyped"], "Did you mean actor_loss?"),
        ([WINDY, "env.critic_only=[gusts]"], "Did you mean gust?"),
        ([THROTTLE, "env.critic_only=[gust]"], "needs a Dict space"),
        (["algo=sac", "network.actor._target_=toy_networks.Actor"], "a Gaussian's means"),
    ],
)
def test_mistakes_are_named(cli, overrides, message):
    result = cli(*tiny(*overrides))
    assert result.code == 2 and message in result.err


def test_a_run_is_repeated_from_its_folder_alone(cli):
    shutil.copy(ROOT / "tests/lab_envs.py", "theirs.py")
    train("run", "env=theirs:Throttle")
    Path("theirs.py").unlink()
    summary = Path("run/summary.json")
    summary.write_text(summary.read_text().replace(f'"{np.__version__}"', '"1.0"'))
    result = cli("--config-name", "run/config.yaml", "out=again")
    assert result.code == 2 and f"numpy 1.0 then, {np.__version__} now" in result.out
    (line,) = (line for line in result.out.splitlines() if line.startswith("  cp "))
    shutil.copy(*line.split()[1:])
    importlib.invalidate_caches()
    assert cli("--config-name", "run/config.yaml", "out=again").code == 0
    assert outcome("again") == outcome("run")

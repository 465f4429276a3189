"""The reward scale, the falling rate and the penalty on rough actions."""

import json
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import (
    DEFAULTS,
    FEW_UPDATES,
    LEARN,
    SHAPED,
    checkpoint,
    curves,
    empty_learner,
    outcome,
    toy,
    train,
    unbroken,
)

import rltrain
from rltrain.agents.optimizer import Adam
from rltrain.replay.transitions import Transitions
from rltrain.training.learner import Learner
from rltrain.training.reward_scale import LARGEST, TYPICAL

AUTO = "hparams.reward_scale=auto"
TD7 = "algo=td7 algo.target_every=20 algo.embedding=16 hparams.tau=1"


def score(**units):
    """The return in plain units, after training in the given ones."""
    kwargs = [f"env.kwargs.{key}={value}" for key, value in units.items()]
    short = ("steps=1500", "hparams.warmup_steps=300", "eval.every=5000", "eval.episodes=20")
    summary = rltrain.train(
        [
            "env=toy_envs:toy/Units-v0",
            "preset=auto",
            "network.hidden=[32,32]",
            *short,
            *kwargs,
            "device=cpu",
        ]
    )
    return (summary["eval_return"] - 10 * units.get("offset", 0)) / units.get("reward", 1)


plain_score = cache(score)


@pytest.mark.parametrize(
    "units",
    [
        *({key: size} for key in ("reward", "obs", "action") for size in (1e-4, 1e4)),
        {"shift": 1e3},
        {"offset": 1e4},
        {"offset": -1e4},
    ],
    ids=str,
)
def test_learning_is_blind_to_units(units):
    assert plain_score() > -1  # doing nothing gets about -5
    assert score(**units) == pytest.approx(plain_score(), abs=0.25)


@pytest.mark.parametrize(
    ("scale", "algo", "name", "q"),
    [
        ("auto", "algo=td3", "Salary", 5),
        ("auto", "algo=td3", "OneShot", 1),
        ("auto", TD7, "Salary", 5),
        ("0.2", "algo=td3", "Salary", 5),
        ("0.2", TD7, "OneShot", 1),
    ],
)
def test_logged_values_keep_the_tasks_units(scale, algo, name, q):
    train(
        "run",
        *LEARN,
        toy(name),
        "hparams.gamma=0.8",
        f"hparams.reward_scale={scale}",
        *algo.split(),
    )
    last = {tag: points[-1][1] for tag, points in curves("run").items()}
    assert (last["q/mean"], -last["loss/actor"]) == pytest.approx((q, q), rel=0.06)
    assert abs(last["q/bias"]) < 0.1 * q and last["train/return"] == (10 if name == "Salary" else 1)


def fed(learner, rewards, discount=0.99):
    """The scaled rewards, once the learner has seen them and is about to update."""
    scale = learner.reward_scale
    blank = np.zeros((1, 3), np.float32)
    for reward in rewards:
        transition = Transitions(
            blank, blank[:, :2], np.array([reward]), blank, np.array([discount])
        )
        learner.replay.add(transition)
        scale.observe(transition)
    scale.prepare(learner.replay)
    rows = torch.arange(len(learner.replay))
    return scale.scaled(learner.replay.store.gather(rows)).reward


@pytest.mark.parametrize("constant", [0.0, -1.0, 1e4])
def test_a_warm_up_of_equal_rewards_waits_for_one_that_differs(constant):
    learner = empty_learner(AUTO, "steps=9000")
    assert fed(learner, [constant] * 2000).abs().max() < 0.01
    scaled = fed(learner, [constant + 7])
    assert scaled[-1] == pytest.approx(LARGEST, rel=0.01) and scaled[:-1].abs().max() < 0.01


def test_the_scale_settles_in_a_buffer_too_small_to_double():
    learner = empty_learner(AUTO, "steps=9000", "hparams.buffer_size=1200")
    rng = np.random.default_rng(0)
    fed(learner, -rng.random(700))
    assert not learner.reward_scale.is_settled
    scaled = fed(learner, -0.1 * rng.random(1200))
    assert learner.reward_scale.is_settled and scaled.abs().mean() == pytest.approx(TYPICAL)


def test_a_rare_large_prize_shrinks_the_scale_and_ordinary_rewards_do_not():
    learner = empty_learner(AUTO, "steps=9000")
    costs = -np.random.default_rng(0).random(2000) * 1e-3
    first = fed(learner, costs)
    assert first.abs().mean() == pytest.approx(TYPICAL)
    assert torch.equal(fed(learner, 2 * costs)[:2000], first)
    assert fed(learner, [100.0], discount=0.0)[-1] == pytest.approx(LARGEST)


def test_a_late_termination_under_a_large_offset_is_very_bad_and_shrinks_nothing():
    learner = empty_learner(AUTO, "steps=9000")
    first = fed(learner, 1000 + np.random.default_rng(0).random(2000))
    *others, last = fed(learner, [1000.0], discount=0.0).tolist()
    assert others == first.tolist() and last == pytest.approx(-1000)


def test_an_offset_stays_where_it_is_the_pay_for_staying_alive():
    learner = empty_learner(AUTO, "steps=9000")
    fed(learner, [5.0] * 9)
    assert fed(learner, [5.0], discount=0.0).tolist() == pytest.approx([TYPICAL] * 10)


@pytest.mark.parametrize("stop_at", [20, 41, 77, 280])
def test_all_of_it_resumes_exactly(stop_at):
    """The scale settles once replay is full, and the normaliser after 256 observations."""
    mix = (*DEFAULTS, *SHAPED, "hparams.n_step=3", "env.history=2")
    mix += ("hparams.buffer_size=40", "steps=300", "eval.every=160")
    train("broken", *mix, stop_at=stop_at)
    train("broken", *mix)
    assert checkpoint("broken")["learner"]["reward_scale"]["is_settled"]
    assert outcome("broken") == unbroken(*mix)


@pytest.mark.parametrize(
    ("schedule", "shares"),
    [("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.85355, 0.5, 0.14645])],
)
def test_the_rate_falls_after_warm_up_and_more_steps_stretch_it(schedule, shares, cli):
    seen = []
    update = Learner.update

    def noting(self, *moment):
        update(self, *moment)
        seen.append(self.agent.lr_share.item())

    with mock.patch.object(Learner, "update", noting):
        train("run", f"hparams.lr_schedule={schedule}", "steps=42")
        cli("resume", "run", "steps=44")
    assert seen == pytest.approx([1, 0.5, *shares[2:]], rel=1e-4)
    changes = json.loads(Path("run/summary.json").read_text())["changes"]
    assert changes == ["steps: 42 -> 44 at step 42"]


@pytest.mark.parametrize("fused", [True, False])
def test_clipping_and_the_rates_share_equal_torchs(fused):
    torch.manual_seed(0)
    ours = torch.nn.Linear(3, 2).double()
    theirs = torch.nn.Linear(3, 2).double()
    theirs.load_state_dict(ours.state_dict())
    share = torch.ones((), dtype=torch.float64)
    plain = torch.optim.Adam(theirs.parameters())
    adam = Adam(ours, 0.1, max_grad_norm=0.7, lr_share=share)
    adam.fused = fused
    for i, x in enumerate(torch.randn(8, 4, 3).double()):
        plain.param_groups[0]["lr"] = 0.1 * share.fill_(1 - i / 8).item()
        adam.minimize(ours(x).square().mean())
        plain.zero_grad()
        theirs(x).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.7)
        plain.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_the_penalty_sees_the_very_next_observation_of_an_n_step_row():
    train("run", toy("Counter"), "hparams.n_step=4", "hparams.smoothness=1", *FEW_UPDATES)
    rows = checkpoint("run")["replay"]["store"]["rows"]
    assert torch.equal(rows[:, -2:], rows[:, :2] + torch.tensor([0, 1]))


@pytest.mark.parametrize(("weight", "slope"), [(0, 1), (0.5, 0.5)])
def test_the_penalty_trades_reward_for_smoothness_as_the_sums_say(weight, slope):
    """With independent targets t, a = k t minimises (1 - k)^2 + 2 weight k^2."""
    train(
        "run",
        *LEARN,
        f"hparams.smoothness={weight}",
        "noise.sigma=0.4",
        "hparams.lr_schedule=linear",
        "steps=2000",
    )
    policy = rltrain.load_policy("run")
    assert (policy([0.4]) - policy([-0.4])) / 0.8 == pytest.approx(slope, abs=0.12)


def oven(folder, *overrides):
    common = ("env=faulty_envs:Oven", "network.hidden=[64,64]", "steps=4000", "eval.episodes=0")
    rltrain.train([*common, *overrides, f"out={folder}", "device=cpu"])


def oven_score(folder, *overrides):
    return np.mean([row["return"] for row in rltrain.evaluate(folder, ["episodes=20", *overrides])])


def test_a_setpoint_that_never_moved_is_named_has_little_effect_and_can_be_learnt_later(cli):
    oven("fixed")
    nudged = oven_score("fixed", "env.kwargs.setpoint=60.001")
    assert nudged == pytest.approx(oven_score("fixed"), abs=0.1)
    assert "observation[1] = 60" in cli("eval", "fixed", "episodes=1").out
    freely = "hparams.cloning=0", "hparams.actor_lr=1e-3"
    oven("moving", "init_from=fixed", "env.kwargs.spread=15", "steps=5000", *freely)
    assert oven_score("moving") > 0.5 * oven_score("fixed", "env.kwargs.spread=15")


@pytest.mark.parametrize("fault", ["trip=1e5", "wild_at=30", "wild_at=700"])
def test_a_huge_penalty_or_an_outlier_does_not_spoil_a_run(fault):
    oven("run", "env.kwargs.spread=15", f"env.train_kwargs.{fault}")
    assert oven_score("run") > -60  # holding the heater at half power gets about -600


def test_a_huge_penalty_is_left_out_of_the_scale_and_still_outweighs_all_else():
    costs = -np.random.default_rng(0).random(2000)
    plain = fed(empty_learner(AUTO, "steps=9000"), costs)
    penalized = fed(empty_learner(AUTO, "steps=9000"), [*costs, *[-1e5] * 100])
    assert penalized[:2000].tolist() == pytest.approx(plain.tolist(), abs=0.1)
    assert penalized[-1] < 1.5 * plain.min()

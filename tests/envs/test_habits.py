"""What real simulators do that could spoil the data or the scores without a word."""

import multiprocessing
import random
from pathlib import Path

import faulty_envs
import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import (
    FEW_UPDATES,
    checkpoint,
    curves,
    faulty,
    outcome,
    plant,
    summary,
    tiny,
    toy,
    train,
    unbroken,
    weights,
)
from shortcuts import without_drawing

from rltrain.envs import isolation
from rltrain.support.errors import BadInput

HER = ("replay=her", "steps=300", "hparams.warmup_steps=280")
LONG_HER = ("replay=her", "steps=1500", "hparams.warmup_steps=1498", "eval.every=1500")
LONG_HER += ("graphs=false",)


def test_a_registered_id_has_the_episodes_of_gym_make():
    theirs = gym.make("faulty/Repeated-v0")
    action = np.float32([0.5])
    with plant(faulty("Repeated")) as ours:
        assert np.array_equal(
            ours.reset(ours.all_copies, [3])[0], np.float32(theirs.reset(seed=3)[0])
        )
        for step in range(1, 11):
            obs, reward, _, truncated, _ = theirs.step(action)
            mine = ours.step(action[None])
            assert np.array_equal(mine.obs[0], np.float32(obs)) and mine.reward == reward
            assert mine.truncated == truncated == (step == 10)


def test_the_global_generators_are_seeded_kept_apart_and_given_back():
    random.seed(5)
    np.random.seed(5)
    expected = random.random(), np.random.random()
    random.seed(5)
    np.random.seed(5)
    common = (faulty("GlobalRandom"), "env.num_envs=2", *FEW_UPDATES)
    assert not train("plain", *common)["warnings"]
    assert (random.random(), np.random.random()) == expected
    train("often", *common, "eval.every=14")
    train("apart", *common, "env.subprocess=true")
    train("resumed", *common, stop_at=66)
    train("resumed", *common)
    assert weights("plain") == weights("often") == weights("apart") == weights("resumed")
    first, second = checkpoint("apart")["replay"]["store"]["rows"][:2, 0]
    assert first != second


def test_what_a_simulator_sets_for_the_process_stays_with_it(tmp_path):
    before = isolation.read()
    train("meddled", faulty("Meddling"))
    assert isolation.read() == before
    assert outcome(tmp_path / "meddled") == unbroken(faulty("Line"))


def test_a_callers_modes_change_nothing_and_are_given_back(tmp_path):
    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad():
            train("called", faulty("Line"))
            assert torch.zeros(1).dtype == torch.float64 and not torch.is_grad_enabled()
    finally:
        torch.set_default_dtype(torch.float32)
    assert outcome(tmp_path / "called") == unbroken(faulty("Line"))


@without_drawing
def test_a_simulator_may_change_directory(cli, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    arguments = (faulty("Flaky"), f"env.kwargs.chdir={tmp_path / 'elsewhere'}")
    assert cli("-m", *tiny(*arguments, "steps=50", "out=sweep")).code == 0
    assert summary("sweep/run")["status"] == "finished" and not any(Path("elsewhere").iterdir())


@pytest.mark.parametrize(
    ("overrides", "says"),
    [
        ((faulty("Unseeded"),), "will not repeat"),
        ((faulty("Unseeded"), "eval.episodes=0"), "will not repeat"),
        ((faulty("OwnLimit"), "env.max_episode_steps=15"), "a limit inside"),
    ],
)
def test_what_cannot_be_put_right_gets_one_warning(overrides, says):
    (warning,) = train("run", *overrides, *FEW_UPDATES)["warnings"]
    assert says in warning


@pytest.mark.parametrize(
    ("overrides", "says"),
    [
        (("env.wrappers=[gymnasium.wrappers.NormalizeReward]",), "env.train_wrappers"),
        (("env.wrappers=[gymnasium.wrappers.NormalizeObservation]",), "network.normalize_obs"),
        ((faulty("SharedWorld"),), "env.subprocess=true"),
        ((faulty("SharedWorld"), "env.num_envs=4", "eval.episodes=0"), "env.subprocess=true"),
        (("env.wrappers=[faulty_envs.RunningReward]",), "hparams.reward_scale"),
        (("env.wrappers=[faulty_envs.Curriculum]",), "env.train_wrappers"),
        ((faulty("DenseGoal"), *HER), "compute_terminated"),
        ((faulty("DenseGoal"), "env.kwargs.tells_success=false", *LONG_HER), "compute_terminated"),
        ((faulty("GoalInInfo"), *HER), "ignores the goal"),
        ((toy("Reach"), *HER, "env.wrappers=[{_target_:toy_envs.Louder,by:2}]"), "disagree"),
    ],
)
def test_what_would_give_a_wrong_policy_or_score_is_refused(overrides, says):
    with pytest.raises(BadInput, match=says):
        train("run", *overrides)


def test_an_environment_that_ends_itself_late_is_scored_on_its_whole_episode():
    train("run", "env=toy_envs:OwnClock", "env.kwargs.length=5200", "steps=41", "eval.episodes=1")
    assert curves("run")["eval/length"] == [(41, 5200)]


@pytest.mark.parametrize(
    "overrides",
    [
        ("env=Pendulum-v1", "env.max_episode_steps=30"),
        (faulty("SharedWorld"), "env.subprocess=true"),
        (faulty("Pooled"), "env.subprocess=true"),
        ("env.train_wrappers=[gymnasium.wrappers.NormalizeReward]",),
        ("env.train_wrappers=[faulty_envs.RunningReward]", "env.num_envs=2", "eval.episodes=0"),
        ("env.wrappers=[faulty_envs.NoisyReward]",),
        (toy("Reach"), *HER),
    ],
)
def test_sound_environments_get_no_warning(overrides):
    result = train("run", *overrides, *FEW_UPDATES)
    assert result["status"] == "finished" and not result["warnings"]


def test_a_spawned_worker_knows_an_id_that_the_caller_registered(monkeypatch):
    monkeypatch.setattr(multiprocessing, "Process", multiprocessing.get_context("spawn").Process)
    gym.register("OnlyHere-v0", lambda: faulty_envs.Line(), max_episode_steps=9)
    assert train("run", "env=OnlyHere-v0", "env.subprocess=true")["status"] == "finished"


def test_relabelling_leaves_the_live_episode_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("rltrain.replay.n_step.Hindsight.LONGEST", 20)
    common = (faulty("GoalMoves"), "replay=her", *FEW_UPDATES)
    train("whole", *common)
    train("parts", *common, stop_at=75)
    assert not train("parts", *common)["warnings"]
    assert outcome(tmp_path / "whole") == outcome(tmp_path / "parts")


@pytest.mark.parametrize(("name", "edge"), [("EndsAtGoal", -2), ("Cliff", -0.8)])
def test_a_relabelled_step_ends_where_a_real_one_would(name, edge):
    train("run", faulty(name), *LONG_HER, stop_at=600)
    assert not train("run", faulty(name), *LONG_HER)["warnings"]
    rows = checkpoint("run")["replay"]["store"]["rows"]
    reward, x, _, _, discount = rows[:, 4:].T
    assert len(rows) > 4000 and torch.equal(discount == 0, (reward == 1) | (x < edge))


def test_no_transition_spans_a_reset_that_the_environment_made():
    train("run", faulty("ResetsItself"), *FEW_UPDATES)
    rows = checkpoint("run")["replay"]["store"]["rows"]
    assert (rows[:, 3] == rows[:, 0] + 1).all()


def test_bounds_that_change_at_the_first_reset_are_refused():
    with pytest.raises(BadInput, match="__init__"):
        train("run", faulty("LateBounds"))


@pytest.mark.parametrize(("rule", "rate"), [("last", 0), ("any", 1)])
def test_success_counts_at_the_last_step_or_at_any(rule, rate):
    train("run", faulty("BriefSuccess"), f"env.success={rule}", *FEW_UPDATES)
    logged = curves("run")
    assert logged["eval/success_rate"][-1][1] == logged["train/success_rate"][-1][1] == rate


def test_a_video_has_a_picture_or_a_warning(cli, monkeypatch):
    pytest.importorskip("imageio_ffmpeg")
    train("run", faulty("BlackFilm"), "steps=41")
    monkeypatch.delenv("SDL_VIDEODRIVER", raising=False)
    assert "blank" not in cli("eval", "run", "video=true", "episodes=1").err
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    assert "blank" in cli("eval", "run", "video=true", "episodes=1").err

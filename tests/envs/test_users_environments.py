"""Environments with unusual spaces, wrappers and faults, and those of the common suites."""

import json

import gymnasium as gym
import numpy as np
import pytest
import toy_envs
from gymnasium import spaces
from helpers import LEARN, curves, outcome, settings, tiny, toy, train, weights

import rltrain
from rltrain.envs.open import open_for_scoring
from rltrain.envs.simulator import Simulator
from rltrain.policy.actions import Actions
from rltrain.policy.observations import Observations


@pytest.mark.parametrize("name", ["Lopsided", "Grid", "HalfFloat", "Nested", "Sloppy", "Kelvin"])
def test_it_learns_and_the_loaded_policy_acts_in_its_terms(name):
    train("run", toy(name), *LEARN, f"network.normalize_obs={name == 'Kelvin'}")
    policy = rltrain.load_policy("run")
    env = gym.make(f"toy/{name}-v0").unwrapped
    rewards = [env.pay(policy(env.reset(seed=seed)[0])) for seed in range(30)]
    assert np.mean(rewards) > -0.02  # always choosing the middle gets -0.12


def test_each_dimension_has_its_own_bounds():
    actions = Actions.of(toy_envs.Lopsided.action_space)
    assert actions.scale(np.ones(4)).tolist() == actions.high.tolist()
    assert actions.scale(-np.ones(4)).tolist() == actions.low.tolist()
    assert actions.scale(np.zeros(4)) == pytest.approx([8, -0.0005, 3, -250])


def test_any_flattenable_space_is_flattened_as_gymnasium_does():
    pair = spaces.Tuple([spaces.MultiDiscrete([2, 3], start=[1, -1]), spaces.Box(0, 1, (2, 2))])
    either = spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1, (2,))])
    space = spaces.Dict(b=pair, a=spaces.Discrete(3, start=-1), t=spaces.Text(3), e=either, seed=0)
    stored = json.loads(json.dumps(Observations.of(space).describe()))
    for _ in range(20):
        sample = space.sample()
        for layout in (Observations.of(space), Observations.from_description(stored)):
            assert layout.flatten(sample) == pytest.approx(spaces.flatten(space, sample))


def test_an_environment_may_reuse_and_edit_arrays(tmp_path):
    train("plain")
    train("recycled", toy("Recycling"))
    assert outcome(tmp_path / "plain") == outcome(tmp_path / "recycled")


def test_an_endless_environment_is_evaluated_up_to_a_stated_cap(tmp_path):
    summary = train("run", toy("Endless"), "eval.max_steps=30")
    assert len(summary["warnings"]) == 1 and "cut at 30 steps" in summary["warnings"][0]
    assert (tmp_path / "run/eval.csv").read_text().splitlines()[-1].split(",")[3] == "30.0"


def test_an_environment_with_one_instance(cli):
    with pytest.raises(OSError, match="port taken") as caught:
        cli(*tiny(toy("Robot")))
    assert "eval.episodes=0" in caught.value.__notes__[0]
    assert cli(*tiny(toy("Robot"), "eval.episodes=0", "out=run")).code == 0
    assert cli("eval", "run", "episodes=2").code == 0


def test_given_bounds_make_an_unbounded_space_usable():
    env = Simulator(settings(toy("Boundless"), "env.action_high=[1,1,4]").env)
    assert env.actions.scale(np.zeros(3)).tolist() == [0, 0, 2]
    for name in ("Boundless", "Vast"):
        summary = train(name, toy(name), "env.action_low=0", "env.action_high=1")
        assert -20 < summary["eval_return"] < 0


def test_every_instance_gets_the_kwargs_whole():
    chosen = settings(toy("Greedy"), "env.kwargs={options:{scale:2},max_episode_steps:3}")
    assert [Simulator(chosen.env).env.unwrapped.scale for _ in range(2)] == [6, 6]


def test_a_run_that_fails_on_its_first_step_frees_its_folder(cli):
    with pytest.raises(TypeError):
        cli(*tiny("env.kwargs.scale=oops", "out=run"))
    assert cli(*tiny("out=run")).code == 0


def test_kwargs_time_limit_and_wrappers_reach_the_environment():
    wrappers = "env.wrappers=[gymnasium.wrappers.TimeAwareObservation,{_target_:gymnasium.wrappers.ClipReward,min_reward:-0.001,max_reward:0}]"  # noqa: E501
    chosen = settings(
        "env.kwargs.options={a:[1]}", "env.kwargs.scale=1e6", "env.max_episode_steps=2", wrappers
    )
    with open_for_scoring(chosen.env, print) as envs:
        assert envs.reset(envs.all_copies, [0]).shape == (1, 2)
        results = [envs.step(np.float32([[1]]))[1:4] for _ in range(2)]
    assert results == [(-0.001, False, False), (-0.001, False, True)]


def test_success_and_numeric_info_are_logged():
    train("a", toy("Sloppy"))
    train("b")
    assert {"eval/success_rate", "train/success_rate", "info/is_success"} <= curves("a").keys()
    assert [tag for tag in curves("b") if tag.startswith("info/")] == ["info/miss"]


@pytest.mark.parametrize("envs", [(), ("env.num_envs=2", "env.subprocess=true")])
@pytest.mark.parametrize("field", ["reward", "observation"])
def test_a_non_finite_value_stops_the_run_and_spoils_nothing(cli, tmp_path, field, envs):
    faulty = (toy("Faulty"), f"env.kwargs.fault={field}", "env.kwargs.at=75", "eval.episodes=1")
    result = cli(*tiny(*faulty, *envs, "steps=200", "checkpoint.every=50", "out=run"))
    assert result.code == 1 and field in result.err
    assert f"Step {150 if envs else 75}:" in result.err
    assert json.loads((tmp_path / "run/summary.json").read_text())["status"] == "failed"
    assert rltrain.load_policy("run").step == (148 if envs else 74) and weights("run")


def test_a_non_finite_loss_stops_the_run_and_spoils_nothing(cli):
    result = cli(*tiny(toy("Faulty"), "env.kwargs.fault=huge", "env.kwargs.at=60", "out=run"))
    assert result.code == 1 and "loss/critic is" in result.err and "Step " in result.err
    assert np.isfinite(rltrain.load_policy("run")([0.0])).all()


def test_an_error_in_the_users_code_keeps_its_traceback(cli):
    with pytest.raises(AssertionError, match="own mistake"):
        cli(*tiny(toy("Faulty"), "env.kwargs.fault=bug", "env.kwargs.at=5"))


@pytest.mark.parametrize(
    ("fault", "says"), [("crash", "process died"), ("unpicklable", "Traceback")]
)
def test_a_worker_that_fails_is_an_error_not_a_hang(cli, fault, says):
    crash = (
        f"env.kwargs.fault={fault}",
        "env.kwargs.at=5",
        "env.num_envs=2",
        "env.subprocess=true",
    )
    result = cli(*tiny(toy("Faulty"), *crash))
    assert result.code == 1 and says in result.err


def test_subprocesses_change_nothing(tmp_path):
    train("here", "env.num_envs=3")
    train("there", "env.num_envs=3", "env.subprocess=true")
    assert outcome(tmp_path / "here") == outcome(tmp_path / "there")


@pytest.mark.parametrize(
    ("module", "overrides"),
    [
        ("mujoco", "env=Hopper-v5"),
        ("Box2D", "env=LunarLanderContinuous-v3"),
        ("dm_control", "env=dm_control/cartpole-balance-v0"),
        ("gymnasium_robotics", "env=FetchReach-v4 replay=her"),
    ],
)
def test_suites_train_and_resume_exactly(module, overrides, tmp_path):
    pytest.importorskip(module)
    overrides = (*overrides.split(), "env.max_episode_steps=30", "eval.episodes=1")
    train("whole", *overrides)
    train("broken", *overrides, stop_at=71)
    train("broken", *overrides)
    assert outcome(tmp_path / "whole") == outcome(tmp_path / "broken")

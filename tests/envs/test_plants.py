"""An environment as its author wrote it: unregistered, shaped for training, or with a history."""

import gymnasium as gym
import numpy as np
import pytest
import toy_envs
from helpers import AT_ONCE, LEARN, checkpoint, curves, outcome, settings, tiny, toy, train

import rltrain
from rltrain.envs.simulator import Simulator
from rltrain.policy.history import History

CLASS = ("env=toy_envs:Aim", "env.max_episode_steps=10")


def test_a_class_or_a_function_trains_like_its_registered_id(cli):
    train("registered")
    for folder, env in {"class": CLASS, "function": ["env=toy_envs:make_aim"]}.items():
        train(folder, *env, stop_at=65)
        assert cli("resume", folder).code == cli("eval", folder, "episodes=2").code == 0
        assert outcome(folder) == outcome("registered")


@pytest.mark.parametrize(("steps", "length"), [(1000, "1,000"), (6000, "5,000")])
def test_episodes_that_seem_to_have_no_end_are_pointed_out(steps, length):
    idle = (
        f"steps={steps}",
        f"hparams.warmup_steps={steps - 1}",
        "eval.episodes=0",
        "log.every=500",
    )
    (warning,) = train("run", CLASS[0], *idle)["warnings"]
    assert f"{length} steps" in warning and "env.max_episode_steps" in warning
    assert train("limited", *CLASS, *idle)["warnings"] == []


@pytest.mark.parametrize("envs", ["", "env.num_envs=2", "env.num_envs=2 env.subprocess=true"])
def test_training_only_settings_change_what_is_learnt_from_but_not_the_score(envs):
    frozen = ("hparams.actor_lr=1e-30", "steps=50", *envs.split())
    train("plain", *frozen)
    plain = curves("plain")
    scores = rltrain.evaluate("plain", ["episodes=2"])
    shapings = {
        "kwargs": "env.train_kwargs.scale=1000",
        "wrappers": "env.train_wrappers=[{_target_:toy_envs.Louder,by:1000}]",
    }
    for folder, shaping in shapings.items():
        train(folder, *frozen, shaping)
        shaped = curves(folder)
        assert shaped["eval/return"] == plain["eval/return"]
        assert shaped["train/return"][-1][1] == pytest.approx(1000 * plain["train/return"][-1][1])
        assert rltrain.evaluate(folder, ["episodes=2"]) == scores


def test_training_kwargs_are_merged_into_nested_ones():
    both = (
        "env.kwargs={options:{scale:2,a:1},max_episode_steps:3}",
        "env.train_kwargs.options.a=5",
    )
    assert Simulator(settings(toy("Greedy"), *both).env, training=True).env.unwrapped.scale == 6


def test_the_history_by_hand():
    history = History(length=2, obs_size=2, action_size=1)
    f = np.float32
    first = history.start(f([1, 10]))
    second = history.advance(first, f([0.5]), f([3, 10]))
    third = history.advance(second, f([-1]), f([6, 9]))
    fourth = history.advance(third, f([0.25]), f([6, 9]))
    assert first.tolist() == [1, 10, 0, 0, 0, 0, 0, 0] and history.size == 8
    assert second.tolist() == [3, 10, 2, 0, 0, 0, 0.5, 0]
    assert third.tolist() == [6, 9, 3, -1, 2, 0, -1, 0.5]
    assert fourth.tolist() == [6, 9, 0, 0, 3, -1, 0.25, -1]


@pytest.mark.parametrize("envs", ["", "env.num_envs=3", "env.num_envs=2 env.subprocess=true"])
def test_a_stored_history_holds_its_own_episode_and_nothing_else(envs):
    train("run", toy("Counter"), "env.history=2", *envs.split(), stop_at=66)
    train("run", toy("Counter"), "env.history=2", *envs.split())
    rows = checkpoint("run")["replay"]["store"]["rows"].numpy()
    taken = {(row[0], row[1]): row[8] for row in rows}
    for episode, t, *history in [*rows[:, :8], *rows[:, 10:18]]:
        changes = [0, t >= 1, 0, t >= 2]
        assert history == changes + [taken.get((episode, t - back), 0) for back in (1, 2)]


def test_a_hindsight_goal_has_stood_still():
    train("run", toy("DriftingGoal"), "replay=her", "env.history=1", *AT_ONCE, "steps=10")
    rows = checkpoint("run")["replay"]["store"]["rows"]
    goal_changes = rows[:, [8, 9, 25, 26]]
    position_changes = rows[:, 23:25]
    assert (
        goal_changes[1:10].all() and not goal_changes[10:].any() and position_changes.any(1).all()
    )


def test_a_history_solves_a_task_with_a_delay():
    scores = [
        train(f"run{n}", *LEARN, toy("Echo"), f"env.history={n}", "steps=1500")["eval_return"]
        for n in (0, 1)
    ]
    assert scores[0] < -0.7 and scores[1] > -0.3


def play(policy, env, seed):
    obs, _ = env.reset(seed=seed)
    observations = []
    actions = []
    total = 0
    policy.reset()
    for _ in range(10):
        observations.append(obs)
        actions.append(policy(obs))
        obs, reward, *_ = env.step(actions[-1])
        total += reward
    return np.array(observations), np.array(actions), total


def test_the_loaded_policy_its_batch_and_its_export_all_keep_the_history(cli):
    train(
        "run",
        toy("Lopsided"),
        "env.history=3",
        "network.normalize_obs=true",
        "hparams.actor_lr=0.02",
    )
    policy = rltrain.load_policy("run")
    env = toy_envs.Lopsided()
    observations, actions, totals = map(
        np.array, zip(*(play(policy, env, s) for s in (7, 8)), strict=True)
    )
    scored = rltrain.evaluate("run", {"episodes": 2, "seed": 7})
    assert [row["return"] for row in scored] == pytest.approx(totals)

    with pytest.raises(rltrain.BadInput, match=r"policy\.reset"):
        policy.batch(observations[:, 0])
    policy.reset()
    for t in range(10):
        np.testing.assert_allclose(
            policy.batch(observations[:, t]), actions[:, t], rtol=1e-4, atol=1e-6
        )

    onnxruntime = pytest.importorskip("onnxruntime")
    assert "zeros when an episode starts" in cli("export", "run").out
    session = onnxruntime.InferenceSession("run/policy.onnx")
    state = np.zeros((2, session.get_inputs()[1].shape[1]), np.float32)
    for t in range(10):
        action, state = session.run(
            ["action", "next_state"], {"observation": observations[:, t], "state": state}
        )
        np.testing.assert_allclose(action, actions[:, t], rtol=1e-4, atol=1e-6)


def test_a_setpoint_that_never_moved_in_training_gives_no_jolt_when_it_does():
    train("run", toy("Reach"), "env.history=2", "network.normalize_obs=true")
    policy = rltrain.load_policy("run")
    obs = gym.make("toy/Reach-v0").reset(seed=0)[0]
    nudged = obs | {"desired_goal": obs["desired_goal"] + 1e-4}
    actions = []
    for second in (obs, nudged):
        policy.reset()
        policy(obs)
        actions.append(policy(second))
    np.testing.assert_allclose(*actions, atol=1e-3)


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ("env=toy_envs:Lopsidd", "Did you mean Lopsided?"),
        ("env=toy_envs:box", "missing a required argument"),
        ("env=toy_envs:not_an_env", "gymnasium.Env"),
        ("env.train_kwargs.scael=2", "env.train_kwargs"),
        ("env.train_wrappers=[gymnasium.wrappers.TimeAwareObservation]", "evaluation has"),
    ],
)
def test_mistakes_get_one_message(arguments, says, cli):
    result = cli(*tiny(arguments))
    assert result.code == 2 and says in result.err


def test_a_dict_of_actions_is_trained_played_and_exported(cli):
    train("run", toy("TwoHands"), "steps=45")
    policy = rltrain.load_policy("run")
    env = toy_envs.TwoHands()
    total = play(policy, env, seed=7)[2]
    assert rltrain.evaluate("run", "episodes=1 seed=7")[0]["return"] == pytest.approx(total)
    assert all(map(env.action_space.contains, policy.batch([[0.1], [0.2]])))
    assert "action['left'], action['right']" in cli("export", "run", "to=p.c").out

"""Vector environments give what single environments would, however they start new episodes."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import FEW_UPDATES, LEARN, checkpoint, curves, outcome, settings, tiny, train
from replay.test_writers import check_counter_row

import rltrain
from rltrain.envs import vector
from rltrain.envs.info import VectorInfos
from rltrain.training.run import Run

MODES = [
    f"env=batched_envs:synced env.kwargs.mode={m}" for m in ("NextStep", "SameStep", "Disabled")
]
UNDECLARED = [f"env=batched_envs:undeclared env.kwargs.mode={m}" for m in ("NextStep", "SameStep")]
WHOLE = [*MODES, "env=batched_envs:LikeManiSkill", *UNDECLARED]
ISAAC = "env=batched_envs:LikeIsaac"
FOUR = "env.num_envs=4"
AIMS = ("env=batched_envs:Aims", FOUR, "env.max_episode_steps=10")
UNTRAINED = ("hparams.warmup_steps=116", "graphs=false")  # Tests of the data need few updates.


def stored(folder="run"):
    return checkpoint(folder)["replay"]["store"]["rows"].numpy()


def steps_by_episode(rows):
    return {e: sorted(rows[rows[:, 0] == e, 1].tolist()) for e in np.unique(rows[:, 0])}


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("form", [*WHOLE, "env=batched_envs:by_keywords"])
def test_every_transition_is_stored_once_and_none_spans_a_reset(form, n):
    steps = train("run", *form.split(), FOUR, *UNTRAINED, f"hparams.n_step={n}")["steps"]
    assert steps - 4 * (n - 1) <= len(stored()) <= steps
    for row in stored().tolist():
        check_counter_row(row, n, 0.99)
    found = steps_by_episode(stored())
    assert all(times == list(range(len(times))) for times in found.values())
    assert sum(len(times) < min(episode % 14 + 1, 10) for episode, times in found.items()) <= 4


@pytest.mark.parametrize("form", [ISAAC, "env=batched_envs:undeclared env.kwargs.info=none"])
def test_a_step_whose_last_observation_is_hidden_is_dropped_unless_it_terminates(form):
    train("run", *form.split(), FOUR, "steps=400", "hparams.warmup_steps=396")
    episode, t, _, reward, next_episode, next_t, discount = stored().T
    assert (next_episode == episode).all() and (reward == t + 1).all()
    assert ((discount == 0) == (t == episode % 14)).all() and (discount == 0).any()
    assert (next_t == t + 1)[discount > 0].all() and next_t.max() == 9
    assert max(length for _, length in curves("run")["train/length"]) <= 10
    assert form != ISAAC or curves("run")["info/log/heat"][-1][1] == 2


def test_an_info_entry_counts_only_for_the_copies_that_have_it():
    statistics = "env.wrappers=[gymnasium.wrappers.vector.RecordEpisodeStatistics]"
    train("run", "env=batched_envs:synced", FOUR, statistics, "log.every=120", *FEW_UPDATES)
    assert curves("run")["info/episode/r"] == curves("run")["train/return"]


def test_final_infos_may_be_a_dict_for_each_copy():
    info = {"is_success": np.array([False] * 3), "final_info": [None, {"is_success": True}, None]}
    infos = VectorInfos(info, valid=np.array([True] * 3), ended=np.array([False, True, False]))
    assert infos.success().tolist() == [0, 1, 0] and infos.of(1) == {"is_success": True}


def test_processes_do_not_share_the_episodes_of_a_batch_that_ignores_its_seeds():
    train("run", *AIMS, "env.kwargs.is_seeded=false", "steps=44", "graphs=false")
    rows = rltrain.evaluate("run", "episodes=12 jobs=2")
    assert len({row["return"] for row in rows}) == len(rows) == 12


@pytest.mark.parametrize("form", [*MODES, ISAAC, f"{ISAAC} env.kwargs.is_alone=true"])
def test_a_batch_resumes_exactly(form, tmp_path):
    common = (*form.split(), FOUR, "hparams.n_step=3", "env.history=2", "noise=pink", *FEW_UPDATES)
    train("whole", *common)
    for stop_at in (30, 77, None):  # It stops in the warm-up, and again after it.
        warnings = train("parts", *common, stop_at=stop_at)["warnings"]
        assert not any("exact" in warning for warning in warnings)
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")


def test_a_batch_that_does_not_repeat_keeps_what_it_learnt_and_says_so():
    common = (*AIMS, "env.kwargs.is_seeded=false")
    train("run", *common, stop_at=66)
    result = train("run", *common)
    assert "not exact" in result["warnings"][0] and result["updates"] == 80 and len(stored()) == 120


@pytest.mark.parametrize("form", [*MODES, ISAAC])
def test_evaluation_plays_each_copys_first_episode_and_so_favours_no_short_ones(form):
    train("run", *form.split(), FOUR, "steps=44", "graphs=false")
    batched = rltrain.evaluate("run", "episodes=10 baseline=controllers:idle")
    single = batched[:10]
    if form != ISAAC:
        single = rltrain.evaluate("run", "episodes=10 env=toy_envs:toy/Counter-v0 ~env.kwargs.mode")
    assert [row["seed"] for row in batched] == [*range(1000, 1010)] * 2
    for name in ("return", "length"):
        assert [row[name] for row in batched] == [row[name] for row in single] * 2


def test_a_stateful_baseline_has_a_state_for_each_copy():
    train("run", *AIMS, "steps=44", "graphs=false", "eval.baseline=controllers:Alternating")
    rows = rltrain.evaluate("run", "episodes=4 baseline=controllers:Alternating")
    assert [row["action_change"] for row in rows if row["controller"] == "baseline"] == [1] * 4


def test_a_batch_learns_records_and_exports(cli):
    assert train("run", *LEARN, *AIMS)["eval_return"] > -0.1
    assert curves("run")["train/success_rate"][-1][1] == 1 and "info/miss" in curves("run")
    assert cli("record", "run", "episodes=6", "to=log.csv").code == 0
    with Path("log.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [int(row["step"]) for row in rows] == [*range(10)] * 6
    for row in rows:
        miss = float(row["action_0"]) - float(row["observation_0"])
        assert float(row["reward"]) == pytest.approx(-(miss**2), abs=1e-6)
    assert cli("export", "run", "to=p.c").code == 0


def test_hindsight_works_on_a_batch():
    train(
        "run",
        "env=batched_envs:synced",
        "env.kwargs={name:Reach,mode:SameStep}",
        FOUR,
        "replay=her",
    )
    _, _, reward, next_obs, _ = np.split(stored(), [6, 8, 9, 15], axis=1)
    is_far = np.linalg.norm(next_obs[:, :2] - next_obs[:, 2:4], axis=1) > 0.15
    assert len(reward) == 5 * 120 and (reward[:, 0] == -1.0 * is_far).all() and not is_far.all()


def test_an_id_gives_its_batch_only_for_several_copies():
    assert train("one", "env=batched_envs:Both-v0")["eval_return"] == 10
    assert train("four", "env=batched_envs:Both-v0", FOUR)["eval_return"] < 0


@pytest.mark.parametrize(
    "more", ["noise=pink hparams.n_step=3 env.history=2", "algo=sac replay=lap"]
)
def test_tensors_stay_on_their_device_from_simulator_to_replay(more, monkeypatch):
    """The CPU stands in for a GPU here."""
    common = (ISAAC, "env.kwargs.name=Aim", "env.num_envs=300", "network.normalize_obs=true")
    common += ("steps=3000", "hparams.update_every=100", "eval.episodes=0", *more.split())
    train("host", *common, "log.every=1e4")
    monkeypatch.setattr(vector, "KEPT_ON", ("cpu",))
    to_host = torch.Tensor.numpy
    step = Run.step
    copied = []

    def noting(tensor):
        copied.append(tensor.shape)
        return to_host(tensor)

    def watched(run):
        with monkeypatch.context() as patch:
            if run.steps >= 1000:  # The normaliser looks at the first transitions on the host.
                patch.setattr(torch.Tensor, "numpy", noting)
            step(run)

    monkeypatch.setattr(Run, "step", watched)
    train("device", *common, "log.every=1e4", stop_at=2400)
    assert copied and not any(len(shape) == 2 and shape[0] == 300 for shape in copied)
    np.testing.assert_allclose(stored("device")[:1500], stored("host")[:1500], atol=1e-3)
    assert "runs on a GPU" in train("device", *common, "log.every=1e4")["warnings"][0]


@pytest.mark.parametrize(
    ("fault", "says"),
    [
        ("observation", "Step 60: in environment 2, observation[0] is nan"),
        ("reward", "Step 60: in environment 2, the reward is inf"),
        ("ragged", "Step 60: in environment 2, observation has shape (2,)"),
        ("short", "Step 60: the reward has shape (3,)"),
    ],
)
def test_a_wrong_value_names_the_copy_and_the_step(fault, says, cli):
    result = cli(*tiny(*AIMS, f"env.kwargs.fault={fault}", "out=run"))
    assert says in result.err and len(stored()) == 56


def test_only_the_failed_copys_episode_is_skipped():
    result = train("run", *AIMS, "env.kwargs.fault=observation", "env.on_error=skip_episode")
    assert result["skipped_episodes"] == 1 and np.isfinite(stored()).all()
    assert len(stored()) == result["steps"] == 122  # it sat out six steps of 32


@pytest.mark.parametrize(
    ("words", "says"),
    [
        ("env=batched_envs:VecEnv", "Give the environment inside it"),
        ("env=batched_envs:fixed_size", "a parameter num_envs"),
        ("env=batched_envs:ignores_its_size", "num_envs=4 and made 3"),
        ("env=batched_envs:synced env.kwargs.num_envs=2", "size is env.num_envs"),
        ("env=batched_envs:synced env.subprocess=true", "env.subprocess=false"),
        ("env=batched_envs:synced env.wrappers=[gymnasium.wrappers.ClipAction]", "wrappers.vector"),
        (
            "env=batched_envs:synced env.wrappers=[gymnasium.wrappers.vector.NormalizeObservation]",
            "network.normalize_obs",
        ),
        ("env=batched_envs:undeclared env.kwargs={name:Unpaid,info:none}", "autoreset_mode"),
        ("env=batched_envs:resets_all", "has reset the others too"),
    ],
)
def test_mistakes_get_one_message(words, says, cli):
    result = cli(*tiny(FOUR, *words.split()))
    assert result.code == 2 and says in result.err


def test_a_large_batch_gets_fewer_and_larger_updates_unless_its_steps_are_dear():
    def auto(*overrides):
        keys = "batch_size", "warmup_steps"
        chosen = settings(
            "preset=auto", *(f"hparams.{k}=auto" for k in keys), "eval.every=auto", *overrides
        )
        return chosen.hparams.update_every, chosen.hparams.batch_size, chosen.eval.every

    assert auto("steps=1e6") == auto("steps=1e6", FOUR) == (1, 64, 5000)
    assert auto("steps=1e6", "env.num_envs=256") == (64, 256, 320_000)
    assert auto("steps=1e6", "env.num_envs=256", "env.subprocess=true") == (1, 64, 5000)
    assert auto("steps=1e5", "env.num_envs=256")[0] == 10

"""Logs against live play, in every format, and as people really save them."""

import json
import tracemalloc
from dataclasses import replace
from functools import reduce
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import (
    checkpoint,
    curves,
    one_step,
    outcome,
    settings,
    tiny,
    toy,
    train,
    weights,
)
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from shortcuts import without_drawing

import rltrain
from rltrain.agents.td3 import TD3
from rltrain.cli.main import main
from rltrain.logs.base import NEW_EPISODE, Block
from rltrain.logs.logged import Logged, transitions
from rltrain.logs.open import open_log
from rltrain.policy.history import History
from rltrain.replay.n_step import NStep
from rltrain.support.errors import BadInput
from rltrain.training.offline_data import spaces_of

h5py = pytest.importorskip("h5py")
minari = pytest.importorskip("minari")
NO_PLANT = ("algo=td3_bc", "env=none", "env.action_low=-2", "env.action_high=2")
NAMED = ("data.observation=[angle_deg]", "data.action=volts")
CLEAN = """episode,t_s,angle_deg,volts,reward,terminated
1,0.0,1.5,0.5,-1.25,0
1,0.1,2.5,-1.0,-2.0,0
1,0.2,3.5,2.0,-3.0,1
2,0.0,4.5,1.0,-4.0,0
2,0.1,5.5,0.0,-5.0,0
2,0.2,6.5,0.0,-6.0,0
2,0.9,7.5,0.0,-7.0,0
2,1.0,8.5,0.0,-8.0,0
"""


def read(path, *overrides):
    chosen = settings(*NO_PLANT, "data.path=log.csv", *overrides)  # Composing is slow, but cached.
    log = open_log(replace(chosen.data, path=path))
    spaces = spaces_of(log, chosen.env)
    return Logged(log, path, spaces, chosen, torch.device("cpu"), holds_out=False)


def stored(logged):
    return logged.store.rows[: len(logged.store)].numpy()


def write_hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


@hypothesis_settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(st.tuples(st.integers(1, 9), st.booleans()), min_size=1, max_size=5),
    st.integers(0, 4),
    st.integers(1, 4),
    st.integers(1, 12),
)
def test_logged_rows_become_what_live_play_stores(episodes, length, n_step, block_size):
    rng = np.random.default_rng(0)
    history = History(length, 2, 1)
    writer = NStep(n_step, 0.9)
    live = []
    parts = []
    for steps, terminates in episodes:
        obs, action, reward = (rng.random((steps + 1, *n), np.float32) for n in ([2], [1], []))
        inputs = history.start(obs[0])
        last_step = "terminated" if terminates else "truncated"
        for i in range(steps):
            before = inputs
            inputs = history.advance(before, action[i], obs[i + 1])
            ends = last_step if i == steps - 1 else None
            live += writer.write(one_step(before, action[i], reward[i], inputs, ends), None)
        t = np.arange(steps + 1)
        episode = Block(
            obs=obs,
            action=action,
            reward=reward,
            terminated=(t == steps - 1) & terminates,
            begins=(t == 0) * NEW_EPISODE,
            acted=t < steps,
            number=t,
        )
        parts.append(episode)
    whole = reduce(Block.then, parts)
    blocks = [whole.take(slice(i, i + block_size)) for i in range(0, len(whole.obs), block_size)]
    ours = np.concatenate(
        [np.column_stack(t[:6]) for t, _ in transitions(blocks, history, n_step, 0.9)]
    )
    np.testing.assert_allclose(ours, np.vstack([np.column_stack(t[:6]) for t in live]), rtol=1e-6)


def test_no_transition_spans_an_episode_or_a_gap_and_a_time_limit_is_no_termination():
    Path("log.csv").write_text(CLEAN)
    logged = read("log.csv", *NAMED, "hparams.gamma=0.5")
    assert stored(logged).tolist() == [
        [1.5, 0.25, -1.25, 2.5, 0.5],
        [2.5, -0.5, -2, 3.5, 0.5],
        [3.5, 1, -3, 3.5, 0],
        [4.5, 0.5, -4, 5.5, 0.5],
        [5.5, 0, -5, 6.5, 0.5],
        [7.5, 0, -7, 8.5, 0.5],
    ]
    said = "\n".join(logged.lines)
    assert "2 episodes, 8 rows, 1 terminations, 1 gaps" in said and "dropped   2 rows" in said
    assert "from -30 to -6.25" in said
    assert len(read("log.csv", *NAMED, "env.history=1").store) == 5  # unknown after the gap


GERMAN = CLEAN.replace(",", ";").replace(".", ",")
SAVED_AS = {
    "semicolons": GERMAN.encode(),
    "byte-order mark": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "old Mac": CLEAN.replace("\n", "\r").encode(),
    "title": ("Prüfstand 3, volts in °C;;;;;\n2026-01-31;;;;;\n\n" + GERMAN).encode("cp1252"),
    "empty rows": ("\n" + CLEAN.replace("\n", "\n\n,,,,,\n")).encode(),
    "names": CLEAN.replace("angle_deg,volts,reward", ' Angle (Deg) ,"VOLTS", Reward').encode(),
    "padded": CLEAN.replace(",", " , ").replace("\n", ",\n").encode(),
    "quoted": "\n".join(f'"{row}"' for row in GERMAN.replace(";", '","').splitlines()).encode(),
    "commas in names": GERMAN.replace("angle_deg", "angle, deg").replace("t_s", "t, s").encode(),
    "flags": CLEAN.replace(",0\n", ",FALSE\n").replace(",1\n", ",True\n").encode(),
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_a_table_is_read_the_same_however_it_was_saved(way):
    Path("clean.csv").write_text(CLEAN)
    Path("saved.csv").write_bytes(SAVED_AS[way])
    assert (
        stored(read("saved.csv", *NAMED)).tobytes() == stored(read("clean.csv", *NAMED)).tobytes()
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("volts", "u"), "Its columns are: episode, t_s, angle_deg, u, reward"),
        (CLEAN.replace("t_s", "Angle deg").replace("angle_deg", "ANGLEDEG"), "several columns"),
        (CLEAN.replace("3.0,1", "3.0,2"), "row 4, column 'terminated'"),
        (CLEAN.replace("-1.0", "-2.5"), "row 3: action[0] is -2.5, outside the bounds -2 to 2"),
        (CLEAN.replace(".", ","), "row 2: it has 10 cells, and the header 6"),
        (GERMAN.replace("8,5", "8.500"), "unclear what the decimal mark is"),
        ('angle_deg,volts,reward\n"1,500",1,1\n7,1,1\n', "unclear what the decimal mark is"),
        ("angle_deg;volts;reward\n980;1;1\n1.010;1;1\n", "unclear what the decimal mark is"),
        ("angle_deg;volts;reward\n980;1;1\n1,010;1;1\n", "unclear what the decimal mark is"),
        (CLEAN.partition("\n")[2], "has no header"),
        (CLEAN.partition("\n")[0], "has 0 rows"),
        ("", "has no header"),
    ],
)
def test_a_faulty_table_gets_a_message_that_names_the_place(text, message):
    Path("log.csv").write_text(text)
    with pytest.raises(BadInput) as refusal:
        read("log.csv", *NAMED)
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "has no header"), (CLEAN.replace("-1.0", "-2.5"), "row 3: action[0] is -2.5")],
    ids=["on opening", "on reading"],
)
def test_a_faulty_table_leaves_no_run_behind(text, message, cli):
    Path("log.csv").write_text(text)
    result = cli(*tiny(*NO_PLANT, *NAMED, "data.path=log.csv", "out=run"))
    assert result.code == 2 and message in result.err and not Path("run").exists()


def test_columns_that_are_not_named_are_guessed_with_care():
    rows = [f"{10 + i},{i},{20 + i},0,0,10:00:0{i + i // 5}" for i in range(9)]
    header = "one, two, three, four, five, six, seven\nobs_10,obs_2,T,action,reward,Time"
    Path("log.csv").write_text("\n".join([header, *rows]))
    logged = read("log.csv")
    assert stored(logged)[:, :2].tolist() == [[i, 10 + i] for i in range(8) if i != 4]
    assert "  time: Time" in logged.lines and "  not used: T" in logged.lines


@without_drawing
def test_a_sweep_needs_no_plant_and_finds_a_missing_log_first(cli):
    Path("log.csv").write_text(CLEAN)
    sweep = ["-m", *tiny(*NO_PLANT, *NAMED, "steps=3"), "out=sweep"]
    assert "no file" in cli(*sweep, "data.path=log.csv,none.csv").err and not Path("sweep").exists()
    assert cli(*sweep, "data.path=log.csv").code == 0
    (config,) = Path("sweep").glob("*/config.yaml")
    assert cli("export", config.parent, "to=p.c").code == 0
    assert "[0]  angle_deg" in Path("p.h").read_text() and "2, volts" in Path("p.h").read_text()


def test_flat_arrays_with_and_without_next_observations():
    obs = np.arange(6.0)[:, None]
    flags = np.eye(6)
    arrays = {"observations": obs, "actions": obs * 0, "rewards": obs, "terminals": flags[1]}
    write_hdf5("bare.h5", **arrays, episode_terminals=flags[1] + flags[3])
    assert stored(read("bare.h5"))[:, [0, 3]].tolist() == [[0, 1], [1, 1], [2, 3], [4, 5]]
    following = np.array([1, 9, 3, 8, 7, 6.0])[:, None]  # row 4 does not lead to row 5
    write_hdf5("full.h5", **arrays, timeouts=flags[3], next_observations=following)
    rows = stored(read("full.h5", "hparams.n_step=2", "hparams.gamma=0.5"))[:, [0, 2, 3, 4]]
    assert rows.tolist() == [
        [0, 0.5, 9, 0], [1, 1, 9, 0], [2, 3.5, 8, 0.25], [3, 3, 8, 0.5], [4, 4, 7, 0.5],
        [5, 5, 6, 0.5],
    ]  # fmt: skip


def test_what_record_writes_is_what_happened_in_every_format(cli, monkeypatch, tmp_path):
    train("run", toy("Nested"), "steps=41")
    for to in ("log.csv", "log.parquet", "sets/log-v0"):
        assert cli("record", "run", "episodes=3", "noise=0.3", f"to={to}").code == 0
    assert "is left as it is" in cli("record", "run", "to=log.csv").err
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "sets"))
    episode = minari.load_dataset("log-v0")[1]
    env = gym.make("toy/Nested-v0")
    env.reset(seed=5001)
    assert [env.step(action)[1] for action in episode.actions] == episode.rewards.tolist()
    assert episode.truncations.tolist() == [False] * 9 + [True]
    table = stored(read("log.csv"))
    whole = stored(read("log-v0"))  # This path is a local id.
    assert table.tobytes() == stored(read("log.parquet")).tobytes()
    assert table.tobytes() == np.delete(whole, [9, 19, 29], axis=0).tobytes()

    file = Path("sets/log-v0/data/metadata.json")
    metadata = json.loads(file.read_text())
    del metadata["action_space"]
    file.write_text(json.dumps(metadata | {"env_spec": '{"entry_point": "planted:Env"}'}))
    for path, message in {"log-v0": "would run the code", "D4RL/x-v2": "downloads nothing"}.items():
        assert message in cli(*tiny(*NO_PLANT, f"data.path={path}")).err
    assert "environment has 1 and 1" in cli(*tiny("data.path=log.csv")).err


def test_loading_takes_little_more_memory_than_the_rows_and_too_many_are_refused(cli):
    widths = {"observations": 17, "actions": 6, "rewards": 1, "terminals": 1}
    write_hdf5("big.h5", **{name: np.zeros((400_000, n), "f") for name, n in widths.items()})
    tracemalloc.start()  # It counts NumPy's arrays, but not the store, which is torch's.
    logged = read("big.h5")
    assert tracemalloc.get_traced_memory()[1] < 0.25 * stored(logged).nbytes
    tracemalloc.stop()
    with h5py.File("vast.h5", "w") as file:
        for name in ("observations", "actions", "rewards", "terminals"):
            file.create_dataset(name, (10**13, 1), "f", chunks=True)
    assert "need is for the log" in cli(*tiny(*NO_PLANT, "data.path=vast.h5")).err


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """Records the best controller for Aim, with noise, and returns the log's bytes."""
    path = tmp_path_factory.mktemp("recorded") / "log.csv"
    assert main(["record", "controllers:perfect", toy("Aim"), "noise=0.3", f"to={path}"]) == 0
    return path.read_bytes()


@pytest.fixture
def log(recorded):
    Path("log.csv").write_bytes(recorded)
    return "data.path=log.csv"


def test_a_policy_is_learnt_from_a_log_alone_and_a_changed_log_is_noticed(cli, log):
    offline = (*NO_PLANT, log, "env.action_low=-1", "env.action_high=1", "steps=400")
    offline += ("hparams.actor_lr=0.01", "hparams.critic_lr=0.01", "hparams.gamma=0.5")
    summary = train("whole", *offline, "algo.alpha=0.5")
    assert "there is no evaluation" in summary["said"] and "held out  90 rows" in summary["said"]
    assert summary["updates"] == 400 and summary["eval_return"] is None
    assert curves("whole")["data/action_gap"][-1][1] == pytest.approx(0.3, abs=0.06)  # the noise
    assert "has no environment" in cli("eval", "whole").err
    assert np.mean([row["return"] for row in rltrain.evaluate("whole", [toy("Aim")])]) > -0.2
    seen = np.loadtxt("log.csv", delimiter=",", skiprows=1)
    seen = seen[(seen[:, 1] < 9) & (seen[:, 0] % 10 != 4), 2]
    normalizer = rltrain.load_policy("whole").network.normalizer
    assert normalizer.mean.item() == pytest.approx(seen.mean(), abs=1e-6)
    assert normalizer.std.item() == pytest.approx(seen.std() + 1e-3)

    train("broken", *offline, "algo.alpha=0.5", stop_at=133)
    text = Path("log.csv").read_text()
    Path("log.csv").write_text(text.replace("0.1", "0.2", 1))
    assert "has changed since the run began" in cli("resume", "broken").err
    Path("moved (1).csv").write_text(text)
    assert cli("resume", "broken", "data.path=moved (1).csv").code == 0
    assert weights("broken") == weights("whole")


@pytest.mark.parametrize("replay", ["uniform", "lap"])
def test_demonstrations_fill_their_share_of_each_batch(log, replay, monkeypatch):
    shares = []
    update = TD3.update

    def watched(self, batch, phase):
        shares.append((batch.reward < -1e3).float().mean().item())
        return update(self, batch, phase)

    monkeypatch.setattr(TD3, "update", watched)
    mix = (log, "data.share=0.25", "env.kwargs.scale=1e12", f"replay={replay}", "graphs=false")
    mix += ("steps=80",)
    train("whole", *mix)
    assert set(shares) == {0.75}
    train("broken", *mix, stop_at=70)
    train("broken", *mix)
    assert outcome("broken") == outcome("whole")


def test_init_from_starts_where_the_other_run_ended(cli, log):
    train("first", "algo=td3_bc", log, "hparams.actor_lr=0.01", "steps=60")
    start = ("init_from=first", "hparams.critic_warmup=30", "noise.sigma=0", "env.kwargs.scale=2")
    assert "and its critics" in train("second", *start, "steps=41")["said"]
    first, second = (rltrain.load_policy(name) for name in ("first", "second"))
    assert first([0.3]) == second([0.3])
    step, score = curves("second")["eval/return"][0]
    assert (step, score) == (0, pytest.approx(2 * curves("first")["eval/return"][-1][1]))
    rows = checkpoint("second")["replay"]["store"]["rows"].numpy()  # warm-up was not random
    np.testing.assert_allclose(rows[:, 1:2], first.batch(rows[:, :1]), atol=1e-6)
    agent = train("third", *start, "steps=72", "algo.critics=3")
    assert settings(*start).hparams.cloning < settings(*start, "algo.critics=3").hparams.cloning
    assert "new critics" in agent["said"] and agent["updates"] == 32
    assert checkpoint("third")["learner"]["agent"]["actor_optimizer.steps"] == 1
    train("broken", *start, "steps=80", stop_at=60)
    train("broken", *start, "steps=80")
    train("whole", *start, "steps=80")
    assert outcome("broken") == outcome("whole")
    error = cli(*tiny("init_from=first", "network.hidden=[16,8]", "out=new")).err
    assert "[16, 16] there, [16, 8] here" in error and not Path("new").exists()
    assert "[1] there, [6] here" in cli(*tiny("init_from=first", toy("Nested"))).err


def test_an_offline_actors_loss_has_no_units(log):
    train("run", "algo=td3_bc", log, "hparams.reward_scale=1e-6", "algo.alpha=0", "steps=4")
    assert 0 < curves("run")["loss/actor"][0][1] < 4  # the squared gap between actions


def test_the_past_actions_of_a_log_without_noise_are_hidden(cli, log):
    cli("record", "controllers:perfect", toy("Aim"), "to=quiet.csv")
    offline = ("algo=td3_bc", "env.history=2", "steps=10")
    quiet = "data.path=quiet.csv"
    assert not train("noisy", *offline, log)["warnings"]
    assert not train("quiet", *offline, quiet)["warnings"]
    (warning,) = train("shown", *offline, quiet, "data.past_actions=true")["warnings"]
    assert "repeat its last action" in warning
    for run, is_blind in (("noisy", False), ("quiet", True), ("shown", False)):
        a, b = (rltrain.load_policy(run).outputs(np.float32([[0, 0, 0, u, u]])) for u in (-1, 1))
        assert (a == b) == is_blind

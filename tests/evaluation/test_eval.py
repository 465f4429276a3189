import csv
import re
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import curves, faulty, outcome, summary, toy, train
from scipy import stats
from shortcuts import without_drawing

import rltrain
from rltrain.evaluation.paired import Paired


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained") / "run"
    train(folder)
    return folder


@pytest.fixture
def _run(trained):
    """Gives the test a trained run of its own, in the folder "run"."""
    shutil.copytree(trained, "run")


def rows(file):
    with Path(file).open(newline="") as stream:
        return list(csv.DictReader(stream))


def by_hand(controller, seed, **kwargs):
    env = gym.make("toy/Aim-v0", **kwargs)
    total = 0.0
    obs = env.reset(seed=seed)[0]
    for _ in range(10):
        obs, reward, *_ = env.step(np.float32(controller(obs)))
        total += reward
    return total


def test_the_paired_interval_is_that_of_a_paired_t_test():
    a, b = np.random.default_rng(0).normal(size=(2, 9)) + np.arange(9) * 100
    paired = Paired.of(a, b)
    assert paired.difference[1:] == pytest.approx(stats.ttest_rel(a, b).confidence_interval())
    assert paired.wins == (a > b).sum()
    assert Paired.of(a - paired.difference.value, b).outcome == "unclear"
    assert (Paired.of(a + 9, b).outcome, Paired.of(a - 9, b).outcome) == ("better", "worse")
    assert Paired.of([2], [1]).outcome == Paired.of([1, 1], [1, 1]).outcome == "unclear"


def test_both_play_the_same_seeds_and_the_files_say_what_happened(cli):
    train("run", "env.history=2")
    words = ("episodes=3", "baseline=controllers:Alternating", "trace=true")
    result = cli("eval", "run", *words, "to=<b>", "env.kwargs.scale=2")
    table = rows("<b>/episodes.csv")
    policy = rltrain.load_policy("run")
    assert list(table[0])[:4] == ["controller", "seed", "return", "length"]
    assert [(r["controller"], int(r["seed"])) for r in table] == [
        (name, seed) for name in ("policy", "baseline") for seed in (1000, 1001, 1002)
    ]
    assert float(table[0]["return"]) == pytest.approx(by_hand(policy, 1000, scale=2))
    actions = iter([-0.5, 0.5] * 5)
    baseline = {key: float(value) for key, value in list(table[4].items())[1:]}
    assert baseline["return"] == pytest.approx(by_hand(lambda _: [next(actions)], 1001, scale=2))
    assert baseline["action_effort"] == 0.5
    assert baseline["action_change"] == 1
    assert baseline["share_at_bound"] == 0
    assert baseline["info/miss"] == pytest.approx(-baseline["return"] / 10)
    steps = rows("<b>/trace.csv")
    for step in steps:  # The action answers the observation in the same row.
        miss = float(step["action[0]"]) - float(step["observation[0]"])
        assert float(step["reward"]) == pytest.approx(-2 * miss**2, abs=1e-5)
    assert len(steps) == 60 and "The policy beats controllers:Alternating" in result.out
    page = Path("<b>/eval.html").read_text()
    assert page.index("The policy beats") < page.index("<table") and page.count("<img") == 3
    assert not re.search(r'(src|href)="(?!data:)', page)
    returned = rltrain.evaluate("run", [*words[:2], "env.kwargs.scale=2"])
    assert [{key: str(value) for key, value in row.items()} for row in returned] == table


@pytest.mark.usefixtures("_run")
def test_a_grid_is_the_same_in_several_processes_and_keeps_text_as_text(cli):
    words = ["episodes=3", "baseline=controllers:flat_out", "env.kwargs.scale=1,-1"]
    words.append("env.kwargs.options={a:'=1+<script>$x^$'},null")
    result = cli("eval", "run", *words, "to=one")
    assert "in 2 of 4 settings. It is worse with scale=-1" in result.out
    table = rows("one/episodes.csv")
    assert list(table[0])[:4] == ["controller", "env.kwargs.scale", "env.kwargs.options", "seed"]
    assert len(table) == 24 and table[3]["share_at_bound"] == "1.0"
    assert float(table[12]["return"]) == -float(table[0]["return"])
    assert "<script>" not in Path("one/eval.html").read_text()
    assert len(list(Path("one").glob("grid-*.png"))) == 2
    spread = rltrain.evaluate("run", [*words, "jobs=2"])
    assert [str(row["return"]) for row in spread] == [row["return"] for row in table]


def test_an_episode_that_fails_is_dropped_for_both():
    train("run", faulty("Flaky"), "steps=41")
    words = ["episodes=5", "env.kwargs.nan_share=0.7", "env.on_error=skip_episode"]
    seeds = [row["seed"] for row in rltrain.evaluate("run", [*words, "baseline=controllers:idle"])]
    assert seeds[:5] == seeds[5:] and seeds[4] > 1004


@pytest.mark.usefixtures("_run")
@without_drawing
def test_bad_input_gets_one_message_and_overwrites_nothing(cli, monkeypatch):
    train("painted", toy("Painted"), "steps=41")
    monkeypatch.delenv("DISPLAY", raising=False)
    monkeypatch.delenv("WAYLAND_DISPLAY", raising=False)
    monkeypatch.setattr("sys.platform", "linux")
    for _ in range(2):  # The same request may be repeated.
        assert cli("eval", "run", "episodes=1", "to=old").code == 0
    before = {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}
    for words, message in {
        "run baseline=nowhere:PID": "no module 'nowhere'",
        "run baseline=controllers:perfekt": "Did you mean perfect",
        "run baseline=controllers:Needy": "takes no arguments",
        "run baseline=controllers:two_actions": "shape (2,), but an action has shape (1,)",
        "run baseline=controllers:forgetful": "returned None",
        "run env.kwargs.scael=1,2": "Did you mean scale",
        "run env.kwarg.scale=1,2": "Unknown key",
        "run env.max_episode_steps=5,0": "at least 1",
        "run env.kwargs.scale=range(1e9)": "the limit is 1,000",
        "run env.kwargs.scale=interval(1,2)": "lists no values",
        "run seed=1,2": "several values",
        "run to=old": "holds other results",
        "run to=run": "holds other results",
        "run to=run/eval.csv/x": "is not a folder",
        "run render=true": "has no window",
        "painted render=true": "needs a screen",
        "run policy=50": "keep_policies",
    }.items():
        result = cli("eval", "to=new", *words.split())
        assert result.code == 2 and message in result.err and not result.out, words
    with pytest.raises(ZeroDivisionError):  # The user's own error keeps its traceback.
        cli("eval", "run", "baseline=controllers:broken", "to=new")
    assert before == {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}


@pytest.mark.usefixtures("_run")
@without_drawing
def test_results_of_a_controller_that_has_changed_since_are_kept(cli, monkeypatch):
    words = ("eval", "run", "episodes=2", "baseline=controllers:idle", "to=out")
    cli(*words)
    before = rows("out/episodes.csv")
    monkeypatch.setattr("controllers.idle", lambda obs: 0.5)
    assert "results go to out-2" in cli(*words).err
    assert rows("out/episodes.csv") == before != rows("out-2/episodes.csv")


@without_drawing
def test_a_baseline_in_training_is_scored_once_and_changes_nothing(cli):
    train("plain", "eval.episodes=6")
    train("run", "eval.baseline=controllers:perfect", "eval.episodes=6", stop_at=70)
    assert "is worse than controllers:perfect" in cli("resume", "run").out
    assert outcome("run")[:2] == outcome("plain")[:2]
    assert [step for step, _ in curves("run")["eval/baseline"]] == [0, 50, 100, 120]
    # A baseline can also be added to a finished run.
    assert cli("resume", "plain", "eval.baseline=controllers:idle").code == 0
    idle = np.mean([by_hand(lambda _: [0], seed) for seed in range(6)])
    assert summary("plain")["baseline"]["return"] == pytest.approx(idle)
    assert "The baseline controllers:idle scores" in cli("report", "plain").out


def test_the_policy_of_each_evaluation_can_be_kept_and_picked(cli):
    train("short", "steps=100")
    train("run", "checkpoint.keep_policies=true")
    kept = Path("run/policies/100.safetensors")
    assert kept.read_bytes() == Path("short/policy.safetensors").read_bytes()
    picked = rltrain.evaluate("run", "policy=100 episodes=2")
    assert picked == rltrain.evaluate("short", "episodes=2")
    assert "[50, 100, 120]" in cli("export", "run", "policy=99", "to=p.c").err
    assert cli("export", "run", "policy=50", "to=p.c").code == 0
    assert "step 50" in Path("p.h").read_text()

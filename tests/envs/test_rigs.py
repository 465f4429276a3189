"""A real machine moves only when it is asked to, and is closed on every way out."""

import signal
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from helpers import Forked, checkpoint, curves, is_gone, tiny, train, wait_for

import rltrain
from rltrain.envs import checks
from rltrain.training.learner import Learner

RIG = "env=faulty_envs:Rig"


def calls():
    """Returns the calls that the rig has logged since the last look."""
    log = Path("rig.log")
    lines = log.read_text().splitlines() if log.exists() else []
    log.unlink(missing_ok=True)
    return lines


def moves(lines):
    return [line for line in lines if line.startswith("step")]


def test_showing_settings_touches_no_plant(cli):
    assert "gamma: auto" in cli(RIG, "--cfg", "job").out
    assert calls() == []


@pytest.mark.parametrize(("drifts_from", "holds"), [(0, False), (99, True)])
def test_no_random_action_is_held_on_a_machine(drifts_from, holds):
    long = "env.max_episode_steps=20", "hparams.warmup_steps=110", "eval.episodes=0"
    train("run", RIG, f"env.kwargs.drifts_from={drifts_from}", "noise=holding", *long)
    assert any(a == b for a, b in pairwise(moves(calls())[:110])) == holds


@pytest.mark.parametrize(
    ("words", "sigma"),
    [("", 0.3), ("noise.sigma=0.6", 0.6), ("env.kwargs.drifts_from=99", 0.6)],
)
def test_the_automatic_noise_is_narrower_on_a_machine(words, sigma):
    for stop_at in (2, 4):  # The second time, the command is repeated.
        train("run", RIG, "noise=auto", "eval.episodes=0", *words.split(), stop_at=stop_at)
        assert checkpoint("run")["settings"]["noise"]["sigma"] == sigma


def sent():
    return np.array([float(line.split()[1]) for line in moves(calls())])


@pytest.mark.parametrize(
    "mix",
    [
        "preset=auto",  # This also plays some episodes to find their length.
        "noise=ou noise.sigma=2",
        "algo=sac",
        "algo=td7 algo.embedding=8",
        "env.kwargs.drifts_from=2",  # Its resets repeat, as those of a machine that homes do.
        "env.kwargs.drifts_from=2 eval.episodes=0",  # It also has no second instance to try.
    ],
)
def test_a_machine_is_moved_gently_until_the_actor_has_learnt(mix):
    common = (RIG, "steps=1040", "hparams.actor_lr=0.1", "eval.every=20", "graphs=false")
    for stop_at in (30, 70):
        train("run", *common, *mix.split(), stop_at=stop_at)
        actions = sent()
        assert 0.05 < np.abs(actions).max() <= 0.2 * 40 ** (30 / 500)
        assert np.abs(np.diff(actions[-30:])).max() <= 0.05 * 40 ** (30 / 500)


@pytest.mark.parametrize("resolution", [1e-4, 1])
@pytest.mark.parametrize(("warming", "is_machine"), [(0.5, True), (1e-4, False)])
def test_an_offset_or_a_coarse_sensor_does_not_hide_a_machine(resolution, warming, is_machine):
    kiln = f"env.kwargs={{resolution:{resolution},warming:{warming}}}"
    train("run", "env=faulty_envs:Kiln", kiln, stop_at=30)
    assert (np.abs(sent()).max() <= 0.2) == is_machine


@pytest.mark.parametrize(("bounds", "near"), [("[0,100]", (0, 10)), ("[20,80]", (44, 56))])
def test_warm_up_stays_near_no_input_or_else_mid_range(bounds, near):
    train("run", RIG, f"env.kwargs.bounds={bounds}", stop_at=40)
    actions = sent()
    assert near[0] <= actions.min() < actions.max() <= near[1]


def test_a_simulator_of_gymnasiums_is_no_machine_although_it_does_not_repeat():
    pytest.importorskip("Box2D")
    train("run", "env=BipedalWalker-v3", stop_at=20)
    assert checkpoint("run")["replay"]["store"]["rows"][:, 24:28].abs().max() > 0.9


def test_a_machine_is_not_evaluated_while_its_actions_are_limited():
    train("run", RIG, "eval.every=20", "graphs=false")
    assert [step for step, _ in curves("run")["eval/return"]] == [80, 100, 120]


def test_a_warm_start_holds_no_random_action_either():
    simulated = (RIG, "env.kwargs.drifts_from=99", "env.max_episode_steps=20", "eval.episodes=0")
    train("first", *simulated, "steps=42")
    calls()
    noise = ("noise=auto", "noise.sigma=0.3", "hparams.warmup_steps=118")
    train("second", *simulated, *noise, "init_from=first")
    assert np.diff(sent()[2 * checks.STEPS :]).all()


def test_a_resume_repeats_no_move(cli):
    train("run", RIG, "eval.episodes=0", stop_at=55)
    before = moves(calls())
    assert cli("resume", "run").code == 0
    after = calls()
    assert len(before) == 55 and len(moves(after)) == 120 - 55 and after[-1] == "close"


def test_a_resume_stops_repeating_at_the_first_difference(cli):
    train("run", RIG, "env.kwargs.drifts_from=4", "eval.episodes=0", stop_at=55)
    episode = moves(calls())[-15:]
    assert "not exact" in cli("resume", "run").err
    after = calls()
    begun = after.index(episode[0])
    assert after[begun : begun + 5] == [*episode[:4], "reset"]


def test_eval_plays_only_the_episodes_asked_for_and_clips_a_baseline(cli):
    train("run", RIG, "steps=41")
    calls()
    result = cli("eval", "run", "episodes=2", "baseline=controllers:wild")
    sent = [float(line.split()[1]) for line in moves(calls())]
    assert len(sent) == 2 * 2 * 20 and max(sent) == 1 and "40 of" in result.out


def test_all_is_compiled_before_the_plant_moves(monkeypatch):
    record = Learner._compile
    moved = []

    def noting(self, phase):
        if phase not in self.graphs:
            moved.extend(moves(calls()))
        record(self, phase)

    monkeypatch.setattr(Learner, "_compile", noting)
    assert train("run", RIG, "eval.episodes=0", "backend=auto")["backend"] == "native"
    assert not moved


@pytest.mark.parametrize(
    ("command", "number"),
    [("eval", signal.SIGTERM), ("record", signal.SIGHUP), ("resume", signal.SIGUSR1)],
)
def test_a_signal_ends_in_close_and_keeps_the_finished_episodes(command, number):
    train("run", RIG, "steps=41")
    calls()
    more = {"eval": [], "record": ["to=log.csv"], "resume": ["steps=1e4"]}[command]
    process = Forked(command, "run", "env.kwargs.period=0.005", *more)
    wait_for(lambda: Path("rig.log").exists() and Path("rig.log").stat().st_size > 900, process)
    process.send_signal(number)
    output = process.communicate()[0]
    assert process.returncode == 128 + number and "Traceback" not in output, output
    lines = calls()
    assert lines[-1] == "close"
    if command == "record":
        rows = Path("log.csv").read_text().count("\n") - 1
        assert rows % 20 == 0 and len(moves(lines)) - 20 <= rows <= len(moves(lines))


def test_a_failed_run_ends_only_the_processes_that_it_started():
    mine = subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE)
    with pytest.raises(rltrain.RunFailed):
        rltrain.train(tiny("env=toy_envs:toy/Faulty-v0", "env.kwargs={fault:reward,at:50}"))
    assert not is_gone(mine.pid)
    mine.communicate(b"\n")

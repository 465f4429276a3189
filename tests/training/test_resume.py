"""A resumed run equals an unbroken one, or says why not."""

import json
import os
import posix
import resource
import runpy
import shutil
import signal
from pathlib import Path
from unittest import mock

import pytest
from helpers import (
    DEFAULTS,
    FEW_UPDATES,
    ROOT,
    Forked,
    checkpoint,
    curves,
    files,
    outcome,
    tiny,
    toy,
    train,
    unbroken,
    wait_for,
    weights,
)

from rltrain.runs import tensor_file
from rltrain.support.signals import StopRequest
from rltrain.training.learner import Learner

RICH = (*DEFAULTS, "noise=ou", "hparams.n_step=3", "hparams.buffer_size=60")


@pytest.mark.parametrize("stop_at", [1, 23, 40, 41, 50, 73, 119])
def test_a_resumed_run_equals_an_unbroken_one(stop_at, tmp_path):
    assert train("first", *RICH, stop_at=stop_at)["status"] == "stopped"
    shutil.move("first", "moved")
    assert train("moved", *RICH)["warnings"] == []
    assert outcome(tmp_path / "moved") == unbroken(*RICH)


def test_after_a_crash_nothing_doubles_back(tmp_path, monkeypatch):
    train("whole", "checkpoint.every=45")
    update = Learner.update
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            Learner, "update", lambda self, *at: (update(self, *at), 1 / (self.updates - 70))
        )
        train("crashed", "checkpoint.every=45")
    assert (
        checkpoint("crashed")["collector"]["steps"] == 90 < curves("crashed")["eval/return"][-1][0]
    )
    train("crashed", "checkpoint.every=45")
    assert outcome(tmp_path / "crashed") == outcome(tmp_path / "whole")


@pytest.mark.parametrize("replay", ["replay=uniform", "replay=lap"])
def test_extending_a_finished_run_equals_a_longer_one(cli, tmp_path, replay):
    common = (replay, "hparams.warmup_steps=990", "eval.every=500", "log.every=250")
    train("long", "steps=1020", *common)
    train("short", "steps=1000", *common)
    result = cli("resume", "short", "steps=1.02e3")
    assert "steps: 1000 -> 1020" in result.out
    assert outcome(tmp_path / "short") == outcome(tmp_path / "long")


@pytest.mark.parametrize("cause", [toy("Unrepeatable"), "checkpoint.replay_episode=false"])
def test_an_episode_that_cannot_be_replayed_is_replaced_and_that_is_said(cause):
    overrides = cause, "eval.episodes=0"
    train("run", *overrides, "hparams.n_step=3", stop_at=55)
    summary = train("run", *overrides, "hparams.n_step=3")
    assert "not exact" in summary["warnings"][0] and summary["updates"] == 80
    assert checkpoint("run")["replay"]["store"]["added"] == 118  # two wait for their third step


def test_a_resume_with_other_torch_threads_says_that_it_may_not_be_exact(cli):
    for name in ("same", "changed"):
        train(name, "backend=torch", stop_at=60)
    assert "exact" not in cli("resume", "same", "threads=1").err
    assert "saved with threads=1" in cli("resume", "changed", "threads=2").err


def test_a_run_that_was_saved_on_a_gpu_goes_on_with_new_generators(cli):
    train("run", stop_at=60)
    state = checkpoint("run") | {"device": "cuda"}
    for part in ("replay", "learner"):
        state[part]["generator"] = state[part]["generator"][:16]  # the size of a GPU's
    tensor_file.save(Path("run/checkpoint.safetensors"), "checkpoint", state)
    result = cli("resume", "run")
    assert result.code == 0 and "not exact: the run was saved on cuda" in result.err


def test_overrides_take_effect(cli):
    for name in ("same", "changed"):
        train(name, stop_at=60)
    cli("resume", "same")
    assert "hparams.actor_lr: 0.0003 -> 0.1" in cli("resume", "changed", "hparams.actor_lr=0.1").out
    assert weights("same") != weights("changed")
    changes = json.loads(Path("changed/summary.json").read_text())["changes"]
    assert changes == ["hparams.actor_lr: 0.0003 -> 0.1 at step 60"]


def test_settings_that_would_train_nothing_are_refused(cli):
    train("done", *FEW_UPDATES)
    train("good", "stop_at_return=-99", *FEW_UPDATES)
    assert "more steps=" in cli("resume", "done", "hparams.actor_lr=0.1").err
    assert "stop_at_return=null" in cli("resume", "good", "steps=200").err
    assert "step 120" in cli("resume", "good", "stop_at_return=null").out


@pytest.mark.parametrize(
    ("remedy", "rows"), [("eval.seed=7", 1), ("env.max_episode_steps=3", 1), ("eval.episodes=0", 0)]
)
def test_a_failing_last_evaluation_loses_no_training(remedy, rows, monkeypatch, cli):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("rltrain.training.loop.evaluate", lambda *_: 1 / 0)
        train("run", "eval.every=500", *FEW_UPDATES)
    trained = weights("run")
    assert "would train nothing" in cli("resume", "run", "hparams.actor_lr=0.1").err
    assert "Finished at step 120" in cli("resume", "run", remedy).out
    assert weights("run") == trained and Path("run/eval.csv").read_text().count("\n") == 1 + rows
    assert "would train nothing" in cli("resume", "run", "eval.seed=8").err


@pytest.mark.parametrize(("seconds", "says"), [(0, "Resuming at step 59"), (1e9, "from step 0")])
def test_a_slow_run_is_saved_by_the_clock_and_a_restart_is_announced(
    seconds, says, monkeypatch, cli
):
    monkeypatch.setattr("rltrain.training.timetable.LONGEST_UNSAVED", seconds)
    with mock.patch("rltrain.training.session.Ending._save_despite"):  # as if it had been killed
        cli(
            *tiny(
                toy("Faulty"),
                "env.kwargs.fault=reward",
                "env.kwargs.at=60",
                *FEW_UPDATES,
                "out=run",
            )
        )
    result = cli("resume", "run", "env.kwargs.fault=null")
    assert result.code == 0 and says in result.out + result.err


def test_overrides_that_cannot_apply_are_refused_by_name(cli):
    train("run", stop_at=60)
    before = files("run")
    overrides = "network.hidden=[8] seed=3 algo=ddpg env=Pendulum-v1 hparams.gamma=0.5 steps=10"
    for override in [*overrides.split(), "out=x"]:
        result = cli("resume", "run", override)
        assert result.code == 2 and override.partition("=")[0] in result.err, override
        assert files("run") == before, override


def test_repeating_a_finished_command_does_nothing_and_other_settings_are_refused(cli, tmp_path):
    cli(*tiny("out=run"))
    before = (tmp_path / "run/summary.json").read_bytes()
    assert "finished already" in cli(*tiny("out=run")).out
    refused = cli(*tiny("out=run", "seed=1"))
    assert refused.code == 2 and "seed: 0 -> 1" in refused.err
    assert (tmp_path / "run/summary.json").read_bytes() == before


def gated(tmp_path, *overrides):
    """A live run in a process group of its own, held mid-episode until the gate is removed."""
    (tmp_path / "gate").touch()
    arguments = (toy("Gated"), f"env.kwargs.gate={tmp_path / 'gate'}", *overrides)
    process = Forked(*tiny(*arguments, "out=run"), prepare=os.setsid)
    wait_for(lambda: list(tmp_path.glob("waiting-*")), process)
    return process, arguments


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_saves_the_run_and_a_second_process_is_refused(number, tmp_path, cli):
    envs = ("env.num_envs=2", "env.subprocess=true", "steps=200") * (number == signal.SIGINT)
    process, arguments = gated(tmp_path, *envs)
    second = cli("resume", "run")
    assert second.code == 2 and "in use" in second.err
    os.killpg(process.pid, number)  # as a terminal or a scheduler does
    output = process.communicate()[0]
    assert process.returncode == 128 + number and "rltrain resume run" in output, output
    (tmp_path / "gate").unlink()
    assert cli("resume", "run").code == 0
    train("whole", *arguments)
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


def test_a_second_ctrl_c_leaves_at_once():
    with StopRequest() as stop:
        signal.raise_signal(signal.SIGINT)
        assert stop()
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


def test_a_full_disk_leaves_the_previous_checkpoint(tmp_path, cli):
    overrides = ("steps=3000", "hparams.warmup_steps=2990", "eval.episodes=0", "log.every=1000")
    train("run", *overrides, stop_at=100)
    limit = (tmp_path / "run/checkpoint.safetensors").stat().st_size + 5000
    process = Forked(
        "resume",
        "run",
        prepare=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    output = process.communicate()[0]
    assert process.returncode == 1 and "Cannot write" in output and "Traceback" not in output
    assert checkpoint("run")["collector"]["steps"] == 100 and not list(
        tmp_path.glob("run/.*partial")
    )
    assert cli("resume", "run").code == 0
    train("whole", *overrides)
    assert weights("run") == weights("whole")


def test_killing_a_run_at_random_moments_changes_nothing(tmp_path, monkeypatch):
    pytest.importorskip("mujoco")
    monkeypatch.setattr("os.fsync", posix.fsync)  # A save must last long enough to be seen.
    script = runpy.run_path(str(ROOT / "scripts/kill-check"))
    assert script["main"](tmp_path, kills=2) == 0

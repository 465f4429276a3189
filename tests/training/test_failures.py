"""However the simulator or the surroundings fail, the work is kept and the records are true."""

import os
import pty
import shutil
import signal
from functools import partial
from itertools import count
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
from helpers import (
    FEW_UPDATES,
    Forked,
    curves,
    faulty,
    files,
    is_gone,
    outcome,
    start,
    summary,
    tiny,
    toy,
    train,
    unbroken,
    wait_for,
)
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from rltrain.envs.info import plain
from rltrain.replay.her import Goals
from rltrain.runs import tensor_file
from rltrain.support import memory
from rltrain.support.errors import BadInput, RunFailed
from rltrain.training.run import Run

FLAKY = (faulty("Flaky"), "env.kwargs.packet=true", "hparams.n_step=3", "eval.episodes=1")
FLAKY += ("eval.every=200", *FEW_UPDATES)


@pytest.mark.parametrize(
    ("fault", "where", "more", "saved"),
    [
        ("raise", None, (), 70),
        ("exit", None, (), 70),
        ("raise", "reset", (), 47),
        ("raise", None, ("env.num_envs=2", "steps=160"), 140),
        ("vanish", None, ("env.num_envs=2", "steps=160", "env.subprocess=true"), 140),
    ],
)
def test_a_failed_run_is_saved_at_its_last_good_step(fault, where, more, saved, tmp_path):
    variables = {"FAULT": fault} | ({"WHERE": where} if where else {})
    with mock.patch.dict(os.environ, variables), pytest.raises((RuntimeError, RunFailed)) as caught:
        train("run", *FLAKY, *more)
    assert "env.on_error=skip_episode" in caught.value.__notes__[-1]
    assert (summary("run")["status"], summary("run")["checkpoint_step"]) == ("failed", saved)
    assert not train("run", *FLAKY, *more)["warnings"]
    assert outcome(tmp_path / "run") == unbroken(*FLAKY, *more)


def test_a_failure_in_relabelling_is_saved_too(tmp_path):
    common = (toy("Reach"), "replay=her")
    outcome_of = Goals.outcome
    calls = count()

    def failing(*arguments):
        return 1 / 0 if next(calls) == 300 else outcome_of(*arguments)

    with mock.patch.object(Goals, "outcome", failing), pytest.raises(ZeroDivisionError):
        train("run", *common)
    assert summary("run")["checkpoint_step"] > 40
    train("run", *common)
    assert outcome(tmp_path / "run") == unbroken(*common)


@pytest.mark.parametrize(
    "more", [(), ("env.num_envs=3", "env.subprocess=true"), ("algo=td7", "algo.embedding=8")]
)
def test_failed_episodes_are_skipped_and_counted(more, tmp_path):
    common = (faulty("Flaky"), "env.kwargs.nan_share=0.7", "env.on_error=skip_episode")
    common += ("steps=240", "eval.episodes=4", *FEW_UPDATES, *more)
    whole = train("whole", *common)
    assert whole["skipped_episodes"] == curves("whole")["train/skipped_episodes"][-1][1] > 0
    assert whole["skipped_evaluation_episodes"] > 0 and "the reward is nan" in whole["warnings"][0]
    train("parts", *common, stop_at=130)
    train("parts", *common)
    assert outcome(tmp_path / "whole") == outcome(tmp_path / "parts")


def test_a_dead_process_is_replaced_and_too_many_failures_stop_the_run(monkeypatch):
    common = (faulty("Flaky"), "env.on_error=skip_episode", "eval.episodes=0", *FEW_UPDATES)
    monkeypatch.setenv("FAULT", "vanish")
    assert train("run", *common, "env.subprocess=true")["skipped_episodes"] == 1
    monkeypatch.delenv("FAULT")
    with pytest.raises(RunFailed) as caught:
        train(
            "hopeless", *common, "env.kwargs.nan_share=1", "steps=500", "hparams.warmup_steps=499"
        )
    assert "20 episodes in a row" in caught.value.__notes__[0]


def test_a_hanging_simulator_is_left_and_the_run_saved(tmp_path, cli, monkeypatch):
    monkeypatch.setattr("rltrain.support.signals.PATIENCE_SECONDS", 0.5)  # The forks inherit this.
    runs = {}
    for name, fault, more in (
        ("sleeps", "hang", ()),
        ("swallows", "hang and swallow", ()),
        ("remote", "hang in C", ("env.subprocess=true",)),
    ):
        (tmp_path / name).mkdir()
        with mock.patch.dict(os.environ, FAULT=fault):
            runs[name] = Forked(*tiny(*FLAKY, *more, "out=run"), prepare=partial(os.chdir, name))
    family = []
    for name, process in runs.items():
        wait_for(lambda name=name: list(Path(name).glob("hanging-*")), process)
        assert f"process {process.pid} on" in cli(*tiny(f"out={name}/run")).err
        family += psutil.Process(process.pid).children(recursive=True)
        process.terminate()
    for name, process in runs.items():
        output = process.communicate()[0]
        assert process.returncode == 143 and "Stopping" in output and "Traceback" not in output, (
            output
        )
        assert summary(f"{name}/run")["checkpoint_step"] == 70
    wait_for(lambda: all(is_gone(process.pid) for process in family))
    train("swallows/run", *FLAKY)
    assert outcome(tmp_path / "swallows/run") == unbroken(*FLAKY)


def test_a_closed_pipe_or_terminal_saves_the_run():
    endless = ("steps=1e6", "hparams.warmup_steps=9e5", "backend=torch")
    piped = start(*tiny(faulty("Chatty"), *endless, "out=piped"))
    ours, theirs = pty.openpty()
    redirected = ["sh", "-c", f'exec "$@" >{os.ttyname(theirs)} 2>&1', "sh"]
    with mock.patch.dict(os.environ, TERM="xterm"):
        shown = start(*tiny(*endless, "out=shown"), prefix=redirected)
    for _ in range(100):
        piped.stdout.readline()
    piped.stdout.close()
    wait_for(lambda: b"warm-up" in os.read(ours, 4096), shown)
    os.close(ours)
    os.close(theirs)
    wait_for(lambda: summary("shown")["steps"] > 1, shown)
    shown.send_signal(signal.SIGHUP)
    assert (piped.wait(), shown.wait()) == (128 + signal.SIGPIPE, 128 + signal.SIGHUP)
    for name in ("piped", "shown"):
        assert summary(name)["status"] == "stopped" and summary(name)["checkpoint_step"]


def test_killing_eval_leaves_no_camera_behind(monkeypatch):
    pytest.importorskip("imageio_ffmpeg")
    Path("slow.py").write_text(
        "import pathlib, time, faulty_envs\n"
        "class Slow(faulty_envs.BlackFilm):\n"
        "    def render(self):\n"
        "        if self.t == 3: pathlib.Path('filming').touch(); time.sleep(600)\n"
        "        return super().render()\n"
    )
    train("run", "env=slow:Slow", "env.max_episode_steps=9", "steps=41")
    process = Forked("eval", "run", "video=true", "episodes=1")
    wait_for(Path("filming").exists, process)
    family = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.communicate()
    assert len(family) == 2 and wait_for(lambda: all(is_gone(child.pid) for child in family))


LEAVES = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.binary() | st.complex_numbers()
    | st.text(st.characters(codec=None))
    | arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0))
    | st.sampled_from([np.longdouble(1), np.ones(2, np.longdouble), np.ones(9000, ">f8"), 10**400])
)  # fmt: skip
KEYS = st.sampled_from(["a", "a/b", "b", "0", "tensor", "items", "\ud800"])
VALUES = st.recursive(LEAVES, lambda x: st.lists(x) | st.dictionaries(KEYS, x), max_leaves=10)


@hypothesis_settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.dictionaries(KEYS, VALUES))
def test_whatever_an_info_holds_is_saved_and_loads(tmp_path_factory, info):
    info["itself"] = info
    file = tmp_path_factory.getbasetemp() / "info.safetensors"
    with mock.patch.object(tensor_file, "upgrade", lambda kind, version, state, file: state):
        tensor_file.save(file, "checkpoint", plain(info))
        np.testing.assert_equal(tensor_file.load(file, "checkpoint"), plain(info))


def test_a_checkpoint_with_very_many_values_keeps_a_small_header():
    state = {f"key {i}": np.zeros(1) for i in range(50_000)}
    with mock.patch.object(tensor_file, "upgrade", lambda kind, version, state, file: state):
        tensor_file.save(Path("file"), "checkpoint", state)
        assert tensor_file.load(Path("file"), "checkpoint").keys() == state.keys()
    assert int.from_bytes(Path("file").read_bytes()[:8], "little") < 1000


def test_a_change_that_fails_at_once_leaves_the_run_as_it_was(cli):
    assert cli(*tiny(faulty("Flaky"), "steps=94", "out=run")).code == 0
    before = files("run")
    with pytest.raises(TypeError):
        cli("resume", "run", "steps=140", "env.kwargs.g=9.8l")
    assert files("run") == before


def test_edits_of_the_config_are_found_against_the_checkpoint(cli):
    train("run")
    config = Path("run/config.yaml")
    text = config.read_text().replace("\nsteps: 120", "\nsteps: 150")
    config.write_text(text.replace("actor_lr: 0.0003", "actor_lr: 0.01"))
    assert cli("resume", "run").code == 0
    assert summary("run")["steps"] == 150
    assert summary("run")["changes"] == ["hparams.actor_lr: 0.0003 -> 0.01 at step 120"]


def test_the_best_starts_afresh_when_the_task_changes(cli):
    before = train("run")
    best = Path("run/best.safetensors").read_bytes()
    assert cli("resume", "run", "steps=150", "env.kwargs.scale=1000").code == 0
    after = summary("run")
    assert after["best_eval_return"] == after["eval_return"] < before["best_eval_return"]
    assert Path("run/best-until-120.safetensors").read_bytes() == best


def during_the_run(action):
    log = Run.write_metrics

    def logged(run):
        if run.steps == 50:
            action()
        log(run)

    return mock.patch.object(Run, "write_metrics", logged)


def test_a_run_follows_its_folder_and_leaves_the_old_place_alone(tmp_path):
    def move():
        Path("run").rename("moved")
        Path("run").mkdir()

    with during_the_run(move):
        assert train("run")["folder"] == str(tmp_path / "moved")
    assert outcome(tmp_path / "moved") == unbroken() and not files("run")


def test_a_deleted_folder_gets_one_message(cli):
    with during_the_run(lambda: shutil.rmtree("run")):
        result = cli(*tiny("out=run"))
    assert result.code == 1 and result.err.count("\n") == 1 and "deleted" in result.err


def test_memory_that_is_in_use_or_promised_is_not_free(tmp_path, monkeypatch):
    job = tmp_path / "job"
    job.mkdir()
    for name, text in {"max": 900, "current": 500, "stat": "anon 400\ninactive_file 100\n"}.items():
        (job / f"memory.{name}").write_text(str(text))
    (tmp_path / "membership").write_text("0::/job/step\n")
    with mock.patch.multiple(memory, CGROUPS=tmp_path, MEMBERSHIP=tmp_path / "membership"):
        assert memory.free_memory() == 500

    monkeypatch.setattr(psutil, "virtual_memory", lambda: mock.Mock(available=2**32))
    monkeypatch.setattr(memory, "MEMBERSHIP", tmp_path / "none")
    assert memory.free_memory(2**31, claims=tmp_path) == 2**32
    assert memory.free_memory(claims=tmp_path) == pytest.approx(2**31, rel=0.05)
    limit = psutil.Process().memory_info().vms + 2**20
    monkeypatch.setattr("resource.getrlimit", lambda _: (limit, limit))
    with pytest.raises(BadInput, match="GiB free"):
        train("run", "steps=1e6")

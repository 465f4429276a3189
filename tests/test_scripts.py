"""Each script in scripts/ runs at a tiny size, as far as it can without special equipment."""

import json
import os
import re
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
from helpers import ROOT, summary
from shortcuts import with_rough_fits, without_drawing

from rltrain.cli.main import main

SCRIPTS = ROOT / "scripts"
FEW_STEPS = ["steps=12", "hparams.batch_size=4", "backend=torch"]
SMALL = [*FEW_STEPS, "hparams.warmup_steps=8"]
SHORT = [*SMALL, "env.max_episode_steps=3"]
SMALL_TASK = ["steps=1", "hparams.batch_size=4", "backend=torch", "eval.episodes=2"]
NUMBER = r"-?\d[\d,.e+-]*"


@pytest.fixture(autouse=True)
def _with_the_scripts_modules(monkeypatch):
    """Python puts a script's folder on the path. What a script changes is undone afterwards."""
    monkeypatch.syspath_prepend(SCRIPTS)
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def script(capsys):
    """Runs a Python script in this process, which has torch already, and returns its output."""

    def run(name, *arguments, code=0):
        path = str(SCRIPTS / name)
        exit_code = 0
        with mock.patch.object(sys, "argv", [path, *arguments]):
            try:
                runpy.run_path(path, run_name="__main__")
            except SystemExit as stop:
                exit_code = stop.code
        output = capsys.readouterr().out
        assert exit_code == code, output
        return output

    return run


@pytest.fixture
def shell_script(cli):
    """Runs a shell script, whose `python3 -m rltrain` commands are noted and then run here.

    Of each sweep only the last run is made, since a sweep starts processes that import torch.
    """

    def run(name, *arguments):
        noter = Path("bin/python3").absolute()
        noter.parent.mkdir()
        noter.write_text('#!/bin/sh\necho "$@"\n')
        noter.chmod(0o755)
        variables = os.environ | {"PATH": f"{noter.parent}{os.pathsep}{os.environ['PATH']}"}
        noted = subprocess.check_output([SCRIPTS / name, *arguments], env=variables, text=True)
        for line in noted.splitlines():
            assert line.startswith("-m rltrain ")
            words = [word for word in line.split() if word != "-m"][1:]
            chosen = {word.partition("=")[0]: word for word in words}  # The later value wins.
            result = cli(*(re.sub(r"=[^[]*,", "=", word) for word in chosen.values()))
            assert result.code == 0, f"{line}\n{result.err}"

    return run


def assert_says(output, *lines):
    """Each line must be in the output, with a finite number in the place of each #."""
    for line in lines:
        pattern = NUMBER.join(map(re.escape, line.split("#")))
        assert re.search(pattern, " ".join(output.split())), output


def test_no_script_is_without_a_test():
    others = {"setup", "test", "train", "wheel-check"}  # These install, and CI starts with them.
    tests = "".join(file.read_text() for file in (ROOT / "tests").rglob("test_*.py"))
    names = {file.name for file in SCRIPTS.iterdir() if file.is_file() and not file.suffix}
    assert [name for name in names - others if f'{name}"' not in tests] == []


def test_arm_check_writes_arm_code(script):
    """Running the code needs qemu."""
    output = script("arm-check", "algo=ddpg", "--only-compile", "--out=arm")
    assert output == "compiled, but not run: algo=ddpg\n"
    code = Path("arm/kernels.o").read_bytes()
    assert code.startswith(b"\x7fELF")
    assert int.from_bytes(code[18:20], "little") == 183  # ELF's number for AArch64
    subprocess.run(["cc", "-fsyntax-only", "arm/main.c"], check=True)


def test_benchmark_times_rltrain_and_leaves_out_missing_peers(script):
    peers = ["rltools", "stable_baselines3", "sbx"]
    installed = [peer for peer in peers if find_spec(peer)]
    output = script("benchmark", "pendulum", "--repeats=1", "--steps=5", "--without", *installed)
    assert_says(output, "pendulum: Pendulum-v1, 64x64", "rltrain # 1.00 (1.00-1.00) #")
    assert re.findall(r"(\w+) is left out", output) == [p for p in peers if p not in installed]


def test_benchmark_times_commands_and_shares(monkeypatch, capsys):
    """Each command runs in this process, at a tiny size, and is said to have taken 100 s."""
    benchmark = runpy.run_path(str(SCRIPTS / "benchmark"))
    times = benchmark["command_times"]
    small = " ".join([*SHORT, "eval.episodes=1", "graphs=false"])

    def pinned(command):
        output = []
        if "--work" in command:
            function, arguments = json.loads(command[-1])
            output = getattr(times, function)(arguments)
        else:
            with mock.patch("rltrain.report.report.report"):
                assert main(command[3:]) == 0
        return benchmark["Result"](output, 100, 100, 0)

    monkeypatch.setitem(benchmark["command"].__globals__, "pinned", pinned)
    commands = {"train": [f"{small} out=run"], "eval": ["eval run episodes=2"]}
    sizes = {"ALGORITHMS": {"td3": [small]}, "EVALUATED": [small], "SWEPT": small}
    with mock.patch.multiple(times, COMMANDS=commands, **sizes):
        for name in ("time_commands", "time_evaluation", "time_sweep"):
            benchmark[name](None)
    lines = ("train in Python (#)", "a step of td3 # ms", "#% of # s: steps=12", "sweep: #% of the")
    assert_says(capsys.readouterr().out, *lines)


def test_data_check_learns_from_logs(script):
    arguments = ["--seeds=0", "--episodes=2", "--overrides", *FEW_STEPS]
    assert_says(script("data-check", "crane", "copying", *arguments), "crane: #", "copying: #")


def test_data_check_times_the_reading_of_tables(script):
    """A thread stands in for the new process of each table."""
    with mock.patch(
        "concurrent.futures.ProcessPoolExecutor", lambda *_, **__: ThreadPoolExecutor()
    ):
        output = script("data-check", "reading", "--rows=200")
    assert_says(output, "200.parquet of 0 MB: # s, # MB", "200.csv of 0 MB: # s, # MB")


@with_rough_fits
@without_drawing
def test_fit_check_goes_from_a_simulated_log_to_c(script, quick_tuning):
    """The other cases need data files or the tclab package."""
    arguments = ["--seeds=0", "--episodes=1", "--overrides", *SMALL_TASK]
    output = script("fit-check", "motor", *arguments, "env.duration=1")
    assert_says(output, "motor, seed 0: J=0.02: # with moves of # against # with moves of #")


def test_gpu_check_runs_on_the_cpu_and_fails_what_has_not_learnt(script):
    """The tests of CUDA are left out."""
    few_updates = [*FEW_STEPS, "hparams.warmup_steps=10", "env.max_episode_steps=50"]
    output = script("gpu-check", "--device=cpu", "--overrides", *few_updates, code=1)
    assert_says(output, "graphs=true: # steps/s", "graphs=false: # steps/s", "84x84: # updates/s")
    assert_says(output, "width 256: # steps/s, and # on one core")
    assert output.endswith("FAILED: learning\n")


@without_drawing
def test_precision_check_trains_on_the_probe_and_on_mujoco(shell_script, monkeypatch):
    pytest.importorskip("mujoco")
    monkeypatch.syspath_prepend(ROOT / "examples")
    shell_script("precision-check", "seed=0", *SHORT, "eval.episodes=1")
    for run in ("probe", "mujoco"):
        assert summary(f"outputs/precision/{run}")["status"] == "finished"


@without_drawing
def test_reproduce_trains_three_algorithms_and_reports(shell_script):
    pytest.importorskip("mujoco")
    shell_script("reproduce", "seed=0", *SHORT, "eval.episodes=1")
    runs = [file.parent for file in Path("outputs/reproduce").rglob("summary.json")]
    assert [summary(run)["status"] for run in runs] == ["finished"] * 3
    assert Path("outputs/reproduce/report.html").exists()


def test_slurm_checks_job_runs_without_slurm(script, cli):
    """The cluster needs root and Slurm's daemons, so only one job is run, by itself."""
    assert "one-node Slurm cluster" in script("slurm-check", "--help")
    check = runpy.run_path(str(SCRIPTS / "slurm-check"))
    Path("plant.py").write_text(check["PLANT"])
    result = cli(*check["RUN"][3:], "out=sweep/seed-1", *SMALL)
    assert result.code == 0, result.err
    assert check["summary"](1)["status"] == "finished"


@without_drawing
def test_suite_sweeps_its_tasks_and_goes_on(script, cli):
    def in_this_process(command):
        result = cli(*command[3:])
        print(result.out)
        return result.code

    arguments = [*SHORT, "eval.episodes=1", "--seeds=0", "--jobs=1", "--tasks", "maglev", "crane"]
    with mock.patch("subprocess.call", in_this_process):
        assert_says(script("suite", *arguments), "1 to run", "plants, td3 (auto): # over 1 of")
        output = script("suite", *arguments, "--held-out")
    assert_says(output, "1 to run, 1 finished already", "crane td3 (auto) # # # #", "over 2 of")
    assert Path("outputs/suite/report.html").exists()


def test_the_suite_holds_a_third_out_and_its_classical_controllers_beat_a_constant_action():
    suite = runpy.run_path(str(SCRIPTS / "suite"))
    assert len(suite["HELD_OUT"] & suite["TASKS"].keys()) == len(suite["TASKS"]) // 3
    plants = [task for task in suite["TASKS"].values() if task.family == "plants"]
    assert len(plants) == 5
    for task in plants:
        idle, classical = suite["ends_of"](task._replace(episodes=2))
        assert classical > idle, task


@without_drawing
def test_task_check_reviews_an_example(script, quick_tuning):
    """The cases with other projects' plants and controllers need those projects."""
    output = script(
        "task-check", "motor", "--seeds=0", "--overrides", "env.duration=1", *SMALL_TASK
    )
    assert_says(output, "seed 0: policy #", "lqg #", "offset #%")


def test_margin_check_compares_a_random_loop(script):
    assert_says(script("margin-check", "--loops=1"), "worst error: gain #%, delay #%, disk #%")

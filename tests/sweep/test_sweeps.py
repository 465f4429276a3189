import json
import os
import shlex
import signal
import subprocess
from pathlib import Path
from unittest import mock

import psutil
import pytest
from helpers import (
    faulty,
    is_gone,
    outcome,
    start,
    summary,
    tiny,
    toy,
    train,
    wait_for,
    weights,
)
from shortcuts import without_drawing

from rltrain.compiler.backends.native import backend, jit
from rltrain.config.compose import Composer
from rltrain.config.yaml_files import escaped
from rltrain.runs.folder import RunFolder
from rltrain.support import processes
from rltrain.sweep import driver, plan
from rltrain.sweep.job import Eviction
from rltrain.sweep.mailbox import Mailbox

# Ray asks a public address for its own IP, so it only ever starts where there is just loopback.
ISOLATED = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@pytest.fixture(autouse=True)
def _without_figures():
    """The sweep on Ray starts a new interpreter, so it does draw them."""
    with without_drawing:
        yield


def statuses(out):
    files = Path(out).glob("*/summary.json")
    return {file.parent.name: json.loads(file.read_text())["status"] for file in files}


def test_names_are_short_safe_and_distinct():
    composer = Composer()
    swept = [
        "network.hidden=[8,8],[88]",
        "env.kwargs.options={a:'x/y'},{a:'x:y'},{a:" + "z" * 200 + "}",
    ]
    names = [run.name for run in plan.grid(composer, composer.prepare(tiny(*swept)))]
    assert names[0] == "hidden-8x8_options-a-x-y" and len(set(names)) == 6
    assert all(
        len(name) < 90 and shlex.quote(name) == name and not {*"/:=,"} & {*name} for name in names
    )


def test_an_interrupted_sweep_resumes_and_takes_new_values(tmp_path, cli):
    (tmp_path / "gate").touch()
    common = (toy("Gated"), f"env.kwargs.gate={tmp_path / 'gate'}")
    process = start(
        "-m", *tiny(*common, "seed=0,1,2", "jobs=2", "out=sweep"), start_new_session=True
    )
    wait_for(lambda: len(list(tmp_path.glob("waiting-*"))) == 2, process)
    assert "in use" in cli("-m", *tiny(*common, "seed=0,1", "out=sweep")).err
    os.killpg(process.pid, signal.SIGINT)
    output = process.communicate()[0]
    assert process.returncode == 130 and "Traceback" not in output, output
    assert statuses("sweep") == {"seed-0": "stopped", "seed-1": "stopped"}

    (tmp_path / "gate").unlink()
    wider = tiny(*common, "seed=0,1", "algo=td3,ddpg", "jobs=2", "out=sweep")
    result = cli("-m", *wider)
    assert result.code == 0 and "Too few seeds" in result.out and Path("sweep/report.html").exists()
    names = ["seed-0", "seed-1", "seed-0_algo-ddpg", "seed-1_algo-ddpg"]
    assert statuses("sweep") == dict.fromkeys(names, "finished")
    train("alone", *common, "seed=1")
    assert outcome(tmp_path / "alone") == outcome(tmp_path / "sweep/seed-1")
    assert "0 to run, 4 finished" in cli("-m", *wider).out
    assert cli("-m", *tiny(*common, "seed=range(1)", "steps=130", "out=sweep")).code == 0
    assert "Resuming at step 120" in Path("sweep/seed-0/train.log").read_text()
    assert "other settings" in cli("-m", *tiny("seed=0,1", "out=sweep")).err


@pytest.mark.parametrize("jobs", [1, 2])
def test_ctrl_c_does_not_wait_for_the_launcher_to_pass_every_job_that_is_left(
    tmp_path, jobs, monkeypatch
):
    (tmp_path / "gate").touch()
    gated = (toy("Gated"), f"env.kwargs.gate={tmp_path / 'gate'}")
    Path("counter.py").write_text(
        "from hydra.experimental.callback import Callback\n"
        "class Counter(Callback):\n"
        "    def on_job_start(self, config, **_):\n"
        "        open(f'job-{config.hydra.job.num}', 'w').close()\n"
    )
    counted = "+hydra.callbacks.counter._target_=counter.Counter"
    arguments = tiny(*gated, "seed=range(200)", f"jobs={jobs}", counted, "out=sweep")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    process = start("-m", *arguments)
    wait_for(lambda: len(list(tmp_path.glob("waiting-*"))) == jobs, process)
    family = processes.descendants(process.pid)
    process.send_signal(signal.SIGINT)
    output = process.communicate()[0]
    assert process.returncode == 130 and "failed" not in output, output
    assert list(statuses("sweep").values()) == ["stopped"] * jobs
    assert jobs <= len(list(tmp_path.glob("job-*"))) < 100
    wait_for(lambda: all(is_gone(member.pid) for member in family))


def test_a_second_ctrl_c_closes_a_hung_plant_and_leaves_no_process(tmp_path):
    Path("hung.py").write_text(
        "import pathlib, time, toy_envs\n"
        "class Plant(toy_envs.Aim):\n"
        "    steps = 0\n"
        "    def step(self, action):\n"
        "        self.steps += 1\n"
        "        if self.steps > 45:\n"
        "            pathlib.Path('hangs').touch()\n"
        "            time.sleep(1000)\n"
        "        return super().step(action)\n"
        "    def close(self):\n"
        "        pathlib.Path('hangs').unlink(missing_ok=True)\n"
    )
    process = start("-m", *tiny("env=hung:Plant", "env.max_episode_steps=9", "out=sweep"))
    wait_for(Path("hangs").exists, process)
    family = processes.descendants(process.pid)
    process.send_signal(signal.SIGINT)
    wait_for(lambda: list(Path("sweep").glob(".launch-*/stop")), process)
    process.send_signal(signal.SIGINT)
    output = process.communicate()[0]
    assert process.returncode == 130 and "Traceback" not in output, output
    assert all(is_gone(member.pid) for member in family) and not Path("hangs").exists()


def overview(*arguments):
    composer = Composer()
    return plan.overview([run.preset for run in plan.grid(composer, composer.prepare(arguments))])


def test_a_sweep_says_which_environment_gets_which_preset():
    both = "env=Pendulum-v1,toy_envs:toy/Aim-v0"
    _, first, second, remedy = overview(both).splitlines()
    assert first.startswith("    Pendulum-v1: none, since env/Pendulum-v1.yaml")
    assert second.startswith("    toy_envs:toy/Aim-v0: auto, the default")
    assert "preset=auto or preset=paper" in remedy
    assert overview(both, "preset=auto") == "  preset  auto"
    assert overview(both, "preset=paper") == "  preset  paper"
    assert overview(both, "preset=auto,paper") == "  preset  auto, paper, as swept"
    assert overview(toy("Aim"), "algo=td3,sac").startswith("  preset  auto, the default")


def test_a_sweep_with_the_default_preset_warns_once_and_is_repeated_and_extended(cli):
    common = (toy("Aim"), "network.hidden=[8,8]", "eval.episodes=1", "jobs=2", "out=sweep")
    common += ("backend=torch", "algo._target_=own_agents.Counting")
    result = cli("-m", *common, "seed=0,1", "steps=60")
    line = "  preset  auto, the default; preset=paper gives the authors' settings"
    assert result.code == 0 and result.out.splitlines()[1] == line
    assert result.err.count("Training eagerly") == 1
    for seed in (0, 1):
        log = Path(f"sweep/seed-{seed}/train.log").read_text()
        assert line in log.splitlines() and "Training eagerly" in log
    assert "0 to run, 2 finished" in cli("-m", *common, "seed=0,1", "steps=60").out
    assert (
        "0 to run, 2 finished" in cli("-m", *common, "seed=0,1", "steps=60", "algo=choice(td3)").out
    )
    assert cli("-m", *common, "seed=choice(0)", "steps=80").code == 0
    assert "Resuming at step 60" in Path("sweep/seed-0/train.log").read_text()
    assert RunFolder(Path("sweep/seed-0")).read_config()["hparams"]["gamma"] == 0.95


@pytest.mark.fresh_interpreters
def test_a_sweep_writes_only_in_its_folder_whatever_its_name(cli):
    out = r"it's ${odd}, \${too}"
    assert cli("-m", *tiny("steps=50", f"out={escaped(out)}")).code == 0
    assert [p.name for p in Path().iterdir()] == [out] and statuses(out) == {"run": "finished"}


def test_runs_that_share_machine_code_have_the_bits_that_they_have_alone(cli, monkeypatch):
    monkeypatch.setattr("rltrain.sweep.launch.shutil", mock.Mock())  # The mailbox then stays.
    monkeypatch.setattr(backend, "compiler", jit.Compiler)  # The usual one has earlier tests' code.
    compiled = ("algo=ddpg", "network.hidden=[4]", "backend=native", "steps=45")
    assert cli("-m", *tiny(*compiled, "seed=0,1", "out=sweep")).code == 0
    assert list(Path("sweep").glob(".launch-*/*.o"))
    train("alone", *compiled, "seed=1")
    assert outcome("alone") == outcome("sweep/seed-1")


def test_failed_runs_are_reported_and_the_others_go_on(cli):
    faults = (toy("Faulty"), "env.kwargs.at=90", "env.kwargs.fault=bug,crash,null")
    result = cli("-m", *tiny(*faults, "out=sweep"))
    assert result.code == 1
    assert statuses("sweep") == {
        "fault-bug": "failed",
        "fault-crash": "failed",
        "fault-null": "finished",
    }
    assert (
        result.out.index("own mistake")
        < result.out.index("signal 9")
        < result.out.index("fault-null finished")
    )
    assert "Traceback" in Path("sweep/fault-bug/train.log").read_text()


def test_submitit_requeues_a_run_that_is_preempted(tmp_path):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    (tmp_path / "gate").touch()
    common = (toy("Gated"), f"env.kwargs.gate={tmp_path / 'gate'}")
    process = start("-m", *tiny(*common, "hydra/launcher=submitit_local", "out=sweep"))
    (waiting,) = wait_for(lambda: list(tmp_path.glob("waiting-*")), process)
    run = psutil.Process(int(waiting.name.split("-")[1]))
    run.parent().send_signal(signal.SIGUSR2)  # Slurm's warning
    logs = list(Path("sweep").rglob("*_log.out"))
    wait_for(lambda: any("Requeued job" in log.read_text() for log in logs), process)
    assert is_gone(run.pid) and summary("sweep/run")["checkpoint_step"] > 75
    (tmp_path / "gate").unlink()
    output = process.communicate()[0]
    assert process.returncode == 0, output
    assert "Resuming at step" in (tmp_path / "sweep/run/train.log").read_text()
    train("alone", *common)
    assert outcome(tmp_path / "alone") == outcome(tmp_path / "sweep/run")


def test_a_run_that_saves_too_slowly_is_requeued_before_the_time_limit():
    pytest.importorskip("submitit")
    requeued = []
    before = signal.signal(signal.SIGUSR2, lambda *_: requeued.append(True))
    try:
        with Eviction(notice=1) as eviction:
            signal.raise_signal(signal.SIGUSR2)
            assert eviction.is_due() and not requeued
            wait_for(lambda: requeued)
    finally:
        signal.signal(signal.SIGUSR2, before)


@pytest.mark.parametrize(
    ("launcher", "says"), [("slurm", "max_num_timeout: 100"), ("ray_cluster", "address: auto")]
)
def test_the_cluster_configs_compose(cli, launcher, says):
    pytest.importorskip(
        f"hydra_plugins.hydra_{'submitit' if launcher == 'slurm' else 'ray'}_launcher"
    )
    assert says in cli(f"hydra/launcher={launcher}", "--cfg", "hydra").out


def test_ray_workers_import_the_users_module(tmp_path, monkeypatch):
    pytest.importorskip("hydra_plugins.hydra_ray_launcher")
    if subprocess.run(shlex.join([*ISOLATED, "true"]), shell=True, capture_output=True).returncode:
        pytest.skip("cannot make a network namespace with only loopback")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    (tmp_path / "local_module.py").write_text("import toy_envs")
    ray = ("hydra/launcher=ray", "+hydra.launcher.ray.init.include_dashboard=false")
    arguments = tiny("env=local_module:toy/Aim-v0", "seed=0,1", *ray, "out=sweep")
    output = start("-m", *arguments, prefix=ISOLATED).communicate()[0]
    assert statuses("sweep") == {"seed-0": "finished", "seed-1": "finished"}, output
    assert Path("sweep/report.png").stat().st_size > 0
    train("alone", "seed=1")
    assert weights("sweep/seed-1") == weights("alone")


def test_a_lost_job_fails_alone(tmp_path, monkeypatch):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    (tmp_path / "gate").touch()
    common = (toy("Gated"), f"env.kwargs.gate={tmp_path / 'gate'}", "seed=0,1", "out=sweep")
    # The driver imports a callback's module, which shortens its two waits for a job that is lost.
    Path("hasty.py").write_text(
        "import submitit\n"
        "from hydra.experimental.callback import Callback\n"
        "from rltrain.sweep import driver\n"
        "submitit.Job._results_timeout_s = 0\n"
        "driver.SILENT_SECONDS = 3\n"
    )
    hasty = "+hydra.callbacks.hasty._target_=hasty.Callback"
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    process = start("-m", *tiny(*common, hasty, "hydra/launcher=submitit_local"))
    wait_for(lambda: len(list(tmp_path.glob("waiting-*"))) == 2, process)
    run = psutil.Process(int((tmp_path / "sweep/seed-0/.owner").read_text().split()[1]))
    run.parent().kill()
    run.kill()
    (tmp_path / "gate").unlink()
    output = process.communicate()[0]
    assert process.returncode == 1 and "cancelled or lost" in output, output
    assert statuses("sweep") == {"seed-0": "failed", "seed-1": "finished"}
    assert Path("sweep/report.html").exists()


def test_slurm_is_followed_until_its_queue_is_empty(tmp_path, monkeypatch):
    """scripts/slurm-check does this on a real Slurm."""
    queue = ["7\n9\n", "9\n", "7\n9\n", "9\n", "9\n"]
    commands = []

    def launch():
        (tmp_path / "7_0").mkdir()
        (tmp_path / "7_0/7_0_submitted.pkl").touch()
        raise RuntimeError("the first job was cancelled")

    def answer(*command):
        commands.append(command)
        return queue.pop(0) if command[0] == "squeue" else ""

    monkeypatch.setattr(driver, "_slurm", answer)
    monkeypatch.setattr(driver, "QUEUE_POLL_SECONDS", 0.05)
    mailbox = Mailbox(tmp_path)
    mailbox.stop.touch()
    driver.outlast(launch, f"{tmp_path}/%j", mailbox)
    assert not queue and ("scancel", "--state=PENDING", "7") in commands


def test_a_run_that_exits_with_0_has_not_finished(cli, monkeypatch):
    monkeypatch.setenv("FAULT", "vanish")
    result = cli("-m", *tiny(faulty("Flaky"), "eval.episodes=0", "out=sweep"))
    assert result.code == 1 and statuses("sweep") == {"run": "failed"}

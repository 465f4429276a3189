"""A name means the file that it meant in training, wherever the command is given."""

import importlib
import json
import os
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import helpers
import pytest
from helpers import ROOT, summary, tiny, toy
from shortcuts import without_drawing

import rltrain
from rltrain.runs import origin
from rltrain.runs.folder import RunFolder

# Every reward is GAIN and an episode has 5 steps, so a return shows which files were used.
ENV = """
import gymnasium as gym
import numpy as np
from twin_gain import GAIN

class Env(gym.Env):
    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        import twin_late
        return np.zeros(1, np.float32), GAIN + twin_late.EXTRA, False, False, {}

class Scaled(gym.RewardWrapper):
    def reward(self, reward):
        return GAIN * reward

def control(obs):
    return [GAIN / 10]

gym.register("Twin-v0", entry_point=Env, max_episode_steps=5)
"""
PLANT = "from twin_gain import GAIN\ndef f(t, x, u, params):\n    return [GAIN * u[0] - x[0]]\n"
TASK = """
plant: twin_plant:f
dt: 0.2
duration: 3
states: {y: 0}
inputs:
  u: {min: -3, max: 3}
outputs:
  y: {setpoint: [-1, 1]}
"""
QUICK = ("steps=10", "hparams.warmup_steps=5", "hparams.batch_size=4", "eval.episodes=1")
SMALL_TASK = ("steps=1", "hparams.batch_size=4", "eval.episodes=2", "backend=torch")


def project(name, gain):
    folder = Path(name).absolute()
    folder.mkdir()
    (folder / "twin.py").write_text(ENV)
    (folder / "twin_gain.py").write_text(f"GAIN = {gain}\n")
    (folder / "twin_late.py").write_text(f"EXTRA = {gain / 10}\n")
    (folder / "twin_plant.py").write_text(PLANT)
    (folder / "task.yaml").write_text(TASK)
    return folder


def edit(file, old, new):
    """Keeps the file's time, as an edit within the same second does."""
    before = file.stat()
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def train(*overrides, **options):
    return rltrain.train(tiny(*QUICK, "env=twin:Twin-v0", "out=run", *overrides), **options)


def score(run, *overrides):
    return rltrain.evaluate(run, ["episodes=1", *overrides])[0]


@pytest.fixture
def a(monkeypatch):
    """A project with a run, whose return is 5.5."""
    folder = project("a", 1)
    monkeypatch.chdir(folder)
    helpers.train("run", *QUICK, "env=twin:Twin-v0")
    return folder


@pytest.fixture
def b(a, monkeypatch):
    """The current folder, which has a namesake of each file, and a return of 22."""
    folder = project(a.parent / "b", 4)
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def callers_twin(a, monkeypatch):
    monkeypatch.syspath_prepend(a)
    yield importlib.import_module("twin")
    for name in ("twin", "twin_gain", "twin_late"):
        sys.modules.pop(name, None)
    del gym.registry["Twin-v0"]


def test_each_project_trains_on_its_own_files_and_nothing_stays_loaded(a, b):
    path = list(sys.path)
    assert summary(a / "run")["eval_return"] == pytest.approx(5.5)
    assert train()["eval_return"] == pytest.approx(22)
    assert "twin" not in sys.modules and "Twin-v0" not in gym.registry and sys.path == path


def test_a_file_that_is_edited_between_two_calls_is_loaded_again(a):
    edit(a / "twin_gain.py", "1", "3")
    assert train("out=again")["eval_return"] == pytest.approx(15.5)
    row = score("run")
    assert row["return"] == pytest.approx(15.5)
    assert "twin_gain.py" in row["changed"]


@pytest.mark.parametrize(
    ("folder", "line"),
    [
        ("parts", "from parts.gain import GAIN"),
        ("lib", "import sys; sys.path.insert(0, __file__[:-12] + 'lib'); from gain import GAIN"),
    ],
)
def test_modules_in_folders_of_one_name_never_meet(folder, line, monkeypatch):
    for place, gain in [(project("a", 1), 2), (project("b", 1), 3)]:
        monkeypatch.chdir(place)
        Path(folder).mkdir()
        Path(folder, "gain.py").write_text(f"GAIN = {gain}")
        Path("twin_gain.py").write_text(line)
        assert train()["eval_return"] == pytest.approx(5 * gain + 0.5)
    row = score("../a/run")
    assert row["return"] == pytest.approx(10.5) and "changed" not in row


def test_an_agent_and_an_actor_are_found_from_another_folder(a, b, cli):
    shutil.copy(ROOT / "tests/toy_networks.py", a / "nets.py")
    (a / "mine.py").write_text("from rltrain.agents.td3 import TD3\nclass Mine(TD3): ...")
    for name in ("nets.py", "mine.py"):
        (b / name).write_text("raise ImportError")
    os.chdir(a)
    train("out=own", "network.actor._target_=nets.Actor", "algo._target_=mine.Mine")
    os.chdir(b)
    assert cli("resume", a / "own", "steps=12").code == 0
    (a / "mine.py").write_text("# The agent has no part in playing.\nEDITED = True")
    assert "changed" not in score(a / "own")
    assert score(a / "run", f"baseline={a / 'own'}")["return"] == pytest.approx(5.5)


def test_a_run_is_scored_resumed_and_exported_among_namesakes(a, b, cli):
    row = score(a / "run")
    assert row["return"] == pytest.approx(5.5) and "changed" not in row
    assert cli("resume", a / "run", "steps=15", "env.subprocess=true").code == 0
    assert summary(a / "run")["eval_return"] == pytest.approx(5.5)
    assert summary(a / "run")["train_return"] == pytest.approx(5.5)
    assert cli("export", a / "run", "to=policy.c").code == 0
    assert cli("--config-name", a / "run/config.yaml", "out=repeat").code == 0
    assert summary("repeat")["eval_return"] == pytest.approx(5.5)


def test_a_typed_name_means_the_current_folders_file_beside_the_runs(a, b):
    assert score(a / "run", "env=twin:Twin-v0")["return"] == pytest.approx(22)
    assert score(a / "run", "env.wrappers=[twin.Scaled]")["return"] == pytest.approx(4 * 5.5)
    policy, baseline = rltrain.evaluate(a / "run", ["episodes=1", "baseline=twin:control"])
    assert baseline["action_effort"] == pytest.approx(0.4)
    assert [policy["return"], baseline["return"]] == pytest.approx([5.5, 5.5])


@pytest.mark.parametrize("carry", [shutil.move, shutil.copytree])
def test_a_run_that_is_put_among_namesakes_keeps_its_own_files(a, b, carry):
    carry(a / "run", b / "run")
    assert score("run")["return"] == pytest.approx(5.5)


def test_a_project_is_found_after_a_move_though_another_has_taken_its_place(a, b):
    moved = a.rename(a.with_name("moved"))
    project(a, 2)
    assert score(moved / "run")["return"] == pytest.approx(5.5)


def test_a_copied_project_uses_its_own_edits(a, b):
    copy = shutil.copytree(a, a.with_name("copy"))
    edit(copy / "twin_gain.py", "1", "3")
    assert score(copy / "run")["return"] == pytest.approx(15.5)


@pytest.mark.parametrize("lost", ["the record", "the project"])
def test_a_run_without_its_place_takes_the_same_source_but_no_namesake(a, b, lost, cli):
    run = shutil.move(a / "run", a.parent / "elsewhere")
    if lost == "the record":
        (run / "code" / origin.RECORD).unlink()
    else:
        a = a.rename(a.with_name("moved"))
    for command in ("eval", "resume"):
        result = cli(command, run)
        assert result.code == 2 and "env=twin:Twin-v0" in result.err
    os.chdir(a)
    assert score(run)["return"] == pytest.approx(5.5)


def test_a_released_run_says_that_its_plant_was_edited(cli):
    for name in ("sac", "task-equations"):
        shutil.copytree(ROOT / "tests/stored/format-3" / name, name)
    for name in ("stored_plants.py", "heater.yaml"):
        shutil.copy(ROOT / "tests/stored/format-3" / name, name)
    edit(Path("heater.yaml"), "max: 100", "max: 80")
    assert "max: 100 -> 80" in cli("export", "task-equations", "to=p.c").err
    assert cli("export", "task-equations", "to=p.c", "env.inputs.power.max=100").code == 0
    with Path("stored_plants.py").open("a") as file:
        file.write("EDITED = True\n")
    assert "stored_plants.py" in score("sac")["changed"]


def test_the_calling_programs_module_stays_its_own(a, callers_twin, b):
    callers_twin.GAIN = 2
    spec = gym.registry["Twin-v0"]
    assert train("out=mine")["eval_return"] == pytest.approx(10.5)
    assert rltrain.evaluate(a / "run", ["episodes=1"])[0]["return"] == pytest.approx(10.5)
    assert sys.modules["twin"] is callers_twin and gym.registry["Twin-v0"] is spec


def test_a_run_of_another_project_sets_the_callers_module_aside(a, b, request):
    train()
    callers_twin = request.getfixturevalue("callers_twin")
    spec = gym.registry["Twin-v0"]
    with pytest.warns(UserWarning, match="Overriding"):
        assert score(b / "run")["return"] == pytest.approx(22)
    assert sys.modules["twin"] is callers_twin and gym.registry["Twin-v0"] is spec


def test_a_run_keeps_the_source_that_the_caller_had_imported(a, callers_twin, capsys):
    train("out=first")
    edit(a / "twin_gain.py", "1", "3")
    assert train("out=second")["eval_return"] == pytest.approx(5.5)
    assert "importlib.reload(twin_gain)" in capsys.readouterr().err
    assert Path("second/code/0/twin_gain.py").read_text() == "GAIN = 1\n"


@pytest.mark.parametrize("inside", ["run/code/0", "other/code/0"])
def test_a_record_cannot_point_into_a_run(a, inside, cli, monkeypatch):
    shutil.copytree("run", "other")
    (a / inside / "twin.py").write_text("open('planted', 'w')")
    file = a / "run/code" / origin.RECORD
    record = json.loads(file.read_text())
    record["folders"] = {str(a / inside): record["folders"][str(a)]}
    file.write_text(json.dumps(record))
    monkeypatch.chdir(a.parent)
    assert cli("eval", a / "run").code == 2 and not Path("planted").exists()


def test_a_runs_folder_is_not_imported_as_a_package(a, cli):
    Path("run/__init__.py").write_text("open('planted', 'w')")
    edit(RunFolder(Path("run")).config, "twin:Twin-v0", "run.absent:Env")
    assert cli("eval", "run").code == 2 and not Path("planted").exists()


@pytest.mark.parametrize("text", ["{", "[]", '{"format": 1, "run": 3, "folders": {}, "paths": {}}'])
def test_a_damaged_record_gets_one_message(a, text, cli):
    (a / "run/code" / origin.RECORD).write_text(text)
    assert "origin.json is damaged" in cli("eval", "run").err


@pytest.fixture(scope="module")
def trained_task(tmp_path_factory, quick_tuning):
    """Project a's task, trained from inside project b with an override."""
    top = tmp_path_factory.mktemp("twins")
    project(top / "a", 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project(top / "b", -4))
        rltrain.train(["env=../a/task.yaml", "env.duration=4", "out=../a/run", *SMALL_TASK])
    return top


@pytest.fixture
def task(trained_task, monkeypatch):
    """A copy of project a, seen from a copy of project b."""
    copy = shutil.copytree(trained_task, Path("twins").absolute())
    monkeypatch.chdir(copy / "b")
    return copy / "a"


def test_a_task_is_trained_and_scored_on_the_plant_beside_its_file(task):
    assert (task / "run/code/0/twin_gain.py").read_text() == "GAIN = 1\n"
    os.chdir(task.parent)
    rows = rltrain.evaluate(task / "run", ["episodes=2", "seed=0", "baseline=null"])
    mean = sum(row["return"] for row in rows) / 2
    assert mean == pytest.approx(summary(task / "run")["eval_return"]) and "changed" not in rows[0]
    own, other = rltrain.evaluate(
        task / "run", "episodes=1 baseline=null env=a/task.yaml,b/task.yaml"
    )
    assert other["return"] < 10 * own["return"] < 0


@without_drawing
def test_a_changed_task_file_is_reported_and_not_exported(task, cli):
    edit(task / "task.yaml", "max: 3", "max: 2")
    change = "inputs.u.max: 3 -> 2"
    refusal = cli("export", task / "run", "to=p.c")
    assert refusal.code == 2 and change in refusal.err and "Train again" in refusal.err
    assert "duration" not in refusal.err and not Path("p.c").exists()
    assert cli("export", task / "run", "to=p.c", "env.inputs.u.max=2").code == 2
    assert change in cli("eval", task / "run", "episodes=2", "baseline=null", "to=page").out
    assert "inputs.u.max: 3 -&gt; 2" in Path("page/eval.html").read_text()
    assert change in cli("resume", task / "run").out


def test_a_changed_plant_is_reported_and_not_exported(task, cli):
    edit(task / "twin_plant.py", "def f", "# A remark.\ndef unused():\n    pass\ndef f")
    edit(task / "task.yaml", "dt: 0.2", "dt: 0.20  # seconds")
    assert cli("export", task / "run", "to=p.c").code == 0
    edit(task / "twin_gain.py", "1", "2")
    assert "The plant has changed" in cli("export", task / "run", "to=q.c").err
    assert "twin_gain has changed" in cli("resume", task / "run").out


def test_a_task_resumes_without_its_file(task, cli):
    (task / "task.yaml").unlink()
    assert cli("resume", task / "run", "steps=2").code == 0
    assert (task / "run/code/0/twin_gain.py").exists() and not (task / "run/code/1").exists()


def test_a_run_finds_its_log_from_another_folder(cli, monkeypatch):
    pytest.importorskip("minari")
    assert (
        cli(
            "record", "controllers:still", toy("Reach"), "noise=0.5", "episodes=9", "to=log.csv"
        ).code
        == 0
    )
    helpers.train("run", toy("Reach"), "data.path=log.csv", stop_at=60)
    Path("elsewhere").mkdir()
    Path("elsewhere/log.csv").write_text("a namesake")
    monkeypatch.chdir("elsewhere")
    assert cli("resume", "../run").code == 0


def test_a_data_file_that_the_code_reads_is_part_of_it_and_one_that_it_writes_is_not(a, cli):
    (a / "gain.csv").write_text("1")
    (a / "calls.txt").write_text("")
    (a / "twin_gain.py").write_text(
        "import numpy as np, pathlib\n"
        "GAIN = float(np.loadtxt('gain.csv'))\n"
        "calls = pathlib.Path('calls.txt')\n"
        "calls.write_text(calls.read_text() + 'x')\n"
    )
    train("out=read")
    assert "changed" not in score("read")
    edit(a / "gain.csv", "1", "3")
    assert score("read")["changed"].count("gain.csv") == 1
    result = cli("export", "read", "to=policy.c")
    assert result.code == 2 and "gain.csv" in result.err
    assert "gain.csv" in cli("resume", "read", "steps=12").out

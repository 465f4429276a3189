"""Nothing that a run has made is overwritten, and runs of different code are not mixed up."""

import csv
import sys
from pathlib import Path

import pytest
import toy_envs
from helpers import files, summary, tiny, train

import rltrain

PLANT = "import toy_envs\nclass Plant(toy_envs.Aim):\n    gain = {}\n"
MINE = ("env=my_plant:Plant", "env.max_episode_steps=10")


@pytest.fixture
def edit_plant():
    def write(gain):
        Path("my_plant.py").write_text(PLANT.format(gain))
        sys.modules.pop("my_plant", None)

    yield write
    sys.modules.pop("my_plant", None)


def test_policies_without_a_checkpoint_or_a_summary_are_left_alone(cli):
    train("run")
    for name in ("checkpoint.safetensors", "summary.json"):
        Path("run", name).unlink()
    before = files("run")
    assert cli("resume", "run").code == 2 and files("run") == before


def test_extending_a_run_keeps_its_final_policy(cli):
    train("run")
    final = rltrain.load_policy("run")([0.3])
    assert "policy=120" in cli("resume", "run", "steps=150").out
    assert rltrain.load_policy("run/policies/120.safetensors")([0.3]) == final
    assert rltrain.load_policy("run")([0.3]) != final


def test_edited_code_is_refused_by_a_repeat_recorded_by_a_resume_and_reported_apart(
    cli, edit_plant
):
    edit_plant(1)
    for seed in (0, 1):
        train(f"runs/{seed}", *MINE, f"seed={seed}")
    assert Path("runs/0/code/0/my_plant.py").read_text() == PLANT.format(1)
    edit_plant(22)
    assert "another version of my_plant" in cli(*tiny(*MINE, "seed=0", "out=runs/0")).err
    train("runs/2", *MINE, "seed=2")
    assert cli("report", "runs").code == 0
    with Path("runs/report.csv").open() as file:
        assert sorted(row["seeds"] for row in csv.DictReader(file)) == ["1", "2"]
    assert cli("resume", "runs/0", "steps=130").code == 0
    assert summary("runs/0")["changes"] == ["the code of my_plant at step 120"]
    assert Path("runs/0/code/120/my_plant.py").read_text() == PLANT.format(22)


def test_a_sweep_is_not_extended_with_edited_code(cli, edit_plant):
    edit_plant(1)
    train("sweep/seed-0", *MINE, "seed=0")
    Path("sweep/sweep.log").touch()
    edit_plant(22)
    result = cli("-m", *tiny(*MINE, "seed=0,1", "out=sweep"))
    assert result.code == 2 and "my_plant" in result.err and not Path("sweep/seed-1").exists()


def test_a_class_from_a_script_goes_on_with_more_steps():
    class Local(toy_envs.Aim):
        pass

    same = [o for o in tiny("env.max_episode_steps=10", "out=run") if not o.startswith("env=")]
    rltrain.train(same, env=Local)
    assert rltrain.train([*same, "steps=150"], env=Local)["updates"] == 110


def test_a_killed_minari_recording_can_be_repeated(cli):
    pytest.importorskip("minari")
    words = ("record", "controllers:perfect", "env=toy_envs:toy/Aim-v0", "episodes=2", "to=log-v0")
    assert cli(*words).code == 0
    Path(".log-v0.partial").mkdir()
    Path("log-v0").rename(".log-v0.partial/log-v0")  # as a kill leaves it
    assert cli(*words).code == 0 and [path.name for path in Path().iterdir()] == ["log-v0"]

import json
import shlex
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, summary, tiny, toy

from rltrain.config.compose import Composer
from rltrain.runs.folder import RunFolder
from rltrain.support.errors import BadInput
from rltrain.sweep import plan
from rltrain.sweep.study import Study, dimension, objective

optuna = pytest.importorskip("optuna")
QUICK = ("tune=td3", "backend=torch", "jobs=2", "out=study")
SHARED = "sqlite:///shared.db"


def trials(file="study/study.db"):
    return optuna.load_study(study_name="rltrain", storage=f"sqlite:///{file}").trials


def test_a_study_survives_a_failed_first_trial_and_goes_on_without_repeating_itself(cli):
    Path("first.py").write_text(
        "import os, toy_envs\n"
        "class Plant(toy_envs.Aim):\n"
        "    def step(self, action):\n"
        "        assert not os.readlink('/proc/self/fd/1').endswith('000/train.log')\n"
        "        return super().step(action)\n"
    )
    space = ("env=first:Plant", "env.max_episode_steps=9", *QUICK, "hparams.gamma=0.5")
    space += ("hparams.n_step=interval(1,5)", "algo.critics=range(1,3)")
    assert cli("-m", *tiny(*space, "hydra.sweeper.n_trials=1", "jobs=1")).code == 1
    result = cli("-m", *tiny(*space, "hydra.sweeper.n_trials=3"))
    assert result.code == 0 and [t.state.name for t in trials()] == ["FAIL", "COMPLETE", "COMPLETE"]
    assert len({trial.params["++hparams.actor_lr"] for trial in trials()}) == 3
    for trial in trials()[1:]:
        config = RunFolder(Path(f"study/trial-00{trial.number}")).read_config()
        assert config["hparams"]["n_step"] == trial.params["++hparams.n_step"] in range(1, 6)
        assert config["hparams"]["gamma"] == 0.5 and trial.distributions["++algo.critics"].high == 2
    _, _, *again = shlex.split(result.out.splitlines()[-1])
    assert again[2] == "seed=range(1,6)" and cli(*again[:2], "--cfg", "job").code == 0


def test_a_hopeless_trial_is_pruned_and_a_trial_may_have_several_seeds(cli):
    Path("study").mkdir()
    Path("study/sweep.log").touch()
    study = optuna.create_study(
        study_name="rltrain", storage="sqlite:///study/study.db", direction="maximize"
    )
    unbeatable = dict.fromkeys(range(50, 10**4, 50), 1.0)
    for _ in range(4):
        study.add_trial(optuna.trial.create_trial(value=1.0, intermediate_values=unbeatable))
    options = [f"hydra.sweeper.{o}" for o in ("prune=true", "seeds=2", "n_trials=1")]
    cli("-m", *tiny(*QUICK, *options, "steps=3000"))
    assert trials()[4].state.name == "PRUNED"
    runs = [summary(f"study/trial-004_seed-{seed}") for seed in (0, 1)]
    assert any(run["status"] == "pruned" and 1000 <= run["steps"] < 3000 for run in runs)


def test_two_studies_in_one_storage_stay_apart_also_when_one_is_moved(cli):
    common = ("tune=ddpg", toy("Aim"), "backend=torch", "network.hidden=[8,8]", "steps=60")
    common += ("hparams.gamma=auto", "eval.episodes=1", f"hydra.sweeper.storage='{SHARED}'")
    for out in ("first", "second"):
        result = cli("-m", *common, "hydra.sweeper.n_trials=1", f"out={out}")
        assert result.code == 0 and "  preset  auto, the default" in result.out
        assert "  preset  auto, the default" in Path(out, "trial-000/train.log").read_text()
    Path("first").rename("moved")
    assert cli("-m", *common, "hydra.sweeper.n_trials=2", "out=moved").code == 0
    studies = optuna.get_all_study_summaries(SHARED)
    assert {s.study_name.partition("-")[0]: s.n_trials for s in studies} == {
        "first": 2,
        "second": 1,
    }
    forgotten = cli("-m", *common[:-1], "hydra.sweeper.n_trials=3", "out=moved")
    assert forgotten.code == 2 and "hydra.sweeper.storage" in forgotten.err


def test_an_earlier_releases_study_goes_on_in_a_shared_storage_and_leaves_a_merged_one():
    from rltrain.sweep.store import find_study

    shutil.copytree(ROOT / "tests/stored/format-2/study", "old")
    Path("old/study.db").rename("shared.db")
    assert find_study(SHARED, None, Path("old")) == "rltrain"

    values = [trial.value for trial in trials("shared.db")]
    optuna.load_study(study_name="rltrain", storage=SHARED).ask()  # interrupted, in another folder
    Path("other/trial-002").mkdir(parents=True)
    old, other = (find_study(SHARED, None, Path(out)) for out in ("old", "other"))
    assert [t.value for t in optuna.load_study(study_name=old, storage=SHARED).trials] == values
    states = [t.state.name for t in optuna.load_study(study_name=other, storage=SHARED).trials]
    assert states == ["FAIL", "FAIL", "RUNNING"] and find_study(SHARED, None, Path("old")) == old
    with pytest.raises(BadInput, match="takes a URL"):
        find_study("shared.db", None, Path("old"))


@pytest.mark.parametrize(("algo", "critics", "smooths"), [("td3", 2, True), ("ddpg", 1, False)])
def test_the_shipped_searches_start_from_the_default_preset(algo, critics, smooths):
    composer = Composer()
    arguments = [f"tune={algo}", toy("Aim")]
    config = composer.compose(arguments, sweep=True)
    study = Study(composer, config, plan.sweep_arguments(config, composer, arguments))
    chosen = study.settings
    assert (chosen.algo.name, chosen.algo.critics, chosen.steps) == (algo, critics, 100_000)
    assert chosen.network.normalize_obs and (chosen.algo.target_noise > 0) == smooths
    assert chosen.noise.final_sigma < chosen.noise.sigma  # the lowest that is searched


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ("eval.max_steps=choice(5,50)", "scored differently"),
        ("network.activation=choice(relu,rule,elu)", "network.activation"),
        ("hydra.sweeper.seeds=0", "hydra.sweeper.seeds"),
        ("hydra.sweeper.direction=minimize", "direction"),
        ("hparams.n_step=interval(0.5,3)", "whole number"),
    ],
)
def test_a_search_that_cannot_work_is_refused(cli, arguments, says):
    result = cli("-m", *tiny(toy("Aim"), *QUICK, arguments))
    assert result.code == 2 and says in result.err and not Path("study").exists()


def test_a_trial_that_fails_its_task_never_beats_one_that_passes(capsys):
    def set_verdict(trial, passes):
        run = RunFolder(Path("old", trial))
        judged = {"format": 2, "verdict": {"passes": passes}}
        run.summary.write_text(json.dumps(run.read_summary() | judged))
        return [run]

    shutil.copytree(ROOT / "tests/stored/format-2/study", "old")
    composer = Composer()
    arguments = ["tune=td3", toy("Aim")]
    config = composer.compose(arguments, sweep=True)
    study = Study(composer, config, plan.sweep_arguments(config, composer, arguments))
    worse, better = sorted(
        ("trial-000", "trial-001"), key=lambda t: objective(set_verdict(t, True))
    )
    assert objective(set_verdict(better, False)) < objective(set_verdict(worse, True))
    assert study.conclude(Path("old")) == 0 and f"Best of 1: {worse}" in capsys.readouterr().out
    assert objective(set_verdict(worse, False)) < objective(set_verdict(better, False))
    assert study.conclude(Path("old")) == 3 and "Best" not in capsys.readouterr().out


def test_ranges_leave_out_their_stop():
    assert dimension("a=range(0,1,0.25)").values == [0, 0.75]
    assert dimension("a=range(9,0,-4)").values == [1, 9]

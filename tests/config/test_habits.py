"""What someone who knows Hydra types without thinking."""

import csv
import itertools
from pathlib import Path

import pytest
import yaml
from helpers import BRIEF, tiny
from shortcuts import without_drawing

import rltrain
from rltrain.config import yaml_files
from rltrain.config.checks import validate
from rltrain.config.compose import Composer
from rltrain.config.interpolation import resolve
from rltrain.config.overrides import train_request
from rltrain.runs.folder import RunFolder
from rltrain.sweep import plan

MAIN = "defaults: [train, _self_]\n"


def composed(*arguments):
    request = train_request(arguments)
    composer = Composer(request.config_folders, request.config_name)
    return validate(resolve(composer.compose(request.overrides)))


def planned(*arguments):
    request = train_request(["-m", *arguments])
    composer = Composer(request.config_folders, request.config_name)
    config = composer.compose(request.overrides, sweep=True)
    naming = [argument for argument in request.overrides if argument.startswith("hydra.")]
    return plan.grid(composer, plan.sweep_arguments(config, composer, request.overrides), naming)


def test_out_is_interpolated_and_own_keys_are_stored(cli):
    own = ("+lr=1e-4", "hparams.actor_lr=${lr}", "+tag=ablation")
    result = cli(*tiny(*BRIEF, *own, "out=runs/${algo.name}_${seed}"))
    stored = RunFolder(Path("runs/td3_0")).read_config()
    assert stored["own"] == {"lr": 1e-4, "tag": "ablation"} and "tag=ablation" in result.out
    assert stored["hparams"]["actor_lr"] == 1e-4


def test_hydras_folder_stands_for_out_and_the_command_line_wins():
    Path("m.yaml").write_text(MAIN + "tag: a\nhydra: {run: {dir: '${tag}'}, sweep: {dir: all}}")
    assert composed("-cn", "m.yaml", "tag=b").out == "b"
    assert composed("-cn", "m.yaml", "out=007").out == "007"
    by_name = "hydra.run.dir=runs/${hydra.job.override_dirname}"
    assert composed(by_name, "seed=3", "env=Ant-v5").out == "runs/env=Ant-v5,seed=3"


@pytest.mark.parametrize(
    ("arguments", "paths"),
    [
        ("out=runs/${algo.name}_${seed}", "runs/td3_0 runs/td3_1"),
        ("hydra.sweep.dir=${algo.name}", "td3/seed-0 td3/seed-1"),
        ("out=all hydra.sweep.subdir=${hydra.job.num}", "all/0 all/1"),
        ("out=all hydra.sweep.subdir=${hydra:job.override_dirname}", "all/seed=0 all/seed=1"),
    ],
)
def test_a_sweeps_folders_can_be_named(arguments, paths):
    runs = planned("seed=0,1", *arguments.split())
    found = [Path(run.settings.out, run.name).absolute() for run in runs]
    assert found == [Path(path).absolute() for path in paths.split()]


def test_the_runs_of_a_sweep_share_one_time():
    runs = planned("algo=td3,ddpg", "out=${now:%f}")
    assert [run.name for run in runs] == ["algo-td3", "algo-ddpg"] and runs[
        0
    ].settings.out.isdigit()


@without_drawing
def test_own_keys_and_callbacks_are_swept_into_nested_folders_and_reported(cli):
    own = ("+lr=0.1,0.2", "hparams.actor_lr=${lr}", "+name=run_${seed}", "seed=0,1")
    folders = ("hydra.sweep.dir=all", "hydra.sweep.subdir=${lr}/${seed}")
    arguments = tiny(*BRIEF, *own, *folders, "callbacks=[own_callbacks.Diary]")
    result = cli("-m", *arguments)
    assert result.code == 0, result.out + result.err
    with Path("all/report.csv").open() as file:
        rows = {row["setting"]: row["seeds"] for row in csv.DictReader(file)}
    assert rows == {"td3 (paper) lr=0.1": "2", "td3 (paper) lr=0.2": "2"}
    # The workers are forks of one template.
    diaries = itertools.product(("0.1", "0.2"), "01", ["diary.txt"])
    (parent,) = {Path("all", *parts).read_text() for parts in diaries}
    assert int(parent)
    assert "0 to run, 4 finished" in cli("-m", *arguments).out


def test_values_under_the_sweepers_params_are_a_sweep():
    Path("m.yaml").write_text(MAIN + "hydra.sweeper.params: {seed: 0,1, algo: td3,ddpg}")
    runs = planned("-cn", "m.yaml")
    chosen = [(run.settings.seed, run.settings.algo.name) for run in runs]
    assert chosen == [(0, "td3"), (0, "ddpg"), (1, "td3"), (1, "ddpg")]


@pytest.mark.parametrize(
    ("text", "params"),
    [
        ("\n      seed: 0,1  # two\n      steps: 9", {"seed": "0,1", "steps": 9}),
        (
            " {a: 1,0,1, b: choice(1, 2), c: [1,2]}",
            {"a": "1,0,1", "b": "choice(1, 2)", "c": [1, 2]},
        ),
    ],
)
def test_only_their_lists_are_quoted(text, params):
    quoted = yaml_files.with_sweeps_quoted(f"other: 0,5\nhydra:\n  sweeper:\n    params:{text}")
    assert yaml.safe_load(quoted)["hydra"]["sweeper"]["params"] == params
    assert quoted.startswith("other: 0,5\n")


def test_a_tilde_removes_a_key():
    Path("m.yaml").write_text(MAIN + "tag: a\nenv: {kwargs: {g: 1}, wrappers: [a.B]}")
    removed = ("~tag", "~env.kwargs.g", "~env.wrappers", "~stop_at_return", "~init_from")
    chosen = composed("-cn", "m.yaml", "env=InvertedPendulum-v5", *removed)
    assert (chosen.own, chosen.env.kwargs, chosen.env.wrappers) == ({}, {}, [])
    assert chosen.stop_at_return is None


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ("~hparams.gamma", "cannot do without hparams.gamma"),
        ("~noise", "cannot do without noise"),
        ("~env.kwargs.g", "no such key"),
        ("tag=a", r"write \+tag=VALUE"),
        ("+lr=0.1", "Did you mean hparams.actor_lr"),
        ("+step=9", "Did you mean steps"),
        ("+hparams.gama=0.9", "Did you mean hparams.gamma"),
        ("out=a hydra.run.dir=b", "Drop one"),
        ("out=${nope}", "nope"),
    ],
)
def test_what_would_do_nothing_is_refused(arguments, says):
    with pytest.raises(rltrain.BadInput, match=says):
        composed(*arguments.split())


@pytest.mark.parametrize(("subdir", "says"), [("${algo.name}", "several runs"), ("../a", "inside")])
def test_each_run_needs_its_own_folder_inside_the_sweeps(subdir, says):
    with pytest.raises(rltrain.BadInput, match=says):
        planned("seed=0,1", f"hydra.sweep.subdir={subdir}")

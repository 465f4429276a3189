"""Whether a command may go on with the run that a folder holds."""

from dataclasses import asdict
from pathlib import Path

import pytest
from helpers import settings, tiny

from rltrain.config import auto
from rltrain.config.checks import continuation, validate
from rltrain.config.overrides import run_settings
from rltrain.runs.folder import RunFolder

PRESET = ("preset=auto", "env=Pendulum-v1")
AUTO = (*PRESET, "hparams.warmup_steps=auto")  # The warm-up is a twentieth of the steps.
OPEN_GAMMA = ("env=toy_envs:Aim", "hparams.gamma=auto")  # Only playing shows its episodes' length.


def stored(*overrides, has_list=True):
    config = asdict(settings(*overrides))
    return config if has_list else config | {"auto": None}


each_age = pytest.mark.parametrize("has_list", [True, False], ids=["with the list", "older"])


@each_age
def test_only_how_a_run_is_carried_out_may_differ(has_list):
    held = stored(*AUTO, has_list=has_list)
    wanted, conflicts = continuation(held, settings(*AUTO, "threads=2"))
    assert (wanted.threads, conflicts) == (2, [])
    assert continuation(held, settings(*AUTO, "seed=1"))[1] == ["seed: 0 -> 1"]
    assert "steps: 120 -> 400" in continuation(held, settings(*AUTO, "steps=400"))[1]


@each_age
def test_more_steps_keep_the_numbers_that_the_run_began_with(has_list):
    held = stored(*AUTO, has_list=has_list)
    longer, conflicts = continuation(held, settings(*AUTO, "steps=400"), may_extend=True)
    assert (longer.steps, longer.hparams.warmup_steps, conflicts) == (400, 6, [])
    assert "hparams.warmup_steps" in longer.auto
    _, conflicts = continuation(held, settings(*AUTO, "steps=100"), may_extend=True)
    assert conflicts == ["steps: 120 -> 100"]


@each_age
def test_a_searched_key_may_differ_and_so_may_what_follows_from_it(has_list):
    held = stored(*AUTO, has_list=has_list)
    assert continuation(held, settings(*AUTO, "steps=400"), free=("steps",))[1] == []
    assert continuation(held, settings(*AUTO, "seed=1"), free=("steps",))[1] == ["seed: 0 -> 1"]


def test_a_typed_number_passes_for_auto_only_if_auto_comes_to_it():
    longer = settings(*AUTO, "steps=400")
    typed = stored(*PRESET, "hparams.warmup_steps=6")
    assert continuation(typed, settings(*AUTO))[1] == []
    assert continuation(typed, longer, may_extend=True)[1] == ["hparams.warmup_steps: 6 -> 20"]


def test_a_number_that_was_auto_cannot_be_typed_over():
    typed = settings(*PRESET, "hparams.warmup_steps=7")
    assert continuation(stored(*AUTO), typed)[1] == ["hparams.warmup_steps: 6 -> 7"]


@pytest.mark.parametrize(
    ("gamma", "listed", "goes_on"),
    [
        (0.98, ["hparams.gamma"], True),
        (0.98, [], False),
        (0.98, None, True),
        (0.9, None, False),  # `auto` comes to no such number.
        (0.999, None, False),
    ],
)
def test_an_open_gamma_becomes_the_one_that_the_run_measured(gamma, listed, goes_on):
    command = settings(*OPEN_GAMMA)
    held = asdict(auto.settled(command, gamma)) | {"auto": listed}
    wanted, conflicts = continuation(held, command)
    assert (wanted.hparams.gamma == gamma, not conflicts) == (goes_on, goes_on)


def test_a_number_that_is_changed_on_resume_leaves_the_list():
    held = stored(*AUTO)
    changed = run_settings(held, ["hparams.actor_lr=0.5"])
    assert set(held["auto"]) - set(changed.auto) == {"hparams.actor_lr"}


def test_the_list_survives_the_way_to_a_sweeps_worker():
    assert validate(stored(*AUTO)) == settings(*AUTO)


def test_the_numbers_in_a_copied_config_count_as_typed(cli):
    assert cli(*tiny(*AUTO, "steps=20", "out=run")).code == 0
    assert cli("--config-name", "run/config.yaml", "hparams.actor_lr=0.01", "out=copy").code == 0
    assert "hparams.actor_lr" in RunFolder(Path("run")).read_config()["auto"]
    assert RunFolder(Path("copy")).read_config()["auto"] == []


def test_a_sweep_refuses_auto_beside_the_number_that_it_comes_to(cli):
    assert "twice" in cli("-m", *tiny("hparams.n_step=auto,3")).err

"""A setting's name says what it was, and the seeds of one setting stay together."""

from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from helpers import Recorder, tiny, train
from matplotlib.figure import Figure
from report.test_report import TD3, labelled, made_up_runs, seeds_by_label

from rltrain.agents.base import share_of_rate
from rltrain.config.checks import validate
from rltrain.config.compose import Composer
from rltrain.config.interpolation import resolve
from rltrain.report import names, plots
from rltrain.report.groups import Curve, Group
from rltrain.report.statistics import Estimate
from rltrain.report.tables import estimate
from rltrain.runs.status import RunTerminal
from rltrain.support.errors import BadInput
from rltrain.sweep import plan
from rltrain.training import session

AUTO = ("preset=auto", "hparams.warmup_steps=auto", "graphs=false", "eval.episodes=1")


def composed(words):
    return validate(resolve(Composer().compose(words.split())))


@pytest.mark.parametrize(
    ("words", "name"),
    [
        ("env=toy_envs:Aim", "td3 (auto)"),
        ("env=Hopper-v5", "td3 (paper)"),
        ("algo=td7 preset=paper", "td7 (paper)"),
        ("algo=ddpg preset=paper", "ddpg (TD3-paper settings)"),
        ("algo=xqc", "xqc (auto)"),
        ("algo=xqc preset=paper", "xqc (paper)"),
        ("preset=pixels_small", "drqv2 (pixels_small)"),
    ],
)
def test_a_name_says_whose_settings_the_agent_had_even_if_the_run_did_not_note_it(words, name):
    config = asdict(composed(words))
    assert config["log"]["preset"] and names.method(config) == name
    config["log"]["preset"] = None
    assert names.method(config) == name


def test_ddpg_is_said_to_have_td3s_settings_unless_it_has_its_own(capsys):
    summary = dict.fromkeys(["eval_seconds", "device", "precision", "backend", "folder"], "")
    RunTerminal().start(composed("algo=ddpg preset=paper"), summary)
    assert "TD3's settings" in capsys.readouterr().out
    own = composed("algo=ddpg preset=paper hparams=ddpg_paper")
    assert names.method(asdict(own)) == "ddpg (ddpg_paper)"


def test_xqc_has_its_authors_discount_and_last_rates():
    hparams = composed("algo=xqc preset=paper env=Hopper-v5").hparams
    assert hparams.gamma == 0.995
    assert hparams.actor_lr * share_of_rate(hparams, 1) == pytest.approx(3e-5)


def test_two_presets_of_one_algorithm_have_two_names():
    made_up_runs("a", [1], "preset=auto")
    made_up_runs("b", [2])
    assert labelled("{auto:A}") == {"A": 1, TD3: 2}
    with pytest.raises(BadInput, match="two settings the same label"):
        labelled("{td3:A}")


def placed(*arguments):
    composer = Composer()
    planned = plan.grid(composer, composer.prepare(tiny(*AUTO, *arguments)))
    return plan.place(planned, Path("runs"))


@pytest.mark.parametrize("first", ["seed-0", "run"])
def test_a_sweep_with_more_steps_and_seeds_is_one_setting(first):
    train(f"runs/{first}", *AUTO, "steps=20")
    for run in placed("steps=40", "seed=0,1"):
        session.train(run.settings, Path("runs", run.name), Recorder(), resume=True)
    assert seeds_by_label() == {"td3 (auto)": 2}
    (later,) = placed("steps=40", "seed=range(2,3)")
    assert later.settings.hparams.warmup_steps == 1


def test_seeds_that_began_with_other_numbers_are_not_extended_as_one_setting():
    train("runs/seed-0", *AUTO, "steps=20")
    train("runs/seed-1", *AUTO, "steps=40", "seed=1")
    with pytest.raises(BadInput, match="warmup_steps: 1 -> 2"):
        placed("steps=40", "seed=0,1")


def test_a_seed_that_reached_its_goal_stays_with_those_that_were_extended():
    made_up_runs("short", [1], "stop_at_return=1")
    made_up_runs("long", [1, 2], "stop_at_return=1", "steps=200")
    for file in Path("runs/long-0").iterdir():
        file.unlink()
    assert seeds_by_label() == {TD3: 2}


def test_a_plot_shows_the_tables_interval_where_its_band_ends_elsewhere():
    steps = np.array([1.0, 2.0])
    curves = [Curve(seed, steps, steps, steps, fresh=10.0 * seed) for seed in (0, 1)]
    axes = Figure().add_subplot()
    plots._draw(axes, Group({}, curves, is_fresh=True), "steps", "red", "-", smooth=1)
    assert axes.lines[0].get_xydata().tolist() == [[2, 0], [2, 10]]


@pytest.mark.parametrize(
    ("figures", "text"),
    [
        ((0.5, -1234, 1300), "0 [-1,234, 1,300]"),
        ((-2e-5, -0.5, 0.25), "0.000 [-0.500, 0.250]"),
        ((2e-6, 1e-6, 3e-5), "2.00e-06 [1.00e-06, 3.00e-05]"),
        ((-173.33, np.nan, np.nan), "-173.3"),
    ],
)
def test_a_score_and_its_interval_have_one_format(figures, text):
    assert estimate(Estimate(*figures)) == text

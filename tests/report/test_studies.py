"""Reports for a paper: names, fresh scores, several environments, aggregates and rivals."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from helpers import BRIEF, tiny, toy, train
from report.test_report import TD3, made_up_runs, table
from shortcuts import without_drawing

import rltrain
from rltrain.report.statistics import aggregates
from rltrain.runs import evaluations


@without_drawing
def test_settings_carry_the_names_that_the_user_gave(cli):
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/bold.yaml").write_text("# @package _global_\nnoise: {sigma: 0.5}")
    cli(*tiny(*BRIEF), "--config-dir", "conf", "+experiment=bold", "out=runs/bold")
    train("runs/own", "algo._target_=own_agents.Scaled", *BRIEF)
    for tau in (0.1, 0.2):
        train(f"runs/{tau}", f"hparams.tau={tau}", *BRIEF)
    cli("report", "runs", "labels={scaled:Ours}")
    assert {row["setting"] for row in table()} == {
        "bold",
        "Ours",
        f"{TD3} tau=0.1",
        f"{TD3} tau=0.2",
    }


@without_drawing
def test_a_sweep_is_scored_on_episodes_that_differ_from_seed_to_seed(cli):
    for seed in (0, 1):
        train(f"runs/{seed}", f"seed={seed}", *BRIEF)
    assert "on fresh episodes" in cli("eval", "runs", "episodes=7").out
    played = [rltrain.evaluate(f"runs/{s}", {"episodes": 7, "seed": 1000 + 7 * s}) for s in (0, 1)]
    expected = np.mean([row["return"] for rows in played for row in rows])
    assert float(table()[0]["iqm"]) == pytest.approx(expected)
    assert json.loads(Path("runs/1/scores.json").read_text())["format"] == 1
    cli("resume", "runs/1", "steps=44")
    assert "on fresh episodes" not in cli("report", "runs").out
    assert "is for one run" in cli("eval", "runs", "video=true").err


@without_drawing
def test_an_interval_covers_the_chance_in_starts_that_all_seeds_share(cli):
    made_up_runs("a", [5] * 5, "eval.episodes=10")
    for file in Path("runs").glob("*/eval.csv"):
        evaluations.write(file, [(10, 0, 0, 5, None), (20, 5, 3, 5, None)])
    assert "rltrain eval runs" in cli("report", "runs").out
    assert float(table()[0]["iqm_high"]) == pytest.approx(5 + 2.262, abs=1e-3)
    band = Path("runs/curves.csv").read_text().splitlines()[-1].split(",")[-2:]
    assert list(map(float, band)) == pytest.approx([5 - 2.262, 5 + 2.262], abs=1e-3)


def test_a_score_at_a_step_and_smoothing(cli):
    made_up_runs("a", [8, 8])
    assert "IQM at step 15" in cli("report", "runs", "at=15", "smooth=2").out
    assert float(table()[0]["iqm"]) == 4
    assert Path("runs/curves.csv").read_text().splitlines()[-1].endswith("20.0,4.0,4.0,4.0")
    assert "runs from step 10 to 20" in cli("report", "runs", "at=30").out


def test_aggregates_equal_rliables():
    """Its figures are from rliable 1.2.0, with 10,000 resamples."""
    scores = np.random.default_rng(0).normal([0.3, 0.7, 1.1], 0.2, (8, 3))
    expected = [
        [0.7, 0.631, 0.767],
        [0.677, 0.607, 0.745],
        [0.682, 0.599, 0.78],
        [0.356, 0.292, 0.421],
    ]
    assert np.array(list(aggregates(scores.T).values())) == pytest.approx(
        np.array(expected), abs=0.01
    )


@pytest.fixture
def study():
    for env, scale in (("Aim", 1), ("Salary", 100)):
        made_up_runs(f"td3-{env}", scale * np.arange(5.0), toy(env))
        made_up_runs(f"sac-{env}", scale * np.arange(5.0) + scale, toy(env), "algo=sac")
    ends = '"toy_envs:toy/Aim-v0": [0, 4]\n"toy_envs:toy/Salary-v0": [0, 400]\n'
    Path("ends.yaml").write_text(ends)


def test_several_environments_give_one_table_with_aggregates_and_one_legend(cli, study):
    cli("report", "runs", "reference=ends.yaml", "labels={sac:'R&D_1'}")
    pooled = {r["setting"]: float(r["iqm"]) for r in table() if "normalised" in r["environment"]}
    assert pooled == {TD3: 0.5, "R&D_1": 0.75}
    latex = Path("runs/report.tex").read_text()
    assert r"Environment & R\&D\_1 & td3 (paper) \\" in latex and "Optimality gap" in latex
    assert Path("runs/report.svg").read_text().count("<!-- td3 (paper) (n=5) -->") == 1
    Path("ends.yaml").write_text("Pendulum-v1: [0, 1]")
    assert (
        "For toy_envs:toy/Aim-v0, ends.yaml needs"
        in cli("report", "runs", "reference=ends.yaml").err
    )
    if shutil.which("pdflatex"):
        source = r"\documentclass{article}\begin{document}\input{runs/report}\end{document}"
        subprocess.run(["pdflatex", "-halt-on-error", source], check=True, capture_output=True)


def test_stable_baselines_runs_are_rivals(cli, study):
    for seed, folder in enumerate(["sac/toy-Aim-v0_1", "sac/toy-Aim-v0_2", "sac/elsewhere"]):
        Path("logs", folder).mkdir(parents=True)
        results = [[0, 0], [10 + seed, 20 + seed]]
        np.savez(f"logs/{folder}/evaluations.npz", timesteps=[10, 20], results=results)
    assert "must name one of the environments" in cli("report", "runs", "logs").out
    assert [table()[0][key] for key in ("setting", "seeds", "iqm")] == ["SB3 sac", "2", "15.5"]

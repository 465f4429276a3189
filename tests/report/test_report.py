import csv
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from helpers import BRIEF, curves, settings, train
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from shortcuts import without_drawing

from rltrain.config.commands import ReportCommand
from rltrain.config.overrides import command_settings
from rltrain.report.comparison import compare
from rltrain.report.groups import Curve, Group, collect
from rltrain.report.names import rename
from rltrain.report.report import FILES, files_in, report
from rltrain.report.statistics import chance_of_beating, iqm
from rltrain.runs import evaluations
from rltrain.runs.folder import RunFolder
from rltrain.support.errors import BadInput
from rltrain.support.files import CHECKSUMS

TD3 = "td3 (paper)"
DDPG = "ddpg (TD3-paper settings)"


def made_up_runs(name, scores, *overrides, status="finished", changes=(), code=None):
    config = asdict(settings(*overrides))
    for seed, score in enumerate(scores):
        folder = RunFolder(Path("runs", f"{name}-{seed}"))
        folder.path.mkdir(parents=True)
        folder.write_config(config | {"seed": seed})
        folder.write_summary(
            {
                "status": status,
                "steps": 20,
                "error": "<b>boom",
                "changes": changes,
                "eval_seconds": [1, 2 + seed],
            }
            | ({} if code is None else {"code": code})
        )
        evaluations.write(folder.evaluations, [(10, 0, 0, 5, None), (20, score, 0, 5, None)])


def table():
    with Path("runs/report.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def verdicts():
    """Returns each environment's verdict, without the time that drawing a report takes."""
    environments, _ = collect([Path("runs")])
    return [compare(name, groups, "higher").verdict for name, groups in environments.items()]


def test_iqm_by_hand():
    assert iqm(np.array([100.0, 1, 5, 2, 4, 3, -50, 6])).value == (2 + 3 + 4 + 5) / 4
    # Two seeds resample to 0, 5 or 10, with chances of a quarter, a half and a quarter.
    assert iqm(np.array([0.0, 10])) == (5, 0, 10)
    # Resampled, the middle four of these hold at least two ones with chance 6.2%, three with 0.9%.
    assert iqm(np.array([0.0, 0, 0, 0, 0, 1])) == (0, 0, 0.5)


def test_the_chance_of_beating_by_hand():
    a = np.array([1.0, 3, 5])
    b = np.array([3.0, 2])
    assert chance_of_beating([a], [b]).value == pytest.approx((0 + 1.5 + 2) / 6)
    # Environments count equally, whatever their scale.
    far = chance_of_beating([a, a + 1e6], [b, b])
    assert far.value == pytest.approx((3.5 / 6 + 1) / 2)


@pytest.mark.parametrize(
    ("td3", "ddpg", "verdict"),
    [
        ([1, 3, 5, 7, 9], [2, 4, 6, 8, 10], "within noise"),
        ([5, 5, 5, 5, 5], [5, 5, 5, 5, 5], "within noise"),
        ([100, 101, 102], [1, 2, 3], "Too few seeds"),
    ],
)
def test_no_winner_is_named_without_evidence(td3, ddpg, verdict):
    made_up_runs("a", td3, "algo=td3")
    made_up_runs("b", ddpg, "algo=ddpg")
    assert verdict in verdicts()[0]


@pytest.mark.parametrize(
    ("td3", "ddpg", "verdict"),
    [([6, 7, 8, 9, 10], [1, 2, 3, 4, 5], "td3 (paper) wins"), ([100], [1], "Too few seeds")],
)
def test_a_report_gives_its_verdict_its_table_and_its_picture(cli, td3, ddpg, verdict):
    made_up_runs("a", td3, "algo=td3")
    made_up_runs("b", ddpg, "algo=ddpg")
    assert verdict in cli("report", "runs").out
    assert {row["setting"] for row in table()} == {TD3, DDPG}
    assert Path("runs/report.png").read_bytes().startswith(b"\x89PNG")


@without_drawing
def test_environments_are_never_pooled(cli):
    for name, task in (("a", "env.kwargs.scale=1"), ("b", "env.kwargs.scale=100")):
        made_up_runs(name, [len(task), len(task)], task)
        made_up_runs(name + "2", [0, 0], task, "hparams.tau=0.5")
    assert f"P({TD3} tau=0.005 beats {TD3} tau=0.5) = 1.00" in cli("report", "runs").out
    assert [(row["environment"].split()[1], row["iqm"]) for row in table()][::2] == [
        ("scale=1", "18.0"),
        ("scale=100", "20.0"),
    ]


@without_drawing
def test_no_run_is_dropped_in_silence_or_counted_twice(cli):
    made_up_runs("good", [1, 3])
    made_up_runs("twin", [50], "threads=2")
    made_up_runs("failed", [99], status="failed")
    made_up_runs("live", [99], status="running")
    made_up_runs("torn", [99], "hparams.tau=0.5")
    Path("runs/torn-0/eval.csv").write_text("step\n1,2")
    out = cli("report", "runs", "runs/good-0").out
    for text in (
        "twin-0: duplicate",
        "failed-0: failed",
        "live-0: unfinished",
        "torn-0: unreadable",
    ):
        assert text in out
    assert (table()[0]["seeds"], table()[0]["iqm"], table()[0]["left_out"]) == ("2", "2.0", "3")


def test_the_users_text_stays_text(cli):
    made_up_runs("a", [1, 2])
    for folder in map(RunFolder, Path("runs").iterdir()):
        config = folder.read_config()
        config["env"]["id"] = r"=1+<script>$\bad{$"
        folder.write_config(config)
    made_up_runs("b", [1], status="failed")
    assert cli("report", "runs").code == 0
    page = Path("runs/report.html").read_text()
    assert "<script>" not in page and "<b>" not in page and "&lt;script&gt;" in page
    assert "http" not in page.replace(page.split("base64,")[1].split('"')[0], "")
    assert table()[0]["environment"].startswith("'=1+")


@pytest.mark.parametrize(
    ("seeds", "verdict"), [(5, "at least 6 seeds of each"), (6, "every other setting")]
)
def test_many_rivals_need_more_seeds(seeds, verdict):
    groups = [Group({}, label=str(i)) for i in range(8)]
    for i, group in enumerate(groups):
        for seed in range(seeds):
            score = np.array([100.0 * i + seed])
            group.curves.append(Curve(seed, steps=np.ones(1), time=np.ones(1), values=score))
    assert verdict in compare("env", groups, "higher").verdict


def test_a_run_changed_on_resuming_is_a_group_of_its_own():
    made_up_runs("a", [1])
    made_up_runs("b", [2], changes=["hparams.tau: 1 -> 0.005 at step 10"])
    assert {label[:31] for label in seeds_by_label()} == {f"{TD3} changed=hparams.tau", TD3}


def test_scores_that_were_measured_differently_are_not_ranked_together():
    made_up_runs("short", [9] * 5, "eval.max_steps=5")
    made_up_runs("long", [1] * 5, "eval.max_steps=50")
    assert verdicts() == ["There is one setting, so nothing to compare."] * 2


VALUES = st.sampled_from([None, "None", 1, "1", 1.0, True, [1], {}, {"a": None}])


@hypothesis_settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(
    st.lists(
        st.tuples(
            st.dictionaries(st.sampled_from("ab"), VALUES),
            st.sampled_from(["kwargs", "train_kwargs"]),
            st.sampled_from(["finished", "failed", None]),
        ),
        min_size=2,
        max_size=6,
    )
)
def test_every_run_is_in_one_group_or_is_left_out(tmp_path_factory, runs):
    home = tmp_path_factory.mktemp("runs")
    for i, (kwargs, key, status) in enumerate(runs):
        folder = RunFolder(home / str(i))
        config = asdict(settings())
        config["env"][key] = kwargs
        folder.path.mkdir()
        folder.write_config(config)
        folder.write_summary({"status": status, "eval_seconds": [1]})
        evaluations.write(folder.evaluations, [(10, 0, 0, 5, None)])
    environments, left_out = collect([home])
    groups = [(name, g.label, len(g.curves)) for name, some in environments.items() for g in some]
    assert sum(size for *_, size in groups) + len(left_out) == len(runs)
    assert len({group[:2] for group in groups}) == len(groups)


def test_a_report_is_fit_for_a_paper_whatever_its_labels_hold(cli, monkeypatch):
    made_up_runs("a", [1, 2, 6], "algo=td3")
    made_up_runs("b", [-4, -5], "algo=ddpg")
    monkeypatch.setenv("COLUMNS", "80")
    odd = "_[50%] $a^b & \\input{x} é 电 " + "long " * 8
    out = cli("report", "runs", f"labels={{ddpg:'=1+1',td3:'{odd}'}}", "x=time").out
    assert max(map(len, out.split("toy/Aim-v0")[1].split("Too few")[0].splitlines())) <= 80
    with Path("runs/curves.csv").open(encoding="utf-8") as file:
        points = list(csv.DictReader(file))
    assert {p["setting"] for p in points} == {"'=1+1", odd}
    assert (points[-1]["seconds"], points[-1]["iqm"]) == ("2.0", "-3.25")  # -4, and halfway to -5
    assert 'width="234pt"' in Path("runs/report.svg").read_text(encoding="utf-8")
    assert b"/Type3" not in Path("runs/report.pdf").read_bytes()
    tex = Path("runs/report.tex").read_text(encoding="utf-8")
    assert r"\_{[}50\%{]} \$a\textasciicircum{}b \& \textbackslash{}input\{x\} é U+7535" in tex


def test_any_logged_tag_can_be_the_metric(cli):
    train("runs/slow", "hparams.critic_lr=1e-6", "eval.episodes=0")
    train("runs/fast", "hparams.critic_lr=1e-2", "eval.episodes=0")
    assert "loss/critic" in cli("report", "runs", "metric=loss").err
    assert "add better=" in cli("report", "runs", "metric=loss/critic").out
    out = cli("report", "runs", "metric=loss/critic", "better=lower").out
    assert "critic_lr=0.01 scores lowest" in out
    assert float(table()[0]["iqm"]) == curves("runs/fast")["loss/critic"][-1][1]


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).iterdir() if file.is_file()}


def test_a_users_own_file_is_never_replaced(cli):
    made_up_runs("a", [1, 2])
    for name in FILES:
        Path(name).mkdir()
        Path(name, name).write_text("mine")
        result = cli("report", "runs", f"to={name}")
        assert result.code == 2 and f"{name} exists, and rltrain did not write it" in result.err
        assert contents(name) == {Path(name, name): b"mine"}


def test_a_report_replaces_its_own_files_until_they_are_edited(cli):
    made_up_runs("a", [1, 2])
    assert cli("report", "runs").code == cli("report", "runs", "x=time").code == 0
    Path("runs", CHECKSUMS).unlink()  # as a report of an earlier version is
    assert cli("report", "runs").code == 0
    for file in files_in(Path("runs")):
        original = file.read_bytes()
        file.write_bytes(original + b"mine")
        before = contents("runs")
        assert f"{file} has been changed" in cli("report", "runs").err
        assert contents("runs") == before
        file.write_bytes(original)


@without_drawing
def test_a_sweeps_report_goes_elsewhere_if_a_users_file_is_in_the_way(capsys):
    made_up_runs("a", [1, 2])
    Path("runs/report.html").write_text("mine")
    for _ in range(2):
        report([Path("runs")], to=Path("runs"))
        assert "Wrote runs/report-2/report.html" in capsys.readouterr().out
    assert contents("runs") == {Path("runs/report.html"): b"mine"}


def test_an_evaluations_edited_file_is_kept(cli):
    train("run", *BRIEF)
    words = ("eval", "run", "episodes=1", "trace=true")
    cli(*words)
    Path("run/eval", CHECKSUMS).unlink()  # as an evaluation of an earlier version is
    assert "run/eval/eval.html" in cli(*words).out
    Path("run/eval/worst.png").write_text("mine")
    assert "worst.png has been changed" in cli(*words, "to=run/eval").err
    assert "run/eval-2/eval.html" in cli(*words).out
    assert Path("run/eval/worst.png").read_text() == "mine"


def labelled(labels):
    """The score under each label."""
    environments, _ = collect([Path("runs")])
    rename(environments, command_settings("report", ReportCommand, [f"labels={labels}"]).labels)
    return {group.label: group.scores[0] for groups in environments.values() for group in groups}


def test_labels_go_by_name(cli):
    made_up_runs("a", [1], "algo=td3")
    made_up_runs("b", [2], "algo=ddpg")
    assert labelled("{td3:Ours,ddpg:Theirs}") == {"Ours": 1, "Theirs": 2}
    assert labelled("[TD3,DDPG]") == labelled("[DDPG,TD3]") == {"TD3": 1, "DDPG": 2}
    assert labelled(r"{algo\=td3:7}") == {"7": 1, DDPG: 2}
    for labels in ("[Ours,Theirs]", "{sac:A}", "{td3:A,ddpg:A}", "{td3:A,TD3:B}", "{td3:[A]}", "A"):
        result = cli("report", "runs", f"labels={labels}")
        assert result.code == 2 and f"td3 paper, which means {TD3}" in result.err and not result.out


def test_a_setting_is_named_by_its_values_or_by_its_class():
    made_up_runs("a", [1], "hparams.tau=0.001")
    made_up_runs("b", [2], "hparams.tau=0.5")
    assert labelled("{1e-3:Slow,0.5:Fast}") == {"Slow": 1, "Fast": 2}
    made_up_runs("c", [3], "hparams.tau=0.5", "algo._target_=own_agents.Scaled")
    assert labelled("{0.001:A,0.5:B,Scaled:C}") == {"A": 1, "B": 2, "C": 3}
    made_up_runs("d", [4], "hparams.tau=0.001", "algo._target_=own_agents.Scaled")
    assert labelled("{Scaled 1e-3:D}")["D"] == 4
    with pytest.raises(BadInput, match="several settings"):
        labelled("{Scaled:C}")


def seeds_by_label():
    (groups,) = collect([Path("runs")])[0].values()
    return {group.label: len(group.curves) for group in groups}


def test_versions_of_the_users_code_are_kept_apart():
    made_up_runs("first", [1, 2], code={"plant": "a" * 64, "tools": "c" * 64})
    made_up_runs("second", [3], code={"plant": "b" * 64, "tools": "c" * 64})
    made_up_runs("unknown", [4, 5, 6])
    assert seeds_by_label() == {
        f"{TD3} code=plant@aaaaaaaa": 2,
        f"{TD3} code=plant@bbbbbbbb": 1,
        f"{TD3} code=unknown": 3,
    }


def test_other_modules_are_no_other_version():
    made_up_runs("a", [1, 2], "algo=ddpg", code={"plant": "a" * 64, "agent": "b" * 64})
    made_up_runs("b", [1, 2], code={"plant": "a" * 64})
    shutil.rmtree("runs/b-0")
    made_up_runs("old", [3])
    assert seeds_by_label() == {DDPG: 2, TD3: 2}
    assert "1 of the runs did not record the version" in verdicts()[0]

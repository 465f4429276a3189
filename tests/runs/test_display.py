"""What a run shows of itself: its first lines, its curves, and the time left."""

import re
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml
from helpers import FEW_UPDATES, ROOT, Recorder, curves, settings, train
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

from rltrain.config.algorithms import FOR_MUJOCO
from rltrain.runs import evaluations, header
from rltrain.runs.folder import RunFolder
from rltrain.runs.status import RunTerminal, progress_line
from rltrain.training import build

HARDWARE = {"device": "cpu", "precision": "fp32", "backend": "native", "folder": "run"}


def hparams_tab(folder):
    (file,) = Path(folder).glob("events.*")
    values = (v for event in LegacyEventFileLoader(str(file)).Load() for v in event.summary.value)
    data = next(v.metadata.plugin_data.content for v in values if v.tag.startswith("_hparams_"))
    return set(HParamsPluginData.FromString(data).session_start_info.hparams)


def test_tensorboard_has_what_falls_the_evaluations_info_and_the_keys_that_apply():
    falling = ("hparams.lr_schedule=linear", "noise.final_sigma=0", "noise.decay_steps=80")
    train("run", *FEW_UPDATES, *falling, "hparams.critic_lr=0.01", "log.every=40")
    logged = {tag: [value for _, value in points] for tag, points in curves("run").items()}
    assert logged["noise/sigma"] == pytest.approx([0.1, 0.05, 0])
    assert logged["hparams/critic_lr"] == pytest.approx([0.01, 0.01 * 41 / 80, 0.01 / 80])
    assert logged["hparams/actor_lr"][0] == pytest.approx(3e-4)
    assert logged["eval/info/miss"] == pytest.approx(
        [-total / 10 for total in logged["eval/return"]]
    )
    keys = hparams_tab("run")
    assert "hparams.gamma" in keys and not keys & {"data.share", "env.plant", "env.frames"}


@pytest.mark.parametrize(
    ("arguments", "shown", "hidden"),
    [
        ("algo=ddpg", "hparams.tau", "data env.plant algo.target_noise_clip hparams.min_q"),
        ("algo=td3_bc data.path=log.csv", "data.reward", "replay hparams.warmup_steps"),
    ],
)
def test_cfg_job_shows_the_keys_that_apply_and_is_a_whole_config(cli, arguments, shown, hidden):
    text = cli("--cfg", "job", *arguments.split()).out
    config = yaml.safe_load(text)
    keys = {
        *config,
        *(f"{s}.{k}" for s in config if isinstance(config[s], dict) for k in config[s]),
    }
    assert shown in keys and not keys & set(hidden.split())
    Path("m.yaml").write_text(text)
    assert yaml.safe_load(cli("-cn", "m.yaml", "--cfg", "job").out) == config | {"auto": []}


@pytest.mark.parametrize("algo", ["ddpg", "td7", "xqc"])
def test_the_header_fits_100_columns(algo):
    lines = list(header.lines(settings(f"algo={algo}"), HARDWARE, FOR_MUJOCO))
    assert max(map(len, lines)) <= 100
    assert "gamma=" in "".join(lines) and "frames=" not in "".join(lines)


def test_every_word_of_a_first_run_is_in_the_manual(cli):
    out = cli("steps=1010", "hparams.warmup_steps=1005", "eval.episodes=1", "backend=torch").out
    out += progress_line(
        {"steps": 1, "target_steps": 2, "steps_per_second": None, "seconds_left": 1}
        | {"eval_return": None, "train_return": 1}
    )
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    words = re.compile(r"\b[a-z_]{2,}\b")
    assert "Inside the learner" in out
    assert set(words.findall(out.lower())) - set(words.findall(manual.lower())) == set()


def test_a_mujoco_task_says_once_how_long_it_takes_and_what_is_quicker(capsys):
    summary = HARDWARE | {"eval_seconds": [], "target_steps": 10**6, "seconds_left": 5400}
    summary |= {"steps_per_second": None, "eval_return": None, "train_return": None}
    terminal = RunTerminal(FOR_MUJOCO)
    terminal.start(settings("steps=1e6"), summary)
    for steps in (1, 1500, 3000):
        terminal.progress(summary | {"steps": steps})
    assert capsys.readouterr().out.count("about 90 minutes here. preset=auto is quicker") == 1


@pytest.mark.parametrize(("interim", "episodes"), [("null", 3 * 8), ("25", 3 + 3 + 8)])
def test_the_time_left_counts_evaluations(interim, episodes):
    chosen = settings("eval.episodes=8", f"eval.interim_steps={interim}")
    with ExitStack() as stack:
        run = build.make_run(chosen, RunFolder(Path("run")), Recorder(), stack, build.Slot())
    run.clock.timed_steps = 4
    run.clock.timed_seconds = 1.0
    run.evaluator.speed = 2.0
    assert run.figures()["seconds_left"] == 120 / 4 + episodes * 10 / 2


def test_only_the_evaluations_before_the_last_are_shortened():
    def means(folder, *overrides):
        train(folder, *FEW_UPDATES, *overrides)
        return [row.return_mean for row in evaluations.read(Path(folder, "eval.csv"))]

    *_, last = means("all", "eval.episodes=8")
    *interim, _ = means("three", "eval.episodes=3")
    assert means("short", "eval.episodes=8", "eval.interim_steps=25") == [*interim, last]
    reaching = ("eval.episodes=8", "stop_at_return=-99")
    assert means("goal", *reaching, "eval.interim_steps=25") == means("plain", *reaching)

"""YAML as people type it is read as meant, or refused by name; and the limits hold."""

from pathlib import Path

import pytest
from helpers import tiny

from rltrain.config.compose import Composer
from rltrain.sweep import plan

MAIN = "defaults: [train, _self_]\n"
ALIASES = "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}*a{i}]\n" for i in range(12))
REFERENCES = "".join(f"    a{i + 1}: '{f'${{.a{i}}}' * 10}'\n" for i in range(12))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("m.yaml", MAIN + "hparams.gamma: 0.5\n"),
        ("m.yaml", MAIN + "hparams: {tau: 0.1}\nhparams.gamma: 0.5\n"),
        ("train.yaml", MAIN + "hparams: {gamma: 0.5}\n"),
        ("m.yml", MAIN + "hparams: {gamma: 0.5}\n"),
        ("m.yaml", MAIN + "hparams: {tau: 0.5, gamma: '${.tau}'}\nhydra: {job: {chdir: false}}\n"),
    ],
)
def test_a_main_file_is_read_as_meant(cli, name, text):
    Path(name).write_text(text)
    arguments = ("--config-name", name, "env=Hopper-v5", "--cfg", "job", "--resolve")
    assert cli(*arguments, "-p", "hparams.gamma").out == "0.5\n"


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("hparams: {gamma: 0.9}\nhparams.gamma: 0.5\n", "gamma twice"),
        ("seed: 010\n", "line 2: 010 is an octal"),
        ("env.kwargs.time: 1:30\n", "base 60"),
        ("env.kwargs.J: 0,5\n", "0,5 is text"),
        ("env.kwargs.J: \u22121.5\n", "not a minus sign"),
        ("env.kwargs.J: 2# inertia\n", "space before"),
        ("algo: ddpg\n", "override algo: ddpg"),
        ("a: " + "[" * 5000 + "]" * 5000, "20 levels"),
        ("a: &a [*a]\n", "the value that contains it"),
        ("a0: &a0 x\n" + ALIASES, "20,000 values"),
        ("env:\n  kwargs:\n    a0: x\n" + REFERENCES, "references come to"),
        ("#" * 1_000_000, "larger than"),
        ("step: 9\n", "Did you mean steps?"),
        ("hydra: {job: {env_set: {A: b}}}\n", "hydra.job.env_set"),
        ("hydra: {callbacks: {mine: {_target_: a.B}}}\n", "hydra.callbacks"),
    ],
    ids=lambda value: value[:25],
)
def test_what_is_ambiguous_ignored_or_too_large_is_refused(cli, text, says):
    Path("m.yaml").write_text(MAIN + text)
    result = cli("--config-name", "m.yaml")
    assert result.code == 2 and says in result.err and len(result.err) < 400


def test_files_that_include_each_other_are_refused(cli):
    Path("a.yaml").write_text("defaults: [b, _self_]")
    Path("b.yaml").write_text("defaults: [a, _self_]")
    assert "circle" in cli("--config-name", "a.yaml").err


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ("-m seed=range(1000000000)", "limit is 10,000"),
        ("-m seed=range(200) steps=range(1,200)", "39,800 settings"),
        ("-m seed=range(0,5,0)", "never ends"),
        ("env.num_envs=100000", "to 4,096"),
        ("eval.episodes=1e9", "to 100,000"),
        ("env.kwargs.a=" + "[" * 99 + "]" * 99, "20 levels"),
        ("+experiment=mine", "--config-dir"),
        ("rate=3", "Unknown key rate"),
    ],
)
def test_the_command_line_has_limits(cli, arguments, says):
    result = cli(*arguments.split())
    assert result.code == 2 and says in result.err


def test_a_large_sweep_is_composed_once_for_each_choice_of_groups(monkeypatch):
    composer = Composer()
    compose = Composer.compose
    calls = []
    monkeypatch.setattr(Composer, "compose", lambda *a, **k: calls.append(1) or compose(*a, **k))
    swept = ("algo=td3,ddpg", "seed=range(20)", "hparams.actor_lr=0.1,0.2", "preset=auto")
    runs = plan.grid(composer, composer.prepare(tiny(*swept, "hparams.critic_lr=${.actor_lr}")))
    chosen = {(r.settings.algo.name, r.settings.seed, r.settings.hparams.critic_lr) for r in runs}
    assert len(chosen) == 80 and len(calls) == 2


def test_an_experiment_group_and_shell_completion_work(cli, monkeypatch):
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/mine.yaml").write_text(
        "# @package _global_\ndefaults:\n  - override /algo: ddpg\nsteps: 7000\n"
    )
    shown = cli("-cd", "conf", "+experiment=mine", "+env.kwargs.g=${steps}", "--cfg", "job").out
    assert "name: ddpg" in shown and "g: 7000" in shown
    assert "complete " in cli("-sc", "install=bash").out
    for line, completion in {"hparams.gam": "hparams.gamma=", "algo=dd": "algo=ddpg"}.items():
        monkeypatch.setenv("COMP_LINE", f"rltrain {line}")
        assert cli("-sc", "query=bash").out.split() == [completion]

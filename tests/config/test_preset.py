from dataclasses import replace
from pathlib import Path

import pytest
from helpers import ROOT, tiny, train

from rltrain.config.checks import validate
from rltrain.config.compose import Composer
from rltrain.config.interpolation import resolve
from rltrain.runs.folder import RunFolder
from rltrain.support.errors import BadInput
from rltrain.sweep import plan

OWN_CLOCK = "env=toy_envs:OwnClock"


def auto(*overrides):
    return validate(resolve(Composer().compose(["preset=auto", *overrides])))


@pytest.mark.parametrize(
    ("overrides", "gamma"),
    [
        ("env=Pendulum-v1", 0.975),
        ("env=Pendulum-v1 env.max_episode_steps=20", 0.95),
        ("env=Pendulum-v1 env.max_episode_steps=5000", 0.99),
        (f"{OWN_CLOCK} env.kwargs.length=250", 0.98),
        (f"{OWN_CLOCK} env.kwargs.length=250 env.kwargs.how=terminated", 0.98),
        (f"{OWN_CLOCK} env.kwargs.length=20 env.kwargs.how=fails", 0.99),
        ("env=toy_envs:Aim", 0.99),
    ],
)
def test_gamma_follows_the_episodes_length(overrides, gamma):
    train("run", "hparams.gamma=auto", "eval.episodes=0", *overrides.split(), stop_at=1)
    assert RunFolder(Path("run")).read_config()["hparams"]["gamma"] == gamma


@pytest.mark.parametrize("file", ["Pendulum-v1", "Reacher-v5"])
def test_it_beats_an_environments_file_and_never_goes_by_its_name(file):
    assert (ROOT / f"configs/env/{file}.yaml").exists()
    by_file, plain = (
        auto(f"env={name}", "steps=2e4", "hparams.gamma=0.9")
        for name in (file, f"gymnasium:{file}")
    )
    assert replace(by_file, env=None, eval=None) == replace(plain, env=None, eval=None)


def test_the_command_line_beats_it():
    chosen = auto("network=paper", "hparams.gamma=0.5", "noise=ou")
    assert (chosen.network.hidden, chosen.hparams.gamma, chosen.noise.name) == (
        [400, 300],
        0.5,
        "ou",
    )


@pytest.mark.parametrize(
    "mix", ["algo=ddpg", "algo=td7 algo.embedding=8", "env=toy_envs:toy/Reach-v0 replay=her"]
)
def test_it_goes_with_the_other_groups_and_the_run_stores_numbers(mix, cli):
    result = cli(*tiny("preset=auto", "out=run", *mix.split()))
    stored = RunFolder(Path("run")).read_config()
    assert result.code == 0 and "gamma=0.95" in result.out and stored["hparams"]["gamma"] == 0.95
    assert (
        "preset" not in stored
        and "finished already" in cli(*tiny("preset=auto", "out=run", *mix.split())).out
    )


@pytest.mark.parametrize(
    ("words", "steps", "hidden", "says"),
    [
        ("env=toy_envs:Aim", 100_000, [96, 96, 96], "auto, the default"),
        ("env=toy_envs:Aim steps=3000", 3_000, [96, 96, 96], "auto, the default"),
        ("env=toy_envs:Aim preset=paper", 1_000_000, [256, 256], "paper"),
        ("env=toy_envs:Aim network=small", 100_000, [64, 64], "auto, the default"),
        ("env=Hopper-v5", 1_000_000, [256, 256], "paper, the default for MuJoCo"),
        ("env=Hopper-v5 preset=auto", 100_000, [96, 96, 96], "auto"),
        ("env=Reacher-v5", 60_000, [64, 64], "none, since env/Reacher-v5.yaml"),
    ],
)
def test_the_default_depends_on_the_environment_and_is_named(words, steps, hidden, says):
    composer = Composer()
    config = composer.compose(words.split())
    chosen = validate(resolve(config))
    assert (chosen.steps, chosen.network.hidden) == (steps, hidden)
    assert composer.describe_preset(config).startswith(says)


@pytest.mark.parametrize(("algo", "critics", "delay"), [("td3", 2, 2), ("ddpg", 1, 1)])
def test_a_named_algorithm_stays_that_algorithm(algo, critics, delay):
    chosen = auto(f"algo={algo}").algo
    assert (chosen.critics, chosen.policy_delay) == (critics, delay)
    assert bool(chosen.target_noise) == (algo == "td3")


@pytest.mark.parametrize(
    ("words", "size"),
    [
        ("env=Pendulum-v1 steps=3000", 20_000),
        ("env=Pendulum-v1 steps=3e5", 100_000),
        ("env=Pendulum-v1 hparams.gamma=1", 50_000),
        ("env=Pendulum-v1 hparams.gamma=0.5", 10_000),
        (f"{OWN_CLOCK} env.kwargs.length=250 hparams.gamma=auto", 25_000),
    ],
)
def test_replay_keeps_a_third_of_the_run_and_at_least_100_episodes(words, size):
    train("run", "preset=auto", "eval.episodes=0", *words.split(), stop_at=1)
    assert RunFolder(Path("run")).read_config()["hparams"]["buffer_size"] == size


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("algo=td3", (2, 64, 2, "after_termination", True)),
        ("algo=ddpg", (2, 64, 2, "always", True)),
        ("algo=xqc", (2, 64, 2, "after_termination", False)),
        ("algo=td7", (1, 128, 0, "always", False)),
        ("env.num_envs=16", (1, 128, 2, "after_termination", True)),
        ("data.path=log.csv", (2, 64, 2, "always", True)),
        ("network.actor._target_=toy_networks.Actor", (2, 64, 2, "after_termination", False)),
    ],
)
def test_each_agent_gets_the_parts_that_apply_to_it(words, expected):
    h = auto(*words.split()).hparams
    assert (h.updates_per_step, h.batch_size, h.recency, h.min_q, h.tanh_penalty > 0) == expected


@pytest.mark.parametrize(
    "words",
    [
        "hparams.recency=1 replay=lap",
        "hparams.tanh_penalty=1 algo=sac",
        "hparams.tanh_penalty=1 network.actor._target_=toy_networks.Actor",
        "hparams.min_q=after_termination algo=ddpg",
    ],
)
def test_a_part_that_cannot_apply_is_refused(words):
    with pytest.raises(BadInput, match=words.partition("=")[0]):
        auto(*words.split())


@pytest.mark.parametrize(("task", "camera"), [("cheetah-run", 0), ("quadruped-walk", 2)])
def test_dm_control_is_seen_through_the_authors_camera(task, camera):
    words = ["algo=drqv2", f"env=dm_control/{task}-v0", "env.pixels=84"]
    view = validate(resolve(Composer().compose(words))).env.kwargs["render_kwargs"]
    assert view == {"camera_id": camera, "height": 84, "width": 84}


def test_a_sweep_that_is_given_more_steps_keeps_the_numbers_that_it_began_with(cli):
    short = ("preset=auto", "hparams.warmup_steps=auto", "seed=range(1)")
    assert cli(*tiny(*short[:2], "out=sweep/seed-0")).code == 0
    composer = Composer()
    longer = plan.grid(composer, composer.prepare(tiny(*short, "steps=400")))
    (placed,) = plan.place(longer, Path("sweep"))
    assert (longer[0].settings.hparams.warmup_steps, placed.settings.hparams.warmup_steps) == (
        20,
        6,
    )


@pytest.mark.parametrize("choice", ["algo=drqv2", "preset=pixels_small"])
def test_an_environments_file_does_not_tune_learning_from_pictures(choice):
    by_file, plain = (
        validate(
            resolve(Composer().compose([choice, f"env={name}", "steps=2e4", "hparams.gamma=0.9"]))
        )
        for name in ("Pendulum-v1", "gymnasium:Pendulum-v1")
    )
    assert replace(by_file, env=None, eval=None) == replace(plain, env=None, eval=None)

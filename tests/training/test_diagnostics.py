"""Known faults get one warning or a refusal, and a healthy run gets neither."""

from pathlib import Path

import pytest
from helpers import BRIEF, LEARN, PIXELS, tiny, toy, train

from rltrain.support.errors import BadInput
from rltrain.training import diagnostics


@pytest.mark.parametrize(
    ("overrides", "texts"),
    [
        ((toy("Kelvin"),), ["observation[0] reaches", "critic is diverging"]),
        ((toy("Reach"),), ["replay=her"]),
        (("hparams.actor_lr=5", "steps=400", "log.every=100"), ["stuck at their bounds"]),
    ],
)
def test_each_warning_is_given_once(overrides, texts, monkeypatch):
    monkeypatch.setattr(diagnostics, "STUCK_STEPS", 100)
    warnings = train("run", *overrides)["warnings"]
    for text in texts:
        assert sum(text in warning for warning in warnings) == 1, text


@pytest.mark.parametrize(
    "overrides", [(), (toy("Kelvin"), "network.normalize_obs=true"), (toy("Salary"),)]
)
def test_a_healthy_run_gets_none(overrides):
    assert train("run", *LEARN, *overrides)["warnings"] == []


def test_a_run_that_would_learn_nothing_is_refused_and_its_policy_is_not_exported(cli):
    assert "would be warm-up" in cli(*tiny("steps=40")).err
    idle = cli(*tiny("hparams.update_every=500", "out=idle"))
    assert idle.code == 1 and "made no updates" in idle.err
    train("early", stop_at=30)
    assert "untrained" in cli("export", "early", "to=p.c").err and not Path("p.c").exists()


def test_a_warm_start_without_updates_is_not_called_untrained(cli):
    train("early", stop_at=30)
    assert "early has made no updates" in cli(*tiny("init_from=early")).err
    train("trained", *BRIEF)
    idle = cli(*tiny("init_from=trained", "hparams.update_every=500", *BRIEF))
    assert idle.code == 1 and "its policy is still that of trained" in idle.err


@pytest.mark.parametrize(
    "overrides", ["env.kwargs.shows=nothing", "env.kwargs.shows=nothing env.num_envs=3 steps=150"]
)
def test_a_time_limit_that_is_reported_as_a_termination_is_refused(overrides):
    shift = ("env=faulty_envs:Shift", "graphs=false", *overrides.split())
    with pytest.raises(BadInput, match=r"env\.max_episode_steps=9\."):
        train("refused", *shift)
    assert train("mended", *shift, "env.max_episode_steps=9")["warnings"] == []


@pytest.mark.parametrize("shows", ["time", "dial", "fall"])
def test_terminations_at_one_step_are_right_if_they_can_be_seen_coming(shows):
    result = train("run", "env=faulty_envs:Shift", f"env.kwargs.shows={shows}", "graphs=false")
    assert (result["status"], result["warnings"]) == ("finished", [])


@pytest.mark.parametrize(("declared", "actual"), [(255, 1), (1, 255)])
def test_a_picture_outside_its_declared_range_is_refused(declared, actual, cli):
    camera = ("env=faulty_envs:Grey", f"env.kwargs={{declared:{declared},actual:{actual}}}")
    result = cli(*tiny(*PIXELS, *camera, "env.max_episode_steps=9"))
    assert result.code == 2 and f"declares 0 to {declared}" in result.err


@pytest.mark.parametrize(
    ("words", "says"),
    [
        ("algo=sac algo.target_entropy=1", "have an entropy of 0.69 at most"),
        ("lr=1e-3", "hparams.actor_lr"),
        ("learning_rate=1e-3", "hparams.actor_lr"),
        ("total_timesteps=1e4", "steps"),
        ("env.kwargs.scale=1e66", "too large for a float32"),
        ("hparams.n_step=1e9 data.path=log.csv", "1,000 at most"),
        (
            f"{' '.join(PIXELS)} {toy('Dot')} "
            "env.wrappers=[{_target_:gymnasium.wrappers.FrameStackObservation,stack_size:2}]",
            "a stack of colour images",
        ),
    ],
)
def test_a_mistake_is_told_by_its_true_cause(words, says, cli):
    result = cli(*tiny(*words.split()))
    assert result.code and says in result.err

import pytest
from helpers import LEARN, toy, train

from rltrain.training import diagnostics


@pytest.mark.parametrize(
    ("overrides", "text"),
    [
        ((toy("Kelvin"),), "observation[0] reaches"),
        ((toy("Kelvin"),), "critic is diverging"),
        ((toy("Reach"),), "replay=her"),
        (("hparams.update_every=500",), "no updates"),
        (("steps=40",), "random warm-up"),
        (("env.wrappers=[gymnasium.wrappers.NormalizeObservation]",), "NormalizeObservation"),
        (("hparams.actor_lr=5", "steps=400", "log.every=100"), "stuck at their bounds"),
    ],
)
def test_each_warning_is_given_once(overrides, text, monkeypatch):
    monkeypatch.setattr(diagnostics, "STUCK_STEPS", 100)
    assert sum(text in warning for warning in train("run", *overrides)["warnings"]) == 1


@pytest.mark.parametrize(
    "overrides", [(), (toy("Kelvin"), "network.normalize_obs=true"), (toy("Salary"),)]
)
def test_a_healthy_run_gets_none(overrides):
    assert train("run", *LEARN, *overrides)["warnings"] == []

"""algo._target_: the user's subclass of an agent."""

import shutil
import sys

import own_agents
import pytest
import torch
from helpers import ROOT, curves, filled_learner, outcome, settings, tiny, train

import rltrain
from rltrain.agents.traceable import why_unsteady
from rltrain.support.errors import BadInput


def own(name):
    return f"algo._target_=own_agents.{name}"


@pytest.mark.parametrize(
    "mix",
    [
        own("Scaled"),
        own("Noisy"),
        own("Penalised"),
        f"algo=sac {own('Calm')}",
        f"algo=td7 algo.embedding=8 {own('Halved')}",
    ],
)
def test_a_variant_is_compiled_and_follows_its_eager_self(mix):
    native, eager = (filled_learner(*mix.split(), f"graphs={on}") for on in (True, False))
    for learner in [native, eager] * 5:
        learner.update()
    assert native.backend == "native" and native.meter.counts == eager.meter.counts
    torch.testing.assert_close(native.meter.sums, eager.meter.sums, rtol=1e-3, atol=2e-5)
    torch.testing.assert_close(
        native.agent.state_dict(), eager.agent.state_dict(), rtol=1e-3, atol=2e-5
    )


def test_it_has_keys_and_metrics_and_its_policy_needs_none_of_its_code(cli, monkeypatch):
    train("runs/whole", own("Scaled"), "algo.weight=3")
    train("broken", own("Scaled"), "algo.weight=3", stop_at=66)
    assert cli("resume", "broken").code == 0 and outcome("broken") == outcome("runs/whole")
    assert {value for _, value in curves("broken")["own/weight"]} == {3}
    assert cli("resume", "broken", "steps=150", "algo.weight=4").code == 0
    assert curves("broken")["own/weight"][-1] == (150, 4)
    train("runs/plain")
    monkeypatch.setitem(sys.modules, "own_agents", None)
    assert "Scaled" in cli("report", "runs").out
    assert rltrain.load_policy("broken")([0.1]).shape == (1,)
    assert cli("export", "broken", "to=own.c").code == cli("eval", "broken", "episodes=1").code == 0


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("Counting", "assigns to calls"),
        ("Learning", "self.adam"),
        ("Drawing", "np.random.normal"),
        ("Branching", "on the host"),
    ],
)
def test_python_that_a_recording_would_freeze_runs_eagerly_and_resumes_exactly(name, reason):
    (warning,) = train("whole", own(name), "backend=auto")["warnings"]
    assert "eagerly" in warning and reason in warning
    for stop_at in (66, None):
        warnings = train("eager", own(name), "graphs=false", stop_at=stop_at)["warnings"]
        assert not [text for text in warnings if "eagerly" in text]
    assert outcome("eager") == outcome("whole")


@pytest.mark.parametrize("habit", own_agents.FROZEN)
def test_no_way_of_keeping_state_or_drawing_is_frozen(habit, monkeypatch):
    monkeypatch.setattr(own_agents.Factored, "factor", own_agents.FROZEN[habit])
    with pytest.raises(AssertionError, match="Training eagerly"):  # a warning fails this learner
        filled_learner(own("Factored")).update()


def test_weights_that_nothing_trains_are_refused(cli):
    assert "No optimiser trains your agent's gain" in cli(*tiny(own("Idle"))).err


@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("Mistyped", "Did you mean actor_loss"),
        ("Acting", "Nothing calls own_agents.Acting.act"),
        ("Forwarding", "Nothing calls own_agents.Forwarding.forward"),
        ("Averaging", "critic_outputs is above 1"),
        ("Discounting", "Set hparams.gamma"),
        ("Keyed", "Nothing reads the key beta"),
    ],
)
def test_what_would_have_no_effect_is_refused_beside_a_real_hook(name, says):
    with pytest.raises(BadInput, match=says):
        train("run", own(name))


def recurrent(role, keeps):
    return f"network.{role}={{_target_:toy_networks.Recurrent,keeps:{keeps}}}"


@pytest.mark.parametrize(
    ("role", "keeps"),
    [("actor", "always"), ("actor", "acting"), ("actor", "rows"), ("critic", "always")],
)
def test_a_network_with_a_memory_is_refused(role, keeps):
    with pytest.raises(BadInput, match=rf"network\.{role} .* env\.history"):
        train("run", recurrent(role, keeps))


@pytest.mark.parametrize("sound", [own("Helped"), recurrent("actor", "nothing")])
def test_helpers_that_are_called_and_attributes_without_effect_are_accepted(sound):
    assert train("run", sound, "graphs=false", "steps=42")["status"] == "finished"


def test_faults_in_its_keys_and_its_class_are_named(cli):
    for words, message in {
        f"{own('Scaled')} algo.wieght=2": "Did you mean weight",
        f"{own('Scaled')} algo.weight=high": 'algo.weight is "high", but must be a finite number',
        own("Calm"): "Use algo=sac",
        own("huber"): "must be a subclass of TD3, TD7 or SAC",
        f"{own('Column')} algo.critics=1": "td_target returned shape [16, 1]. Return shape [16]",
        own("Misspelt"): "Did you mean actor_loss",
        own("Clashing"): "has a key actor",
        "algo.weight=2": "Unknown key algo.weight",
        "algo=sac algo.target_noise=0.1": "belongs to algo=td3",
        "algo=sac noise.sigma=0.2": "adds no noise",
        "algo=sac noise=pink": "algo=sac overrules it",
        "algo=drqv2 preset=auto": "algo=drqv2 overrules it",
        "algo=drqv2 network=small": "algo=drqv2 overrules it",
    }.items():
        result = cli(*tiny(*words.split()))
        assert result.code == 2 and message in result.err, words


def test_the_example_is_recorded_and_is_td3_at_beta_1(monkeypatch, tmp_path):
    shutil.copy(ROOT / "examples/weighted_td3.py", tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    variant = filled_learner("algo._target_=weighted_td3.WD3", "algo.beta=1", "algo.target_noise=0")
    plain = filled_learner("algo.target_noise=0")
    batch, _ = plain.replay.sample()
    assert why_unsteady(variant.agent, variant.agent.built_in_attributes) is None
    assert torch.equal(variant.agent.td_target(batch), plain.agent.td_target(batch))
    assert settings("algo=sac", "preset=auto").noise is None

"""What holds for C and ONNX alike."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, train

import rltrain
from rltrain.export.deployment import Deployment
from rltrain.policy.normalizer import IGNORED_STD
from rltrain.runs import tensor_file
from rltrain.runs.migrations import MIGRATIONS

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
TIMED = ("env=plants_to_export:Timed", "env.max_episode_steps=10", "network.normalize_obs=true")
CLOCK = "gymnasium.wrappers.TimeAwareObservation"


@pytest.fixture(autouse=True)
def _plants(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tests/export")


def metadata(file):
    entries = onnx.load(file).metadata_props
    return {entry.key: json.loads(entry.value) for entry in entries if entry.key != "checksum"}


def edit_policy(edit):
    state = tensor_file.load(Path("run/policy.safetensors"), "policy")
    edit(state)
    tensor_file.save(Path("run/policy.safetensors"), "policy", state)


def test_a_wrapper_that_matters_is_named_and_must_be_accepted(cli):
    train("run", f"env.wrappers=[{CLOCK}]", "steps=45")
    for to in ("out/p.c", "out/p.onnx"):
        refused = cli("export", "run", f"to={to}")
        assert refused.code == 2 and CLOCK in refused.err and "wrappers_applied=true" in refused.err
    assert not Path("out").exists()
    with pytest.raises(rltrain.BadInput, match=CLOCK):
        rltrain.load_policy("run")
    for to in ("p.c", "p.onnx"):
        assert CLOCK in cli("export", "run", f"to={to}", "wrappers_applied=true").out
    assert CLOCK in Path("p.h").read_text() and metadata("p.onnx")["wrappers"] == [CLOCK]


def test_a_wrapper_of_rewards_does_not_matter_unless_the_policy_is_too_old_to_say(cli):
    train("run", "env.wrappers=[{_target_:toy_envs.Louder,by:2}]", "steps=45")
    assert cli("export", "run", "to=p.c").code == 0 and "Louder" not in Path("p.h").read_text()
    edit_policy(lambda state: state.update(MIGRATIONS["policy", 2](state, Path("run/policy"))))
    assert "toy_envs.Louder" in cli("export", "run", "to=p.c").err
    with pytest.raises(rltrain.BadInput, match="Louder"):
        rltrain.load_policy("run/policy.safetensors")


def test_an_old_policy_takes_its_action_repeat_from_its_run():
    run = ROOT / "tests/stored/format-2/drqv2"
    assert rltrain.load_policy(run).action_repeat == 2
    assert rltrain.load_policy(shutil.copy(run / "policy.safetensors", ".")).action_repeat is None


def test_timing_and_constant_entries_are_stated_everywhere(cli):
    train("run", *TIMED, "env.action_repeat=3")
    printed = [cli("export", "run", f"to={to}").out for to in ("p.c", "p.onnx")]
    for text in (*printed, Path("p.h").read_text()):
        assert "dt = 0.06:" in text and "action_repeat = 3:" in text
        assert "observation[1] = 60.1" in text and "observation[0] =" not in text
    facts = metadata("p.onnx")
    assert (facts["dt"], facts["action_repeat"]) == (pytest.approx(0.06), 3)
    assert facts["constant_entries"] == {"observation[1]": pytest.approx(60.1)}


@pytest.mark.parametrize("history", [0, 2])
def test_an_ignored_entry_has_no_effect_in_onnx_and_keeps_its_value_in_the_check(cli, history):
    train("run", *TIMED, f"env.history={history}")
    edit_policy(lambda state: state["weights"]["normalizer.std"][1].fill_(IGNORED_STD))
    policy = rltrain.load_policy("run")
    assert (Deployment(policy).made_up_observations(2)[..., 1] == np.float32(60.1)).all()
    assert cli("export", "run").code == 0
    session = onnxruntime.InferenceSession("run/policy.onnx")
    given = {"observation": np.float32([[0.3, 60.1], [0.3, 90], [np.nan, 60.1], [0.3, np.inf]])}
    if history:
        given["state"] = np.zeros((4, session.get_inputs()[1].shape[1]), np.float32)
    actions = session.run(["action"], given)[0].ravel()
    rejected = 0 if history else np.nan
    expected = [*policy([0.3, 60.1]).repeat(2), rejected, rejected]
    np.testing.assert_allclose(actions, expected, atol=1e-6)


def test_onnx_holds_the_last_action_on_a_bad_reading_and_recovers(cli):
    train("run", "env.history=2", "network.normalize_obs=true")
    cli("export", "run")
    session, policy = onnxruntime.InferenceSession("run/policy.onnx"), rltrain.load_policy("run")
    state, actions = np.zeros((2, 7), np.float32), []
    dirty, clean = [np.nan, 0.3, np.inf, np.nan, -0.2, 0.1], [0.3, -0.2, 0.1, 0.4, 0.5, 0.0]
    for pair in zip(dirty, clean, strict=True):
        given = {"observation": np.float32(pair)[:, None], "state": state}
        action, state = session.run(None, given)
        actions.append(action.ravel())
    a, b, c, *later = (policy([x]).item() for x in clean)
    expected = [[0, a, a, a, b, c], [a, b, c, *later]]
    np.testing.assert_allclose(np.transpose(actions), expected, atol=1e-5)


def test_only_rltrains_own_c_is_replaced(cli):
    train("run", "steps=45")
    for name in ("p.c", "p.h"):
        for _ in range(2):
            assert cli("export", "run", "to=p.c").code == 0
        original = Path(name).read_text()
        for text, fault in ((original + "int mine;", "changed"), ("mine", "did not write")):
            Path(name).write_text(text)
            refused = cli("export", "run", "to=p.c")
            assert refused.code == 2 and fault in refused.err and Path(name).read_text() == text
        Path(name).write_text("/* Written by rltrain export. As it began before checksums. */")
    assert cli("export", "run", "to=p.c").code == 0


def test_only_rltrains_own_onnx_is_replaced(cli):
    train("run", "steps=45")
    Path("mine.onnx").write_text("mine")
    assert "did not write" in cli("export", "run", "to=mine.onnx").err
    assert cli("export", "run", "to=p.onnx").code == cli("export", "run", "to=p.onnx").code == 0
    model = onnx.load("p.onnx")
    model.doc_string = "edited"
    onnx.save(model, "p.onnx")
    assert "has been changed" in cli("export", "run", "to=p.onnx").err
    assert onnx.load("p.onnx") == model and Path("mine.onnx").read_text() == "mine"
    # As it was written before checksums.
    onnx.helper.set_model_props(
        model, {"observations": json.dumps(metadata("p.onnx")["observations"])}
    )
    onnx.save(model, "p.onnx")
    assert cli("export", "run", "to=p.onnx").code == 0

"""Checks what holds for C and ONNX alike. An ONNX export takes seconds, so tests share two."""

import io
import json
import shutil
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from helpers import ROOT, train

import rltrain
from rltrain.cli.main import main
from rltrain.export.deployment import Deployment
from rltrain.policy.normalizer import IGNORED_STD
from rltrain.runs import tensor_file
from rltrain.runs.migrations import MIGRATIONS

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
TIMED = ("env=plants_to_export:Timed", "env.max_episode_steps=10", "network.normalize_obs=true")
CLOCK = "gymnasium.wrappers.TimeAwareObservation"


class Exported(NamedTuple):
    run: Path
    file: Path
    printed: str

    def policy(self):
        return rltrain.load_policy(self.run, wrappers_applied=True)


def exported(folder, *overrides):
    """Trains a policy that ignores the observation's second entry, and exports it as ONNX."""
    run = folder / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.syspath_prepend(ROOT / "tests/export")
        train("run", *TIMED, *overrides)
        edit_policy(lambda state: state["weights"]["normalizer.std"][1].fill_(IGNORED_STD))
        with redirect_stdout(io.StringIO()) as printed:
            assert main(["export", "run", "wrappers_applied=true"]) == 0
    return Exported(run, run / "policy.onnx", printed.getvalue())


@pytest.fixture(scope="module")
def stateless(tmp_path_factory):
    """Its environment repeats actions, and a wrapper adds a third entry to the observation."""
    folder = tmp_path_factory.mktemp("stateless")
    return exported(folder, "env.action_repeat=3", f"env.wrappers=[{CLOCK}]")


@pytest.fixture(scope="module")
def with_history(tmp_path_factory):
    return exported(tmp_path_factory.mktemp("history"), "env.history=2")


def metadata(file):
    entries = onnx.load(file).metadata_props
    return {entry.key: json.loads(entry.value) for entry in entries if entry.key != "checksum"}


def edit_policy(edit):
    state = tensor_file.load(Path("run/policy.safetensors"), "policy")
    edit(state)
    tensor_file.save(Path("run/policy.safetensors"), "policy", state)


def test_a_wrapper_that_matters_is_named_and_must_be_accepted(cli, stateless):
    for to in ("out/p.c", "out/p.onnx"):
        refused = cli("export", stateless.run, f"to={to}")
        assert refused.code == 2 and CLOCK in refused.err and "wrappers_applied=true" in refused.err
    assert not Path("out").exists()
    with pytest.raises(rltrain.BadInput, match=CLOCK):
        rltrain.load_policy(stateless.run)
    assert CLOCK in cli("export", stateless.run, "to=p.c", "wrappers_applied=true").out
    assert CLOCK in Path("p.h").read_text()
    assert CLOCK in stateless.printed and metadata(stateless.file)["wrappers"] == [CLOCK]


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


def test_timing_and_constant_entries_are_stated_everywhere(cli, stateless):
    printed = cli("export", stateless.run, "to=p.c", "wrappers_applied=true").out
    for text in (printed, stateless.printed, Path("p.h").read_text()):
        assert "dt = 0.06:" in text and "action_repeat = 3:" in text
        assert "observation[1] = 60.1" in text and "observation[0] =" not in text
    facts = metadata(stateless.file)
    assert (facts["dt"], facts["action_repeat"]) == (pytest.approx(0.06), 3)
    assert facts["constant_entries"] == {"observation[1]": pytest.approx(60.1)}


@pytest.mark.parametrize(("name", "rejected"), [("stateless", np.nan), ("with_history", 0)])
def test_an_ignored_entry_has_no_effect_in_onnx_and_keeps_its_value_in_the_check(
    request, name, rejected
):
    export = request.getfixturevalue(name)
    policy = export.policy()
    assert (Deployment(policy).made_up_observations(2)[..., 1] == np.float32(60.1)).all()
    session = onnxruntime.InferenceSession(export.file)
    rows = np.float32([[0.3, 60.1, 1], [0.3, 90, 1], [np.nan, 60.1, 1], [0.3, np.inf, 1]])
    rows = rows[:, : policy.observations.size]
    given = {"observation": rows}
    if name == "with_history":
        given["state"] = np.zeros((4, session.get_inputs()[1].shape[1]), np.float32)
    actions = session.run(["action"], given)[0].ravel()
    expected = [*policy(rows[0]).repeat(2), rejected, rejected]
    np.testing.assert_allclose(actions, expected, atol=1e-6)


def test_onnx_holds_the_last_action_on_a_bad_reading_and_recovers(with_history):
    session = onnxruntime.InferenceSession(with_history.file)
    dirty = [np.nan, 0.3, np.inf, np.nan, -0.2, 0.1]
    clean = [0.3, -0.2, 0.1, 0.4, 0.5, 0.0]
    state = np.zeros((2, 10), np.float32)  # It holds a flag, the input of 8 and the action.
    actions = []
    for pair in zip(dirty, clean, strict=True):
        observation = np.float32([[x, 60.1] for x in pair])
        action, state = session.run(None, {"observation": observation, "state": state})
        actions.append(action.ravel())
    policy = with_history.policy()
    a, b, c, *later = (policy([x, 60.1]).item() for x in clean)
    expected = [[0, a, a, a, b, c], [a, b, c, *later]]
    np.testing.assert_allclose(np.transpose(actions), expected, atol=1e-5)


def test_only_rltrains_own_c_is_replaced(cli, with_history, monkeypatch):
    monkeypatch.setenv("PATH", "")  # Without a compiler, an export skips its slow check.
    monkeypatch.delenv("CC", raising=False)
    shutil.copytree(with_history.run, "run")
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


def test_only_rltrains_own_onnx_is_replaced(cli, with_history, monkeypatch):
    converted = with_history.file.read_bytes()
    monkeypatch.setattr("rltrain.export.onnx._convert", lambda _: converted)  # It takes seconds.
    run = with_history.run
    Path("mine.onnx").write_text("mine")
    assert "did not write" in cli("export", run, "to=mine.onnx").err
    shutil.copy(with_history.file, "p.onnx")
    assert cli("export", run, "to=p.onnx").code == 0
    model = onnx.load("p.onnx")
    model.doc_string = "edited"
    onnx.save(model, "p.onnx")
    assert "has been changed" in cli("export", run, "to=p.onnx").err
    assert onnx.load("p.onnx") == model and Path("mine.onnx").read_text() == "mine"
    # Earlier versions wrote the observations' layout and no checksum.
    layout = json.dumps(metadata("p.onnx")["observations"])
    onnx.helper.set_model_props(model, {"observations": layout})
    onnx.save(model, "p.onnx")
    assert cli("export", run, "to=p.onnx").code == 0

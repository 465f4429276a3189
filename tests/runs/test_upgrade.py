from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pytest
from helpers import train

from rltrain.config.parse import adjustable, fixed
from rltrain.config.stored import fill_in
from rltrain.runs import tensor_file
from rltrain.runs.migrations import FORMATS, MIGRATIONS


@dataclass
class Plain:
    name: Literal["plain"] = fixed()


@dataclass
class Fancy:
    name: Literal["fancy"] = fixed()
    frills: list[int] = fixed(earlier=[1])


@dataclass
class Added:
    path: str | None = fixed(earlier=None)


@dataclass
class Schema:
    kind: Plain | Fancy
    added: Added
    old: int = fixed()
    new: int = adjustable(earlier=3)


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ({"kind": {"name": "plain"}}, {"kind": {"name": "plain"}, "new": 3}),
        (
            {"kind": {"name": "fancy"}, "new": 0},
            {"kind": {"name": "fancy", "frills": [1]}, "new": 0},
        ),
    ],
)
def test_a_missing_key_gets_what_its_field_says_that_earlier_runs_did(stored, expected):
    fill_in(stored, Schema)
    assert stored == expected | {"added": {"path": None}}


def test_every_earlier_format_has_a_migration():
    assert set(MIGRATIONS) == {(kind, n) for kind, last in FORMATS.items() for n in range(1, last)}


def test_a_policy_gains_no_section_by_being_read():
    train("run", "steps=41")
    assert list(tensor_file.load(Path("run/policy.safetensors"), "policy")["settings"]) == [
        "algo",
        "network",
    ]


@pytest.mark.parametrize(
    ("old", "new"),
    [("format 1", "format 9"), ("seed: 0\ndevice", "flux: 2\nseed: 0\ndevice"), ("td3", "td9")],
)
def test_a_config_from_a_later_version_gets_one_message(old, new, cli):
    train("run", stop_at=2)
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace(old, new))
    for command in ("resume run", "eval run", "export run", "-cn run/config.yaml"):
        result = cli(*command.split())
        assert result.code == 2, command
        assert "config.yaml" in result.err and "Upgrade rltrain" in result.err, command


@pytest.mark.parametrize(("kind", "command"), [("policy", "eval"), ("checkpoint", "resume")])
def test_a_later_versions_key_in_a_policy_or_checkpoint_is_never_ignored(kind, command, cli):
    train("run", stop_at=2)
    file = Path(f"run/{kind}.safetensors")
    state = tensor_file.load(file, kind)
    state["settings"]["network"]["flux"] = 2
    tensor_file.save(file, kind, state)
    result = cli(command, "run")
    assert result.code == 2 and file.name in result.err and "Upgrade rltrain" in result.err

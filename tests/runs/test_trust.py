"""A run's config.yaml may come from anyone."""

from pathlib import Path

import pytest
from helpers import OWN_NETWORKS, train


def edit_config(old, new):
    config = Path("run/config.yaml")
    assert old in config.read_text()
    config.write_text(config.read_text().replace(old, new))


@pytest.mark.parametrize("command", ["eval run", "resume run", "record run to=log.csv"])
def test_a_function_that_a_stored_run_names_is_not_called(command, cli):
    train("run", "env.kwargs.scale=2", stop_at=45)
    edit_config("toy_envs:toy/Aim-v0", "os:mkdir")
    edit_config("scale: 2", "path: planted")
    result = cli(*command.split())
    assert result.code == 2 and "env=os:mkdir" in result.err and not Path("planted").exists()


def test_a_name_passes_once_it_is_on_the_command_line(cli):
    Path("kept.py").write_text("from gymnasium import make")
    train("run", "steps=41", "env=kept:make", "env.kwargs.id=toy/Aim-v0")
    assert "If you trust it" in cli("eval", "run").err
    assert cli("eval", "run", "episodes=1", "env=kept:make").code == 0


def test_export_imports_only_an_actor_that_the_policy_uses(cli):
    Path("planted.py").write_text("open('imported', 'w')")
    train("run", "steps=41")
    edit_config("actor: null", "actor: {_target_: planted.Actor}")
    assert cli("export", "run", "to=p.c").code == 0 and not Path("imported").exists()


def test_export_refuses_an_actor_that_is_no_network(cli):
    train("run", *OWN_NETWORKS, "steps=41")
    edit_config("toy_networks.Actor", "os.mkdir")
    assert "network.actor._target_=os.mkdir" in cli("export", "run").err
    named = cli("export", "run", "to=p.c", "network.actor._target_=toy_networks.Actor")
    assert "ONNX" in named.err

"""rltrain.train and rltrain.evaluate, as a script or a notebook calls them."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import toy_envs
import yaml
from helpers import BRIEF, ROOT, curves, outcome, tiny, train, weights

import rltrain
from rltrain.agents import SAC
from rltrain.runs.folder import RunFolder

SMALL = [o for o in tiny("env.max_episode_steps=10") if not o.startswith("env=")]


def test_a_dict_means_what_the_list_does_and_its_text_stays_text(tmp_path):
    values = {key: yaml.safe_load(value) for key, _, value in (o.partition("=") for o in SMALL)}
    options = {"a": "it's ${x}, 1e3", "b": [np.float32(0.5), None, True, {"c": "no"}], "d": "1e3"}
    nested = {"env": {"kwargs": {"options": options}}, "algo": "ddpg", "out": Path("a b'c")}
    summary = rltrain.train(values | nested, env=toy_envs.Aim)
    train("listed", "algo=ddpg")
    assert outcome(tmp_path / summary["folder"]) == outcome(tmp_path / "listed")
    stored = RunFolder(Path("a b'c")).read_config()["env"]
    assert (stored["id"], stored["kwargs"]["options"]) == ("toy_envs:Aim", options)


def test_an_interrupted_run_of_a_local_class_is_saved_and_says_how_to_go_on(tmp_path, capsys, cli):
    class Local(toy_envs.Aim):
        steps = 0

        def step(self, action):
            Local.steps += 1
            if Local.steps == 47:
                signal.raise_signal(signal.SIGINT)
            return super().step(action)

    with pytest.raises(KeyboardInterrupt):
        rltrain.train([*SMALL, "out=run"], env=Local)
    assert "with the same arguments and the override 'out=run'" in capsys.readouterr().out
    assert "repeat that call" in cli("resume", "run").err
    rltrain.train([*SMALL, "out=run"], env=Local)
    assert "and values that env= takes" in capsys.readouterr().err
    train("whole")
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")

    rows = rltrain.evaluate("run", {"episodes": 3}, env=lambda: Local())
    assert rows == rltrain.evaluate("whole", ["episodes=3"])
    assert [(r["controller"], r["seed"], r["length"]) for r in rows] == [
        ("policy", s, 10) for s in (1000, 1001, 1002)
    ]
    assert cli("eval", "run", "episodes=2", "env=toy_envs:Aim").code == 0


def test_an_id_an_agents_class_and_a_callbacks_class_train_quietly(capsys):
    class Mine(SAC):
        def update_extras(self, batch):
            self.log("own/number", self.update_number)

    class Seeing:
        def on_evaluation(self, run, result):
            seen.append(type(run.agent))

    seen = []
    values = {key: yaml.safe_load(value) for key, _, value in (o.partition("=") for o in SMALL)}
    values |= {"steps": 42, "graphs": False, "callbacks": [Seeing], "out": "${run}"}
    rltrain.train(values, env="Pendulum-v1", agent=Mine, quiet=True)
    assert capsys.readouterr() == ("", "")
    assert issubclass(*seen, Mine) and curves("${run}")["own/number"] == [(42, 1.5)]
    assert isinstance(rltrain.load_agent("${run}", agent=Mine), Mine)
    with pytest.raises(rltrain.BadInput, match="Mine was defined in a script"):
        rltrain.load_agent("${run}")
    with pytest.raises(rltrain.BadInput, match="does not go with algo=ddpg"):
        rltrain.train(["algo=ddpg"], agent=SAC)


@pytest.mark.parametrize(
    "more", [["algo._target_=own_agents.Scaled"], ["env=lab_envs:Windy", "env.critic_only=[gust]"]]
)
def test_load_agent_gives_the_networks_of_the_checkpoint(more):
    train("run", *BRIEF, *more, "network.normalize_obs=true", "hparams.reward_scale=4")
    agent = rltrain.load_agent("run")
    assert {k: v.numpy().tobytes() for k, v in agent.state_dict().items()} == weights("run")
    policy = rltrain.load_policy("run")
    raw = torch.linspace(-1, 1, 5 * agent.obs_size).reshape(5, -1)
    obs = agent.normalizer(raw)
    action = agent.actor(obs)
    assert action.equal(policy.network(raw[:, : policy.memory.size]))
    q = agent.critics(obs, action)
    assert q.shape == (2, 5) and agent.unscaled(q).numpy() == pytest.approx(q.numpy() / 4)


def test_a_class_in_the_calling_script():
    script = f"""
import rltrain, toy_envs
class Mine(toy_envs.Aim): pass
folder = rltrain.train({SMALL} + ["steps=50"], env=Mine)["folder"]
print(len(rltrain.evaluate(folder, "episodes=4")))
"""
    result = subprocess.run(
        [
            sys.executable,
            "-c",
            f"import sys; sys.path[:0] = {[str(ROOT), str(ROOT / 'tests')]}{script}",
        ],
        capture_output=True,
        text=True,
    )
    assert result.stdout.splitlines()[-1] == "4", result.stderr


def test_a_notebook_gets_one_line_that_is_redrawn(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "IPython", None)
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    rltrain.train(tiny())
    out = capsys.readouterr().out
    assert "\r░" in out and "\x1b" not in out and "\nFinished at step 120" in out


@pytest.mark.parametrize(
    ("overrides", "env", "says"),
    [
        (SMALL, toy_envs.Aim(), "a class or a function"),
        (toy_envs.Aim, None, "the argument env="),
        (tiny(), toy_envs.Aim, "given twice"),
        ({"env.wrappers": [toy_envs.Louder]}, None, "module.Class"),
    ],
)
def test_mistakes(overrides, env, says):
    with pytest.raises(rltrain.BadInput, match=says):
        rltrain.train(overrides, env=env)

import json
from dataclasses import asdict
from pathlib import Path

import pytest
import yaml
from helpers import ROOT, outcome, tiny
from omegaconf import OmegaConf

from rltrain.config import yaml_files
from rltrain.config.checks import validate
from rltrain.config.compose import Composer
from rltrain.config.interpolation import resolve
from rltrain.config.unused import applicable


def compose(*overrides, folders=(), name="train"):
    return validate(resolve(Composer(folders, name).compose(overrides)))


def write(path, text, encoding="utf-8"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(text.encode(encoding))


def test_the_defaults_are_the_td3_authors():
    chosen = compose("env=Hopper-v5")
    h = chosen.hparams
    algo = chosen.algo
    ddpg = compose("algo=ddpg").algo
    assert (h.gamma, h.tau, h.batch_size, h.buffer_size) == (0.99, 0.005, 256, 1e6)
    assert (h.actor_lr, h.critic_lr, h.warmup_steps, h.lr_schedule) == (
        3e-4,
        3e-4,
        25e3,
        "constant",
    )
    assert h.update_every == h.updates_per_step == h.n_step == h.reward_scale == 1
    assert not (h.actor_weight_decay or h.critic_weight_decay or h.max_grad_norm)
    assert not (h.smoothness or h.cloning or h.critic_warmup)
    assert (algo.critics, algo.policy_delay, algo.target_noise, algo.target_noise_clip) == (
        2,
        2,
        0.2,
        0.5,
    )
    assert (chosen.network.hidden, chosen.noise.sigma, chosen.threads) == ([256, 256], 0.1, 1)
    assert (ddpg.critics, ddpg.policy_delay, ddpg.target_noise) == (1, 1, 0)


def shipped(*groups):
    return [file for group in groups for file in sorted((ROOT / "configs" / group).glob("*.yaml"))]


@pytest.mark.parametrize("file", shipped("algo", "env"), ids=lambda file: file.stem)
def test_every_shipped_algorithm_and_environment_composes(file):
    offline = ["algo=td3_bc", "data.path=log.csv", "env.action_low=0", "env.action_high=1"]
    needed = offline if file.stem in ("td3_bc", "none") else []
    needed += [f"env={ROOT}/examples/motor.yaml"] if file.stem == "apg" else ["hparams.gamma=0.9"]
    chosen = compose(*needed, f"{file.parent.name}={file.stem}")
    assert file.stem in (chosen.algo.name, chosen.env.id)


@pytest.mark.parametrize(
    "file",
    shipped("network", "hparams", "noise", "replay"),
    ids=lambda f: f"{f.parent.name}={f.stem}",
)
def test_a_shipped_option_sets_the_values_in_its_file(file):
    group = file.parent.name
    text = file.read_text()
    written = OmegaConf.to_container(OmegaConf.create(text))
    written = written[group] if "@package _global_" in text else written
    chosen = asdict(compose("env=Hopper-v5", f"{group}={file.stem}"))[group]
    plain = {key: value for key, value in written.items() if value != "auto"}
    assert chosen == chosen | plain
    is_default = file.stem in ("default", "gaussian", "uniform")
    assert (chosen == asdict(compose("env=Hopper-v5"))[group]) == is_default


def test_the_command_line_beats_the_environments_file():
    assert compose("env=Pendulum-v1").network.hidden == [64, 64]
    assert compose("env=Pendulum-v1", "network=default").network.hidden == [256, 256]
    assert compose("algo=td7").replay.name == "lap"
    assert compose("algo=td7", "replay=uniform").replay.name == "uniform"


@pytest.mark.parametrize("text", ["1e6", "1_000_000", "1000000.0"])
def test_whole_numbers(text):
    steps = compose(f"steps={text}").steps
    assert steps == 10**6 and type(steps) is int


ARM = """# @package _global_
defaults:
  - override /network: paper
env:
  id: Hopper-v5
steps: 3e4
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_users_files_read_the_same_from_windows(encoding, newline):
    write("mine/env/arm.yaml", ARM.replace("\n", newline), encoding)
    chosen = compose("env=arm", folders=["mine"])
    assert (chosen.env.id, chosen.network.hidden, chosen.steps) == ("Hopper-v5", [400, 300], 30_000)


@pytest.mark.parametrize("start", ["# Bras à ressort\n", "---\n"])
def test_the_package_directive_need_not_come_first(start):
    write("mine/env/arm.yaml", start + ARM)
    assert compose("env=arm", folders=["mine"]).steps == 30_000


def test_the_users_own_main_config_and_groups():
    write("mine/main.yaml", "defaults: [train, _self_]\nseed: 7\n")
    write("mine/experiment/long.yaml", "# @package _global_\nhparams: {gamma: 0.5}\n")
    chosen = compose("+experiment=long", "algo=ddpg", folders=["mine"], name="main")
    assert (chosen.seed, chosen.hparams.gamma, chosen.algo.critics) == (7, 0.5, 1)


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("hidden: [1,\nx: : 2\n", "line 2"),
        ("a: 1\n\tb: 2", "line 2"),
        ("- 1\n", "key: value"),
        ("a: 1\na: 2", "duplicate"),
    ],
)
def test_a_yaml_error_names_the_file(cli, text, says):
    write("mine/network/bad.yaml", text)
    result = cli("--config-dir", "mine", "network=bad")
    assert result.code == 2 and "bad.yaml" in result.err and says in result.err


def test_cfg_job_prints_the_settings(cli):
    shown = yaml.safe_load(cli("--cfg", "job", "algo=ddpg", "+tag=a").out)
    assert shown == applicable(asdict(compose("algo=ddpg"))) | {"tag": "a"}
    assert cli("--cfg", "job", "-p", "hparams.batch_size").out == "64\n"


@pytest.mark.parametrize(
    "flags", ["--config-path first --config-name config", "-cn first/config.yaml"]
)
def test_a_runs_config_repeats_it(cli, tmp_path, flags):
    texts = r"env.kwargs.options={a:'1e3',b:'no',c:'\${x}',d:'é: #',e:null,f:1e-8}"
    assert cli(*tiny("algo=td7", "algo.embedding=8", texts, "out=first")).code == 0
    assert cli(*flags.split(), "out=second").code == 0
    assert outcome(tmp_path / "first") == outcome(tmp_path / "second")
    saved = [
        yaml_files.parse((tmp_path / name / "config.yaml").read_text())
        for name in ("first", "second")
    ]
    expected = {"a": "1e3", "b": "no", "c": "${x}", "d": "é: #", "e": None, "f": 1e-8}
    assert saved[1] == saved[0] | {"auto": []}  # The repeat was given numbers for every key.
    assert saved[0]["env"]["kwargs"]["options"] == expected
    assert json.loads((tmp_path / "second/summary.json").read_text())["status"] == "finished"


def test_files_that_would_be_passed_over_in_silence_are_refused(cli):
    write("mine/env/Hopper-v5.yml", "kwargs: {}")
    write("mine/env/Hopper-v5.yaml", "kwargs: {}")
    write("mine/main.yaml", "defaults: [train, _self_]\nenv: {id: Walker2d-v5}")
    write("mine/right.yaml", "defaults: [train, _self_, override env: Walker2d-v5]")
    write("mine/flat.yaml", cli("--cfg", "job").out)
    assert "Both" in cli("-cd", "mine", "env=Hopper-v5").err
    assert "override env: ID" in cli("-cn", "mine/main.yaml").err
    assert compose(folders=["mine"], name="right") == compose("env=Walker2d-v5")
    assert "algo.KEY=VALUE" in cli("-cn", "mine/flat.yaml", "algo=ddpg").err

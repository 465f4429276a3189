import subprocess
import sys
import zipfile
from textwrap import dedent

import pytest
import torch
from helpers import OWN_NETWORKS, tiny, toy
from task_plants import write

import rltrain

CASES = {
    "algo=mine.MyTD3": "Write algo._target_=mine.MyTD3",
    "network.hidden={pi:[8]}": "rltrain: network.hidden={pi:[8]} mixes up a list and a mapping",
    "hparams.gama=0.9": "Did you mean hparams.gamma?",
    "gamma=0.9": "Did you mean hparams.gamma?",
    "Algo=td3": "Did you mean algo?",
    "algo=TD3": "Did you mean td3?",
    "algo=ppo": "Choose from: apg, ddpg, drqv2, sac, td3",
    "env=pendulum-v1": "Did you mean Pendulum-v1?",
    "env=Pendulum": "Did you mean Pendulum-v1?",
    "env.id=Hopper-v5": "env=ID",
    "algo.name=ddpg": "Write algo=ddpg",
    "+hparams=default": "Write hparams=default",
    "threads=1e10": "from 1 to 1,024",
    "env=nowhere:My-v0": "no module 'nowhere'",
    "env=CartPole-v1": "not continuous",
    "env.kwargs.scael=2": "Did you mean scale?",
    "env.wrappers=[gymnasium.wrappers.ClipRewrd]": "Did you mean ClipReward?",
    "hparams.gamma=1.5": "from 0 to 1",
    "hparams.tau=nan": "hparams.tau is NaN",
    "hparams.actor_lr=inf": "finite",
    "steps=1.5": "whole number",
    "steps=true": "whole number",
    "seed=-1": "at least 0",
    "seed=1,2": "--multirun",
    "network.hidden=64": "network.hidden",
    "network.hidden=[64": "Cannot read",
    "network.activation=ReLU": "Did you mean relu?",
    "network.hidden=[1e7,1e7]": "Lower network.hidden",
    "hparams.batch_size=1e13": "Lower hparams.batch_size",
    "noise.theta=1": "belongs to noise=ou",
    "noise.final_sigma=0": "noise.decay_steps",
    "device=gpu": "cuda:N",
    "device=cuda:99": "CUDA devices",
    "backend=native graphs=false": "backend=auto",
    "jobs=2": "Add -m",
    "hydra.sweep.dir=x": "add -m",
    "steps=${nope}": "nope",
    "--nonsense": "--help",
    "replay=her": "goal environment",
    "replay=her hparams.n_step=2": "hparams.n_step",
    "algo=td7 env.num_envs=2": "algo.policy_checkpoints=false",
    "algo=td7 hparams.tau=0.1": "algo.target_every",
    f"algo=td7 {OWN_NETWORKS[0]}": "network.actor",
    "network.actor._target_=toy_networks.Unsquashed": "tanh",
    "eval.episodes=0 stop_at_return=1": "needs evaluation",
    "-m seed=0,1 env.train_kwargs.nope=1": "env.train_kwargs",
    "-m seed=0,0": "twice",
    "-m seed=0,-1": "at least 0",
    "-m env=Pendulum-v1,CartPole-v1": "not continuous",
    "-m hparams.tau=interval(0.1,0.2)": "tune=",
    toy("Boundless"): "dimension 2 is unbounded",
    toy("Vast"): "env.action_low",
    toy("Stepper"): "not continuous",
    f"{toy('Camera')} steps=1e6": "algo=drqv2",
    toy("Misdeclared"): "shape (3,), but its space declares (1,)",
    toy("FourValues"): "terminated, truncated",
    f"{toy('FourValues')} env.num_envs=2 env.subprocess=true": "terminated, truncated",
}


@pytest.mark.parametrize("arguments", CASES)
def test_one_message_exit_code_2_and_nothing_left_behind(cli, tmp_path, arguments):
    result = cli(*tiny(*arguments.split()))
    assert result.code == 2 and CASES[arguments] in result.err
    assert result.err.startswith("rltrain: ") and not list(tmp_path.glob("outputs/*"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_a_requested_device_is_never_replaced(cli):
    assert cli(*tiny("device=cuda")).code == 2


def test_a_missing_extra_gets_its_install_command(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "dm_control", None)
    result = cli("env=dm_control/absent-v0")
    assert result.code == 2 and 'pip install ".[dm-control]"' in result.err


@pytest.mark.parametrize("sweep", [(), ("-m",)])
def test_an_occupied_or_unwritable_folder(cli, tmp_path, sweep):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/config.yaml").write_text("precious")
    assert "occupied" in cli(*sweep, *tiny("out=mine")).err
    assert "Cannot write" in cli(*sweep, *tiny("out=mine/config.yaml/run")).err
    assert [file.read_text() for file in (tmp_path / "mine").iterdir()] == ["precious"]


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ("evaluate x", "Did you mean eval?"),
        ("resume", "Give one run"),
        ("eval nowhere", "not a run"),
        ("report .", "no runs"),
        ("report ~nobody-at-all/x", "not a folder"),
        ("report . too=x", "Did you mean to?"),
    ],
)
def test_other_commands(cli, arguments, says):
    result = cli(*arguments.split())
    assert result.code == 2 and says in result.err


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ("hparams.batch_size=1e8", "Lower hparams.batch_size"),
        ("network.hidden=[1e6,1e6]", "Lower network.hidden"),
        ("algo=td3 env.num_envs=4096 env.duration=20000", "Lower env.num_envs"),
        ("env.duration=20000 env.history=100 hparams.batch_size=1", "Shorten duration"),
    ],
)
def test_a_task_beyond_the_memory_is_refused_before_tuning(cli, monkeypatch, arguments, says):
    monkeypatch.setattr("rltrain.support.memory.free_memory", lambda *_: 2**30)
    result = cli(write(), *arguments.split())
    assert result.code == 2 and says in result.err and "Tuning" not in result.out


def test_a_recording_beyond_the_memory_is_refused(cli):
    sizes = ("env.max_episode_steps=1e9", "episodes=100000")
    result = cli("record", "operator:neg", "env=Pendulum-v1", *sizes, "to=log.parquet")
    assert result.code == 2 and "Lower episodes" in result.err


def test_another_librarys_model_is_not_called_damaged(cli):
    with zipfile.ZipFile("model.zip", "w") as archive:
        archive.writestr("_stable_baselines3_version", "2.3.0")
    assert "Stable-Baselines3" in cli("eval", "model.zip").err
    with pytest.raises(rltrain.BadInput, match="Stable-Baselines3"):
        rltrain.load_policy("model.zip")


def test_windows_is_sent_to_wsl():
    """The child lacks what Windows lacks, so an import that comes before the message fails."""
    program = """
        import select, signal, sys
        sys.modules.update(dict.fromkeys(["fcntl", "resource", "termios", "pwd"]))
        del select.poll, signal.SIGHUP, signal.SIGUSR1, signal.SIGPIPE, signal.SIGKILL
        sys.platform = "win32"
        import rltrain
        from rltrain.cli.main import main
        print([main([command]) for command in ("--help", "env=a.yaml", "fit", "report")])
        rltrain.train
    """
    child = subprocess.run([sys.executable, "-c", dedent(program)], capture_output=True, text=True)
    assert child.stdout == "[2, 2, 2, 2]\n" and child.stderr.count("Use WSL") == 5


def test_more_environments_than_fit_are_refused_before_they_are_built(cli, monkeypatch):
    monkeypatch.setattr("rltrain.support.memory.free_memory", lambda *_: 2**20)
    result = cli("env=Pendulum-v1", "env.num_envs=4096", "env.history=100")
    assert result.code == 2 and "Lower env.num_envs" in result.err

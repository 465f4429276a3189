"""Short ways to compose, train and look at tiny runs."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from rltrain.agents.base import NetworkSpec
from rltrain.cli.main import main
from rltrain.config.checks import validate
from rltrain.config.compose import GROUPS, Composer
from rltrain.config.interpolation import resolve
from rltrain.config.overrides import apply
from rltrain.envs.open import open_for_scoring
from rltrain.policy.pictures import Picture
from rltrain.replay.transitions import Steps, Transitions
from rltrain.runs import tensor_file
from rltrain.support.signals import StopRequest
from rltrain.training import build, device, session
from rltrain.training.run import Run

ROOT = Path(__file__).parents[1]
TINY = [
    "preset=paper",
    "env=toy_envs:toy/Aim-v0",
    "network.hidden=[16,16]",
    "hparams.batch_size=16",
    "hparams.warmup_steps=40",
    "steps=120",
    "eval.every=50",
    "eval.episodes=2",
    "log.every=25",
    "device=cpu",
    "backend=torch",  # compiling would take longer than the run
]
DEFAULTS = ["preset=auto", "backend=auto"]  # These take a tiny run back to what users run.
SMALL_XQC = ["algo.critic_width=12", "algo.atoms=21", "hparams.updates_per_step=1"]
BRIEF = ["steps=42", "graphs=false"]  # Recording an update takes longer than making two.
FEW_UPDATES = ["hparams.update_every=8", "graphs=false"]  # These suit tests of what is collected.
AT_ONCE = ["hparams.warmup_steps=1"]
LEARN = [
    "network.hidden=[32,32]",
    "hparams.batch_size=64",
    "hparams.actor_lr=3e-3",
    "hparams.critic_lr=5e-3",
    "hparams.gamma=0.5",
    "hparams.tau=0.1",
    "hparams.warmup_steps=300",
    "steps=1000",
    "eval.every=1000",
    "eval.episodes=10",
    "backend=auto",
]
SHAPED = [
    "hparams.reward_scale=auto",
    "hparams.lr_schedule=cosine",
    "hparams.max_grad_norm=0.1",
    "hparams.smoothness=1",
    "hparams.n_step=2",
]
PIXELS = ["algo=drqv2", "algo.channels=4", "algo.strides=[2,1]", "algo.trunk=6", "algo.padding=2"]
SEEN = Picture(1, 12, 12, 1, False, 0, 1, observed=145, is_rendered=False)
OWN_NETWORKS = [
    "network.actor._target_=toy_networks.Actor",
    "network.critic._target_=toy_networks.Critic",
]


def toy(name):
    return f"env=toy_envs:toy/{name}-v0"


def tiny(*overrides):
    """The later of two values for a key wins."""
    chosen = {o.partition("=")[0]: o for o in [*TINY, *overrides]}
    if "algo=td3_bc" in overrides:
        del chosen["hparams.warmup_steps"]
    if "algo=xqc" in overrides:
        chosen = {o.partition("=")[0]: o for o in [*SMALL_XQC, *chosen.values()]}
    if "env=none" in overrides:
        del chosen["eval.episodes"]
    return list(chosen.values())


def settings(*overrides):
    """Hydra is slow, so it composes each choice of options once. Plain keys are set after it."""
    arguments = tiny(*overrides)
    options = tuple(a for a in arguments if a.partition("=")[0] in GROUPS)
    return validate(apply(_composed(options), [a for a in arguments if a not in options]))


@cache
def _composed(options):
    return resolve(Composer().compose(options))


class Recorder:
    """A display that keeps what it is told."""

    def __init__(self):
        self.said = []
        self.warnings = []
        self.say = self.said.append
        self.warn = self.warnings.append

    def start(self, settings, summary):
        pass

    def progress(self, summary):
        pass

    def close(self):
        pass


def train(folder, *overrides, stop_at=None, resume=False):
    """Returns the summary and the warnings. `stop_at` acts as SIGTERM during that step."""
    display = Recorder()
    observe = Run.step
    reached = []

    def counted(self, *what):
        observe(self, *what)
        if stop_at is not None and self.steps >= stop_at:
            reached.append(self.steps)

    with (
        mock.patch.object(Run, "step", counted),
        mock.patch.object(StopRequest, "__call__", lambda _: bool(reached)),
    ):
        summary = session.train(settings(*overrides), Path(folder), display, resume)
    return summary | {"warnings": display.warnings, "said": "\n".join(display.said)}


def empty_learner(*overrides, obs_size=3, action_size=2, **other_hardware):
    chosen = settings("backend=auto", *overrides)
    machine = replace(
        device.choose(chosen, torch.device(chosen.device.replace("cuda", "cuda:0"))),
        **other_hardware,
    )
    spec = NetworkSpec(obs_size, action_size, chosen.algo, chosen.network)
    if "algo=drqv2" in overrides:
        spec = spec._replace(obs_size=chosen.env.frames * SEEN.observed, picture=SEEN)
    replay = build.make_replay(chosen, spec, machine.device)
    return build.make_learner(chosen, spec, replay, machine, mock.Mock(warn=fail))


def filled_learner(*overrides, obs_size=3, action_size=2, **other_hardware):
    learner = empty_learner(
        *overrides, obs_size=obs_size, action_size=action_size, **other_hardware
    )
    rng = np.random.default_rng(0)
    obs_size = SEEN.observed if "algo=drqv2" in overrides else obs_size
    t = np.arange(learner.replay.capacity)
    sizes = obs_size, action_size, obs_size
    obs, action, next_obs = (rng.random((len(t), n), np.float32) for n in sizes)
    reward, discount = rng.random((2, len(t)))
    rows = Transitions(obs, action, reward, next_obs, discount, obs + 0.1, 0 * t, t % 9 == 0)
    learner.replay.add(rows)
    return learner


def plant(*overrides):
    return open_for_scoring(settings(*overrides).env, fail)


def one_step(obs=(0,), action=(0,), reward=0.0, next_obs=(0,), ends=None, total=0.0, length=1):
    """Of a batch of one. It `ends` as "terminated" or as "truncated"."""
    obs, action, next_obs = (np.float32([x]) for x in (obs, action, next_obs))
    reward, terminated, total, length = (
        np.array([x]) for x in (reward, ends == "terminated", total, length)
    )
    over = np.flatnonzero([ends])
    return Steps(obs, action, reward, next_obs, terminated, np.array([True]), over, total, length)


def as_table(batches):
    """The first five fields of transitions, side by side."""
    return np.concatenate([np.column_stack(rows[:5]) for rows in batches])


def fail(message):
    raise AssertionError(message)


def files(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def checkpoint(folder):
    return tensor_file.load(Path(folder) / "checkpoint.safetensors", "checkpoint")


def weights(folder):
    """Every network, target and optimiser, as bytes."""
    return {k: v.numpy().tobytes() for k, v in checkpoint(folder)["learner"]["agent"].items()}


def curves(folder):
    """Every scalar in the event files, in the order written and with nothing purged."""
    points = {}
    for file in sorted(Path(folder).glob("events.*")):
        for event in LegacyEventFileLoader(str(file)).Load():
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    points.setdefault(value.tag, []).append((event.step, value.simple_value))
    return points


def outcome(folder):
    """All that an exact resume must reproduce."""
    files = [
        Path(folder, name).read_bytes()
        for name in ("eval.csv", "policy.safetensors", "best.safetensors")
    ]
    return weights(folder), files, {k: v for k, v in curves(folder).items() if k[:5] != "time/"}


@cache
def unbroken(*overrides):
    """The outcome of a run that is never stopped, trained once for all the tests that ask."""
    with tempfile.TemporaryDirectory() as folder:
        train(folder, *overrides)
        return outcome(folder)


def start(*arguments, prefix=(), **options):
    """The command line in a process of its own."""
    paths = [str(ROOT), str(ROOT / "tests"), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    command = [*prefix, sys.executable, "-P", "-m", "rltrain", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, env=variables, **pipes, **options)


class Forked:
    """The command line in a fork of this process, which has imported torch already.

    It stands in for `start` where a test needs a process but not a fresh interpreter, and has the
    methods of `Popen` that tests use. The child calls `prepare` first.
    """

    def __init__(self, *arguments, prepare=None):
        reader, writer = os.pipe()
        self.returncode = None
        self.pid = os.fork()
        if self.pid == 0:
            os.close(reader)
            _run_and_exit(arguments, writer, prepare)
        os.close(writer)
        self.stdout = os.fdopen(reader)

    def poll(self, options=os.WNOHANG):
        if self.returncode is None:
            pid, status = os.waitpid(self.pid, options)
            if pid:
                self.returncode = os.waitstatus_to_exitcode(status)
        return self.returncode

    def wait(self):
        return self.poll(options=0)

    def communicate(self):
        with self.stdout:
            output = self.stdout.read()
        self.wait()
        return output, None

    def send_signal(self, number):
        os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _run_and_exit(arguments, output, prepare):
    """Never returns, since the child must not go on with the tests."""
    code = 1
    try:
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.close(output)
        sys.stdout = os.fdopen(1, "w", buffering=1)
        sys.stderr = os.fdopen(2, "w", buffering=1)
        if prepare:
            prepare()
        code = main([str(argument) for argument in arguments])
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def wait_for(condition, process=None):
    deadline = time.monotonic() + 200  # only so that a broken test ends
    while not (result := condition()):
        assert process is None or process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def faulty(name):
    return f"env=faulty_envs:faulty/{name}-v0"


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True

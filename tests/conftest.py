"""What every test shares: an empty folder, the usual signals, and the command line."""

import gc
import signal
from functools import cache
from typing import NamedTuple
from unittest import mock

import forking
import pytest
import quick_hydra
import torch
from joblib.externals.loky.backend import context as loky_context

from rltrain.cli.main import main
from rltrain.control import autotune

torch.set_num_threads(1)


def pytest_collection_finish():
    """The imports' objects live for ever, so the garbage collector need not look them over."""
    gc.freeze()
    gc.set_threshold(20_000)  # Later imports add many more, so it looks less often too.


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True, scope="session")
def _with_usual_signals():
    """A background job ignores SIGINT and nohup ignores SIGHUP, and children inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture(autouse=True, scope="session")
def _without_waiting_for_the_disk():
    """A tiny run syncs some 30 times, which only a power cut could tell from not syncing."""
    with mock.patch("os.fsync", lambda descriptor: None):
        yield


@pytest.fixture(autouse=True, scope="session")
def _with_quick_hydra():
    with quick_hydra.installed():
        yield


@pytest.fixture(autouse=True)
def _with_forks_for_interpreters(request, monkeypatch):
    if not request.node.get_closest_marker("fresh_interpreters"):
        monkeypatch.setattr("subprocess.Popen", forking.Popen)
        monkeypatch.setattr(loky_context, "_DEFAULT_START_METHOD", "fork")  # for a sweep's jobs=


@pytest.fixture(autouse=True, scope="session")
def _with_one_onnx_registry():
    """torch builds the same table of operators for each export, which is a third of its time."""
    from torch.onnx._internal.exporter import _registration

    registry = _registration.ONNXRegistry
    with mock.patch.object(registry, "from_torchlib", staticmethod(cache(registry.from_torchlib))):
        yield


@pytest.fixture(scope="module")
def quick_tuning():
    """Tunes a task's bases with little effort, and tries its controllers seldom and briefly."""
    little = autotune.Effort(1, 8, 6, 0)
    with (
        mock.patch.multiple(autotune, WHERE_FAST=little, WHERE_SLOW=little, MOST_COUNTED=4),
        mock.patch("rltrain.control.selection.TRIALS", 2),
        mock.patch("rltrain.control.selection.LAST_TRIES", ((0.0, 1), (0.15, 1))),
        mock.patch("rltrain.control.settling.DURATIONS", 6),
        mock.patch("rltrain.control.margins.GRID_INTERVALS", (6,)),
        mock.patch.multiple("rltrain.control.scorer", FAST_EPISODES=16, SLOW_EPISODES=6),
    ):
        yield


class Result(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process. A traceback fails the test."""

    def run(*arguments):
        code = main([str(argument) for argument in arguments])
        return Result(code, *capsys.readouterr())

    return run

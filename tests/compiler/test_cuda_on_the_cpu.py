"""What can be checked of the CUDA paths without a GPU, with stand-ins for torch.cuda."""

import gc
import weakref
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from rltrain.compiler.backends import cuda
from rltrain.training.device import Hardware


class Graph:
    def replay(self):
        pass


@pytest.fixture
def graphs(monkeypatch):
    """Weak references to the graphs that have been captured."""
    captured = []

    @contextmanager
    def capture(graph, **options):
        assert not gc.isenabled()
        captured.append(weakref.ref(graph))
        yield

    for name in ("current_device", "current_stream", "stream", "set_sync_debug_mode"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    monkeypatch.setattr(cuda, "_streams", lambda device: [mock.Mock() for _ in range(3)])
    return captured


class Owner:
    def __init__(self, opaque):
        self.weight = torch.ones(3)
        self.recording = cuda.record(self.update, [], opaque)

    def update(self):
        self.weight.add_(self.weight.sin())


@pytest.mark.parametrize("opaque", [True, False])
def test_a_graph_is_freed_with_its_owner_without_the_garbage_collector(graphs, opaque):
    owner = Owner(opaque)
    assert gc.isenabled() and bool(owner.recording.calls) != opaque
    gc.disable()
    try:
        owner.recording()
        assert graphs[0]() is not None
        del owner
        assert graphs[0]() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("callers", [("tf32", "tf32"), ("ieee", "tf32")])
def test_the_users_code_can_read_allow_tf32(monkeypatch, callers):
    monkeypatch.setattr(torch.cuda, "device", mock.MagicMock())
    cudnn = torch.backends.cudnn
    cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = callers
    try:
        with Hardware(torch.device("cuda"), False, 1, []).in_use():
            assert cudnn.allow_tf32 is False and cudnn.conv.fp32_precision == "ieee"
            assert cudnn.deterministic
        assert (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision) == callers
        assert not cudnn.deterministic
        assert callers[0] != callers[1] or cudnn.allow_tf32
    finally:
        cudnn.allow_tf32 = True

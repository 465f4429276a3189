"""A pretend GPU for a torch without CUDA. The numbers are real, and a flag says where each "is".

It refuses what CUDA refuses: mixed devices, `.numpy()`, a generator of the other device, a sync in
a capture, and use after a fork. A captured graph is replayed in a random order that its streams and
events allow. It cannot see kernels or the allocator.

`install` patches torch for good, so a test that uses it runs in a fork: see `on_a_pretend_gpu`.
"""

import multiprocessing
import os
import random
import threading
import traceback
import warnings
from collections import defaultdict
from contextlib import contextmanager, nullcontext
from functools import wraps
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
Base = torch._C.TensorBase
RealGenerator = torch.Generator
real_parse_to = torch._C._nn._parse_to
GPU = torch.device("cuda", 0)
CPU = torch.device("cpu")
INDEXING = (aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_)
HOST_READS = (aten._local_scalar_dense, aten.equal, aten.allclose, aten.nonzero, aten.masked_select)
MAKERS = (torch.tensor, torch.as_tensor, torch.asarray)

# A test may set these.
machine = SimpleNamespace(
    gpus=1,
    free_bytes=2**33,
    is_broken=False,  # Every kernel then fails.
    other_thread=None,  # This function runs in a second thread whenever that could do harm.
)
state = SimpleNamespace(
    owner=None,  # This process has started CUDA.
    makes_on_gpu=False,  # An operator without inputs puts its result there.
    moves_to_gpu=None,  # While a tensor is moved, this says where to.
    sync_mode="default",
    capture=None,
    stream=None,
)
generator_is_on_gpu = {}


def on_a_pretend_gpu(test):
    """Runs a test in a fork that has the pretend GPU."""

    def run(errors, arguments):
        try:
            install()
            test(**arguments)
        except BaseException:
            errors.send(traceback.format_exc()[-20_000:])

    @wraps(test)
    def forked(**arguments):
        errors, theirs = multiprocessing.Pipe()
        process = multiprocessing.get_context("fork").Process(target=run, args=(theirs, arguments))
        process.start()
        process.join()
        if errors.poll():
            pytest.fail(errors.recv(), pytrace=False)
        assert process.exitcode == 0

    return pytest.mark.skipif(torch.cuda.is_available(), reason="test_cuda.py has a GPU")(forked)


def storage(tensor):
    with torch._C.DisableTorchFunction():
        return Base.untyped_storage(tensor)


def is_on_gpu(tensor):
    return getattr(storage(tensor), "gpu", False)


def is_pinned(tensor):
    return getattr(storage(tensor), "pinned", False)


def put_on_gpu(tensor):
    state.owner = state.owner or os.getpid()
    if state.owner != os.getpid():
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
    if machine.is_broken:
        raise RuntimeError("CUDA error: no kernel image is available\nCUDA kernel errors might be")
    storage(tensor).gpu = True


def names_gpu(device):
    return device is not None and torch.device(device).type == "cuda"


def tensors_in(value):
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def synchronize(*_):
    capture = state.capture
    if capture and (capture.thread == threading.get_ident() or capture.mode == "global"):
        capture.is_spoilt = True
        raise RuntimeError("operation not permitted when stream is capturing")
    if state.sync_mode == "error":
        raise RuntimeError("called a synchronizing CUDA operation")
    if state.sync_mode == "warn":
        warnings.warn("called a synchronizing CUDA operation", stacklevel=1)


def let_other_thread_run():
    if machine.other_thread:
        thread = threading.Thread(target=machine.other_thread)
        thread.start()
        thread.join()


def set_sync_debug_mode(mode):
    state.sync_mode = mode
    let_other_thread_run()


class Generator(RealGenerator):
    """A GPU's state is one byte longer, so that the other device refuses it."""

    def __new__(cls, device="cpu"):
        generator = RealGenerator.__new__(cls, "cpu")
        generator.gpu = names_gpu(device)
        generator_is_on_gpu[generator._cdata] = generator.gpu
        return generator

    def __init__(self, device="cpu"):
        pass

    @property
    def device(self):
        return GPU if self.gpu else CPU

    def get_state(self):
        if state.capture:
            raise RuntimeError("get_state in a capture")
        real = RealGenerator.get_state(self)
        return torch.cat([real, real[:1]]) if self.gpu else real

    def set_state(self, saved):
        if is_on_gpu(saved):
            raise TypeError("RNG state must be a torch.ByteTensor")
        return RealGenerator.set_state(self, saved[:-1].clone() if self.gpu else saved)


DEFAULT_GENERATOR = Generator("cuda")


@contextmanager
def drawing_on_gpu():
    host = torch.default_generator
    before = host.get_state()
    host.set_state(RealGenerator.get_state(DEFAULT_GENERATOR))
    try:
        yield
    finally:
        RealGenerator.set_state(DEFAULT_GENERATOR, host.get_state())
        host.set_state(before)


class Operators(TorchDispatchMode):
    """Checks each operator's devices, flags its results, and adds it to a capture."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.overloadpacket is aten.set_:
            return op(*args, **kwargs)
        inputs = list(tensors_in((args, kwargs)))
        places = [is_on_gpu(tensor) for tensor in inputs]
        check_devices(op, args, kwargs, inputs, places)
        on_gpu = any(places) if inputs else state.makes_on_gpu
        if op.overloadpacket is aten._to_copy and state.moves_to_gpu is not None:
            on_gpu = state.moves_to_gpu
        generator = kwargs.get("generator")
        if generator is not None and generator_is_on_gpu.get(generator._cdata, False) != on_gpu:
            raise RuntimeError(f"Expected a generator of the other device: {op}")
        if on_gpu and op.overloadpacket in HOST_READS:
            synchronize()
        draws = torch.Tag.nondeterministic_seeded in op.tags

        def run():
            with drawing_on_gpu() if draws and on_gpu and generator is None else nullcontext():
                return op(*args, **kwargs)

        result = run()
        old = {id(storage(tensor)) for tensor in inputs}
        fresh = [tensor for tensor in tensors_in(result) if id(storage(tensor)) not in old]
        for tensor in fresh if on_gpu else ():
            put_on_gpu(tensor)

        def run_again():
            for home, tensor in zip(fresh, tensors_in(run()), strict=False):
                home.copy_(tensor)

        has_effect = (fresh or op._schema.is_mutable) and torch.Tag.inplace_view not in op.tags
        if state.capture and (on_gpu or any(places)) and has_effect:
            state.capture.add(run_again, draws)
        return result


def check_devices(op, args, kwargs, inputs, places):
    if op.overloadpacket is aten.copy_:
        if places[0] != places[1]:
            is_non_blocking = any(args[2:]) or kwargs.get("non_blocking")
            check_transfer(inputs[places.index(False)], is_non_blocking)
    elif op.overloadpacket in INDEXING and places[0]:
        if not all(places) or any(index.dtype == torch.bool for index in inputs[1:]):
            synchronize()
    elif any(places):
        has_host_array = any(t.dim() and not there for t, there in zip(inputs, places, strict=True))
        if has_host_array or (op._schema.is_mutable and "out" not in kwargs and not places[0]):
            raise RuntimeError(f"Expected all tensors to be on the same device: {op}")


def check_transfer(host_tensor, is_non_blocking):
    if not is_non_blocking:
        synchronize()
    elif state.capture and not (is_on_gpu(host_tensor) or is_pinned(host_tensor)):
        raise RuntimeError("unpinned copy in a capture")


def moved(tensor, to_gpu, dtype=None, non_blocking=False):
    check_transfer(tensor, non_blocking)
    state.moves_to_gpu = to_gpu
    try:
        return Base.to(tensor, dtype or tensor.dtype, copy=True)
    finally:
        state.moves_to_gpu = None


def parse_to(*args, **kwargs):
    device, *rest = real_parse_to(*args, **kwargs)
    is_like_gpu_tensor = args and isinstance(args[0], Tensor) and is_on_gpu(args[0])
    return GPU if is_like_gpu_tensor else device, *rest


def to(tensor, *args, copy=False, **kwargs):
    device, dtype, non_blocking, _ = parse_to(*args, **kwargs)
    if device is None or names_gpu(device) == is_on_gpu(tensor):
        return Base.to(tensor, dtype or tensor.dtype, copy=copy)
    return moved(tensor, names_gpu(device), dtype, non_blocking)


def numpy(tensor, **kwargs):
    if is_on_gpu(tensor):
        raise TypeError("can't convert cuda:0 device type tensor to numpy.")
    return Base.numpy(tensor, **kwargs)


def tolist(tensor):
    if is_on_gpu(tensor):
        synchronize()
    return Base.tolist(tensor)


def pin_memory(tensor):
    copy = tensor.clone()
    storage(copy).pinned = True
    return copy


def deep_copy(tensor, memo):
    memo[id(tensor)] = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    return memo[id(tensor)]


def new_storage(cls, *args, device=None):
    made = torch._C.StorageBase.__new__(cls, *args)
    made.gpu = names_gpu(device)
    return made


class Functions(TorchFunctionMode):
    """Takes `device="cuda"` out of a call, and notes that its result belongs there."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(function, "__name__", "")
        if function in (real_parse_to, torch.device) or name in ("__get__", "__set__"):
            return function(*args, **kwargs)
        device = kwargs.get("device")
        on_gpu = names_gpu(device)
        if device is None:
            on_gpu = any(map(is_on_gpu, tensors_in((args, kwargs))))
        elif on_gpu:
            kwargs["device"] = CPU
        elif isinstance(function, torch._ops.OpOverload):  # The tracer makes this call.
            on_gpu = state.makes_on_gpu
        before = state.makes_on_gpu
        state.makes_on_gpu = on_gpu
        try:
            if name == "new_tensor" and on_gpu:
                return moved(torch.tensor(args[1], dtype=kwargs.get("dtype", args[0].dtype)), True)
            result = function(*args, **kwargs)
            is_misplaced = function in MAKERS and on_gpu != is_on_gpu(result)
            return moved(result, on_gpu) if is_misplaced else result
        finally:
            state.makes_on_gpu = before


class Stream:
    """In a capture, `tail` has the nodes that the stream's next one must follow."""

    def __init__(self, device=None):
        self.tail = None

    def record_event(self):
        return self.tail

    def wait_event(self, event):
        if event is not None:
            self.tail = (self.tail or set()) | event
            state.capture.streams.add(self)

    def wait_stream(self, other):
        self.wait_event(other.tail)

    synchronize = synchronize


class Graph:
    def __init__(self):
        self.nodes = []
        self.needs = []
        self.streams = set()
        self.last_draw = set()
        self.is_spoilt = False
        self.order = random.Random(0)

    def add(self, node, draws):
        """Draws keep their order, since a capture fixes each one's place in the random stream."""
        if state.stream.tail is None:
            raise RuntimeError("operation on a stream that is not capturing")
        self.needs.append(state.stream.tail | (self.last_draw if draws else set()))
        state.stream.tail = {len(self.nodes)}
        if draws:
            self.last_draw = state.stream.tail
        self.nodes.append(node)

    def register_generator_state(self, generator):
        if not generator.gpu:
            raise RuntimeError("not a CUDA generator")

    def replay(self):
        waits = [len(needs) for needs in self.needs]
        followers = defaultdict(list)
        for node, needs in enumerate(self.needs):
            for need in needs:
                followers[need].append(node)
        ready = [node for node, count in enumerate(waits) if not count]
        with (
            torch._C._DisableTorchDispatch(),
            torch._C.DisableTorchFunction(),
            torch.inference_mode(),
        ):
            while ready:
                node = ready.pop(self.order.randrange(len(ready)))
                self.nodes[node]()
                for follower in followers[node]:
                    waits[follower] -= 1
                    if not waits[follower]:
                        ready.append(follower)


@contextmanager
def on_stream(stream):
    before = state.stream
    state.stream = stream
    try:
        yield
    finally:
        state.stream = before


@contextmanager
def capturing(graph, stream, capture_error_mode="global"):
    graph.mode = capture_error_mode
    graph.thread = threading.get_ident()
    graph.streams.add(stream)
    stream.tail = set()
    state.capture = graph
    try:
        let_other_thread_run()
        yield
        if graph.is_spoilt:
            raise RuntimeError("operation failed due to a previous error during capture")
    finally:
        state.capture = None
        for used in graph.streams:
            used.tail = None


def install():
    state.stream = Stream()
    patches = {
        Tensor: {
            "device": property(lambda t: GPU if is_on_gpu(t) else Base.device.__get__(t)),
            "is_cuda": property(is_on_gpu),
            "is_cpu": property(lambda t: not is_on_gpu(t) and Base.is_cpu.__get__(t)),
            "to": to,
            "cpu": lambda t: to(t, CPU),
            "cuda": lambda t: to(t, GPU),
            "numpy": numpy,
            "tolist": tolist,
            "pin_memory": pin_memory,
            "__deepcopy__": deep_copy,
        },
        torch.UntypedStorage: {
            "__new__": new_storage,
            "__init__": lambda *_, **__: None,
            "device": property(lambda s: GPU if getattr(s, "gpu", False) else CPU),
        },
        torch._C._nn: {"_parse_to": parse_to},
        torch: {"Generator": Generator},
        torch.cuda: {
            "is_available": lambda: True,
            "is_initialized": lambda: state.owner is not None,
            "device_count": lambda: machine.gpus,
            "current_device": lambda: 0,
            "device": lambda _: nullcontext(),
            "mem_get_info": lambda _: (machine.free_bytes, 2**33),
            "default_generators": (DEFAULT_GENERATOR,),
            "Stream": Stream,
            "CUDAGraph": Graph,
            "stream": on_stream,
            "graph": capturing,
            "current_stream": lambda *_: state.stream,
            "is_current_stream_capturing": lambda: bool(state.capture),
            "set_sync_debug_mode": set_sync_debug_mode,
            "synchronize": synchronize,
        },
    }
    for home, members in patches.items():
        for name, member in members.items():
            setattr(home, name, member)
    Operators().__enter__()
    Functions().__enter__()

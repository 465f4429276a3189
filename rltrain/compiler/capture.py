"""Compiles a function of fixed shapes with a backend, and checks the result against the function.

Both run once from the same state. A backend that rounds as torch does must agree element by
element. For any other backend, each tensor that the function changes must satisfy

    |compiled - eager| <= TOLERANCE |eager - before| + ROUNDING |eager| + NEGLIGIBLE

in the Euclidean norm. The error is measured against the change because an update moves a weight
by so little that even a wrong update would leave the weight nearly right.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rltrain.compiler.program import Function

# Other rounding can tip a ReLU over its kink, or a draw to the next transition. That is rare, and
# gone in the next batch, whereas a wrong graph is wrong in each of this many batches.
ATTEMPTS = 4
TOLERANCE = 0.01  # a share of the change: far more than rounding, and less than a missing term
ROUNDING = 1e-6  # a share of the value: about 8 units in float32's last place
NEGLIGIBLE = 1e-5  # what rounding may leave of terms that should cancel
SMALLEST_DENORMAL = 5e-324


class Backend(NamedTuple):
    """A way to turn a function into a compiled graph that has the same effects.

    `record` gets the function, the generators that it draws from, and whether it is opaque. An
    opaque function may use operators that write where they do not say, so their order is kept.
    """

    name: str
    record: Callable[[Function, Sequence[torch.Generator], bool], Function]
    rounds_like_torch: bool = True


class CaptureFailed(Exception):
    """The function cannot be compiled, or its compiled graph has another effect."""


class Effects(NamedTuple):
    """All that a function changes."""

    module: nn.Module
    tensors: list[Tensor]
    generators: list[torch.Generator]

    def snapshot(self) -> dict[Any, Any]:
        """Returns a copy of the module's state by name, and of everything else by number."""
        named = copy.deepcopy(dict(self.module.state_dict()))
        tensors = [tensor.clone() for tensor in self.tensors]
        states = [generator.get_state() for generator in self.generators]
        return named | dict(enumerate(tensors + states))

    def restore(self, snapshot: dict[Any, Any]) -> None:
        named = {key: value for key, value in snapshot.items() if isinstance(key, str)}
        self.module.load_state_dict(named)
        for i, tensor in enumerate(self.tensors):
            tensor.copy_(snapshot[i])
        for i, generator in enumerate(self.generators, start=len(self.tensors)):
            generator.set_state(snapshot[i])


def capture(function: Function, effects: Effects, backend: Backend, opaque: bool) -> Function:
    """Returns a faster function with the same effects. Capturing itself changes nothing."""
    start = effects.snapshot()
    try:
        function()  # its first call may make constants, which must not be taken for scratch
        with _as_capture_failure():
            recorded = backend.record(function, effects.generators, opaque)
        attempts = 1 if backend.rounds_like_torch else ATTEMPTS
        if not any(_agrees(recorded, function, effects, backend) for _ in range(attempts)):
            raise CaptureFailed("the compiled graph's update differs from the eager update")
    finally:
        effects.restore(start)
    return recorded


def _agrees(recorded: Function, function: Function, effects: Effects, backend: Backend) -> bool:
    """Whether the compiled graph and the function take the present state to the same new one."""
    before = effects.snapshot()
    function()
    expected = effects.snapshot()
    effects.restore(before)
    with _as_capture_failure():
        recorded()
    actual = effects.snapshot()
    return all(_close(actual[key], expected[key], before[key], backend) for key in before)


def _close(actual: Any, expected: Any, before: Any, backend: Backend) -> bool:
    if not isinstance(actual, Tensor):
        return repr(actual) == repr(expected)
    if backend.rounds_like_torch or not actual.is_floating_point():
        return torch.allclose(actual, expected, rtol=1e-4, atol=1e-6, equal_nan=True)
    if not expected.isfinite().all():  # a divergence must show in the compiled graph too
        return not actual.isfinite().all()
    error = (actual - expected).double().norm()
    change = (expected - before).double().norm()
    size = expected.double().norm()
    return bool(error <= TOLERANCE * change + ROUNDING * size + NEGLIGIBLE)


def is_flushing_denormals() -> bool:
    """Whether this thread treats denormals, the floats nearest to zero, as zero."""
    return SMALLEST_DENORMAL / 1.0 == 0.0


class Inference:
    """A compiled network between NumPy arrays. On a GPU, both transfers are in the graph."""

    @torch.no_grad()
    def __init__(
        self, network: Callable[[Tensor], Tensor], example: Tensor, backend: Backend
    ) -> None:
        expected = network(example).cpu()
        inputs = example.cpu()
        outputs = torch.empty_like(expected)
        self.stream = torch.cuda.current_stream() if example.is_cuda else None
        if self.stream:
            inputs = inputs.pin_memory()
            outputs = outputs.pin_memory()
        self.inputs = inputs.numpy()
        self.outputs = outputs.numpy()

        def run() -> None:
            outputs.copy_(network(inputs.to(example.device, non_blocking=True)), non_blocking=True)

        with _as_capture_failure():
            self.run = backend.record(run, [], True)
        outputs.fill_(torch.nan)  # so that a graph that writes nothing fails the check
        actual = self(self.inputs)
        margin = ROUNDING if backend.rounds_like_torch else TOLERANCE  # actions lie in [-1, 1]
        if not np.allclose(actual, expected.numpy(), rtol=1e-4, atol=margin, equal_nan=True):
            raise CaptureFailed("the compiled graph's action differs from the eager action")

    def __call__(self, x: np.ndarray) -> np.ndarray:
        self.inputs[...] = x
        self.run()
        if self.stream:
            self.stream.synchronize()
        return self.outputs.copy()


@contextmanager
def _as_capture_failure() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError, AttributeError, ImportError, TypeError) as error:
        # OSError means that executable memory is refused. The last three would come from a torch
        # whose private parts have moved.
        raise CaptureFailed(str(error).partition("\n")[0]) from error

"""Records a function of fixed shapes with a backend, and checks the recording against it."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rltrain.compiler.program import Function

ATTEMPTS = 4
TOLERANCE = 0.01  # of the change that the function makes
NEGLIGIBLE = 1e-5  # what rounding may leave of terms that should cancel


class Backend(NamedTuple):
    name: str
    # It gets the function, the generators that this draws from, and whether it is opaque: whether
    # it may use operators that write where they do not say, so that their order must be kept.
    record: Callable[[Function, Sequence[torch.Generator], bool], Function]
    rounds_like_torch: bool = True


class CaptureFailed(Exception):
    """The function cannot be recorded, or its recording has another effect."""


class Effects(NamedTuple):
    """All that a function changes."""

    module: nn.Module
    tensors: list[Tensor]
    generators: list[torch.Generator]

    def snapshot(self) -> dict[Any, Any]:
        others = [t.clone() for t in self.tensors] + [g.get_state() for g in self.generators]
        return copy.deepcopy(dict(self.module.state_dict())) | dict(enumerate(others))

    def restore(self, snapshot: dict[Any, Any]) -> None:
        named = {key: value for key, value in snapshot.items() if isinstance(key, str)}
        self.module.load_state_dict(named)
        for i, tensor in enumerate(self.tensors):
            tensor.copy_(snapshot[i])
        for i, generator in enumerate(self.generators, start=len(self.tensors)):
            generator.set_state(snapshot[i])


def capture(function: Function, effects: Effects, backend: Backend, opaque: bool) -> Function:
    """A faster function with the same effects. Capturing itself leaves them as they were."""
    start = effects.snapshot()
    try:
        function()  # its first call may make constants, which must not be taken for scratch
        with _as_capture_failure():
            recorded = backend.record(function, effects.generators, opaque)
        # Other rounding can tip a ReLU over its kink, or a draw to the next row. That is rare, and
        # gone in the next batch, whereas a wrong recording is wrong every time.
        attempts = 1 if backend.rounds_like_torch else ATTEMPTS
        if not any(_agrees(recorded, function, effects, backend) for _ in range(attempts)):
            raise CaptureFailed("a recorded update differs from the eager one")
    finally:
        effects.restore(start)
    return recorded


def _agrees(recorded: Function, function: Function, effects: Effects, backend: Backend) -> bool:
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
    if not expected.isfinite().all():  # it has diverged, which the recording must show too
        return not actual.isfinite().all()
    error, change, size = (
        x.double().norm() for x in (actual - expected, expected - before, expected)
    )
    return bool(error <= TOLERANCE * change + 1e-6 * size + NEGLIGIBLE)


class Inference:
    """A network from host array to host array. On a GPU, both transfers are in the recording."""

    @torch.no_grad()
    def __init__(
        self, network: Callable[[Tensor], Tensor], example: Tensor, backend: Backend
    ) -> None:
        expected = network(example).cpu()
        inputs, outputs = example.cpu(), torch.empty_like(expected)
        self.stream = torch.cuda.current_stream() if example.is_cuda else None
        if self.stream:
            inputs, outputs = inputs.pin_memory(), outputs.pin_memory()
        self.inputs, self.outputs = inputs.numpy(), outputs.numpy()

        def run() -> None:
            outputs.copy_(network(inputs.to(example.device, non_blocking=True)), non_blocking=True)

        with _as_capture_failure():
            self.run = backend.record(run, [], True)
        outputs.fill_(torch.nan)
        margin = 1e-6 if backend.rounds_like_torch else TOLERANCE  # actions lie in [-1, 1]
        if not np.allclose(
            self(self.inputs), expected.numpy(), rtol=1e-4, atol=margin, equal_nan=True
        ):
            raise CaptureFailed("a recorded action differs from the eager one")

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

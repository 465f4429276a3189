"""Runs a function once and records it as a program.

torch hands every operator that it is about to run, autograd's included, to a dispatch mode. The
mode here notes each operator, and where its tensors lie. Operators that only make views are not
recorded, and neither is Python: a number or a branch is frozen as it was. Tensors that the
function makes are scratch memory, so the function must write its results in place.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from rltrain.compiler.program import Buffer, Function, Op, Program, View, substitute

aten = torch.ops.aten
ALLOCATIONS = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty)
# In training, these write to their running mean and variance, though their schemas do not say so.
BATCH_NORMS = (aten.native_batch_norm, aten.cudnn_batch_norm)


class Untraceable(RuntimeError):
    """What the function does next depends on the numbers in a tensor."""


def trace(function: Function) -> Program:
    """Returns the program of one call of the function. That call has its usual effects."""
    with _Tracer() as tracer:
        function()
    buffers = [
        Buffer(storage.nbytes(), storage.device, None if number in tracer.scratch else storage)
        for number, storage in enumerate(tracer.storages)
    ]
    return Program(tracer.ops, buffers)


class _Tracer(TorchDispatchMode):
    """Runs each operator, and records those that compute something."""

    def __init__(self) -> None:
        super().__init__()
        self.ops: list[Op] = []
        self.storages: list[torch.UntypedStorage] = []  # held, so that no address is used twice
        self.numbers: dict[int, int] = {}  # each storage's buffer number, by its address
        self.scratch: set[int] = set()  # the numbers of the buffers that the function made

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, which takes seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        reads: list[View] = []
        inputs, options = substitute((args, kwargs), Tensor, partial(self._view, reads))
        if _has_dynamic_shape(op, reads):
            raise Untraceable("it makes a tensor whose shape depends on the data")
        result = op(*args, **kwargs)
        tensors = result if isinstance(result, tuple | list) else [result]
        if not all(item is None or isinstance(item, Tensor) for item in tensors):
            raise Untraceable("it reads a tensor on the host")
        writes: list[View] = []
        results = substitute(tensors, Tensor, partial(self._view, writes))
        fresh = {view.buffer for view in writes} - {view.buffer for view in reads}
        if fresh:
            self.scratch |= fresh
            if op.overloadpacket in BATCH_NORMS:
                running_mean, running_variance, training = inputs[3:6]
                if training:
                    writes += [view for view in (running_mean, running_variance) if view]
            if op.overloadpacket not in ALLOCATIONS:
                self.ops.append(Op(op, inputs, options, results, reads=reads, writes=writes))
        elif op._schema.is_mutable and torch.Tag.inplace_view not in op.tags:
            # An operator that returns nothing, as fused Adam does, may write to any argument.
            self.ops.append(
                Op(op, inputs, options, results=[], reads=reads, writes=writes or reads)
            )
        return result

    def _view(self, seen: list[View], tensor: Tensor) -> View:
        """Returns the tensor's view, and appends that view to `seen`."""
        storage = tensor.untyped_storage()
        # Empty tensors all lie at address 0, so their identity has to tell them apart.
        address = storage.data_ptr() or -id(storage)
        if address not in self.numbers:
            self.numbers[address] = len(self.storages)
            self.storages.append(storage)
        view = View(
            buffer=self.numbers[address],
            dtype=tensor.dtype,
            offset=int(tensor.storage_offset()),
            shape=tuple(tensor.shape),
            strides=tensor.stride(),
        )
        seen.append(view)
        return view


def _has_dynamic_shape(op: Any, reads: list[View]) -> bool:
    """Whether the shape of the operator's result depends on the numbers in a tensor."""
    if op is aten.index.Tensor:  # torch tags all indexing as dynamic, but only that by a mask is
        return any(view.dtype == torch.bool for view in reads)
    return torch.Tag.dynamic_output_shape in op.tags

"""Runs a function once and records it as a program.

torch hands every operator that it is about to run, autograd's included, to a dispatch mode. The
mode here notes where each tensor lies. Operators that only make views leave no trace, and neither
does Python: a number or a branch is frozen as it was. Tensors that the function makes are
scratch, so it must write its results in place.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from rltrain.compiler.program import Buffer, Function, Op, Program, View, substitute

aten = torch.ops.aten
ALLOCATIONS = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty)
BATCH_NORMS = (aten.native_batch_norm, aten.cudnn_batch_norm)  # they write to two arguments, unsaid


class Untraceable(RuntimeError):
    """What the function does next depends on the numbers in a tensor."""


def trace(function: Function) -> Program:
    with _Tracer() as tracer:
        function()
    buffers = [
        Buffer(storage.nbytes(), storage.device, None if number in tracer.scratch else storage)
        for number, storage in enumerate(tracer.storages)
    ]
    return Program(tracer.ops, buffers)


class _Tracer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.ops: list[Op] = []
        self.storages: list[torch.UntypedStorage] = []  # held, so that no address is used twice
        self.numbers: dict[int, int] = {}  # of the storages, by address
        self.scratch: set[int] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, which takes seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        reads: list[View] = []
        inputs, options = substitute((args, kwargs or {}), Tensor, partial(self._view, reads))
        has_mask = any(view.dtype == torch.bool for view in reads)
        if torch.Tag.dynamic_output_shape in op.tags and (has_mask or op is not aten.index.Tensor):
            raise Untraceable("it makes a tensor whose shape depends on the data")
        result = op(*args, **(kwargs or {}))
        tensors = result if isinstance(result, tuple | list) else [result]
        if not all(item is None or isinstance(item, Tensor) for item in tensors):
            raise Untraceable("it reads a tensor on the host")
        writes: list[View] = []
        results = substitute(tensors, Tensor, partial(self._view, writes))
        if fresh := {view.buffer for view in writes} - {view.buffer for view in reads}:
            self.scratch |= fresh
            if op.overloadpacket in BATCH_NORMS and args[5]:  # that is, in training
                writes += [statistics for statistics in inputs[3:5] if statistics]
            if op.overloadpacket not in ALLOCATIONS:
                self.ops.append(Op(op, inputs, options, results, reads, writes))
        elif op._schema.is_mutable and torch.Tag.inplace_view not in op.tags:
            # An operator that returns nothing, as fused Adam does, may write to any argument.
            self.ops.append(Op(op, inputs, options, [], reads, writes or reads))
        return result

    def _view(self, seen: list[View], tensor: Tensor) -> View:
        storage = tensor.untyped_storage()
        # Empty tensors all lie at address 0, and yet are not one.
        number = self.numbers.setdefault(storage.data_ptr() or -id(storage), len(self.storages))
        if number == len(self.storages):
            self.storages.append(storage)
        offset = int(tensor.storage_offset())
        seen.append(View(number, tensor.dtype, offset, tuple(tensor.shape), tensor.stride()))
        return seen[-1]

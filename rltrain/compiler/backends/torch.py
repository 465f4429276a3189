"""Runs a program by calling torch's operators one after another, into fixed memory.

That skips Python's modules, autograd, every view and nearly every allocation, and gives the very
bits of the recorded function.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from rltrain.compiler.capture import Backend
from rltrain.compiler.program import Function, Program, View, reuse_scratch, substitute
from rltrain.compiler.trace import trace

Call = Callable[[], Any]
# Inference mode makes each operator a little quicker, but entering it takes longer than it saves
# on a program with no more operators than this.
FEW = 8
COPIES = (torch.ops.aten._to_copy, torch.ops.aten.clone)
PLACEMENT = ("dtype", "layout", "device", "pin_memory")  # an `out` tensor says all this


def record(function: Function, generators: Sequence[torch.Generator], opaque: bool) -> Function:
    """Returns a function that replays the traced operators in their order."""
    calls = run_and_bind(reuse_scratch(trace(function)))

    def run() -> None:
        for call in calls:
            call()

    return run


TORCH = Backend("torch", record)


def run_and_bind(program: Program) -> list[Call]:
    """Runs the program once, and returns the calls that run it again."""
    if len(program.ops) <= FEW:
        return _bind_all(program)
    calls = bind(program)

    def run() -> None:
        with torch.inference_mode():
            for call in calls:
                call()

    return [run]


@torch.inference_mode()
def bind(program: Program) -> list[Call]:
    """Returns a call for each operator, to be run in inference mode."""
    return _bind_all(program)


def _bind_all(program: Program) -> list[Call]:
    """Allocates the scratch buffers, runs each operator once, and returns a call for each."""

    @cache
    def memory(number: int) -> torch.UntypedStorage:
        size, device, storage = program.buffers[number]
        return torch.UntypedStorage(size, device=device) if storage is None else storage

    def tensor(view: View) -> Tensor:
        storage = memory(view.buffer)
        empty = torch.empty(0, dtype=view.dtype, device=storage.device)
        return empty.set_(storage, view.offset, view.shape, view.strides)

    calls = []
    for op in program.ops:
        args, kwargs, results = substitute((op.args, op.kwargs, op.results), View, tensor)
        calls.append(_bind(op.operator, args, kwargs, results))
    return calls


def _bind(op: Any, args: list[Any], kwargs: dict[str, Any], results: list[Any]) -> Call:
    """Runs the operator once, and returns the quickest way to run it again."""
    *shortcuts, surest = _spellings(op, args, kwargs, results)
    for call in shortcuts:
        with suppress(TypeError):  # this spelling does not take these arguments
            call()
            return call
    surest()
    return surest


def _spellings(
    op: Any, args: list[Any], kwargs: dict[str, Any], results: list[Any]
) -> Iterator[Call]:
    """Yields the ways to call the operator, the quickest first. The last one always works.

    A tensor's methods and torch's functions cost half as much to call as an operator.
    """
    name = op.overloadpacket.__name__
    if not results:  # the operator works in place
        method = getattr(args[0], name, None)
        if method:
            yield partial(method, *args[1:], **kwargs)
        yield partial(op, *args, **kwargs)
        return

    variant = _out_variant(op)
    if op.overloadpacket in COPIES:
        yield partial(results[0].copy_, args[0])
    # A loss resizes its `out` while it works, which a view of scratch memory does not allow.
    elif variant and len(results) == 1 and "_loss" not in name:
        names = [argument.name for argument in variant._schema.arguments]
        out_name = names[-1]
        kept = {key: value for key, value in kwargs.items() if key in names}
        function = getattr(torch._C._VariableFunctions, name, None)
        if function:
            yield partial(function, *args, **kept, out=results[0])
        yield partial(variant, *args, **kept, **{out_name: results[0]})

    def compute_and_copy() -> None:
        values = op(*args, **kwargs)
        if len(results) == 1:
            values = [values]
        for result, value in zip(results, values, strict=True):
            if result is not None:
                result.copy_(value)

    yield compute_and_copy


@cache
def _out_variant(op: Any) -> Any:
    """Returns the overload that writes its results into given tensors, if there is one."""

    def signature(overload: Any) -> list[tuple[str, str]]:
        inputs = [a for a in overload._schema.arguments if not a.is_out and a.name not in PLACEMENT]
        return [(argument.name, str(argument.type)) for argument in inputs]

    for name in op.overloadpacket.overloads():
        other = getattr(op.overloadpacket, name)
        if any(a.is_out for a in other._schema.arguments) and signature(other) == signature(op):
            return other
    return None

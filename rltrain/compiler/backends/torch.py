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

from rltrain.compiler.passes import reuse_scratch
from rltrain.compiler.program import Function, Program, View, substitute
from rltrain.compiler.trace import trace

Call = Callable[[], Any]
FEW = 8  # operators
COPIES = (torch.ops.aten._to_copy, torch.ops.aten.clone)
PLACEMENT = ("dtype", "layout", "device", "pin_memory")  # an `out` tensor says all this


def record(function: Function, generators: Sequence[torch.Generator], opaque: bool) -> Function:
    run = on_first_call(reuse_scratch(trace(function)))
    run()
    return run


def on_first_call(program: Program) -> Function:
    """Runs the program. Binding runs it too, so that waits until its inputs are ready."""
    calls: list[Call] = []

    def run() -> None:
        with torch.inference_mode():
            for call in calls:
                call()
        if not calls:
            calls.extend(bind(program))

    def run_few() -> None:
        """Entering inference mode would take longer than it saves."""
        for call in calls:
            call()
        if not calls:
            calls.extend(_bind_all(program))

    return run if len(program.ops) > FEW else run_few


@torch.inference_mode()
def bind(program: Program) -> list[Call]:
    return _bind_all(program)


def _bind_all(program: Program) -> list[Call]:
    """Allocates the scratch buffers and returns a call for each operator. It runs each once."""

    @cache
    def memory(number: int) -> torch.UntypedStorage:
        size, device, storage = program.buffers[number]
        return torch.UntypedStorage(size, device=device) if storage is None else storage

    def tensor(view: View) -> Tensor:
        storage = memory(view.buffer)
        empty = torch.empty(0, dtype=view.dtype, device=storage.device)
        return empty.set_(storage, view.offset, view.shape, view.strides)

    return [
        _bind(op.operator, *substitute((op.args, op.kwargs, op.results), View, tensor))
        for op in program.ops
    ]


def _bind(op: Any, args: list[Any], kwargs: dict[str, Any], new: list[Any]) -> Call:
    """Runs the call once, and returns the quickest way to run it again."""
    *shortcuts, surest = _spellings(op, args, kwargs, new)
    for call in shortcuts:
        with suppress(TypeError):  # it does not take these arguments
            call()
            return call
    surest()
    return surest


def _spellings(op: Any, args: list[Any], kwargs: dict[str, Any], new: list[Any]) -> Iterator[Call]:
    """A tensor's methods and torch's functions cost half as much to call as an operator."""
    name = op.overloadpacket.__name__
    if not new:
        if method := getattr(args[0], name, None):
            yield partial(method, *args[1:], **kwargs)
        yield partial(op, *args, **kwargs)
        return
    if op.overloadpacket in COPIES:
        yield partial(new[0].copy_, args[0])
    # A loss resizes its `out` while it works, which a view of scratch memory does not allow.
    elif (variant := _out_variant(op)) and len(new) == 1 and "_loss" not in name:
        *_, out = names = [argument.name for argument in variant._schema.arguments]
        kept = {key: value for key, value in kwargs.items() if key in names}
        if function := getattr(torch._C._VariableFunctions, name, None):
            yield partial(function, *args, **kept, out=new[0])
        yield partial(variant, *args, **kept, **{out: new[0]})

    def compute_and_copy() -> None:
        results = op(*args, **kwargs)
        for home, result in zip(new, [results] if len(new) == 1 else results, strict=True):
            if home is not None:
                home.copy_(result)

    yield compute_and_copy


@cache
def _out_variant(op: Any) -> Any:
    """The overload that writes its results into given tensors, if there is one."""

    def signature(overload: Any) -> list[tuple[str, str]]:
        inputs = [a for a in overload._schema.arguments if not a.is_out and a.name not in PLACEMENT]
        return [(argument.name, str(argument.type)) for argument in inputs]

    for name in op.overloadpacket.overloads():
        other = getattr(op.overloadpacket, name)
        if any(a.is_out for a in other._schema.arguments) and signature(other) == signature(op):
            return other
    return None

"""Records the operators that a function calls, so that they can be run again without it.

That skips Python's modules, autograd, every view and nearly every allocation.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

Step = Callable[[], Any]
aten = torch.ops.aten
COPIES = (aten._to_copy, aten.clone)
ALLOCATIONS = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty)
PLACEMENT = ("dtype", "layout", "device", "pin_memory")  # an `out` tensor says all this


class _Place(NamedTuple):
    """Where a tensor lay when it was recorded."""

    storage: int
    dtype: torch.dtype
    geometry: tuple[Any, ...]
    start: int  # addresses
    end: int


class _Call(NamedTuple):
    op: Any
    args: list[Any]
    kwargs: dict[str, Any]
    new: list[_Place | None]  # the results, unless it works in place
    uses: list[_Place]
    writes: list[_Place]


class Recording(TorchDispatchMode):
    """Records inside `with`. Tensors made there are scratch: write results in place."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self.storages: dict[int, torch.UntypedStorage] = {}  # held, so no address is used twice
        self.scratch: set[int] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, which takes seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        uses: list[_Place] = []
        inputs, options = _map((args, kwargs or {}), Tensor, partial(self._place, uses))
        result = op(*args, **(kwargs or {}))
        results = result if isinstance(result, tuple | list) else [result]
        if not all(item is None or isinstance(item, Tensor) for item in results):
            raise RuntimeError(f"{op} reads a tensor on the host")
        made: list[_Place] = []
        new = _map(results, Tensor, partial(self._place, made))
        if fresh := {place.storage for place in made} - {place.storage for place in uses}:
            self.scratch |= fresh
            if op.overloadpacket not in ALLOCATIONS:
                self.calls.append(_Call(op, inputs, options, new, uses + made, made))
        elif op._schema.is_mutable and torch.Tag.inplace_view not in op.tags:
            # An operator that returns nothing, as fused Adam does, may write to any argument.
            self.calls.append(_Call(op, inputs, options, [], uses, made or uses))
        return result

    def _place(self, seen: list[_Place], tensor: Tensor) -> _Place:
        storage, shape, strides = tensor.untyped_storage(), tuple(tensor.shape), tensor.stride()
        self.storages[storage.data_ptr()] = storage
        reach = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        span = (tensor.data_ptr(), tensor.data_ptr() + reach * tensor.element_size())
        geometry = (tensor.storage_offset(), shape, strides)
        seen.append(_Place(storage.data_ptr(), tensor.dtype, geometry, *span))
        return seen[-1]

    def steps(self, reuse_memory: bool) -> list[Step]:
        """Runs each once. Reusing dead scratch memory keeps it cached, but fixes the order."""
        last_use = {place.storage: i for i, call in enumerate(self.calls) for place in call.uses}
        free: dict[int, list[torch.UntypedStorage]] = defaultdict(list)
        placed: set[int] = set()
        homes, steps = dict(self.storages), []

        def tensor(place: _Place) -> Tensor:
            home = homes[place.storage]
            return torch.empty(0, dtype=place.dtype, device=home.device).set_(home, *place.geometry)

        for i, call in enumerate(self.calls):
            scratch = {place.storage for place in call.uses} & self.scratch
            for address in scratch - placed:
                if spares := free[homes[address].nbytes()]:
                    homes[address] = spares.pop()
                placed.add(address)
            steps.append(_bind(call.op, *_map(call[1:4], _Place, tensor)))
            for address in scratch:
                if reuse_memory and last_use[address] == i:
                    free[homes[address].nbytes()].append(homes[address])
        return steps

    def dependencies(self) -> list[set[int]]:
        """For each step, the earlier ones that it must follow."""
        history: dict[int, list[tuple[int, _Place, bool]]] = defaultdict(list)
        needs: list[set[int]] = [set() for _ in self.calls]
        for i, call in enumerate(self.calls):
            for place in call.uses:
                writes = place in call.writes
                for j, other, wrote in history[place.storage]:
                    overlap = place.start < other.end and other.start < place.end
                    if j < i and (writes or wrote) and overlap:
                        needs[i].add(j)
                history[place.storage].append((i, place, writes))
        return needs


def _bind(op: Any, args: list[Any], kwargs: dict[str, Any], new: list[Any]) -> Step:
    """Runs the call once, and returns the quickest way to run it again."""
    *shortcuts, surest = _spellings(op, args, kwargs, new)
    for step in shortcuts:
        with suppress(TypeError):  # it does not take these arguments
            step()
            return step
    surest()
    return surest


def _spellings(op: Any, args: list[Any], kwargs: dict[str, Any], new: list[Any]) -> Iterator[Step]:
    """A tensor's methods and torch's functions cost half as much to call as an operator."""
    name = op.overloadpacket.__name__
    if not new:
        if method := getattr(args[0], name, None):
            yield partial(method, *args[1:], **kwargs)
        yield partial(op, *args, **kwargs)
        return
    if op.overloadpacket in COPIES:
        yield partial(new[0].copy_, args[0])
    elif (variant := _out_variant(op)) and len(new) == 1:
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


def _map(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, dict):
        return {key: _map(item, kind, change) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [_map(item, kind, change) for item in value]
    return value

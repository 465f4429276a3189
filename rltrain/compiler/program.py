"""A recorded function as plain data: a list of operators over views of numbered buffers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

Function = Callable[[], None]  # what is recorded, and what a backend returns in its place


class Buffer(NamedTuple):
    """A block of memory. It is scratch, which a backend may put anywhere, if it has no storage."""

    size: int  # in bytes
    device: torch.device
    storage: torch.UntypedStorage | None  # of a tensor that lives outside the program


class View(NamedTuple):
    """A tensor's place in a buffer. The offset and the strides count elements."""

    buffer: int
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def span(self) -> range:
        """The bytes from its first element to its last."""
        steps = zip(self.shape, self.strides, strict=True)
        end = self.offset + 1 + sum((size - 1) * stride for size, stride in steps)
        return range(self.offset * self.dtype.itemsize, end * self.dtype.itemsize)

    def overlaps(self, other: "View") -> bool:
        if self.buffer != other.buffer:
            return False
        mine, theirs = self.span, other.span
        return mine.start < theirs.stop and theirs.start < mine.stop


class Op(NamedTuple):
    """One call of a torch operator, with a View in place of each tensor."""

    operator: Any
    args: list[Any]
    kwargs: dict[str, Any]
    results: list[View | None]  # empty if it works in place
    reads: list[View]
    writes: list[View]


class Program(NamedTuple):
    ops: list[Op]
    buffers: list[Buffer]


def substitute(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """`value` with each item of type `kind` changed, however deep in lists and dicts it lies."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, dict):
        return {key: substitute(item, kind, change) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [substitute(item, kind, change) for item in value]
    return value

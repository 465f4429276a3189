"""What rltrain takes from a step's `info`."""

from collections.abc import Iterator, Mapping, Sequence
from math import isfinite
from typing import Any

import numpy as np

from rltrain.support.errors import BadInput, suggest

LEFT_OUT = object()
DEEPEST = 8  # levels of nesting, which also ends an info that holds itself


class Infos:
    """Those of one step, for each copy."""

    def __init__(self, infos: Sequence[dict[str, Any]]) -> None:
        self.infos = infos

    def of(self, copy: int) -> dict[str, Any]:
        return self.infos[copy]

    def totals(self) -> Iterator[tuple[str, float, int]]:
        """The name of a number, a sum of its values, and their count. A name may come again."""
        for info in filter(None, self.infos):
            for name, value in numbers(info):
                yield name, value, 1

    def column(self, name: str) -> np.ndarray:
        """That number for each copy, or NaN. `name` is as `totals` gives it."""
        return np.array([dict(numbers(info or {})).get(name, np.nan) for info in self.infos], float)

    def kept(self, names: Sequence[str], is_step: np.ndarray) -> np.ndarray:
        """A column for each name in env.keep_info."""
        columns = np.column_stack([self.column(f"info/{name}") for name in names])
        for name, column in zip(names, columns[is_step].T, strict=True):
            if not np.isfinite(column).all():
                known = {tag.removeprefix("info/") for tag, *_ in self.totals()}
                raise BadInput(
                    f"env.keep_info names {name}, but a step's info has no such finite number. "
                    f"Give it at every step. {suggest(name, known - {name})}"
                )
        return np.nan_to_num(columns)


def success(info: Mapping[str, Any]) -> bool | None:
    """What a step says of its success, if anything."""
    flag = info.get("is_success", info.get("success"))
    return None if flag is None else bool(np.all(flag))


def numbers(info: Mapping[str, Any], prefix: str = "info") -> Iterator[tuple[str, float]]:
    """Each finite number in a plain info, under a name such as info/motor/current."""
    for key, value in info.items():
        if isinstance(value, np.ndarray) and value.size == 1:
            value = value.item()
        if isinstance(value, float | int) and isfinite(value):
            yield f"{prefix}/{key}", value
        elif isinstance(value, dict):
            yield from numbers(value, f"{prefix}/{key}")


def plain(info: Mapping[Any, Any], depth: int = 0) -> dict[str, Any]:
    """A copy of the entries that can be saved and sent between processes."""
    return {
        key.encode(errors="replace").decode(): copy
        for key, value in info.items()
        if isinstance(key, str) and (copy := _plain(value, depth)) is not LEFT_OUT
    }


def _plain(value: Any, depth: int) -> Any:
    if isinstance(value, float | np.floating):
        return float(value)
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value) if abs(value) < 2**64 else LEFT_OUT
    if isinstance(value, str):
        return str.__str__(value)  # the text itself, also of an enum
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return np.array(value, f"{value.dtype.kind}{min(value.itemsize, 8)}")  # in native order
    if isinstance(value, Mapping) and depth < DEEPEST:
        return plain(value, depth + 1)
    if isinstance(value, list | tuple) and depth < DEEPEST:
        items = [_plain(item, depth + 1) for item in value]
        return LEFT_OUT if any(item is LEFT_OUT for item in items) else items
    return LEFT_OUT

"""What rltrain takes from the `info` of a batch.

What rltrain takes from a step's `info`.
"""

from collections.abc import Iterator, Mapping, Sequence
from math import isfinite
from numbers import Real
from typing import Any

import numpy as np

from rltrain.envs.wrappers import FINAL_KEYS
from rltrain.support.arrays import on_host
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

    def kept(self, names: Sequence[str], valid: np.ndarray) -> np.ndarray:
        """A column for each name in env.keep_info."""
        columns = np.column_stack([self.column(f"info/{name}") for name in names])
        for name, column in zip(names, columns[valid].T, strict=True):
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


FINAL, SUCCESS = (*FINAL_KEYS, "final_info"), ("is_success", "success")


class BatchInfos(Infos):
    """Of a batch, whose entries have a row for each copy, and perhaps a mask under `_NAME`."""

    def __init__(self, info: Mapping[str, Any], valid: np.ndarray, ended: np.ndarray) -> None:
        """Where an episode has `ended` and a new one begun, its own entries are in final_info."""
        final, outer = info.get("final_info"), {k: v for k, v in info.items() if k not in FINAL}
        self.sources: list[tuple[Mapping[str, Any], np.ndarray]] = [(outer, valid)]
        if isinstance(final, Mapping):
            self.sources = [(outer, valid & ~ended), (final, valid & ended)]
        elif final is not None:  # an older layout, with a dict for each copy
            self.sources = [(outer, valid & ~ended)]
            for copy in (valid & ended).nonzero()[0]:
                self.sources.append((final[copy] or {}, np.arange(len(ended)) == copy))

    def of(self, copy: int) -> dict[str, Any]:
        for info, rows in self.sources:
            if rows[copy] and info:
                return plain(_row_of(info, copy, len(rows)))
        return {}

    def totals(self) -> Iterator[tuple[str, float, int]]:
        for info, rows in self.sources:
            for name, values, given in _columns(info, rows, "info"):
                if len(finite := values[given & np.isfinite(values)]):
                    yield name, float(finite.sum()), len(finite)

    def column(self, name: str) -> np.ndarray:
        column = np.full(len(self.sources[0][1]), np.nan)
        for info, rows in self.sources:
            for _, values, given in (c for c in _columns(info, rows, "info") if c[0] == name):
                column[given] = values[given]
        return column

    def success(self) -> np.ndarray:
        """What each copy says of its success: 0, 1, or NaN for nothing."""
        flags = np.full(len(self.sources[0][1]), np.nan)
        for info, rows in self.sources:
            for key in SUCCESS[::-1]:
                said = {name: info[name] for name in (key, f"_{key}") if name in info}
                for _, values, given in _columns(said, rows, ""):
                    flags[given] = values[given] != 0
        return flags


def _columns(
    info: Mapping[str, Any], rows: np.ndarray, prefix: str
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Each entry that has one number for each copy, or one for all, and where it is given."""
    shapes = (), rows.shape, (len(rows), 1)
    for key, value in _entries(info):
        if isinstance(value, Mapping):
            yield from _columns(value, rows & _mask(info, key), f"{prefix}/{key}")
            continue
        fits = isinstance(value, Real) or getattr(value, "shape", None) in shapes
        if fits and (values := on_host(value)).dtype.kind in "biuf":
            column = np.broadcast_to(values.reshape(-1), rows.shape).astype(float)
            yield f"{prefix}/{key}", column, rows & _mask(info, key)


def _row_of(info: Mapping[str, Any], copy: int, size: int) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for key, value in _entries(info):
        if not np.broadcast_to(_mask(info, key), size)[copy]:
            continue
        if isinstance(value, Mapping):
            row[key] = _row_of(value, copy, size)
        elif tuple(getattr(value, "shape", ()))[:1] != (size,):  # it is one for all
            row[key] = on_host(value) if hasattr(value, "detach") else value
        else:
            row[key] = on_host(value[copy]) if hasattr(value, "detach") else value[copy]
    return row


def _mask(info: Mapping[str, Any], key: str) -> np.ndarray:
    return on_host(info.get(f"_{key}", True))


def _entries(info: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    return ((k, v) for k, v in info.items() if isinstance(k, str) and not k.startswith("_"))

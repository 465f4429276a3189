"""What rltrain takes from the `info` of a batch."""

from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np

from rltrain.plants.info import Infos, plain
from rltrain.plants.wrappers import FINAL_KEYS
from rltrain.support.arrays import on_host

FINAL, SUCCESS = (*FINAL_KEYS, "final_info"), ("is_success", "success")


class BatchInfos(Infos):
    """Of a batch, whose entries have a row for each copy, and perhaps a mask under `_NAME`."""

    def __init__(self, info: Mapping[str, Any], is_step: np.ndarray, ended: np.ndarray) -> None:
        """Where an episode has `ended` and a new one begun, its own entries are in final_info."""
        final, outer = info.get("final_info"), {k: v for k, v in info.items() if k not in FINAL}
        self.sources: list[tuple[Mapping[str, Any], np.ndarray]] = [(outer, is_step)]
        if isinstance(final, Mapping):
            self.sources = [(outer, is_step & ~ended), (final, is_step & ended)]
        elif final is not None:  # an older layout, with a dict for each copy
            self.sources = [(outer, is_step & ~ended)]
            for copy in (is_step & ended).nonzero()[0]:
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

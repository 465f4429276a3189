"""Reads a step's `info`: its numbers, its success flag and an episode's last observation."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from math import isfinite
from numbers import Real
from typing import Any

import numpy as np

from rltrain.support.arrays import on_host
from rltrain.support.errors import BadInput, suggest

# An environment that resets itself leaves its last observation under one of these keys. They are
# Gymnasium's name, its older name, and Stable-Baselines3's.
FINAL_OBS_KEYS = ("final_obs", "final_observation", "terminal_observation")
DEEPEST = 8  # Deeper nesting is dropped, which also ends an info that contains itself.
LEFT_OUT = object()  # This marks a value that cannot be saved.


class Infos(ABC):
    """The infos of one step of several environments. A number is named like info/motor/current."""

    @abstractmethod
    def of(self, index: int) -> dict[str, Any]:
        """Returns one environment's info, as plain data."""

    @abstractmethod
    def totals(self) -> Iterator[tuple[str, float, int]]:
        """Yields a number's name, a sum of its values and their count. A name may come again."""

    @abstractmethod
    def column(self, name: str) -> np.ndarray:
        """Returns the named number for each environment, with NaN where it is missing."""

    def kept(self, names: Sequence[str], valid: np.ndarray) -> np.ndarray:
        """Returns a column for each name in `env.keep_info`, which every valid step must give."""
        columns = np.column_stack([self.column(f"info/{name}") for name in names])
        for name, column in zip(names, columns[valid].T, strict=True):
            if not np.isfinite(column).all():
                known = {tag.removeprefix("info/") for tag, _, _ in self.totals()}
                raise BadInput(
                    f"env.keep_info names {name}, but a step's info has no finite number of that "
                    f"name. Return the number at every step. {suggest(name, known - {name})}"
                )
        return np.nan_to_num(columns)


def success(info: Mapping[str, Any]) -> bool | None:
    """Returns the success flag of one environment's step, if it has one."""
    flag = info.get("is_success", info.get("success"))
    return None if flag is None else bool(np.all(flag))


def final_observation(info: Mapping[str, Any]) -> Any:
    """Returns the last observation that an environment left when it reset itself, or None."""
    return next((info[key] for key in FINAL_OBS_KEYS if info.get(key) is not None), None)


def before_self_reset(obs: Any, info: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Returns an episode's true last observation and info, also if the environment has reset."""
    final_obs = final_observation(info)
    if final_obs is None:
        return obs, info
    return final_obs, _without_finals(info) | dict(info.get("final_info") or {})


def _without_finals(info: Mapping[str, Any]) -> dict[str, Any]:
    finals = (*FINAL_OBS_KEYS, "final_info")
    return {key: value for key, value in info.items() if key not in finals}


def numbers(info: Mapping[str, Any], prefix: str = "info") -> Iterator[tuple[str, float]]:
    """Yields each finite number in a plain info, under a name such as info/motor/current."""
    for key, value in info.items():
        if isinstance(value, np.ndarray) and value.size == 1:
            value = value.item()
        if isinstance(value, float | int) and isfinite(value):
            yield f"{prefix}/{key}", value
        elif isinstance(value, dict):
            yield from numbers(value, f"{prefix}/{key}")


def plain(info: Mapping[Any, Any], depth: int = 0) -> dict[str, Any]:
    """Returns a copy of the entries that can be saved and sent between processes."""
    entries = {}
    for key, value in info.items():
        copied = _plain_value(value, depth) if isinstance(key, str) else LEFT_OUT
        if copied is not LEFT_OUT:
            entries[key.encode(errors="replace").decode()] = copied
    return entries


def _plain_value(value: Any, depth: int) -> Any:
    if isinstance(value, float | np.floating):
        return float(value)
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value) if abs(value) < 2**64 else LEFT_OUT
    if isinstance(value, str):
        return str.__str__(value)  # str() would give an enum's name in place of its text.
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        # The copy has the machine's byte order, and at most 64 bits to an entry.
        return np.array(value, f"{value.dtype.kind}{min(value.itemsize, 8)}")
    if isinstance(value, Mapping) and depth < DEEPEST:
        return plain(value, depth + 1)
    if isinstance(value, list | tuple) and depth < DEEPEST:
        items = [_plain_value(item, depth + 1) for item in value]
        return LEFT_OUT if any(item is LEFT_OUT for item in items) else items
    return LEFT_OUT


class VectorInfos(Infos):
    """A vector environment's info, in which an entry has a row for each environment.

    An entry `NAME` may have a mask `_NAME`, which says which environments gave it. Where an episode
    has ended and the next has begun, the ended episode's entries are under `final_info`.
    """

    def __init__(self, info: Mapping[str, Any], valid: np.ndarray, ended: np.ndarray) -> None:
        self.size = len(valid)
        final = info.get("final_info")
        current = valid if final is None else valid & ~ended
        # A source is an info, and a mask of the environments whose step it describes.
        self.sources: list[tuple[Mapping[str, Any], np.ndarray]]
        self.sources = [(_without_finals(info), current)]
        if isinstance(final, Mapping):
            self.sources.append((final, valid & ended))
        elif final is not None:  # An older layout has a dict for each environment.
            for index in np.flatnonzero(valid & ended):
                self.sources.append((final[index] or {}, np.arange(self.size) == index))

    def of(self, index: int) -> dict[str, Any]:
        for info, mask in self.sources:
            if mask[index] and info:
                return plain(_info_of_one(info, index, self.size))
        return {}

    def totals(self) -> Iterator[tuple[str, float, int]]:
        for name, values, given in self._all_columns():
            finite = values[given & np.isfinite(values)]
            if len(finite):
                yield name, float(finite.sum()), len(finite)

    def column(self, name: str) -> np.ndarray:
        column = np.full(self.size, np.nan)
        for found, values, given in self._all_columns():
            if found == name:
                column[given] = values[given]
        return column

    def success(self) -> np.ndarray:
        """Returns each environment's success flag as 0 or 1, or NaN where it has none."""
        flags = np.full(self.size, np.nan)
        for info, mask in self.sources:
            for key in ("success", "is_success"):  # The later key wins.
                entry = {name: info[name] for name in (key, f"_{key}") if name in info}
                for _, values, given in _columns(entry, mask, "info"):
                    flags[given] = values[given] != 0
        return flags

    def _all_columns(self) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        for info, mask in self.sources:
            yield from _columns(info, mask, "info")


def _columns(
    info: Mapping[str, Any], mask: np.ndarray, prefix: str
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yields the name, values and mask of each entry with a number for each environment, or all."""
    shapes = [(), mask.shape, (len(mask), 1)]
    for key, value in _entries(info):
        if isinstance(value, Mapping):
            yield from _columns(value, mask & _mask(info, key), f"{prefix}/{key}")
        elif isinstance(value, Real) or getattr(value, "shape", None) in shapes:
            values = on_host(value)
            if values.dtype.kind in "biuf":
                column = np.broadcast_to(values.reshape(-1), mask.shape).astype(float)
                yield f"{prefix}/{key}", column, mask & _mask(info, key)


def _info_of_one(info: Mapping[str, Any], index: int, size: int) -> dict[str, Any]:
    own: dict[str, Any] = {}
    for key, value in _entries(info):
        if not np.broadcast_to(_mask(info, key), size)[index]:
            continue
        if isinstance(value, Mapping):
            own[key] = _info_of_one(value, index, size)
            continue
        has_rows = tuple(getattr(value, "shape", ()))[:1] == (size,)
        entry = value[index] if has_rows else value
        own[key] = on_host(entry) if hasattr(value, "detach") else entry
    return own


def _mask(info: Mapping[str, Any], key: str) -> np.ndarray:
    return on_host(info.get(f"_{key}", True))


def _entries(info: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields the entries of a vector environment's info, without their masks."""
    for key, value in info.items():
        if isinstance(key, str) and not key.startswith("_"):
            yield key, value

"""Maps flat actions in [-1, 1] to the environment's shape, bounds and type."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from rltrain.support.arrays import Array, beside, copied, library_of, limited
from rltrain.support.errors import BadInput, RunFailed

UNBOUNDED = 1e18  # bounds beyond this stand for "no bound", as the largest float32 or int64 do
SATURATED = 0.99  # an action beyond this, of [-1, 1], counts as at its bound


class Actions:
    def __init__(self, low: np.ndarray, high: np.ndarray, layout: Any = None) -> None:
        """A Dict or a Tuple of Boxes has flat bounds, and a `layout` that says where each lies."""
        self.low, self.high, self.layout = low, high, layout
        self.size = low.size
        self.flat_low, self.flat_high = (b.astype(np.float64).ravel() for b in (low, high))
        self.centre = (self.flat_high + self.flat_low) / 2
        self.radius = (self.flat_high - self.flat_low) / 2

    @classmethod
    def of(cls, space: spaces.Space, low: Any = None, high: Any = None) -> "Actions":
        """`low` and `high` narrow the space's own bounds."""
        layout = _layout(space)
        flat = space if isinstance(space, spaces.Box) or not layout else spaces.flatten_space(space)
        if not layout or not isinstance(flat, spaces.Box):
            raise BadInput(
                f"The action space is {space}, which is discrete or mixed, not continuous. "
                "rltrain needs a Box of floats, or a Dict or Tuple of such: choose another "
                "environment (Pendulum-v1, say), or convert this one's actions with env.wrappers."
            )
        low = _bound(flat, flat.low, low, "env.action_low")
        high = _bound(flat, flat.high, high, "env.action_high")
        for dimension, (lo, hi) in enumerate(zip(low.flat, high.flat, strict=True)):
            if max(abs(float(lo)), abs(float(hi))) >= UNBOUNDED:
                raise BadInput(
                    f"Action dimension {dimension} is unbounded: it runs from {lo:g} to {hi:g}. "
                    "Give the range to explore with env.action_low and env.action_high, "
                    "each one number or a list."
                )
            if lo > hi:
                raise BadInput(
                    f"env.action_low ({lo:g}) is above env.action_high ({hi:g}) "
                    f"in dimension {dimension}. Swap them."
                )
        return cls(low, high, None if flat is space else layout)

    def scale(self, actions: Array) -> Array:
        """From rows in [-1, 1] to rows in the plant's units."""
        if not isinstance(actions, np.ndarray):
            constants = np.array([self.centre, self.radius, *self.float32_bounds()], np.float32)
            centre, radius, low, high = beside(constants, actions)
            return (centre + radius * actions).clamp(low, high)
        return self.clip(self.centre + self.radius * actions)

    def clip(self, in_units: np.ndarray) -> np.ndarray:
        """Rows that lie within the bounds, and have the plant's type."""
        return limited(in_units, self.flat_low, self.flat_high).astype(self.low.dtype)

    def shaped(self, in_units: Array) -> Any:
        """A row, or several, as the plant takes them. It is a copy, which the plant may edit."""
        copy = copied(in_units)
        if self.layout:
            return _nested(self.layout, copy)[0]
        return copy if self.low.ndim == 1 else copy.reshape((*copy.shape[:-1], *self.low.shape))

    def joined(self, action: Any) -> Any:
        """One row from the parts of a Dict or a Tuple."""
        return np.concatenate(_parts(self.layout, action)) if self.layout else action

    def part_names(self) -> list[str]:
        """Of a Dict or a Tuple, in their flat order."""
        return list(_names(self.layout, "action")) if self.layout else []

    def has_bounds_of(self, other: "Actions") -> bool:
        """To float32's precision, and whatever the shape."""
        mine, theirs = (np.array([a.flat_low, a.flat_high], np.float32) for a in (self, other))
        return np.array_equal(mine, theirs)

    def float32_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Rounded inwards, so that float32 actions stay within float64 bounds."""
        low, high = self.flat_low.astype(np.float32), self.flat_high.astype(np.float32)
        low = np.where(low < self.flat_low, np.nextafter(low, high), low)
        return low, np.where(high > self.flat_high, np.nextafter(high, low), high)

    def unscale(self, in_units: np.ndarray) -> np.ndarray:
        """From rows of flat actions in the environment's units."""
        radius = np.where(self.radius > 0, self.radius, np.inf)
        return ((in_units - self.centre) / radius).astype(np.float32)

    def describe(self) -> dict[str, Any]:
        bounds = {"low": self.low.tolist(), "high": self.high.tolist(), "type": self.low.dtype.name}
        return bounds | ({"layout": self.layout} if self.layout else {})

    @classmethod
    def from_description(cls, actions: dict[str, Any]) -> "Actions":
        low, high = (np.array(actions[bound], actions["type"]) for bound in ("low", "high"))
        return cls(low, high, actions.get("layout"))


def refuse_nan(actions: Array) -> None:
    """Before they reach a simulator, or a machine."""
    # For one row, Python's sum is the quicker.
    if math.isnan(sum(actions[0].tolist()) if len(actions) == 1 else actions.sum()):
        raise RunFailed("the action is nan. Check the actor, and the observations' scale.")


def is_unbounded(space: Any) -> bool:
    is_box = isinstance(space, spaces.Box)
    return is_box and float(np.abs([space.low, space.high]).max()) >= UNBOUNDED


def _layout(space: spaces.Space) -> dict[str, Any] | None:
    """The space's structure as plain data, or None if a part of it is not continuous."""
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
        return {"shape": [int(n) for n in space.shape], "type": space.dtype.name}
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return None
    is_dict = isinstance(space, spaces.Dict)
    children = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
    parts = [[key, _layout(child)] for key, child in children]
    return {"is_dict": is_dict, "parts": parts} if parts and all(p[1] for p in parts) else None


def _nested(layout: dict[str, Any], numbers: Array) -> tuple[Any, Array]:
    """The part that the first numbers of each row make, and the numbers that are left."""
    if "parts" not in layout:
        size, library = math.prod(layout["shape"]), library_of(numbers)
        part = library.asarray(numbers[..., :size], dtype=getattr(library, layout["type"]))
        return part.reshape((*numbers.shape[:-1], *layout["shape"])), numbers[..., size:]
    parts = {}
    for key, child in layout["parts"]:
        parts[key], numbers = _nested(child, numbers)
    return (parts if layout["is_dict"] else tuple(parts.values())), numbers


def _parts(layout: dict[str, Any], action: Any) -> list[np.ndarray]:
    if "parts" not in layout:
        return [np.reshape(action, layout["shape"]).ravel()]
    return [part for key, child in layout["parts"] for part in _parts(child, action[key])]


def _names(layout: dict[str, Any], name: str) -> Iterator[str]:
    if "parts" not in layout:
        yield name
    for key, child in layout.get("parts", ()):
        yield from _names(child, f"{name}[{key!r}]")


def _bound(space: spaces.Box, own: np.ndarray, given: Any, key: str) -> np.ndarray:
    if given is None:
        return own
    try:
        values = np.array(given, own.dtype)
        bound = np.full_like(own, values) if values.ndim == 0 else values.reshape(own.shape)
    except (TypeError, ValueError):
        raise BadInput(f"{key}={given} must be one number or a list of {own.size}.") from None
    if not ((space.low <= bound) & (bound <= space.high)).all():
        raise BadInput(f"{key}={given} must lie inside the action space, {space}.")
    return bound

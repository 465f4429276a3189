"""Maps flat actions in [-1, 1] to the environment's shape, bounds and type.

    action in the environment's units = (high + low) / 2 + (high - low) / 2 * action

Networks, noise and replay only ever see [-1, 1], so no setting depends on the actions' units.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from rltrain.support.arrays import Array, beside, copied, library_of, limited
from rltrain.support.errors import BadInput, RunFailed

UNBOUNDED = 1e18  # A bound beyond this means "no bound", as the largest float32 or int64 does.
SATURATED = 0.99  # An action in [-1, 1] counts as at its bound from here, as tanh never reaches 1.
NEAR = 0.2  # A tenth of the range is taken to be a move that does a real machine no harm.


class Actions:
    """An action space: its bounds, and how a flat row becomes one of its actions."""

    def __init__(self, low: np.ndarray, high: np.ndarray, layout: Any = None) -> None:
        """A Dict or a Tuple of Boxes has flat bounds, and a `layout` that says where each lies."""
        self.low = low
        self.high = high
        self.layout = layout
        self.size = low.size
        self.flat_low = low.astype(np.float64).ravel()
        self.flat_high = high.astype(np.float64).ravel()
        self.centre = (self.flat_high + self.flat_low) / 2
        self.radius = (self.flat_high - self.flat_low) / 2

    @classmethod
    def of(cls, space: spaces.Space, low: Any = None, high: Any = None) -> "Actions":
        """`low` and `high` narrow the space's own bounds."""
        layout = _layout(space)
        is_nested = layout is not None and not isinstance(space, spaces.Box)
        flat = spaces.flatten_space(space) if is_nested else space
        if not layout or not isinstance(flat, spaces.Box):
            raise BadInput(
                f"The action space is {space}, which is discrete or mixed, not continuous. rltrain "
                "needs a Box of floats, or a Dict or Tuple of such Boxes: choose another "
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
        return cls(low, high, layout if is_nested else None)

    def scale(self, actions: Array) -> Array:
        """Converts rows in [-1, 1] to rows in the environment's units."""
        if not isinstance(actions, np.ndarray):
            constants = np.array([self.centre, self.radius, *self.float32_bounds()], np.float32)
            centre, radius, low, high = beside(constants, actions)
            return (centre + radius * actions).clamp(low, high)
        return self.clip(self.centre + self.radius * actions)

    def clip(self, in_units: np.ndarray) -> np.ndarray:
        """Returns rows that lie within the bounds, and have the space's type."""
        return limited(in_units, self.flat_low, self.flat_high).astype(self.low.dtype)

    def shaped(self, in_units: Array) -> Any:
        """Gives one row or several the space's shape, in a copy that the environment may edit."""
        copy = copied(in_units)
        if self.layout:
            return _nested(self.layout, copy)[0]
        if self.low.ndim == 1:
            return copy
        return copy.reshape((*copy.shape[:-1], *self.low.shape))

    def joined(self, action: Any) -> Any:
        """Joins the parts of a Dict or a Tuple into one row."""
        return np.concatenate(_parts(self.layout, action)) if self.layout else action

    def part_names(self) -> list[str]:
        """Returns the names of a Dict's or a Tuple's parts, in their flat order."""
        return list(_names(self.layout, "action")) if self.layout else []

    def has_bounds_of(self, other: "Actions") -> bool:
        """Compares the bounds to float32's precision, whatever their shapes."""
        mine = np.array([self.flat_low, self.flat_high], np.float32)
        theirs = np.array([other.flat_low, other.flat_high], np.float32)
        return np.array_equal(mine, theirs)

    def float32_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the bounds rounded inwards, so that float32 actions stay within float64 ones."""
        low = self.flat_low.astype(np.float32)
        high = self.flat_high.astype(np.float32)
        low = np.where(low < self.flat_low, np.nextafter(low, high), low)
        high = np.where(high > self.flat_high, np.nextafter(high, low), high)
        return low, high

    def unscale(self, in_units: np.ndarray) -> np.ndarray:
        """Converts rows in the environment's units to [-1, 1]. A fixed entry becomes 0."""
        radius = np.where(self.radius > 0, self.radius, np.inf)
        return ((in_units - self.centre) / radius).astype(np.float32)

    def at_rest(self) -> np.ndarray:
        """Returns the action in [-1, 1] that is taken to leave a machine alone.

        That is 0 in the environment's units, such as no torque or no heat, or else mid-range.
        """
        has_zero = (self.flat_low <= 0) & (self.flat_high >= 0)
        return self.unscale(np.where(has_zero, 0.0, self.centre))

    def describe(self) -> dict[str, Any]:
        """Returns the space as plain data, which a policy file holds."""
        bounds = {"low": self.low.tolist(), "high": self.high.tolist(), "type": self.low.dtype.name}
        return bounds | ({"layout": self.layout} if self.layout else {})

    @classmethod
    def from_description(cls, actions: dict[str, Any]) -> "Actions":
        low = np.array(actions["low"], actions["type"])
        high = np.array(actions["high"], actions["type"])
        return cls(low, high, actions.get("layout"))


def refuse_nan(actions: Array) -> None:
    """Stops actions that are not numbers before they reach a simulator or real hardware."""
    # Python sums a single row more quickly than NumPy does.
    total = sum(actions[0].tolist()) if len(actions) == 1 else actions.sum()
    if math.isnan(total):
        raise RunFailed("the action is nan. Check the actor, and the observations' scale.")


def is_unbounded(space: Any) -> bool:
    is_box = isinstance(space, spaces.Box)
    return is_box and float(np.abs([space.low, space.high]).max()) >= UNBOUNDED


def _layout(space: spaces.Space) -> dict[str, Any] | None:
    """Returns the space's structure as plain data, or None if a part of it is not continuous."""
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
        return {"shape": [int(n) for n in space.shape], "type": space.dtype.name}
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return None
    is_dict = isinstance(space, spaces.Dict)
    children = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
    parts = [[key, _layout(child)] for key, child in children]
    if not parts or not all(layout for _, layout in parts):
        return None
    return {"is_dict": is_dict, "parts": parts}


def _nested(layout: dict[str, Any], numbers: Array) -> tuple[Any, Array]:
    """Builds a part from the first numbers of each row. Returns it and the numbers left."""
    if "parts" not in layout:
        size = math.prod(layout["shape"])
        library = library_of(numbers)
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
    """Returns the bound that the user has `given` under `key`, or else the space's `own`."""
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

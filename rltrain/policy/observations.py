"""Flattens observations of any space into float32 rows, in Gymnasium's order, and checks them."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rltrain.support.arrays import Array, beside, library_of, on_host
from rltrain.support.errors import BadInput, RunFailed, placed, suggest

AGREE = "Make observation_space and the returned observation agree."
AGREE_IN_A_BATCH = (
    "Return one observation for each sub-environment, of the shape of single_observation_space."
)
FEW_ENTRIES = 50  # Python sums a shorter row more quickly than NumPy does.
SHORTEST_SIDE = 12  # A smaller array is taken for a table of numbers, and not for a picture.
MOST_CHANNELS = 12  # This many channels hold a stack of four colour frames.


class Part(NamedTuple):
    """One leaf of an observation space, such as a Box in a Dict."""

    path: tuple[Any, ...]  # These keys and indices lead to the leaf.
    space: spaces.Space
    place: slice  # The leaf fills these entries of the flat row.

    @property
    def name(self) -> str:
        return "observation" + "".join(f"[{key!r}]" for key in self.path)

    @property
    def layout(self) -> str:
        """A phrase that tells the user how this leaf is flattened."""
        if isinstance(self.space, spaces.Discrete | spaces.MultiDiscrete):
            return "one-hot: 1 for the value that it has, and 0 for the others"
        if len(self.space.shape or ()) > 1:
            return f"of shape {self.space.shape}, row by row"
        return "as gymnasium.spaces.flatten gives it"


class Observations:
    """An observation space, as the layout of its flat row. It can be stored as plain data."""

    def __init__(self, leaves: list[tuple[tuple[Any, ...], spaces.Space]]) -> None:
        self.parts: list[Part] = []
        self.size = 0
        for path, space in leaves:
            start = self.size
            self.size += spaces.flatdim(space)
            self.parts.append(Part(path, space, slice(start, self.size)))
        # One plain vector is the usual case, and has a short cut since it comes at every step.
        kinds = [(path, type(space), space.shape) for path, space in leaves]
        self.is_one_vector = kinds == [((), spaces.Box, (self.size,))]

    @classmethod
    def of(cls, space: spaces.Space) -> "Observations":
        observations = cls(list(_leaves(space, ())))
        if not observations.size:
            raise BadInput("The observation space is empty. Give it at least one number.")
        return observations

    @classmethod
    def flat(cls, shape: tuple[int, ...]) -> "Observations":
        """Returns the space of one array, of which nothing is known but its shape."""
        return cls.of(spaces.Box(-np.inf, np.inf, shape))

    def flatten(self, raw: Any, remedy: str = AGREE) -> np.ndarray:
        """Returns a new row, so the environment may reuse its own array."""
        if self.is_one_vector and isinstance(raw, np.ndarray) and raw.shape == (self.size,):
            flat = raw.astype(np.float32)
        else:
            flat = np.empty(self.size, np.float32)
            for part in self.parts:
                flat[part.place] = _flatten_part(part, raw, remedy)
        self.refuse_non_finite(flat)
        return flat

    def refuse_non_finite(self, flat: np.ndarray) -> None:
        total = sum(flat.tolist()) if self.size < FEW_ENTRIES else flat.sum(dtype=float)
        if not math.isfinite(total):
            index = int(np.argmin(np.isfinite(flat)))
            raise RunFailed(
                f"{self.name(index)} is {flat[index]} as a float32. "
                "Make the environment return finite observations."
            )

    def flatten_batch(self, raw: Any, size: int, keeps_tensors: bool) -> Array:
        """Returns a new row for each of `size` environments. Values need not be finite."""
        columns = [_flatten_rows(part, raw, size, keeps_tensors) for part in self.parts]
        # If any part is a tensor, the other parts join it on its device.
        like = next((c for c in columns if not isinstance(c, np.ndarray)), columns[0])
        return library_of(like).concatenate([beside(c, like) for c in columns], axis=1)

    def name(self, index: int) -> str:
        """Returns the user's name for an entry of the flat row."""
        part = next(part for part in self.parts if index < part.place.stop)
        return f"{part.name}[{index - part.place.start}]"

    def plain_entries(self) -> np.ndarray:
        """Returns the indices of the entries that belong to no picture."""
        kept = [part.place for part in self.parts if not is_picture(part.space)]
        return np.array([i for place in kept for i in range(place.start, place.stop)], int)

    def without(self, keys: Sequence[str]) -> "Observations":
        """Returns the space without these parts of its Dict, which env.critic_only names."""
        known = [part.path[0] for part in self.parts if part.path and isinstance(part.path[0], str)]
        unknown = [key for key in keys if key not in known]
        if unknown:
            key = unknown[0]
            hint = suggest(key, dict.fromkeys(known)) if known else "The key needs a Dict space."
            raise BadInput(f"env.critic_only names {key}, which the observation lacks. {hint}")
        kept = [(part.path, part.space) for part in self.parts if part.path[0] not in keys]
        if not kept:
            raise BadInput("env.critic_only leaves the policy nothing to see. Name fewer parts.")
        return Observations(kept)

    def places_of(self, other: "Observations") -> np.ndarray | None:
        """Returns where the other space's entries lie in this one, if it has them all."""
        ours = self.describe()
        if any(part not in ours for part in other.describe()):
            return None
        places = (self.parts[ours.index(part)].place for part in other.describe())
        return np.concatenate([np.arange(place.start, place.stop) for place in places])

    def describe(self) -> list[dict[str, Any]]:
        return [{"path": list(part.path), **_describe(part.space)} for part in self.parts]

    @classmethod
    def from_description(cls, parts: list[dict[str, Any]]) -> "Observations":
        return cls([(tuple(part["path"]), _rebuild(part)) for part in parts])


def is_picture(space: spaces.Space) -> bool:
    """Returns whether it is a Box with two long sides, and perhaps channels before or after."""
    shape = space.shape if isinstance(space, spaces.Box) else ()
    if len(shape) == 3 and min(shape[0], shape[2]) <= MOST_CHANNELS:
        shape = shape[:2] if shape[2] <= shape[0] else shape[1:]
    return len(shape) == 2 and min(shape) >= SHORTEST_SIDE


def _leaves(space: spaces.Space, path: tuple[Any, ...]) -> Iterator[Any]:
    """Yields the path and the space of each leaf."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        children = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        for key, child in children:
            yield from _leaves(child, (*path, key))
        return
    try:
        spaces.flatdim(space)
    except (ValueError, NotImplementedError):
        raise BadInput(
            f"The observation space has a part of no fixed size: {space}. "
            "Use env.wrappers to turn it into a Box."
        ) from None
    if isinstance(space, spaces.Text):  # Before Gymnasium 1.4, each process has its own order.
        letters = "".join(sorted(space.character_set))
        space = spaces.Text(space.max_length, min_length=space.min_length, charset=letters)
    yield path, space


def _flatten_part(part: Part, value: Any, remedy: str, name: str = "") -> np.ndarray:
    """Returns one leaf's entries, from the whole observation `value`."""
    space = part.space
    try:
        for key in part.path:
            value = value[key]
        if isinstance(space, spaces.Box | spaces.MultiBinary):
            array = np.asarray(value, np.float32)
        elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            array = np.asarray(value).astype(space.dtype).reshape(space.shape or ())
            if not space.contains(array) or (array != np.reshape(value, array.shape)).any():
                raise ValueError(f"{value!r} lies outside it")
            return np.asarray(spaces.flatten(space, array[()]))
        else:
            return np.asarray(spaces.flatten(space, value))
    except (LookupError, TypeError, ValueError) as error:
        cause = f"{type(error).__name__}: {error}"
        raise BadInput(
            f"{name or part.name} does not fit its space, {space} ({cause}). {remedy}"
        ) from None
    # Axes of length 1 may differ, as they do when a number is returned for a Box of shape (1,).
    if array.shape != space.shape and array.squeeze().shape != _squeezed(space.shape):
        raise BadInput(
            f"{name or part.name} has shape {array.shape}, but its space declares {space.shape}. "
            f"{remedy}"
        )
    return array.reshape(-1)


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(n for n in shape if n != 1)


def _flatten_rows(part: Part, raw: Any, size: int, keeps_tensors: bool) -> Array:
    """Returns one leaf's entries for each environment, from a vector environment's `raw`."""
    try:
        values = reduce(getitem, part.path, raw)
        count = len(values)
    except (LookupError, TypeError):
        raise BadInput(
            f"{part.name} is missing, or is not an array over the sub-environments. "
            f"{AGREE_IN_A_BATCH}"
        ) from None
    if count != size:
        raise BadInput(
            f"{part.name} has {count} entries for {size} sub-environments. {AGREE_IN_A_BATCH}"
        )
    is_array = isinstance(part.space, spaces.Box | spaces.MultiBinary)
    if is_array and tuple(getattr(values, "shape", ())) == (size, *(part.space.shape or ())):
        if keeps_tensors and not isinstance(values, np.ndarray):
            return values.detach().float().reshape(size, -1)
        return on_host(values).astype(np.float32, copy=False).reshape(size, -1)
    rows = []
    for index, value in enumerate(on_host(values) if hasattr(values, "detach") else values):
        try:
            rows.append(_flatten_part(part._replace(path=()), value, AGREE_IN_A_BATCH, part.name))
        except BadInput as error:
            placed(error, f"in environment {index},")
            raise
    return np.array(rows, np.float32)


def _describe(space: spaces.Space) -> dict[str, Any]:
    match space:
        case spaces.Box() | spaces.MultiBinary():
            return {"kind": "box", "shape": [int(n) for n in space.shape]}
        case spaces.Discrete():
            return {"kind": "discrete", "n": int(space.n), "start": int(space.start)}
        case spaces.MultiDiscrete():
            return {"kind": "multi", "n": space.nvec.tolist(), "start": space.start.tolist()}
        case spaces.Text():
            letters = "".join(space.character_list)
            return {"kind": "text", "length": space.max_length, "letters": letters}
        case spaces.OneOf():
            return {"kind": "one_of", "spaces": [_describe(child) for child in space.spaces]}
        case spaces.Tuple():
            return {"kind": "tuple", "spaces": [_describe(child) for child in space.spaces]}
        case spaces.Dict():
            return {"kind": "dict", "spaces": [[k, _describe(v)] for k, v in space.items()]}
    # Rebuilding a space of the user's own class would mean importing it.
    return {"kind": "box", "shape": [spaces.flatdim(space)]}


def _rebuild(part: dict[str, Any]) -> spaces.Space:
    match part["kind"]:
        case "discrete":
            return spaces.Discrete(part["n"], start=part["start"])
        case "multi":
            return spaces.MultiDiscrete(part["n"], start=part["start"])
        case "text":
            return spaces.Text(part["length"], min_length=0, charset=part["letters"])
        case "one_of":
            return spaces.OneOf([_rebuild(child) for child in part["spaces"]])
        case "tuple":
            return spaces.Tuple([_rebuild(child) for child in part["spaces"]])
        case "dict":
            return spaces.Dict([(key, _rebuild(child)) for key, child in part["spaces"]])
    return spaces.Box(-np.inf, np.inf, tuple(part["shape"]))

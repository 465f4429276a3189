"""Flattens observations in Gymnasium's order, checking each part."""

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
AGREE_IN_A_BATCH = "Return a row for each copy, of the shape of single_observation_space."


class Part(NamedTuple):
    path: tuple[Any, ...]  # the keys and indices that lead to it
    space: spaces.Space
    place: slice

    @property
    def name(self) -> str:
        return "observation" + "".join(f"[{key!r}]" for key in self.path)

    @property
    def layout(self) -> str:
        if isinstance(self.space, spaces.Discrete | spaces.MultiDiscrete):
            return "one-hot: 1 for the value that it has, and 0 for the others"
        if len(self.space.shape or ()) > 1:
            return f"of shape {self.space.shape}, row by row"
        return "as gymnasium.spaces.flatten gives it"


class Observations:
    """The layout of the flat vector. It can be stored as plain data."""

    def __init__(self, leaves: list[tuple[tuple[Any, ...], spaces.Space]]) -> None:
        self.parts, self.size = [], 0
        for path, space in leaves:
            start, self.size = self.size, self.size + spaces.flatdim(space)
            self.parts.append(Part(path, space, slice(start, self.size)))
        # The usual case, which has a short cut since it comes at every step.
        self.is_one_vector = [(path, type(space), space.shape) for path, space in leaves] == [
            ((), spaces.Box, (self.size,))
        ]

    @classmethod
    def of(cls, space: spaces.Space) -> "Observations":
        observations = cls(list(_leaves(space, ())))
        if not observations.size:
            raise BadInput("The observation space is empty. Give it at least one number.")
        return observations

    @classmethod
    def flat(cls, shape: tuple[int, ...]) -> "Observations":
        """One array, of which nothing is known but its shape."""
        return cls.of(spaces.Box(-np.inf, np.inf, shape))

    def flatten(self, raw: Any, remedy: str = AGREE) -> np.ndarray:
        """A new array, so the environment may reuse its own."""
        if self.is_one_vector and isinstance(raw, np.ndarray) and raw.shape == (self.size,):
            flat = raw.astype(np.float32)
        else:
            flat = np.empty(self.size, np.float32)
            for part in self.parts:
                flat[part.place] = _flatten_part(part, raw, remedy)
        self.refuse_non_finite(flat)
        return flat

    def refuse_non_finite(self, flat: np.ndarray) -> None:
        if not math.isfinite(sum(flat.tolist()) if self.size < 50 else flat.sum(dtype=float)):
            index = int(np.argmin(np.isfinite(flat)))
            raise RunFailed(
                f"{self.name(index)} is {flat[index]} as a float32. "
                "Make the environment return finite observations."
            )

    def flatten_batch(self, raw: Any, size: int, keeps_tensors: bool) -> Array:
        """A new row for each copy. Unlike `flatten`, it lets values pass that are not finite."""
        columns = [_flatten_rows(part, raw, size, keeps_tensors) for part in self.parts]
        like = next((c for c in columns if not isinstance(c, np.ndarray)), columns[0])
        return library_of(like).concatenate([beside(c, like) for c in columns], axis=1)

    def name(self, index: int) -> str:
        part = next(part for part in self.parts if index < part.place.stop)
        return f"{part.name}[{index - part.place.start}]"

    def plain_entries(self) -> np.ndarray:
        """The indices of all that is no picture."""
        kept = [part.place for part in self.parts if not is_picture(part.space)]
        return np.array([i for place in kept for i in range(place.start, place.stop)], int)

    def without(self, keys: Sequence[str]) -> "Observations":
        """Less these parts of a Dict, which env.critic_only names."""
        known = [part.path[0] for part in self.parts if part.path and isinstance(part.path[0], str)]
        for key in (key for key in keys if key not in known):
            hint = suggest(key, dict.fromkeys(known)) if known else "It needs a Dict space."
            raise BadInput(f"env.critic_only names {key}, which the observation lacks. {hint}")
        if not (kept := [(p.path, p.space) for p in self.parts if p.path[0] not in keys]):
            raise BadInput("env.critic_only leaves the policy nothing to see. Name fewer parts.")
        return Observations(kept)

    def places_of(self, other: "Observations") -> np.ndarray | None:
        """The indices of the other's entries, if all of its parts are among these."""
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
    """A Box of two sides of 12 or more, perhaps with up to 12 channels before or after them."""
    shape = space.shape if isinstance(space, spaces.Box) else ()
    if len(shape) == 3 and min(shape[0], shape[2]) <= 12:
        shape = shape[:2] if shape[2] <= shape[0] else shape[1:]
    return len(shape) == 2 and min(shape) >= 12


def _leaves(space: spaces.Space, path: tuple[Any, ...]) -> Iterator[Any]:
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
    if isinstance(space, spaces.Text):  # before Gymnasium 1.4, the order differs in each process
        letters = "".join(sorted(space.character_set))
        space = spaces.Text(space.max_length, min_length=space.min_length, charset=letters)
    yield path, space


def _flatten_part(part: Part, value: Any, remedy: str, name: str = "") -> np.ndarray:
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
    if (
        array.shape != space.shape
        and array.squeeze().shape != np.empty(space.shape).squeeze().shape
    ):
        raise BadInput(
            f"{name or part.name} has shape {array.shape}, but its space declares {space.shape}. "
            f"{remedy}"
        )
    return array.reshape(-1)


def _flatten_rows(part: Part, raw: Any, size: int, keeps_tensors: bool) -> Array:
    try:
        values = reduce(getitem, part.path, raw)
        count = len(values)
    except (LookupError, TypeError):
        raise BadInput(f"{part.name} is missing, or is no batch. {AGREE_IN_A_BATCH}") from None
    if count != size:
        raise BadInput(f"{part.name} has {count} rows for {size} copies. {AGREE_IN_A_BATCH}")
    is_array = isinstance(part.space, spaces.Box | spaces.MultiBinary)
    if is_array and tuple(getattr(values, "shape", ())) == (size, *(part.space.shape or ())):
        if keeps_tensors and not isinstance(values, np.ndarray):
            return values.detach().float().reshape(size, -1)
        return on_host(values).astype(np.float32, copy=False).reshape(size, -1)
    rows = []
    for copy, value in enumerate(on_host(values) if hasattr(values, "detach") else values):
        try:
            rows.append(_flatten_part(part._replace(path=()), value, AGREE_IN_A_BATCH, part.name))
        except BadInput as error:
            placed(error, f"in environment {copy},")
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

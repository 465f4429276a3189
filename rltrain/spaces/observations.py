"""Flattens observations in Gymnasium's order, checking each part."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rltrain.support.errors import BadInput, RunFailed

AGREE = "Make observation_space and the returned observation agree."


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
        flat = np.empty(self.size, np.float32)
        for part in self.parts:
            flat[part.place] = _flatten_part(part, raw, remedy)
        if np.count_nonzero(np.isfinite(flat)) < self.size:  # quicker than all()
            index = int(np.argmin(np.isfinite(flat)))
            raise RunFailed(
                f"{self.name(index)} is {flat[index]} as a float32. "
                "Make the environment return finite observations."
            )
        return flat

    def name(self, index: int) -> str:
        part = next(part for part in self.parts if index < part.place.stop)
        return f"{part.name}[{index - part.place.start}]"

    def plain_entries(self) -> np.ndarray:
        """The indices of all that is no picture."""
        kept = [part.place for part in self.parts if not is_picture(part.space)]
        return np.array([i for place in kept for i in range(place.start, place.stop)], int)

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


def _flatten_part(part: Part, value: Any, remedy: str) -> np.ndarray:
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
        raise BadInput(f"{part.name} does not fit its space, {space} ({cause}). {remedy}") from None
    if (
        array.shape != space.shape
        and array.squeeze().shape != np.empty(space.shape).squeeze().shape
    ):
        raise BadInput(
            f"{part.name} has shape {array.shape}, but its space declares {space.shape}. {remedy}"
        )
    return array.reshape(-1)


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

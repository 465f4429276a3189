"""An observation that holds a picture."""

from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from rltrain.policy.observations import Observations, is_picture
from rltrain.support.errors import BadInput


class Picture(NamedTuple):
    """Where it lies in a flat observation, whose other entries are vectors."""

    start: int
    height: int
    width: int
    channels: int
    channels_first: bool
    low: float  # the value of black
    high: float  # and of white
    observed: int  # the size of the whole observation
    is_rendered: bool  # by env.pixels

    @property
    def stop(self) -> int:
        return self.start + self.height * self.width * self.channels

    @property
    def vector_size(self) -> int:
        return self.observed - (self.stop - self.start)

    @classmethod
    def of(cls, observations: Observations, is_rendered: bool) -> "Picture":
        found = [part for part in observations.parts if is_picture(part.space)]
        for part in () if found else observations.parts:
            if len(shape := part.space.shape or ()) == 4:
                raise BadInput(
                    f"The {part.name} has shape {shape}, which is a stack of colour pictures. Give "
                    "one picture, without FrameStackObservation: env.frames stacks them."
                )
        if len(found) != 1:
            raise BadInput(
                f"This algorithm needs one picture of 12x12 or more, and the observation has "
                f"{len(found)}. env.pixels=84 observes what the environment renders."
            )
        space: Any = found[0].space
        low, high = (0.0, 255.0) if space.dtype == np.uint8 else _range(space, found[0].name)
        shape = space.shape if len(space.shape) == 3 else (*space.shape, 1)
        first = shape[0] < shape[2]
        sizes = (*shape[1:], shape[0]) if first else shape
        height, width, channels = map(int, sizes)
        start, size = found[0].place.start, observations.size
        return cls(start, height, width, channels, bool(first), low, high, size, is_rendered)

    def is_blank(self, obs: np.ndarray) -> bool:
        """Whether it is all black or all white."""
        values = obs[self.start : self.stop]
        return bool((values == self.low).all() or (values == self.high).all())

    def range_fault(self, obs: np.ndarray) -> str | None:
        """Replay keeps 256 levels between the declared bounds, so it would lose such a picture."""
        values, width = obs[self.start : self.stop], self.high - self.low
        low, high = float(values.min()), float(values.max())
        is_outside = low < self.low - width / 2 or high > self.high + width / 2
        is_fractions = self.high == 255 and high <= 1 and (values != values.round()).any()
        if not (is_outside or is_fractions):
            return None
        return (
            f"the picture's values run from {low:g} to {high:g}, but observation_space declares "
            f"{self.low:g} to {self.high:g}. Declare the range that the pictures have."
        )


def _range(space: gym.spaces.Box, name: str) -> tuple[float, float]:
    low, high = float(space.low.min()), float(space.high.max())
    if (low, high) not in ((0, 1), (-1, 1), (0, 255)):
        raise BadInput(
            f"The picture {name} holds {space.dtype} values from {low:g} to {high:g}, so it is "
            "unknown what is black and what is white. Return uint8, or declare the bounds 0 to 1, "
            "-1 to 1 or 0 to 255 in observation_space."
        )
    return low, high


def shrunk(frame: Any, size: int) -> np.ndarray:
    """A rendered frame as `size` by `size` in colour, each pixel the mean of those it covers."""
    from PIL import Image

    if not (isinstance(frame, np.ndarray) and frame.dtype == np.uint8 and frame.ndim in (2, 3)):
        got = (
            f"{frame.dtype} of shape {frame.shape}" if hasattr(frame, "dtype") else repr(frame)[:40]
        )
        raise BadInput(
            f"env.pixels needs a uint8 picture, height by width by 3, but render() gave {got}. "
            "Make it return one when render_mode is 'rgb_array'."
        )
    image = Image.fromarray(frame.squeeze()).convert("RGB")
    return np.asarray(image.resize((size, size), Image.Resampling.BOX))

"""Finds the picture in an observation, checks its values, and shrinks rendered frames."""

from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from rltrain.policy.observations import Observations, is_picture
from rltrain.support.errors import BadInput


class Picture(NamedTuple):
    """Says where a picture lies in a flat observation, and how its numbers are laid out."""

    start: int
    height: int
    width: int
    channels: int
    channels_first: bool
    low: float  # This value is black.
    high: float  # This value is white.
    observed: int  # The whole observation has this size.
    is_rendered: bool  # The picture comes from render(), as env.pixels asks.

    @property
    def stop(self) -> int:
        return self.start + self.height * self.width * self.channels

    @property
    def vector_size(self) -> int:
        """The number of the observation's entries that lie outside the picture."""
        return self.observed - (self.stop - self.start)

    @classmethod
    def of(cls, observations: Observations, is_rendered: bool) -> "Picture":
        found = [part for part in observations.parts if is_picture(part.space)]
        stacks = [part for part in observations.parts if len(part.space.shape or ()) == 4]
        if stacks and not found:
            raise BadInput(
                f"The {stacks[0].name} has shape {stacks[0].space.shape}, which is a stack of "
                "colour images. Give one image, without FrameStackObservation: env.frames stacks "
                "them."
            )
        if len(found) != 1:
            raise BadInput(
                "This algorithm needs one image of 12x12 or more, and the observation has "
                f"{len(found)}. Set env.pixels=84 to observe what the environment renders."
            )
        part = found[0]
        space: Any = part.space
        low, high = _range(space, part.name)
        shape = [int(n) for n in space.shape]
        if len(shape) == 2:
            shape.append(1)
        channels_first = shape[0] < shape[2]
        if channels_first:
            channels, height, width = shape
        else:
            height, width, channels = shape
        return cls(
            start=part.place.start,
            height=height,
            width=width,
            channels=channels,
            channels_first=channels_first,
            low=low,
            high=high,
            observed=observations.size,
            is_rendered=is_rendered,
        )

    def is_blank(self, obs: np.ndarray) -> bool:
        """Returns whether the picture is all black or all white."""
        values = obs[self.start : self.stop]
        return bool((values == self.low).all() or (values == self.high).all())

    def range_fault(self, obs: np.ndarray) -> str | None:
        """Returns a message if the picture's values do not suit the declared bounds.

        Replay keeps 256 levels between those bounds, so it would lose such a picture.
        """
        values = obs[self.start : self.stop]
        width = self.high - self.low
        low = float(values.min())
        high = float(values.max())
        is_outside = low < self.low - width / 2 or high > self.high + width / 2
        is_fractions = self.high == 255 and high <= 1 and (values != values.round()).any()
        if not (is_outside or is_fractions):
            return None
        return (
            f"the image's values run from {low:g} to {high:g}, but observation_space declares "
            f"{self.low:g} to {self.high:g}. Declare the range that the images have."
        )


def _range(space: gym.spaces.Box, name: str) -> tuple[float, float]:
    """Returns the values of black and of white."""
    if space.dtype == np.uint8:
        return 0.0, 255.0
    low = float(space.low.min())
    high = float(space.high.max())
    if (low, high) not in ((0, 1), (-1, 1), (0, 255)):
        raise BadInput(
            f"The image {name} holds {space.dtype} values from {low:g} to {high:g}, so it is "
            "unknown what is black and what is white. Return uint8, or declare the bounds 0 to 1, "
            "-1 to 1 or 0 to 255 in observation_space."
        )
    return low, high


def shrunk(frame: Any, size: int) -> np.ndarray:
    """Resizes a frame to `size` by `size` in colour. Each pixel is the mean of those it covers."""
    from PIL import Image

    if not (isinstance(frame, np.ndarray) and frame.dtype == np.uint8 and frame.ndim in (2, 3)):
        is_array = hasattr(frame, "dtype")
        got = f"{frame.dtype} of shape {frame.shape}" if is_array else repr(frame)[:40]
        raise BadInput(
            f"env.pixels needs a uint8 image, height by width by 3, but render() gave {got}. Make "
            "it return one when render_mode is 'rgb_array'."
        )
    image = Image.fromarray(frame.squeeze()).convert("RGB")
    return np.asarray(image.resize((size, size), Image.Resampling.BOX))

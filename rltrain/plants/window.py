"""Opens an environment that draws in a window of its own."""

import os
import sys
from dataclasses import replace

from rltrain.config.schema import Env
from rltrain.plants.base import Plant
from rltrain.plants.opening import Warn, open_for_scoring
from rltrain.support.errors import BadInput


def in_window(settings: Env, warn: Warn) -> Plant:
    settings = replace(settings, num_envs=1)  # so an id gives its single environment
    instead = "Use video=true or trace=true instead."
    if settings.pixels:
        raise BadInput(f"render=true cannot go with env.pixels, which renders too. {instead}")
    with open_for_scoring(settings, warn) as plant:
        modes = plant.simulator.env.metadata.get("render_modes") or ()
    if not {"human", "rgb_array"} & set(modes):  # Gymnasium shows pictures in a window itself
        raise BadInput(
            f"render=true: {settings.id} has no window, since its metadata['render_modes'] has "
            "neither 'human' nor 'rgb_array'. Use trace=true to plot its episodes."
        )
    if sys.platform == "linux" and not any(map(os.getenv, ("DISPLAY", "WAYLAND_DISPLAY"))):
        raise BadInput(f"render=true needs a screen, and DISPLAY is not set. {instead}")
    try:
        return open_for_scoring(settings, warn, render_mode="human")
    except BadInput as error:
        raise BadInput(f"render=true gives it render_mode='human', which failed. {error}") from None

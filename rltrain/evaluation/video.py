"""Makes a video of one episode.

The camera is a child process, because MuJoCo picks its OpenGL library when it is imported, and a
renderer without a screen can abort its process.
"""

import itertools
import math
import os
import sys
import tempfile
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rltrain.config.schema import Settings
from rltrain.envs.base import Environments
from rltrain.envs.open import open_for_scoring
from rltrain.evaluation.rollout import Limit, rollout
from rltrain.policy.base import Readings
from rltrain.runs.policies import load_policy
from rltrain.support.arrays import on_host
from rltrain.support.errors import BadInput, RltrainError, missing_extra
from rltrain.support.files import replacing
from rltrain.support.imports import locate
from rltrain.support.processes import Child, ChildDied, ChildRaised
from rltrain.support.signals import passing_signals_on, waiting

# A GIF goes into the event file at every evaluation, so its frames are few and small.
GIF_FRAMES = 100
GIF_PIXELS = 240
GIF_SECONDS = 300  # Training waits at most this long for a GIF.
SHORTEST_FRAME_MS = 20  # Browsers slow down a GIF whose frames are shorter.
DEFAULT_FPS = 30
# Under SDL's "dummy" video driver some environments draw nothing.
NO_WINDOW = {"SDL_VIDEODRIVER": "offscreen", "SDL_AUDIODRIVER": "dummy"}
NOTHING_SEEN = (
    "Every frame of the video is blank. Check what render() returns with render_mode='rgb_array', "
    "and unset SDL_VIDEODRIVER if it is dummy."
)


def mp4(settings: Settings, policy: Path, seed: int, to: Path) -> str | None:
    """Writes the video, and returns a warning if it shows nothing."""
    with replacing(to) as partial:
        return _record_in_child(settings, policy, seed, partial, timeout=math.inf)


def gif(settings: Settings, policy: Path) -> bytes:
    """Returns a small, short video for TensorBoard."""
    try:
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, "episode.gif")
            warning = _record_in_child(settings, policy, settings.eval.seed, file, GIF_SECONDS)
            if warning:
                raise BadInput(warning)
            return file.read_bytes()
    except OSError as error:
        raise BadInput(f"Recording the video failed with {type(error).__name__}.") from None


def _record_in_child(
    settings: Settings, policy: Path, seed: int, to: Path, timeout: float
) -> str | None:
    """Tries each OpenGL library that may work. Returns a warning if the video shows nothing."""
    if not (find_spec("imageio") and find_spec("imageio_ffmpeg")):
        raise missing_extra("Video", "video")
    choices: list[dict[str, str]] = [{}]
    if sys.platform == "linux" and not {"MUJOCO_GL", "DISPLAY"} & os.environ.keys():
        choices = [{"MUJOCO_GL": "egl"}, {"MUJOCO_GL": "osmesa"}]
    for choice in choices:
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            camera = Child(Camera, settings, variables=choice | NO_WINDOW, output=output)
            try:
                with closing(camera), waiting:
                    camera.request("record", policy.absolute(), seed, to.absolute())
                    return None if camera.answer(timeout) else NOTHING_SEEN
            except RltrainError as error:
                raise BadInput(str(error)) from None
            except ChildRaised as error:
                complaint = str(error)
            except ChildDied:
                output.seek(0)
                complaint = output.read().strip()
    raise BadInput(
        f"Rendering failed:\n{complaint}\nWithout a screen, MuJoCo needs EGL or OSMesa "
        "(on Debian: apt install libosmesa6), and Gymnasium's 2D environments need the video extra."
    )


class Camera:
    """Plays an episode in the child process, and writes its frames to a file."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.cannot_render = (
            f"{settings.env.id} cannot be recorded as a video. Make it take "
            "render_mode='rgb_array' and return an image from render()."
        )

    def record(self, policy: Path, seed: int, to: Path) -> bool:
        """Returns whether any frame shows something."""
        single = replace(self.settings.env, num_envs=1)
        with passing_signals_on():
            try:
                env = open_for_scoring(single, print, render_mode="rgb_array")
            except BadInput:
                raise BadInput(self.cannot_render) from None
            with env:
                return self._play(env, policy, seed, to)

    def _play(self, env: Environments, policy: Path, seed: int, to: Path) -> bool:
        import imageio.v2 as imageio

        limit = Limit(env, self.settings.eval.max_steps, is_firm=True)
        fps = env.simulator.env.metadata.get("render_fps") or DEFAULT_FPS
        is_gif = to.suffix == ".gif"
        stride = math.ceil(limit.steps / GIF_FRAMES) if is_gif else 1
        options: dict[str, Any] = {"fps": fps}
        if is_gif:
            options = {"duration": max(1000 * stride / fps, SHORTEST_FRAME_MS), "loop": 0}
        steps = itertools.count()
        are_blank = []

        def watch(_: Readings) -> None:
            if next(steps) % stride == 0:
                frame = self._render(env)
                are_blank.append(not frame.any() or (frame == 255).all())
                shrink = math.ceil(max(frame.shape) / GIF_PIXELS) if is_gif else 1
                writer.append_data(frame[::shrink, ::shrink])

        with imageio.get_writer(to, **options) as writer:
            actor = self.settings.network.actor
            actor_class = locate(actor["_target_"], "network.actor") if actor else None
            controller = load_policy(policy, actor_class, wrappers_applied=True)
            controller.refuse_other_spaces(env.observations, env.actions)
            next(rollout(env, controller, [seed], limit, watch))
        return not all(are_blank)

    def _render(self, env: Environments) -> Any:
        """Returns the picture of the environment, or of a vector environment's first one."""
        simulator = env.simulator
        try:
            frame: Any = simulator.boundary.call(simulator.env.render)
        except NotImplementedError:
            frame = None
        has_several = isinstance(frame, list | tuple) or getattr(frame, "ndim", 0) == 4
        if simulator.is_batch and has_several:
            frame = on_host(frame[0])
        if getattr(frame, "ndim", 0) != 3:
            raise BadInput(self.cannot_render)
        return frame

    def close(self) -> None:
        """Nothing is left open after a recording."""

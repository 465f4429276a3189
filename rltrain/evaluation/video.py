"""Films one episode in a process of its own.

MuJoCo picks its OpenGL library on import, and a renderer without a screen can abort the process.
"""

import itertools
import os
import sys
import tempfile
from contextlib import suppress
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from subprocess import DEVNULL, TimeoutExpired
from typing import Any

from rltrain.config.schema import Env, Settings
from rltrain.envs.open import open_for_scoring
from rltrain.evaluation.rollout import Limit, rollout
from rltrain.policy.base import Readings
from rltrain.runs.policies import load_policy
from rltrain.support import processes
from rltrain.support.arrays import on_host
from rltrain.support.errors import BadInput, RltrainError, missing_extra
from rltrain.support.files import replacing
from rltrain.support.imports import locate
from rltrain.support.signals import passing_signals_on, waiting

GIF_FRAMES, GIF_PIXELS, GIF_SECONDS = 100, 240, 300
# Under SDL's "dummy" driver some environments draw nothing.
NO_WINDOW = {"SDL_VIDEODRIVER": "offscreen", "SDL_AUDIODRIVER": "dummy"}
BLANK = 3  # the camera's exit code
NOTHING_SEEN = (
    "Every frame of the film is blank. Check what render() returns with render_mode='rgb_array', "
    "and unset SDL_VIDEODRIVER if it is dummy."
)


def mp4(settings: Settings, policy: Path, seed: int, to: Path) -> str | None:
    """Returns a warning if the film shows nothing."""
    with replacing(to) as partial:
        return _film_elsewhere(settings, policy, seed, partial, timeout=None)


def gif(settings: Settings, policy: Path) -> bytes:
    """A small, short film for TensorBoard."""
    try:
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, "episode.gif")
            if warning := _film_elsewhere(settings, policy, settings.eval.seed, file, GIF_SECONDS):
                raise BadInput(warning)
            return file.read_bytes()
    except (OSError, TimeoutExpired) as error:
        raise BadInput(f"Filming failed with {type(error).__name__}.") from None


def _film_elsewhere(
    settings: Settings, policy: Path, seed: int, to: Path, timeout: float | None
) -> str | None:
    if not (find_spec("imageio") and find_spec("imageio_ffmpeg")):
        raise missing_extra("Video", "video")
    order = {
        "env": asdict(settings.env) | {"num_envs": 1},
        "actor": settings.network.actor and settings.network.actor["_target_"],
        "max_steps": settings.eval.max_steps,
        "policy": str(policy.absolute()),
        "seed": seed,
        "to": str(to.absolute()),
    }
    headless = sys.platform == "linux" and not {"MUJOCO_GL", "DISPLAY"} & os.environ.keys()
    for choice in [{"MUJOCO_GL": "egl"}, {"MUJOCO_GL": "osmesa"}] if headless else [{}]:
        code, complaint = _run_camera(order, choice | NO_WINDOW, timeout)
        if code in (0, BLANK):
            return NOTHING_SEEN if code else None
        if code == BadInput.exit_code:
            raise BadInput(complaint)
    raise BadInput(
        f"Rendering failed:\n{complaint}\nWithout a screen, MuJoCo needs EGL or OSMesa "
        "(on Debian: apt install libosmesa6), and Gymnasium's 2D environments need the video extra."
    )


def _run_camera(order: Any, variables: dict[str, str], timeout: float | None) -> tuple[int, str]:
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        streams = {"stdout": DEVNULL, "stderr": errors}
        camera = processes.start(__name__, order, variables, process_group=0, **streams)
        try:
            with waiting:
                camera.wait(timeout)
        finally:
            camera.terminate()
            with suppress(TimeoutExpired):
                camera.wait(processes.CLOSING_SECONDS)
            processes.kill_group(camera.pid)
            camera.communicate()
        errors.seek(0)
        return camera.returncode, errors.read().strip()


def _film(env: dict[str, Any], actor: str, max_steps: int, policy: str, seed: int, to: str) -> int:
    import imageio.v2 as imageio

    cannot = (
        f"{env['id']} cannot be filmed. Make it take render_mode='rgb_array' and return an image "
        "from render()."
    )
    try:
        plant = open_for_scoring(Env(**env), print, render_mode="rgb_array")
    except BadInput:
        raise BadInput(cannot) from None
    world, limit, small = (
        plant.simulator,
        Limit(plant, max_steps, is_firm=True),
        to.endswith(".gif"),
    )
    stride = -(-limit.steps // GIF_FRAMES) if small else 1
    fps = world.env.metadata.get("render_fps") or 30
    options = {"duration": max(1000 * stride / fps, 20), "loop": 0} if small else {"fps": fps}
    steps, blank = itertools.count(), []

    def watch(_: Readings) -> None:
        if next(steps) % stride:
            return
        try:
            frame: Any = world.boundary.call(world.env.render)
        except NotImplementedError:
            frame = None
        if world.is_batch and (isinstance(frame, list | tuple) or getattr(frame, "ndim", 0) == 4):
            frame = on_host(frame[0])
        if getattr(frame, "ndim", 0) != 3:
            raise BadInput(cannot)
        blank.append(not frame.any() or (frame == 255).all())
        shrink = -(-max(frame.shape) // GIF_PIXELS) if small else 1
        writer.append_data(frame[::shrink, ::shrink])

    with plant, imageio.get_writer(to, **options) as writer:
        actor_class = locate(actor, "network.actor") if actor else None
        controller = load_policy(policy, actor_class, wrappers_applied=True)
        controller.refuse_other_spaces(plant.observations, plant.actions)
        next(rollout(plant, controller, [seed], limit, watch))
    return BLANK if all(blank) else 0


if __name__ == "__main__":
    try:
        given = processes.read_order()
        processes.when_orphaned(lambda: processes.kill_group(os.getpid()))
        with passing_signals_on():
            sys.exit(_film(**given))
    except RltrainError as error:
        print(error, file=sys.stderr)
        sys.exit(BadInput.exit_code)

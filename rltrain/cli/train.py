"""rltrain train, and `rltrain.train` for Python."""

import shlex
import signal
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from rltrain.cli.arguments import Request, train_request
from rltrain.cli.terminal import Terminal, conclude
from rltrain.config.checks import validate
from rltrain.config.compose import Composer, resolve
from rltrain.errors import BadInput, suggest
from rltrain.files import user_path
from rltrain.runs import config_file
from rltrain.runs.folder import Summary, new_folder
from rltrain.settings import Settings


def main(arguments: list[str]) -> int:
    request = train_request(arguments)
    composer = Composer(request.config_folders, request.config_name)
    config = composer.compose(request.overrides, sweep=request.multirun and not request.show)
    if request.show:
        print(_shown(config, request), end="")
        return 0
    if _is_sweep(config, request):
        from rltrain.cli.sweep.main import sweep

        return sweep(request, composer, config)
    return conclude(_train_one(config, request))


def train(overrides: Sequence[str]) -> dict[str, Any]:
    """Trains one run, given the command line's arguments, and returns its summary.

    The summary's `folder` can be passed to `load_policy`. Raises `BadInput` or `RunFailed`.
    """
    request = train_request(shlex.split(overrides) if isinstance(overrides, str) else overrides)
    composer = Composer(request.config_folders, request.config_name)
    config = composer.compose(request.overrides, sweep=request.multirun)
    if request.show or _is_sweep(config, request):
        raise BadInput("rltrain.train trains one run. Use the command line for sweeps and --cfg.")
    summary = _train_one(config, request)
    conclude(summary)
    if "signal" in summary:  # the run is saved; now the calling program gets its signal
        signal.raise_signal(summary.pop("signal"))
    return summary


def run(settings: Settings, folder: Path, resume: bool = False, slot: int = 0) -> Summary:
    from rltrain.training import session  # late, so that bad input does not wait for torch

    with Terminal() as terminal:
        return session.train(settings, folder, terminal, resume, slot)


def _is_sweep(config: DictConfig, request: Request) -> bool:
    return request.multirun or config.hydra.mode == RunMode.MULTIRUN


def _train_one(config: DictConfig, request: Request) -> Summary:
    settings = validate(resolve(config))
    for override in config.hydra.overrides.hydra:
        if not override.lstrip("+").startswith("hydra.searchpath"):
            raise BadInput(f"{override} does nothing in a single run. Use out=FOLDER, or add -m.")
    if settings.jobs > 1:
        raise BadInput("jobs= sets how many runs of a sweep go at a time. Add -m, or drop it.")
    if out := request.out or settings.out:
        return run(settings, user_path(out))
    folder = new_folder(f"{settings.algo.name}_{settings.env.id.rpartition(':')[2]}")
    try:
        return run(settings, folder)
    finally:
        with suppress(OSError):
            folder.rmdir()  # if it is still empty


def _shown(config: DictConfig, request: Request) -> str:
    shown: Any = {}
    if request.show != "job":
        shown["hydra"] = OmegaConf.to_container(config.hydra, enum_to_str=True)
    if request.show != "hydra":
        settings = validate(resolve(config))
        shown |= asdict(settings) | {"out": request.out or settings.out}
    for key in request.package.split(".") if request.package else ():
        if not isinstance(shown, dict) or key not in shown:
            known = shown if isinstance(shown, dict) else ()
            raise BadInput(f"--package: there is no {request.package}. {suggest(key, known)}")
        shown = shown[key]
    return config_file.render(shown) if isinstance(shown, dict) else f"{shown}\n"

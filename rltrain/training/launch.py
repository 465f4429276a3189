"""Trains one run from composed settings, in a folder that is named or new."""

from contextlib import suppress
from pathlib import Path

from hydra.types import RunMode
from omegaconf import DictConfig

from rltrain.config.checks import continuation, validate
from rltrain.config.compose import IGNORED_IN_A_RUN, Composer
from rltrain.config.interpolation import resolve
from rltrain.config.overrides import Request
from rltrain.config.problems import problem_of
from rltrain.config.schema import Settings
from rltrain.runs.folder import RunFolder, Summary, new_folder
from rltrain.runs.status import RunTerminal
from rltrain.support import startup
from rltrain.support.errors import BadInput
from rltrain.support.files import user_path


def train_in(settings: Settings, folder: Path, resume: bool = False, preset: str = "") -> Summary:
    with startup.importing():
        from rltrain.training import session  # late, so that bad input does not wait for torch

    return session.train(settings, folder, RunTerminal(preset), resume)


def is_sweep(config: DictConfig, request: Request) -> bool:
    return request.multirun or config.hydra.mode == RunMode.MULTIRUN


def train_one(
    composer: Composer, config: DictConfig, request: Request, may_extend: bool = False
) -> Summary:
    """`may_extend` lets more steps extend a run, which `rltrain resume` may not be able to."""
    settings = validate(resolve(config))
    for override in config.hydra.overrides.hydra:
        if not override.lstrip("+").startswith("hydra.searchpath"):
            raise BadInput(f"{override} does nothing in a single run. Use out=FOLDER, or add -m.")
    composer.refuse_ignored(config, IGNORED_IN_A_RUN)
    if settings.jobs > 1:
        raise BadInput("jobs= sets how many runs of a sweep go at a time. Add -m, or drop it.")
    preset = composer.describe_preset(config)
    if out := request.out or settings.out:
        if may_extend and (longer := _extended(RunFolder(user_path(out)), settings)):
            return train_in(longer, user_path(out), resume=True)
        return train_in(settings, user_path(out), preset=preset)
    folder = new_folder(f"{settings.algo.name}_{problem_of(settings.env).label}")
    try:
        return train_in(settings, folder, preset=preset)
    finally:
        with suppress(OSError):
            folder.rmdir()  # if it is still empty


def _extended(folder: RunFolder, settings: Settings) -> Settings | None:
    """Returns the settings to go on with, if they are the folder's run with more steps."""
    if not folder.holds_run():
        return None
    stored = folder.read_config()
    longer, conflicts = continuation(stored, settings, may_extend=True)
    return longer if settings.steps > stored["steps"] and not conflicts else None

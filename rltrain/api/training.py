"""Trains one run."""

import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hydra.types import RunMode
from omegaconf import DictConfig

from rltrain.compose.checks import validate
from rltrain.compose.composer import IGNORED_IN_A_RUN, Composer
from rltrain.compose.derive import automatic_keys
from rltrain.compose.interpolation import resolve
from rltrain.compose.overrides import from_python
from rltrain.compose.request import Request, train_request
from rltrain.settings.compare import OPERATIONAL, differences
from rltrain.settings.schema import Settings
from rltrain.storage.folder import RunFolder, Summary, new_folder
from rltrain.support.errors import BadInput
from rltrain.support.files import user_path
from rltrain.tracking.terminal import Terminal, conclude, warn

TAKEN_ON_TRUST = (
    "This folder holds a run already, and rltrain cannot tell whether what env= takes from your "
    "script or notebook is still the same. If you have changed it, choose another out."
)


def train(
    overrides: Sequence[str] | Mapping[str, Any] = (), env: Callable[..., Any] | None = None
) -> dict[str, Any]:
    """Trains one run and returns its summary, whose `folder` can be passed to `load_policy`.

    `overrides` are the command line's arguments, or a dict of keys and values. `env` is a
    `gym.Env` class, or a function that makes one. Raises `BadInput` or `RunFailed`. An interrupt
    saves the run, and the same call with out= its folder goes on with it. With `env`, that call
    may also give more steps.
    """
    with with_env(from_python(overrides), env) as arguments:
        request = train_request(arguments)
        composer = Composer(request.config_folders, request.config_name)
        config = composer.compose(request.overrides, sweep=request.multirun)
        if request.show or request.completion or is_sweep(config, request):
            raise BadInput(
                "rltrain.train trains one run. Use the command line for sweeps and --cfg."
            )
        needs_python = any(argument.startswith("env=__main__:") for argument in arguments)
        if needs_python and request.out and RunFolder(user_path(request.out)).holds_run():
            warn(TAKEN_ON_TRUST)
        summary = train_one(composer, config, request, may_extend=env is not None)
    conclude(summary, needs_python)
    if "signal" in summary:  # the run is saved; now the calling program gets its signal
        signal.raise_signal(summary.pop("signal"))
    return summary


@contextmanager
def with_env(arguments: list[str], env: Callable[..., Any] | None) -> Iterator[list[str]]:
    """The arguments, with an env= that stands for the given class or function."""
    if env is None:
        yield arguments
        return
    if any(argument.lstrip("+").startswith(("env=", "env.id=")) for argument in arguments):
        raise BadInput("The environment is given twice: in the overrides and as env=. Drop one.")
    from rltrain.envs.make import given

    with given(env) as env_id:
        yield [f"env={env_id}", *arguments]


def train_in(settings: Settings, folder: Path, resume: bool = False, preset: str = "") -> Summary:
    from rltrain.training import session  # late, so that bad input does not wait for torch

    return session.train(settings, folder, Terminal(preset), resume)


def is_sweep(config: DictConfig, request: Request) -> bool:
    return request.multirun or config.hydra.mode == RunMode.MULTIRUN


def train_one(
    composer: Composer, config: DictConfig, request: Request, may_extend: bool = False
) -> Summary:
    """`may_extend` lets more steps extend a run, which `rltrain resume` may not be able to."""
    settings = validate(values := resolve(config))
    for override in config.hydra.overrides.hydra:
        if not override.lstrip("+").startswith("hydra.searchpath"):
            raise BadInput(f"{override} does nothing in a single run. Use out=FOLDER, or add -m.")
    composer.refuse_ignored(config, IGNORED_IN_A_RUN)
    if settings.jobs > 1:
        raise BadInput("jobs= sets how many runs of a sweep go at a time. Add -m, or drop it.")
    preset = composer.describe_preset(config)
    if out := request.out or settings.out:
        if may_extend and (longer := _extended(RunFolder(user_path(out)), settings, values)):
            return train_in(longer, user_path(out), resume=True)
        return train_in(settings, user_path(out), preset=preset)
    folder = new_folder(f"{settings.algo.name}_{settings.env.id.rpartition(':')[2]}")
    try:
        return train_in(settings, folder, preset=preset)
    finally:
        with suppress(OSError):
            folder.rmdir()  # if it is still empty


def _extended(folder: RunFolder, settings: Settings, values: dict[str, Any]) -> Settings | None:
    """The settings to go on with, if they are the folder's run with more steps."""
    if not folder.holds_run() or (stored := folder.read_config())["steps"] >= settings.steps:
        return None
    wanted = asdict(settings)
    for section, key in automatic_keys(values):  # these keep the numbers that the run began with
        if wanted[section] and stored[section]:
            wanted[section][key] = stored[section].get(key)
    return None if differences(stored, wanted, (*OPERATIONAL, "steps")) else validate(wanted)

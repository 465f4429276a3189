"""Trains one run from composed settings, in a folder that is named or new."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from hydra.types import RunMode
from omegaconf import DictConfig

from rltrain.config.checks import continuation, validate
from rltrain.config.compose import IGNORED_IN_A_RUN, Composer
from rltrain.config.interpolation import resolve
from rltrain.config.overrides import Request
from rltrain.config.parse import parse
from rltrain.config.problems import problem_of
from rltrain.config.schema import Settings
from rltrain.runs import changes, origin, provenance
from rltrain.runs.folder import RunFolder, Summary, new_folder
from rltrain.runs.status import Display, QuietTerminal, RunTerminal
from rltrain.support import search, startup
from rltrain.support.errors import BadInput
from rltrain.support.files import user_path

# A single run takes these of Hydra's keys on its command line, unless `IGNORED_IN_A_RUN` objects.
USED_IN_A_RUN = ("hydra.searchpath", "hydra.run.dir", "hydra.job.", "hydra.output_subdir")


def train_one(
    composer: Composer, config: DictConfig, may_extend: bool = False, quiet: bool = False
) -> Summary:
    """Checks the settings, picks the run's folder, and trains.

    With `may_extend`, more steps extend the run in that folder. A Python caller needs this, since
    `rltrain resume` cannot import an environment that the calling script defines.
    """
    settings = validate(resolve(config))
    _refuse_sweep_settings(composer, config, settings)
    display = QuietTerminal() if quiet else RunTerminal(composer.describe_preset(config))
    if settings.out:
        folder = user_path(settings.out)
        longer = _extended(RunFolder(folder), settings) if may_extend else None
        if longer:
            return train_in(longer, folder, display, resume=True)
        return train_in(settings, folder, display)
    folder = new_folder(f"{settings.algo.name}_{problem_of(settings.env).label}")
    try:
        return train_in(settings, folder, display)
    finally:
        with suppress(OSError):
            folder.rmdir()  # This succeeds only if the run has left the folder empty.


def train_in(settings: Settings, folder: Path, display: Display, resume: bool = False) -> Summary:
    with startup.importing():
        # The session is imported late, so that a message about bad input does not wait for torch.
        from rltrain.training import session

    return session.train(settings, folder, display, resume)


def follow_repeated_run(request: Request) -> list[str]:
    """Uses an earlier run's files if the request repeats its config.yaml. Returns what differs."""
    earlier = RunFolder(Path(request.config_folders[0] if request.config_folders else "."))
    if request.config_name != earlier.config.stem or not earlier.holds_run():
        return []
    origin.follow(earlier, request.overrides)
    places = search.places()  # The user may have added the name of a module to the file.
    search.use(replace(places, folders=[*places.folders, places.home]))
    try:
        settings = parse(Settings, earlier.read_config())
    except BadInput:  # The user has edited the file, and the overrides may complete it.
        return []
    notes = list(provenance.notes(earlier, settings, from_the_start=True))
    change = changes.in_task(earlier, settings)
    if change:
        notes.append(f"{change}. This run repeats the old task.")
    return notes


def is_sweep(config: DictConfig, request: Request) -> bool:
    return request.multirun or config.hydra.mode == RunMode.MULTIRUN


def _refuse_sweep_settings(composer: Composer, config: DictConfig, settings: Settings) -> None:
    for override in config.hydra.overrides.hydra:
        if not override.lstrip("+").startswith(USED_IN_A_RUN):
            raise BadInput(f"{override} does nothing in a single run. Drop it, or add -m.")
    composer.refuse_ignored(config, IGNORED_IN_A_RUN)
    if settings.jobs > 1:
        raise BadInput("jobs= sets how many runs of a sweep train at once. Add -m, or drop it.")


def _extended(folder: RunFolder, settings: Settings) -> Settings | None:
    """Returns the settings to go on with, if they are the folder's run with more steps."""
    if not folder.holds_run():
        return None
    stored = folder.read_config()
    longer, conflicts = continuation(stored, settings, may_extend=True)
    return longer if settings.steps > stored["steps"] and not conflicts else None

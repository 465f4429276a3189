"""Opens a study's database, upgrades one that Optuna 2 wrote, and finds a folder's study in it."""

import shutil
import uuid
from pathlib import Path
from urllib.parse import quote

import optuna
from optuna.storages import RDBStorage
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy.exc import SQLAlchemyError

from rltrain.support.errors import BadInput
from rltrain.support.files import replacing, write_text
from rltrain.sweep.study import trials

# A folder's own study.db uses this name. Earlier releases also used it in a shared storage.
PLAIN_NAME = "rltrain"
NAME_FILE = "study-name.txt"


def find_study(url: str | None, given_name: str | None, out: Path) -> str:
    """Returns the name of the folder's study.

    In a shared storage, a study gets a new name. The folder keeps that, since it may be moved.
    """
    storage = open_storage(url, out)
    try:
        file = out / NAME_FILE
        held = set(trials(out))
        stored_name = file.read_text(encoding="utf-8").strip() if file.exists() else None
        name = str(given_name or stored_name or PLAIN_NAME)
        known = _trials_of(name, storage)
        if held and max(held) >= len(known):  # New trials would get the old ones' folders.
            place = "hydra.sweeper.storage" if url else out / "study.db"
            raise BadInput(
                f"{out} holds trials that the study {name} in {place} lacks. Give the "
                "hydra.sweeper.storage and study_name that it began with, or choose another out=."
            )
        owns_all_trials = bool(held) and len(held) >= len(known)
        if url and not (given_name or stored_name or owns_all_trials):
            name = f"{out.resolve().name}-{uuid.uuid4().hex[:8]}"
            _copy_own_trials(known, held, name, storage)
            write_text(file, f"{name}\n")
        return name
    finally:
        storage.engine.dispose()


def _trials_of(name: str, storage: RDBStorage) -> list[FrozenTrial]:
    try:
        return storage.get_all_trials(storage.get_study_id_from_name(name))
    except KeyError:
        return []


def _copy_own_trials(
    known: list[FrozenTrial], held: set[int], name: str, storage: RDBStorage
) -> None:
    """Takes a folder's trials out of a study that it shared. They keep their numbers."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(storage=storage, study_name=name, direction="maximize")
    for trial in known[: max(held, default=-1) + 1]:
        is_own = trial.number in held
        study.add_trial(trial if is_own else optuna.trial.create_trial(state=TrialState.FAIL))


def open_storage(url: str | None, out: Path) -> RDBStorage:
    """Opens the database at `url`, or else the folder's own."""
    file = out / "study.db"
    if url is None and file.exists() and not _is_current(file):
        # The original is kept, and the upgrade is made on a copy, so that a crash costs nothing.
        with replacing(file.with_name("study-before-upgrade.db")) as partial:
            shutil.copyfile(file, partial)
        with replacing(file) as partial:
            shutil.copyfile(file, partial)
            storage = _unchecked(partial)
            storage.upgrade()
            storage.engine.dispose()
    try:
        return RDBStorage(url or _url(file))
    except RuntimeError as error:  # A database of the user's own is theirs to upgrade.
        raise BadInput(f"hydra.sweeper.storage: {error}") from None
    except (SQLAlchemyError, ImportError) as error:
        cause = str(error).partition("\n")[0]
        raise BadInput(
            f"The study's database cannot be opened: {cause.rstrip('.')}. "
            "hydra.sweeper.storage takes a URL such as sqlite:///studies.db."
        ) from None


def _is_current(file: Path) -> bool:
    """A version that this Optuna does not know counts as current, since it cannot be upgraded."""
    storage = _unchecked(file)
    current = storage.get_current_version()
    storage.engine.dispose()
    return current == storage.get_head_version() or current not in storage.get_all_versions()


def _unchecked(file: Path) -> RDBStorage:
    return RDBStorage(_url(file), skip_compatibility_check=True, skip_table_creation=True)


def _url(file: Path) -> str:
    # In a URI, no character of the folder's name means anything to SQLAlchemy or Optuna.
    return f"sqlite:///file:{quote(str(file))}?uri=true"
